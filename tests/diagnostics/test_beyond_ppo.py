"""Token axes, binary actions, grids and lists of legal actions; and what a report leaves open."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Independent
from torchrl.envs import GymEnv, GymWrapper, RenameTransform, SerialEnv
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedMultiCategorical, ReadActionMask, ShapeError, check, wrap

from .setups import FEATURES, Game, MaskInObservation, Setup
from .test_check import faults, module, roll


@pytest.mark.parametrize(("rows", "tokens"), [(4, 9), (6, 6), (1, 5)])
@pytest.mark.parametrize("is_sound", [False, True])
def test_an_outer_product_over_tokens(rows, tokens, is_sound):
    net = nn.Embedding(50, 1)
    advantage = torch.randn(rows, tokens, 1) if is_sound else torch.randn(rows, 1, tokens)
    batch = TensorDict({"tokens": torch.randint(50, (rows, tokens)), "advantage": advantage}, [rows])
    report = check(batch, lambda data: (net(data["tokens"]).exp() * data["advantage"]).mean())
    assert [kind for kind, _ in faults(report)] == ([] if is_sound else ["broadcast"])


@pytest.mark.parametrize("formula", [lambda x: x.sum() / 0, lambda x: (x - x.detach()).abs().sqrt().sum()])
def test_a_function_whose_value_or_gradient_is_not_finite(formula):
    net, batch = nn.Linear(3, 1), TensorDict({"x": torch.ones(4, 3)}, [4])
    assert list(faults(check(batch, lambda data: formula(net(data["x"]))))) == [("non-finite", "loss")]


class Heads(Game):
    def __init__(self, space, draw):
        super().__init__(2)
        self.action_space, self.draw = space, draw

    def observe(self):
        return self.rng.random(FEATURES, np.float32), {"action_mask": self.draw(self.rng)}


def with_heads(game, width, distribution):
    env = GymWrapper(game, categorical_action_encoding=True).append_transform(ReadActionMask())
    actor = ProbabilisticActor(
        module(nn.Linear(FEATURES, width), "observation", "logits"),
        {"logits": "logits", "mask": "action_mask"},
        distribution_class=distribution,
        return_log_prob=True,
    )
    critic = module(nn.Linear(FEATURES, 1), "observation", "state_value")
    return roll(env, actor, critic), wrap(ClipPPOLoss(actor, critic)), env


def each_cell(logits, mask):
    return MaskedMultiCategorical(logits.unflatten(-1, (6, 5)), mask=mask.unflatten(-1, (6, 5)), nvec=[2, 3])


def grid(distribution=lambda logits, mask: Independent(each_cell(logits, mask), 1)):
    def draw(rng):
        return np.array([True, True, True, False, True]) & (rng.random((6, 1)) < 0.4)

    return with_heads(Heads(gym.spaces.MultiDiscrete([[2, 3]] * 6), draw), 30, distribution)


def test_binary_actions_with_two_logits_each():
    game = Heads(gym.spaces.MultiBinary(4), lambda rng: rng.integers(3, size=4, dtype=np.int8))
    setup = with_heads(game, 8, lambda logits, mask: MaskedMultiCategorical(logits, mask=mask, nvec=[2] * 4))
    assert not check(*setup).findings


def test_idle_cells_are_a_note():
    batch, loss, env = grid()
    for report in (check(batch, loss, env), check(batch, loss), check(batch, env=env)):
        assert report.ok and ["idle cells" in finding.found for finding in report.findings] == [True]


def test_a_forbidden_action_in_one_cell():
    batch, loss, env = grid()
    step, cell = batch["action_mask"].view(32, 6, 5)[..., 0].nonzero()[0]
    batch["action"][step, cell, 1] = 1
    assert ("action", "action") in faults(check(batch, loss, env))
    with pytest.raises(ShapeError, match="forbidden"):
        loss(batch)


def test_a_log_prob_summed_over_cells_needs_independent():
    batch, loss, _ = grid(each_cell)
    batch["action_log_prob"] = batch["action_log_prob"].sum(-1)
    with pytest.raises(ShapeError, match="Independent"):
        loss(batch)
    loss.actor_network[-1].distribution_class = lambda logits, mask: Independent(each_cell(logits, mask), 1)
    assert loss(batch)["kl_approx"].abs() < 1e-6


def test_a_list_of_legal_actions():
    env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask(max_legal=6))
    batch = env.rollout(9)
    assert check(batch).ok and check(batch, env=env).ok
    batch["action"][3] = 5  # No passenger is aboard to drop off.
    batch["legal_actions"][3] = torch.tensor([0, 1, -1, -1, -1, -1])
    assert list(faults(check(batch))) == list(faults(check(batch, env=env))) == [("action", "action")]


def test_a_report_ends_with_what_was_not_examined():
    setup = Setup("PPO")
    assert setup.check().unexamined == ()
    report = check(setup.batch)
    ending = str(report).split("Not examined:")[1]
    assert "Pass loss" in ending and "Pass env" in ending and "Not examined" in report._repr_html_()
    assert "on_policy" in check(setup.batch, setup.loss, setup.env, on_policy=False).unexamined[0]


def test_heads_in_the_wrong_order():
    game = Heads(gym.spaces.MultiDiscrete([3, 4]), lambda rng: np.array([1, 0, 1, 1, 0, 1, 1], bool))

    def found(nvec):
        return faults(
            check(
                *with_heads(
                    game, 7, lambda logits, mask: MaskedMultiCategorical(logits, mask=mask, nvec=nvec)
                )
            )
        )

    assert found([4, 3]).keys() == {("spec", "action"), ("action", "action")}
    assert not found([3, 4])


def test_a_policy_that_rearranges_the_mask():
    def transposed(logits, mask):
        return Independent(each_cell(logits, mask.unflatten(-1, (5, 6)).mT.flatten(-2)), 1)

    assert "in their order" in faults(check(*grid(transposed)))["action", "action"].fix


def test_a_mask_with_its_own_name_inside_a_serial_env():
    def make():
        game = MaskInObservation(Game(5))
        env = GymWrapper(game, categorical_action_encoding=True)
        return env.append_transform(RenameTransform(["action_mask"], ["legal"]))

    batch = (env := SerialEnv(2, make)).rollout(7)
    assert any("ReadActionMask('legal')" in text for text in check(batch, env=env).unexamined)
    assert ("action", "action") in faults(check(batch, env=env.append_transform(ReadActionMask("legal"))))


def test_a_loss_that_keeps_its_last_distribution():
    class Keeps(nn.Linear):
        def forward(self, batch):
            self.dist = torch.distributions.Categorical(logits=super().forward(batch["x"]))
            return self.dist.entropy().mean()

    (loss := Keeps(3, 2))(batch := {"x": torch.randn(4, 3)})
    assert check(batch, loss).ok


@pytest.mark.parametrize("reads_it", [False, True])
def test_an_unread_mask_in_a_plain_dict(reads_it):
    net, batch = nn.Linear(FEATURES, 5), Setup("DQN").batch.select("observation", "action", "action_mask")

    def loss(data):
        logits = net(torch.from_numpy(data["observation"]))
        logits = logits.masked_fill(~torch.from_numpy(data["action_mask"]), -9) if reads_it else logits
        return nn.functional.cross_entropy(logits, torch.from_numpy(data["action"]))

    assert list(faults(check(batch.numpy(), loss))) == [("mask", "action_mask")] * (not reads_it)
