"""The knapsack example: its solver, its environment, its baseline, and that both methods learn."""

import itertools
import re

import pytest
import torch
from torchrl.envs import check_env_specs

from examples import knapsack

CPU = torch.device("cpu")


def brute_force(weight, value, capacity):
    subsets = torch.tensor(list(itertools.product([0.0, 1.0], repeat=len(weight))), dtype=torch.float64)
    return (subsets @ value.double())[subsets @ weight.double() <= capacity].max().item()


def random_episodes(count, tries=1):
    env = knapsack.Knapsack(count, items=10, capacity=2.0, tries=tries)
    env.set_seed(1)
    batch = knapsack.play(env, knapsack.make_actor())
    assert not batch["collector", "mask"].all(), "these tests are about padding"
    return batch


@pytest.mark.parametrize("items", [1, 2, 5, 10])
@pytest.mark.parametrize("ties", [False, True])
def test_the_solver_agrees_with_brute_force(items, ties):
    for capacity, _ in itertools.product([0.0, 0.5, items / 4, items], range(10)):
        # Quarters give equal loads, free and worthless items, and packings that fill the knapsack exactly.
        weight, value = torch.randint(5, (2, items)) / 4 if ties else torch.rand(2, items)
        expected = brute_force(weight, value, capacity)
        assert knapsack.optimum(weight, value, capacity) == pytest.approx(expected, abs=1e-12)


def test_the_environment_matches_its_specs():
    env = knapsack.Knapsack(3, items=10, capacity=4.0)
    check_env_specs(env)


def test_an_episode_packs_distinct_items_until_none_fits():
    batch = random_episodes(32)
    for episode, total in zip(batch, knapsack.packed_value(batch), strict=True):
        weight, value = episode["weight"][0], episode["value"][0]
        packed = episode["action"][episode["collector", "mask"]].tolist()
        room = 2.0 - weight[packed].sum()
        assert len(set(packed)) == len(packed) and room >= 0
        assert all(weight[item] > room for item in range(10) if item not in packed)
        assert total.item() == pytest.approx(value[packed].sum().item())


def test_the_gap_of_greedy_agrees_with_a_plain_loop():
    env = knapsack.Knapsack(30, items=8, capacity=2.0)
    env.set_seed(knapsack.TEST_SEED)
    expected = []
    for instance in env.reset():
        weight, value = instance["weight"], instance["value"]
        room, total = 2.0, 0.0
        for item in (value / weight).argsort(descending=True):
            if weight[item] <= room:
                room, total = room - weight[item], total + value[item]
        expected.append(100 * (1 - total / brute_force(weight, value, 2.0)))
    found = knapsack.gaps({"greedy": knapsack.greedy}, 30, 8, 2.0, CPU)["greedy"]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)
    assert found.max() > 1


def test_the_baseline_is_the_mean_of_the_other_tries_of_the_same_instance():
    batch = knapsack.add_shared_baseline(random_episodes(3 * knapsack.TRIES, knapsack.TRIES))
    returns, weights = knapsack.packed_value(batch), batch["weight"][:, 0]
    for row, advantage in enumerate(batch["advantage"]):
        others = (weights == weights[row]).all(-1)
        others[row] = False
        assert others.sum() == knapsack.TRIES - 1
        torch.testing.assert_close(advantage, (returns[row] - returns[others].mean()).expand_as(advantage))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "reinforce"])
def test_a_short_run_beats_greedy(method, capsys):
    knapsack.main(["--method", method, "--updates", "120", "--items", "10", "--capacity", "2.5"])
    gaps = {name: float(gap) for name, gap in re.findall(r"(\w+) +(-?[\d.]+)%", capsys.readouterr().out)}
    assert 0 < gaps[method] < 0.8 * gaps["greedy"]


@pytest.mark.parametrize("argv", [["--updates", "0"], ["--capacity", "0.5"], ["--seed", "-1"]])
def test_bad_settings_are_refused(argv):
    with pytest.raises(SystemExit, match="2"):
        knapsack.main(argv)
