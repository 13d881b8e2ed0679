"""The vector primitives of the pooling loop: clear, add, keep the maximum, and write a bag.

One loop serves a range of dimensions. A row's last vector ends where the row does, and so may
overlap the one before: a column that both hold gets the same bits in each. That needs no masks,
which most CPUs lack for bytes. Vectors that a dimension does not need are branched over.

Each column is summed in the order of the ids, so the width of a vector changes no result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from tierstore._base.formats import FORMATS
from tierstore._base.raw import F32, I32, I64, emit_prefetch, primitive
from tierstore._base.shapes import MAX_DIM
from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div
from tierstore._kernels.decoders import (
    DECODERS,
    constant,
    has_feature,
    multiply_add,
    splat,
    vector_pointer,
)

_IS_AVX2 = has_feature("avx2") and not has_feature("avx512f")
# LLVM makes 16 floats one AVX-512 register, or four of NEON or SSE2.
_LANES = 8 if _IS_AVX2 else 16
# More would be spilled. Columns past these are summed in the result, which the L1 cache holds.
_REGISTER_COLUMNS = 256
# Whole cache lines of every format, or half a one of int4.
_UNROLLED_COLUMNS = 64

Update = Callable[[Any, Any], Any]
"""Emits the new value of a vector from its first column and its old value."""


class Width(NamedTuple):
    """The dimensions that share a compiled loop, and the floats in each of its vectors."""

    least: int
    most: int
    lanes: int


# The commonest dimensions gain a few percent from loops with no branch over a vector.
WIDTHS = (
    Width(1, 7, 1),
    Width(8, 32, 8),
    Width(33, 63, _LANES),
    Width(64, 64, _LANES),
    Width(65, 127, _LANES),
    Width(128, 128, _LANES),
    Width(129, MAX_DIM, _LANES),
)


class Primitives(NamedTuple):
    """For one row format and width. ``out`` is the address of the bag's result.

    Those that read a row prefetch, as they go, all but the first line of the row at ``later``.
    """

    clear: Any
    """``(out, dim) -> accumulator``"""
    resume: Any
    """``(out, dim) -> accumulator``, as it was before `write`."""
    add: Any
    """``(accumulator, out, dim, row, later, weight) -> accumulator``"""
    take: Any
    """``(accumulator, out, dim, row, later) -> accumulator``, which then holds that very row."""
    keep_maximum: Any
    """As `take`, but only in the columns where the row is greater."""
    divide: Any
    """``(accumulator, out, dim, divisor) -> accumulator``"""
    write: Any
    """``(accumulator, out, dim)``"""
    stream: Any
    """As `write`, past the CPU cache. The bag must be whole cache lines, and a fence follow."""


def width_of(dim: int) -> Width:
    """Return the width that serves a dimension."""
    return next(width for width in WIDTHS if dim <= width.most)


class _Accumulator(types.Type):
    """Numba's name for some vectors that stay in registers. The last holds the end of the row."""

    def __init__(self, width: Width) -> None:
        vectors = min(ceil_div(width.most, width.lanes), _REGISTER_COLUMNS // width.lanes + 1)
        self.llvm = ir.ArrayType(ir.VectorType(F32, width.lanes), vectors)
        super().__init__(name=f"Accumulator({vectors}x{width.lanes})")


@register_model(_Accumulator)
class _AccumulatorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, accumulator: _Accumulator) -> None:
        super().__init__(manager, accumulator, accumulator.llvm)


def _settle(builder: Any, value: Any) -> Any:
    """Have `value` worked out before anything more is loaded, by way of empty assembly."""
    kind = ir.FunctionType(value.type, [value.type])
    return builder.asm(kind, "", "=x,0,~{memory}", [value], side_effect=True)


def _update_vectors(
    builder: Any,
    width: Width,
    accumulator: Any,
    dim: Any,
    update: Update,
    out: Any = None,
    reach: Callable[[Any, int], None] = lambda start, step: None,
) -> Any:
    """Update each vector that `dim` needs. With `out`, those that are kept there too.

    `reach` is told the column of each but the last, as a multiple of 64 and a constant to add.
    """
    lanes, last = width.lanes, accumulator.type.count - 1
    vectors = cgutils.alloca_once(builder, accumulator.type)
    builder.store(accumulator, vectors)

    def update_register(index: int, column: Any) -> None:
        place = builder.gep(vectors, [I32(0), I32(index)])
        value = update(column, builder.load(place))
        # Left alone, LLVM decodes a whole row before it adds any, and AVX2 must spill it.
        builder.store(_settle(builder, value) if _IS_AVX2 and last >= 8 else value, place)

    last_column, rest_done = builder.sub(dim, I64(lanes)), builder.append_basic_block()

    def go_on_if_needed(column: Any) -> None:
        needed = builder.append_basic_block()
        is_needed = builder.icmp_signed(">", last_column, column)
        builder.cbranch(is_needed, needed, rest_done).set_weights([9, 1])
        builder.position_at_end(needed)

    for index in range(last):
        if (index + 1) * lanes >= width.least:
            go_on_if_needed(I64(index * lanes))
        reach(I64(0), index * lanes)
        update_register(index, I64(index * lanes))
    if out is not None and width.most > _REGISTER_COLUMNS:
        start = I64(_REGISTER_COLUMNS)
        steps = range(0, _UNROLLED_COLUMNS, lanes)
        with cgutils.for_range_slice(builder, start, dim, I64(_UNROLLED_COLUMNS)) as (first, _):
            for step in steps:
                column = builder.add(first, I64(step))
                go_on_if_needed(column)
                reach(first, step)
                place = vector_pointer(builder, out, column, F32, lanes)
                builder.store(update(column, builder.load(place, align=4)), place, align=4)
    builder.branch(rest_done)
    builder.position_at_end(rest_done)
    update_register(last, last_column)
    return builder.load(vectors)


def primitives(dtype: str, width: Width) -> Primitives:
    """Return the primitives for rows of a format and a width."""
    kind, word, lanes = _Accumulator(width), types.int64, width.lanes
    trailer_bytes = FORMATS[dtype].row_bytes(0)
    value_bits = FORMATS[dtype].row_bytes(8) - trailer_bytes

    def with_row(combine: Callable[..., Any], *more: Any) -> Any:
        """Return the primitive that makes each vector ``combine(builder, row's, old, *more)``."""

        @primitive(kind(kind, word, word, word, word, *more))
        def apply(
            builder: Any, accumulator: Any, out: Any, dim: Any, row: Any, later: Any, *more: Any
        ) -> Any:
            decode = DECODERS[dtype](builder, row, dim)

            def update(column: Any, old: Any) -> Any:
                return combine(builder, decode(column, lanes), old, *more)

            def request(column: Any, more_bytes: int) -> None:
                offset = builder.lshr(builder.mul(column, I64(value_bits)), I64(3))
                line = builder.add(builder.add(later, offset), I64(more_bytes))
                emit_prefetch(builder, line, cache_level=2)

            def reach(start: Any, step: int) -> None:
                is_first_line = isinstance(start, ir.Constant) and step == 0
                if step * value_bits % (8 * CACHE_LINE_BYTES) == 0 and not is_first_line:
                    request(start, step * value_bits // 8)

            accumulator = _update_vectors(builder, width, accumulator, dim, update, out, reach)
            # The last vector and what follows it may lie on two more lines.
            if FORMATS[dtype].row_bytes(width.most) > CACHE_LINE_BYTES:
                request(builder.sub(dim, I64(lanes)), 0)
            request(builder.add(dim, I64(int(value_bits == 4))), trailer_bytes - 1)
            return accumulator

        return apply

    def add(builder: Any, value: Any, old: Any, weight: Any) -> Any:
        return multiply_add(builder, value, splat(builder, weight, lanes), old)

    def keep_maximum(builder: Any, value: Any, old: Any) -> Any:
        if width.most > _REGISTER_COLUMNS:
            # No instruction; without it LLVM makes a slow masked store of what follows.
            builder.fence("seq_cst", "singlethread")
        # As in torch, a NaN that is not in the first row never wins.
        return builder.select(builder.fcmp_ordered(">", value, old), value, old)

    @primitive(kind(word, word))
    def clear(builder: Any, out: Any, dim: Any) -> Any:
        empty, zeros = ir.Constant(kind.llvm, None), constant(F32, lanes, 0.0)
        return _update_vectors(builder, width, empty, dim, lambda column, old: zeros, out)

    @primitive(kind(word, word))
    def resume(builder: Any, out: Any, dim: Any) -> Any:
        def update(column: Any, old: Any) -> Any:
            return builder.load(vector_pointer(builder, out, column, F32, lanes), align=4)

        return _update_vectors(builder, width, ir.Constant(kind.llvm, None), dim, update)

    @primitive(kind(kind, word, word, types.float32))
    def divide(builder: Any, accumulator: Any, out: Any, dim: Any, divisor: Any) -> Any:
        def update(column: Any, old: Any) -> Any:
            return builder.fdiv(old, splat(builder, divisor, lanes))

        return _update_vectors(builder, width, accumulator, dim, update, out)

    def writer(*, streams: bool) -> Any:
        @primitive(types.void(kind, word, word))
        def write(builder: Any, accumulator: Any, out: Any, dim: Any) -> None:
            def update(column: Any, value: Any) -> Any:
                place = vector_pointer(builder, out, column, F32, lanes)
                store = builder.store(value, place, align=4 * lanes if streams else 4)
                if streams:
                    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                return value

            _update_vectors(builder, width, accumulator, dim, update)

        return write

    return Primitives(
        clear=clear,
        resume=resume,
        add=with_row(add, types.float32),
        take=with_row(lambda builder, value, old: value),
        keep_maximum=with_row(keep_maximum),
        divide=divide,
        write=writer(streams=False),
        stream=writer(streams=True),
    )
