"""Finds rows, and brings them into the CPU cache, ahead of their being added.

Pooling is as fast as the cache and TLB misses that it keeps in flight. So for each row that it
adds, the loop takes one step for each of three later ids, across bag boundaries:

- 64 ids ahead, it asks for the page-table entry.
- 32 ahead, it checks the id, reads the entry, puts the row's address in a *ring* on the stack, and
  asks for the row's first cache line, which starts the TLB miss.
- 16 ahead, it asks for the rest of the row.

Only the ring is relied on after an id is checked, since the caller may be changing its array.
All requests are for the L2 cache: measured, Zen 4 gains half by that, and Skylake loses nothing.
"""

from typing import Any, NamedTuple

from numba.core import types

from tierstore._base.entries import IN_PLACE, load_entry, origin_of, page_table_at
from tierstore._base.jit import inline
from tierstore._base.raw import (
    I64,
    emit_prefetch,
    load_i32,
    load_i64,
    prefetch,
    prefetch_to_l2,
    primitive,
    rarely,
    stack_words,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.records import in_range, store_at

ENTRIES_AHEAD, ROWS_AHEAD, REST_AHEAD = 64, 32, 16
# The hardware prefetcher loses track of the ids among the rows.
_IDS_AHEAD = 192
# Of a longer row, the hardware prefetcher fetches the rest.
_MOST_FETCHED_BYTES = 1024
_SKIPPED = 8 * ROWS_AHEAD

new_ring = stack_words(ROWS_AHEAD + 1)
"""Returns room on its caller's stack for the ring and, after it, the count of skipped ids.

An id that has no row gets the ring's own address, which unlike 0 costs nothing to prefetch.
"""


class Ahead(NamedTuple):
    """What the steps need of a feature and its table, as values that can stay in registers."""

    ring: int
    ids: int
    id_bytes: int
    stop: int
    """The position after the last id."""
    rows: int
    padding: int
    row_bytes: int
    last_byte: int
    located: int
    """Where the address of the row at position 0 would be, if they were located beforehand."""
    entries: int
    """Or 0, if the rows are located, or lie in order from `source`."""
    entry_bytes: int
    page_shift: int
    page_bytes: int
    base: int
    source: int
    is_usual: bool
    """Whether every row is in a frame, and found through an entry of 4 bytes."""


@primitive(types.void(types.int64, types.int64, types.int64))
def request_rest(builder: Any, row: Any, row_bytes: Any, last_byte: Any) -> None:
    """Prefetch all of a row but its first cache line.

    It is a ladder of branches, most of which the bounds on a loop's dimension remove. LLVM would
    unroll a loop into hundreds of instructions.
    """
    done = builder.append_basic_block()
    for line in range(CACHE_LINE_BYTES, _MOST_FETCHED_BYTES, CACHE_LINE_BYTES):
        rung = builder.append_basic_block()
        is_inside = builder.icmp_signed(">", row_bytes, I64(line))
        builder.cbranch(is_inside, rung, done).set_weights([9, 1])
        builder.position_at_end(rung)
        emit_prefetch(builder, builder.add(row, I64(line)), 2)
    builder.branch(done)
    builder.position_at_end(done)
    with builder.if_then(builder.icmp_signed("!=", last_byte, I64(0))):
        emit_prefetch(builder, builder.add(row, last_byte), 2)


@primitive(types.int64(types.boolean, types.int64, types.int64))
def _either(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose without a branch, where the CPU could not predict one."""
    chosen = builder.select(condition, if_true, if_false)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@inline
def last_byte(row_bytes: int, origin: int) -> int:
    """Return the offset of a row's last byte if that may need a prefetch of its own, or 0.

    It does where rows, laid from `origin` on, can reach into one more line than their size says.
    """
    is_even = row_bytes % CACHE_LINE_BYTES == 0 or row_bytes & (row_bytes - 1) == 0
    is_aligned = is_even and origin % CACHE_LINE_BYTES == 0
    return 0 if is_aligned or row_bytes > _MOST_FETCHED_BYTES else row_bytes - 1


@inline
def new_ahead(ring: int, call: Any, feature: Any, row_bytes: int, stop: int, located: int) -> Ahead:
    """Return what the steps need to go through a feature's ids, up to `stop`."""
    store_word(ring + _SKIPPED, 0)
    page_tables = store_at(call.store, 0).page_tables
    table, origin = page_table_at(page_tables, feature.table), origin_of(page_tables, feature.table)
    entries, source = 0 if origin or located else table.entries, origin or table.source
    return Ahead(
        ring,
        call.ids,
        call.id_bytes,
        stop,
        table.rows,
        feature.padding,
        row_bytes,
        last_byte(row_bytes, 1 if located else source),
        located,
        entries,
        table.entry_bytes,
        table.page_shift & 63,
        table.page_bytes,
        table.base,
        source,
        entries != 0 and source == 0 and table.entry_bytes == 4,
    )


@inline
def begin(ahead: Ahead, first: int) -> None:
    """Take the steps that `next_row` would have taken before it came to position `first`."""
    stop = ahead.stop
    for position in range(first, min(first + ENTRIES_AHEAD, stop)):
        _request_entry(ahead, position)
    for position in range(first, min(first + ROWS_AHEAD, stop)):
        _request_start(ahead, position)
    for position in range(first, min(first + REST_AHEAD, stop)):
        request_rest(load_i64(_slot(ahead, position)), ahead.row_bytes, ahead.last_byte)


@inline
def next_row(ahead: Ahead, position: int) -> int:
    """Return the address of the row at `position`, or the ring's if there is none, and go on."""
    row, left = load_i64(_slot(ahead, position)), ahead.stop - position
    if not rarely(left <= REST_AHEAD):
        if not rarely(left <= ROWS_AHEAD):
            if not rarely(left <= ENTRIES_AHEAD):
                _request_entry(ahead, position + ENTRIES_AHEAD)
            _request_start(ahead, position + ROWS_AHEAD)
        coming = load_i64(_slot(ahead, position + REST_AHEAD))
        request_rest(coming, ahead.row_bytes, ahead.last_byte)
    return row


@inline
def locate_all(ahead: Ahead, first: int, addresses: int) -> None:
    """Write out where the row of each id from `first` on is, or 0, and fetch no row."""
    for position in range(first, min(first + ENTRIES_AHEAD, ahead.stop)):
        _request_entry(ahead, position)
    for position in range(first, ahead.stop):
        if position + ENTRIES_AHEAD < ahead.stop:
            _request_entry(ahead, position + ENTRIES_AHEAD)
        row = _locate(ahead, position)
        store_word(addresses + 8 * (position - first), 0 if row == ahead.ring else row)


@inline
def skipped_ids(ahead: Ahead) -> int:
    """Return how many ids so far were out of range."""
    return load_i64(ahead.ring + _SKIPPED)


@inline
def _slot(ahead: Ahead, position: int) -> int:
    return ahead.ring + 8 * (position & (ROWS_AHEAD - 1))


@inline
def _id_at(ahead: Ahead, position: int) -> int:
    if rarely(ahead.id_bytes == 4):
        return load_i32(ahead.ids + 4 * position)
    return load_i64(ahead.ids + 8 * position)


@inline
def _request_entry(ahead: Ahead, position: int) -> None:
    prefetch(ahead.ids + (position + _IDS_AHEAD) * ahead.id_bytes)
    if not rarely(ahead.entries == 0):
        page = _id_at(ahead, position) >> ahead.page_shift
        prefetch_to_l2(ahead.entries + page * ahead.entry_bytes)


@inline
def _request_start(ahead: Ahead, position: int) -> None:
    row = _locate(ahead, position)
    store_word(_slot(ahead, position), row)
    prefetch_to_l2(row)


@inline
def _locate(ahead: Ahead, position: int) -> int:
    row_id = _id_at(ahead, position)
    if rarely(not in_range(row_id, ahead.rows)):
        store_word(ahead.ring + _SKIPPED, skipped_ids(ahead) + 1)
        return ahead.ring
    if rarely(row_id == ahead.padding):
        return ahead.ring
    page = row_id >> ahead.page_shift
    in_page = (row_id & ((1 << ahead.page_shift) - 1)) * ahead.row_bytes
    if not rarely(not ahead.is_usual):
        return ahead.base + load_entry(ahead.entries, 4, page) * ahead.page_bytes + in_page
    in_source = ahead.source + row_id * ahead.row_bytes
    if ahead.entries:
        entry = load_entry(ahead.entries, ahead.entry_bytes, page)
        in_frame = ahead.base + entry * ahead.page_bytes + in_page
        return _either(entry == IN_PLACE, in_source, in_frame)
    if ahead.located:
        return load_i64(ahead.located + 8 * position) or ahead.ring
    return in_source
