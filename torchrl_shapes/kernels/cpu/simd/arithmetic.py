"""Arithmetic on vectors. Nothing here uses fast-math, so NaN and infinity keep their meaning."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from .vector import FLOATS, I32, INTS, LANE, LANES, Vector, broadcast, call, emits, floats, ints, vector

EXP_FLOOR = -88.0  # `exp` takes nothing lower, and is exactly 0 here

_LN2 = 0.6931471805599453

# A minimax fit of exp on +-ln(2)/2, highest power first. Its relative error is 1e-7, and exp(0) is exactly 1.
_EXP_POLYNOMIAL = (0.008290272, 0.04189816, 0.16667639, 0.49999148, 0.9999997, 1.0)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _polynomial(builder: Any, coefficients: tuple[float, ...], x: Any) -> Any:
    value = floats(coefficients[0])
    for coefficient in coefficients[1:]:
        value = _fma(builder, value, x, floats(coefficient))
    return value


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: vector if a == b == vector else None)
    lower_builtin(function, Vector, Vector)(
        lambda context, builder, _, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Put a number in every lane."""
    return emits(vector(types.float32), broadcast)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return emits(vector(a, b, c), _fma)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of `a` and `b`; `b` if either is NaN."""
    return emits(vector(a, b), _maximum)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """The exponential of `EXP_FLOOR <= x <= 0`, or NaN for NaN, as `2**k * exp(x - k ln 2)`."""

    def emit(builder: Any, x: Any) -> Any:
        # Adding this rounds to a whole k, and leaves the exponent field of 2**k in the low bits.
        rounder = floats(1.5 * 2**23 + 127)
        biased = _fma(builder, x, floats(1 / _LN2), rounder)
        rest = _fma(builder, builder.fsub(biased, rounder), floats(-_LN2), x)
        power = builder.bitcast(builder.shl(builder.bitcast(biased, INTS), ints(23)), FLOATS)
        return builder.fmul(_polynomial(builder, _EXP_POLYNOMIAL, rest), power)

    return emits(vector(x), emit)


@intrinsic
def log(_: Any, x: Any) -> Any:
    """The logarithm of finite `x >= 1`, or NaN for NaN, as `k ln 2 + 2 atanh((m - 1) / (m + 1))`."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(x, INTS)
        k = builder.ashr(builder.sub(bits, ints(0x3F3504F3)), ints(23))  # puts m within sqrt(2) of 1
        m = builder.bitcast(builder.sub(bits, builder.shl(k, ints(23))), FLOATS)
        ratio = builder.fdiv(builder.fsub(m, floats(1)), builder.fadd(m, floats(1)))
        series = _polynomial(builder, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2), builder.fmul(ratio, ratio))
        whole = _fma(builder, builder.sitofp(k, FLOATS), floats(_LN2), builder.fsub(x, x))  # keeps NaN
        return _fma(builder, ratio, series, whole)

    return emits(vector(x), emit)


@intrinsic
def at_most(_: Any, a: Any, b: Any) -> Any:
    """1 where `a <= b`, else 0."""
    return emits(vector(a, b), lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<=", a, b), FLOATS))


@intrinsic
def get(_: Any, value: Any, lane: Any) -> Any:
    """One lane of `value`."""
    return emits(types.float32(value, types.int32), ir.IRBuilder.extract_element)


@intrinsic
def where_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `a == b`, else `otherwise`."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)

    return emits(vector(a, b, then, otherwise), emit)


@intrinsic
def add_at(_: Any, value: Any, lane: Any, amount: Any) -> Any:
    """Add `amount` to one lane of `value`, or to none if there is no such lane."""

    def emit(builder: Any, value: Any, lane: Any, amount: Any) -> Any:
        chosen = builder.icmp_signed("==", LANE, broadcast(builder, lane))
        return builder.select(chosen, builder.fadd(value, amount), value)

    return emits(vector(value, types.int32, amount), emit)


def _reduce(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        partners = ir.Constant(INTS, [lane ^ step for lane in range(LANES)])
        value = combine(builder, value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, I32(0))


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return emits(types.float32(value), lambda builder, value: _reduce(builder, value, ir.IRBuilder.fadd))


@intrinsic
def lane_max(_: Any, value: Any) -> Any:
    """The largest lane of a vector without NaN."""
    return emits(types.float32(value), lambda builder, value: _reduce(builder, value, _maximum))
