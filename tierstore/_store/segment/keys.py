"""The key indexes of a segment."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, round_up
from tierstore._kernels.records import KEYED
from tierstore._keys.buckets import NO_ROW, index_bytes, list_keys
from tierstore._keys.index import KeyIndex, key_count
from tierstore._keys.probe import find_rows
from tierstore._memory.memory import TieredMemory
from tierstore._memory.regions import Regions
from tierstore._store.keyed import Keys
from tierstore._store.requests import TableInfo


class KeyRegion:
    """The indexes of a segment's keyed tables, and this process's ``KEYED`` records."""

    def __init__(self, regions: Regions, tables: Mapping[str, TableInfo]) -> None:
        self._tables = tables
        self._spans: dict[str, slice] = {}
        self.size_bytes = 0
        for name, info in tables.items():
            if info.max_rows is not None:
                end = self.size_bytes + round_up(index_bytes(info.max_rows), CACHE_LINE_BYTES)
                self._spans[name], self.size_bytes = slice(self.size_bytes, end), end
        is_large = self.size_bytes >= HUGE_PAGE_BYTES // 8  # a probe mostly waits for the TLB
        self.region = regions.region(self.size_bytes, huge_pages=is_large)
        if regions.is_owner and self.size_bytes:
            self.region.allocate(huge_pages=is_large)
        self.records = np.zeros(len(tables), KEYED)
        for record, (name, info) in zip(self.records, tables.items(), strict=True):
            if name in self._spans:
                record["index"] = self.region.address + self._spans[name].start
                record["stand_in"] = info.rows if info.missing == "row" else NO_ROW
                record["raises"] = info.missing == "raise"

    def count(self, name: str) -> int | None:
        """Return how many keys a table has, or None if it is not keyed."""
        return key_count(self._memory(name)) if name in self._spans else None

    def find(self, name: str, keys: NDArray[Any]) -> NDArray[np.int64]:
        """Return the rows that keys have now, or `NO_ROW`."""
        memory = self._memory(name)  # which keeps the addresses valid
        return find_rows(address_of(memory), keys)

    def listed(self) -> dict[str, Keys]:
        """Return the keys of each keyed table, which nothing may be changing."""
        return {
            name: Keys.listed(*list_keys(self._memory(name)), info.rows, str(info.missing))
            for name, info in self._tables.items()
            if name in self._spans
        }

    def new_index(self, name: str, keys: Keys, memory: TieredMemory) -> KeyIndex:
        """Fill a table's index, and return the writer's side of it."""
        # Not the store's seed, which is public: who knows it could choose keys that collide.
        seed = int.from_bytes(os.urandom(8))
        index = KeyIndex(
            name,
            self._memory(name),
            keys.max_rows,
            seed=seed,
            wait_for_readers=memory.wait_for_readers,
            readers_have_left=memory.readers_have_left,
        )
        index.build(*keys.read_all())
        return index

    def _memory(self, name: str) -> NDArray[np.uint8]:
        return self.region.memory.array(np.uint8)[self._spans[name]]
