"""Compares a back end with the reference, before it first serves an op, a device or a kind of heads.

The back end's `variants` says which heads reach each variant of its kernels. The checks of ops over actions
take one. A mask in `words` has variants of its own.
"""

from math import inf, nan
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.testing import assert_close

from ..shapes import Shape
from . import bits, loss_reference, reference, scan_reference
from .operands import Operands

_ROWS, _DRAWS = 5, 21
# For a loss: each shape of tile, with one program that goes over several and with several programs.
_SIZES = (1100,), (130, 9), (4200,), (260, 9)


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
    backend: ModuleType, device: torch.device, dtype: torch.dtype, nvec: Shape, words: bool, other: Any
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


def of_op(backend: ModuleType, device: torch.device, op: str) -> None:
    """For a loss or the scan. The reference runs on the CPU, out of reach of the caller's modes and hooks."""
    if op == "scan":
        return _of_scan(backend, device)
    check, generator = _CHECKS[op], _generator()
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        for case, size in enumerate(_SIZES):
            tables = torch.randn(5, *size, 1, generator=generator, device="cpu", dtype=torch.float32)
            settings = tables.new_tensor([0.2, 0.3, 0.7])
            valid = tables[4, ..., 0] < 0.5 if case else None
            tables = tables[:4] if valid is None else tables[:4].masked_fill(~valid[..., None], nan)
            *given, options, wanted = check(case, valid, tables, settings)
            moved = [[x if x is None else x.detach().to(device) for x in some] for some in given]
            found = getattr(backend, op)(*moved, *options)
            assert_close(found, wanted, rtol=1e-4, atol=2e-6, equal_nan=True, check_device=False)


def _of_scan(backend: ModuleType, device: torch.device) -> None:
    """Each shape of tile, over several tiles and programs, as GAE and as a plain scan."""
    generator = _generator()
    for size in (22, 20, 3), (3, 130, 3):
        numbers = _uniform(generator, 8, *size)
        terminated, done, cuts, absent = numbers[4:] < 0.02
        reward, value, next_value, discount = numbers[:4].masked_fill(absent, nan)
        gae = reward, value, next_value, terminated, done, cuts, ~absent, discount, numbers.new_tensor(0.9)
        plain = numbers[0], None, None, None, done, None, None, 1 - numbers[1] / 50, None
        cases = [
            (gae, scan_reference.generalized_advantage(gae, 1)),
            (plain, (scan_reference.reverse_scan(plain[0], plain[7], done, 1),) * 2),
        ]
        for tables, wanted in cases:
            found = backend.scan(tuple(x.to(device) if x is not None and x.ndim else x for x in tables), 1)
            assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_device=False)


_Case = tuple[Any, Any, tuple[object, ...], object]  # tables, settings, other arguments, results


def _objective(case: int, valid: Tensor | None, tables: Tensor, settings: Tensor) -> _Case:
    log_prob, entropy = (x.squeeze(-1).clone().requires_grad_() for x in tables[:2])
    given = valid, log_prob, entropy, tables[2].squeeze(-1), tables[3]
    out = loss_reference.clipped_objective(given, tuple(settings), "mean" if case else "sum", True)
    losses = out.pop("loss_objective"), out.pop("loss_entropy")
    wanted = out, out.pop("entropy"), (*losses, *grad(losses, (log_prob, entropy)))
    return given, settings, (case > 0, True), wanted


def _value(case: int, valid: Tensor | None, tables: Tensor, settings: Tensor) -> _Case:
    given = valid, (value := tables[0].clone().requires_grad_()), tables[1], tables[2]
    name, reduction = list(loss_reference.DISTANCES)[case % 3], "mean" if case else "sum"
    loss, *metrics = loss_reference.value_loss(given, tuple(settings[1:]), name, reduction, True)
    (slope,) = grad(loss, value, create_graph=True)
    wanted = *metrics, (loss, slope, *grad(slope.sum(), value))
    return given, settings[1:], (case > 0, case % 3), wanted


def _normalized(case: int, valid: Tensor | None, tables: Tensor, settings: Tensor) -> _Case:
    advantage, floor, less = tables[0] + 100, 1e-6 if case else 2.0, case % 2
    wanted = loss_reference.standardize(valid, advantage, [0], floor, less, keeps_lone=True)
    return (valid, advantage), (), (advantage[0].numel(), floor, less), wanted


_CHECKS = {"clipped_objective": _objective, "value_loss": _value, "normalized_advantage": _normalized}
