"""The fix that a finding advises is applied, and gives the right result."""

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, MultiStep, ReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, GymWrapper, MultiStepTransform, set_exploration_type
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, DQNLoss

from torchrl_shapes import check, to_sequences, valid_mean, wrap

from .setups import FAMILIES, FEATURES, Game, MaskInObservation, Setup
from .test_check import SATURATES, cartpole, module, pendulum, roll
from .test_planted import FAULTS, POLICIES, Own


def advises(report, words):
    assert any(words in finding.fix for finding in report.findings), report


def planted(name, family="PPO", words=""):
    _, _, options, plant = FAULTS[name]
    plant(setup := Setup(family, **options))
    advises(setup.check(), words)
    return setup


def total(loss, batch):
    return sum(value for key, value in loss(batch.clone()).items() if key.startswith("loss"))


def collect(setup):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        setup.batch = setup.env.rollout(setup.steps, setup.actor, break_when_any_done=False)


@pytest.mark.parametrize(
    ("name", "family"), [(name, x) for name in FAULTS if "_axis_in_" in name for x in FAULTS[name][1]]
)
def test_wrap_the_loss(name, family):
    setup, sound = planted(name, family, "wrap(loss)"), Setup(family)
    wrap(setup.loss)
    assert setup.check().ok
    assert_close(total(setup.loss, setup.batch), total(sound.loss, sound.batch))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["action_out_of_range", "no_legal_action"])
def test_exclude_the_rows_with_a_loss_mask(name, family):
    setup, sound = planted(name, family, "loss mask"), Setup(family)
    kept = setup.batch["collector", "mask"] = torch.arange(setup.steps) != 2
    wrap(setup.loss)
    assert_close(total(setup.loss, setup.batch), total(sound.loss, sound.batch[kept]))
    assert setup.check().ok


def test_draw_random_actions_under_the_mask():
    env = GymWrapper(MaskInObservation(Game(5)), categorical_action_encoding=True)
    advises(check(env.rollout(30, break_when_any_done=False), env=env), "ReadActionMask")
    env = Setup("PPO").env
    assert check(env.rollout(30, break_when_any_done=False), env=env).ok


def test_give_the_q_actor_its_mask():
    setup = planted("mask_that_nothing_reads", "DQN", "action_mask_key='action_mask'")
    net = nn.Linear(FEATURES, setup.n)
    setup.actor = QValueActor(net, action_space="categorical", action_mask_key="action_mask")
    collect(setup)
    loss, batch = DQNLoss(setup.actor, action_space="categorical", delay_value=False), setup.batch
    assert check(batch, loss, setup.env).ok
    best = net(batch["next", "observation"]).masked_fill(~batch["next", "action_mask"], -torch.inf).amax(-1)
    target = batch["next", "reward"][:, 0] + 0.99 * best * ~batch["next", "terminated"][:, 0]
    chosen = net(batch["observation"])[torch.arange(setup.steps), batch["action"]]
    assert_close(total(loss, batch), (chosen - target).square().mean())


@pytest.mark.parametrize("in_buffer", [False, True])
def test_let_terminated_move_with_n_step_targets(in_buffer):
    def n_step(**options):
        if not in_buffer:
            step = MultiStep(0.9, 3)
            vars(step).update(options)
            return step(setup.batch.clone())
        buffer = ReplayBuffer(storage=LazyTensorStorage(99), transform=MultiStepTransform(3, 0.9, **options))
        buffer.extend(setup.batch.clone())
        return buffer[:]

    setup = Setup("DQN", steps=28)
    advises(check(n_step(), setup.loss), 'done_keys = ["done", "truncated"]')
    batch = n_step(done_keys=["done", "truncated"])
    assert check(batch, setup.loss).ok
    reaches_the_end = torch.arange(len(batch)) % 7 + batch["steps_to_next_obs"].flatten() == 7
    assert batch["next", "terminated"].flatten().equal(reaches_the_end)


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(x.shape)


@pytest.mark.parametrize("layer", [nn.Dropout(), BatchNorm(5)])
def test_put_the_actor_in_eval_mode(layer):
    setup = Setup("PPO", layer=layer.eval())
    setup.actor.train()
    advises(setup.check(), "actor.eval()")
    setup.actor.eval()
    assert setup.check().ok
    assert_close(setup.loss(setup.batch)["kl_approx"], torch.zeros(()))


@pytest.mark.parametrize("family", POLICIES)
def test_mark_turns_with_turn_key(family):
    setup = planted("loss_mask_that_marks_turns", family, "turn_key=")
    setup.loss.loss_mask_key = "auto"
    wrap(setup.loss, turn_key=setup.key("on_turn"))
    assert setup.check().ok
    sound = Setup(family)
    assert_close(setup.loss(setup.batch)["loss_critic"], sound.loss(sound.batch)["loss_critic"])


def test_average_with_valid_mean():
    setup = planted("plain_mean_over_padding", words="valid_mean")
    right = setup.loss(setup.batch[:-3])

    class Mended(Own):
        def forward(self, batch):
            return valid_mean(super().forward(batch), batch)

    setup.loss = Mended(setup, lambda score, target: score * target.squeeze(-1))
    assert setup.check().ok
    assert_close(setup.loss(setup.batch), right)


def test_detect_anomaly_names_the_operation():
    setup = planted("nan_in_a_gradient", words="detect_anomaly")
    with (
        pytest.warns(UserWarning),
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match="Sqrt"),
    ):
        total(setup.loss, setup.batch).backward()


def test_build_the_environment_for_index_actions():
    advises(check(*cartpole(indices=False)), "categorical_action_encoding=True")
    assert check(*cartpole(indices=True)).ok


def test_add_start():
    planted("actions_that_start_at_minus_one", words="ReadActionMask")
    assert Setup("PPO", start=-1).check().ok
    shifted = gym.wrappers.TransformAction(Game(5, start=-1), lambda x: x - 1, gym.spaces.Discrete(5))
    env = GymWrapper(shifted, categorical_action_encoding=True)
    assert check(env.rollout(5), env=env).ok


def test_collect_without_gradients():
    setup = Setup("PPO")
    advises(check(setup.env.rollout(7, setup.actor), setup.loss), "no_grad")
    collect(setup)
    assert check(setup.batch, wrap(setup.loss)).ok


def test_shuffle_whole_sequences():
    batch, loss, _ = cartpole(recurrent=True)
    advises(check(batch[torch.randperm(32)], loss), "to_sequences")
    sequences = to_sequences(batch, 8)
    assert wrap(loss)(sequences[torch.randperm(len(sequences))])["kl_approx"].abs() < 1e-6


@pytest.mark.parametrize(
    ("words", "options"),
    [pytest.param("tanh_loc", {"gain": 500, "cls": TanhNormal}, marks=SATURATES), ("low", {})],
)
def test_bound_a_gaussian_policy(words, options):
    advises(check(*pendulum(**options)), words)
    env, head = GymEnv("Pendulum-v1"), nn.Linear(3, 2)
    head.bias.data[0] *= options.get("gain", 1)
    head.weight.data[1] = 0
    actor = ProbabilisticActor(
        module(nn.Sequential(head, NormalParamExtractor()), "observation", "loc", "scale"),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2, "high": 2, "tanh_loc": True, "upscale": 2},
        return_log_prob=True,
    )
    critic = module(nn.Linear(3, 1), "observation", "state_value")
    assert not check(roll(env, actor, critic), ClipPPOLoss(actor, critic), env).findings


def test_squeeze_an_operand():
    batch = TensorDict({"value": torch.randn(8, 1), "target": torch.randn(8)}, [8])
    advises(check(batch, lambda x: (x["value"] - x["target"]).square().mean()), "squeeze")
    assert check(batch, lambda x: (x["value"].squeeze(-1) - x["target"]).square().mean()).ok


def test_squeeze_an_axis_that_every_stored_entry_has():
    setup = Setup("PPO", wrapped=True)
    sound = setup.batch.copy()
    for key, tensor in sound.exclude("observation", "next").items():
        setup.batch[key] = tensor.unsqueeze(1)
    advises(setup.check(), "counts as one agent. Squeeze it")
    assert not check(sound, setup.loss, setup.env).findings
