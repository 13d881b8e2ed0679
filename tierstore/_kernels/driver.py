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
_STATUS, _PARTS_DONE, _LEADER_SLEEPS = 0, 8, 16
# About 100 microseconds: a sleeping thread takes a good part of that to wake.
_SPINS = 300
# An id of a repeated bag is only compared, which takes this part of the time of reading its row.
_COMPARED_A_READ = 32
_call_part, _call_observe = caller(2), caller(1)


class Driver(NamedTuple):
    """Compiled entry points. They skip Numba's dispatch, so array ranks must be as declared."""

    start: Any
    run_small: Any
    work: Any
    lead: Any
    follow: Any
    finish: Any


def scratch_words(features: int, bags: int, parts: int) -> int:
    """Return the length of the int64 array that a call on several threads needs."""
    return _CALL_WORDS + _TALLY_WORDS * features + parts + features * bags // 8 + 1


_scratch_words = inline(scratch_words)


@functools.cache
def compiled_driver() -> Driver:
    """Return the entry points, from the disk cache if they are there."""
    word, flag, scratch = types.int64, types.boolean, types.int64[::1]
    return Driver(
        _start.compile((word,) * _start.py_func.__code__.co_argcount),
        _run_small.compile((word,) * _run_small.py_func.__code__.co_argcount),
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
def _likely_reads(call: Any) -> int:
    """Guess a call's work, in rows. If a feature's first bag repeats, so do most of the rest."""
    reads = 0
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
        reads += second - first + (stop - second) // _COMPARED_A_READ if repeats else stop - first
    return reads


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
    parts: int,
    threads: int,
    least_reads: int,
    owners: int,
    rows: int,
) -> int:
    """Fill in the call, and run it unless its status is ``FOR_THREADS``.

    It is for the `threads` if there are any, and if it seems to have `least_reads` rows to read.
    Each array is given by its ``id``, or as 0 if the call has none.
    """
    words = _scratch_words(feature_count, bags, parts)
    address = data_of(scratch) if scratch else allocate_bytes(8 * words)
    if not address:
        return NO_MEMORY
    for word in range(_CALL_WORDS + _TALLY_WORDS * feature_count + parts):
        keep_rolled()
        store_word(address + 8 * word, 0)
    call = call_at(address, 0)
    call.store, call.features, call.feature_count = store, features, feature_count
    call.ids, call.id_bytes, call.id_count = data_of(ids), id_bytes, id_count
    call.offsets, call.offset_bytes = data_of(offsets) if offset_count else 0, offset_bytes
    call.offset_count, call.bags, call.bag_size = offset_count, bags, bag_size
    call.sample_bags = sample_bags
    call.parts, call.threads, call.owners = parts, threads, owners and data_of(owners)
    call.weights, call.rows = weights and data_of(weights), rows and data_of(rows)
    call.out, call.out_stride, call.kept = out and data_of(out), out_stride, kept and data_of(kept)
    call.tallies = address + 8 * _CALL_WORDS
    call.claims = call.tallies + 8 * _TALLY_WORDS * feature_count
    call.repeats = call.claims + 8 * parts
    is_whole = bag_start(call, 0) == 0 and bag_start(call, feature_count * bags) == id_count
    status = OK if is_whole and (not check_first or _is_valid(call)) else BAD_INPUT
    if status == OK and threads and (owners or _likely_reads(call) >= least_reads):
        status = FOR_THREADS
    elif status == OK:
        call.threads = 0
        call.status = _call_part(store_at(store, 0).pool_part, address, 0)
        status = _count(address)
    if not scratch:
        free_bytes(address)
    return status


@jit
def _run_small(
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
) -> int:
    """Run `_start` on one thread for one feature. Fewer arguments are passed sooner.

    Offsets are of the ids' type. With none, each id is a bag.
    """
    # fmt: off
    return _start(
        0, store, feature, 1, ids, count, id_bytes, offsets, offset_count, id_bytes, bags, 1,
        sample_bags, 0, out, out_stride, 0, 0, 1, 0, 0, 0, 0,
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
