"""Drawing one table's bags, by a power law or with the reuse that Meta published.

Every random choice is a hash of the seed and of its place in the trace. So any stretch can be
drawn alone, with no memory for each row, and the same seed always gives the same trace.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.jit import inline, jit
from tierstore.traces._blocks import Bags, Ints
from tierstore.traces._ids import mix

BURST_ROWS = 32
BURST_SAMPLES = 4096
GROUP_ROWS = 4
_U = np.uint64

# From the locality statistics of fbgemm_t856_bs65536 in facebookresearch/dlrm_datasets (Meta, MIT
# licence). Bin b holds the rows read more than 2^(b-1) times and at most 2^b; the last is open.
_LOOKUP_SHARES = (
    *(0.069, 0.044, 0.068, 0.101, 0.121, 0.104, 0.073, 0.058, 0.052),
    *(0.050, 0.049, 0.048, 0.048, 0.043, 0.031, 0.023, 0.019),
)
_COLD_READS = 64
_STEPS = 8
"""Read counts used in each bin, so that popularity falls smoothly and not in 17 stairs."""


class Popularity(NamedTuple):
    """A power law, with drift, bursts and rows that are read together. See `generate`."""

    key: int
    rows: int
    bag_size: int
    vary_bags: bool
    skew: float
    turnover_per_sample: float
    bursts: float
    together: float

    def bags(self, start: int, stop: int) -> Bags:
        offsets = Bags.from_lengths(_draw_lengths(self, start, stop), None).offsets
        return Bags(offsets, _draw_ids(self, start, offsets))


@jit
def _draw_lengths(table: Popularity, start: int, stop: int) -> Ints:
    lengths = np.empty(stop - start, np.int64)
    stream, mean = mix(table.key, 0), table.bag_size
    spread = mean - 1 if table.vary_bags else 0
    for sample in range(start, stop):
        lengths[sample - start] = mean - spread + uniform(mix(stream, sample)) * (2 * spread + 1)
    return lengths


@jit
def _draw_ids(table: Popularity, start: int, offsets: Ints) -> Ints:
    key, rows, _, _, skew, turnover_per_sample, bursts, together = table
    draws, phases, orders, burst_orders = mix(key, 1), mix(key, 2), mix(key, 3), mix(key, 4)
    ids = np.empty(offsets[-1], np.int64)
    # Ranks invert the integral of x^-skew from 1 to rows + 1. At a skew of 1 it is a logarithm,
    # which a power close to 0 matches to many digits.
    power = 1 - skew if abs(1 - skew) > 1e-6 else 1e-6
    span = (rows + 1.0) ** power - 1
    for index in range(len(offsets) - 1):
        sample = start + index
        stream = mix(draws, sample)
        rank, company = -1, 0
        for slot in range(offsets[index + 1] - offsets[index]):
            bits = mix(stream, slot)
            if bursts > 0 and uniform(mix(bits, 0)) < bursts:
                member = np.int64(uniform(bits) * min(BURST_ROWS, rows))
                row = shuffled(member, rows, mix(burst_orders, sample // BURST_SAMPLES))
            else:
                if company > 0 and uniform(mix(bits, 1)) < together:
                    rank = min(rank - rank % GROUP_ROWS + (rank + 1) % GROUP_ROWS, rows - 1)
                    company -= 1
                else:
                    rank = int(np.exp(np.log(1 + uniform(bits) * span) / power)) - 1
                    rank, company = max(0, min(rank, rows - 1)), GROUP_ROWS - 1
                # Each group of ranks passes to new rows at moments of its own, so drift is steady.
                phase = uniform(mix(phases, rank // GROUP_ROWS))
                generation = np.int64(sample * turnover_per_sample + phase)
                row = shuffled(rank, rows, mix(orders, generation))
            ids[offsets[index] + slot] = row
    return ids


@inline
def uniform(bits: Any) -> Any:
    """Return random bits as a float from 0 up to, but not including, 1."""
    return np.int64(bits >> _U(11)) * 2.0**-53


@inline
def shuffled(position: int, size: int, key: Any) -> Any:
    """Return where the permutation of ``range(size)`` that `key` chooses sends `position`.

    Each step is a bijection on the bits that `size` needs, and a value past it goes round again,
    so a table of any size is shuffled without memory.
    """
    width = max(2, math.frexp(float(size - 1))[1])
    mask, half = (_U(1) << _U(width)) - _U(1), _U((width + 1) // 2)
    value = _U(position)
    while True:
        for turn in range(3):
            value = ((value + (key >> _U(16 * turn))) * _U(0x9E3779B97F4A7C15)) & mask
            value ^= value >> half
        if value < _U(size):
            return np.int64(value)


class Reuse(NamedTuple):
    """One table's rows, in classes of rows that are read equally often.

    Rows get read counts that fill the bins of Meta's histogram, and the reads are then shuffled.
    """

    key: int
    bag_size: int
    reads: Ints
    class_rows: Ints

    @property
    def rows(self) -> int:
        return int(self.class_rows.sum())

    def bags(self, start: int, stop: int) -> Bags:
        ids = _draw_reads(self, start * self.bag_size, stop * self.bag_size)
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
def _draw_reads(table: Reuse, start: int, stop: int) -> Ints:
    row_ends, read_ends = np.cumsum(table.class_rows), np.cumsum(table.class_rows * table.reads)
    ids = np.empty(stop - start, np.int64)
    for index in range(len(ids)):
        read = shuffled(start + index, read_ends[-1], mix(table.key, 0))
        class_ = np.searchsorted(read_ends, read, side="right")
        rank = row_ends[class_] + (read - read_ends[class_]) // table.reads[class_]
        ids[index] = shuffled(rank, row_ends[-1], mix(table.key, 1))
    return ids
