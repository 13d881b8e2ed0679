"""`generate`: seeded synthetic workloads, each of which says that it is generated.

Every random choice is a hash of the seed and of its place in the trace. So any stretch can be
drawn alone, with no memory for each row, and the same seed always gives the same trace.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.checks import check_choice, check_float, check_int
from tierstore._base.errors import InvalidValueError
from tierstore._base.jit import inline, jit
from tierstore.traces._ids import mix
from tierstore.traces._tables import MAX_ROWS, Declaration, Numbering
from tierstore.traces._trace import Block, Ints, Jagged, Trace, block_samples, to_offsets

MAX_TABLES = 4096
MAX_BAG_SIZE = 1 << 16
MAX_LOOKUPS = 1 << 40
_MAX_MISFIT = 0.03
_TOO_SHORT = (
    "This trace is too short for Meta's most-read rows: its reuse histogram is off by up to "
    "{:.2f}. Ask for more samples."
)
_STEADY = {"skew": 1.05, "drift": 0.0, "bursts": 0.0, "together": 0.0}
_GREATEST = {"skew": 10, "drift": 1e6, "bursts": 1, "together": 1}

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

    def bags(self, start: int, stop: int) -> Jagged:
        offsets = to_offsets(_draw_lengths(self, start, stop))
        return Jagged(offsets, _draw_ids(self, start, offsets))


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

    def bags(self, start: int, stop: int) -> Jagged:
        ids = _draw_reads(self, start * self.bag_size, stop * self.bag_size)
        return Jagged(np.arange(stop - start + 1) * self.bag_size, ids)


def _fit(keys: Sequence[int], bag_sizes: Sequence[int], samples: int) -> tuple[list[Reuse], float]:
    """Return tables whose lookups together fill the bins, and the most that any share is off."""
    bins, reads, shares = _classes(samples * sum(bag_sizes))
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
            if bins[index - 1] == bins[index]:
                owed[index - 1] += owed[index]
                owed[index] = 0
        class_rows[0] = left
        tables.append(Reuse(key, bag_size, reads, class_rows))
    filled = np.bincount(bins, reads * sum(t.class_rows for t in tables), len(_LOOKUP_SHARES))
    return tables, float(np.abs(filled / filled.sum() - _LOOKUP_SHARES).max())


def _classes(lookups: int) -> tuple[Ints, Ints, Any]:
    """Return the bin of each read count in use, the counts, rising, and their shares of lookups."""
    classes = []
    for index, share in enumerate(_LOOKUP_SHARES):
        least = (1 << index) // 2 + 1
        if index and least > 2 * share * lookups:  # one such row would overfill the bin
            break
        counts = np.unique(np.linspace(least, 1 << index, _STEPS).round())
        classes += [(index, int(n), share / n / np.sum(1 / counts)) for n in counts]
    bins, reads, shares = map(np.array, zip(*classes, strict=True))
    return bins, reads, shares / shares.sum()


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


class _Workload(NamedTuple):
    samples: int
    rows: Sequence[int]
    bag_sizes: Sequence[int]
    names: Sequence[str] = ()
    dim: int | None = None
    traffic: Mapping[str, float] = {}


# The tables of MLPerf's DLRM-v2 (MLCommons). Only the shape is MLPerf's: the ids are drawn here.
_MLPERF_ROWS = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000),
    *(590_152, 12_973, 108, 36),
)
_MLPERF_BAGS = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1

WORKLOADS = {
    "drift": _Workload(
        samples=131_072,
        rows=(100_000, 60_000, 30_000, 8_000, 2_000),
        bag_sizes=(1, 20, 8, 4, 2),
        names=("user", "item", "query", "seller", "category"),
        traffic={"drift": 0.5, "bursts": 0.02, "together": 0.2},
    ),
    "zipf": _Workload(samples=65_536, rows=(1_000_000,) * 4, bag_sizes=(20,) * 4),
    "mlperf": _Workload(65_536, _MLPERF_ROWS, _MLPERF_BAGS, [f"cat_{n}" for n in range(26)], 128),
    # Meta's batch has 65,536 samples, and about 16 ids to a bag.
    "meta": _Workload(samples=65_536, rows=(0,) * 8, bag_sizes=(2, 4, 6, 10, 14, 20, 30, 40)),
}


def generate(
    workload: str = "drift",
    *,
    samples: int | None = None,
    seed: int = 0,
    table_count: int | None = None,
    rows: int | None = None,
    bag_size: int | None = None,
    skew: float | None = None,
    drift: float | None = None,
    bursts: float | None = None,
    together: float | None = None,
) -> Trace:
    """Return a synthetic trace. The same arguments always give the same trace.

    Parameters
    ----------
    workload : {"drift", "zipf", "mlperf", "meta"}
        ``drift`` has five tables of mixed sizes whose popularity moves. ``zipf`` has four equal
        tables and steady popularity. ``mlperf`` has the 26 tables and bag sizes of MLPerf's
        DLRM-v2. ``meta`` has the reuse histogram that Meta published, which leaves no room for
        `rows`, `skew`, `drift`, `bursts` or `together`.
    samples, table_count : int, optional
    seed : int
    rows : int, optional
        The rows of the largest table. The others shrink or grow with it, except in ``mlperf``,
        where this caps each table.
    bag_size : int, optional
        The ids in a bag, for every table; in ``drift``, their mean.
    skew : float, optional
        The row of rank ``r`` is read in proportion to about ``r ** -skew``; 0 is uniform.
    drift : float, optional
        The share of the popular rows that are replaced between the first sample and the last.
        At 2, all are replaced twice.
    bursts : float, optional
        The share of lookups that go to 32 rows of each table, chosen anew every 4,096 samples.
    together : float, optional
        The chance that an id is followed in its bag by the next of its group of four rows.
    """
    preset = WORKLOADS[check_choice("workload", workload, WORKLOADS)]
    seed = check_int("seed", seed, 0)
    given = {"skew": skew, "drift": drift, "bursts": bursts, "together": together}
    shape = {n: check_float(n, v, 0, _GREATEST[n]) for n, v in given.items() if v is not None}
    if workload == "meta" and (fixed := [*shape, *(["rows"] if rows is not None else [])]):
        raise InvalidValueError(f"the meta workload follows a histogram, so it takes no {fixed[0]}")
    count = len(preset.rows) if table_count is None else table_count
    count = check_int("table_count", count, 1, MAX_TABLES)
    sizes, bags = (np.resize(values, count).tolist() for values in (preset.rows, preset.bag_sizes))
    if rows is not None:
        most, largest = check_int("rows", rows, 1, MAX_ROWS), max(sizes)
        sizes = [min(n, most) if workload == "mlperf" else n * most // largest for n in sizes]
    if bag_size is not None:
        bags = [check_int("bag_size", bag_size, 1, MAX_BAG_SIZE)] * count
    total = preset.samples if samples is None else samples
    total = check_int("samples", total, 1, MAX_LOOKUPS // sum(bags))

    digests = (hashlib.sha256(f"{seed} {index}".encode()).digest() for index in range(count))
    keys = [int.from_bytes(digest[:7]) for digest in digests]
    tables: Sequence[Popularity | Reuse]
    if workload == "meta":
        tables, gap = _fit(keys, bags, total)
    else:
        skew, drift, bursts, together = {**_STEADY, **preset.traffic, **shape}.values()
        traffic = workload == "drift", skew, drift / total, bursts, together
        shapes = zip(keys, sizes, bags, strict=True)
        tables, gap = [Popularity(key, max(n, 1), bag, *traffic) for key, n, bag in shapes], 0
    step = block_samples(1, sum(bags), count)

    def blocks() -> Iterator[Block]:
        for start in range(0, total, step):
            yield [table.bags(start, min(start + step, total)) for table in tables]

    names = (*preset.names, *(f"table_{n}" for n in range(len(preset.names), count)))[:count]
    declared = [Declaration(n, (n,), tables[at].rows, preset.dim) for at, n in enumerate(names)]
    numbering = Numbering(declared)
    for block in blocks():
        numbering.add(block)
    return numbering.finish(
        feature_names=names,
        format="generated",
        description=f"generated {workload} workload, seed {seed}",
        generated=True,
        warnings=[_TOO_SHORT.format(gap)] if gap > _MAX_MISFIT else [],
        _blocks=blocks,
    )
