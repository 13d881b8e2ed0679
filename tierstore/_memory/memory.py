"""A store's memory: its arenas and page tables, and every change that is made to them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB, ceil_div
from tierstore._memory import linux
from tierstore._memory.arena import NONE, Arena, Frames, list_owners
from tierstore._memory.backing import Backing
from tierstore._memory.copying import (
    Patches,
    Transfer,
    free_retired,
    load_pages,
    restore_entries,
    run_wave,
)
from tierstore._memory.geometry import WAVE_BYTES, Geometry
from tierstore._memory.page_table import IndexedPageTables, PageTables
from tierstore._memory.regions import Region
from tierstore._memory.slots import Slots
from tierstore._memory.transfers import Promotions, ReadPages, RetiredFrames

_Result = TypeVar("_Result")
_NOTHING = np.zeros(0, np.int64)
_NO_PATCHES = Patches(_NOTHING, _NOTHING, _NOTHING)
_WAVE_PAGES = 1 << 16
# Compacting may copy as much as a whole wave does, so a few short waves are put up with first.
_SHORT_WAVE_BYTES, _MOST_SHORT_WAVES = WAVE_BYTES // 4, 4
# A tier that shrank is compacted once it holds this much more memory than its pages need.
_SLACK = 1.005
# A process that is stopped in a lookup keeps retired frames from being reused. After this long a
# tier borrows memory in their place. Moves may take half of it, and updates all.
_STOPPED_SECONDS = 0.5
BORROWED_BYTES = 64 * MIB


class TieredMemory:
    """Holds each page in one frame of one arena, or in a file. Only the owner's thread uses it.

    `backings` and `arena_spans` have one for each tier but a file. The spans are byte ranges of
    `rows`. `read_pages` fetches pages from the file.
    """

    def __init__(
        self,
        shapes: Sequence[TableShape],
        geometry: Geometry,
        backings: Sequence[Backing],
        capacity_bytes: Sequence[int],
        rows: Region,
        arena_spans: Sequence[range],
        page_tables: PageTables,
        slots: Slots,
        read_pages: ReadPages | None = None,
    ) -> None:
        self._read_pages = read_pages
        self._shapes, self._geometry, self._base = shapes, geometry, rows.address
        self._tier_count, self.page_tables, self._slots = len(capacity_bytes), page_tables, slots
        self._file_tier = len(backings) if len(backings) < self._tier_count else NONE
        slab_bytes = geometry.slab_bytes
        self._frames = self._new_frames(
            ceil_div(rows.memory.size_bytes, slab_bytes), capacity_bytes
        )
        self.arenas = []
        for tier, (backing, span) in enumerate(zip(backings, arena_spans, strict=True)):
            if span:
                backing.attach(rows.address + span.start, len(span), rows.supply)
            slabs = range(span.start // slab_bytes, span.stop // slab_bytes)
            self.arenas.append(Arena(tier, backing, self._frames, rows.address, slabs))
        self._retired = RetiredFrames(self._frames, slots)
        self._borrowed_bytes, self.is_part_way = 0, False
        self.gives_up = False
        """Set from any thread, to end a wait for a stopped reader."""
        self._compile()

    def needed_bytes(self, resident_pages: NDArray[np.int64]) -> list[int]:
        """Return what each arena must commit for ``[tables, tiers]`` pages."""
        return [self.slabs_needed(a, resident_pages) * self._frames.slab_bytes for a in self.arenas]

    def make_room(self, resident_pages: NDArray[np.int64]) -> None:
        """Commit the slabs for ``[tables, tiers]`` pages, or raise with no page moved."""
        for arena in self.arenas:
            arena.grow_to(self.slabs_needed(arena, resident_pages))

    def slabs_needed(self, arena: Arena, resident_pages: NDArray[np.int64]) -> int:
        """Return the slabs that an arena needs for its share of ``[tables, tiers]`` pages."""
        return self._geometry.slabs_for(resident_pages[:, arena.tier], arena.group_count)

    def load(self, table: int, first_page: int, tiers: NDArray[np.uint8], rows: Packed) -> None:
        """Copy in consecutive pages, whose rows are contiguous. No reader may be running."""
        if not load_pages(self._frames, table, first_page, tiers.copy(), address_of(rows)):
            raise AssertionError("an arena ran out of the slabs that were committed for it")

    def bring_in(
        self, pages: NDArray[np.int64], tiers: NDArray[np.uint8], sources: NDArray[np.int64]
    ) -> None:
        """Give ascending pages of the file their first frames, and copy them from `sources`."""
        transfer, order = self._transfer_of(pages, tiers)
        self._transfer(transfer._replace(sources=sources[order]))

    def retrack(self, pages: NDArray[np.int64], lay_out: Callable[[], _Result]) -> _Result:
        """Have `lay_out` choose an index's pages anew. Ascending `pages` are those in memory."""
        tables = self.page_tables
        assert isinstance(tables, IndexedPageTables)
        entries = {table: tables.entries(table, own) for table, _, own in tables.by_table(pages)}
        try:
            return lay_out()
        finally:
            self._frames.entry_offsets[:] = offsets = tables.index.cell_offsets
            tables.records["entries"] = address_of(tables.index.cells) + 8 * offsets[:-1]
            for table, _, own in tables.by_table(pages):
                cells = tables.index.find(table, own)
                retired = self._retired.with_room(int(np.count_nonzero(cells < 0)))
                restore_entries(self._frames, table, cells, entries.pop(table), retired)

    def move(
        self,
        pages: NDArray[np.int64],
        targets: NDArray[np.uint8],
        resident_pages: NDArray[np.int64],
    ) -> bool:
        """Move ascending pages, which leaves ``[tables, tiers]`` `resident_pages`.

        Returns False if a stopped reader kept it from finishing. After that, or after an error
        that leaves `is_part_way` set, the same call goes on from where it was.
        """
        self.make_room(resident_pages)
        if self.is_part_way:
            is_left = self.page_tables.locate(pages)[1] != targets
            pages, targets = pages[is_left], targets[is_left]
        transfer, order = self._transfer_of(pages, targets)
        read = self._read_pages
        promotions = read and Promotions(transfer, pages[order], self.page_tables, read)
        self.is_part_way = True
        if not self._transfer(transfer, promotions):
            return False
        self.is_part_way = False
        self.trim(resident_pages)
        return True

    def trim(self, resident_pages: NDArray[np.int64]) -> None:
        """Give back the memory that ``[tables, tiers]`` pages do not need."""
        if not self._retired.reclaim():
            return
        self._borrowed_bytes = 0
        for arena in self.arenas:
            needed = self.slabs_needed(arena, resident_pages)
            # One slab of slack stops a tier at a slab boundary from compacting at every epoch.
            if arena.committed_slabs > needed * _SLACK + 1:
                self._compact(arena)
                arena.shrink_to(needed)

    def update(self, table: int, ids: NDArray[np.int64], rows: Packed) -> None:
        """Give the pages of `ids` new frames that hold `rows`. The last of a repeated id wins."""
        shape = self._shapes[table]
        tiers = self.page_tables.tiers_of(table, pages := ids >> shape.page_shift)
        order = np.argsort(tiers.astype(np.int64) << 52 | pages, kind="stable")
        order = order[tiers[order] != self._file_tier]
        starts = np.flatnonzero(np.diff(pages[order], prepend=-1))
        patches = Patches(
            starts=np.append(starts, len(order)),
            slots=ids[order] & (shape.page_rows - 1),
            rows=address_of(rows) + order * shape.row_bytes,
        )
        numbers = self.page_tables.entry_numbers(table, pages[order[starts]])
        self._transfer(self._new_transfer(numbers, tiers[order[starts]], patches))

    def readers_have_left(self) -> bool:
        """Wait a moment for the reads that have begun, and return whether they have ended."""
        return self._slots.wait(self._slots.grace(), _STOPPED_SECONDS / 10)

    def wait_for_readers(self) -> None:
        """Return when every read that has begun, in any process, has ended."""
        mark = self._slots.grace()
        while not self._slots.wait(mark, _STOPPED_SECONDS):
            self._check_open()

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
        return self._base + rng.choice(slabs, count) * slab_bytes + lines * CACHE_LINE_BYTES

    def committed_bytes(self) -> list[int]:
        """Return the memory that each tier may hold: rows, partly filled slabs and spare ones."""
        committed = [arena.committed_slabs * self._frames.slab_bytes for arena in self.arenas]
        return committed + [0] * (self._tier_count - len(committed))

    def metadata_bytes(self) -> int:
        """Return the size of the page tables, and of the record of each frame's owner."""
        return self.page_tables.size_bytes + 4 * int(self._frames.slab_touched.sum())

    def close(self) -> None:
        """Give back the allocator's own memory. Nothing may be called after this."""
        self._owners.close()

    def _transfer(self, transfer: Transfer, promotions: Promotions | None = None) -> bool:
        """Run waves until all the pages of a transfer have new frames.

        Once retired frames are free, this cannot stall. A compacted tier with no empty slab holds
        more than it will at the end, by at least its spare slabs; and since pages are conserved,
        not every tier can.

        Nor can it crawl. The spare frames may all lie in other groups' slabs, which leaves a group
        to pass its pages through the few frames that it has free. Compacting gets them back.
        """
        is_update = len(transfer.patches.starts) > 0
        short_waves, is_stalled = 0, False
        while len(waiting := np.flatnonzero(transfer.cursors < transfer.ends)):
            if is_stalled and len(self._retired):
                is_stalled = False
                if not (
                    self._retired.reclaim(_STOPPED_SECONDS) or self._borrow(waiting, is_update)
                ):
                    if not is_update:
                        return False
                    self._check_open()
                    time.sleep(_STOPPED_SECONDS / 10)
            compacted = False
            if is_stalled or short_waves >= _MOST_SHORT_WAVES:
                compacted = all(self._compact(arena) for arena in self._arenas_of(waiting))
                short_waves = 0
            if promotions is not None and promotions.fetch():
                short_waves = 0  # the last wave ran out of pages, and not of frames
            moved, moved_bytes = self._run_wave(transfer)
            is_stalled = not moved
            # Moves that were left part-way may have the spare frames that an update needs.
            if is_stalled and compacted and not (is_update and self._borrow(waiting, is_update)):
                raise AssertionError("no tier has a free frame, though all are compacted")
            if moved:
                self._retired.reclaim()
            # A tier that still waits after a short wave has run out of frames.
            is_short = moved < _WAVE_PAGES and moved_bytes < _SHORT_WAVE_BYTES
            short_waves = short_waves + 1 if is_short else 0
        return True

    def _arenas_of(self, tiers: NDArray[np.intp]) -> list[Arena]:
        return [self.arenas[tier] for tier in tiers if tier != self._file_tier]

    def _borrow(self, tiers: NDArray[np.intp], is_update: bool) -> bool:
        """Commit a slab more in some tiers, within the limit. Returns whether any was."""
        before = self._borrowed_bytes
        for arena in self._arenas_of(tiers):
            if self._borrowed_bytes < BORROWED_BYTES // (1 if is_update else 2):
                with contextlib.suppress(CapacityError):
                    arena.grow_to(arena.committed_slabs + 1)
                    self._borrowed_bytes += self._frames.slab_bytes
        return self._borrowed_bytes > before

    def _check_open(self) -> None:
        if self.gives_up:
            raise StoreClosedError("the store is closed")

    def _compact(self, arena: Arena) -> bool:
        """Empty a tier's sparse slabs into its others, unless a reader holds retired frames."""
        if not self._retired.reclaim():
            return False
        try:
            slabs = arena.close_sparse_slabs()
            numbers = np.empty(self._frames.slab_used[slabs].sum(), np.int64)
            list_owners(self._frames, slabs, numbers)
            transfer = self._new_transfer(numbers, np.full(len(numbers), arena.tier), _NO_PATCHES)
            while self._run_wave(transfer)[0]:
                self._retired.reclaim()
        finally:
            arena.reopen()
        return not len(self._retired)

    def _run_wave(self, transfer: Transfer) -> tuple[int, int]:
        retired = self._retired.with_room(
            min(len(transfer.numbers), self._tier_count * _WAVE_PAGES)
        )
        limits = _WAVE_PAGES, WAVE_BYTES
        return run_wave(self._frames, transfer, retired, self._file_tier, *limits)

    def _transfer_of(
        self, pages: NDArray[np.int64], tiers: NDArray[np.uint8]
    ) -> tuple[Transfer, NDArray[np.intp]]:
        """Return the transfer of ascending pages, and the order that they have in it."""
        numbers, order = np.empty_like(pages), np.argsort(tiers, kind="stable")
        for table, part, own in self.page_tables.by_table(pages):
            numbers[part] = self.page_tables.entry_numbers(table, own)
        return self._new_transfer(numbers[order], tiers, _NO_PATCHES), order

    def _new_transfer(
        self, numbers: NDArray[np.int64], tiers: NDArray[np.integer], patches: Patches
    ) -> Transfer:
        counts = np.bincount(tiers, minlength=self._tier_count)
        tables = np.searchsorted(self._frames.entry_offsets, numbers, side="right") - 1
        ends, sources = counts.cumsum(), np.zeros(len(numbers), np.int64)
        return Transfer(numbers, tables, ends - counts, ends, patches, sources)

    def _new_frames(self, slabs: int, capacity_bytes: Sequence[int]) -> Frames:
        geometry = self._geometry
        groups = np.array([geometry.groups(capacity) for capacity in capacity_bytes])
        owners_a_slab = int(geometry.class_frames.max())
        # Sized for the smallest frames, but only the words of frames in use are ever touched.
        self._owners = linux.reserve(4 * slabs * owners_a_slab, huge_pages=False)
        return Frames(
            page_tables=self.page_tables.address,
            slab_bytes=geometry.slab_bytes,
            owners=self._owners.address,
            owners_a_slab=owners_a_slab,
            entry_offsets=self.page_tables.page_offsets.copy(),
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
        list_owners(self._frames, _NOTHING, _NOTHING)
        free_retired(self._frames, self._retired.with_room(0), 0)
        if self._file_tier != NONE:
            restore_entries(self._frames, 0, _NOTHING, _NOTHING, self._retired.with_room(0))
        self._slots.wait(0, 0)
