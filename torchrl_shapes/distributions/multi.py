"""Several masked heads of unequal size, as for Gymnasium's `MultiDiscrete`."""

from collections.abc import Sequence
from math import inf
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import values
from ..errors import ShapeError
from ..rows import Rows, require_tensors
from .base import MaskedDistribution, OnEmpty


class MaskedMultiCategorical(MaskedDistribution):
    """Independent heads with one joint log-prob and entropy. Actions are indices `[*batch, len(nvec)]`.

    Args:
        logits: the heads side by side, `[*L, sum(nvec)]`.
        mask: `[*M, sum(nvec)]`, True or 1 where legal.
        nvec: the number of actions of each head.
        neg_inf: the log-prob reported if any head's action is forbidden.
        on_empty: a head with no legal action plays 0 and adds nothing (`"zero"`), or is an error (`"raise"`).
        temperature: divides the logits of every head, as in `MaskedCategorical`.
        validate_args: True checks values on a GPU and under `torch.compile` too, at the cost of a sync.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedMultiCategorical
        >>> mask = torch.tensor([[True, False, False, False, True]])  # heads of 2 and of 3
        >>> dist = MaskedMultiCategorical(torch.zeros(1, 5), mask=mask, nvec=[2, 3])
        >>> dist.sample()
        tensor([[0, 2]])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}

    def __init__(
        self,
        logits: Tensor,
        *,
        mask: Tensor,
        nvec: Sequence[int] | Tensor,
        neg_inf: float = -inf,
        on_empty: OnEmpty = "zero",
        temperature: float | Tensor = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        require_tensors(logits, mask)
        sizes: Any = nvec.tolist() if hasattr(nvec, "tolist") else nvec
        if not isinstance(sizes, (list, tuple)) or not sizes or not all(map(_is_size, sizes)):
            raise ShapeError(
                f"nvec is {sizes}.", fix="Give a flat list with each head's number of actions, like [3, 5]."
            )
        self.nvec = tuple(map(int, sizes))
        if logits.shape[-1:] != (sum(self.nvec),):
            raise ShapeError(
                f"logits {list(logits.shape)} do not fit nvec {list(self.nvec)}.",
                fix=f"Put the heads side by side, so that the last axis has size {sum(self.nvec)}.",
                entry="logits",
            )
        rows = Rows(logits, mask, self.nvec, validate_args, temperature)
        self._setup(rows, (len(self.nvec),), neg_inf, on_empty)

    @property
    def support(self) -> Any:
        top = torch.tensor(self.nvec, device=self._rows.source.device) - 1
        return constraints.independent(constraints.integer_interval(0, top), 1)

    def _encode(self, index: Tensor) -> Tensor:
        return index

    def _decode(self, action: Tensor) -> Tensor:
        return values.read_index(self._rows.align(action, (len(self.nvec),)))


def _is_size(size: Any) -> bool:
    return not hasattr(size, "__len__") and size == int(size) and size > 0
