"""`replay`: compares policies on a trace, in a real store or with no rows."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tierstore._base.checks import check_bool
from tierstore._base.errors import CapacityError
from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, format_size
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Engine, EpochReport
from tierstore._engine.heat import Heat
from tierstore._memory.linux import available_memory_bytes
from tierstore._planning.passes import PolicyRun, check_dry_fits, run_pass
from tierstore._planning.results import PYTHON_ONLY, PolicyResult, Printable, TraceSummary
from tierstore._planning.scenario import METADATA_BYTES_PER_PAGE, Scenario
from tierstore._planning.settings import (
    Contender,
    PolicyOptions,
    PolicySources,
    Progress,
    Settings,
    TraceSource,
    as_trace,
    check_progress,
    name_contenders,
)
from tierstore._planning.steps import Step, read_epochs
from tierstore._store import internal
from tierstore._store.table import Table
from tierstore._store.tier import Tier
from tierstore.traces import Trace, generate

DEFAULT_POLICIES = ("static", "frequency", "cxl-aware")

# What a store takes beyond its rows: partly filled slabs, spare frames and buffers.
_STORE_SLACK_SHARE = 0.02
_STORE_SLACK_BYTES = 256 * MIB


@dataclass(frozen=True, kw_only=True)
class TierSummary:
    """A tier of the replay. In an `emulated` one, ordinary memory stands in."""

    name: str
    capacity_bytes: int
    emulated: bool


@dataclass(frozen=True, kw_only=True)
class Replay(Printable):
    """The result of `replay`."""

    trace: TraceSummary
    tiers: tuple[TierSummary, ...]
    results: tuple[PolicyResult, ...]
    _scenario: Scenario = field(repr=False, compare=False, metadata=PYTHON_ONLY)


def replay(
    trace: TraceSource | None = None,
    *,
    policies: PolicySources = DEFAULT_POLICIES,
    options: PolicyOptions | None = None,
    dry: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Replay:
    """Run each policy on a trace, with the engine that a live store uses.

    Parameters
    ----------
    trace
        A trace from `tierstore.traces`, or paths that need no options to be read. Default: a
        built-in generated workload.
    policies
        Names, classes or objects, as ``Store`` takes them, or a mapping from labels to those.
    options
        Options for each policy, such as ``{"interleave": {"weights": "3:1"}}``.
    dram
        The size of the first tier: bytes, ``"8GiB"``, or a share of all rows. Default: ``"5%"``.
    tiers
        Sizes by the name of the tier, or a store's list of ``Tier``. A slower tier that is left
        out has as much as it needs. One that is in a file, or is named ``flash``, ``ssd`` or
        ``nvme``, is a drive, and the tiers given are then all.
    page_rows
        For every table. Default: as recorded, or else as ``Table`` chooses.
    samples_per_second
        The load. Default: as recorded, or else none: the tiers are then taken as saturated.
    request_samples
        The samples in a request. Default: as recorded, or else 128.
    batch
        The samples in an epoch. Default: the epochs of a recording, or else 1024.
    warmup
        The share of the trace that is not counted, rounded up to whole epochs. It is also the
        profile that ``static`` places pages by.
    dim, dtype
        For the tables whose rows the trace does not describe.
    hardware, cores, cpu_cache
        The modelled machine: a preset, a file or a profile, and changes to it. Unless it is given,
        the cache is at most 1% of the model.
    migration_budget
        The bytes that one epoch may move.
    seed
        For the built-in workload, the order of undeclared rows, and the policies.
    dry
        Allocate no rows and run no kernel. Only the measured figures are lost.
    progress
        Called with the samples done and their total.

    Examples
    --------
    >>> result = replay(policies=["frequency"], dram="10%", dry=True)
    >>> share = result.results[0].lookup_share["dram"]
    """
    given, progress = Settings.from_keywords(settings), check_progress(progress)
    dry = check_bool("dry", dry)
    contenders = name_contenders(policies, options)
    trace = generate(seed=given.seed) if trace is None else as_trace(trace, given.seed)
    scenario = Scenario.of(trace, given)
    capacities = scenario.layout.capacity_bytes.tolist()
    results = (_run_dry if dry else _run_real)(trace, scenario, contenders, progress)
    return Replay(
        settings=scenario.shown_settings(trace, contenders) | {"dry": dry},
        warnings=(*scenario.warnings, *_size_warnings(scenario), *_overloads(scenario, results)),
        trace=TraceSummary.of(trace),
        tiers=tuple(
            TierSummary(name=name, capacity_bytes=capacities[index], emulated=index > 0)
            for index, name in enumerate(scenario.tier_names)
        ),
        results=tuple(results),
        _scenario=scenario,
    )


def _run_dry(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[PolicyResult]:
    check_dry_fits(scenario, len(contenders))
    runs = [PolicyRun(scenario, contender) for contender in contenders]
    run_pass(read_epochs(trace, scenario), runs, lambda samples: progress(samples, trace.samples))
    return [run.result() for run in runs]


def _run_real(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[PolicyResult]:
    """Run one policy at a time: stores side by side would share memory and the CPU cache."""
    _check_real_fits(scenario, trace)
    results: list[PolicyResult] = []

    def report(samples: int) -> None:
        progress(len(results) * trace.samples + samples, len(contenders) * trace.samples)

    for contender in contenders:
        with contextlib.ExitStack() as stack:
            run = _StoreRun(scenario, contender, trace.features, stack)
            run_pass(read_epochs(trace, scenario), [run], report)
            results.append(run.result())
    if scenario.tracked_pages == scenario.page_count:
        return results
    # Over a file the policy would see fewer pages than it saw here, so only the times stand.
    tracked = _run_dry(trace, scenario, contenders, lambda done, total: None)
    return [
        dataclasses.replace(dry, measured=real.measured)
        for dry, real in zip(tracked, results, strict=True)
    ]


def _size_warnings(scenario: Scenario) -> list[str]:
    page_bytes, dram_bytes = scenario.least_page_bytes, int(scenario.layout.capacity_bytes[0])
    limits = {
        f"Tier {scenario.tier_names[0]!r}": (dram_bytes, "it stays empty"),
        "The migration budget": (scenario.budget_bytes, "nothing moves"),
    }
    return [
        f"{what} has {format_size(size)} and a page takes {format_size(page_bytes)}, so {effect}."
        for what, (size, effect) in limits.items()
        if 0 < size < page_bytes
    ]


def _overloads(scenario: Scenario, results: Sequence[PolicyResult]) -> list[str]:
    load = scenario.load.samples_per_second or 0
    return [
        f"With {result.policy} the machine holds {highest:,.0f} samples a second and the load is "
        f"{load:,.0f}, so its queue and its request latency grow for as long as the load lasts."
        for result in results
        if (highest := result.modelled.highest_samples_per_second) < load
    ]


class _StoreRun(PolicyRun):
    """A run in a store that sees every id, has emulated slower tiers, and ends with `stack`."""

    measured_seconds: float = 0.0

    def __init__(
        self,
        scenario: Scenario,
        contender: Contender,
        features: Sequence[int],
        stack: contextlib.ExitStack,
    ) -> None:
        super().__init__(scenario, contender)
        self._stack = stack
        self._features = tuple(scenario.tables[table].name for table in features)
        self._out = np.zeros((0, sum(scenario.shapes[n].dim for n in self._features)), np.float32)

    def _start(self, heat: Heat | None) -> Engine:
        scenario = self.scenario
        tables = {
            name: Table._from_reader(shape, _invented_rows(shape), mode="sum", padding_idx=None)
            for name, shape in scenario.shapes.items()
        }
        sizes = zip(scenario.tier_names, scenario.layout.capacity_bytes.tolist(), strict=True)
        self._store = internal.assemble(
            tables,
            [Tier(name, size, emulated=index > 0) for index, (name, size) in enumerate(sizes)],
            self._policy,
            heat=heat,
            latencies=self._costs,
            interval_seconds=None,
            sample_rate=1,
            migration_budget=scenario.budget_bytes,
            threads=1,
            seed=scenario.settings.seed,
        )
        self._stack.enter_context(self._store)
        return internal.epochs_of(self._store).generation.engine

    def _run_epoch(self, engine: Engine, step: Step, upcoming: PageCounts | None) -> EpochReport:
        for call in step.reads.calls:
            if len(self._out) < call.samples:
                # Written now, so that its page faults are not timed as lookups.
                self._out = np.ones((call.samples, self._out.shape[1]), np.float32)
            out, start = self._out[: call.samples], time.perf_counter()
            self._store.lookup_batch(call.indices, call.offsets, tables=self._features, out=out)
            if step.reads.start >= self.scenario.warmup_samples:
                self.measured_seconds += time.perf_counter() - start
        report = internal.epochs_of(self._store).run(upcoming)
        assert report is not None  # a private store has no reader that can be stopped
        return report


def _check_real_fits(scenario: Scenario, trace: Trace) -> None:
    """Raise unless there is room for one real store, and for a batch of its results."""
    shapes = list(scenario.shapes.values())
    pooled_bytes = 4 * sum(shapes[table].dim for table in trace.features)
    needed = (
        scenario.paged_bytes * (1 + _STORE_SLACK_SHARE)
        + _STORE_SLACK_BYTES
        + METADATA_BYTES_PER_PAGE * scenario.page_count
        + min(scenario.batch or 0, scenario.samples) * pooled_bytes
    )
    if (available := available_memory_bytes()) is not None and needed > available:
        raise CapacityError(
            f"a replay with real rows needs about {format_size(needed)} of memory and "
            f"{format_size(available)} is available: --dry (dry=True) gives the same placements "
            "and modelled figures without allocating rows"
        )


def _invented_rows(shape: TableShape) -> Callable[[int, int], Packed]:
    """Return a reader of rows that repeat: a trace has no weights, and speed ignores them."""
    count = max(min(shape.rows, MIB // (16 * shape.dim)), 1)
    values = np.random.default_rng(0).standard_normal((count, shape.dim), np.float32)
    block, _ = FORMATS[shape.dtype].encode(values)
    return lambda start, stop: block[np.arange(start, stop) % count]
