"""What a transfer of pages waits for: readers that may use old frames, and reads from a file."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore._memory.arena import Frames
from tierstore._memory.copying import Retired, Transfer, free_retired
from tierstore._memory.page_table import PageTables
from tierstore._memory.slots import Slots

# A lookup in another process has usually ended by then. If not, the writer goes on without it.
_PATIENCE_SECONDS = 0.05
ReadPages = Callable[[NDArray[np.int64], NDArray[np.int64]], tuple[NDArray[np.int64], object]]
"""Takes tables and their pages, ascending. Returns the pages' addresses, and what owns those."""

_BATCH_BYTES, _BATCH_PAGES = 2 * MIB, 1 << 13


class RetiredFrames:
    """Holds retired frames until the readers that began before have left, and then frees them."""

    def __init__(self, frames: Frames, slots: Slots) -> None:
        self._frames, self._slots = frames, slots
        self._list = Retired(np.empty((0, 2), np.int64), np.zeros(1, np.int64))
        self._mark, self._covered, self._marked_at = 0, 0, 0.0

    def __len__(self) -> int:
        return int(self._list.length[0])

    def with_room(self, count: int) -> Retired:
        """Return the list, which so many more frames can be added to."""
        if (needed := len(self) + count) > len(self._list.frames):
            frames = np.empty((needed + len(self), 2), np.int64)
            frames[: len(self)] = self._list.frames[: len(self)]
            self._list = Retired(frames, self._list.length)
        return self._list

    def reclaim(self, patience_seconds: float = _PATIENCE_SECONDS) -> bool:
        """Free what can be freed, and return whether that was all.

        The patience counts from when the oldest frame began to wait, so a process that is stopped
        in a lookup is waited for once.
        """
        while len(self):
            if not self._covered:
                self._mark, self._marked_at = self._slots.grace(), time.monotonic()
                self._covered = len(self)
            seconds = self._marked_at + patience_seconds - time.monotonic()
            if not self._slots.wait(self._mark, seconds):
                return False
            covered, self._covered = self._covered, 0
            free_retired(self._frames, self._list, covered)
        return True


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
