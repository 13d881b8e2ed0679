"""Turns a run of keys into rows. It only reads the index, so any process may call it at any time.

The caller must count as a reader from before the probe until it has used the rows: a row that it
found may otherwise go to another key.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    acquire_u32,
    address_of,
    load_i32,
    load_i64,
    load_item,
    prefetch,
    rarely,
    stack_words,
    store_item,
)
from tierstore._keys.buckets import (
    BUCKET_BYTES,
    HEADER_BYTES,
    NO_ROW,
    REACH_AT,
    header_at,
    home_of,
    lowest_bit,
    row_in_slot,
    row_of,
    slots_like,
)

_KEYS_AHEAD = 32
# A key that may be away from home is put off to the end of its block, while its buckets arrive.
_BLOCK_KEYS = 512
_new_list = stack_words(_BLOCK_KEYS)


@functools.cache
def compiled_probe() -> Any:
    """Return `probe` as a C function, which compiled code calls by its ``address``."""
    return c_function(probe)


def find_rows(index: int, keys: NDArray[Any], unknown: int = NO_ROW) -> NDArray[np.int64]:
    """Return the rows of keys from `read_keys` in the index at an address, in their shape."""
    rows = np.empty(keys.shape, np.int64)
    run = compiled_probe().ctypes
    run(index, address_of(keys), keys.itemsize, keys.size, address_of(rows), unknown)
    return rows


@inline
def _row_in_bucket(bucket: int, key: int) -> int:
    """Return the row of `key` if its first likely slot has it. `NO_ROW` proves nothing."""
    slots = slots_like(bucket, key)
    if rarely(not slots):
        return NO_ROW
    return row_in_slot(bucket, lowest_bit(slots), key)


@inline
def _probe(index: int, keys: int, key_bytes: int, count: int, rows: int, unknown: int) -> int:
    header = header_at(index, 0)
    buckets, seed, first_bucket = header.buckets, header.seed, index + HEADER_BYTES
    last_bucket = first_bucket + BUCKET_BYTES * (buckets - 1)
    put_off, unknown_count = _new_list(), 0

    def key_at(at: int) -> int:
        return load_i64(keys + 8 * at) if key_bytes == 8 else load_i32(keys + 4 * at)

    # Each home is noted where its row will go. These loads are not atomic, so that the loop becomes
    # vector code: a key that the caller changes meanwhile is at worst not found.
    for at in range(count):
        key = load_item(keys, np.int64, at) if key_bytes == 8 else load_item(keys, np.int32, at)
        store_item(rows, np.int64, at, first_bucket + BUCKET_BYTES * home_of(key, seed, buckets))
    for at in range(min(count, _KEYS_AHEAD)):
        prefetch(load_i64(rows + 8 * at))
    for start in range(0, count, _BLOCK_KEYS):
        waiting = 0
        for at in range(start, min(start + _BLOCK_KEYS, count)):
            if at + _KEYS_AHEAD < count:
                prefetch(load_i64(rows + 8 * (at + _KEYS_AHEAD)))
            home = load_i64(rows + 8 * at)
            row = _row_in_bucket(home, key_at(at))
            if rarely(row == NO_ROW):
                reach = acquire_u32(home + REACH_AT)
                for step in (1, 2):  # without a branch, and nearly always far enough
                    prefetch(home + BUCKET_BYTES * min(step, reach))
                # With no reach, a second look at the home settles it: see rule 1 in buckets.py.
                is_open = (reach | slots_like(home, key_at(at))) != 0
                store_item(put_off, np.int64, waiting, at)
                waiting += is_open
                unknown_count += not is_open
                row = home if is_open else unknown
            store_item(rows, np.int64, at, row)
        for entry in range(waiting):
            at = load_i64(put_off + 8 * entry)
            key, next_bucket = key_at(at), load_i64(rows + 8 * at) + BUCKET_BYTES
            row = _row_in_bucket(min(next_bucket, last_bucket), key)
            if row == NO_ROW:
                row = row_of(index, key)
            unknown_count += row == NO_ROW
            store_item(rows, np.int64, at, unknown if row == NO_ROW else row)
    return unknown_count


def probe(index: int, keys: int, key_bytes: int, count: int, rows: int, unknown: int) -> int:
    """Write the int64 row of each key, or `unknown`, and return how many were unknown.

    `index`, `keys` and `rows` are addresses, and `rows` must not overlap `keys`.
    """
    if key_bytes == 8:
        return _probe(index, keys, 8, count, rows, unknown)
    return _probe(index, keys, 4, count, rows, unknown)
