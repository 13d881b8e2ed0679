"""The first pass: checks ids, and fills a *window* with the addresses of their rows.

Each id and offset is checked as it is loaded, and only what is in the window is relied on
afterwards: the caller may be changing its arrays. A window may hold the bags of many features. It
is cut into *runs*, each of which ends with its feature, or where a bag repeats the one before it.
A repeated bag is not located or pooled. It gets a copy of the other's result.
"""

import functools
from typing import Any

import numpy as np

from tierstore._base.entries import load_entry, origin_of, page_table_at
from tierstore._base.jit import c_function, inline, subroutine
from tierstore._base.raw import (
    allocate_bytes,
    atomic_add,
    caller,
    copy_bytes,
    free_bytes,
    in_range,
    keep_apart,
    keep_rolled,
    load_i64,
    load_item,
    prefetch,
    rarely,
    stack_words,
    store_item,
)
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._kernels.records import (
    BAD_INPUT,
    NO_MEMORY,
    OK,
    ROWS_AHEAD,
    RUN,
    STORE_CLOSED,
    TALLY,
    WINDOW,
    bag_start,
    call_at,
    feature_at,
    follows_itself,
    keyed_at,
    load_index,
    run_at,
    store_at,
    window_at,
)
from tierstore._kernels.staging import STAGED_IDS, call_stage, pool_window

# Each window begins by waiting for memory. A larger one would push rows out of the L2 cache.
WINDOW_IDS = 4096
ENTRIES_AHEAD = 96  # without this prefetch, the pass takes twice as long on Zen 3
_BAGS_AHEAD = 16  # the search for repeats loads each bag's first id, and must not wait for it
# These stand in the window for an address until their ids are taken out.
_PADDING, _OUT_OF_RANGE = 0, 1
_READ, _SKIPPED, _UNREPEATED = 0, 8, 16  # in a TALLY
_WINDOW_RUNS, _TALLY_BYTES = 256, TALLY.itemsize
_new_runs = stack_words(_WINDOW_RUNS * RUN.itemsize // 8)
_new_window, _new_flag = stack_words(WINDOW.itemsize // 8), stack_words(1)
call_probe = caller(6)


@functools.cache
def compiled_part() -> Any:
    """Return `pool_part` as a C function."""
    return c_function(pool_part)


def pool_part(address: int, part: int) -> int:
    """Pool a part of the call at `address`, and return the status."""
    call, window_address = call_at(address, 0), _new_window()
    store, window = store_at(call.store, 0), window_at(window_address, 0)
    ticket = enter(store.readers)
    if ticket == CLOSED:
        return STORE_CLOSED
    window.rows, window.held, window.runs = 0, 0, _new_runs()
    room = max(call.id_count, call.bags * call.feature_count)
    status = _allocate(window, min(room, STAGED_IDS if store.stage else WINDOW_IDS))
    for index in range(call.feature_count):
        first_bag, last_bag = _bags_of_part(call, part, index)
        if status == OK and first_bag < last_bag:
            status = _add_bags(call, window, window_address, index, first_bag, last_bag)
    status = status or pool_window(call, window, window_address)
    if store.stage:
        call_stage(store, window_address, 0, 0)
    free_bytes(window.rows)
    leave(ticket)
    return status


@inline
def _bags_of_part(call: Any, part: int, feature: int) -> tuple[int, int]:
    """Return the first of a feature's bags that a part pools, and the one after the last."""
    if call.owners:
        owner = load_i64(call.owners + 8 * feature_at(call.features, feature).table)
        return 0, call.bags if owner == part else 0
    if not call.threads:
        return 0, call.bags
    own_parts = call.parts // call.threads
    thread, step = part // own_parts, part % own_parts
    first = call.bags * thread // call.threads
    bags = call.bags * (thread + 1) // call.threads - first
    # A thread's parts cut its bags of all features evenly.
    total, before = bags * call.feature_count, bags * feature
    start, stop = total * step // own_parts - before, total * (step + 1) // own_parts - before
    return first + min(max(start, 0), bags), first + min(max(stop, 0), bags)


@inline
def _allocate(window: Any, room: int) -> int:
    """Make an empty window with room for so many rows, and as many bags."""
    free_bytes(window.rows)
    window.rows = allocate_bytes(8 * ROWS_AHEAD + (8 + 8 + 4) * room)
    window.ends = window.rows + 8 * (room + ROWS_AHEAD)
    window.weights = window.ends + 8 * room
    window.room = room
    window.count = window.bag_count = window.run_count = 0
    return OK if window.rows else NO_MEMORY


@inline
def _add_bags(call: Any, window: Any, address: int, index: int, bag: int, last_bag: int) -> int:
    """Put bags of a feature in the window, and pool it whenever it is full."""
    ids, id_bytes, weights, before = call.ids, call.id_bytes, call.weights, index * call.bags
    position = bag_start(call, before + bag)
    previous = bag_start(call, before + bag - 1) if bag else position
    if not 0 <= previous <= position <= call.id_count:
        return BAD_INPUT
    while bag < last_bag:
        first_bag, first, stop, end = bag, position, position, position
        slot, unused = window.bag_count, window.room - window.count
        copies = repeated = 0
        while bag < last_bag and window.run_count < _WINDOW_RUNS:
            end = bag_start(call, before + bag + 1)
            if rarely(not position <= end <= call.id_count):
                return BAD_INPUT
            size = end - position
            prefetch(ids + id_bytes * (position + _BAGS_AHEAD * size))
            # A single id is pooled as soon as copied, and in a small table it repeats by chance.
            is_repeat = (
                size > 1
                and size == position - previous
                and load_index(ids, id_bytes, position) == load_index(ids, id_bytes, previous)
                and follows_itself(ids, id_bytes, previous, size)
            )
            if rarely(is_repeat and bag > first_bag) and (
                not weights or follows_itself(weights, 4, previous, size)
            ):
                copies += 1
            elif copies or slot == window.room or end - first > unused:
                break
            else:
                store_item(window.ends, np.int64, slot, window.count + end - first)
                slot, stop = slot + 1, end
            store_item(call.repeats, np.int8, before + bag, is_repeat)
            repeated += size * is_repeat
            previous, position, bag = position, end, bag + 1
        if bag > first_bag:
            run = run_at(window.runs, window.run_count)
            run.feature, run.bag, run.copies = index, first_bag, copies
            run.bags = slot - window.bag_count
            status = _add_run(call, window, run, first, stop, position, repeated)
        else:
            status = pool_window(call, window, address)
            if status == OK and end - first > window.room:
                status = _allocate(window, end - first)
        if status != OK:
            return status
    return OK


@subroutine
def _add_run(
    call: Any, window: Any, run: Any, first: int, stop: int, end: int, repeated: int
) -> int:
    """Locate and count the ids ``first:stop`` of a run, whose copies have those up to `end`."""
    store, feature = store_at(call.store, 0), feature_at(call.features, run.feature)
    keyed, count = keyed_at(store.keyed, feature.table), stop - first
    ids = rows = call.ids + call.id_bytes * first
    addresses = window.rows + 8 * window.count
    if call.rows or call.id_bytes != 8:
        rows = call.rows + 8 * first if call.rows else addresses
    if keyed.index:
        unknown = call_probe(
            store.probe, keyed.index, ids, call.id_bytes, count, rows, keyed.stand_in
        )
        if unknown and keyed.raises and call.out:
            return BAD_INPUT
    elif rows != ids:
        _widen(ids, call.id_bytes, count, rows)
    size = (end - stop) // max(run.copies, 1)
    for copy in range(run.copies if call.rows else 0):  # a recording needs their rows too
        copy_bytes(rows + 8 * (count + copy * size), rows + 8 * (count - size), 8 * size)
    if call.weights:
        copy_bytes(window.weights + 4 * window.count, call.weights + 4 * first, 4 * count)
    unread = skipped = unread_once = 0
    table = page_table_at(store.page_tables, feature.table)
    if _locate(table, feature.padding, rows, count, addresses):
        unread, skipped, unread_once = _drop_missing(call, window, run)
    window.bag_count += run.bags
    window.run_count += 1
    window.count = load_item(window.ends, np.int64, window.bag_count - 1)
    tally = call.tallies + run.feature * _TALLY_BYTES
    atomic_add(tally + _READ, end - first - unread)
    atomic_add(tally + _UNREPEATED, end - first - repeated - unread_once)
    if not skipped:
        return OK
    atomic_add(tally + _SKIPPED, skipped)
    return OK if store.skip_out_of_range or keyed.index or not call.out else BAD_INPUT


@inline
def _drop_missing(call: Any, window: Any, run: Any) -> tuple[int, int, int]:
    """Close the gaps that ids without a row leave in the last run.

    Returns how many there are, how many of them are not padding, and how many in unrepeated bags.
    """
    rows, weights, at, kept = window.rows, window.weights, window.count, window.count
    unread = skipped = unread_once = 0
    for bag in range(run.bags):
        end, gap, bad = load_item(window.ends, np.int64, window.bag_count + bag), at - kept, 0
        while at < end:
            keep_rolled()
            row = load_item(rows, np.int64, at)
            store_item(rows, np.int64, kept, row)
            store_item(weights, np.int32, kept, load_item(weights, np.int32, at))
            at, kept, bad = at + 1, kept + (row >> 1 != 0), bad + (row == _OUT_OF_RANGE)
        store_item(window.ends, np.int64, window.bag_count + bag, kept)
        lost, times = at - kept - gap, 1 + run.copies * (bag == run.bags - 1)
        unread, skipped = unread + lost * times, skipped + bad * times
        if not load_item(call.repeats, np.int8, run.feature * call.bags + run.bag + bag):
            unread_once += lost
    return unread, skipped, unread_once


@inline
def _widen(ids: int, id_bytes: int, count: int, rows: int) -> None:
    if id_bytes == 8:
        copy_bytes(rows, ids, 8 * count)
    else:
        for at in range(count):
            store_item(rows, np.int64, at, load_item(ids, np.int32, at))


@subroutine
def _locate(table: Any, padding: int, ids: int, count: int, addresses: int) -> bool:
    """Write the address of each id's row, and return whether any has none."""
    keep_apart()
    origin, rows, missing = origin_of(table), table.rows, _new_flag()
    entries, base, page_shift = table.entries, table.base, table.page_shift & 63
    page_bytes, row_bytes, entry_bytes = table.page_bytes, table.row_bytes, table.entry_bytes
    store_item(missing, np.int64, 0, 0)  # in memory, or each turn of the loops would carry it

    def each(first: int, stop: int, address_of: Any) -> None:
        for at in range(first, stop):
            keep_rolled()
            row = load_i64(ids + 8 * at)
            if rarely(not in_range(row, rows)) or rarely(row == padding):
                mark = _PADDING if row == padding >= 0 else _OUT_OF_RANGE
                store_item(addresses, np.int64, at, mark)
                store_item(missing, np.int64, 0, 1)
            else:
                store_item(addresses, np.int64, at, address_of(at, row))

    def by_entry(row: int, shift: int, size: int) -> int:
        page = base + load_entry(entries, size, row >> shift) * page_bytes
        return page + (row & (1 << shift) - 1) * row_bytes

    def with_prefetch(at: int, row: int, shift: int) -> int:
        prefetch(entries + 4 * (load_item(ids, np.int64, at + ENTRIES_AHEAD) >> shift))
        return by_entry(row, shift, 4)

    if origin:
        each(0, count, lambda at, row: origin + row * row_bytes)
        return load_item(missing, np.int64, 0) != 0
    most = max(count - ENTRIES_AHEAD, 0) if entry_bytes == 4 else 0
    for at in range(count - most):
        keep_rolled()
        prefetch(entries + entry_bytes * (load_item(ids, np.int64, at) >> page_shift))
    if page_shift == 0:  # in fewer instructions
        each(0, most, lambda at, row: with_prefetch(at, row, 0))
    else:
        each(0, most, lambda at, row: with_prefetch(at, row, page_shift))
    each(most, count, lambda at, row: by_entry(row, page_shift, entry_bytes))
    return load_item(missing, np.int64, 0) != 0
