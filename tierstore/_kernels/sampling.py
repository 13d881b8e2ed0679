"""Counts a finished call, and notes the pages of some of its ids.

This runs after pooling, so the pooling loop pays nothing for it and a failed call leaves no trace.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from tierstore._base.entries import page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    copy_bytes,
    load_i64,
    pointer,
    primitive,
    release_i64,
    sleep_us,
    store_word,
    thread_hash,
    try_claim,
    yield_cpu,
)
from tierstore._kernels.decoders import constant, splat
from tierstore._kernels.locating import BLOCK_IDS, load_ids
from tierstore._kernels.records import (
    BUFFER,
    bag_start,
    buffer_at,
    feature_at,
    in_range,
    load_index,
    store_at,
    tally_at,
)

BUFFER_PAGES = 1 << 18

_BUFFER_BYTES = BUFFER.itemsize
# A large call's ids have left the CPU cache by now, and a run costs little more than its first id.
# A fixed rate takes single ids, since it may take too few for runs to even out.
_RUN_IDS = BLOCK_IDS
# Strides are counted in fractions of a run, so that they need not be whole.
_FRACTION_BITS = 16
_MOST_TRIES, _PAUSE_US = 200, 50


@inline
def _next_random(state: int) -> int:
    """Knuth's 64-bit linear congruential generator. Only its high bits are good."""
    return state * 6364136223846793005 + 1442695040888963407


@inline
def _has_room(buffer: Any, call: Any) -> Any:
    # Well inside the buffer, since the number of ids that a stride will hit is random.
    return buffer.count + call.id_count * buffer.rate <= 0.98 * BUFFER_PAGES


@inline
def _halve(buffer: Any, pages: int) -> None:
    """Keep one of each two pages, as though the epoch had been sampled at half the rate."""
    buffer.count //= 2
    random = buffer.random
    for index in range(buffer.count):
        random = _next_random(random)
        store_word(pages + 8 * index, load_i64(pages + 8 * (2 * index + (random < 0))))
    buffer.random = random
    buffer.rate /= 2


@primitive(types.boolean(*[types.int64] * 8))
def _note_block(
    builder: Any, ids: Any, id_bytes: Any, position: Any, target: Any, *table: Any
) -> Any:
    """Write the pages of a block of ids at `target`, and return whether every id has a row."""
    rows, padding, first_page, page_shift = (splat(builder, value, BLOCK_IDS) for value in table)
    block = load_ids(builder, ids, id_bytes, position, constant(ir.IntType(1), BLOCK_IDS, 1))
    pages = builder.add(first_page, builder.lshr(block, page_shift))
    builder.store(pages, pointer(builder, target, pages.type), align=4)
    has_row = builder.and_(
        builder.icmp_unsigned("<", block, rows), builder.icmp_signed("!=", block, padding)
    )
    lanes = builder.bitcast(has_row, ir.IntType(BLOCK_IDS))
    return builder.icmp_signed("==", lanes, lanes.type(-1))


@inline
def _sample(call: Any, buffer: Any, pages: int, count: int, room: int, run_ids: int) -> int:
    """Append the pages of runs of ids, at a random stride, and return their new count.

    Each feature is cut into runs, and each run is as likely to be taken as any other. A fixed
    stride would lock on to one position of a bag.
    """
    page_tables = store_at(call.store, 0).page_tables
    ids, id_bytes, random, skip = call.ids, call.id_bytes, buffer.random, buffer.skip
    spread = int(2 * (1 / buffer.rate - 1) * (1 << _FRACTION_BITS))
    for feature_index in range(call.feature_count):
        # The caller may have changed its arrays since they were pooled, so all is checked again.
        first = bag_start(call, feature_index * call.bags)
        stop = bag_start(call, (feature_index + 1) * call.bags)
        if not 0 <= first <= stop <= call.id_count:
            break
        feature = feature_at(call.features, feature_index)
        table, padding = page_table_at(page_tables, feature.table), feature.padding
        rows, first_page, page_shift = table.rows, table.first_page, table.page_shift & 63
        end = (stop - first + run_ids - 1) // run_ids << _FRACTION_BITS
        while skip < end:
            start = first + (skip >> _FRACTION_BITS) * run_ids
            run_stop = min(start + run_ids, stop)
            if min(run_stop - start, room - count) >= BLOCK_IDS and _note_block(
                ids, id_bytes, start, pages + 8 * count, rows, padding, first_page, page_shift
            ):
                start, count = start + BLOCK_IDS, count + BLOCK_IDS
            for position in range(start, run_stop):
                row_id = load_index(ids, id_bytes, position)
                if in_range(row_id, rows) and row_id != padding and count < room:
                    store_word(pages + 8 * count, first_page + (row_id >> page_shift))
                    count += 1
            random = _next_random(random)
            skip += (1 << _FRACTION_BITS) + (spread * (random >> 49 & 0x7FFF) >> 15)
        skip -= end
    buffer.random, buffer.skip = random, skip
    return count


@inline
def observe(call: Any) -> None:
    """Add a call to this thread's buffer, or to the next if that is full or in use."""
    store = store_at(call.store, 0)
    home = index = thread_hash() % store.buffer_count
    # Only a hint, so it needs no lock. A call that keeps its own pages needs no room.
    if not (call.kept or _has_room(buffer_at(store.buffers, home), call)):
        following = (home + 1) % store.buffer_count
        index = following if _has_room(buffer_at(store.buffers, following), call) else home
    while not try_claim(store.buffers + index * _BUFFER_BYTES):
        index = (index + 1) % store.buffer_count
        if index == home:
            yield_cpu()
    buffer, address = buffer_at(store.buffers, index), store.buffers + index * _BUFFER_BYTES
    pages = address + buffer.pages
    for feature_index in range(call.feature_count):
        tally = tally_at(call.tallies, feature_index)
        total = tally_at(address + buffer.totals, feature_at(call.features, feature_index).table)
        total.read += tally.read
        total.skipped += tally.skipped
        buffer.lookups += tally.read
    if call.kept:
        call.kept_count = _sample(call, buffer, call.kept, 0, call.id_count, 1)
    elif buffer.pages and buffer.rate > 0:
        while not _has_room(buffer, call):
            _halve(buffer, pages)
        buffer.count = _sample(call, buffer, pages, buffer.count, BUFFER_PAGES, _RUN_IDS)
    release_i64(address, 0)


@jit
def drain_buffer(address: int, pages: NDArray[np.int64], next_rate: float) -> Any:
    """Empty a buffer into `pages`. Returns their number, the buffer's lookups, and its rate.

    A buffer that stays locked is passed over: its process may be stopped or dead.
    """
    tries = 0
    while not try_claim(address):
        tries += 1
        if tries == _MOST_TRIES:
            return 0, 0, 0.0
        sleep_us(_PAUSE_US)
    buffer = buffer_at(address, 0)
    drained = buffer.count, buffer.lookups, buffer.rate
    copy_bytes(pages.ctypes.data, address + buffer.pages, 8 * buffer.count)
    buffer.count = buffer.lookups = 0
    if next_rate != buffer.rate:
        buffer.skip = int(buffer.skip * min(buffer.rate / next_rate, 1))
        buffer.rate = next_rate
    release_i64(address, 0)
    return drained
