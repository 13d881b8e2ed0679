"""Turns the pages that lookups sampled into the counts that an epoch shows the policy."""

import collections
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.counts import PageCounts, count_pages, merge_counts
from tierstore._kernels.sampling import BUFFER_PAGES, drain_buffer
from tierstore._store.segment.buffers import Buffers, has_pages
from tierstore._store.segment.manifest import Manifest

# An epoch on this many ids takes about 50 ms. With half as many, DRAM served 1.3 points less of
# drifting traffic on 4M pages. A thread can fill two buffers, so traffic may vary a little.
SAMPLED_IDS = 7 * BUFFER_PAGES // 4
_FOLD_BYTES = 16 << 20
_BYTES_A_CALL = 128
_NO_PAGES = np.zeros(0, np.uint32)


class BufferedSampler:
    """Samples up to about `SAMPLED_IDS` ids of all processes, evenly over the epoch."""

    def __init__(self, buffers: Buffers, most_rate: float, rng: np.random.Generator) -> None:
        self.buffers = buffers.own
        self._all, self._most_rate, self._rng = buffers, most_rate, rng

    def drain(self) -> PageCounts:
        """Return what was sampled since the last call. One caller at a time."""
        self._all.unlock_those_of_the_dead()
        next_rate = min(_rate_for(self._all.new_lookups()), self._most_rate)
        lookups, parts, scratch = 0, [], np.empty(BUFFER_PAGES, np.uint32)
        for buffer in self._all:
            count, part_lookups, part_rate = drain_buffer(buffer.address, scratch, next_rate)
            lookups += part_lookups
            if count:
                parts.append((scratch[:count].copy(), part_rate))
        # All buffers are thinned to one rate, so that no thread's ids weigh more than another's.
        rate = min((part_rate for _, part_rate in parts), default=next_rate)
        if lookups * rate > 2 * BUFFER_PAGES:
            rate = min(rate, next_rate)
        thinned = [
            pages if part_rate == rate else pages[self._rng.random(len(pages)) * part_rate < rate]
            for pages, part_rate in parts
        ]
        return count_pages(np.concatenate([_NO_PAGES, *thinned]), lookups, rate)

    def peek(self) -> list[PageCounts]:
        """Return what the next `drain` will count. Running lookups may blur it a little."""
        return [
            count_pages(pages[: record["count"]], sample_rate=float(record["rate"]))
            for record, _, pages in self._all
            if record["count"]
        ]

    def stop(self) -> None:
        """In a forked child: nothing will be drained, and a lock's holder did not come along."""
        self.buffers["lock"] = self.buffers["rate"] = 0


class FixedRateSampler:
    """Drops nothing, so each call hands its sampled pages to `keep`.

    They are folded into counts from time to time, which bounds memory by the pages touched.
    """

    def __init__(self, buffers: Buffers, rate: float) -> None:
        self.buffers, self.fixed_rate = buffers.own, rate
        self._all = buffers
        self._kept: collections.deque[NDArray[np.uint32]] = collections.deque()
        self._kept_bytes = 0
        self._folded = count_pages(_NO_PAGES)
        self._fold_lock = threading.Lock()

    def keep(self, pages: NDArray[np.uint32]) -> None:
        """Add the pages that one call sampled."""
        self._kept.append(pages.copy())
        self._kept_bytes += pages.nbytes + _BYTES_A_CALL
        is_due = self._kept_bytes > _FOLD_BYTES + self._folded.pages.nbytes
        if is_due and not self._fold_lock.locked():
            with self._fold_lock:
                self._fold()

    def drain(self) -> PageCounts:
        """Return what was sampled since the last call. One caller at a time."""
        rate = self.fixed_rate
        lookups = sum(drain_buffer(buffer.address, _NO_PAGES, rate)[1] for buffer in self._all)
        with self._fold_lock:
            self._fold()
            folded, self._folded = self._folded, count_pages(_NO_PAGES)
        return PageCounts(folded.pages, folded.counts, lookups, rate)

    def peek(self) -> list[PageCounts]:
        """Return what the next `drain` will count. Running lookups may blur it a little."""
        parts = [self._folded, count_pages(np.concatenate([_NO_PAGES, *self._kept.copy()]))]
        return [dataclasses.replace(part, sample_rate=self.fixed_rate) for part in parts]

    def stop(self) -> None:
        """In a forked child: nothing will be drained, and a lock's holder did not come along."""
        self.fixed_rate = self.buffers["lock"] = 0

    def _fold(self) -> None:
        self._kept_bytes = 0
        if parts := [self._kept.popleft() for _ in range(len(self._kept))]:
            counts = count_pages(np.concatenate(parts))
            self._folded = merge_counts([self._folded, counts]) if self._folded.lookups else counts


Sampler = BufferedSampler | FixedRateSampler


def new_sampler(buffers: Buffers, manifest: Manifest, seed: int | list[int]) -> Sampler:
    """Return the sampler that a store's ``sample_rate`` asks for."""
    rng, rate = np.random.default_rng(seed), manifest.sample_rate
    # One seed for all, so that a run does not depend on which buffer its thread hashes to.
    buffers.own["random"] = rng.integers(1, 1 << 63)
    if has_pages(manifest):
        return BufferedSampler(buffers, rate or 1.0, rng)
    return FixedRateSampler(buffers, rate or 0.0)


def with_exact_counts(
    sample: PageCounts,
    pages: NDArray[np.uint32],
    is_exact: Callable[[NDArray[Any]], NDArray[np.bool_]],
) -> PageCounts:
    """Return counts at a rate of 1: those of `pages` where `is_exact`, and else the sample's.

    The sample is scaled up, or the pages that were counted in full would seem the hotter.
    """
    kept = ~is_exact(sample.pages)
    scaled = np.rint(sample.counts[kept] / sample.sample_rate).astype(np.int64)
    parts = PageCounts(sample.pages[kept], scaled, 0), count_pages(pages[is_exact(pages)], 0)
    return dataclasses.replace(merge_counts(parts), lookups=sample.lookups)


def _rate_for(lookups: int) -> float:
    """Return the highest rate that samples at most `SAMPLED_IDS` of so many lookups."""
    return 1 / max(lookups / SAMPLED_IDS, 1)
