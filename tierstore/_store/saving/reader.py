"""Reads a save. No byte is served before the block that holds it has matched its checksum."""

import functools
import mmap
import os
import stat
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError, InvalidValueError, StoreClosedError
from tierstore._base.files import PathLike, check_path, explained, open_without_waiting
from tierstore._base.formats import Packed
from tierstore._base.sizes import ceil_div, round_up
from tierstore._engine.heat import Heat, TableHeat
from tierstore._flash.checksums import block_checksums
from tierstore._flash.files import advise
from tierstore._flash.layout import Extent, HotCopy, SourceFile
from tierstore._store.keyed import Keys, KeysAndRows
from tierstore._store.saving.header import (
    CHECKSUM,
    HEAT,
    HEAT_LIST,
    HOT_COPY,
    HOT_LIST,
    KEY,
    LISTED_PAGE,
    STATE,
    ModelState,
    Section,
    TableEntry,
    fingerprint,
    read_header,
)
from tierstore._store.table import Table


class SavedStore:
    """An open save, whose `tables` read their rows from the file until `close`.

    It keeps reading the file that it opened, even if a newer save takes over the path.
    """

    def __init__(self, path: str, file: BinaryIO, direct: bool) -> None:
        self._path, self._file, self._is_direct = path, file, direct
        file_bytes = os.fstat(file.fileno()).st_size
        if direct:
            advise(file.fileno(), 0, 0, "RANDOM")
        self._header, self._map = read_header(file.read, path)
        self._forget(0, file.tell() + mmap.PAGESIZE)
        if file_bytes != (expected := self._map.file_bytes):
            raise FileFormatError(
                f"{path} is {'truncated' if file_bytes < expected else 'corrupted'}: "
                f"it has {file_bytes:,} bytes, and its header describes {expected:,}"
            )
        checksums = self._read(self._map.checksums_offset, self._map.blocks * CHECKSUM.itemsize)
        self._checksums = checksums.view(CHECKSUM)
        self._source = SourceFile(
            os.path.abspath(path), file.fileno(), self._checksums, self._header.block_bytes
        )
        self.tables: dict[str, Table] = {}
        first_page = hot_pages = hot_bytes = 0
        for entry, section in zip(self._header.tables, self._map.sections, strict=False):
            hot_copy = None
            if entry.hot_pages:
                read = functools.partial(self._read_hot_pages, entry, hot_pages, first_page)
                hot_copy = HotCopy(self._extent(self._map.section(HOT_COPY)), hot_bytes, read)
            self.tables[entry.name] = self._table(entry, section, hot_copy)
            first_page, hot_pages = first_page + entry.shape.pages, hot_pages + entry.hot_pages
            hot_bytes += entry.hot_pages * entry.shape.page_bytes

    @property
    def heat(self) -> Heat | None:
        """The heat, if the save has any. It is read as it is used, until `close`."""
        if self._header.heat_dtype is None:
            return None
        heat, dtype, first, first_listed = {}, np.dtype(self._header.heat_dtype), 0, 0
        for table in self._header.tables:
            read = functools.partial(self._read_heat, table, dtype, first, first_listed)
            heat[table.name] = TableHeat(table.shape.page_rows, table.heat_count, dtype, read)
            first, first_listed = first + table.heat_count, first_listed + (table.heat_pages or 0)
        return heat

    def read_state(self) -> ModelState | None:
        """Return the model's other state, if this is a save of a whole model."""
        if not (size_bytes := self._header.state_bytes):
            return None
        data = self._read_checked(self._map.section(STATE), 0, size_bytes)
        return ModelState(self.fingerprint, data)

    @property
    def fingerprint(self) -> str:
        """A digest of the header and the checksums, which tells this save from another."""
        return fingerprint(self._header, self._checksums)

    def close(self) -> None:
        """Close the file. A tier that serves it in place has its own descriptor."""
        self._file.close()
        self.tables = {}  # they refer to this, whose checksums would wait for the collector

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _extent(self, section: Section) -> Extent:
        return Extent(self._source, section.offset, section.data_bytes, section.first_block)

    def _read_hot_pages(self, entry: TableEntry, start: int, first_page: int) -> NDArray[np.int64]:
        """Return a table's hot pages, which the list has from `start`, numbered within it."""
        section, kind = self._map.section(HOT_LIST), self._header.hot_page
        listed = self._read_items(section, kind.itemsize, start, start + entry.hot_pages).view(kind)
        pages = listed[:, 0].astype(np.int64) - first_page
        if (np.diff(pages, prepend=-1, append=entry.shape.pages) <= 0).any():
            raise FileFormatError(f"{self._path} is corrupted: {HOT_LIST} is invalid")
        return pages

    def _table(self, entry: TableEntry, section: Section, hot_copy: HotCopy | None) -> Table:
        keys = None
        if entry.missing is not None:
            keys = Keys(functools.partial(self._read_keys, entry), entry.max_rows, entry.missing)
        return Table._from_reader(
            entry.shape,
            functools.partial(self._read_items, section, entry.shape.row_bytes),
            mode=entry.mode,
            padding_idx=entry.padding_idx,
            keys=keys,
            source=[self._extent(section)],
            hot_copy=hot_copy,
        )

    def _read_heat(
        self,
        table: TableEntry,
        dtype: np.dtype[Any],
        first: int,
        listed: int,
        start: int,
        stop: int,
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        def read(label: str, kind: np.dtype[Any], skipped: int) -> NDArray[Any]:
            span = kind.itemsize, skipped + start, skipped + stop
            return self._read_items(self._map.section(label), *span).view(kind)[:, 0]

        if table.heat_pages is None:
            return np.arange(start, stop), read(HEAT, dtype, first)
        pages = read(HEAT_LIST, LISTED_PAGE, listed)
        if ((pages < 0) | (pages >= table.shape.pages)).any():
            raise FileFormatError(f"{self._path} is corrupted: {HEAT_LIST} is invalid")
        return pages, read(HEAT, dtype, first)

    def _read_keys(self, entry: TableEntry, start: int, stop: int) -> KeysAndRows:
        start, stop = min(start, entry.max_rows), min(stop, entry.max_rows)
        keys, used = map(self._map.section, entry.key_labels)
        bits = self._read_checked(used, start // 8, ceil_div(stop, 8))
        places = np.flatnonzero(np.unpackbits(bits, bitorder="little")[start % 8 :][: stop - start])
        by_row = self._read_items(keys, KEY.itemsize, start, stop).reshape(-1).view(KEY)
        return by_row[places], start + places

    def _read_items(self, section: Section, item_bytes: int, start: int, stop: int) -> Packed:
        start, stop, items = int(start), int(stop), section.data_bytes // item_bytes
        if not 0 <= start <= stop <= items:
            raise InvalidValueError(f"{section.label} has length {items}, so no {start}:{stop}")
        data = self._read_checked(section, start * item_bytes, stop * item_bytes)
        return data.reshape(stop - start, item_bytes)

    def _read_checked(self, section: Section, start: int, stop: int) -> NDArray[np.uint8]:
        """Return a range of a section's bytes, having read and checked the blocks around it."""
        block_bytes = self._header.block_bytes
        low = start - start % block_bytes
        high = min(round_up(stop, block_bytes), section.padded_bytes)
        data = self._read(section.offset + low, high - low)
        found = block_checksums(data, block_bytes)
        expected = self._checksums[section.first_block + low // block_bytes :][: len(found)]
        if len(wrong := np.flatnonzero(found != expected)):
            raise FileFormatError(
                f"{self._path} is corrupted: the block of {section.label} at byte "
                f"{section.offset + low + wrong[0] * block_bytes:,} does not match its checksum"
            )
        return data[start - low : stop - low]

    def _read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        """Read by position, so that threads and forked processes can share the file."""
        if self._file.closed:
            raise StoreClosedError(f"the save {self._path} has been closed")
        data, done = np.empty(size_bytes, np.uint8), 0
        with explained(f"cannot read {self._path}"):
            while done < size_bytes:
                count = os.preadv(self._file.fileno(), [data[done:].data], offset + done)
                if count == 0:
                    raise FileFormatError(f"{self._path} was truncated while it was being read")
                done += count
            self._forget(offset, offset + size_bytes)
        return data

    def _forget(self, start: int, stop: int) -> None:
        """For a direct tier, take what was just read out of the page cache."""
        if self._is_direct:
            start -= start % mmap.PAGESIZE
            advise(
                self._file.fileno(), start, round_up(stop + 1, mmap.PAGESIZE) - start, "DONTNEED"
            )


def read_store(path: PathLike, *, direct: bool = False) -> SavedStore:
    """Open a save. With `direct`, nothing that is read stays in the page cache."""
    path = check_path(path)
    with explained(f"cannot open the save {path}"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileFormatError(f"{path} is not a tierstore save: a save is one regular file")
        file = open_without_waiting(path)
        try:
            return SavedStore(path, file, direct)
        except BaseException:
            file.close()
            raise
