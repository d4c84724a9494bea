"""`MaskedLinear`."""

from math import prod

import torch
from torch import Tensor, nn

from . import kernels, values
from .errors import ShapeError
from .rows import require_tensors
from .shapes import pair


class MaskedLinear(nn.Linear):
    """A policy's last layer, which computes only the logits of legal actions and gives 0 for the others.

    It takes the arguments of `nn.Linear`, and has its `state_dict`. Where a dense product is faster, it uses
    that: with many legal actions, a small layer, or anything but float32 on the CPU.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedLinear
        >>> layer = MaskedLinear(8, 4)
        >>> mask = torch.tensor([[True, False, False, True]])
        >>> layer(torch.ones(1, 8), mask) != 0
        tensor([[ True, False, False,  True]])
    """

    def forward(self, hidden: Tensor, mask: Tensor | None = None, *, indices: Tensor | None = None) -> Tensor:
        """Return logits `[*batch, n]`. With neither `mask` nor `indices`, every action is legal.

        Args:
            hidden: `[*H, in_features]`.
            mask: `[*M, n]`, True or 1 where legal. Its rows pair with those of `hidden` by the shape
                contract. If they are the same rows, `batch` is `H`.
            indices: the legal actions in place of a mask, `[*M, k]`, padded with -1.
        """
        if mask is not None and indices is not None:
            raise ShapeError("MaskedLinear got both mask and indices.", fix="Give one of them.")
        name, given = ("mask", mask) if indices is None else ("indices", indices)
        if given is None:
            return super().forward(hidden)
        require_tensors(hidden, given)
        self._require_widths(hidden, mask)
        n, plan = self.out_features, pair(hidden.shape, given.shape, "hidden", name, False)
        legal, odd = values.read_mask(given) if indices is None else values.mask_of_indices(given, n)
        if plan.logits == plan.mask:
            batch = view = tuple(hidden.shape[:-1])
        else:
            batch, view = plan.batch, plan.mask
            hidden = hidden.reshape(*plan.logits, self.in_features).expand(*batch, -1)
            legal = legal.reshape(*view, n).expand(*batch, n)
        logits = kernels.linear(_as_table(hidden), self.weight, self.bias, _as_table(legal))
        logits = logits if len(batch) == 1 else logits.reshape(*batch, n)
        return logits if odd is None else torch.where(odd.reshape(*view, 1), torch.nan, logits)

    def _require_widths(self, hidden: Tensor, mask: Tensor | None) -> None:
        if hidden.shape[-1:] != (self.in_features,):
            raise ShapeError(
                f"hidden {list(hidden.shape)} does not end in the layer's {self.in_features} features.",
                fix="Pass the hidden features first, and the mask second.",
                entry="hidden",
            )
        if mask is not None and mask.shape[-1:] != (self.out_features,):
            is_list = not mask.is_floating_point() and mask.dtype != torch.bool
            if is_list and mask.shape[-1:] < (self.out_features,):
                raise ShapeError(
                    f"mask {list(mask.shape)} does not end in the layer's {self.out_features} actions.",
                    fix="Give one flag for each action. Pass a list of legal actions as indices=.",
                    entry="mask",
                )
            pair((*hidden.shape[:-1], self.out_features), mask.shape, "logits", "mask", True)


def _as_table(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])
