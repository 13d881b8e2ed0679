"""Learn UpDLRM's three partitionings on a trace's warm-up, and time them against the CPU."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.sizes import GIB, ceil_div, format_size, round_up
from tierstore._engine.protocol import Layout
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
from tierstore._pim.banks import (
    BANKS_IN_A_MODULE,
    MAX_BANKS,
    READ_UNIT_BYTES,
    VALUE_BYTES,
    Banks,
    Columns,
    Cost,
    PimProfile,
)
from tierstore._pim.cached_sums import CachedSums, learn_cached_sums, use_cached_sums
from tierstore._planning.cost_model import CostModel
from tierstore._planning.results import TraceSummary
from tierstore._planning.scenario import DEFAULT_BATCH, host_of
from tierstore._planning.settings import Progress, Settings
from tierstore._planning.steps import CpuCache, cut
from tierstore._store.store import Store
from tierstore._store.tier import Tier
from tierstore.hardware import Profile
from tierstore.traces import Batch, Trace

MAX_COMPUTED_BYTES = GIB // 2
"""The largest partitioning that is really pooled. The other two and a store lie beside it."""

_MAX_LEARNING_READS = 1 << 24  # the latest of the warm-up, held in memory to learn groups from
_TRIAL_BATCHES = 2
_HEADROOM = 1.1  # for slices padded to whole reads, and for parts that are not quite even


class _BatchedTrace:
    """A trace in batches, of which the samples before `warmup_samples` are the warm-up."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace, self.batch_samples = trace, settings.batch or DEFAULT_BATCH
        self.warmup_samples = int(settings.warmup * trace.samples)
        shapes = settings.shapes(trace.tables).values()
        self.rows, self.dims = np.array([(shape.rows, shape.dim) for shape in shapes]).T
        self._features = [
            FeatureSpec(t, trace.tables[t].name, int(self.rows[t]), int(self.dims[t]))
            for t in trace.features
        ]

    def warmup(self) -> Iterator[MergedBags]:
        """Yield the bags to learn from."""
        return map(self.bags, self.between(0, self.warmup_samples))

    def bags(self, batch: Batch) -> MergedBags:
        """Return a batch with its repeats merged."""
        return merge_repeats(self._features, batch.indices, batch.offsets)

    def between(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield the samples from `start` to `stop`."""
        firsts = range(0, stop, self.batch_samples)
        for first, batch in zip(firsts, self.trace.batches(self.batch_samples), strict=False):
            low, high = max(start - first, 0), min(stop - first, batch.samples)
            if low < high:
                yield cut(batch, low, high)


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


def compare(
    trace: Trace,
    settings: Settings,
    profile: PimProfile,
    cached_sums: float,
    column_slices: int | None,
    dry: bool,
    progress: Progress,
) -> dict[str, Any]:
    """Return the document that ``tierstore pim --json`` prints."""
    workload, warnings = _BatchedTrace(trace, settings), list(trace.warnings)
    if workload.warmup_samples == 0:
        warnings.append("there is no warm-up, so no partitioning has learnt anything")
    if any(table.dtype not in (None, "fp32") for table in trace.tables):
        warnings.append("banks hold fp32 rows, so every table is fp32 here, for the CPU too")
    host = host_of(settings, int(workload.rows @ workload.dims) * VALUE_BYTES, warnings)
    banks, partitionings = _learn(workload, profile, cached_sums, column_slices)
    # Cached sums, and narrow tables padded to every slice, can take many times the model's size.
    held_bytes = max(sum(each.part_bytes.tolist()) * each.columns.slices for each in partitionings)
    if not dry and held_bytes > MAX_COMPUTED_BYTES:
        dry = True
        warnings.append(
            f"the banks take {format_size(held_bytes)}, over the "
            f"{format_size(MAX_COMPUTED_BYTES)} that are pooled and checked, "
            "so reads were only counted"
        )

    cpu = _Cpu(host, workload)
    for bags in workload.warmup():
        cpu.time_ns(bags)
    costs = [Cost(profile, partitioning.columns) for partitioning in partitionings]
    cpu_ns, lookups, done = 0.0, 0, workload.warmup_samples
    with contextlib.ExitStack() as stack:
        check = None if dry else _Check(workload, partitionings, settings.seed, stack)
        for batch in workload.between(workload.warmup_samples, trace.samples):
            bags = workload.bags(batch)
            splits = [partitioning.split(bags) for partitioning in partitionings]
            for cost, each in zip(costs, splits, strict=True):
                cost.add(each)
            if check is not None:
                check.pool(batch, splits)
            cpu_ns += cpu.time_ns(bags)
            lookups, done = lookups + len(batch.indices), done + batch.samples
            progress(done, trace.samples)
    if lookups == 0:
        raise InvalidValueError(f"--warmup {settings.warmup:g} leaves no lookups to compare on")

    results: list[dict[str, Any]] = [
        _result(partitioning, cost, lookups, cpu_ns)
        | {"measured": None if check is None else {"max_error": check.errors[index]}}
        for index, (partitioning, cost) in enumerate(zip(partitionings, costs, strict=True))
    ]
    best = max(results, key=lambda result: result["modelled"]["speedup"])
    return {
        "schema_version": 1,
        "settings": {
            **{name: getattr(settings, name) for name in ("warmup", "dim", "cpu_cache", "seed")},
            "cached_sums": cached_sums,
            "column_slices": partitionings[0].columns.slices,
            "dry": dry,
            "batch": workload.batch_samples,
            **vars(dataclasses.replace(profile, banks=banks)),
            "hardware": host.name,
            "cores": host.cores,
            "cpu_cache_bytes": host.cpu_cache_bytes,
        },
        "warnings": warnings,
        "trace": vars(TraceSummary.of(trace)),
        "cpu": {"modelled": {"ns": cpu_ns, "lookups_per_second": lookups / cpu_ns * 1e9}},
        "results": results,
        "verdict": {"best": best["partitioning"], "pays": best["modelled"]["speedup"] > 1},
    }


def _result(partitioning: Partitioning, cost: Cost, lookups: int, cpu_ns: float) -> dict[str, Any]:
    return {
        "partitioning": partitioning.name,
        "lookups": lookups,
        "row_reads": cost.row_reads,
        "bank_reads": cost.bank_reads,
        "cached_sums": sum(cache.count for cache in partitioning.caches),
        "fullest_bank_bytes": int(partitioning.part_bytes.max()),
        "bytes_in": cost.bytes_in,
        "bytes_out": cost.bytes_out,
        "modelled": {
            "ids_in_ns": cost.ids_in_ns,
            "slowest_bank_ns": cost.slowest_bank_ns,
            "sums_out_ns": cost.sums_out_ns,
            "slowest_to_mean": cost.slowest_bank_ns / cost.mean_bank_ns,
            "lookups_per_second": lookups / cost.total_ns * 1e9,
            "speedup": cpu_ns / cost.total_ns,
            "break_even_link_gb_per_second": cost.break_even_link(cpu_ns),
        },
    }


def _learn(
    workload: _BatchedTrace, profile: PimProfile, sums_for_each_row: float, slices: int | None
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


def _latest(workload: _BatchedTrace) -> list[MergedBags]:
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
    return [Columns(dims, 1 << power) for power in range(most.bit_length())]


class _Cpu:
    """The rival of the banks: the modelled host, with every table in its first tier."""

    def __init__(self, profile: Profile, workload: _BatchedTrace) -> None:
        layout = Layout(
            table_names=tuple(table.name for table in workload.trace.tables),
            page_offsets=np.concatenate([[0], np.cumsum(workload.rows)]),
            page_bytes=workload.dims * VALUE_BYTES,
            capacity_bytes=np.array([workload.rows @ workload.dims * VALUE_BYTES]),
        )
        self._layout, self._cache = layout, CpuCache(profile.cpu_cache_bytes)
        self._costs = CostModel(dataclasses.replace(profile, tiers=profile.tiers[:1]), layout)

    def time_ns(self, bags: MergedBags) -> float:
        """Return the modelled time of a batch, which also warms the CPU cache."""
        first_rows, tables = self._layout.page_offsets, [feature.table for feature in bags.features]
        firsts = np.repeat(first_rows[tables], np.diff(bags.offsets[:: bags.samples]))
        rows, counts = np.unique(firsts + bags.rows, return_counts=True)
        row_bytes = self._layout.row_bytes.repeat(np.diff(np.searchsorted(rows, first_rows)))
        misses = self._cache.misses(rows, counts.astype(float), row_bytes)
        return self._costs.all_dram_seconds(rows, counts, misses) * 1e9


class _Check:
    """Pools a trace in the banks for real, on random weights, beside a store on `stack`.

    `errors` has each partitioning's largest difference so far, over the largest sum.
    """

    def __init__(
        self,
        workload: _BatchedTrace,
        partitionings: Sequence[Partitioning],
        seed: int,
        stack: contextlib.ExitStack,
    ) -> None:
        rng, trace = np.random.default_rng(seed), workload.trace
        tables = {
            table.name: rng.standard_normal((table.rows, dim), np.float32)
            for table, dim in zip(trace.tables, workload.dims, strict=True)
        }
        self._names = [trace.tables[table].name for table in trace.features]
        self._banks = [partitioning.load(list(tables.values())) for partitioning in partitionings]
        self._store = Store(tables, [Tier("dram")], "static", interval_seconds=None, sample_rate=0)
        stack.enter_context(self._store)
        self.errors = [0.0] * len(partitionings)

    def pool(self, batch: Batch, splits: Sequence[SplitBatch]) -> None:
        """Pool `batch` in every partitioning, given its split for each."""
        expected = self._store.lookup_batch(batch.indices, batch.offsets, tables=self._names)
        scale = np.abs(expected).max() or 1
        for index, (banks, each) in enumerate(zip(self._banks, splits, strict=True)):
            error = np.abs(banks.pool(each) - expected).max() / scale
            self.errors[index] = float(np.maximum(self.errors[index], error))
