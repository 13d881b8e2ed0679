"""The page tables of a store's tables, which are the only truth about where a page is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import IN_PLACE, PAGE_TABLE
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, round_up
from tierstore._memory.regions import Regions

_NARROW_ENTRIES = 1 << 32


class PageTables:
    """An entry for each page, at first `IN_PLACE`, and this process's record of each table.

    Parameters
    ----------
    sources
        The address of each table's own rows, or zeros if no tier is in place.
    base, arena_offsets
        The address that entries count from, and each arena's distance from it, then the end's.
    """

    def __init__(
        self,
        regions: Regions,
        shapes: Sequence[TableShape],
        sources: Sequence[int],
        base: int,
        arena_offsets: Sequence[int],
    ) -> None:
        self._shapes, self._arena_offsets = shapes, np.array(arena_offsets)
        self.page_offsets = np.cumsum([0, *(shape.pages for shape in shapes)])
        self.records = np.zeros(len(shapes), PAGE_TABLE)
        self.address = address_of(self.records)
        self.size_bytes = 0
        for record, shape, source in zip(self.records, shapes, sources, strict=True):
            for name in ("rows", "dim", "row_bytes", "page_shift", "page_bytes"):
                record[name] = getattr(shape, name)
            entry_bytes = 4 if arena_offsets[-1] // shape.page_bytes < _NARROW_ENTRIES else 8
            record["entries"], record["entry_bytes"] = self.size_bytes, entry_bytes
            record["base"], record["source"] = base, source
            self.size_bytes += round_up(shape.pages * entry_bytes, CACHE_LINE_BYTES)
        self.records["first_page"] = self.page_offsets[:-1]
        # Entries are read at random, like rows, so they need huge pages as much.
        is_large = self.size_bytes >= HUGE_PAGE_BYTES // 8
        self.region = regions.region(self.size_bytes + CACHE_LINE_BYTES, huge_pages=is_large)
        if regions.is_owner:
            self.region.allocate(huge_pages=is_large)
        self.records["entries"] += self.region.address

    def tiers_of(self, table: int, pages: NDArray[np.int64] | slice) -> NDArray[np.uint8]:
        """Return the tier of some of a table's pages. Those in place are in the last."""
        page_bytes = self._shapes[table].page_bytes
        entries = self._entries(table)[pages].copy()  # read once, since pages may be moving
        tiers = np.zeros(len(entries), np.uint8)
        for offset in self._arena_offsets[1:-1].tolist():
            tiers += entries >= -(-offset // page_bytes)
        tiers[entries == IN_PLACE] = len(self._arena_offsets) - 1
        return tiers

    def locate(self, pages: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        """Return the table and the tier of ascending pages, which are numbered across tables."""
        bounds = np.searchsorted(pages, self.page_offsets)
        tiers = np.empty(len(pages), np.uint8)
        for table in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[table], bounds[table + 1])
            tiers[own] = self.tiers_of(table, pages[own] - self.page_offsets[table])
        return np.repeat(np.arange(len(self._shapes)), np.diff(bounds)), tiers

    def row_address(self, table: int, row: int) -> int:
        """Return where a row is now."""
        record = self.records[table]
        page, slot = divmod(row, 1 << int(record["page_shift"]))
        if (entry := int(self._entries(table)[page])) == IN_PLACE:
            return int(record["source"] + row * record["row_bytes"])
        return int(record["base"] + entry * record["page_bytes"] + slot * record["row_bytes"])

    def _entries(self, table: int) -> NDArray[Any]:
        record = self.records[table]
        entries = self.region.memory.array(np.dtype(f"u{record['entry_bytes']}"))
        first = (record["entries"] - self.region.address) // entries.itemsize
        return entries[first : first + self._shapes[table].pages]
