"""A store's memory: its arenas and page tables, and every change that is made to them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB, ceil_div
from tierstore._memory.backing import Backing
from tierstore._memory.frames import MOVE, PATCH, Arena, Frames
from tierstore._memory.geometry import WAVE_BYTES, Geometry
from tierstore._memory.page_index import NO_CELL
from tierstore._memory.page_table import IndexedPageTables, PageTables
from tierstore._memory.regions import Region
from tierstore._memory.slots import Slots

Ints = NDArray[np.int64]
ReadPages = Callable[[Ints, Ints], tuple[Ints, object]]
"""Takes tables and their pages, ascending. Returns the pages' addresses, and what owns those."""

_Result = TypeVar("_Result")
_WAVE_PAGES = 1 << 16
# Of the pages that are read from a file together.
_BATCH_BYTES, _BATCH_PAGES = 2 * MIB, 1 << 13
# Compacting may copy as much as a whole wave does, so a few short waves are put up with first.
_SHORT_WAVE_BYTES, _MOST_SHORT_WAVES = WAVE_BYTES // 4, 4
# A tier that shrank is compacted once it holds this much more memory than its pages need.
_SLACK = 1.005
# A lookup in another process has usually ended by then. If not, the writer goes on without it.
_PATIENCE_SECONDS = 0.05
# A process that is stopped in a lookup keeps retired frames from being reused. After this long a
# tier borrows memory in their place. Moves may take half of it, and updates all.
_STOPPED_SECONDS = 0.5
BORROWED_BYTES = 64 * MIB


class _Transfer:
    """Pages on their way to new frames. Each target tier's come in batches of ``MOVE``s."""

    def __init__(self, batches: Mapping[int, Iterator[NDArray[Any]]]) -> None:
        self._batches = batches
        self.moves = {tier: next(own) for tier, own in batches.items()}
        """For each tier that still waits, what is left of its batch."""

    def refill(self) -> bool:
        """Go on to the next batch of each tier that has used up its last. Returns if any had."""
        spent = [tier for tier, moves in self.moves.items() if not len(moves)]
        for tier in spent:
            try:
                self.moves[tier] = next(self._batches[tier])
            except StopIteration:
                del self.moves[tier]
        return any(tier in self.moves for tier in spent)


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
        self._shapes, self._geometry, self._read_pages = shapes, geometry, read_pages
        self._tier_count, self._file_tier = len(capacity_bytes), len(backings)
        self.page_tables, self._slots = page_tables, slots
        slabs = ceil_div(rows.memory.size_bytes, geometry.slab_bytes)
        self._frames = Frames(page_tables, geometry, capacity_bytes[: len(backings)], slabs)
        self.arenas = []
        for tier, (backing, span) in enumerate(zip(backings, arena_spans, strict=True)):
            if span:
                backing.attach(rows.address + span.start, len(span), rows.supply)
            self.arenas.append(Arena(tier, backing, self._frames, rows.address, span))
        # How many of the retired frames wait for a mark of the readers, which, and since when.
        self._marked_count, self._mark, self._marked_at = 0, 0, 0.0
        self._borrowed_bytes, self.is_part_way = 0, False
        self.gives_up = False
        """Set from any thread, to end a wait for a stopped reader."""
        slots.wait(0, 0)  # compiles

    def needed_bytes(self, resident_pages: Ints) -> list[int]:
        """Return what each arena must commit for ``[tables, tiers]`` pages."""
        return [self.slabs_needed(a, resident_pages) * self._frames.slab_bytes for a in self.arenas]

    def make_room(self, resident_pages: Ints) -> None:
        """Commit the slabs for ``[tables, tiers]`` pages, or raise with no page moved."""
        for arena in self.arenas:
            arena.grow_to(self.slabs_needed(arena, resident_pages))

    def slabs_needed(self, arena: Arena, resident_pages: Ints) -> int:
        """Return the slabs that an arena needs for its share of ``[tables, tiers]`` pages."""
        return self._geometry.slabs_for(resident_pages[:, arena.tier], len(arena.groups))

    def load(self, table: int, first_page: int, tiers: NDArray[np.uint8], rows: Packed) -> None:
        """Copy in consecutive pages, whose rows are contiguous. No reader may be running."""
        self._frames.load(table, first_page, tiers, address_of(rows))

    def bring_in(self, pages: Ints, tiers: NDArray[np.uint8], sources: Ints) -> None:
        """Give ascending pages of the file their first frames, and copy them from `sources`."""
        batches = {}
        for tier, own in _by_tier(tiers):
            moves = self._moves_of(pages[own])
            moves["source"], batches[tier] = sources[own], iter([moves])
        self._transfer(_Transfer(batches))

    def retrack(self, pages: Ints, lay_out: Callable[[], _Result]) -> _Result:
        """Have `lay_out` choose an index's pages anew. Ascending `pages` are those in memory.

        Each then gets its entry back in its new cell. One that has no cell is left to the file.
        """
        tables = self.page_tables
        assert isinstance(tables, IndexedPageTables)
        held = {table: tables.entries(table, own) for table, _, own in tables.by_table(pages)}
        try:
            return lay_out()
        finally:
            tables.find_cells()
            for table, _, own in tables.by_table(pages):
                for first in range(0, len(own), _WAVE_PAGES):
                    part = slice(first, first + _WAVE_PAGES)
                    cells, entries = tables.index.find(table, own[part]), held[table][part]
                    self._frames.retire(table, entries[cells == NO_CELL])
                    cells, entries = cells[cells != NO_CELL], entries[cells != NO_CELL]
                    tables.index.cells[cells] |= entries
                    self._frames.set_owners(table, entries, cells)

    def move(self, pages: Ints, targets: NDArray[np.uint8], resident_pages: Ints) -> bool:
        """Move ascending pages, which leaves ``[tables, tiers]`` `resident_pages`.

        Returns False if a stopped reader kept it from finishing. After that, or after an error
        that leaves `is_part_way` set, the same call goes on from where it was.
        """
        self.make_room(resident_pages)
        if self.is_part_way:
            is_left = self.page_tables.locate(pages)[1] != targets
            pages, targets = pages[is_left], targets[is_left]
        # This reads each tier's first batch, often its only one: a fault there precedes any move.
        transfer = _Transfer({t: self._batches(t, pages[own]) for t, own in _by_tier(targets)})
        self.is_part_way = True
        if not self._transfer(transfer):
            return False
        self.is_part_way = False
        self.trim(resident_pages)
        return True

    def trim(self, resident_pages: Ints) -> None:
        """Give back the memory that ``[tables, tiers]`` pages do not need."""
        if not self._reclaim():
            return
        self._borrowed_bytes = 0
        for arena in self.arenas:
            needed = self.slabs_needed(arena, resident_pages)
            # One slab of slack stops a tier at a slab boundary from compacting at every epoch.
            if arena.committed_slabs > needed * _SLACK + 1:
                self._compact(arena)
                arena.shrink_to(needed)

    def update(self, table: int, ids: Ints, rows: Packed) -> None:
        """Give the pages of `ids` new frames that hold `rows`. The last of a repeated id wins."""
        shape, tables = self._shapes[table], self.page_tables
        order = np.argsort(pages := ids >> shape.page_shift, kind="stable")
        pages, patches = pages[order], np.empty(len(ids), PATCH)
        patches["offset"] = (ids[order] & (shape.page_rows - 1)) * shape.row_bytes
        patches["source"] = address_of(rows) + order * shape.row_bytes
        is_bound = np.ones(len(pages) + 1, np.bool_)
        is_bound[1:-1] = pages[1:] != pages[:-1]
        bounds = np.flatnonzero(is_bound)  # of each page's patches
        pages, batches = pages[bounds[:-1]], {}
        for tier, own in _by_tier(tables.tiers_of(table, pages)):
            if tier != self._file_tier:
                moves = np.zeros(len(own), MOVE)
                moves["table"], moves["owner"] = table, tables.entry_numbers(table, pages[own])
                moves["source"] = patches.ctypes.data + bounds[own] * PATCH.itemsize
                moves["patch_count"], batches[tier] = bounds[own + 1] - bounds[own], iter([moves])
        self._transfer(_Transfer(batches), is_update=True)

    def write_free_rows(self, table: int, ids: Ints, sources: Ints) -> None:
        """Copy rows from the addresses `sources`, in order, to rows that no reader can see."""
        self.page_tables.copy_rows(self._slots.address, table, ids, sources, writes=True)

    def readers_have_left(self) -> bool:
        """Wait a moment for the reads that have begun, and return whether they have ended."""
        return self._slots.wait(self._slots.grace(), _STOPPED_SECONDS / 10)

    def wait_for_readers(self) -> None:
        """Return when every read that has begun, in any process, has ended."""
        mark = self._slots.grace()
        while not self._slots.wait(mark, _STOPPED_SECONDS):
            self._check_open()

    def sample_addresses(self, tier: int, count: int, rng: np.random.Generator) -> Ints:
        """Return random cache lines of a tier's committed slabs, spare ones too, or none."""
        arena = self.arenas[tier]
        # An empty tier needs a latency too, or no policy would ever send it traffic.
        with contextlib.suppress(CapacityError):
            arena.grow_to(1)
        if not len(slabs := arena.committed_addresses()):
            return slabs
        lines = rng.integers(self._frames.slab_bytes // CACHE_LINE_BYTES, size=count)
        return rng.choice(slabs, count) + lines * CACHE_LINE_BYTES

    def committed_bytes(self) -> list[int]:
        """Return the memory that each tier may hold: rows, partly filled slabs and spare ones."""
        committed = [arena.committed_slabs * self._frames.slab_bytes for arena in self.arenas]
        return committed + [0] * (self._tier_count - len(committed))

    def metadata_bytes(self) -> int:
        """Return the size of the page tables, and of the record of each frame's owner."""
        return self.page_tables.size_bytes + self._frames.size_bytes

    def close(self) -> None:
        """Give back the allocator's own memory. Nothing may be called after this."""
        self._frames.close()

    def _moves_of(self, pages: Ints) -> NDArray[Any]:
        """Return a ``MOVE`` for each of some ascending pages."""
        moves, tables = np.zeros(len(pages), MOVE), self.page_tables
        for table, part, own in tables.by_table(pages):
            moves["table"][part], moves["owner"][part] = table, tables.entry_numbers(table, own)
        return moves

    def _batches(self, tier: int, pages: Ints) -> Iterator[NDArray[Any]]:
        """Yield the moves of ascending pages to a tier, having read those that are in the file."""
        tables, read = self.page_tables, None if tier == self._file_tier else self._read_pages
        while len(batch := pages[: _BATCH_PAGES if read else _WAVE_PAGES]):
            if read:
                numbers, tiers = tables.locate(batch)
                sizes = tables.records["page_bytes"][numbers] * (tiers == self._file_tier)
                batch = batch[: max(np.searchsorted(sizes.cumsum(), _BATCH_BYTES, "right"), 1)]
            moves = self._moves_of(batch)
            if read and len(absent := np.flatnonzero(sizes[: len(batch)])):
                own_pages = batch[absent] - tables.page_offsets[numbers[absent]]
                moves["source"][absent], _copies = read(numbers[absent], own_pages)
            yield moves
            pages, _copies = pages[len(batch) :], None

    def _transfer(self, transfer: _Transfer, *, is_update: bool = False) -> bool:
        """Run waves until all the pages of a transfer have new frames.

        Once retired frames are free, this cannot stall. A compacted tier with no empty slab holds
        more than it will at the end, by at least its spare slabs; and since pages are conserved,
        not every tier can.

        Nor can it crawl. The spare frames may all lie in other groups' slabs, which leaves a group
        to pass its pages through the few frames that it has free. Compacting gets them back.
        """
        short_waves, is_stalled = 0, False
        while transfer.moves:
            waiting = [arena for arena in self.arenas if arena.tier in transfer.moves]
            if is_stalled and self._frames.retired_count:
                is_stalled = False
                if not (self._reclaim(_STOPPED_SECONDS) or self._borrow(waiting, is_update)):
                    if not is_update:
                        return False
                    self._check_open()
                    time.sleep(_STOPPED_SECONDS / 10)
            compacted = False
            if is_stalled or short_waves >= _MOST_SHORT_WAVES:
                compacted, short_waves = all(map(self._compact, waiting)), 0
            moved, moved_bytes = self._run_wave(transfer.moves)
            is_stalled = not moved
            # Moves that were left part-way may have the spare frames that an update needs.
            if is_stalled and compacted and not (is_update and self._borrow(waiting, is_update)):
                raise AssertionError("no tier has a free frame, though all are compacted")
            if moved:
                self._reclaim()
            # A short wave ran out of frames, unless it ran out of pages.
            is_short = moved < _WAVE_PAGES and moved_bytes < _SHORT_WAVE_BYTES
            short_waves = 0 if transfer.refill() or not is_short else short_waves + 1
        return True

    def _run_wave(self, waiting: dict[int, NDArray[Any]]) -> tuple[int, int]:
        """Make and take away some of each tier's moves. Returns their number, and their bytes."""
        total = total_bytes = 0
        for tier, moves in waiting.items():
            moved, moved_bytes = self._frames.move(tier, moves[:_WAVE_PAGES], WAVE_BYTES)
            waiting[tier] = moves[moved:]
            total, total_bytes = total + moved, total_bytes + moved_bytes
        return total, total_bytes

    def _reclaim(self, patience_seconds: float = _PATIENCE_SECONDS) -> bool:
        """Free the retired frames that no reader can be using, and return whether that was all.

        The patience counts from when the oldest frame began to wait, so a process that is stopped
        in a lookup is waited for once.
        """
        while retired_count := self._frames.retired_count:
            if not self._marked_count:
                self._mark, self._marked_at = self._slots.grace(), time.monotonic()
                self._marked_count = retired_count
            seconds = self._marked_at + patience_seconds - time.monotonic()
            if not self._slots.wait(self._mark, seconds):
                return False
            count, self._marked_count = self._marked_count, 0
            self._frames.free_retired(count)
        return True

    def _borrow(self, arenas: Sequence[Arena], is_update: bool) -> bool:
        """Commit a slab more in some arenas, within the limit. Returns whether any was."""
        before = self._borrowed_bytes
        for arena in arenas:
            if self._borrowed_bytes < BORROWED_BYTES // (1 if is_update else 2):
                with contextlib.suppress(CapacityError):
                    arena.grow_to(arena.committed_slabs + 1)
                    self._borrowed_bytes += self._frames.slab_bytes
        return self._borrowed_bytes > before

    def _compact(self, arena: Arena) -> bool:
        """Empty a tier's sparse slabs into its others, unless a reader holds retired frames."""
        if not self._reclaim():
            return False
        try:
            owners = arena.close_sparse_slabs()
            moves, offsets = np.zeros(len(owners), MOVE), self.page_tables.entry_offsets
            moves["table"], moves["owner"] = np.searchsorted(offsets, owners, "right") - 1, owners
            waiting = {arena.tier: moves}
            while self._run_wave(waiting)[0]:
                self._reclaim()
        finally:
            arena.reopen()
        return not self._frames.retired_count

    def _check_open(self) -> None:
        if self.gives_up:
            raise StoreClosedError("the store is closed")


def _by_tier(tiers: NDArray[np.uint8]) -> Iterator[tuple[int, Ints]]:
    """Yield each tier that occurs, and its positions."""
    for tier in np.flatnonzero(np.bincount(tiers)).tolist():
        yield tier, np.flatnonzero(tiers == tier)
