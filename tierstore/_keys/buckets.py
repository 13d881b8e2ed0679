"""How a key index lies in memory, and how a reader finds one key in it without waiting.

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

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    I32,
    I64,
    acquire_i64,
    acquire_u32,
    call_named,
    int_record,
    load_u32,
    pointer,
    primitive,
    rarely,
    record_reader,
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

_int = types.int64


def bucket_count(max_rows: int) -> int:
    """Return enough buckets for 3.4 keys in each, which leaves nine keys in ten at home."""
    return max_rows * 5 // 17 + 1


def index_bytes(max_rows: int) -> int:
    """Return the size of an index for `max_rows` keys: about 18.8 bytes for each."""
    return HEADER_BYTES + BUCKET_BYTES * bucket_count(max_rows)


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
