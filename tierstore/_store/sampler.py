"""The buffers that lookups note sampled pages in, and the counts that an epoch makes of them."""

import collections
import dataclasses
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._engine.counts import PageCounts, count_pages, merge_counts
from tierstore._kernels.records import BUFFER, TALLY
from tierstore._kernels.sampling import BUFFER_PAGES, HEAVY_RATE, LIGHT_PAGES, drain_buffer

_MOST_BUFFERS = 64
# Aiming below a buffer's size lets traffic vary a little without the buffer being halved.
_TARGET_FILL = 0.85
# Spacing, in words, that keeps two buffers' counters off each other's cache lines.
_GAP_WORDS = 16
_FOLD_BYTES = 16 << 20
_BYTES_A_CALL = 128
_NO_PAGES = np.zeros(0, np.uint32)


class Totals(NamedTuple):
    """Since the store was built."""

    lookups: NDArray[np.int64]
    """For each table, exact."""
    skipped: NDArray[np.int64]


class Sampler:
    """With a `rate` of None, samples as many ids as the buffers hold, evenly over the epoch.

    At a fixed rate nothing may be dropped, so each call hands its sampled pages to `keep`, which
    folds them into counts from time to time. Memory is then bounded by the pages touched.
    """

    def __init__(self, tables: int, rate: float | None, cpus: int, seed: int) -> None:
        self.fixed_rate = rate
        self._tables = tables
        self._rng = np.random.default_rng(seed)
        count = min(2 * cpus, _MOST_BUFFERS)
        self._pages = np.zeros((count + 1, BUFFER_PAGES if rate is None else 0), np.uint32)
        self._totals = np.zeros((count, tables + _GAP_WORDS // 2), TALLY)
        self.buffers = np.zeros(count, BUFFER)
        self.buffers["rate"] = 1.0 if rate is None else rate
        # One seed for all, so that a run does not depend on which buffer its thread hashes to.
        self.buffers["random"] = self._rng.integers(1, 1 << 63)
        for index, buffer in enumerate(self.buffers):
            buffer["pages"] = address_of(self._pages[index]) if rate is None else 0
            buffer["totals"] = address_of(self._totals[index])
        self._kept: collections.deque[NDArray[np.uint32]] = collections.deque()
        self._kept_bytes = 0
        self._folded = count_pages(_NO_PAGES)
        self._fold_lock = threading.Lock()
        self.drain()  # compiles

    @property
    def size_bytes(self) -> int:
        """The most that the buffers take."""
        return self._pages.nbytes + self._totals.nbytes

    def keep(self, pages: NDArray[np.uint32]) -> None:
        """Add the pages that one call sampled at the fixed rate."""
        self._kept.append(pages.copy())
        self._kept_bytes += pages.nbytes + _BYTES_A_CALL
        is_due = self._kept_bytes > _FOLD_BYTES + self._folded.pages.nbytes
        if is_due and self._fold_lock.acquire(blocking=False):
            try:
                self._fold()
            finally:
                self._fold_lock.release()

    def has_lookups(self) -> bool:
        """Return whether anything was read since the last `drain`."""
        return bool(self.buffers["lookups"].any())

    def drain(self) -> PageCounts:
        """Return what was sampled since the last call. One caller at a time."""
        rate = self.fixed_rate
        if rate is None:
            rate = _rate_for(int(self.buffers["lookups"].sum()))
        lookups, parts, scratch = 0, [], self._pages[-1]
        for index in range(len(self.buffers)):
            address = address_of(self.buffers) + index * BUFFER.itemsize
            count, part_lookups, part_rate = drain_buffer(address, scratch, float(rate))
            lookups += part_lookups
            if count:
                parts.append((scratch[:count].copy(), part_rate))
        if self.fixed_rate is None:
            return self._even_counts(parts, lookups, rate)
        with self._fold_lock:
            self._fold()
            folded, self._folded = self._folded, count_pages(_NO_PAGES)
        return PageCounts(folded.pages, folded.counts, lookups, rate)

    def totals(self) -> Totals:
        """Return the counters, without holding up any lookup."""
        totals = self._totals[:, : self._tables]
        return Totals(totals["read"].sum(axis=0), totals["skipped"].sum(axis=0))

    def peek(self) -> list[PageCounts]:
        """Return what the next `drain` will count. Running lookups may blur it a little."""
        if self.fixed_rate is not None:
            parts = [self._folded, count_pages(np.concatenate([_NO_PAGES, *self._kept.copy()]))]
            return [dataclasses.replace(part, sample_rate=self.fixed_rate) for part in parts]
        return [
            count_pages(pages[: buffer["count"]], sample_rate=float(buffer["rate"]))
            for buffer, pages in zip(self.buffers.copy(), self._pages, strict=False)
            if buffer["count"]
        ]

    def stop(self) -> None:
        """In a forked child: nothing will be drained, and a lock's holder did not come along."""
        self.fixed_rate = 0.0
        self.buffers["lock"] = self.buffers["rate"] = 0

    def _even_counts(
        self, parts: list[tuple[NDArray[np.uint32], float]], lookups: int, next_rate: float
    ) -> PageCounts:
        """Thin all buffers to one rate, so that no thread's ids weigh more than another's."""
        rate = min((part_rate for _, part_rate in parts), default=next_rate)
        if lookups * rate > 2 * BUFFER_PAGES:
            rate = min(rate, next_rate)
        thinned = [
            pages if part_rate == rate else pages[self._rng.random(len(pages)) * part_rate < rate]
            for pages, part_rate in parts
        ]
        return count_pages(np.concatenate([_NO_PAGES, *thinned]), lookups, rate)

    def _fold(self) -> None:
        self._kept_bytes = 0
        if parts := [self._kept.popleft() for _ in range(len(self._kept))]:
            counts = count_pages(np.concatenate(parts))
            self._folded = merge_counts([self._folded, counts]) if self._folded.lookups else counts


def _rate_for(lookups: int) -> float:
    """Return the highest rate at which so many lookups would not have a buffer halved."""

    def fitting(pages: int) -> float:
        return 1 / max(lookups / (_TARGET_FILL * pages), 1)

    return max(fitting(LIGHT_PAGES), min(fitting(BUFFER_PAGES), HEAVY_RATE))
