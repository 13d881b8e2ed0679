"""Keeps an attached process on the generation that has the store's name."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

from tierstore._base.checks import check_float
from tierstore._base.errors import (
    MissingFileError,
    TierStoreError,
    TierUnavailableError,
    UnsupportedError,
)
from tierstore._memory.regions import Regions
from tierstore._memory.slots import OWNER_SLOT, State
from tierstore._store.commands import CommandThread
from tierstore._store.options import Options
from tierstore._store.reader.reader import NO_LOOKUPS, Reader
from tierstore._store.requests import TableInfo
from tierstore._store.segment.manifest import Manifest, has_unsaved_changes
from tierstore._store.segment.names import SharedName
from tierstore._store.segment.segment import attach_segment

logger = logging.getLogger("tierstore")
_WATCH_SECONDS = 0.1
_RETRY_SECONDS = 5


class NoOwnerError(MissingFileError, UnsupportedError, TimeoutError):  # type: ignore[misc]
    """Nobody shares a store under this name."""


class Follower(Reader):
    """Follows reloads and new owners.

    A reload closes the gates, so the next call follows it at once. A thread does so too, so that an
    idle process lets go of the old rows. That thread also notices a killed owner, and from then on
    each call looks for a new one.

    With `is_owners`, the owner is in this process and hands over each segment, until a fork.
    """

    name: SharedName
    _is_watching: bool

    def __init__(self, options: Options, name: SharedName, *, is_owners: bool = False) -> None:
        super().__init__(options)
        self.name, self._is_owners = name, is_owners
        self._begin(None)

    def tables(self) -> Mapping[str, TableInfo]:
        lookups = self.lookups
        if (
            lookups is NO_LOOKUPS
            or lookups.segment.readers.is_closed
            or self._look in lookups.before
        ):
            with contextlib.suppress(TierStoreError):
                self.catch_up()
        return super().tables()

    def not_the_owner(self, action: str) -> UnsupportedError:
        segment = self.read(lambda lookups: lookups.segment)
        has_owner = segment.readers.is_held(OWNER_SLOT)
        return UnsupportedError(
            f"an attached process cannot {action} the store {self.name.name!r}: only its owner "
            f"can, {'which is' if has_owner else 'and it has none: that was'} process "
            f"{segment.manifest.owner_pid}"
        )

    @classmethod
    def attach(cls, name: str, timeout_seconds: float, options: Mapping[str, Any]) -> Self:
        """Wait for a name to have a store, and read it."""
        reader = cls(Options.for_reading(**options), SharedName(name, "name"))
        deadline = time.monotonic() + check_float("timeout_seconds", timeout_seconds, 0)
        while True:
            try:
                reader.catch_up()
                return reader
            # The second, as when only an owner that was just killed could reach a tier's file.
            except (NoOwnerError, TierUnavailableError):
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_WATCH_SECONDS / 4)

    def catch_up(self) -> None:
        """Leave the process with a segment whose gate is open, or raise."""
        if self._is_owners:
            return
        with self._lock:
            self.check_open()
            while not self._step():
                pass
            if not self._is_watching:
                self._is_watching = True
                self._watcher.repeat(self._watch, _WATCH_SECONDS)

    def check_successor(self, later: Manifest) -> None:
        """Raise if moving on would lose updates, of which a removed name has hidden the record."""
        if self.lookups is NO_LOOKUPS or later.discards_changes:
            return
        own, segment = self.manifest, self.lookups.segment
        is_reload = later.owner_pid == own.owner_pid and later.generation == own.generation + 1
        if is_reload or segment.readers.state in (State.REPLACED, State.FREED):
            return
        if segment.regions.file and has_unsaved_changes(segment.regions.file):
            raise TierUnavailableError(
                "this process holds updates that the last owner did not save, and goes on serving "
                "them. Call save(path) on its store and reload that save, or start the owner with "
                "discard_changes=True (tierstore share --discard-changes)"
            )

    def join(self) -> None:
        super().join()
        self._watcher.join(10 * _WATCH_SECONDS)  # a signal handler may hold its lock

    def leave_name(self) -> None:
        """At exit: give up the slot, if the owner is dead, so that the last process clears up."""
        lookups = self.lookups
        if lookups is not NO_LOOKUPS and not lookups.segment.readers.is_held(OWNER_SLOT):
            lookups.segment.readers.close()
            self.name.clear_if_abandoned()

    def _begin(self, inherited: BinaryIO | None) -> None:
        self._inherited = inherited
        """The file that a forked child's parent was reading, in case it has lost its name."""
        self._lock = threading.RLock()  # a signal handler may look up or close meanwhile
        self._watcher = CommandThread("follower")
        self._is_watching = False
        self._refused: tuple[int | None, float] = None, 0.0

    def _let_go(self) -> None:
        """Stop following. The last process to let go of a segment clears the name."""
        if self._is_owners:
            return self.detach()
        self._watcher.stop()
        with self._lock:
            lookups = self.lookups
            self.detach()
            if lookups is not NO_LOOKUPS:
                lookups.close()
            self._forget_inherited()
        self.name.clear_if_abandoned()

    def _inherit(self) -> None:
        lookups, self._is_owners = self.lookups, False
        file = self._inherited if lookups is NO_LOOKUPS else lookups.segment.regions.file
        self._begin(None if file is None or file.closed else open(os.dup(file.fileno()), "rb"))  # noqa: SIM115
        if lookups is not NO_LOOKUPS:
            lookups.segment.unmap()

    def _step(self) -> bool:
        """Move on to the named generation if there is one, and return whether all is settled."""
        lookups, named = self.lookups, self.name.inode()
        segment = None if lookups is NO_LOOKUPS else lookups.segment
        state = segment and segment.readers.state
        has_owner = segment is not None and segment.readers.is_held(OWNER_SLOT)
        # Rows that a living owner has replaced are out of date. Any others are better than none.
        must_move = segment is None or (has_owner and state in (State.REPLACED, State.FREED))
        is_refused = self._refused[0] == named and time.monotonic() < self._refused[1]
        if segment is None or (named != segment.inode and (must_move or not is_refused)):
            try:
                # An owner may have been killed just as it gave the name to a new generation.
                is_member = segment is not None or self._inherited is not None
                if file := self.name.open(even_if_unused=is_member) or self._take_inherited():
                    self._read(file)
                    return False
            except (TierStoreError, OSError) as error:
                if self.name.inode() != named:  # and a reload has closed the files of that one
                    return False
                if must_move:
                    raise
                logger.error("cannot follow the new owner of %r: %s", self.name.name, error)
            self._refused = named, time.monotonic() + _RETRY_SECONDS
        if self.name.inode() != named:
            return False
        if segment is None:
            raise NoOwnerError(
                f"no store is shared under the name {self.name.name!r} by this user: start its "
                "owner first, or give attach a timeout_seconds"
            )
        if state is not State.SERVING:
            segment.readers.reopen()
        if (not has_owner or state is not State.SERVING) and self._look not in lookups.before:
            lookups.before = (self._look, *lookups.before)
        return True

    def _read(self, file: BinaryIO) -> None:
        """Switch to a segment, unless its owner has freed it."""
        try:
            manifest, start = Manifest.read(file, self.name.name)
            self.check_successor(manifest)
        except BaseException:
            file.close()
            raise
        lookups = self.prepare(attach_segment(manifest, Regions(file, start, is_owner=False)))
        self._forget_inherited()
        # It may have been closed by the collector or a signal handler, on this very thread.
        if self.refusal is not None or lookups.segment.readers.state is State.FREED:
            lookups.close()
            return self.check_open()
        earlier = self.lookups
        self.switch(lookups)
        if earlier is not NO_LOOKUPS:
            earlier.close()

    def _look(self, *_: object) -> None:
        """Ahead of each lookup while there is no owner: start it again if there is a new one."""
        lookups = self.lookups
        if self.name.inode() not in (None, lookups.segment.inode):
            self.catch_up()
            lookups.segment.check_open()

    def _watch(self) -> float:
        try:
            self.catch_up()
        except (TierStoreError, OSError):
            return 10 * _WATCH_SECONDS  # the next call will meet the same error, and raise it
        return _WATCH_SECONDS

    def _take_inherited(self) -> BinaryIO | None:
        if (file := self._inherited) is None:
            return None
        return open(os.dup(file.fileno()), "r+b", buffering=0)

    def _forget_inherited(self) -> None:
        if (file := self._inherited) is not None:
            self._inherited = None
            file.close()


class PinnedReader(Follower):
    """Stays on the generation that had the name when it attached, in forked children too."""

    def catch_up(self) -> None:
        with self._lock:
            self.check_open()
            while not hasattr(self, "manifest"):
                self._step()
            if self.lookups is NO_LOOKUPS and (file := self._take_inherited()):
                self._read(file)
            if self.lookups is NO_LOOKUPS:
                raise NoOwnerError(f"the rows that {self.name.name!r} had at the fork were freed")
            self.lookups.segment.readers.reopen()
