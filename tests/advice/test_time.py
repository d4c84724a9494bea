"""Advice on the order of steps is followed to the letter, and the result is compared with the definition."""

import re

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE, TD0Estimator

from torchrl_shapes import ShapeError, ShapeWarning, check, from_time_major, to_sequences, to_time_major, wrap
from torchrl_shapes._versions import MultiAgentGAE

from ..diagnostics.test_fixes import advises
from ..episodes import IDS, LAYOUTS, MASK, four_fragments, make_rollout, true_fragments
from ..objectives.test_estimator_faults import actor, to_the_end
from ..objectives.test_estimators import GAMMA, assert_estimates, by_definition, make, networks, rollout
from ..versions import since


def gae(**options):
    return wrap(make(GAE), **options)


def named(batch, *names):
    return batch.clone().refine_names(*names)


def test_steps_that_each_have_their_own_environment():
    steps = rollout(8, 1).set(IDS, 100 * torch.arange(8).unsqueeze(-1))
    with pytest.warns(ShapeWarning, match=r"batch\.unsqueeze\(-1\)"):
        gae()(steps[:, 0].clone())
    assert_estimates(gae()(steps[:, 0].clone().unsqueeze(-1)), by_definition(GAE, steps))


def test_estimate_first_and_shuffle_afterwards():
    batch, order = rollout(), torch.randperm(88)
    with pytest.raises(ShapeError, match="shuffle afterwards"):
        gae()(batch.reshape(-1)[order])
    loss, expected = ClipPPOLoss(*networks()), batch.clone().update(by_definition(GAE, batch))
    expected = loss(expected).select("loss_objective", "loss_critic")
    batch = gae()(batch)
    sequences = to_sequences(batch, 5)
    for steps in batch.reshape(-1)[order], sequences[torch.randperm(len(sequences))]:
        assert_close(wrap(loss)(steps).select(*expected.keys()).to_dict(), expected.to_dict())


@pytest.mark.parametrize("keep", [(), ("step_count",)])
@pytest.mark.parametrize("way", ["time_dim", "name"])
def test_say_which_axis_is_time(way, keep):
    rows = rollout(4, 16)
    batch = rows.exclude(*{"collector", "step_count"} - set(keep)).transpose(0, 1).clone()
    with pytest.raises(ShapeError, match=r'time_dim=0, or name the dim of time "time"'):
        gae()(batch)
    found = gae()(batch, time_dim=0) if way == "time_dim" else gae()(named(batch, "time", None))
    assert_estimates(found.transpose(0, 1), by_definition(GAE, rows))


def test_environments_that_take_turns():
    rows = rollout(4, 16)
    batch = rows.exclude("collector").transpose(0, 1).reshape(-1)
    with pytest.raises(ShapeError, match=re.escape("batch.reshape(-1, envs).transpose(0, 1)")):
        gae()(batch)
    assert_estimates(gae()(batch.reshape(-1, 4).transpose(0, 1)), by_definition(GAE, rows))


@pytest.mark.parametrize("way", ["leave time_dim out", "correct the names"])
def test_a_time_dim_that_the_names_contradict(way):
    rows = rollout(4, 16)
    right, wrong = (None, "time"), ("time", None)
    batch, time_dim = (named(rows, *right), 0) if way == "leave time_dim out" else (named(rows, *wrong), 1)
    with pytest.raises(ShapeError, match=r"Leave time_dim out, or correct batch\.names"):
        gae()(batch, time_dim=time_dim)
    found = gae()(batch) if time_dim == 0 else gae()(batch.rename(*right), time_dim=1)
    assert_estimates(found, by_definition(GAE, rows))


@pytest.mark.parametrize("way", ["find_order", "one id and a count"])
def test_steps_that_are_consecutive_after_all(way):
    whole = rollout(1, 12, ending=0)
    batch = whole.exclude("collector", "step_count").clone()
    batch["observation"][0, 5] += 1
    expected = by_definition(GAE, batch)
    with pytest.warns(ShapeWarning, match="find_order=False.*one id and a count that goes on"):
        gae()(batch.clone())
    if way == "find_order":
        assert_estimates(gae(find_order=False)(batch), expected)
    else:
        assert_estimates(gae()(batch.update(whole.select("collector", "step_count"))), expected)


@pytest.mark.parametrize("has_terminated", [True, False])
def test_steps_that_are_not_consecutive(has_terminated):
    rows = rollout(2, 6, ending=0)
    batch = rows.exclude("collector", "step_count", *[("next", "terminated")] * (not has_terminated))
    batch = batch.reshape(-1).clone()
    with pytest.warns(ShapeWarning, match=r"steps \[5\] and \[6\].*set .*'done'.*'terminated'.*False"):
        gae()(batch.clone())
    batch["next", "terminated"] = torch.zeros(12, 1, dtype=torch.bool)
    batch["next", "done"][5] = True
    assert_estimates(gae()(batch).reshape(2, 6), by_definition(GAE, rows))


@pytest.mark.parametrize("name", ["reward", "done", "value"])
def test_name_the_estimators_entry(name):
    batch = rollout(ending=0.3)
    expected, critic = by_definition(GAE, batch), networks()[1]
    moved = {"reward": ["reward"], "done": ["done", "terminated"], "value": []}[name]
    for key in moved:
        batch["next"].rename_key_(key, ("own", key))
    if name == "value":
        critic = TensorDictModule(critic[0].module, ["observation"], [("own", "value")])
    estimator = wrap(make(GAE, value_network=critic))
    with pytest.raises(ShapeError, match=rf"set_keys\({name}=") as caught:
        estimator(batch.clone())
    estimator.set_keys(**{key: ("own", key) for key in re.findall(r"(\w+)=\.\.\.", caught.value.fix)})
    assert_estimates(estimator(batch), expected)


@since(0, 13, why="MultiAgentGAE")
def test_agents_with_no_axis_of_time():
    steps = rollout(8, 1, (3,)).exclude("step_count", "collector")
    expected = by_definition(TD0Estimator, steps)["advantage"][:, 0]
    batch = steps[:, 0].clone()
    batch["next"].batch_size = batch.batch_size = [8, 3]
    estimator = wrap(MultiAgentGAE(gamma=GAMMA, lmbda=0.0, value_network=networks()[1], average_gae=True))
    with pytest.raises(ShapeError, match=r"add one so named with batch\.unsqueeze\(0\)"):
        estimator(batch.clone())
    found = estimator(named(batch.unsqueeze(0), "time", None, None))["advantage"][0]
    assert_close(found, (expected - expected.mean(0)) / expected.std(0), atol=1e-3, rtol=1e-3)


def test_real_steps_that_a_loss_mask_excludes():
    batch, own = rollout(ending=0), (torch.arange(22) % 3 != 1).expand(4, 22)
    loss = ClipPPOLoss(*networks())
    loss.make_value_estimator(gamma=GAMMA, lmbda=0.8)
    estimated = batch.clone().update(by_definition(GAE, batch))
    expected = loss(estimated[own])["loss_objective"], loss(estimated)["loss_critic"]
    with pytest.raises(ShapeError, match=r"under another key and use wrap\(loss, turn_key=key\)"):
        wrap(loss)(batch.clone().set(MASK, own))
    found = wrap(loss, turn_key="own")(batch.set("own", own))
    assert_close((found["loss_objective"], found["loss_critic"]), expected)


@pytest.mark.parametrize("layout", ["env-major", "flat", "time-major"])
def test_mark_the_repeats_of_a_rollout_by_hand(layout):
    (rows, real), arrange = to_the_end([2, 5, 3, 6]), LAYOUTS[layout]
    loss = wrap(ClipPPOLoss(actor(), networks()[1]))
    advises(check(arrange(rows), loss), "on the rollout as it was returned")
    rows[MASK] = rows["next", "done"][..., 0].cumsum(-1) <= 1
    assert rows[MASK].equal(real)
    assert "cumsum" not in str(check(arrange(rows), loss))


@pytest.mark.parametrize("length", [12, 4])
def test_interleaved_rows_are_time_major_already(length):
    rows = make_rollout(torch.zeros(3, 12))
    batch = rows.transpose(0, 1).reshape(-1)
    with pytest.raises(ShapeError, match="already time-major") as caught:
        to_time_major(batch, length)
    found = eval(re.search(r"batch\.reshape\(.*?\)", caught.value.fix)[0], {"batch": batch, "envs": 3})
    assert found["serial"].equal(rows["serial"].T)


@pytest.mark.parametrize(
    ("shape", "length", "words"),
    [((3, 8), 8, r"batch\.reshape\(-1\)"), ((24,), 5, "length of a fragment"), ((24,), 12, "length of a")],
)
def test_flat_rows_and_the_length_of_a_fragment(shape, length, words):
    rows = make_rollout(torch.zeros(3, 8))
    with pytest.raises(ShapeError, match=words):
        to_time_major(batch := rows.reshape(shape), length)
    assert to_time_major(batch.reshape(-1), 8)["serial"].equal(rows["serial"].T)
    assert to_sequences(batch, length)["serial"][to_sequences(batch, length)[MASK]].tolist() == [*range(24)]


def test_put_time_first():
    rows = named(make_rollout(torch.zeros(3, 8)), None, "time")
    with pytest.raises(ShapeError, match="time first"):
        from_time_major(rows)
    with pytest.raises(ShapeError, match="Put time first"):
        from_time_major(rows["serial"], 8)
    assert from_time_major(rows.transpose(0, 1))["serial"].tolist() == [*range(24)]
    assert from_time_major(rows["serial"].T, 8)[0].tolist() == [*range(24)]


@pytest.mark.parametrize(("option", "key"), [("traj_key", IDS), ("done_key", ("next", "done"))])
def test_name_what_tells_episodes_apart(option, key):
    rows = four_fragments()
    batch = rows.select("serial").set("own", rows[key])
    with pytest.raises(ShapeError, match=f"{option}="):
        to_sequences(batch, 22)
    found = to_sequences(batch, 22, **{option: "own"})
    assert [x["serial"][x[MASK]].tolist() for x in found] == true_fragments(rows)
