"""Writes a save in one pass over the rows, a megabyte at a time."""

import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.sizes import MIB
from tierstore._engine.heat import Heat, heat_dtype
from tierstore._flash.checksums import block_checksums
from tierstore._flash.files import advise
from tierstore._store.keyed import Keys
from tierstore._store.saving.header import (
    BLOCK_BYTES,
    CHECKSUM,
    HEAT,
    HEAT_LIST,
    HOT_COPY,
    HOT_LIST,
    KEY,
    LISTED_PAGE,
    STATE,
    Header,
    Section,
    TableEntry,
    encode_header,
    fingerprint,
)
from tierstore._store.table import Table

_CHUNK_BYTES = MIB
_MOST_CACHED_BYTES = 64 * MIB
_NO_PAGES = np.zeros(0, np.int64)


def write_store(
    path: PathLike,
    tables: Mapping[str, Table],
    heat: Heat | None,
    *,
    hot_pages: NDArray[np.int64] = _NO_PAGES,
    direct: bool = False,
    state: NDArray[np.uint8] | None = None,
) -> str:
    """Replace `path` with a save of `tables`, whose rows must not change meanwhile.

    Whatever goes wrong, `path` is afterwards the whole old file or the whole new one. The
    ascending `hot_pages` are written a second time, side by side. With `direct`, the file is kept
    out of the page cache. Returns the save's fingerprint.
    """
    path = check_path(path)
    firsts = np.cumsum([0, *(table.shape.pages for table in tables.values())])
    hot = np.split(hot_pages, np.searchsorted(hot_pages, firsts[1:-1]))
    entries = tuple(
        _entry(name, table, len(pages), None if heat is None else heat[name].count)
        for (name, table), pages in zip(tables.items(), hot, strict=False)
    )
    heat_type = None if heat is None else heat_dtype(heat).name
    header = Header(entries, heat_type, state_bytes=0 if state is None else len(state))
    start = encode_header(header)
    file_map = header.file_map(len(start))
    with explained(f"cannot save to {path}, which is left as it was"), replacing(path) as file:
        output = _Output(file, file_map.blocks, direct)
        output.write_at(0, start)
        sections = {s.label: _SectionWriter(output, s) for s in file_map.sections}
        for section, table, pages, first in zip(
            sections.values(), tables.values(), hot, firsts, strict=False
        ):
            _write_table(table, section, pages - first, sections.get(HOT_COPY))
        if heat is not None:
            _write_heat(heat, header, sections)
        if len(hot_pages):
            sections[HOT_LIST].add(hot_pages.astype(header.hot_page))
        for entry, table in zip(entries, tables.values(), strict=True):
            if table._keys is not None:
                _write_keys(table._keys, *(sections[label] for label in entry.key_labels))
        if state is not None:
            for at in range(0, len(state), _CHUNK_BYTES):
                sections[STATE].add(state[at : at + _CHUNK_BYTES])
        output.write_at(file_map.checksums_offset, output.checksums.data)
        output.leave_cache()
    return fingerprint(header, output.checksums)


def _entry(name: str, table: Table, hot_pages: int, heat_count: int | None) -> TableEntry:
    settings = table.shape, table.mode, table.padding_idx, hot_pages, table._info.missing
    return TableEntry(name, *settings, None if heat_count == table.shape.pages else heat_count)


class _Output:
    """The file, and the checksums that will end it."""

    def __init__(self, file: BinaryIO, blocks: int, direct: bool) -> None:
        self.checksums = np.zeros(blocks, CHECKSUM)
        self._file, self._is_direct, self._cached_bytes = file, direct, 0

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(offset)
        self._cached_bytes += self._file.write(data)
        if self._cached_bytes > _MOST_CACHED_BYTES:
            self.leave_cache()

    def leave_cache(self) -> None:
        if self._is_direct:
            self._file.flush()
            os.fsync(self._file.fileno())
            advise(self._file.fileno(), 0, 0, "DONTNEED")
        self._cached_bytes = 0


class _SectionWriter:
    """Writes a section in whole blocks, and pads it when its last byte has come."""

    def __init__(self, output: _Output, section: Section) -> None:
        self._output, self._section = output, section
        self._written_bytes, self._rest = 0, np.zeros(0, np.uint8)

    def add(self, chunk: NDArray[Any]) -> None:
        output, section, at = self._output, self._section, self._written_bytes
        data = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
        if len(self._rest):
            data = np.concatenate([self._rest, data])
        size = len(data) - len(data) % BLOCK_BYTES
        if at + len(data) == section.data_bytes:
            data = np.pad(data, (0, section.padded_bytes - section.data_bytes))
            size = len(data)
        checksums = block_checksums(data[:size], BLOCK_BYTES)
        output.checksums[section.first_block + at // BLOCK_BYTES :][: len(checksums)] = checksums
        output.write_at(section.offset + at, data[:size].data)
        self._written_bytes, self._rest = at + size, data[size:].copy()


def _write_table(
    table: Table, section: _SectionWriter, hot: NDArray[np.int64], hot_copy: _SectionWriter | None
) -> None:
    shape = table.shape
    step = max(1, _CHUNK_BYTES // shape.row_bytes)
    for start in range(0, shape.rows, step):
        rows = table._read_rows(start, stop := min(start + step, shape.rows))
        section.add(rows)
        if hot_copy is not None and len(hot):
            pages = np.arange(start, stop) >> shape.page_shift
            nearest = np.minimum(np.searchsorted(hot, pages), len(hot) - 1)
            hot_copy.add(rows[hot[nearest] == pages])
    if hot_copy is not None and len(hot) and hot[-1] == shape.pages - 1:
        hot_copy.add(np.zeros(shape.pages * shape.page_bytes - shape.total_bytes, np.uint8))


def _write_keys(keys: Keys, key_section: _SectionWriter, used_section: _SectionWriter) -> None:
    step = _CHUNK_BYTES // KEY.itemsize
    for start in range(0, keys.max_rows, step):
        stop = min(start + step, keys.max_rows)
        by_row, is_used = np.zeros(stop - start, KEY), np.zeros(stop - start, np.bool_)
        own_keys, rows = keys.read(start, stop)
        by_row[rows - start], is_used[rows - start] = own_keys, True
        key_section.add(by_row)
        used_section.add(np.packbits(is_used, bitorder="little"))


def _write_heat(heat: Heat, header: Header, sections: Mapping[str, _SectionWriter]) -> None:
    for table in header.tables:
        for pages, values in heat[table.name].chunks(heat[table.name].page_rows, table.shape.pages):
            sections[HEAT].add(values.astype(header.heat_dtype))
            if table.heat_pages:
                sections[HEAT_LIST].add(pages.astype(LISTED_PAGE))
