"""Which rows of a keyed table have a key. Only the writer needs to know."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._keys.buckets import lowest_bit

_BLOCK_WORDS = 64
_BLOCK_ROWS = 64 * _BLOCK_WORDS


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
