"""A tier whose rows lie in files.

Every row has its home there, whichever tier holds its page. A home never moves and is never out of
date, so demoting a page writes nothing.
"""

import contextlib
import functools
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._base.files import remove_if_stale
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._flash.checksums import block_checksums
from tierstore._flash.layout import (
    FileLayout,
    Home,
    HotCopy,
    SourceFile,
    lay_out_homes,
    lay_out_own_file,
)
from tierstore._flash.pieces import MOST_PATCHES, PATCH_BYTES
from tierstore._flash.reader import FileReader
from tierstore._flash.records import BULK, COUNTERS, ON_FLASH, PROMOTE, SIDE, TABLE_SHIFT, WRITE
from tierstore._flash.stamps import Watcher
from tierstore._memory.page_index import PageIndex

Ints = NDArray[np.int64]
_UNREADABLE = -(1 << 62)  # the version of a table whose update failed and could not be undone


def flash_address(table: int) -> int:
    """Return the address at which a kernel should locate a table's row 0."""
    return ON_FLASH + (table << TABLE_SHIFT)


class FileTier:
    """One process's access to the files. Only the store's owner writes.

    The owner makes it with `in_place` or `in_folder`, and others `attach` to its `layout`. Each
    then calls `start` with the memory that they share.
    """

    def __init__(self, layout: FileLayout, resources: contextlib.ExitStack) -> None:
        self.layout, self._resources = layout, resources
        self._descriptors = [file.descriptor for file in layout.files]
        self._sources: Sequence[SourceFile] = ()
        self._hot_copies: dict[int, HotCopy] = {}
        self._misses_taken = self._reads_timed = self._latency_timed_ns = 0
        self._latency_ns = 0.0

    @classmethod
    def in_place(
        cls, shapes: Mapping[str, TableShape], homes: Sequence[Home], *, direct: bool, shared: bool
    ) -> Self:
        """Serve tables from the files that they lie in. A file with no direct I/O is buffered."""
        with contextlib.ExitStack() as stack:
            layout, sources = lay_out_homes(shapes, homes, stack, direct=direct, is_shared=shared)
            tier = cls(layout, stack.pop_all())
        tier._sources = sources
        for table, home in enumerate(homes):
            if (copy := home.hot_copy) is not None:
                tier._hot_copies[table] = copy._replace(read_pages=functools.cache(copy.read_pages))
        return tier

    @classmethod
    def in_folder(
        cls, shapes: Mapping[str, TableShape], folder: str, *, direct: bool, shared: bool
    ) -> Self:
        """Make a file of the tier's own, which `load` must fill."""
        with contextlib.ExitStack() as stack:
            layout = lay_out_own_file(shapes, folder, stack, direct=direct, is_shared=shared)
            return cls(layout, stack.pop_all())

    @classmethod
    def attach(cls, layout: FileLayout) -> Self:
        """Open the files of another process's tier."""
        with contextlib.ExitStack() as stack:
            descriptors = []
            for file in layout.files:
                descriptors.append(file.reopen())
                stack.callback(os.close, descriptors[-1])
            if layout.is_own:
                stack.callback(remove_if_stale, layout.files[0].path)
            tier = cls(layout, stack.pop_all())
        tier._descriptors = descriptors
        return tier

    def start(self, memory: NDArray[np.uint8], index: PageIndex, frames: int) -> None:
        """Begin to use a region of ``layout.region_bytes``, which the owner is given as zeros.

        `index` has the pages that are in memory, whose entries count from the address `frames`.
        """
        layout, size = self.layout, self.layout.region.itemsize
        self._region = region = memory[:size].view(layout.region).reshape(())
        if layout.is_shared:
            changes, rest = region["changes"], memory[size : layout.region_bytes].view(np.uint32)
            checksums = np.split(rest, np.cumsum(layout.checksum_counts, dtype=np.int64))[:-1]
        else:
            changes = np.ndarray((), layout.changes, mmap.mmap(-1, layout.changes.itemsize))
            checksums = [np.zeros(0, np.uint32)] * len(layout.files)
        for number, source in enumerate(self._sources):
            if source.checksums is not None and layout.is_shared:
                checksums[number][:] = source.checksums
            elif source.checksums is not None:
                checksums[number] = source.checksums
        self._versions, self._settled_versions = changes["versions"], changes["versions"].copy()
        self._reader = reader = FileReader(layout, self._descriptors, checksums, region, changes)
        reader.records["index"], reader.records["cells"] = index.address, address_of(index.cells)
        reader.records["frames"] = frames
        if self._sources and reader.stamped:
            self._resources.callback(Watcher(reader.stamped, changes["stamps"]).close)
        self._resources.callback(reader.close)
        self._sources, self.engine = (), reader.engine
        self.stager: tuple[int, int] = reader.stage.address, address_of(reader.records)
        """What a kernel calls to get rows from here: a function, and its first argument."""
        self.hint_stager = reader.stage.address, address_of(reader.records[1:])
        """The same for a prefetch, whose misses the policy must not see."""
        self.error: Callable[[int], TierStoreError] = reader.error
        """Turns the negative status of a stager into an exception."""

    def load(self, table: int, start: int, rows: Packed) -> None:
        """Write whole pages of a table to the tier's own file, from the row `start`."""
        size = int(self._reader.tables["piece_bytes"][table])
        padded = np.pad(rows.reshape(-1), (0, -rows.size % size)) if rows.size % size else rows
        pieces = padded.reshape(-1, size)
        self._write(table, start * rows.shape[1] // size + np.arange(len(pieces)), pieces)

    def read_first_pages(self, table: int, pages: Ints) -> tuple[Ints, object]:
        """As `read_pages`, in large requests, and from a save's copy of hot pages if it can."""
        tables, is_hot = np.full(len(pages), table), np.zeros(len(pages), np.bool_)
        starts, sizes, addresses, buffer = self._room_for(tables, pages)
        if (copy := self._hot_copies.get(table)) is not None:
            ranks = np.searchsorted(hot_pages := copy.read_pages(), pages)
            is_hot = hot_pages.take(ranks, mode="clip") == pages
            offsets = copy.start + ranks[is_hot] * self._reader.tables["page_bytes"][table]
            places = SIDE + (table << TABLE_SHIFT) + offsets
            self._reader.copy(places, sizes[is_hot], addresses[is_hot], BULK)
        self._read(tables[~is_hot], starts[~is_hot], sizes[~is_hot], addresses[~is_hot], BULK)
        return addresses, buffer

    def finish_loading(self) -> None:
        """Drop what only `read_first_pages` needs. Filling the tier's own file is not counted."""
        self._hot_copies = {}
        if self.layout.is_own:
            self._region["counters"][...] = 0

    def read_pages(self, tables: Ints, pages: Ints) -> tuple[Ints, object]:
        """Return the addresses of copies of ascending pages, and what keeps those alive."""
        starts, sizes, addresses, buffer = self._room_for(tables, pages)
        self._read(tables, starts, sizes, addresses, PROMOTE)
        return addresses, buffer

    def read_range(self, table: int, start: int, stop: int) -> Packed:
        """Return the rows ``start:stop``, from the file."""
        count = self._piece_rows(table)
        rows = self._read_pieces(table, np.arange(start // count, -(-stop // count)), BULK)
        return rows[start % count :][: stop - start]

    def read_rows(self, table: int, ids: Ints) -> Packed:
        """Return any rows."""
        distinct, order = np.unique(ids, return_inverse=True)
        rows = np.empty((len(distinct), self._reader.tables["row_bytes"][table]), np.uint8)
        for batch in self._batches(table, distinct):
            _, around, at = self._rows_around(table, distinct[batch])
            rows[batch] = around[at]
        return rows[order]

    def write_rows(self, table: int, ids: Ints, rows: Packed) -> None:
        """Write rows to their homes, or raise with all as they were. The last of an id wins."""
        ids, lasts = np.unique(ids[::-1], return_index=True)
        rows, written = rows[len(rows) - 1 - lasts], []
        with self._reader.lock:
            try:
                for batch in self._batches(table, ids):
                    written.append((ids[batch], self._replace(table, ids[batch], rows[batch])))
            except Exception:
                with self._undoing(table):
                    for done, old in written:
                        self._replace(table, done, old)
                raise
            finally:
                self._settled_versions[table] = self._versions[table]

    def counters(self) -> dict[str, int]:
        """Return the ``COUNTERS`` of all processes."""
        return dict(zip(COUNTERS.names or (), self._region["counters"].item(), strict=True))

    def inherit(self, earlier: "FileTier") -> None:
        """Count on from another tier. No lookup may be running in this one."""
        for name, count in earlier.counters().items():
            self._region["counters"][name] += count

    def latency_ns(self) -> float:
        """Return the mean time of one read since the last call that had any, or 0."""
        counters = self.counters()
        if (reads := counters["reads"] - self._reads_timed) > 0:
            self._latency_ns = (counters["latency_ns"] - self._latency_timed_ns) / reads
            self._reads_timed, self._latency_timed_ns = counters["reads"], counters["latency_ns"]
        return self._latency_ns

    def take_misses(self) -> Ints | None:
        """Return the page of each miss since the last call, or None if not all were noted."""
        ring, first = self._region["misses"], self._misses_taken
        self._misses_taken = int(self._region["miss_count"][0])
        if not 0 < (count := self._misses_taken - first) <= len(ring):
            return None
        start = first % len(ring)
        return np.concatenate([ring[start:][:count], ring[: max(start + count - len(ring), 0)]])

    def used_bytes(self) -> int:
        """Return the memory that the checksums and the region have come to take."""
        region = self._region
        logged_bytes = min(8 * int(region["log_head"][0]), self.layout.log_bytes)
        missed_bytes = min(8 * int(region["miss_count"][0]), region["misses"].nbytes)
        index_bytes = min(logged_bytes, region["log_index"].nbytes)
        return 4 * sum(self.layout.checksum_counts) + logged_bytes + missed_bytes + index_bytes

    def after_fork(self) -> None:
        """In a child with a copy of the region: refuse the tables that the parent goes on with."""
        self._reader.tables["forked_version"] = np.maximum(self._settled_versions, 0)
        self._reader.open_queues()

    def close(self) -> None:
        """Close the files. No lookup may be running. Safe to repeat."""
        self._resources.close()

    def _room_for(self, tables: Ints, pages: Ints) -> tuple[Ints, Ints, Ints, object]:
        """Return each page's first byte, size and address in a new buffer, and that buffer."""
        page_bytes = self._reader.tables["page_bytes"][tables]
        starts = pages * page_bytes
        sizes = np.minimum(page_bytes, self._reader.tables["size"][tables] - starts)
        buffer = np.empty(page_bytes.sum(), np.uint8)
        return starts, sizes, address_of(buffer) + page_bytes.cumsum() - page_bytes, buffer

    def _read(self, tables: Ints, starts: Ints, sizes: Ints, addresses: Ints, mode: int) -> None:
        """Read ascending pages, piece by piece."""
        places, steps = (tables << TABLE_SHIFT) + starts, self._reader.tables["piece_bytes"][tables]
        if (sizes > steps).any():
            counts = -(-sizes // steps)
            page = np.repeat(np.arange(len(counts)), counts)
            inside = (np.arange(len(page)) - (counts.cumsum() - counts)[page]) * steps[page]
            places, addresses = places[page] + inside, addresses[page] + inside
            sizes = np.minimum(steps[page], sizes[page] - inside)
        self._reader.copy(places, sizes, addresses, mode)

    def _piece_rows(self, table: int) -> int:
        record = self._reader.tables[table]
        return int(record["piece_bytes"] // record["row_bytes"])

    def _read_pieces(self, table: int, numbers: Ints, mode: int) -> Packed:
        """Return the rows of some ascending pieces. Those past the table's end are zeros."""
        record = self._reader.tables[table]
        size = int(record["piece_bytes"])
        rows, starts = np.zeros(len(numbers) * size, np.uint8), numbers * size
        addresses = address_of(rows) + size * np.arange(len(numbers))
        sizes = np.minimum(size, record["size"] - starts)
        self._reader.copy((table << TABLE_SHIFT) + starts, sizes, addresses, mode)
        return rows.reshape(-1, record["row_bytes"])

    def _batches(self, table: int, ids: Ints) -> Iterator[slice]:
        """Cut ascending ids into runs whose pieces fit among the patches."""
        step = min(PATCH_BYTES // self._reader.tables["piece_bytes"][table], MOST_PATCHES)
        starts = np.flatnonzero(np.diff(ids // self._piece_rows(table), prepend=-1))[::step]
        return map(slice, starts, [*starts[1:], len(ids)])

    def _rows_around(self, table: int, ids: Ints) -> tuple[Ints, Packed, Ints]:
        """Return the pieces that ids are in, the rows of those, and which of them the ids are."""
        count = self._piece_rows(table)
        numbers, ranks = np.unique(ids // count, return_inverse=True)
        return numbers, self._read_pieces(table, numbers, PROMOTE), ranks * count + ids % count

    def _replace(self, table: int, ids: Ints, rows: Packed) -> Packed:
        """Write one batch, as `pieces` describes, and return the rows that it replaced."""
        numbers, old, at = self._rows_around(table, ids)
        new, region = old.copy(), self._region
        new[at] = rows
        size = new.size // len(numbers)
        region["patch_places"][: len(numbers)] = (table << TABLE_SHIFT) + numbers * size
        region["patches"].view(np.uint8)[: new.size] = new.reshape(-1)
        region["patch_count"][0] = len(numbers)
        self._versions[table] += 1
        self._reader.turn_patches()
        try:
            self._write(table, numbers, new.reshape(-1, size))
        except Exception:
            with self._undoing(table):
                self._write(table, numbers, old.reshape(-1, size))
            raise
        finally:
            self._reader.turn_patches()
        return old[at]

    def _write(self, table: int, numbers: Ints, pieces: NDArray[np.uint8]) -> None:
        checksums = block_checksums(pieces, pieces.shape[1])
        sealed = np.hstack([pieces, checksums.view(np.uint8).reshape(len(pieces), -1)])
        size = sealed.shape[1]
        addresses = address_of(sealed) + size * np.arange(len(numbers))
        self._reader.copy(SIDE + (table << TABLE_SHIFT) + numbers * size, size, addresses, WRITE)

    @contextlib.contextmanager
    def _undoing(self, table: int) -> Iterator[None]:
        """If the block fails too, the file has rows that memory has not, and cannot be served."""
        try:
            yield
        except Exception:
            self._versions[table] = _UNREADABLE
            raise
