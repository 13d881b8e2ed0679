"""The frame allocator. Only the owner's thread uses it; readers never do."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import load_entry, page_table_at
from tierstore._base.jit import inline, jit
from tierstore._base.raw import acquire_u32, store_i32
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
