"""A table as the user hands it over: rows that a store will copy in, by chunks."""

import contextlib
import copy
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from tierstore._base.formats import FORMAT_OF, Packed
from tierstore._base.shapes import TableShape, table_shape
from tierstore._base.sizes import MIB, format_size
from tierstore._flash.layout import Extent, HotCopy
from tierstore._kernels.records import MODES
from tierstore._keys.buckets import MOST_ROWS
from tierstore._keys.given import given_key, key_vector
from tierstore._store.requests import TableInfo
from tierstore._store.sources import Keys, RowSource, encode_rows, map_npy

# Of float32 values: small enough for the steps of quantising to stay in the CPU's cache.
_CHUNK_BYTES = 2 * MIB
_FIRST_SHOWN_SECONDS, _SHOWN_SECONDS = 1.0, 0.2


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
        if dtype is None:
            given = parts[0].dtype.name
            dtype = FORMAT_OF[given].name if given in FORMAT_OF else "fp32"
        shape = table_shape(sum(map(len, parts)), parts[0].shape[1], dtype, page_rows)
        self._describe(shape, RowSource.of_values(parts, shape), mode, padding_idx)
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
        table, shape = cls.__new__(cls), table_shape(len(packed), dim, dtype, page_rows)
        table._describe(shape, RowSource.of_packed(packed, shape, layout), mode, padding_idx)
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
        self._keys = own = _check_keys(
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


def for_each_chunk(
    verb: str,
    tables: Mapping[str, Table],
    check_open: Callable[[], None],
    work: Callable[[int, int, Packed], object] = lambda *_: None,
) -> None:
    """Read runs of whole pages, and call ``work(table's number, first row, rows)`` on each."""
    with progress(verb, sum(table.shape.total_bytes for table in tables.values())) as advance:
        for index, (name, table) in enumerate(tables.items()):
            shape = table.shape
            step = max(_CHUNK_BYTES // (4 * shape.dim * shape.page_rows), 1) * shape.page_rows
            for start in range(0, shape.rows, step):
                stop = min(start + step, shape.rows)
                check_open()
                try:
                    work(index, start, table._read_rows(start, stop))
                except RefusedRowError as error:
                    raise InvalidValueError(f"table {name!r}: {error}") from None
                advance((stop - start) * shape.row_bytes)


@contextlib.contextmanager
def progress(verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes done. A terminal sees a line until the end."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    done_bytes, due_at, line = 0, time.monotonic() + _FIRST_SHOWN_SECONDS, ""

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes, due_at, line
        done_bytes += size_bytes
        if is_terminal and (now := time.monotonic()) >= due_at:
            due_at = now + _SHOWN_SECONDS
            line = f"tierstore: {verb} {format_size(total_bytes)}, {done_bytes / total_bytes:.0%}"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


def _check_keys(given: object, rows: int, max_rows: object, missing: str) -> Keys:
    """Return the keys of a table that has so many rows now."""
    keys = key_vector("keys", given)
    if len(keys) != rows:
        raise InvalidValueError(f"{rows} rows need as many keys, not {len(keys)}")
    ordered = np.sort(keys)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        first, second = np.flatnonzero(keys == repeated[0])[:2]
        raise InvalidValueError(
            f"the key {given_key(given, second)} is repeated, at positions {first} and {second}"
        )
    most = rows if max_rows is None else check_int("max_rows", max_rows, rows, MOST_ROWS - 1)
    return Keys.listed(keys, None, most, missing)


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
