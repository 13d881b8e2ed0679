"""The `Fetcher` of CPUs with AVX-512, tuned on Skylake.

The fewer instructions an id takes, the more misses are in flight. So one loop works on four ids:

- 80 ids ahead, it asks for the page-table entry.
- 32 ahead, it puts the row's address in the queue, and asks for the row's first cache line, which
  starts the TLB miss.
- 16 ahead, it asks for the row's other lines, one by one while it adds those of
- the row at hand.

Addresses are worked out for a block of ids at a time, and asked for one by one.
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
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.fetching import (
    ENTRIES_AHEAD,
    Fetcher,
    keep_rolled,
    request_entries,
    request_row,
    rest_ahead,
)
from tierstore._kernels.locating import BLOCK_IDS, Locator, guess_entries, locate_block

ROWS_AHEAD, REST_AHEAD = 32, 16
# The hardware prefetcher loses track of the ids among the rows.
_IDS_AHEAD = 256
# The queue holds the block's rows and those ahead, and after them a block of entries.
_ROW_SLOTS = BLOCK_IDS + ROWS_AHEAD


@primitive(types.void(types.int64))
def _drop_block(builder: Any, queue: Any) -> None:
    block = ir.VectorType(I64, BLOCK_IDS)
    blocks = pointer(builder, queue, block)
    for index in range(ROWS_AHEAD // BLOCK_IDS):
        later = builder.load(builder.gep(blocks, [I64(index + 1)]), align=8)
        builder.store(later, builder.gep(blocks, [I64(index)]), align=8)


@inline
def _begin(locator: Locator, queue: int, first: int) -> int:
    request_entries(locator, first, first + ENTRIES_AHEAD)
    skipped, slots = 0, queue + 8 * BLOCK_IDS
    for ahead in range(ROWS_AHEAD):
        store_word(slots + 8 * ahead, queue)
    count = min(locator.stop - first, ROWS_AHEAD)
    for ahead in range(0, count, BLOCK_IDS):
        keep_rolled()
        skipped += locate_block(locator, first + ahead, slots + 8 * ahead)
    whole = rest_ahead(REST_AHEAD, locator.row_bytes)
    for ahead in range(count):
        request_row(load_i64(slots + 8 * ahead), locator.row_bytes if ahead < whole else 1)
    return skipped


@inline
def _advance(locator: Locator, queue: int, position: int, slot: int) -> tuple[int, int]:
    for line in range(0, 8 * BLOCK_IDS, CACHE_LINE_BYTES):
        prefetch(locator.ids + (position + _IDS_AHEAD) * locator.id_bytes + line)
    guess_entries(locator, position + ENTRIES_AHEAD, queue + 8 * _ROW_SLOTS)
    _drop_block(queue)
    slots = queue + 8 * ROWS_AHEAD
    if position + ROWS_AHEAD < locator.stop:
        return locate_block(locator, position + ROWS_AHEAD, slots), queue
    for ahead in range(BLOCK_IDS):
        store_word(slots + 8 * ahead, queue)
    return 0, queue


@inline
def _request_ahead(slot: int) -> None:
    prefetch_to_l2(load_i64(slot + 8 * _ROW_SLOTS))
    prefetch_to_l2(load_i64(slot + 8 * ROWS_AHEAD))


STEADY = Fetcher(
    step_ids=BLOCK_IDS,
    rest_ids=REST_AHEAD,
    new_queue=stack_words(_ROW_SLOTS + BLOCK_IDS),
    begin=_begin,
    advance=_advance,
    request_ahead=_request_ahead,
)
