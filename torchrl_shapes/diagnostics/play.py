"""Lets the loss's actor play the batch's states, to find one that picks illegal moves.

A loss can depend on a mask that its actor does not obey. `MaskedLinear` gives 0 to a forbidden action, and
that is the best Q-value wherever the legal ones are negative.
"""

from contextlib import suppress

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from .._tensors import keep, label
from ..values import name_rows
from .inspection import Head
from .legality import by_shape, judge, scored_rows, stored_choices
from .report import Finding, Findings, Unexamined
from .sandbox import copied, describe
from .subject import Subject

_DRAWS = 4
_LAYERS = 4  # enough for the last layers of a dueling network


def findings(subject: Subject, loss: object) -> Findings:
    keys = [subject.known.mask_key(subject.batch, head.key) for head in subject.probe.heads]
    for head, key in zip(subject.probe.heads, keys, strict=True):
        # With no environment, one entry may look like the mask of several actions.
        is_its_own = key is not None and (head.key in subject.known.masks or keys.count(key) == 1)
        if is_its_own and (actor := subject.probe.actor(loss, head)) is not None:
            yield from _play(subject, copied(actor), head, key)


def _play(subject: Subject, actor: nn.Module, head: Head, key: NestedKey) -> Findings:
    try:
        bad, when = _illegal_rows(subject, actor, head, key), ""
    except Exception as error:  # whatever the user's code raises is a result
        yield Unexamined(f"Whether the actor obeys {label(key)}. On this batch it raises {describe(error)}")
        return
    # Legal moves may be luck. Training can change the sign of the scores, and so does this.
    for layer in _layers(actor)[-_LAYERS:]:
        if bad is not None:
            break
        _negate(layer)
        with suppress(Exception):
            bad, when = _illegal_rows(subject, actor, head, key), " once its scores change sign"
        _negate(layer)
    if bad is not None:
        yield Finding(
            "mask",
            label(key),
            f"The step that picks {label(head.key)} does not obey it: the actor plays an illegal move in "
            f"{name_rows(bad)}{when}.",
            "It collects illegal actions, and the loss counts on them. MaskedLinear alone forbids nothing: "
            "it gives an illegal action the score 0.",
            f"Pass action_mask_key={key!r} to QValueActor, EGreedyModule or our DistributionalQValueActor. "
            f'Or give the actor a masked distribution with "mask": {key!r} among its in_keys.',
        )


def _layers(actor: nn.Module) -> list[list[nn.Parameter]]:
    """The parameters of each module that has a weight matrix. A temperature or a scale keeps its sign."""
    own = [[x for x in module.parameters(False) if x.requires_grad and x.ndim] for module in actor.modules()]
    return [layer for layer in own if any(x.ndim > 1 for x in layer)]


def _illegal_rows(subject: Subject, actor: nn.Module, head: Head, key: NestedKey) -> Tensor | None:
    """Bool `[*S]`, from the first draw that has an illegal move. None if no draw has."""
    for _ in range(_DRAWS):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            out = actor(subject.batch.exclude("next", head.key).clone())
        # All its heads, since one may pick the row of another's mask.
        played = subject.batch.copy().update(out.select(*(x.key for x in subject.probe.heads), strict=False))
        choices = stored_choices(played, head.key, key, subject.known.spaces.get(head.key))
        if not choices and (head.kind == "one-hot" or not played[head.key].is_floating_point()):
            choices = by_shape(played[head.key], played[key], head.kind == "one-hot")
        if choices is None:
            return None
        forbidden = judge(choices)[1]
        if head.mask is not None:  # the policy may leave an unused argument empty, which plays 0
            forbidden &= choices.chosen != 0
        if (bad := keep(scored_rows(subject, head, forbidden.shape[:-1]), forbidden.any(-1))).any():
            return bad
    return None


def _negate(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.data.neg_()
