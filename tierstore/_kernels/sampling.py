"""Counts a finished call, and notes the pages of some of its ids.

This runs after pooling, so the pooling loop pays nothing for it and a failed call leaves no trace.
A bag that has the ids of the one before it is counted, but not sampled: wherever its rows lie, it
reads none from there.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import page_table_at
from tierstore._base.jit import c_function, inline, jit
from tierstore._base.raw import (
    copy_bytes,
    in_range,
    keep_rolled,
    load_i64,
    load_item,
    release_i64,
    sleep_us,
    store_item,
    store_word,
    thread_hash,
    try_claim,
    yield_cpu,
)
from tierstore._kernels.records import (
    BUFFER,
    bag_start,
    buffer_at,
    call_at,
    feature_at,
    follows_itself,
    load_index,
    store_at,
    tally_at,
)

BUFFER_PAGES = 1 << 18

_BUFFER_BYTES = BUFFER.itemsize
# A large call's ids have left the CPU cache by now, and a run costs little more than its first id.
# A fixed rate takes single ids, since it may take too few for runs to even out.
_RUN_IDS = 16
# Strides are counted in fractions of a run, so that they need not be whole.
_FRACTION_BITS = 16
_MOST_TRIES, _PAUSE_US = 200, 50


@inline
def _next_random(state: int) -> int:
    """Knuth's 64-bit linear congruential generator. Only its high bits are good."""
    return state * 6364136223846793005 + 1442695040888963407


@inline
def _has_room(buffer: Any, lookups: int) -> Any:
    # Well inside the buffer, since the number of ids that a stride will hit is random.
    return buffer.count + lookups * buffer.rate <= 0.98 * BUFFER_PAGES


@inline
def _halve(buffer: Any, pages: int) -> None:
    """Keep one of each two pages, as though the epoch had been sampled at half the rate."""
    buffer.count //= 2
    random = buffer.random
    for index in range(buffer.count):
        keep_rolled()
        random = _next_random(random)
        store_word(pages + 8 * index, load_i64(pages + 8 * (2 * index + (random < 0))))
    buffer.random = random
    buffer.rate /= 2


@inline
def _sample(call: Any, buffer: Any, pages: int, count: int, room: int, run_ids: int) -> int:
    """Append the pages of runs of ids, at a random stride, and return their new count.

    Each feature is cut into runs, and each run is as likely to be taken as any other. A fixed
    stride would lock on to one position of a bag.
    """
    page_tables = store_at(call.store, 0).page_tables
    ids, id_bytes = call.rows or call.ids, 8 if call.rows else call.id_bytes
    random, skip = buffer.random, buffer.skip
    spread = int(2 * (1 / buffer.rate - 1) * (1 << _FRACTION_BITS))
    for index in range(call.feature_count):
        feature, tally = feature_at(call.features, index), tally_at(call.tallies, index)
        table, padding = page_table_at(page_tables, feature.table), feature.padding
        rows, first_page, page_shift = table.rows, table.first_page, table.page_shift & 63
        bag, last_bag = index * call.bags, (index + 1) * call.bags
        step = call.bags if tally.unrepeated == tally.read else 1
        while bag < last_bag:
            bag += step
            if load_item(call.repeats, np.int8, bag - step):
                continue
            # The caller may have changed its arrays since they were pooled.
            first, stop = bag_start(call, bag - step), bag_start(call, bag)
            if not 0 <= first <= stop <= call.id_count:
                continue
            end = (stop - first + run_ids - 1) // run_ids << _FRACTION_BITS
            while skip < end:
                start = first + (skip >> _FRACTION_BITS) * run_ids
                run_stop = min(start + min(run_ids, room - count), stop)
                if run_stop - start == _RUN_IDS and id_bytes == 8:  # a vector loop, for most runs
                    is_whole = True
                    for at in range(_RUN_IDS):
                        row = load_item(ids, np.int64, start + at)
                        store_item(pages, np.int64, count + at, first_page + (row >> page_shift))
                        is_whole &= in_range(row, rows) & (row != padding)
                    start, count = start + _RUN_IDS * is_whole, count + _RUN_IDS * is_whole
                for position in range(start, run_stop):
                    keep_rolled()
                    row = load_index(ids, id_bytes, position)
                    store_word(pages + 8 * count, first_page + (row >> page_shift))
                    count += in_range(row, rows) & (row != padding)
                random = _next_random(random)
                skip += (1 << _FRACTION_BITS) + (spread * (random >> 49 & 0x7FFF) >> 15)
            skip -= end
    buffer.random, buffer.skip = random, skip
    return count


@inline
def _join_samples(call: Any) -> None:
    """Describe a gather of ``[batch, length]`` ids as bags, as a recording does. Mark repeats."""
    length, tally = call.sample_bags, tally_at(call.tallies, 0)
    table = page_table_at(store_at(call.store, 0).page_tables, feature_at(call.features, 0).table)
    ids, id_bytes = call.rows or call.ids, 8 if call.rows else call.id_bytes
    call.bags, call.bag_size = call.bags // length, length
    for bag in range(1, call.bags):
        is_repeat = follows_itself(call.ids, call.id_bytes, (bag - 1) * length, length)
        store_item(call.repeats, np.int8, bag, is_repeat)
        for position in range(bag * length, (bag + is_repeat) * length):
            keep_rolled()
            tally.unrepeated -= in_range(load_index(ids, id_bytes, position), table.rows)
    tally.unrepeated = max(tally.unrepeated, 0)  # the caller may have changed its ids


@functools.cache
def compiled_observe() -> Any:
    """Return `observe` as a C function."""
    return c_function(observe)


def observe(call_address: int) -> int:
    """Add a call to this thread's buffer, or to the next if that is full or in use."""
    call, lookups = call_at(call_address, 0), 0
    store = store_at(call.store, 0)
    if call.sample_bags > 1:
        _join_samples(call)
    for feature in range(call.feature_count):
        keep_rolled()
        lookups += tally_at(call.tallies, feature).unrepeated
    home = index = thread_hash() % store.buffer_count
    # Only a hint, so it needs no lock. A call that keeps its own pages needs no room.
    if not (call.kept or _has_room(buffer_at(store.buffers, home), lookups)):
        following = (home + 1) % store.buffer_count
        index = following if _has_room(buffer_at(store.buffers, following), lookups) else home
    while not try_claim(store.buffers + index * _BUFFER_BYTES):
        index = (index + 1) % store.buffer_count
        if index == home:
            yield_cpu()
    buffer, address = buffer_at(store.buffers, index), store.buffers + index * _BUFFER_BYTES
    pages = address + buffer.pages
    for feature in range(call.feature_count):
        keep_rolled()
        tally = tally_at(call.tallies, feature)
        total = tally_at(address + buffer.totals, feature_at(call.features, feature).table)
        total.read += tally.read
        total.skipped += tally.skipped
    buffer.lookups += lookups
    if call.kept:
        store_word(call.kept, _sample(call, buffer, call.kept + 8, 0, call.id_count, 1))
    elif buffer.pages and buffer.rate > 0:
        while not _has_room(buffer, lookups):
            _halve(buffer, pages)
        buffer.count = _sample(call, buffer, pages, buffer.count, BUFFER_PAGES, _RUN_IDS)
    release_i64(address, 0)
    return 0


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
