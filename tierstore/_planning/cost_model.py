"""What a policy's epochs, and the picked requests in them, cost on a hardware profile."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._engine.engine import Traffic
from tierstore._engine.protocol import CheckedMoves, Layout
from tierstore._flash.layout import piece_bytes
from tierstore._planning.queueing import Floats, Work
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import Ints, Picks, Step
from tierstore.hardware import Flash, Profile
from tierstore.hardware._model import bytes_in_flight, settle

# Assumed. It matters only when nearly every read hits the cache, and keeps that case finite.
_CACHE_LATENCY_NS = 15.0
# Enough that few of the pages in a flash tier's buffer share a slot.
_SLOTS_FOR_A_PIECE = 16


@dataclass(frozen=True, eq=False)
class EpochCost:
    """One epoch as modelled. The arrays have an entry for each tier.

    Attributes
    ----------
    seconds
        What its lookups take on a saturated machine. Over several epochs, throughput is all
        lookups over all seconds.
    latency_ns
        Under the epoch's own load, or at saturation if that is not known.
    read_bytes
        What the lookups fetched: cache lines that missed the CPU cache, or blocks of a drive.
    work
        That of the epoch's picked requests, if it has any.
    """

    lookups: int
    seconds: float
    latency_ns: Floats
    read_bytes: Floats
    moved_bytes: Floats
    work: Work | None = None


class CostModel:
    """The ``LatencySource`` of one engine in a replay. `last` is the cost of the latest epoch.

    `profile` has a curve for each tier of the layout.
    """

    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        drive: "DriveReads | None" = None,
        request_calls: float = 1,
    ) -> None:
        self.profile, self._layout, self._drive, self._calls = profile, layout, drive, request_calls
        tiers = profile.tiers
        self._on_flash = np.array([isinstance(tier, Flash) for tier in tiers])
        # Memory is read in whole cache lines, and a drive in whole blocks.
        units = np.array([getattr(tier, "block_bytes", CACHE_LINE_BYTES) for tier in tiers])
        pieces = drive.piece_bytes if drive else layout.page_bytes
        asked = np.where(self._on_flash, pieces[:, None], layout.row_bytes[:, None])
        self._fetch_bytes = -(-asked // units) * units  # [tables, tiers]
        self._page_bytes = -(-layout.page_bytes // units[-1]) * units[-1]
        self._promoted_bytes = 0.0
        nothing = np.zeros(asked.shape)
        self._idle_ns = self.price(nothing, nothing, np.zeros(len(tiers))).latency_ns

    def begin_epoch(self, step: Step) -> None:
        """Say which epoch the engine is about to run."""
        self._step = step

    def latency_ns(self, traffic: Traffic) -> Floats:
        """Price the epoch as the engine served it, and return each tier's latency in it."""
        step, picks, fetched = self._step, self._step.picks, self._step.misses
        assert len(traffic.tiers) == len(fetched), "the engine must see every id"
        if self._drive is not None:
            fetched, counts, far = fetched.copy(), step.counts, self._on_flash[traffic.tiers]
            picked = picks.counts[far[picks.positions]] if picks else counts.counts[:0]
            fetched[far] = self._drive.of_epoch(
                counts.pages[far], traffic.tables[far], counts.counts[far], picked
            )
        fetches = by_table_and_tier(traffic, fetched)
        moved_bytes = np.where(self._on_flash, self._promoted_bytes, traffic.migration_bytes)
        cost = self.price(traffic.lookups, fetches, moved_bytes, step.reads.seconds)
        if picks is not None:
            # Without a load, a request meets an idle machine.
            met_ns = self._idle_ns if step.reads.seconds is None else cost.latency_ns
            core_ns = self._core_ns(picks, traffic, fetches, met_ns)
            work = Work(core_ns, *self._drive_work(picks, traffic, fetched))
            self.last = dataclasses.replace(cost, work=work)
        return cost.latency_ns

    def end_epoch(self, moves: CheckedMoves, pages: Ints) -> None:
        """Note what the moves of these pages read from the drive. It keeps every row anyway."""
        if self._drive is not None:
            read = self._on_flash[moves.sources] & self._drive.lacks(pages, moves.tables)
            self._promoted_bytes = float(self._page_bytes[moves.tables[read]].sum())

    def all_dram_seconds(self, pages: Ints, counts: Ints, misses: Floats) -> float:
        """Price the reads of some ascending pages, with every row in the first tier."""
        table_starts = np.searchsorted(pages, self._layout.page_offsets)
        lookups, fetches = np.zeros((2, *self._fetch_bytes.shape))
        read = np.flatnonzero(np.diff(table_starts))
        lookups[read, 0] = np.add.reduceat(counts, table_starts[read])
        fetches[read, 0] = np.add.reduceat(misses, table_starts[read])
        return self.price(lookups, fetches, np.zeros(len(self._on_flash))).seconds

    def price(
        self,
        lookups: Floats,
        fetches: Floats,
        moved_bytes: Floats,
        lasts_seconds: float | None = None,
    ) -> EpochCost:
        """Return the cost of an epoch that lasts so long, or else no longer than it must.

        `lookups` is ``[tables, tiers]``, and `fetches` those of them that reach their tier.
        """
        read_bytes = (fetches * self._fetch_bytes).sum(axis=0)
        lasts_ns = (lasts_seconds or 0) * 1e9
        busy_ns, latency_ns = self._carry(read_bytes + moved_bytes, lasts_ns)
        if busy_ns < lasts_ns and moved_bytes.any():
            # The moves are spread over the whole epoch, and so take a fixed part of the machine.
            reading_ns, _ = self._carry(read_bytes, 0)
            busy_ns = reading_ns / (1 - (busy_ns - reading_ns) / lasts_ns)
        if (lookups - fetches)[:, ~self._on_flash].sum():
            row_bytes = lookups.sum(axis=1) @ self._fetch_bytes[:, 0]
            busy_ns = max(busy_ns, row_bytes * _CACHE_LATENCY_NS / bytes_in_flight(self.profile))
        self.last = EpochCost(
            round(lookups.sum()), float(busy_ns) / 1e9, latency_ns, read_bytes, moved_bytes
        )
        return self.last

    def _carry(self, tier_bytes: Floats, lasts_ns: float) -> tuple[float, Floats]:
        """Return the least time in which the tiers carry these bytes, and their latencies."""
        profile, sizes = self.profile, tier_bytes.tolist()
        pairs = list(zip(profile.tiers, sizes, strict=True))
        # A drive has a queue of its own, and takes none of the cores' lines in flight.
        drives_ns = max(n / t.peak_gb_per_s if isinstance(t, Flash) else 0 for t, n in pairs)
        in_memory = [0.0 if isinstance(t, Flash) else n for t, n in pairs]
        memory_ns = 0.0
        if total := sum(in_memory):
            solution = settle(profile, [n / total for n in in_memory])
            if (memory_ns := total / solution.gb_per_s) >= max(drives_ns, lasts_ns):
                return memory_ns, np.array(solution.latency_ns)
        elapsed_ns = max(drives_ns, lasts_ns) or 1
        return max(memory_ns, drives_ns), np.array([t.latency_at(n / elapsed_ns) for t, n in pairs])

    def _core_ns(self, picks: Picks, traffic: Traffic, fetches: Floats, met_ns: Floats) -> Floats:
        profile = self.profile
        lines = fetches / np.maximum(traffic.lookups, 1) * self._fetch_bytes / CACHE_LINE_BYTES
        stall_ns = np.where(self._on_flash, 0, lines * met_ns / profile.lines_in_flight)
        tables, tiers = traffic.tables[picks.positions], traffic.tiers[picks.positions]
        each_ns = (profile.lookup_ns + stall_ns)[tables, tiers] * picks.counts
        return self._calls * profile.call_ns + _by_request(picks, each_ns)

    def _drive_work(self, picks: Picks, traffic: Traffic, fetched: Floats) -> tuple[Floats, Floats]:
        sizes, calls = np.zeros((2, len(picks.scales)))
        if self._drive is not None:
            at = picks.positions
            tables, per_lookup = traffic.tables[at], fetched[at] / traffic.counts.counts[at]
            reads = self._drive.of_request(tables, picks.counts, per_lookup)
            reads *= self._on_flash[traffic.tiers[at]]
            sizes = _by_request(picks, reads * self._fetch_bytes[tables, -1])
            if self._calls > 1:  # they are taken to be spread evenly over its tables
                calls = self._calls * _tables_share(picks, tables, reads)
        return sizes, calls


class DriveReads:
    """Follows one store's buffer. Its arrays have an entry for each page on flash that is read.

    Of a page larger than a piece, a lookup reads only its own piece. Epochs are counted by page,
    so each such lookup is taken to be a read.
    """

    def __init__(self, scenario: Scenario) -> None:
        shapes = scenario.shapes.values()
        self.piece_bytes = np.array([piece_bytes(shape) for shape in shapes])
        self._is_one_piece = self.piece_bytes == [shape.page_bytes for shape in shapes]
        self._log_bytes = scenario.buffer_bytes
        self._random = np.random.default_rng(scenario.settings.seed)
        # A hash table of a page, and how many bytes must have been read for it to leave the buffer.
        slots = _SLOTS_FOR_A_PIECE * self._log_bytes // self.piece_bytes.min() | 1
        self._buffered = np.zeros((min(slots, scenario.page_count), 2), np.int64)
        self._bytes_read = 0
        self._picked_pages = self._picked_lookups = 1

    def of_epoch(self, pages: Ints, tables: Ints, lookups: Ints, picked_lookups: Ints) -> Floats:
        """Return the reads of each page. `picked_lookups` are those of a page by one request."""
        if self._log_bytes:
            # The epoch's order is not kept, so its lookups are taken to come in any.
            order = self._random.permutation(np.repeat(np.arange(len(pages)), lookups))
            sizes, buffer = self.piece_bytes[tables], self._buffered
            reads, self._bytes_read = _read(
                order, pages, sizes, buffer, self._bytes_read, self._log_bytes
            )
        else:  # a request still reads a page once, and a promotion uses the epoch's read
            self._epoch_pages = pages
            self._picked_pages += len(picked_lookups)
            self._picked_lookups += int(picked_lookups.sum())
            reads = lookups * (self._picked_pages / self._picked_lookups)
        return np.where(self._is_one_piece[tables], reads, lookups)

    def of_request(self, tables: Ints, lookups: Ints, reads_per_lookup: Floats) -> Floats:
        """Return one request's share of the epoch's reads of each page."""
        reads = np.minimum(lookups * reads_per_lookup, 1) if self._log_bytes else 1.0
        return np.where(self._is_one_piece[tables], reads, lookups)

    def lacks(self, pages: Ints, tables: Ints) -> NDArray[np.bool_]:
        """Return which pages a promotion must read."""
        if self._log_bytes:
            held, leaves_at = self._buffered[pages % len(self._buffered)].T
            gone = (held != pages) | (leaves_at <= self._bytes_read)
        else:
            gone = ~np.isin(pages, self._epoch_pages)
        return gone | ~self._is_one_piece[tables]


def by_table_and_tier(traffic: Traffic, amounts: Floats) -> Floats:
    """Add up an amount for each page of `traffic`."""
    tables, tiers = traffic.lookups.shape
    sums = np.bincount(traffic.tables * tiers + traffic.tiers, amounts, tables * tiers)
    return sums.astype(np.float64, copy=False).reshape(tables, tiers)


@jit
def _read(
    order: Ints, pages: Ints, sizes: Ints, buffered: Ints, bytes_read: int, log_bytes: int
) -> tuple[Floats, int]:
    """Look the pages up in `order`, through a buffer that drops what was read first."""
    reads = np.zeros(len(pages))
    for index in order:
        slot = buffered[pages[index] % len(buffered)]
        if slot[0] != pages[index] or slot[1] <= bytes_read:
            slot[0], slot[1] = pages[index], bytes_read + log_bytes
            bytes_read += sizes[index]
            reads[index] += 1
    return reads, bytes_read


def _tables_share(picks: Picks, tables: Ints, reads: Floats) -> Floats:
    """Return the share of each request's tables for which it makes a read."""
    # A request's pages are in order, and so its tables are.
    starts = np.flatnonzero(np.diff(tables, prepend=-1) | np.diff(picks.requests, prepend=-1))
    requests, count = picks.requests[starts], len(picks.scales)
    reading = np.bincount(requests, np.minimum(np.add.reduceat(reads, starts), 1), count)
    return reading / np.maximum(np.bincount(requests, minlength=count), 1)


def _by_request(picks: Picks, amounts: Floats) -> Floats:
    return np.bincount(picks.requests, amounts, len(picks.scales)) * picks.scales
