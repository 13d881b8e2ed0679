"""UpDLRM's three ways to lay tables out in banks, learnt from the warm-up of a trace."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.sizes import ceil_div, format_size, round_up
from tierstore._partitions.partition import Ints, Partition, Sizes, by_modulo, by_traffic
from tierstore._partitions.splitting import (
    FeatureSpec,
    Floats,
    MergedBags,
    SplitBatch,
    count_traffic,
    merge_repeats,
    split,
)
from tierstore._pim.banks import READ_UNIT_BYTES, VALUE_BYTES, Banks, Columns
from tierstore._pim.cached_sums import CachedSums, learn_cached_sums, use_cached_sums
from tierstore._pim.timing import BANKS_IN_A_MODULE, MAX_BANKS, Cost, PimProfile
from tierstore.traces import Batch, Trace

_MAX_LEARNING_READS = 1 << 24  # the latest of the warm-up, held in memory to learn groups from
_TRIAL_BATCHES = 2
_HEADROOM = 1.1  # for slices padded to whole reads, and for parts that are not quite even


@dataclass(frozen=True)
class Workload:
    """The samples before `warmup_samples` are the warm-up."""

    trace: Trace
    dims: Ints
    batch_samples: int
    warmup_samples: int

    @cached_property
    def rows(self) -> Ints:
        """For each table."""
        return np.array([table.rows for table in self.trace.tables], np.int64)

    def warmup(self) -> Iterator[MergedBags]:
        """Yield the bags to learn from."""
        return map(self.bags, self._between(0, self.warmup_samples))

    def rest(self) -> Iterator[Batch]:
        """Yield the batches after the warm-up."""
        return self._between(self.warmup_samples, self.trace.samples)

    def bags(self, batch: Batch) -> MergedBags:
        """Return a batch with its repeats merged."""
        tables = self.trace.tables
        features = [
            FeatureSpec(index, tables[index].name, tables[index].rows, int(self.dims[index]))
            for index in self.trace.features
        ]
        return merge_repeats(features, batch.indices, batch.offsets)

    def _between(self, start: int, stop: int) -> Iterator[Batch]:
        first = 0
        for batch in self.trace.batches(self.batch_samples):
            if first >= stop:
                return
            low, high = max(start - first, 0), min(stop - first, batch.samples)
            if low < high:
                yield batch if high - low == batch.samples else _cut(batch, low, high)
            first += batch.samples


def _cut(batch: Batch, start: int, stop: int) -> Batch:
    lengths = np.diff(batch.offsets)
    sample = np.arange(len(lengths)) % batch.samples
    kept = (start <= sample) & (sample < stop)
    offsets = np.concatenate([[0], np.cumsum(lengths[kept])])
    return Batch(batch.indices[np.repeat(kept, lengths)], offsets, stop - start)


@dataclass(frozen=True)
class Partitioning:
    """Where every row, and every cached sum, lies."""

    name: str
    columns: Columns
    partition: Partition
    caches: Sequence[CachedSums] = ()

    @property
    def part_bytes(self) -> Ints:
        """For each part, the bytes in its fullest bank."""
        return self.partition.part_bytes(self.columns.widths * VALUE_BYTES)

    def split(self, bags: MergedBags) -> SplitBatch:
        """Return what each part must read of `bags`."""
        return split(self.partition, use_cached_sums(self.caches, bags) if self.caches else bags)

    def load(self, tables: Sequence[Floats]) -> Banks:
        """Return banks that hold `tables` in this partitioning."""
        if self.caches:
            tables = [cache.extend(rows) for cache, rows in zip(self.caches, tables, strict=True)]
        return Banks(tables, self.partition, self.columns.slices)


def learn_partitionings(
    workload: Workload, profile: PimProfile, sums_for_each_row: float, slices: int | None
) -> tuple[int, list[Partitioning]]:
    """Return the number of banks, and the three partitionings.

    All three cut the columns alike, so that they differ in their rows alone. Unless `slices` says
    how, it is the cut with the least modelled time on the end of the warm-up.
    """
    rows, tables = workload.rows, len(workload.rows)
    recent = _latest(workload)
    caches = learn_cached_sums(rows.tolist(), [int(n * sums_for_each_row) for n in rows], recent)
    extended = rows + np.array([cache.count for cache in caches], np.int64)
    banks = profile.banks or _enough_banks(extended, workload.dims, profile)
    if slices is not None and slices > banks:
        raise InvalidValueError(f"{slices} column slices need as many banks, and there are {banks}")

    def sizes(table_rows: Ints, columns: Columns) -> Sizes:
        capacities = np.full(banks // columns.slices, profile.bank_bytes)
        return Sizes(table_rows, columns.widths * VALUE_BYTES, capacities)

    traffic = count_traffic(tables, workload.warmup())
    trials = []
    for columns in _cuts(workload.dims, banks, slices):
        try:
            by_modulo(sizes(extended, columns))  # if this fits, all three do
        except CapacityError:
            continue
        partitioning = Partitioning("balanced", columns, by_traffic(sizes(rows, columns), traffic))
        cost = Cost(profile, columns)
        for bags in recent[-_TRIAL_BATCHES:]:
            cost.add(partitioning.split(bags))
        trials.append((cost.total_ns, partitioning))
    if not trials:
        raise CapacityError(
            f"the tables and their cached sums take "
            f"{format_size(int(extended @ workload.dims) * VALUE_BYTES)}, and do not fit into "
            f"{banks} banks of {format_size(profile.bank_bytes)}: use more banks"
        )
    balanced = min(trials, key=lambda trial: trial[0])[1]
    columns = balanced.columns
    traffic = count_traffic(tables, (use_cached_sums(caches, bags) for bags in workload.warmup()))
    return banks, [
        Partitioning("uniform", columns, by_modulo(sizes(rows, columns))),
        balanced,
        Partitioning("cache-aware", columns, by_traffic(sizes(extended, columns), traffic), caches),
    ]


def _latest(workload: Workload) -> list[MergedBags]:
    batches, reads = deque[MergedBags](), 0
    for bags in workload.warmup():
        batches.append(bags)
        reads += len(bags.rows) + len(bags.sizes)
        while reads > _MAX_LEARNING_READS and len(batches) > 1:
            oldest = batches.popleft()
            reads -= len(oldest.rows) + len(oldest.sizes)
    return list(batches)


def _enough_banks(rows: Ints, dims: Ints, profile: PimProfile) -> int:
    needed = _HEADROOM * VALUE_BYTES * (rows.astype(np.float64) @ Columns(dims, 1).widths)
    banks = round_up(ceil_div(int(needed), profile.bank_bytes), BANKS_IN_A_MODULE)
    if banks > MAX_BANKS:
        raise CapacityError(f"the tables need {banks:,} banks; the limit is {MAX_BANKS:,}")
    return max(banks, 2 * BANKS_IN_A_MODULE)


def _cuts(dims: Ints, banks: int, slices: int | None) -> list[Columns]:
    """Return the cuts worth trying: powers of two, until a slice is one read unit wide."""
    if slices is not None:
        useful = int(Columns(dims, int(dims.max())).used_slices.max())
        if slices > useful:
            raise InvalidValueError(
                f"a bank reads at least {READ_UNIT_BYTES} bytes, so rows of {dims.max()} values "
                f"make at most {useful} column slices, not {slices}"
            )
        return [Columns(dims, slices)]
    most = min(banks, max(int(dims.max()) - 1, 1))
    powers = itertools.takewhile(lambda count: count <= most, (1 << n for n in itertools.count()))
    return [Columns(dims, count) for count in powers]
