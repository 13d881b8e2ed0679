"""Shows a policy a bounded number of the pages of a store over a file.

The *tracked* pages are those that the cells of a `PageIndex` name: all that are in memory, and
about twice as many others. To the policy they are an ordinary layout, in which a page's number
stands for a cell. A page that is read and is not tracked takes the cell of the least read page of
its set that is not in memory. Where all of a table's pages are tracked, each keeps its own number.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import address_of
from tierstore._base.shapes import MAX_PAGES
from tierstore._base.sizes import ceil_div
from tierstore._engine.counts import PageCounts, most_read
from tierstore._engine.heat import CHUNK_PAGES, Heat, TableHeat, heat_chunks, heat_dtype
from tierstore._engine.protocol import Layout
from tierstore._memory.page_index import (
    MOST_PAGES_A_SET,
    NO_CELL,
    WAYS,
    PageIndex,
    cell_of,
    index_bytes,
    rename,
    set_of,
    sets_at,
    sets_for,
)

Ints = NDArray[np.int64]

LEAST_TRACKED = 1 << 19
"""So many take 8 MiB. A model of fewer pages is tracked whole."""
TRACKED_BYTES = 15
"""For each tracked page: its cell, its count here, its tier, and a built-in policy's history."""
UNTRACKED = -1
# Tracked pages for each page in memory: over all tables, at least in each, and too few to go on.
_USUAL, _LEAST, _CROWDED = 3, 2.5, 2
# In epochs. A table that has become hot takes a few new layouts in a row to get all the memory.
_LEAST_WAIT, _MOST_WAIT = 1 / 8, 256

# A count is in 64ths of a read, under a bit that marks the pages of the present epoch.
_ONE_READ, _IS_READ = 64, 1 << 15
_MOST_COUNT = _IS_READ - 1
# Counts lose an eighth after this many sampled ids for each tracked page.
_DECAY_IDS = 4
# An epoch takes about a second of the core's allowed share for the least, so more gains nothing.
_LEAST_EPOCH_PAGES, _TRACKED_AN_EPOCH_PAGE = 1 << 16, 64
# The heat of a page that fills free memory at a start, and the least that counts as any.
_FILLER, _LEAST_HEAT = 1e-7, 1e-5
_HEAT_CLASSES = 1 << 11


def tracked_pages(layout: Layout, held: Ints | None = None, least: int = LEAST_TRACKED) -> Ints:
    """Return how many pages of each table are tracked, if so many of them are `held` in memory."""
    pages = layout.table_pages
    held = _filled(layout, np.zeros_like(pages)) if held is None else held
    tracked = np.minimum(pages, np.ceil(_LEAST * held).astype(np.int64))
    tracked += _share_evenly(max(_USUAL * held.sum(), least) - tracked.sum(), pages - tracked)
    return np.minimum(pages, WAYS * sets_for(np.maximum(tracked, pages // MOST_PAGES_A_SET * 16)))


def most_sets(layout: Layout, memory_bytes: int) -> int:
    """Return a bound on the sets that `tracked_pages` asks for, with up to so much memory."""
    pages = layout.table_pages
    held = np.minimum(pages, memory_bytes // layout.page_bytes).sum()
    cells = min(pages.sum(), _USUAL * held + LEAST_TRACKED + 16 * pages.sum() // MOST_PAGES_A_SET)
    return int(ceil_div(cells, WAYS)) + 3 * len(pages)


class Tracker:
    """Chooses the tracked pages of `model`, the layout of all pages, and numbers them.

    With no `index`, as in a replay, it has one of its own. With `is_frugal`, the policy is shown
    only an epoch's `most_pages`. A model of up to `least` pages is tracked whole.
    """

    layout: Layout
    """What the policy is shown, once `lay_out` has been called."""

    def __init__(
        self,
        model: Layout,
        index: PageIndex | None = None,
        least: int = LEAST_TRACKED,
        *,
        is_frugal: bool = False,
    ) -> None:
        if index is None:
            tables, memory_bytes = len(model.table_names), int(model.capacity_bytes[:-1].sum())
            size_bytes = index_bytes(tables, most_sets(model, memory_bytes))
            index = PageIndex(np.zeros(size_bytes // 8, np.int64), tables)
        self.index, self._model, self._least, self._ids = index, model, least, 0
        self._counts, self._wait, self._waited = np.zeros(0, np.uint16), _LEAST_WAIT, 0
        self._rng = np.random.default_rng(model.seed) if is_frugal else None

    @property
    def size_bytes(self) -> int:
        """The memory that it keeps beside the index."""
        return self._counts.nbytes

    @property
    def most_pages(self) -> int:
        """The pages that an epoch can afford. While it runs, each takes about 150 bytes."""
        return _LEAST_EPOCH_PAGES + self.layout.page_count // _TRACKED_AN_EPOCH_PAGE

    @property
    def untracked(self) -> Ints:
        """How many pages of each table are not tracked."""
        return self._model.table_pages - self.layout.table_pages

    def is_due(self, resident_pages: Ints, is_needed: bool) -> bool:
        """After an epoch, return whether to `lay_out` anew.

        That is needed too if a table has so many pages in memory that too few others are tracked.
        Lookups miss while it runs, so the wait doubles for as long as it does not help.
        """
        held, tracked = resident_pages[:, :-1].sum(axis=1), self.layout.table_pages
        is_crowded = self.untracked[_CROWDED * held > tracked].any()
        self._waited += 1
        if not (is_needed or is_crowded) or self._waited < self._wait:
            return False
        has_helped = self._waited > 2 * max(self._wait, 1)
        self._wait, self._waited = _LEAST_WAIT if has_helped else min(2 * self._wait, _MOST_WAIT), 0
        return True

    def lay_out(self, model: Layout, heat: Heat | None) -> Layout:
        """Track the hottest pages from now on. Returns the policy's layout, with their heat."""
        pages, capacities = model.table_pages, model.capacity_bytes.copy()
        held = _filled(model, _hottest(model, heat if heat and pages.sum() > self._least else {}))
        tracked = tracked_pages(model, held, self._least)
        if tracked.sum() > MAX_PAGES:
            raise InvalidValueError(
                f"the memory tiers hold over {MAX_PAGES // _USUAL:,} pages: raise page_rows"
            )
        untracked_bytes = (pages - tracked) @ model.page_bytes
        capacities[-1] = max(capacities[-1] - untracked_bytes, 0)
        offsets = np.append(0, tracked.cumsum())
        with self.index.laid_out(sets_for(tracked)):
            self._model = model
            self.layout = replace(model, page_offsets=offsets, capacity_bytes=capacities)
            self._counts = self._counts[:0].copy()  # so that the old and the new are not both held
            self._counts = np.zeros(self.index.cell_offsets[-1], np.uint16)
            is_shared = len(pages) > 1 and untracked_bytes > 0
            if heat is None and not is_shared:
                return self.layout
            values = np.zeros(self.layout.page_count, heat_dtype(heat or {}))
            for table, listed, chunk in heat_chunks(model, heat or {}):
                own = values[offsets[table] :]
                _seed(*self._sets_of(table), np.array(listed), chunk.astype(values.dtype), own)
        # Or a policy would fill the free memory with all that is tracked of the first tables.
        for own, count in zip(np.split(values, offsets[1:-1]), held * is_shared, strict=True):
            own[np.flatnonzero(own[:count] == 0)[: max(count - np.count_nonzero(own), 0)]] = _FILLER
        return replace(self.layout, heat=values)

    def track(self, read: PageCounts, placement: NDArray[np.uint8]) -> tuple[PageCounts, Ints]:
        """Return what was read of the tracked pages, and the numbers that other pages now have."""
        if self._rng is not None:
            read = most_read(read, self.most_pages, self._rng)
        if not self.untracked.any():
            return read, np.zeros(0, np.int64)
        steps, self._ids = divmod(
            self._ids + int(read.counts.sum()), _DECAY_IDS * len(self._counts)
        )
        for _ in range(min(steps, 64)):
            _decay(self._counts)
        numbers, is_new = read.pages.copy(), np.zeros(len(read.pages), np.bool_)
        for table, own in _by_table(self._model, read.pages, None):
            first, last = self.layout.page_offsets[table], self.layout.tier_count - 1
            numbers[own] -= self._model.page_offsets[table]
            arrays = numbers[own], read.counts[own].astype(np.int64), is_new[own]
            _track(*self._sets_of(table), *arrays, placement[first:], last, first)
        order = np.argsort(numbers)[np.count_nonzero(numbers == UNTRACKED) :]
        numbers = numbers[order]
        return replace(read, pages=numbers, counts=read.counts[order]), numbers[is_new[order]]

    def numbers_of(self, pages: Ints) -> Ints:
        """Return the policy's number for each of the model's ascending pages, or `UNTRACKED`."""
        numbers, sets, firsts = pages.copy(), self.index.sets, self.index.cell_offsets
        for table, own in _by_table(self._model, pages):
            cells = self.index.find(table, pages[own] - self._model.page_offsets[table])
            own_sets, ways = np.divmod(cells - firsts[table], WAYS)
            found = self.layout.page_offsets[table] + ways * sets[table] + own_sets
            numbers[own] = np.where(cells == NO_CELL, UNTRACKED, found)
        return numbers

    def pages_of(self, numbers: Ints) -> Ints:
        """Return the model's page for each of the policy's ascending numbers."""
        pages, sets, firsts = numbers.copy(), self.index.sets, self.index.cell_offsets
        for table, own in _by_table(self.layout, numbers):
            ways, own_sets = np.divmod(numbers[own] - self.layout.page_offsets[table], sets[table])
            cells = firsts[table] + WAYS * own_sets + ways
            pages[own] = self._model.page_offsets[table] + self.index.pages_of(table, cells)
        return pages

    def heat_by_table(self, values: NDArray[Any], placement: NDArray[np.uint8] | None) -> Heat:
        """Return a copy of the heat of the pages that have any, and of tables tracked whole.

        With a `placement`, a table that is not tracked whole lists only pages in memory.
        """
        heat, offsets, untracked = {}, self.layout.page_offsets, self.untracked
        for table, name in enumerate(self.layout.table_names):
            own, page_rows = slice(*offsets[table : table + 2]), int(self.layout.page_rows[table])
            if not untracked[table]:
                heat[name] = TableHeat.of(page_rows, values[own].copy())
                continue
            is_listed = (values[own] > _LEAST_HEAT) | (values[own] < 0)
            if placement is not None:
                is_listed &= placement[own] < self.layout.tier_count - 1
            pages, first = np.flatnonzero(is_listed), self._model.page_offsets[table]
            heat[name] = TableHeat.of(page_rows, values[own][pages], pages)
            for chunk in np.array_split(pages, len(pages) // CHUNK_PAGES + 1):
                chunk[:] = self.pages_of(chunk + own.start) - first
        return heat

    def _sets_of(self, table: int) -> tuple[int, int, NDArray[np.uint16]]:
        return address_of(self.index.cells), self.index.place(table), self._counts


def _by_table(
    layout: Layout, pages: Ints, most: int | None = CHUNK_PAGES
) -> Iterator[tuple[int, slice]]:
    """Yield runs of ascending pages that lie in one table, short ones unless `most` is None."""
    bounds = np.searchsorted(pages, layout.page_offsets).tolist()
    for table, (start, stop) in enumerate(itertools.pairwise(bounds)):
        for first in range(start, stop, step := most or len(pages) + 1):
            yield table, slice(first, min(first + step, stop))


def _share_evenly(total: int, most: Ints) -> Ints:
    """Return equal parts of `total`, each cut to its `most`, with what is cut going to the rest."""
    ordered = np.sort(most)
    levels = (total - ordered.cumsum() + ordered) // np.arange(len(most), 0, -1)
    return np.minimum(most, int(levels.max(initial=0)))


def _hottest(model: Layout, heat: Heat) -> Ints:
    """Return about how many pages of each table are among the hottest that fit in memory."""
    classes = np.zeros((len(model.table_names), _HEAT_CLASSES), np.int64)
    for table, _, values in heat_chunks(model, heat):
        # Floats above 0 have the same order as their bits.
        keys = (np.minimum(values[values > 0], 1e30) / model.page_bytes[table]).astype(np.float32)
        classes[table] += np.bincount(keys.view(np.int32) >> 20, minlength=_HEAT_CLASSES)
    # Hottest first, and of equally hot pages those of the first tables, as policies take them.
    sizes = (classes[:, ::-1].T * model.page_bytes).ravel()
    taken = np.clip(model.capacity_bytes[:-1].sum() - (sizes.cumsum() - sizes), 0, sizes)
    held = taken.reshape(_HEAT_CLASSES, -1).sum(axis=0) // model.page_bytes
    return np.minimum(held, model.table_pages)


def _filled(model: Layout, held: Ints) -> Ints:
    """Return each table's pages in a full memory: in proportion to `held`, and then evenly."""
    pages, sizes = model.table_pages, model.page_bytes
    room_bytes = int(model.capacity_bytes[:-1].sum())
    held = np.minimum(pages, held * (room_bytes / max(int(held @ sizes), 1))).astype(np.int64)
    return held + _share_evenly(room_bytes - int(held @ sizes), (pages - held) * sizes) // sizes


@inline
def _number(cell: int, first_set: int, sets: int) -> int:
    """Return a cell's number in its table. Way by way, so that the first pages fill no set."""
    return cell % WAYS * sets + cell // WAYS - first_set


@jit
def _seed(
    cells: int,
    place: int,
    counts: NDArray[np.uint16],
    pages: Ints,
    given: NDArray[Any],
    heat: NDArray[Any],
) -> None:
    """Give each page the cell of the coldest page of its set, if it is hotter."""
    first, sets = sets_at(place)
    for index in range(len(pages)):
        own_set, tag = set_of(pages[index], sets, 1 / sets)
        cell = cell_of(cells, first + own_set, tag)
        if cell == NO_CELL:
            cell = WAYS * (first + own_set)
            for other in range(cell + 1, cell + WAYS):
                is_colder = heat[_number(other, first, sets)] < heat[_number(cell, first, sets)]
                if not counts[other] or (counts[cell] and is_colder):
                    cell = other
        number = _number(cell, first, sets)
        if not counts[cell] or given[index] > heat[number]:
            rename(cells, cell, tag)
            counts[cell], heat[number] = _ONE_READ if given[index] else 1, given[index]


@jit
def _track(
    cells: int,
    place: int,
    counts: NDArray[np.uint16],
    pages: Ints,
    reads: Ints,
    is_new: NDArray[np.bool_],
    placement: NDArray[np.uint8],
    last_tier: int,
    first_number: int,
) -> None:
    """Count an epoch's reads of one table, and turn its `pages` into the policy's numbers."""
    first, sets = sets_at(place)
    for index in range(len(pages)):
        own_set, tag = set_of(pages[index], sets, 1 / sets)
        cell = cell_of(cells, first + own_set, tag)
        is_new[index] = cell == NO_CELL
        if cell != NO_CELL:
            counts[cell] = min(counts[cell] + _ONE_READ * reads[index], _MOST_COUNT) | _IS_READ
    for index in range(len(pages)):
        if is_new[index]:
            own_set, tag = set_of(pages[index], sets, 1 / sets)
            cell, least, count = NO_CELL, _IS_READ, min(_ONE_READ * reads[index], _MOST_COUNT)
            for other in range(WAYS * (first + own_set), WAYS * (first + own_set + 1)):
                is_in_file = placement[_number(other, first, sets)] == last_tier
                if is_in_file and counts[other] & _MOST_COUNT < least:
                    cell, least = other, counts[other] & _MOST_COUNT
            # Pages that this epoch read give way only to hotter ones, so a scan takes one cell.
            if cell != NO_CELL and (count > least or not counts[cell] & _IS_READ):
                rename(cells, cell, tag)
                counts[cell] = count | _IS_READ
    for index in range(len(pages)):
        own_set, tag = set_of(pages[index], sets, 1 / sets)
        cell, pages[index] = cell_of(cells, first + own_set, tag), UNTRACKED
        if cell != NO_CELL:
            counts[cell] &= _MOST_COUNT
            pages[index] = first_number + _number(cell, first, sets)


@jit
def _decay(counts: NDArray[np.uint16]) -> None:
    for cell in range(len(counts)):
        counts[cell] -= counts[cell] + 7 >> 3
