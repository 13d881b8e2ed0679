"""A table as the user hands it over: rows that a store will copy in, by chunks."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_array, as_real_array
from tierstore._base.checks import check_choice, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.formats import FORMATS, FloatFormat, Packed, QuantisedFormat, row_format
from tierstore._base.shapes import TableShape, table_shape
from tierstore._base.sizes import round_up
from tierstore._kernels.records import MODES
from tierstore._store.mapped import drop_mapped_pages
from tierstore._store.requests import TableInfo

Reader = Callable[[int, int], Packed]
_FLOAT_NAMES = {f.element_name: name for name, f in FORMATS.items() if isinstance(f, FloatFormat)}
_FBGEMM_ALIGNMENT_BYTES = 16


class RefusedRowError(InvalidValueError):
    """A row cannot be stored. The store adds the table's name."""


class Table:
    """An embedding table, and how it is stored and pooled.

    Nothing is copied until a `Store` is built, and then only a chunk at a time.

    Parameters
    ----------
    weights
        ``[rows, dim]``: any array, memory-mapped or strided too, or a CPU tensor.
    dtype
        ``"fp32"``, ``"fp16"``, ``"bf16"``, or the row-wise quantised ``"int8"`` and ``"int4"``.
        Default: as given, and ``"fp32"`` for anything else.
    mode
        How bags are pooled: ``"sum"``, ``"mean"`` or ``"max"``.
    padding_idx
        An id that pooling passes over. Negative ones count from the end.
    page_rows
        Rows that move together, a power of two. Default: the fewest that make 256 bytes.
    """

    def __init__(
        self,
        weights: Any,
        *,
        dtype: str | None = None,
        mode: str = "sum",
        padding_idx: int | None = None,
        page_rows: int | None = None,
    ) -> None:
        values = _matrix("weights", as_real_array("weights", weights))
        if values.dtype == np.uint8:
            raise InvalidTypeError(
                "weights of uint8 look like packed rows: pass them to Table.from_packed, "
                "or convert them to floats if they are plain values"
            )
        if dtype is None:
            dtype = _FLOAT_NAMES.get(values.dtype.name, "fp32")
        shape = table_shape(len(values), values.shape[1], dtype, page_rows)
        is_stored = _FLOAT_NAMES.get(values.dtype.name) == dtype and values.dtype.isnative
        is_stored &= values.flags.c_contiguous

        def read(start: int, stop: int) -> Packed:
            return encode_rows(shape, values[start:stop], range(start, stop))

        self._describe(shape, read, mode, padding_idx, values.view(np.uint8) if is_stored else None)
        self._given: NDArray[Any] | None = values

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
        mode, padding_idx, page_rows
            As for `Table`.
        """
        packed = _matrix("rows", as_array("rows", rows))
        if packed.dtype != np.uint8:
            raise InvalidTypeError(f"packed rows must be uint8, not {packed.dtype}")
        shape = table_shape(len(packed), dim, dtype, page_rows)
        is_fbgemm = check_choice("layout", layout, ("torch", "fbgemm")) == "fbgemm"
        stored = row_format(dtype)
        widths = [shape.row_bytes]
        if is_fbgemm:
            if isinstance(stored, QuantisedFormat):
                widths = [4 + stored.value_bytes(dim)]
            widths = sorted({widths[0], round_up(widths[0], _FBGEMM_ALIGNMENT_BYTES)})
        if packed.shape[1] not in widths:
            raise InvalidValueError(
                f"{dtype} rows of dimension {dim} in the {layout} layout take "
                f"{' or '.join(map(str, widths))} bytes, and these have {packed.shape[1]}"
            )

        def read(start: int, stop: int) -> Packed:
            chunk = packed[start:stop, : widths[0]]
            if isinstance(stored, QuantisedFormat):
                if is_fbgemm:
                    chunk = stored.assemble(chunk[:, 4:], chunk[:, :4].copy().view(np.float16))
                if len(wrong := np.flatnonzero(~np.isfinite(stored.parameters(chunk, dim)))):
                    raise RefusedRowError(
                        f"row {start + wrong[0] // 2} has a scale or bias that is not finite; "
                        f"are the rows in the {layout} layout?"
                    )
            return chunk

        is_stored = packed.flags.c_contiguous and packed.shape[1] == shape.row_bytes
        is_stored &= not (is_fbgemm and isinstance(stored, QuantisedFormat))
        source = packed if is_stored else None
        table = cls._from_reader(shape, read, mode=mode, padding_idx=padding_idx, source=source)
        table._given = packed
        return table

    @classmethod
    def _from_reader(
        cls,
        shape: TableShape,
        read: Reader,
        *,
        mode: str = "sum",
        padding_idx: int | None = None,
        source: Packed | None = None,
    ) -> Self:
        """Take stored rows from ``read(start, stop)``; `source` is all of them, to use in place."""
        table = cls.__new__(cls)
        table._describe(shape, read, mode, padding_idx, source)
        table._given = None
        return table

    def _describe(
        self,
        shape: TableShape,
        read: Reader,
        mode: str,
        padding_idx: int | None,
        source: Packed | None,
    ) -> None:
        self.shape, self._read, self._source = shape, read, source
        self.mode = check_choice("mode", mode, MODES)
        self.padding_idx = check_padding(padding_idx, shape.rows)

    @property
    def _info(self) -> TableInfo:
        shape = self.shape
        return TableInfo(
            shape.rows, shape.dim, shape.dtype, self.mode, shape.page_rows, self.padding_idx
        )

    def packed_rows(self, start: int, stop: int) -> Packed:
        """Return rows ``start:stop`` in the stored format, as contiguous bytes."""
        return np.ascontiguousarray(self._read(start, stop))

    def _forget_rows(self, start: int, stop: int) -> None:
        """Keep rows that were copied from a mapped file out of the process's resident memory."""
        if self._given is not None:
            drop_mapped_pages(self._given, start, stop)

    def __repr__(self) -> str:
        shape = self.shape
        return (
            f"Table(rows={shape.rows}, dim={shape.dim}, dtype={shape.dtype!r}, mode={self.mode!r}, "
            f"padding_idx={self.padding_idx}, page_rows={shape.page_rows})"
        )


def check_padding(padding_idx: object, rows: int) -> int | None:
    """Return a ``padding_idx`` as a row number."""
    if padding_idx is None:
        return None
    return check_int("padding_idx", padding_idx, -rows, rows - 1) % rows


def encode_rows(shape: TableShape, values: NDArray[Any], ids: range | NDArray[Any]) -> Packed:
    """Return the rows `ids` in the table's format, or refuse the first that it cannot hold."""
    packed, refused = FORMATS[shape.dtype].encode(values)
    if refused.any():
        index = int(refused.argmax())
        row = values[index].astype(np.float64)
        worst = row[np.abs(row).argmax()]  # argmax finds a NaN first
        raise RefusedRowError(
            f"row {ids[index]} has the value {worst:g}, which {shape.dtype} cannot hold"
        )
    return packed


def _matrix(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim != 2:
        raise InvalidValueError(
            f"{name} must be 2-D, one row for each id, not of shape {array.shape}"
        )
    return array
