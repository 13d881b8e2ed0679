"""One process's way into the compiled code: its records and buffers, and the errors that arise."""

import functools
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore._base.errors import (
    CapacityError,
    FileFormatError,
    StoreClosedError,
    TierStoreError,
    UnsupportedError,
)
from tierstore._base.files import FileAccessError
from tierstore._base.jit import c_function
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB, round_up
from tierstore._flash import records
from tierstore._flash.files import PAGE_BYTES
from tierstore._flash.layout import FileLayout, piece_bytes
from tierstore._flash.pieces import obtain_at, turn_patches
from tierstore._flash.queues import ENGINE_VARIABLE, Queues, process_queues
from tierstore._flash.records import COPY, EXTENT, FILE, SIDE, STAMP, TABLE, TABLE_SHIFT, TIER
from tierstore._flash.staging import stage

logger = logging.getLogger("tierstore")
_BUFFER_BYTES = 2 * MIB  # of one queue
_compiled = functools.cache(c_function)
_open_readers: "weakref.WeakSet[FileReader]" = weakref.WeakSet()


class FileReader:
    """Carries out copies, for any number of threads.

    `descriptors` and `checksums` are those of the layout's files, `region` is a record of its
    ``region``, and `changes` one of its ``changes``.
    """

    def __init__(
        self,
        layout: FileLayout,
        descriptors: Sequence[int],
        checksums: Sequence[NDArray[np.uint32]],
        region: Any,
        changes: Any,
    ) -> None:
        self._layout, self._kept = layout, (checksums, region, changes)
        self.stage, self._obtain = _compiled(stage), _compiled(obtain_at)
        self._turn_patches = _compiled(turn_patches)
        self.lock = threading.RLock()
        """For those who read from Python, whom no gate keeps from `close`."""
        self.tables = _table_records(layout, changes["versions"])
        self._files = np.zeros(len(layout.files), FILE)
        for number, file in enumerate(layout.files):
            stamp = address_of(changes["stamps"]) + number * STAMP.itemsize
            has_stamp = bool(file.path) and not (layout.is_own or len(checksums[number]))
            found = descriptors[number], file.is_direct, file.alignment, stamp * has_stamp
            self._files[number] = found
        self._extents = extents = np.array([tuple(entry) for entry in layout.extents], EXTENT)
        firsts = np.array([address_of(a) if len(a) else 0 for a in checksums], np.int64)
        extents["checksums"] = firsts[extents["file"]] + 4 * extents["checksums"]
        self.records = np.zeros(2, TIER)
        """For lookups, and for prefetches, whose misses the policy must not see."""
        self._fill_records(region)
        self._queues: Queues | None = None
        self.open_queues()
        _open_readers.add(self)
        if layout.is_direct and self.engine == "pread" and not os.environ.get(ENGINE_VARIABLE):
            logger.warning("io_uring and Linux AIO are unavailable: flash is read block by block")

    @property
    def stamped(self) -> dict[int, int]:
        """The descriptors of the files that only their stamps can show to be unchanged."""
        return {n: int(file["descriptor"]) for n, file in enumerate(self._files) if file["stamp"]}

    def open_queues(self) -> None:
        """Take this process's queues, and a buffer for each. A forked child must do so anew."""
        self._queues = queues = process_queues()
        self.engine, tier, count = queues.engine, self.records, len(queues.records)
        size, alignment = int(tier["buffer_bytes"][0]), int(tier["alignment"][0])
        # Shared, since a fork would otherwise make private pages copy-on-write under a read.
        self._buffers = np.frombuffer(mmap.mmap(-1, count * size + alignment), np.uint8)
        tier["queues"], tier["queue_count"] = address_of(queues.records), count
        tier["buffers"] = round_up(address_of(self._buffers), alignment)

    def copy(self, places: ArrayLike, sizes: ArrayLike, addresses: ArrayLike, mode: int) -> None:
        """Carry out ascending copies, each of one piece or of side data, or raise."""
        copies = np.empty(np.size(places), COPY)
        copies["place"], copies["size"], copies["address"] = places, sizes, addresses
        with self.lock:
            if self._queues is None:
                raise StoreClosedError("the store is closed")
            arguments = address_of(self.records), address_of(copies), len(copies), mode
            if len(copies) and (status := self._obtain.ctypes(*arguments)):
                raise self.error(status)

    def turn_patches(self) -> None:
        """Publish the patches, or withdraw them."""
        self._turn_patches.ctypes(address_of(self.records))

    def error(self, status: int) -> TierStoreError:
        """Return the error that a ``failure`` stands for."""
        kind, number, at, error_number = records.read_failure(status)
        if kind == records.NO_MEMORY:
            return CapacityError("there is no memory to stage rows from the file")
        extent = self._layout.extents[number]
        name = self._layout.files[extent.file].name
        table = f"table {list(self._layout.shapes)[(extent.place & ~SIDE) >> TABLE_SHIFT]!r}"
        if kind == records.FORKED:
            return UnsupportedError(
                f"a forked child cannot read {table} from {name} once its parent has updated it: "
                "build the store with share=NAME, and children see every update"
            )
        if kind in (records.READ_ERROR, records.WRITE_ERROR):
            action = "read" if kind == records.READ_ERROR else "write"
            where = f"{table} near byte {at:,} of {name}"
            return FileAccessError(
                error_number, f"cannot {action} {where}: {os.strerror(error_number)}"
            )
        fault = {
            records.TRUNCATED: "was truncated while in use",
            records.CHANGED: "was overwritten while in use",
            records.DAMAGED: f"is corrupted: the block at byte {at:,} does not match its checksum",
        }[kind]
        return FileFormatError(f"{name} {fault}, so rows of {table} cannot be read")

    def close(self) -> None:
        """Let go of the queues. No lookup may be running."""
        with self.lock:
            self._queues, self._buffers = None, np.zeros(0, np.uint8)

    def _fill_records(self, region: Any) -> None:
        tier, extents = self.records, self._extents
        for name in set(region.dtype.names) & set(TIER.names or ()):
            tier[name] = address_of(region[name])
        tier["misses"][1] = 0
        tier["log_words"] = self._layout.log_bytes // 8
        tier["set_mask"] = region["log_index"].nbytes // CACHE_LINE_BYTES - 1
        tier["tables"], tier["files"] = address_of(self.tables), address_of(self._files)
        tier["extents"], tier["extent_count"] = address_of(extents), len(extents)
        tier["lacks_scales"] = bool(self._layout.scales)
        tier["alignment"] = alignment = int(self._files["alignment"].max(initial=PAGE_BYTES))
        # A slot holds one whole block of a checksum, wherever in a block of the device it starts.
        block_bytes = int((extents["block_bytes"] + extents["trailer_bytes"]).max(initial=1))
        tier["least_slot_bytes"] = least = round_up(block_bytes + alignment, alignment)
        tier["buffer_bytes"] = round_up(max(_BUFFER_BYTES, least), alignment)


def _table_records(layout: FileLayout, versions: NDArray[np.int64]) -> NDArray[Any]:
    tables, first_page = np.zeros(len(layout.shapes), TABLE), 0
    for number, (name, shape) in enumerate(layout.shapes.items()):
        sizes = shape.total_bytes, shape.row_bytes, shape.page_bytes, piece_bytes(shape)
        scales = name in layout.scales, *layout.scales.get(name, (0, 0))
        version = address_of(versions) + 8 * number if layout.is_own else 0
        tables[number] = *sizes, first_page, *scales, version, -1
        first_page += shape.pages
    return tables


def _after_fork_in_child() -> None:
    for reader in list(_open_readers):
        reader.lock = threading.RLock()  # a thread of the parent may have held it


os.register_at_fork(after_in_child=_after_fork_in_child)
