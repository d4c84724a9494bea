"""Compares a back end's kernel for a loss or the scan with the reference, before it first serves a device."""

from math import nan
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.testing import assert_close

from . import loss_reference, scan_reference

# Each shape of tile, with one program that goes over several and with several programs.
_SIZES = (1100,), (130, 9), (4200,), (260, 9)


def run(backend: ModuleType, device: torch.device, op: str) -> None:
    """The reference runs on the CPU, out of reach of the caller's modes, hooks and random stream."""
    if op == "scan":
        return _of_scan(backend, device)
    check, generator = _CHECKS[op], torch.Generator("cpu").manual_seed(0)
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
    generator = torch.Generator("cpu").manual_seed(0)
    for size in (22, 20, 3), (3, 130, 3):
        numbers = torch.rand(8, *size, generator=generator, device="cpu", dtype=torch.float32)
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
