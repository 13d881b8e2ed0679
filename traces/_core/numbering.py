"""Giving each id its row, and counting the rows that a trace touches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.sizes import next_power_of_two
from tierstore.traces._core.blocks import Bags, Block, Ints, count_lookups
from tierstore.traces._core.declarations import Declaration
from tierstore.traces._core.ids import mix
from tierstore.traces._core.names import listing
from tierstore.traces._core.trace import Trace, TraceTable

_MAX_BITMAP_ROWS = 1 << 32
_LOWER_BOUNDS = (
    "Sizes are lower bounds: a trace shows only the rows that it touched, and the true row count "
    "of {} is not declared (see --tables)."
)


class Numbering:
    """Sees a trace once, in order, and then knows its tables.

    A table of declared size arrives as row numbers. Any other arrives as keys, which `add`
    numbers as first seen and `to_rows` then shuffles: left in that order, the hot rows would lie
    side by side and flatter every page size.
    """

    def __init__(self, feature_tables: Sequence[Declaration]) -> None:
        index_of = {table: index for index, table in enumerate(dict.fromkeys(feature_tables))}
        self.features = tuple(index_of[table] for table in feature_tables)
        self.samples = self.lookups = 0
        self._tables = list(index_of)
        self._seen = [
            KeyIndex() if t.rows is None or t.rows > _MAX_BITMAP_ROWS else RowSet(t.rows)
            for t in self._tables
        ]
        self._readers: list[list[int]] = [[] for _ in self._tables]
        for feature, table in enumerate(self.features):
            self._readers[table].append(feature)
        self._shuffles: dict[int, Ints] = {}

    def add(self, block: Block) -> Block:
        """Count `block`, and return it with each key replaced by its number."""
        self.samples += block[0].samples
        self.lookups += count_lookups(block)
        numbered = list(block)
        for table, seen, features in zip(self._tables, self._seen, self._readers, strict=True):
            if isinstance(seen, RowSet) or table.rows is not None:
                for feature in features:
                    seen.add(block[feature].ids)
            else:
                numbers = _number(seen, [block[feature] for feature in features])
                for feature, ids in zip(features, numbers, strict=True):
                    numbered[feature] = Bags(block[feature].offsets, ids)
        return numbered

    def finish(self, seed: int = 0, *, warnings: Iterable[str], **fields: Any) -> Trace:
        """Choose the rows, and return the trace, which has these other `fields`."""
        tables = []
        for index, (table, seen) in enumerate(zip(self._tables, self._seen, strict=True)):
            if (rows := table.rows) is None:
                rows = seen.count
                self._shuffles[index] = np.random.default_rng([seed, index]).permutation(rows)
            shape = rows, table.dim, table.dtype, table.page_rows
            declared = table.rows is not None and not table.lower_bound
            tables.append(TraceTable(table.name, *shape, declared, seen.count))
        if unsized := listing([table.name for table in tables if not table.declared], 3):
            warnings = *warnings, _LOWER_BOUNDS.format(unsized)
        self._seen = []
        fields |= {"samples": self.samples, "lookups": self.lookups, "warnings": tuple(warnings)}
        return Trace(tables=tuple(tables), features=self.features, **fields)

    def to_rows(self, block: Block) -> Block:
        """Return a block that `add` returned, with row numbers throughout."""
        return [
            Bags(bags.offsets, self._shuffles[table][bags.ids]) if table in self._shuffles else bags
            for bags, table in zip(block, self.features, strict=True)
        ]


class KeyIndex:
    """Numbers 64-bit keys from 0, in the order in which they are first seen."""

    _STEP = 1 << 16
    """Keys added between checks for room, so that the table's size follows the distinct keys."""

    def __init__(self) -> None:
        self._slots = np.zeros((0, 2), np.int64)  # a key, and its number plus one
        self.count = 0

    def add(self, keys: Ints) -> Ints:
        """Return the number of each key."""
        numbers = keys.astype(np.int64)
        for part in np.split(numbers, range(self._STEP, len(keys), self._STEP)):
            if (least := (self.count + len(part)) * 3 // 2 + 1) > len(self._slots):
                used = self._slots[self._slots[:, 1] > 0]
                known = np.empty(self.count, np.int64)
                known[used[:, 1] - 1] = used[:, 0]
                self._slots = np.zeros((next_power_of_two(least), 2), np.int64)
                _number_in_place(self._slots, 0, known)
            self.count = _number_in_place(self._slots, self.count, part)
        return numbers


class RowSet:
    """Counts the distinct rows of a table of known size, in one bit a row."""

    def __init__(self, rows: int) -> None:
        self._bits = np.zeros(rows // 8 + 1, np.uint8)
        self.count = 0

    def add(self, rows: Ints) -> None:
        """Note `rows`, which the caller has checked against the table's size."""
        self.count += _mark_rows(self._bits, np.require(rows, np.int64, ["C", "W"]))


def _number(index: KeyIndex, features: list[Bags]) -> list[Ints]:
    if len(features) == 1:
        return [index.add(features[0].ids)]
    # Sample by sample, or the numbers would depend on where the blocks happen to be cut.
    samples = np.concatenate([np.arange(bags.samples).repeat(bags.lengths) for bags in features])
    keys, order = np.concatenate([bags.ids for bags in features]), samples.argsort(kind="stable")
    keys[order] = index.add(keys[order])
    return np.split(keys, np.cumsum([len(bags.ids) for bags in features])[:-1])


@jit
def _number_in_place(slots: Ints, count: int, keys: Ints) -> int:
    mask = len(slots) - 1
    for position in range(len(keys)):
        key = keys[position]
        slot = np.int64(mix(0, key)) & mask
        while slots[slot, 1] != 0 and slots[slot, 0] != key:
            slot = (slot + 1) & mask
        if slots[slot, 1] == 0:
            count += 1
            slots[slot, 0], slots[slot, 1] = key, count
        keys[position] = slots[slot, 1] - 1
    return count


@jit
def _mark_rows(bits: NDArray[np.uint8], rows: Ints) -> int:
    new = 0
    for row in rows:
        byte = bits[row >> 3]
        new += 1 - ((byte >> (row & 7)) & 1)
        bits[row >> 3] = byte | (1 << (row & 7))
    return new
