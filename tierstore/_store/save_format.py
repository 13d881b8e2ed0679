"""The header of a save, and where it implies that everything else lies."""

import functools
import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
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

_PREAMBLE = struct.Struct("<8sIII")  # magic, version, size of the JSON, CRC-32 of the JSON


class ModelState(NamedTuple):
    """What a save of a whole model has beside its tables. The store only keeps it."""

    version: str
    """The `fingerprint` of the save."""
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class TableEntry:
    """All that a save holds of a table, but for its rows. The fields are those of the JSON."""

    name: str
    rows: int
    dim: int
    dtype: str
    page_rows: int
    mode: str
    padding_idx: int | None
    hot_pages: int = 0
    """How many of its pages the hot copy has."""
    missing: str | None = None
    """What an unknown key gives, if the table is keyed."""
    heat_pages: int | None = None
    """How many of its pages are listed as having heat, or None if all have it, in order."""

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("sum", "mean", "max"))
        check_int("hot_pages", self.hot_pages, 0, self.shape.pages)
        if self.heat_pages is not None:
            check_int("heat_pages", self.heat_pages, 0, self.shape.pages)
        if self.padding_idx is not None:
            check_int("padding_idx", self.padding_idx, 0, self.rows - 1)
        if self.missing is not None:
            check_choice("missing", self.missing, ("skip", "raise", "row"))
            check_int("rows", self.rows, int(self.missing == "row"))
            if self.padding_idx is not None:
                raise InvalidValueError("a keyed table has no padding_idx")

    @functools.cached_property
    def shape(self) -> TableShape:
        """Its rows and pages."""
        return table_shape(self.rows, self.dim, self.dtype, check_int("page_rows", self.page_rows))

    @property
    def heat_count(self) -> int:
        """The length of its heat."""
        return self.shape.pages if self.heat_pages is None else self.heat_pages

    @property
    def max_rows(self) -> int:
        """The rows that can have a key: all but one that stands in."""
        return self.rows - (self.missing == "row")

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
    """What a save contains. The fields are those of the JSON."""

    block_bytes: int
    heat_dtype: str | None
    tables: tuple[TableEntry, ...]
    state_bytes: int = 0

    def __post_init__(self) -> None:
        check_int("block_bytes", self.block_bytes, ALIGNMENT_BYTES, MAX_BLOCK_BYTES)
        check_int("state_bytes", self.state_bytes, 0)
        if self.heat_dtype is not None:
            check_choice("heat_dtype", self.heat_dtype, HEAT_DTYPES)
        if len({t.name for t in self.tables if isinstance(t.name, str)}) < len(self.tables):
            raise InvalidValueError("a table name is repeated or is not text")

    @property
    def hot_page(self) -> np.dtype[Any]:
        """The type of a number in the list of hot pages."""
        return LISTED_PAGE if self.version >= 3 else np.dtype("<u4")

    @property
    def version(self) -> int:
        """The oldest version that can hold it."""
        versions = [FORMATS[table.dtype].save_version for table in self.tables]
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
    text = json.dumps(header, default=_json_object).encode()
    text = text.ljust(round_up(_PREAMBLE.size + len(text), ALIGNMENT_BYTES) - _PREAMBLE.size)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"the names and shapes of {len(header.tables):,} tables take "
            f"{format_size(len(text))}; the limit in a save is {format_size(MAX_HEADER_BYTES)}"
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
        given = _known(Header, json.loads(text))
        given["tables"] = tuple(TableEntry(**_known(TableEntry, each)) for each in given["tables"])
        header = Header(**given)
    except (TierStoreError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise FileFormatError(f"{path} is corrupted: its header is invalid ({cause})") from error
    if header.version != version:
        raise FileFormatError(f"{path} is corrupted: its header is not of version {version}")
    return header, header.sections(header_bytes)


def _json_object(record: Header | TableEntry) -> dict[str, Any]:
    """Return a record's fields, without those at their defaults, which older versions lack."""
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return {field.name: value for field, value in values if value != field.default}


def _known(kind: type[Header | TableEntry], given: Any) -> dict[str, Any]:
    """Return the fields of a JSON object that a record has. A ``KeyError`` names one it lacks."""
    return {f.name: given[f.name] for f in fields(kind) if f.default is MISSING or f.name in given}
