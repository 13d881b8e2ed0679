"""Where each table's rows lie, and the memory that all processes share to read them."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import (
    CapacityError,
    FileFormatError,
    InvalidValueError,
    TierStoreError,
    UnsupportedError,
)
from tierstore._base.files import FileAccessError, explained
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import KIB, MIB, ceil_div, format_size, next_power_of_two, round_up
from tierstore._flash import records
from tierstore._flash.checksums import CHECKSUM_BYTES
from tierstore._flash.files import PAGE_BYTES, TierFile, make_own_file
from tierstore._flash.pieces import MOST_PATCHES, PATCH_BYTES
from tierstore._flash.recent import LOG_BYTES_AN_ENTRY
from tierstore._flash.records import COUNTERS, SIDE, STAMP, TABLE_SHIFT
from tierstore._flash.staging import MOST_MISSES

# Of a larger page, a lookup reads only the part that its row is in.
_MOST_PIECE_BYTES = 4 * KIB
_LEAST_LOG_BYTES, _MOST_LOG_BYTES = 64 * KIB, 8 * MIB


@dataclass(frozen=True, eq=False)
class SourceFile:
    """An open file that rows lie in. One with no `path` is memory that stands in for a file."""

    path: str
    descriptor: int
    checksums: NDArray[np.uint32] | None = None
    block_bytes: int = 1
    """That each checksum covers. An extent's blocks go on to a multiple of 4 KiB."""


class Extent(NamedTuple):
    """A run of bytes in a file."""

    file: SourceFile
    offset: int
    size: int
    first_block: int = 0
    """Among the file's checksums."""


class HotCopy(NamedTuple):
    """A second copy of some of a table's pages, side by side from byte `start` of an extent."""

    extent: Extent
    start: int
    read_pages: Callable[[], NDArray[np.int64]]
    """Returns their ascending numbers within the table."""


class Home(NamedTuple):
    """Where a table's rows lie, one extent after another, whichever tier holds their pages."""

    extents: Sequence[Extent]
    scales: Extent | float | None = None
    """Of FP8 rows that lie without theirs: a float32 or bfloat16 for each, or one for all."""
    hot_copy: HotCopy | None = None


class ExtentEntry(NamedTuple):
    """The fields of an ``EXTENT``, with the number of its first checksum for their address."""

    place: int
    size: int
    file: int
    offset: int
    file_bytes: int
    block_bytes: int = 1
    trailer_bytes: int = 0
    first_block: int = 0


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    """All that a process needs, beside the region, to read a file tier."""

    shapes: Mapping[str, TableShape]
    is_own: bool = False
    """The file is the store's, which may write to it."""
    is_shared: bool = False
    files: Sequence[TierFile] = ()
    checksum_counts: Sequence[int] = ()
    """For each file, those that are kept in memory."""
    extents: Sequence[ExtentEntry] = ()
    scales: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The ``scale`` and ``scale_bytes`` of each table whose rows lie without their scales."""

    def __post_init__(self) -> None:
        sizes = [shape.total_bytes for shape in self.shapes.values()]
        if (
            len(self.shapes) > records.MAX_TABLES
            or len(self.extents) > records.MAX_EXTENTS
            or max(sizes + [extent.size for extent in self.extents]) >= records.MAX_TABLE_BYTES
        ):
            raise InvalidValueError(
                f"a tier in files holds at most {records.MAX_TABLES:,} tables in "
                f"{records.MAX_EXTENTS:,} parts, each table under "
                f"{format_size(records.MAX_TABLE_BYTES)}"
            )

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Undo ``dataclasses.asdict``."""
        rebuilt: dict[str, Any] = {
            "shapes": {name: TableShape(**shape) for name, shape in fields["shapes"].items()},
            "files": [TierFile(**file) for file in fields["files"]],
            "extents": [ExtentEntry(*extent) for extent in fields["extents"]],
        }
        return cls(**fields | rebuilt)

    @property
    def is_direct(self) -> bool:
        """Whether every file is read past the page cache."""
        return all(file.is_direct for file in self.files)

    @property
    def is_emulated(self) -> bool:
        """Whether some rows lay in no file, and are held in memory."""
        return not self.is_own and any(not file.path for file in self.files)

    @property
    def log_bytes(self) -> int:
        """The room for the pieces that were read last."""
        total_bytes = sum(shape.total_bytes for shape in self.shapes.values())
        return min(next_power_of_two(max(2 * total_bytes, _LEAST_LOG_BYTES)), _MOST_LOG_BYTES)

    @property
    def changes(self) -> np.dtype[Any]:
        """The record of changes to the files, which even a forked child must see."""
        stamps = "stamps", STAMP, (len(self.files),)
        return np.dtype([stamps, ("versions", np.int64, (len(self.shapes),))])

    @property
    def region(self) -> np.dtype[Any]:
        """The start of the region. In a shared store, the checksums follow."""
        words = {
            "log_index": self.log_bytes // LOG_BYTES_AN_ENTRY,
            "log": (self.log_bytes + max(map(piece_bytes, self.shapes.values()))) // 64 * 8 + 16,
            "misses": MOST_MISSES,
            "patch_places": MOST_PATCHES * self.is_own,
            "patches": PATCH_BYTES // 8 * self.is_own,
            # Each has a cache line.
            **dict.fromkeys(("log_head", "miss_count", "patch_serial", "patch_count"), 8),
        }
        arrays = [(name, np.int64, (count,)) for name, count in words.items()]
        return np.dtype([*arrays, ("counters", COUNTERS), ("changes", self.changes)])

    @property
    def region_bytes(self) -> int:
        """The size of the region. It starts as zeros, and is touched only as it is used."""
        return self.region.itemsize + CHECKSUM_BYTES * sum(self.checksum_counts) * self.is_shared

    def error(self, status: int) -> TierStoreError:
        """Return the error that a ``failure`` stands for."""
        kind, number, at, error_number = records.read_failure(status)
        if kind == records.NO_MEMORY:
            return CapacityError("there is no memory to stage rows from the file")
        extent = self.extents[number]
        name = self.files[extent.file].name
        table = f"table {list(self.shapes)[(extent.place & ~SIDE) >> TABLE_SHIFT]!r}"
        if kind == records.FORKED:
            return UnsupportedError(
                f"a forked child cannot read {table} from {name} once its parent has updated it: "
                "build the store with share=NAME, and children see every update"
            )
        if kind in (records.READ_ERROR, records.WRITE_ERROR):
            action = "read" if kind == records.READ_ERROR else "write"
            where = f"{table} near byte {at:,} of {name}"
            return FileAccessError(
                error_number, f"cannot {action} {where}: {os.strerror(error_number)}"
            )
        fault = {
            records.TRUNCATED: "was truncated while in use",
            records.CHANGED: "was overwritten while in use",
            records.DAMAGED: f"is corrupted: the block at byte {at:,} does not match its checksum",
        }[kind]
        return FileFormatError(f"{name} {fault}, so rows of {table} cannot be read")


def piece_bytes(shape: TableShape) -> int:
    """Return what a lookup reads for one row: a power of two of rows, within a page."""
    rows = 1 << max((_MOST_PIECE_BYTES // shape.row_bytes).bit_length() - 1, 0)
    return min(shape.page_bytes, rows * shape.row_bytes)


def lay_out_homes(
    shapes: Mapping[str, TableShape],
    homes: Sequence[Home],
    resources: contextlib.ExitStack,
    *,
    direct: bool,
    is_shared: bool,
) -> tuple[FileLayout, list[SourceFile]]:
    """Open each file of some tables' homes once, and return the layout and those files."""
    numbers: dict[SourceFile, int] = {}
    entries, scales = [], {}

    def add(place: int, extent: Extent) -> None:
        file, offset, size, first_block = extent
        if offset + size > os.fstat(file.descriptor).st_size:
            raise FileFormatError(f"{file.path} was truncated after it was opened")
        blocks = size if file.checksums is None else round_up(size, PAGE_BYTES), file.block_bytes
        number = numbers.setdefault(file, len(numbers))
        entries.append(ExtentEntry(place, size, number, offset, *blocks, 0, first_block))

    for table, ((name, shape), home) in enumerate(zip(shapes.items(), homes, strict=True)):
        place = start = table << TABLE_SHIFT
        for extent in home.extents:
            add(place, extent)
            place += extent.size
        if isinstance(home.scales, Extent):
            add(SIDE + start, home.scales)
            scales[name] = 0, home.scales.size // shape.rows
        elif home.scales is not None:
            scales[name] = int(np.float32(home.scales).view(np.uint32)), 0
        elif home.hot_copy is not None:
            add(SIDE + start, home.hot_copy.extent)
    files = []
    for file in numbers:
        name = file.path or "a copy in memory"
        files.append(TierFile.of(file.descriptor, name, file.path, direct=direct))
        resources.callback(os.close, files[-1].descriptor)
    return FileLayout(
        shapes=shapes,
        is_shared=is_shared,
        files=files,
        checksum_counts=[0 if file.checksums is None else len(file.checksums) for file in numbers],
        extents=sorted(entries),
        scales=scales,
    ), list(numbers)


def lay_out_own_file(
    shapes: Mapping[str, TableShape],
    folder: str,
    resources: contextlib.ExitStack,
    *,
    direct: bool,
    is_shared: bool,
) -> FileLayout:
    """Make a file with room for all rows, so that a full disk shows at once.

    Each piece is followed there by its checksum, which so costs no memory and no further read.
    """
    file = make_own_file(folder, resources, direct=direct, is_shared=is_shared)
    entries, offset = [], 0
    for table, shape in enumerate(shapes.values()):
        place, piece, rows_bytes = table << TABLE_SHIFT, piece_bytes(shape), shape.total_bytes
        if size := ceil_div(rows_bytes, piece) * (piece + CHECKSUM_BYTES):
            entries.append(ExtentEntry(place, rows_bytes, 0, offset, size, piece, CHECKSUM_BYTES))
            entries.append(ExtentEntry(SIDE + place, size, 0, offset, size))
        offset += round_up(size, max(file.alignment, PAGE_BYTES))
    layout = FileLayout(
        shapes=shapes,
        is_own=True,
        is_shared=is_shared,
        files=[file],
        checksum_counts=[0],
        extents=sorted(entries),
    )
    with explained(f"cannot reserve {format_size(offset)} for {file.name}"):
        os.ftruncate(file.descriptor, offset)
        if offset and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.descriptor, 0, offset)
    return layout
