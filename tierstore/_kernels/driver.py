"""Runs the pooling loops of all the features of a call, whole or cut into parts for threads.

A call lives in a scratch array: a ``CALL`` record, a ``TALLY`` for each feature, and a claim for
each part. Under batch threading a thread has a range of bags of every feature, and its parts go
through them one feature after another, so that a table's entries and hot rows stay cached. Under
table threading a part is every bag of one thread's tables. Either way each bag is summed by one
thread, in order.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from tierstore._base.entries import load_entry, page_address, page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    acquire_i64,
    atomic_add,
    caller,
    data_of,
    prefetch_to_l2,
    stack_words,
    store_i64,
    store_word,
    try_claim,
    yield_cpu,
)
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._kernels.fetching import request_row
from tierstore._kernels.keys import find_rows
from tierstore._kernels.pooling import call_loop
from tierstore._kernels.records import (
    BAD_INPUT,
    CALL,
    OK,
    STORE_CLOSED,
    TALLY,
    bag_start,
    bags_of_part,
    call_at,
    feature_at,
    in_range,
    keyed_at,
    load_index,
    store_at,
)
from tierstore._kernels.sampling import observe

_CALL_WORDS, _TALLY_WORDS = CALL.itemsize // 8, TALLY.itemsize // 8
_STATUS, _PARTS_DONE = 0, 8
KEPT_COUNT_WORD = CALL.fields["kept_count"][1] // 8  # type: ignore[index]
# A larger result would not stay in the CPU cache, and would push rows and entries out of it.
_STREAMED_BYTES = 8 << 20
# In a call of few bags, the first ids of each feature are prefetched together.
_FEW_BAGS, _FIRST_IDS = 8, 16
# About 100 microseconds: a sleeping thread takes a good part of that to wake.
_SPINS = 300
STACK_FEATURES = 64
"""A call of at most so many features, on one thread and no fixed rate, needs no scratch array."""
_new_scratch = stack_words(_CALL_WORDS + _TALLY_WORDS * STACK_FEATURES)
_call_staged = caller(2)


class Driver(NamedTuple):
    """Compiled entry points. They skip Numba's dispatch, so array ranks must be as declared."""

    start: Any
    run_small: Any
    work: Any
    spin: Any
    finish: Any


def scratch_words(features: int, parts: int) -> int:
    """Return the length of the zeroed int64 array that a call needs."""
    return _CALL_WORDS + _TALLY_WORDS * features + parts


@functools.cache
def compiled_driver() -> Driver:
    """Return the entry points, from the disk cache if they are there."""
    word, flag, scratch = types.int64, types.boolean, types.int64[::1]
    return Driver(
        _start.compile((word,) * _start.py_func.__code__.co_argcount),
        _run_small.compile((word,) * _run_small.py_func.__code__.co_argcount),
        _work.compile((scratch, word, flag)),
        _spin.compile((scratch,)),
        _finish.compile((scratch,)),
    )


@inline
def _are_known(call: Any, feature: int) -> bool:
    ticket = enter(store_at(call.store, 0).readers)
    if ticket == CLOSED:
        return True  # pooling will find that out too
    status = find_rows(call, feature, 0, call.bags)
    leave(ticket)
    return status == OK


@inline
def _is_valid(call: Any) -> bool:
    """Check every offset and id ahead of pooling."""
    store = store_at(call.store, 0)
    previous = 0
    for feature in range(call.feature_count):
        first = previous
        for bag in range(feature * call.bags + 1, (feature + 1) * call.bags + 1):
            offset = bag_start(call, bag)
            if not previous <= offset <= call.id_count:
                return False
            previous = offset
        table = feature_at(call.features, feature).table
        if feature_at(call.features, feature).is_keyed:
            if keyed_at(store.keyed, table).raises and not _are_known(call, feature):
                return False
        elif not store.skip_out_of_range:
            rows = page_table_at(store.page_tables, table).rows
            ids, id_bytes = call.keys or call.ids, call.key_bytes or call.id_bytes
            for position in range(first, previous):
                if not in_range(load_index(ids, id_bytes, position), rows):
                    return False
    return True


@inline
def _likely_address(table: Any, row_id: int) -> int:
    """Return where a row is, for a prefetch only: `origin` is read without ordering."""
    if table.origin:
        return table.origin + row_id * table.row_bytes
    page = row_id >> table.page_shift
    entry = load_entry(table.entries, table.entry_bytes, page)
    slot = row_id - (page << table.page_shift)
    return page_address(table, page, entry) + slot * table.row_bytes


@inline
def _request_first_rows(call: Any) -> None:
    """Prefetch the entries, and then the rows, with which each feature of a small call begins.

    The features are pooled one after another, and each would begin by waiting for memory twice.
    """
    page_tables = store_at(call.store, 0).page_tables
    for step in range(2):
        for feature in range(call.feature_count):
            table = page_table_at(page_tables, feature_at(call.features, feature).table)
            first = max(bag_start(call, feature * call.bags), 0)
            stop = min(bag_start(call, (feature + 1) * call.bags), call.id_count)
            for position in range(first, stop if first >= stop else min(stop, first + _FIRST_IDS)):
                row_id = load_index(call.ids, call.id_bytes, position)
                if not in_range(row_id, table.rows):
                    continue
                if step == 1:
                    request_row(_likely_address(table, row_id), table.row_bytes)
                elif not table.origin:
                    prefetch_to_l2(table.entries + (row_id >> table.page_shift) * table.entry_bytes)


@inline
def _pool_in_memory(address: int, part: int) -> int:
    call = call_at(address, 0)
    if call.bags <= _FEW_BAGS and call.feature_count > 1 and not call.threads:
        _request_first_rows(call)
    for feature in range(call.feature_count):
        first, last = bags_of_part(call, part, feature)
        if first < last:
            status = call_loop(address, feature, first, last, 0)
            if status != OK:
                return status
    return OK


@inline
def _pool_part(address: int, part: int) -> int:
    call = call_at(address, 0)
    store = store_at(call.store, 0)
    ticket = enter(store.readers)
    if ticket == CLOSED:
        return STORE_CLOSED
    status = OK
    for feature in range(call.feature_count if call.keys else 0):
        first, last = bags_of_part(call, part, feature)
        status = max(status, find_rows(call, feature, first, last))
    if status == OK and store.pool_staged:
        status = _call_staged(store.pool_staged, address, part)
    elif status == OK:
        status = _pool_in_memory(address, part)
    leave(ticket)
    return status


@inline
def _count(call: Any) -> int:
    if call.status == OK and call.out:
        observe(call)
    return call.status


@jit
def _finish(scratch: NDArray[np.int64]) -> int:
    """Count a call whose parts are all done, and return its status."""
    return _count(call_at(scratch.ctypes.data, 0))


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
    weights: int,
    out: int,
    out_stride: int,
    check_first: int,
    kept: int,
    parts: int,
    threads: int,
    owners: int,
    rows: int,
) -> int:
    """Fill in the call. With no `threads`, run it too. Returns its status so far.

    Each array is given by its ``id``, or as 0 if the call has none.
    """
    address = data_of(scratch) if scratch else _new_scratch()
    for word in range(0 if scratch else _CALL_WORDS + _TALLY_WORDS * feature_count):
        store_word(address + 8 * word, 0)
    call = call_at(address, 0)
    call.store, call.features, call.feature_count = store, features, feature_count
    call.ids, call.id_bytes, call.id_count = data_of(ids), id_bytes, id_count
    call.offsets, call.offset_bytes = data_of(offsets) if offset_count else 0, offset_bytes
    call.offset_count, call.bags, call.bag_size = offset_count, bags, bag_size
    call.parts, call.threads = parts, threads
    call.tallies = address + 8 * _CALL_WORDS
    call.claims = call.tallies + 8 * _TALLY_WORDS * feature_count
    call.streams = bags * out_stride >= _STREAMED_BYTES
    if out:
        call.out, call.out_stride = data_of(out), out_stride
    if weights:
        call.weights = data_of(weights)
    if kept:
        call.kept = data_of(kept)
    if rows:
        call.keys, call.key_bytes, call.ids, call.id_bytes = call.ids, id_bytes, data_of(rows), 8
    if owners:
        call.owners = data_of(owners)
    if bag_start(call, 0) != 0 or bag_start(call, feature_count * bags) != call.id_count:
        return BAD_INPUT
    if check_first and not _is_valid(call):
        return BAD_INPUT
    if threads:
        return OK
    call.status = _pool_part(address, 0)
    return _count(call)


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
    out: int,
    out_stride: int,
) -> int:
    """Run `_start` on one thread for one feature. Fewer arguments are passed sooner.

    Offsets are of the ids' type. With none, each id is a bag.
    """
    no, one = np.int64(0), np.int64(1)  # or Numba would compile `_start` again, for the constants
    # fmt: off
    return _start(
        no, store, feature, one, ids, count, id_bytes, offsets, offset_count, id_bytes, bags, one,
        no, out, out_stride, no, no, one, no, no, no,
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
            status = _pool_part(address, part)
            if status != OK:
                store_i64(address + _STATUS, status)
            was_last = atomic_add(address + _PARTS_DONE, 1) == call.parts - 1
    return was_last


@jit
def _spin(scratch: NDArray[np.int64]) -> bool:
    """Wait a moment for the other threads' parts, and return whether all are done."""
    address = np.int64(scratch.ctypes.data)
    for _ in range(_SPINS):
        if acquire_i64(address + _PARTS_DONE) == call_at(address, 0).parts:
            return True
        yield_cpu()
    return False
