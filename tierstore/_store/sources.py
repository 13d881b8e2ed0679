"""Where a table's rows and keys come from, as a store reads them: a range of rows at a time."""

import contextlib
import mmap
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tierstore._base.checks import check_choice
from tierstore._base.errors import FileFormatError, InvalidValueError, RefusedRowError
from tierstore._base.files import PathLike, check_path, explained
from tierstore._base.formats import Packed, row_format
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import HUGE_PAGE_BYTES, round_up
from tierstore._flash.layout import Extent, HotCopy

KeysAndRows = tuple[NDArray[np.int64], NDArray[np.int64]]
_FBGEMM_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class RowSource:
    """A table's rows: from arrays, a save, a checkpoint, or any function."""

    read: Callable[[int, int], Packed]
    """Returns the rows ``start:stop`` in the stored format."""
    parts: Sequence[Packed | Extent] | None = None
    """The same rows, one part after another, if they lie in that format in arrays or a save."""
    scales: NDArray[Any] | None = None
    """If the parts have FP8 values alone: one scale for all rows, or one for each."""
    hot_copy: HotCopy | None = None

    @classmethod
    def of_values(cls, parts: Sequence[NDArray[Any]], shape: TableShape) -> Self:
        """Take matrices of one type and width, whose rows follow each other."""
        ends, stored = np.cumsum([len(part) for part in parts]), row_format(shape.dtype)

        def encode(number: int, start: int, stop: int) -> Packed:
            start = max(start, first := int(ends[number]) - len(parts[number]))
            part, low, high = parts[number], start - first, stop - first
            packed = encode_rows(shape, part[low:high], lambda index: start + index)
            return _unmapped(packed, part, low, high)

        def read(start: int, stop: int) -> Packed:
            last = int(ends.searchsorted(stop))
            first = min(int(ends.searchsorted(start, "right")), last)
            chunks = [encode(number, start, stop) for number in range(first, last + 1)]
            return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

        is_stored = bool(stored.element_name) and parts[0].dtype == stored.element
        if not (is_stored and all(part.flags.c_contiguous for part in parts)):
            return cls(read)
        scales = np.ones(1) if stored.parameter_count else None
        return cls(read, [part.view(np.uint8) for part in parts], scales)

    @classmethod
    def of_packed(cls, packed: Packed, shape: TableShape, layout: str) -> Self:
        """Take rows that torch or FBGEMM has packed."""
        is_fbgemm = check_choice("layout", layout, ("torch", "fbgemm")) == "fbgemm"
        stored, widths = row_format(shape.dtype), [shape.row_bytes]
        if is_fbgemm:
            width = stored.fbgemm_bytes(shape.dim)
            widths = sorted({width, round_up(width, _FBGEMM_ALIGNMENT_BYTES)})
        if packed.shape[1] not in widths:
            raise InvalidValueError(
                f"{shape.dtype} rows of dimension {shape.dim} in the {layout} layout take "
                f"{' or '.join(map(str, widths))} bytes, and these have {packed.shape[1]}"
            )

        def read(start: int, stop: int) -> Packed:
            chunk = packed[start:stop, : widths[0]]
            chunk = stored.from_fbgemm(chunk) if is_fbgemm else chunk
            stored.check(chunk, shape.dim, start, layout)
            return _unmapped(chunk, packed, start, stop)

        is_stored = packed.flags.c_contiguous and packed.shape[1] == shape.row_bytes
        is_stored &= not (is_fbgemm and stored.parameter_count)
        return cls(read, [packed] if is_stored else None)


@dataclass(frozen=True, eq=False)
class Keys:
    """The keys that a table begins with."""

    read: Callable[[int, int], KeysAndRows]
    """Returns the keys that the rows ``start:stop`` have, and their rows, which ascend."""
    max_rows: int
    missing: str
    """With ``"row"``, the table has one more row, after `max_rows`, which stands in."""

    @classmethod
    def listed(
        cls, keys: NDArray[np.int64], rows: NDArray[np.int64] | None, max_rows: int, missing: str
    ) -> Self:
        """Take keys that are in memory. With no `rows`, key ``i`` has row ``i``."""

        def read(start: int, stop: int) -> KeysAndRows:
            if rows is None:
                return keys[start:stop], np.arange(start, min(stop, len(keys)))
            own = slice(*np.searchsorted(rows, [start, stop]))
            return keys[own], rows[own]

        return cls(read, max_rows, missing)

    @property
    def table_rows(self) -> int:
        """The rows that the table needs."""
        return self.max_rows + (self.missing == "row")

    def read_all(self) -> KeysAndRows:
        """Return every key, and its row."""
        return self.read(0, self.max_rows)


def encode_rows(shape: TableShape, values: NDArray[Any], id_at: Callable[[int], object]) -> Packed:
    """Return rows in the table's format, or refuse the first that it cannot hold, by its id."""
    packed, refused = row_format(shape.dtype).encode(values)
    if refused.any():
        index = int(refused.argmax())
        row = values[index].astype(np.float64)
        worst = row[np.abs(row).argmax()]  # argmax finds a NaN first
        raise RefusedRowError(
            f"row {id_at(index)} has the value {worst:g}, which {shape.dtype} cannot hold"
        )
    return packed


def map_npy(given: PathLike) -> NDArray[Any]:
    """Return the mapped array of a .npy file."""
    path = check_path(given)
    with explained(f"cannot open {path}"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileFormatError(f"{path} is not a .npy file: that is one regular file")
        try:
            return np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise FileFormatError(f"{path} is not a whole .npy file of numbers: {error}") from None


def _unmapped(packed: Packed, array: NDArray[Any], start: int, stop: int) -> Packed:
    """Return what was made of an array's rows, and keep a mapped array out of resident memory.

    `packed` may be a view, whose pages the next chunk releases. So the last chunk is copied.
    """
    packed = packed.copy() if stop >= len(array) and _shared_mapping(array) else packed
    release(array[max(2 * start - stop, 0) : stop])
    return packed


def _shared_mapping(array: NDArray[Any]) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    mapping = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
    if not isinstance(mapping, mmap.mmap):
        return None
    with memoryview(mapping) as view:  # a private mapping would lose its changes
        return mapping if view.readonly or getattr(owner, "mode", None) in ("r+", "w+") else None


def release(rows: NDArray[Any]) -> None:
    """Take rows of a mapped file out of resident memory. They stay in the page cache."""
    if not rows.size or (mapping := _shared_mapping(rows)) is None:
        return
    origin = address_of(np.frombuffer(mapping, np.uint8))
    low, high = (bound - origin for bound in byte_bounds(rows))
    # A fault maps its neighbours too, so some of what was released before has come back.
    low = max(low - HUGE_PAGE_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    with contextlib.suppress(OSError):  # locked memory stays, which does no harm
        mapping.madvise(mmap.MADV_DONTNEED, low, high - low)
