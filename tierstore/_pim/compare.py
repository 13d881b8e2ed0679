"""Run a trace through three partitionings and the modelled CPU, and say whether banks pay."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import InvalidValueError
from tierstore._base.shapes import MAX_DIM
from tierstore._base.sizes import GIB, format_size, parse_size
from tierstore._pim.banks import VALUE_BYTES
from tierstore._pim.check import Check
from tierstore._pim.cpu import Cpu
from tierstore._pim.partitionings import Partitioning, learn_partitionings
from tierstore._pim.profile import PimProfile
from tierstore._pim.timing import Cost
from tierstore._pim.workload import Workload
from tierstore.hardware import Profile
from tierstore.traces import Trace

MAX_COMPUTED_BYTES = GIB // 2
"""The largest partitioning that is really pooled. The other two and a store lie beside it."""


@dataclass(frozen=True)
class Options:
    """What to compare; the fields are the flags of ``tierstore pim``."""

    batch: int
    warmup: float
    dim: int
    cached_sums: float
    column_slices: int | None
    cpu_cache: str | None
    dry: bool
    seed: int

    def __post_init__(self) -> None:
        check_int("--batch", self.batch, 1)
        check_float("--warmup", self.warmup, 0, 1)
        check_int("--dim", self.dim, 1, MAX_DIM)
        check_float("--cached-sums", self.cached_sums, 0, 64)
        check_int("--seed", self.seed, 0)
        if self.column_slices is not None:
            check_int("--column-slices", self.column_slices, 1)


def compare(
    trace: Trace,
    profile: PimProfile,
    host: Profile,
    options: Options,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Return the document that ``tierstore pim --json`` prints."""
    workload = Workload(trace, options.dim, options.batch, int(options.warmup * trace.samples))
    warnings = [*trace.warnings, *_caveats(workload)]
    model_bytes = int(workload.rows @ workload.dims) * VALUE_BYTES
    if model_bytes // 100 < host.cpu_cache_bytes and options.cpu_cache is None:
        host = dataclasses.replace(host, cpu_cache_bytes=model_bytes // 100)
        warnings.append(
            f"the CPU cache is scaled down to 1% of the model, {format_size(model_bytes // 100)}; "
            "--cpu-cache sets it"
        )
    elif options.cpu_cache is not None:
        cache_bytes = parse_size("--cpu-cache", options.cpu_cache, total_bytes=model_bytes)
        host = dataclasses.replace(host, cpu_cache_bytes=cache_bytes)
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

    cpu = Cpu(host, workload.rows, workload.dims * VALUE_BYTES)
    for bags in workload.warmup():
        cpu.time_ns(bags)
    costs = [Cost(profile, partitioning.columns) for partitioning in partitionings]
    cpu_ns, lookups, done = 0.0, 0, workload.warmup_samples
    with contextlib.nullcontext() if dry else Check(workload, partitionings, options.seed) as check:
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
        raise InvalidValueError(f"--warmup {options.warmup:g} leaves no lookups to compare on")

    results: list[dict[str, Any]] = [
        _result(partitioning, cost, lookups, cpu_ns)
        | {"measured": None if check is None else {"max_error": check.errors[index]}}
        for index, (partitioning, cost) in enumerate(zip(partitionings, costs, strict=True))
    ]
    best = max(results, key=lambda result: result["modelled"]["speedup"])
    resolved = {"dry": dry, "column_slices": partitionings[0].columns.slices}
    return {
        "schema_version": 1,
        "settings": dataclasses.asdict(options)
        | resolved
        | dataclasses.asdict(dataclasses.replace(profile, banks=banks))
        | {"hardware": host.name, "cores": host.cores, "cpu_cache_bytes": host.cpu_cache_bytes},
        "warnings": warnings,
        "trace": {
            "tables": len(trace.tables),
            "samples": trace.samples,
            "lookups": trace.lookups,
            "distinct_rows": trace.distinct_rows,
            "generated": trace.generated,
        },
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
