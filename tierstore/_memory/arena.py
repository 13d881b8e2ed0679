"""The frame allocator, and each tier's slabs. Only the owner's thread uses them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import load_entry, page_table_at
from tierstore._base.errors import CapacityError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import acquire_u32, store_i32
from tierstore._base.sizes import ceil_div, format_size
from tierstore._memory.backing import Backing
from tierstore._memory.page_index import ENTRY_MASK

NONE = -1


class Frames(NamedTuple):
    """Slabs are numbered by address, across all arenas. Lists are linked through `slab_next`."""

    page_tables: int
    slab_bytes: int
    owners: int
    """The address of a uint32 for each frame: its entry's number, or the next free slot."""
    owners_a_slab: int
    entry_offsets: NDArray[np.int64]
    """Entries are numbered across tables: as their pages are or, in an index, as their cells."""
    table_class: NDArray[np.int64]
    table_group: NDArray[np.int64]
    """``[tiers, tables]``"""
    class_bytes: NDArray[np.int64]
    class_frames: NDArray[np.int64]
    slab_tier: NDArray[np.int64]
    slab_class: NDArray[np.int64]
    """`NONE` for a slab that is empty or not committed."""
    slab_group: NDArray[np.int64]
    slab_used: NDArray[np.int64]
    slab_touched: NDArray[np.int64]
    """Slots from here on have never been used; the free ones before it form a list."""
    slab_first_free: NDArray[np.int64]
    slab_next: NDArray[np.int64]
    open_slabs: NDArray[np.int64]
    """``[tiers, groups]``: the first of the slabs that have a free frame."""
    empty_slabs: NDArray[np.int64]
    """For each tier, the first of the committed slabs that belong to no class."""


@inline
def _first_entry(frames: Frames, slab: int, size_class: int) -> int:
    return -(-slab * frames.slab_bytes // frames.class_bytes[size_class])


@inline
def _owner(frames: Frames, slab: int, slot: int) -> int:
    return frames.owners + 4 * (slab * frames.owners_a_slab + slot)


@inline
def _table_of(frames: Frames, number: int) -> int:
    low, high = 0, len(frames.table_class)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if frames.entry_offsets[middle] <= number else (low, middle)
    return low


@inline
def word_of(frames: Frames, table_index: int, number: int) -> int:
    """Load an entry by its number, with the tag that it has in an index."""
    table = page_table_at(frames.page_tables, table_index)
    return load_entry(table.entries, table.entry_bytes, number - frames.entry_offsets[table_index])


@inline
def set_owner(frames: Frames, size_class: int, entry: int, number: int) -> None:
    """Note which entry points at a frame that is in use."""
    slab = entry * frames.class_bytes[size_class] // frames.slab_bytes
    store_i32(_owner(frames, slab, entry - _first_entry(frames, slab, size_class)), number)


@inline
def allocate(frames: Frames, tier: int, table_index: int, number: int) -> int:
    """Return a free frame for the entry of a number, or `NONE` if the tier has none."""
    size_class, group = frames.table_class[table_index], frames.table_group[tier, table_index]
    slab = frames.open_slabs[tier, group]
    if slab == NONE:
        slab = frames.empty_slabs[tier]
        if slab == NONE:
            return NONE
        frames.empty_slabs[tier] = frames.slab_next[slab]
        frames.open_slabs[tier, group], frames.slab_next[slab] = slab, NONE
        frames.slab_class[slab], frames.slab_group[slab] = size_class, group
        frames.slab_touched[slab] = 0
    if frames.slab_used[slab] < frames.slab_touched[slab]:
        slot = frames.slab_first_free[slab]
        frames.slab_first_free[slab] = acquire_u32(_owner(frames, slab, slot))
    else:
        slot = frames.slab_touched[slab]
        frames.slab_touched[slab] += 1
    store_i32(_owner(frames, slab, slot), number)
    frames.slab_used[slab] += 1
    if frames.slab_used[slab] == frames.class_frames[size_class]:
        frames.open_slabs[tier, group] = frames.slab_next[slab]
    return _first_entry(frames, slab, size_class) + slot


@inline
def free(frames: Frames, size_class: int, entry: int) -> None:
    """Take back a frame that no reader can still be using."""
    slab = entry * frames.class_bytes[size_class] // frames.slab_bytes
    slot = entry - _first_entry(frames, slab, size_class)
    store_i32(_owner(frames, slab, slot), frames.slab_first_free[slab])
    frames.slab_first_free[slab] = slot
    if frames.slab_used[slab] == frames.class_frames[size_class]:
        tier, group = frames.slab_tier[slab], frames.slab_group[slab]
        frames.slab_next[slab] = frames.open_slabs[tier, group]
        frames.open_slabs[tier, group] = slab
    frames.slab_used[slab] -= 1


@jit
def list_owners(frames: Frames, slabs: NDArray[np.int64], numbers: NDArray[np.int64]) -> None:
    """Fill `numbers` with those of the entries that point into `slabs`."""
    found = 0
    for slab in slabs:
        size_class = frames.slab_class[slab]
        first_entry = _first_entry(frames, slab, size_class)
        for slot in range(frames.slab_touched[slab]):
            # A free frame's word may look like a number, but no entry points back at it.
            number = acquire_u32(_owner(frames, slab, slot))
            if number >= frames.entry_offsets[-1]:
                continue
            table_index = _table_of(frames, number)
            entry = word_of(frames, table_index, number) & ENTRY_MASK
            if frames.table_class[table_index] == size_class and entry == first_entry + slot:
                numbers[found] = number
                found += 1


class Arena:
    """A run of slabs on one backing."""

    def __init__(
        self, tier: int, backing: Backing, frames: Frames, base: int, slabs: range
    ) -> None:
        self.tier, self.backing, self.slabs = tier, backing, slabs
        self.group_count = int(frames.table_group[tier].max()) + 1
        self._frames, self._base = frames, base
        self._committed = np.zeros(len(slabs), np.bool_)
        # Views of this arena's part of the allocator's arrays.
        self._classes = frames.slab_class[slabs.start : slabs.stop]
        self._groups = frames.slab_group[slabs.start : slabs.stop]
        self._used = frames.slab_used[slabs.start : slabs.stop]
        frames.slab_tier[slabs.start : slabs.stop] = tier

    @property
    def committed_slabs(self) -> int:
        """The number of slabs that may hold memory."""
        return int(np.count_nonzero(self._committed))

    def committed(self) -> NDArray[np.int64]:
        """Return the slabs that may hold memory."""
        return np.flatnonzero(self._committed) + self.slabs.start

    def grow_to(self, slabs: int) -> None:
        """Have at least so many slabs committed, or raise ``CapacityError``."""
        if (missing := slabs - self.committed_slabs) <= 0:
            return
        if slabs > len(self.slabs):
            raise CapacityError(
                f"tier {self.tier} has addresses for only "
                f"{format_size(len(self.slabs) * self._frames.slab_bytes)}: a reload makes new ones"
            )
        try:
            for run, address, size_bytes in self._runs(np.flatnonzero(~self._committed)[:missing]):
                self.backing.commit(address, size_bytes)
                self._committed[run] = True
        finally:
            self._relink_empty()

    def shrink_to(self, slabs: int) -> None:
        """Release empty slabs while more than so many are committed."""
        if (excess := self.committed_slabs - slabs) <= 0:
            return
        for run, address, size_bytes in self._runs(self._empty()[-excess:]):
            self.backing.release(address, size_bytes)
            self._committed[run] = False
        self._relink_empty()

    def close_sparse_slabs(self) -> NDArray[np.int64]:
        """Stop allocating from the slabs that the rest have room to absorb, and return them."""
        frames, closed = self._frames, [np.zeros(0, np.int64)]
        groups = np.where(self._classes == NONE, NONE, self._groups)
        for group in np.unique(groups[groups != NONE]):
            slabs = np.flatnonzero(groups == group)
            slab_frames = frames.class_frames[self._classes[slabs[0]]]
            slabs = slabs[np.argsort(-self._used[slabs], kind="stable")]
            kept = slabs[: ceil_div(int(self._used[slabs].sum()), int(slab_frames))]
            # None of the others is full, so freeing their frames will not reopen them.
            closed.append(slabs[len(kept) :] + self.slabs.start)
            frames.open_slabs[self.tier, group] = self._link(kept[self._used[kept] < slab_frames])
        return np.concatenate(closed)

    def reopen(self) -> None:
        """After compacting, however far that got: list every slab that is empty or has room."""
        frames = self._frames
        self._classes[self._used == 0] = NONE
        has_room = (self._classes != NONE) & (self._used < frames.class_frames[self._classes])
        slabs = np.flatnonzero(has_room)
        for group in range(self.group_count):
            own = slabs[self._groups[slabs] == group]
            frames.open_slabs[self.tier, group] = self._link(own)
        self._relink_empty()

    def _empty(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._committed & (self._classes == NONE))

    def _relink_empty(self) -> None:
        self._frames.empty_slabs[self.tier] = self._link(self._empty())

    def _link(self, own_slabs: NDArray[np.intp]) -> int:
        chain = np.append(own_slabs + self.slabs.start, NONE)
        self._frames.slab_next[chain[:-1]] = chain[1:]
        return int(chain[0])

    def _runs(self, own_slabs: NDArray[np.intp]) -> Iterator[tuple[NDArray[np.intp], int, int]]:
        """Yield runs of adjacent slabs, each with its address and size."""
        slab_bytes = self._frames.slab_bytes
        for run in np.split(own_slabs, np.flatnonzero(np.diff(own_slabs) != 1) + 1):
            if len(run):
                first = self.slabs.start + int(run[0])
                yield run, self._base + first * slab_bytes, len(run) * slab_bytes
