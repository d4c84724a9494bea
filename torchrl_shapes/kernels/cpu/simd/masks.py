"""Reading a mask, of bytes or packed into bits, and the logits that it allows."""

from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .access import either, is_packed, lanes_before, read_vector, whole_or_tail
from .vector import (
    FLOATS,
    HAS_LANE_MASKS,
    I16,
    I32,
    I64,
    INTS,
    LANE,
    LANES,
    PIECE,
    broadcast,
    call,
    emits,
    floats,
    ints,
    vector,
)

_PAGE = 4096  # bytes, or a multiple of that


@intrinsic
def mask_at(_: Any, address: Any, like: Any, offset: Any) -> Any:
    """Point `offset` slots into a mask. If `like` is an int64, it is packed, and the result counts bits."""

    def emit(builder: Any, address: Any, _: Any, offset: Any) -> Any:
        if like == types.int64:
            return builder.add(builder.shl(address, address.type(3)), offset)
        return builder.gep(builder.inttoptr(address, ir.IntType(8).as_pointer()), [offset])

    result = types.int64 if like == types.int64 else types.CPointer(types.uint8)
    return emits(result(types.intp, like, types.intp), emit)


def _word_at(builder: Any, mask: Any, index: Any) -> tuple[Any, Any]:
    """An int32 that holds 16 bits of a packed mask from `index` on, and the place in it of the first."""
    at = builder.add(mask, index)
    word = builder.load(builder.inttoptr(builder.lshr(at, at.type(3)), I32.as_pointer()), align=1)
    return word, builder.and_(builder.trunc(at, I32), I32(7))


def _read_mask(builder: Any, mask: Any, start: Any, lanes: Any, width: int = LANES) -> Any:
    if not is_packed(mask):
        flags = builder.zext(read_vector(builder, mask, start, lanes, width), INTS)
        return builder.icmp_unsigned("!=", flags, flags.type(None))
    word, first = _word_at(builder, mask, start)
    if HAS_LANE_MASKS:
        flags = builder.trunc(builder.lshr(word, first), I16)
        legal = builder.bitcast(flags, ir.VectorType(ir.IntType(1), LANES))
    else:  # Each lane moves its own bit to the sign, which is all that a blend reads.
        shifts = builder.sub(builder.sub(ints(31), LANE), broadcast(builder, first))
        legal = builder.icmp_signed("<", builder.shl(broadcast(builder, word), shifts), ints(0))
    return legal if lanes is None else builder.and_(legal, lanes)


def _as_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, I16), I64)


def _in_one_page(builder: Any, array: Any, start: Any, width: int) -> Any:
    if is_packed(array):  # it has bytes to spare
        return cgutils.true_bit
    place = builder.and_(builder.ptrtoint(builder.gep(array, [start]), I64), I64(_PAGE - 1))
    size = width * getattr(array.type.pointee, "width", 32) // 8
    return builder.icmp_unsigned("<=", place, I64(_PAGE - size))


def _loader(fill: float, width: int = LANES) -> Any:
    def emit(builder: Any, logits: Any, mask: Any, start: Any, stop: Any) -> Any:
        def read(lanes: Any = None) -> Any:
            legal = _read_mask(builder, mask, start, lanes, width)
            return builder.select(legal, read_vector(builder, logits, start, lanes, width), floats(fill))

        def wanted() -> Any:
            return lanes_before(builder, builder.sub(stop, start))

        def read_tail(lanes: Any) -> Any:
            if lanes is None or HAS_LANE_MASKS:
                return read(lanes)
            # As in `strlen`: the rest of a page can always be read, and then ignored.
            is_safe = builder.and_(*(_in_one_page(builder, x, start, width) for x in (logits, mask)))
            ignoring, masked = lambda: builder.select(wanted(), read(), floats(fill)), lambda: read(wanted())
            return either(builder, is_safe, FLOATS, ignoring, masked)

        return whole_or_tail(builder, start, stop, read_tail, FLOATS, width)

    @intrinsic
    def load_masked(_: Any, logits: Any, mask: Any, start: Any, stop: Any) -> Any:
        return emits(vector(logits, mask, types.intp, types.intp), emit)

    return load_masked


# Each reads a vector or a piece of `logits[start:stop]`. Slots that are masked or past it hold `-inf` or 0.
load_legal, load_legal_or_zero = _loader(-inf), _loader(0.0)
load_piece = _loader(-inf, PIECE)


@intrinsic
def legal_bits(_: Any, mask: Any, start: Any, stop: Any) -> Any:
    """One bit for each legal slot of the vector at `mask[start:stop]`."""

    def emit(builder: Any, mask: Any, start: Any, stop: Any) -> Any:
        def read(lanes: Any) -> Any:
            return _as_bits(builder, _read_mask(builder, mask, start, lanes))

        return whole_or_tail(builder, start, stop, read, I64)

    return emits(types.int64(mask, types.intp, types.intp), emit)


@intrinsic
def idle_vectors(_: Any, mask: Any, start: Any) -> Any:
    """One bit for each of the 16 whole vectors from `mask[start]` on that has no legal slot."""

    def emit(builder: Any, mask: Any, start: Any) -> Any:
        if is_packed(mask):
            at, words = builder.add(mask, start), ir.VectorType(I16, LANES)
            byte = builder.lshr(at, I64(3))
            low, high = (
                builder.load(builder.inttoptr(builder.add(byte, I64(skip)), words.as_pointer()), align=1)
                for skip in (0, 2)
            )
            shift = broadcast(builder, builder.trunc(builder.and_(at, I64(7)), I16))
            slots = call(builder, f"llvm.fshr.v{LANES}i16", words, high, low, shift)
        else:
            halves = ir.VectorType(I64, 2 * LANES)
            flags = builder.load(builder.bitcast(builder.gep(mask, [start]), halves.as_pointer()), align=1)
            picks = [INTS(list(range(half, 2 * LANES, 2))) for half in (0, 1)]
            slots = builder.or_(*(builder.shuffle_vector(flags, flags, pick) for pick in picks))
        return _as_bits(builder, builder.icmp_unsigned("==", slots, slots.type(None)))

    return emits(types.int64(mask, types.intp), emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set. One must be."""
    return emits(types.int64(types.int64), lambda builder, bits: builder.cttz(bits, cgutils.true_bit))


@intrinsic
def load_one(_: Any, logits: Any, mask: Any, index: Any) -> Any:
    """Read `logits[index]`, or `-inf` if it is masked."""

    def emit(builder: Any, logits: Any, mask: Any, index: Any) -> Any:
        value = builder.load(builder.gep(logits, [index]))
        if value.type != ir.FloatType():
            value = builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), ir.FloatType())
        if is_packed(mask):
            flag = builder.and_(builder.lshr(*_word_at(builder, mask, index)), I32(1))
        else:
            flag = builder.load(builder.gep(mask, [index]))
        return builder.select(builder.icmp_unsigned("!=", flag, flag.type(0)), value, value.type(-inf))

    return emits(types.float32(logits, mask, types.intp), emit)
