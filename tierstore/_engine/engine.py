"""The engine that serving and replay share. Only its mover and its sources differ."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, PolicyError
from tierstore._engine.answers import (
    CheckedMoves,
    check_moves,
    check_start,
    count_by_table_and_tier,
    tables_of_sorted,
)
from tierstore._engine.counts import PageCounts
from tierstore._engine.layouts import common_tables
from tierstore._engine.protocol import Epoch, Layout, Moves, Policy


@dataclass(frozen=True, eq=False)
class Traffic:
    """What the tiers carried in one epoch."""

    counts: PageCounts
    tables: NDArray[np.intp]
    """The table of each page in `counts`."""
    tiers: NDArray[np.uint8]
    """The tier that served each page in `counts`."""
    lookups: NDArray[np.float64]
    """``[tables, tiers]``: the sampled counts, scaled up by the sample rate."""
    read_bytes: NDArray[np.float64]
    """For each tier, the row bytes of those lookups."""
    migration_bytes: NDArray[np.int64]
    """For each tier, the bytes that the previous epoch's moves read from it and wrote to it."""


@dataclass(frozen=True, eq=False)
class EpochReport:
    """What one epoch saw and did."""

    traffic: Traffic
    latency_ns: NDArray[np.float64]
    moves: CheckedMoves


class LatencySource(Protocol):
    """Probes in a live store, the hardware model in a replay."""

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """Return each tier's loaded latency, or all zeros if they cannot be told apart."""


class Mover(Protocol):
    """Carries moves out."""

    def place(self, placement: NDArray[np.uint8], resident_pages: NDArray[np.int64]) -> None:
        """Put every page in its first tier."""

    def move(self, moves: CheckedMoves) -> bool:
        """Make the moves, and return whether all are made.

        A ``CapacityError`` means that none was. After False or any other error some may have been,
        and the same moves are given again.
        """


class DryMover:
    """A mover for placements that have no rows behind them."""

    def place(self, placement: NDArray[np.uint8], resident_pages: NDArray[np.int64]) -> None:
        """Copy nothing."""

    def move(self, moves: CheckedMoves) -> bool:
        """Copy nothing."""
        return True


class Engine:
    """Runs a policy over a layout and keeps the books. Callers run one epoch at a time."""

    def __init__(
        self,
        layout: Layout,
        policy: Policy,
        mover: Mover,
        latencies: LatencySource,
        budget_bytes: int,
    ) -> None:
        self.layout = replace(layout, heat=None)  # it is large, and only for the policy's start
        self.policy, self.budget_bytes = policy, budget_bytes
        self._mover, self._latencies = mover, latencies
        self._placement, self.resident_pages = check_start(layout, policy.start(layout))
        self.placement = _read_only(self._placement)
        self.epochs = 0
        self.policy_errors = 0
        self.latency_ns = np.zeros(layout.tier_count)
        # Like resident_pages, these are [tables, tiers].
        self.sampled_lookups = np.zeros(self.resident_pages.shape)
        self.pages_moved_in = np.zeros_like(self.resident_pages)
        self.pages_moved_out = np.zeros_like(self.resident_pages)
        self.bytes_moved_in, self.bytes_moved_out = np.zeros((2, layout.tier_count), np.int64)
        self.step_began_at = self.longest_step_seconds = 0.0
        """Of calls of the policy. The first is 0 between them."""
        self._applied, self._steps = Moves(), 0
        self._unfinished: CheckedMoves | None = None
        self._migration_bytes = np.zeros(layout.tier_count, np.int64)
        mover.place(self.placement, self.resident_pages)

    @property
    def needs_foresight(self) -> bool:
        """Whether `run_epoch` must be given the next epoch's counts."""
        return bool(getattr(self.policy, "needs_foresight", False))

    @property
    def policy_bytes(self) -> int:
        """The memory that the policy says it keeps, or 0."""
        size_bytes = getattr(self.policy, "state_bytes", 0)
        return int(size_bytes) if isinstance(size_bytes, int | np.integer) else 0

    @property
    def has_unfinished_moves(self) -> bool:
        """Whether `finish_moves` has anything to do."""
        return self._unfinished is not None

    def run_epoch(self, counts: PageCounts, upcoming: PageCounts | None = None) -> EpochReport:
        """Show the policy what was read, and make its moves. If it fails, no page moves.

        `finish_moves` must have returned True since any moves were left unfinished.
        """
        assert self._unfinished is None
        traffic = self.traffic(counts)
        self.sampled_lookups += traffic.lookups
        self.latency_ns = self._latencies.latency_ns(traffic)
        epoch = self._epoch(traffic, upcoming if self.needs_foresight else None)
        self.epochs, self._steps = self.epochs + 1, self._steps + 1
        self._applied, self._migration_bytes = Moves(), np.zeros_like(self._migration_bytes)
        try:
            answer = self.ask(self.policy.step, epoch)
            moves = check_moves(
                self.layout, self._placement, self.resident_pages, self.budget_bytes, answer
            )
        except BaseException:
            self.policy_errors += 1
            raise
        self._begin_moves(moves)
        return EpochReport(traffic, self.latency_ns, moves)

    def finish_moves(self) -> bool:
        """Go on with moves that were begun, and return whether none is left.

        Until then `placement` is as it was before them, so a policy never sees them half made.
        """
        if (moves := self._unfinished) is not None and self._mover.move(moves):
            self._record(moves)
        return self._unfinished is None

    def part_of(self, moves: CheckedMoves, is_kept: NDArray[np.bool_]) -> CheckedMoves:
        """Return some of the moves that were begun."""
        pages, tables = moves.pages[is_kept], moves.tables[is_kept]
        sources, targets = moves.sources[is_kept], moves.targets[is_kept]
        resident = self.resident_pages + count_by_table_and_tier(self.layout, tables, targets)
        resident -= count_by_table_and_tier(self.layout, tables, sources)
        return CheckedMoves(pages, tables, sources, targets, resident)

    def drop_moves(self, made: CheckedMoves) -> None:
        """Forget the moves that were begun, of which the mover has `made` only a part."""
        self._record(made)

    def restart(self, layout: Layout, policy: Policy) -> None:
        """Start a policy anew on the same pages, and begin to move them to where it puts them."""
        assert self._unfinished is None
        placement, resident_pages = check_start(layout, self.ask(policy.start, layout))
        pages = np.flatnonzero(placement != self._placement)
        tables, sources = tables_of_sorted(layout, pages), self._placement[pages]
        self._begin_moves(CheckedMoves(pages, tables, sources, placement[pages], resident_pages))
        self.layout, self.policy, self._steps = replace(layout, heat=None), policy, 0

    def inherit(self, earlier: "Engine") -> None:
        """Count on from another engine, by table name."""
        self.epochs, self.policy_errors = earlier.epochs, earlier.policy_errors
        self.bytes_moved_in += earlier.bytes_moved_in
        self.bytes_moved_out += earlier.bytes_moved_out
        ours, theirs = common_tables(self.layout.table_names, earlier.layout.table_names)
        self.sampled_lookups[ours] += earlier.sampled_lookups[theirs]
        self.pages_moved_in[ours] += earlier.pages_moved_in[theirs]
        self.pages_moved_out[ours] += earlier.pages_moved_out[theirs]

    def heat(self) -> NDArray[Any] | None:
        """Return the policy's heat for each page, if it keeps any."""
        method = getattr(self.policy, "heat", None)
        if not callable(method) or (answer := self.ask(method)) is None:
            return None
        heat = np.asarray(answer)
        if heat.shape != (self.layout.page_count,) or heat.dtype.kind not in "fiu":
            raise PolicyError(
                f"heat() must return {self.layout.page_count} numbers, one for each page, "
                f"not {heat.dtype} of shape {heat.shape}"
            )
        return heat

    def traffic(self, counts: PageCounts) -> Traffic:
        """Return what the tiers carry if these pages are read where they are now."""
        tables, tiers = (
            tables_of_sorted(self.layout, counts.pages),
            self._placement.take(counts.pages),
        )
        sampled = count_by_table_and_tier(self.layout, tables, tiers, counts.counts)
        lookups = sampled / (counts.sample_rate or 1.0)
        read_bytes = self.layout.row_bytes @ lookups
        return Traffic(counts, tables, tiers, lookups, read_bytes, self._migration_bytes)

    def ask(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Call a method of the policy, in such a way that another thread can tell if it hangs."""
        self.step_began_at = began_at = time.monotonic()
        try:
            return method(*arguments)
        finally:
            self.step_began_at = 0.0
            self.longest_step_seconds = max(self.longest_step_seconds, time.monotonic() - began_at)

    def _epoch(self, traffic: Traffic, upcoming: PageCounts | None) -> Epoch:
        used_bytes = self.layout.page_bytes @ self.resident_pages
        return Epoch(
            index=self._steps,
            lookups=traffic.counts.lookups,
            sample_rate=traffic.counts.sample_rate,
            pages=_read_only(traffic.counts.pages),
            counts=_read_only(traffic.counts.counts),
            placement=self.placement,
            applied=self._applied if self._steps else Moves(),
            free_bytes=_read_only(self.layout.capacity_bytes - used_bytes),
            traffic_bytes=_read_only(traffic.read_bytes),
            latency_ns=_read_only(self.latency_ns),
            budget_bytes=self.budget_bytes,
            next_pages=None if upcoming is None else _read_only(upcoming.pages),
            next_counts=None if upcoming is None else _read_only(upcoming.counts),
        )

    def _begin_moves(self, moves: CheckedMoves) -> None:
        if len(moves.pages):
            self._unfinished = moves
            try:
                self.finish_moves()
            except CapacityError:
                self._unfinished = None
                raise

    def _record(self, moves: CheckedMoves) -> None:
        # What may run out of memory comes first, so that the books change all at once.
        arrivals = count_by_table_and_tier(self.layout, moves.tables, moves.targets)
        departures = count_by_table_and_tier(self.layout, moves.tables, moves.sources)
        bytes_in, bytes_out = self.layout.page_bytes @ arrivals, self.layout.page_bytes @ departures
        applied = Moves(_read_only(moves.pages), _read_only(moves.targets))
        self._placement[moves.pages] = moves.targets
        self.resident_pages, self._applied, self._unfinished = moves.resident_pages, applied, None
        self.pages_moved_in += arrivals
        self.pages_moved_out += departures
        self.bytes_moved_in += bytes_in
        self.bytes_moved_out += bytes_out
        self._migration_bytes = bytes_in + bytes_out


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view whose ``writeable`` flag cannot be set back."""
    return np.frombuffer(np.ascontiguousarray(array).data.toreadonly(), array.dtype)
