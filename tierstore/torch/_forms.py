"""How each kind of module keeps a table in its state dict, to read it and to write it back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.formats import FORMAT_OF, FORMATS, FP8, FloatFormat, Packed
from tierstore._base.sizes import MIB
from tierstore.torch._deferred import ReadOnlyRows
from tierstore.torch._tensors import QUANTISED_DTYPES, as_quantised, numpy_dtype

Arrays = Mapping[str, Any]
"""Some or all rows of one table, under the keys that its module's state dict has for it."""

FLOAT_DTYPES = {torch.float64: "fp32"} | {
    getattr(torch, name): stored.name for name, stored in FORMAT_OF.items() if "float" in name
}
"""The row format in which each type is pooled."""
BYTES = "bytes"
_CHUNK_BYTES = 4 * MIB


def exact_format(element: torch.dtype) -> str:
    """Return the row format that holds a matrix of this type bit for bit."""
    stored = FORMAT_OF.get(str(element).removeprefix("torch."))
    return stored.name if isinstance(stored, FloatFormat) else BYTES


@dataclass(frozen=True)
class Form(ABC):
    """The form of a module's table. It holds no rows."""

    rows: int
    dim: int
    OTHER_KEYS: ClassVar[tuple[str, ...]] = ()
    """The state dict's keys that hold no rows."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The row format that keeps the table as it is."""

    @property
    def quantised(self) -> bool:
        """Whether the rows are quantised already, and so must keep their format."""
        return self.dtype in QUANTISED_DTYPES.values()

    def width(self, stored: str) -> int | None:
        """Return the table's dimension in a store, or None if that format cannot stand for it."""
        return self.dim if stored == self.dtype or not (self.quantised or stored == BYTES) else None

    @property
    def keys(self) -> tuple[str, ...]:
        """The state dict's keys that hold rows."""
        return ("weight",)

    @abstractmethod
    def check(self, table: str, arrays: Arrays) -> None:
        """Raise unless `arrays` is the whole table, in this form."""

    @abstractmethod
    def unpack(self, arrays: Arrays, stored: str) -> NDArray[Any]:
        """Return rows as floats or, if they are quantised or bytes, as they are stored."""

    def export(self, table: str, read: Callable[[int, int], Packed], stored: str) -> dict[str, Any]:
        """Return the state dict's entries for packed rows, which `read` gives as `stored`."""
        raise NotImplementedError  # a plain matrix is read through its weight, when it is used

    def pack(self, table: str, arrays: Arrays, start: int, stop: int, stored: str) -> Packed:
        """Return rows `start` to `stop` of the whole table in the format `stored`."""
        values = self.unpack({key: array[start:stop] for key, array in arrays.items()}, stored)
        if self.quantised or stored == BYTES:
            return np.ascontiguousarray(values)
        packed, refused = FORMATS[stored].encode(values)
        if refused.any():
            raise InvalidValueError(
                f"row {start + int(refused.argmax())} of table {table!r} has values "
                f"that {stored} cannot hold"
            )
        return packed

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Yield ranges of rows that are small enough to convert at once."""
        step, stop = max(1, _CHUNK_BYTES // (4 * self.dim)), self.rows if stop is None else stop
        for low in range(start, stop, step):
            yield low, min(low + step, stop)

    def _expect(self, table: str, key: str, array: NDArray[Any], kind: str, width: int) -> None:
        found = "float" if kind == "float" and "float" in array.dtype.name else array.dtype.name
        if (found, array.shape) != (kind, (self.rows, width)):
            raise InvalidValueError(
                f"table {table!r} needs its {key} as {kind} {[self.rows, width]}, "
                f"not {array.dtype.name} {list(array.shape)}"
            )


@dataclass(frozen=True)
class MatrixForm(Form):
    """A matrix of any type, such as the ``weight`` of ``nn.Embedding``.

    A checkpoint's float8 matrix may come with a ``weight_scale`` for each row.
    """

    element: torch.dtype

    @property
    def dtype(self) -> str:
        return exact_format(self.element)

    def width(self, stored: str) -> int | None:
        if stored == BYTES:
            return self.dim * self.element.itemsize if self.dtype == BYTES else None
        return self.dim if self.element in FLOAT_DTYPES else None

    def check(self, table: str, arrays: Arrays) -> None:
        # Codes, such as exponents, have no meaning once they are converted.
        is_code = self.element not in FLOAT_DTYPES or self.element.itemsize == 1
        kind = numpy_dtype(self.element).name if is_code else "float"
        self._expect(table, "weight", arrays["weight"], kind, self.dim)

    def pack(self, table: str, arrays: Arrays, start: int, stop: int, stored: str) -> Packed:
        if (
            "weight_scale" in arrays
            and stored == FP8.name
            and arrays["weight"].dtype == FP8.element
        ):
            values, scales = (arrays[key][start:stop] for key in ("weight", "weight_scale"))
            if np.isfinite(scales).all() and not np.isnan(values).any():
                return FP8.assemble(values.view(np.uint8), scales)
        return super().pack(table, arrays, start, stop, stored)

    def unpack(self, arrays: Arrays, stored: str) -> NDArray[Any]:
        values = arrays["weight"]
        if "weight_scale" in arrays:
            values = values.astype(np.float32) * arrays["weight_scale"].astype(np.float32)
        if stored == BYTES:
            return np.ascontiguousarray(values, numpy_dtype(self.element)).view(np.uint8)
        return values


@dataclass(frozen=True)
class QuantisedTensorForm(Form):
    """The quantised tensor of ``torch.ao.nn.quantized.Embedding`` and ``EmbeddingBag``."""

    element: torch.dtype
    KEY = "_packed_params._packed_weight"
    OTHER_KEYS = ("_packed_params.dtype",)

    @property
    def dtype(self) -> str:
        return QUANTISED_DTYPES[self.element]

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.KEY,)

    def check(self, table: str, arrays: Arrays) -> None:
        row_bytes = FORMATS[self.dtype].row_bytes(self.dim)
        self._expect(table, f"{self.dtype} rows", arrays[self.KEY], "uint8", row_bytes)

    def unpack(self, arrays: Arrays, stored: str) -> NDArray[Any]:
        return arrays[self.KEY]

    def export(self, table: str, read: Callable[[int, int], Packed], stored: str) -> dict[str, Any]:
        weight = as_quantised(read(0, self.rows), self.dim, self.element)
        return {self.OTHER_KEYS[0]: self.element, self.KEY: weight}


@dataclass(frozen=True)
class FbgemmForm(Form):
    """The byte buffers of TorchRec's quantised collections.

    A quantised row starts with its fp16 scale and bias, unless these are `split` into buffers of
    their own. Rows may be padded.
    """

    format_name: str
    weight_bytes: int
    split: bool
    guard: Callable[[torch.Tensor, str], torch.Tensor]

    @property
    def dtype(self) -> str:
        return self.format_name

    @property
    def keys(self) -> tuple[str, ...]:
        return ("weight", "weight_qscale", "weight_qbias") if self.split else ("weight",)

    def check(self, table: str, arrays: Arrays) -> None:
        self._expect(table, "weight", arrays["weight"], "uint8", self.weight_bytes)
        for key in self.keys[1:]:
            self._expect(table, key, arrays[key], "float", 1)

    def unpack(self, arrays: Arrays, stored: str) -> NDArray[Any]:
        form, weight = FORMATS[self.dtype], arrays["weight"]
        if isinstance(form, FloatFormat):
            return np.ascontiguousarray(weight[:, : form.row_bytes(self.dim)]).view(form.element)
        if self.split:
            parameters = np.hstack([arrays[key] for key in self.keys[1:]])
        else:
            parameters, weight = weight[:, :4].copy().view(np.float16), weight[:, 4:]
        return form.assemble(weight[:, : form.value_bytes(self.dim)], parameters)

    def export(self, table: str, read: Callable[[int, int], Packed], stored: str) -> dict[str, Any]:
        form = FORMATS[self.dtype]
        weight = np.zeros((self.rows, self.weight_bytes), np.uint8)
        parameters = np.zeros((self.rows, 2), np.float16)
        for start, stop in self.chunks():
            packed = read(start, stop)
            if isinstance(form, FloatFormat):
                packed, _ = form.encode(FORMATS[stored].decode(packed, self.dim))
            else:
                parameters[start:stop] = form.parameters(packed, self.dim)
                packed = packed[:, : form.value_bytes(self.dim)]
                if not self.split:
                    packed = np.hstack([parameters[start:stop].view(np.uint8), packed])
            weight[start:stop, : packed.shape[1]] = packed
        entries = {"weight": self.guard(torch.from_numpy(weight), table)}
        for column, key in enumerate(self.keys[1:]):
            entries[key] = ReadOnlyRows.of(torch.from_numpy(parameters[:, [column]].copy()), table)
        return entries
