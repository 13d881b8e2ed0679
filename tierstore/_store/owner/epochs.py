"""The thread that runs a store's policy, at a pace that leaves the machine to the lookups.

A policy is the user's code and may hang, so it has a thread to itself, and nothing that `update`,
`save` or `close` needs waits on that thread for long.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import PolicyError, UnsupportedError
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import EpochReport
from tierstore._engine.heat import Heat, TableHeat
from tierstore._engine.protocol import Layout
from tierstore._store.commands import CommandThread
from tierstore._store.owner.generation import Generation
from tierstore._store.reader.reader import Reader
from tierstore._store.table import Table
from tierstore.policies._parts.rehearsal import rehearse

logger = logging.getLogger("tierstore")
_Result = TypeVar("_Result")

# The share of one core that epochs may take at the default interval or a longer one.
_DUTY = 0.1
# An epoch that moves under this share of the pages that it saw finds placement settled. Each such
# epoch in a row halves the share of the core, as far as this factor.
_SETTLED_SHARE, _MOST_SLOWDOWN = 1 / 256, 8
# A policy that fails at every epoch must not flood the log: after the first few, one a minute.
_FIRST_FAILURES, _QUIET_SECONDS = 3, 60
# A step hangs once it has taken this long, and also many times as long as any before it.
_HANG_SECONDS, _HANG_SECONDS_A_PAGE, _HANG_FACTOR = 1.5, 1e-7, 10
# A resize or a reload cannot do without the policy, and so waits longer.
_NEEDED_SECONDS = 30
_RETRY_SECONDS = 0.05


class PolicyHangsError(PolicyError):
    """The policy has not come back from a step."""


class Epochs:
    """Runs epochs on `generation`. Its engine and its policy are used only on this thread."""

    def __init__(self, reader: Reader, changes: CommandThread, generation: Generation) -> None:
        self._reader, self.generation = reader, generation
        self.thread = CommandThread("epochs")
        self._failures, self._logged_at, self._slowdown = 0, 0.0, 1
        self._counted_hang = 0.0
        if (seconds := reader.options.interval_seconds) is not None:
            self.thread.repeat(lambda: self._background_epoch(seconds), seconds)
            changes.repeat(self._watch, _HANG_SECONDS / 3)

    def run(self, upcoming: PageCounts | None = None) -> EpochReport | None:
        """Run one epoch, however long it takes. None if a stopped reader leaves no room for one."""
        self.check_caller("rebalance")
        return self.thread.call(lambda: self._epoch(upcoming), self._reader.check_open)

    def call(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` between epochs, or raise if the policy does not come back from its step."""

        def check() -> None:
            self._check_policy(0 if self._reader.refusal else _NEEDED_SECONDS)

        return self.thread.call(work, check)

    def check_caller(self, action: str) -> None:
        """Refuse what would wait for this thread, if the caller is on it."""
        if self.thread.is_current:
            raise UnsupportedError(f"a policy cannot {action} the store during an epoch")

    def heat(self, *, or_tiers: bool = False) -> Heat | None:
        """Return a copy of the policy's heat. If it hangs, faster tiers count as hotter.

        With `or_tiers`, they also do for a policy that keeps no heat.
        """
        engine = self.generation.engine

        def ask() -> Heat | None:
            rehearse(engine)
            self._forget_freed()
            return engine.table_heat(or_tiers=or_tiers)

        try:
            return self.thread.call(ask, self._check_policy)
        except PolicyHangsError:
            return engine.tier_heat()

    def carried_heat(self, tables: Mapping[str, Table], saved_heat: Heat | None) -> Heat:
        """Return new tables' heat: that of the same rows if their table was read, or as saved."""
        heat, segment = self.heat(or_tiers=True), self.generation.segment
        assert heat is not None
        carried, lookups = dict(saved_heat or {}), segment.totals()[0]
        for (name, shape), was_read in zip(segment.shapes.items(), lookups, strict=True):
            if name not in tables or (saved_heat is not None and not was_read):
                continue
            carried[name], keys = heat[name], tables[name]._keys
            if keys is not None and name in self.generation.updates.indexes:
                # Each new row is as hot as its key's page was.
                own_keys, rows = keys.read_all()
                pages = segment.keys.find(name, own_keys) >> shape.page_shift
                values = heat[name].by_page(shape.pages)[pages[pages >= 0]]
                carried[name] = TableHeat.of(1, values, rows[pages >= 0])
        return carried

    @contextlib.contextmanager
    def restarting(
        self, generation: Generation, layout: Layout, heat: Heat | None = None
    ) -> Iterator[None]:
        """Start the policy anew and follow its answer, ahead of the block. Use it within `call`.

        The generation being served keeps its own heat. If the start or the block fails, the policy
        is started once more on what is being served.
        """
        serving = self.generation
        self._finish_moves(serving)
        policy, served_layout = serving.engine.policy, serving.engine.layout
        served_heat = self.heat(or_tiers=True)
        try:
            generation.engine.restart(
                layout, policy, served_heat if generation is serving else heat
            )
            self._finish_moves(generation)
            yield
        except BaseException:
            with contextlib.suppress(Exception), self._publishing(serving):
                self._finish_moves(serving)
                serving.engine.restart(served_layout, policy, served_heat)
            raise

    def close(self) -> None:
        """End the thread. One whose policy hangs is left behind."""
        self.thread.stop()
        while not self.thread.is_current and not self.thread.join(_RETRY_SECONDS):
            if self._is_hanging():
                return

    def _epoch(self, upcoming: PageCounts | None = None) -> EpochReport | None:
        self._reader.check_open()
        generation = self.generation
        rehearse(engine := generation.engine)
        with self._publishing(generation):
            if not engine.finish_moves():
                return None
            forgotten = self._forget_freed()
            self._reader.recordings.mark_epoch()
            counts = generation.drain_counts()
            if len(forgotten):  # these were mostly reads of the deleted keys
                is_kept = ~np.isin(counts.pages, forgotten, assume_unique=True)
                counts = replace(counts, pages=counts.pages[is_kept], counts=counts.counts[is_kept])
            report = engine.run_epoch(counts, upcoming)
        message = "epoch %d: %d lookups, sampled at %.3g, moved %d pages"
        moved = len(report.moves.pages)
        is_settled = moved < _SETTLED_SHARE * len(counts.pages)
        self._slowdown = min(2 * self._slowdown, _MOST_SLOWDOWN) if is_settled else 1
        logger.debug(message, engine.epochs, counts.lookups, counts.sample_rate, moved)
        return report

    def _background_epoch(self, interval_seconds: float) -> float:
        rehearse(self.generation.engine)  # first, or epochs would rest to make up for its time
        started = time.thread_time()
        generation = self.generation
        moving_seconds = generation.updates.seconds
        try:
            if generation.segment.sampler.new_lookups() or generation.engine.has_unfinished_moves:
                self._epoch()
        except BaseException:  # even sys.exit() or a cancellation in a policy must not end epochs
            if self._reader.refusal is None:
                self._log_failure()
        seconds = time.thread_time() - started + generation.updates.seconds - moving_seconds
        # Whoever asks for a shorter interval asks for more of the core as well.
        rest = seconds * (1 / _DUTY - 1) * min(interval_seconds, 1)
        return max(interval_seconds, rest, self._slowdown * min(rest, interval_seconds))

    def _finish_moves(self, generation: Generation) -> None:
        with self._publishing(generation):
            while not generation.engine.finish_moves():
                self._reader.check_open()
                time.sleep(_RETRY_SECONDS)

    @contextlib.contextmanager
    def _publishing(self, generation: Generation) -> Iterator[None]:
        engine = generation.engine  # which a closed generation no longer has
        try:
            yield
        finally:
            generation.segment.counters.copy_from(engine)

    def _forget_freed(self) -> NDArray[np.int64]:
        """Tell the policy of the pages whose keys were deleted, and return those that it forgot."""
        pages = self.generation.updates.take_freed()
        return pages if len(pages) and self.generation.engine.forget(pages) else pages[:0]

    def _watch(self) -> float:
        self._is_hanging()
        return _HANG_SECONDS / 3

    def _is_hanging(self, least_seconds: float = 0) -> bool:
        """Return whether a step is overdue, and count and log each such step once."""
        generation = self.generation
        engine = getattr(generation, "engine", None)
        if engine is None or not (began_at := engine.step_began_at):
            return False
        patience = _HANG_SECONDS + _HANG_SECONDS_A_PAGE * engine.policy_layout.page_count
        seconds = time.monotonic() - began_at
        longest = engine.longest_step_seconds
        if seconds < max(patience, min(_HANG_FACTOR * longest, longest + _NEEDED_SECONDS)):
            return False
        if self._counted_hang != began_at:
            self._counted_hang = began_at
            generation.segment.counters["policy_hangs"] += 1
            message = "the policy %s is %.1f s into a call, and until it ends no page moves"
            logger.error(message, type(engine.policy).__name__, seconds)
        return seconds >= least_seconds

    def _check_policy(self, least_seconds: float = 0) -> None:
        if self._is_hanging(least_seconds):
            raise PolicyHangsError("the policy is needed, and has not returned from its last call")

    def _log_failure(self) -> None:
        self._failures += 1
        now = time.monotonic()
        if self._failures <= _FIRST_FAILURES or now - self._logged_at >= _QUIET_SECONDS:
            self._logged_at = now
            logger.exception("an epoch failed (%d so far)", self._failures)
