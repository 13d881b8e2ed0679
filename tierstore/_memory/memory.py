"""A store's memory: its arenas and page tables, and every change that is made to them."""

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.readers import Readers
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, round_up
from tierstore._memory import linux
from tierstore._memory.arena import Arena
from tierstore._memory.backing import Backing
from tierstore._memory.copying import Patches, Transfer, load_pages, read_rows, run_wave
from tierstore._memory.frames import NONE, Frames, list_pages
from tierstore._memory.geometry import WAVE_BYTES, Geometry
from tierstore._memory.page_table import PageTables

_NOTHING = np.zeros(0, np.int64)
_NO_PATCHES = Patches(_NOTHING, _NOTHING, _NOTHING)
_WAVE_PAGES = 1 << 16
# Compacting may copy as much as a whole wave does, so a few short waves are put up with first.
_SHORT_WAVE_BYTES, _MOST_SHORT_WAVES = WAVE_BYTES // 4, 4
# Linux reads no more for one request than the device's readahead, which is this by default.
_READAHEAD_BYTES = 128 << 10
# A tier that shrank is compacted once it holds this much more memory than its pages need.
_SLACK = 1.005


class TieredMemory:
    """Holds each page in one frame of one arena, or in place. Callers hold the writer lock.

    `backings` has one for each tier, except an in-place last tier. `sources` has the address of
    each table's own rows, or zeros if there is no such tier.
    """

    def __init__(
        self,
        shapes: Sequence[TableShape],
        geometry: Geometry,
        backings: Sequence[Backing],
        capacity_bytes: Sequence[int],
        sources: Sequence[int],
    ) -> None:
        self._shapes, self._geometry = shapes, geometry
        self._tier_count = len(capacity_bytes)
        self.has_in_place_tier = len(backings) < self._tier_count
        self._in_place_tier = len(backings) if self.has_in_place_tier else NONE
        self.readers = Readers()
        slab_bytes = geometry.slab_bytes
        # Slab 0 is left out, so that no frame's entry is IN_PLACE.
        sizes = (geometry.arena_slabs(capacity) for capacity in capacity_bytes[: len(backings)])
        bounds = list(itertools.accumulate(sizes, initial=1))
        span_bytes = bounds[-1] * slab_bytes
        with contextlib.ExitStack() as stack:
            self.reservation = linux.reserve(
                span_bytes, alignment_bytes=max(slab_bytes, HUGE_PAGE_BYTES), huge_pages=True
            )
            stack.callback(self.reservation.close)
            base = self.reservation.address
            self.page_tables = PageTables(shapes, sources, base, span_bytes)
            stack.callback(self.page_tables.close)
            self._frames = self._new_frames(bounds[-1], capacity_bytes, stack)
            self.arenas = [
                Arena(tier, backing, self._frames, base, range(bounds[tier], bounds[tier + 1]))
                for tier, backing in enumerate(backings)
            ]
            self._compile()
            self._mappings = stack.pop_all()

    def make_room(self, resident_pages: NDArray[np.int64]) -> None:
        """Commit the slabs for ``[tables, tiers]`` pages, or raise with no page moved."""
        for arena in self.arenas:
            arena.grow_to(self.slabs_needed(arena, resident_pages))

    def slabs_needed(self, arena: Arena, resident_pages: NDArray[np.int64]) -> int:
        """Return the slabs that an arena needs for its share of ``[tables, tiers]`` pages."""
        return self._geometry.slabs_for(resident_pages[:, arena.tier], arena.group_count)

    def load(self, table: int, first_page: int, tiers: NDArray[np.uint8], rows: Packed) -> None:
        """Copy in consecutive pages, whose rows are contiguous. No reader may be running."""
        place = address_of(rows)
        if not load_pages(
            self._frames, table, first_page, tiers.copy(), place, self._in_place_tier
        ):
            raise AssertionError("an arena ran out of the slabs that were committed for it")

    def move(
        self,
        pages: NDArray[np.int64],
        targets: NDArray[np.uint8],
        resident_pages: NDArray[np.int64],
    ) -> None:
        """Move distinct pages, which leaves ``[tables, tiers]`` `resident_pages`."""
        self.make_room(resident_pages)
        self._transfer(pages[np.argsort(targets, kind="stable")], targets)
        for arena in self.arenas:
            needed = self.slabs_needed(arena, resident_pages)
            # One slab of slack stops a tier at a slab boundary from compacting at every epoch.
            if arena.committed_slabs > needed * _SLACK + 1:
                self._compact(arena)
                arena.shrink_to(needed)

    def update(
        self, table: int, ids: NDArray[np.int64], rows: Packed, placement: NDArray[np.uint8]
    ) -> None:
        """Give the pages of `ids` new frames that hold `rows`. The last of a repeated id wins."""
        shape = self._shapes[table]
        pages = (ids >> shape.page_shift) + self._frames.page_offsets[table]
        order = np.lexsort((pages, placement[pages]))
        pages = pages[order]
        starts = np.flatnonzero(np.diff(pages, prepend=-1))
        patches = Patches(
            starts=np.append(starts, len(pages)),
            slots=ids[order] & (shape.page_rows - 1),
            rows=address_of(rows) + order * shape.row_bytes,
        )
        self._transfer(pages[starts], placement[pages[starts]], patches)

    def read(self, table: int, start: int, stop: int) -> Packed:
        """Return a copy of stored rows."""
        rows = np.empty((stop - start, self._shapes[table].row_bytes), np.uint8)
        if source := int(self.page_tables.records[table]["source"]):
            # The file is advised as random, so it would otherwise be read one fault at a time.
            first = source + start * rows.shape[1]
            for offset in range(0, rows.nbytes, _READAHEAD_BYTES):
                linux.advise(
                    first + offset, min(_READAHEAD_BYTES, rows.nbytes - offset), "willneed"
                )
        read_rows(self.page_tables.address, table, start, stop, address_of(rows))
        return rows

    def sample_addresses(
        self, tier: int, count: int, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        """Return random cache lines of a tier's committed slabs, spare ones too, or none."""
        arena = self.arenas[tier]
        # An empty tier needs a latency too, or no policy would ever send it traffic.
        with contextlib.suppress(CapacityError):
            arena.grow_to(1)
        if not len(slabs := arena.committed()):
            return _NOTHING
        slab_bytes = self._frames.slab_bytes
        lines = rng.integers(slab_bytes // CACHE_LINE_BYTES, size=count)
        return (
            self.reservation.address
            + rng.choice(slabs, count) * slab_bytes
            + lines * CACHE_LINE_BYTES
        )

    def committed_bytes(self) -> list[int]:
        """Return the memory that each tier may hold: rows, partly filled slabs and spare ones."""
        committed = [arena.committed_slabs * self._frames.slab_bytes for arena in self.arenas]
        return committed + [0] * (self._tier_count - len(committed))

    def metadata_bytes(self) -> int:
        """Return the size of the page tables, and of the record of each frame's owner."""
        return self.page_tables.size_bytes + 4 * int(self._frames.slab_touched.sum())

    def close(self) -> None:
        """Wait for running lookups, turn later ones away, and unmap everything."""
        self.readers.close()
        self._mappings.close()

    def _transfer(
        self, pages: NDArray[np.int64], tiers: NDArray[np.uint8], patches: Patches = _NO_PATCHES
    ) -> None:
        """Run waves until all `pages`, which are grouped by target tier, have new frames.

        This cannot stall. A compacted tier with no empty slab holds more than it will at the end,
        by at least its spare slabs; and since pages are conserved, not every tier can.

        Nor can it crawl. The spare frames may all lie in other groups' slabs, which leaves a group
        to pass its pages through the few frames that it has free. Compacting gets them back.
        """
        transfer = self._new_transfer(pages, tiers, patches)
        short_waves, is_stalled = 0, False
        while len(waiting := np.flatnonzero(transfer.cursors < transfer.ends)):
            if compacted := is_stalled or short_waves == _MOST_SHORT_WAVES:
                for tier in waiting:
                    self._compact(self.arenas[tier])
                short_waves = 0
            moved, moved_bytes = self._run_wave(transfer)
            if (is_stalled := not moved) and compacted:
                raise AssertionError("no tier has a free frame, though all are compacted")
            # A tier that still waits after a short wave has run out of frames.
            is_short = moved < _WAVE_PAGES and moved_bytes < _SHORT_WAVE_BYTES
            short_waves = short_waves + 1 if is_short else 0

    def _compact(self, arena: Arena) -> None:
        """Empty a tier's sparse slabs into the free frames of its others."""
        slabs = arena.close_sparse_slabs()
        pages = np.empty(self._frames.slab_used[slabs].sum(), np.int64)
        list_pages(self._frames, slabs, pages)
        self._transfer(pages, np.full(len(pages), arena.tier, np.uint8))
        arena.recycle(slabs)

    def _run_wave(self, transfer: Transfer) -> tuple[int, int]:
        readers = self.readers.address
        return run_wave(self._frames, transfer, readers, self._in_place_tier, WAVE_BYTES)

    def _new_transfer(
        self, pages: NDArray[np.int64], tiers: NDArray[np.uint8], patches: Patches
    ) -> Transfer:
        counts = np.bincount(tiers, minlength=self._tier_count)
        tables = np.searchsorted(self._frames.page_offsets, pages, side="right") - 1
        retired = np.empty((self._tier_count * min(len(pages), _WAVE_PAGES), 2), np.int64)
        return Transfer(pages, tables, counts.cumsum() - counts, counts.cumsum(), patches, retired)

    def _new_frames(
        self, slabs: int, capacity_bytes: Sequence[int], stack: contextlib.ExitStack
    ) -> Frames:
        geometry = self._geometry
        groups = np.array([geometry.groups(capacity) for capacity in capacity_bytes])
        owners_a_slab = int(geometry.class_frames.max())
        # Sized for the smallest frames, but only the words of frames in use are ever touched.
        owners = linux.reserve(
            round_up(4 * slabs * owners_a_slab, HUGE_PAGE_BYTES),
            alignment_bytes=HUGE_PAGE_BYTES,
            huge_pages=False,
        )
        stack.callback(owners.close)
        return Frames(
            page_tables=self.page_tables.address,
            slab_bytes=geometry.slab_bytes,
            owners=owners.address,
            owners_a_slab=owners_a_slab,
            page_offsets=np.cumsum([0, *(shape.pages for shape in self._shapes)]),
            table_class=geometry.table_class,
            table_group=groups,
            class_bytes=geometry.class_bytes,
            class_frames=geometry.class_frames,
            slab_tier=np.full(slabs, NONE),
            slab_class=np.full(slabs, NONE),
            slab_group=np.full(slabs, NONE),
            slab_used=np.zeros(slabs, np.int64),
            slab_touched=np.zeros(slabs, np.int64),
            slab_first_free=np.zeros(slabs, np.int64),
            slab_next=np.full(slabs, NONE),
            open_slabs=np.full((self._tier_count, groups.max() + 1), NONE),
            empty_slabs=np.full(self._tier_count, NONE),
        )

    def _compile(self) -> None:
        """Run each compiled function on nothing, so that none compiles while the store serves."""
        self._run_wave(self._new_transfer(_NOTHING, np.zeros(0, np.uint8), _NO_PATCHES))
        list_pages(self._frames, _NOTHING, _NOTHING)
        self.read(0, 0, 0)
