"""The port of a MaskablePPO script, against sb3-contrib itself."""

import csv
import re

import gymnasium
import pytest
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from examples import from_sb3_contrib as example

CPU = torch.device("cpu")
EPISODES = 12


class TaxiFrom(gymnasium.Wrapper):
    """A taxi that always starts in one state, with the method that sb3-contrib asks for."""

    def __init__(self, start):
        super().__init__(gymnasium.make(example.TASK))
        self.start = start

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        self.unwrapped.s = self.start
        return self.start, {}

    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


def by_sb3(actor, starts, **options):
    """The (return, length) of each episode, as `evaluate_policy` finds them with the actor's weights."""
    envs = DummyVecEnv([lambda start=start: TaxiFrom(start) for start in starts.tolist()])
    model = MaskablePPO("MlpPolicy", envs, device="cpu")
    theirs = [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]
    with torch.no_grad():
        for target, source in zip(theirs, actor.parameters(), strict=True):
            assert target.shape == source.shape
            target.copy_(source)
    order = []  # It lists the episodes as they end.

    def note_the_taxi(variables, _):
        if variables["done"]:
            order.append(variables["i"])

    returns, lengths = evaluate_policy(
        model, envs, len(starts), return_episode_rewards=True, warn=False, callback=note_the_taxi, **options
    )
    return [(total, length) for _, total, length in sorted(zip(order, returns, lengths, strict=True))]


def by_us(actor, env, seed):
    results = example.evaluate(actor, env, seed)
    return list(zip(results["episode_reward"].tolist(), results["episode_length"].tolist(), strict=True))


def column(folder, name):
    with (folder / "scalars" / f"{name}.csv").open() as file:
        return {int(step): float(value) for step, value in csv.reader(file)}


@pytest.fixture(scope="module")
def env():
    return example.make_evaluation_env(EPISODES)


def scripted_actor(lost_at=None):
    """A driver that is optimal only under the mask. It never ends a trip to the destination `lost_at`."""
    taxi, value = gymnasium.make(example.TASK).unwrapped, example.optimal_returns()
    scores = torch.full((example.STATES, example.ACTIONS), 50.0)
    for state in range(example.STATES):
        for action in taxi.action_mask(state).nonzero()[0]:
            _, successor, reward, ends = taxi.P[state][action][0]
            score = reward + (0 if ends else value[successor]) + 0.1 * action  # No ties.
            scores[state, action] = -score if state % 4 == lost_at else score
    actor = example.make_actor()
    first, _, second, _, last, _ = actor.parameters()
    with torch.no_grad():  # Each tanh keeps the order of the scores.
        first.zero_()[: example.ACTIONS] = scores.T / 100
        second.copy_(torch.eye(*second.shape))
        last.copy_(torch.eye(*last.shape))
    return actor


@pytest.mark.slow
def test_the_evaluation_agrees_with_sb3_contrib(env):
    actor, starts = scripted_actor(lost_at=0), example.start_states(env, seed=3)
    ours = by_us(actor, env, seed=3)
    assert ours == by_sb3(actor, starts)
    lengths = {length for _, length in ours}
    assert example.TIME_LIMIT in lengths and len(lengths) > 3
    # The comparison notices a lost mask, a policy that samples, and other episodes.
    assert ours != by_sb3(actor, starts, use_masking=False)
    assert ours != by_sb3(actor, starts, deterministic=False)
    assert ours != by_sb3(actor, example.start_states(env, seed=4))


def test_the_optimum_is_reached_by_a_real_driver(env):
    optimum = example.optimal_returns()
    returns = example.evaluate(scripted_actor(), env, seed=5)["episode_reward"]
    assert returns.tolist() == optimum[example.start_states(env, seed=5)].tolist()
    # The passenger waits at (0, 0) with the taxi: pick up, four moves south, and 20 for the drop-off.
    assert optimum[gymnasium.make(example.TASK).unwrapped.encode(0, 0, 0, 2)] == 20 - 5


def test_the_best_policy_is_kept_and_not_the_last(tmp_path, monkeypatch):
    returns, weights = iter([-50.0, 3.0, -20.0]), []

    def evaluate(actor, env, seed):
        weights.append(torch.nn.utils.parameters_to_vector(actor.parameters()))
        return {"episode_reward": torch.tensor([next(returns)]), "episode_length": torch.tensor([1])}

    monkeypatch.setattr(example, "evaluate", evaluate)
    monkeypatch.setattr(example, "BATCHES_PER_EVALUATION", 1)
    monkeypatch.setattr(example, "N_STEPS", 4)
    loaded = example.load_actor(example.train(3 * 64, None, 0, CPU, tmp_path), CPU)
    kept = torch.nn.utils.parameters_to_vector(loaded.parameters())
    assert [torch.equal(kept, candidate) for candidate in weights] == [False, True, False]
    assert column(tmp_path, "eval/mean_reward") == {64: -50.0, 128: 3.0, 192: -20.0}


@pytest.mark.slow
def test_a_short_run_learns_and_sb3_contrib_confirms_what_it_reports(env, tmp_path, capsys):
    example.main(["--frames", "40000", "--episodes", str(EPISODES), "--output", str(tmp_path)])
    printed = re.search(r"mean return: (\S+) \(optimum (\S+)\)", capsys.readouterr().out)
    actor = example.load_actor(tmp_path / "best_policy.pt", CPU)

    def mean_by_sb3(seed):
        return sum(total for total, _ in by_sb3(actor, example.start_states(env, seed))) / EPISODES

    assert float(printed[1]) == pytest.approx(mean_by_sb3(seed=1), abs=0.006)
    assert max(column(tmp_path, "eval/mean_reward").values()) == pytest.approx(mean_by_sb3(seed=0))
    assert -100 < float(printed[1]) <= float(printed[2])  # An untrained taxi gets -200.
    assert len(column(tmp_path, "train/loss_objective")) == 20


def test_a_used_folder_is_refused(tmp_path):
    (tmp_path / "best_policy.pt").write_text("an earlier run")
    with pytest.raises(SystemExit, match="2"):
        example.main(["--output", str(tmp_path)])
    assert (tmp_path / "best_policy.pt").read_text() == "an earlier run"
