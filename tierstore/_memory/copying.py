"""Compiled code that copies pages: in at the start, between frames, and out again."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.entries import IN_ORDER, load_entry, page_table_at, publish_entry
from tierstore._base.jit import inline, jit
from tierstore._base.raw import copy_bytes, prefetch
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._memory.arena import NONE, Frames, allocate, free, set_owner, word_of
from tierstore._memory.page_index import ENTRY_MASK, NO_CELL
from tierstore._memory.page_table import NO_FRAME

# Pages to move are scattered, so their entries and then their first lines are asked for early.
_ENTRY_AHEAD, _PAGE_AHEAD, _PREFETCHED_BYTES = 16, 8, 512


class Patches(NamedTuple):
    """New rows for the pages of a `Transfer`. All empty for a plain move."""

    starts: NDArray[np.int64]
    """Page ``i`` gets patches ``starts[i]:starts[i + 1]``, in order."""
    slots: NDArray[np.int64]
    """The row within the page."""
    rows: NDArray[np.int64]
    """The address of the new row."""


class Transfer(NamedTuple):
    """Pages on their way to new frames, grouped by target tier."""

    numbers: NDArray[np.int64]
    """Of their entries."""
    tables: NDArray[np.int64]
    cursors: NDArray[np.int64]
    """For each tier, the next of its pages."""
    ends: NDArray[np.int64]
    patches: Patches
    sources: NDArray[np.int64]
    """For each page that is to leave the file, where its rows are now, or 0 if not yet read."""


class Retired(NamedTuple):
    """Frames that moves have left behind."""

    frames: NDArray[np.int64]
    """``[room, 2]``: the size class and the entry."""
    length: NDArray[np.int64]
    """One number, which compiled code keeps, so that no exception can lose a frame."""


@inline
def _frame(table: Any, entry: int) -> int:
    return table.base + entry * table.page_bytes


@inline
def _retire(retired: Retired, size_class: int, entry: int) -> None:
    at = retired.length[0]
    retired.frames[at, 0], retired.frames[at, 1] = size_class, entry
    retired.length[0] += 1


@inline
def _look_ahead(frames: Frames, transfer: Transfer, index: int, end: int) -> None:
    if index + _ENTRY_AHEAD < end:
        table_index = transfer.tables[index + _ENTRY_AHEAD]
        table = page_table_at(frames.page_tables, table_index)
        own = transfer.numbers[index + _ENTRY_AHEAD] - frames.entry_offsets[table_index]
        prefetch(table.entries + own * table.entry_bytes)
        table_index = transfer.tables[index + _PAGE_AHEAD]
        table = page_table_at(frames.page_tables, table_index)
        entry = word_of(frames, table_index, transfer.numbers[index + _PAGE_AHEAD]) & ENTRY_MASK
        for line in range(
            0, min(table.page_bytes, _PREFETCHED_BYTES) * (entry != NO_FRAME), CACHE_LINE_BYTES
        ):
            prefetch(_frame(table, entry) + line)


@jit
def run_wave(
    frames: Frames,
    transfer: Transfer,
    retired: Retired,
    file_tier: int,
    wave_pages: int,
    wave_bytes: int,
) -> tuple[int, int]:
    """Move pages until each tier runs out of frames or of its share of the wave.

    A page is copied and patched while readers still use its old frame, then published. The old
    frame is retired. Returns the pages moved, and their bytes.
    """
    moved = moved_bytes = 0
    patches, tiers = transfer.patches, len(transfer.cursors)
    for tier in range(tiers):
        copied_bytes, limit = 0, moved + wave_pages
        end = transfer.ends[tier]
        while transfer.cursors[tier] < end and copied_bytes < wave_bytes and moved < limit:
            index = transfer.cursors[tier]
            _look_ahead(frames, transfer, index, end)
            table_index, number = transfer.tables[index], transfer.numbers[index]
            table = page_table_at(frames.page_tables, table_index)
            word = word_of(frames, table_index, number)
            old, new = word & ENTRY_MASK, NO_FRAME
            if tier != file_tier:
                source = transfer.sources[index] if old == NO_FRAME else _frame(table, old)
                if not source:
                    break
                new = allocate(frames, tier, table_index, number)
                if new == NONE:
                    break
                copy_bytes(_frame(table, new), source, table.page_bytes)
                if len(patches.starts):
                    for patch in range(patches.starts[index], patches.starts[index + 1]):
                        row = _frame(table, new) + patches.slots[patch] * table.row_bytes
                        copy_bytes(row, patches.rows[patch], table.row_bytes)
            # A needless store would take the line from every reader's cache.
            if file_tier == NONE and load_entry(table.entries, table.entry_bytes, IN_ORDER):
                publish_entry(table, IN_ORDER, 0)
            publish_entry(table, number - frames.entry_offsets[table_index], word - old + new)
            if old != NO_FRAME:
                _retire(retired, frames.table_class[table_index], old)
            transfer.cursors[tier] += 1
            copied_bytes += table.page_bytes
            moved += 1
        moved_bytes += copied_bytes
    return moved, moved_bytes


# It allocates nothing, and Numba's atomic reference counts of its arrays took half of its time.
run_wave.targetoptions["_nrt"] = False


@jit
def restore_entries(
    frames: Frames,
    table_index: int,
    cells: NDArray[np.int64],
    entries: NDArray[np.int64],
    retired: Retired,
) -> None:
    """Put entries into their pages' new cells, and retire the frames of pages that have none."""
    table = page_table_at(frames.page_tables, table_index)
    size_class = frames.table_class[table_index]
    for index, cell in enumerate(cells):
        if cell == NO_CELL:
            _retire(retired, size_class, entries[index])
        else:
            word = word_of(frames, table_index, cell) | entries[index]
            publish_entry(table, cell - frames.entry_offsets[table_index], word)
            set_owner(frames, size_class, entries[index], cell)


@jit
def free_retired(frames: Frames, retired: Retired, count: int) -> None:
    """Free the oldest retired frames, which no reader may still be using."""
    for index in range(count):
        free(frames, retired.frames[index, 0], retired.frames[index, 1])
    retired.length[0] -= count
    for index in range(retired.length[0]):
        for field in range(2):
            retired.frames[index, field] = retired.frames[count + index, field]


@jit
def load_pages(
    frames: Frames, table_index: int, first_page: int, tiers: NDArray[np.uint8], rows: int
) -> bool:
    """Copy consecutive pages from the address `rows` into `tiers`. Returns whether all fitted.

    A table's pages must come in order, from page 0: that is how `IN_ORDER` is found.
    """
    table = page_table_at(frames.page_tables, table_index)
    for index in range(len(tiers)):
        page = first_page + index
        entry = allocate(frames, np.int64(tiers[index]), table_index, table.first_page + page)
        if entry == NONE:
            return False
        frame = _frame(table, entry)
        left_bytes = table.rows * table.row_bytes - page * table.page_bytes
        copy_bytes(frame, rows + index * table.page_bytes, min(table.page_bytes, left_bytes))
        publish_entry(table, page, entry)
        if page == 0 or entry != load_entry(table.entries, table.entry_bytes, IN_ORDER) + page:
            publish_entry(table, IN_ORDER, 0 if page else entry)
    return True


@jit
def read_rows(
    gate: int, page_tables: int, table_index: int, rows: NDArray[np.int64], out: int
) -> bool:
    """Copy stored rows to the address `out`, as a reader. Returns whether the gate was open."""
    ticket = enter(gate)
    if ticket == CLOSED:
        return False
    table = page_table_at(page_tables, table_index)
    for index in range(len(rows)):
        source = _row_address(page_tables, table_index, rows[index])
        copy_bytes(out + index * table.row_bytes, source, table.row_bytes)
    leave(ticket)
    return True


@inline
def _row_address(page_tables: int, table_index: int, row: int) -> int:
    table = page_table_at(page_tables, table_index)
    page = row >> table.page_shift
    frame = _frame(table, load_entry(table.entries, table.entry_bytes, page))
    return frame + (row - (page << table.page_shift)) * table.row_bytes


@jit
def write_free_rows(
    page_tables: int, table_index: int, rows: NDArray[np.int64], places: NDArray[np.int64], new: int
) -> None:
    """Copy, in order, row ``place`` at the address `new` to the table's row ``rows[place]``.

    No key has those rows yet, so no reader sees them. Every page must have a frame, and this must
    run on the thread that moves pages.
    """
    table, last = page_table_at(page_tables, table_index), len(places) - 1
    for at, place in enumerate(places):
        page = rows[places[min(at + _ENTRY_AHEAD, last)]] >> table.page_shift
        prefetch(table.entries + page * table.entry_bytes)
        ahead = _row_address(page_tables, table_index, rows[places[min(at + _PAGE_AHEAD, last)]])
        for line in range(0, min(table.row_bytes, _PREFETCHED_BYTES), CACHE_LINE_BYTES):
            prefetch(ahead + line)
        target = _row_address(page_tables, table_index, rows[place])
        copy_bytes(target, new + place * table.row_bytes, table.row_bytes)
