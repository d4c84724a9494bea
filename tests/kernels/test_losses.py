"""The fused losses on each back end, against the reference and against an oracle in float64."""

from contextlib import contextmanager, nullcontext
from math import inf, nan, prod
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from torchrl_shapes import ShapeError, kernels, use_backend
from torchrl_shapes.kernels import backends, cpu, loss_reference

from ..devices import simulated
from ..strategies import seeds
from .conftest import INTERPRETED
from .test_pointers import HARMLESS, freed, short_and_spread, spread

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")  # the interpreter's NumPy
few = settings(max_examples=25) if INTERPRETED else settings()
OPS = "clipped_objective", "value_loss", "normalized_advantage"
TABLES = "log_prob", "entropy", "stored", "advantage", "value", "target", "old"
LEARNED = "log_prob", "entropy", "value"
sizes = st.sampled_from([(1,), (4,), (1, 1), (4, 4), (3, 1), (1, 3), (3, 3, 3), (5, 11), (70,)])
masks = st.sampled_from([None, "rows", "expanded", "all"])
OPTIONS = {
    "below": st.sampled_from([0.05, 1.0, 1.5]),
    "above": st.sampled_from([0.05, 1.5]),
    "entropy": st.none(),
    "old": st.none(),
    "coeff": st.none(),
    "kind": st.sampled_from(["l1", "l2"]),
    "reduction": st.just("sum"),
    "forbids": st.just(False),
    "explains": st.just(False),
    "less": st.just(0),
    "floor": st.just(1.0),
    "per_agent": st.just(True),
}
options = st.fixed_dictionaries({}, optional=OPTIONS)


def case(size, excluded="rows", seed=0, **changes):
    """The arguments of the three ops. Excluded rows hold NaN and infinity."""
    generator = torch.Generator().manual_seed(seed)
    tables, valid = 0.8 * torch.randn(7, *size, generator=generator), None
    if excluded:
        shape = (*size[:-1], 1) if excluded == "expanded" else size
        valid = (torch.rand(shape, generator=generator) < (0 if excluded == "all" else 0.7)).expand(size)
        junk = torch.tensor([nan, inf, -inf, 1e30])[torch.randint(4, tables.shape, generator=generator)]
        tables = torch.where(valid, tables, junk)
    found = dict(zip(TABLES, [*tables[:3], *tables[3:, ..., None]], strict=True))
    numbers = {"below": 0.2, "above": 0.3, "entropy_coeff": 0.4, "clip": 0.5, "coeff": 0.7}
    found |= numbers | {"kind": "smooth_l1", "reduction": "mean", "forbids": True, "explains": True}
    found |= {"valid": valid, "less": 1, "floor": 1e-6, "per_agent": False} | changes
    found |= {name: torch.tensor(found[name]) for name in numbers if isinstance(found[name], float | int)}
    found["dims"] = [at for at in range(len(size) + 1) if at != len(size) - 1 or not found["per_agent"]]
    return found


def on(device, arguments, dtype=torch.float32):
    moved = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, dtype if x.is_floating_point() else None), arguments
    )
    for name in LEARNED:
        if moved[name] is not None:
            moved[name].requires_grad_()
    return SimpleNamespace(**moved)


def objective(c):
    tables = c.valid, c.log_prob, c.entropy, c.stored, c.advantage
    return kernels.clipped_objective(tables, (c.below, c.above, c.entropy_coeff), c.reduction, c.forbids)


def critic(c):
    tables = c.valid, c.value, c.target, c.old
    found = kernels.value_loss(tables, (c.clip, c.coeff), c.kind, c.reduction, c.explains)
    return {
        name: x
        for name, x in zip(("loss_critic", "clipped", "explained"), found, strict=True)
        if x is not None
    }


def normalized(c):
    return {"scores": kernels.normalized_advantage(c.valid, c.advantage, c.dims, c.floor, c.less)}


def ours(c):
    return objective(c) | critic(c) | normalized(c)


def oracle(c):
    """From the definitions, on the valid rows alone."""
    size = c.log_prob.shape
    valid = torch.ones(size, dtype=torch.bool) if c.valid is None else c.valid
    count = max(int(valid.sum()), 1)
    divisor = count if c.reduction == "mean" else 1

    def by_column(function, *tables):
        used, *tables = (x.detach().reshape(size[0], -1).T for x in (valid, *tables))
        found = [
            function(*(x[at][rows] for x in tables)) if rows.any() else 0 for at, rows in enumerate(used)
        ]
        return torch.tensor(found, dtype=torch.float64).reshape(size[1:])

    log_ratio, advantage = c.log_prob[valid] - c.stored[valid], c.advantage[valid][:, 0]
    ratio = log_ratio.exp()
    held = ratio.clamp(1 - c.below, 1 + c.above)
    out = {
        "loss_objective": -torch.minimum(ratio * advantage, held * advantage).sum() / divisor,
        "clip_fraction": (held != ratio).double().sum() / count,
        "kl_approx": -log_ratio.sum() / count,
        "ESS": by_column(lambda x: x.mean() ** 2 / x.square().mean(), (c.log_prob - c.stored).exp()),
        "max_ratio": torch.cat([ratio, ratio.new_zeros(1)]).max(),
        "mean_ratio": ratio.sum() / count,
    }
    if c.entropy is not None:
        out["entropy"] = c.entropy[valid].sum() / count
        out["loss_entropy"] = -c.entropy_coeff * c.entropy[valid].sum() / divisor

    def distance(value):
        gap = (value - c.target[valid]).abs()
        return {"l1": gap, "l2": gap**2, "smooth_l1": torch.where(gap < 1, gap**2 / 2, gap - 0.5)}[c.kind]

    terms = distance(value := c.value[valid])
    if c.old is not None:
        near = value.clamp(c.old[valid] - c.clip, c.old[valid] + c.clip)
        terms, out["clipped"] = terms.maximum(distance(near)), (near != value).double().sum() / count
    out["loss_critic"] = (1 if c.coeff is None else c.coeff) * terms.sum() / divisor
    if c.explains:
        out["explained"] = by_column(
            lambda x, y: 1 - (y - x).var(correction=0) / (y.var(correction=0) + 2**-23), c.value, c.target
        )[..., None]

    scores = c.advantage.reshape(-1, size[-1] if c.per_agent else 1).clone()
    for column, rows in zip(scores.T, valid.reshape(scores.shape).T, strict=True):
        if rows.sum() > c.less:
            column.copy_((column - column[rows].mean()) / column[rows].std(correction=c.less).clamp(c.floor))
    return out | {"scores": scores.reshape(*size, 1)}


def results(function, c, order=2):
    """The values, and derivatives up to `order`, on the CPU."""
    out, inputs = function(c), [x for name in LEARNED if (x := getattr(c, name)) is not None]
    losses = [out[name] for name in ("loss_objective", "loss_entropy", "loss_critic") if name in out]
    total = sum((2 + at) * (1 + x.sum()) ** order for at, x in enumerate(losses))
    for at in range(1, order + 1):
        out[f"derivative {at}"] = found = grad(total, inputs, create_graph=at < order, materialize_grads=True)
        total = sum(x.square().sum() for x in found)
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu().float(), out)


def reference(arguments, order=2):
    with use_backend("reference"):
        return results(ours, on("cpu", arguments), order)


@contextmanager
def only(name):
    """Force a fused back end, and fail if a call goes to the reference."""
    refuse = mock.Mock(side_effect=AssertionError("The reference ran."))
    stand_in = SimpleNamespace(clipped_objective=refuse, value_loss=refuse, standardize=refuse)
    with use_backend(name), mock.patch.object(kernels.loss_ops, "loss_reference", stand_in):
        yield


def assert_same(found, wanted, tolerance=1e-4):
    assert_close(found, wanted, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


@few
@given(size=sizes, excluded=masks, seed=seeds, changes=options)
def test_values_and_two_derivatives_follow_the_definitions(device, size, excluded, seed, changes):
    arguments = case(size, excluded, seed, **changes)
    found = results(ours, on(device, arguments))
    assert_same(found, results(oracle, on("cpu", arguments, torch.float64)), 2e-3)
    if excluded:
        for derivative in *found["derivative 1"], *found["derivative 2"]:
            assert not derivative[~arguments["valid"]].any()


@few
@given(size=sizes, excluded=masks, seed=seeds, changes=options, is_strided=st.booleans())
def test_a_kernel_serves_and_agrees_with_the_reference(fused, size, excluded, seed, changes, is_strided):
    arguments = case(size, excluded, seed, **changes)
    c = on(fused[1], arguments)
    for name in (*TABLES, "valid") if is_strided else ():
        if (x := getattr(c, name)) is not None:
            setattr(c, name, spread(x.detach()).requires_grad_(x.requires_grad))
    with only(fused[0]):
        found = results(ours, c)
    assert_same(found, reference(arguments), 1e-3)


@pytest.mark.parametrize("size", [(9000,), (700, 3), (2, 70), (300, 5, 4)], ids=str)
@pytest.mark.parametrize("most", [1024, 32], ids=["a tile a program", "several tiles a program"])
def test_a_batch_of_many_tiles(fused, size, most):
    if most != 1024:  # small tiles reach the limits of the grid with few rows
        size = (size[0] // 7 + 1, *size[1:]) if size != (2, 70) else (2, 270)
    arguments = case(size, per_agent=len(size) > 1)
    tiles = mock.patch("torchrl_shapes.kernels.cuda.losses._TILE", most) if INTERPRETED else nullcontext()
    with only(fused[0]):
        ours(on(fused[1], case((1,))))
        with tiles:
            found = results(ours, on(fused[1], arguments), 1)
    assert_same(found, results(oracle, on("cpu", arguments, torch.float64), 1), 1e-3)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("number", [nan, inf, -inf, 500.0, -500.0])
def test_an_extreme_number_in_a_valid_row_gives_what_the_reference_gives(fused, name, number):
    for at, kind in enumerate(loss_reference.DISTANCES):
        arguments = case((4, 3), None, at, kind=kind, forbids=at == 0, below=[0.2, 0.2, 1.5][at])
        arguments[name][0, :2] = arguments[name][:, 2] = number
        if at == 1:
            arguments["advantage"][0, 0] = 0
        with use_backend(fused[0]):
            assert_same(results(ours, on(fused[1], arguments), 1), reference(arguments, 1))


@pytest.mark.parametrize("kind", loss_reference.DISTANCES)
@pytest.mark.parametrize("bound", [0.0, 0.5, -0.1, inf])
def test_ties_and_odd_bounds_give_what_the_reference_gives(fused, kind, bound):
    arguments = case((60,), None, kind=kind, below=bound, above=bound, clip=bound)
    arguments |= {name: (2 * arguments[name]).round() / 2 for name in TABLES}
    with use_backend(fused[0]):
        assert_same(results(ours, on(fused[1], arguments), 1), reference(arguments, 1))


@pytest.mark.parametrize("rows", [1000, 6000])
def test_equal_advantages_normalise_to_zero(device, rows):
    valid = torch.arange(rows, device=device) >= 3
    advantage = torch.where(valid, 99.9, nan)[:, None]
    assert not kernels.normalized_advantage(valid, advantage, [0, 1], 1e-6, 1)[valid].any()


@pytest.mark.parametrize("dims", [(), (0,), (1,), (0, 2), (-4, -3), (1, 2, 3), (0, 1, 2), range(4)], ids=str)
@pytest.mark.parametrize("size", [(3, 3, 3), (1, 3, 2), (3, 1, 2)], ids=str)
def test_any_dims_can_share_a_mean(fused, size, dims):
    arguments = case(size) | {"dims": dims}
    with use_backend(fused[0]):
        found = normalized(on(fused[1], arguments))["scores"].cpu()
    assert_same(found, reference(arguments, 1)["scores"])


def test_an_excluded_nan_does_not_reach_the_gradient_of_the_scores():
    c = on("cpu", case((9,)))
    rows = c.advantage.requires_grad_()[c.valid]
    found, wanted = normalized(c)["scores"][c.valid], (rows - rows.mean()) / rows.std()
    assert_same(*(grad(x.exp().sum(), c.advantage) for x in (found, wanted)))


UNSERVED = {
    "float64": lambda c: vars(c).update(vars(on(c.value.device, vars(c), torch.float64))),
    "no reduction": lambda c: setattr(c, "reduction", "none"),
    "no rows": lambda c: vars(c).update({name: getattr(c, name)[:0] for name in (*TABLES, "valid")}),
    "settings with an axis": lambda c: vars(c).update(above=c.above[None], clip=c.clip[None]),
    "a number for a setting": lambda c: vars(c).update(entropy_coeff=0.1, coeff=0.5),
    "a table that broadcasts": lambda c: vars(c).update(
        stored=c.stored.new_zeros(1), old=c.old.new_zeros(4, 1, 1)
    ),
} | {
    f"a learned {name}": lambda c, name=name: getattr(c, name).requires_grad_()
    for name in ("stored", "advantage", "target", "old", "above", "entropy_coeff", "clip", "coeff")
}


@pytest.mark.parametrize("name", UNSERVED)
def test_the_reference_serves_the_rest_under_a_forced_back_end(fused, name):
    def run(backend):
        UNSERVED[name](c := on(fused[1], case((4, 4))))
        with use_backend(backend):
            out = ours(c)
        inputs = [x for x in vars(c).values() if isinstance(x, torch.Tensor) and x.requires_grad]
        total = sum(x.sum() for key, x in out.items() if key.startswith("loss_"))
        return out, grad(total, inputs)

    assert_same(run(fused[0]), run("reference"))


def test_they_compile_as_one_graph_and_serve_torch_func():
    arguments = case((4, 4))
    wanted = reference(arguments, 1)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(results(compiled, on("cpu", arguments), 1), wanted)
    c = on("cpu", arguments)
    found = torch.func.grad(lambda x: critic(SimpleNamespace(**vars(c) | {"value": x}))["loss_critic"])(
        c.value
    )
    assert_same(4 * found, wanted["derivative 1"][2])


def test_the_caller_may_edit_inputs_and_results_and_backpropagate_apart(fused):
    wanted, c = reference(case((4, 4)), 1), on(fused[1], case((4, 4)))
    with only(fused[0]):
        out = ours(c)
    with torch.no_grad():
        for x in vars(c).values():
            if isinstance(x, torch.Tensor):
                x.zero_()
    out["loss_critic"] *= 4
    out["loss_critic"].backward()
    assert c.log_prob.grad is None and c.entropy.grad is None
    out["loss_objective"] *= 2
    out["loss_objective"] += 3 * out["loss_entropy"]
    out["kl_approx"] += out["loss_objective"]
    out["loss_objective"].backward()
    assert_same([getattr(c, name).grad.cpu() for name in LEARNED], wanted["derivative 1"])
    assert not out["entropy"].requires_grad
    assert_same(out["entropy"].cpu(), wanted["entropy"])


def test_settings_are_read_at_each_call_in_any_dtype(fused):
    c = on(fused[1], case((4, 4)))
    with only(fused[0]):
        ours(c)
        c.above.fill_(0.05)
        c.coeff, c.clip = torch.tensor(3, device=fused[1]), torch.tensor(0.1, dtype=torch.float64)
        found = results(ours, c)
    assert_same(found, reference(case((4, 4), above=0.05, coeff=3.0, clip=0.1)), 1e-3)


@pytest.mark.parametrize("name", ["valid", *TABLES])
@pytest.mark.parametrize("spoil", [freed, short_and_spread])
def test_each_table_is_checked(fused, name, spoil):
    c = on(fused[1], case((3, 2)))
    setattr(c, name, spoil(getattr(c, name).detach()))
    ops = {"valid": (objective, critic, normalized), "advantage": (objective, normalized)}
    for op in ops.get(name, [critic if name in TABLES[4:] else objective]):
        with only(fused[0]), pytest.raises(ShapeError, match="its storage holds"):
            op(c)


@pytest.mark.parametrize("layout", ["spread", "axes reversed", "at an offset"])
def test_tables_may_have_any_strides(fused, layout):
    c, change = on(fused[1], case((3, 2))), HARMLESS[layout]
    with only(fused[0]), torch.no_grad():
        wanted = ours(c)
        vars(c).update({name: change(getattr(c, name).detach()) for name in ("valid", *TABLES)})
        assert_same(ours(c), wanted)


@pytest.mark.parametrize("change", [lambda x: x[:-1], lambda x: x[..., None], lambda x: x.to(torch.int16)])
@pytest.mark.parametrize("name", ["valid", "entropy", "stored", "advantage", "target", "old"])
def test_no_kernel_gets_a_table_of_another_shape_or_dtype(fused, name, change):
    c = on(fused[1], case((3, 2)))
    setattr(c, name, change(getattr(c, name).detach()))
    with only(fused[0]), pytest.raises(AssertionError, match="The reference ran"):
        ours(c)


@pytest.fixture
def stand_in(monkeypatch):
    """Make the Numba loops the usual, unchecked, "triton" back end, so that a test can break them."""
    backend = SimpleNamespace(**{name: getattr(cpu, name) for name in OPS}, variants=lambda _: [(1,)])
    monkeypatch.setattr(backends, "_DEFAULTS", {"cpu": "triton"})
    monkeypatch.setattr(backends, "_faults", {})
    monkeypatch.setattr(backends, "load", lambda name: backend)
    return backend


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["inference", "checkpoint"])
def test_the_self_check_passes_right_kernels_in_any_mode(stand_in, mode):
    c, before = on("cpu", case((4,))), torch.get_rng_state()
    with only("auto"):
        if mode == "checkpoint":
            checkpoint(lambda: ours(c)["loss_critic"], use_reentrant=False).backward()
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            ours(c)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("op", "at"), [(op, at) for op, n in zip(OPS, (10, 5, 1), strict=True) for at in range(n)]
)
def test_the_self_check_finds_any_wrong_result_of_a_large_batch(stand_in, op, at):
    def wrong(tables, *rest):
        found = getattr(cpu, op)(tables, *rest)
        tree_leaves(found)[at].mul_(1.05 if tables[1].numel() > 4096 else 1)
        return found

    setattr(stand_in, op, wrong)
    arguments = case((5000,))
    with pytest.warns(RuntimeWarning, match="in place of the triton kernel") as caught:
        found = [results(ours, on("cpu", arguments), 1) for _ in range(2)]
    assert len(caught) == 1
    assert_same(found, [reference(arguments, 1)] * 2)


@pytest.mark.skipif(not simulated.HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("size", "stages"), [((64,), 1), ((64, 4), 1), ((5000,), 2)])
def test_what_triton_launches_on_the_simulated_device(size, stages):
    served = nullcontext() if INTERPRETED else simulated.with_triton()
    with simulated.other_device("simulated") as device, served:
        c = on(device, case(size))
        one = c.clip.new_ones(())

        def step():
            losses = [x for name, x in ours(c).items() if name.startswith("loss_")]
            grad(losses, [getattr(c, name) for name in LEARNED], [one] * 3)

        simulated.launches.clear()
        assert simulated.host_syncs(device, step) == []
        assert simulated.launches == [f"triton {op}" for op in OPS for _ in range(stages)] + ["mul"] * 3


@pytest.mark.parametrize("backend", ["auto", "reference"], ids=["triton if interpreted", "reference"])
def test_settings_may_stay_on_the_host(backend):
    arguments, found = case((4, 4)), []
    wanted = reference(arguments, 1)
    with simulated.other_device("cuda" if torch.cuda.is_available() else "simulated") as device:
        c = on(device, arguments)
        vars(c).update(
            {name: arguments[name] for name in ("below", "above", "entropy_coeff", "clip", "coeff")}
        )
        with use_backend(backend):
            found = results(ours, c, 1)
            assert simulated.host_syncs(device, lambda: ours(c)) == []
    assert_same(found, wanted)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("size", [(64,), (2**20,), (2**12, 2**8)], ids=str)
def test_a_cuda_graph_replays_with_changed_settings(size):
    c = on("cuda", case(size))

    def step():
        out = ours(c)
        losses = [x for name, x in out.items() if name.startswith("loss_")]
        return [x.detach() for x in (*out.values(), *grad(losses, [getattr(c, name) for name in LEARNED]))]

    with only("triton"):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        for setting in c.below, c.above, c.entropy_coeff, c.clip, c.coeff:
            setting.mul_(0.5)
        graph.replay()
        assert_close(captured, step(), rtol=0, atol=0, equal_nan=True)
    with use_backend("reference"):
        assert_close(captured, step(), rtol=1e-3, atol=1e-3 / prod(size) ** 0.5, equal_nan=True)
