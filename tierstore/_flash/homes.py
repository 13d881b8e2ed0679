"""The *homes* of a store's rows: where each lies in a file while no faster tier holds it.

A home never moves, so demoting a page writes nothing. The pieces read lately, the counters and the
rows being written lie in one *region* of memory, which every process that reads the store shares.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import CACHE_LINE_BYTES, KIB, MIB, next_power_of_two
from tierstore._flash import records
from tierstore._flash.reader import Carver, File, FileReader, Ledger, Span, make_wants
from tierstore._flash.recent import LOG_BYTES_AN_ENTRY, RECENT
from tierstore._flash.records import ON_FLASH, SPAN_SHIFT
from tierstore._flash.staging import STAGER, compiled_staging
from tierstore._flash.stamps import ANY_TIME, stamp_of

Ints = NDArray[np.int64]

# Of a larger page, a lookup reads only the part that its row is in.
_MOST_PIECE_BYTES = 4 * KIB
# A second of reads of a fast disk, which is what an epoch promotes from.
_MOST_LOG_BYTES = 64 * MIB
_PATCH_BYTES, _MOST_PATCHES = 4 * MIB, 1 << 15


@dataclass(frozen=True, kw_only=True)
class HomeLayout:
    """All that a process needs, beside the files and the region, to read the homes."""

    shapes: Sequence[TableShape]
    spans: Sequence[Span]
    """One for each table, in order, and perhaps others."""
    file_count: int
    direct: bool
    is_own: bool = False
    """The file is the store's, which may write to it."""
    keeps_recent: bool = True

    @property
    def region_bytes(self) -> int:
        """The size of the region. It starts as zeros, and is touched only as it is used."""
        _Region(self, sizer := Carver())
        return sizer.used_bytes


class _Region:
    def __init__(self, layout: HomeLayout, carver: Carver) -> None:
        self.ledger = Ledger(carver, layout.file_count, layout.spans)
        self.ledger_bytes = carver.used_bytes
        self.head, self.patch_count = carver.take(1, np.int64), carver.take(1, np.int64)
        self.patch_places = carver.take(_MOST_PATCHES * layout.is_own, np.int64)
        self.patch_rows = carver.take(_PATCH_BYTES * layout.is_own, np.uint8)
        total_bytes = sum(shape.total_bytes for shape in layout.shapes) * layout.keeps_recent
        wanted = min(2 * total_bytes, max(total_bytes // 4, _MOST_LOG_BYTES // 4), _MOST_LOG_BYTES)
        self.log_bytes = next_power_of_two(max(wanted, 64 * KIB))
        self.index = carver.take(self.log_bytes // LOG_BYTES_AN_ENTRY, np.int64)
        self.log = carver.take(self.log_bytes + max(map(piece_bytes, layout.shapes)) + 16, np.uint8)


def piece_bytes(shape: TableShape) -> int:
    """Return what a lookup reads for one row: a power of two of rows, within a page."""
    rows = 1 << max((_MOST_PIECE_BYTES // shape.row_bytes).bit_length() - 1, 0)
    return min(shape.page_bytes, rows * shape.row_bytes)


def flash_address(table: int) -> int:
    """Return the address at which a kernel should locate a table's row 0."""
    return ON_FLASH + (table << SPAN_SHIFT)


class Homes:
    """One process's access to the homes. Only the store's owner writes."""

    def __init__(
        self,
        layout: HomeLayout,
        files: Sequence[File],
        region: NDArray[np.uint8],
        *,
        writable: bool = False,
    ) -> None:
        self.layout, self._staging = layout, compiled_staging()
        self._record, self._recent = np.zeros(1, STAGER), np.zeros(1, RECENT)
        self.stager: tuple[int, int] = self._staging.stage.address, address_of(self._record)
        """What a kernel calls to get rows from here: a function, and its first argument."""
        ledger = _Region(layout, Carver(region)).ledger
        self.reader = FileReader(
            files, layout.spans, ledger, direct=layout.direct, writable=writable
        )
        tables = self.reader.spans[: len(layout.shapes)]
        tables["row_bytes"] = [shape.row_bytes for shape in layout.shapes]
        tables["piece_bytes"] = [piece_bytes(shape) for shape in layout.shapes]
        self._page_bytes = np.array([shape.page_bytes for shape in layout.shapes], np.int64)
        self._use(region)

    def counters(self) -> dict[str, int]:
        """Return the ``COUNTERS`` of all processes."""
        counters = self.reader.ledger.counters
        return dict(zip(records.COUNTERS.names or (), counters.item(0), strict=True))

    def metadata_bytes(self) -> int:
        """Return the memory that the region has come to use."""
        region = self._region
        logged_bytes = min(8 * int(region.head[0]), region.log_bytes)
        return region.ledger_bytes + (logged_bytes and region.index.nbytes + logged_bytes)

    def error(self, status: int) -> TierStoreError:
        """Return the error that a lookup's negative status stands for."""
        return self.reader.error(status)

    def page_wants(self, tables: Ints, pages: Ints) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """Return wants for some of the tables' pages, and the buffer that they point into."""
        page_bytes = self._page_bytes[tables]
        starts = pages * page_bytes
        sizes = np.minimum(page_bytes, self.reader.spans["size"][tables] - starts)
        strides = (sizes + 7) & -8
        buffer = np.empty(strides.sum(), np.uint8)
        addresses = address_of(buffer) + strides.cumsum() - strides
        return make_wants(tables, starts, sizes, addresses), buffer

    def read_pages(self, tables: Ints, pages: Ints) -> tuple[Ints, object]:
        """Return the addresses of copies of distinct pages, and what keeps those alive."""
        wants, buffer = self.page_wants(tables, pages)
        order = np.argsort(wants["place"])
        is_piece = (self._page_bytes[tables] == self.reader.spans["piece_bytes"][tables])[order]
        if len(pieces := wants[order[is_piece]]):
            obtain = self._staging.obtain.ctypes
            self.reader.check(obtain(address_of(self._record), address_of(pieces), len(pieces), 0))
        self.reader.fetch(wants[order[~is_piece]])
        return wants["address"], buffer

    def read_rows(self, table: int, start: int, stop: int) -> Packed:
        """Return rows from their homes, checked anew, since a save will vouch for them."""
        size = self.layout.shapes[table].row_bytes
        return self.reader.read(table, start * size, stop * size, records.VERIFY).reshape(-1, size)

    def write_rows(
        self, table: int, ids: Ints, rows: Packed, wait_for_readers: Callable[[], None]
    ) -> None:
        """Write rows to their homes, or raise with all as they were. The last of an id wins.

        A lookup must neither wait nor see a row half written. So a batch of new rows is first
        published as *patches*, which lookups use in place of the file until it has been written.
        """
        ids, lasts = np.unique(ids[::-1], return_index=True)
        rows, size = rows[len(rows) - 1 - lasts], rows.shape[1]
        old = np.empty_like(rows)
        self.reader.fetch(_row_wants(table, ids, old))
        step = min(_PATCH_BYTES // size, _MOST_PATCHES)
        batches = [slice(first, first + step) for first in range(0, len(ids), step)]
        for count, batch in enumerate(batches, 1):
            try:
                self._write(table, ids[batch], rows[batch], old[batch], wait_for_readers)
            except TierStoreError:
                for done in batches[: count - 1]:
                    self._write(table, ids[done], old[done], None, wait_for_readers)
                raise

    def leave_region(self) -> None:
        """In a forked child that the owner does not wait for: go on with a region of its own.

        If the owner then writes to the file, the child finds it changed, and refuses to read it.
        """
        shared, region = self._region, np.zeros(self.layout.region_bytes, np.uint8)
        region[: shared.ledger_bytes] = self._bytes[: shared.ledger_bytes]
        self._use(region)
        stamps = self._region.ledger.stamps
        stamps["size"][stamps["modified_ns"] == ANY_TIME] = -1

    def close(self) -> None:
        """Close the files. No lookup may be running."""
        self.reader.close()

    def _use(self, region: NDArray[np.uint8]) -> None:
        self._bytes, self._region = region, (parts := _Region(self.layout, Carver(region)))
        self.reader.keep_books_in(parts.ledger)
        for name in ("index", "log", "head"):
            self._recent[name] = address_of(getattr(parts, name))
        self._recent["set_mask"] = parts.index.nbytes // CACHE_LINE_BYTES - 1
        self._recent["log_words"] = parts.log_bytes // 8
        for name in ("patch_count", "patch_places", "patch_rows"):
            self._record[name] = address_of(getattr(parts, name))
        self._record["reader"] = self.reader.address
        self._record["recent"] = address_of(self._recent)
        self._record["obtain"] = self._staging.obtain.address

    def _write(
        self, table: int, ids: Ints, rows: Packed, old: Packed | None, wait: Callable[[], None]
    ) -> None:
        """Write one batch. If that fails, write `old` back; if that does, refuse the whole file."""
        region, stamps, wants = (
            self._region,
            self._region.ledger.stamps,
            _row_wants(table, ids, rows),
        )
        pieces = wants["place"] - ids * rows.shape[1] % self.reader.spans["piece_bytes"][table]
        region.patch_places[: len(ids)] = wants["place"]
        region.patch_rows[: rows.size] = rows.reshape(-1)
        stamps["modified_ns"] = ANY_TIME
        wait()  # also a fence, which orders the patches before their count
        region.patch_count[0] = len(ids)
        wait()  # now every lookup uses the patches, and none keeps what it reads
        is_whole = False
        try:
            self.reader.fetch(wants, records.WRITE)
            is_whole = True
        except TierStoreError:
            if old is not None:
                self.reader.fetch(_row_wants(table, ids, old), records.WRITE)
                is_whole = True
            raise
        finally:
            if not is_whole:
                stamps["size"] = -1
            self._staging.forget.ctypes(address_of(self._record), address_of(pieces), len(pieces))
            wait()
            region.patch_count[0] = 0
            wait()  # now none uses the patches, or has seen a time from among the writes
            stamps["modified_ns"] = stamp_of(os.fstat(self.reader.descriptor(0)))[1]


def _row_wants(table: int, ids: Ints, rows: Packed) -> NDArray[Any]:
    size = rows.shape[1]
    return make_wants(table, ids * size, size, address_of(rows) + size * np.arange(len(ids)))
