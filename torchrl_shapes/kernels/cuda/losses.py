"""Launches the kernels of the losses and the scan, with the arguments and results of `cpu/losses.py`."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ..loss_reference import Tables
from ..pointers import readable
from ..scan_reference import result_dtype
from ..scan_tables import checked
from . import objectives, scanning
from .load import Kernel

_TILE = 1024
_ALONE = 4  # so many tiles take one program less time than a second launch would


def _launch(kernel: Kernel, size: torch.Size, cols: int, valid: Tensor | None, *arguments: Any) -> None:
    """Run `kernel` over tables of `size`, viewed as `[rows, cols]`. The first of the `arguments` is one."""
    table, rows, width = arguments[0], size.numel() // cols, 1 if cols == 1 else 8
    height = _TILE // width
    down, across = -(-rows // height), -(-cols // width)
    if down * across <= _ALONE:
        down, across, stages = 1, 1, [objectives.BOTH]
    else:
        down = min(down, height)
        across, stages = min(across, _TILE // down), [objectives.FIRST, objectives.SECOND]
    work = table.new_empty(down * (across + cols) * objectives.SLOTS.value, dtype=torch.float64)
    flags = (work if valid is None else valid).view(torch.uint8), int(valid is not None)
    run = kernel.unaligned[down, across]
    options = {"ROWS": height, "COLS": width, "num_warps": 8, "enable_fp_fusion": False}
    with torch.cuda.device_of(table):
        for stage in stages:
            run(stage.value, rows, cols, work, *flags, *arguments, **options)


def _setting(setting: Tensor | None, table: Tensor) -> Tensor:
    """Something float32 to point at, on the device of `table`."""
    if setting is None:
        return table
    if setting.device != table.device:  # it is on the host, and a copy would wait
        return table.new_full((), setting.item())
    return readable("setting", setting, (setting.dtype,), (), table.device).float()


def clipped_objective(tables: Tables, settings: Tables, is_mean: bool, forbids: bool) -> Tables:
    valid, log_prob, entropy, stored, advantage = tables
    inputs, size = (log_prob, log_prob if entropy is None else entropy, stored, advantage), log_prob.shape
    settings = [_setting(x, log_prob) for x in settings]
    flags = int(entropy is not None), int(is_mean), int(forbids)
    # No result is a view of another, so that the caller may change each in place.
    results = [log_prob.new_empty(shape) for shape in (size, size, size[1:], *[()] * 7)]
    slope, entropy_slope, ess, objective, bonus, clipped, kl, largest, ratio, mean_entropy = results
    _launch(objectives.clipped_objective, size, ess.numel(), valid, *inputs, *settings, *flags, *results)
    out = {"clip_fraction": clipped, "kl_approx": kl, "ESS": ess, "max_ratio": largest, "mean_ratio": ratio}
    return out, mean_entropy, (objective, bonus, slope, entropy_slope)


def value_loss(tables: Tables, settings: Tables, is_mean: bool, kind: int) -> Tables:
    valid, value, target, old = tables
    inputs = value, target, value if old is None else old, *[_setting(x, value) for x in settings]
    flags, size = (int(old is not None), int(settings[1] is not None), int(is_mean), kind), value.shape
    results = [value.new_empty(shape) for shape in (size, size, size[1:], (), ())]
    slope, curvature, explained, loss, clip_fraction = results
    _launch(objectives.value_loss, size[:-1], explained.numel(), valid, *inputs, *flags, *results)
    return clip_fraction, explained, (loss, slope, curvature)


def normalized_advantage(tables: Tables, _: Tables, columns: int, floor: float, less: int) -> Tensor:
    scores = tables[1].new_empty(tables[1].shape)
    _launch(objectives.normalized_advantage, scores.shape[:-1], columns, *tables, floor, less, scores)
    return scores


def scan(tables: Tables, axis: int) -> tuple[Tensor, Tensor] | None:
    reward, device = tables[0], tables[0].device
    held, layout = checked(tables, axis, device)
    if layout is None:
        return None
    size, strides = layout
    advantage = reward.new_empty(reward.shape, dtype=result_dtype(*tables[:3]))
    target = advantage if tables[1] is None else torch.empty_like(advantage)
    # A setting on the host goes by value, since a copy would wait.
    on_host = [1.0 if x is None or x.device == device else float(x.item()) for x in held[7:]]
    given = [None if x is None or x.device != device else x for x in held]
    flags = [int(given[at] is not None) for at in (1, 5, 6, 7, 8)]
    # What is absent is not read. Its stand-in has the usual dtype, so that it makes no further variant.
    numbers = [advantage if x is None else x for x in given]
    masks = [(tables[4] if x is None else x).view(torch.uint8) for x in given[3:7]]
    addresses = *numbers[:3], *masks, *numbers[7:], advantage, target
    steps = 16 if size[0] <= 64 else 128
    options = {"STEPS": steps, "LANES": _TILE // steps, "num_warps": 8, "enable_fp_fusion": False}
    run = scanning.scan.unaligned[(-(-prod(size[1:]) // options["LANES"]),)]
    with torch.cuda.device_of(reward):
        run(*addresses, scanning.disguised(strides), *size, *flags, *on_host, **options)
    return advantage, target
