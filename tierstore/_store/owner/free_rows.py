"""Writes rows that no key has yet. No reader can see those, so their pages need no new frames."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import load_entry, page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import copy_bytes, prefetch
from tierstore._base.sizes import CACHE_LINE_BYTES

_ENTRY_AHEAD, _ROW_AHEAD, _PREFETCHED_BYTES = 16, 8, 512


@inline
def _row_address(page_tables: int, table_index: int, row: int) -> int:
    table = page_table_at(page_tables, table_index)
    page = row >> table.page_shift
    frame = table.base + load_entry(table.entries, table.entry_bytes, page) * table.page_bytes
    return frame + (row - (page << table.page_shift)) * table.row_bytes


@jit
def write_free_rows(
    page_tables: int, table_index: int, rows: NDArray[np.int64], places: NDArray[np.int64], new: int
) -> None:
    """Copy, in order, row ``place`` at the address `new` to the table's row ``rows[place]``.

    Every page must have a frame, and this must run on the thread that moves pages.
    """
    table, last = page_table_at(page_tables, table_index), len(places) - 1
    for at, place in enumerate(places):
        page = rows[places[min(at + _ENTRY_AHEAD, last)]] >> table.page_shift
        prefetch(table.entries + page * table.entry_bytes)
        ahead = _row_address(page_tables, table_index, rows[places[min(at + _ROW_AHEAD, last)]])
        for line in range(0, min(table.row_bytes, _PREFETCHED_BYTES), CACHE_LINE_BYTES):
            prefetch(ahead + line)
        target = _row_address(page_tables, table_index, rows[place])
        copy_bytes(target, new + place * table.row_bytes, table.row_bytes)
