"""What one policy's epochs cost, and what each picked request in them asks of the machine."""

from dataclasses import dataclass

import numpy as np

from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._engine.answers import CheckedMoves
from tierstore._engine.engine import Traffic
from tierstore._planning.cost_model import CostModel, EpochCost, Floats, by_table_and_tier
from tierstore._planning.drives import DriveReads
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import Ints, Picks, Step


@dataclass(frozen=True, eq=False)
class Work:
    """For each of some requests, a core's time, and what it asks of each tier that is a drive."""

    core_ns: Floats
    drive_bytes: Floats
    drive_calls: Floats
    """How many of its calls wait for the drive, if any does."""


class Pricing:
    """A source of latencies for one engine. `cost` and `work` are those of the latest epoch.

    The CPU cache's misses come with each `Step`, so that all the policies of a pass share them.
    """

    def __init__(self, scenario: Scenario, dram_bytes: int | None = None) -> None:
        self._profile, layout = scenario.profile, scenario.layout(dram_bytes)
        self._drives, self._calls = None, scenario.load.request_calls
        if scenario.has_flash:
            faster_bytes = int(layout.capacity_bytes[:-1].sum())
            self._drives = DriveReads(scenario.shapes, faster_bytes, scenario.seed)
        piece_bytes = self._drives.piece_bytes if self._drives else None
        self._model = CostModel(self._profile, layout, piece_bytes)
        self._page_bytes = self._model.in_whole_units(layout.page_bytes[:, None])
        self._idle_ns = self.cost.latency_ns  # what a request meets if there is no load
        self._promoted_bytes: Floats = np.zeros(layout.tier_count)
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
        step, on_flash, fetched = self._step, self._model.on_flash, self._step.misses
        assert len(traffic.tiers) == len(fetched), "the engine must see every id"
        if self._drives is not None:
            fetched, counts, picks = fetched.copy(), step.counts, step.picks
            far = on_flash[traffic.tiers]
            picked = picks.counts[far[picks.positions]] if picks else counts.counts[:0]
            fetched[far] = self._drives.of_epoch(
                counts.pages[far], traffic.tables[far], counts.counts[far], picked
            )
        fetches = by_table_and_tier(traffic, fetched)
        moved_bytes = np.where(on_flash, self._promoted_bytes, traffic.migration_bytes)
        cost = self._model.price(traffic.lookups, fetches, moved_bytes, step.reads.seconds)
        met_ns = self._idle_ns if step.reads.seconds is None else cost.latency_ns
        self.work = None
        if step.picks is not None:
            core_ns = self._core_ns(step.picks, traffic, fetches, met_ns)
            self.work = Work(core_ns, *self._drive_work(step.picks, traffic, fetched))
        return cost.latency_ns

    def end_epoch(self, moves: CheckedMoves) -> None:
        """Note what the moves read from drives. A drive keeps every row, so none is written."""
        if self._drives is not None:
            read = self._drives.lacks(moves.pages, moves.tables)
            tables, tiers = moves.tables[read], moves.sources[read]
            sizes = self._page_bytes[tables, tiers]
            self._promoted_bytes = np.bincount(tiers, sizes, len(self._profile.tiers)).astype(float)

    def all_dram_seconds(self, step: Step) -> float:
        """Price the epoch with every row in the first tier."""
        lookups, misses = np.zeros((2, *self._model.fetch_bytes.shape))
        read = np.flatnonzero(np.diff(step.table_starts))
        lookups[read, 0] = np.add.reduceat(step.counts.counts, step.table_starts[read])
        misses[read, 0] = np.add.reduceat(step.misses, step.table_starts[read])
        return self._model.price(lookups, misses, np.zeros(lookups.shape[1])).seconds

    def _core_ns(self, picks: Picks, traffic: Traffic, fetches: Floats, met_ns: Floats) -> Floats:
        profile, model = self._profile, self._model
        lines = fetches / np.maximum(traffic.lookups, 1) * model.fetch_bytes / CACHE_LINE_BYTES
        stall_ns = np.where(model.on_flash, 0, lines * met_ns / profile.lines_in_flight)
        tables, tiers = traffic.tables[picks.positions], traffic.tiers[picks.positions]
        each_ns = (profile.lookup_ns + stall_ns)[tables, tiers] * picks.counts
        return self._calls * profile.call_ns + _by_request(picks, each_ns)

    def _drive_work(self, picks: Picks, traffic: Traffic, fetched: Floats) -> tuple[Floats, Floats]:
        sizes, calls = np.zeros((2, len(picks.scales), len(self._profile.tiers)))
        if self._drives is not None:
            at = picks.positions
            tables, tiers = traffic.tables[at], traffic.tiers[at]
            per_lookup = fetched[at] / traffic.counts.counts[at]
            reads = self._drives.of_request(tables, picks.counts, per_lookup)
            each = reads * self._model.fetch_bytes[tables, tiers]
            for tier in np.flatnonzero(self._model.on_flash):
                sizes[:, tier] = _by_request(picks, each * (tiers == tier))
                if self._calls > 1:  # they are taken to be spread evenly over its tables
                    calls[:, tier] = self._calls * _tables_share(
                        picks, tables, reads * (tiers == tier)
                    )
        return sizes, calls


def _tables_share(picks: Picks, tables: Ints, reads: Floats) -> Floats:
    """Return the share of each request's tables for which it makes a read."""
    # A request's pages are in order, and so its tables are.
    starts = np.flatnonzero(np.diff(tables, prepend=-1) | np.diff(picks.requests, prepend=-1))
    requests, count = picks.requests[starts], len(picks.scales)
    reading = np.bincount(requests, np.minimum(np.add.reduceat(reads, starts), 1), count)
    return reading / np.maximum(np.bincount(requests, minlength=count), 1)


def _by_request(picks: Picks, amounts: Floats) -> Floats:
    return np.bincount(picks.requests, amounts, len(picks.scales)) * picks.scales
