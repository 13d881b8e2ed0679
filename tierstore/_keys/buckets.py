"""How a key index lies in memory, and how a reader finds keys in it without waiting.

An index is a header and then *buckets*, each one cache line::

    5 keys of 8 bytes | their 5 rows of 4 bytes, plus one, so that 0 is an empty slot | reach

A key's hash names its *home* bucket. If that is full, the key lies in the first bucket after it
that has room, and the home's *reach* says how many buckets on the farthest such key is. When a key
is removed, others move back to fill its slot, so nothing is left behind to slow later probes.

Readers rely on three rules, which `index.py` keeps after each single store.

1. A key moves only toward its home. It is written to the new slot before it leaves the old one,
   and the reach falls after that. So a reader that loads the reach, and then looks from the
   farthest bucket back to the home, cannot be passed by the key that it seeks.
2. A slot's key changes only while the slot is empty.
3. A row that leaves a slot does not come back to it while a reader runs, because a freed row gets
   a new key only after a wait for readers. With rule 2, a key that was loaded between two equal
   loads of the row is that row's key.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from tierstore._base.jit import c_function, inline, jit
from tierstore._base.raw import (
    I32,
    I64,
    acquire_i64,
    acquire_u32,
    address_of,
    call_named,
    int_record,
    load_i32,
    load_i64,
    load_item,
    load_u32,
    pointer,
    prefetch,
    primitive,
    rarely,
    record_reader,
    stack_words,
    store_item,
)

SLOTS, BUCKET_BYTES, HEADER_BYTES = 5, 64, 64
ROWS_AT, REACH_AT = 40, 60
NO_ROW = -1
MOST_ROWS = 2**32 - 1

HEADER = int_record(
    "count "  # of keys; first, since atomics find it by address
    "buckets seed"
)
header_at = record_reader(HEADER)

_KEYS_AHEAD = 32
# A key that may be away from home is put off to the end of its block, while its buckets arrive.
_BLOCK_KEYS = 512
_new_list = stack_words(_BLOCK_KEYS)
_int = types.int64


def bucket_count(max_rows: int) -> int:
    """Return enough buckets for 3.4 keys in each, which leaves nine keys in ten at home."""
    return max_rows * 5 // 17 + 1


def index_bytes(max_rows: int) -> int:
    """Return the size of an index for `max_rows` keys: about 18.8 bytes for each."""
    return HEADER_BYTES + BUCKET_BYTES * bucket_count(max_rows)


def key_count(index: NDArray[np.uint8]) -> int:
    """Return how many keys an index held after its last complete change."""
    return int(index[: HEADER.itemsize].view(HEADER)["count"][0])


def list_keys(index: NDArray[np.uint8]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the keys of an index and their rows, which ascend, without the writer's help."""
    buckets = index[HEADER_BYTES:].reshape(-1, BUCKET_BYTES)
    slots = buckets[:, ROWS_AT:REACH_AT].view(np.uint32)
    # A writer that was killed while it moved a key has left it in two slots.
    rows, places = np.unique(slots[slots > 0], return_index=True)
    return buckets[:, :ROWS_AT].view(np.int64)[slots > 0][places], rows.astype(np.int64) - 1


@primitive(_int(_int, _int, _int))
def home_of(builder: Any, key: Any, seed: Any, buckets: Any) -> Any:
    """Return a number below `buckets` that depends on every bit of `key` and `seed`."""
    mixed = builder.xor(key, seed)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):  # MurmurHash3's
        mixed = builder.xor(mixed, builder.lshr(mixed, I64(33)))
        mixed = builder.mul(mixed, I64(multiplier - 2**64))
    # A product of 32 bits by 32, which every CPU has as a vector instruction.
    scaled = builder.mul(builder.lshr(mixed, I64(32)), builder.and_(buckets, I64(2**32 - 1)))
    return builder.lshr(scaled, I64(32))


@jit
def spread_keys(keys: NDArray[np.int64], seed: int, count: int) -> NDArray[np.int64]:
    """Hash each key to a number below `count`. The seed must not be that of an index of them."""
    numbers = np.empty(len(keys), np.int64)
    for at, key in enumerate(keys):
        numbers[at] = home_of(key, seed, count)
    return numbers


def _emit_equal_slots(builder: Any, address: Any, value: Any, first_lane: int) -> Any:
    """Compare eight elements at `address` with `value`, and keep a bit for each slot's."""
    vector = ir.VectorType(value.type, 8)
    one = builder.insert_element(vector(None), value, I32(0))
    wanted = builder.shuffle_vector(one, one, ir.VectorType(I32, 8)(None))
    held = builder.load(pointer(builder, address, vector), align=8)
    bits = builder.bitcast(builder.icmp_unsigned("==", held, wanted), ir.IntType(8))
    return builder.and_(builder.lshr(builder.zext(bits, I64), I64(first_lane)), I64(2**SLOTS - 1))


@primitive(_int(_int, _int))
def slots_like(builder: Any, bucket: Any, key: Any) -> Any:
    """Return a bit for each slot that may hold `key`. It may be empty, or changing."""
    return _emit_equal_slots(builder, bucket, key, 0)


@primitive(_int(_int))
def empty_slots(builder: Any, bucket: Any) -> Any:
    """Return a bit for each empty slot. For the writer only."""
    return _emit_equal_slots(builder, builder.add(bucket, I64(ROWS_AT - 8)), I32(0), 2)


@primitive(_int(_int))
def lowest_bit(builder: Any, bits: Any) -> Any:
    """Return the number of the lowest bit that is set. One must be."""
    return call_named(builder, "llvm.cttz.i64", I64, [bits, ir.IntType(1)(1)])


@primitive(types.void())
def order_loads(builder: Any) -> None:
    """Order earlier loads before later ones."""
    builder.fence("acquire")


@inline
def bucket_at(index: int, number: int, buckets: int) -> int:
    """Return a bucket's address. Numbers below twice `buckets` go round to the start."""
    return index + HEADER_BYTES + BUCKET_BYTES * (number - buckets if number >= buckets else number)


@inline
def row_in_slot(bucket: int, slot: int, key: int) -> int:
    """Return the row of `key` if it is in this slot, else `NO_ROW`."""
    stored = acquire_u32(bucket + ROWS_AT + 4 * slot)
    if rarely(acquire_i64(bucket + 8 * slot) != key):
        return NO_ROW
    if rarely(load_u32(bucket + ROWS_AT + 4 * slot) != stored):
        return NO_ROW
    return stored - 1


@inline
def row_of(index: int, key: int) -> int:
    """Return the row of `key`, or `NO_ROW` if it was absent at some moment of this call."""
    header = header_at(index, 0)
    buckets = header.buckets
    home = home_of(key, header.seed, buckets)
    reach = acquire_u32(bucket_at(index, home, buckets) + REACH_AT)
    for number in range(home + reach, home - 1, -1):
        bucket = bucket_at(index, number, buckets)
        slots = slots_like(bucket, key)
        while slots:
            row = row_in_slot(bucket, lowest_bit(slots), key)
            if row != NO_ROW:
                return row
            slots &= slots - 1
        order_loads()  # if the key was seen to have left, its new slot is seen too
    return NO_ROW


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
def _key_at(keys: int, key_bytes: int, at: int) -> int:
    return load_i64(keys + 8 * at) if key_bytes == 8 else load_i32(keys + 4 * at)


@inline
def _probe(index: int, keys: int, key_bytes: int, count: int, rows: int, unknown: int) -> int:
    header = header_at(index, 0)
    buckets, seed, first_bucket = header.buckets, header.seed, index + HEADER_BYTES
    last_bucket = first_bucket + BUCKET_BYTES * (buckets - 1)
    put_off, unknown_count = _new_list(), 0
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
            home, key = load_i64(rows + 8 * at), _key_at(keys, key_bytes, at)
            row = _row_in_bucket(home, key)
            if rarely(row == NO_ROW):
                reach = acquire_u32(home + REACH_AT)
                # Without a branch, and nearly always far enough.
                prefetch(home + BUCKET_BYTES * min(1, reach))
                prefetch(home + BUCKET_BYTES * min(2, reach))
                # With no reach, a second look at the home settles it: see rule 1.
                is_open = (reach | slots_like(home, key)) != 0
                store_item(put_off, np.int64, waiting, at)
                waiting += is_open
                unknown_count += not is_open
                row = home if is_open else unknown
            store_item(rows, np.int64, at, row)
        for entry in range(waiting):
            at = load_i64(put_off + 8 * entry)
            key, next_bucket = _key_at(keys, key_bytes, at), load_i64(rows + 8 * at) + BUCKET_BYTES
            row = _row_in_bucket(min(next_bucket, last_bucket), key)
            if row == NO_ROW:
                row = row_of(index, key)
            unknown_count += row == NO_ROW
            store_item(rows, np.int64, at, unknown if row == NO_ROW else row)
    return unknown_count


def probe(index: int, keys: int, key_bytes: int, count: int, rows: int, unknown: int) -> int:
    """Write the int64 row of each key, or `unknown`, and return how many were unknown.

    `index`, `keys` and `rows` are addresses, and `rows` must not overlap `keys`. Any process may
    call it at any time, but must count as a reader from before the call until it has used the rows:
    a row that it found may otherwise go to another key.
    """
    if key_bytes == 8:
        return _probe(index, keys, 8, count, rows, unknown)
    return _probe(index, keys, 4, count, rows, unknown)
