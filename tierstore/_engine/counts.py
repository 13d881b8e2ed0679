"""How often each page, or each row, was read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_MERGE = 1 << 18


@dataclass(frozen=True, eq=False)
class PageCounts:
    """Distinct pages, ascending, with their sampled counts, out of `lookups` ids read."""

    pages: NDArray[np.int64]
    counts: NDArray[np.int64]
    lookups: int
    sample_rate: float = 1.0


def count_pages(
    sampled_pages: NDArray[np.integer[Any]], lookups: int | None = None, sample_rate: float = 1.0
) -> PageCounts:
    """Count the page numbers of sampled ids. By default they are all the lookups."""
    if sampled_pages.max(initial=0) < 1 << 32:  # these sort twice as fast, in half the memory
        sampled_pages = sampled_pages.astype(np.uint32, copy=False)
    pages, counts = np.unique(sampled_pages, return_counts=True)
    lookups = sampled_pages.size if lookups is None else lookups
    return PageCounts(pages.astype(np.int64), counts, lookups, sample_rate)


def merge_counts(parts: Sequence[PageCounts]) -> PageCounts:
    """Add up counts that were sampled at one rate."""
    if len(parts) == 1:
        return parts[0]
    pages, slots = np.unique(np.concatenate([part.pages for part in parts]), return_inverse=True)
    counts = np.bincount(slots, np.concatenate([part.counts for part in parts]), len(pages))
    lookups = sum(part.lookups for part in parts)
    return PageCounts(pages, counts.astype(np.int64), lookups, parts[0].sample_rate)


def most_read(read: PageCounts, most_pages: int, rng: np.random.Generator) -> PageCounts:
    """Return the counts of about so many pages, or of all: the most read, and ties by chance."""
    if len(read.pages) <= most_pages:
        return read
    counts = np.minimum(read.counts, 255).astype(np.uint8)
    tied = np.bincount(counts)
    above = tied[::-1].cumsum()[::-1] - tied
    least = int(np.argmax(above <= most_pages))
    is_lucky = rng.random(len(counts), np.float32) < (most_pages - above[least]) / tied[least]
    is_kept = (counts > least) | (counts == least) & is_lucky
    return replace(read, pages=read.pages[is_kept], counts=read.counts[is_kept])


class Tally:
    """How often each value was added, in memory that follows the distinct values."""

    def __init__(self) -> None:
        self._values = np.zeros(0, np.int64)
        self._counts = np.zeros(0, np.int64)
        self._pending: list[NDArray[np.int64]] = []
        self._pending_size = 0

    def add(self, values: NDArray[np.integer[Any]]) -> None:
        """Count each of `values` once."""
        self._pending.append(values.astype(np.int64))
        self._pending_size += len(values)
        # Waiting until as many are pending as are held keeps the total cost of merges linear.
        if self._pending_size >= max(_LEAST_MERGE, len(self._values)):
            self._merge()

    def totals(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the distinct values, ascending, and their counts."""
        self._merge()
        return self._values, self._counts

    def _merge(self) -> None:
        if self._pending_size:
            values, counts = np.unique(np.concatenate(self._pending), return_counts=True)
            values = np.concatenate([self._values, values])
            order = np.argsort(values, kind="stable")  # merges two sorted runs in linear time
            counts = np.concatenate([self._counts, counts])[order]
            self._values, self._counts = sum_runs(values[order], counts)
        self._pending, self._pending_size = [], 0


def sum_runs(keys: NDArray[Any], amounts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct sorted `keys`, and the sum of the rows of `amounts` under each."""
    if len(keys) == 0:
        return keys, amounts
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return keys[starts], np.add.reduceat(amounts, starts)
