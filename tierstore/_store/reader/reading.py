"""What a process keeps for reading from one generation to the next."""

from collections.abc import Mapping, Sequence
from typing import NoReturn, cast

from tierstore._base.errors import StoreClosedError
from tierstore._store.options import Options
from tierstore._store.reader.prefetching import Prefetcher
from tierstore._store.reader.reader import Reader
from tierstore._store.reader.recording import Recordings
from tierstore._store.reader.threads import ThreadPool, Workers
from tierstore._store.requests import TableInfo
from tierstore._store.segment.view import View
from tierstore._store.tier import Tier


class _NoReader:
    def __getattr__(self, name: str) -> NoReturn:
        raise StoreClosedError("the store is closed")


NO_READER = cast(Reader, _NoReader())
"""Acts as a reader whose gate is closed, so that a lookup needs no check of its own."""


class Reading:
    """The present reader, its threads and its recordings."""

    def __init__(self, options: Options) -> None:
        self.options, self.reader = options, NO_READER
        self.tables: Mapping[str, TableInfo] = {}
        """Those of the last reader, which outlive it."""
        self.tiers: Sequence[Tier] = ()
        self.workers = Workers(options.threads, options.pin)
        self.thread_pool: ThreadPool = self.workers
        self.recordings, self.prefetcher = Recordings(), Prefetcher()

    def new_reader(self, view: View) -> Reader:
        """Return a reader, with all its code compiled. If that fails, the view is closed."""
        try:
            return Reader(view, self.options, self.thread_pool)
        except BaseException:
            view.close()
            raise

    def switch(self, reader: Reader) -> None:
        """Have calls use another reader from now on."""
        self.recordings.follow(reader.lookups, reader.view.shapes)
        self.reader, self.tables, self.tiers = reader, reader.tables, reader.view.manifest.tiers
        reader.lookups.thread_pool = self.thread_pool

    def use_threads(self, thread_pool: ThreadPool) -> None:
        """Share large calls out over other threads than the store's own."""
        self.thread_pool = thread_pool
        if (reader := self.reader) is not NO_READER:
            reader.lookups.thread_pool = thread_pool

    def detach(self) -> None:
        """Have no reader."""
        self.reader = NO_READER
        self.recordings.follow(None, {})

    def after_fork(self) -> None:
        """In a forked child: the threads did not come along."""
        self.workers.forget()
        self.recordings.forget()
        self.prefetcher.forget()
        self.detach()
