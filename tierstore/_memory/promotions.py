"""Fetches the pages that a transfer takes out of a file, a bounded batch ahead of the waves."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore._memory.copying import Transfer
from tierstore._memory.page_table import PageTables

ReadPages = Callable[[NDArray[np.int64], NDArray[np.int64]], tuple[NDArray[np.int64], object]]
"""Takes tables and their pages, ascending. Returns the pages' addresses, and what owns those."""

_BATCH_BYTES, _BATCH_PAGES = 2 * MIB, 1 << 13


class Promotions:
    """Fills in ``transfer.sources``. A wave stops at the first page in the file that has none."""

    def __init__(
        self,
        transfer: Transfer,
        pages: NDArray[np.int64],
        page_tables: PageTables,
        read_pages: ReadPages,
    ) -> None:
        self._transfer, self._pages = transfer, pages
        self._page_tables, self._read_pages = page_tables, read_pages
        self._fetched_to = transfer.cursors.copy()
        self._copies: dict[int, object] = {}
        self.fetch()  # so a fault in the first batch, often the only one, comes before any move

    def fetch(self) -> bool:
        """Fetch the next batch of each tier that has used up its last. Returns whether any had."""
        before = self._fetched_to.sum()
        transfer, tables, last = self._transfer, self._page_tables, len(self._fetched_to) - 1
        for tier in range(last):
            start = transfer.cursors[tier]
            if start < self._fetched_to[tier] or start == transfer.ends[tier]:
                continue
            self._copies[tier] = None
            pages = self._pages[start : min(start + _BATCH_PAGES, transfer.ends[tier])]
            numbers, tiers = tables.locate(pages)
            sizes = np.cumsum(tables.records["page_bytes"][numbers] * (tiers == last))
            count = max(int(np.searchsorted(sizes, _BATCH_BYTES, side="right")), 1)
            if len(wanted := np.flatnonzero(tiers[:count] == last)):
                own_pages = pages[wanted] - tables.page_offsets[numbers[wanted]]
                addresses, self._copies[tier] = self._read_pages(numbers[wanted], own_pages)
                transfer.sources[start + wanted] = addresses
            self._fetched_to[tier] = start + count
        return bool(self._fetched_to.sum() > before)
