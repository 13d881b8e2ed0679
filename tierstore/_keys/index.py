"""The writer's side of a key index: it decides which key has which row.

The order of the stores in its compiled loops keeps the rules in `buckets.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import address_of, load_i64, load_u32, prefetch, release_i64, release_u32
from tierstore._keys.buckets import (
    BUCKET_BYTES,
    HEADER,
    MOST_ROWS,
    NO_ROW,
    REACH_AT,
    ROWS_AT,
    SLOTS,
    bucket_at,
    bucket_count,
    empty_slots,
    find_rows,
    header_at,
    home_of,
    index_bytes,
    key_count,
    lowest_bit,
    row_of,
    slots_like,
)
from tierstore._keys.given import given_key, key_vector, read_keys

_KEYS_AHEAD = 16
_BLOCK_WORDS = 64
_BLOCK_ROWS = 64 * _BLOCK_WORDS


class ReservedRows(NamedTuple):
    """Where an upsert's rows go. It holds until the index next changes."""

    rows: NDArray[np.int64]
    """For each key as given. A key that is given twice has the same row twice."""
    is_new: NDArray[np.bool_]
    """For each key as given, whether it is absent. No reader can see the rows of those."""
    new_keys: NDArray[np.int64]
    """Distinct, in the order in which they first appear."""
    new_rows: NDArray[np.int64]
    """Theirs, ascending."""


class UsedRows:
    """A bit for each row, and a count for each block, so that a search passes over full blocks."""

    def __init__(self, max_rows: int) -> None:
        self._words = np.zeros(-(-max_rows // 64), np.int64)
        self._counts = np.zeros(-(-max_rows // _BLOCK_ROWS), np.int16)
        self.nbytes = self._words.nbytes + self._counts.nbytes

    def mark(self, rows: NDArray[np.int64], *, used: bool) -> int:
        """Mark rows as used or free, and return how many were not so before."""
        return _mark(self._words, self._counts, rows, used)

    def lowest_free(self, count: int) -> NDArray[np.int64]:
        """Return the lowest `count` free rows, in order. There must be so many."""
        rows = np.empty(count, np.int64)
        _list_free(self._words, self._counts, rows)
        return rows

    def are_used(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return whether each row is used. Those past the last are not."""
        words = self._words.take(rows >> 6, mode="clip")
        return (words >> (rows & 63) & 1 != 0) & (rows >> 6 < len(self._words))

    def listed(self) -> NDArray[np.int64]:
        """Return the used rows, in order."""
        words = self._words[: len(np.trim_zeros(self._counts, "b")) * _BLOCK_WORDS]
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))


class KeyIndex:
    """An index in the caller's memory, which readers probe at `address`. One writer at a time.

    Parameters
    ----------
    name
        The table's, for messages.
    memory
        ``index_bytes(max_rows)`` zeroed bytes, which should start a cache line.
    max_rows
        Rows are numbered below this.
    seed
        Any 64 bits. Keys cannot be chosen to collide by someone who does not know them.
    wait_for_readers
        Returns when every read that began before the call has ended.
    readers_have_left
        Likewise, but may give up, and returns whether they have. It is tried first.
    """

    def __init__(
        self,
        name: str,
        memory: NDArray[np.uint8],
        max_rows: int,
        *,
        seed: int,
        wait_for_readers: Callable[[], object],
        readers_have_left: Callable[[], bool] | None = None,
    ) -> None:
        self.max_rows = check_int(f"max_rows of table {name!r}", max_rows, 0, MOST_ROWS)
        self.address = _start_index(memory, max_rows, seed)
        self._name, self._memory, self._seed = name, memory, seed
        self._used, self._wait_for_readers = UsedRows(max_rows), wait_for_readers
        self._readers_have_left = readers_have_left
        self._may_be_read: list[NDArray[np.int64]] = []  # free rows that a reader may still hold

    def __len__(self) -> int:
        return key_count(self._memory)

    @property
    def nbytes(self) -> int:
        """The size of the index, and of what the writer keeps beside it."""
        return index_bytes(self.max_rows) + self._used.nbytes

    def build(self, keys: object, rows: NDArray[np.int64] | None = None) -> None:
        """Fill a new index: key i gets ``rows[i]``, or row i. After an error, discard the index."""
        bits = key_vector("keys", keys)
        check_room(self._name, 0, len(bits), self.max_rows)
        rows = np.arange(len(bits)) if rows is None else np.array(rows, np.int64)
        in_range = rows.shape == bits.shape and ((rows >= 0) & (rows < self.max_rows)).all()
        if not in_range or self._used.mark(rows, used=True) != len(rows):
            raise InvalidValueError(
                f"table {self._name!r}: each key must have a row of its own, below {self.max_rows}"
            )
        if (at := _insert_keys(self.address, bits, rows)) >= 0:
            raise InvalidValueError(
                f"table {self._name!r}: the key {given_key(keys, at)} is repeated, at positions "
                f"{np.argmax(bits == bits[at])} and {at}"
            )

    def find(self, keys: object) -> NDArray[np.int64]:
        """Return each key's row, or `NO_ROW`."""
        return find_rows(self.address, read_keys("keys", keys))

    def reserve(self, keys: object) -> ReservedRows:
        """Choose rows for the keys that are absent. Nothing changes until `publish`.

        They get the lowest free rows, so a table's rows stay in as few pages as they can.
        """
        bits = key_vector("keys", keys)
        rows = find_rows(self.address, bits)
        is_new = rows == NO_ROW
        absent = bits[is_new]
        first = _first_positions(absent, self._seed)
        is_first = first == np.arange(len(absent))
        new_keys = absent[is_first]
        check_room(self._name, len(self), len(new_keys), self.max_rows)
        new_rows = self._unread_rows(len(new_keys))
        rows[is_new] = new_rows[np.cumsum(is_first)[first] - 1]
        return ReservedRows(rows, is_new, new_keys, new_rows)

    def publish(self, reservation: ReservedRows) -> None:
        """Let readers find the new keys, whose rows must have been written."""
        self._used.mark(reservation.new_rows, used=True)
        _insert_keys(self.address, reservation.new_keys, reservation.new_rows)

    def delete(self, keys: object) -> NDArray[np.int64]:
        """Remove those of the keys that are present, and return their rows.

        It does not wait, so running readers may still read those rows: leave them as they are.
        """
        bits = key_vector("keys", keys)
        rows = np.empty(len(bits), np.int64)
        rows = rows[: _remove_keys(self.address, bits, rows)]
        if len(rows):
            self._may_be_read.append(rows.copy())
        self._used.mark(rows, used=False)
        return rows

    def have_keys(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return whether each row belongs to a key."""
        return self._used.are_used(rows)

    def items(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return every key and its row, in the order of the rows, as `build` takes them."""
        rows = self._used.listed()
        keys = np.empty(rows[-1] + 1 if len(rows) else 0, np.int64)
        _scatter_keys(self.address, keys)
        return keys if len(keys) == len(rows) else keys[rows], rows

    def _unread_rows(self, count: int) -> NDArray[np.int64]:
        """Return free rows that no reader holds. A stopped reader delays only the reuse of rows."""
        have_left = self._readers_have_left
        if count and self._may_be_read and not (have_left and have_left()):
            held = np.concatenate(self._may_be_read)
            if have_left and len(self) + len(held) + count <= self.max_rows:
                self._used.mark(held, used=True)
                try:
                    return self._used.lowest_free(count)
                finally:
                    self._used.mark(held, used=False)
            self._wait_for_readers()
        if count:
            self._may_be_read = []
        return self._used.lowest_free(count)


def check_room(name: str, held: int, added: int, max_rows: int) -> None:
    """Refuse to add more keys than a table has rows for."""
    if held + added > max_rows:
        raise CapacityError(
            f"table {name!r} has {held} keys, and {added} more would pass its max_rows of "
            f"{max_rows}; delete some, or build it with a larger max_rows"
        )


def _start_index(memory: NDArray[np.uint8], max_rows: int, seed: int) -> int:
    """Write the header of an empty index, and return its address."""
    if memory.nbytes < index_bytes(max_rows) or address_of(memory) % 8:
        raise InvalidValueError(f"the index needs {index_bytes(max_rows)} aligned bytes")
    signed_seed = (seed + 2**63) % 2**64 - 2**63
    memory[: HEADER.itemsize].view(HEADER)[0] = 0, bucket_count(max_rows), signed_seed
    return address_of(memory)


def _first_positions(keys: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """Return for each key the position where it first appears."""
    memory, positions = np.zeros(index_bytes(len(keys)), np.uint8), np.arange(len(keys))
    index = _start_index(memory, len(keys), seed)
    return positions if _insert_keys(index, keys, positions) < 0 else find_rows(index, keys)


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
def _insert_keys(index: int, keys: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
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
def _remove_keys(index: int, keys: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
    """Remove the keys that are present, list their rows in `rows`, and return how many."""
    removed = 0
    for at in range(len(keys)):
        _request(index, keys[min(at + _KEYS_AHEAD, len(keys) - 1)])
        rows[removed] = _remove(index, keys[at])
        removed += rows[removed] != NO_ROW
    release_i64(index, header_at(index, 0).count - removed)
    return removed


@jit
def _scatter_keys(index: int, keys_by_row: NDArray[np.int64]) -> None:
    """Write each key at its row."""
    buckets = header_at(index, 0).buckets
    for number in range(buckets):
        bucket = bucket_at(index, number, buckets)
        for slot in range(SLOTS):
            stored = load_u32(bucket + ROWS_AT + 4 * slot)
            if stored:
                keys_by_row[stored - 1] = load_i64(bucket + 8 * slot)


@jit
def _mark(
    words: NDArray[np.int64], counts: NDArray[np.int16], rows: NDArray[np.int64], used: bool
) -> int:
    changed = 0
    for row in rows:
        if (words[row >> 6] >> (row & 63) & 1) != used:
            words[row >> 6] ^= 1 << (row & 63)
            counts[row // _BLOCK_ROWS] += 1 if used else -1
            changed += 1
    return changed


@jit
def _list_free(
    words: NDArray[np.int64], counts: NDArray[np.int16], rows: NDArray[np.int64]
) -> None:
    listed = 0
    for block in range(len(counts)):
        if counts[block] == _BLOCK_ROWS:
            continue
        for word in range(block * _BLOCK_WORDS, min((block + 1) * _BLOCK_WORDS, len(words))):
            free = ~words[word]
            while free:
                if listed == len(rows):
                    return
                rows[listed] = 64 * word + lowest_bit(free)
                listed += 1
                free &= free - 1
