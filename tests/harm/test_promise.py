"""On real set-ups, every result is right or we say why. Where plain TorchRL is right, we give its numbers."""

import warnings

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import VTrace

from torchrl_shapes import ShapeError, ShapeWarning, wrap

from .by_hand import by_hand
from .setups import LAYOUTS, MASK, draw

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


def hides_its_order(setup, rows):
    """The batch is rearranged, and lacks all that could show how. docs/sequences.md lists this limit."""
    has_observations = "compact_obs" not in setup.collector and "noise" not in setup.edits
    # Where no step is followed by another of its episode, the observations look like augmented ones.
    has_observations = has_observations and not rows["next", "done"][:, :-1].all()
    has_ids = (
        "no ids" not in setup.edits and not setup.group and "count to 4, never done" not in setup.transforms
    )
    is_continuous = setup.kind not in ("serial, few states", "turns")
    return setup.layout != "rows" and not (has_ids or (has_observations and is_continuous))


def run(seed):
    """Returns what came of a set-up: "right", "warned", "refused" or "hidden". Raises if it was wrong."""
    setup = draw(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = setup.collect()
        if rows.shape[1] == 1:  # `split_trajs` left single steps, which say nothing of a time axis
            rows, setup.layout = rows.refine_names(None, "time"), "rows"
        arrange = LAYOUTS[setup.layout]
        batch, expected = arrange(rows), arrange(by_hand(setup, rows))
        if "mixing" in setup.critic:
            setup.head.time = -2 - len(setup.group) - (setup.layout == "time-major")
        plain = plain_result(setup, batch)
        try:
            found = wrap(setup.make_estimator())(batch.clone())
        except ShapeError:
            assert setup.layout == "interleaved" or setup.edits, setup
            return "refused"
    has_warned = any(issubclass(warning.category, ShapeWarning) for warning in caught)
    # SliceSampler overwrites the flag that made the collector change its ids.
    drops_a_flag = setup.source == "slices" and "count to 4, never done" in setup.transforms
    # A dead agent renews the ids within a slice, and one that is drawn twice repeats them across slices.
    has_two_axes = setup.source == "slices" and setup.group and "compact_obs" in setup.collector
    assert not has_warned or setup.edits or drops_a_flag or has_two_axes or setup.layout != "rows", setup

    is_plain_right = plain is not None and is_close(plain, expected)
    if not is_close(found, expected):
        assert has_warned or (hides_its_order(setup, rows) and not is_plain_right), setup
        return "warned" if has_warned else "hidden"
    if is_plain_right and setup.estimator is not VTrace:
        assert is_close(found, plain), setup
    if (
        not setup.edits
        and setup.layout in ("rows", "flat")
        and not hides_its_order(setup, rows)
        and not has_warned
    ):
        replays(setup, found)
    return "right"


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


@settings(max_examples=2 * settings().max_examples)
@example(100326)  # padding has the first trajectory's id
@example(100436)  # the pieces of an episode follow each other across rows
@example(100642)  # the same, time-major
@example(101049)  # slices that were drawn twice share ids across rows
@example(101111)  # slices end as done and start with "is_init"
@example(200105)  # gathered by id, slices that were drawn twice follow each other by chance
@example(200339)  # the same slices with nothing but ids
@example(201123)  # a dropped flag with no observations
@example(301006)  # a dropped flag among observations that repeat
@example(201006)  # flattened sequences, whose padding looks like a burn-in of trajectory 0
@example(228211971)  # the same, with observations that tell nothing
@given(st.integers(0, 2**31 - 1))
def test_wrapped_estimators_and_losses_do_no_harm(seed):
    run(seed)
