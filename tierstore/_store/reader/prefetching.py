"""Reads the rows of coming batches from flash, on a thread of its own."""

import collections
import contextlib

from tierstore._base.errors import TierStoreError
from tierstore._base.sizes import KIB, MIB
from tierstore._store.commands import CommandThread
from tierstore._store.reader.features import Features
from tierstore._store.reader.lookups import Lookups
from tierstore._store.requests import Request

_MOST_WAITING_BYTES = 16 * MIB
_BYTES_A_HINT = 16 * KIB  # which also bounds their number


class Prefetcher:
    """Takes hints in turn. One that finds too many waiting is dropped."""

    def __init__(self) -> None:
        self._is_stopped = False
        self.forget()

    def forget(self) -> None:
        """Have no thread and no hints, as in a forked child."""
        self._thread = CommandThread("prefetch")
        self._waiting_bytes: collections.deque[int] = collections.deque()

    def hint(self, lookups: Lookups, features: Features, request: Request) -> None:
        """Have a request's rows staged soon. The caller may change its arrays meanwhile."""
        size_bytes, waiting = request.ids.nbytes + request.offsets.nbytes, self._waiting_bytes
        if sum(waiting.copy()) + size_bytes + _BYTES_A_HINT > _MOST_WAITING_BYTES:
            return
        copy = request._replace(ids=request.ids.copy(), offsets=request.offsets.copy())

        def stage() -> None:
            waiting.popleft()
            # A lookup will meet the same fault, and raise it to someone.
            with contextlib.suppress(TierStoreError, MemoryError):
                if not self._is_stopped:
                    lookups.stage(features, copy)

        waiting.append(size_bytes + _BYTES_A_HINT)
        self._thread.post(stage)

    def wait(self) -> None:
        """Return when the hints given so far have been carried out."""
        self._thread.call(lambda: None)

    def stop(self) -> None:
        """Drop the hints that wait, and have the thread end."""
        self._is_stopped = True
        self._thread.stop()

    def close(self) -> None:
        """Stop the thread, and wait for it."""
        self.stop()
        self._thread.join()
