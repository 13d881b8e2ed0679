"""The header of a save, and where it implies that everything else lies."""

import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_choice, check_int
from tierstore._base.errors import FileFormatError, InvalidValueError, TierStoreError
from tierstore._base.formats import FORMATS
from tierstore._base.shapes import TableShape, table_shape
from tierstore._base.sizes import KIB, MIB, ceil_div, format_size, round_up

MAGIC = b"TIERSAVE"
VERSION = max(3, *(stored.save_version for stored in FORMATS.values()))
"""The newest. A save is written in the oldest version that can hold it."""
CHECKSUM = np.dtype("<u4")
KEY = LISTED_PAGE = np.dtype("<i8")
HEAT, HOT_LIST, HOT_COPY = "the heat", "the list of hot pages", "the copy of hot pages"
HEAT_LIST = "the list of pages that have heat"
STATE, CHECKSUMS = "the model's other state", "the checksums"
HEAT_DTYPES = ("float32", "float64", "int64", "uint64")

# Sections start on a page of the page cache, so that rows of 2^n bytes never straddle two.
ALIGNMENT_BYTES = 4 * KIB
# A row on flash is checked at its first use, with its whole block. Checksums take 1 MiB a GiB.
BLOCK_BYTES = 4 * KIB
MAX_BLOCK_BYTES = 64 * MIB
MAX_HEADER_BYTES = 64 * MIB

_SHAPE = "rows", "dim", "dtype", "page_rows"
_PREAMBLE = struct.Struct("<8sIII")  # magic, version, size of the JSON, CRC-32 of the JSON


class ModelState(NamedTuple):
    """What a save of a whole model has beside its tables. The store only keeps it."""

    version: str
    """The `fingerprint` of the save."""
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class TableEntry:
    """All that a save holds of a table, but for its rows."""

    name: str
    shape: TableShape
    mode: str
    padding_idx: int | None
    hot_pages: int = 0
    """How many of its pages the hot copy has."""
    missing: str | None = None
    """What an unknown key gives, if the table is keyed."""
    heat_pages: int | None = None
    """How many of its pages are listed as having heat, or None if all have it, in order."""

    @property
    def heat_count(self) -> int:
        """The length of its heat."""
        return self.shape.pages if self.heat_pages is None else self.heat_pages

    @property
    def max_rows(self) -> int:
        """The rows that can have a key: all but one that stands in."""
        return self.shape.rows - (self.missing == "row")

    @property
    def label(self) -> str:
        """The section that has its rows."""
        return f"table {self.name!r}"

    @property
    def key_labels(self) -> tuple[str, str]:
        """The sections that have a key for each row, and a bit for each row that has one."""
        return f"the keys of {self.label}", f"the used rows of {self.label}"


@dataclass(frozen=True)
class Section:
    """A table's rows, the heat, or the like. Its last block includes the zeros that pad it."""

    offset: int
    first_block: int
    bounds: tuple[int, ...]
    """Where its parts start, then where the last ends. It has one part, or one for each table."""

    @property
    def data_bytes(self) -> int:
        """The size of all its parts."""
        return self.bounds[-1]

    @property
    def padded_bytes(self) -> int:
        """The distance to the next section."""
        return round_up(self.data_bytes, ALIGNMENT_BYTES)


@dataclass(frozen=True)
class Header:
    """What a save contains."""

    tables: tuple[TableEntry, ...]
    heat_dtype: str | None
    block_bytes: int = BLOCK_BYTES
    state_bytes: int = 0

    @property
    def hot_page(self) -> np.dtype[Any]:
        """The type of a number in the list of hot pages."""
        return LISTED_PAGE if self.version >= 3 else np.dtype("<u4")

    @property
    def version(self) -> int:
        """The oldest version that can hold it."""
        versions = [FORMATS[table.shape.dtype].save_version for table in self.tables]
        if any(table.hot_pages or table.missing for table in self.tables):
            versions.append(2)
        if self.state_bytes or any(table.heat_pages is not None for table in self.tables):
            versions.append(3)
        return max(versions, default=1)

    def sections(self, header_bytes: int) -> dict[str, Section]:
        """Return what follows a header of this size, by label. Any section may be empty."""
        tables = self.tables
        sizes = {table.label: [table.shape.total_bytes] for table in tables}
        if self.heat_dtype is not None:
            sizes[HEAT] = [t.heat_count * np.dtype(self.heat_dtype).itemsize for t in tables]
            sizes[HEAT_LIST] = [(t.heat_pages or 0) * LISTED_PAGE.itemsize for t in tables]
        hot_page_bytes = self.hot_page.itemsize
        sizes[HOT_LIST] = [table.hot_pages * hot_page_bytes for table in tables]
        sizes[HOT_COPY] = [table.hot_pages * table.shape.page_bytes for table in tables]
        for table in tables:
            if table.missing:
                keys, used = table.key_labels
                sizes[keys] = [table.max_rows * KEY.itemsize]
                sizes[used] = [ceil_div(table.max_rows, 8)]
        sizes[STATE] = [self.state_bytes]
        sections, offset, blocks = {}, header_bytes, 0
        for label, parts in sizes.items():
            sections[label] = section = Section(offset, blocks, (0, *itertools.accumulate(parts)))
            offset += section.padded_bytes
            blocks += ceil_div(section.padded_bytes, self.block_bytes)
        return sections | {CHECKSUMS: Section(offset, blocks, (0, blocks * CHECKSUM.itemsize))}


def encode_header(header: Header) -> bytes:
    """Return the bytes that a save starts with, up to its first section."""
    tables = [
        {
            "name": t.name,
            **{name: getattr(t.shape, name) for name in _SHAPE},
            "mode": t.mode,
            "padding_idx": t.padding_idx,
        }
        | ({"hot_pages": t.hot_pages} if t.hot_pages else {})
        | ({"missing": t.missing} if t.missing else {})
        | ({} if t.heat_pages is None else {"heat_pages": t.heat_pages})
        for t in header.tables
    ]
    fields = {"block_bytes": header.block_bytes, "heat_dtype": header.heat_dtype, "tables": tables}
    if header.state_bytes:
        fields["state_bytes"] = header.state_bytes
    text = json.dumps(fields).encode()
    text = text.ljust(round_up(_PREAMBLE.size + len(text), ALIGNMENT_BYTES) - _PREAMBLE.size)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"the names and shapes of {len(tables):,} tables take {format_size(len(text))}; "
            f"the limit in a save is {format_size(MAX_HEADER_BYTES)}"
        )
    return _PREAMBLE.pack(MAGIC, header.version, len(text), zlib.crc32(text)) + text


def fingerprint(header: Header, checksums: NDArray[np.uint32]) -> str:
    """Return 16 hex digits that tell one save from another."""
    digest = hashlib.sha256(encode_header(header))
    digest.update(checksums.data)
    return digest.hexdigest()[:16]


def read_header(read: Callable[[int], bytes], path: str) -> tuple[Header, dict[str, Section]]:
    """Return the checked header and the sections of the file that `read` reads from its start."""
    preamble = read(_PREAMBLE.size)
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise FileFormatError(f"{path} is not a tierstore save, or its first bytes are corrupted")
    if len(preamble) < _PREAMBLE.size:
        raise FileFormatError(f"{path} is truncated: it has only {len(preamble)} bytes")
    _, version, text_bytes, checksum = _PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise FileFormatError(
            f"{path} has save format version {version}, which is newer than the version "
            f"{VERSION} that this tierstore reads: upgrade tierstore"
        )
    header_bytes = _PREAMBLE.size + text_bytes
    if version < 1 or text_bytes > MAX_HEADER_BYTES or header_bytes % ALIGNMENT_BYTES:
        raise FileFormatError(f"{path} is corrupted: its header has an impossible version or size")
    text = read(text_bytes)
    if len(text) < text_bytes:
        raise FileFormatError(f"{path} is truncated: it ends inside its header")
    if zlib.crc32(text) != checksum:
        raise FileFormatError(f"{path} is corrupted: its header does not match its checksum")
    try:
        header = _parse(json.loads(text))
    except (TierStoreError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise FileFormatError(f"{path} is corrupted: its header is invalid ({cause})") from error
    if header.version != version:
        raise FileFormatError(f"{path} is corrupted: its header is not of version {version}")
    return header, header.sections(header_bytes)


def _parse(fields: Any) -> Header:
    heat_dtype = fields["heat_dtype"]
    tables = tuple(map(_parse_table, fields["tables"]))
    if len({table.name for table in tables if isinstance(table.name, str)}) < len(tables):
        raise InvalidValueError("a table name is repeated or is not text")
    return Header(
        tables,
        None if heat_dtype is None else check_choice("heat_dtype", heat_dtype, HEAT_DTYPES),
        check_int("block_bytes", fields["block_bytes"], ALIGNMENT_BYTES, MAX_BLOCK_BYTES),
        check_int("state_bytes", fields.get("state_bytes", 0), 0),
    )


def _parse_table(fields: Any) -> TableEntry:
    page_rows = check_int("page_rows", fields["page_rows"])
    shape = table_shape(fields["rows"], fields["dim"], fields["dtype"], page_rows)
    padding_idx = fields["padding_idx"]
    if padding_idx is not None:
        check_int("padding_idx", padding_idx, 0, shape.rows - 1)
    mode = check_choice("mode", fields["mode"], ("sum", "mean", "max"))
    hot_pages = check_int("hot_pages", fields.get("hot_pages", 0), 0, shape.pages)
    if (missing := fields.get("missing")) is not None:
        check_choice("missing", missing, ("skip", "raise", "row"))
        check_int("rows", shape.rows, int(missing == "row"))
        if padding_idx is not None:
            raise InvalidValueError("a keyed table has no padding_idx")
    if (heat_pages := fields.get("heat_pages")) is not None:
        check_int("heat_pages", heat_pages, 0, shape.pages)
    return TableEntry(fields["name"], shape, mode, padding_idx, hot_pages, missing, heat_pages)
