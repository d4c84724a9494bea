"""On real set-ups, we give the right numbers wherever plain TorchRL does, and no wrong number in silence.

The exceptions are `HARM` and `UNDETECTED`. docs/sequences.md lists the same ones.
"""

import warnings

import pytest
import torch
from torch.testing import assert_close
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE, VTrace

from torchrl_shapes import ShapeError, ShapeWarning, wrap

from ..versions import since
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


def has_lasting_ids(setup):
    """The collector issues a new id after any flag, even if the episode goes on."""
    renews_ids = setup.group or "count to 4, never done" in setup.transforms
    return "no ids" not in setup.edits and not renews_ids


def has_count(setup):
    return any(name.startswith("count") for name in setup.transforms) and "count of zeros" not in setup.edits


def names_time(setup, rows):
    return "time" in rows.names and setup.layout in ("rows", "time-major")


def consecutive_steps(rows):
    """Bool `[rows, steps - 1]`: the following step continues this one."""
    valid = rows.get(MASK, torch.ones(rows.shape, dtype=torch.bool))
    return valid[:, 1:] & ~rows["next", "done"][:, :-1, 0]


def observations_lead_on(setup, rows):
    """Whether any next observation is still the following step's. An edit may hit the only such pair."""
    now, after = rows[setup.observation], rows["next"][setup.observation]
    is_same = (after[:, :-1] == now[:, 1:]).unsqueeze(-1).flatten(2).all(-1)
    return bool((is_same & consecutive_steps(rows)).any())


def edited_observation(setup, rows, ours):
    """It looks like the place where two rollouts meet, or like a shuffle."""
    is_vouched_for = has_lasting_ids(setup) and (
        has_count(setup) if ours == REFUSED else names_time(setup, rows)
    )
    return "one observation" in setup.edits and not is_vouched_for


def repeats_a_mark(setup, rows):
    """A skipped step repeats the count or "is_init", and no next count shows that it was skipped."""
    is_shown = ("next", "step_count") in rows.keys(True) and len(rows["step_count"].unique()) > 1
    return setup.skips and (has_count(setup) or "is_init" in setup.transforms) and not is_shown


def skipped_step(setup, rows, ours):
    """Without ids, it looks like a step of another environment."""
    return repeats_a_mark(setup, rows) and not has_lasting_ids(setup)


def drops_a_flag(setup):
    """SliceSampler overwrites the flag that made the collector change its ids."""
    renews_ids = "count to 4, never done" in setup.transforms and "no ids" not in setup.edits
    return setup.source == "slices" and renews_ids


def dropped_flag(setup, rows, ours):
    """The new id looks like a new trajectory."""
    return ours == WARNED and drops_a_flag(setup)


def minibatch(setup, rows, ours):
    """Without ids and counts, steps that were drawn apart look like consecutive ones that were augmented."""
    return setup.source == "minibatch" and not (has_count(setup) and has_lasting_ids(setup))


def hidden_order(setup, rows, ours):
    """The batch is rearranged, and has neither ids nor observations that could show how."""
    has_observations = "compact_obs" not in setup.collector and "noise" not in setup.edits
    are_unique = setup.kind not in ("serial, few states", "turns") and not setup.skips
    shows_order = has_observations and are_unique and observations_lead_on(setup, rows)
    is_named = names_time(setup, rows) and setup.layout == "time-major"
    return setup.layout != "rows" and not (is_named or has_lasting_ids(setup) or shows_order)


def hidden_axis(setup, rows, ours):
    """No step continues another, so only a name could show the axis along which the critic mixes."""
    is_unnamed = setup.layout == "time-major" and not names_time(setup, rows)
    return is_unnamed and "mixing" in setup.critic and not consecutive_steps(rows).any()


# Where plain TorchRL is right, and we warn and are wrong, or refuse. We may never be silently wrong there.
HARM = (edited_observation, skipped_step, dropped_flag)
# Where we are silently wrong, and plain TorchRL is wrong too.
UNDETECTED = (minibatch, hidden_axis, hidden_order)


def stated_limit(setup, rows, is_plain_right, ours):
    if is_plain_right:
        kinds = HARM if ours in (WARNED, REFUSED) else ()
    else:
        kinds = UNDETECTED if ours == SILENT else ()
    return next((kind.__name__.replace("_", " ") for kind in kinds if kind(setup, rows, ours)), None)


def may_complain(setup, rows, ours):
    """A batch as TorchRL made it gets no warning and no error, whatever our numbers are."""
    if setup.edits or setup.layout == "interleaved" or setup.source == "minibatch":
        return True
    # A dead agent renews the ids within a slice, and one that is drawn twice repeats them across slices.
    has_two_axes = setup.source == "slices" and setup.group and "compact_obs" in setup.collector
    is_vouched_for = has_lasting_ids(setup) and names_time(setup, rows)
    is_unclear = drops_a_flag(setup) or has_two_axes or (repeats_a_mark(setup, rows) and not is_vouched_for)
    return skipped_step(setup, rows, ours) or (ours != REFUSED and (is_unclear or setup.layout != "rows"))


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
        assert may_complain(setup, rows, ours), setup
    if ours == RIGHT and is_plain_right and setup.estimator is not VTrace:
        assert is_close(found, plain), setup
    is_in_order = setup.layout in ("rows", "flat") and not hidden_order(setup, rows, ours)
    if ours == RIGHT and is_in_order and not setup.edits and not has_warned:
        replays(setup, found)
    return Outcome(is_plain_right, ours, stated_limit(setup, rows, is_plain_right, ours), str(setup))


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


def test_wrapped_estimators_and_losses_do_no_harm():
    tally = Tally(run, range(150))
    assert not tally.failures, str(tally)
    assert tally.share_of_harm <= 0.04, str(tally)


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
    assert judge(time_major(7000977, ["is_init"], "sequences", edits)).ours == RIGHT


@since(0, 14, why="compact_obs")
def test_only_a_name_shows_the_axis_if_no_step_continues_another():
    assert judge(time_major(7001007, ["count"], "collector", ["no names"]))[:3] == (
        False,
        SILENT,
        "hidden axis",
    )
    assert judge(time_major(7001007, ["count"], "collector", [])).ours == RIGHT


@since(0, 14, why="older versions draw other set-ups")
@pytest.mark.parametrize("seed", [9504107, 9601646])
def test_an_edit_of_the_only_link_hides_the_order(seed):
    """One environment, time-major and unnamed. Once edited, it is what several give in one step."""
    assert judge(draw(seed))[:3] == (False, SILENT, "hidden order")
    intact = draw(seed)
    intact.edits.remove("one observation")
    assert judge(intact).ours == RIGHT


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
