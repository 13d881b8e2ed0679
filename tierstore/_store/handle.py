"""How one process has a store: as its owner, attached, or inherited. Fork and exit are here."""

import atexit
import contextlib
import copy
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from tierstore import policies
from tierstore._base.errors import (
    InvalidValueError,
    StoreClosedError,
    TierStoreError,
    UnsupportedError,
)
from tierstore._engine.engine import LatencySource
from tierstore._engine.protocol import Policy
from tierstore._memory import locks
from tierstore._memory.slots import OWNER_SLOT
from tierstore._store.options import Options
from tierstore._store.owner.owner import Owner
from tierstore._store.owner.snapshots import save_reader
from tierstore._store.reader.follower import Follower
from tierstore._store.reader.reader import Reader
from tierstore._store.reader.reading import NO_READER, Reading
from tierstore._store.requests import TableInfo
from tierstore._store.segment.names import SharedName
from tierstore._store.table import Table
from tierstore._store.tier import Tier

logger = logging.getLogger("tierstore")
_Result = TypeVar("_Result")
_open_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """The store's threads hold this and not the `Store`, which can so be collected."""

    def __init__(self, options: Options, name: SharedName | None) -> None:
        self.reading, self.name = Reading(options), name
        self.refusal: UnsupportedError | None = None
        """Why the store can no longer be used at all."""
        self._owner: Owner | None = None
        self._follower: Follower | None = None
        self._inherited: Reader | None = None
        """In a forked child of a private store, the parent's reader."""
        self._policy_id = 0

    def own(
        self,
        tables: Mapping[str, Table],
        tiers: Sequence[Tier],
        policy: Policy,
        heat: NDArray[Any] | None,
        latencies: LatencySource | None,
    ) -> None:
        """Build the store."""
        if getattr(policy, "needs_foresight", False) and latencies is None:
            raise InvalidValueError(
                f"the policy {type(policy).__name__} must know the next epoch, "
                "so it runs only in a replay"
            )
        policy = _unshared(policy)
        self._owner = Owner(self.reading, self.name, tables, tiers, policy, heat, latencies)
        self._policy_id = id(policy)
        _open_handles.add(self)

    def attach(self, timeout_seconds: float) -> None:
        """Read the store that another has built."""
        assert self.name is not None
        self._follower = Follower(self.reading, self.name)
        self._follower.attach(timeout_seconds)
        _open_handles.add(self)

    def check_open(self) -> None:
        """Raise if the store cannot be used."""
        if self.refusal is not None:
            raise type(self.refusal)(*self.refusal.args)

    def should_retry(self, reader: Reader, error: TierStoreError) -> bool:
        """Return whether a call failed only because `reader` is out of date, and renew it."""
        self.check_open()
        self._catch_up()
        return self.reading.reader is not reader or isinstance(error, StoreClosedError)

    def read(self, work: Callable[[Reader], _Result]) -> _Result:
        """Return what `work` makes of the newest generation."""
        self.check_open()
        self._catch_up()
        while True:
            reader = self.reading.reader
            try:
                return work(reader)
            except TierStoreError as error:
                if not self.should_retry(reader, error):
                    raise

    def tables(self) -> Mapping[str, TableInfo]:
        """Return the newest tables or, once the store cannot be used, the last."""
        reader = self.reading.reader
        if self._follower is not None and (reader is NO_READER or not reader.is_newest):
            with contextlib.suppress(TierStoreError):
                self._catch_up()
        return self.reading.tables

    def owner(self, action: str) -> Owner:
        """Return the owner, or raise if it is in another process."""
        owner = self._owner  # first, since `close` refuses before it lets go of this
        self.check_open()
        if owner is not None:
            return owner
        if self.name is None:
            raise UnsupportedError(
                f"a forked child cannot {action} the store that it inherited: do that before "
                "forking, or build the store with share=NAME and do it in the parent"
            )
        view = self.read(lambda reader: reader.view)
        has_owner = view.readers.is_held(OWNER_SLOT)
        raise UnsupportedError(
            f"an attached process cannot {action} the store {self.name.name!r}: only its owner "
            f"can, {'which is' if has_owner else 'and it has none: that was'} process "
            f"{view.manifest.owner_pid}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save through the owner or, in a forked child whose rows nothing can change, directly."""
        if self._inherited is None or self._inherited.view.keys.size_bytes:
            self.owner("save").save(path)
        else:
            self.read(lambda reader: save_reader(path, reader, None, {}, reader.packed_range))

    def close(self, *, wait: bool = True) -> None:
        """End the threads, wait for running calls, and give the memory back."""
        self.refusal = StoreClosedError("the store is closed")
        if sys.is_finalizing():  # as from a __del__: no thread can be waited for any more
            return
        # These locks are taken on the caller's thread, which in a signal handler may have them.
        self.reading.workers.stop()
        self.reading.prefetcher.stop()
        if (follower := self._follower) is not None:
            follower.close(wait=wait)
        self.reading.detach()
        if (owner := self._owner) is not None:
            owner.close(wait=wait)
        if (reader := self._inherited) is not None:
            reader.close()
        if wait:
            self.reading.workers.close()
            self.reading.prefetcher.close()
            self._owner = self._follower = self._inherited = None
        _open_handles.discard(self)

    def _catch_up(self) -> None:
        if (follower := self._follower) is not None:
            follower.catch_up()
        elif (reader := self._inherited) is not None and self.reading.reader is NO_READER:
            self.reading.switch(reader)
            logger.warning(
                "process %d inherited a private store by fork, so its placement is frozen and it "
                "will see no update; build the store with share=NAME, and children are attached",
                os.getpid(),
            )

    def _after_fork(self) -> None:
        """Do the least that is safe, since most children never use the store."""
        reader = self._inherited or self.reading.reader
        if self.name is not None:
            file = self._follower.file if self._follower else reader.view.segment.file
            kept = None if file is None or file.closed else open(os.dup(file.fileno()), "rb")  # noqa: SIM115
            if reader is not NO_READER:
                reader.view.unmap()
            self._follower = Follower(self.reading, self.name, kept)
        elif devices := [tier for tier in self.reading.tiers if tier.device is not None]:
            self.refusal = UnsupportedError(
                f"a forked child cannot use this store: tier {devices[0].name!r} is a device, "
                "which the parent goes on rewriting; build the store with share=NAME"
            )
        else:
            reader.view.readers.forget_readers()
            reader.sampler.stop()
            if reader.view.homes is not None:
                reader.view.homes.after_fork()
            reader.view.books.lock = threading.RLock()
            self._inherited = reader
        self._owner = None
        self.reading.after_fork()


def _unshared(policy: Policy) -> Policy:
    """Keep a second store from starting anew the policy object that an open store is using."""
    if all(handle._policy_id != id(policy) for handle in list(_open_handles)):
        return policy
    kind = type(policy)
    if kind.__module__.startswith(f"{policies.__name__}."):
        return copy.copy(policy)  # these make all their state in start()
    logger.warning("two open stores share one %s object, and so its state", kind.__name__)
    return policy


def _after_fork_in_child() -> None:
    locks.close_inherited()
    for handle in list(_open_handles):
        if handle.refusal is None:
            handle._after_fork()
        else:
            handle._owner = handle._follower = None


@atexit.register
def _at_exit() -> None:
    # Stores stay open, since a later exit handler may still save one.
    for handle in list(_open_handles):
        if (holder := handle._owner or handle._follower) is not None:
            holder.leave_name()


os.register_at_fork(after_in_child=_after_fork_in_child)
