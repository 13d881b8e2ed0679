"""Writes a save in one pass, a megabyte at a time."""

import array
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.sizes import MIB
from tierstore._store.saving.header import CHECKSUM, Header, Section, TableEntry, encode_header
from tierstore._store.table import Table

_CHUNK_BYTES = MIB


def write_store(path: PathLike, tables: Mapping[str, Table], heat: NDArray[Any] | None) -> None:
    """Replace `path` with a save of `tables`, whose rows must not change meanwhile.

    Whatever goes wrong, `path` is afterwards the whole old file or the whole new one.
    """
    path = check_path(path)
    entries = tuple(TableEntry(name, t.shape, t.mode, t.padding_idx) for name, t in tables.items())
    header = Header(entries, None if heat is None else _heat_dtype(heat))
    contents = [_row_chunks(table) for table in tables.values()]
    if heat is not None:
        if heat.shape != (header.pages,):
            raise InvalidValueError(f"heat must have shape ({header.pages},), not {heat.shape}")
        contents.append(_heat_chunks(heat))
    start = encode_header(header)
    with explained(f"cannot save to {path}, which is left as it was"), replacing(path) as file:
        file.write(start)
        blocks = _BlockWriter(file, header.block_bytes)
        for section, chunks in zip(header.file_map(len(start)).sections, contents, strict=True):
            blocks.write_section(section, chunks)
        file.write(np.asarray(blocks.checksums, CHECKSUM).tobytes())


class _BlockWriter:
    """Writes sections, and keeps the checksum of each block."""

    def __init__(self, file: BinaryIO, block_bytes: int) -> None:
        self.checksums = array.array("I")
        self._file, self._block_bytes = file, block_bytes
        self._room_bytes = 0  # in the block that is being written

    def write_section(self, section: Section, chunks: Iterable[NDArray[Any]]) -> None:
        self._room_bytes = 0
        for chunk in chunks:
            self._write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        self._write(memoryview(bytes(section.padded_bytes - section.data_bytes)))

    def _write(self, data: memoryview) -> None:
        self._file.write(data)
        while data:
            if self._room_bytes == 0:
                self.checksums.append(0)
                self._room_bytes = self._block_bytes
            part, data = data[: self._room_bytes], data[self._room_bytes :]
            self.checksums[-1] = zlib.crc32(part, self.checksums[-1])
            self._room_bytes -= len(part)


def _row_chunks(table: Table) -> Iterator[NDArray[Any]]:
    rows, step = table.shape.rows, max(1, _CHUNK_BYTES // table.shape.row_bytes)
    for start in range(0, rows, step):
        yield table.packed_rows(start, min(start + step, rows))


def _heat_chunks(heat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    dtype = np.dtype(_heat_dtype(heat))
    step = _CHUNK_BYTES // dtype.itemsize
    for start in range(0, len(heat), step):
        yield heat[start : start + step].astype(dtype, copy=False)


def _heat_dtype(heat: NDArray[Any]) -> str:
    """Return a stored type that loses nothing: a heat may be a count, or a time of last use."""
    if heat.dtype.kind == "f":
        return "float32" if heat.dtype.itemsize <= 4 else "float64"
    return "uint64" if heat.dtype.kind == "u" else "int64"
