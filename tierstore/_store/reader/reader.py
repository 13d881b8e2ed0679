"""One process's side of a store: the segment that it reads now, its threads and its recordings."""

import collections
import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, cast

from tierstore._base.errors import StoreClosedError, TierStoreError, UnsupportedError
from tierstore._base.sizes import KIB, MIB, format_size
from tierstore._memory import linux
from tierstore._store.commands import CommandThread
from tierstore._store.options import Options
from tierstore._store.reader.lookups import Lookups
from tierstore._store.reader.recording import Recordings
from tierstore._store.reader.threads import Workers
from tierstore._store.requests import TableInfo, batch_request
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.names import SharedName
from tierstore._store.segment.segment import Segment
from tierstore._store.stats import Stats, collect_stats
from tierstore._store.tier import memory_kind

logger = logging.getLogger("tierstore")
_Result = TypeVar("_Result")
_MOST_WAITING_BYTES = 16 * MIB
_BYTES_A_HINT = 16 * KIB  # which also bounds their number


class _NoLookups:
    def __getattr__(self, name: str) -> NoReturn:
        raise StoreClosedError("the store is closed")


NO_LOOKUPS = cast(Lookups, _NoLookups())
"""Acts as if its gate were closed, so that a lookup needs no check of its own."""


class Reader:
    """Reads a private store, whose owner gives it each new segment. `Follower` reads a shared one.

    A call takes `lookups` once, and so sees one segment. If a reload has closed that segment's
    gate, the call raises, and `should_retry` has it start again.
    """

    name: SharedName | None = None
    manifest: Manifest
    """That of the last segment, which it outlives."""

    def __init__(self, options: Options) -> None:
        self.options, self.lookups = options, NO_LOOKUPS
        self.refusal: UnsupportedError | None = None
        """Why the store can no longer be used at all."""
        self.inherited: Lookups | None = None
        """In a forked child of a private store, the parent's."""
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        """The handle of each tiered model in this process that reads the store."""
        self.workers = Workers(options.threads or linux.default_thread_count(), options.pin)
        self.recordings, self.prefetcher = Recordings(), CommandThread("prefetch")
        self._waiting_bytes: collections.deque[int] = collections.deque()
        """Of each hint that `prefetcher` has yet to begin."""

    def prepare(self, segment: Segment) -> Lookups:
        """Return a segment's read path, all compiled. If that fails, the segment is closed."""
        try:
            options, sampler = self.options, segment.sampler
            lookups = Lookups(segment, sampler, self.workers, options)
            if (file_tier := segment.file_tier) is not None:
                lookups.hints = Lookups(segment, sampler, self.workers, options)
                lookups.hints.use_stager(*file_tier.hint_stager, file_tier.error)
                lookups.use_stager(*file_tier.stager, file_tier.error)
            return lookups
        except BaseException:
            segment.close()
            raise

    def switch(self, lookups: Lookups) -> None:
        """Have calls read another segment from now on."""
        self.recordings.follow(lookups, lookups.segment.shapes)
        # In this order: whoever has read the new segment finds its manifest afterwards.
        self.manifest, self.lookups = lookups.segment.manifest, lookups

    def detach(self) -> None:
        """Read no segment."""
        self.lookups = NO_LOOKUPS
        self.recordings.follow(None, {})

    def tables(self) -> Mapping[str, TableInfo]:
        """Return the newest tables or, once the store cannot be used, the last."""
        return MappingProxyType(self.manifest.tables)

    def read(self, work: Callable[[Lookups], _Result]) -> _Result:
        """Return what `work` makes of the newest segment."""
        self.check_open()
        self.catch_up()
        while True:
            lookups = self.lookups
            try:
                return work(lookups)
            except TierStoreError as error:
                if not self.should_retry(lookups, error):
                    raise

    def prefetch(self, indices: object, offsets: object, tables: Sequence[str] | None) -> None:
        """Have a batch's rows read from flash soon, unless too many hints are waiting."""
        features, hints = self.read(lambda each: (each.features.for_batch(tables), each.hints))
        request = batch_request(indices, offsets, None, len(features.names))
        size_bytes = request.ids.nbytes + request.offsets.nbytes + _BYTES_A_HINT
        if hints is None or sum(self._waiting_bytes.copy()) + size_bytes > _MOST_WAITING_BYTES:
            return
        # The caller may change its arrays meanwhile.
        copy = request._replace(ids=request.ids.copy(), offsets=request.offsets.copy())

        def stage() -> None:
            self._waiting_bytes.popleft()
            # A lookup will meet the same fault, and raise it to someone.
            with contextlib.suppress(TierStoreError, MemoryError):
                self.check_open()
                hints.stage(features, copy)

        self._waiting_bytes.append(size_bytes)
        self.prefetcher.post(stage)

    def stats(self) -> Stats:
        """Return the counters of all processes."""
        return self.read(lambda lookups: collect_stats(lookups.segment))

    def describe(self) -> str:
        """Return the tables' number, and each tier's size and share of the lookups."""
        manifest = self.manifest
        count, named = len(manifest.tables), zip(manifest.tiers, manifest.emulated, strict=True)
        tiers = [f"{tier.name!r}{' (emulated)' * emulated}" for tier, emulated in named]
        with contextlib.suppress(TierStoreError):  # a closed store has only its tiers' names
            stats = self.stats()
            for index, tier in enumerate(stats.tiers.values()):
                tiers[index] += f" with {format_size(tier.resident_bytes)}"
                if stats.lookups:
                    tiers[index] += f" for {tier.lookups / stats.lookups:.0%} of lookups"
        shared = "" if self.name is None else f", shared as {self.name.name!r}"
        state = "" if self.refusal is None else ", closed"
        return f"{count} table{'s' * (count > 1)} on {', '.join(tiers)}{shared}{state}"

    def should_retry(self, lookups: Lookups, error: TierStoreError) -> bool:
        """Return whether a call failed only because `lookups` is out of date, and renew it."""
        self.check_open()
        self.catch_up()
        return self.lookups is not lookups or isinstance(error, StoreClosedError)

    def catch_up(self) -> None:
        """Have `lookups` be the newest."""
        if (lookups := self.inherited) is not None and self.lookups is NO_LOOKUPS:
            self.switch(lookups)
            logger.warning(
                "process %d inherited a private store by fork, so its placement is frozen and it "
                "will see no update; build the store with share=NAME, and children are attached",
                os.getpid(),
            )

    def check_open(self) -> None:
        """Raise if the store cannot be used."""
        if self.refusal is not None:
            raise type(self.refusal)(*self.refusal.args)

    def check_successor(self, later: Manifest) -> None:
        """Raise if leaving this segment for a later one would lose updates."""

    def not_the_owner(self, action: str) -> UnsupportedError:
        """Return the error for a change in a process that does not have the owner."""
        return UnsupportedError(
            f"a forked child cannot {action} the store that it inherited: do that before "
            "forking, or build the store with share=NAME and do it in the parent"
        )

    def refuse(self) -> None:
        """Have later calls say that the store is closed."""
        self.refusal = StoreClosedError("the store is closed")

    def close(self) -> None:
        """Take no more calls, and have the threads end. Safe to repeat."""
        self.refuse()
        # These locks are taken on the caller's thread, which in a signal handler may have them.
        self.workers.stop()
        self.prefetcher.stop()
        self._let_go()

    def join(self) -> None:
        """After `close`: wait for the threads."""
        self.workers.close()
        self.prefetcher.join()

    def leave_name(self) -> None:
        """At exit: clear up what would outlast the process."""

    def after_fork(self) -> None:
        """In a forked child: do the least that is safe, since most children never use the store."""
        self._inherit()
        self.workers.forget()
        self.recordings.forget()
        self.prefetcher, self._waiting_bytes = CommandThread("prefetch"), collections.deque()
        self.detach()

    def _let_go(self) -> None:
        self.detach()
        if (lookups := self.inherited) is not None:
            self.inherited = None
            lookups.close()

    def _inherit(self) -> None:
        if devices := [t for t in self.manifest.tiers if not memory_kind(t)[0].is_system_memory]:
            self.refusal = UnsupportedError(
                f"a forked child cannot use this store: tier {devices[0].name!r} is a device, "
                "which the parent goes on rewriting; build the store with share=NAME"
            )
            return
        self.inherited = self.inherited or self.lookups
        self.inherited.segment.after_fork()
