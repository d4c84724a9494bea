"""Compares a back end with the reference, before it first serves a device, a dtype and a kind of heads.

The back end's `variants` says which heads reach each variant of its kernels. Each check here takes one.
A mask in `words` has variants of its own.
"""

from math import inf, nan
from types import ModuleType

import torch
from torch import Tensor
from torch.testing import assert_close

from ..shapes import Shape
from . import bits, reference
from .operands import Operands

_ROWS, _DRAWS = 5, 21


def _generator() -> torch.Generator:
    """On the CPU, so that each device gets the numbers that were tested. The global stream does not move."""
    return torch.Generator("cpu").manual_seed(0)


def _uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)


def _case(device: torch.device, dtype: torch.dtype, nvec: Shape) -> tuple[Operands, Tensor]:
    """Operands with an empty row and an empty first tile, and uniform `[3, rows, heads]`."""
    generator = _generator()
    logits, chance = _uniform(generator, 2, _ROWS, sum(nvec))
    logits, mask = (4 * logits).to(dtype), chance < 0.5
    mask[0], mask[1, :-2], mask[1:, -1], logits[2, 0] = False, False, True, -inf
    given = Operands(logits.masked_fill(~mask, nan).to(device), mask.to(device), 1, nvec)
    return given, _uniform(generator, 3, _ROWS, len(nvec)).to(device)


def _held(given: Operands, words: bool) -> Operands:
    if not words:
        return given
    mask, n = bits.unpack(given.mask), sum(given.nvec)
    flags = torch.nn.functional.pad(mask, (0, -n % 32)).unflatten(1, (-1, 32))
    packed = (flags << torch.arange(32, device=mask.device)).sum(-1).int()
    return given._replace(mask=bits.from_words(packed, n))


def _close(found: object, wanted: object, dtype: torch.dtype = torch.float32) -> None:
    assert_close(found, wanted, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=2e-5)


def of_score(backend: ModuleType, device: torch.device, dtype: torch.dtype, nvec: Shape, words: bool) -> None:
    given, numbers = _case(device, dtype, nvec)
    given = _held(given, words)
    (action,), (drawn,) = backend.sample(given, numbers[:1].double())
    expected, weights = reference.score(given, action), numbers[1:, :, 0]
    if not expected[0].isfinite().all():
        raise AssertionError("It drew a forbidden action.")
    log_prob, entropy, stats = backend.forward(given, action)
    _close((drawn, log_prob, entropy), (expected[0], *expected))
    _close(backend.forward(given, None)[1], expected[1])
    for scored in action, None:
        found = backend.backward(given, scored, stats, *weights)
        _close(found, reference.gradient(given, scored, *weights), dtype)
    _of_draws(backend, device, dtype, nvec, words)
    _of_prepare(backend, given, numbers[0, :, :1] + 0.5)


def _of_draws(
    backend: ModuleType, device: torch.device, dtype: torch.dtype, nvec: Shape, words: bool
) -> None:
    """Two rows share a mask that allows each head's first, middle and last slot. Count what is drawn."""
    weights = torch.zeros(sum(nvec), dtype=torch.float32, device="cpu")
    for head in weights.split(nvec):
        head[0], head[-1], head[len(head) // 2] = 1, 2, 4
    given = Operands(weights.log().repeat(2, 1).to(device, dtype), (weights > 0)[None].to(device), 1, nvec)
    # Evenly spaced noise in a random order: a few draws then show the probabilities closely.
    order = _uniform(_generator(), _DRAWS, 2, len(nvec)).argsort(0)
    action = backend.sample(_held(given, words), ((order.double() + 0.5) / _DRAWS).to(device))[0].cpu()
    patterns = []
    for drawn, head in zip(action.unbind(-1), weights.split(nvec), strict=True):
        (slots,) = head.nonzero(as_tuple=True)
        is_slot = drawn[..., None] == slots
        shares, wanted = is_slot.sum(0) / _DRAWS, head[slots] / head.sum()
        if not is_slot.any(-1).all() or (shares - wanted).abs().max() > 2 / _DRAWS:
            raise AssertionError(f"It drew shares of {shares.tolist()} for probabilities {wanted.tolist()}.")
        patterns += [tuple(row) for row in drawn.eq(len(head) // 2).T.tolist() if len(head) > 1]
    if 0 < len(set(patterns)) <= len(patterns) / 2:  # among many heads, a few may agree by chance
        raise AssertionError("It drew several rows or heads from the same noise.")


def _of_prepare(backend: ModuleType, given: Operands, heat: Tensor) -> None:
    heat[-1].zero_()
    logits, scale, mask = backend.prepare(given, heat)
    _close((logits, scale, bits.unpack(mask)), (*reference.prepare(given, heat), bits.unpack(given.mask)))
    grad, dtype = logits.clamp_min(-9), given.logits.dtype
    found = backend.prepare_backward(grad, scale, sum(given.nvec), dtype)
    _close(found, reference.prepare_backward(grad, scale, dtype), dtype)


def of_dense(
    backend: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    other: torch.dtype,
    nvec: Shape,
    words: bool,
) -> None:
    """`other` is the dtype of the other side of a KL. The weights of a cross-entropy are always float32."""
    q, numbers = _case(device, dtype, nvec)
    for floor in None, -inf:
        _close(backend.softmax(_held(q, words), floor), reference.softmax(q, floor))
    d_result = numbers[0, :, 0]
    kl, weights = (q.logits * 2).to(other), reference.softmax(q, None) ** 2
    cases = [(kl, True, True, False), (kl, True, False, True)] if words else [(weights, False, False, False)]
    for logits, is_kl, q_words, p_words in [(kl, True, words, words), *cases]:  # no cross-entropy has words
        inputs = _held(q, q_words), _held(q._replace(logits=logits), p_words), is_kl
        result, stats = backend.divergence(*inputs)
        _close(result, reference.divergence(*inputs))
        for of_p, wanted in enumerate(reference.divergence_gradients(*inputs, d_result)):
            _close(backend.divergence_backward(*inputs, stats, d_result, bool(of_p)), wanted, wanted.dtype)
