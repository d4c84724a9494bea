"""A distribution or factory that a user wrote gets its inputs as they were stored."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torchrl.modules
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictSequential,
)
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.testing import assert_close
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss

import torchrl_shapes
from torchrl_shapes import ShapeError, check, wrap

from ..objectives.cases import Case, assert_same, results
from ..objectives.test_policies import collect, layer
from ..objectives.test_unusual_networks import actor, assert_unchanged_by_wrap, normal_head
from ..strategies import legal_rows
from ..versions import compiles_users_code, since, slow_on_every_version

MASK = ("collector", "mask")


def ppo(policy, cls=ClipPPOLoss, **options):
    torch.manual_seed(1)
    return cls(policy, layer(1, "state_value"), **options)


class Optional(Distribution):
    """A Gaussian that counts only where it is used."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, loc, scale, used):
        self.normal, self.used = Independent(Normal(loc, scale), 1), used
        super().__init__(self.normal.batch_shape, self.normal.event_shape)

    def sample(self, sample_shape=()):
        return self.normal.sample(sample_shape)

    def log_prob(self, value):
        return self.normal.log_prob(value) * self.used

    def entropy(self):
        return self.normal.entropy() * self.used


@pytest.mark.parametrize("cls", [ClipPPOLoss, A2CLoss])
@pytest.mark.parametrize(("rows", "width"), [(24, 1), (3, 3), (2, 1), (1, 1)])
def test_a_flag_for_each_row(rows, width, cls):
    policy = actor(normal_head(width), ["loc", "scale", "used"], Optional)
    batch = collect(policy, (rows,), used=torch.arange(rows) % 3 < 2)
    assert_unchanged_by_wrap(ppo(policy, cls), batch)
    assert check(batch, ppo(policy, cls)).findings == check(batch, wrap(ppo(policy, cls))).findings == ()


def test_a_flag_for_each_row_with_padding():
    policy = actor(normal_head(1), ["loc", "scale", "used"], Optional)
    batch, valid = collect(policy, (24,), used=(torch.arange(24) % 3 > 0).float()), torch.arange(24) < 17
    padded = batch.clone().masked_fill_(~valid, torch.nan).set(MASK, valid)
    assert_same(results(wrap(ppo(policy)), padded), results(ppo(policy), batch[:17]))


def test_a_head_of_a_composite():
    net = TensorDictSequential(
        normal_head(1, outputs=[("params", "aim", "loc"), ("params", "aim", "scale")]),
        TensorDictModule(lambda x: x[..., 0] > 0, ["observation"], [("params", "aim", "used")]),
        layer(3, ("params", "kind", "logits")),
    )
    heads = {"aim": Optional, "kind": Categorical}
    policy = actor(net, ["params"], CompositeDistribution, distribution_map=heads)
    assert_unchanged_by_wrap(ppo(policy), collect(policy, (24,)))


class ByHand(Distribution):
    """It declares the batch shape of its logits, and its `gather` does not notice an outer product."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, logits, masks):
        self.table = torch.where(masks, logits, -1e9).log_softmax(-1)
        super().__init__(logits.shape[:-1])

    def log_prob(self, value):
        return self.table.gather(-1, value.unsqueeze(-1)).squeeze(-1)

    def entropy(self):
        return -(self.table.exp() * self.table).sum(-1)


def additive(mask):
    return torch.where(mask, 0, -torch.inf)


# For each: the factory, its name for the mask, and what is stored for a bool mask `[*rows, n]`.
FACTORIES = {
    "takes the axis itself": (
        lambda logits, mask: torchrl.modules.MaskedCategorical(logits, mask=mask[..., 0, :]),
        "mask",
        lambda mask: mask.unsqueeze(-2),
    ),
    "takes axis 1 itself": (
        lambda logits, mask: torchrl_shapes.MaskedCategorical(logits, mask=mask[:, 0]),
        "mask",
        lambda mask: mask.unsqueeze(1),
    ),
    "passes it on": (
        lambda logits, mask: torchrl.modules.MaskedCategorical(logits, mask=mask),
        "mask",
        lambda mask: mask.unsqueeze(1),
    ),
    "passes it on to ours": (
        lambda logits, mask: torchrl_shapes.MaskedCategorical(logits, mask=mask),
        "mask",
        lambda mask: mask.unsqueeze(1),
    ),
    "needs bool": (
        lambda logits, mask: Categorical(logits=logits.masked_fill(~mask, -torch.inf)),
        "mask",
        lambda mask: mask.char(),
    ),
    "needs floats": (
        lambda logits, mask: Categorical(logits=logits - 1e9 * (1 - mask)),
        "mask",
        lambda mask: mask.float(),
    ),
    "True forbids": (
        lambda logits, mask: Categorical(logits=logits.masked_fill(mask, -torch.inf)),
        "mask",
        lambda mask: ~mask,
    ),
    "additive": (lambda logits, mask: Categorical(logits=logits + mask), "mask", additive),
    "additive, with an axis": (
        lambda logits, mask: Categorical(logits=logits + mask),
        "mask",
        lambda mask: additive(mask).unsqueeze(1),
    ),
    "by hand": (ByHand, "masks", lambda mask: mask.unsqueeze(1)),
}


def with_factory(name, shape, agents=(), cls=ClipPPOLoss):
    """A loss, its batch, and the results of plain TorchRL's own class on the clean batch."""
    factory, argument, store = FACTORIES[name]
    case = Case("ClipPPO", shape, agents, n=6)
    policy = case.actor({})
    expected = results(ppo(policy, cls), case.batch)
    own = actor(policy[0], {"logits": "logits", argument: "action_mask"}, factory)
    return ppo(own, cls), case.batch.copy().set("action_mask", store(case.batch["action_mask"])), expected


@slow_on_every_version
@pytest.mark.parametrize("action", [lambda x: x, lambda x: x.unsqueeze(-1)], ids=["flat", "column"])
@pytest.mark.parametrize(
    ("shape", "agents"), [((6,), ()), ((12,), ()), ((1,), ()), ((6,), (6,)), ((5,), (2,))]
)
@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_gets_the_mask_that_it_was_written_for(name, shape, agents, action):
    loss, batch, expected = with_factory(name, shape, agents)
    wrap(loss)
    batch["action"] = action(batch["action"])
    for _ in range(2):  # the second needs no trial
        assert_same(results(loss, batch), expected, squeeze=True)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_on_a_padded_batch(name):
    loss, batch, expected = with_factory(name, (6,))
    padded = torch.cat([batch, batch.clone().zero_()[:3]]).set(MASK, torch.arange(9) < 6)
    assert_same(results(wrap(loss), padded), expected)


def test_a_factory_is_tried_once_and_only_on_what_was_stored():
    seen = []

    def factory(logits, mask):
        seen.append(tuple(mask.shape))
        return torchrl.modules.MaskedCategorical(logits, mask=mask[:, 0])

    loss, batch, _ = with_factory("takes axis 1 itself", (12,))
    loss.actor_network[-1].distribution_class = factory
    wrap(loss)(batch), loss(batch)
    assert seen == [(12, 1, 6)] * 3


@slow_on_every_version
def test_a_trial_takes_linear_memory():
    loss, batch, expected = with_factory("passes it on", (200_000,))
    assert_same(results(wrap(loss), batch), expected)


@pytest.mark.parametrize("spreads", [False, True])
def test_a_teams_mask_with_as_many_steps_as_agents(spreads):
    def factory(logits, mask):
        return torchrl.modules.MaskedCategorical(logits, mask=mask.unsqueeze(1) if spreads else mask)

    case, mask = Case("ClipPPO", (3,), (3,)), legal_rows((3,), [4])[0].index_fill(1, torch.tensor(0), True)
    case.batch["action"].zero_()
    policy = case.actor({})
    expected = results(ppo(policy), case.batch.copy().set("action_mask", mask.unsqueeze(1).expand(3, 3, 4)))
    own = actor(policy[0], {"logits": "logits", "mask": "action_mask"}, factory)
    assert_same(results(wrap(ppo(own)), case.batch.set("action_mask", mask)), expected)


class Summing(Normal):
    keepdim = False

    def log_prob(self, value):
        return super().log_prob(value).sum(-1, keepdim=self.keepdim)

    def entropy(self):
        return super().entropy().sum(-1)


class SummingToColumn(Summing):
    keepdim = True


@pytest.mark.parametrize("loss", [ClipPPOLoss, KLPENPPOLoss])
@pytest.mark.parametrize("cls", [Summing, SummingToColumn])
@pytest.mark.parametrize(("rows", "width"), [(5, 2), (3, 3), (4, 1)])
def test_a_normal_that_sums_its_own_components(rows, width, cls, loss):
    net = normal_head(width)
    usual = actor(net, ["loc", "scale"], torchrl.modules.IndependentNormal)
    batch = collect(usual, (rows,))
    batch["loc"], batch["action_log_prob"] = batch["loc"] + 0.1, batch["action_log_prob"] + 0.1
    assert_same(
        results(wrap(ppo(actor(net, ["loc", "scale"], cls), loss)), batch), results(ppo(usual, loss), batch)
    )


class Columns(Categorical):
    """Its actions are `[*batch, 1]`."""

    def log_prob(self, value):
        return self.logits.gather(-1, value)


class BuildsItself(torchrl.modules.ProbabilisticActor):
    def get_dist(self, tensordict):
        return Columns(logits=self[0](tensordict)["logits"])


@pytest.mark.parametrize("cls", [torchrl.modules.ProbabilisticActor, BuildsItself])
@pytest.mark.parametrize("rows", [4, 7])
def test_the_action_keeps_its_stored_shape(rows, cls):
    net, batch = layer(4, "logits"), Case("ClipPPO", (rows,)).batch
    expected = results(ppo(actor(net, ["logits"], Categorical)), batch)
    policy = cls(net, ["logits"], distribution_class=Columns, return_log_prob=True)
    assert_same(results(wrap(ppo(policy)), batch.set("action", batch["action"].unsqueeze(-1))), expected)


class TakesTheAxis(ProbabilisticTensorDictModule):
    def get_dist(self, tensordict):
        return torchrl.modules.MaskedCategorical(tensordict["logits"], mask=tensordict["action_mask"][:, 0])


@pytest.mark.parametrize("rows", [6, 12])
def test_a_module_with_its_own_get_dist(rows):
    loss, batch, expected = with_factory("takes axis 1 itself", (rows,))
    keys = {"logits": "logits", "mask": "action_mask"}
    last = TakesTheAxis(keys, ["action"], distribution_class=Categorical, return_log_prob=True)
    policy = torchrl.modules.SafeProbabilisticTensorDictSequential(loss.actor_network[0], last)
    assert_same(
        results(wrap(ppo(policy, functional=False)), batch)["loss_objective"], expected["loss_objective"]
    )


@pytest.mark.parametrize("cls", [ClipPPOLoss, A2CLoss])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[-1]], ids=["actor", "last module"])
def test_a_get_dist_on_the_instance(part, cls):
    def hotter(policy, tensordict):
        return Categorical(logits=policy[0](tensordict)["logits"] / 3)

    case = Case("ClipPPO")
    policy = case.actor({})
    part(policy).get_dist = partial(hotter, policy)
    loss = ppo(policy, cls, functional=False)
    dist = hotter(policy, case.batch.copy())
    assert_close(wrap(loss)(case.batch)["entropy"], dist.entropy().mean())


@since(0, 14, why="SAC with a mask")
def test_sac_reads_the_logits_of_a_users_class():
    class Own(Categorical):
        def __init__(self, logits, mask):
            super().__init__(logits=logits.masked_fill(~mask, -1e4))

    case = Case("SAC")
    loss = case.loss({"logits": (1, 4)}, scalar_output_mode="exclude")
    loss.actor_network[-1].distribution_class, loss.actor_network[-1].distribution_kwargs = Own, {}
    batch = case.batch.clone()
    for key in "action_mask", ("next", "action_mask"):
        batch[key] = batch[key].unsqueeze(1)
    assert_same(results(wrap(loss), batch), results(case.reference(scalar_output_mode="exclude"), case.batch))


def test_what_fits_in_no_way_is_named():
    loss, batch, _ = with_factory("by hand", (12,))
    with pytest.raises(ShapeError, match=r"ByHand does not give.*action_mask \[12, 1, 5\]") as caught:
        wrap(loss)(batch.set("action_mask", batch["action_mask"][..., :5]))
    assert caught.value.entry == "action_mask"


@slow_on_every_version
@since(0, 14, why="an entropy bonus that does not branch on values")
@compiles_users_code
def test_a_users_distribution_compiles_as_one_graph():
    policy = actor(normal_head(2), ["loc", "scale"], Summing, validate_args=False)
    loss, batch = wrap(ppo(policy)), collect(policy, (5,))
    compiled = torch.compile(copy.deepcopy(loss), fullgraph=True, backend="eager")
    assert_close(compiled(batch).to_dict(), loss(batch).to_dict())


@slow_on_every_version
@compiles_users_code
def test_a_trial_under_compile():
    loss, batch, expected = with_factory("passes it on to ours", (6,))
    found = torch.compile(wrap(loss), backend="eager")(batch)
    assert_close(found["loss_objective"], expected["loss_objective"])


@slow_on_every_version
@pytest.mark.parametrize("name", ["passes it on to ours", "additive"])
@compiles_users_code
def test_a_factory_on_a_padded_batch_compiles_as_one_graph(name):
    loss, batch, _ = with_factory(name, (6,))
    batch.update({MASK: torch.arange(6) < 4, "action_mask": batch["action_mask"].reshape(6, 6)})
    found = torch.compile(wrap(loss), fullgraph=name != "additive", backend="eager")(batch)
    assert_close(found.to_dict(), loss(batch).to_dict())


class Delegating:
    def __init__(self, logits):
        self.inner = Categorical(logits=logits)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclass(frozen=True, slots=True)
class Frozen:
    logits: torch.Tensor

    def log_prob(self, value):
        return Categorical(logits=self.logits).log_prob(value)

    def entropy(self):
        return Categorical(logits=self.logits).entropy()


@pytest.mark.parametrize("cls", [Delegating, Frozen])
def test_an_object_that_only_acts_like_a_distribution(cls):
    assert_unchanged_by_wrap(ppo(actor(layer(4, "logits"), ["logits"], cls)), Case("ClipPPO").batch)


ACROSS_AGENTS = {
    "a team's goal": (lambda logits, extra: logits + extra.sum(-1)[:, None, None] * torch.arange(4), "goal"),
    "the others' logits": (lambda logits, extra: logits - logits.mean(-2, keepdim=True) / 2, "goal"),
    "who is alive": (
        lambda logits, extra: logits - (logits * extra[..., None]).sum(-2, keepdim=True),
        "alive",
    ),
}


@pytest.mark.parametrize("name", ACROSS_AGENTS)
@pytest.mark.parametrize("setting", ["loss_mask_key", "turn_key"])
def test_excluded_agents_keep_what_they_really_hold(name, setting):
    scores, key = ACROSS_AGENTS[name]
    keys = {"logits": "logits", "extra": key}
    policy = actor(layer(4, "logits"), keys, lambda logits, extra: Categorical(logits=scores(logits, extra)))
    alive = torch.rand(8, 3) < 0.7
    batch = collect(policy, (8, 3), goal=torch.eye(3).repeat(3, 1)[:8], alive=alive)
    loss = wrap(ppo(policy), turn_key="alive" if setting == "turn_key" else None)
    loss.loss_mask_key = None if setting == "turn_key" else "alive"
    assert_close(loss(batch)["loss_objective"], -batch["advantage"][alive].mean())
