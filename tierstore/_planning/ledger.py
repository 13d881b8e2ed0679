"""Adds up one policy's epochs, in memory that does not grow with the trace."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._engine.engine import EpochReport
from tierstore._engine.protocol import Layout
from tierstore._planning.cost_model import EpochCost, Floats
from tierstore._planning.pricing import Work
from tierstore._planning.queueing import Demand, Server
from tierstore._planning.results import (
    Half,
    Measured,
    Modelled,
    Percentiles,
    Placement,
    PolicyResult,
    Timeline,
)
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import Step

_STRETCHES = 120


@dataclass(frozen=True, eq=False)
class Entry:
    """One epoch of one policy."""

    step: Step
    report: EpochReport
    cost: EpochCost
    work: Work | None
    all_dram_seconds: float
    measured_seconds: float


class _Sums:
    """Some consecutive epochs."""

    def __init__(self, tier_count: int) -> None:
        self.stop = self.samples = self.bytes_moved = 0
        self.seconds = self.all_dram_seconds = 0.0
        self.lookups, self.weighted_latency_ns = np.zeros((2, tier_count))
        self.read_bytes, self.moved_bytes = np.zeros((2, tier_count))
        self.works: list[Work] = []

    def add(self, entry: Entry, lookups: Floats, bytes_moved: int) -> None:
        reads, cost = entry.step.reads, entry.cost
        self.stop = reads.stop
        self.samples += reads.stop - reads.start
        self.bytes_moved += bytes_moved
        self.seconds += cost.seconds
        self.all_dram_seconds += entry.all_dram_seconds
        self.lookups += lookups
        self.weighted_latency_ns += cost.latency_ns * cost.lookups
        self.read_bytes += cost.read_bytes
        self.moved_bytes += cost.moved_bytes
        if entry.work is not None:
            self.works.append(entry.work)


class Ledger:
    """Totals after the warm-up and in each half of that, and a timeline of the whole trace."""

    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        self._scenario, self._page_bytes = scenario, layout.page_bytes
        self._page_rows = layout.page_bytes // layout.row_bytes
        self._total, *self._halves = (_Sums(layout.tier_count) for _ in range(3))
        self._stretches: dict[tuple[bool, int], _Sums] = {}
        self._rows_moved = self._rows_promoted = 0
        self._measured_seconds = 0.0

    def add(self, entry: Entry) -> None:
        """Enter an epoch, with the moves made at its end."""
        scenario, start = self._scenario, entry.step.reads.start
        moves, lookups = entry.report.moves, entry.report.traffic.lookups.sum(axis=0)
        bytes_moved = int(self._page_bytes[moves.tables].sum())
        counted = start >= scenario.warmup_samples
        key = counted, start * _STRETCHES // scenario.samples
        if key not in self._stretches:
            self._stretches[key] = _Sums(len(lookups))
        self._stretches[key].add(entry, lookups, bytes_moved)
        if counted:
            late = 2 * start >= scenario.warmup_samples + scenario.samples
            for sums in (self._total, self._halves[late]):
                sums.add(entry, lookups, bytes_moved)
            rows = self._page_rows[moves.tables]
            self._rows_moved += int(rows.sum())
            self._rows_promoted += int(rows[moves.targets < moves.sources].sum())
            self._measured_seconds += entry.measured_seconds

    def result(self, policy: str, placement: NDArray[np.uint8], measured: bool) -> PolicyResult:
        """Return what the epochs add up to."""
        total = self._total
        if (lookups := round(total.lookups.sum())) == 0:
            raise InvalidValueError("the trace has no lookups after its warm-up: lower warmup")
        halves = self._halves if all(h.works and h.lookups.any() for h in self._halves) else []
        return PolicyResult(
            policy=policy,
            lookups=lookups,
            lookup_share=self._shares(total),
            rows_moved=self._rows_moved,
            rows_promoted=self._rows_promoted,
            bytes_moved=total.bytes_moved,
            modelled=self._modelled(total),
            measured=Measured(ns_per_lookup=self._measured_seconds * 1e9 / lookups)
            if measured
            else None,
            timeline=self._timeline(),
            _halves=tuple(Half(self._shares(half), self._modelled(half)) for half in halves),
            _placement=Placement(self._scenario.shapes, placement),
        )

    def _modelled(self, sums: _Sums) -> Modelled:
        scenario, lookups, samples = self._scenario, float(sums.lookups.sum()), sums.samples
        demand = Demand(lookups / samples, sums.read_bytes / samples, sums.moved_bytes / samples)
        server = Server(scenario.profile, scenario.load, demand, sums.works, scenario.seed)
        highest = server.highest_load(samples / sums.seconds)
        tiers, cores = server.utilisation(scenario.load.samples_per_second or highest)
        p50, p99 = np.percentile(server.latencies_ns() / 1e6, [50, 99]).tolist()
        return Modelled(
            request_latency_ms=Percentiles(p50=p50, p99=p99),
            utilisation=self._by_tier(np.array(tiers)),
            core_utilisation=cores,
            highest_samples_per_second=highest,
            lookups_per_second=lookups / sums.seconds,
            samples_per_second=samples / sums.seconds,
            relative_to_all_dram=sums.all_dram_seconds / sums.seconds,
            latency_ns=self._by_tier(sums.weighted_latency_ns / lookups),
        )

    def _timeline(self) -> Timeline:
        stretches = list(self._stretches.values())
        moved_bytes = np.cumsum([sums.bytes_moved for sums in stretches])
        read = np.array([sums.lookups.any() for sums in stretches])
        stretches = [sums for sums in stretches if sums.lookups.any()]
        shares = np.array([sums.lookups / sums.lookups.sum() for sums in stretches])
        return Timeline(
            samples=tuple(sums.stop for sums in stretches),
            lookup_share=dict(
                zip(self._scenario.tier_names, map(tuple, shares.T.tolist()), strict=True)
            ),
            bytes_moved=tuple(moved_bytes[read].tolist()),
            relative_to_all_dram=tuple(sums.all_dram_seconds / sums.seconds for sums in stretches),
        )

    def _shares(self, sums: _Sums) -> dict[str, float]:
        return self._by_tier(sums.lookups / sums.lookups.sum())

    def _by_tier(self, values: Floats) -> dict[str, float]:
        return dict(zip(self._scenario.tier_names, values.tolist(), strict=True))
