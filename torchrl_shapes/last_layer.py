"""Log-probs from a policy's last layer, a few rows at a time, so that the logits are never all held."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels, values
from ._tensors import wide_dtype
from .errors import ShapeError
from .functional import align_index
from .kernels import backends, bits, pointers
from .rows import Rows, read_bitmask, require_tensors
from .shapes import pair

# A block has this many logits. Each block also adds to the weight's gradient, so one of a wide layer has more
# rows: as many as there are features, up to the second number.
_BLOCK, _ROWS_FOR_WEIGHTS = 1 << 22, 256


def masked_linear_log_prob_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    action: Tensor,
    *,
    bias: Tensor | None = None,
    bitmask: Tensor | None = None,
    temperature: float | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`masked_log_prob_and_entropy(hidden @ weight.T + bias, mask, action)`, without holding all the logits.

    The backward pass computes them again, and sums the gradients of `weight` and `bias` in float32 or wider.

    Args:
        hidden: `[*H, features]`.
        weight: `[n, features]`, as in `nn.Linear`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.
        action: indices, `[*sample, *batch]`.
        bias: `[n]`.
        bitmask: in place of `mask`, int32 `[*M, ceil(n / 32)]`, as in `MaskedCategorical`.
        temperature: divides the logits. A number, or a tensor with one number or one for each row.

    Returns:
        The log-prob `[*sample, *batch]` and the entropy `[*batch]`.

    Example:
        >>> import torch
        >>> from torchrl_shapes import masked_linear_log_prob_and_entropy
        >>> hidden, weight, bits = torch.ones(2, 8), torch.ones(3, 8), torch.tensor([[0b011], [0b001]]).int()
        >>> masked_linear_log_prob_and_entropy(hidden, weight, None, torch.tensor([1, 0]), bitmask=bits)
        (tensor([-0.6931,  0.0000]), tensor([0.6931, 0.0000]))
    """
    _require_layer(hidden, weight, bias)
    n, features = weight.shape
    shape = (*hidden.shape[:-1], n)
    if bitmask is not None and mask is not None:
        raise ShapeError("Both mask and bitmask were given.", fix="Pass None as the mask.", entry="mask")
    if bitmask is not None:
        mask = read_bitmask(bitmask, hidden.new_empty(()).expand(shape))
    elif mask is not None:
        require_tensors(hidden, mask)
    name = "mask" if bitmask is None else "bitmask"
    plan = pair(shape, (n,) if mask is None else mask.shape, "logits", name, bitmask is None)
    batch, count = plan.batch, prod(plan.batch)
    hidden = hidden.reshape(*plan.logits, features).expand(*batch, features)
    rows = Rows(hidden[..., :1], None)  # it stands in for the logits, to align the action
    if mask is not None:
        if plan.repaired:
            rows.warn(f"{name} {list(mask.shape)}", f"logits {list(shape)}")
        mask = mask.reshape(1, *plan.mask, mask.shape[-1]).expand(1, *batch, -1)
    index = values.read_index(align_index(rows, action, n))
    heat = values.read_temperature(1.0 if temperature is None else temperature, batch, hidden, None)
    heat = heat.expand(*batch, 1).reshape(count) if isinstance(heat, Tensor) else heat
    actions = index.reshape(prod(index.shape[: index.ndim - len(batch)]), count)
    layer = _Layer(hidden.reshape(count, features), heat, weight, bias, mask, actions, bitmask is not None)
    is_plain = backends.is_plain(*[x for x in layer if isinstance(x, Tensor)])
    if is_plain and count > _block_rows(weight):
        log_prob, entropy = _in_blocks(*layer)
    else:
        log_prob, entropy = _score(layer._replace(mask=None if mask is None else mask.flatten(0, -2)))
    if rows.suspect(log_prob):
        values.refuse_out_of_range(index.unsqueeze(-1), torch.as_tensor(action), (n,), "action")
    return log_prob.reshape(index.shape), entropy.reshape(batch)


def _require_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    given = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, x in given.items():
        if not isinstance(x, Tensor) or x.is_nested or not x.is_floating_point():
            found = f"{'jagged ' * x.is_nested}{x.dtype}" if isinstance(x, Tensor) else type(x).__name__
            raise ShapeError(f"{name} is a {found}.", fix="Pass a dense floating-point tensor.", entry=name)
    fits = weight.ndim == 2 and weight.numel() and hidden.shape[-1:] == weight.shape[1:]
    is_cast = _autocast(hidden)[2]
    kinds = {(x.device, is_cast or x.dtype) for x in given.values()}
    if not fits or len(kinds) > 1 or (bias is not None and bias.shape != weight.shape[:1]):
        found = ", ".join(f"{name} {list(x.shape)} {x.dtype} on {x.device}" for name, x in given.items())
        raise ShapeError(
            f"These do not form a linear layer: {found}.",
            fix="Give hidden [..., features], weight [n, features] and bias [n], in one dtype and device.",
            entry="weight",
        )


def _autocast(tensor: Tensor) -> tuple[str, torch.dtype, bool]:
    kind = tensor.device.type if torch.amp.is_autocast_available(tensor.device.type) else "cpu"
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


class _Layer(NamedTuple):
    """The first four may need a gradient."""

    hidden: Tensor  # [rows, features]
    heat: Tensor | float  # [rows]
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None  # [1, *batch, width], as flattening a slice would copy it. A block has [rows, width]
    action: Tensor  # [samples, rows]
    in_words: bool


def _block_rows(weight: Tensor) -> int:
    return max(_BLOCK // weight.shape[0], min(weight.shape[1], _ROWS_FOR_WEIGHTS))


def _blocks(layer: _Layer) -> Iterator[tuple[slice, _Layer]]:
    hidden, heat, weight, _, mask, action, _ = layer
    axes = [] if mask is None else [torch.arange(size, device=mask.device) for size in mask.shape[:-1]]
    places = [x.flatten() for x in (torch.meshgrid(axes, indexing="ij") if axes else ())]
    for start in range(0, len(hidden), step := _block_rows(weight)):
        at = slice(start, start + step)
        block = layer._replace(hidden=hidden[at], action=action[:, at])
        block = block._replace(heat=heat[at]) if isinstance(heat, Tensor) else block
        yield at, block if mask is None else block._replace(mask=mask[tuple(x[at] for x in places)])


def _score(block: _Layer) -> tuple[Tensor, Tensor]:
    hidden, heat, weight, bias, mask, index, in_words = block
    legal: Tensor | bits.Bits | None = None
    odd = None
    if mask is None:
        logits = torch.nn.functional.linear(hidden, weight, bias)
    else:
        legal, odd = (bits.from_words(mask, len(weight)), None) if in_words else values.read_mask(mask)
        logits = kernels.linear(hidden, weight, bias, bits.unpack(legal))
    rows = Rows(logits, legal, temperature=heat)
    if odd is not None:
        rows.poison(odd)
    log_prob, entropy = rows.score(index.unsqueeze(-1))
    return log_prob, rows.entropy() if entropy is None else entropy


def _checksum(block: _Layer) -> Tensor | int:
    """Grammar engines refill a bitmask through its pointer, which autograd does not see."""
    if block.mask is None or not block.in_words:
        return 0
    return (block.mask * torch.arange(1, block.mask.shape[1] + 1, device=block.mask.device)).sum(-1)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        pointers.save(ctx, *[x if isinstance(x, Tensor) else None for x in given])
        ctx.others, ctx.autocast = [None if isinstance(x, Tensor) else x for x in given], _autocast(given[0])
        layer = _Layer(*given)
        # Small results that outlive their block would keep the allocator from reusing its memory.
        dtype = wide_dtype(layer.hidden)
        log_prob = layer.hidden.new_empty(layer.action.shape, dtype=dtype)
        entropy = log_prob.new_empty(len(layer.hidden))
        ctx.sums = layer.action.new_empty(len(layer.hidden))
        for at, block in _blocks(layer):
            (log_prob[:, at], entropy[at]), ctx.sums[at] = _score(block), _checksum(block)
        return log_prob, entropy

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        saved, is_recorded = pointers.saved(ctx, *_Layer._fields), torch.is_grad_enabled()
        needs, wide = ctx.needs_input_grad, wide_dtype(saved[0])
        totals = {i: torch.zeros_like(x, dtype=wide) for i, x in enumerate(saved) if needs[i]}
        with torch.enable_grad():
            # Views, so that the caller's hooks on these tensors see only the whole gradient.
            given: Any = [other if x is None else x[...] for x, other in zip(saved, ctx.others, strict=True)]
            for at, block in _blocks(_Layer(*given)):
                with torch.autocast(*ctx.autocast):
                    results = _score(block)
                inputs: Any = [block[i] for i in totals]
                if values.may_check(is_stale := ctx.sums[at] != _checksum(block)) and is_stale.any():
                    raise ShapeError("bitmask changed before backward.", fix="Clone it.", entry="bitmask")
                upstream = [x[..., at].masked_fill(is_stale, torch.nan) for x in d_results]
                grads = torch.autograd.grad(results, inputs, upstream, create_graph=is_recorded)
                for i, grad in zip(totals, grads, strict=True):
                    (totals[i][at] if i < 2 else totals[i]).add_(grad)
                del grads, grad  # before the next block's are made
        return tuple([totals[i].to(x.dtype) if i in totals else None for i, x in enumerate(saved)])


_in_blocks = torch.compiler.disable(_InBlocks.apply)  # a compiler would unroll the loop, and keep each block
