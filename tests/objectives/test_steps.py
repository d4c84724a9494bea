"""Where a user replaces one of TorchRL's steps, our `forward` calls it, and gives plain TorchRL's losses."""

import pickle
from math import nan
from types import MethodType

import pytest
import torch
import torchrl.objectives
from tensordict.nn import TensorDictModule, TensorDictSequential, set_skip_existing
from torch.testing import assert_close
from torchrl.modules import GRUModule
from torchrl.objectives import ClipPPOLoss

import torchrl_shapes
from torchrl_shapes import ShapeError, wrap
from torchrl_shapes._private import ACTOR_CRITIC_STEPS
from torchrl_shapes._versions import HAS_LOSS_MASKS, PopArtValueNorm

from ..versions import since, slow_on_every_version
from .cases import LOSSES, POLICY_LOSSES, Case, assert_same, results
from .test_estimators import rollout
from .test_layouts import spoil

MASK = ("collector", "mask")
STEPS = [
    (name, step)
    for name in ("PPO", "ClipPPO", "KLPEN", "MAPPO", "A2C", "Reinforce")
    for step in ACTOR_CRITIC_STEPS
    if name in LOSSES and hasattr(POLICY_LOSSES[name], step) and (HAS_LOSS_MASKS or step != "_reduce_loss")
]


def halved(method):
    def step(self, *args, **kwargs):
        out = method(self, *args, **kwargs)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    return step


def in_a_subclass(loss, step):
    base = type(loss)

    def inherited(self, *args, **kwargs):
        return getattr(super(own, self), step)(*args, **kwargs)

    loss.__class__ = own = type("Own", (base,), {step: halved(inherited)})
    return loss


def on_the_instance(loss, step):
    setattr(loss, step, MethodType(halved(getattr(type(loss), step)), loss))
    return loss


ROUTES = {
    "a subclass": lambda loss, step: wrap(in_a_subclass(loss, step)),
    "a subclass of the wrapped class": lambda loss, step: in_a_subclass(wrap(loss), step),
    "the instance": lambda loss, step: on_the_instance(wrap(loss), step),
}


def losses(found):
    return {name: x for name, x in found.items() if name.startswith("loss") or "params" in name}


@slow_on_every_version
@pytest.mark.parametrize(("name", "step"), STEPS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_replaced_step_runs_on_a_padded_batch_with_a_stray_axis(name, step, route):
    case, valid = Case(name, agents=(2,) * (name == "MAPPO"), nested=name == "MAPPO"), torch.arange(6) < 4
    batch, mask = spoil(case.batch, valid, nan, -1).set(MASK, valid), case.key("action_mask")
    batch[mask] = batch[mask].unsqueeze(-2)

    def options():
        found = (
            {"normalize_advantage": step != "_scale_advantage"} if name not in ("A2C", "Reinforce") else {}
        )
        return found | ({"advantage_norm": PopArtValueNorm()} if step == "_scale_advantage" else {})

    expected = losses(results(in_a_subclass(case.reference(**options()), step), case.batch[valid]))
    assert_same(losses(results(ROUTES[route](case.loss(**options()), step), batch)), expected)
    with pytest.raises(AssertionError):  # so the step makes a difference
        assert_same(losses(results(case.reference(**options()), case.batch[valid])), expected)


class Middle(torchrl.objectives.ClipPPOLoss):
    def loss_critic(self, tensordict):
        terms, *metrics = super().loss_critic(tensordict)
        return terms + tensordict["state_value"].square(), *metrics


class Logging:
    def forward(self, tensordict):
        return super().forward(tensordict).set("logged", torch.ones(()))


class Top(Logging, Middle):
    def forward(self, tensordict):
        return super().forward(tensordict)


@pytest.mark.parametrize("cls", [Middle, Top])
def test_ours_is_the_forward_below_a_line_of_subclasses(cls):
    case, valid = Case("ClipPPO"), torch.arange(6) < 4
    networks = case.actor({}), case.net(1, "state_value", {})
    expected = cls(*networks)(case.batch[valid]).detach().to_dict()
    loss = wrap(cls(*networks))
    for each in loss, pickle.loads(pickle.dumps(loss)):
        # TorchRL's own would average its metrics over the padding too.
        assert_same(each(spoil(case.batch, valid, nan, -1).set(MASK, valid)).detach().to_dict(), expected)


@since(0, 14, why="plain TorchRL is the reference here")
def test_a_step_may_give_one_ratio_for_the_team_but_no_outer_product():
    class Team(torchrl_shapes.ClipPPOLoss):
        def _log_weight(self, tensordict, adv_shape):
            log_ratio, *rest = super()._log_weight(tensordict, adv_shape)
            return self.join(log_ratio), *rest

    case = Case("ClipPPO", (3,), (3,))
    loss = Team(case.actor({}), case.net(1, "state_value", {}))
    loss.join = lambda x: x.sum(1, keepdim=True).expand(x.shape)
    expected = loss(case.batch)["loss_objective"]
    loss.join = lambda x: x.sum(1)
    assert_same(loss(case.batch)["loss_objective"], expected)
    loss.join = lambda x: x.sum(1, keepdim=True).expand(3, 1, 5)
    with pytest.raises(ShapeError, match=r"log-probs \[3, 1, 5\] for the advantage \[3, 3, 1\]"):
        loss(case.batch)


@pytest.mark.parametrize(
    ("name", "key", "fix"),
    [
        ("ClipPPO", "action_log_prob", "return_log_prob=True"),
        ("ClipPPO", "value_target", "Run a value estimator"),
        ("KLPEN", "logits", "Keep the actor's outputs"),
    ],
)
def test_a_missing_entry_is_named(name, key, fix):
    case = Case(name)
    with pytest.raises(KeyError, match=f"has no .?{key}.*{fix}"):
        wrap(case.loss(clip_value=0.2))(case.batch.exclude(key))


def test_clip_value_without_stored_values_raises_torchrls_error():
    case, errors = Case("ClipPPO"), []
    for loss in case.loss(clip_value=0.2), wrap(case.loss(clip_value=0.2)):
        with pytest.raises(KeyError, match="state_value") as caught:
            loss(case.batch.exclude("state_value"))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_several_objectives_in_a_tensordict_are_refused():
    case = Case("ClipPPO")
    with pytest.raises(ShapeError, match=r"value_target is a TensorDict.*several objectives"):
        wrap(case.loss())(case.batch.set("value_target", case.batch.select("advantage", "state_value")))


@pytest.mark.parametrize(
    "epsilon", [torch.tensor(0.2, requires_grad=True), torch.linspace(0.1, 0.3, 6).unsqueeze(-1)]
)
def test_a_clip_epsilon_that_is_not_a_constant_number(epsilon):
    case, found = Case("ClipPPO"), []
    for loss in wrap(case.loss()), case.loss():
        loss.clip_epsilon = epsilon
        objective = loss(case.batch)["loss_objective"]
        found.append([objective, *(torch.autograd.grad(objective, epsilon) if epsilon.requires_grad else ())])
    assert_same(*found)


@pytest.mark.parametrize("name", ["A2C", "Reinforce"])
def test_stored_outputs_are_not_reused_under_skip_existing(name):
    case = Case(name)
    expected = results(wrap(case.loss()), case.batch)["critic_network_params.module.weight"]
    with set_skip_existing(True):
        assert_same(results(wrap(case.loss()), case.batch)["critic_network_params.module.weight"], expected)
        if name == "A2C":
            assert_same(results(wrap(case.loss()), case.batch), results(case.loss(), case.batch))


def test_an_actor_that_edits_observations_does_not_restart_a_recurrent_critic():
    class Mine(ClipPPOLoss):
        def _get_entropy(self, *args, **kwargs):
            return super()._get_entropy(*args, **kwargs)

    batch = rollout(3, 4, ending=0).update(
        {key: torch.randn(3, 4, 1) for key in ("advantage", "value_target")}
    )
    batch["is_init"], batch["recurrent_state"] = batch.pop("step_count") == 0, torch.zeros(3, 4, 1, 3)
    actor = Case("ClipPPO").actor({})
    actor[0].module = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 4))
    critic = TensorDictSequential(
        GRUModule(input_size=3, hidden_size=3, in_key="observation", out_key="hidden"),
        TensorDictModule(torch.nn.Linear(3, 1), ["hidden"], ["state_value"]),
    )
    found, expected = (
        loss(batch.clone()) for loss in (wrap(Mine(actor, critic)), ClipPPOLoss(actor, critic))
    )
    assert_close(found["loss_critic"], expected["loss_critic"])
