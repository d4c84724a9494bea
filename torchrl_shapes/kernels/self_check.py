"""Compares a back end with the reference, before it first serves a device and dtype."""

from collections.abc import Iterator
from math import inf, nan
from types import ModuleType

import torch
from torch import Tensor
from torch.testing import assert_close

from . import reference
from .operands import Operands


def _cases(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Operands, Tensor]]:
    """For each tile size: operands with an empty row and first tile, and uniform `[3, rows, heads]`."""
    generator = torch.Generator(device).manual_seed(0)  # the caller's random stream must not move

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device, dtype=torch.float32)

    for nvec in ((7,), (300,), (3, 2500)):
        logits, mask = (4 * uniform(5, sum(nvec))).to(dtype), uniform(5, sum(nvec)) < 0.5
        mask[0], mask[1, :-2], mask[1:, -1], logits[2, 0] = False, False, True, -inf
        yield Operands(logits.masked_fill(~mask, nan), mask, 1, nvec), uniform(3, 5, len(nvec))


def _close(found: object, wanted: object, dtype: torch.dtype = torch.float32) -> None:
    assert_close(found, wanted, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=2e-5)


def of_score(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    for given, numbers in _cases(device, dtype):
        (action,), (drawn,) = backend.sample(given, numbers[:1].double())
        log_prob, entropy, stats = backend.forward(given, action)
        expected, weights = reference.score(given, action), numbers[1:, :, 0]
        _close((log_prob, entropy, drawn), (*expected, expected[0]))
        _close(
            backend.backward(given, action, stats, *weights),
            reference.gradient(given, action, *weights),
            dtype,
        )


def of_dense(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    for q, numbers in _cases(device, dtype):
        for floor in None, -inf:
            _close(backend.softmax(q, floor), reference.softmax(q, floor))
        d_result = numbers[0, :, 0].contiguous()
        for other, is_kl in (q.logits * 2, True), (reference.softmax(q, None) ** 2, False):
            inputs = q, q._replace(logits=other), is_kl
            result, stats = backend.divergence(*inputs)
            _close(result, reference.divergence(*inputs))
            found = [backend.divergence_backward(*inputs, stats, d_result, of_p) for of_p in (False, True)]
            _close(found, reference.divergence_gradients(*inputs, d_result), dtype)
