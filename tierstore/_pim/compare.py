"""Run a trace through three partitionings and the modelled CPU, and say whether banks pay."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import InvalidValueError
from tierstore._base.sizes import GIB, format_size
from tierstore._engine.protocol import Layout
from tierstore._partitions.splitting import MergedBags, SplitBatch
from tierstore._pim.banks import VALUE_BYTES
from tierstore._pim.partitionings import Partitioning, Workload, learn_partitionings
from tierstore._pim.timing import Cost, PimProfile
from tierstore._planning.cost_model import CostModel
from tierstore._planning.results import TraceSummary
from tierstore._planning.scenario import DEFAULT_BATCH, host_of
from tierstore._planning.settings import Progress, Settings
from tierstore._store.store import Store
from tierstore._store.tier import Tier
from tierstore.hardware import Profile
from tierstore.hardware._cache import CpuCache
from tierstore.traces import Batch, Trace

MAX_COMPUTED_BYTES = GIB // 2
"""The largest partitioning that is really pooled. The other two and a store lie beside it."""


@dataclass(frozen=True)
class PimOptions:
    """The flags of ``tierstore pim`` that neither a replay nor the profile has."""

    cached_sums: float
    column_slices: int | None
    dry: bool

    def __post_init__(self) -> None:
        check_float("--cached-sums", self.cached_sums, 0, 64)
        if self.column_slices is not None:
            check_int("--column-slices", self.column_slices, 1)


def compare(
    trace: Trace, settings: Settings, profile: PimProfile, options: PimOptions, progress: Progress
) -> dict[str, Any]:
    """Return the document that ``tierstore pim --json`` prints."""
    dims = np.array([shape.dim for shape in settings.shapes(trace).values()], np.int64)
    batch_samples = settings.batch or DEFAULT_BATCH
    workload = Workload(trace, dims, batch_samples, int(settings.warmup * trace.samples))
    warnings = [*trace.warnings, *_caveats(workload)]
    host = host_of(settings, int(workload.rows @ dims) * VALUE_BYTES, warnings)
    banks, partitionings = learn_partitionings(
        workload, profile, options.cached_sums, options.column_slices
    )
    # Cached sums, and narrow tables padded to every slice, can take many times the model's size.
    held_bytes = max(sum(each.part_bytes.tolist()) * each.columns.slices for each in partitionings)
    dry = options.dry or held_bytes > MAX_COMPUTED_BYTES
    if dry and not options.dry:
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
    with (
        contextlib.nullcontext() if dry else _Check(workload, partitionings, settings.seed) as check
    ):
        for batch in workload.rest():
            bags = workload.bags(batch)
            splits = [partitioning.split(bags) for partitioning in partitionings]
            for cost, cut in zip(costs, splits, strict=True):
                cost.add(cut)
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
            name: getattr(settings, name) for name in ("warmup", "dim", "cpu_cache", "seed")
        }
        | vars(options)
        | {"batch": batch_samples, "dry": dry, "column_slices": partitionings[0].columns.slices}
        | vars(dataclasses.replace(profile, banks=banks))
        | {"hardware": host.name, "cores": host.cores, "cpu_cache_bytes": host.cpu_cache_bytes},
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


def _caveats(workload: Workload) -> list[str]:
    caveats = []
    if workload.warmup_samples == 0:
        caveats.append("there is no warm-up, so no partitioning has learnt anything")
    if any(table.dtype not in (None, "fp32") for table in workload.trace.tables):
        caveats.append("banks hold fp32 rows, so every table is fp32 here, for the CPU too")
    return caveats


class _Cpu:
    """The rival of the banks: the modelled host, with every table in its first tier."""

    def __init__(self, profile: Profile, workload: Workload) -> None:
        layout = Layout(
            table_names=tuple(table.name for table in workload.trace.tables),
            page_offsets=np.concatenate([[0], np.cumsum(workload.rows)]),
            page_bytes=workload.dims * VALUE_BYTES,
            capacity_bytes=np.array([workload.rows @ workload.dims * VALUE_BYTES]),
        )
        self._layout, self._costs = layout, CostModel(profile, layout)
        self._cache = CpuCache(profile.cpu_cache_bytes)

    def time_ns(self, bags: MergedBags) -> float:
        """Return the modelled time of a batch, which also warms the CPU cache."""
        first_rows, tables = self._layout.page_offsets, [feature.table for feature in bags.features]
        firsts = np.repeat(first_rows[tables], np.diff(bags.offsets[:: bags.samples]))
        rows, counts = np.unique(firsts + bags.rows, return_counts=True)
        starts = np.searchsorted(rows, first_rows)
        row_bytes = self._layout.row_bytes.repeat(np.diff(starts))
        misses = self._cache.misses(rows, counts.astype(float), row_bytes, np.ones(1, np.int64))
        return self._costs.all_dram_seconds(starts, counts, misses) * 1e9


class _Check:
    """Pools a trace in the banks for real, on random weights, beside a single store.

    `errors` has each partitioning's largest difference so far, over the largest sum.
    """

    def __init__(
        self, workload: Workload, partitionings: Sequence[Partitioning], seed: int
    ) -> None:
        rng, trace = np.random.default_rng(seed), workload.trace
        tables = {
            table.name: rng.standard_normal((table.rows, dim), np.float32)
            for table, dim in zip(trace.tables, workload.dims, strict=True)
        }
        self._names = [trace.tables[table].name for table in trace.features]
        self._banks = [partitioning.load(list(tables.values())) for partitioning in partitionings]
        self._store = Store(tables, [Tier("dram")], "static", interval_seconds=None, sample_rate=0)
        self.errors = [0.0] * len(partitionings)

    def pool(self, batch: Batch, splits: Sequence[SplitBatch]) -> None:
        """Pool `batch` in every partitioning, given its split for each."""
        expected = self._store.lookup_batch(batch.indices, batch.offsets, tables=self._names)
        scale = np.abs(expected).max() or 1
        for index, (banks, split) in enumerate(zip(self._banks, splits, strict=True)):
            error = np.abs(banks.pool(split) - expected).max() / scale
            self.errors[index] = float(np.maximum(self.errors[index], error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()
