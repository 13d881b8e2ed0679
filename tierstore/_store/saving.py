"""Reads and writes saves: a store's rows and heat in one file, as docs/save-format.md says.

No byte is served before the block that holds it has matched its checksum.
"""

import functools
import mmap
import os
import stat
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError, InvalidValueError, StoreClosedError
from tierstore._base.files import PathLike, check_path, explained, open_without_waiting, replacing
from tierstore._base.sizes import MIB, ceil_div, round_up
from tierstore._engine.heat import Heat, TableHeat, heat_dtype
from tierstore._flash.checksums import block_checksums
from tierstore._flash.files import advise
from tierstore._flash.layout import Extent, HotCopy, SourceFile
from tierstore._store.save_format import (
    BLOCK_BYTES,
    CHECKSUM,
    CHECKSUMS,
    HEAT,
    HEAT_LIST,
    HOT_COPY,
    HOT_LIST,
    KEY,
    LISTED_PAGE,
    STATE,
    Header,
    ModelState,
    TableEntry,
    encode_header,
    fingerprint,
    read_header,
)
from tierstore._store.sources import Keys, KeysAndRows
from tierstore._store.table import Table, check_tables

_CHUNK_BYTES = MIB
_MOST_CACHED_BYTES = 64 * MIB
_BYTE = np.dtype(np.uint8)
_NO_PAGES = np.zeros(0, np.int64)


class Contents(NamedTuple):
    """What a store is built or reloaded from."""

    tables: Mapping[str, Table]
    heat: Heat | None = None
    state: ModelState | None = None


def read_store(path: PathLike, *, direct: bool = False) -> "SavedStore":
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


class SavedStore:
    """An open save, whose `tables` and `heat` are read from the file as they are used.

    It keeps reading the file that it opened, even if a newer save takes over the path.
    """

    def __init__(self, path: str, file: BinaryIO, direct: bool) -> None:
        self._path, self._file, self._is_direct = path, file, direct
        file_bytes = os.fstat(file.fileno()).st_size
        if direct:
            advise(file.fileno(), 0, 0, "RANDOM")
        self._header, self._sections = read_header(file.read, path)
        self._forget(0, file.tell() + mmap.PAGESIZE)
        last = self._sections[CHECKSUMS]
        if file_bytes != (expected := last.offset + last.data_bytes):
            raise FileFormatError(
                f"{path} is {'truncated' if file_bytes < expected else 'corrupted'}: "
                f"it has {file_bytes:,} bytes, and its header describes {expected:,}"
            )
        self._checksums = self._read(last.offset, last.data_bytes).view(CHECKSUM)
        self._source = SourceFile(
            os.path.abspath(path), file.fileno(), self._checksums, self._header.block_bytes
        )
        self._first_pages = np.cumsum([0, *(entry.shape.pages for entry in self._header.tables)])
        self.tables = {e.name: self._table(n, e) for n, e in enumerate(self._header.tables)}

    @property
    def heat(self) -> Heat | None:
        """The heat, if the save has any."""
        if self._header.heat_dtype is None:
            return None
        heat, dtype = {}, np.dtype(self._header.heat_dtype)
        for table, entry in enumerate(self._header.tables):
            read = functools.partial(self._read_heat, table, dtype)
            heat[entry.name] = TableHeat(entry.shape.page_rows, entry.heat_count, dtype, read)
        return heat

    @property
    def fingerprint(self) -> str:
        """A digest of the header and the checksums, which tells this save from another."""
        return fingerprint(self._header, self._checksums)

    def read_state(self) -> ModelState | None:
        """Return the model's other state, if this is a save of a whole model."""
        if not (size_bytes := self._header.state_bytes):
            return None
        return ModelState(self.fingerprint, self._read_items(STATE, _BYTE, 0, size_bytes))

    def contents(self) -> Contents:
        """Return all that the save holds."""
        return Contents(check_tables(self.tables), self.heat, self.read_state())

    def close(self) -> None:
        """Close the file. A tier that serves it in place has its own descriptor."""
        self._file.close()
        self.tables = {}  # they refer to this, whose checksums would wait for the collector

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _table(self, table: int, entry: TableEntry) -> Table:
        keys = hot_copy = None
        if entry.missing is not None:
            keys = Keys(functools.partial(self._read_keys, entry), entry.max_rows, entry.missing)
        if entry.hot_pages:
            read_pages = functools.partial(self._read_hot_pages, table)
            start = self._sections[HOT_COPY].bounds[table]
            hot_copy = HotCopy(self._extent(HOT_COPY), start, read_pages)
        row = np.dtype((_BYTE, (entry.shape.row_bytes,)))
        return Table._from_reader(
            entry.shape,
            functools.partial(self._read_items, entry.label, row),
            mode=entry.mode,
            padding_idx=entry.padding_idx,
            keys=keys,
            source=[self._extent(entry.label)],
            hot_copy=hot_copy,
        )

    def _extent(self, label: str) -> Extent:
        section = self._sections[label]
        return Extent(self._source, section.offset, section.data_bytes, section.first_block)

    def _read_hot_pages(self, table: int) -> NDArray[np.int64]:
        """Return a table's hot pages, numbered within it."""
        entry = self._header.tables[table]
        listed = self._read_items(HOT_LIST, self._header.hot_page, 0, entry.hot_pages, table)
        pages = listed.astype(np.int64) - self._first_pages[table]
        if (np.diff(pages, prepend=-1, append=entry.shape.pages) <= 0).any():
            raise FileFormatError(f"{self._path} is corrupted: {HOT_LIST} is invalid")
        return pages

    def _read_heat(
        self, table: int, dtype: np.dtype[Any], start: int, stop: int
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        entry, pages = self._header.tables[table], np.arange(start, stop)
        if entry.heat_pages is not None:
            pages = self._read_items(HEAT_LIST, LISTED_PAGE, start, stop, table)
            if ((pages < 0) | (pages >= entry.shape.pages)).any():
                raise FileFormatError(f"{self._path} is corrupted: {HEAT_LIST} is invalid")
        return pages, self._read_items(HEAT, dtype, start, stop, table)

    def _read_keys(self, entry: TableEntry, start: int, stop: int) -> KeysAndRows:
        start, stop = min(start, entry.max_rows), min(stop, entry.max_rows)
        keys, used = entry.key_labels
        bits = self._read_items(used, _BYTE, start // 8, ceil_div(stop, 8))
        places = np.flatnonzero(np.unpackbits(bits, bitorder="little")[start % 8 :][: stop - start])
        return self._read_items(keys, KEY, start, stop)[places], start + places

    def _read_items(
        self, label: str, item: np.dtype[Any], start: int, stop: int, part: int = 0
    ) -> NDArray[Any]:
        """Return items of a part of a section, having read and checked the blocks around them."""
        section, block_bytes = self._sections[label], self._header.block_bytes
        first, end = section.bounds[part : part + 2]
        if not 0 <= start <= stop <= (count := (end - first) // item.itemsize):
            raise InvalidValueError(f"{label} has length {count}, so no {start}:{stop}")
        first, end = first + int(start) * item.itemsize, first + int(stop) * item.itemsize
        low = first - first % block_bytes
        high = min(round_up(end, block_bytes), section.padded_bytes)
        data = self._read(section.offset + low, high - low)
        found = block_checksums(data, block_bytes)
        expected = self._checksums[section.first_block + low // block_bytes :][: len(found)]
        if len(wrong := np.flatnonzero(found != expected)):
            raise FileFormatError(
                f"{self._path} is corrupted: the block of {label} at byte "
                f"{section.offset + low + wrong[0] * block_bytes:,} does not match its checksum"
            )
        return np.frombuffer(data[first - low : end - low], item)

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
            start, stop = start - start % mmap.PAGESIZE, round_up(stop + 1, mmap.PAGESIZE)
            advise(self._file.fileno(), start, stop - start, "DONTNEED")


def write_store(
    path: PathLike,
    tables: Mapping[str, Table],
    heat: Heat | None,
    *,
    hot_pages: NDArray[np.int64] | None = None,
    direct: bool = False,
    state: NDArray[np.uint8] | None = None,
) -> str:
    """Replace `path` with a save of `tables`, in one pass over rows that must not change meanwhile.

    Whatever goes wrong, `path` is afterwards the whole old file or the whole new one. The
    ascending `hot_pages` are written a second time, side by side. With `direct`, the file is kept
    out of the page cache. Returns the save's fingerprint.
    """
    path, hot_pages = check_path(path), _NO_PAGES if hot_pages is None else hot_pages
    firsts = np.cumsum([0, *(table.shape.pages for table in tables.values())])
    hot = np.split(hot_pages, np.searchsorted(hot_pages, firsts[1:-1]))
    entries = tuple(
        _entry(name, table, len(pages), None if heat is None else heat[name].count)
        for (name, table), pages in zip(tables.items(), hot, strict=True)
    )
    heat_type = None if heat is None else heat_dtype(heat).name
    header = Header(BLOCK_BYTES, heat_type, entries, 0 if state is None else len(state))
    with explained(f"cannot save to {path}, which is left as it was"), replacing(path) as file:
        output = _Output(file, header, direct)
        for entry, table, pages, first in zip(entries, tables.values(), hot, firsts, strict=False):
            _write_rows(output, entry, table, pages - first)
            if table._keys is not None:
                _write_keys(output, entry, table._keys)
            if heat is not None:
                _write_heat(output, entry, heat[entry.name], heat_type)
        output.add(HOT_LIST, hot_pages.astype(header.hot_page))
        if state is not None:
            for start in range(0, len(state), _CHUNK_BYTES):
                output.add(STATE, state[start : start + _CHUNK_BYTES])
        return fingerprint(header, output.finish())


def _entry(name: str, table: Table, hot_pages: int, heat_count: int | None) -> TableEntry:
    shape, heat_pages = table.shape, None if heat_count == table.shape.pages else heat_count
    settings = shape.rows, shape.dim, shape.dtype, shape.page_rows, table.mode, table.padding_idx
    return TableEntry(name, *settings, hot_pages, table._info.missing, heat_pages)


class _Output:
    """Writes each section in whole blocks, and pads it when its last byte has come."""

    def __init__(self, file: BinaryIO, header: Header, direct: bool) -> None:
        self._file, self._is_direct, self._cached_bytes = file, direct, 0
        self._sections = header.sections(file.write(encode_header(header)))
        self._checksums = np.zeros(self._sections[CHECKSUMS].first_block, CHECKSUM)
        self._progress: dict[str, tuple[int, NDArray[np.uint8]]] = {}
        """For each section, the bytes written, and those that do not yet fill a block."""

    def add(self, label: str, chunk: NDArray[Any]) -> None:
        section, data = self._sections[label], np.ascontiguousarray(chunk).reshape(-1).view(_BYTE)
        at, rest = self._progress.get(label, (0, data[:0]))
        if len(rest):
            data = np.concatenate([rest, data])
        if at + len(data) == section.data_bytes:
            data = np.pad(data, (0, section.padded_bytes - section.data_bytes))
        size = len(data) - len(data) % BLOCK_BYTES
        checksums = block_checksums(data[:size], BLOCK_BYTES)
        self._checksums[section.first_block + at // BLOCK_BYTES :][: len(checksums)] = checksums
        self._file.seek(section.offset + at)
        self._cached_bytes += self._file.write(data[:size].data)
        self._progress[label] = at + size, data[size:].copy()
        if self._cached_bytes > _MOST_CACHED_BYTES:
            self._leave_cache()

    def finish(self) -> NDArray[np.uint32]:
        """Write the checksums, and return them."""
        self._file.seek(self._sections[CHECKSUMS].offset)
        self._file.write(self._checksums.data)
        self._leave_cache()
        return self._checksums

    def _leave_cache(self) -> None:
        if self._is_direct:
            self._file.flush()
            os.fsync(self._file.fileno())
            advise(self._file.fileno(), 0, 0, "DONTNEED")
        self._cached_bytes = 0


def _write_rows(output: _Output, entry: TableEntry, table: Table, hot: NDArray[np.int64]) -> None:
    shape = table.shape
    step = max(1, _CHUNK_BYTES // shape.row_bytes)
    for start in range(0, shape.rows, step):
        rows = table._read_rows(start, stop := min(start + step, shape.rows))
        output.add(entry.label, rows)
        if len(hot):
            pages = np.arange(start, stop) >> shape.page_shift
            nearest = np.minimum(np.searchsorted(hot, pages), len(hot) - 1)
            output.add(HOT_COPY, rows[hot[nearest] == pages])
    if len(hot) and hot[-1] == shape.pages - 1:
        output.add(HOT_COPY, np.zeros(shape.pages * shape.page_bytes - shape.total_bytes, _BYTE))


def _write_keys(output: _Output, entry: TableEntry, keys: Keys) -> None:
    step, (key_label, used_label) = _CHUNK_BYTES // KEY.itemsize, entry.key_labels
    for start in range(0, keys.max_rows, step):
        stop = min(start + step, keys.max_rows)
        by_row, is_used = np.zeros(stop - start, KEY), np.zeros(stop - start, np.bool_)
        own_keys, rows = keys.read(start, stop)
        by_row[rows - start], is_used[rows - start] = own_keys, True
        output.add(key_label, by_row)
        output.add(used_label, np.packbits(is_used, bitorder="little"))


def _write_heat(output: _Output, entry: TableEntry, heat: TableHeat, dtype: str | None) -> None:
    for pages, values in heat.chunks(heat.page_rows, entry.shape.pages):
        output.add(HEAT, values.astype(dtype))
        if entry.heat_pages:
            output.add(HEAT_LIST, pages.astype(LISTED_PAGE))
