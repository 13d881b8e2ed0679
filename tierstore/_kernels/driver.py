"""Runs the pooling loops of all the features of a call, whole or cut into parts for threads.

A call lives in a scratch array: a ``CALL`` record, a ``TALLY`` for each feature, a claim for each
part, and a byte for each bag.

Under batch threading a thread has a range of bags of every feature, and its parts go
through them one feature after another, so that a table's entries and hot rows stay cached. Under
table threading a part is every bag of one thread's tables. Either way each bag is summed by one
thread, in order.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from tierstore._base.entries import page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    acquire_i64,
    allocate_bytes,
    atomic_add,
    caller,
    data_of,
    free_bytes,
    keep_rolled,
    load_i64,
    load_item,
    store_i64,
    store_word,
    try_claim,
    yield_cpu,
)
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._base.sizes import CACHE_LINE_BYTES, MAX_BYTES
from tierstore._kernels.locating import call_probe
from tierstore._kernels.records import (
    BAD_INPUT,
    CALL,
    FOR_THREADS,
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

_CALL_WORDS, _TALLY_WORDS = CALL.itemsize // 8, TALLY.itemsize // 8
THREADS_WORD = (CALL.names or ()).index("threads")
_STATUS, _PARTS_DONE, _LEADER_SLEEPS = 0, 8, 16
# About 100 microseconds: a sleeping thread takes a good part of that to wake.
_SPINS = 300
# About 50 microseconds of pooling. A thread with less to do costs more to wake than it saves,
# unless it is of a team, whose threads are spinning already.
BYTES_A_THREAD, _BYTES_A_TEAM_THREAD = 400_000, 64_000
# More parts than threads let the others make up for one that starts late. But each part begins by
# waiting for memory, or for a file.
_PARTS_A_THREAD, _BYTES_A_PART = 8, 250_000
_call_part, _call_observe, _call_team = caller(2), caller(1), caller(1)


class Driver(NamedTuple):
    """Compiled entry points. They skip Numba's dispatch, so array ranks must be as declared."""

    start: Any
    start_one: Any
    work: Any
    lead: Any
    follow: Any
    finish: Any


def scratch_words(features: int, bags: int, threads: int) -> int:
    """Return the length of the int64 array that a call on several threads needs."""
    claims = threads * _PARTS_A_THREAD
    return _CALL_WORDS + _TALLY_WORDS * features + claims + features * bags // 8 + 1


_scratch_words = inline(scratch_words)


@functools.cache
def compiled_driver() -> Driver:
    """Return the entry points, from the disk cache if they are there."""
    word, flag, scratch = types.int64, types.boolean, types.int64[::1]
    return Driver(
        _start.compile((word,) * _start.py_func.__code__.co_argcount),
        _start_one.compile((word,) * _start_one.py_func.__code__.co_argcount),
        _work.compile((scratch, word, flag)),
        _lead.compile((scratch, word, word)),
        _follow.compile((scratch, word, word, word)),
        _finish.compile((scratch,)),
    )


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
def _cut_by_bags(call: Any, threads: int, team: int) -> None:
    """Share a call between as many of so many threads as it has work for."""
    store = store_at(call.store, 0)
    work_bytes = MAX_BYTES if store.always_splits else _likely_bytes(call)
    least_bytes = _BYTES_A_TEAM_THREAD if team and not store.stage else BYTES_A_THREAD
    threads = min(threads, call.bags, work_bytes // least_bytes)
    if threads > 1:
        each = min(
            _PARTS_A_THREAD, call.bags // threads, 1 + work_bytes // threads // _BYTES_A_PART
        )
        call.threads, call.parts = threads, threads * (1 if store.stage else each)


@inline
def _count(address: int) -> int:
    call = call_at(address, 0)
    if call.status == OK and call.out:
        _call_observe(store_at(call.store, 0).observe, address)
    return call.status


@jit
def _finish(scratch: NDArray[np.int64]) -> int:
    """Count a call whose parts are all done, and return its status."""
    return _count(np.int64(scratch.ctypes.data))


@jit
def _start(
    scratch: int,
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
    """Fill in the call, and run it unless its status is ``FOR_THREADS``.

    It may be shared between up to `threads`. If they are a `team`, that is the address of a C
    function that has each do `_work` on a call. Each array is given by its ``id``, or as 0.
    """
    words = _scratch_words(feature_count, bags, threads)
    address = data_of(scratch) if scratch else allocate_bytes(8 * words)
    if not address:
        return NO_MEMORY
    for word in range(_CALL_WORDS + _TALLY_WORDS * feature_count + threads * _PARTS_A_THREAD):
        keep_rolled()
        store_word(address + 8 * word, 0)
    call = call_at(address, 0)
    call.store, call.features, call.feature_count = store, features, feature_count
    call.ids, call.id_bytes, call.id_count = data_of(ids), id_bytes, id_count
    call.offsets, call.offset_bytes = data_of(offsets) if offset_count else 0, offset_bytes
    call.offset_count, call.bags, call.bag_size = offset_count, bags, bag_size
    call.sample_bags, call.owners = sample_bags, owners and data_of(owners)
    call.weights, call.rows = weights and data_of(weights), rows and data_of(rows)
    call.out, call.out_stride, call.kept = out and data_of(out), out_stride, kept and data_of(kept)
    call.tallies = address + 8 * _CALL_WORDS
    call.claims = call.tallies + 8 * _TALLY_WORDS * feature_count
    call.repeats = call.claims + 8 * threads * _PARTS_A_THREAD
    is_whole = bag_start(call, 0) == 0 and bag_start(call, feature_count * bags) == id_count
    status = OK if is_whole and (not check_first or _is_valid(call)) else BAD_INPUT
    if owners:
        call.threads = call.parts = threads
    elif threads > 1 and call.bags > 1:
        _cut_by_bags(call, threads, team)
    if status == OK and call.threads and not team:
        status = FOR_THREADS
    elif status == OK:
        if call.threads:
            _call_team(team, address)
        else:
            call.status = _call_part(store_at(store, 0).pool_part, address, 0)
        status = _count(address)
    if not scratch:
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
    """Run `_start` for one feature, on one thread or a team. Fewer arguments are passed sooner.

    Offsets are of the ids' type. With none, each id is a bag.
    """
    # fmt: off
    return _start(
        0, store, feature, 1, ids, count, id_bytes, offsets, offset_count, id_bytes, bags, 1,
        sample_bags, 0, out, out_stride, 0, 0, threads, team, 0, 0,
    )
    # fmt: on


@jit
def _work(scratch: NDArray[np.int64], thread: int, take_others: bool) -> bool:
    """Pool this thread's parts, then perhaps any that nobody has begun.

    Returns whether this thread ended the last part. One that comes late finds nothing to claim,
    and touches only `scratch`.
    """
    address = np.int64(scratch.ctypes.data)
    call = call_at(address, 0)
    own_parts = call.parts // call.threads
    was_last = False
    for step in range(call.parts if take_others else own_parts):
        # Others' parts are taken from the far end, where their owners will come last.
        part = thread * own_parts + (step if step < own_parts else own_parts - 1 - step)
        part %= call.parts
        if try_claim(call.claims + 8 * part):
            status = _call_part(store_at(call.store, 0).pool_part, address, part)
            if status != OK:
                store_i64(address + _STATUS, status)
            was_last = atomic_add(address + _PARTS_DONE, 1) == call.parts - 1
    return was_last


@jit
def _lead(scratch: NDArray[np.int64], bell: int, number: int) -> bool:
    """Work as thread 0, and wait a moment for the others. Returns whether all parts are done.

    It first writes the job's `number` at `bell`. The GIL is free by then, for those who hear it.
    """
    address = np.int64(scratch.ctypes.data)
    store_i64(bell, number)
    _work(scratch, 0, True)
    for _ in range(_SPINS):
        if acquire_i64(address + _PARTS_DONE) == call_at(address, 0).parts:
            return True
        yield_cpu()
    store_i64(address + _LEADER_SLEEPS, 1)
    return False


@jit
def _follow(scratch: NDArray[np.int64], thread: int, bell: int, number: int) -> bool:
    """Do as `_work`, and then stay awake a moment, in case the bell rings for a later job."""
    was_last = _work(scratch, thread, True)
    for _ in range(_SPINS):
        if load_i64(bell) > number or load_i64(np.int64(scratch.ctypes.data) + _LEADER_SLEEPS):
            break
        yield_cpu()
    return was_last
