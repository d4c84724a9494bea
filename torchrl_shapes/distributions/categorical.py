"""A drop-in for TorchRL's `MaskedCategorical`."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any, cast

import torch
import torchrl.modules
from torch import Tensor
from torch.distributions import constraints

from .. import values
from .._tensors import wide_dtype
from ..errors import ShapeError
from ..functional import align_index
from ..kernels.bits import from_words
from ..rows import Rows, read_bitmask, require_tensors
from ..shapes import pair
from .base import MaskedDistribution, OnEmpty


class MaskedCategorical(MaskedDistribution, torchrl.modules.MaskedCategorical):
    """A categorical distribution over the legal actions, whose actions are indices `[*batch]`.

    Args:
        logits: `[*L, n]`. Give these or `probs`.
        probs: `[*L, n]`, renormalised over the legal actions.
        mask: `[*M, n]`, True or 1 where legal. Give this, `bitmask` or `indices`.
        bitmask: int32 `[*M, ceil(n / 32)]`, as llguidance and XGrammar write it: action `i` is legal if bit
            `i % 32` of word `i // 32` is 1.
        indices: the legal actions, `[*M, k]`. `logits` and `probs` then have one slot for each index.
        neg_inf: the log-prob reported for a forbidden action. Its probability is always exactly 0.
        padding_value: a value in `indices` that stands for no action.
        use_cross_entropy: kept from TorchRL; it changes nothing.
        padding_side: kept from TorchRL; it changes nothing.
        on_empty: a row with no legal action gives zeros (`"zero"`) or an error (`"raise"`).
        temperature: divides the logits. A number, or a tensor with one number or one for each row, which may
            need a gradient. At 0, the distribution always gives its `mode`.
        validate_args: True checks values on a GPU and under `torch.compile` too, at the cost of a sync.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedCategorical
        >>> logits, mask = torch.tensor([0.0, 1.0, 9.0]), torch.tensor([True, True, False])
        >>> MaskedCategorical(logits, mask=mask, temperature=0.5).probs
        tensor([0.1192, 0.8808, 0.0000])
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        bitmask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -inf,
        padding_value: int | None = None,
        use_cross_entropy: bool = True,
        padding_side: str = "left",
        on_empty: OnEmpty = "zero",
        temperature: float | Tensor = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        scores = _one_of(logits=logits, probs=probs)
        legal = _one_of(mask=mask, bitmask=bitmask, indices=indices)
        if isinstance(probs, Tensor) and not probs.is_floating_point():
            raise ShapeError(
                f"probs have dtype {probs.dtype}.", fix="Convert counts with `.float()`.", entry="probs"
            )
        if (are_probs := probs is not None) or indices is not None:  # else `Rows` is the first to read them
            require_tensors(scores, legal)
        options: dict[str, Any] = {"validate": validate_args, "temperature": temperature}
        if indices is None:
            held = legal if bitmask is None else from_words(read_bitmask(legal, scores), scores.shape[-1])
            rows = Rows(_log(scores) if are_probs else scores, held, **options)
        else:
            rows, self._indices = _gather(scores, indices, padding_value, are_probs, **options)
        if are_probs:  # legal probabilities that all underflowed cannot be renormalised
            possible = rows.mask & (rows.logits != -inf)
            rows.poison(~rows.empty() & ~possible.any(-1, keepdim=True))
        self.num_samples = scores.shape[-1]
        self.use_cross_entropy = use_cross_entropy
        # What TorchRL's and PyTorch's inherited members read.
        self._padding_value, self._padding_side, self._num_events = padding_value, padding_side, rows.n
        self._sparse_mask, self._mask = indices is not None, legal
        self._setup(rows, (), neg_inf, on_empty)

    @property
    def _param(self) -> Tensor:
        return self._rows.logits

    @property
    def mask(self) -> Tensor:
        """Bool `[*batch, n]`. As in TorchRL, a distribution built from `indices` has none."""
        if self._indices is not None:
            raise ValueError("MaskedCategorical.mask does not support sparse masks")
        return self._rows.mask

    @property
    def support(self) -> Any:
        return constraints.integer_interval(0, self.num_samples - 1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every action, legal or not: a view `[n, *batch]`. `[n, 1]` could pass for one action a row."""
        every = torch.arange(self.num_samples, device=self._rows.source.device)
        return every.reshape(-1, *[1] * len(self.batch_shape)).expand(-1, *self.batch_shape)

    def _encode(self, index: Tensor) -> Tensor:
        if self._indices is not None:
            index = self._indices.expand(*index.shape[:-1], -1).gather(-1, index)
        return index.squeeze(-1)

    def _decode(self, action: Tensor) -> Tensor:
        sampled = self._drawn is not None and action is self._drawn[0]
        return values.read_index(align_index(self._rows, action, self.num_samples, sampled)).unsqueeze(-1)

    def _score(self, index: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._indices is None:
            return self._rows.score(index)
        mask = self._rows.mask
        match = (self._indices == index) & mask
        is_action = (index >= 0) & (index < self.num_samples)
        slot = torch.where(is_action, match.byte().argmax(-1, keepdim=True), -1)
        log_prob, entropy = self._rows.score(slot)
        has_action = (mask & (self._rows.logits != -inf)).any(-1)
        unlisted = ~match.any(-1) & has_action & ~log_prob.isnan()
        return torch.where(unlisted, -inf, log_prob), entropy

    def _refuse(self, index: Tensor, action: Tensor) -> None:
        values.refuse_out_of_range(index, action, (self.num_samples,), self._stored_as or "action")
        if self._stored_as:
            values.refuse_forbidden(self._dense().forbids(index), self._stored_as)

    def _dense(self) -> Rows:
        rows = self._rows
        if self._indices is None:
            return rows
        # Padding and duplicates land in one extra slot, which is cut off.
        slots = torch.where(rows.mask, self._indices, self.num_samples)
        shape = *rows.batch, self.num_samples + 1
        logits = rows.logits.new_zeros(shape).scatter(-1, slots, rows.logits)
        return Rows(logits[..., :-1], rows.mask.new_zeros(shape).scatter(-1, slots, rows.mask)[..., :-1])


def _one_of(**given: Tensor | None) -> Tensor:
    found = [name for name, x in given.items() if x is not None]
    if len(found) != 1:
        *others, last = given
        raise ShapeError(
            f"Give exactly one of {', '.join(others)} and {last}, not {' and '.join(found) or 'neither'}.",
            fix="In an actor, in_keys maps these names to entries, and each entry must be in the TensorDict.",
        )
    return cast(Tensor, given[found[0]])


def _log(probs: Tensor) -> Tensor:
    """`log` in float32 or wider, with a zero gradient wherever the result is not finite."""
    probs = probs.to(wide_dtype(probs))
    usable = (probs > 0) & (probs < inf)
    return torch.where(usable, torch.where(usable, probs, 1).log(), probs.detach().log())


def _gather(
    scores: Tensor, indices: Tensor, padding: int | None, are_probs: bool, **options: Any
) -> tuple[Rows, Tensor]:
    """Pick the listed slots of `scores [*L, n]`. Returns them and their actions, both `[*batch, k]`."""
    plan = pair(scores.shape, indices.shape, "logits", "indices", False)
    if indices.dtype == torch.bool:
        raise values.not_a_list(indices)
    n, found = scores.shape[-1], f"indices {list(indices.shape)}"
    index = values.read_index(indices)
    # In a narrow dtype, the padding value would wrap round to a real action.
    given = indices if indices.is_floating_point() else index
    listed = torch.ones_like(indices, dtype=torch.bool) if padding is None else given != padding
    if not index.shape[-1]:  # one padded slot stands for an empty list
        index, listed = index.new_zeros(*plan.mask, 1), listed.new_zeros(*plan.mask, 1)
    shape: Sequence[int] = (*plan.mask, index.shape[-1])
    index, listed = index.reshape(shape), listed.reshape(shape)
    bad = listed & ((index < 0) | (index >= n))
    checked = values.may_check(index, options["validate"]) and not (bad.any() and values.are_excused(bad))
    if checked:
        found_bad = f"{found} is not a whole number from 0 to {n - 1}"
        values.refuse(bad.any(-1), "indices", found_bad, "Set padding_value.")

    # Each key holds its place too, since ONNX has no stable sort.
    key, slots = torch.where(listed & ~bad, index, n), index.shape[-1]
    order = (key * slots + torch.arange(slots, device=key.device)).sort(-1).indices
    ranked = key.gather(-1, order)
    first = ranked != torch.cat([torch.full_like(ranked[..., :1], -1), ranked[..., :-1]], -1)
    listed = listed & (first.scatter(-1, order, first) | bad)
    index = torch.where(listed & ~bad, index, 0).expand(*plan.batch, -1)
    picked = scores.reshape(*plan.logits, n).expand(*plan.batch, n).gather(-1, index)
    picked = _log(picked) if are_probs else picked
    rows = Rows(picked if checked else torch.where(bad, nan, picked), listed, **options)
    if plan.repaired:
        rows.warn(found, f"logits {list(scores.shape)}")
    return rows, index
