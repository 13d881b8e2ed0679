"""A workload with the reuse that Meta published for its embedding lookups.

The histogram says what share of the lookups go to rows that are read once, twice, three or four
times, and so on. Rows get read counts that fill those bins, and the reads are then shuffled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._base.jit import jit
from tierstore.traces._core.blocks import Bags, Ints
from tierstore.traces._core.hashing import bit_width, mix, shuffled

# From the locality statistics of fbgemm_t856_bs65536 in facebookresearch/dlrm_datasets (Meta, MIT
# licence). Bin b holds the rows read more than 2^(b-1) times and at most 2^b; the last is open.
_LOOKUP_SHARES = (
    *(0.069, 0.044, 0.068, 0.101, 0.121, 0.104, 0.073, 0.058, 0.052),
    *(0.050, 0.049, 0.048, 0.048, 0.043, 0.031, 0.023, 0.019),
)
_COLD_READS = 64
_STEPS = 8
"""Read counts used in each bin, so that popularity falls smoothly and not in 17 stairs."""


@dataclass(frozen=True, eq=False)
class Reuse:
    """One table's rows, in classes of rows that are read equally often."""

    key: int
    bag_size: int
    reads: Ints
    class_rows: Ints

    @property
    def rows(self) -> int:
        return int(self.class_rows.sum())

    def bags(self, start: int, stop: int) -> Bags:
        ids = np.empty((stop - start) * self.bag_size, np.int64)
        first_rows = Bags.from_lengths(self.class_rows, None).offsets
        first_reads = Bags.from_lengths(self.class_rows * self.reads, None).offsets
        _draw_ids(self.key, start * self.bag_size, self.reads, first_rows, first_reads, ids)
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
def _draw_ids(
    key: int, start: int, reads: Ints, first_rows: Ints, first_reads: Ints, ids: Ints
) -> None:
    rows, lookups = first_rows[-1], first_reads[-1]
    row_width, lookup_width = bit_width(rows), bit_width(lookups)
    for index in range(len(ids)):
        read = shuffled(start + index, lookups, lookup_width, mix(key, 0))
        class_ = 0
        while first_reads[class_ + 1] <= read:
            class_ += 1
        rank = first_rows[class_] + (read - first_reads[class_]) // reads[class_]
        ids[index] = shuffled(rank, rows, row_width, mix(key, 1))
