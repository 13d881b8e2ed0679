"""Homes that lookups read where they lie in memory: the tables' own arrays, or a mapped save."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import KIB
from tierstore._flash.advice import advised_random
from tierstore._flash.homes import Homes, Ints
from tierstore._flash.ledger import NO_FILE
from tierstore._flash.mapped_staging import MAPPED, MAPPED_TABLE, compiled_mapped_stage
from tierstore._flash.reader import File, make_wants
from tierstore._flash.region import HomeLayout
from tierstore._memory import linux

# Linux reads no more for one request than the device's readahead, which is this by default.
_READAHEAD_BYTES = 128 * KIB


class MappedHomes(Homes):
    """`sources` has each table's rows. Those of a save are also read through its file."""

    def __init__(
        self,
        layout: HomeLayout,
        files: Sequence[File],
        memory: NDArray[np.uint8],
        sources: Sequence[Packed],
    ) -> None:
        function = compiled_mapped_stage()
        super().__init__(layout, files, memory)
        self._advice = contextlib.ExitStack()
        self._sources, self._byte = list(sources), np.zeros(1, np.uint8)
        self._views, self._mapped = np.zeros(len(sources), MAPPED_TABLE), np.zeros(1, MAPPED)
        for table, source, span in zip(self._views, sources, layout.spans, strict=False):
            table["address"], table["row_bytes"] = address_of(source), source.shape[1]
            if span.block_bytes:
                is_even = span.block_bytes.bit_count() == 1
                table["block_shift"] = span.block_bytes.bit_length() - 1 if is_even else -1
        self._mapped[0] = address_of(self._views), len(sources), self.reader.address, *self.stager
        self.stager = self.hint_stager = function.address, address_of(self._mapped)

    def begin_serving(self) -> None:
        self._advice.enter_context(advised_random([rows for rows in self._sources if rows.size]))

    def read_pages(self, tables: Ints, pages: Ints) -> tuple[Ints, object]:
        addresses = self._views["address"][tables] + pages * self._tables["page_bytes"][tables]
        is_saved = self._views["block_shift"][tables] != 0
        addresses[is_saved], copies = super().read_pages(tables[is_saved], pages[is_saved])
        return addresses, copies

    def read_range(self, table: int, start: int, stop: int) -> Packed:
        if self._views["block_shift"][table]:
            return super().read_range(table, start, stop)
        rows = self._source(table)[start:stop]
        # The file is advised as random, so it would otherwise be read one fault at a time.
        for offset in range(0, rows.nbytes, _READAHEAD_BYTES):
            size = min(_READAHEAD_BYTES, rows.nbytes - offset)
            linux.advise(address_of(rows) + offset, size, "willneed")
        rows = rows.copy()
        self._source(table)
        return rows

    def read_rows(self, table: int, ids: Ints) -> Packed:
        if self._views["block_shift"][table]:
            return super().read_rows(table, ids)
        return self._source(table)[ids]

    def close(self) -> None:
        super().close()
        self._advice.close()
        self._sources = []

    def _source(self, table: int) -> Packed:
        """Return a table's rows, unless their file has changed. A read is what finds that out."""
        with self.reader.lock:
            span = self.layout.spans[table]
            self.reader.fetch(
                make_wants(table, 0, 1, address_of(self._byte))[: span.file != NO_FILE]
            )
            return self._sources[table]


def map_homes(layout: HomeLayout, files: Sequence[File]) -> list[Packed]:
    """Return each table's rows, in new mappings of the files."""
    whole = [
        np.frombuffer(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        for file in files
    ]
    sources = []
    for span, shape in zip(layout.spans, layout.shapes, strict=False):
        rows = whole[span.file][span.offset :][: span.size] if span.size else np.zeros(0, np.uint8)
        if len(rows) < span.size:
            raise FileFormatError(f"{files[span.file].name} was truncated while in use")
        sources.append(rows.reshape(shape.rows, shape.row_bytes))
    return sources
