"""On real set-ups, we give the right numbers wherever plain TorchRL does, and no wrong number in silence.

`limit` names the exceptions, which docs/sequences.md lists.
"""

import warnings

import pytest
import torch
from torch.testing import assert_close
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE, VTrace

from torchrl_shapes import ShapeError, ShapeWarning, wrap

from ..versions import since, slow_on_every_version
from .by_hand import by_hand
from .outcomes import REFUSED, RIGHT, SILENT, WARNED, Outcome, Tally
from .setups import LAYOUTS, MASK, SetUp, draw, draw_base

KEYS = ("advantage", "value_target")


def is_close(found, expected):
    return all(found[key].allclose(expected[key], rtol=2e-3, atol=2e-3) for key in KEYS)


def plain_result(setup, batch):
    """None where TorchRL raises."""
    estimator = setup.make_estimator()
    estimator.deactivate_vmap = True
    try:
        with set_recurrent_mode(True):
            return estimator(batch.clone())
    except (RuntimeError, KeyError, IndexError):
        return None


def estimate(setup, batch):
    """Our result, or None if we refuse, and whether we warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = wrap(setup.make_estimator())(batch.clone())
        except ShapeError:
            found = None
    return found, any(issubclass(warning.category, ShapeWarning) for warning in caught)


def renews_ids(setup):
    """The collector issues a new id after any flag, even if the episode goes on."""
    return bool(setup.group) or "count to 4, never done" in setup.transforms


def limit(setup, rows, is_plain_right, ours):
    """The name that the manual gives to this outcome, from what the user did. None if it has none."""
    if is_plain_right and ours in (WARNED, REFUSED):
        if "one observation" in setup.edits:
            return "edited observation"
        if setup.source == "slices" and renews_ids(setup):
            return "dropped flag"
    elif not is_plain_right and ours == SILENT:
        if setup.layout == "time-major" and "mixing" in setup.critic and "time" not in rows.names:
            return "hidden axis"
        if hides_order(setup):
            return "hidden order"
    return None


def hides_order(setup):
    is_rearranged = setup.layout != "rows" or setup.source == "minibatch"
    are_spoilt = "compact_obs" in setup.collector or {"noise", "one observation"} & {*setup.edits}
    recur = setup.kind in ("serial, few states", "turns") or setup.skips
    return is_rearranged and ("no ids" in setup.edits or renews_ids(setup)) and (are_spoilt or recur)


def may_complain(setup, ours):
    """What a collector made gets no error, and in its own layout no warning unless steps were skipped."""
    if setup.edits or setup.source == "minibatch" or (setup.source == "slices" and renews_ids(setup)):
        return True
    if ours == REFUSED:
        return setup.layout not in ("rows", "flat") and renews_ids(setup)
    return setup.skips or setup.layout != "rows"


def judge(setup):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = setup.collect()
        if rows.shape[1] == 1 and setup.source != "minibatch":
            # `split_trajs` left single steps, which say nothing of a time axis.
            rows, setup.layout = rows.refine_names(None, "time"), "rows"
        arrange = LAYOUTS[setup.layout]
        batch, expected = arrange(rows), arrange(by_hand(setup, rows))
        if "mixing" in setup.critic:
            setup.head.time = -2 - len(setup.group) - (setup.layout == "time-major")
        plain = plain_result(setup, batch)
    is_plain_right = plain is not None and is_close(plain, expected)
    found, has_warned = estimate(setup, batch)
    if found is None:
        ours = REFUSED
    else:
        ours = RIGHT if is_close(found, expected) else WARNED if has_warned else SILENT

    if has_warned or ours == REFUSED:
        assert may_complain(setup, ours), setup
    if ours == RIGHT and is_plain_right and setup.estimator is not VTrace:
        assert is_close(found, plain), setup
    is_in_order = setup.layout in ("rows", "flat") and not hides_order(setup)
    if ours == RIGHT and is_in_order and not setup.edits and not has_warned:
        replays(setup, found)
    return Outcome(is_plain_right, ours, limit(setup, rows, is_plain_right, ours), str(setup))


def run(seed):
    return judge(draw(seed))


def replays(setup, batch):
    """In a wrapped loss the unchanged policy gives the stored log-probs, whatever state it needs for that."""
    loss = wrap(ClipPPOLoss(setup.actor, setup.value))
    names = {"action": "action", "sample_log_prob": "action_log_prob", "value": "state_value"}
    loss.set_keys(**{name: setup.key(key) for name, key in names.items()})
    out = loss(batch.detach())
    assert_close(out["kl_approx"].item(), 0.0, atol=1e-4, rtol=0)
    if "max_ratio" in out:  # since TorchRL 0.13
        assert_close([out["max_ratio"].item(), out["mean_ratio"].item()], [1.0, 1.0], atol=1e-4, rtol=0)
    valid = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))
    assert_close(out["loss_objective"], -batch["advantage"][valid].mean().detach(), atol=1e-3, rtol=1e-3)


@slow_on_every_version
def test_wrapped_estimators_and_losses_do_no_harm():
    tally = Tally(run, range(150))
    assert not tally.failures, str(tally)
    assert tally.share_of_harm <= 0.04, str(tally)
    assert sum(x.ours == SILENT for x in tally.outcomes) <= 2, str(tally)


@pytest.mark.parametrize(
    "seed",
    [
        100326,  # padding has the first trajectory's id
        100436,  # the pieces of an episode follow each other across rows
        100642,  # the same, time-major
        101049,  # slices that were drawn twice share ids across rows
        101111,  # slices end as done and start with "is_init"
        200105,  # gathered by id, slices that were drawn twice follow each other by chance
        200339,  # the same slices with nothing but ids
        201123,  # a dropped flag with no observations
        301006,  # a dropped flag among observations that repeat
        201006,  # flattened sequences, whose padding looks like a burn-in of trajectory 0
        228211971,  # the same, with observations that tell nothing
    ],
)
def test_set_ups_that_are_easy_to_misread(seed):
    outcome = judge(draw_base(seed))
    assert not outcome.fails, outcome


@since(0, 14, why="older versions draw other set-ups")
@pytest.mark.parametrize(
    "seed",
    [
        20004665,  # slices that were drawn twice share an id down the rows
        20005341,  # interleaved, with ids that are renewed
        20006583,  # the same, with a dead agent
        20007392,  # time-major episodes, nearly all of one step
        20011716,  # the same, and in the first row most steps go on
    ],
)
def test_small_batches_with_two_readings_are_not_silent(seed):
    assert judge(draw(seed)).ours != SILENT


def test_two_step_slices_that_each_dropped_a_flag():
    """One was drawn twice, so the observations are not unique."""
    outcome = judge(draw(9500055))
    assert outcome[:2] == (True, RIGHT), outcome


def time_major(seed, transforms, source, edits):
    """Steps on a frozen lake, with no next observations and a critic that mixes along time."""
    options = {"gamma": 1.0, "shifted": True, "lmbda": 0.8, "vectorized": True}
    drawn = "serial, few states", transforms, ["compact_obs"], source, "time-major", edits
    return SetUp(seed, *drawn, "mixing", GAE, options)


@since(0, 14, why="compact_obs")
def test_unnamed_time_major_pieces_of_one_episode():
    edits = ["no names", "count of zeros", "one observation"]
    assert judge(time_major(7000977, ["is_init"], "sequences", edits))[:2] == (False, WARNED)
    assert judge(time_major(7000977, ["is_init"], "sequences", edits[1:])).ours == RIGHT


@since(0, 14, why="compact_obs")
def test_only_a_name_shows_the_axis_if_no_step_continues_another():
    assert judge(time_major(7001007, ["count"], "collector", ["no names"]))[:3] == (
        False,
        SILENT,
        "hidden axis",
    )
    assert judge(time_major(7001007, ["count"], "collector", [])).ours == RIGHT


@since(0, 14, why="older versions draw other set-ups")
def test_an_edit_of_the_only_link_hides_the_axis():
    """One environment, time-major and unnamed. Once edited, it is what several give in one step."""
    assert judge(draw(9504107))[:3] == (False, SILENT, "hidden axis")
    intact = draw(9504107)
    intact.edits.remove("one observation")
    assert judge(intact).ours != SILENT


def test_a_warning_excuses_no_harm_outside_the_limits(monkeypatch):
    def spoil(setup, batch, estimate=estimate):
        found, _ = estimate(setup, batch)
        return found.set("advantage", found["advantage"] + 1), True

    options = {"gamma": 0.9, "lmbda": 0.8, "shifted": False}
    drawn = "single", ["count"], [], "collector", "flat", [], "row-wise", GAE, options
    assert judge(SetUp(0, *drawn))[:2] == (True, RIGHT)
    monkeypatch.setitem(globals(), "estimate", spoil)
    tally = Tally(lambda seed: judge(SetUp(seed, *drawn)), [0])
    assert tally.share_of_harm == 1
    assert "seed 0 fails: warned and wrong, and plain is right" in str(tally)
