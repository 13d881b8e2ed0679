"""A table as the user hands it over: rows that a store will copy in, by chunks."""

import copy
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_array, as_real_array
from tierstore._base.checks import check_choice, check_int
from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    RefusedRowError,
    TierStoreError,
)
from tierstore._base.formats import FORMAT_OF, Packed, row_format
from tierstore._base.shapes import TableShape, table_shape
from tierstore._base.sizes import round_up
from tierstore._flash.layout import Extent, HotCopy
from tierstore._kernels.records import MODES
from tierstore._store.keyed import Keys, check_keys
from tierstore._store.requests import TableInfo
from tierstore._store.sources import RowSource, map_npy, unmapped

_FBGEMM_ALIGNMENT_BYTES = 16


class _Parts(list[NDArray[Any]]):
    """Checked arrays that stand for one table's weights."""


class Table:
    """An embedding table, and how it is stored and pooled.

    Nothing is copied until a `Store` is built, and then only a chunk at a time.

    Parameters
    ----------
    weights
        ``[rows, dim]``: any array, memory-mapped or strided too, a CPU tensor, or the path of a
        .npy file.
    dtype
        ``"fp32"``, ``"fp16"``, ``"bf16"``, or, with a scale for each row, ``"fp8"``, ``"int8"``
        and ``"int4"``.
        Default: as given, and ``"fp32"`` for anything else.
    mode
        How bags are pooled: ``"sum"``, ``"mean"`` or ``"max"``.
    padding_idx
        An id that pooling passes over. Negative ones count from the end.
    page_rows
        Rows that move together, a power of two. Default: the fewest that make 256 bytes, or 32
        over a file; and one in a keyed table.
    keys
        A distinct 64-bit integer for each row, signed or unsigned. The table is then *keyed*: ids
        are keys, and `Store.upsert` and `Store.delete` add and remove them.
    missing
        For an unknown key: ``"skip"`` it and count it, ``"raise"``, or a row that stands in for it,
        given as `dim` values or as the number of one of `weights`.
    max_rows
        How many keys the table can come to hold. Memory for them all is taken at the start.
        Default: as many as it begins with.
    """

    def __init__(
        self,
        weights: Any,
        *,
        dtype: str | None = None,
        mode: str = "sum",
        padding_idx: int | None = None,
        page_rows: int | None = None,
        keys: Any = None,
        missing: Any = "skip",
        max_rows: int | None = None,
    ) -> None:
        parts = weights if isinstance(weights, _Parts) else [_values("weights", weights)]
        given, ends = parts[0].dtype, np.cumsum([len(part) for part in parts])
        if dtype is None:
            dtype = FORMAT_OF[given.name].name if given.name in FORMAT_OF else "fp32"
        shape = table_shape(int(ends[-1]), parts[0].shape[1], dtype, page_rows)

        def encode(number: int, start: int, stop: int) -> Packed:
            start = max(start, first := int(ends[number]) - len(parts[number]))
            part, low, high = parts[number], start - first, stop - first
            packed = encode_rows(shape, part[low:high], lambda index: start + index)
            return unmapped(packed, part, low, high)

        def read(start: int, stop: int) -> Packed:
            last = int(ends.searchsorted(stop))
            first = min(int(ends.searchsorted(start, "right")), last)
            chunks = [encode(number, start, stop) for number in range(first, last + 1)]
            return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

        stored, source = row_format(dtype), RowSource(read)
        is_stored = bool(stored.element_name) and given == stored.element
        if is_stored and all(part.flags.c_contiguous for part in parts):
            scales = np.ones(1) if stored.parameter_count else None
            source = RowSource(read, [part.view(np.uint8) for part in parts], scales)
        self._describe(shape, source, mode, padding_idx)
        self._add_keys(keys, missing, max_rows, page_rows)

    @classmethod
    def from_parts(cls, parts: Iterable[Any], **table_options: Any) -> Self:
        """Take one table's rows from several arrays or files, without joining them in memory.

        Parameters
        ----------
        parts
            Arrays, mapped arrays, CPU tensors or paths of .npy files, in the order of their rows.
            All have the same type and number of columns. A tier in place reads each where it lies.
        table_options
            As for `Table`.
        """
        is_one = isinstance(parts, str | bytes | os.PathLike) or getattr(parts, "ndim", 3) != 3
        if is_one or isinstance(parts, set | frozenset | dict) or not isinstance(parts, Iterable):
            raise InvalidTypeError(
                f"parts must be a list of arrays or paths, not a {type(parts).__name__}"
            )
        arrays = _Parts(_values(f"parts[{number}]", part) for number, part in enumerate(parts))
        if not arrays:
            raise InvalidValueError("parts is empty: a table needs at least one")
        kinds = [f"{array.shape[1]} columns of {array.dtype}" for array in arrays]
        if odd := next((number for number, kind in enumerate(kinds) if kind != kinds[0]), 0):
            raise InvalidValueError(f"parts[{odd}] has {kinds[odd]}, and parts[0] has {kinds[0]}")
        return cls(arrays, **table_options)

    @classmethod
    def from_packed(
        cls,
        rows: Any,
        *,
        dim: int,
        dtype: str,
        layout: str,
        mode: str = "sum",
        padding_idx: int | None = None,
        page_rows: int | None = None,
        keys: Any = None,
        missing: Any = "skip",
        max_rows: int | None = None,
    ) -> Self:
        """Take rows that torch or FBGEMM has packed, without quantising them again.

        Parameters
        ----------
        rows
            ``[rows, bytes]`` of uint8.
        dim, dtype
            What the bytes hold.
        layout
            ``"torch"``: the values, then the scale and the bias. ``"fbgemm"``: the table-batched
            operator's, with the scale and the bias first, and perhaps padded to 16 bytes.
        mode, padding_idx, page_rows, keys, missing, max_rows
            As for `Table`.
        """
        packed = _matrix("rows", as_array("rows", rows))
        if packed.dtype != np.uint8:
            raise InvalidTypeError(f"packed rows must be uint8, not {packed.dtype}")
        shape = table_shape(len(packed), dim, dtype, page_rows)
        is_fbgemm = check_choice("layout", layout, ("torch", "fbgemm")) == "fbgemm"
        stored = row_format(dtype)
        widths = [stored.fbgemm_bytes(dim) if is_fbgemm else shape.row_bytes]
        if is_fbgemm:
            widths = sorted({widths[0], round_up(widths[0], _FBGEMM_ALIGNMENT_BYTES)})
        if packed.shape[1] not in widths:
            raise InvalidValueError(
                f"{dtype} rows of dimension {dim} in the {layout} layout take "
                f"{' or '.join(map(str, widths))} bytes, and these have {packed.shape[1]}"
            )

        def read(start: int, stop: int) -> Packed:
            chunk = packed[start:stop, : widths[0]]
            chunk = stored.from_fbgemm(chunk) if is_fbgemm else chunk
            stored.check(chunk, dim, start, layout)
            return unmapped(chunk, packed, start, stop)

        is_stored = packed.flags.c_contiguous and packed.shape[1] == shape.row_bytes
        is_stored &= not (is_fbgemm and stored.parameter_count)
        source = [packed] if is_stored else None
        table = cls._from_reader(shape, read, mode=mode, padding_idx=padding_idx, source=source)
        table._add_keys(keys, missing, max_rows, page_rows)
        return table

    @classmethod
    def _from_reader(
        cls,
        shape: TableShape,
        read: Callable[[int, int], Packed],
        *,
        mode: str = "sum",
        padding_idx: int | None = None,
        keys: Keys | None = None,
        source: Sequence[Packed | Extent] | None = None,
        scales: NDArray[Any] | None = None,
        hot_copy: HotCopy | None = None,
    ) -> Self:
        """Take the rows of a `RowSource`, whose parts are `source`.

        With `keys`, `shape` has all the rows that they need, whether or not those have a key.
        """
        table = cls.__new__(cls)
        table._describe(shape, RowSource(read, source, scales, hot_copy), mode, padding_idx)
        table._keys = keys
        return table

    def _describe(
        self, shape: TableShape, source: RowSource, mode: str, padding_idx: int | None
    ) -> None:
        self.shape, self._source = shape, source
        self.mode = check_choice("mode", mode, MODES)
        self.padding_idx = check_padding(padding_idx, shape.rows)
        self._keys: Keys | None = None

    def _add_keys(
        self, keys: object, missing: object, max_rows: object, page_rows: int | None
    ) -> None:
        """Make the table keyed, with free rows of zeros after its own, and then any stand-in."""
        if keys is None:
            if max_rows is not None or not (isinstance(missing, str) and missing == "skip"):
                raise InvalidValueError("missing and max_rows are for a table that has keys")
            return
        given, read_given, stand_in = self.shape, self._source.read, self._stand_in(missing)
        self._keys = own = check_keys(
            keys, given.rows, max_rows, "row" if stand_in is not None else str(missing)
        )
        check_padding(self.padding_idx, given.rows, own.max_rows)
        # Keys come in no order, so a page's other rows would seldom be as hot.
        self.shape = table_shape(own.table_rows, given.dim, given.dtype, page_rows or 1)

        def read(start: int, stop: int) -> Packed:
            if stop <= given.rows:
                return read_given(start, stop)
            packed = np.zeros((stop - start, given.row_bytes), np.uint8)
            if start < given.rows:
                packed[: given.rows - start] = read_given(start, given.rows)
            if stand_in is not None and stop > own.max_rows:
                packed[-1:] = stand_in
            return packed

        if own.table_rows > given.rows:
            self._source = RowSource(read)

    def _stand_in(self, missing: object) -> Packed | None:
        if isinstance(missing, str):
            check_choice("missing", missing, ("skip", "raise"))
            return None
        if isinstance(missing, numbers.Integral):
            row = check_int("missing, as a row's number,", missing, 0, self.shape.rows - 1)
            return self._read_rows(row, row + 1).copy()
        values = as_real_array("missing", missing)
        if values.shape != (self.shape.dim,):
            raise InvalidValueError(
                f"missing must be 'skip', 'raise', a row of {self.shape.dim} values or a row's "
                f"number, and has the shape {values.shape}"
            )
        return encode_rows(self.shape, values[None], lambda _: "missing").copy()

    def _over_file(self) -> Self:
        """Return the table with the pages that it has in a store whose last tier is a file."""
        table = copy.copy(self)
        table.shape = self.shape.over_file()
        return table

    @property
    def _info(self) -> TableInfo:
        shape, keys = self.shape, self._keys
        stored = shape.dim, shape.dtype, self.mode, shape.page_rows, self.padding_idx
        if keys is None:
            return TableInfo(shape.rows, *stored)
        return TableInfo(keys.max_rows, *stored, keys.max_rows, keys.missing)

    def _read_rows(self, start: int, stop: int) -> Packed:
        """Return rows ``start:stop`` in the stored format, as contiguous bytes."""
        return np.ascontiguousarray(self._source.read(start, stop))

    def __repr__(self) -> str:
        shape = self.shape
        return (
            f"Table(rows={shape.rows}, dim={shape.dim}, dtype={shape.dtype!r}, mode={self.mode!r}, "
            f"padding_idx={self.padding_idx}, page_rows={shape.page_rows}"
            f"{'' if self._keys is None else f', max_rows={self._keys.max_rows}'})"
        )


def check_tables(tables: object) -> dict[str, Table]:
    """Return the ``tables`` argument with bare weights made into `Table` objects."""
    if not isinstance(tables, Mapping):
        raise InvalidTypeError(f"tables must map names to tables, and is a {type(tables).__name__}")
    if not tables:
        raise InvalidValueError("tables is empty: a store needs at least one")
    checked = {}
    for name, table in tables.items():
        if not isinstance(name, str):
            raise InvalidTypeError(f"a table is named by a string, not {name!r}")
        try:
            checked[name] = table if isinstance(table, Table) else Table(table)
        except TierStoreError as error:
            raise type(error)(f"table {name!r}: {error}") from None
    return checked


def check_padding(padding_idx: object, rows: int, max_rows: int | None = None) -> int | None:
    """Return a ``padding_idx`` as a row number."""
    if padding_idx is None:
        return None
    if max_rows is not None:
        raise InvalidValueError(
            "a keyed table has no padding_idx: pad with a key that it lacks, which is skipped"
        )
    return check_int("padding_idx", padding_idx, -rows, rows - 1) % rows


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


def _values(name: str, given: object) -> NDArray[Any]:
    if isinstance(given, str | os.PathLike):
        name, given = os.fsdecode(given), map_npy(given)
    values = _matrix(name, as_real_array(name, given))
    if values.dtype == np.uint8:
        raise InvalidTypeError(
            f"{name} of uint8 look like packed rows: pass them to Table.from_packed, "
            "or convert them to floats if they are plain values"
        )
    return values


def _matrix(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim != 2:
        raise InvalidValueError(
            f"{name} must be 2-D, one row for each id, not of shape {array.shape}"
        )
    return array
