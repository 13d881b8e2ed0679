"""A workload with the reuse that Meta published for its embedding lookups.

The histogram says what share of the lookups go to rows that are read once, twice, three or four
times, and so on. Rows get read counts that fill those bins, and the reads are then shuffled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.jit import jit
from tierstore.traces._core.blocks import Bags, Ints
from tierstore.traces._core.ids import mix
from tierstore.traces._generated.popularity import shuffled

# From the locality statistics of fbgemm_t856_bs65536 in facebookresearch/dlrm_datasets (Meta, MIT
# licence). Bin b holds the rows read more than 2^(b-1) times and at most 2^b; the last is open.
_LOOKUP_SHARES = (
    *(0.069, 0.044, 0.068, 0.101, 0.121, 0.104, 0.073, 0.058, 0.052),
    *(0.050, 0.049, 0.048, 0.048, 0.043, 0.031, 0.023, 0.019),
)
_COLD_READS = 64
_STEPS = 8
"""Read counts used in each bin, so that popularity falls smoothly and not in 17 stairs."""


class Reuse(NamedTuple):
    """One table's rows, in classes of rows that are read equally often."""

    key: int
    bag_size: int
    reads: Ints
    class_rows: Ints

    @property
    def rows(self) -> int:
        return int(self.class_rows.sum())

    def bags(self, start: int, stop: int) -> Bags:
        ids = _draw_ids(self, start * self.bag_size, stop * self.bag_size)
        return Bags(np.arange(stop - start + 1) * self.bag_size, ids)


def fit_tables(keys: Sequence[int], bag_sizes: Sequence[int], samples: int) -> list[Reuse]:
    """Return tables whose lookups, taken together, fill the histogram's bins."""
    reads, shares = _classes(samples * sum(bag_sizes))
    owed = np.zeros(len(reads))
    last_cold = np.count_nonzero(reads <= _COLD_READS) - 1
    tables = []
    for key, bag_size in zip(keys, bag_sizes, strict=True):
        left = samples * bag_size
        owed += shares * left
        class_rows = np.zeros(len(reads), np.int64)
        # Hottest first. What is too little for one more row passes to the next class of the same
        # bin, and from the last of a bin to the next table.
        for index in range(len(reads) - 1, 0, -1):
            if index == last_cold:
                # The cold classes hold most of the rows, so they share what is left in proportion.
                owed[: index + 1] = left * shares[: index + 1] / shares[: index + 1].sum()
            class_rows[index] = min(max(round(owed[index] / reads[index]), 0), left // reads[index])
            owed[index] -= class_rows[index] * reads[index]
            left -= class_rows[index] * reads[index]
            if _bin(reads[index - 1]) == _bin(reads[index]):
                owed[index - 1] += owed[index]
                owed[index] = 0
        class_rows[0] = left
        tables.append(Reuse(key, bag_size, reads, class_rows))
    return tables


def misfit(tables: Sequence[Reuse]) -> float:
    """Return the largest gap between a bin's share of the lookups and the published share."""
    lookups = np.zeros(len(_LOOKUP_SHARES))
    for table in tables:
        np.add.at(lookups, [_bin(count) for count in table.reads], table.reads * table.class_rows)
    return float(np.abs(lookups / lookups.sum() - _LOOKUP_SHARES).max())


def _bin(reads: int) -> int:
    return int(reads - 1).bit_length()


def _classes(lookups: int) -> tuple[Ints, Any]:
    """Return the read counts in use, rising, and the share of all lookups that each gets."""
    reads, weights = [], []
    for index, share in enumerate(_LOOKUP_SHARES):
        least = (1 << index) // 2 + 1
        if index and least > 2 * share * lookups:  # one such row would overfill the bin
            break
        counts = np.unique(np.linspace(least, 1 << index, _STEPS).round())
        reads.append(counts)
        weights.append(share / counts / np.sum(1 / counts))
    shares = np.concatenate(weights)
    return np.concatenate(reads).astype(np.int64), shares / shares.sum()


@jit
def _draw_ids(table: Reuse, start: int, stop: int) -> Ints:
    row_ends, read_ends = np.cumsum(table.class_rows), np.cumsum(table.class_rows * table.reads)
    ids = np.empty(stop - start, np.int64)
    for index in range(len(ids)):
        read = shuffled(start + index, read_ends[-1], mix(table.key, 0))
        class_ = np.searchsorted(read_ends, read, side="right")
        rank = row_ends[class_] + (read - read_ends[class_]) // table.reads[class_]
        ids[index] = shuffled(rank, row_ends[-1], mix(table.key, 1))
    return ids
