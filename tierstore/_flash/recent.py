"""The pieces that were read last, kept so that no lookup or promotion need read them again.

They are appended to a log that wraps around, and found through a hash index. All threads and
processes share both with no lock, and any of them may stall or die in the middle of a write. So a
record is believed only if a private copy of it matches its 64-bit digest, which also covers its
place, its position in the log, and a *salt* by which all records can be disowned at once. A record
whose digest is still 0 is being read from the disk.
"""

from typing import Any

import numba

from tierstore._base.jit import inline
from tierstore._base.raw import (
    I64,
    acquire_i64,
    atomic_add,
    copy_bytes,
    int_record,
    load_i64,
    pointer,
    prefetch,
    prefetch_to_l2,
    primitive,
    record_reader,
    release_i64,
    store_i64,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._flash.records import want_at

FOUND, COMING, ABSENT = range(3)
LOG_BYTES_AN_ENTRY = 128
"""Default pages take twice this or more, which leaves the index half empty."""

RECENT = int_record(
    "index set_mask "  # a set is a cache line of entries: a tag, and a position in words
    "log log_words "  # a power of two; the last record may run on past it
    "head"  # the address of the count of words ever appended
)
recent_at = record_reader(RECENT)

_MOST_PREFETCHED_BYTES = 1024  # the hardware fetches the rest
_POSITION_BITS = 44
_POSITION_MASK = (1 << _POSITION_BITS) - 1


@inline
def words_of(size: int) -> int:
    """Return the words that a piece takes. Its buffer must have room for whole ones."""
    return (size + 7) >> 3


@primitive(numba.types.CPointer(numba.int64)(numba.int64))
def _as_words(builder: Any, address: Any) -> Any:
    return pointer(builder, address, I64)


@inline
def _mix(value: int) -> int:
    value *= 0x5851F42D4C957F2D
    value = (value ^ value >> 32 & 0xFFFFFFFF) * 0x2545F4914F6CDD1D
    return value ^ value >> 32 & 0xFFFFFFFF


@inline
def _digest(want: Any, position: int, salt: int) -> int:
    words = numba.carray(_as_words(want.address), words_of(want.size))  # vectorises
    seed = total = _mix(_mix(_mix(want.place) + position) + salt)
    for word in range(len(words)):
        total += _mix(words[word] ^ seed + word * 0x14057B7EF767814F)
    return total or 1


@inline
def _set_and_tag(recent: Any, place: int) -> tuple[int, int]:
    mixed = _mix(place)
    return recent.index + (mixed & recent.set_mask) * CACHE_LINE_BYTES, mixed >> _POSITION_BITS | 1


@inline
def _record(recent: Any, position: int) -> int:
    return recent.log + 8 * (position & recent.log_words - 1)


@inline
def expect(recent: Any, place: int) -> None:
    """Prefetch the part of the index that a place is in."""
    prefetch(_set_and_tag(recent, place)[0])


@inline
def expect_record(recent: Any, want: Any) -> None:
    """Prefetch the record of a piece, if it has one."""
    entries, tag = _set_and_tag(recent, want.place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        entry = load_i64(cell)
        if entry >> _POSITION_BITS == tag:
            record = _record(recent, entry)
            end = record + 8 + min(want.size, _MOST_PREFETCHED_BYTES)
            for line in range(record & -CACHE_LINE_BYTES, end, CACHE_LINE_BYTES):
                prefetch_to_l2(line)


@inline
def find(recent: Any, want: Any, salt: int) -> int:
    """Copy a piece to its want's address if it is `FOUND`. Otherwise that may hold anything."""
    entries, tag = _set_and_tag(recent, want.place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        entry = acquire_i64(cell)
        position = entry & _POSITION_MASK
        if entry >> _POSITION_BITS == tag:
            if load_i64(recent.head) - position & _POSITION_MASK > recent.log_words:
                continue
            digest = acquire_i64(_record(recent, position))
            if not digest:
                return COMING
            copy_bytes(want.address, _record(recent, position) + 8, 8 * words_of(want.size))
            if digest == _digest(want, position, salt):
                return FOUND
    return ABSENT


@inline
def announce_all(recent: Any, wants: int, count: int, positions: int) -> None:
    """Make pieces `COMING`, and write at `positions` those that `keep` takes."""
    words = 0
    for index in range(count):
        words += 1 + words_of(want_at(wants, index).size)
    # One addition for all, since each would wait for the cache miss of the store before it.
    position = atomic_add(recent.head, words)
    for index in range(count):
        want = want_at(wants, index)
        store_word(positions + 8 * index, position & _POSITION_MASK)
        _announce(recent, want, position & _POSITION_MASK)
        position += 1 + words_of(want.size)


@inline
def _announce(recent: Any, want: Any, position: int) -> None:
    store_i64(_record(recent, position), 0)
    entries, tag = _set_and_tag(recent, want.place)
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
def keep(recent: Any, want: Any, position: int, salt: int) -> None:
    """Fill in an announced piece from its want's address."""
    if load_i64(recent.head) - position & _POSITION_MASK <= recent.log_words:
        record = _record(recent, position)
        copy_bytes(record + 8, want.address, 8 * words_of(want.size))
        release_i64(record, _digest(want, position, salt))


@inline
def forget(recent: Any, place: int) -> None:
    """Make a piece `ABSENT`."""
    entries, tag = _set_and_tag(recent, place)
    for cell in range(entries, entries + CACHE_LINE_BYTES, 8):
        if load_i64(cell) >> _POSITION_BITS == tag:
            store_i64(cell, 0)
