"""The kernel of `scan.py`. A program takes some lanes from their last step to their first, a tile at a time.

A lane is the steps at one place of the other axes. A tile is `[STEPS, LANES]`, with the latest step on top.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .load import Kernel, block


def disguised(strides: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """Triton compiles a variant for each 1 or multiple of 16 in a tuple, even where it is told not to."""
    return tuple([tuple([2 * stride + 3 for stride in table]) for table in strides])


@triton.jit
def _at(table, strides, place):
    for axis in tl.static_range(4):
        table += place[axis] * ((strides[axis] - 3) // 2)  # undoes `disguised`
    return table


@triton.jit
def _setting(table, strides, place, used, is_table, number, dtype: tl.constexpr):
    found = tl.load(_at(table, strides, place), mask=used.to(tl.int32) * is_table != 0, other=0).to(dtype)
    return tl.where(is_table != 0, found, tl.full((1, 1), number, dtype))


@triton.jit
def _join(later_decay, later_sum, decay, total):
    """Join two runs of steps, each with the product of its decays and its sum."""
    total = tl.where(decay == 0, total, total + decay * later_sum)
    return tl.where(decay == 0, 0, decay * later_decay), total


@Kernel
def scan(
    reward, value, next_value, terminated, done, cuts, valid, discount, lmbda, advantage, target,
    strides, steps, outer, middle, inner, has_value, has_cuts, has_valid, has_discount, has_lmbda,
    host_discount: tl.float64, host_lmbda: tl.float64,
    STEPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = advantage.dtype.element_ty
    lane, exists = block(outer.to(tl.int64) * middle * inner, LANES)
    lane, row = lane[None, :], tl.arange(0, STEPS)[:, None]
    lanes = lane // inner // middle, lane // inner % middle, lane % inner
    carried = tl.zeros((1, LANES), dtype)
    for first in range(0, steps, STEPS):
        step = steps.to(tl.int64) - 1 - first - row
        place, inside = (step, lanes[0], lanes[1], lanes[2]), (step >= 0) & exists[None, :]
        used, goes_on = inside, inside & (step < steps - 1)
        if has_valid != 0:
            following = step + 1, lanes[0], lanes[1], lanes[2]
            used &= tl.load(_at(valid, strides[6], place), mask=inside, other=0) != 0
            goes_on &= used & (tl.load(_at(valid, strides[6], following), mask=goes_on, other=0) != 0)
        if has_cuts != 0:
            goes_on &= tl.load(_at(cuts, strides[5], place), mask=inside, other=0) == 0
        goes_on &= tl.load(_at(done, strides[4], place), mask=inside, other=0) == 0
        gamma = _setting(discount, strides[7], place, used, has_discount, host_discount, dtype)
        trace = _setting(lmbda, strides[8], place, used, has_lmbda, host_lmbda, dtype)
        delta = tl.load(_at(reward, strides[0], place), mask=used, other=0).to(dtype)
        baseline = tl.zeros((STEPS, LANES), dtype)
        if has_value != 0:
            lives = used & (tl.load(_at(terminated, strides[3], place), mask=inside, other=0) == 0)
            bootstrap = tl.load(_at(next_value, strides[2], place), mask=lives, other=0).to(dtype)
            baseline = tl.load(_at(value, strides[1], place), mask=used, other=0).to(dtype)
            delta = tl.where(used, delta + gamma * bootstrap - baseline, 0)
        decay, total = tl.associative_scan((tl.where(goes_on, gamma * trace, 0), delta), 0, _join)
        total = tl.where(decay == 0, total, total + decay * carried)
        carried = tl.sum(tl.where(row == STEPS - 1, total, 0), 0, keep_dims=True)
        tl.store(_at(advantage, strides[9], place), total, mask=inside)
        if has_value != 0:
            tl.store(_at(target, strides[9], place), total + baseline, mask=inside)
