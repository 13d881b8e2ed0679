"""The page tables of a store's tables, which are the only truth about where a page is."""

from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import PAGE_TABLE, load_entry, page_table_at
from tierstore._base.errors import StoreClosedError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import address_of, copy_bytes, load_item, prefetch
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, round_up
from tierstore._memory import linux
from tierstore._memory.page_index import ENTRY_MASK, NO_CELL, PageIndex, index_bytes
from tierstore._memory.regions import Region, Regions

Ints = NDArray[np.int64]
NO_FRAME = 0
"""The entry of a page that is not in memory. No frame has this number."""
_NARROW_ENTRIES = 1 << 32
# Entries are read at random, like rows, so they need huge pages as much.
_LARGE_BYTES = HUGE_PAGE_BYTES // 8
_ENTRY_AHEAD, _ROW_AHEAD, _PREFETCHED_BYTES = 16, 8, 512


class PageTables:
    """This process's record of each table, and the arithmetic on entries.

    Parameters
    ----------
    base, arena_offsets
        The address that entries count from, and each arena's distance from it, then the end's.
    """

    region: Region
    size_bytes: int

    def __init__(
        self, shapes: Sequence[TableShape], base: int, arena_offsets: Sequence[int]
    ) -> None:
        self._shapes, self._arena_offsets = shapes, np.array(arena_offsets)
        self.page_offsets = np.cumsum([0, *(shape.pages for shape in shapes)])
        self.entry_offsets = self.page_offsets.copy()
        """Entries are numbered across tables: as their pages are or, in an index, their cells."""
        self.records = np.zeros(len(shapes), PAGE_TABLE)
        self.address = address_of(self.records)
        for name in ("rows", "dim", "row_bytes", "page_shift", "page_bytes"):
            self.records[name] = [getattr(shape, name) for shape in shapes]
        self.records["first_page"], self.records["base"] = self.page_offsets[:-1], base

    def entries(self, table: int, pages: Ints) -> NDArray[Any]:
        """Return a copy of the entries of some of a table's pages."""
        raise NotImplementedError

    def entry_numbers(self, table: int, pages: Ints) -> Ints:
        """Return the numbers of the entries of some of a table's pages, which must have entries."""
        return pages + self.page_offsets[table]

    def tiers_of(self, table: int, pages: Ints) -> NDArray[np.uint8]:
        """Return the tier of some of a table's pages. Those with no frame are in the last."""
        page_bytes, entries = self._shapes[table].page_bytes, self.entries(table, pages)
        tiers = np.zeros(len(entries), np.uint8)
        for offset in self._arena_offsets[1:-1].tolist():
            tiers += entries >= -(-offset // page_bytes)
        tiers[entries == NO_FRAME] = len(self._arena_offsets) - 1
        return tiers

    def by_table(self, pages: Ints) -> Iterator[tuple[int, slice, Ints]]:
        """Cut ascending pages up by table. Yields a table, its part, and its own page numbers."""
        bounds = np.searchsorted(pages, self.page_offsets)
        for table in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[table], bounds[table + 1])
            yield table, own, pages[own] - self.page_offsets[table]

    def locate(self, pages: Ints) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        """Return the table and the tier of ascending pages, which are numbered across tables."""
        tables, tiers = np.empty(len(pages), np.intp), np.empty(len(pages), np.uint8)
        for table, own, numbers in self.by_table(pages):
            tables[own], tiers[own] = table, self.tiers_of(table, numbers)
        return tables, tiers

    def copy_rows(
        self, gate: int, table: int, rows: Ints, addresses: Ints, *, writes: bool = False
    ) -> None:
        """Inside a gate, copy rows to `addresses` or from them. Not for a store over a file."""
        rows = np.ascontiguousarray(rows, np.int64)
        record = self.address + table * PAGE_TABLE.itemsize
        if not _copy_rows(gate, record, address_of(rows), address_of(addresses), len(rows), writes):
            raise StoreClosedError("the store is closed")


class WholePageTables(PageTables):
    """An entry for each page, for a store whose pages are all in memory."""

    def __init__(
        self,
        regions: Regions,
        shapes: Sequence[TableShape],
        base: int,
        arena_offsets: Sequence[int],
    ) -> None:
        super().__init__(shapes, base, arena_offsets)
        self.size_bytes = 0
        for record, shape in zip(self.records, shapes, strict=True):
            entry_bytes = 4 if arena_offsets[-1] // shape.page_bytes < _NARROW_ENTRIES else 8
            # After `IN_ORDER`.
            record["entries"], record["entry_bytes"] = self.size_bytes + entry_bytes, entry_bytes
            self.size_bytes += round_up((1 + shape.pages) * entry_bytes, CACHE_LINE_BYTES)
        is_large = self.size_bytes >= _LARGE_BYTES
        self.region = regions.region(self.size_bytes + CACHE_LINE_BYTES, huge_pages=is_large)
        if regions.is_owner:
            self.region.allocate(huge_pages=is_large)
        self.records["entries"] += self.region.address
        _copy_rows.compile((*[numba.int64] * 5, numba.boolean))

    def entries(self, table: int, pages: Ints) -> NDArray[Any]:
        record = self.records[table]
        entries = self.region.memory.array(np.dtype(f"u{record['entry_bytes']}"))
        return entries[(record["entries"] - self.region.address) // entries.itemsize :][pages]


class IndexedPageTables(PageTables):
    """Entries in a `PageIndex` of up to so many `sets`, for a store over a file.

    The kernel finds no row by these: it takes each to be at its table's `origins` in the file, and
    the file tier asks the index.
    """

    def __init__(
        self,
        regions: Regions,
        shapes: Sequence[TableShape],
        base: int,
        arena_offsets: Sequence[int],
        origins: Sequence[int],
        sets: int,
    ) -> None:
        super().__init__(shapes, base, arena_offsets)
        self.records["origin"], self.records["entry_bytes"] = origins, 8
        most_bytes = index_bytes(len(shapes), sets)
        self._is_large, self.size_bytes = most_bytes >= _LARGE_BYTES, 0
        self.region = regions.region(most_bytes, huge_pages=self._is_large)
        self.index = PageIndex(self.region.memory.array(np.int64), len(shapes), self._resize)
        self.entries(0, np.zeros(0, np.int64))  # compiles

    def entries(self, table: int, pages: Ints) -> NDArray[Any]:
        cells = self.index.find(table, pages)
        return self.index.cells[np.maximum(cells, 0)] & ENTRY_MASK * (cells != NO_CELL)

    def entry_numbers(self, table: int, pages: Ints) -> Ints:
        return self.index.find(table, pages)

    def find_cells(self) -> None:
        """Note where each table's cells are, once the index has been laid out."""
        self.entry_offsets[:] = self.index.cell_offsets
        self.records["entries"] = address_of(self.index.cells) + 8 * self.entry_offsets[:-1]

    def _resize(self, size_bytes: int) -> None:
        size_bytes = round_up(size_bytes, HUGE_PAGE_BYTES if self._is_large else linux.PAGE_BYTES)
        start, supply = self.region.address + min(size_bytes, self.size_bytes), self.region.supply
        if size_bytes > self.size_bytes:
            supply.allocate(start, size_bytes - self.size_bytes, huge_pages=self._is_large)
        elif size_bytes < self.size_bytes:
            supply.release(start, self.size_bytes - size_bytes)
        self.size_bytes = size_bytes


@inline
def prefetch_rows(address: int, size_bytes: int) -> None:
    """Ask for the first lines of a row or a page. The hardware fetches the rest."""
    for line in range(0, min(size_bytes, _PREFETCHED_BYTES), CACHE_LINE_BYTES):
        prefetch(address + line)


@inline
def _row_address(table: Any, row: int) -> int:
    page = row >> table.page_shift
    frame = table.base + load_entry(table.entries, table.entry_bytes, page) * table.page_bytes
    return frame + (row - (page << table.page_shift)) * table.row_bytes


@jit
def _copy_rows(gate: int, record: int, rows: int, addresses: int, count: int, writes: bool) -> bool:
    ticket, table = enter(gate), page_table_at(record, 0)
    if ticket == CLOSED:
        return False
    for at in range(count):
        if at + _ENTRY_AHEAD < count:
            page = load_item(rows, np.int64, at + _ENTRY_AHEAD) >> table.page_shift
            prefetch(table.entries + page * table.entry_bytes)
            ahead = _row_address(table, load_item(rows, np.int64, at + _ROW_AHEAD))
            prefetch_rows(ahead, table.row_bytes)
        row = _row_address(table, load_item(rows, np.int64, at))
        other = load_item(addresses, np.int64, at)
        copy_bytes(row if writes else other, other if writes else row, table.row_bytes)
    leave(ticket)
    return True
