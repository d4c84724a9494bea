"""Actors with padded heads, and actors that read a mask without obeying it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.modules
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, Independent
from torchrl.envs import GymWrapper
from torchrl.modules import EGreedyModule, ProbabilisticActor, QValueActor, QValueModule, VDNMixer
from torchrl.objectives import ClipPPOLoss, DiscreteCQLLoss, DistributionalDQNLoss, DQNLoss, QMixerLoss

from torchrl_shapes import (
    DistributionalQValueActor,
    MaskedCategorical,
    MaskedLinear,
    MaskedMultiCategorical,
    ReadActionMask,
    check,
    wrap,
)

from ..versions import slow_on_every_version
from .setups import FEATURES, Game, Setup
from .test_beyond_ppo import Heads
from .test_check import faults, module, roll

READS = ["observation", "action_mask"]
UNOBEYED = ("mask", "action_mask")


def env_of(game, indices=True):
    return GymWrapper(game, categorical_action_encoding=indices).append_transform(ReadActionMask())


def heads_env(nvec):
    def draw(rng):
        return np.concatenate([rng.permutation(n) < rng.integers(1, n + 1) for n in nvec])

    return env_of(Heads(gym.spaces.MultiDiscrete(nvec), draw))


def pad(mask, nvec, width, fill=False):
    heads = mask.split(nvec, -1)
    return torch.stack([nn.functional.pad(x, (0, width - x.shape[-1]), value=fill) for x in heads], -2)


def padded_dqn(nvec, width, how, fill=False, steps=24):
    env, layer = heads_env(nvec), nn.Linear(FEATURES, len(nvec) * width)
    batch = env.rollout(steps, break_when_any_done=False)
    net = [module(nn.Sequential(layer, nn.Unflatten(-1, (-1, width))), "observation", "action_value")]
    key = {"in place": "action_mask", "-inf": None}.get(how, "padded")
    padding = module(lambda mask: pad(mask, nvec, width, fill), "action_mask", key or "padded")
    if how in ("in place", "beside"):
        padding(batch), padding(batch["next"])
    else:
        net.append(padding)
    if key is None:
        forbid = lambda q, mask: q.masked_fill(~mask, -torch.inf)  # noqa: E731
        net.append(TensorDictModule(forbid, ["action_value", "padded"], ["action_value"]))
    actor = TensorDictSequential(*net, QValueModule("categorical", action_mask_key=key))
    return batch, wrap(DQNLoss(actor, action_space="categorical", delay_value=False)), env


HOW = ["in place", "beside", "in the network", "-inf"]


@slow_on_every_version
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize(
    ("nvec", "width", "steps"), [([3, 5, 2], 5, 24), ([3, 5, 2], 8, 24), ([2, 4], 4, 24), ([3, 2, 3], 3, 3)]
)
def test_padded_q_values_are_right(nvec, width, steps, how):
    batch, loss, env = padded_dqn(nvec, width, how, steps=steps)
    for report in (check(batch, loss, env), check(batch, loss), check(batch, env=env)):
        assert report.ok, report


@pytest.mark.parametrize("how", HOW)
def test_padding_that_can_be_chosen(how):
    found = faults(check(*padded_dqn([3, 5, 2], 5, how, fill=True)))
    assert [kind for kind, _ in found] == ["spec"] and "with False" in next(iter(found.values())).fix


def test_a_forbidden_action_under_a_padded_mask():
    batch, loss, env = padded_dqn([3, 5, 2], 5, "in place")
    batch["action"][:, 1] = batch["action_mask"][:, 1].long().argmin(-1)
    assert ("action", "action") in faults(check(batch, loss, env)).keys() & faults(check(batch, env=env))


def ppo(env, net, keys, distribution):
    actor = ProbabilisticActor(net, keys, distribution_class=distribution, return_log_prob=True)
    critic = module(nn.Linear(FEATURES, 1), "observation", "state_value")
    return roll(env, actor, critic), wrap(ClipPPOLoss(actor, critic)), env


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
def test_padded_logits(is_flat, fill):
    def distribution(logits, mask):
        if is_flat:
            return MaskedMultiCategorical(logits, mask=mask, nvec=[5] * 3)
        return Independent(MaskedCategorical(logits, mask=mask), 1)

    shape = (15,) if is_flat else (3, 5)
    net = TensorDictSequential(
        module(nn.Sequential(nn.Linear(FEATURES, 15), nn.Unflatten(-1, shape)), "observation", "logits"),
        module(lambda x: pad(x, [3, 5, 2], 5, fill).reshape(*x.shape[:-1], *shape), "action_mask", "padded"),
    )
    report = check(*ppo(heads_env([3, 5, 2]), net, {"logits": "logits", "mask": "padded"}, distribution))
    assert any("padding is allowed" in x.found for x in report.findings) if fill else report.ok, report


class Scores(nn.Linear):
    def __init__(self, combine):
        super().__init__(FEATURES, 5)
        self.combine = combine

    def forward(self, observation, mask):
        return self.combine(super().forward(observation), mask)


def dqn(layer, bias, key=None, space="categorical", cls=DQNLoss):
    env = env_of(Game(5), indices=space == "categorical")
    nn.init.constant_(layer.bias, bias)
    net = TensorDictModule(layer, READS, ["action_value"])
    actor = QValueActor(net, in_keys=READS, action_space=space, action_mask_key=key)
    return env.rollout(24, break_when_any_done=False), cls(actor, action_space=space), env


@slow_on_every_version
@pytest.mark.parametrize("bias", [-10, 10], ids=["negative", "positive so far"])
@pytest.mark.parametrize(
    ("cls", "space"), [(DQNLoss, "categorical"), (DQNLoss, "one-hot"), (DiscreteCQLLoss, "categorical")]
)
@pytest.mark.parametrize(
    "layer",
    [lambda: MaskedLinear(FEATURES, 5), lambda: Scores(torch.mul), lambda: Scores(lambda q, x: q + 0.01 * x)],
    ids=["MaskedLinear", "product", "feature"],
)
def test_a_mask_that_only_the_network_reads(layer, cls, space, bias):
    batch, loss, env = dqn(layer(), bias, None, space, cls)
    before = [x.clone() for x in loss.parameters()]
    for report in (check(batch, loss), check(batch, wrap(loss), env)):
        assert "action_mask_key='action_mask'" in faults(report)[UNOBEYED].fix
    assert all(map(torch.equal, before, loss.parameters()))
    batch, loss, env = dqn(layer(), bias, "action_mask", space, cls)
    assert check(batch, wrap(loss), env).ok
    with torch.no_grad():
        played = env.rollout(24, loss.value_network, break_when_any_done=False)
    assert check(played.select("action", "action_mask"), env=env).ok


@pytest.mark.parametrize(
    "combine",
    [
        lambda q, mask: q.masked_fill(~mask, -torch.inf),
        lambda q, mask: q - 1e4 * ~mask,
        lambda q, mask: q.exp() * mask,
    ],
)
def test_a_network_that_forbids_moves_itself(combine):
    batch, loss, env = dqn(Scores(combine), -10)
    report = check(batch, wrap(loss), env)
    assert report.ok and not report.unexamined, report


@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_learned_temperature_keeps_its_sign(shape):
    class Cooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.heat = nn.Linear(FEATURES, 5), nn.Parameter(torch.full(shape, 1.5))

        def forward(self, observation, mask):
            return self.layer(observation).masked_fill(~mask, -1e8) / self.heat

    net = TensorDictModule(Cooled(), READS, ["logits"])
    report = check(*ppo(env_of(Game(5)), net, {"logits": "logits"}, Categorical))
    assert report.ok, report


@pytest.mark.parametrize("key", [None, "action_mask"])
def test_exploration_inside_the_network_of_the_loss(key):
    batch, loss, env = dqn(MaskedLinear(FEATURES, 5), 0, "action_mask")
    explore = EGreedyModule(torchrl.data.Categorical(5), action_mask_key=key)
    loss = wrap(DQNLoss(TensorDictSequential(loss.value_network, explore), action_space="categorical"))
    assert list(faults(check(batch, loss, env))) == [UNOBEYED] * (key is None)


@pytest.mark.parametrize(
    ("keys", "distribution", "is_sound"),
    [
        ({}, Categorical, False),
        ({"mask": "action_mask"}, lambda logits, mask: Categorical(logits=logits), False),
        ({"mask": "action_mask"}, MaskedCategorical, True),
    ],
)
def test_a_policy_whose_distribution_ignores_the_mask(keys, distribution, is_sound):
    net = TensorDictModule(MaskedLinear(FEATURES, 5), READS, ["logits"])
    found = faults(check(*ppo(env_of(Game(5)), net, {"logits": "logits"} | keys, distribution)))
    assert not found if is_sound else "does not obey" in found[UNOBEYED].found


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("key", [None, ("agent", "action_mask")])
def test_a_team_of_q_networks(key, is_mixed):
    setup, keys = Setup("multi-agent"), [("agent", x) for x in ("action", "action_value", "chosen")]
    actor = TensorDictSequential(
        TensorDictModule(MaskedLinear(FEATURES, 5), [("agent", x) for x in READS], [keys[1]]),
        QValueModule("categorical", keys[1], key, keys),
    )
    loss = DQNLoss(actor, action_space="categorical")
    names = {name: ("agent", name) for name in ("action", "action_value", "reward", "done", "terminated")}
    loss.set_keys(**names, value=keys[2])
    if is_mixed:
        mixer = TensorDictModule(VDNMixer(3, "cpu"), [keys[2]], ["chosen_action_value"])
        loss = QMixerLoss(actor, mixer, action_space="categorical")
        loss.set_keys(action=keys[0], action_value=keys[1], local_value=keys[2])
        setup.batch["next", "reward"] = setup.batch["next", "agent", "reward"].sum(-2)
    found = faults(check(setup.batch, wrap(loss), setup.env))
    assert list(found) == [("mask", "('agent', 'action_mask')")] * (key is None)


@pytest.mark.parametrize("key", [None, "action_mask"])
def test_a_distributional_actor(key):
    env, layer = env_of(Game(5)), Scores(lambda q, x: (q * x).unsqueeze(-2) * torch.arange(3.0)[:, None])
    net = TensorDictModule(layer, READS, ["action_value"])
    actor = DistributionalQValueActor(
        net, torch.linspace(-1, 1, 3), in_keys=READS, action_space="categorical", action_mask_key=key
    )
    loss = wrap(DistributionalDQNLoss(actor, gamma=0.9))
    batch = env.rollout(24, break_when_any_done=False)
    assert list(faults(check(batch, loss, env))) == [UNOBEYED] * (key is None)
