"""Lazy stacks and jagged tensors give the right value, or an error that shows how to pad."""

import copy

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss
from torchrl.objectives.value import GAE

import torchrl_shapes
from torchrl_shapes import LossSpec, ShapeError, check, valid_mean, wrap

from ..objectives.cases import LOSSES, Case, assert_same, results, unrelated_steps
from ..objectives.test_estimators import assert_estimates, by_definition, make, networks, rollout
from ..objectives.test_own_forward import Own, with_gradients
from ..objectives.test_policies import layer
from ..objectives.test_unusual_networks import actor

MASK = ("collector", "mask")
WIDTHS = (1, 2, 3)


class EachAgent(TensorDictModuleBase):
    """Runs `net` on each agent's observation, padded with zeros."""

    def __init__(self, net):
        super().__init__()
        self.module, self.in_keys, self.out_keys = net.module, net.in_keys, net.out_keys

    def forward(self, data):
        seen = [part["observation"] for part in data["agents"].unbind(-1)]
        seen = torch.stack([pad(x, (0, 3 - x.shape[-1])) for x in seen], -2)
        return data.set(self.out_keys[0], self.module(seen))


class Unlike(Case):
    """Three agents whose observations differ in width. `batch` has them padded."""

    def __init__(self, name, shape):
        super().__init__(name, shape, (3,), nested=True)
        for group in self.batch["agents"], self.batch["next", "agents"]:
            group["observation"] = group["observation"] * torch.ones(3, 3).tril()

    def net(self, *args):
        return EachAgent(super().net(*args))

    def lazy(self, widths=WIDTHS):
        batch = self.batch.clone()
        for key in "agents", ("next", "agents"):
            parts = batch[key].unbind(-1)
            parts = [
                x.set("observation", x["observation"][..., :n]) for x, n in zip(parts, widths, strict=True)
            ]
            batch[key] = lazy_stack(parts, batch.ndim)
        return batch


def loss_of(case):
    return wrap(case.loss(**{"scalar_output_mode": "exclude"} if case.name in ("SAC", "IQL") else {}))


@pytest.mark.filterwarnings("ignore:Advantages are normalised")
@pytest.mark.parametrize("widths", [WIDTHS, (3, 3, 3)])
@pytest.mark.parametrize("shape", [(3,), (5,), (3, 3)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_lazy_group_of_agents(name, shape, widths):
    case = Unlike(name, shape)
    assert_same(results(loss_of(case), case.lazy(widths)), results(loss_of(case), case.batch))


@pytest.mark.parametrize("name", ["ClipPPO", "DQN"])
@pytest.mark.parametrize("change", ["padding", "dead agents", "stray axis", "lazy steps"])
def test_a_lazy_group_in_other_layouts(name, change):
    case = Unlike(name, (3,))
    losses = loss_of(case), loss_of(case)
    if change in ("padding", "dead agents"):
        valid = torch.arange(3) < 2 if change == "padding" else torch.eye(3) == 0
        case.batch["alive"], case.batch["agents", "observation"][~valid] = valid, torch.nan
        losses[0].loss_mask_key = losses[1].loss_mask_key = "alive"
    expected = results(losses[1], case.batch)
    if change == "stray axis":
        case.batch["agents", "action"] = case.batch["agents", "action"].unsqueeze(-1)
    batch = lazy_stack(case.lazy().unbind(0)) if change == "lazy steps" else case.lazy()
    before = copy.deepcopy(batch)
    assert_same(results(losses[0], batch), expected)
    for found, given in zip(batch["agents"].unbind(1), before["agents"].unbind(1), strict=True):
        assert_close(found.select(*given.keys()).to_dict(), given.to_dict(), equal_nan=True)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("shape", [(3,), (3, 3)])
@unrelated_steps
def test_an_estimator_on_a_lazy_group(shape, shifted):
    case = Unlike("ClipPPO", shape)
    gae = wrap(GAE(gamma=0.9, lmbda=0.8, value_network=case.net(1, "state_value", {}), shifted=shifted))
    names = {name: name for name in ("reward", "done", "terminated", "advantage", "value_target")}
    gae.set_keys(**{name: case.key(key) for name, key in (names | {"value": "state_value"}).items()})
    assert_close(*(gae(batch)["agents", "advantage"] for batch in (case.lazy(), case.batch.copy())))


def test_a_users_loss_leaves_a_lazy_group_as_it_was():
    def function(loss, batch):
        return valid_mean(loss.policy.get_dist(batch).log_prob(batch["agents", "action"]), batch)

    case = Unlike("ClipPPO", (3,))
    loss = Own(function, policy=case.actor({}))
    expected = with_gradients(loss, case.batch)
    case.batch["agents", "action"] = case.batch["agents", "action"].unsqueeze(-1)
    wrap(loss, LossSpec(policy="policy", action=("agents", "action")))
    assert_close(with_gradients(loss, batch := case.lazy()), expected)
    loss(batch)
    assert batch["agents", "action"].shape == (3, 3, 1)


def test_check_on_a_lazy_group():
    case = Unlike("ClipPPO", (3,))
    assert check(case.lazy(), loss_of(case), on_policy=False).ok
    assert not check(case.lazy(), case.loss(), on_policy=False).ok  # TorchRL transposes the stored action


def test_torchrls_own_step_never_reads_a_lazy_group():
    class Stepping(ClipPPOLoss):
        def _log_weight(self, *args, **kwargs):
            return super()._log_weight(*args, **kwargs)

    case = Unlike("ClipPPO", (3,))
    loss = case.loss()
    loss.__class__ = Stepping
    assert_same(results(wrap(loss), case.lazy((3, 3, 3))), results(case.loss(), case.batch))
    with pytest.raises(ShapeError, match=r"observation.* in two parts of a lazy stack"):
        loss(case.lazy())


def candidates():
    steps = [
        TensorDict(
            candidates=torch.randn(n, 3),
            observation=torch.randn(3),
            action_mask=torch.arange(n) > 0,
            action=torch.tensor(2),
            action_log_prob=-torch.rand(()),
            advantage=torch.randn(1),
            value_target=torch.randn(1),
        )
        for n in (3, 6, 4)
    ]
    net = TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Flatten(-2)), ["candidates"], ["logits"])
    return steps, net


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize("kind", ["lazy", "jagged"])
def test_steps_with_different_numbers_of_candidates(kind, is_masked):
    steps, net = candidates()
    keys = {"logits": "logits", "mask": "action_mask"} if is_masked else ["logits"]
    cls = torchrl_shapes.MaskedCategorical if is_masked else torch.distributions.Categorical
    loss = wrap(ClipPPOLoss(actor(net, keys, cls), layer(1, "state_value")))
    ragged = {key: [step[key] for step in steps] for key in ("candidates", "action_mask")}
    regular = torch.stack([step.exclude(*ragged) for step in steps])
    jagged = {key: torch.nested.nested_tensor(parts, layout=torch.jagged) for key, parts in ragged.items()}
    batch = lazy_stack(steps) if kind == "lazy" else regular.copy().update(jagged)
    with pytest.raises(
        ShapeError, match=r"(?s)(action_mask|candidates|logits) (has parts|is a jagged).*pad_sequence"
    ):
        loss(batch)
    # Each fix that the error advises.
    if kind == "lazy":
        regular.update({key: pad_sequence(parts, batch_first=True) for key, parts in ragged.items()})
    else:
        regular.update({key: x.to_padded_tensor(0) for key, x in jagged.items()})
    if is_masked:
        expected = torch.stack([loss(step.unsqueeze(0))["loss_objective"] for step in steps]).mean()
        assert_close(loss(regular)["loss_objective"], expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits, mask: torchrl_shapes.MaskedCategorical(logits, mask=mask),
        lambda logits, mask: torchrl_shapes.MaskedOneHotCategorical(logits, mask=mask),
        lambda logits, mask: torchrl_shapes.MaskedMultiCategorical(logits, mask=mask, nvec=[3]),
        lambda logits, mask: torchrl_shapes.masked_entropy(logits, None),
        lambda logits, mask: torchrl_shapes.masked_cross_entropy(logits, mask.long(), logits),
        lambda logits, mask: torchrl_shapes.MaskedLinear(3, 3)(logits, mask),
    ],
)
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")
def test_jagged_logits(use, layout):
    logits = torch.nested.nested_tensor([torch.randn(3), torch.randn(3)], layout=layout)
    mask = torch.nested.nested_tensor([torch.ones(3).bool()] * 2, layout=layout)
    with pytest.raises(ShapeError, match=r"(?s)is a jagged tensor.*to_padded_tensor"):
        use(logits, mask)


def test_a_jagged_observation_that_the_networks_pool():
    class Pooling(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(1))

    case, sets = Case("ClipPPO", (4,)), [torch.randn(n, 3) for n in (2, 5, 1, 3)]
    net, critic = (
        TensorDictModule(Pooling(3, n), ["set"], [key]) for n, key in ((4, "logits"), (1, "state_value"))
    )
    loss = ClipPPOLoss(
        actor(net, {"logits": "logits", "mask": "action_mask"}, torchrl_shapes.MaskedCategorical), critic
    )
    expected = results(loss, case.batch.copy().set("set", pad_sequence(sets, batch_first=True))[:3])
    batch = case.batch.update(
        {"set": torch.nested.nested_tensor(sets, layout=torch.jagged), MASK: torch.arange(4) < 3}
    )
    assert_same(results(wrap(loss), batch), expected)
    batch["set"] = torch.nested.nested_tensor([*sets[:3], sets[3] * torch.nan], layout=torch.jagged)
    with pytest.raises(ShapeError, match=r"set is a jagged tensor.*padding"):
        loss(batch)


def test_a_shifted_estimator_on_a_lazy_group_with_one_truncated_row():
    """The other rows then have spare places, which are filled from the first step."""
    batch = rollout(3, 4, (2,), ending=0)
    batch["next", "done"] = (
        batch["next", "done"].clone().index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(True))
    )
    expected, group = by_definition(GAE, batch), ("agents", "observation")
    for part in batch, batch["next"]:
        each = [TensorDict(observation=x, batch_size=[3, 4]) for x in part.pop("observation").unbind(2)]
        part["agents"] = lazy_stack(each, 2)
    critic = TensorDictModule(networks()[1][0].module, [group], ["state_value"])
    assert_estimates(wrap(make(GAE, value_network=critic, shifted=True))(batch), expected)


@tensorclass
class Steps:
    observation: torch.Tensor
    action_mask: torch.Tensor
    action: torch.Tensor
    action_log_prob: torch.Tensor
    logits: torch.Tensor
    advantage: torch.Tensor
    value_target: torch.Tensor
    state_value: torch.Tensor


class Doubled(ClipPPOLoss):
    def loss_critic(self, tensordict):
        loss, *metrics = super().loss_critic(tensordict)
        return 2 * loss, *metrics


@pytest.mark.parametrize("cls", [ClipPPOLoss, KLPENPPOLoss, Doubled])
def test_a_tensorclass(cls):
    case = Case("ClipPPO")
    batch = case.batch.exclude("next").set("value_target", case.batch["value_target"][:, 0])
    actor, critic = case.actor({}), case.net(1, "state_value", {})
    found, expected = (
        wrap(cls(actor, critic, clip_value=0.2, normalize_advantage=True))(x).to_dict()
        for x in (Steps.from_tensordict(batch.clone()), batch)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["ClipPPO", "DQN"])
def test_a_view_of_some_rows_is_not_written_to(name):
    case = Case(name)
    loss, before = wrap(case.loss(**{"double_dqn": True} if name == "DQN" else {})), case.batch.clone()
    assert_close(loss(case.batch._get_sub_tensordict(slice(4))).to_dict(), loss(before[:4]).to_dict())
    assert (case.batch.select(*before.keys()) == before).all()


@tensorclass
class Seen:
    observation: torch.Tensor


def test_observations_in_a_nested_tensorclass_show_where_rows_meet():
    batch = rollout(3, 4, ending=0).exclude("collector", "step_count")
    expected, flat = by_definition(GAE, batch).reshape(-1), batch.reshape(-1)
    for part in flat, flat["next"]:
        part["seen"] = Seen(part.pop("observation"), batch_size=[12])
    critic = TensorDictModule(networks()[1][0].module, [("seen", "observation")], ["state_value"])
    with pytest.warns(torchrl_shapes.ShapeWarning, match="observation is not.*we cut"):
        assert_estimates(wrap(make(GAE, value_network=critic))(flat), expected)


def test_torchrls_own_step_never_reads_a_lazy_stack_of_steps():
    class Mine(ClipPPOLoss):
        def _log_weight(self, *args, **kwargs):
            return super()._log_weight(*args, **kwargs)

    case = Case("ClipPPO", (4, 4))
    loss = wrap(Mine(case.actor({}), case.net(1, "state_value", {})))
    steps = [x.clone().set("info", torch.zeros(4, at + 1)) for at, x in enumerate(case.batch.unbind(1))]
    with pytest.raises(ShapeError, match=r"'info'.*leave the entry out"):
        loss(lazy_stack(steps, 1))
    assert_same(results(loss, lazy_stack(steps, 1).exclude("info")), results(loss, case.batch))


@tensorclass
class Rollout:
    observation: torch.Tensor
    collector: TensorDict
    next: TensorDict
    state_value: torch.Tensor = None
    advantage: torch.Tensor = None
    value_target: torch.Tensor = None


def test_an_estimator_on_a_tensorclass():
    batch = rollout()
    steps = Rollout.from_tensordict(batch.select("observation", "collector", "next").reshape(-1))
    assert wrap(make(GAE))(steps) is steps
    assert_estimates(steps.to_tensordict(), by_definition(GAE, batch).reshape(-1))
