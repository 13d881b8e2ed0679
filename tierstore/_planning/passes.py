"""One pass over a trace, which feeds any number of policies and adds up how each does."""

import collections
import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import (
    CapacityError,
    InvalidValueError,
    PolicyError,
    TierStoreError,
    UnknownNameError,
)
from tierstore._base.sizes import format_size
from tierstore._engine.counts import PageCounts, Tally
from tierstore._engine.engine import DryMover, Engine, EpochReport
from tierstore._engine.heat import Heat, TableHeat
from tierstore._engine.protocol import Layout
from tierstore._engine.tracking import Tracker
from tierstore._memory.linux import available_memory_bytes
from tierstore._pipeline import Pipeline
from tierstore._planning.cost_model import CostModel, DriveReads
from tierstore._planning.queueing import Demand, Floats, Server, Work
from tierstore._planning.results import (
    Measured,
    Modelled,
    Outcome,
    Percentiles,
    PolicyOutcome,
    PolicyResult,
    Timeline,
)
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Contender
from tierstore._planning.steps import EpochReads, Step, to_steps
from tierstore.policies import Static

# Deep enough to hide the pause at each block of a file, and a fixed cost in memory.
_READ_AHEAD = 8
# A small epoch is nearly all Python, and two threads that pass the GIL to and fro take far longer.
_LEAST_LOOKUPS_READ_AHEAD = 1 << 16
_TIMELINE_STRETCHES = 120


def run_pass(
    epochs: Iterable[EpochReads],
    runs: Sequence["PolicyRun"],
    on_samples: Callable[[int], object] = lambda samples: None,
) -> None:
    """Replay `epochs` in each run. `on_samples` is told how far the pass has come.

    The runs' scenarios may differ in the size of DRAM, and in nothing else.
    """
    scenario = runs[0].scenario
    yardstick = CostModel(scenario.profile, scenario.layout)

    def priced(step: Step) -> tuple[Step, float]:
        return step, yardstick.all_dram_seconds(step.counts.pages, step.counts.counts, step.misses)

    with contextlib.ExitStack() as stack:
        warmup_reads, heat, is_profiled = Tally(), None, any(run.is_profiled for run in runs)
        first = next(later := to_steps(epochs, scenario))
        unpriced = itertools.chain([first], later)
        steps: Iterable[tuple[Step, float]] = map(priced, unpriced)
        # Beside a real store, a busy thread would spoil the timing.
        if runs[0].measured_seconds is None and first.counts.lookups >= _LEAST_LOOKUPS_READ_AHEAD:
            ahead = Pipeline(priced, lambda item: item, depth=_READ_AHEAD).map(unpriced)
            steps = stack.enter_context(contextlib.closing(ahead))
        for current, following in itertools.pairwise(itertools.chain(steps, [None])):
            assert current is not None
            step, all_dram_seconds = current
            warming = step.reads.start < scenario.warmup_samples
            if is_profiled and warming:
                warmup_reads.add(np.repeat(step.counts.pages, step.counts.counts))
            elif is_profiled and heat is None and scenario.warmup_samples:
                heat = _heat(scenario.layout, *warmup_reads.totals())
            upcoming = None if following is None else following[0].counts
            for run in runs:
                if not (run.is_profiled and warming):
                    run.advance(step, upcoming, heat, all_dram_seconds)
            on_samples(step.reads.stop)


def check_dry_fits(scenario: Scenario, policy_count: int) -> None:
    """Raise unless there is room for the placements and heat of that many policies at once."""
    needed, available = policy_count * scenario.replay_bytes, available_memory_bytes()
    if available is not None and needed > available:
        raise CapacityError(
            f"following the pages takes about {format_size(needed)} and "
            f"{format_size(available)} is available: raise --page-rows, or run fewer policies"
        )


def _heat(layout: Layout, pages: NDArray[np.int64], counts: NDArray[np.int64]) -> Heat:
    """Return the counts of some ascending pages as each table's heat."""
    heat, bounds = {}, np.searchsorted(pages, layout.page_offsets)
    for table, name in enumerate(layout.table_names):
        own, first = slice(*bounds[table : table + 2]), layout.page_offsets[table]
        values = counts[own].astype(np.float32)
        heat[name] = TableHeat.of(int(layout.page_rows[table]), values, pages[own] - first)
    return heat


class _Sums:
    """Some consecutive epochs."""

    def __init__(self, tier_count: int) -> None:
        self.stop = self.samples = self.repeated = 0
        self.bytes_moved = self.rows_moved = self.rows_promoted = 0
        self.seconds = self.all_dram_seconds = 0.0
        self.lookups, self.weighted_latency_ns = np.zeros((2, tier_count))
        self.read_bytes, self.moved_bytes = np.zeros((2, tier_count))
        self.works: list[Work] = []


class PolicyRun:
    """One policy's part in a pass, in memory that does not grow with the trace.

    It has no rows: its engine is told what was read.
    """

    measured_seconds: float | None = None
    """What the lookups after the warm-up took, in a subclass that has rows to look up."""

    def __init__(self, scenario: Scenario, contender: Contender) -> None:
        self.scenario, self._name = scenario, contender.name
        self._policy = contender.fitted_to(scenario.profile).make()
        self.is_profiled = isinstance(self._policy, Static)
        """Whether it joins only after the warm-up, whose counts are its first heat."""
        layout, drive = scenario.layout, DriveReads(scenario) if scenario.has_flash else None
        self._costs = CostModel(scenario.profile, layout, drive, scenario.load.request_calls)
        self._engine: Engine | None = None
        self._total, *self._halves = (_Sums(layout.tier_count) for _ in range(3))
        self._stretches = collections.defaultdict[object, _Sums](lambda: _Sums(layout.tier_count))

    def advance(
        self, step: Step, upcoming: PageCounts | None, heat: Heat | None, all_dram_seconds: float
    ) -> None:
        """Show the policy the step's reads, make its moves, and price both."""
        self._costs.begin_epoch(step)
        with self._blamed():
            engine = self._engine = self._engine or self._start(heat if self.is_profiled else None)
            report = self._run_epoch(engine, step, upcoming)
        self._costs.end_epoch(report.moves, engine.pages_of(report.moves.pages))
        self._count(step.reads, report, all_dram_seconds)

    def outcome(self) -> PolicyOutcome:
        """Return what the epochs after the warm-up add up to."""
        if not self._total.lookups.any():
            raise InvalidValueError("the trace has no lookups after its warm-up: lower warmup")
        halves = self._halves if all(h.works and h.lookups.any() for h in self._halves) else []
        return PolicyOutcome(
            **vars(self._outcome_of(self._total)),
            policy=self._name,
            bytes_moved=self._total.bytes_moved,
            timeline=self._timeline(),
            _halves=tuple(map(self._outcome_of, halves)),
        )

    def result(self) -> PolicyResult:
        """Return the outcome, with the counts and the last placement that a replay also gives."""
        outcome, total, engine = self.outcome(), self._total, self._engine
        assert engine is not None
        lookups, seconds = round(total.lookups.sum()) + total.repeated, self.measured_seconds
        pages, tiers = None, engine.placement
        if engine.tracker is not None:
            in_memory = np.flatnonzero(tiers < engine.layout.tier_count - 1)
            pages, tiers = engine.pages_of(in_memory), tiers[in_memory]
        return PolicyResult(
            **vars(outcome),
            lookups=lookups,
            rows_moved=total.rows_moved,
            rows_promoted=total.rows_promoted,
            measured=Measured(seconds * 1e9 / lookups) if seconds else None,
            _tiers_of_rows=functools.partial(_tiers_of_rows, self.scenario, pages, tiers),
        )

    def _start(self, heat: Heat | None) -> Engine:
        scenario, policy = self.scenario, self._policy
        layout, budget_bytes = scenario.layout, scenario.budget_bytes
        # A bound on all policies must not be held back by the tracker's choice of pages.
        is_tracked = scenario.has_flash and not getattr(policy, "needs_foresight", False)
        tracker = Tracker(layout) if is_tracked else None
        return Engine(
            layout, policy, DryMover(), self._costs, budget_bytes, heat=heat, tracker=tracker
        )

    def _run_epoch(self, engine: Engine, step: Step, upcoming: PageCounts | None) -> EpochReport:
        return engine.run_epoch(step.counts, upcoming)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        """Name this policy, and the line, in whatever it raises: several may be running."""
        try:
            yield
        except PolicyError as error:
            raise PolicyError(f"policy {self._name!r}: {error}") from error
        except (TierStoreError, MemoryError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise PolicyError(
                f"the replay of policy {self._name!r} raised {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno})"
            ) from error

    def _count(self, reads: EpochReads, report: EpochReport, all_dram_seconds: float) -> None:
        """Enter an epoch, with the moves made at its end, in each sum that covers it."""
        warmup, samples = self.scenario.warmup_samples, self.scenario.samples
        layout, moves, cost = self.scenario.layout, report.moves, self._costs.last
        counted, late = reads.start >= warmup, 2 * reads.start >= warmup + samples
        stretch = self._stretches[counted, reads.start * _TIMELINE_STRETCHES // samples]
        lookups, rows = report.traffic.lookups.sum(axis=0), layout.page_rows[moves.tables]
        bytes_moved = int(layout.page_bytes[moves.tables].sum())
        rows_moved, rows_promoted = int(rows.sum()), int(rows[moves.targets < moves.sources].sum())
        for sums in (stretch, self._total, self._halves[late]) if counted else (stretch,):
            sums.stop = reads.stop
            sums.samples += reads.stop - reads.start
            sums.bytes_moved += bytes_moved
            sums.rows_moved += rows_moved
            sums.rows_promoted += rows_promoted
            sums.seconds += cost.seconds
            sums.all_dram_seconds += all_dram_seconds
            sums.lookups += lookups
            sums.repeated += reads.repeated
            sums.weighted_latency_ns += cost.latency_ns * cost.lookups
            sums.read_bytes += cost.read_bytes
            sums.moved_bytes += cost.moved_bytes
            sums.works += [cost.work] if cost.work else []

    def _outcome_of(self, sums: _Sums) -> Outcome:
        scenario, lookups, samples = self.scenario, float(sums.lookups.sum()), sums.samples
        demand = Demand(lookups / samples, sums.read_bytes / samples, sums.moved_bytes / samples)
        server = Server(scenario.profile, scenario.load, demand, sums.works, scenario.settings.seed)
        highest = server.highest_load(samples / sums.seconds)
        tiers, cores = server.utilisation(scenario.load.samples_per_second or highest)
        p50, p99 = np.percentile(server.latencies_ns() / 1e6, [50, 99]).tolist()
        modelled = Modelled(
            request_latency_ms=Percentiles(p50=p50, p99=p99),
            utilisation=self._by_tier(np.array(tiers)),
            core_utilisation=cores,
            highest_samples_per_second=highest,
            lookups_per_second=(lookups + sums.repeated) / sums.seconds,
            samples_per_second=samples / sums.seconds,
            relative_to_all_dram=sums.all_dram_seconds / sums.seconds,
            latency_ns=self._by_tier(sums.weighted_latency_ns / lookups),
        )
        return Outcome(self._by_tier(sums.lookups / lookups), modelled)

    def _timeline(self) -> Timeline:
        stretches = list(self._stretches.values())
        moved_bytes = np.cumsum([sums.bytes_moved for sums in stretches])
        read = np.array([sums.lookups.any() for sums in stretches])
        stretches = [sums for sums in stretches if sums.lookups.any()]
        shares = np.array([sums.lookups / sums.lookups.sum() for sums in stretches])
        return Timeline(
            samples=tuple(sums.stop for sums in stretches),
            lookup_share=dict(
                zip(self.scenario.tier_names, map(tuple, shares.T.tolist()), strict=True)
            ),
            bytes_moved=tuple(moved_bytes[read].tolist()),
        )

    def _by_tier(self, values: Floats) -> dict[str, float]:
        return dict(zip(self.scenario.tier_names, values.tolist(), strict=True))


def _tiers_of_rows(
    scenario: Scenario, pages: NDArray[np.int64] | None, tiers: NDArray[np.uint8], table: str
) -> NDArray[np.uint8]:
    """`tiers` are those of all pages, or of some `pages`, with the others in the last tier."""
    shapes, layout = scenario.shapes, scenario.layout
    if table not in shapes:
        raise UnknownNameError(f"no table is named {table!r}; there are {list(shapes)}")
    shape, first = shapes[table], layout.page_offsets[layout.table_names.index(table)]
    if pages is None:
        own = tiers[first : first + shape.pages]
    else:
        own = np.full(shape.pages, layout.tier_count - 1, np.uint8)
        is_own = (first <= pages) & (pages < first + shape.pages)
        own[pages[is_own] - first] = tiers[is_own]
    return np.repeat(own, min(shape.page_rows, shape.rows))[: shape.rows]
