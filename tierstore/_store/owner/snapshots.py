"""Lets a save write the rows as they were when it began, while updates go on."""

import collections
import functools
import heapq
import itertools
import os
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import UnsupportedError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB
from tierstore._engine.heat import Heat
from tierstore._store.keyed import Keys
from tierstore._store.saving import write_store
from tierstore._store.segment.segment import Segment
from tierstore._store.table import Table
from tierstore._store.tier import is_file_tier

# Below this size, or past this share, reading the hot pages where they lie is about as fast.
_LEAST_COPIED_MODEL_BYTES, _MOST_COPIED_SHARE = 32 * MIB, 1 / 4


class Snapshot:
    """Holds the old contents of the rows that were updated before the save reached them.

    The owner's thread calls `keep` before it changes rows, and the saving thread calls `read`, with
    each table's rows in order.
    """

    def __init__(self, segment: Segment, keys: Mapping[str, Keys]) -> None:
        self._segment, self.keys = segment, keys
        self._read_to = dict.fromkeys(segment.tables, 0)
        self._is_kept: dict[str, NDArray[np.uint8]] = {}
        self._arrived: dict[str, collections.deque[tuple[NDArray[np.int64], Packed]]] = {
            name: collections.deque() for name in segment.tables
        }
        # By first row, so that a chunk looks only at those that reach into it.
        self._waiting: dict[str, list[tuple[int, int, NDArray[np.int64], Packed]]] = {
            name: [] for name in segment.tables
        }
        self._serial = itertools.count()

    def keep(self, name: str, rows: NDArray[np.int64]) -> None:
        """Copy rows that are about to change, unless they are saved or kept already."""
        if name not in self._is_kept:
            self._is_kept[name] = np.zeros(self._segment.shapes[name].rows // 8 + 1, np.uint8)
        is_kept, rows = self._is_kept[name], np.unique(rows[rows >= self._read_to[name]])
        if len(rows := rows[is_kept[rows >> 3] >> (rows & 7) & 1 == 0]):
            self._arrived[name].append((rows, self._segment.packed_rows(name, rows)))
            np.bitwise_or.at(is_kept, rows >> 3, (1 << (rows & 7)).astype(np.uint8))

    def read(self, name: str, start: int, stop: int) -> Packed:
        """Return stored rows as they were."""
        packed = self._segment.packed_range(name, start, stop)
        # Any row that was read in its new state was kept before that, and so has arrived.
        arrived, waiting = self._arrived[name], self._waiting[name]
        while arrived:
            self._wait(name, *arrived.popleft())
        while waiting and waiting[0][0] < stop:
            _, _, rows, old = heapq.heappop(waiting)
            first, end = np.searchsorted(rows, [start, stop])
            packed[rows[first:end] - start] = old[first:end]
            self._wait(name, rows[end:], old[end:])
        self._read_to[name] = stop
        return packed

    def _wait(self, name: str, rows: NDArray[np.int64], old: Packed) -> None:
        if len(rows):
            heapq.heappush(self._waiting[name], (int(rows[0]), next(self._serial), rows, old))


def save_segment(
    path: str | os.PathLike[str],
    segment: Segment,
    heat: Heat | None,
    keys: Mapping[str, Keys],
    read: Callable[[str, int, int], Packed],
    state: NDArray[np.uint8] | None,
) -> str:
    """Save a segment's tables, whose rows come from ``read(table, start, stop)``.

    `state` takes the place of the segment's own. Returns the save's fingerprint.
    """
    if segment.counters["partly_reloaded"]:
        raise UnsupportedError(
            "the store has rows of two models, since a streamed reload stopped part-way: "
            "reload it before you save it"
        )
    if state is None and (own := segment.model_state()):
        state = own.data
    tables = {
        name: Table._from_reader(
            segment.shapes[name],
            functools.partial(read, name),
            mode=info.mode,
            padding_idx=info.padding_idx,
            keys=keys.get(name),
        )
        for name, info in segment.tables.items()
    }
    last, hot_pages = segment.manifest.tiers[-1], np.zeros(0, np.int64)
    if is_file_tier(last) and heat is not None:
        hot_pages = _hot_pages(segment, heat)
    return write_store(path, tables, heat, hot_pages=hot_pages, direct=last.direct, state=state)


def _hot_pages(segment: Segment, heat: Heat) -> NDArray[np.int64]:
    """Return the pages in memory that were read, if a copy of them would speed a restart up."""
    total_bytes = sum(shape.total_bytes for shape in segment.shapes.values())
    tables, last = segment.page_tables, len(segment.manifest.tiers) - 1
    hot, hot_bytes = [np.zeros(0, np.int64)], 0
    for table, (name, shape) in enumerate(segment.shapes.items()):
        for pages, values in heat[name].chunks(heat[name].page_rows, shape.pages):
            pages = pages[(values > 0) & (tables.tiers_of(table, pages) < last)]
            hot.append(pages + tables.page_offsets[table])
            hot_bytes += len(pages) * shape.page_bytes
    pays = (
        total_bytes >= _LEAST_COPIED_MODEL_BYTES and hot_bytes <= _MOST_COPIED_SHARE * total_bytes
    )
    return np.sort(np.concatenate(hot)) if pays else hot[0]
