"""Brings rows into the CPU cache ahead of their being added.

Pooling is as fast as the cache and TLB misses that it keeps in flight. Two things hold that number
down: the CPU looks only some hundred instructions ahead, and it drops a prefetch that it has no
room for. So every row is asked for twice. All distances here count rows, and were measured.
"""

from collections.abc import Callable
from typing import Any

from numba.core import types

from tierstore._base.jit import inline
from tierstore._base.raw import I8, I64, emit_prefetch, load_i64, pointer, prefetch, primitive
from tierstore._base.sizes import CACHE_LINE_BYTES

SLOT_BYTES = 8
"""Rows are named by *slots*: the addresses of consecutive words, each the address of a row."""
ROWS_AHEAD = 32
_BURST_ROWS = 16
MOST_AHEAD = ROWS_AHEAD + _BURST_ROWS
"""So many slots past the last must each name a KiB of memory that can be read."""
# Of a longer row, the hardware prefetcher fetches the rest.
_MOST_FETCHED_BYTES = 1024
_STEADY_FAR, _STEADY_NEAR = 16, 4
# The slots of a wide window have left the nearest caches by the time that they are read.
_SLOTS_AHEAD = 128


def _on_each_line(emit: Callable[[Any, Any], object]) -> Any:
    """Return a primitive of ``(row, row_bytes, is_aligned)`` that emits at each line of a row.

    It is a ladder of branches, which a constant size removes. LLVM would unroll a loop into
    hundreds of instructions.
    """

    @primitive(types.void(types.int64, types.int64, types.boolean))
    def on_each_line(builder: Any, row: Any, row_bytes: Any, is_aligned: Any) -> None:
        done = builder.append_basic_block()
        emit(builder, row)
        for line in range(CACHE_LINE_BYTES, _MOST_FETCHED_BYTES, CACHE_LINE_BYTES):
            rung = builder.append_basic_block()
            builder.cbranch(builder.icmp_signed(">", row_bytes, I64(line)), rung, done)
            builder.position_at_end(rung)
            emit(builder, builder.add(row, I64(line)))
        builder.branch(done)
        builder.position_at_end(done)
        is_whole = builder.icmp_signed("<=", row_bytes, I64(_MOST_FETCHED_BYTES))
        with builder.if_then(builder.and_(is_whole, builder.not_(is_aligned))):
            emit(builder, builder.add(row, builder.sub(row_bytes, I64(1))))

    return on_each_line


def _emit_load(builder: Any, address: Any) -> None:
    builder.load_atomic(pointer(builder, address, I8), "monotonic", 1)  # atomic, so that it stays


request_row = _on_each_line(emit_prefetch)
"""Prefetch a row. Unless it is aligned, it may reach into one more line than its size suggests."""
_await_row = _on_each_line(_emit_load)
"""Unlike a prefetch, a load is never dropped."""


@inline
def are_aligned(row_bytes: int) -> bool:
    """Return whether rows of this size, in frames, each lie on as few cache lines as they can."""
    return row_bytes % CACHE_LINE_BYTES == 0 or row_bytes & (row_bytes - 1) == 0


@inline
def fetch_steadily(slot: int, row_bytes: int, is_aligned: bool) -> None:
    """Look ahead from one row of a loop that has few instructions for each cache line."""
    prefetch(slot + _SLOTS_AHEAD * SLOT_BYTES)
    request_row(load_i64(slot + _STEADY_FAR * SLOT_BYTES), row_bytes, is_aligned)
    request_row(load_i64(slot + _STEADY_NEAR * SLOT_BYTES), row_bytes, is_aligned)


@inline
def fetch_in_bursts(slot: int, row_bytes: int, is_aligned: bool) -> None:
    """Look ahead from one row of a loop that decodes, and so would overlap few misses.

    Every so many rows, a short loop waits for the next ones together, and asks for later ones.
    """
    if slot % (_BURST_ROWS * SLOT_BYTES) == 0:
        for line in range(0, _BURST_ROWS * SLOT_BYTES, CACHE_LINE_BYTES):
            prefetch(slot + _SLOTS_AHEAD * SLOT_BYTES + line)
        for coming in range(slot, slot + _BURST_ROWS * SLOT_BYTES, SLOT_BYTES):
            request_row(load_i64(coming + ROWS_AHEAD * SLOT_BYTES), row_bytes, is_aligned)
            _await_row(load_i64(coming), row_bytes, is_aligned)
    request_row(load_i64(slot + ROWS_AHEAD * SLOT_BYTES), row_bytes, is_aligned)
