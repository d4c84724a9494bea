"""Whole training runs through TorchRL's own collectors, buffers and environments."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import (
    Binary,
    Categorical,
    Composite,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.envs import ActionMask, EnvBase, OpenSpielEnv, ParallelEnv, SerialEnv, check_env_specs
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import MaskedCategorical, ReadActionMask, wrap
from torchrl_shapes.demo import COLLECTOR_OPTIONS


class PickTheTarget(EnvBase):
    """Action ``[1]``, mask ``[1, 4]``. The observation shows the action that pays; one other is forbidden.

    A random legal policy earns 1/3 a step. An illegal or misshapen action raises.
    """

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(
            observation=Unbounded(4), action_mask=Binary(4, (1, 4), dtype=torch.bool)
        )
        self.action_spec = Categorical(4, (1,))
        self.reward_spec = Unbounded(1)
        self.rng = torch.Generator()

    def _observe(self):
        self.target, self.forbidden = torch.randperm(4, generator=self.rng)[:2].tolist()
        return TensorDict(
            observation=torch.eye(4)[self.target], action_mask=(torch.arange(4) != self.forbidden)[None]
        )

    def _reset(self, tensordict):
        return self._observe()

    def _step(self, tensordict):
        action = tensordict["action"]
        assert action.shape == (1,)
        assert action != self.forbidden
        reward, done = (action == self.target).float(), torch.rand(1, generator=self.rng) < 0.2
        return self._observe().update({"reward": reward, "done": done})

    def _set_seed(self, seed):
        self.rng.manual_seed(seed)


def masked():
    return PickTheTarget().append_transform(ActionMask())


def make_actor(network, **kwargs):
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
        **kwargs,
    )


def total(terms):
    return terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "safe", "random_frames"),
    [
        pytest.param(PickTheTarget, False, 0, id="plain"),
        pytest.param(lambda: SerialEnv(4, PickTheTarget), False, 0, id="SerialEnv"),
        pytest.param(
            lambda: ParallelEnv(2, PickTheTarget, mp_start_method="fork"), False, 0, id="ParallelEnv"
        ),
        pytest.param(masked, False, 0, id="ActionMask"),
        pytest.param(masked, True, 0, id="safe"),
        pytest.param(masked, False, 96, id="init_random_frames"),
        pytest.param(lambda: SerialEnv(4, masked).append_transform(ReadActionMask()), True, 96, id="all"),
    ],
)
def test_action_1_and_mask_1_by_4_train(make_env, safe, random_frames):
    env = make_env()
    env.set_seed(0)
    actor = make_actor(nn.Linear(4, 4), spec=env.action_spec, safe=safe)
    critic = ValueOperator(nn.Linear(4, 1), in_keys=["observation"])
    loss, gae = wrap(ClipPPOLoss(actor, critic)), GAE(gamma=0.5, lmbda=0.5, value_network=critic)
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.1)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(96), sampler=SamplerWithoutReplacement(), batch_size=32
    )
    collector = Collector(env, actor, frames_per_batch=96, total_frames=768, init_random_frames=random_frames)
    rewards = []
    try:
        for count, batch in enumerate(collector):
            assert batch["action"].shape == (*batch.batch_size, 1)
            rewards.append(batch["next", "reward"].mean())
            if count * 96 < random_frames:  # The policy did not act, so there is no log-prob to learn from.
                continue
            with torch.no_grad():
                buffer.extend(gae(batch).reshape(-1))
            for _ in range(3):
                for minibatch in buffer:
                    optimizer.zero_grad()
                    total(loss(minibatch)).backward()
                    optimizer.step()
    finally:
        collector.shutdown()
    assert rewards[0] < 0.55
    assert rewards[-1] > 0.85


def test_open_spiel_rollout_and_update():
    env = OpenSpielEnv("tic_tac_toe", categorical_actions=True).append_transform(ReadActionMask())
    check_env_specs(env)
    observation = ("agents", "observation")
    actor = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(nn.Flatten(-3), nn.Linear(27, 9)), [observation], [("agents", "logits")]
        ),
        in_keys={"logits": ("agents", "logits"), "mask": ("agents", "action_mask")},
        out_keys=[("agents", "action")],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(
        nn.Sequential(nn.Flatten(-3), nn.Linear(27, 1)), [observation], [("agents", "state_value")]
    )
    loss = wrap(ClipPPOLoss(actor, critic, entropy_coeff=0.0))
    loss.set_keys(
        action=("agents", "action"),
        sample_log_prob=("agents", "action_log_prob"),
        value=("agents", "state_value"),
        reward=("agents", "reward"),
    )
    batch = next(iter(Collector(env, actor, frames_per_batch=60, **COLLECTOR_OPTIONS)))
    assert batch["next", "done"].sum() >= 6
    assert batch["agents", "action_mask"].gather(-1, batch["agents", "action"][..., None]).all()

    with torch.no_grad():
        loss.make_value_estimator(gamma=0.99)
        loss.value_estimator(batch)
    assert batch["advantage"].shape == (60, 2, 1)
    before = loss(batch)
    assert before["kl_approx"].abs() < 1e-6
    total(before).backward()
    torch.optim.SGD(loss.parameters(), lr=0.01).step()
    after = loss(batch)
    assert after["loss_objective"] < before["loss_objective"]
    assert after["loss_critic"] < before["loss_critic"]
