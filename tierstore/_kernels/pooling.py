"""The second pass: the loop that adds up rows, given their addresses.

It is written in LLVM IR, and compiled for each row format and dimension. It checks nothing and
meets no padding: `locating.py` has seen to both. A bag is summed one *block* of columns at a time,
in registers. With each row's block, the same block of a later row is prefetched. On wide rows that
is 1.4 times as fast as reading whole rows, on Zen 3.

A row's last vector ends where the row does, and so may overlap the one before: a column that both
hold gets the same bits in each. That needs no masks, which most CPUs lack for bytes. Each column
is summed in the order of the ids, so the width of a vector changes no result.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from tierstore._base.formats import FORMATS
from tierstore._base.jit import c_function
from tierstore._base.raw import F32, I8, I32, I64, call_named, emit_prefetch, pointer, primitive
from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div
from tierstore._base.vectors import has_feature, load_vector, multiply_add, splat
from tierstore._kernels.records import MAX, MEAN, ROWS_AHEAD, STORED, TASK, WIDENED

_LANES = 16 if has_feature("avx512f") else 8
# Zen 4 (AMD alone has SSE4a) can await more lines in L2 than in L1, and gains half from that hint.
# On Zen 3 the hints are alike. On Ice Lake it costs a quarter on cached rows.
_IS_ZEN_4 = has_feature("avx512f") and has_feature("sse4a")
_CACHE_LEVEL, _LINES_AHEAD = (2, 128) if _IS_ZEN_4 else (1, 48)
# The last block of a row has up to half as many again.
_BLOCK_VECTORS = 8
# A gather reads a block of this many rows before the next, which is a fifth faster than one.
_GATHERED_ROWS = 4
# Of the first rows, which nothing else overlaps, the hardware prefetcher fetches the rest.
_FIRST_BYTES = 512


@functools.cache
def compiled_loop(dtype: str, dim: int) -> Any:
    """Return the loop as a C function, from the disk cache if it is there."""
    return c_function(pooling_loop(dtype, dim))


def pooling_loop(dtype: str, dim: int) -> Callable[[int], int]:
    """Return the source of the loop for such rows. It takes the address of a ``TASK``."""

    @primitive(types.void(types.int64))
    def run(builder: Any, task: Any) -> None:
        _Loop(builder, task, dtype, dim).emit()

    def pool(task: int) -> int:
        run(task)
        return 0

    # The name tells loops apart in the disk cache, and in a profiler.
    pool.__name__ = pool.__qualname__ = f"pool_{dtype}_{dim}"
    return pool


class _Block(NamedTuple):
    """Some columns of a row, whose vectors all fit in registers."""

    start: Any
    """The first column, as an LLVM value."""
    width: int
    lanes: int
    bits: int
    """Of a stored column."""

    @property
    def columns(self) -> list[int]:
        """Where each vector starts in the block."""
        return [*range(0, self.width - self.lanes, self.lanes), self.width - self.lanes]


class _Loop:
    """Emits the code that carries out a ``TASK``."""

    def __init__(self, builder: Any, task: Any, dtype: str, dim: int) -> None:
        self._builder, self._format, self._dim = builder, FORMATS[dtype], dim
        self._task = {name: self._word(task, I64(at)) for at, name in enumerate(TASK.names or ())}
        self._row_bytes, self._trailer_bytes = map(self._format.row_bytes, (dim, 0))
        self._bits = self._format.bits
        block_bytes = min(self._row_bytes, _BLOCK_VECTORS * _LANES * self._bits // 8)
        self._ahead = min(_LINES_AHEAD // ceil_div(block_bytes, CACHE_LINE_BYTES), ROWS_AHEAD // 2)

    def emit(self) -> None:
        """Emit it all."""
        builder, first = self._builder, self._task["first"]
        with (
            builder.if_then(self._is("is_cold", 1)),
            _for_range(builder, first, builder.add(first, I64(self._ahead))) as at,
        ):
            self._request(self._word(self._task["rows"], at), min(self._row_bytes, _FIRST_BYTES))
        # Stores that bypass the cache are twice as fast in order.
        together = builder.select(self._is("streams", 1), I64(1), I64(_GATHERED_ROWS))
        with builder.if_else(self._is("mode", STORED)) as (stored, decoded):
            with stored:
                self._each_bag(self._copy, self._row_bytes, 4 * _LANES, 8, together)
            with decoded, builder.if_else(self._is("mode", WIDENED)) as (widened, pooled):
                with widened:
                    self._each_bag(self._widen, self._dim, _LANES, self._bits, together)
                with pooled:
                    self._each_bag(self._pool, self._dim, _LANES, self._bits)

    def _each_bag(self, work: Any, width: int, lanes: int, bits: int, together: Any = None) -> None:
        """Emit ``work(block, bag, first, end, out)``, perhaps for a few bags in each block."""
        builder, task = self._builder, self._task
        lanes = min(lanes, 1 << width.bit_length() - 1)
        step = _BLOCK_VECTORS * lanes
        looped = width if width % step == 0 else max(width - step // 2 - 1, 0) // step * step

        def visit(block: _Block, bag: Any) -> None:
            with ExitStack() as loop:
                if together is not None:
                    stop = builder.add(bag, together)
                    stop = call_named(builder, "llvm.smin.i64", I64, [stop, task["bags"]])
                    bag = loop.enter_context(_for_range(builder, bag, stop))
                first = self._word(task["ends"], builder.sub(bag, I64(1)))
                first = builder.select(builder.icmp_signed("==", bag, I64(0)), task["first"], first)
                out = builder.add(task["out"], builder.mul(bag, task["out_stride"]))
                work(block, bag, first, self._word(task["ends"], bag), out)

        with _for_range(builder, I64(0), task["bags"], together) as bag:
            if looped:
                with _for_range(builder, I64(0), I64(looped), I64(step)) as start:
                    visit(_Block(start, step, lanes, bits), bag)
            if looped < width:
                visit(_Block(I64(looped), width - looped, lanes, bits), bag)

    def _pool(self, block: _Block, bag: Any, first: Any, end: Any, out: Any) -> None:
        builder, task, vector = self._builder, self._task, ir.VectorType(F32, block.lanes)
        sums = {column: cgutils.alloca_once(builder, vector) for column in block.columns}
        carried = builder.select(builder.icmp_signed("==", bag, I64(0)), task["carried"], I64(0))
        is_new, out = builder.icmp_signed("==", carried, I64(0)), self._offset(out, block, 32)

        def update(new_value: Callable[[int, Any], Any]) -> None:
            for column, place in sums.items():
                builder.store(new_value(column, builder.load(place)), place)

        def add_row(at: Any, combine: Callable[[Any, Any], Any]) -> None:
            read = self._reader(block, at)
            update(lambda column, old: combine(read(column), old))

        def keep_maximum(value: Any, old: Any) -> Any:
            # As in torch, a NaN that is not in the first row never wins.
            return builder.select(builder.fcmp_ordered(">", value, old), value, old)

        update(lambda column, old: vector(None))
        with builder.if_then(builder.not_(is_new), likely=False):
            update(lambda column, old: load_vector(builder, out, column, F32, block.lanes))
        with builder.if_else(self._is("mode", MAX), likely=False) as (maximum, total):
            with maximum:
                with builder.if_then(builder.and_(is_new, builder.icmp_signed("<", first, end))):
                    add_row(first, lambda value, old: value)
                with _for_range(builder, first, end) as at:
                    add_row(at, keep_maximum)
            with total, builder.if_else(self._is("weights", 0), likely=True) as (plain, weighted):
                with plain, _for_range(builder, first, end) as at:
                    add_row(at, builder.fadd)
                with weighted, _for_range(builder, first, end) as at:
                    weight = builder.load(builder.gep(pointer(builder, task["weights"], F32), [at]))
                    weight = splat(builder, weight, block.lanes)
                    add_row(at, lambda value, old: multiply_add(builder, value, weight, old))
        count = builder.add(builder.sub(end, first), carried)
        is_divided = builder.and_(self._is("mode", MEAN), builder.icmp_signed(">", count, I64(1)))
        with builder.if_then(is_divided):
            divisor = splat(builder, builder.sitofp(count, F32), block.lanes)
            update(lambda column, old: builder.fdiv(old, divisor))
        self._write(block, out, 4, [builder.load(place) for place in sums.values()])

    def _widen(self, block: _Block, bag: Any, first: Any, end: Any, out: Any) -> None:
        with self._if_found(first, end, out := self._offset(out, block, 32), 4 * block.width):
            self._write(block, out, 4, [*map(self._reader(block, first), block.columns)])

    def _copy(self, block: _Block, bag: Any, first: Any, end: Any, out: Any) -> None:
        with self._if_found(first, end, out := self._offset(out, block, 8), block.width):
            values = self._offset(self._fetch(block, first), block, 8)
            vectors = [
                load_vector(self._builder, values, c, I8, block.lanes) for c in block.columns
            ]
            self._write(block, out, 1, vectors)

    @contextmanager
    def _if_found(self, first: Any, end: Any, out: Any, size: int) -> Iterator[None]:
        """Emit the block for an id of a gather that has a row, and zeros for one that has none."""
        builder = self._builder
        with builder.if_else(builder.icmp_signed("<", first, end), likely=True) as (found, missing):
            with found:
                yield
            with missing:
                cgutils.memset(builder, pointer(builder, out, I8), I64(size), 0)

    def _reader(self, block: _Block, at: Any) -> Callable[[int], Any]:
        """Return what emits the floats of a vector of the row at `at`."""
        row = self._fetch(block, at)
        decode = self._format.decoder(self._builder, row, self._dim)
        values = self._offset(row, block, block.bits)
        return lambda column: decode(values, column, block.lanes)

    def _fetch(self, block: _Block, at: Any) -> Any:
        """Emit the address of the row at `at`, and prefetch the block of later ones."""
        builder, rows = self._builder, self._task["rows"]
        # A first line alone, into L2, starts the page walk and the CPU's own prefetcher without
        # filling L1's few buffers. On Ice Lake that gains a tenth, and a fifth on quantised rows.
        furthest = self._word(rows, builder.add(at, I64(ROWS_AHEAD)))
        emit_prefetch(builder, self._offset(furthest, block, block.bits), 2)
        later = self._word(rows, builder.add(at, I64(self._ahead)))
        size = ceil_div(block.width * block.bits, 8)
        if size + self._trailer_bytes >= self._row_bytes:
            self._request(later, self._row_bytes)
        else:
            self._request(self._offset(later, block, block.bits), size)
            if self._trailer_bytes:
                emit_prefetch(builder, builder.add(later, I64(self._row_bytes - 1)), _CACHE_LEVEL)
        return self._word(rows, at)

    def _request(self, first: Any, size: int) -> None:
        """Prefetch some bytes of a row. It starts at a multiple of its size."""
        straddles = self._row_bytes % CACHE_LINE_BYTES and CACHE_LINE_BYTES % self._row_bytes
        for offset in (*range(0, size, CACHE_LINE_BYTES), *([size - 1] if straddles else [])):
            emit_prefetch(self._builder, self._builder.add(first, I64(offset)), _CACHE_LEVEL)

    def _write(self, block: _Block, out: Any, item_bytes: int, vectors: list[Any]) -> None:
        """Emit the stores of a result: past the CPU cache, if the task says so and it can be."""
        builder = self._builder

        def store(*, streams: bool) -> None:
            for column, value in zip(block.columns, vectors, strict=True):
                place = pointer(builder, builder.add(out, I64(column * item_bytes)), value.type)
                stored = builder.store(value, place, block.lanes * item_bytes if streams else 1)
                if streams:
                    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

        if block.width * item_bytes % CACHE_LINE_BYTES:
            return store(streams=False)
        with builder.if_else(self._is("streams", 1)) as (streamed, cached):
            with streamed:
                store(streams=True)
            with cached:
                store(streams=False)

    def _offset(self, row: Any, block: _Block, bits: int) -> Any:
        """Emit where a block starts in a row whose columns take `bits`."""
        builder = self._builder
        return builder.add(row, builder.lshr(builder.mul(block.start, I64(bits)), I64(3)))

    def _word(self, array: Any, index: Any) -> Any:
        return self._builder.load(self._builder.gep(pointer(self._builder, array, I64), [index]))

    def _is(self, field: str, value: int) -> Any:
        return self._builder.icmp_signed("==", self._task[field], I64(value))


@contextmanager
def _for_range(builder: Any, first: Any, stop: Any, step: Any = None) -> Iterator[Any]:
    with cgutils.for_range_slice(builder, first, stop, step or I64(1)) as (index, _):
        # No instruction, but LLVM leaves the loop as it is, which compiles sooner.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        yield index
