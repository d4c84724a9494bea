"""What all masked distributions share. A subclass says only how its actions are written."""

from collections.abc import Callable, Sequence
from copy import copy
from math import inf, nan
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution

from .. import values
from .._private import has_values, in_forward_mode, in_transform, version
from .._tensors import wide_dtype
from ..errors import ShapeError
from ..kernels import backends, backward_passes, bits
from ..rows import Rows

OnEmpty = Literal["zero", "raise"]
_Self = TypeVar("_Self", bound="MaskedDistribution")


def _mode(rows: Rows) -> tuple[Any, ...]:
    """Everything that a cached result depends on, besides the values of the logits."""
    needs_graph = torch.is_grad_enabled() and rows.source.requires_grad
    if is_compiling():
        return (needs_graph,)
    is_inference, forced = torch.is_inference_mode_enabled(), backends.state.forced
    return needs_graph, is_inference, in_transform(), in_forward_mode(), forced


def _mark(action: Tensor) -> Tensor | int | None:
    """What will show a write to `action`: a copy, or its version where comparing would cost a sync."""
    if action.is_cpu:
        return action.clone()
    return None if action.is_inference() else version(action)


def _is_unedited(action: Tensor, mark: Tensor | int | None) -> bool:
    if isinstance(mark, Tensor):
        return values.is_free_to_read(action) and action.equal(mark)
    return has_values(action) and version(action) == mark


class _Spare(NamedTuple):
    """The entropy that came with a log-prob."""

    entropy: Tensor
    mode: tuple[Any, ...]
    # Gets an item when a backward pass frees the graph that the two share.
    backward_passes: list[None]


class MaskedDistribution(Distribution):
    """A batch of masked softmaxes, with one or several heads."""

    # A wrapped loss sets this to its action key. A forbidden action is then an error.
    _stored_as: str | None = None
    # It sets this to the rows `[*batch]` that it excludes. Their zeros may be no action, as in a slate.
    _excluded: Tensor | None = None
    # The action of each slot, `[*batch, slots]`, if only listed actions have one.
    _indices: Tensor | None = None
    # The last sample, with its `_mark`, and its log-prob until that is asked for.
    _drawn: tuple[Tensor, Tensor | int | None, Any] | None = None
    _spare: _Spare | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_drawn": None, "_spare": None}

    def _setup(self, rows: Rows, event: Sequence[int], neg_inf: float, on_empty: OnEmpty) -> None:
        if on_empty not in ("zero", "raise"):
            raise ValueError(f'on_empty must be "zero" or "raise", but is {on_empty!r}.')
        if on_empty == "raise":
            empty = rows.empty().any(-1)
            if values.may_check(empty, rows.validate):
                fix = 'Mend the mask, or pass on_empty="zero".'
                values.refuse(empty, "mask", "mask allows no action", fix)
            else:
                rows.poison(empty.unsqueeze(-1))
        self._rows = rows
        self.neg_inf = neg_inf
        self._drawn = self._spare = self._excluded = None
        # Not `Categorical.__init__`: it would normalise the logits, and so cancel the fusion.
        Distribution.__init__(self, torch.Size(rows.batch), torch.Size(event), validate_args=False)

    def _encode(self, index: Tensor) -> Tensor:
        """From slots `[*sample, *batch, heads]` to actions."""
        raise NotImplementedError

    def _decode(self, action: Tensor) -> Tensor:
        """From actions to int64 `[*sample, *batch, heads]`, with -1 for one that cannot be read."""
        raise NotImplementedError

    def _score(self, index: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._rows.score(index)

    def _refuse(self, index: Tensor, action: Tensor) -> None:
        """Raise for whatever is wrong with `index`, which was decoded from `action`."""
        values.refuse_out_of_range(index, action, self._rows.nvec, self._stored_as or "action")
        if self._stored_as:
            values.refuse_forbidden(self._rows.forbids(index), self._stored_as)

    def _dense(self) -> Rows:
        """The same distribution with one slot for each action."""
        return self._rows

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Legal actions, `[*sample_shape, *batch]` and then the action's own axis, if it has one."""
        index, log_prob = self._rows.sample(tuple(sample_shape or ()))
        action = self._encode(index)
        if not is_compiling() and not in_transform():
            self._drawn = action, _mark(action), log_prob
        return action

    def log_prob(self, value: Tensor) -> Tensor:
        """`[*sample, *batch]`: `neg_inf` for a forbidden action, 0 in a row with no legal action."""
        if self._drawn is not None and value is self._drawn[0] and not torch.is_grad_enabled():
            _, mark, known = self._drawn
            if known is not None and not in_forward_mode() and _is_unedited(value, mark):
                self._rows.require_unchanged()
                self._drawn = value, mark, None  # the caller may now write to it
                return known

        index = self._decode(value)
        log_prob, entropy = self._score(index)
        if self._rows.suspect(log_prob):
            self._refuse(index, torch.as_tensor(value))
            if self._stored_as:
                values.refuse_forbidden(log_prob == -inf, self._stored_as, "a logit of -inf")
        elif self._stored_as and not values.is_free_to_read(log_prob):
            log_prob = torch.where(log_prob == -inf, nan, log_prob)
        if entropy is not None:
            passes = [] if is_compiling() else backward_passes(log_prob)
            self._spare = _Spare(entropy, _mode(self._rows), passes)
        if self.neg_inf == -inf:
            return log_prob
        return torch.where(log_prob == -inf, self._floor(), log_prob)

    def entropy(self) -> Tensor:
        """`[*batch]`. Free after `log_prob`, whose pass computes it too."""
        spare, self._spare = self._spare, None
        # A pickle from 0.1.0 has a list here.
        if isinstance(spare, _Spare) and not spare.backward_passes and spare.mode == _mode(self._rows):
            self._rows.require_unchanged()
            return spare.entropy
        return self._rows.entropy()

    @property
    def mode(self) -> Tensor:
        """The most likely legal action; the first one on a tie."""
        return self._encode(self._rows.mode())

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode

    def _floor(self) -> float:
        dtype = wide_dtype(self._rows.source)
        return -inf if self.neg_inf == -inf else max(self.neg_inf, torch.finfo(dtype).min)

    @property
    def logits(self) -> Tensor:
        """Normalised log-probs `[*batch, n]`, with `neg_inf` in masked slots."""
        return self._rows.softmax(self._floor())

    @property
    def probs(self) -> Tensor:
        """`[*batch, n]`, with 0 in masked slots."""
        return self._rows.softmax()

    @property
    def mask(self) -> Tensor:
        """Bool `[*batch, n]`."""
        return self._rows.mask

    def expand(self: _Self, batch_shape: Sequence[int], _instance: Any = None) -> _Self:
        try:
            return self._rebatch(lambda tensor: tensor.expand(*batch_shape, tensor.shape[-1]))
        except RuntimeError:
            raise ShapeError(
                f"Batch shape {list(self.batch_shape)} cannot expand to {list(batch_shape)}.",
                fix="Only new leading axes and axes of size 1 can grow.",
            ) from None

    def _rebatch(self: _Self, move: Callable[[Tensor], Tensor]) -> _Self:
        """A copy with `move` applied to each `[*batch, slots]` tensor."""
        old, new = self._rows, copy(self)
        rows = Rows(move(old.logits), bits.from_tensor(move(old.legal), old.n), old.nvec, old.validate)
        new._indices = None if self._indices is None else move(self._indices)
        new._setup(rows, self.event_shape, self.neg_inf, "zero")
        return new

    def __repr__(self) -> str:
        return f"{type(self).__name__}(logits: {[*self._rows.batch, self._rows.n]})"
