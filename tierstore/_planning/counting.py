"""Counts a trace's reads, and says how many a DRAM serves when it is filled hottest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.shapes import TableShape

_LEAST_MERGE = 1 << 18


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


@dataclass(frozen=True, eq=False)
class HottestFirst:
    """Pages grouped by their heat for each byte, hottest group first.

    Within a group nothing tells pages apart, so a part of its bytes gets that part of its reads:
    the mean over all ways to break the tie.
    """

    heat_per_byte: NDArray[np.float64]
    size_bytes: NDArray[np.int64]
    reads: NDArray[np.int64]

    def hit_share(self, capacities_bytes: Sequence[float]) -> tuple[float, ...]:
        """Return, for each capacity, the share of the reads that it serves."""
        served = np.interp(
            capacities_bytes,
            np.concatenate([[0], np.cumsum(self.size_bytes)]),
            np.concatenate([[0], np.cumsum(self.reads)]),
        )
        return tuple((served / max(self.reads.sum(), 1)).tolist())


def rank(shape: TableShape, heat: NDArray[np.int64], reads: NDArray[np.int64]) -> HottestFirst:
    """Rank a table from the `heat` and `reads` of some pages; all others have none of either."""
    levels, groups, pages = np.unique(heat, return_inverse=True, return_counts=True)
    group_reads = np.bincount(groups, reads, len(levels)).astype(np.int64)
    return _grouped(
        np.append(levels, 0) / shape.page_bytes,
        np.append(pages, shape.pages - len(heat)) * shape.page_bytes,
        np.append(group_reads, 0),
    )


def combine(rankings: Sequence[HottestFirst]) -> HottestFirst:
    """Return the ranking of several tables that share one DRAM."""
    return _grouped(
        np.concatenate([ranking.heat_per_byte for ranking in rankings]),
        np.concatenate([ranking.size_bytes for ranking in rankings]),
        np.concatenate([ranking.reads for ranking in rankings]),
    )


def _grouped(
    heat_per_byte: NDArray[Any], size_bytes: NDArray[Any], reads: NDArray[Any]
) -> HottestFirst:
    order = np.argsort(-heat_per_byte)
    levels, sums = sum_runs(heat_per_byte[order], np.stack([size_bytes, reads], axis=1)[order])
    return HottestFirst(levels, sums[:, 0], sums[:, 1])
