"""The *homes* of a store's rows: where each lies in a file, whichever tier holds its page.

A home never moves and is never out of date, so demoting a page writes nothing.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._flash import records
from tierstore._flash.ledger import Carver
from tierstore._flash.reader import File, FileReader, make_wants
from tierstore._flash.recent import RECENT
from tierstore._flash.records import ON_FLASH, SPAN_SHIFT
from tierstore._flash.region import HomeLayout, HomeRegion, piece_bytes
from tierstore._flash.staging import KEEP_NOTHING, STAGER, compiled_staging
from tierstore._flash.stamps import ANY_TIME

Ints = NDArray[np.int64]
_REFUSED_SIZE = -1


def flash_address(table: int) -> int:
    """Return the address at which a kernel should locate a table's row 0."""
    return ON_FLASH + (table << SPAN_SHIFT)


class Homes:
    """One process's access to the homes. Only the store's owner writes."""

    def __init__(
        self,
        layout: HomeLayout,
        files: Sequence[File],
        memory: NDArray[np.uint8],
        *,
        writable: bool = False,
    ) -> None:
        self.layout, self._staging = layout, compiled_staging()
        self.region = region = HomeRegion(layout, Carver(memory))
        self.reader = FileReader(
            files, layout.spans, region.ledger, direct=layout.direct, writable=writable
        )
        self._tables = tables = self.reader.spans[: len(layout.shapes)]
        tables["row_bytes"] = [shape.row_bytes for shape in layout.shapes]
        tables["page_bytes"] = [shape.page_bytes for shape in layout.shapes]
        tables["piece_bytes"] = [piece_bytes(shape) for shape in layout.shapes]
        tables["first_page"][1:] = np.cumsum([shape.pages for shape in layout.shapes[:-1]])
        self._recent, self._stagers = np.zeros(1, RECENT), np.zeros(2, STAGER)
        self._fill_records()
        self.stager: tuple[int, int] = self._staging.stage.address, address_of(self._stagers)
        """What a kernel calls to get rows from here: a function, and its first argument."""
        self.hint_stager = self.stager[0], address_of(self._stagers[1:])
        """The same for a prefetch, whose misses the policy must not see."""
        self._misses_taken = 0
        self._reads_timed = self._latency_timed_ns = self._latency_ns = 0.0

    def begin_serving(self) -> None:
        """Say that the faster tiers are loaded, and that reads will now be scattered."""

    def counters(self) -> dict[str, int]:
        """Return the ``COUNTERS`` of all processes."""
        counters = self.region.ledger.counters
        return dict(zip(records.COUNTERS.names or (), counters.item(0), strict=True))

    def inherit(self, earlier: "Homes") -> None:
        """Count on from other homes. No lookup may be running in these."""
        for name, count in earlier.counters().items():
            self.region.ledger.counters[name] += count

    def latency_ns(self) -> float:
        """Return the mean time of one read since the last call that had any, or 0."""
        counters = self.counters()
        if (reads := counters["reads"] - self._reads_timed) > 0:
            self._latency_ns = (counters["latency_ns"] - self._latency_timed_ns) / reads
            self._reads_timed, self._latency_timed_ns = counters["reads"], counters["latency_ns"]
        return self._latency_ns

    def take_misses(self) -> NDArray[np.uint32] | None:
        """Return the page of each miss since the last call, or None if not all were noted."""
        ring, first = self.region.misses, self._misses_taken
        self._misses_taken = int(self.region.miss_count[0])
        if not 0 < (count := self._misses_taken - first) <= len(ring):
            return None
        start = first % len(ring)
        return np.concatenate(
            [ring[start : start + count], ring[: max(start + count - len(ring), 0)]]
        )

    def page_wants(self, tables: Ints, pages: Ints) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """Return wants for some of the tables' pages, and the buffer that they point into."""
        page_bytes = self._tables["page_bytes"][tables]
        starts = pages * page_bytes
        sizes = np.minimum(page_bytes, self._tables["size"][tables] - starts)
        strides = (sizes + 7) & -8
        buffer = np.empty(strides.sum(), np.uint8)
        addresses = address_of(buffer) + strides.cumsum() - strides
        return make_wants(tables, starts, sizes, addresses), buffer

    def read_pages(self, tables: Ints, pages: Ints) -> tuple[Ints, object]:
        """Return the addresses of copies of ascending pages, and what keeps those alive."""
        wants, buffer = self.page_wants(tables, pages)
        is_piece = (self._tables["page_bytes"] == self._tables["piece_bytes"])[tables]
        obtain, stager = self._staging.obtain, address_of(self._stagers)
        self.reader.call(obtain, stager, wants[is_piece], KEEP_NOTHING)
        self.reader.fetch(wants[~is_piece])
        return wants["address"], buffer

    def read_range(self, table: int, start: int, stop: int) -> Packed:
        """Return the rows ``start:stop``, checked anew, since a save will vouch for them."""
        size = self.layout.shapes[table].row_bytes
        return self.reader.read(table, start * size, stop * size, records.VERIFY).reshape(-1, size)

    def read_rows(self, table: int, ids: Ints) -> Packed:
        """Return any rows."""
        distinct, order = np.unique(ids, return_inverse=True)
        rows = np.empty((len(distinct), self.layout.shapes[table].row_bytes), np.uint8)
        self.reader.fetch(_row_wants(table, distinct, rows))
        return rows[order]

    def write_rows(self, table: int, ids: Ints, rows: Packed, wait: Callable[[], bool]) -> None:
        """Write rows to their homes, or raise with all as they were. The last of an id wins.

        A lookup must neither wait nor see a row half written. So a batch of new rows is first
        published as *patches*, which lookups lay over what they read until the file is written.

        `wait` returns whether the lookups that were running have ended. Those that it gives up on,
        as in a stopped process, are *overtaken*: they find out, and stage their rows again.
        """
        ids, lasts = np.unique(ids[::-1], return_index=True)
        rows, old = rows[len(rows) - 1 - lasts], self.read_rows(table, ids)
        step = min(len(self.region.patch_rows) // rows.shape[1], len(self.region.patch_places))
        batches = [slice(first, first + step) for first in range(0, len(ids), step)]

        def settle() -> None:
            if not wait():
                self._publish(self.region.overtaken, int(self.region.overtaken[0]) + 1)

        with self.reader.lock:
            for count, batch in enumerate(batches):
                try:
                    self._write(table, ids[batch], rows[batch], old[batch], settle)
                except TierStoreError:
                    for done in batches[:count]:
                        self._write(table, ids[done], old[done], None, settle)
                    raise

    def after_fork(self) -> None:
        """In a child with a copy of the region: any write by the parent is a change to the file."""
        stamps = self.region.ledger.stamps
        stamps["size"][stamps["modified_ns"] == ANY_TIME] = _REFUSED_SIZE

    def close(self) -> None:
        """Close the files. No lookup may be running."""
        self.reader.close()

    def _fill_records(self) -> None:
        region, stagers = self.region, self._stagers
        for name in ("index", "log", "head"):
            self._recent[name] = address_of(getattr(region, name))
        self._recent["set_mask"] = region.index.nbytes // CACHE_LINE_BYTES - 1
        self._recent["log_words"] = region.log_bytes // 8
        for name in ("patch_count", "patch_places", "patch_rows", "overtaken", "miss_count"):
            stagers[name] = address_of(getattr(region, name))
        stagers["reader"], stagers["recent"] = self.reader.address, address_of(self._recent)
        stagers["obtain"] = self._staging.obtain.address
        if len(region.misses):
            stagers["misses"][0] = address_of(region.misses)
            stagers["miss_mask"] = len(region.misses) - 1

    def _write(
        self, table: int, ids: Ints, rows: Packed, old: Packed | None, settle: Callable[[], None]
    ) -> None:
        """Write one batch. If that fails, write `old` back; if that does, refuse the whole file."""
        region, stamps = self.region, self.region.ledger.stamps
        wants = _row_wants(table, ids, rows)
        pieces = wants["place"] - ids * rows.shape[1] % self._tables["piece_bytes"][table]
        region.patch_places[: len(ids)] = wants["place"]
        region.patch_rows[: rows.size] = rows.reshape(-1)
        stamps["modified_ns"] = ANY_TIME
        self._publish(region.patch_count, len(ids))
        settle()  # now every lookup uses the patches, and none keeps what it reads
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
                stamps["size"] = _REFUSED_SIZE
            self._staging.forget.ctypes(address_of(self._stagers), address_of(pieces), len(pieces))
            self._publish(region.patch_count, 0)
            settle()  # now none uses the patches, or has seen a time from among the writes
            stamps["modified_ns"] = os.fstat(self.reader.descriptor(0)).st_mtime_ns

    def _publish(self, word: Ints, value: int) -> None:
        self._staging.publish.ctypes(address_of(word), value)


def _row_wants(table: int, ids: Ints, rows: Packed) -> NDArray[Any]:
    size = rows.shape[1]
    return make_wants(table, ids * size, size, address_of(rows) + size * np.arange(len(ids)))
