"""Tells recurrent modules where fragments start, through `"is_init"`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase as Module
from torch import Tensor
from torch.compiler import is_compiling

from ... import time
from ..._tensors import any_agent, keep, label, spread
from ...errors import ShapeError, warn
from ...values import may_check, name_rows
from .networks import memories, state_keys, stateless


def with_starts(found: Sequence[Module], data: TensorDictBase, flags: list[Tensor]) -> TensorDictBase:
    """`data`, or a shallow copy on which no state of the modules `found` runs from one fragment into another.

    The restarts are the same on every device. The host looks at the steps only to refuse them, or to warn.
    """
    if not data.ndim or data.shape[-1] < 2:
        return data
    is_init, steps = data.get("is_init"), time.read_steps(data, tuple(data.batch_size))
    if not is_compiling() and (may_check(is_init) or not time.are_sequences(data)):
        _require_time_last(data, steps)
    starts = time.restarts(steps, time.read_links(steps, data.names[-1] == "time"))
    require_restartable(found, data, keep(steps.valid, starts), flags)
    starts = starts & (torch.arange(data.shape[-1], device=starts.device) > 0)
    return data.copy().set("is_init", is_init.bool() | spread(starts, is_init))


def for_network(network: Module, data: TensorDictBase, flags: list[Tensor]) -> TensorDictBase:
    """The same for a `network` that a user's method runs, if it now reads sequences."""
    is_marked = data.get("is_init", None) is not None and "next" in data
    reads_sequences = is_marked and any(x.recurrent_mode for x in memories(network))
    return with_starts(memories(network), data, flags) if reads_sequences else data


def with_next_starts(found: Sequence[Module], data: TensorDictBase) -> TensorDictBase:
    """The same for a pass over the next observations alone, which start one step into each fragment."""
    is_init = data.get("is_init")
    if not data.ndim:
        return data
    if stateless(found):
        raise ShapeError(
            "This loss runs its networks on the next observations alone, but a TransformerModule stores no "
            "state to start them from.",
            fix="Use an LSTMModule or GRUModule, or DQNLoss with double_dqn=False.",
        )
    if missing := [label(key) for key in state_keys(found).values() if data.get(key, None) is None]:
        raise ShapeError(
            f"The batch has no {', '.join(missing)}, so next values would start from no memory.",
            fix="Run each recurrent module during collection, and keep the states that it writes.",
        )
    first = (torch.arange(data.shape[-1], device=is_init.device) == 0).expand(data.shape)
    return data.copy().set(("next", "is_init"), is_init | spread(first, is_init))


class InTimeOrder(NamedTuple):
    """A batch as a recurrent network is to read it: with time last, and `"is_init"` set where it restarts."""

    data: TensorDictBase
    starts: Tensor  # bool, in that layout: the first steps of fragments
    valid: Tensor | None  # likewise, the steps that are not padding
    restore: Callable[[Tensor], Tensor]  # takes a result back to the caller's layout


def in_time_order(network: Module, data: TensorDictBase, fragments: time.Fragments) -> InTimeOrder:
    axis, last = fragments.axis, data.ndim - 1
    assert fragments.starts is not None
    starts = fragments.starts.movedim(axis, last)
    valid = None if fragments.valid is None else fragments.arrange(fragments.valid).movedim(axis, last)
    rows = fragments.arrange(data).permute(*range(axis), *range(axis + 1, last + 1), axis).copy()
    require_restartable(memories(network), rows, keep(valid, starts), [])
    given = rows.get("is_init", None)
    is_init = starts if given is None else starts | any_agent(given.bool(), tuple(rows.batch_size))
    rows["is_init"] = is_init.unsqueeze(-1)
    return InTimeOrder(rows, starts, valid, lambda result: fragments.restore(result.movedim(last, axis)))


def _require_time_last(data: TensorDictBase, steps: time.StepInfo) -> None:
    fragments = time.find_fragments(data, steps.on_host(), with_starts=steps.valid is not None)
    if fragments.is_interleaved or (fragments.axis != data.ndim - 1 and data.shape[fragments.axis] > 1):
        raise ShapeError(
            "A recurrent module reads time along the last axis, but the steps of batch size "
            f"{list(data.shape)} do not follow each other there.",
            fix="Cut the batch as collected with to_sequences, and shuffle whole sequences.",
        )


def require_restartable(
    found: Sequence[Any], data: TensorDictBase, starts: Tensor, flags: list[Tensor]
) -> None:
    """Raise if a module with no stored state would have to start inside an episode, at `starts [*batch]`."""
    if not (modules := stateless(found)):
        return
    batch, is_init = tuple(data.batch_size), data.get("is_init", None)
    is_init = torch.zeros_like(starts) if is_init is None else any_agent(is_init.bool(), batch)
    inside = starts & ~is_init
    if not any(module.validate_windows for module in modules):  # the user answers for each row's start
        inside[..., 0] = False
    if is_compiling():
        return flags.append(inside)
    fix = "Give it whole episodes: collect with InitTracker, and sample trajectories from their first step."
    if inside.any():
        raise ShapeError(
            f'A fragment starts inside an episode, with "is_init" False, in {name_rows(inside)}.',
            fix=f"A TransformerModule stores no state, so it cannot restart there. {fix}",
        )
    count = data.get("step_count", None)
    if count is not None and (late := starts & is_init & any_agent(count > 0, batch)).any():
        warn(
            f'"is_init" is set where "step_count" is above 0, in {name_rows(late)}. Either these episodes '
            "begin with skipped steps, or they are slices, whose past a TransformerModule does not see. "
            f'{fix} If they are whole, leave "step_count" out.'
        )
