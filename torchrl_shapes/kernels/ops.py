"""`score` and `sample`, and how the fused kernels meet autograd and `torch.compile`.

Compiled code calls the `torch.library` ops. Eager code goes around them, as the dispatcher would cost more
than a small batch does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._upstream import are_plain, in_transform
from . import backends, reference
from .bits import Bits, unpack


def score(
    logits: Tensor, mask: Tensor | Bits, action: Tensor | None, repeat: int, nvec: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the log-prob `[rows]` of `action` and the entropy `[rows]`, each summed over the heads.

    The results are float32 (float64 for float64 logits) and differentiable in `logits`. No value raises.
    Within a head:

    - a forbidden action, or one whose logit is `-inf`, has log-prob `-inf` and no gradient;
    - an action out of range has log-prob NaN and no gradient;
    - with no legal logit above `-inf`, log-prob, entropy and gradient are 0;
    - a masked slot has no effect and gradient 0, whatever it holds;
    - NaN or `+inf` in a legal slot makes log-prob and entropy NaN.

    Args:
        logits: `[rows, n]`, of any float dtype.
        mask: bool `[m, n]`, packed or not. Row `r` reads `mask[r // repeat % m]`.
        action: int64 `[rows, len(nvec)]`, or None when only the entropy is wanted.
        repeat: how many consecutive rows share a mask.
        nvec: the widths of the heads, which sum to `n`.
    """
    name = _choose(logits, mask, action, repeat, nvec)
    if name == "reference":
        return reference.score(logits, unpack(mask), action, repeat, nvec)
    if torch.compiler.is_compiling():
        return score_op(logits, unpack(mask), action, repeat, nvec, name)[:2]
    mask = mask if name == "numba" else unpack(mask)
    if logits.requires_grad and torch.is_grad_enabled():
        return _EagerScore.apply(logits, _savable(mask), _savable(action), repeat, tuple(nvec), name)
    return backends.load(name).forward(logits, mask, action, repeat, tuple(nvec))[:2]


def score_samples(
    logits: Tensor, mask: Tensor | Bits, actions: Tensor, repeat: int, nvec: Sequence[int]
) -> Tensor:
    """Return the log-probs `[samples, rows]` of int64 `actions [samples, rows, len(nvec)]`. See `score`.

    The kernels score one action a row. The reference normalises only once, so it is the default here.
    """
    if backends.state.forced in ("auto", "reference") or not len(actions):
        backends.choose("reference", logits.device, logits.dtype, False)
        return reference.score_samples(logits, unpack(mask), actions, repeat, nvec)
    return torch.stack([score(logits, mask, action, repeat, nvec)[0] for action in actions])


def sample(
    logits: Tensor, mask: Tensor | Bits, repeat: int, nvec: Sequence[int], draws: int
) -> tuple[Tensor, Tensor]:
    """Draw int64 actions `[draws, rows, heads]` from torch's generator, with their log-probs `[draws, rows]`.

    The arguments are those of `score`, and there is no gradient. An action is never illegal or of
    probability 0. An empty head gives action 0; a head with a legal NaN gives a legal action and NaN.
    """
    name = _choose(logits, mask, None, repeat, nvec)
    if name == "reference":
        return reference.sample(logits, unpack(mask), repeat, nvec, draws)
    # float64, since 24 random bits cannot reach the tail of a large vocabulary
    noise = torch.rand(draws, logits.shape[0], len(nvec), dtype=torch.float64, device=logits.device)
    if torch.compiler.is_compiling():
        return sample_op(logits.detach(), unpack(mask), repeat, nvec, noise, name)
    mask = mask if name == "numba" else unpack(mask)
    return backends.load(name).sample(logits, mask, repeat, tuple(nvec), noise)


@torch.compiler.assume_constant_result  # or torch 2.11 answers True whenever it compiles
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _choose(
    logits: Tensor, mask: Tensor | Bits, action: Tensor | None, repeat: int, nvec: Sequence[int]
) -> str:
    _check_layout(logits, mask, action, repeat, nvec)
    if torch.compiler.is_compiling():
        plain = not (_is_exporting() or in_transform()) and unpack_dual(logits).tangent is None
    else:
        plain = are_plain(logits, None if isinstance(mask, Bits) else mask, action)
    return backends.choose(backends.state.forced, logits.device, logits.dtype, plain)


def _check_layout(
    logits: Tensor, mask: Tensor | Bits, action: Tensor | None, repeat: int, nvec: Sequence[int]
) -> None:
    """The kernels follow raw pointers, so this is what keeps them inside the tensors."""
    (rows, n), (masks, width), device = logits.shape, mask.shape, logits.device
    if not (
        width == n == sum(nvec)
        and min(nvec) > 0
        and ((masks > 0 and repeat > 0) or rows == 0)
        and (logits.is_cpu if isinstance(mask, Bits) else mask.dtype == torch.bool and mask.device == device)
        and (
            action is None
            or (action.shape == (rows, len(nvec)) and action.dtype == torch.int64 and action.device == device)
        )
    ):
        given = {"logits": logits, "mask": unpack(mask), "action": action}
        found = [
            f"{key} {list(x.shape)} {x.dtype} on {x.device}" for key, x in given.items() if x is not None
        ]
        raise ValueError(
            "Expected logits [rows, sum(nvec)], a bool mask [m, sum(nvec)] and an int64 action "
            "[rows, len(nvec)] on one device, with m, repeat and nvec positive. "
            f"Got {', '.join(found)}, repeat {repeat}, nvec {list(nvec)}."
        )


def _savable(tensor: Any) -> Any:
    """Autograd refuses to save a tensor that was collected under `inference_mode`."""
    return tensor.clone() if isinstance(tensor, Tensor) and tensor.is_inference() else tensor


class _EagerScore(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        mask: Tensor | Bits,
        action: Tensor | None,
        repeat: int,
        nvec: tuple[int, ...],
        name: str,
    ) -> tuple[Tensor, Tensor]:
        log_prob, entropy, stats = backends.load(name).forward(logits, mask, action, repeat, nvec)
        ctx.bits = mask if isinstance(mask, Bits) else None
        ctx.save_for_backward(logits, None if ctx.bits else mask, action, stats)
        ctx.options = repeat, nvec, name
        return log_prob, entropy

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return _differentiate(ctx, score_backward_op, *d_results)
        return _differentiate(ctx, _backward if are_plain(*d_results) else None, *d_results)


def _differentiate(
    ctx: Any, fused: Callable[..., Tensor] | None, *d_results: Tensor
) -> tuple[Tensor | None, ...]:
    (logits, mask, action, stats), (repeat, nvec, name) = ctx.saved_tensors, ctx.options
    mask = ctx.bits if mask is None else mask
    if fused is None or torch.is_grad_enabled():  # create_graph=True: the gradient must be differentiable
        grad = reference.gradient(logits, unpack(mask), action, repeat, nvec, *d_results)
    else:
        mask = mask if fused is _backward else unpack(mask)
        # A hook on saved tensors may hand them back with other strides.
        grad = fused(logits, mask, action, repeat, nvec, stats.contiguous(), *d_results, name)
    return grad, None, None, None, None, None


@torch.library.custom_op("torchrl_shapes::score", mutates_args=())
def score_op(
    logits: Tensor, mask: Tensor, action: Tensor | None, repeat: int, nvec: Sequence[int], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`score` on a fused back end. The third result, `[rows, heads, 3]`, is for the backward pass."""
    backends.state.last = backend
    return backends.load(backend).forward(logits, mask, action, repeat, tuple(nvec))


def _backward(
    logits: Tensor,
    mask: Tensor,
    action: Tensor | None,
    repeat: int,
    nvec: Sequence[int],
    stats: Tensor,
    d_log_prob: Tensor,
    d_entropy: Tensor,
    backend: str,
) -> Tensor:
    """The gradient `[rows, n]` of `score_op`."""
    return backends.load(backend).backward(
        logits, mask, action, repeat, tuple(nvec), stats, d_log_prob, d_entropy
    )


score_backward_op = torch.library.custom_op("torchrl_shapes::score_backward", _backward, mutates_args=())


@torch.library.custom_op("torchrl_shapes::sample", mutates_args=())
def sample_op(
    logits: Tensor, mask: Tensor, repeat: int, nvec: Sequence[int], noise: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """`sample` on a fused back end, from float64 uniform `noise [draws, rows, heads]`."""
    backends.state.last = backend
    return backends.load(backend).sample(logits, mask, repeat, tuple(nvec), noise.contiguous())


@score_op.register_fake
def _fake_score(
    logits: Tensor, mask: Tensor, action: Any, repeat: int, nvec: Sequence[int], backend: str
) -> Any:
    log_prob = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return log_prob, torch.empty_like(log_prob), log_prob.new_empty((logits.shape[0], len(nvec), 3))


@score_backward_op.register_fake
def _fake_score_backward(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@sample_op.register_fake
def _fake_sample(logits: Tensor, mask: Tensor, repeat: int, nvec: Any, noise: Tensor, backend: str) -> Any:
    return noise.new_empty(noise.shape, dtype=torch.int64), noise.new_empty(
        noise.shape[:2], dtype=torch.float32
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.options = inputs[3:]


score_op.register_autograd(
    lambda ctx, *d_results: _differentiate(ctx, score_backward_op, *d_results[:2]), setup_context=_save
)
