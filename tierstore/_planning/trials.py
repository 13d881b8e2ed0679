"""Dry replays of many settings, here or on an executor."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import GIB, format_size
from tierstore._planning.contenders import Contender
from tierstore._planning.passes import run_pass
from tierstore._planning.plain import PYTHON_ONLY
from tierstore._planning.results import Outcome, Timeline
from tierstore._planning.scenario import Scenario
from tierstore._planning.search import Candidate, Family, survey
from tierstore._planning.settings import Progress
from tierstore._planning.steps import EpochReads, Ints, Picks, read_epochs
from tierstore.traces import Trace

MAX_KEPT_BYTES = GIB
"""A trace's counts are kept up to this size. They then go with every task of an executor."""

_EPOCH_BYTES = 1024  # what Python spends on a kept epoch, beside its arrays
# Settings share a pass, and so its reading and its CPU cache, while their metadata fits in this.
_PASS_BYTES = 2 * GIB
# Small enough that a survey fills several workers.
_SETTINGS_PER_TASK = 4

Scenarios = Mapping[int | None, Scenario]
"""One machine and one trace, by page size."""


@dataclass(frozen=True, kw_only=True)
class Trial(Outcome):
    """One setting, and how a dry replay of it did after the warm-up.

    Attributes
    ----------
    page_rows
        None for each table's default.
    dram_bytes
        The capacity of the first tier.
    total_dram_bytes
        That, and the `metadata_bytes` beside it: for the pages and, over a file, buffers.
    reached
        Whether it met the target.
    cost
        The price of the memory that it fills, metadata included, or None without prices.
    """

    policy: str
    page_rows: int | None
    dram_bytes: int
    metadata_bytes: int
    total_dram_bytes: int
    bytes_moved: int
    reached: bool = False
    cost: float | None = None
    timeline: Timeline = field(repr=False, metadata=PYTHON_ONLY)
    _halves: tuple[Outcome, ...] = field(repr=False, metadata=PYTHON_ONLY)


class Runner:
    """Tries candidates. A trial's result does not depend on what it is run with, or where.

    The scenarios that it is given must have the epochs and the load of `base`.
    """

    def __init__(
        self, trace: Trace, base: Scenario, executor: Executor | None, progress: Progress
    ) -> None:
        self._trace, self._executor = trace, executor
        self._progress, self._done, self._total = progress, 0, 0
        self._kept = _keep(read_epochs(trace, base))
        if self._kept is None and executor is not None:
            raise CapacityError(
                f"the trace's counts pass {format_size(MAX_KEPT_BYTES)}, the most that is sent to "
                "workers: plan on a shorter trace, or without --ray or an executor"
            )

    def run(
        self, scenarios: Scenarios, contenders: Sequence[Contender], candidates: Sequence[Candidate]
    ) -> list[Trial]:
        """Return a trial for each candidate, in order."""
        self._total += len(candidates) * self._trace.samples
        tasks = list(self._tasks(scenarios, contenders, candidates))
        results: Iterable[list[Trial]] = map(self._run_here, tasks)
        if self._executor is not None:
            results = self._executor.map(_Task.run, tasks, [self._kept] * len(tasks))
        trials: dict[Candidate, Trial] = {}
        for task, result in zip(tasks, results, strict=True):
            trials.update(zip(task.candidates, result, strict=True))
            self._done += len(result) * self._trace.samples
            self._progress(self._done, self._total)
        return [trials[candidate] for candidate in candidates]

    def _tasks(
        self, scenarios: Scenarios, contenders: Sequence[Contender], candidates: Sequence[Candidate]
    ) -> Iterator["_Task"]:
        for page_rows, scenario in scenarios.items():
            fitted = {each.name: each.fitted_to(scenario.profile) for each in contenders}
            alike = [c for c in candidates if c.family.page_rows == page_rows]
            largest = scenario.with_dram(max((c.dram_bytes for c in alike), default=None))
            size = max(_PASS_BYTES // largest.replay_bytes, 1)
            if self._executor is not None:
                size = min(size, _SETTINGS_PER_TASK)
            for first in range(0, len(alike), size):
                yield _Task(scenario, fitted, alike[first : first + size])

    def _run_here(self, task: "_Task") -> list[Trial]:
        return task.run(
            self._kept or read_epochs(self._trace, task.scenario),
            lambda samples: self._progress(
                self._done + len(task.candidates) * samples, self._total
            ),
        )


def sweep(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[Trial]:
    """Return dry replays of each contender at every size of DRAM that can hold the model."""
    room_bytes = max(_PASS_BYTES, scenario.replay_bytes)  # over a file, more DRAM takes more
    families = [Family(contender.name, None) for contender in contenders]
    candidates = [
        c
        for c in survey(families, scenario.total_bytes)
        if fits(scenario, c) and scenario.with_dram(c.dram_bytes).replay_bytes <= room_bytes
    ]
    return Runner(trace, scenario, None, progress).run({None: scenario}, contenders, candidates)


def fits(scenario: Scenario, candidate: Candidate) -> bool:
    """Return whether the tiers hold the model, with a page to spare in each."""
    if None in (others := scenario.capacities_bytes[1:]):
        return True
    sizes = [candidate.dram_bytes, *filter(None, others)]
    spare_bytes = len(sizes) * max(shape.page_bytes for shape in scenario.shapes.values())
    return max(sizes) >= scenario.total_bytes or sum(sizes) >= scenario.paged_bytes + spare_bytes


@dataclass(frozen=True)
class _Task:
    """Candidates of one page size, which share a pass."""

    scenario: Scenario
    contenders: Mapping[str, Contender]
    candidates: Sequence[Candidate]

    def run(
        self,
        epochs: Iterable[EpochReads],
        on_samples: Callable[[int], object] = lambda samples: None,
    ) -> list[Trial]:
        sized = [
            dataclasses.replace(self.contenders[c.family.policy], dram_bytes=c.dram_bytes)
            for c in self.candidates
        ]
        results = run_pass(self.scenario, epochs, sized, on_samples=on_samples)
        return [
            Trial(
                policy=result.policy,
                page_rows=family.page_rows,
                dram_bytes=dram_bytes,
                metadata_bytes=(metadata := self.scenario.with_dram(dram_bytes).metadata_bytes),
                total_dram_bytes=dram_bytes + metadata,
                lookup_share=result.lookup_share,
                bytes_moved=result.bytes_moved,
                modelled=result.modelled,
                timeline=result.timeline,
                _halves=result._halves,
            )
            for (family, dram_bytes), result in zip(self.candidates, results, strict=True)
        ]


def _keep(epochs: Iterable[EpochReads]) -> list[EpochReads] | None:
    """Return the epochs in the narrowest integers that do, or None if they pass the limit."""
    kept, size_bytes = [], 0
    for reads in epochs:
        arrays = [reads.rows, reads.counts]
        if (picks := reads.picks) is not None:
            arrays += [picks.requests, picks.positions, picks.counts]
        rows, counts, *picked = arrays = list(map(_narrowed, arrays))
        picks = picks and Picks(picked[0], picked[1], picked[2], picks.scales)
        kept.append(dataclasses.replace(reads, rows=rows, counts=counts, picks=picks, calls=[]))
        size_bytes += _EPOCH_BYTES + sum(array.nbytes for array in arrays)
        if size_bytes > MAX_KEPT_BYTES:
            return None
    return kept


def _narrowed(values: Ints) -> Ints:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
