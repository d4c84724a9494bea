"""Actions, masks and heads that disagree with an environment's specs."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot

from ..excluded import any_agent
from ..keys import label
from ..shapes import squeezed
from ..values import name_rows
from .report import Finding
from .subject import Subject


def widths(env: Any) -> dict[NestedKey, int]:
    """For each action, how wide a policy head must be."""
    return {key: _width(spec) for key, spec in env.full_action_spec_unbatched.items(True, True)}


def _nvec(spec: Any) -> list[int]:
    nvec = torch.as_tensor(spec.nvec)
    return nvec.reshape(-1, nvec.shape[-1])[0].tolist()


def _width(spec: Any) -> int:
    if isinstance(spec, MultiCategorical):
        return sum(_nvec(spec))
    if isinstance(spec, Categorical) and not isinstance(spec, Binary):
        return int(spec.n)
    return spec.shape[-1] if spec.shape else 1


def findings(subject: Subject, env: Any) -> Iterator[Finding]:
    specs = env.full_action_spec_unbatched
    for head in subject.probe.heads:
        action, name = subject.batch.get(head.key, None), label(head.key)
        if not isinstance(action, Tensor):
            continue
        if head.key not in specs.keys(True, True):
            found = f"The environment has no such action, only {', '.join(map(label, env.action_keys))}."
            yield Finding(
                "spec", name, found, "It never gets what the policy chose.", "Use its key in out_keys."
            )
            continue
        spec, rest = specs[head.key], squeezed(action.shape[subject.batch.ndim :])
        width, found = (
            _width(spec),
            f"{list(action.shape)}, but the spec is {type(spec).__name__} {list(spec.shape)}",
        )
        if (
            isinstance(spec, OneHot)
            and not isinstance(spec, MultiOneHot)
            and width > 1
            and rest == squeezed(spec.shape[:-1])
        ):
            effect = "The environment takes the argmax of a single number, so it silently plays action 0."
            fix = "Pass categorical_action_encoding=True to the environment, or use MaskedOneHotCategorical."
            yield Finding("spec", name, f"Index actions {found}.", effect, fix)
        elif rest != squeezed(spec.shape):
            effect = "The environment raises, or reads only a part of each action."
            yield Finding(
                "spec", name, f"{found}.", effect, f"Make the policy give {list(spec.shape)} for each step."
            )

        elif isinstance(spec, Bounded):
            yield from _outside_bounds(subject, name, action, spec)

        keys = subject.probe.parameter_keys()
        scores = next((keys[param] for param in ("logits", "probs", "loc") if param in keys), None)
        sized = {"head": (scores, subject.probe.output(scores))}
        sized["mask"] = head.mask, subject.probe.stored_mask(head)
        for what, (key, tensor) in sized.items():
            if tensor is None or _fits(tensor.shape[subject.batch.ndim :], spec, width):
                continue
            yield Finding(
                "spec",
                label(key),
                f"The {what} {list(tensor.shape)} is {tensor.shape[-1]} wide, but the spec of {name} "
                f"is {width} wide.",
                "The policy can choose actions that do not exist, or never choose some that do.",
                f"Size the {what} from env.action_spec: {width}.",
            )


def _outside_bounds(subject: Subject, name: str, action: Tensor, spec: Any) -> Iterator[Finding]:
    batch = tuple(subject.batch.batch_size)
    action = action.reshape((*batch, *spec.shape))
    bad = any_agent((action < spec.low.to(action.device)) | (action > spec.high.to(action.device)), batch)
    if subject.probe.valid is not None:
        bad &= any_agent(subject.probe.valid, batch)
    if bad.any():
        found = f"Outside the spec's bounds in {name_rows(bad)}."
        effect = "The environment clips or misreads them, while the loss scores them as they are."
        fix = "Use TanhNormal, with the spec's low and high."
        # An unbounded policy is usually meant to be clipped. One with other bounds is a mistake.
        yield Finding(
            "spec",
            name,
            found,
            effect,
            fix,
            failure=any(hasattr(dist, "low") for dist in subject.probe.distributions().values()),
        )


def _fits(rest: Any, spec: Any, width: int) -> bool:
    if width == 1:
        return squeezed(rest) == squeezed(spec.shape)
    if isinstance(spec, MultiCategorical):  # also one row for each of several equal heads
        nvec = _nvec(spec)
        return squeezed(rest)[-1:] == (width,) or [*squeezed(rest)[-1:]] * len(nvec) == nvec
    return squeezed(rest)[-1:] == (width,)
