"""Which generation a sharded store serves, and how the next takes its place under running calls."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from tierstore._base.errors import StoreClosedError
from tierstore._shards.fleet import ShardUnavailableError, Transport
from tierstore._shards.generation import Generation, RetiredError

_T = TypeVar("_T")


class Serving:
    """Hands each call the present generation. A call that finds that retired asks again."""

    def __init__(self, transport: Transport, first: Generation, seconds: float | None) -> None:
        self.transport, self.generation, self._timeout_seconds = transport, first, seconds
        self.reloads, self._closed, self._pid = 0, False, os.getpid()
        self._writing, self._is_serving = threading.Lock(), threading.Event()
        self._is_serving.set()

    @property
    def reader(self) -> Generation:
        """The generation for a new call, which waits out a reload that is not atomic."""
        self.check_open()
        if not self._is_serving.wait(self._timeout_seconds):
            raise ShardUnavailableError(
                f"the shards were still reloading after {self._timeout_seconds:g} s"
            )
        return self.generation

    def read(self, question: Callable[[Generation], _T]) -> _T:
        """Return what one generation answers."""
        while True:
            generation = self.reader
            try:
                with generation.in_use():
                    return question(generation)
            except RetiredError:
                continue

    def write(self, change: Callable[[Generation], None]) -> None:
        """Change the present generation, after any other change or reload has ended."""
        self.check_open()
        with self._writing:
            change(self.reader)

    def replace(self, prepare: Callable[[], Generation], *, atomic: bool) -> None:
        """Load another generation and serve that. If this fails, the present one stays."""

        def change(old: Generation) -> None:
            new = prepare()
            try:
                if not atomic:
                    new.fleet.check()
                    self._is_serving.clear()
                    old.retire()
                    new.fleet.drop_others()
                new.fleet.load(is_first=False)
                self.generation, self.reloads = new, self.reloads + 1
                old.retire()
                old.fleet.close()
            finally:
                self.generation.reinstate()  # shards that have dropped it load it when asked
                self._is_serving.set()
                self.generation.fleet.drop_others()

        self.write(change)

    def check_open(self) -> None:
        """Raise if the shards can no longer be reached from this process."""
        if self._closed:
            raise StoreClosedError("the store is closed")
        if os.getpid() != self._pid:  # the connections' threads did not survive the fork
            raise StoreClosedError(
                "a sharded store serves only the process that opened it, not a forked child: "
                "share it by threads"
            )

    def close(self) -> None:
        """End the shards. Safe to repeat."""
        self._closed = True
        if os.getpid() == self._pid:  # a forked child must not end its parent's shards
            self.transport.close()
            self.generation.fleet.close()
