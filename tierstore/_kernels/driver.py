"""Runs the pooling loops of all the features of a call, whole or cut into parts for threads.

A call lives in one block of memory: a ``CALL`` record, a ``TALLY`` for each feature, a claim for
each part, and a byte for each bag.

Under batch threading a thread has a range of bags of every feature, and its parts go
through them one feature after another, so that a table's entries and hot rows stay cached. Under
table threading a part is every bag of one thread's tables. Either way each bag is summed by one
thread, in order.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types

from tierstore._base.entries import page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    allocate_bytes,
    caller,
    data_of,
    free_bytes,
    keep_rolled,
    load_item,
    now_ns,
    store_word,
)
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._base.sizes import CACHE_LINE_BYTES, MAX_BYTES
from tierstore._kernels.locating import call_probe
from tierstore._kernels.records import (
    BAD_INPUT,
    CALL,
    NO_MEMORY,
    OK,
    TALLY,
    bag_start,
    call_at,
    feature_at,
    follows_itself,
    keyed_at,
    store_at,
)
from tierstore._kernels.threads import SPIN_NS, call_part, run_on_team, run_on_workers

_CALL_WORDS, _TALLY_WORDS = CALL.itemsize // 8, TALLY.itemsize // 8
# A thread with less to do than the first costs more to wake than it saves: that is about 50
# microseconds of pooling. One that is spinning already needs only the second.
_BYTES_A_SLEEPER, BYTES_A_THREAD = 400_000, 64_000
# More parts than threads let the others make up for one that starts late. But each part begins by
# waiting for memory, or for a file.
_PARTS_A_THREAD, _BYTES_A_PART = 8, 250_000
_call_observe = caller(1)


class Driver(NamedTuple):
    """Compiled entry points. They skip Numba's dispatch, and so take nothing but integers."""

    start: Any
    start_one: Any


@functools.cache
def compiled_driver() -> Driver:
    """Return the entry points, from the disk cache if they are there."""
    entries = _start, _start_one
    return Driver(*(f.compile((types.int64,) * f.py_func.__code__.co_argcount) for f in entries))


@inline
def _is_valid(call: Any) -> bool:
    """Check every offset and id ahead of pooling."""
    store, stop = store_at(call.store, 0), 0
    for feature in range(call.feature_count):
        first = stop
        for bag in range(feature * call.bags + 1, (feature + 1) * call.bags + 1):
            keep_rolled()
            previous, stop = stop, bag_start(call, bag)
            if not previous <= stop <= call.id_count:
                return False
        table = feature_at(call.features, feature).table
        keyed, ids = keyed_at(store.keyed, table), call.ids + call.id_bytes * first
        count, wrong = stop - first, 0
        if keyed.raises:
            ticket, rows = enter(store.readers), call.rows + 8 * first
            if ticket == CLOSED:
                return True  # pooling will find that out too
            wrong = -call_probe(store.probe, keyed.index, ids, call.id_bytes, count, rows, -1)
            leave(ticket)
        elif not (keyed.index or store.skip_out_of_range):
            last, is_wide = page_table_at(store.page_tables, table).rows - 1, call.id_bytes == 8
            for at in range(count):
                row = load_item(ids, np.int64, at) if is_wide else load_item(ids, np.int32, at)
                wrong |= row | last - row
        if wrong < 0:
            return False
    return True


@inline
def _likely_bytes(call: Any) -> int:
    """Guess a call's work. If a feature's first bag repeats, so do most of the rest."""
    page_tables, work_bytes = store_at(call.store, 0).page_tables, 0
    for feature in range(call.feature_count):
        keep_rolled()
        bag = feature * call.bags
        first, second = bag_start(call, bag), bag_start(call, bag + 1)
        stop = bag_start(call, bag + call.bags)
        repeats = (
            0 <= first <= second <= stop <= call.id_count
            and 1 < second - first <= stop - second
            and follows_itself(call.ids, call.id_bytes, first, second - first)
        )
        table = page_table_at(page_tables, feature_at(call.features, feature).table)
        work_bytes += ((second if repeats else stop) - first) * (table.row_bytes + CACHE_LINE_BYTES)
        work_bytes += repeats * (stop - second) * call.id_bytes + 4 * call.bags * table.dim
    return work_bytes


@inline
def _cut_by_bags(call: Any, threads: int) -> None:
    """Share a call between as many of so many threads as it has work for."""
    store = store_at(call.store, 0)
    work_bytes = MAX_BYTES if store.always_splits else _likely_bytes(call)
    # Calls that follow each other closely keep the store's own threads awake.
    are_awake = call.team or (not store.pins and now_ns() - store.shareable_at < SPIN_NS)
    least_bytes = BYTES_A_THREAD if are_awake and not store.stage else _BYTES_A_SLEEPER
    threads = min(threads, call.bags, work_bytes // least_bytes)
    if threads > 1:
        each = min(
            _PARTS_A_THREAD, call.bags // threads, 1 + work_bytes // threads // _BYTES_A_PART
        )
        call.threads, call.parts = threads, threads * (1 if store.stage else each)


@inline
def _run(address: int, threads: int) -> int:
    """Pool and count a call, and return its status."""
    call = call_at(address, 0)
    store = store_at(call.store, 0)
    if call.owners:
        call.threads = call.parts = threads
    elif threads > 1 and call.bags > 1:
        _cut_by_bags(call, threads)
    if not call.threads:
        call.status = call_part(store.pool_part, address, 0)
    elif call.team:
        run_on_team(address)
    else:
        run_on_workers(address)
    if call.status == OK and call.out:
        _call_observe(store.observe, address)
    if threads > 1 and not call.team:
        store.shareable_at = now_ns()
    return call.status


@jit
def _start(
    store: int,
    features: int,
    feature_count: int,
    ids: int,
    id_count: int,
    id_bytes: int,
    offsets: int,
    offset_count: int,
    offset_bytes: int,
    bags: int,
    bag_size: int,
    sample_bags: int,
    weights: int,
    out: int,
    out_stride: int,
    check_first: int,
    kept: int,
    threads: int,
    team: int,
    owners: int,
    rows: int,
) -> int:
    """Fill in a call, run it, and return its status.

    It may be shared between up to `threads`. They are the store's own, unless `team` is the address
    of a ``TEAM``. Each array is given by its ``id``, or as 0.
    """
    words = _CALL_WORDS + _TALLY_WORDS * feature_count + threads * _PARTS_A_THREAD
    address = allocate_bytes(8 * words + feature_count * bags + 1)
    if not address:
        return NO_MEMORY
    for word in range(words):
        keep_rolled()
        store_word(address + 8 * word, 0)
    call = call_at(address, 0)
    call.store, call.features, call.feature_count = store, features, feature_count
    call.ids, call.id_bytes, call.id_count = data_of(ids), id_bytes, id_count
    call.offsets, call.offset_bytes = data_of(offsets) if offset_count else 0, offset_bytes
    call.offset_count, call.bags, call.bag_size = offset_count, bags, bag_size
    call.sample_bags, call.team, call.owners = sample_bags, team, owners and data_of(owners)
    call.weights, call.rows = weights and data_of(weights), rows and data_of(rows)
    call.out, call.out_stride, call.kept = out and data_of(out), out_stride, kept and data_of(kept)
    call.tallies = address + 8 * _CALL_WORDS
    call.claims = call.tallies + 8 * _TALLY_WORDS * feature_count
    call.repeats = address + 8 * words
    is_whole = bag_start(call, 0) == 0 and bag_start(call, feature_count * bags) == id_count
    is_good = is_whole and (not check_first or _is_valid(call))
    status = _run(address, threads) if is_good else BAD_INPUT
    free_bytes(address)
    return status


@jit
def _start_one(
    store: int,
    feature: int,
    ids: int,
    count: int,
    id_bytes: int,
    offsets: int,
    offset_count: int,
    bags: int,
    sample_bags: int,
    out: int,
    out_stride: int,
    threads: int,
    team: int,
) -> int:
    """Run `_start` for one feature. Fewer arguments are passed sooner.

    Offsets are of the ids' type. With none, each id is a bag.
    """
    # fmt: off
    return _start(
        store, feature, 1, ids, count, id_bytes, offsets, offset_count, id_bytes, bags, 1,
        sample_bags, 0, out, out_stride, 0, 0, threads, team, 0, 0,
    )
    # fmt: on
