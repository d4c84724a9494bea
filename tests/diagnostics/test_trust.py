"""`check` fails what trains wrongly, passes what trains rightly, and leaves no trace."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import OpenSpielEnv
from torchrl.modules import QValueModule
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE, VTrace

from torchrl_shapes import ReadActionMask, ShapeError, check, wrap

from ..objectives.test_estimators import make, networks, rollout
from ..versions import since


def agents(name):
    return ("agents", name)


class Zero(nn.Linear):
    def forward(self, board, on_turn):
        return 0 * super().forward(torch.cat([board.flatten(-3), on_turn.unsqueeze(-1)], -1))


@since(0, 14, why="a loss mask in DQN")
def test_the_advice_on_turns_in_dqn_keeps_the_defeats():
    env = OpenSpielEnv("tic_tac_toe", categorical_actions=True)
    batch = env.append_transform(ReadActionMask(turn_key="on_turn")).rollout(60, break_when_any_done=False)
    outputs = [agents(name) for name in ("action", "action_value", "chosen_action_value")]
    net = TensorDictModule(Zero(28, 9), [agents("observation"), agents("on_turn")], outputs[1:2])
    pick = QValueModule("categorical", outputs[1], agents("action_mask"), outputs)
    loss = DQNLoss(TensorDictSequential(net, pick), action_space="categorical")
    loss.set_keys(action=outputs[0], action_value=outputs[1], value=outputs[2], reward=agents("reward"))
    SoftUpdate(loss, eps=0.9)
    with pytest.raises(ShapeError, match=r"(?s)Leave it out.*needs every row"):
        wrap(loss, turn_key="on_turn")

    # With Q-values of 0, each row's error is its reward.
    reward = batch["next", "agents", "reward"]
    assert (reward < 0).any() and not (reward[batch["agents", "on_turn"]] < 0).any()
    assert_close(wrap(loss)(batch.clone())["loss"], reward.square().mean())
    assert check(batch, loss).ok
    loss.loss_mask_key = agents("on_turn")
    for steps in batch, batch[torch.randperm(60)]:
        assert not (report := check(steps, loss)).ok and "train on every row" in str(report)


def played(actor):
    with torch.no_grad():
        actor[-1].return_log_prob = True
        batch = rollout()
        batch["action"] = actor.get_dist(batch.copy()).sample()
        return batch.set("action_log_prob", actor.get_dist(batch.copy()).log_prob(batch["action"]))


@since(0, 14, why="V-trace")
def test_a_v_trace_that_lacks_the_losss_turn_key():
    actor, critic = networks()
    batch = played(actor).set("on_turn", (torch.arange(22) % 2 == 0).expand(4, 22))
    loss = wrap(ClipPPOLoss(actor, critic), turn_key="on_turn")
    estimator = wrap(VTrace(gamma=0.9, actor_network=actor, value_network=critic))
    report = check(estimator(batch.clone()), loss)
    assert not report.ok and "wrap(estimator, turn_key='on_turn')" in str(report)
    assert check(wrap(estimator, turn_key="on_turn")(batch), loss).ok


@pytest.mark.parametrize("flag", ["terminated", "done"])
def test_nan_in_next_states_is_a_note_only_where_nothing_bootstraps(flag):
    actor, critic = networks()
    batch = make(GAE)(played(actor)).detach()
    batch["next", "state_value"][batch["next", flag]] = torch.nan
    report = check(batch, wrap(ClipPPOLoss(actor, critic)))
    assert [x.failure for x in report.findings if x.kind == "non-finite"] == [flag == "done"]
    assert report.ok == (flag == "terminated")


def test_no_hook_is_fired():
    actor, critic = networks()
    batch, loss, fired = make(GAE)(played(actor)).detach(), wrap(ClipPPOLoss(actor, critic)), []
    for module in loss, actor[0], critic[0].module:
        module.register_forward_hook(lambda *_: fired.append(1))
        module.register_forward_pre_hook(lambda *_: fired.append(1))
    critic[0].module.register_full_backward_hook(lambda *_: fired.append(1))
    report = check(batch, loss)
    assert not fired and report.ok and "not fired" in str(report)
    loss(batch)
    assert fired


def test_a_hook_on_the_critic_hides_no_fault_of_the_policy():
    actor, critic = networks()
    batch = make(GAE)(played(actor)).detach()
    critic[0].module.register_forward_hook(lambda *_: None)
    batch["action_log_prob"] -= 1
    assert [x.kind for x in check(batch, wrap(ClipPPOLoss(actor, critic))).findings] == ["log-prob"]


def test_a_loss_that_needs_its_hook_is_not_failed():
    actor, critic = networks()
    batch = make(GAE)(played(actor)).detach()
    critic = TensorDictModule(nn.Linear(1, 1), ["observation"], ["state_value"])
    critic.module.register_forward_pre_hook(lambda _, given: given[0][..., :1])
    report = check(batch, wrap(ClipPPOLoss(actor, critic)))
    assert report.ok and "the loss, which then raises" in str(report)


def test_a_critic_that_writes_another_key_fails():
    actor, _ = networks()
    batch = make(GAE)(played(actor)).detach()
    loss = wrap(ClipPPOLoss(actor, TensorDictModule(nn.Linear(3, 1), ["observation"], ["own"])))
    assert not check(batch, loss).ok
    with pytest.raises(KeyError, match=r"set_keys\(value="):
        loss(batch)
    loss.set_keys(value="own")
    assert loss(batch)["loss_critic"].requires_grad


def test_the_hooks_of_pytorch_stay():
    actor, critic = networks()
    nn.utils.spectral_norm(critic[0].module)
    report = check(make(GAE)(played(actor)).detach(), wrap(ClipPPOLoss(actor, critic, functional=False)))
    assert report.ok and "not fired" not in str(report)


def test_a_loss_that_cannot_be_copied_is_not_examined(tmp_path):
    actor, critic = networks()
    batch, loss = make(GAE)(played(actor)).detach(), wrap(ClipPPOLoss(actor, critic))
    with (tmp_path / "log").open("w") as loss.log:
        assert any("cannot be copied" in text for text in check(batch, loss).unexamined)
