"""The writer's compiled loops. The order of their stores keeps the rules in `buckets.py`."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.raw import load_i64, load_u32, prefetch, release_i64, release_u32
from tierstore._keys.buckets import (
    BUCKET_BYTES,
    NO_ROW,
    REACH_AT,
    ROWS_AT,
    SLOTS,
    bucket_at,
    empty_slots,
    header_at,
    home_of,
    lowest_bit,
    row_of,
    slots_like,
)

_KEYS_AHEAD = 16


@inline
def _request(index: int, key: int) -> None:
    header = header_at(index, 0)
    home = bucket_at(index, home_of(key, header.seed, header.buckets), header.buckets)
    prefetch(home)
    prefetch(home + BUCKET_BYTES)


@inline
def _fill(bucket: int, slot: int, key: int, row: int) -> None:
    release_i64(bucket + 8 * slot, key)
    release_u32(bucket + ROWS_AT + 4 * slot, row + 1)


@inline
def _empty(bucket: int, slot: int) -> int:
    """Empty a slot, and return the row that it had."""
    row = load_u32(bucket + ROWS_AT + 4 * slot) - 1
    release_u32(bucket + ROWS_AT + 4 * slot, 0)
    release_i64(bucket + 8 * slot, 0)
    return row


@inline
def _distance(index: int, number: int, slot: int) -> int:
    """Return how many buckets past its home a slot's key is, or -1 if the slot is empty."""
    header = header_at(index, 0)
    buckets = header.buckets
    bucket = bucket_at(index, number, buckets)
    if not load_u32(bucket + ROWS_AT + 4 * slot):
        return -1
    distance = number - home_of(load_i64(bucket + 8 * slot), header.seed, buckets)
    return distance + buckets * (distance < 0) - buckets * (distance >= buckets)


@inline
def _shorten_reach(index: int, home: int) -> None:
    """Lower a bucket's reach to that of its farthest key."""
    address = bucket_at(index, home, header_at(index, 0).buckets) + REACH_AT
    for reach in range(load_u32(address), 0, -1):
        for slot in range(SLOTS):
            if _distance(index, home + reach, slot) == reach:
                return
        release_u32(address, reach - 1)


@inline
def _close_gap(index: int, gap: int) -> None:
    """Refill a bucket that was full, so that only full buckets lie between a key and its home."""
    buckets, step = header_at(index, 0).buckets, 1
    while step < buckets:
        bucket = bucket_at(index, gap + step, buckets)
        is_last = empty_slots(bucket) != 0  # no key has gone past a bucket with room
        for slot in range(SLOTS):
            distance = _distance(index, gap + step, slot)
            if distance >= step:
                target = bucket_at(index, gap, buckets)
                key, row = load_i64(bucket + 8 * slot), load_u32(bucket + ROWS_AT + 4 * slot) - 1
                _fill(target, lowest_bit(empty_slots(target)), key, row)
                _empty(bucket, slot)
                gap, step = (gap + step) % buckets, 0
                _shorten_reach(index, (gap - distance) % buckets)
                break
        if is_last:
            return
        step += 1


@inline
def _insert(index: int, key: int, row: int) -> None:
    header = header_at(index, 0)
    buckets = header.buckets
    home, distance = home_of(key, header.seed, buckets), 0
    while not empty_slots(bucket_at(index, home + distance, buckets)):
        distance += 1
    reach_at = bucket_at(index, home, buckets) + REACH_AT
    if distance > load_u32(reach_at):
        release_u32(reach_at, distance)
    bucket = bucket_at(index, home + distance, buckets)
    _fill(bucket, lowest_bit(empty_slots(bucket)), key, row)


@inline
def _remove(index: int, key: int) -> int:
    header = header_at(index, 0)
    buckets = header.buckets
    home = home_of(key, header.seed, buckets)
    for number in range(home, home + load_u32(bucket_at(index, home, buckets) + REACH_AT) + 1):
        bucket = bucket_at(index, number, buckets)
        empty = empty_slots(bucket)
        slots = slots_like(bucket, key) & ~empty
        if slots:
            row = _empty(bucket, lowest_bit(slots))
            if number != home:
                _shorten_reach(index, home)
            if not empty:
                _close_gap(index, number % buckets)
            return row
    return NO_ROW


@jit
def insert_keys(index: int, keys: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
    """Add the keys that are absent, for which there must be room.

    Returns the position of the first that was present, or -1.
    """
    first_present, added = -1, 0
    for at in range(len(keys)):
        _request(index, keys[min(at + _KEYS_AHEAD, len(keys) - 1)])
        key = keys[at]
        if row_of(index, key) == NO_ROW:
            _insert(index, key, rows[at])
            added += 1
        elif first_present < 0:
            first_present = at
    release_i64(index, header_at(index, 0).count + added)
    return first_present


@jit
def remove_keys(index: int, keys: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
    """Remove the keys that are present, list their rows in `rows`, and return how many."""
    removed = 0
    for at in range(len(keys)):
        _request(index, keys[min(at + _KEYS_AHEAD, len(keys) - 1)])
        rows[removed] = _remove(index, keys[at])
        removed += rows[removed] != NO_ROW
    release_i64(index, header_at(index, 0).count - removed)
    return removed


@jit
def scatter_keys(index: int, keys_by_row: NDArray[np.int64]) -> None:
    """Write each key at its row."""
    buckets = header_at(index, 0).buckets
    for number in range(buckets):
        bucket = bucket_at(index, number, buckets)
        for slot in range(SLOTS):
            stored = load_u32(bucket + ROWS_AT + 4 * slot)
            if stored:
                keys_by_row[stored - 1] = load_i64(bucket + 8 * slot)
