"""What one shard holds of a save: which rows, with which keys and heat, and how they are read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB
from tierstore._engine.heat import Heat, TableHeat
from tierstore._partitions.bags import Ints
from tierstore._partitions.partition import KeyPartition, TablePartition
from tierstore._store.keyed import Keys
from tierstore._store.saving import SavedStore
from tierstore._store.table import Table

READ_BYTES = 4 * MIB
_STEP_ROWS = 1 << 20


class Share:
    """A shard's rows of one saved table.

    Of a keyed table it has the rows of its keys, then free rows, then any row that stands in. A
    shard that has a whole keyed table keeps the rows where they are, so it can serve them in place.
    """

    def __init__(self, table: Table, cut: TablePartition | KeyPartition, part: int) -> None:
        self.saved_table, self._cut, self._part = table, cut, part
        rows, info = int(cut.part_rows[part]), self.saved_table._info
        self._keys: Keys | None = None
        self._key_rows: Ints | None = None
        if isinstance(cut, KeyPartition):
            # The caller raises for an unknown key, since it knows where that was in the batch.
            missing = "row" if info.missing == "row" and part in cut.holders else "skip"
            keys, key_rows = _own_keys(table, cut, part)
            if rows and not cut.is_shared:
                self._keys = Keys.listed(keys, key_rows, rows, missing)
            else:
                self._keys = Keys.listed(keys, None, max(rows, len(keys)), missing)
                self._key_rows = key_rows
            rows = self._keys.table_rows
        self.shape = replace(self.saved_table.shape, rows=rows)

    def saved_rows(self, start: int, stop: int) -> Ints:
        """Return which saved rows are the shard's `start` to `stop`, with -1 for a free row."""
        if isinstance(self._cut, TablePartition):
            return self._cut.rows_of(self._part, start, stop)
        if self._keys is None or self._key_rows is None:
            return np.arange(start, stop)
        rows, own = np.full(stop - start, -1), self._key_rows[start:stop]
        rows[: len(own)] = own
        if stop > self._keys.max_rows:
            rows[-1] = self.saved_table.shape.rows - 1
        return rows

    def table(self, read: Callable[[int, int], Packed]) -> Table:
        """Return the shard's table. Padding ids never reach a shard, so it has none."""
        # A tier in place is allowed only where a shard has all of a table's rows or none.
        parts = self.saved_table._source.parts if self.shape == self.saved_table.shape else None
        return Table._from_reader(self.shape, read, source=parts, keys=self._keys)


class Window(NamedTuple):
    """A range of a saved table's rows."""

    table: int
    start: int
    stop: int


def holders(table: Table, window: Window, cut: TablePartition | KeyPartition) -> tuple[Ints, Ints]:
    """Return the rows of a window that are in use, and the part that holds each."""
    if table._keys is None:
        ids = rows = np.arange(window.start, window.stop)
    else:
        ids, rows = table._keys.read(window.start, window.stop)
    return rows, cut.locate(ids)[0]


def heat_of(saved: SavedStore, shares: Mapping[str, Share]) -> Heat | None:
    """Return the heat of a shard's pages: each row brings its share of its saved page's."""
    if (saved_heat := saved.heat) is None:
        return None
    heat = {}
    for name, share in shares.items():
        shape, pieces = share.shape, [np.empty(0)]
        by_page = saved_heat[name].by_page(share.saved_table.shape.pages)
        for start, stop in ranges(0, shape.rows, max(_STEP_ROWS, shape.page_rows)):
            rows, by_row = share.saved_rows(start, stop), np.zeros(stop - start)
            by_row[rows >= 0] = by_page[rows[rows >= 0] >> shape.page_shift]
            firsts = np.arange(0, len(by_row), shape.page_rows)
            pieces.append(np.add.reduceat(by_row, firsts) / np.diff(firsts, append=len(by_row)))
        heat[name] = TableHeat.of(shape.page_rows, np.concatenate(pieces).astype(np.float32))
    return heat


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range into pieces of `step`."""
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def in_order(rows: Ints) -> Ints:
    """Return the places in `rows` of those that are not free, in the order of the save."""
    return np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]


def pick(read: Callable[[int, int], Any], items: Ints, places: Ints, out: np.ndarray) -> None:
    """Set ``out[place]`` to item ``items[place]``, for `places` in the order of their items."""
    wanted, step, done = items[places], max(READ_BYTES // max(out[:1].nbytes, 1), 1), 0
    while done < len(wanted):
        first = int(wanted[done])
        end = int(np.searchsorted(wanted, first + step))
        out[places[done:end]] = read(first, int(wanted[end - 1]) + 1)[wanted[done:end] - first]
        done = end


def _own_keys(table: Table, cut: KeyPartition, part: int) -> tuple[Ints, Ints]:
    """Return a part's keys and their saved rows, without ever holding all the table's."""
    pieces = [np.empty((2, 0), np.int64)]
    assert table._keys is not None
    table_rows = table._keys.max_rows if cut.part_rows[part] else 0
    for start, stop in ranges(0, table_rows, _STEP_ROWS):
        keys, rows = table._keys.read(start, stop)
        is_own = cut.locate(keys)[0] == part
        pieces.append(np.stack([keys[is_own], rows[is_own]]))
    keys, rows = np.hstack(pieces)
    return keys, rows
