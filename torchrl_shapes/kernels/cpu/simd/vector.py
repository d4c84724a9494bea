"""The type of a vector, and what its intrinsics share."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import models, register_model

LANES = 16
_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Without AVX-512, reading or writing only some lanes is slow, and a vector is two registers or more.
HAS_LANE_MASKS = "+avx512bw" in _FEATURES
# A piece is the first lanes of a vector. If the others are never stored, LLVM does not compute them.
PIECE = LANES if HAS_LANE_MASKS else LANES // 2

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
LANE = ir.Constant(INTS, list(range(LANES)))


class Vector(types.Type):
    pass


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = Vector("float32x16")


def floats(value: float) -> Any:
    return ir.Constant(FLOATS, [value] * LANES)


def ints(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)


def broadcast(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, ints(0))


def shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    picks = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(picks))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emits(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make the result of an `@intrinsic` from `emit(builder, *llvm_values)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)
