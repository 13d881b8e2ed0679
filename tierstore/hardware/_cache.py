"""The CPU cache in the model: the hottest pages stay in it, and their reads reach no tier."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A page's score halves in this many reads for each page that the cache holds: long enough to
# tell steady pages from passing ones, as a cache's replacement does.
_HALF_LIFE_READS_PER_PAGE = 16

# Pages are ranked by the top bits of a float32, which tell densities apart to within 2%, and are
# few enough for a radix sort.
_DROPPED_BITS = 17


class _Scored(NamedTuple):
    pages: NDArray[np.int64]  # ascending
    sizes: NDArray[np.int64]
    scores: NDArray[np.float64]


class CpuCache:
    """Holds the pages with the most recent reads for their size. Placement has no effect on it."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._held = _Scored(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        self._waiting: list[_Scored] = []
        self._waiting_pages = 0

    def misses(
        self,
        pages: NDArray[np.int64],
        reads: NDArray[np.float64],
        page_bytes: NDArray[np.int64],
        page_rows: NDArray[np.int64],
    ) -> NDArray[np.float64]:
        """Take in an epoch's reads of ascending pages; return how many of each went to memory."""
        if self._capacity_bytes == 0 or len(pages) == 0:
            return reads
        misses = reads * self._lacks(pages)
        self._waiting.append(_Scored(pages, page_bytes, reads))
        self._waiting_pages += len(pages)
        # A large cache is ranked again only every few epochs, so the cost follows the reads.
        if self._waiting_pages < len(self._held.pages):
            return misses
        self._rank()
        # A page that enters the cache must first be read from memory, row by row.
        saved = np.flatnonzero(misses > page_rows)
        saved = saved[~self._lacks(pages[saved])]
        misses[saved] = np.broadcast_to(page_rows, misses.shape)[saved]
        return misses

    def _lacks(self, pages: NDArray[np.int64]) -> NDArray[np.bool_]:
        held = self._held.pages
        return np.take(held if len(held) else [-1], held.searchsorted(pages), mode="clip") != pages

    def _rank(self) -> None:
        parts, self._waiting, self._waiting_pages = self._waiting, [], 0
        half_life = _HALF_LIFE_READS_PER_PAGE * self._capacity_bytes / parts[-1].sizes.mean()
        decay = 0.5 ** (sum(part.scores.sum() for part in parts) / half_life)
        parts.append(self._held._replace(scores=self._held.scores * decay))
        pages, sizes, scores = map(np.concatenate, zip(*parts, strict=True))
        order = pages.argsort(kind="stable")  # this kind merges runs that already ascend
        starts = np.flatnonzero(np.diff(pages[order], prepend=-1))
        distinct, scores = order[starts], np.add.reduceat(scores[order], starts)
        sizes = sizes[distinct]
        levels = (scores / sizes).astype(np.float32).view(np.uint32) >> _DROPPED_BITS
        densest = (~levels.astype(np.uint16)).argsort(kind="stable")
        kept = np.sort(densest[np.cumsum(sizes[densest]) <= self._capacity_bytes])
        self._held = _Scored(pages[distinct[kept]], sizes[kept], scores[kept])
