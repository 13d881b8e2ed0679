"""Turns a feature's ids into the addresses of their rows, a window at a time, ahead of pooling.

Each id is loaded and checked once, here, and only the window is relied on afterwards: the caller
may be changing its array. Doing this apart from adding rows keeps both loops short, and the fewer
instructions a loop has for each id, the more cache misses the CPU has in flight.

Rows that stream through the CPU cache push entries out of it. So when a feature has as many ids as
its page table has cache lines, the window is *wide*: the page table is swept, that is read in
order, and all the ids are located while it is still cached. A table whose rows lie in order needs
neither, since its entries are not read.
"""

import functools
from typing import Any

from tierstore._base.entries import IN_PLACE, load_entry, origin_of, page_table_at
from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    allocate_bytes,
    free_bytes,
    int_record,
    load_i32,
    load_i64,
    prefetch,
    rarely,
    record_reader,
    stack_words,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB
from tierstore._kernels.fetching import MOST_AHEAD, ROWS_AHEAD, SLOT_BYTES, are_aligned, request_row
from tierstore._kernels.records import NO_PADDING, feature_at, in_range, load_index, store_at

NARROW_SLOTS, WIDE_SLOTS = 1 << 11, 1 << 18
# Few, since a thread's stack may be small. More come from the heap.
STACK_SLOTS = 1 << 8
# Measured: up to here a sweep gains about 7%. Past it the gain is gone.
_MOST_SWEPT_BYTES = 4 * MIB
_ENTRIES_AHEAD = 64
# The hardware prefetcher is slow to pick up the ids again after each window.
_IDS_AHEAD_BYTES = 1536

_WINDOW = int_record(
    "page_tables table padding "
    "ids id_bytes waiting "  # the ids that are not located yet
    "slots capacity "  # an address for each id; one that has no row gets the window's own
    "skipped"  # the ids so far that were out of range
)
_WINDOW_BYTES = _WINDOW.itemsize
window_at = record_reader(_WINDOW)
new_window = stack_words(_WINDOW_BYTES // SLOT_BYTES + STACK_SLOTS + MOST_AHEAD)
"""Returns room on its caller's stack for the record and, after it, some slots."""


@functools.cache
def compiled_fill() -> Any:
    """Return `fill_window` as a C function, which all the pooling loops share."""
    return c_function(fill_window)


@inline
def _entries_bytes(table: Any) -> int:
    return (((table.rows - 1) >> table.page_shift) + 1) * table.entry_bytes


@inline
def _is_worth_sweeping(table: Any, count: int) -> bool:
    """Return whether `count` ids would read most cache lines of a page table that fits in cache."""
    most_bytes = min(count * CACHE_LINE_BYTES, _MOST_SWEPT_BYTES)
    return not table.origin and _entries_bytes(table) <= most_bytes


@inline
def open_window(address: int, call: Any, feature_index: int, position: int, stop: int) -> None:
    """Make an empty window, for some ids of a feature, in the room that `new_window` gave."""
    feature = feature_at(call.features, feature_index)
    window = window_at(address, 0)
    window.page_tables, window.table = store_at(call.store, 0).page_tables, feature.table
    window.ids, window.id_bytes = call.ids + position * call.id_bytes, call.id_bytes
    window.waiting, window.padding, window.skipped = stop - position, feature.padding, 0
    window.slots, window.capacity = address + _WINDOW_BYTES, STACK_SLOTS
    wanted = min(stop - position, WIDE_SLOTS)
    table = page_table_at(window.page_tables, feature.table)
    # A page table so small that a narrow window would sweep it stays cached anyway.
    if not _is_worth_sweeping(table, wanted) or _is_worth_sweeping(table, NARROW_SLOTS):
        wanted = min(wanted, NARROW_SLOTS)
    if wanted > STACK_SLOTS:
        slots = allocate_bytes((wanted + MOST_AHEAD) * SLOT_BYTES)
        if slots:  # otherwise those on the stack will do
            window.slots, window.capacity = slots, wanted


@inline
def close_window(address: int) -> None:
    """Give back what `open_window` allocated."""
    window = window_at(address, 0)
    if window.capacity > STACK_SLOTS:
        free_bytes(window.slots)


@inline
def _locate(address: int, table: Any, count: int, id_bytes: int, is_usual: bool) -> None:
    """Fill `count` slots. `is_usual` rules out padding, pages in place and 8-byte entries.

    Constants for the last two arguments give a loop without branches for them.
    """
    window = window_at(address, 0)
    ids, slots, padding = window.ids, window.slots, window.padding
    rows, entries, base = table.rows, table.entries, table.base
    row_bytes, page_bytes, page_shift = table.row_bytes, table.page_bytes, table.page_shift & 63
    entry_bytes, slot_mask = 4 if is_usual else table.entry_bytes, (1 << page_shift) - 1

    def id_at(at: int) -> int:
        return load_i64(ids + 8 * at) if id_bytes == 8 else load_i32(ids + 4 * at)

    def request_entry(at: int) -> None:
        prefetch(entries + (id_at(at) >> page_shift) * entry_bytes)

    def locate(at: int) -> None:
        row_id, row = id_at(at), address
        if rarely(not in_range(row_id, rows)):
            window.skipped += 1
        elif is_usual or row_id != padding:
            entry = load_entry(entries, entry_bytes, row_id >> page_shift)
            row = base + entry * page_bytes + (row_id & slot_mask) * row_bytes
            if not is_usual and entry == IN_PLACE:
                row = table.source + row_id * row_bytes
        store_word(slots + at * SLOT_BYTES, row)

    ahead = min(count, _ENTRIES_AHEAD)
    for at in range(ahead):
        request_entry(at)
    for at in range(count - ahead):
        prefetch(ids + at * id_bytes + _IDS_AHEAD_BYTES)
        request_entry(at + _ENTRIES_AHEAD)
        locate(at)
    for at in range(count - ahead, count):
        locate(at)


@inline
def _locate_in_order(address: int, table: Any, count: int, origin: int) -> None:
    """Fill `count` slots for a table whose rows lie in order."""
    window = window_at(address, 0)
    ids, id_bytes, slots, padding = window.ids, window.id_bytes, window.slots, window.padding
    rows, row_bytes = table.rows, table.row_bytes
    for at in range(count):
        prefetch(ids + at * id_bytes + _IDS_AHEAD_BYTES)
        row_id, row = load_index(ids, id_bytes, at), address
        if rarely(not in_range(row_id, rows)):
            window.skipped += 1
        elif row_id != padding:
            row = origin + row_id * row_bytes
        store_word(slots + at * SLOT_BYTES, row)


def fill_window(address: int) -> int:
    """Locate the next ids, ask for their first rows, and return the address after the last slot."""
    window = window_at(address, 0)
    table = page_table_at(window.page_tables, window.table)
    count = min(window.waiting, window.capacity)
    if window.capacity > NARROW_SLOTS and _is_worth_sweeping(table, count):
        for line in range(table.entries, table.entries + _entries_bytes(table), CACHE_LINE_BYTES):
            load_i32(line)
    origin = origin_of(window.page_tables, window.table)
    if origin:
        _locate_in_order(address, table, count, origin)
    elif window.padding != NO_PADDING or table.source or table.entry_bytes != 4:
        _locate(address, table, count, window.id_bytes, False)
    elif window.id_bytes == 8:
        _locate(address, table, count, 8, True)
    else:
        _locate(address, table, count, 4, True)
    window.ids += count * window.id_bytes
    window.waiting -= count

    first, end = window.slots, window.slots + count * SLOT_BYTES
    for ahead in range(MOST_AHEAD):
        store_word(end + ahead * SLOT_BYTES, address)
    for ahead in range(min(count, ROWS_AHEAD)):
        row = load_i64(first + ahead * SLOT_BYTES)
        request_row(row, table.row_bytes, are_aligned(table.row_bytes))
    return end
