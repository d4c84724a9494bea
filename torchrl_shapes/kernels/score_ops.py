"""`score` and `sample`, and how their kernels meet autograd and `torch.compile`.

Compiled code calls the `torch.library` ops. Eager code goes around them, as the dispatcher would cost more
than a small batch does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import are_plain
from . import backends, pointers, reference
from .library import define
from .operands import Operands, unflat


def score(given: Operands, action: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the log-prob `[rows]` of int64 `action [rows, heads]` and the entropy `[rows]`.

    Each is summed over the heads. `action` is None when only the entropy is wanted. The results are float32
    (float64 for float64 logits) and differentiable in the logits. No value raises. Within a head:

    - a forbidden action, or one whose logit is `-inf`, has log-prob `-inf` and no gradient;
    - an action out of range has log-prob NaN and no gradient;
    - with no live slot, log-prob, entropy and gradient are 0;
    - a masked slot has no effect and gradient 0, whatever it holds;
    - NaN or `+inf` in a legal slot makes log-prob and entropy NaN.
    """
    name = backends.serving(given, action)
    if name == "reference":
        return reference.score(given, action)
    if torch.compiler.is_compiling():
        return score_op(*given.flat(), action, name)[:2]
    if given.logits.requires_grad and torch.is_grad_enabled():
        return _apply_score(given.logits, (given, action, name))
    return backends.load(name).forward(given, action)[:2]


def score_samples(given: Operands, actions: Tensor) -> Tensor:
    """Return the log-probs `[samples, rows]` of int64 `actions [samples, rows, heads]`. See `score`.

    The kernels score one action a row. The reference normalises only once, so it is the default here.
    """
    if backends.state.forced in ("auto", "reference") or not len(actions):
        backends.choose("reference", given.logits.device, given.logits.dtype, False)
        return reference.score_samples(given, actions)
    return torch.stack([score(given, action)[0] for action in actions])


def sample(given: Operands, draws: int, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Draw int64 actions `[*shape, heads]` from torch's generator, with their log-probs `[*shape]`.

    `shape` is any view of `[draws, rows]`.

    There is no gradient. An action is never illegal or of probability 0. An empty head gives action 0; a
    head with a legal NaN gives a legal action and NaN.
    """
    name, logits = backends.serving(given), given.logits
    if name == "reference":
        action, log_prob = reference.sample(given, draws)
        return action.reshape(*shape, len(given.nvec)), log_prob.reshape(shape)
    # float64, since 24 random bits cannot reach the tail of a large vocabulary
    noise = torch.rand(*shape, len(given.nvec), dtype=torch.float64, device=logits.device)
    if torch.compiler.is_compiling():
        return sample_op(logits.detach(), *given.flat()[1:], noise, name)
    return backends.load(name).sample(given, noise)


class _EagerScore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Any:
        given, action, name = rest
        _, mask, sizes = given.flat()
        log_prob, entropy, stats = backends.load(name).forward(given, action)
        pointers.save(ctx, logits, mask, action, stats)
        ctx.options, ctx.passes = (sizes, name), []
        return log_prob, entropy

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        ctx.passes.append(None)
        return _gradient(ctx, torch.compiler.is_compiling(), *d_results), None


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Past the Python part of `apply`, which serves only `torch.func` and costs a tenth of a small call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_apply_score = fast_apply(_EagerScore)


def backward_passes(result: Tensor) -> list[None]:
    """A list that gets an item when a backward pass frees the graph of `result`."""
    node = result.grad_fn
    if (passes := getattr(node, "passes", None)) is None:
        passes = []
        if node is not None:  # The hook must hold no tensor: Python cannot collect a cycle through autograd.
            node.register_prehook(lambda _: passes.append(None))
    return passes


def _gradient(ctx: Any, is_compiled: bool, *d_results: Tensor) -> Tensor:
    logits, mask, action, stats = pointers.saved(ctx, "logits", "mask", "action", "statistics")
    sizes, name = ctx.options
    # Under create_graph=True, the gradient must be differentiable.
    if torch.is_grad_enabled() or not (is_compiled or are_plain(*d_results)):
        return reference.gradient(unflat(logits, mask, sizes), action, *d_results)
    if is_compiled:
        return score_backward_op(logits, mask, sizes, action, stats, *d_results, name)
    return backends.load(name).backward(unflat(logits, mask, sizes), action, stats, *d_results)


def _fake_score(logits: Tensor, mask: Tensor, sizes: Sequence[int], *_: object) -> tuple[Tensor, ...]:
    log_prob = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return log_prob, torch.empty_like(log_prob), log_prob.new_empty((logits.shape[0], len(sizes) - 2, 3))


def _fake_sample(logits: Tensor, mask: Tensor, sizes: Any, noise: Tensor, _: str) -> tuple[Tensor, Tensor]:
    action = noise.new_empty(noise.shape, dtype=torch.int64)
    return action, noise.new_empty(noise.shape[:-1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, mask, sizes, action, name = inputs
    pointers.save(ctx, logits, mask, action, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.options = sizes, name


_BACKWARD = "Tensor? action, Tensor stats, Tensor d_log_prob, Tensor d_entropy, str name) -> Tensor"
score_op = define("score", "forward", 1, "Tensor? action, str name) -> (Tensor, Tensor, Tensor)", _fake_score)
score_op.register_autograd(lambda ctx, *d: (_gradient(ctx, True, *d[:2]), *[None] * 4), setup_context=_save)
score_backward_op = define("score_backward", "backward", 1, _BACKWARD, lambda x, *_: x.new_empty(x.shape))
sample_op = define("sample", "sample", 1, "Tensor noise, str name) -> (Tensor, Tensor)", _fake_sample)
