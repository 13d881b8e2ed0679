"""The vector primitives of the pooling loop: clear, add, keep the maximum, and write a bag.

They work on 16 floats at a time, which LLVM makes one AVX-512 register or four of NEON or SSE2, or
on 8 under AVX2. Each column is summed in the order of the ids, so the width changes no result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from tierstore._base.raw import F32, I32, I64, primitive
from tierstore._kernels.decoders import (
    DECODERS,
    constant,
    has_feature,
    multiply_add,
    splat,
    vector_pointer,
)

_IS_AVX2 = has_feature("avx2") and not has_feature("avx512f")
LANES = 8 if _IS_AVX2 else 16
ANY_DIM = 0
# Past this an accumulator would mostly be spilled, and the unrolled loop only grows.
_MAX_REGISTER_DIM = 256
_REGISTER_DIM_STEP = 16

Update = Callable[[Any, int, Any], Any]
"""Emits the new value of some columns from ``(column, lanes, old value)``."""


class Primitives(NamedTuple):
    """For one row format and width. ``out`` is the address of the bag's result."""

    clear: Any
    """``(out, dim) -> accumulator``"""
    add: Any
    """``(accumulator, out, dim, row, weight) -> accumulator``"""
    take: Any
    """``(accumulator, out, dim, row) -> accumulator``, which then holds that very row."""
    keep_maximum: Any
    """As `take`, but only in the columns where the row is greater."""
    divide: Any
    """``(accumulator, out, dim, divisor) -> accumulator``"""
    write: Any
    """``(accumulator, out)``"""
    stream: Any
    """As `write`, past the CPU cache. ``out`` must start a cache line, and a fence must follow."""


def register_dim(dim: int) -> int:
    """Return `dim` if it gets a loop of its own, with the sum in registers, else `ANY_DIM`."""
    return dim if dim % _REGISTER_DIM_STEP == 0 and dim <= _MAX_REGISTER_DIM else ANY_DIM


class _Accumulator(types.Type):
    """Numba's name for some vectors that stay in registers."""

    def __init__(self, vectors: int) -> None:
        self.llvm = ir.ArrayType(ir.VectorType(F32, LANES), vectors)
        super().__init__(name=f"Accumulator({vectors})")


@register_model(_Accumulator)
class _AccumulatorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, accumulator: _Accumulator) -> None:
        super().__init__(manager, accumulator, accumulator.llvm)


def _settle(builder: Any, value: Any) -> Any:
    """Have `value` worked out before anything more is loaded, by way of empty assembly."""
    kind = ir.FunctionType(value.type, [value.type])
    return builder.asm(kind, "", "=x,0,~{memory}", [value], side_effect=True)


def _update_registers(
    builder: Any, accumulator: Any, update: Update, *, in_order: bool = False
) -> Any:
    for index in range(accumulator.type.count):
        value = update(I64(index * LANES), LANES, builder.extract_value(accumulator, index))
        value = _settle(builder, value) if in_order else value
        accumulator = builder.insert_value(accumulator, value, index)
    return accumulator


def _update_memory(builder: Any, out: Any, dim: Any, update: Update) -> None:
    start = I64(0)
    for lanes in (LANES, 4, 1):  # narrower steps finish the row without reading past it
        stop = builder.and_(dim, I64(-lanes))
        with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (column, _):
            place = vector_pointer(builder, out, column, F32, lanes)
            builder.store(update(column, lanes, builder.load(place, align=4)), place, align=4)
        start = stop


def primitives(dtype: str, fixed_dim: int) -> Primitives:
    """Return the primitives. With `ANY_DIM` the accumulator is empty and ``out`` holds the sum."""
    kind, word = _Accumulator(fixed_dim // LANES), types.int64

    def decoder(builder: Any, row: Any, dim: Any) -> Any:
        return DECODERS[dtype](builder, row, I64(fixed_dim) if fixed_dim else dim)

    def apply(builder: Any, accumulator: Any, out: Any, dim: Any, update: Update) -> Any:
        if fixed_dim:
            # Left alone, LLVM decodes a whole row before it adds any, and AVX2 must spill it.
            return _update_registers(builder, accumulator, update, in_order=_IS_AVX2)
        _update_memory(builder, out, dim, update)
        return accumulator

    @primitive(kind(word, word))
    def clear(builder: Any, out: Any, dim: Any) -> Any:
        empty = ir.Constant(kind.llvm, None)
        return apply(builder, empty, out, dim, lambda _, lanes, old: constant(F32, lanes, 0.0))

    @primitive(kind(kind, word, word, word, types.float32))
    def add(builder: Any, accumulator: Any, out: Any, dim: Any, row: Any, weight: Any) -> Any:
        decode = decoder(builder, row, dim)

        def update(column: Any, lanes: int, old: Any) -> Any:
            return multiply_add(builder, decode(column, lanes), splat(builder, weight, lanes), old)

        return apply(builder, accumulator, out, dim, update)

    @primitive(kind(kind, word, word, word))
    def take(builder: Any, accumulator: Any, out: Any, dim: Any, row: Any) -> Any:
        decode = decoder(builder, row, dim)
        return apply(builder, accumulator, out, dim, lambda column, lanes, _: decode(column, lanes))

    @primitive(kind(kind, word, word, word))
    def keep_maximum(builder: Any, accumulator: Any, out: Any, dim: Any, row: Any) -> Any:
        decode = decoder(builder, row, dim)

        def update(column: Any, lanes: int, old: Any) -> Any:
            # As in torch, a NaN that is not in the first row never wins.
            value = decode(column, lanes)
            if not fixed_dim:  # no instruction; without it LLVM makes a slow masked store of this
                builder.fence("seq_cst", "singlethread")
            return builder.select(builder.fcmp_ordered(">", value, old), value, old)

        return apply(builder, accumulator, out, dim, update)

    @primitive(kind(kind, word, word, types.float32))
    def divide(builder: Any, accumulator: Any, out: Any, dim: Any, divisor: Any) -> Any:
        def update(column: Any, lanes: int, old: Any) -> Any:
            return builder.fdiv(old, splat(builder, divisor, lanes))

        return apply(builder, accumulator, out, dim, update)

    def writer(*, streams: bool) -> Any:
        @primitive(types.void(kind, word))
        def write(builder: Any, accumulator: Any, out: Any) -> None:
            def update(column: Any, lanes: int, value: Any) -> Any:
                place = vector_pointer(builder, out, column, F32, lanes)
                store = builder.store(value, place, align=4 * lanes if streams else 4)
                if streams:
                    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                return value

            _update_registers(builder, accumulator, update)

        return write

    return Primitives(
        clear, add, take, keep_maximum, divide, writer(streams=False), writer(streams=True)
    )
