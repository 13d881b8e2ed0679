"""The engine that serving and replay share. Only its mover and its sources differ."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, PolicyError
from tierstore._engine.counts import PageCounts
from tierstore._engine.heat import CHUNK_PAGES, Heat, heat_by_page, heat_by_table
from tierstore._engine.protocol import (
    CheckedMoves,
    Epoch,
    Layout,
    Moves,
    Policy,
    check_moves,
    check_page_count,
    check_start,
    count_by_table_and_tier,
    count_moves,
    count_resident,
    tables_of_sorted,
)
from tierstore._engine.tracking import UNTRACKED, Tracker

_Result = TypeVar("_Result")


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
    moves: CheckedMoves


class LatencySource(Protocol):
    """Probes in a live store, the hardware model in a replay."""

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """Return each tier's loaded latency, or all zeros if they cannot be told apart."""


@dataclass
class FixedLatencies:
    """A source of latencies that take no notice of the traffic."""

    values_ns: Sequence[float]

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """Return `values_ns`."""
        return np.array(self.values_ns, np.float64)


class Mover(Protocol):
    """Carries moves out. Their pages have the policy's numbers, which `Engine.pages_of` takes."""

    def move(self, moves: CheckedMoves) -> bool:
        """Make the moves, and return whether all are made.

        A ``CapacityError`` means that none was. After False or any other error some may have been,
        and the same moves are given again.
        """

    def retrack(self, pages: NDArray[np.int64], lay_out: Callable[[], _Result]) -> _Result:
        """Call `lay_out`, and keep in memory those of the model's `pages` that it still tracks."""


class DryMover:
    """A mover for placements that have no rows behind them."""

    def move(self, moves: CheckedMoves) -> bool:
        """Copy nothing."""
        return True

    def retrack(self, pages: NDArray[np.int64], lay_out: Callable[[], _Result]) -> _Result:
        """Keep nothing."""
        return lay_out()


class Engine:
    """Runs a policy over a model's pages, and counts what it does. One epoch runs at a time.

    Over a file there is a `tracker`, and the policy numbers only the tracked pages. Otherwise its
    numbers are the model's. The first placement is the caller's to carry out.
    """

    def __init__(
        self,
        layout: Layout,
        policy: Policy,
        mover: Mover,
        latencies: LatencySource,
        budget_bytes: int,
        *,
        heat: Heat | None = None,
        tracker: Tracker | None = None,
    ) -> None:
        self.layout = replace(layout, heat=None)  # it is large, and only for the policy's start
        self.policy, self.budget_bytes, self.tracker = policy, budget_bytes, tracker
        self._mover, self._latencies = mover, latencies
        if tracker is None:
            check_page_count(layout)
            layout = layout if heat is None else replace(layout, heat=heat_by_page(layout, heat))
        else:
            layout = tracker.lay_out(self.layout, heat)
        self._placement, self._resident = check_start(layout, policy.start(layout))
        self._started_on = self.policy_layout
        self.epochs = 0
        self.policy_errors = 0
        self.latency_ns = np.zeros(layout.tier_count)
        # Like resident_pages, these are [tables, tiers].
        self.sampled_lookups = np.zeros(self._resident.shape)
        self.pages_moved_in = np.zeros_like(self._resident)
        self.pages_moved_out = np.zeros_like(self._resident)
        self.bytes_moved_in, self.bytes_moved_out = np.zeros((2, layout.tier_count), np.int64)
        self.step_began_at = self.longest_step_seconds = 0.0
        """Of calls of the policy. The first is 0 between them."""
        self._applied, self._steps = Moves(), 0
        self._unfinished: CheckedMoves | None = None
        self._migration_bytes = np.zeros(layout.tier_count, np.int64)

    @property
    def policy_layout(self) -> Layout:
        """The pages as the policy numbers them."""
        return self.layout if self.tracker is None else self.tracker.layout

    @property
    def placement(self) -> NDArray[np.uint8]:
        """The tier of each of the policy's pages."""
        return _read_only(self._placement)

    @property
    def resident_pages(self) -> NDArray[np.int64]:
        """``[tables, tiers]``, of all the model's pages."""
        resident = self._resident.copy()
        resident[:, -1] += self.layout.table_pages - resident.sum(axis=1)
        return resident

    @property
    def needs_foresight(self) -> bool:
        """Whether `run_epoch` must be given the next epoch's counts."""
        return bool(getattr(self.policy, "needs_foresight", False))

    @property
    def policy_bytes(self) -> int:
        """The memory of the placement, the tracker, and what the policy says it keeps."""
        said = getattr(self.policy, "state_bytes", 0)
        size_bytes = self._placement.nbytes + (self.tracker.size_bytes if self.tracker else 0)
        return size_bytes + (int(said) if isinstance(said, int | np.integer) else 0)

    @property
    def has_unfinished_moves(self) -> bool:
        """Whether `finish_moves` has anything to do."""
        return self._unfinished is not None

    def run_epoch(self, counts: PageCounts, upcoming: PageCounts | None = None) -> EpochReport:
        """Show the policy what was read, and make its moves. If it fails, no page moves.

        `finish_moves` must have returned True since any moves were left unfinished.
        """
        assert self._unfinished is None
        traffic, tracker = self._traffic(counts), self.tracker
        self.sampled_lookups += traffic.lookups
        self.latency_ns = self._latencies.latency_ns(traffic)
        if tracker is not None:
            counts, renamed = tracker.track(counts, self._placement)
        epoch = self._epoch(counts, traffic, upcoming if self.needs_foresight else None)
        self.epochs, self._steps = self.epochs + 1, self._steps + 1
        self._applied, self._migration_bytes = Moves(), np.zeros_like(self._migration_bytes)
        try:
            if tracker is not None:
                self._forget(renamed)
            answer = Moves() if self._is_outdated else self._ask(self.policy.step, epoch)
            moves = check_moves(
                self.policy_layout, self._placement, self._resident, self.budget_bytes, answer
            )
        except BaseException:
            self.policy_errors += 1
            raise
        self._begin_moves(moves)
        if tracker and not self._unfinished and tracker.is_due(self._resident, self._is_outdated):
            self.restart(self.layout, self.policy, self.table_heat(or_tiers=True, in_memory=True))
        return EpochReport(traffic, moves)

    def finish_moves(self) -> bool:
        """Go on with moves that were begun, and return whether none is left.

        Until then `placement` is as it was before them, so a policy never sees them half made.
        """
        if (moves := self._unfinished) is not None and self._mover.move(moves):
            self.end_moves(moves)
        return self._unfinished is None

    def part_of(self, moves: CheckedMoves, is_kept: NDArray[np.bool_]) -> CheckedMoves:
        """Return some of the moves that were begun."""
        kept = moves.pages[is_kept], moves.sources[is_kept], moves.targets[is_kept]
        return count_moves(self.policy_layout, self._resident, *kept)

    def end_moves(self, moves: CheckedMoves) -> None:
        """Count `moves` as made, and drop any others that were begun with them."""
        applied = Moves(_read_only(moves.pages), _read_only(moves.targets))
        self._placement[moves.pages] = moves.targets
        self._resident, self._applied, self._unfinished = moves.resident_pages, applied, None
        self._add_moves(moves.arrivals, moves.departures)

    def restart(self, layout: Layout, policy: Policy, heat: Heat | None) -> None:
        """Start a policy anew on the same model, and begin to move pages to where it puts them."""
        assert self._unfinished is None
        if self.tracker is not None:
            shown = self._retrack(self.tracker, layout, heat)
        else:
            shown = layout if heat is None else replace(layout, heat=heat_by_page(layout, heat))
        placement, _ = check_start(shown, self._ask(policy.start, shown))
        self._started_on, self._steps = self.policy_layout, 0
        pages = np.flatnonzero(placement != self._placement)
        sources, targets = self._placement[pages], placement[pages]
        self._begin_moves(count_moves(shown, self._resident, pages, sources, targets))
        self.layout, self.policy = layout, policy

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
        """Return the policy's heat for each of its pages, if it keeps any."""
        method, count = getattr(self.policy, "heat", None), len(self._placement)
        if self._is_outdated or not callable(method) or (answer := self._ask(method)) is None:
            return None
        heat = np.asarray(answer)
        if heat.shape != (count,) or heat.dtype.kind not in "fiu":
            raise PolicyError(
                f"heat() must return {count} numbers, one for each page, "
                f"not {heat.dtype} of shape {heat.shape}"
            )
        return heat

    def table_heat(self, *, or_tiers: bool = False, in_memory: bool = False) -> Heat | None:
        """Return a copy of `heat`, or with `or_tiers`, if it has none, `tier_heat`.

        With `in_memory`, a table that is not tracked whole lists only its pages in memory.
        """
        if (values := self.heat()) is None:
            return self.tier_heat() if or_tiers else None
        return self._by_table(values, in_memory)

    def tier_heat(self) -> Heat:
        """Return heat by which the pages in faster tiers are the hotter."""
        return self._by_table((self.layout.tier_count - 1 - self._placement).astype(np.float32))

    def forget(self, pages: NDArray[np.int64]) -> bool:
        """Tell the policy of the model's ascending pages that are empty. Returns if it listens."""
        numbers = pages if self.tracker is None else self.tracker.numbers_of(pages)
        return self._forget(np.sort(numbers[numbers != UNTRACKED]))

    def pages_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the model's page for each of the policy's ascending numbers."""
        return numbers if self.tracker is None else self.tracker.pages_of(numbers)

    def pages_in_memory(self) -> NDArray[np.int64]:
        """Return the model's ascending pages that are not in the last tier."""
        pages = self.pages_of(np.flatnonzero(self._placement < self.layout.tier_count - 1))
        pages.sort()
        return pages

    def tiers_of(self, pages: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Return the tier of each of the model's ascending pages."""
        if self.tracker is None:
            return self._placement.take(pages)
        tiers = np.empty(len(pages), np.uint8)
        for first in range(0, len(pages), CHUNK_PAGES):
            numbers = self.tracker.numbers_of(pages[first : first + CHUNK_PAGES])
            own = tiers[first : first + CHUNK_PAGES]
            own[:], own[numbers == UNTRACKED] = self._placement[numbers], self.layout.tier_count - 1
        return tiers

    def _traffic(self, counts: PageCounts) -> Traffic:
        """Return what the tiers carry if these pages are read where they are now."""
        tables, tiers = tables_of_sorted(self.layout, counts.pages), self.tiers_of(counts.pages)
        sampled = count_by_table_and_tier(self.layout, counts.pages, tiers, counts.counts)
        lookups = sampled / (counts.sample_rate or 1.0)
        read_bytes = self.layout.row_bytes @ lookups
        return Traffic(counts, tables, tiers, lookups, read_bytes, self._migration_bytes)

    def _ask(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Call a method of the policy, in such a way that another thread can tell if it hangs."""
        self.step_began_at = began_at = time.monotonic()
        try:
            return method(*arguments)
        finally:
            self.step_began_at = 0.0
            self.longest_step_seconds = max(self.longest_step_seconds, time.monotonic() - began_at)

    @property
    def _is_outdated(self) -> bool:
        """Whether pages were numbered anew, and the policy has failed to start on them."""
        return self.tracker is not None and self.tracker.layout is not self._started_on

    def _forget(self, numbers: NDArray[np.int64]) -> bool:
        if self._is_outdated or not callable(forget := getattr(self.policy, "forget", None)):
            return False
        if len(numbers):
            self._ask(forget, numbers)
        return True

    def _by_table(self, values: NDArray[Any], in_memory: bool = False) -> Heat:
        if self.tracker is None:
            return heat_by_table(self.layout, values.copy())
        return self.tracker.heat_by_table(values, self._placement if in_memory else None)

    def _retrack(self, tracker: Tracker, layout: Layout, heat: Heat | None) -> Layout:
        """Choose the tracked pages anew. A page in memory that is not among them leaves it."""
        last, pages = layout.tier_count - 1, self.pages_in_memory()
        tiers, before = self.tiers_of(pages), self.resident_pages
        try:
            return self._mover.retrack(pages, lambda: tracker.lay_out(layout, heat))
        finally:
            numbers = tracker.numbers_of(pages)
            self._placement = np.full(tracker.layout.page_count, last, np.uint8)
            self._placement[numbers[numbers != UNTRACKED]] = tiers[numbers != UNTRACKED]
            self._resident = count_resident(tracker.layout, self._placement)
            change = self.resident_pages - before
            self._add_moves(np.maximum(change, 0), np.maximum(-change, 0))

    def _epoch(self, counts: PageCounts, traffic: Traffic, upcoming: PageCounts | None) -> Epoch:
        layout = self.policy_layout
        return Epoch(
            index=self._steps,
            lookups=counts.lookups,
            sample_rate=counts.sample_rate,
            pages=_read_only(counts.pages),
            counts=_read_only(counts.counts),
            placement=self.placement,
            applied=self._applied if self._steps else Moves(),
            free_bytes=_read_only(layout.capacity_bytes - layout.page_bytes @ self._resident),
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

    def _add_moves(self, arrivals: NDArray[np.int64], departures: NDArray[np.int64]) -> None:
        bytes_in, bytes_out = self.layout.page_bytes @ arrivals, self.layout.page_bytes @ departures
        self.pages_moved_in += arrivals
        self.pages_moved_out += departures
        self.bytes_moved_in += bytes_in
        self.bytes_moved_out += bytes_out
        self._migration_bytes = self._migration_bytes + bytes_in + bytes_out


def common_tables(ours: Sequence[str], theirs: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the indices, in each list, of the names that are in both."""
    their_index = {name: index for index, name in enumerate(theirs)}
    common = [index for index, name in enumerate(ours) if name in their_index]
    return common, [their_index[ours[index]] for index in common]


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view whose ``writeable`` flag cannot be set back."""
    return np.frombuffer(np.ascontiguousarray(array).data.toreadonly(), array.dtype)
