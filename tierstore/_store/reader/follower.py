"""Keeps an attached process on the generation that has the store's name."""

import logging
import os
import threading
import time
from typing import BinaryIO

from tierstore._base.errors import (
    MissingFileError,
    StoreClosedError,
    TierStoreError,
    TierUnavailableError,
    UnsupportedError,
)
from tierstore._memory.segment import Segment
from tierstore._memory.slots import OWNER_SLOT, Slots, State
from tierstore._store.owner.commands import CommandThread
from tierstore._store.reader.reading import NO_READER, Reading
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.names import SharedName
from tierstore._store.segment.view import View

logger = logging.getLogger("tierstore")
_WATCH_SECONDS = 0.1
_RETRY_SECONDS = 5


class NoOwnerError(MissingFileError, UnsupportedError, TimeoutError):  # type: ignore[misc]
    """Nobody shares a store under this name."""


class Follower:
    """Follows reloads and new owners.

    A reload closes the gates, so the next call follows it at once. A thread does so too, so that an
    idle process lets go of the old rows. That thread also notices a killed owner, and from then on
    each call looks for a new one.

    `inherited` is the file that a forked child's parent was reading, in case it has lost its name.
    """

    def __init__(
        self, reading: Reading, name: SharedName, inherited: BinaryIO | None = None
    ) -> None:
        self._reading, self._name, self._inherited = reading, name, inherited
        self._lock = threading.RLock()  # a signal handler may look up or close meanwhile
        self._watcher, self._is_watching = CommandThread("follower"), False
        self._is_closed = False
        self._refused: tuple[int | None, float] = None, 0.0

    @property
    def file(self) -> BinaryIO | None:
        """The file being read."""
        reader = self._reading.reader
        return self._inherited if reader is NO_READER else reader.view.segment.file

    def attach(self, timeout_seconds: float) -> None:
        """Wait for the name to have a store, and read it."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            named = self._name.inode()
            try:
                return self.catch_up()
            except NoOwnerError:
                if time.monotonic() >= deadline:
                    raise
            except TierUnavailableError:  # as when only a killed owner could reach a tier's file
                if time.monotonic() >= deadline or (
                    self._name.has_owner() and self._name.inode() == named
                ):
                    raise
            time.sleep(_WATCH_SECONDS / 4)

    def catch_up(self) -> None:
        """Leave the process with a reader whose gate is open, or raise."""
        with self._lock:
            if self._is_closed:
                raise StoreClosedError("the store is closed")
            while not self._step():
                pass
            if not self._is_watching:
                self._is_watching = True
                self._watcher.repeat(self._watch, _WATCH_SECONDS)

    def close(self, *, wait: bool = True) -> None:
        """Stop following, and let go of the segment. The last process to do so clears the name."""
        self._watcher.stop()
        with self._lock:
            self._is_closed, reader = True, self._reading.reader
            self._reading.detach()
            if reader is not NO_READER:
                reader.close()
            self._forget_inherited()
        self._name.clear_if_abandoned()
        if wait:
            self._watcher.join(10 * _WATCH_SECONDS)  # a signal handler may hold its lock

    def leave_name(self) -> None:
        """At exit: give up the slot, if the owner is dead, so that the last process clears up."""
        reader = self._reading.reader
        if reader is not NO_READER and not reader.view.readers.is_held(OWNER_SLOT):
            reader.view.readers.close()
            self._name.clear_if_abandoned()

    def _step(self) -> bool:
        """Move on to the named generation if there is one, and return whether all is settled."""
        reader, named = self._reading.reader, self._name.inode()
        view = None if reader is NO_READER else reader.view
        is_usable = view is not None and _has_rows(view.readers)
        is_refused = self._refused[0] == named and time.monotonic() < self._refused[1]
        if view is None or (named != view.inode and not (is_usable and is_refused)):
            try:
                # An owner may have been killed just as it gave the name to a new generation.
                is_member = view is not None or self._inherited is not None
                if file := self._name.open(even_if_unused=is_member) or self._take_inherited():
                    self._read(file)
                    return False
            except (TierStoreError, OSError) as error:
                if self._name.inode() != named:  # and a reload has closed the files of that one
                    return False
                if not is_usable:
                    raise
                logger.error("cannot follow the new owner of %r: %s", self._name.name, error)
            self._refused = named, time.monotonic() + _RETRY_SECONDS
        if view is None or not is_usable:
            if self._name.inode() != named:
                return False
            raise NoOwnerError(
                f"no store is shared under the name {self._name.name!r} by this user: start its "
                "owner first, or give Store.attach a timeout_seconds"
            )
        if view.readers.state is not State.SERVING:
            if not _has_rows(view.readers):  # it was replaced just now
                return False
            view.readers.reopen()
        if not view.readers.is_held(OWNER_SLOT) and self._look not in reader.lookups.before:
            reader.has_lost_owner = True
            reader.lookups.before = (self._look, *reader.lookups.before)
        return True

    def _read(self, file: BinaryIO) -> None:
        try:
            manifest, start = Manifest.read(file, self._name.name)
        except BaseException:
            file.close()
            raise
        reader = self._reading.new_reader(View(manifest, Segment(file, start, is_owner=False)))
        if self._is_closed:  # by the collector or a signal handler, on this very thread
            reader.close()
            raise StoreClosedError("the store is closed")
        earlier = self._reading.reader
        self._reading.switch(reader)
        self._forget_inherited()
        if earlier is not NO_READER:
            earlier.close()

    def _look(self, *_: object) -> None:
        """Ahead of each lookup while there is no owner: start it again if there is a new one."""
        reader = self._reading.reader
        if self._name.inode() not in (None, reader.view.inode):
            self.catch_up()
            reader.check_open()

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


def _has_rows(slots: Slots) -> bool:
    """Return whether a segment is being served or, if not, will keep its rows for good."""
    has_owner = slots.is_held(OWNER_SLOT)  # first: an owner that is gone frees nothing more
    state = slots.state
    return state is not State.FREED and not (state is State.REPLACED and has_owner)
