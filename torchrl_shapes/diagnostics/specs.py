"""Actions, masks and heads that disagree with an environment's specs."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, OneHot

from .._tensors import any_agent, keep, label
from ..shapes import Shape, squeezed
from ..transforms import Space, base_env, own_inverses, stores_returns
from ..values import name_rows
from .inspection import Head
from .legality import scored_rows, slate_distribution
from .report import Finding
from .subject import Subject

_OUT_OF_REACH = 100  # this far below the best, a Q-value has been masked


def findings(subject: Subject, env: Any) -> Iterator[Finding]:
    if stores_returns(base_env(env)):
        found, effect = "TorchRL stores the game's return so far.", "Each reward counts at every later step."
        yield Finding("spec", "reward", found, effect, "Append ReadActionMask, which corrects that.")
    specs = env.full_action_spec_unbatched
    for head in subject.probe.heads:
        action, name = subject.batch.get(head.key, None), label(head.key)
        if not isinstance(action, Tensor):
            continue
        if head.key not in specs.keys(True, True):
            found = f"The environment has no such action, only {', '.join(map(label, env.action_keys))}."
            effect = "It never gets what the policy chose."
            yield Finding("spec", name, found, effect, "Use its key in out_keys.")
            continue
        spec, space = specs[head.key], subject.known.spaces.get(head.key)
        yield from _action(subject, head, action, spec, space)
        if space is not None or slate_distribution(subject, head) is None:  # else it is k wide, and not n
            yield from _widths(subject, head, spec, space)
        is_counted_from_0 = head.key not in subject.known.masks and not own_inverses(env, head.key)
        if space is not None and space.start is not None and is_counted_from_0:
            yield Finding(
                "spec",
                name,
                f"Its space has start={space.start.tolist()}, but TorchRL counts from 0.",
                "The environment plays another action than the policy chose, which may be illegal.",
                "Append ReadActionMask, which adds start. With no mask, count the actions from 0 with "
                "gymnasium.wrappers.TransformAction.",
            )


def _action(
    subject: Subject, head: Head, action: Tensor, spec: Any, space: Space | None
) -> Iterator[Finding]:
    rest, name = squeezed(action.shape[subject.batch.ndim :]), label(head.key)
    found = f"{list(action.shape)}, but the spec is {type(spec).__name__} {list(spec.shape)}."
    if rest == squeezed(spec.shape):
        yield from _outside_bounds(subject, head, action, spec) if isinstance(spec, Bounded) else ()
    elif isinstance(spec, OneHot) and space is not None and space.fits_heads(rest):
        effect = "The environment takes the argmax of the index, so it silently plays action 0 or another."
        fix = "Pass categorical_action_encoding=True to the environment, or use MaskedOneHotCategorical."
        yield Finding("spec", name, f"Index actions {found}", effect, fix)
    else:
        effect = "The environment raises, or reads only a part of each action."
        yield Finding("spec", name, found, effect, f"Make the policy give {list(spec.shape)} for each step.")


def _widths(subject: Subject, head: Head, spec: Any, space: Space | None) -> Iterator[Finding]:
    keys = subject.probe.parameter_keys()
    scores = next((keys[param] for param in ("logits", "probs", "loc") if param in keys), None)
    sized = {"head": (scores, subject.probe.output(scores))}
    sized["mask"] = head.mask, subject.probe.stored_mask(head)
    width = (spec.shape[-1] if spec.shape else 1) if space is None else space.mask_shape[-1]
    for what, (key, tensor) in sized.items():
        if tensor is None or _fits(rest := tuple(tensor.shape[subject.batch.ndim :]), spec, space):
            continue
        real = None if space is None else space.real_slots(rest)
        allowed = None if real is None else _allowed(subject, head, scores, real.shape[-1], tensor.numel())
        if real is not None and allowed is not None:
            yield from _open_padding(subject, head, head.mask or key, allowed, real.to(allowed.device))
        else:
            yield Finding(
                "spec",
                label(key),
                f"The {what} {list(tensor.shape)} is {tensor.shape[-1]} wide, but the spec of "
                f"{label(head.key)} is {width} wide.",
                "The policy can choose actions that do not exist, or never choose some that do.",
                f"Size the {what} from env.action_spec: {width}.",
            )


def _allowed(subject: Subject, head: Head, scores: NestedKey | None, width: int, slots: int) -> Tensor | None:
    """Bool `[slots]`: what the policy can choose, by its mask and its scores. None if neither shows it."""
    probe = subject.probe
    mask = probe.output(head.mask) if probe.stored_mask(head) is None else probe.stored_mask(head)
    dist, values = probe.distributions().get(head.key), probe.output(scores)
    likely = getattr(getattr(dist, "base_dist", dist), "probs", None)
    if probe.policy is None and values is not None and values.numel() == slots:
        values = values.reshape(-1, width)
        likely = values > values.amax(-1, keepdim=True) - _OUT_OF_REACH
    flags = [x.flatten() != 0 for x in (likely, mask) if isinstance(x, Tensor) and x.numel() == slots]
    return torch.stack(flags).all(0) if flags else None


def _open_padding(
    subject: Subject, head: Head, key: NestedKey, allowed: Tensor, real: Tensor
) -> Iterator[Finding]:
    """Heads that are padded to one width are right if the policy cannot choose the padding."""
    bad = (allowed.reshape(-1, *real.shape) & ~real).reshape(*subject.batch.batch_size, -1).any(-1)
    if (bad := keep(scored_rows(subject, head, bad.shape), bad)).any():
        yield Finding(
            "spec",
            label(key),
            f"The heads {real.sum(-1).tolist()} are padded to {real.shape[-1]} slots, and the padding is "
            f"allowed in {name_rows(bad)}.",
            "The policy can choose actions that do not exist.",
            "Pad the mask with False, and give it to the step that picks the action.",
        )


def _outside_bounds(subject: Subject, head: Head, action: Tensor, spec: Any) -> Iterator[Finding]:
    batch, name = tuple(subject.batch.batch_size), label(head.key)
    action = action.reshape((*batch, *spec.shape))
    bad = any_agent((action < spec.low.to(action.device)) | (action > spec.high.to(action.device)), batch)
    if (counted := subject.probe.counted(head.key)) is not None:
        bad &= any_agent(counted, batch)
    if bad.any():
        found = f"Outside the spec's bounds in {name_rows(bad)}."
        effect = "The environment clips or misreads them, while the loss scores them as they are."
        fix = "Use TanhNormal, with the spec's low and high."
        # An unbounded policy is usually meant to be clipped. One with other bounds is a mistake.
        is_bounded = any(hasattr(dist, "low") for dist in subject.probe.distributions().values())
        yield Finding("spec", name, found, effect, fix, failure=is_bounded)


def _fits(rest: Shape, spec: Any, space: Space | None) -> bool:
    if space is None:
        return squeezed(rest)[-1:] == squeezed(spec.shape)[-1:]
    if len(set(space.nvec)) == 1 and squeezed(rest) == space.nvec[:1]:  # shared by agents or heads
        return True
    # After any further axis, such as a distributional network's atoms.
    if space.nvec in (rest[-1:], squeezed(rest)[-1:]):
        return True
    # Agents may share it, and a Bernoulli head has one logit for each binary action.
    readings = (space, space.within(len(space.rows)))
    return any(x.fits(rest) or (x.is_binary and x.fits_heads(rest)) for x in readings)
