"""Homes that lookups read where they lie in memory: the tables' own arrays, or a mapped save."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import KIB
from tierstore._flash.homes import HomeLayout, Homes, Ints
from tierstore._flash.mapped_staging import MAPPED, MAPPED_TABLE, compiled_mapped_stage
from tierstore._flash.reader import NO_FILE, File
from tierstore._memory import linux

# Linux reads no more for one request than the device's readahead, which is this by default.
_READAHEAD_BYTES = 128 * KIB


class MappedHomes(Homes):
    """`sources` has each table's rows. Those of a save are also read through its file."""

    def __init__(
        self,
        layout: HomeLayout,
        files: Sequence[File],
        region: NDArray[np.uint8],
        sources: Sequence[Packed],
    ) -> None:
        function = compiled_mapped_stage()
        super().__init__(layout, files, region)
        self._sources = list(sources)
        self._tables, self._mapped = np.zeros(len(sources), MAPPED_TABLE), np.zeros(1, MAPPED)
        for table, source, span in zip(self._tables, sources, layout.spans, strict=False):
            table["address"], table["row_bytes"] = address_of(source), source.shape[1]
            if span.block_bytes:
                is_even = span.block_bytes.bit_count() == 1
                table["block_shift"] = span.block_bytes.bit_length() - 1 if is_even else -1
        self._mapped[0] = address_of(self._tables), self.reader.address, *self.stager
        self.stager = function.address, address_of(self._mapped)

    def read_pages(self, tables: Ints, pages: Ints) -> tuple[Ints, object]:
        addresses = self._tables["address"][tables] + pages * self._page_bytes[tables]
        is_saved = self._tables["block_shift"][tables] != 0
        addresses[is_saved], copies = super().read_pages(tables[is_saved], pages[is_saved])
        return addresses, copies

    def read_rows(self, table: int, start: int, stop: int) -> Packed:
        if self._tables["block_shift"][table]:
            return super().read_rows(table, start, stop)
        rows = self._sources[table][start:stop]
        self._check_file(table)  # a truncated one would end the process
        # The file is advised as random, so it would otherwise be read one fault at a time.
        for offset in range(0, rows.nbytes, _READAHEAD_BYTES):
            size = min(_READAHEAD_BYTES, rows.nbytes - offset)
            linux.advise(address_of(rows) + offset, size, "willneed")
        rows = rows.copy()
        self._check_file(table)
        return rows

    def close(self) -> None:
        super().close()
        self._sources = []

    def _check_file(self, table: int) -> None:
        span = self.layout.spans[table]
        if span.file != NO_FILE:
            self.reader.read(table, 0, min(span.size, 1))
