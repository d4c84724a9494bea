"""Reading and writing vectors through raw pointers. A `uint16` pointer holds bfloat16."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vector import FLOATS, I16, I32, INTS, LANE, LANES, PIECE, broadcast, call, emits, ints, shuffle, vector


@intrinsic
def pointer(_: Any, address: Any, like: Any, offset: Any) -> Any:
    """Point `offset` elements past `address`, in an array of elements of the type of `like`."""
    element = getattr(like, "instance_type", like)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.inttoptr(args[0], context.get_value_type(signature.return_type))
        return builder.gep(first, [args[2]])

    return types.CPointer(element)(types.intp, like, types.intp), emit


def is_packed(mask: Any) -> bool:
    """A packed mask is addressed by an integer that counts bits, and all else by a pointer."""
    return isinstance(mask.type, ir.IntType)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for `array[index]` in the L2 cache. It is harmless out of bounds."""

    def emit(builder: Any, array: Any, index: Any) -> None:
        if is_packed(array):  # small enough for the hardware to keep up
            return
        address = builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return emits(types.none(array, types.intp), emit)


def window(builder: Any, array: Any, start: Any, width: int = LANES) -> tuple[Any, Any, str]:
    """Return the address of `width` elements at `array[start]`, their type, and its name in LLVM."""
    kind = ir.VectorType(element := array.type.pointee, width)
    address = builder.bitcast(builder.gep(array, [start]), kind.as_pointer())
    return address, kind, f"v{width}{element.intrinsic_name}"


def _resized(builder: Any, value: Any, width: int) -> Any:
    """The first `width` lanes of `value`, or all of them and then zeros."""
    return shuffle(builder, value, value.type(None), range(width))


def either(
    builder: Any, condition: Any, kind: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, (then, otherwise), strict=True):
            with branch:
                builder.store(emit(), result)
    return builder.load(result)


def lanes_before(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", LANE, broadcast(builder, builder.trunc(count, I32)))


def whole_or_tail(
    builder: Any, start: Any, stop: Any, emit: Callable[[Any], Any], kind: Any = FLOATS, width: int = LANES
) -> Any:
    """Run `emit(None)` if `width` lanes fit before `stop`, else `emit(the lanes that fit)`."""
    count = builder.sub(stop, start)
    fits = builder.icmp_signed(">=", count, count.type(width))
    return either(builder, fits, kind, lambda: emit(None), lambda: emit(lanes_before(builder, count)))


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Read a whole vector of float32."""

    def emit(builder: Any, array: Any, start: Any) -> Any:
        return builder.load(window(builder, array, start)[0], align=1)

    return emits(vector(array, types.intp), emit)


def read_vector(builder: Any, array: Any, start: Any, lanes: Any, width: int = LANES) -> Any:
    """The vector at `array[start]`, with 0 outside `lanes` unless that is None. bfloat16 becomes float32."""
    address, kind, name = window(builder, array, start, width)
    if lanes is None:
        value = builder.load(address, align=1)
    else:
        wanted = _resized(builder, lanes, width)
        value = call(builder, f"llvm.masked.load.{name}.p0", kind, address, I32(1), wanted, kind(None))
    value = _resized(builder, value, LANES)
    if kind.element != I16:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, INTS), ints(16)), FLOATS)


@intrinsic
def load_until(_: Any, array: Any, start: Any, stop: Any) -> Any:
    """Read a vector from `array[start:stop]`, with 0 past `stop`."""

    def emit(builder: Any, array: Any, start: Any, stop: Any) -> Any:
        return whole_or_tail(builder, start, stop, lambda lanes: read_vector(builder, array, start, lanes))

    return emits(vector(array, types.intp, types.intp), emit)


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
            address, kind, name = window(builder, array, start, width)
            rounded = _round_to_bfloat16(builder, value) if kind.element == I16 else value
            stored = _resized(builder, rounded, width)

            def write(lanes: Any) -> Any:
                if lanes is None:
                    builder.store(stored, address, align=1)
                else:
                    wanted, function = _resized(builder, lanes, width), f"llvm.masked.store.{name}.p0"
                    call(builder, function, ir.VoidType(), stored, address, I32(1), wanted)
                return value

            return whole_or_tail(builder, start, stop, write, FLOATS, width)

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
