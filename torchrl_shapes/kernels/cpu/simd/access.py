"""Reading and writing vectors and masks, through raw pointers. A `uint16` pointer holds bfloat16."""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return emits(types.none(array, types.intp), emit)


def _window(builder: Any, array: Any, start: Any, width: int = LANES) -> tuple[Any, Any, str]:
    """Return the address of `width` elements at `array[start]`, their type, and its name in LLVM."""
    kind = ir.VectorType(element := array.type.pointee, width)
    address = builder.bitcast(builder.gep(array, [start]), kind.as_pointer())
    return address, kind, f"v{width}{element.intrinsic_name}"


def _shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    picks = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(picks))


def _resized(builder: Any, value: Any, width: int) -> Any:
    """The first `width` lanes of `value`, or all of them and then zeros."""
    return _shuffle(builder, value, value.type(None), range(width))


def _either(
    builder: Any, condition: Any, kind: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, (then, otherwise), strict=True):
            with branch:
                builder.store(emit(), result)
    return builder.load(result)


def _lanes_before(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", LANE, broadcast(builder, builder.trunc(count, I32)))


def _whole_or_tail(
    builder: Any, start: Any, stop: Any, emit: Callable[[Any], Any], kind: Any = FLOATS, width: int = LANES
) -> Any:
    """Run `emit(None)` if `width` lanes fit before `stop`, else `emit(the lanes that fit)`."""
    count = builder.sub(stop, start)
    fits = builder.icmp_signed(">=", count, count.type(width))
    return _either(builder, fits, kind, lambda: emit(None), lambda: emit(_lanes_before(builder, count)))


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Read a whole vector of float32."""

    def emit(builder: Any, array: Any, start: Any) -> Any:
        return builder.load(_window(builder, array, start)[0], align=1)

    return emits(vector(array, types.intp), emit)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """A square of `PIECE` pieces, by the shuffles that are one instruction each on this processor."""
    half = PIECE // 2
    if HAS_LANE_MASKS:
        zips = [[first + i // 2 + i % 2 * PIECE for i in range(PIECE)] for first in (0, half)]
        for _ in range(4):  # each round rotates the bits of (row, column) by one
            rows = [_shuffle(builder, rows[i], rows[i + half], z) for i in range(half) for z in zips]
        return rows
    halves = [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    zips, columns = [[0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]], []
    for picks in halves:  # then the same rounds, on squares of four that lie side by side
        four = [_shuffle(builder, rows[i], rows[i + half], picks) for i in range(half)]
        for _ in range(2):
            four = [_shuffle(builder, four[i], four[i + 2], z) for i in range(2) for z in zips]
        columns += four
    return columns


@intrinsic
def transpose(_: Any, array: Any, start: Any) -> Any:
    """Turn `LANES` pieces of float32 at `array[start]` into `PIECE` vectors, in place."""

    def emit(builder: Any, array: Any, start: Any) -> None:
        first, squares = _window(builder, array, start, PIECE)[0], LANES // PIECE
        addresses = [builder.gep(first, [I32(row)]) for row in range(LANES)]
        rows = [builder.load(address, align=1) for address in addresses]
        for square in range(squares):
            columns = _transposed(builder, rows[square * PIECE : (square + 1) * PIECE])
            for column, address in zip(columns, addresses[square::squares], strict=True):
                builder.store(column, address, align=1)

    return emits(types.none(array, types.intp), emit)


@intrinsic
def mask_at(_: Any, address: Any, like: Any, offset: Any) -> Any:
    """Point `offset` slots into a mask. If `like` is an int64, it is packed, and the result counts bits."""

    def emit(builder: Any, address: Any, _: Any, offset: Any) -> Any:
        if like == types.int64:
            return builder.add(builder.shl(address, address.type(3)), offset)
        return builder.gep(builder.inttoptr(address, ir.IntType(8).as_pointer()), [offset])

    result = types.int64 if like == types.int64 else types.CPointer(types.uint8)
    return emits(result(types.intp, like, types.intp), emit)


def _is_packed(mask: Any) -> bool:
    return isinstance(mask.type, ir.IntType)


def _word_at(builder: Any, mask: Any, index: Any) -> tuple[Any, Any]:
    """An int32 that holds 16 bits of a packed mask from `index` on, and the place in it of the first."""
    at = builder.add(mask, index)
    word = builder.load(builder.inttoptr(builder.lshr(at, at.type(3)), I32.as_pointer()), align=1)
    return word, builder.and_(builder.trunc(at, I32), I32(7))


def _read(builder: Any, array: Any, start: Any, lanes: Any, width: int = LANES) -> Any:
    """The vector at `array[start]`, with 0 outside `lanes` unless that is None. bfloat16 becomes float32."""
    address, kind, name = _window(builder, array, start, width)
    if lanes is None:
        value = builder.load(address, align=1)
    else:
        wanted = _resized(builder, lanes, width)
        value = call(builder, f"llvm.masked.load.{name}.p0", kind, address, I32(1), wanted, kind(None))
    value = _resized(builder, value, LANES)
    if kind.element != I16:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, INTS), ints(16)), FLOATS)


def _read_mask(builder: Any, mask: Any, start: Any, lanes: Any, width: int = LANES) -> Any:
    if not _is_packed(mask):
        flags = builder.zext(_read(builder, mask, start, lanes, width), INTS)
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


@intrinsic
def load_until(_: Any, array: Any, start: Any, stop: Any) -> Any:
    """Read a vector from `array[start:stop]`, with 0 past `stop`."""

    def emit(builder: Any, array: Any, start: Any, stop: Any) -> Any:
        return _whole_or_tail(builder, start, stop, lambda lanes: _read(builder, array, start, lanes))

    return emits(vector(array, types.intp, types.intp), emit)


def _in_one_page(builder: Any, array: Any, start: Any, width: int) -> Any:
    if _is_packed(array):  # it has bytes to spare
        return cgutils.true_bit
    place = builder.and_(builder.ptrtoint(builder.gep(array, [start]), I64), I64(_PAGE - 1))
    return builder.icmp_unsigned(
        "<=", place, I64(_PAGE - width * getattr(array.type.pointee, "width", 32) // 8)
    )


def _loader(fill: float, width: int = LANES) -> Any:
    def emit(builder: Any, logits: Any, mask: Any, start: Any, stop: Any) -> Any:
        def read(lanes: Any = None) -> Any:
            legal = _read_mask(builder, mask, start, lanes, width)
            return builder.select(legal, _read(builder, logits, start, lanes, width), floats(fill))

        def wanted() -> Any:
            return _lanes_before(builder, builder.sub(stop, start))

        def read_tail(lanes: Any) -> Any:
            if lanes is None or HAS_LANE_MASKS:
                return read(lanes)
            # As in `strlen`: the rest of a page can always be read, and then ignored.
            is_safe = builder.and_(*(_in_one_page(builder, x, start, width) for x in (logits, mask)))
            return _either(
                builder,
                is_safe,
                FLOATS,
                lambda: builder.select(wanted(), read(), floats(fill)),
                lambda: read(wanted()),
            )

        return _whole_or_tail(builder, start, stop, read_tail, FLOATS, width)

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

        return _whole_or_tail(builder, start, stop, read, I64)

    return emits(types.int64(mask, types.intp, types.intp), emit)


@intrinsic
def idle_vectors(_: Any, mask: Any, start: Any) -> Any:
    """One bit for each of the 16 whole vectors from `mask[start]` on that has no legal slot."""

    def emit(builder: Any, mask: Any, start: Any) -> Any:
        if _is_packed(mask):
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
        if _is_packed(mask):
            flag = builder.and_(builder.lshr(*_word_at(builder, mask, index)), I32(1))
        else:
            flag = builder.load(builder.gep(mask, [index]))
        return builder.select(builder.icmp_unsigned("!=", flag, flag.type(0)), value, value.type(-inf))

    return emits(types.float32(logits, mask, types.intp), emit)


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to nearest, ties to even, as PyTorch does."""
    bits = builder.bitcast(value, INTS)
    half = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
    rounded = builder.lshr(builder.add(bits, half), ints(16))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), ints(0x7FC0), rounded)
    return builder.trunc(rounded, ir.VectorType(ir.IntType(16), LANES))


def _storer(width: int) -> Any:
    @intrinsic
    def store_lanes(_: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
        def emit(builder: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
            address, kind, name = _window(builder, array, start, width)
            rounded = _round_to_bfloat16(builder, value) if kind.element == I16 else value
            stored = _resized(builder, rounded, width)

            def write(lanes: Any) -> Any:
                if lanes is None:
                    builder.store(stored, address, align=1)
                else:
                    wanted, function = _resized(builder, lanes, width), f"llvm.masked.store.{name}.p0"
                    call(builder, function, ir.VoidType(), stored, address, I32(1), wanted)
                return value

            return _whole_or_tail(builder, start, stop, write, FLOATS, width)

        return emits(vector(array, types.intp, types.intp, value), emit)

    return store_lanes


# These write the lanes of a vector or a piece that fit in `array[start:stop]`.
store, store_piece = _storer(LANES), _storer(PIECE)


@intrinsic
def store_one(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the first lane of `value` to `array[index]`."""

    def emit(builder: Any, array: Any, index: Any, value: Any) -> None:
        rounded = _round_to_bfloat16(builder, value) if array.type.pointee == I16 else value
        builder.store(builder.extract_element(rounded, I32(0)), builder.gep(array, [index]))

    return emits(types.none(array, types.intp, value), emit)
