"""The frame allocator, and the loops that copy pages into frames. Only the owner's thread uses it.

A slab has a word for each of its frames. That of a frame in use is its *owner*: the number of the
entry that points at it. That of a free frame is the next free one of the slab.

The compiled code takes addresses and no arrays, which would take twice as long to compile.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import IN_ORDER, load_entry, page_table_at, publish_entry
from tierstore._base.errors import CapacityError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    address_of,
    copy_bytes,
    int_record,
    load_item,
    load_u32,
    prefetch,
    record_reader,
    store_i32,
    store_item,
)
from tierstore._base.sizes import ceil_div, format_size
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.geometry import Geometry
from tierstore._memory.page_index import ENTRY_MASK
from tierstore._memory.page_table import NO_FRAME, PageTables, prefetch_rows

Ints = NDArray[np.int64]
NONE = -1
# Pages to move are scattered, so their entries and then their first lines are asked for early.
_ENTRY_AHEAD, _PAGE_AHEAD = 16, 8

MOVE = int_record(
    "table owner "
    "source "  # the address of the rows of a page that leaves the file, or of an update's patches
    "patch_count"
)
PATCH = int_record("offset source")  # of a row in its page, and the address of the new row
_SLAB = int_record(
    "group "  # NONE while it is empty or not committed
    "next "  # in its group's list of slabs that have room, or its tier's list of empty ones
    "first_entry owners used "
    "touched first_free"  # frames from `touched` on are new, and the free ones before form a list
)
_GROUP = int_record("frame_bytes slab_frames first_open")
_FRAMES = int_record(
    "page_tables entry_offsets table_count file_tier slab_bytes slabs groups "
    "table_groups "  # [tiers, tables]
    "first_empty "  # for each tier
    "touched "  # by all slabs
    "retired retired_count"  # where the frames are that pages have left, in bytes from the base
)
_move_at, _patch_at = map(record_reader, (MOVE, PATCH))
_slab_at, _group_at, _frames_at = map(record_reader, (_SLAB, _GROUP, _FRAMES))


class Frames:
    """The slabs of all arenas, which are numbered by address.

    `capacity_bytes` has one for each tier in memory. A tier after those is a file.
    """

    def __init__(
        self, page_tables: PageTables, geometry: Geometry, capacity_bytes: Sequence[int], slabs: int
    ) -> None:
        self.slab_bytes, self._page_tables = geometry.slab_bytes, page_tables
        tables, most_frames = len(page_tables.records), int(geometry.class_frames.max())
        # Sized for the smallest frames, but only the words of frames in use are ever touched.
        self._owners = linux.reserve(4 * slabs * most_frames, huge_pages=False)
        self.slabs = np.zeros(slabs, _SLAB)
        self.slabs["group"] = NONE
        self.slabs["owners"] = self._owners.address + 4 * most_frames * np.arange(slabs)
        self.table_groups, group_count = np.zeros((len(capacity_bytes), tables), np.int64), 0
        for own, capacity in zip(self.table_groups, capacity_bytes, strict=True):
            own[:] = group_count + geometry.groups(capacity)
            group_count = own.max() + 1
        self.groups = np.full(group_count, NONE, _GROUP)
        self.groups["frame_bytes"][self.table_groups] = geometry.class_bytes[geometry.table_class]
        self.groups["slab_frames"][self.table_groups] = geometry.class_frames[geometry.table_class]
        self.first_empty = np.full(len(capacity_bytes), NONE)
        self._retired = np.zeros(0, np.int64)
        self._record = record = np.zeros((), _FRAMES)
        self._address = address_of(record)
        record["page_tables"], record["table_count"] = page_tables.address, tables
        record["file_tier"], record["slab_bytes"] = len(capacity_bytes), self.slab_bytes
        record["entry_offsets"] = address_of(page_tables.entry_offsets)
        for name in ("slabs", "groups", "table_groups", "first_empty"):
            record[name] = address_of(getattr(self, name))
        # Compiling would take the GIL from lookups, so it is not left to the first move.
        self.move(0, np.zeros(0, MOVE), 0)
        self.free_retired(0)
        _hide_free(0, 0, 0, 0)

    @property
    def retired_count(self) -> int:
        """How many frames pages have left, and readers may still be using."""
        return int(self._record["retired_count"])

    @property
    def size_bytes(self) -> int:
        """The memory that the owners take."""
        return 4 * int(self._record["touched"])

    def load(self, table: int, first_page: int, tiers: NDArray[np.uint8], rows: int) -> None:
        """Copy consecutive pages from the address `rows`. A table's must come in order, from 0."""
        numbers = tiers.astype(np.int64)
        if not _load(self._address, table, first_page, address_of(numbers), len(numbers), rows):
            raise AssertionError("an arena ran out of the slabs that were committed for it")

    def move(self, tier: int, moves: NDArray[Any], most_bytes: int) -> tuple[int, int]:
        """Make ``MOVE``s until the tier has no frame or has had so many bytes, and count both.

        A page is copied and patched while readers still use its old frame. It is then published,
        and the old frame is retired.
        """
        self._make_room_to_retire(len(moves))
        return _move(self._address, tier, moves.ctypes.data, len(moves), most_bytes)

    def retire(self, table: int, entries: Ints) -> None:
        """Retire frames of a table that no entry points at any more."""
        self._make_room_to_retire(len(entries))
        offsets = entries * self._page_tables.records["page_bytes"][table]
        self._retired[self.retired_count :][: len(entries)] = offsets
        self._record["retired_count"] += len(entries)

    def free_retired(self, count: int) -> None:
        """Free the oldest retired frames, which no reader may still be using."""
        _free_retired(self._address, count)

    def owners_in(self, slab: int) -> Ints:
        """Return the owners of a slab's frames, none of which may be retired."""
        _, _, _, address, used, touched, first_free = self.slabs[slab].item()
        first = (address - self._owners.address) // 4
        owners = self._owners.array(np.uint32)[first : first + touched].astype(np.int64)
        _hide_free(address, first_free, touched - used, address_of(owners))
        return owners[owners != NONE]

    def set_owners(self, table: int, entries: Ints, owners: Ints) -> None:
        """Note which entries point at some frames of a table."""
        slabs = entries * self._page_tables.records["page_bytes"][table] // self.slab_bytes
        firsts = (self.slabs["owners"][slabs] - self._owners.address) // 4
        self._owners.array(np.uint32)[firsts + entries - self.slabs["first_entry"][slabs]] = owners

    def close(self) -> None:
        """Give back the allocator's own memory. Nothing may be called after this."""
        self._owners.close()

    def _make_room_to_retire(self, count: int) -> None:
        if (held := self.retired_count) + count > len(self._retired):
            retired = np.empty(2 * held + count, np.int64)
            retired[:held] = self._retired[:held]
            self._retired, self._record["retired"] = retired, address_of(retired)


class Arena:
    """A tier's slabs: the bytes `span` from the address `base`, on one backing."""

    def __init__(self, tier: int, backing: Backing, frames: Frames, base: int, span: range) -> None:
        self.tier, self._backing, self._frames = tier, backing, frames
        self.groups = range(frames.table_groups[tier].min(), frames.table_groups[tier].max() + 1)
        self._address, self._first = base + span.start, span.start // frames.slab_bytes
        self._slabs = frames.slabs[self._first : span.stop // frames.slab_bytes]
        self._committed = np.zeros(len(self._slabs), np.bool_)

    @property
    def committed_slabs(self) -> int:
        """The number of slabs that may hold memory."""
        return int(np.count_nonzero(self._committed))

    def committed_addresses(self) -> Ints:
        """Return where those slabs start."""
        return self._address + np.flatnonzero(self._committed) * self._frames.slab_bytes

    def grow_to(self, slabs: int) -> None:
        """Have at least so many slabs committed, or raise ``CapacityError``."""
        if (missing := slabs - self.committed_slabs) <= 0:
            return
        if slabs > len(self._slabs):
            size = format_size(len(self._slabs) * self._frames.slab_bytes)
            raise CapacityError(
                f"tier {self.tier} has addresses for only {size}: a reload makes new ones"
            )
        try:
            for run, address, size_bytes in self._runs(np.flatnonzero(~self._committed)[:missing]):
                self._backing.commit(address, size_bytes)
                self._committed[run] = True
        finally:
            self._relink_empty()

    def shrink_to(self, slabs: int) -> None:
        """Release empty slabs while more than so many are committed."""
        if (excess := self.committed_slabs - slabs) <= 0:
            return
        for run, address, size_bytes in self._runs(self._empty()[-excess:]):
            self._backing.release(address, size_bytes)
            self._committed[run] = False
        self._relink_empty()

    def close_sparse_slabs(self) -> Ints:
        """Stop allocating from the slabs that the rest can absorb, and return their owners."""
        used, owners = self._slabs["used"], [np.zeros(0, np.int64)]
        for group, slabs in self._by_group():
            slabs = slabs[np.argsort(-used[slabs], kind="stable")]
            kept = slabs[: ceil_div(int(used[slabs].sum()), int(group["slab_frames"]))]
            group["first_open"] = self._link(kept[used[kept] < group["slab_frames"]])
            # None of the others is full, so freeing their frames will not reopen them.
            owners += map(self._frames.owners_in, self._first + slabs[len(kept) :])
        return np.concatenate(owners)

    def reopen(self) -> None:
        """After compacting, however far that got: list every slab that is empty or has room."""
        used = self._slabs["used"]
        self._slabs["group"][used == 0] = NONE
        for group, slabs in self._by_group():
            group["first_open"] = self._link(slabs[used[slabs] < group["slab_frames"]])
        self._relink_empty()

    def _by_group(self) -> Iterator[tuple[Any, Ints]]:
        groups = self._slabs["group"].copy()
        for number in self.groups:
            yield self._frames.groups[number], np.flatnonzero(groups == number)

    def _empty(self) -> Ints:
        return np.flatnonzero(self._committed & (self._slabs["group"] == NONE))

    def _relink_empty(self) -> None:
        self._frames.first_empty[self.tier] = self._link(self._empty())

    def _link(self, slabs: Ints) -> int:
        chain = np.append(self._first + slabs, NONE)
        self._slabs["next"][slabs] = chain[1:]
        return int(chain[0])

    def _runs(self, slabs: Ints) -> Iterator[tuple[Ints, int, int]]:
        """Yield runs of adjacent slabs, each with its address and size."""
        slab_bytes = self._frames.slab_bytes
        for run in np.split(slabs, np.flatnonzero(np.diff(slabs) != 1) + 1):
            if len(run):
                yield run, self._address + int(run[0]) * slab_bytes, len(run) * slab_bytes


@inline
def _allocate(frames: Any, tier: int, table: int, owner: int) -> int:
    """Return a free frame for a page of a table, or `NO_FRAME` if the tier has none."""
    number = load_item(frames.table_groups, np.int64, tier * frames.table_count + table)
    group = _group_at(frames.groups, number)
    if group.first_open == NONE:
        group.first_open = load_item(frames.first_empty, np.int64, tier)
        if group.first_open == NONE:
            return NO_FRAME
        slab = _slab_at(frames.slabs, group.first_open)
        store_item(frames.first_empty, np.int64, tier, slab.next)
        frames.touched -= slab.touched
        slab.group, slab.next, slab.touched = number, NONE, 0
        slab.first_entry = -(-group.first_open * frames.slab_bytes // group.frame_bytes)
    slab = _slab_at(frames.slabs, group.first_open)
    if slab.used < slab.touched:
        frame = slab.first_free
        slab.first_free = load_u32(slab.owners + 4 * frame)
    else:
        frame = slab.touched
        slab.touched += 1
        frames.touched += 1
    store_i32(slab.owners + 4 * frame, owner)
    slab.used += 1
    if slab.used == group.slab_frames:
        group.first_open = slab.next
    return slab.first_entry + frame


@jit
def _free_retired(address: int, count: int) -> None:
    frames = _frames_at(address, 0)
    for index in range(count):
        offset = load_item(frames.retired, np.int64, index)
        number = offset // frames.slab_bytes
        slab = _slab_at(frames.slabs, number)
        group = _group_at(frames.groups, slab.group)
        frame = offset // group.frame_bytes - slab.first_entry
        store_i32(slab.owners + 4 * frame, slab.first_free)
        slab.first_free = frame
        if slab.used == group.slab_frames:
            slab.next, group.first_open = group.first_open, number
        slab.used -= 1
    frames.retired_count -= count
    for index in range(frames.retired_count):
        offset = load_item(frames.retired, np.int64, count + index)
        store_item(frames.retired, np.int64, index, offset)


@jit
def _hide_free(owners: int, frame: int, count: int, copy: int) -> None:
    """In an int64 copy of a slab's words, write `NONE` for the list of free frames."""
    for _ in range(count):
        store_item(copy, np.int64, frame, NONE)
        frame = load_u32(owners + 4 * frame)


@jit
def _load(address: int, number: int, first_page: int, tiers: int, count: int, rows: int) -> bool:
    frames = _frames_at(address, 0)
    table = page_table_at(frames.page_tables, number)
    for index in range(count):
        page, tier = first_page + index, load_item(tiers, np.int64, index)
        entry = _allocate(frames, tier, number, table.first_page + page)
        if entry == NO_FRAME:
            return False
        size = min(table.page_bytes, table.rows * table.row_bytes - page * table.page_bytes)
        copy_bytes(table.base + entry * table.page_bytes, rows + index * table.page_bytes, size)
        publish_entry(table, page, entry)
        if page == 0 or entry != load_entry(table.entries, table.entry_bytes, IN_ORDER) + page:
            publish_entry(table, IN_ORDER, 0 if page else entry)
    return True


@inline
def _position(frames: Any, move: Any) -> int:
    """Return which of its table's entries a move changes."""
    return move.owner - load_item(frames.entry_offsets, np.int64, move.table)


@inline
def _look_ahead(frames: Any, later: Any, sooner: Any) -> None:
    table = page_table_at(frames.page_tables, later.table)
    prefetch(table.entries + _position(frames, later) * table.entry_bytes)
    table = page_table_at(frames.page_tables, sooner.table)
    entry = load_entry(table.entries, table.entry_bytes, _position(frames, sooner)) & ENTRY_MASK
    if entry != NO_FRAME:
        prefetch_rows(table.base + entry * table.page_bytes, table.page_bytes)


@jit
def _move(address: int, tier: int, moves: int, count: int, most_bytes: int) -> tuple[int, int]:
    frames, moved, moved_bytes = _frames_at(address, 0), 0, 0
    while moved < count and moved_bytes < most_bytes:
        if moved + _ENTRY_AHEAD < count:
            later = _move_at(moves, moved + _ENTRY_AHEAD)
            _look_ahead(frames, later, _move_at(moves, moved + _PAGE_AHEAD))
        move = _move_at(moves, moved)
        table, position = page_table_at(frames.page_tables, move.table), _position(frames, move)
        word = load_entry(table.entries, table.entry_bytes, position)  # in an index, tagged
        old, new, size = word & ENTRY_MASK, NO_FRAME, table.page_bytes
        if tier != frames.file_tier:
            new = _allocate(frames, tier, move.table, move.owner)
            if new == NO_FRAME:
                break
            frame = table.base + new * size
            copy_bytes(frame, move.source if old == NO_FRAME else table.base + old * size, size)
            for index in range(move.patch_count):
                patch = _patch_at(move.source, index)
                copy_bytes(frame + patch.offset, patch.source, table.row_bytes)
        # A needless store would take the line from every reader's cache.
        if not table.origin and load_entry(table.entries, table.entry_bytes, IN_ORDER):
            publish_entry(table, IN_ORDER, 0)
        publish_entry(table, position, word - old + new)
        if old != NO_FRAME:
            store_item(frames.retired, np.int64, frames.retired_count, old * size)
            frames.retired_count += 1
        moved, moved_bytes = moved + 1, moved_bytes + size
    return moved, moved_bytes
