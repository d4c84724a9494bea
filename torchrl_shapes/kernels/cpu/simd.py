"""A vector of 16 floats for Numba, which LLVM maps to one AVX-512, two AVX2 or four NEON registers.

Numba's auto-vectoriser gives up on masked reductions and on short rows. Nothing here uses fast-math, so NaN
and infinity keep their meaning. Memory is reached through raw pointers; a `uint16` pointer holds bfloat16.
"""

import operator
from collections.abc import Callable
from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
EXP_FLOOR = -88.0  # `exp` takes nothing lower, and is exactly 0 here

_LN2 = 0.6931471805599453

# A minimax fit of exp on +-ln(2)/2, highest power first. Its relative error is 1e-7, and exp(0) is exactly 1.
_EXP_POLYNOMIAL = (0.008290272, 0.04189816, 0.16667639, 0.49999148, 0.9999997, 1.0)

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_LANE = ir.Constant(_INTS, list(range(LANES)))


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_vector = _Vector("float32x16")


def _floats(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * LANES)


def _ints(value: int) -> Any:
    return ir.Constant(_INTS, [value] * LANES)


def _broadcast(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, _I32(0)), blank, _ints(0))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _polynomial(builder: Any, coefficients: tuple[float, ...], x: Any) -> Any:
    value = _floats(coefficients[0])
    for coefficient in coefficients[1:]:
        value = _fma(builder, value, x, _floats(coefficient))
    return value


def _emits(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make the result of an `@intrinsic` from `emit(builder, *llvm_values)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(function, _Vector, _Vector)(
        lambda context, builder, _, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Put a number in every lane."""
    return _emits(_vector(types.float32), _broadcast)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return _emits(_vector(a, b, c), _fma)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of `a` and `b`; `b` if either is NaN."""
    return _emits(_vector(a, b), _maximum)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """The exponential of `EXP_FLOOR <= x <= 0`, or NaN for NaN, as `2**k * exp(x - k ln 2)`."""

    def emit(builder: Any, x: Any) -> Any:
        # Adding this rounds to a whole k, and leaves the exponent field of 2**k in the low bits.
        rounder = _floats(1.5 * 2**23 + 127)
        biased = _fma(builder, x, _floats(1 / _LN2), rounder)
        rest = _fma(builder, builder.fsub(biased, rounder), _floats(-_LN2), x)
        power = builder.bitcast(builder.shl(builder.bitcast(biased, _INTS), _ints(23)), _FLOATS)
        return builder.fmul(_polynomial(builder, _EXP_POLYNOMIAL, rest), power)

    return _emits(_vector(x), emit)


@intrinsic
def log(_: Any, x: Any) -> Any:
    """The logarithm of finite `x >= 1`, or NaN for NaN, as `k ln 2 + 2 atanh((m - 1) / (m + 1))`."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(x, _INTS)
        k = builder.ashr(builder.sub(bits, _ints(0x3F3504F3)), _ints(23))  # puts m within sqrt(2) of 1
        m = builder.bitcast(builder.sub(bits, builder.shl(k, _ints(23))), _FLOATS)
        ratio = builder.fdiv(builder.fsub(m, _floats(1)), builder.fadd(m, _floats(1)))
        series = _polynomial(builder, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2), builder.fmul(ratio, ratio))
        whole = _fma(builder, builder.sitofp(k, _FLOATS), _floats(_LN2), builder.fsub(x, x))  # keeps NaN
        return _fma(builder, ratio, series, whole)

    return _emits(_vector(x), emit)


@intrinsic
def at_most(_: Any, a: Any, b: Any) -> Any:
    """1 where `a <= b`, else 0."""
    return _emits(
        _vector(a, b), lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<=", a, b), _FLOATS)
    )


@intrinsic
def get(_: Any, value: Any, lane: Any) -> Any:
    """One lane of `value`."""
    return _emits(types.float32(value, types.int32), ir.IRBuilder.extract_element)


@intrinsic
def where_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `a == b`, else `otherwise`."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)

    return _emits(_vector(a, b, then, otherwise), emit)


@intrinsic
def add_at(_: Any, value: Any, lane: Any, amount: Any) -> Any:
    """Add `amount` to one lane of `value`, or to none if there is no such lane."""

    def emit(builder: Any, value: Any, lane: Any, amount: Any) -> Any:
        chosen = builder.icmp_signed("==", _LANE, _broadcast(builder, lane))
        return builder.select(chosen, builder.fadd(value, amount), value)

    return _emits(_vector(value, types.int32, amount), emit)


def _reduce(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        partners = ir.Constant(_INTS, [lane ^ step for lane in range(LANES)])
        value = combine(builder, value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, _I32(0))


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return _emits(types.float32(value), lambda builder, value: _reduce(builder, value, ir.IRBuilder.fadd))


@intrinsic
def lane_max(_: Any, value: Any) -> Any:
    """The largest lane of a vector without NaN."""
    return _emits(types.float32(value), lambda builder, value: _reduce(builder, value, _maximum))


@intrinsic
def pointer(_: Any, address: Any, like: Any, offset: Any) -> Any:
    """Point `offset` elements past `address`, in an array of elements of the type of `like`."""
    element = getattr(like, "instance_type", like)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(
            builder.inttoptr(args[0], context.get_value_type(signature.return_type)), [args[2]]
        )

    return types.CPointer(element)(types.intp, like, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for `array[index]` in the L2 cache. It is harmless out of bounds."""

    def emit(builder: Any, array: Any, index: Any) -> None:
        if _is_packed(array):  # small enough for the hardware to keep up
            return
        address = builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return _emits(types.none(array, types.intp), emit)


def _window(builder: Any, array: Any, start: Any) -> tuple[Any, Any, str]:
    """Return the address of the vector at `array[start]`, its type, and the name of that type in LLVM."""
    element = array.type.pointee
    kind = ir.VectorType(element, LANES)
    return (
        builder.bitcast(builder.gep(array, [start]), kind.as_pointer()),
        kind,
        f"v{LANES}{element.intrinsic_name}",
    )


def _whole_or_tail(
    builder: Any, start: Any, stop: Any, emit: Callable[[Any], Any], kind: Any = _FLOATS
) -> Any:
    """Run `emit(None)` if a whole vector fits before `stop`, else `emit(the lanes that fit)`."""
    count = builder.sub(stop, start)
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, tail):
        with whole:
            builder.store(emit(None), result)
        with tail:
            builder.store(
                emit(builder.icmp_signed("<", _LANE, _broadcast(builder, builder.trunc(count, _I32)))), result
            )
    return builder.load(result)


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Read a whole vector of float32."""

    def emit(builder: Any, array: Any, start: Any) -> Any:
        return builder.load(_window(builder, array, start)[0], align=1)

    return _emits(_vector(array, types.intp), emit)


@intrinsic
def transpose(_: Any, array: Any, start: Any) -> Any:
    """Transpose in place the square of `LANES` float32 vectors at `array[start]`."""

    def emit(builder: Any, array: Any, start: Any) -> None:
        addresses = [builder.gep(_window(builder, array, start)[0], [_I32(row)]) for row in range(LANES)]
        rows, half = [builder.load(address, align=1) for address in addresses], LANES // 2
        zips = [_INTS([first + i // 2 + i % 2 * LANES for i in range(LANES)]) for first in (0, half)]
        for _ in range(4):  # each round rotates the bits of (row, column) by one
            rows = [builder.shuffle_vector(rows[i], rows[i + half], z) for i in range(half) for z in zips]
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=1)

    return _emits(types.none(array, types.intp), emit)


@intrinsic
def mask_at(_: Any, address: Any, like: Any, offset: Any) -> Any:
    """Point `offset` slots into a mask. If `like` is an int64, it is packed, and the result counts bits."""

    def emit(builder: Any, address: Any, _: Any, offset: Any) -> Any:
        if like == types.int64:
            return builder.add(builder.shl(address, address.type(3)), offset)
        return builder.gep(builder.inttoptr(address, ir.IntType(8).as_pointer()), [offset])

    result = types.int64 if like == types.int64 else types.CPointer(types.uint8)
    return _emits(result(types.intp, like, types.intp), emit)


def _is_packed(mask: Any) -> bool:
    return isinstance(mask.type, ir.IntType)


def _word_at(builder: Any, mask: Any, index: Any) -> tuple[Any, Any]:
    """An int32 that holds 16 bits of a packed mask from `index` on, and the place in it of the first."""
    at = builder.add(mask, index)
    word = builder.load(builder.inttoptr(builder.lshr(at, at.type(3)), _I32.as_pointer()), align=1)
    return word, builder.and_(builder.trunc(at, _I32), _I32(7))


def _read(builder: Any, array: Any, start: Any, lanes: Any) -> Any:
    """The vector at `array[start]`, with 0 outside `lanes` unless that is None. bfloat16 becomes float32."""
    address, kind, name = _window(builder, array, start)
    if lanes is None:
        value = builder.load(address, align=1)
    else:
        value = _call(builder, f"llvm.masked.load.{name}.p0", kind, address, _I32(1), lanes, kind(None))
    if kind.element != _I16:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, _INTS), _ints(16)), _FLOATS)


def _read_mask(builder: Any, mask: Any, start: Any, lanes: Any) -> Any:
    if not _is_packed(mask):
        flags = _read(builder, mask, start, lanes)
        return builder.icmp_unsigned("!=", flags, flags.type(None))
    # Each lane moves its own bit to the sign, which is all that a blend reads.
    word, first = _word_at(builder, mask, start)
    shifts = builder.sub(builder.sub(_ints(31), _LANE), _broadcast(builder, first))
    legal = builder.icmp_signed("<", builder.shl(_broadcast(builder, word), shifts), _ints(0))
    return legal if lanes is None else builder.and_(legal, lanes)


def _as_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, _I16), _I64)


@intrinsic
def load_until(_: Any, array: Any, start: Any, stop: Any) -> Any:
    """Read a vector from `array[start:stop]`, with 0 past `stop`."""

    def emit(builder: Any, array: Any, start: Any, stop: Any) -> Any:
        return _whole_or_tail(builder, start, stop, lambda lanes: _read(builder, array, start, lanes))

    return _emits(_vector(array, types.intp, types.intp), emit)


def _loader(fill: float) -> Any:
    @intrinsic
    def load_masked(_: Any, logits: Any, mask: Any, start: Any, stop: Any) -> Any:
        def emit(builder: Any, logits: Any, mask: Any, start: Any, stop: Any) -> Any:
            def read(lanes: Any) -> Any:
                legal, value = _read_mask(builder, mask, start, lanes), _read(builder, logits, start, lanes)
                return builder.select(legal, value, _floats(fill))

            return _whole_or_tail(builder, start, stop, read)

        return _emits(_vector(logits, mask, types.intp, types.intp), emit)

    return load_masked


# Both read a vector from `logits[start:stop]`. Masked slots, and those past `stop`, hold `-inf` or 0.
load_legal, load_legal_or_zero = _loader(-inf), _loader(0.0)


@intrinsic
def legal_bits(_: Any, mask: Any, start: Any, stop: Any) -> Any:
    """One bit for each legal slot of the vector at `mask[start:stop]`."""

    def emit(builder: Any, mask: Any, start: Any, stop: Any) -> Any:
        def read(lanes: Any) -> Any:
            return _as_bits(builder, _read_mask(builder, mask, start, lanes))

        return _whole_or_tail(builder, start, stop, read, _I64)

    return _emits(types.int64(mask, types.intp, types.intp), emit)


@intrinsic
def idle_vectors(_: Any, mask: Any, start: Any) -> Any:
    """One bit for each of the 16 whole vectors from `mask[start]` on that has no legal slot."""

    def emit(builder: Any, mask: Any, start: Any) -> Any:
        if _is_packed(mask):
            at, words = builder.add(mask, start), ir.VectorType(_I16, LANES)
            byte = builder.lshr(at, _I64(3))
            low, high = (
                builder.load(builder.inttoptr(builder.add(byte, _I64(skip)), words.as_pointer()), align=1)
                for skip in (0, 2)
            )
            shift = _broadcast(builder, builder.trunc(builder.and_(at, _I64(7)), _I16))
            slots = _call(builder, f"llvm.fshr.v{LANES}i16", words, high, low, shift)
        else:
            halves = ir.VectorType(_I64, 2 * LANES)
            flags = builder.load(builder.bitcast(builder.gep(mask, [start]), halves.as_pointer()), align=1)
            picks = [_INTS(list(range(half, 2 * LANES, 2))) for half in (0, 1)]
            slots = builder.or_(*(builder.shuffle_vector(flags, flags, pick) for pick in picks))
        return _as_bits(builder, builder.icmp_unsigned("==", slots, slots.type(None)))

    return _emits(types.int64(mask, types.intp), emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set. One must be."""
    return _emits(types.int64(types.int64), lambda builder, bits: builder.cttz(bits, cgutils.true_bit))


@intrinsic
def load_one(_: Any, logits: Any, mask: Any, index: Any) -> Any:
    """Read `logits[index]`, or `-inf` if it is masked."""

    def emit(builder: Any, logits: Any, mask: Any, index: Any) -> Any:
        value = builder.load(builder.gep(logits, [index]))
        if value.type != ir.FloatType():
            value = builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), ir.FloatType())
        if _is_packed(mask):
            flag = builder.and_(builder.lshr(*_word_at(builder, mask, index)), _I32(1))
        else:
            flag = builder.load(builder.gep(mask, [index]))
        return builder.select(builder.icmp_unsigned("!=", flag, flag.type(0)), value, value.type(-inf))

    return _emits(types.float32(logits, mask, types.intp), emit)


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to nearest, ties to even, as PyTorch does."""
    bits = builder.bitcast(value, _INTS)
    half = builder.add(builder.and_(builder.lshr(bits, _ints(16)), _ints(1)), _ints(0x7FFF))
    rounded = builder.lshr(builder.add(bits, half), _ints(16))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), _ints(0x7FC0), rounded)
    return builder.trunc(rounded, ir.VectorType(ir.IntType(16), LANES))


@intrinsic
def store(_: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
    """Write the lanes of `value` that fit in `array[start:stop]`."""

    def emit(builder: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
        address, kind, name = _window(builder, array, start)
        stored = value if kind == _FLOATS else _round_to_bfloat16(builder, value)

        def write(lanes: Any) -> Any:
            if lanes is None:
                builder.store(stored, address, align=1)
            else:
                _call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), stored, address, _I32(1), lanes)
            return value

        return _whole_or_tail(builder, start, stop, write)

    return _emits(_vector(array, types.intp, types.intp, value), emit)
