"""The reverse scan and GAE on each back end, against loops in float64."""

import sys
from contextlib import contextmanager, nullcontext
from math import inf, nan
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

from torchrl_shapes import ShapeError, kernels, use_backend
from torchrl_shapes.kernels import backends, cpu

from ..devices import simulated
from .conftest import INTERPRETED
from .test_pointers import HARMFUL, HARMLESS, spread

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")  # the interpreter's NumPy
NUMBERS = "reward", "value", "next_value", "discount", "lmbda"
SHAPES = [
    ((5,), 0),
    ((1, 1, 1), 1),
    ((4, 1, 1), 1),
    ((4, 4, 4, 1), 0),
    ((4, 4, 4, 1), 1),
    ((3, 3, 3, 3, 3), 2),
    ((2, 37, 17), -2),
    ((9, 131, 1), 1),
    ((200, 3), -1),
]


def gae(reward, value, next_value, terminated, done, cuts, valid, discount, lmbda, axis):
    tables = reward, value, next_value, terminated, done, cuts, valid, discount, lmbda
    return kernels.generalized_advantage(tables, axis)


def case(size, axis, is_full=True, often=0.1, **changes):
    """GAE's arguments, with NaN and infinity wherever they are allowed. A full case has every table."""
    generator = torch.Generator().manual_seed(0)
    terminated, done, cuts, absent = torch.rand(4, *size, generator=generator) < often
    junk = torch.tensor([nan, inf, -inf])[torch.randint(3, size, generator=generator)]
    reward, value, next_value = torch.randn(3, *size, generator=generator)
    discount, lmbda = 1 - torch.rand(2, *size, generator=generator) / 20
    c = {"reward": reward, "value": value, "next_value": junk.where(terminated, next_value)}
    c |= {"terminated": terminated, "done": done, "cuts": None, "valid": None}
    c |= {"discount": torch.tensor(0.99), "lmbda": torch.tensor(0.95), "axis": axis}
    if is_full:
        c |= {"cuts": cuts, "valid": ~absent, "discount": discount, "lmbda": lmbda}
        c |= {name: junk.where(absent, c[name]) for name in NUMBERS}
    return c | changes


def on(device, c):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in c.items()}


def oracle(c):
    """The definition, one number at a time. No NaN of a branch not taken reaches its gradient."""
    size, axis = c["reward"].shape, c["axis"]
    c = c | {name: torch.tensor(name == "valid") for name in ("cuts", "valid") if c[name] is None}
    c = c | {name: c[name].double() for name in NUMBERS}
    moved = {name: x.expand(size).movedim(axis, -1) for name, x in c.items() if name != "axis"}
    has_gradient = any(x.requires_grad for x in moved.values())
    flat = {name: x.flatten().unbind() if has_gradient else x.flatten().tolist() for name, x in moved.items()}
    x, zero = SimpleNamespace(**flat), torch.zeros((), dtype=torch.float64) if has_gradient else 0.0
    advantage, target = [zero] * size.numel(), [zero] * size.numel()
    for t in reversed(range(size.numel())):
        if x.valid[t]:
            advantage[t] = (
                x.reward[t] + x.discount[t] * (0 if x.terminated[t] else x.next_value[t]) - x.value[t]
            )
            stops = x.done[t] or x.cuts[t] or (t + 1) % size[axis] == 0 or not x.valid[t + 1]
            if not stops and (has_gradient or x.discount[t] * x.lmbda[t] != 0):
                advantage[t] = advantage[t] + x.discount[t] * x.lmbda[t] * advantage[t + 1]
            target[t] = advantage[t] + x.value[t]
    found = (
        torch.stack(y) if has_gradient else torch.tensor(y, dtype=torch.float64) for y in (advantage, target)
    )
    return [y.view(moved["reward"].shape).movedim(-1, axis) for y in found]


@contextmanager
def only(name):
    """Force a fused back end, and fail if a call goes to the reference."""
    with use_backend(name), mock.patch.object(kernels.scan, "scan_reference", None):
        yield


@pytest.fixture
def served(device):
    with nullcontext() if backends.state.forced == "reference" else only(backends.state.forced):
        yield device


def assert_follows(c, device, dtype=torch.float32):
    found, tolerance = (
        gae(**on(device, c)),
        1e-4 if dtype == torch.float32 else 1e-12,
    )
    wanted = [x.to(dtype) for x in oracle(c)]
    assert_close([x.cpu() for x in found], wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return found


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(("size", "axis"), SHAPES, ids=str)
def test_gae_follows_the_definition(served, size, axis, is_full):
    found = assert_follows(case(size, axis, is_full, 0.1 if is_full else 0.005), served)
    assert all(x.isfinite().all() for x in found)


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(("size", "axis"), SHAPES, ids=str)
def test_the_scan_follows_the_definition(served, size, axis, is_table):
    c, zeros = case(size, axis, False, 0.02), torch.zeros(size)
    c |= {"value": zeros, "next_value": zeros, "lmbda": torch.tensor(1.0)}
    c |= {"discount": 1.05 - torch.rand(size) / 5} if is_table else {}
    found = kernels.reverse_scan(*(c[name].to(served) for name in ("reward", "discount", "done")), axis)
    assert_close(found.cpu(), oracle(c)[0].float(), rtol=1e-4, atol=1e-4)


def test_one_long_row(served):
    steps = 700 if INTERPRETED else 100_000
    assert_follows(case((1, steps, 1), 1, False, 0.001), served)


@pytest.mark.parametrize("size", [(0, 4, 1), (4, 0, 1), (4, 4, 0)], ids=str)
def test_an_empty_batch(device, size):
    c = on(device, case(size, 1))
    found = *gae(**c), kernels.reverse_scan(c["reward"], c["lmbda"], c["done"], 1)
    assert [x.shape for x in found] == [size] * 3


def views(size, axis, device="cpu"):
    """A team's reward and flags, values with gaps and in another order, and masks that broadcast."""
    c, team = on(device, case(size, axis, False)), (..., slice(1), slice(None))
    c |= {name: c[name][team].expand(size) for name in ("reward", "done")}
    c |= {"value": spread(c["value"]), "next_value": HARMLESS["axes reversed"](c["next_value"])}
    return c | {"cuts": c["terminated"][:1], "valid": ~c["done"][team][..., :1].flip(axis)}


@pytest.mark.parametrize("axis", [0, 1])
def test_views_are_read_where_they_are(served, axis):
    assert_follows(views((4, 4, 4, 4), axis), served)


def test_any_number_of_axes_that_do_not_merge(device):
    assert_follows(views((3, 3, 3, 3, 3), 1), device)


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_dtypes_are_promoted(served, name, dtype):
    c = case((3, 6, 1), 1)
    is_double = dtype == torch.float64 and name in NUMBERS[:3]
    assert_follows(c | {name: c[name].to(dtype)}, served, dtype if is_double else torch.float32)


def test_16_bits_are_widened_and_a_setting_may_be_an_integer(served):
    c = case((3, 6, 1), 1, False, lmbda=torch.tensor(1))
    assert_follows(c | {name: c[name].bfloat16() for name in NUMBERS[:4]}, served)


@pytest.mark.parametrize("number", [nan, inf])
@pytest.mark.parametrize("source", ["reward", "discount"])
@pytest.mark.parametrize("barrier", ["done", "cuts", "valid", "discount", "lmbda"])
def test_nothing_passes_a_stop_or_a_decay_of_zero(served, barrier, source, number):
    c = case((3, 40), 1, often=0)
    for row, step in enumerate([5, 23, 24]):  # also on both sides of a tile's edge
        c[barrier][row, step] = barrier in ("done", "cuts")
        c[source][row, step + 1 :: 3] = number
    for found, wanted in zip(gae(**on(served, c)), oracle(c), strict=True):
        finite = wanted.isfinite()
        assert found.isfinite().cpu().equal(finite)
        assert finite[:, :6].all()
        assert_close(found.cpu()[finite], wanted[finite].float(), rtol=1e-4, atol=1e-4)


def total(results):
    return sum((at + 1) * x.sin().sum() for at, x in enumerate(results))


@pytest.mark.parametrize("settings", [{}, {"lmbda": 0.9}, {"discount": 0.9}, {"lmbda": 0.0}], ids=str)
def test_gradients_follow_the_definition(device, settings):
    c = case((3, 7, 2), 1, often=0.2, **{name: torch.tensor(x) for name, x in settings.items()})
    inputs = [c[name].requires_grad_() for name in NUMBERS]
    found = grad(total(gae(**on(device, c))), inputs)
    assert_close(found, grad(total(oracle(c)), inputs), rtol=1e-4, atol=1e-4)


def test_a_tensor_that_needs_a_gradient_is_served_under_no_grad(served):
    c = case((3, 4), 1)
    c["value"].requires_grad_()
    with torch.no_grad():
        assert_follows(c, served)


def test_they_compile_as_one_graph_and_serve_torch_func():
    c = case((3, 5, 1), 1)
    c["value"] = c["value"].double()

    def both(value):
        advantage, target = gae(**c | {"value": value})
        fixed, _ = gae(**c | {"value": value.detach()})
        return total([advantage, target * kernels.reverse_scan(fixed, torch.tensor(0.5), c["done"], 1)])

    value = c["value"].clone().requires_grad_()
    (wanted,) = grad(loss := both(value), value)
    assert_close(torch.func.grad(both)(c["value"]), wanted)
    assert_close(torch.vmap(both)(c["value"][None])[0], loss)
    assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(c["value"]), loss)


@pytest.mark.parametrize("at", range(9))
def test_each_table_is_checked(fused, at):
    backend, (*tables, axis) = backends.load(fused[0]), on(fused[1], case((3, 4), 1)).values()
    wanted = backend.scan(tables, axis)
    for name, change in (HARMLESS | HARMFUL).items():
        changed = [change(x) if i == at else x for i, x in enumerate(tables)]
        if name in HARMLESS or (name == "wider dtype" and tables[at].is_floating_point()):
            assert_close(backend.scan(changed, axis), wanted, check_dtype=False, rtol=1e-5, atol=1e-5)
        else:
            with pytest.raises(ShapeError):
                backend.scan(changed, axis)


def test_a_call_on_the_cpu_makes_few_calls_of_ours():
    c, calls = case((16, 128, 1), 1, False), []
    gae(**c)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        gae(**c)
    finally:
        sys.setprofile(None)
    ours = [x.co_name for x in calls if x.co_filename.startswith(kernels.__path__[0].removesuffix("kernels"))]
    assert len(ours) <= 15, ours


@pytest.mark.parametrize("wrong", [None, 0, 1])
def test_the_self_check_finds_a_wrong_result_of_a_long_sequence(monkeypatch, recwarn, wrong):
    def scan(tables, axis):
        found = cpu.scan(tables, axis)
        if wrong is not None and tables[0].shape[axis] > 128:
            found[wrong].mul_(1.01)
        return found

    monkeypatch.setattr(backends, "_DEFAULTS", {"cpu": "triton"})
    monkeypatch.setattr(backends, "_faults", {})
    monkeypatch.setattr(backends, "load", lambda _: SimpleNamespace(scan=scan, variants=lambda _: [(1,)]))
    c, before = case((2, 200), 1), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        gae(**c)
    assert torch.equal(torch.get_rng_state(), before)
    assert_follows(c, "cpu")
    assert sum("in place of the triton kernel" in str(x.message) for x in recwarn) == (wrong is not None)


@pytest.mark.skipif(not simulated.HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("is_on_host", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_triton_takes_one_launch_and_no_sync(dtype, is_on_host):
    c = views((2, 128, 2, 2), 1)
    c |= {"value": c["value"].to(dtype), "discount": torch.tensor(0.99, dtype=torch.float64)}
    wanted, found = oracle(c), []
    with (
        simulated.other_device("simulated") as device,
        nullcontext() if INTERPRETED else simulated.with_triton(),
    ):
        there = {name: simulated.Remote(x) for name, x in c.items() if name != "axis"}
        c |= {name: x for name, x in there.items() if x.ndim or not is_on_host}

        def call():
            found.extend(gae(**c))
            kernels.reverse_scan(c["reward"], c["discount"], c["done"], 1)

        simulated.launches.clear()
        assert simulated.host_syncs(device, call) == []
        assert simulated.launches == ["triton scan"] * 2
    if INTERPRETED:
        tolerance = 1e-12 if dtype == torch.float64 else 1e-4
        assert_close([x.held.double() for x in found], wanted, rtol=tolerance, atol=tolerance)


def test_the_reference_takes_settings_on_the_host_with_no_sync():
    c = case((3, 5), 1, discount=torch.tensor(0.9), lmbda=torch.tensor(0.8))
    with simulated.other_device("cuda" if torch.cuda.is_available() else "simulated") as device:
        c = on(device, c) | {"discount": c["discount"], "lmbda": c["lmbda"]}
        with use_backend("reference"):
            assert simulated.host_syncs(device, lambda: gae(**c)) == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_with_changed_settings():
    c = views((16, 300, 3, 2), 1, "cuda")
    with only("triton"):
        gae(**c)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = gae(**c)
        c["discount"].mul_(0.5)
        graph.replay()
        assert_close(captured, assert_follows(on("cpu", c), "cuda"), rtol=0, atol=0)
