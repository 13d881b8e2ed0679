"""What one policy's epochs cost, and what each picked request in them asks of the machine."""

from dataclasses import dataclass

import numpy as np

from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._engine.answers import CheckedMoves
from tierstore._engine.engine import Traffic
from tierstore._replay.cost_model import CostModel, EpochCost, Floats, by_table_and_tier
from tierstore._replay.scenario import Scenario
from tierstore._replay.steps import Picks, Step


@dataclass(frozen=True, eq=False)
class Work:
    """For each of some requests, a core's time and, for each tier, the bytes read from a drive."""

    core_ns: Floats
    drive_bytes: Floats


class Pricing:
    """A source of latencies for one engine. `cost` and `work` are those of the latest epoch.

    The CPU cache's misses come with each `Step`, so that all the policies of a pass share them.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._profile, self._model = (
            scenario.profile,
            CostModel(scenario.profile, scenario.layout()),
        )
        self._drives = np.flatnonzero(self._model.on_flash)
        self._idle_ns = self.cost.latency_ns  # what a request meets if there is no load
        self._promoted_bytes = np.zeros(len(self._profile.tiers))
        # A request reads a page of a drive once, however many of its lookups fall on it. The
        # picked requests so far show how many reads that leaves.
        self._picked_reads = self._picked_lookups = 1.0
        self.work: Work | None = None

    @property
    def cost(self) -> EpochCost:
        """The cost of the latest epoch."""
        return self._model.last

    def begin_epoch(self, step: Step) -> None:
        """Say which epoch the engine is about to run."""
        self._step = step

    def latency_ns(self, traffic: Traffic) -> Floats:
        """Price the epoch as the engine served it."""
        step, on_flash = self._step, self._model.on_flash
        assert len(traffic.tiers) == len(step.misses), "the engine must see every id"
        fetches = by_table_and_tier(traffic, step.misses)
        if len(self._drives):
            if step.picks is not None:
                from_flash = on_flash[traffic.tiers[step.picks.positions]]
                self._picked_reads += int(from_flash.sum())
                self._picked_lookups += int(step.picks.counts[from_flash].sum())
            reads_per_lookup = self._picked_reads / self._picked_lookups
            fetches[:, on_flash] = traffic.lookups[:, on_flash] * reads_per_lookup
        moved_bytes = np.where(on_flash, self._promoted_bytes, traffic.migration_bytes)
        cost = self._model.price(traffic.lookups, fetches, moved_bytes, step.reads.seconds)
        met_ns = self._idle_ns if step.reads.seconds is None else cost.latency_ns
        self.work = step.picks and self._work(step.picks, traffic, fetches, met_ns)
        return cost.latency_ns

    def end_epoch(self, moves: CheckedMoves) -> None:
        """Note what the moves read from drives. A drive keeps every row, so none is written."""
        self._promoted_bytes = np.zeros_like(self._promoted_bytes)
        for drive in self._drives:
            tables = moves.tables[moves.sources == drive]
            self._promoted_bytes[drive] = self._model.fetch_bytes[tables, drive].sum()

    def all_dram_seconds(self, step: Step) -> float:
        """Price the epoch with every row in the first tier."""
        lookups, misses = np.zeros((2, *self._model.fetch_bytes.shape))
        read = np.flatnonzero(np.diff(step.table_starts))
        lookups[read, 0] = np.add.reduceat(step.counts.counts, step.table_starts[read])
        misses[read, 0] = np.add.reduceat(step.misses, step.table_starts[read])
        return self._model.price(lookups, misses, np.zeros(lookups.shape[1])).seconds

    def _work(self, picks: Picks, traffic: Traffic, fetches: Floats, latency_ns: Floats) -> Work:
        profile, fetch_bytes, count = self._profile, self._model.fetch_bytes, len(picks.scales)
        lines = fetches / np.maximum(traffic.lookups, 1) * fetch_bytes / CACHE_LINE_BYTES
        stall_ns = np.where(self._model.on_flash, 0, lines * latency_ns / profile.lines_in_flight)
        tables, tiers = traffic.tables[picks.positions], traffic.tiers[picks.positions]
        each_ns = (profile.lookup_ns + stall_ns)[tables, tiers] * picks.counts
        drive_bytes = np.zeros((count, len(latency_ns)))
        for drive in self._drives:
            fetched = fetch_bytes[tables, drive] * (tiers == drive)
            drive_bytes[:, drive] = np.bincount(picks.requests, fetched, count) * picks.scales
        core_ns = profile.call_ns + np.bincount(picks.requests, each_ns, count) * picks.scales
        return Work(core_ns, drive_bytes)
