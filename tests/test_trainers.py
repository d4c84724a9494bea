"""`wrap` on TorchRL's trainers, and the Hydra example."""

import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import hydra
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, SerialEnv
from torchrl.modules import EGreedyModule, QValueActor, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE, VTrace
from torchrl.trainers import Trainer, algorithms
from torchrl.trainers.algorithms import PPOTrainer

from examples.hydra import train as example
from torchrl_shapes import ShapeWarning, wrap

from .test_at_scale import networks, taxi

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*experimental"
)
FRAMES = 64


def flat_critic():
    """It gives `[B]`, where TorchRL needs `[B, 1]`."""
    critic = networks()[1]
    critic.module.register_forward_hook(lambda _, __, value: value.squeeze(-1))
    return critic


def settings(loss, policy, frames=2 * FRAMES, **collecting):
    env = SerialEnv(2, taxi)
    env.set_seed(0)
    return {
        "collector": Collector(env, policy, frames_per_batch=FRAMES, total_frames=frames, **collecting),
        "total_frames": frames,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "loss_module": loss,
        "optimizer": torch.optim.SGD(loss.parameters(), 0.1),
        "progress_bar": False,
    }


def buffer(**options):
    storage, sampler = LazyTensorStorage(FRAMES), SamplerWithoutReplacement()
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=FRAMES // 2, **options)


def on_policy(name="PPO", is_flat=False, frames=2 * FRAMES, **options):
    torch.manual_seed(0)
    actor = networks()[0]
    loss = getattr(objectives, "ClipPPOLoss" if name == "PPO" else f"{name}Loss")
    loss = loss(actor, flat_critic() if is_flat else networks()[1])
    return getattr(algorithms, f"{name}Trainer")(**settings(loss, actor, frames) | options)


def weights(trainer):
    return [parameter.detach().clone() for parameter in trainer.loss_module.parameters()]


def trained(trainer):
    before = weights(trainer)
    trainer.train()
    assert not all(map(torch.equal, before, weights(trainer)))
    return weights(trainer)


@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("name", ["PPO", "A2C", "Reinforce"])
def test_a_flat_critic_trains_as_a_usual_one_does_in_plain_torchrl(name, has_buffer):
    def make(is_flat):
        return on_policy(name, is_flat, num_epochs=3, replay_buffer=buffer() if has_buffer else None)

    expected = trained(make(is_flat=False))
    with pytest.raises(RuntimeError):
        make(is_flat=True).train()
    trainer = make(is_flat=True)
    assert wrap(trainer) is trainer
    assert_close(trained(trainer), expected)


@pytest.mark.parametrize("place", ["a hook", "a decorated hook", "postproc"])
def test_an_estimator_is_found_where_users_put_it(place):
    actor, critic = networks()[0], flat_critic()
    gae, loss = GAE(gamma=0.9, lmbda=0.9, value_network=critic), ClipPPOLoss(actor, critic)
    trainer = Trainer(**settings(loss, actor, postproc=gae if place == "postproc" else None))
    if place != "postproc":
        trainer.register_op("batch_process", gae if place == "a hook" else set_recurrent_mode(True)(gae))
    trained(wrap(trainer))
    assert type(gae) is not GAE


def test_a_turn_key_reaches_v_trace():
    actor, critic = networks()
    estimators = [
        VTrace(gamma=0.9, actor_network=actor, value_network=critic),
        GAE(gamma=0.9, lmbda=0.9, value_network=critic),
    ]
    trainer = Trainer(**settings(ClipPPOLoss(actor, critic), actor))
    for estimator in estimators:
        trainer.register_op("batch_process", estimator)
    wrap(trainer, turn_key="on_turn")
    assert ["on_turn" in estimator.in_keys for estimator in estimators] == [True, False]


def test_the_first_check_fires_no_hook():
    def annealed(prepare):
        loss = (trainer := on_policy()).loss_module
        loss.register_forward_hook(lambda *_: (loss.clip_epsilon.mul_(0.9), None)[1])
        return trained(prepare(trainer)), loss.clip_epsilon

    assert_close(annealed(wrap), annealed(lambda trainer: trainer))


def test_a_loss_may_hold_an_open_file(tmp_path):
    expected, trainer = trained(on_policy()), on_policy()
    with (tmp_path / "log").open("w") as trainer.loss_module.log:
        assert_close(trained(wrap(trainer)), expected)


def test_a_check_that_fails_does_not_stop_the_training(monkeypatch):
    monkeypatch.setattr("torchrl_shapes.trainers.check", lambda *_: 1 / 0)
    expected = trained(on_policy())
    with pytest.warns(ShapeWarning, match="not checked: ZeroDivisionError"):
        assert_close(trained(wrap(on_policy())), expected)


def test_dqn():
    def make():
        torch.manual_seed(0)
        spec = taxi().action_spec
        net = TensorDictModule(nn.Embedding(500, 6), ["observation"], ["action_value"])
        actor = QValueActor(net, spec=spec, action_mask_key="action_mask")
        loss = objectives.DQNLoss(actor, action_space="categorical")
        exploring = EGreedyModule(spec, action_mask_key="action_mask")
        return algorithms.DQNTrainer(
            **settings(loss, TensorDictSequential(actor, exploring)),
            replay_buffer=buffer(),
            target_net_updater=objectives.SoftUpdate(loss, eps=0.9),
            greedy_module=exploring,
            log_rewards=False,
        )

    expected = trained(make())
    trainer = wrap(make())
    assert type(trainer.loss_module) is not objectives.DQNLoss
    assert_close(trained(trainer), expected)


@pytest.mark.parametrize("name", ["SAC", "IQL"])
def test_discrete_actor_critics_off_policy(name):
    actor, critic = networks()
    key = "action_value" if name == "SAC" else "state_action_value"
    q = TensorDictModule(nn.Embedding(500, 6), ["observation"], [key])
    if name == "SAC":
        loss = objectives.DiscreteSACLoss(actor, q, action_space="categorical", num_actions=6)
    else:
        loss = objectives.DiscreteIQLLoss(actor, q, critic, action_space="categorical")
    extra = {
        "log_rewards": False,
        "replay_buffer": buffer(),
        "target_net_updater": objectives.SoftUpdate(loss, eps=0.9),
    }
    trainer = getattr(algorithms, f"{name}Trainer")(**settings(loss, actor), **extra)
    assert all(x.isfinite().all() for x in trained(wrap(trainer)))


def warned(trainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrap(wrap(trainer)).train()
    return [str(x.message) for x in caught if x.category is ShapeWarning]


def test_the_first_batch_is_checked_once_and_training_goes_on():
    actor, critic = networks()
    greedy = settings(ClipPPOLoss(actor, critic), actor, exploration_type=ExplorationType.DETERMINISTIC)
    (message,) = warned(trainer := PPOTrainer(**greedy))
    assert "first batch" in message and "exploration type" in message
    assert trainer.collected_frames == 2 * FRAMES


def test_a_collector_with_a_second_actor_is_named():
    (message,) = warned(PPOTrainer(**settings(ClipPPOLoss(*networks()), networks()[0])))
    assert "another log-prob" in message and "Build the actor once" in message


def test_an_estimator_with_a_second_critic_is_reported():
    second = GAE(gamma=0.9, lmbda=0.9, value_network=networks()[1])
    with pytest.warns(ShapeWarning, match="never trains.*loss_module.critic_network"):
        wrap(on_policy(gae=second))
    second.value_network.requires_grad_(False)  # so it is meant to stay as it is
    assert not warned(on_policy(gae=second))


def test_what_cannot_be_wrapped_says_what_to_do():
    with pytest.raises(TypeError, match=r"Build the loss first.*wrap\(trainer\)"):
        wrap(partial(ClipPPOLoss, entropy_coeff=0.1))
    with pytest.raises(TypeError, match="LossSpec"):
        wrap(Trainer(**settings(nn.Linear(1, 1), networks()[0])))


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [(True, True), (True, False), (False, True)])
def test_saving_and_resuming(tmp_path, monkeypatch, is_wrapped):
    monkeypatch.setenv("CKPT_BACKEND", "torch")
    saving = {"save_trainer_file": tmp_path / "trainer.pt", "save_trainer_interval": 1}
    first = on_policy(frames=FRAMES, **saving)
    trained(wrap(first) if is_wrapped[0] else first)
    second = on_policy(**saving)
    (wrap(second) if is_wrapped[1] else second).load_from_file(tmp_path / "trainer.pt", weights_only=False)
    assert_close(weights(second), weights(first))
    assert second.collected_frames == FRAMES
    trained(second)
    assert second.collected_frames == 2 * FRAMES


def configured(folder, *overrides):
    paths = f"trainer.save_trainer_file={folder}/checkpoint", f"trainer.logger.log_dir={folder}"
    with hydra.initialize_config_dir(str(Path(example.__file__).parent), version_base="1.3"):
        return example.build(hydra.compose("masked_ppo", [*paths, *overrides]))


@pytest.mark.parametrize("seed", range(4))
def test_the_example_starts_from_the_state_that_the_environment_is_in(tmp_path, seed):
    trainer = configured(tmp_path, f"seed={seed}", "trainer.collector.frames_per_batch=1")
    step, game = next(iter(trainer.collector))[0], gymnasium.make("Taxi-v4").unwrapped
    ((_, successor, _, _),) = game.P[int(step["observation"])][int(step["action"])]
    assert successor == step["next", "observation"]


def test_the_example_has_one_actor_and_one_critic_and_repeats_itself(tmp_path):
    small = (
        "trainer.total_frames=512",
        "trainer.collector.frames_per_batch=256",
        "trainer.progress_bar=false",
    )
    first, second = (trained(configured(tmp_path / name, *small)) for name in "ab")  # a warning would fail
    assert_close(first, second)


@pytest.mark.slow
def test_the_example_learns_and_resumes(tmp_path):
    def mean_rewards(folder, *overrides):
        command = [sys.executable, example.__file__, f"hydra.run.dir={folder}", *overrides]
        run = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "ShapeWarning" not in run.stderr
        (log,) = folder.glob("**/rewards/mean.csv")
        return {int(line.split(",")[0]): float(line.split(",")[1]) for line in log.read_text().split()}

    first = mean_rewards(tmp_path / "a", "trainer.total_frames=40960")
    later = mean_rewards(tmp_path / "b", "trainer.total_frames=45056", f"resume={tmp_path}/a/checkpoint")
    assert first[2048] < -0.95 and list(later)[-2:] == [43008, 45056] and later[45056] > -0.9
