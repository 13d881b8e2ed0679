"""How large slabs and arenas are.

A slab is a run of memory, usually one huge page, cut into frames of one size. Tables with one page
size share a *size class*, and an empty slab can be given to any class, so capacity flows between
tables.

A large tier splits its classes into *groups* of tables, and a slab holds one group's pages. Moves
would otherwise scatter each table over the whole tier, and reading it would miss the TLB far more.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.shapes import TableShape
from tierstore._base.sizes import KIB, MIB, ceil_div, next_power_of_two

# A slab wastes under two frames at its ends, so this many keep the waste under 0.8%.
_LEAST_FRAMES_A_SLAB = 256
WAVE_BYTES = 16 * MIB
"""What is copied between two waits for readers. A large tier keeps as much in spare slabs."""
# A small tier keeps this share instead, and swaps in smaller waves.
_SPARE_SHARE = 1 / 32
# The one tier over a file needs few, since a page that leaves it needs no frame elsewhere.
_FILE_SPARE_BYTES = 2 * MIB
# Each group costs a partly filled slab. They may take as much as the spare ones, or this share.
_GROUPS_SHARE = 1 / 1024
_USUAL_SLAB_BYTES = 2 * MIB
# Each size class costs every tier a partly filled slab. Past this much, slabs are made smaller.
_PARTLY_FILLED_BYTES = 32 * MIB
_SMALLEST_SLAB_BYTES = 64 * KIB  # the largest page of any CPU that Linux runs on


class Geometry:
    """Slab arithmetic for some tables. The arenas of all `tiers` in memory share one slab size."""

    def __init__(
        self,
        shapes: Sequence[TableShape],
        tiers: int = 1,
        is_over_file: bool = False,
        alignment_bytes: int = _USUAL_SLAB_BYTES,
    ) -> None:
        self._spare_bytes = _FILE_SPARE_BYTES if is_over_file and tiers == 1 else WAVE_BYTES
        page_bytes = np.array([shape.page_bytes for shape in shapes], np.int64)
        self.class_bytes, self.table_class = np.unique(page_bytes, return_inverse=True)
        self._table_pages = np.array([shape.pages for shape in shapes], np.int64)
        class_pages = self.by_class(self._table_pages)
        largest, total = int(page_bytes.max()), int(page_bytes @ self._table_pages)
        # With very large pages, spare slabs would cost a small store more than the waste does.
        wanted = max(4 * largest, min(_LEAST_FRAMES_A_SLAB * largest, total // 256))
        slab_bytes = max(min(alignment_bytes, _USUAL_SLAB_BYTES), next_power_of_two(wanted))
        self.slab_bytes = self._shrunk(slab_bytes, class_pages, tiers)
        # Frames start at multiples of their size, which can cost a slab its first few bytes.
        fitting = self.slab_bytes // self.class_bytes - (self.slab_bytes % self.class_bytes != 0)
        self.class_frames: NDArray[np.int64] = np.clip(class_pages, 1, fitting)
        self._all_slabs = float((class_pages / self.class_frames).sum())
        fills_slabs = class_pages > fitting
        self._small_classes = int((~fills_slabs).sum())
        useful = (fitting * self.class_bytes)[fills_slabs]
        self._useful_bytes = int(useful.min(initial=self.slab_bytes))

    def by_class(self, table_pages: NDArray[np.int64]) -> NDArray[np.int64]:
        """Add page counts up by size class."""
        totals = np.bincount(self.table_class, table_pages, len(self.class_bytes))
        return totals.astype(np.int64)

    def groups(self, capacity_bytes: int) -> NDArray[np.int64]:
        """Return each table's group in a tier: a run of one class's tables, numbered from 0."""
        order = np.argsort(self.table_class, kind="stable")
        sizes = (self._table_pages * self.class_bytes[self.table_class])[order]
        runs = 1 + self._most_splits(self._most_filled(capacity_bytes))
        # A table belongs to the run that its middle falls in.
        run = ((sizes.cumsum() - sizes / 2) * runs / (sizes.sum() + 1)).astype(np.int64)
        keys = np.empty_like(run)
        keys[order] = self.table_class[order] + run
        return np.unique(keys, return_inverse=True)[1]

    def slabs_for(self, table_pages: NDArray[np.int64], group_count: int) -> int:
        """Return the slabs that a tier needs to hold so many pages of each table, and to swap."""
        if not table_pages.any():
            return 0
        filled = math.ceil(float((self.by_class(table_pages) / self.class_frames).sum()))
        return filled + group_count + self._spare(filled)

    def arena_slabs(self, capacity_bytes: int) -> int:
        """Return a bound on `slabs_for` over all the pages that a capacity can hold."""
        if capacity_bytes < self.class_bytes[0]:
            return 0
        filled = self._most_filled(capacity_bytes)
        return filled + self._most_extra(filled)

    def capacity_within(self, arena_bytes: int) -> int | None:
        """Return the largest capacity whose arena fits, or None if every page would."""
        slabs = arena_bytes // self.slab_bytes
        slabs -= self._most_extra(slabs)
        if slabs >= self._all_slabs:
            return None
        return max(slabs - self._small_classes, 0) * self._useful_bytes

    def _shrunk(self, slab_bytes: int, class_pages: NDArray[np.int64], tiers: int) -> int:
        """Halve a slab while the partly filled ones cost much, and more than the waste would."""

        def partly_filled(size: int) -> int:
            return 2 * tiers * len(self.class_bytes) * size  # see `slabs_for`

        def cost(size: int) -> float:
            frames = size // self.class_bytes - (size % self.class_bytes != 0)
            return partly_filled(size) + float(class_pages @ (size / frames))

        least = max(_SMALLEST_SLAB_BYTES, 2 * int(self.class_bytes[-1]))
        while (
            slab_bytes // 2 >= least
            and partly_filled(slab_bytes) > _PARTLY_FILLED_BYTES
            and cost(slab_bytes // 2) < cost(slab_bytes)
        ):
            slab_bytes //= 2
        return slab_bytes

    def _most_filled(self, capacity_bytes: int) -> int:
        filled = ceil_div(capacity_bytes, self._useful_bytes) + self._small_classes
        return min(filled, math.ceil(self._all_slabs))

    def _most_extra(self, slabs: int) -> int:
        """Return a bound on the partly filled and the spare slabs beside so many full ones."""
        return len(self.class_bytes) + self._most_splits(slabs) + self._spare(slabs)

    def _most_splits(self, slabs: int) -> int:
        """Return how many more groups than classes a tier of so many slabs may have."""
        afforded = max(self._spare_share(slabs), int(slabs * _GROUPS_SHARE))
        return min(afforded, len(self.table_class) - len(self.class_bytes))

    def _spare(self, slabs: int) -> int:
        return max(self._spare_share(slabs), 1)

    def _spare_share(self, slabs: int) -> int:
        return min(self._spare_bytes // self.slab_bytes, int(slabs * _SPARE_SHARE))
