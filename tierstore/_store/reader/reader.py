"""Reads one generation of a store. Every process that uses the store has one."""

import contextlib
import time
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._memory.copying import read_rows
from tierstore._store.options import Options
from tierstore._store.reader.features import FeatureCache
from tierstore._store.reader.lookups import Lookups
from tierstore._store.reader.threads import ThreadPool
from tierstore._store.requests import check_table_name
from tierstore._store.segment.sampler import Sampler
from tierstore._store.segment.view import View
from tierstore._store.stats import Stats, collect_stats

# Asking the kernel about huge pages takes milliseconds, and the answer seldom changes.
_HUGE_PAGES_SECONDS = 10


class Reader:
    """Pools, gathers and samples. Once its gate is closed, everything raises `StoreClosedError`."""

    def __init__(self, view: View, options: Options, thread_pool: ThreadPool) -> None:
        self.view, self.tables = view, MappingProxyType(view.manifest.tables)
        self._indices = {name: index for index, name in enumerate(self.tables)}
        self.features = FeatureCache(self.tables)
        slot = view.readers.own
        seed = [options.seed, slot] if slot else options.seed
        self.sampler = Sampler(view.buffers, view.manifest, seed)
        self.lookups = Lookups(self.tables, view, self.sampler, thread_pool, options)
        self.pool, self.pool_bags = self.lookups.pool, self.lookups.pool_bags
        self.gather = self.lookups.gather
        self.hints: Lookups | None = None
        """Stages the rows of a prefetch, if any can be on flash."""
        if (homes := view.homes) is not None:
            self.hints = Lookups(self.tables, view, self.sampler, thread_pool, options)
            self.hints.use_stager(*homes.hint_stager, homes.reader.error)
            self.lookups.use_stager(*homes.stager, homes.reader.error)
        self.has_lost_owner = False
        self._huge_pages: tuple[Any, list[float | None]] = None, []
        if homes is None:
            with contextlib.suppress(StoreClosedError):
                self.packed_rows(next(iter(self.tables)), np.zeros(0, np.int64))  # compiles

    @property
    def is_newest(self) -> bool:
        """Whether it is certain that no other generation has the store's name."""
        return not self.view.readers.is_closed and not self.has_lost_owner

    def index_of(self, name: object) -> int:
        """Return a table's number."""
        return self._indices[check_table_name(name, self._indices)]

    def placement(self, name: str) -> NDArray[np.uint8]:
        """Return the tier of each row of a table."""
        tiers = self.view.page_tables.tiers_of(self.index_of(name), slice(None))
        self.check_open()
        info = self.tables[name]
        return np.repeat(tiers, min(info.page_rows, info.rows))[: info.rows]

    def packed_rows(self, name: str, rows: NDArray[np.int64]) -> Packed:
        """Return a copy of stored rows, whose numbers must be in range."""
        view, table = self.view, self.index_of(name)
        if view.homes is not None:  # which have every row, as it is now
            return view.homes.read_rows(table, rows)
        packed = np.empty((len(rows), view.shapes[name].row_bytes), np.uint8)
        arguments = view.readers.address, view.page_tables.address, table, rows, address_of(packed)
        if not read_rows(*arguments):
            raise StoreClosedError("the store is closed")
        return packed

    def packed_range(self, name: str, start: int, stop: int) -> Packed:
        """Return a copy of the stored rows ``start:stop``."""
        table = self.index_of(name)
        start, stop, _ = slice(start, stop).indices(self.view.shapes[name].rows)
        if self.view.homes is not None:
            return self.view.homes.read_range(table, start, max(start, stop))
        return self.packed_rows(name, np.arange(start, stop))

    def stats(self) -> Stats:
        """Return the counters of all processes."""
        key = self.view.books["committed_bytes"].tolist(), time.monotonic() // _HUGE_PAGES_SECONDS
        if self._huge_pages[0] != key:
            self._huge_pages = key, self.view.huge_page_shares()
        return collect_stats(self.view, self.sampler, self._huge_pages[1], self.check_open)

    def check_open(self) -> None:
        """Raise if what was just read from the segment may already have been given back."""
        if self.view.readers.is_closed:
            raise StoreClosedError("the store is closed")

    def close(self) -> None:
        """Wait for running lookups, and let go of the segment."""
        self.view.close()
        self.lookups.results.close()
