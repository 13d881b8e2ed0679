"""Brings entries and rows into the CPU cache ahead of their being added, across bag boundaries.

Pooling is as fast as the cache and TLB misses that it keeps in flight, and the fewer instructions
an id takes, the more of those there are. So the loop works on four ids at once:

- 80 ids ahead, it asks for the page-table entry.
- 32 ahead, it puts the row's address in a *queue* on the stack, and asks for the row's first cache
  line, which starts the TLB miss.
- 16 ahead, it asks for the row's other lines, one by one while it adds those of
- the row at hand.

Addresses are worked out for a block of ids at a time, and asked for one by one. All distances were
measured. Every request is for the L2 cache, by which Zen 4 gains half and Skylake loses nothing.
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from tierstore._base.jit import inline
from tierstore._base.raw import (
    I64,
    load_i64,
    pointer,
    prefetch,
    prefetch_to_l2,
    primitive,
    stack_words,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, KIB
from tierstore._kernels.locating import BLOCK_IDS, Locator, guess_entries, locate_block

ENTRIES_AHEAD, ROWS_AHEAD, REST_AHEAD = 80, 32, 16
# The hardware prefetcher loses track of the ids among the rows.
_IDS_AHEAD = 256
# Wider rows are asked for later, or the L2 cache would not keep them until they are added.
_MOST_BYTES_AHEAD = 32 * KIB
# Of a first row, which nothing else overlaps, the hardware prefetcher fetches the rest.
_MOST_REQUESTED_BYTES = 1024

_ROW_SLOTS = BLOCK_IDS + ROWS_AHEAD
_new_block = stack_words(BLOCK_IDS)
new_queue = stack_words(_ROW_SLOTS + BLOCK_IDS)
"""Returns stack room for addresses: the block's rows, those ahead, and a block of entries.

An id that has no row gets the queue's own address, which unlike 0 costs nothing to prefetch.
"""


@primitive(types.void(types.int64))
def _drop_block(builder: Any, queue: Any) -> None:
    block = ir.VectorType(I64, BLOCK_IDS)
    blocks = pointer(builder, queue, block)
    for index in range(ROWS_AHEAD // BLOCK_IDS):
        later = builder.load(builder.gep(blocks, [I64(index + 1)]), align=8)
        builder.store(later, builder.gep(blocks, [I64(index)]), align=8)


@inline
def rest_ahead(row_bytes: int) -> int:
    """Return how many ids ahead the rest of a row is asked for."""
    if row_bytes <= _MOST_BYTES_AHEAD // REST_AHEAD:
        return REST_AHEAD
    return max(_MOST_BYTES_AHEAD // row_bytes, 1)


@inline
def request_row(row: int, row_bytes: int) -> None:
    """Prefetch each cache line of a row."""
    line, stop = row & -CACHE_LINE_BYTES, row + min(row_bytes, _MOST_REQUESTED_BYTES)
    while line < stop:
        _keep_rolled()
        prefetch_to_l2(line)
        line += CACHE_LINE_BYTES


@primitive(types.void())
def _keep_rolled(builder: Any) -> None:
    """Emit no instruction, but keep LLVM from unrolling the loop, which only adds to its size."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@inline
def request_ahead(slot: int) -> None:
    """Prefetch the entry and the first line that are due when the row in a slot is added."""
    prefetch_to_l2(load_i64(slot + 8 * _ROW_SLOTS))
    prefetch_to_l2(load_i64(slot + 8 * ROWS_AHEAD))


@inline
def _request_entries(locator: Locator, first: int, stop: int) -> None:
    """Prefetch the entries of the blocks between two positions, all at once."""
    addresses = _new_block()
    for position in range(first, min(stop, locator.stop) if locator.entries else 0, BLOCK_IDS):
        _keep_rolled()
        guess_entries(locator, position, addresses)
        for lane in range(BLOCK_IDS):
            prefetch_to_l2(load_i64(addresses + 8 * lane))


@inline
def begin(locator: Locator, queue: int, first: int) -> int:
    """Make ready for `advance` at the first position, and return the ids found out of range."""
    _request_entries(locator, first, first + ENTRIES_AHEAD)
    skipped, slots = 0, queue + 8 * BLOCK_IDS
    for ahead in range(ROWS_AHEAD):
        store_word(slots + 8 * ahead, queue)
    count = min(locator.stop - first, ROWS_AHEAD)
    for ahead in range(0, count, BLOCK_IDS):
        _keep_rolled()
        skipped += locate_block(locator, first + ahead, slots + 8 * ahead)
    whole = rest_ahead(locator.row_bytes)
    for ahead in range(count):
        request_row(load_i64(slots + 8 * ahead), locator.row_bytes if ahead < whole else 1)
    return skipped


@inline
def advance(locator: Locator, queue: int, position: int) -> int:
    """Have the queue start at the next block's position, and return the ids found out of range."""
    for line in range(0, 8 * BLOCK_IDS, CACHE_LINE_BYTES):
        prefetch(locator.ids + (position + _IDS_AHEAD) * locator.id_bytes + line)
    guess_entries(locator, position + ENTRIES_AHEAD, queue + 8 * _ROW_SLOTS)
    _drop_block(queue)
    slots = queue + 8 * ROWS_AHEAD
    if position + ROWS_AHEAD < locator.stop:
        return locate_block(locator, position + ROWS_AHEAD, slots)
    for ahead in range(BLOCK_IDS):
        store_word(slots + 8 * ahead, queue)
    return 0


@inline
def locate_all(locator: Locator, first: int, addresses: int) -> None:
    """Write out the address of each id from `first` on, in whole blocks, and fetch no row."""
    _request_entries(locator, first, first + ENTRIES_AHEAD)
    for position in range(first, locator.stop, BLOCK_IDS):
        _request_entries(locator, position + ENTRIES_AHEAD, position + ENTRIES_AHEAD + 1)
        locate_block(locator, position, addresses + 8 * (position - first))
