"""Finds the cheapest setting that reaches a target, with few dry replays.

Throughput need not rise with DRAM: hottest-first overloads a large DRAM, and migrations add
noise. So a size counts only if every larger size of its family that was tried reached the target
too, and the answer's family is always surveyed over the whole range.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import GIB, KIB, MIB, format_size
from tierstore._planning.passes import PolicyRun, run_pass
from tierstore._planning.results import PolicyOutcome
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Contender, Progress
from tierstore._planning.steps import EpochReads, Ints, Picks, read_epochs
from tierstore.traces import Trace

SURVEY_SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)

TOLERANCE = 0.02
"""Costs closer than this are a tie: the model is not that exact."""

MAX_KEPT_BYTES = GIB
"""A trace's counts are kept up to this size. They then go with every task of an executor."""

_EPOCH_BYTES = 1024  # what Python spends on a kept epoch, beside its arrays
# Settings share a pass, and so its reading and its CPU cache, while their metadata fits in this.
_PASS_BYTES = 2 * GIB
# Small enough that a survey fills several workers.
_SETTINGS_PER_TASK = 4

Family = tuple[str, int | None]
"""A policy and a page size: settings that differ only in the size of DRAM."""


class Candidate(NamedTuple):
    """One setting to try."""

    policy: str
    page_rows: int | None
    dram_bytes: int

    @property
    def family(self) -> Family:
        """All of it but the size of DRAM."""
        return self.policy, self.page_rows


@dataclass(frozen=True, kw_only=True)
class Trial(PolicyOutcome):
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

    page_rows: int | None
    dram_bytes: int
    metadata_bytes: int
    total_dram_bytes: int
    reached: bool = False
    cost: float | None = None

    @property
    def label(self) -> str:
        """The policy, and the page size unless it is the default. It is the same in a family."""
        return self.policy + ("" if self.page_rows is None else f", {self.page_rows}-row pages")


def survey(families: Sequence[Family], total_bytes: int) -> list[Candidate]:
    """Return candidates that span the range from a sliver of the model to all of it."""
    sizes = {total_bytes if s == 1 else _rounded(total_bytes * s) for s in SURVEY_SHARES}
    return [Candidate(*family, size) for family in families for size in sorted(sizes)]


def four_fifths(dram_bytes: int) -> int:
    """Return the size that is always tried below an answer."""
    return dram_bytes * 4 // 5


@dataclass
class DramSearch:
    """What to search. `cost` is linear in the size of DRAM, or nearly."""

    policies: Sequence[str]
    page_sizes: Sequence[int | None]
    """The first is surveyed at every size; the others are tried where they would be cheaper."""
    total_bytes: int
    least_step_bytes: int
    cost: Callable[[Candidate], float]
    reaches: Callable[[Sequence[Candidate]], Sequence[bool]]
    """Tries some candidates, all at once."""

    def cheapest(self) -> Candidate | None:
        """Return the cheapest candidate found to reach the target, or None if none did."""
        self._reached: dict[Candidate, bool] = {}
        self._families = [(policy, rows) for rows in self.page_sizes for policy in self.policies]
        total_bytes = self.total_bytes
        self._try(survey(self._families[: len(self.policies)], total_bytes))
        while True:
            if (best := self._best()) is None:
                if not self._try(survey(self._families, total_bytes)):
                    return None
            elif not (
                self._try([Candidate(*best.family, 0), *survey([best.family], total_bytes)])
                or self._try(self._between(best))
                or self._try([Candidate(*best.family, four_fifths(best.dram_bytes))])
                or self._try(self._challengers(best))
            ):
                return best

    def _try(self, candidates: Sequence[Candidate]) -> bool:
        """Try those that are new, and return whether there were any."""
        if new := [c for c in dict.fromkeys(candidates) if c not in self._reached]:
            self._reached.update(zip(new, self.reaches(new), strict=True))
        return bool(new)

    def _best(self) -> Candidate | None:
        bars = {family: max(self._misses(family), default=-1) for family in self._families}
        winners = [c for c in self._reached if c.dram_bytes > bars[c.family]]
        return min(winners, key=lambda c: (self.cost(c), c.dram_bytes), default=None)

    def _misses(self, family: Family) -> list[int]:
        return [c.dram_bytes for c, ok in self._reached.items() if c.family == family and not ok]

    def _between(self, best: Candidate) -> list[Candidate]:
        """Return two sizes between the best and the nearest miss below it, until those meet."""
        high = best.dram_bytes
        low = max((size for size in self._misses(best.family) if size < high), default=0)
        if high - low <= max(TOLERANCE * high, self.least_step_bytes):
            return []
        # With no miss below, the answer may be orders of magnitude smaller.
        sizes = [low ** (1 - t) * high**t for t in (1 / 3, 2 / 3)] if low else [high / 8, high / 2]
        return [Candidate(*best.family, _rounded(size)) for size in sizes]

    def _challengers(self, best: Candidate) -> list[Candidate]:
        """Return each other family at the largest size at which it would be clearly cheaper."""
        cost, total = self.cost, self.total_bytes
        # The tolerance is on what DRAM adds, since every setting pays for the rest of the model.
        bar = cost(best) - TOLERANCE * (cost(best) - cost(Candidate(*best.family, 0)))
        challengers = []
        for family in self._families:
            least, most = cost(Candidate(*family, 0)), cost(Candidate(*family, total))
            if family != best.family and least < min(bar, most):
                size = _rounded(total * min((bar - least) / (most - least), 1))
                if all(miss < size for miss in self._misses(family)):
                    challengers.append(Candidate(*family, size))
        return challengers


def _rounded(size_bytes: float) -> int:
    """Round down, by less than half a percent, to a size that is short to write."""
    unit = next((unit for unit in (GIB, MIB, KIB) if size_bytes >= 200 * unit), 1)
    return int(size_bytes // unit) * unit


class Runner:
    """Tries candidates. A trial's result does not depend on what it is run with, or where.

    The machines that it is given must have the epochs and the load of `base`.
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
        self, machine: Scenario, contenders: Sequence[Contender], candidates: Sequence[Candidate]
    ) -> dict[Candidate, Trial]:
        """Return a trial for each candidate, in order, unless the tiers cannot hold it."""
        candidates = [candidate for candidate in candidates if _fits(machine, candidate)]
        self._total += len(candidates) * self._trace.samples
        groups = list(self._groups(machine, candidates))
        run_group = functools.partial(_run_group, machine, {c.name: c for c in contenders})

        def run_here(group: list[Candidate]) -> list[Trial]:
            epochs = self._kept or read_epochs(self._trace, machine)
            return run_group(
                group, epochs, lambda n: self._progress(self._done + len(group) * n, self._total)
            )

        results: Iterable[list[Trial]] = map(run_here, groups)
        if self._executor is not None:
            results = self._executor.map(run_group, groups, [self._kept] * len(groups))
        trials: dict[Candidate, Trial] = {}
        for group, result in zip(groups, results, strict=True):
            trials.update(zip(group, result, strict=True))
            self._done += len(group) * self._trace.samples
            self._progress(self._done, self._total)
        return {candidate: trials[candidate] for candidate in candidates}

    def _groups(self, machine: Scenario, candidates: list[Candidate]) -> Iterator[list[Candidate]]:
        """Yield candidates of one page size at a time, to share a pass."""
        for page_rows in dict.fromkeys(candidate.page_rows for candidate in candidates):
            alike = [c for c in candidates if c.page_rows == page_rows]
            largest = machine.at(page_rows, max(c.dram_bytes for c in alike))
            size = max(_PASS_BYTES // largest.replay_bytes, 1)
            if self._executor is not None:
                size = min(size, _SETTINGS_PER_TASK)
            for first in range(0, len(alike), size):
                yield alike[first : first + size]


def sweep(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[Trial]:
    """Return dry replays of each contender at every size of DRAM that can hold the model."""
    room_bytes = max(_PASS_BYTES, scenario.replay_bytes)  # over a file, more DRAM takes more
    families = [(contender.name, scenario.settings.page_rows) for contender in contenders]
    candidates = [
        c
        for c in survey(families, scenario.total_bytes)
        if scenario.at(c.page_rows, c.dram_bytes).replay_bytes <= room_bytes
    ]
    trials = Runner(trace, scenario, None, progress).run(scenario, contenders, candidates)
    # All have the replay's page size, so that their labels need not name it.
    return [dataclasses.replace(trial, page_rows=None) for trial in trials.values()]


def _fits(machine: Scenario, candidate: Candidate) -> bool:
    """Return whether the tiers hold the model, with a page to spare in each."""
    if None in machine.capacities_bytes[1:]:
        return True
    scenario = machine.at(candidate.page_rows, candidate.dram_bytes)
    sizes = [candidate.dram_bytes, *filter(None, scenario.capacities_bytes[1:])]
    spare_bytes = len(sizes) * max(shape.page_bytes for shape in scenario.shapes.values())
    return max(sizes) >= scenario.total_bytes or sum(sizes) >= scenario.paged_bytes + spare_bytes


def _run_group(
    machine: Scenario,
    contenders: dict[str, Contender],
    group: list[Candidate],
    epochs: Iterable[EpochReads],
    on_samples: Callable[[int], object] = lambda samples: None,
) -> list[Trial]:
    runs = [PolicyRun(machine.at(c.page_rows, c.dram_bytes), contenders[c.policy]) for c in group]
    run_pass(epochs, runs, on_samples)
    return [
        Trial(
            **vars(run.outcome()),
            page_rows=page_rows,
            dram_bytes=dram_bytes,
            metadata_bytes=(metadata_bytes := run.scenario.metadata_bytes),
            total_dram_bytes=dram_bytes + metadata_bytes,
        )
        for (_, page_rows, dram_bytes), run in zip(group, runs, strict=True)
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
