"""Adds up one policy's epochs, in memory that does not grow with the trace."""

import collections

import numpy as np

from tierstore._base.errors import InvalidValueError
from tierstore._engine.engine import Engine, EpochReport
from tierstore._planning.cost_model import EpochCost
from tierstore._planning.queueing import Demand, Floats, Server, Work
from tierstore._planning.results import (
    Measured,
    Modelled,
    Outcome,
    PageTiers,
    Percentiles,
    PolicyResult,
    Timeline,
)
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import EpochReads

_STRETCHES = 120


class _Sums:
    """Some consecutive epochs."""

    def __init__(self, tier_count: int) -> None:
        self.stop = self.samples = self.bytes_moved = self.rows_moved = self.rows_promoted = 0
        self.repeated = 0
        self.seconds = self.all_dram_seconds = 0.0
        self.lookups, self.weighted_latency_ns = np.zeros((2, tier_count))
        self.read_bytes, self.moved_bytes = np.zeros((2, tier_count))
        self.works: list[Work] = []


class Totals:
    """Sums after the warm-up and in each half of that, and a timeline of the whole trace."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, layout = scenario, scenario.layout()
        self._page_bytes, self._page_rows = layout.page_bytes, layout.page_bytes // layout.row_bytes
        self._total, *self._halves = (_Sums(layout.tier_count) for _ in range(3))
        self._stretches = collections.defaultdict[object, _Sums](lambda: _Sums(layout.tier_count))

    def add(
        self, reads: EpochReads, report: EpochReport, cost: EpochCost, all_dram_seconds: float
    ) -> None:
        """Enter an epoch, with the moves made at its end."""
        warmup, samples, moves = self._scenario.warmup_samples, self._scenario.samples, report.moves
        counted, late = reads.start >= warmup, 2 * reads.start >= warmup + samples
        stretch = self._stretches[counted, reads.start * _STRETCHES // samples]
        lookups, rows = report.traffic.lookups.sum(axis=0), self._page_rows[moves.tables]
        bytes_moved = int(self._page_bytes[moves.tables].sum())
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

    def result(self, policy: str, engine: Engine, measured_seconds: float | None) -> PolicyResult:
        """Return what the epochs add up to."""
        total = self._total
        if (lookups := round(total.lookups.sum()) + total.repeated) == 0:
            raise InvalidValueError("the trace has no lookups after its warm-up: lower warmup")
        halves = self._halves if all(h.works and h.lookups.any() for h in self._halves) else []
        pages, tiers = None, engine.placement
        if engine.tracker is not None:
            in_memory = np.flatnonzero(tiers < engine.layout.tier_count - 1)
            pages, tiers = engine.pages_of(in_memory), tiers[in_memory]
        return PolicyResult(
            policy=policy,
            lookups=lookups,
            lookup_share=self._shares(total),
            rows_moved=total.rows_moved,
            rows_promoted=total.rows_promoted,
            bytes_moved=total.bytes_moved,
            modelled=self._modelled(total),
            measured=Measured(measured_seconds * 1e9 / lookups) if measured_seconds else None,
            timeline=self._timeline(),
            _halves=tuple(Outcome(self._shares(half), self._modelled(half)) for half in halves),
            _placement=PageTiers(self._scenario, pages, tiers),
        )

    def _modelled(self, sums: _Sums) -> Modelled:
        scenario, lookups, samples = self._scenario, float(sums.lookups.sum()), sums.samples
        demand = Demand(lookups / samples, sums.read_bytes / samples, sums.moved_bytes / samples)
        server = Server(scenario.profile, scenario.load, demand, sums.works, scenario.settings.seed)
        highest = server.highest_load(samples / sums.seconds)
        tiers, cores = server.utilisation(scenario.load.samples_per_second or highest)
        p50, p99 = np.percentile(server.latencies_ns() / 1e6, [50, 99]).tolist()
        return Modelled(
            request_latency_ms=Percentiles(p50=p50, p99=p99),
            utilisation=self._by_tier(np.array(tiers)),
            core_utilisation=cores,
            highest_samples_per_second=highest,
            lookups_per_second=(lookups + sums.repeated) / sums.seconds,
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
        )

    def _shares(self, sums: _Sums) -> dict[str, float]:
        return self._by_tier(sums.lookups / sums.lookups.sum())

    def _by_tier(self, values: Floats) -> dict[str, float]:
        return dict(zip(self._scenario.tier_names, values.tolist(), strict=True))
