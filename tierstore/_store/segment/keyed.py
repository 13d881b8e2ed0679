"""What makes a table keyed, and the key indexes of a segment."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidValueError, UnknownKeyError
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, round_up
from tierstore._kernels.records import KEYED
from tierstore._keys.buckets import MOST_ROWS, NO_ROW, index_bytes
from tierstore._keys.given import given_key, key_vector
from tierstore._keys.index import KeyIndex, key_count
from tierstore._keys.probe import find_rows
from tierstore._memory.memory import TieredMemory
from tierstore._memory.segment import Segment
from tierstore._store.requests import TableInfo

KeysAndRows = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True, eq=False)
class Keys:
    """The keys that a table begins with."""

    read: Callable[[int, int], KeysAndRows]
    """Returns the keys that the rows ``start:stop`` have, and their rows, which ascend."""
    max_rows: int
    missing: str
    """With ``"row"``, the table has one more row, after `max_rows`, which stands in."""

    @classmethod
    def listed(
        cls, keys: NDArray[np.int64], rows: NDArray[np.int64] | None, max_rows: int, missing: str
    ) -> Self:
        """Take keys that are in memory. With no `rows`, key ``i`` has row ``i``."""

        def read(start: int, stop: int) -> KeysAndRows:
            if rows is None:
                return keys[start:stop], np.arange(start, min(stop, len(keys)))
            own = slice(*np.searchsorted(rows, [start, stop]))
            return keys[own], rows[own]

        return cls(read, max_rows, missing)

    @property
    def table_rows(self) -> int:
        """The rows that the table needs."""
        return self.max_rows + (self.missing == "row")

    def read_all(self) -> KeysAndRows:
        """Return every key, and its row."""
        return self.read(0, self.max_rows)


def check_keys(given: object, rows: int, max_rows: object, missing: str) -> Keys:
    """Return the keys of a table that has so many rows now."""
    keys = key_vector("keys", given)
    if len(keys) != rows:
        raise InvalidValueError(f"{rows} rows need as many keys, not {len(keys)}")
    ordered = np.sort(keys)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        first, second = np.flatnonzero(keys == repeated[0])[:2]
        raise InvalidValueError(
            f"the key {given_key(given, second)} is repeated, at positions {first} and {second}"
        )
    most = rows if max_rows is None else check_int("max_rows", max_rows, rows, MOST_ROWS - 1)
    return Keys.listed(keys, None, most, missing)


def unknown_key(name: str, given: object, position: int) -> UnknownKeyError:
    """Return the error for the key at a flat position of what the caller gave."""
    return UnknownKeyError(
        f"table {name!r} has no key {given_key(given, position)}, which is at position {position}"
    )


class KeyRegion:
    """The indexes of a segment's keyed tables, and this process's ``KEYED`` records."""

    def __init__(self, segment: Segment, tables: Mapping[str, TableInfo]) -> None:
        self._tables = tables
        self._spans: dict[str, slice] = {}
        self.size_bytes = 0
        for name, info in tables.items():
            if info.max_rows is not None:
                end = self.size_bytes + round_up(index_bytes(info.max_rows), CACHE_LINE_BYTES)
                self._spans[name], self.size_bytes = slice(self.size_bytes, end), end
        is_large = self.size_bytes >= HUGE_PAGE_BYTES // 8  # a probe mostly waits for the TLB
        self.region = segment.region(self.size_bytes, huge_pages=is_large)
        if segment.is_owner and self.size_bytes:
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
