"""Each fault, planted in a real rollout, is found; sound batches raise no alarm."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
import torchrl.modules
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, GymEnv, InitTracker, set_exploration_type
from torchrl.modules import IndependentNormal, LSTMModule, ProbabilisticActor, TanhNormal
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, LossModule
from torchrl.objectives.value import GAE

from torchrl_shapes import MaskedCategorical, ReadActionMask, ShapeError, check, to_sequences, wrap

from ..objectives.cases import LOSSES, Case
from ..versions import since, slow_on_every_version


def module(net, source, *outputs):
    return TensorDictModule(net, [source], list(outputs))


def roll(env, actor, critic, steps=32):
    env.set_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = env.rollout(steps, actor, break_when_any_done=False)
    return wrap(GAE(gamma=0.9, lmbda=0.9, value_network=critic))(batch)


def taxi(*layers, width=6, loss=ClipPPOLoss):
    env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
    net = module(nn.Sequential(nn.Embedding(500, width), *layers), "observation", "logits")
    keys = {"logits": "logits", "mask": "action_mask"}
    actor = ProbabilisticActor(
        net, keys, distribution_class=torchrl.modules.MaskedCategorical, return_log_prob=True
    )
    critic = module(nn.Embedding(500, 1), "observation", "state_value")
    return roll(env, actor, critic), loss(actor, critic), env


def pendulum(width=1, cls=IndependentNormal, gain=1.0):
    env, head = GymEnv("Pendulum-v1"), nn.Linear(3, 2 * width)
    head.bias.data[:width] *= gain
    net = module(nn.Sequential(head, NormalParamExtractor()), "observation", "loc", "scale")
    actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=cls, return_log_prob=True)
    critic = module(nn.Linear(3, 1), "observation", "state_value")
    return roll(env, actor, critic), ClipPPOLoss(actor, critic), env


def cartpole(recurrent=False, indices=True, width=2):
    env = GymEnv("CartPole-v1", categorical_action_encoding=indices).append_transform(InitTracker())
    trunk = module(nn.Linear(4, 8), "observation", "features")
    if recurrent:
        trunk = LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="features")
        env.append_transform(trunk.make_tensordict_primer())
    net = TensorDictSequential(trunk, module(nn.Linear(8, width), "features", "logits"))
    actor = ProbabilisticActor(
        net, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = module(nn.Linear(4, 1), "observation", "state_value")
    return roll(env, actor, critic), ClipPPOLoss(actor, critic), env


def faults(report):
    assert report.ok == (not any(finding.failure for finding in report.findings))
    return {(finding.kind, finding.entry): finding for finding in report.findings if finding.failure}


@pytest.mark.parametrize(
    "make", [taxi, pendulum, lambda: pendulum(cls=TanhNormal), cartpole, lambda: cartpole(True)]
)
def test_real_sound_batches_have_no_finding(make):
    batch, loss, env = make()
    fresh = batch.exclude("advantage", "value_target", "state_value", ("next", "state_value"))
    for report in (
        check(batch),
        check(batch, env=env),
        check(batch, loss, env),
        check(fresh, wrap(loss), env),
    ):
        # A Normal does leave Pendulum's bounds, which is worth a note.
        assert all(make is pendulum and "bounds" in finding.found for finding in report.findings)
        report.raise_if_failed()


@slow_on_every_version
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("batch", "agents", "nested"), [((3,), (3,), False), ((3, 3), (3,), True), ((3,), (1,), True)]
)
def test_no_false_alarm_on_equal_sizes_and_lone_agents(name, batch, agents, nested):
    case = Case(name, batch, agents, n=3, nested=nested)
    assert not check(case.batch).findings
    assert not check(case.batch, wrap(case.loss()), on_policy=False).findings
    assert not check(case.batch, case.reference(), on_policy=False).findings


def test_every_stray_and_missing_axis_with_what_torchrl_does():
    batch, loss, _ = taxi(loss=ClipPPOLoss)
    batch.update({key: batch[key].unsqueeze(1) for key in ("action_mask", "action_log_prob")})
    batch["value_target"] = batch["value_target"][:, 0]
    report = check(batch, loss)
    found = faults(report)
    assert "without an error" in found["shape", "action_log_prob"].effect
    assert "raises RuntimeError" in found["shape", "action_mask"].effect
    assert "a missing axis" in found["shape", "value_target"].found
    assert ("action_mask", (32, 1, 6), (32, 6)) in report.shapes
    assert {entry for _, entry in faults(check(batch))} == {"action_mask", "action_log_prob", "value_target"}
    with pytest.raises(ShapeError, match=r"action_mask +\[32, 1, 6\] +\[32, 6\]"):
        report.raise_if_failed()

    repaired = check(batch, wrap(loss))
    assert repaired.ok
    assert ["repairs" in finding.effect for finding in repaired.findings] == [True] * 3


def test_a_critic_without_its_axis():
    case = Case("PPO")
    found = faults(check(case.batch, case.loss({"state_value": ()}), on_policy=False))
    assert "the network" in found["shape", "state_value"].fix


def test_all_faults_are_listed_at_once():
    batch, loss, _ = taxi()
    batch["action"][1] = -100
    batch["action_mask"][2] = torch.arange(6) != batch["action"][2]
    batch["action_mask"][3:5] = False
    batch["next", "reward"][7] = torch.nan
    batch["advantage"] = torch.zeros(32, 32)
    for report in (check(batch, loss), check(batch, wrap(loss)), check(batch)):
        text = " ".join(str(report).split())
        for expected in (
            "Not an index below 6 in 1 of 32 rows (first: [1])",
            "Forbidden by its mask in 1 of 32 rows (first: [2])",
            "No legal action in 2 of 32 rows (first: [3, 4])",
            "NaN or infinity in 1 of 32 rows (first: [7])",
            "advantage [32, 32] does not fit [32, 1]",
        ):
            assert expected in text


def test_excluded_rows_are_exempt():
    batch, loss, _ = taxi()
    batch = batch.masked_fill_(torch.arange(32) > 27, 0).set(("collector", "mask"), torch.arange(32) <= 27)
    batch["advantage"][28:] = torch.nan
    assert not check(batch, wrap(loss)).findings


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_value_losses(name):
    case = Case(name)
    if name == "SAC":
        assert "NaN" in faults(check(case.batch, case.loss()))["loss", "DiscreteSACLoss"].found
    case.batch["action_mask"][2] = torch.arange(4) != case.batch["action"][2]
    assert list(faults(check(case.batch, wrap(case.loss())))) == [("action", "action")]


SATURATES = since(0, 14, why="before, a saturated TanhNormal reproduces its log-probs")


def shuffled():
    batch, loss, _ = cartpole(recurrent=True)
    assert check(to_sequences(batch, 8)[[2, 0, 1]], wrap(copy.deepcopy(loss))).ok
    return batch[torch.randperm(32)], loss


def stale_mask():
    batch, loss, _ = taxi()
    return batch.set("action_mask", batch["action_mask"] | batch["next", "action_mask"]), loss


def updated():
    batch, loss, _ = taxi()
    next(loss.actor_network.parameters()).data.mul_(1.5)
    return batch, loss


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (shuffled, "shuffled recurrent data"),
        (stale_mask, "a stale mask, since"),
        (lambda: taxi(nn.Dropout())[:2], "dropout"),
        pytest.param(lambda: pendulum(cls=TanhNormal, gain=500)[:2], "saturated tanh", marks=SATURATES),
        (updated, "changed after collection"),
    ],
)
def test_log_probs_that_are_not_reproduced(make, cause):
    batch, loss = make()
    assert cause in faults(check(batch, loss))["log-prob", "action_log_prob"].found
    assert ("log-prob", "action_log_prob") not in faults(check(batch, loss, on_policy=False))


def test_index_actions_sent_to_a_one_hot_environment():
    batch, loss, env = cartpole(indices=False)
    for report in (check(batch, loss, env), check(batch, env=env)):
        assert "plays action 0" in faults(report)["spec", "action"].effect


def test_widths_that_disagree_with_the_specs():
    batch, loss, env = pendulum(width=32)
    assert {("spec", "action"), ("spec", "loc")} <= faults(check(batch, loss, env)).keys()
    found = faults(check(pendulum(width=2)[0], loss))
    assert "head is 32 wide" in found["shape", "loc"].found
    batch, loss, _ = taxi()
    assert {("spec", "action_mask"), ("spec", "logits")} <= faults(check(batch, loss, cartpole()[2])).keys()


def test_plain_dicts():
    states = {"h": np.zeros((9, 64)), "c": torch.zeros(9, 64)}
    found = faults(check({"obs": {"own": np.zeros((3, 69, 13))}, "state": states, "note": "text"}))
    assert "[3, 69, 13] starts with 3" in found["shape", "('obs', 'own')"].found
    assert check({"obs": np.zeros((9, 20, 13)), "state": states}).ok
    assert list(faults(check({"reward": np.array([0, np.inf])}))) == [("non-finite", "reward")]


class Custom(LossModule):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.net = formula, nn.Linear(3, 1)

    def forward(self, batch):
        return self.formula(self.net(batch["observation"]), batch)


@pytest.mark.parametrize(
    ("rows", "formula"),
    [
        ((3,), lambda value, batch: (value - batch["action_log_prob"]).mean()),
        ((1,), lambda value, batch: nn.functional.mse_loss(value, batch["action_log_prob"])),
        ((4,), lambda value, batch: batch["logits"][:, batch["action"]].mean()),
        ((3, 3), lambda value, batch: (value * batch["action_log_prob"]).mean()),
        ((2, 5), lambda value, batch: (value.reshape(-1, 1) * batch["action_log_prob"].flatten()).mean()),
    ],
)
def test_a_silent_broadcast_in_a_custom_loss_is_found_with_its_line(rows, formula):
    found = faults(check(Case("A2C", rows).batch, Custom(formula)))
    assert list(found) == [("broadcast", f"{__file__}:{inspect.getsourcelines(formula)[1]}")]


@pytest.mark.parametrize(
    "formula",
    [
        lambda value, batch: (value * batch["observation"]).mean(),
        lambda value, batch: (batch["observation"] @ batch["observation"].T).softmax(-1).diag().mean(),
    ],
)
def test_sound_custom_losses(formula):
    assert not check(Case("A2C", (3,)).batch, Custom(formula)).findings


def test_a_custom_loss_that_cannot_run():
    assert (
        "KeyError" in faults(check(Case("A2C").batch, lambda batch: batch["nothing"]))["loss", "loss"].found
    )


def test_nothing_changes():
    batch, loss, env = taxi(nn.Dropout(), loss=KLPENPPOLoss)
    norm = nn.BatchNorm1d(1)
    loss.critic_network.module = nn.Sequential(loss.critic_network.module, norm)
    loss = KLPENPPOLoss(loss.actor_network, loss.critic_network)
    batch["action_log_prob"] = batch["action_log_prob"].unsqueeze(1)

    def state():
        numbers = (
            torch.get_rng_state(),
            torch.tensor(np.random.get_state()[1].tolist()),
            torch.tensor(random.getstate()[1]),
        )
        return copy.deepcopy(
            (batch.to_dict(), [*loss.parameters(), *loss.buffers(), *norm.buffers()], numbers)
        )

    before = state()
    check(batch, loss, env)
    check(batch, lambda data: norm(data["advantage"]).mean() * random.random())
    assert_close(state(), before, atol=0, rtol=0)
    assert type(loss) is KLPENPPOLoss
    assert all(parameter.grad is None for parameter in loss.parameters())


def test_entry_names_are_escaped_in_notebooks():
    page = check({"<script>": np.array([np.nan])})._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page


@since(0, 14, why="A2C")
def test_our_distribution_in_an_unwrapped_a2c():
    batch, loss, _ = taxi(loss=A2CLoss)
    loss.actor_network[-1].distribution_class = MaskedCategorical
    batch["action_mask"] = batch["action_mask"].unsqueeze(1)
    assert {kind for kind, _ in faults(check(batch, loss))} == {"shape", "broadcast"}


@pytest.mark.parametrize(
    "formula",
    [
        lambda value, batch: (value[:-1] - batch["action_log_prob"][1:]).mean(),
        lambda value, batch: (
            value[batch["action"] > 0] - batch["action_log_prob"][batch["action"] > 0]
        ).mean(),
        lambda value, batch: (batch["logits"].argmax(-1, keepdim=True) == batch["action"]).float().mean(),
    ],
)
def test_broadcasts_over_some_of_the_rows_or_over_integers(formula):
    assert [kind for kind, _ in faults(check(Case("A2C", (8,)).batch, Custom(formula)))] == ["broadcast"]


def test_a_function_of_a_plain_dict_gets_its_own_types_and_leaves_no_trace():
    net, batch = nn.Linear(3, 1), {"x": np.ones((4, 3), np.float32), "y": torch.ones(4), "gamma": 0.9}

    def loss(data):
        (net(torch.from_numpy(data["x"])) * data["gamma"] - data["y"]).mean().backward()

    assert [kind for kind, _ in faults(check(batch, loss))] == ["broadcast"]
    assert net.weight.grad is None
    forbidden = {"action": np.array([1, 0]), "action_mask": np.array([[1, 0], [1, 0]])}
    assert list(faults(check(forbidden))) == [("action", "action")]


@slow_on_every_version
def test_a_compiled_loss_that_holds_a_graph():
    batch, loss = updated()
    loss.last = next(loss.parameters()).sum()
    assert ("log-prob", "action_log_prob") in faults(check(batch, torch.compile(loss)))


def test_a_rollout_collected_with_gradients():
    _, loss, env = taxi()
    assert "no_grad" in faults(check(env.rollout(8, loss.actor_network), loss))["loss", "action_log_prob"].fix


def test_a_policy_with_other_bounds_than_the_spec():
    batch, loss, env = pendulum(cls=TanhNormal)
    assert (
        "bounds" in faults(check(batch.set("action", batch["action"] * 5), loss, env))["spec", "action"].found
    )


def test_a_next_state_that_allows_nothing():
    case = Case("DQN")
    case.batch["next", "action_mask"][2] = case.batch["next", "terminated"][2] = False
    assert list(faults(check(case.batch, wrap(case.loss())))) == [("mask", "('next', 'action_mask')")]
