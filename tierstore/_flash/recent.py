"""The pieces that were read last, kept so that no lookup or promotion need read them again.

They are appended to a log that wraps around, and found through a hash index. All threads and
processes share both with no lock, and any of them may stall or die in the middle of a write. So a
record is believed only if a private copy of it matches its 64-bit digest, which also covers its
place and its position in the log. A record whose digest is still 0 is being read from the disk.

A piece enters the index before it is read, and an update drops it after writing the file. So the
index never keeps a piece that is out of date.

The index is cut into sets of one cache line, whose entries are a tag and a position in words. The
log's size is a power of two, and the last record may run on past it.
"""

from typing import Any

import numpy as np

from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_i64,
    atomic_add,
    copy_bytes,
    fence,
    load_i64,
    load_item,
    prefetch,
    prefetch_to_l2,
    release_i64,
    store_i64,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._flash.records import copy_at

FOUND, COMING, ABSENT = range(3)
LOG_BYTES_AN_ENTRY = 64
"""Of smaller pieces, the index keeps fewer than the log has room for."""

_MOST_PREFETCHED_BYTES = 1024  # the hardware fetches the rest
_POSITION_BITS = 44
_POSITION_MASK = (1 << _POSITION_BITS) - 1


@inline
def _record_words(piece: Any) -> int:
    return 1 + (piece.size + 7 >> 3)


@inline
def _mix(value: int) -> int:
    value *= 0x5851F42D4C957F2D
    value = (value ^ value >> 32 & 0xFFFFFFFF) * 0x2545F4914F6CDD1D
    return value ^ value >> 32 & 0xFFFFFFFF


@inline
def _digest(piece: Any, position: int) -> int:
    seed = total = _mix(_mix(piece.place) + position)
    for word in range(piece.size >> 3):
        total += _mix(load_item(piece.address, np.int64, word) ^ seed + word * 0x14057B7EF767814F)
    for byte in range(piece.size & -8, piece.size):
        total = _mix(total + load_item(piece.address, np.int8, byte))
    return total or 1


@inline
def _set_and_tag(tier: Any, place: int) -> tuple[int, int]:
    mixed = _mix(place)
    return tier.log_index + (mixed & tier.set_mask) * CACHE_LINE_BYTES, mixed >> _POSITION_BITS | 1


@inline
def _record(tier: Any, position: int) -> int:
    return tier.log + 8 * (position & tier.log_words - 1)


@inline
def expect(tier: Any, place: int) -> None:
    """Prefetch the part of the index that a place is in."""
    prefetch(_set_and_tag(tier, place)[0])


@inline
def expect_record(tier: Any, piece: Any) -> None:
    """Prefetch the record of a piece, if it has one."""
    entries, tag = _set_and_tag(tier, piece.place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        entry = load_i64(cell)
        if entry >> _POSITION_BITS == tag:
            record = _record(tier, entry)
            end = record + 8 + min(piece.size, _MOST_PREFETCHED_BYTES)
            for line in range(record & -CACHE_LINE_BYTES, end, CACHE_LINE_BYTES):
                prefetch_to_l2(line)


@inline
def find(tier: Any, piece: Any) -> int:
    """Copy a piece to its address if it is `FOUND`. Otherwise that may hold anything."""
    entries, tag = _set_and_tag(tier, piece.place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        entry = acquire_i64(cell)
        position = entry & _POSITION_MASK
        if entry >> _POSITION_BITS == tag:
            if load_i64(tier.log_head) - position & _POSITION_MASK > tier.log_words:
                continue
            digest = acquire_i64(_record(tier, position))
            if not digest:
                return COMING
            copy_bytes(piece.address, _record(tier, position) + 8, piece.size)
            if digest == _digest(piece, position):
                return FOUND
    return ABSENT


@inline
def announce_all(tier: Any, pieces: int, count: int, positions: int) -> None:
    """Make pieces `COMING`, and write at `positions` those that `keep` takes."""
    words = 0
    for index in range(count):
        words += _record_words(copy_at(pieces, index))
    # One addition for all, since each would wait for the cache miss of the store before it.
    position = atomic_add(tier.log_head, words)
    for index in range(count):
        piece = copy_at(pieces, index)
        store_word(positions + 8 * index, position & _POSITION_MASK)
        _announce(tier, piece, position & _POSITION_MASK)
        position += _record_words(piece)
    fence()


@inline
def _announce(tier: Any, piece: Any, position: int) -> None:
    store_i64(_record(tier, position), 0)
    entries, tag = _set_and_tag(tier, piece.place)
    oldest, greatest_age = entries, -1
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        entry = load_i64(cell)
        age = position - entry & _POSITION_MASK if entry else _POSITION_MASK
        if entry >> _POSITION_BITS == tag:
            age = _POSITION_MASK + 1
        if age > greatest_age:
            oldest, greatest_age = cell, age
    release_i64(oldest, tag << _POSITION_BITS | position)


@inline
def keep(tier: Any, piece: Any, position: int) -> None:
    """Fill in an announced piece from its address."""
    if load_i64(tier.log_head) - position & _POSITION_MASK <= tier.log_words:
        record = _record(tier, position)
        copy_bytes(record + 8, piece.address, piece.size)
        release_i64(record, _digest(piece, position))


@inline
def forget(tier: Any, place: int) -> None:
    """Make a piece `ABSENT`."""
    entries, tag = _set_and_tag(tier, place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        if load_i64(cell) >> _POSITION_BITS == tag:
            store_i64(cell, 0)
