"""`MaskedComposite` against a list of every action, in float64."""

import itertools
import math
import pickle

import pytest
import torch
import torchrl.modules
from hypothesis import given, note
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch.distributions import Beta, Categorical, Normal, kl_divergence
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, TanhNormal

from torchrl_shapes import (
    MaskedCategorical,
    MaskedComposite,
    MaskedOneHotCategorical,
    MaskedPlackettLuce,
    ShapeError,
)

from ..strategies import seeds
from ..versions import slow_on_every_version


class Drawn:
    """Discrete heads "0", "1", ... that depend on earlier ones at random, and then a Gaussian."""

    def __init__(self, draw):
        torch.manual_seed(draw(seeds))
        self.batch = draw(st.sampled_from([(), (1,), (2,), (3,), (2, 2)]))
        self.sizes = dict(enumerate(draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))))
        self.sizes = {str(at): n for at, n in self.sizes.items()}
        self.is_one_hot = {name: draw(st.booleans()) for name in self.sizes}
        self.when, self.given, self.shapes = {}, {}, {}
        for at, name in enumerate([*self.sizes, "power"]):
            earlier = list(self.sizes)[:at]
            if earlier and draw(st.booleans()):
                self.given[name] = draw(st.sampled_from(earlier))
            for parent in earlier:
                if draw(st.integers(0, 2)) == 0:
                    values = st.sets(st.integers(0, self.sizes[parent] - 1), min_size=1)
                    self.when.setdefault(name, {})[parent] = sorted(draw(values))
            tables = draw(st.sampled_from([(1, 1), (1, 0), (0, 1)])) if name in self.given else (0, 0)
            rows = [(self.sizes[self.given[name]],) if is_table else () for is_table in tables]
            self.shapes[name] = [(*self.batch, *row, self.sizes.get(name, 2)) for row in rows]
        self.masks = {name: torch.rand(self.shapes[name][1]) < 0.75 for name in self.sizes}
        self.names = draw(st.permutations([*self.sizes, "power"]))
        note(vars(self))

    def params(self):
        found = {
            name: {"logits": torch.randn(self.shapes[name][0]).double(), "mask": self.masks[name]}
            for name in self.sizes
        }
        loc, scale = (torch.rand(shape).double() + 0.5 for shape in self.shapes["power"])
        found = TensorDict(found | {"power": {"loc": loc, "scale": scale}}, self.batch)
        return found, [x.requires_grad_() for x in found.values(True, True) if x.is_floating_point()]

    def dist(self, params):
        classes = {
            name: MaskedOneHotCategorical if hot else MaskedCategorical
            for name, hot in self.is_one_hot.items()
        }
        heads = {name: classes.get(name, IndependentNormal) for name in self.names}
        return MaskedComposite(params, heads, when=self.when, given=self.given)

    def head(self, row, name, chosen):
        """The arguments of a head in one row, or None if it is not used. `chosen` holds the used heads."""
        conditions = self.when.get(name, {})
        if any(chosen.get(parent) not in values for parent, values in conditions.items()):
            return None
        if name in self.given and self.given[name] not in chosen:
            return None
        return {key: x[chosen[self.given[name]]] if x.ndim == 2 else x for key, x in row[name].items()}

    def actions(self, row):
        """Each possible choice of the discrete heads, with its log-prob."""
        found = [({}, torch.zeros(()).double())]
        for name in self.sizes:
            longer = []
            for chosen, log_prob in found:
                own = self.head(row, name, chosen)
                if own is None or not own["mask"].any():
                    longer.append((chosen, log_prob))
                    continue
                total = own["logits"][own["mask"]].logsumexp(0)
                for value in own["mask"].nonzero()[:, 0].tolist():
                    longer.append((chosen | {name: value}, log_prob + own["logits"][value] - total))
            found = longer
        return found

    def power(self, row, chosen):
        own = self.head(row, "power", chosen)
        return None if own is None else Normal(own["loc"], own["scale"])

    def over_rows(self, function, *params):
        places = itertools.product(*map(range, self.batch))
        return torch.stack([function(*(x[at] for x in params)) for at in places]).reshape(self.batch)


def assert_same_with_gradients(found, expected, leaves):
    weights = torch.rand(found.shape).double()
    sides = [(x * weights).sum() + 0 * leaves[0].sum() for x in (found, expected)]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x, leaves, materialize_grads=True) for x in sides))


@given(st.data())
def test_the_entropy_is_that_of_all_actions(data):
    case = Drawn(data.draw)
    params, leaves = case.params()

    def entropy(row):
        total = 0
        for chosen, log_prob in case.actions(row):
            power = case.power(row, chosen)
            total = total + log_prob.exp() * (-log_prob + (0 if power is None else power.entropy().sum()))
        return total

    assert_same_with_gradients(case.dist(params).entropy(), case.over_rows(entropy, params), leaves)


@given(st.data())
def test_the_divergence_is_that_of_all_actions(data):
    case = Drawn(data.draw)
    (p, p_leaves), (q, q_leaves) = case.params(), case.params()

    def divergence(first, second):
        total = 0
        for (chosen, own), (_, other) in zip(case.actions(first), case.actions(second), strict=True):
            powers = case.power(first, chosen), case.power(second, chosen)
            total = total + own.exp() * (
                own - other + (0 if powers[0] is None else kl_divergence(*powers).sum())
            )
        return total

    found = kl_divergence(case.dist(p), case.dist(q))
    assert_same_with_gradients(found, case.over_rows(divergence, p, q), p_leaves + q_leaves)


@given(st.data(), st.sampled_from(["sample", "mode", "deterministic_sample"]), st.booleans())
def test_a_draw_is_legal_and_unused_heads_may_store_anything(data, method, spoils):
    case = Drawn(data.draw)
    params, leaves = case.params()
    dist = case.dist(params)
    action = (dist.sample() if method == "sample" else getattr(dist, method)).detach().clone()
    assert action.shape == case.batch

    def log_prob(row, played):
        index = {
            name: int(played[name].argmax() if hot else played[name]) for name, hot in case.is_one_hot.items()
        }
        ((chosen, total),) = [x for x in case.actions(row) if x[0].items() <= index.items()]
        power = case.power(row, chosen)
        total = total if power is None else total + power.log_prob(played["power"].clone()).sum()
        for name in case.names if spoils else ():
            if case.head(row, name, chosen) is None:
                played[name].fill_(torch.nan if name == "power" else -7)
        return total

    expected = case.over_rows(log_prob, params, action)
    with set_composite_lp_aggregate(True):
        assert_same_with_gradients(dist.log_prob(action), expected, leaves)
    each = case.dist(params).log_prob(action)
    assert set(each.keys()) == {f"{name}_log_prob" for name in case.names}
    assert_close(sum(each.values()), expected)


def game(batch=(), **changes):
    """Wait, move to one of 3 targets, or strike one with some power."""
    torch.manual_seed(0)
    table = torch.tensor([[0, 0, 0], [1, 1, 0], [0, 1, 1]]).bool()
    params = {
        "kind": {"logits": torch.randn(*batch, 3), "mask": torch.ones(*batch, 3).bool()},
        "target": {"logits": torch.randn(*batch, 3), "mask": table.expand(*batch, 3, 3).clone()},
        "power": {"loc": torch.randn(*batch, 1), "scale": torch.ones(*batch, 1)},
    }
    return TensorDict(params, batch), {
        "distribution_map": {
            "kind": MaskedCategorical,
            "target": MaskedCategorical,
            "power": IndependentNormal,
        },
        "when": {"target": {"kind": [1, 2]}, "power": {"kind": [2]}},
        "given": {"target": "kind"},
    } | changes


def build(batch=(), **changes):
    params, options = game(batch, **changes)
    return MaskedComposite(params, **options)


def test_samples_come_as_often_as_their_log_probs_say():
    dist = build()
    action = dist.sample((40_000,))
    each = dist.log_prob(action)
    codes = action["kind"] * 3 + action["target"]
    assert codes.unique().tolist() == [0, 3, 4, 7, 8]
    assert_close(
        codes.bincount()[codes] / 40_000,
        (each["kind_log_prob"] + each["target_log_prob"]).exp(),
        atol=0.01,
        rtol=0,
    )
    assert_close(-sum(each.values()).mean(), dist.entropy(), atol=0.02, rtol=0)
    assert not action["power"][action["kind"] != 2].any()


def test_the_entropy_has_a_gradient_through_the_type():
    logits = torch.zeros(2, requires_grad=True)
    params = TensorDict(kind={"logits": logits}, target={"logits": torch.zeros(100)})
    dist = MaskedComposite(params, dict.fromkeys(params.keys(), Categorical), when={"target": {"kind": 0}})
    assert_close(torch.autograd.grad(dist.entropy(), logits)[0], torch.tensor([1.0, -1]) * math.log(100) / 4)


@pytest.mark.parametrize("aggregate", [False, True])
def test_with_no_dependence_it_is_tensordicts_composite(aggregate):
    params = TensorDict({("a", "x"): {"logits": torch.randn(4, 3)}, "b": {"loc": torch.randn(4, 2)}}, [4])
    options = {"name_map": {("a", "x"): ("action", "a")}, "extra_kwargs": {"b": {"scale": 2.0}}}
    ours, theirs = (
        cls(params, {("a", "x"): Categorical, "b": Normal}, **options)
        for cls in (MaskedComposite, CompositeDistribution)
    )
    with set_composite_lp_aggregate(aggregate):
        found, expected = (
            dist.log_prob(ours.deterministic_sample.expand(5, 4) + 0) for dist in (ours, theirs)
        )
    assert_close(*(x if aggregate else x.to_dict() for x in (found, expected)))
    with set_composite_lp_aggregate(True):
        assert_close(ours.entropy(), theirs.entropy())


def test_a_long_chain_takes_linear_time_and_memory():
    names = [f"h{at}" for at in range(60)]
    params = TensorDict(
        {name: {"logits": torch.zeros(2, *[10] * (2 if at else 1))} for at, name in enumerate(names)}, [2]
    )
    dist = MaskedComposite(
        params, dict.fromkeys(names, Categorical), given=dict(zip(names[1:], names, strict=False))
    )
    assert_close(dist.entropy(), torch.full((2,), 60 * math.log(10)))


@pytest.mark.parametrize(
    "key", [("kind", "mask"), ("target", "mask"), ("target", "logits"), ("power", "scale")]
)
@pytest.mark.parametrize("rows", [3, 5])
def test_size_one_axes_change_nothing(key, rows):
    params, options = game((rows,))
    usual = MaskedComposite(params, **options)
    stray = MaskedComposite(params.copy().set(key, params[key].unsqueeze(1)), **options)
    action = usual.sample()
    assert_close(
        stray.log_prob(action.apply(lambda x: x.unsqueeze(1))).to_dict(), usual.log_prob(action).to_dict()
    )
    assert_close([stray.entropy(), stray.mode["target"]], [usual.entropy(), usual.mode["target"]])


def test_each_cell_of_a_grid_has_its_own_type():
    cells, options = game((4, 3))
    grid = MaskedComposite(TensorDict(cells.to_dict(), [4]), **options)
    each = MaskedComposite(cells, **options)
    action = grid.sample()
    assert action["kind"].shape == (4, 3)
    assert_close(grid.log_prob(action).to_dict(), each.log_prob(action).to_dict())
    assert_close(grid.entropy(), each.entropy().sum(-1))


@pytest.mark.parametrize("cls", [TanhNormal, Beta])
def test_an_unused_bounded_head_stays_within_its_bounds(cls):
    params, options = game(
        (200,), extra_kwargs={"power": {"low": 2.0, "high": 5.0} if cls is TanhNormal else {}}
    )
    options["distribution_map"]["power"] = cls
    if cls is Beta:
        params["power"] = dict.fromkeys(["concentration0", "concentration1"], torch.full((200, 1), 0.5))
    dist = MaskedComposite(params, **options)
    for action in dist.sample(), dist.deterministic_sample:
        low, high = (2, 5) if cls is TanhNormal else (0, 1)
        assert ((low <= action["power"]) & (action["power"] <= high)).all()
        assert dist.log_prob(action)["power_log_prob"].isfinite().all()
    assert_close(
        dist.entropy(200).mean(), -sum(dist.log_prob(dist.sample((200,))).values()).mean(), atol=0.03, rtol=0
    )
    assert_close(kl_divergence(dist, dist), torch.zeros(200), atol=1e-4, rtol=0)


def test_a_case_that_cannot_happen_has_no_infinite_divergence():
    (p, options), (q, _) = game(), game()
    p["kind", "mask"][2], q["target", "mask"][2, 1] = False, False
    leaves = [x["target", "logits"].requires_grad_() for x in (p, q)] + [p["kind", "logits"].requires_grad_()]
    found = kl_divergence(MaskedComposite(p, **options), MaskedComposite(q, **options))
    assert all(x.isfinite().all() for x in (found, *torch.autograd.grad(found, leaves)))


def test_it_keeps_its_own_masks_and_pickles():
    params, options = game((4,))
    options["distribution_map"]["target"] = torchrl.modules.MaskedCategorical
    dist, expected = MaskedComposite(params, **options), build((4,)).entropy()
    params["target", "mask"].fill_(True), params["kind", "mask"].fill_(False)
    assert_close(pickle.loads(pickle.dumps(dist)).expand((2, 4)).entropy(), expected.expand(2, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"when": {"target": {"type": [1]}}}, "when names 'type', but the heads are kind, target, power"),
        ({"given": {"aim": "kind"}}, "given names 'aim'"),
        ({"given": {"target": ["kind"]}}, r"given names \['kind'\].*one head"),
        ({"name_map": {"aim": "x"}}, "name_map names 'aim'"),
        ({"when": {"kind": {"target": [0]}}}, "cycle among kind, target"),
        ({"when": {"kind": {"kind": [0]}}}, "cycle"),
        ({"when": {"power": [2]}}, r"when holds \[2\] for 'power'"),
        ({"when": {"power": {"kind": [3]}}}, "kind is 3.*from 0 to 2"),
        ({"when": {"target": {"power": [0]}}}, "IndependentNormal does not pick one"),
        ({"given": {"target": "kind", "power": "kind"}}, r"power is given kind.*loc \[5, 1\].*\[5, 3, n\]"),
        ({"given": None}, r"mask \[5, 3, 3\].*leaves an axis.*given"),
        (
            {"distribution_map": {"aim": Categorical}, "when": None, "given": None},
            "no arguments for the head aim",
        ),
    ],
)
def test_a_wrong_description_is_named(changes, message):
    with pytest.raises(ShapeError, match=message):
        build((5,), **changes)


def test_a_wrong_action_is_named():
    dist = build((4,))
    action = dist.sample().set("kind", torch.tensor([0, 1, 2, 2]))
    for wrong, message in [
        (action["kind"], r"set_keys\(action=\['kind', 'target', 'power'\]\)"),
        (action.exclude("power"), "power is missing"),
        (
            action.copy().set("target", one_hot(action["target"], 3)),
            r"target is \[4, 3\], but its head gives \[4\]",
        ),
        (action.copy().set("kind", action["kind"] + 1), "holds 3"),
        (action.copy().set("target", torch.tensor([0, 0, 1, -1])), "holds -1"),
    ]:
        with pytest.raises(ShapeError, match=message):
            dist.log_prob(wrong)
    assert dist.log_prob(action.set("target", torch.full((4,), 2)))["target_log_prob"].isinf().tolist() == [
        0,
        1,
        0,
        0,
    ]


@slow_on_every_version
def test_it_compiles_as_one_graph():
    params, options = game((4,))

    def scores(params, action):
        dist = MaskedComposite(params, **options)
        return (
            dist.log_prob(action).to_dict(),
            dist.entropy(),
            dist.mode["target"],
            dist.sample()["kind"].shape,
        )

    action = build((4,)).sample()
    assert_close(
        torch.compile(scores, fullgraph=True, backend="eager")(params, action), scores(params, action)
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_params_with_no_batch_size(rows):
    params, options = game((rows,))
    bare = MaskedComposite(TensorDict(params.to_dict()), **options)
    assert_close(bare.mode.to_dict(), build((rows,)).mode.to_dict())
    assert_close(bare.log_prob(bare.mode).to_dict(), build((rows,)).log_prob(bare.mode).to_dict())


def test_a_slate_as_an_argument():
    params, options = game((50,), extra_kwargs={"target": {"k": 2}})
    options["distribution_map"]["target"] = MaskedPlackettLuce
    dist = MaskedComposite(params, **options)
    action = dist.sample()
    mask = params["target", "mask"][range(50), action["kind"]]
    expected = MaskedPlackettLuce(params["target", "logits"], mask=mask, k=2).log_prob(action["target"])
    action["target"][action["kind"] == 0] = 0
    assert_close(dist.log_prob(action)["target_log_prob"], expected)
    assert dist.entropy().isfinite().all()


@pytest.mark.parametrize("junk", [0.0, torch.nan])
def test_the_unused_rows_of_a_table_may_hold_anything(junk):
    params, options = game((4,), given={"target": "kind", "power": "kind"})
    found = []
    for scale in torch.ones(4, 3, 1), torch.tensor([junk, junk, 1]).expand(4, 3).unsqueeze(-1).clone():
        dist = MaskedComposite(params.set(("power", "scale"), scale.requires_grad_()), **options)
        action = dist.mode.set("kind", torch.tensor([0, 1, 2, 2])).set("target", torch.ones(4).long())
        total = (sum(dist.log_prob(action).values()) + dist.entropy()).sum()
        found.append([total, torch.autograd.grad(total, scale)])
    assert_close(*found)
