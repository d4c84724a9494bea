"""A network in a user's loss gets the stored entries, on whichever route it is called."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchrl.modules import QValueModule
from torchrl.objectives import ClipPPOLoss, DQNLoss, IQLLoss, SoftUpdate

from torchrl_shapes import (
    LossSpec,
    MaskedCategorical,
    ShapeError,
    check,
    masked_cross_entropy,
    masked_log_prob,
    valid_mean,
    wrap,
)

from ..objectives.cases import Case, assert_same, results
from ..objectives.test_own_forward import Own, with_gradients
from ..objectives.test_policies import layer
from ..objectives.test_unusual_networks import actor
from ..versions import compiles_users_code, since, slow_on_every_version

MASK = ("collector", "mask")


class TimesAction(nn.Linear):
    def forward(self, observation, action):
        return super().forward(observation * action)


def q_network():
    return TensorDictModule(TimesAction(3, 1), ["observation", "action"], ["state_action_value"])


def column_actions(rows):
    batch = Case("DQN", (rows,)).batch
    return batch.set("action", batch["action"].unsqueeze(-1))


@pytest.mark.parametrize("rows", [3, 6])
@pytest.mark.parametrize("options", [{}, {"deactivate_vmap": True}])
def test_an_ensemble_under_vmap(rows, options):
    policy = actor(layer(4, "logits"), ["logits"], Categorical)
    loss = IQLLoss(policy, q_network(), layer(1, "state_value"), **options)
    SoftUpdate(loss, eps=0.9)
    batch = column_actions(rows)
    found = wrap(copy.deepcopy(loss), LossSpec(policy="actor_network"))(batch.copy())
    assert_close(found["loss_qvalue"], loss.qvalue_loss(batch.copy())[0])
    assert_close(found["loss_value"], loss.value_loss(batch.copy())[0])
    wrap(loss, LossSpec(policy="actor_network"))
    assert_close(loss(batch.copy())["loss_qvalue"], found["loss_qvalue"])
    assert not loss.qvalue_network._forward_pre_hooks


ROUTES = {
    "attribute": lambda loss, batch: loss.q(batch),
    "list": lambda loss, batch: loss.several[0](batch),
    "clone": lambda loss, batch: loss.q(batch.clone()),
    "some rows": lambda loss, batch: loss.q(batch[torch.tensor([2, 0, 1])]),
    "selected": lambda loss, batch: loss.q(batch.select("observation", "action")),
    "target parameters": lambda loss, batch: torch.func.functional_call(
        loss.q, {name: 2 * x for name, x in loss.q.named_parameters()}, (batch,)
    ),
}


@pytest.mark.parametrize("named", [{}, {"value_networks": {"q": "state_action_value"}}])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [3, 6])
def test_a_network_that_reads_the_action(rows, route, named):
    def function(loss, batch):
        value = ROUTES[route](loss, batch)["state_action_value"]
        assert batch["action"].ndim == 2 - hasattr(loss, "_shapes_spec")  # the loss itself keeps its view
        return value.square().mean()

    policy = actor(layer(4, "logits"), ["logits"], Categorical)
    loss = Own(function, policy=policy, q=q_network(), several=nn.ModuleList([q_network()]))
    expected = with_gradients(loss, batch := column_actions(rows))
    assert_close(with_gradients(wrap(loss, LossSpec(policy="policy", **named)), batch), expected)


def flat_critic():
    return TensorDictModule(
        nn.Sequential(nn.Linear(3, 1), nn.Tanh(), nn.Flatten(0)), ["observation"], ["state_value"]
    )


def checkpointed(reentrant):
    def terms(loss, batch, observation):
        data = batch.copy().set("observation", observation)
        error = loss.critic(data)["state_value"].reshape(-1, 1) - batch["next", "reward"]
        if hasattr(loss, "_shapes_spec"):
            error = loss.critic(data)["state_value"] - batch["next", "reward"]
        return valid_mean(error.square()[:, 0] - loss.policy.get_dist(data).log_prob(batch["action"]), batch)

    def function(loss, batch):
        observation = batch["observation"] * loss.scale.weight[0]
        return checkpoint(lambda x: terms(loss, batch, x), observation, use_reentrant=reentrant)

    return function


def gradients(loss, *batches):
    loss.zero_grad()
    sum(loss(batch.copy()) for batch in batches).backward()
    return [x.grad.clone() for x in loss.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_named_networks_under_checkpoint(reentrant, padded):
    cases = Case("DQN", (6,)), Case("DQN", (4,), seed=1)
    networks = {"policy": cases[0].actor({}), "critic": flat_critic(), "scale": nn.Linear(3, 1, bias=False)}
    loss, batches = Own(checkpointed(reentrant), **networks), [case.batch for case in cases]
    expected = gradients(loss, *(x[: len(x) - 2 * padded] for x in batches))
    for batch in batches:
        batch["action_mask"] = batch["action_mask"].unsqueeze(1)
        if padded:
            batch[MASK] = torch.arange(len(batch)) < len(batch) - 2
    wrap(loss, LossSpec(policy="policy", value_networks="critic", scalars=[("next", "reward")]))
    assert_close(gradients(loss, *batches), expected)
    assert loss.critic(batches[0].copy())["state_value"].shape == (6,)  # outside a call, it is the network


def test_an_unnamed_network_under_checkpoint_is_refused():
    def function(loss, batch):
        return (
            checkpoint(lambda: loss.q(batch.copy())["state_action_value"], use_reentrant=False)
            .square()
            .mean()
        )

    loss = Own(function, policy=actor(layer(4, "logits"), ["logits"], Categorical), q=q_network())
    expected = with_gradients(loss, batch := column_actions(3))
    with pytest.raises(ShapeError, match=r"reads action under checkpoint.*Name the network"):
        wrap(loss, LossSpec(policy="policy"))(batch)
    wrap(loss, LossSpec(policy="policy", value_networks={"q": "state_action_value"}))
    assert_close(with_gradients(loss, batch), expected)


BARE = {
    "all rows": lambda batch: TensorDict(observation=batch["observation"]),
    "some rows": lambda batch: TensorDict(observation=batch["next", "observation"][:2]),
    "stacked": lambda batch: TensorDict(observation=torch.stack([batch["observation"]] * 3)),
    "one step": lambda batch: TensorDict(observation=batch["observation"].flatten(0, -2)[0]),
    "too few batch dims": lambda batch: TensorDict(
        observation=batch["observation"], batch_size=batch.shape[:1]
    ),
}


@pytest.mark.parametrize("shape", [(3,), (5,), (3, 3)])
@pytest.mark.parametrize("bare", BARE)
def test_a_tensordict_with_no_batch_size(bare, shape):
    def function(loss, batch):
        loss.critic(data := BARE[bare](batch))
        return data["state_value"].square().mean() + loss.policy.get_dist(BARE[bare](batch)).entropy().mean()

    policy = actor(layer(4, "logits"), ["logits"], Categorical)
    loss, batch = Own(function, critic=layer(1, "state_value"), policy=policy), Case("DQN", shape).batch
    expected = with_gradients(loss, batch)
    assert_close(
        with_gradients(wrap(loss, LossSpec(policy="policy", value_networks="critic")), batch), expected
    )


def test_a_bare_tensordict_of_other_data():
    def function(loss, batch):
        return loss.critic(TensorDict(features=batch["observation"][1:] * 2))["state_value"].square().mean()

    loss, batch = Own(function, critic=layer(1, "state_value", "features")), Case("DQN").batch
    expected = with_gradients(loss, batch)
    assert_close(with_gradients(wrap(loss, LossSpec(value_networks="critic")), batch), expected)


def shares(visits):
    return visits / visits.sum(-1, keepdim=True)


TERMS = {
    "0 over 0": lambda x, data: masked_cross_entropy(x, data["action_mask"], shares(data["visits"])),
    "softmax": lambda x, data: masked_cross_entropy(x, data["action_mask"], data["visits"].log().softmax(-1)),
    "listed": lambda x, data: masked_cross_entropy(
        x,
        data["action_mask"],
        shares(data["visits"]),
        indices=torch.where(data["action_mask"], torch.arange(4), -1),
    ),
    "counted from 1": lambda x, data: masked_log_prob(x, data["action_mask"], data["move"] - 1),
    "distribution": lambda x, data: MaskedCategorical(x, mask=data["action_mask"]).log_prob(data["move"] - 1),
}


@pytest.mark.parametrize("name", TERMS)
def test_our_functions_in_a_users_loss_mind_only_the_valid_rows(name):
    def function(loss, batch):
        return valid_mean(TERMS[name](loss.net(batch["observation"]), batch), batch)

    batch, loss = Case("DQN").batch, Own(function, net=nn.Linear(3, 4))
    batch.update({"visits": torch.randint(1, 9, (6, 4)) * batch["action_mask"], "move": batch["action"] + 1})
    expected = with_gradients(loss, batch)
    padded = torch.cat([batch, batch.clone().zero_()[:3]]).set(MASK, torch.arange(9) < 6)
    assert_close(with_gradients(wrap(loss, LossSpec()), padded), expected)
    with pytest.raises(ShapeError, match="in 3 of 9 rows"):
        loss(padded.set(MASK, torch.arange(9) < 7))


@pytest.mark.parametrize("nested", [False, True])
def test_sac_skips_done_states_of_single_agents(nested):
    case = Case("SAC", (5,), (3,), nested=nested)
    expected = results(case.reference(scalar_output_mode="exclude"), case.batch)
    loss = wrap(case.loss(skip_done_states=True, scalar_output_mode="exclude"))
    assert_same(results(loss, case.batch), expected)
    after = case.batch["next", case.key("observation")]
    after[case.batch["next", case.key("terminated")][..., 0]] = torch.nan
    assert_same(results(loss, case.batch), expected)


class Clamping(nn.Linear):
    def forward(self, observation, mask):
        return super().forward(observation) + mask.float().log().clamp(min=self.lowest)


@pytest.mark.parametrize("space", ["one-hot", "categorical"])
@pytest.mark.parametrize("share", [1, 0.5])
@pytest.mark.parametrize("double_dqn", [False, True])
def test_the_lowest_float_forbids_an_action(space, share, double_dqn):
    batch, found = Case("DQN", is_one_hot=space == "one-hot").batch, []
    batch["next", "action_mask"][:3], batch["next", "terminated"][:2] = False, True
    for lowest in -torch.inf, share * torch.finfo().min:
        torch.manual_seed(0)
        net = TensorDictModule(Clamping(3, 4), ["observation", "action_mask"], ["action_value"])
        net.module.lowest = lowest
        loss = DQNLoss(
            TensorDictSequential(net, QValueModule(space)), action_space=space, double_dqn=double_dqn
        )
        SoftUpdate(loss, eps=0.9)
        found.append(results(wrap(loss), batch))
    assert found[0]["loss"].isfinite()
    assert_same(*found)


@pytest.mark.parametrize("key", ["on_turn", ("agents", "on_turn")])
@pytest.mark.parametrize("name", ["ClipPPO", "A2C"])
def test_in_keys_list_what_the_wrapped_loss_needs(name, key):
    case = Case(name, (5,), (2,), nested=True)
    batch = case.batch.update(
        {"agents": {"on_turn": torch.rand(5, 2) < 0.5, "alive": torch.rand(5, 2) < 0.8}}
    )
    loss = wrap(case.loss(), LossSpec(scalars=["weight"]), turn_key=key)
    loss.loss_mask_key, batch["weight"] = ("agents", "alive"), torch.ones(5)
    estimates = case.key("advantage"), case.key("value_target")  # TorchRL lists what it estimates them from
    assert_same(results(loss, batch.select(*loss.in_keys, *estimates)), results(loss, batch))


@since(0, 14, why="loss masks")
def test_a_subclass_names_its_own_loss_masks():
    class Picky(ClipPPOLoss):
        def _loss_mask_keys(self):
            return ["mine"]

    case = Case("ClipPPO")
    networks, mine = (case.actor({}), layer(1, "state_value")), torch.arange(6) < 4
    assert_same(
        results(wrap(Picky(*networks)), case.batch.set("mine", mine)),
        results(ClipPPOLoss(*networks), case.batch[:4]),
    )


@slow_on_every_version
@compiles_users_code
def test_an_unnamed_network_under_compile():
    def function(loss, batch):
        return loss.q(batch)["state_action_value"].square().mean()

    loss = Own(function, policy=actor(layer(4, "logits"), ["logits"], Categorical), q=q_network())
    expected = loss((batch := column_actions(3)).copy())
    assert_close(torch.compile(wrap(loss, LossSpec(policy="policy")), backend="eager")(batch), expected)


def test_check_does_not_blame_a_line_for_a_shape_that_wrap_made():
    batch = TensorDict({"x": torch.randn(5, 3), "target": torch.randn(5), "weight": torch.rand(5)}, [5])
    loss = Own(
        lambda loss, x: (loss.net(x["x"]).mean() * x["target"] * x["weight"]).mean(), net=nn.Linear(3, 1)
    )
    expected = loss(batch)
    (finding,) = check(batch, wrap(loss, LossSpec(scalars=["target"]))).findings[-1:]
    assert "right in the unwrapped loss" in finding.found
    assert "Name the other operand" in finding.fix
    assert check(batch, wrap(loss, LossSpec(scalars=["target", "weight"]))).ok
    assert_close(loss(batch), expected)
