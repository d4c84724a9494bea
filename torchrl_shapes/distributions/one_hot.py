"""A drop-in for TorchRL's `MaskedOneHotCategorical`."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
import torchrl.modules
from torch import Tensor
from torch.distributions import constraints
from torchrl.modules import ReparamGradientStrategy

from .. import values
from ..errors import ShapeError
from ..kernels import reference
from .base import OnEmpty
from .categorical import MaskedCategorical


class MaskedOneHotCategorical(MaskedCategorical, torchrl.modules.MaskedOneHotCategorical):
    """`MaskedCategorical` with one-hot actions `[*batch, n]`.

    It takes logits `[*L, n]`, a mask `[*M, n]` and the other arguments of `MaskedCategorical`. `grad_method`
    picks the gradient of `rsample`: that of the probabilities, or that of a Gumbel-softmax.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedOneHotCategorical
        >>> MaskedOneHotCategorical(torch.zeros(1, 3), mask=torch.tensor([[False, True, False]])).sample()
        tensor([[0, 1, 0]])
    """

    _given_dtype: torch.dtype | None = None  # older pickles lack it

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -inf,
        padding_value: int | None = None,
        grad_method: ReparamGradientStrategy = ReparamGradientStrategy.PassThrough,
        *,
        bitmask: Tensor | None = None,
        on_empty: OnEmpty = "zero",
        temperature: float | Tensor = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.grad_method = grad_method
        super().__init__(
            logits,
            probs,
            mask=mask,
            bitmask=bitmask,
            indices=indices,
            neg_inf=neg_inf,
            padding_value=padding_value,
            on_empty=on_empty,
            temperature=temperature,
            validate_args=validate_args,
        )
        self._given_dtype = next(x.dtype for x in (logits, probs) if x is not None)

    @property
    def support(self) -> Any:
        return constraints.one_hot

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every action, legal or not: `[n, *batch, n]`."""
        return self._one_hot(super().enumerate_support(expand))

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Exactly one-hot floats `[*sample_shape, *batch, n]`, with a straight-through gradient.

        They have the dtype of the given logits, as the network that reads them will.
        """
        rows = self._dense()
        log_probs, live = rows.heads()[0]
        if self.grad_method == ReparamGradientStrategy.PassThrough:
            hard = self.sample(sample_shape)
        elif self.grad_method == ReparamGradientStrategy.RelaxedOneHot:
            noise = log_probs.new_empty(*(sample_shape or ()), *live.shape).exponential_()
            log_probs, live = reference.log_softmax(log_probs - noise.clamp_min(1e-30).log(), live)
            hard = self._one_hot(torch.where(live, log_probs, -inf).argmax(-1))
        else:
            raise ValueError(f"grad_method must be a ReparamGradientStrategy, but is {self.grad_method!r}.")
        soft = torch.where(live, log_probs.exp(), 0)
        return (hard + (soft - soft.detach())).to(self._given_dtype or rows.source.dtype)

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self.num_samples, device=index.device)).long()

    def _encode(self, index: Tensor) -> Tensor:
        return self._one_hot(super()._encode(index))

    def _decode(self, action: Tensor) -> Tensor:
        if action.shape[-1:] != (self.num_samples,):
            raise ShapeError(
                f"action {list(action.shape)} is not one-hot: {[*self.batch_shape, self.num_samples]} was "
                "expected.",
                fix="For index actions use MaskedCategorical.",
                entry="action",
            )
        action = self._rows.align(action, (self.num_samples,))
        index = values.read_one_hot(action).unsqueeze(-1)
        # Padding is all zeros, in the mask and in the action.
        return torch.where(self._rows.empty() & (action == 0).all(-1, keepdim=True), 0, index)

    def _refuse(self, index: Tensor, action: Tensor) -> None:
        values.refuse_not_one_hot(index, action, self._stored_as or "action")
        super()._refuse(index, action)
