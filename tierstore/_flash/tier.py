"""A tier whose rows lie in files.

Every row has its home there, whichever tier holds its page. A home never moves and is never out of
date, so demoting a page writes nothing.
"""

import contextlib
import functools
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore._base.errors import StoreClosedError
from tierstore._base.files import remove_if_stale
from tierstore._base.formats import FP8, Packed
from tierstore._base.jit import c_function
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB, round_up
from tierstore._flash import fetching, pieces, records, staging
from tierstore._flash.checksums import block_checksums
from tierstore._flash.files import PAGE_BYTES, Watcher, check_stamps
from tierstore._flash.layout import (
    FileLayout,
    Home,
    HotCopy,
    SourceFile,
    lay_out_homes,
    lay_out_own_file,
    piece_bytes,
)
from tierstore._flash.pieces import MOST_PATCHES, PATCH_BYTES
from tierstore._flash.queues import ENGINE_VARIABLE, Queues, process_queues
from tierstore._flash.records import BULK, COUNTERS, ON_FLASH, PROMOTE, SIDE, TABLE_SHIFT, WRITE
from tierstore._memory.page_index import PageIndex

Ints = NDArray[np.int64]
logger = logging.getLogger("tierstore")
_UNREADABLE = -(1 << 62)  # the version of a table whose update failed and could not be undone
_BUFFER_BYTES = 2 * MIB  # of one queue
_compiled = functools.cache(c_function)
_open_tiers: "weakref.WeakSet[FileTier]" = weakref.WeakSet()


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
        self.error = layout.error
        """Turns the negative status of a stager into an exception."""
        self._queues: Queues | None = None
        # For those who read from Python, whom no gate keeps from `close`.
        self._lock = threading.RLock()
        _open_tiers.add(self)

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
        self._checksums, self._changes = checksums, changes
        self._versions, self._settled_versions = changes["versions"], changes["versions"].copy()
        self._fill_records()
        self._records["index"], self._records["cells"] = index.address, address_of(index.cells)
        self._records["frames"] = frames
        self._link_steps()
        stamped = {n: self._descriptors[n] for n in np.flatnonzero(self._files["stamp"]).tolist()}
        if self._sources and stamped:
            self._resources.callback(Watcher(stamped, changes["stamps"]).close)
        self._sources = ()
        self._open_queues()
        if layout.is_direct and self.engine == "pread" and not os.environ.get(ENGINE_VARIABLE):
            logger.warning("io_uring and Linux AIO are unavailable: flash is read block by block")

    def load(self, table: int, start: int, rows: Packed) -> None:
        """Write whole pages of a table to the tier's own file, from the row `start`."""
        size = int(self._tables["piece_bytes"][table])
        padded = np.pad(rows.reshape(-1), (0, -rows.size % size)) if rows.size % size else rows
        numbers = start * rows.shape[1] // size + np.arange(padded.size // size)
        self._write(table, numbers, padded)

    def read_first_pages(self, table: int, pages: Ints) -> tuple[Ints, object]:
        """As `read_pages`, in large requests, and from a save's copy of hot pages if it can."""
        tables, is_hot = np.full(len(pages), table), np.zeros(len(pages), np.bool_)
        starts, sizes, addresses, buffer = self._room_for(tables, pages)
        if (copy := self._hot_copies.get(table)) is not None:
            ranks = np.searchsorted(hot_pages := copy.read_pages(), pages)
            is_hot = hot_pages.take(ranks, mode="clip") == pages
            offsets = copy.start + ranks[is_hot] * self._tables["page_bytes"][table]
            places = SIDE + (table << TABLE_SHIFT) + offsets
            self._copy(places, sizes[is_hot], addresses[is_hot], BULK)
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
        rows = np.empty((len(distinct), self._tables["row_bytes"][table]), np.uint8)
        for batch in self._batches(table, distinct):
            _, around, at = self._rows_around(table, distinct[batch])
            rows[batch] = around[at]
        return rows[order]

    def write_rows(self, table: int, ids: Ints, rows: Packed) -> None:
        """Write rows to their homes, or raise with all as they were. The last of an id wins."""
        ids, lasts = np.unique(ids[::-1], return_index=True)
        rows, written = rows[len(rows) - 1 - lasts], []
        with self._lock:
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
        self._tables["forked_version"] = np.maximum(self._settled_versions, 0)
        self._open_queues()

    def close(self) -> None:
        """Close the files. No lookup may be running. Safe to repeat."""
        with self._lock:
            self._queues, self._buffers = None, np.zeros(0, np.uint8)
        self._resources.close()

    def _fill_records(self) -> None:
        """Describe the tier to compiled code, which has only addresses: so each array is kept."""
        layout, region = self.layout, self._region
        self._tables, first_page = np.zeros(len(layout.shapes), records.TABLE), 0
        for number, (name, shape) in enumerate(layout.shapes.items()):
            sizes = shape.total_bytes, shape.row_bytes, shape.page_bytes, piece_bytes(shape)
            scales = name in layout.scales, *layout.scales.get(name, (0, 0))
            version = address_of(self._versions) + 8 * number
            self._tables[number] = *sizes, first_page, *scales, version, -1
            first_page += shape.pages
        self._files = files = np.zeros(len(layout.files), records.FILE)
        for number, file in enumerate(layout.files):
            has_stamp = file.path and not (layout.is_own or layout.checksum_counts[number])
            stamp = address_of(self._changes["stamps"][number:]) if has_stamp else 0
            files[number] = self._descriptors[number], file.is_direct, file.alignment, stamp
        self._extents = extents = np.array(list(map(tuple, layout.extents)), records.EXTENT)
        firsts = np.array([address_of(a) if len(a) else 0 for a in self._checksums], np.int64)
        extents["checksums"] = firsts[extents["file"]] + 4 * extents["checksums"]
        # For lookups, and for prefetches, whose misses the policy must not see.
        self._records = tier = np.zeros(2, records.TIER)
        for name in set(region.dtype.names or ()) & set(tier.dtype.names or ()):
            tier[name] = address_of(region[name])
        tier["address"], tier["misses"][1] = [address_of(tier), address_of(tier[1:])], 0
        tier["log_words"] = layout.log_bytes // 8
        tier["set_mask"] = region["log_index"].nbytes // CACHE_LINE_BYTES - 1
        tier["tables"], tier["files"] = address_of(self._tables), address_of(files)
        tier["extents"], tier["extent_count"] = address_of(extents), len(extents)
        tier["alignment"] = alignment = int(files["alignment"].max(initial=PAGE_BYTES))
        # A slot holds one whole block of a checksum, wherever in a block of the device it starts.
        block_bytes = int((extents["block_bytes"] + extents["trailer_bytes"]).max(initial=1))
        tier["least_slot_bytes"] = least = round_up(block_bytes + alignment, alignment)
        tier["buffer_bytes"] = round_up(max(_BUFFER_BYTES, least), alignment)

    def _link_steps(self) -> None:
        """Compile and link all that this kind of tier can need, so that a reload compiles none."""
        steps: dict[str, Any] = {"obtain": pieces.obtain, "fetch": fetching.fetch}
        steps["check"] = pieces.check_versions if self.layout.is_own else check_stamps
        steps["fetch_rows"] = pieces.fetch_scaled if self.layout.scales else fetching.fetch
        if self.layout.is_own:
            steps["modify"] = fetching.modify
            _compiled(pieces.turn_patches)
        elif any(shape.dtype == FP8.name for shape in self.layout.shapes.values()):
            _compiled(pieces.fetch_scaled)
        for name, step in steps.items():
            self._records[name] = _compiled(step).address
        stage = _compiled(staging.stage).address
        self.stager, self.hint_stager = ((stage, int(each)) for each in self._records["address"])
        """What a kernel calls for a lookup and for a prefetch: a function, and its tier."""

    def _open_queues(self) -> None:
        """Take this process's queues, and a buffer for each. A forked child must do so anew."""
        self._queues = queues = process_queues()
        self.engine, tier, count = queues.engine, self._records, len(queues.records)
        size, alignment = int(tier["buffer_bytes"][0]), int(tier["alignment"][0])
        # Shared, since a fork would otherwise make private pages copy-on-write under a read.
        self._buffers = np.frombuffer(mmap.mmap(-1, count * size + alignment), np.uint8)
        tier["queues"], tier["queue_count"] = address_of(queues.records), count
        tier["buffers"] = round_up(address_of(self._buffers), alignment)

    def _copy(self, places: ArrayLike, sizes: ArrayLike, addresses: ArrayLike, mode: int) -> None:
        """Carry out ascending copies, each of one piece or of side data, or raise."""
        copies = np.empty(np.size(places), records.COPY)
        copies["place"], copies["size"], copies["address"] = places, sizes, addresses
        with self._lock:
            if self._queues is None:
                raise StoreClosedError("the store is closed")
            arguments = address_of(self._records), address_of(copies), len(copies), mode
            if len(copies) and (status := _compiled(pieces.obtain).ctypes(*arguments)):
                raise self.error(status)

    def _turn_patches(self) -> None:
        _compiled(pieces.turn_patches).ctypes(address_of(self._records))

    def _room_for(self, tables: Ints, pages: Ints) -> tuple[Ints, Ints, Ints, object]:
        """Return each page's first byte, size and address in a new buffer, and that buffer."""
        page_bytes = self._tables["page_bytes"][tables]
        starts = pages * page_bytes
        sizes = np.minimum(page_bytes, self._tables["size"][tables] - starts)
        buffer = np.empty(page_bytes.sum(), np.uint8)
        return starts, sizes, address_of(buffer) + page_bytes.cumsum() - page_bytes, buffer

    def _read(self, tables: Ints, starts: Ints, sizes: Ints, addresses: Ints, mode: int) -> None:
        """Read ascending pages, piece by piece."""
        places, steps = (tables << TABLE_SHIFT) + starts, self._tables["piece_bytes"][tables]
        if (sizes > steps).any():
            counts = -(-sizes // steps)
            page = np.repeat(np.arange(len(counts)), counts)
            inside = (np.arange(len(page)) - (counts.cumsum() - counts)[page]) * steps[page]
            places, addresses = places[page] + inside, addresses[page] + inside
            sizes = np.minimum(steps[page], sizes[page] - inside)
        self._copy(places, sizes, addresses, mode)

    def _piece_rows(self, table: int) -> int:
        return int(self._tables["piece_bytes"][table] // self._tables["row_bytes"][table])

    def _read_pieces(self, table: int, numbers: Ints, mode: int) -> Packed:
        """Return the rows of some ascending pieces. Those past the table's end are zeros."""
        record = self._tables[table]
        size = int(record["piece_bytes"])
        rows, starts = np.zeros(len(numbers) * size, np.uint8), numbers * size
        addresses = address_of(rows) + size * np.arange(len(numbers))
        sizes = np.minimum(size, record["size"] - starts)
        self._copy((table << TABLE_SHIFT) + starts, sizes, addresses, mode)
        return rows.reshape(-1, record["row_bytes"])

    def _batches(self, table: int, ids: Ints) -> Iterator[slice]:
        """Cut ascending ids into runs whose pieces fit among the patches."""
        step = min(PATCH_BYTES // self._tables["piece_bytes"][table], MOST_PATCHES)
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
        self._turn_patches()
        try:
            self._write(table, numbers, new)
        except Exception:
            with self._undoing(table):
                self._write(table, numbers, old)
            raise
        finally:
            self._turn_patches()
        return old[at]

    def _write(self, table: int, numbers: Ints, rows: Packed) -> None:
        """Write whole pieces, each followed by its checksum."""
        checksums = block_checksums(rows, rows.size // len(numbers)).view(np.uint8)
        sealed = np.hstack([rows.reshape(len(numbers), -1), checksums.reshape(len(numbers), -1)])
        size = sealed.shape[1]
        addresses = address_of(sealed) + size * np.arange(len(numbers))
        self._copy(SIDE + (table << TABLE_SHIFT) + numbers * size, size, addresses, WRITE)

    @contextlib.contextmanager
    def _undoing(self, table: int) -> Iterator[None]:
        """If the block fails too, the file has rows that memory has not, and cannot be served."""
        try:
            yield
        except Exception:
            self._versions[table] = _UNREADABLE
            raise


def _after_fork_in_child() -> None:
    for tier in list(_open_tiers):
        tier._lock = threading.RLock()  # a thread of the parent may have held it


os.register_at_fork(after_in_child=_after_fork_in_child)
