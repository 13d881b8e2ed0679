"""One pass over a trace, which feeds any number of policies."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import format_size
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import DryMover, Engine, EpochReport
from tierstore._engine.heat import Heat, TableHeat
from tierstore._engine.tracking import Tracker
from tierstore._memory.linux import available_memory_bytes
from tierstore._pipeline import Pipeline
from tierstore._planning.contenders import Contender
from tierstore._planning.cost_model import CostModel, DriveReads
from tierstore._planning.counting import Tally
from tierstore._planning.results import PolicyResult
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import EpochReads, Step, to_steps
from tierstore._planning.totals import Totals
from tierstore.policies import Policy, Static

# Deep enough to hide the pause at each block of a file, and a fixed cost in memory.
_READ_AHEAD = 8
# A small epoch is nearly all Python, and two threads that pass the GIL to and fro take far longer.
_LEAST_LOOKUPS_READ_AHEAD = 1 << 16


class Stage:
    """Where a policy runs. This one has no rows: its engine is told what was read."""

    measured_seconds: float | None = None
    """What the lookups after the warm-up took, where there are rows to look up."""

    def __init__(
        self, scenario: Scenario, policy: Policy, costs: CostModel, heat: Heat | None
    ) -> None:
        layout, budget_bytes = scenario.layout(), scenario.budget_bytes
        # A bound on all policies must not be held back by the tracker's choice of pages.
        is_tracked = scenario.has_flash and not getattr(policy, "needs_foresight", False)
        tracker = Tracker(layout) if is_tracked else None
        self.engine = Engine(
            layout, policy, DryMover(), costs, budget_bytes, heat=heat, tracker=tracker
        )

    def run_epoch(self, step: Step, upcoming: PageCounts | None) -> EpochReport:
        """Show the policy the step's reads, and make its moves."""
        return self.engine.run_epoch(step.counts, upcoming)

    def close(self) -> None:
        """Give the rows' memory back."""


OpenStage = Callable[[Scenario, Policy, CostModel, Heat | None], Stage]


def run_pass(
    scenario: Scenario,
    epochs: Iterable[EpochReads],
    contenders: Sequence[Contender],
    open_stage: OpenStage = Stage,
    on_samples: Callable[[int], object] = lambda samples: None,
) -> list[PolicyResult]:
    """Replay `epochs` for each contender. `on_samples` is told how far the pass has come."""
    yardstick = CostModel(scenario.profile, scenario.layout())

    def priced(step: Step) -> tuple[Step, float]:
        return step, yardstick.all_dram_seconds(step.table_starts, step.counts.counts, step.misses)

    with contextlib.ExitStack() as stack:
        runs = [_PolicyRun(scenario, contender, open_stage, stack) for contender in contenders]
        warmup_reads, heat, is_profiled = Tally(), None, any(run.profiled for run in runs)
        first = next(later := to_steps(epochs, scenario))
        unpriced = itertools.chain([first], later)
        steps: Iterable[tuple[Step, float]] = map(priced, unpriced)
        # Beside a real store, a busy thread would spoil the timing.
        if open_stage is Stage and first.counts.lookups >= _LEAST_LOOKUPS_READ_AHEAD:
            ahead = Pipeline(priced, lambda item: item, depth=_READ_AHEAD).map(unpriced)
            steps = stack.enter_context(contextlib.closing(ahead))
        for current, following in itertools.pairwise(itertools.chain(steps, [None])):
            assert current is not None
            step, all_dram_seconds = current
            warming = step.reads.start < scenario.warmup_samples
            if is_profiled and warming:
                warmup_reads.add(np.repeat(step.counts.pages, step.counts.counts))
            elif is_profiled and heat is None and scenario.warmup_samples:
                heat = _heat(scenario, *warmup_reads.totals())
            upcoming = None if following is None else following[0].counts
            for run in runs:
                if not (run.profiled and warming):
                    run.advance(step, upcoming, heat, all_dram_seconds)
            on_samples(step.reads.stop)
        return [run.result() for run in runs]


def check_dry_fits(scenario: Scenario, policy_count: int) -> None:
    """Raise unless there is room for the placements and heat of that many policies at once."""
    needed, available = policy_count * scenario.replay_bytes, available_memory_bytes()
    if available is not None and needed > available:
        raise CapacityError(
            f"following the pages takes about {format_size(needed)} and "
            f"{format_size(available)} is available: raise --page-rows, or run fewer policies"
        )


def _heat(scenario: Scenario, pages: NDArray[np.int64], counts: NDArray[np.int64]) -> Heat:
    """Return the counts of some ascending pages as each table's heat."""
    heat, layout = {}, scenario.layout()
    bounds = np.searchsorted(pages, layout.page_offsets)
    for table, name in enumerate(layout.table_names):
        own, first = slice(*bounds[table : table + 2]), layout.page_offsets[table]
        values = counts[own].astype(np.float32)
        heat[name] = TableHeat.of(int(layout.page_rows[table]), values, pages[own] - first)
    return heat


class _PolicyRun:
    """One contender's part in a pass. A profiled one joins when the warm-up has been counted."""

    def __init__(
        self,
        scenario: Scenario,
        contender: Contender,
        open_stage: OpenStage,
        stack: contextlib.ExitStack,
    ) -> None:
        self._scenario = scenario = scenario.with_dram(contender.dram_bytes)
        self._contender, self._open_stage, self._stack = contender, open_stage, stack
        layout, self._policy = scenario.layout(), contender.make()
        drive = DriveReads(scenario) if scenario.has_flash else None
        self._costs = CostModel(scenario.profile, layout, drive, scenario.load.request_calls)
        self._totals = Totals(scenario)
        self._stage: Stage | None = None
        self.profiled = isinstance(self._policy, Static)

    def advance(
        self,
        step: Step,
        upcoming: PageCounts | None,
        heat: Heat | None,
        all_dram_seconds: float,
    ) -> None:
        self._costs.begin_epoch(step)
        with self._contender.blamed():
            if self._stage is None:
                heat = heat if self.profiled else None
                self._stage = self._open_stage(self._scenario, self._policy, self._costs, heat)
                self._stack.callback(self._stage.close)
            report = self._stage.run_epoch(step, upcoming)
        self._costs.end_epoch(report.moves, self._stage.engine.pages_of(report.moves.pages))
        self._totals.add(step.reads, report, self._costs.last, all_dram_seconds)

    def result(self) -> PolicyResult:
        assert self._stage is not None
        engine, seconds = self._stage.engine, self._stage.measured_seconds
        return self._totals.result(self._contender.name, engine, seconds)
