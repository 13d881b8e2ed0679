"""Compiled hashing: seeded randomness without state, and numbers for 64-bit keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.sizes import next_power_of_two
from tierstore.traces._core.blocks import Ints

_U = np.uint64


@inline
def mix(state: Any, value: Any) -> Any:
    """Return 64 well-mixed bits of both arguments, by SplitMix64's finaliser."""
    bits = _U(state) + (_U(value) + _U(1)) * _U(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> _U(27))) * _U(0x94D049BB133111EB)
    return bits ^ (bits >> _U(31))


@inline
def uniform(bits: Any) -> Any:
    """Return random bits as a float from 0 up to, but not including, 1."""
    return np.int64(bits >> _U(11)) * 2.0**-53


@inline
def bit_width(size: int) -> Any:
    """Return the `width` that `shuffled` needs for this size."""
    width = 2
    while (1 << width) < size:
        width += 1
    return width


@inline
def shuffled(position: int, size: int, width: int, key: Any) -> Any:
    """Return where the permutation of ``range(size)`` that `key` chooses sends `position`.

    Each step is a bijection on `width` bits, and a value past `size` goes round again, so a table
    of any size is shuffled without memory.
    """
    mask, half = (_U(1) << _U(width)) - _U(1), _U((width + 1) // 2)
    value = _U(position)
    while True:
        for turn in range(3):
            value = ((value + (key >> _U(16 * turn))) * _U(0x9E3779B97F4A7C15)) & mask
            value ^= value >> half
        if value < _U(size):
            return np.int64(value)


class KeyIndex:
    """Numbers 64-bit keys from 0, in the order in which they are first seen."""

    _STEP = 1 << 16
    """Keys added between checks for room, so that the table's size follows the distinct keys."""

    def __init__(self) -> None:
        self._slots = np.zeros((0, 2), np.int64)  # a key, and its number plus one
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, keys: Ints) -> Ints:
        """Return the number of each key."""
        keys = np.require(keys, np.int64, ["C", "W"])
        numbers = np.empty(len(keys), np.int64)
        for start in range(0, len(keys), self._STEP):
            part = slice(start, start + self._STEP)
            self._reserve(self._count + len(keys[part]))
            self._count = _number_keys(self._slots, self._count, keys[part], numbers[part])
        return numbers

    def _reserve(self, count: int) -> None:
        if (least := count * 3 // 2 + 1) > len(self._slots):
            used = self._slots[self._slots[:, 1] > 0]
            keys = np.empty(self._count, np.int64)
            keys[used[:, 1] - 1] = used[:, 0]
            self._slots = np.zeros((next_power_of_two(least), 2), np.int64)
            _number_keys(self._slots, 0, keys, np.empty_like(keys))


class RowSet:
    """Counts the distinct rows of a table of known size, in one bit a row."""

    _MAX_BITMAP_ROWS = 1 << 32

    def __init__(self, rows: int) -> None:
        self._sparse = KeyIndex() if rows > self._MAX_BITMAP_ROWS else None
        self._bits = np.zeros(rows // 8 + 1 if self._sparse is None else 0, np.uint8)
        self._count = 0

    def __len__(self) -> int:
        return self._count if self._sparse is None else len(self._sparse)

    def add(self, rows: Ints) -> None:
        """Note `rows`, which the caller has checked against the table's size."""
        if self._sparse is None:
            self._count += _mark_rows(self._bits, np.require(rows, np.int64, ["C", "W"]))
        else:
            self._sparse.add(rows)


@jit
def _number_keys(slots: Ints, count: int, keys: Ints, numbers: Ints) -> int:
    mask = len(slots) - 1
    for position in range(len(keys)):
        key = keys[position]
        slot = np.int64(mix(0, key)) & mask
        while slots[slot, 1] != 0 and slots[slot, 0] != key:
            slot = (slot + 1) & mask
        if slots[slot, 1] == 0:
            count += 1
            slots[slot, 0], slots[slot, 1] = key, count
        numbers[position] = slots[slot, 1] - 1
    return count


@jit
def _mark_rows(bits: NDArray[np.uint8], rows: Ints) -> int:
    new = 0
    for row in rows:
        byte = bits[row >> 3]
        new += 1 - ((byte >> (row & 7)) & 1)
        bits[row >> 3] = byte | (1 << (row & 7))
    return new
