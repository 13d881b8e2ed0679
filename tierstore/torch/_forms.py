"""How each kind of module keeps a table in its state dict, to read it and to write it back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierstore._base.errors import InvalidValueError, UnsupportedError
from tierstore._base.formats import FORMAT_OF, FORMATS, FP8, FloatFormat, Packed
from tierstore._base.sizes import MIB
from tierstore.torch._tensors import (
    QUANTISED_DTYPES,
    ReadOnlyRows,
    SplitMatrix,
    as_quantised,
    numpy_dtype,
    source_of,
    torch_dtype,
)

Arrays = Mapping[str, Any]
"""One table's matrices, under its form's keys. They are read by slices of rows."""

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


def state_key(attribute: str, key: str) -> str:
    """Return what a module calls one of a form's keys, if it keeps the table as `attribute`."""
    return key.replace("weight", attribute, 1)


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
    @abstractmethod
    def keys(self) -> dict[str, tuple[str, int]]:
        """The state dict's keys that hold rows, each with its matrix's type and width."""

    @property
    def quantised(self) -> bool:
        """Whether the rows are quantised already, and so must keep their format."""
        return self.dtype in QUANTISED_DTYPES.values()

    def width(self, stored: str) -> int | None:
        """Return the table's dimension in a store, or None if that format cannot stand for it."""
        return self.dim if stored == self.dtype or not (self.quantised or stored == BYTES) else None

    def take(self, state: dict[str, Any], prefix: str, module: Any, attribute: str) -> Arrays:
        """Remove a module's table from a state dict, and return those matrices that were there."""
        for key in self.OTHER_KEYS:
            state.pop(prefix + key, None)
        arrays = {}
        for key in self.keys:
            name = state_key(attribute, key)
            shards = takewhile(state.__contains__, (f"{prefix}shard_{n}.{name}" for n in count()))
            if parts := [prefix + name] if prefix + name in state else list(shards):
                arrays[key] = SplitMatrix({part: state.pop(part) for part in parts})
        return arrays

    def check(self, table: str, arrays: Arrays) -> None:
        """Raise unless `arrays` is the whole table, in this form."""
        for key, (kind, width) in self.keys.items():
            dtype, shape = arrays[key].dtype.name, arrays[key].shape
            is_kind = dtype == kind or (kind == "float" and "float" in dtype)
            if not is_kind or shape != (self.rows, width):
                raise InvalidValueError(
                    f"table {table!r} needs its {key} as {kind} {[self.rows, width]}, "
                    f"not {dtype} {list(shape)}"
                )

    @abstractmethod
    def unpack(self, arrays: Arrays, rows: slice, stored: str) -> NDArray[Any]:
        """Return some rows as floats or, if they are quantised or bytes, as they are stored."""

    def pack(self, table: str, arrays: Arrays, start: int, stop: int, stored: str) -> Packed:
        """Return rows `start` to `stop` in the format `stored`."""
        values = self.unpack(arrays, slice(start, stop), stored)
        if self.quantised or stored == BYTES:
            return np.ascontiguousarray(values)
        packed, refused = FORMATS[stored].encode(values)
        if refused.any():
            raise InvalidValueError(
                f"row {start + int(refused.argmax())} of table {table!r} has values "
                f"that {stored} cannot hold"
            )
        return packed

    def export(self, table: str, read: Callable[[int, int], Packed], stored: str) -> dict[str, Any]:
        """Return the state dict's entries for packed rows, which `read` gives as `stored`."""
        raise NotImplementedError  # a plain matrix is read through its weight, when it is used

    def default_format(self, arrays: Arrays, is_pooled: bool, in_place: bool) -> str:
        """Return the row format of a table for which none was asked."""
        return self.dtype

    def as_stored(self, arrays: Arrays, stored: str) -> dict[str, Any]:
        """Return the table's own bytes and scales, if they are in that format as they lie."""
        return {}

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Yield ranges of rows that are small enough to convert at once."""
        step, stop = max(1, _CHUNK_BYTES // (4 * self.dim)), self.rows if stop is None else stop
        for low in range(start, stop, step):
            yield low, min(low + step, stop)


@dataclass(frozen=True)
class MatrixForm(Form):
    """A matrix of any type, such as the ``weight`` of ``nn.Embedding``.

    A checkpoint's float8 matrix may come with a ``weight_scale`` for each row.
    """

    element: torch.dtype

    @property
    def dtype(self) -> str:
        return exact_format(self.element)

    @property
    def keys(self) -> dict[str, tuple[str, int]]:
        return {"weight": (numpy_dtype(self.element).name if self._is_code else "float", self.dim)}

    @property
    def _is_code(self) -> bool:
        """Codes, such as exponents, have no meaning once they are converted."""
        return self.element not in FLOAT_DTYPES or self.element.itemsize == 1

    def width(self, stored: str) -> int | None:
        if stored == BYTES:
            return self.dim * self.element.itemsize if self.dtype == BYTES else None
        return self.dim if self.element in FLOAT_DTYPES else None

    def take(self, state: dict[str, Any], prefix: str, module: Any, attribute: str) -> Arrays:
        arrays = super().take(state, prefix, module, attribute)
        if arrays and "float8" in arrays["weight"].dtype.name and not self._is_code:
            for name in (f"{attribute}_scale", f"{attribute}_scale_inv"):
                if (key := prefix + name) in state and not hasattr(module, name):
                    return {**arrays, "weight_scale": self._scales(key, state.pop(key))}
        return arrays

    def _scales(self, key: str, given: Any) -> NDArray[Any]:
        """Return the scale of each row, for a module that does not apply it."""
        shapes = (), (1,), (1, 1), (self.rows,), (self.rows, 1)
        if isinstance(given, Tensor) and given.is_floating_point() and given.shape in shapes:
            return np.broadcast_to(source_of(key, given)[...].reshape(-1, 1), (self.rows, 1))
        held = f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else "no tensor"
        raise UnsupportedError(
            f"the scales {key!r} are {held}, and only floats can be applied, one for each row or "
            "one for all; for others, give the module both tensors and decode rows in its forward"
        )

    def unpack(self, arrays: Arrays, rows: slice, stored: str) -> NDArray[Any]:
        values = arrays["weight"][rows]
        if "weight_scale" in arrays:
            values = values.astype(np.float32) * arrays["weight_scale"][rows].astype(np.float32)
        if stored == BYTES:
            return np.ascontiguousarray(values, numpy_dtype(self.element)).view(np.uint8)
        return values

    def pack(self, table: str, arrays: Arrays, start: int, stop: int, stored: str) -> Packed:
        is_fp8 = stored == FP8.name and arrays["weight"].dtype == FP8.element
        if is_fp8 and "weight_scale" in arrays:
            values, scales = (arrays[key][start:stop] for key in ("weight", "weight_scale"))
            if np.isfinite(scales).all() and not np.isnan(values).any():
                return FP8.assemble(values.view(np.uint8), scales)
        return super().pack(table, arrays, start, stop, stored)

    def default_format(self, arrays: Arrays, is_pooled: bool, in_place: bool) -> str:
        if self.element not in FLOAT_DTYPES:
            return self.dtype
        given = torch_dtype("", arrays["weight"].dtype)
        if arrays["weight"].dtype == FP8.element and given != self.element:
            return FP8.name
        if is_pooled:
            return FLOAT_DTYPES[self.element]
        # Converting the rows that were looked up gives what converting the table would.
        return exact_format(given) if in_place and exact_format(given) != BYTES else self.dtype

    def as_stored(self, arrays: Arrays, stored: str) -> dict[str, Any]:
        matrix, scales = arrays["weight"], arrays.get("weight_scale", np.ones((1, 1), np.float32))
        if not all(isinstance(p, np.ndarray) and p.flags.c_contiguous for p in matrix.parts):
            return {}
        source, given = [p.view(np.uint8) for p in matrix.parts], torch_dtype("", matrix.dtype)
        if stored == FP8.name and matrix.dtype == FP8.element:
            return {"source": source, "scales": scales[:, 0] if scales.strides[0] else scales[0]}
        is_stored = given == self.element if stored == BYTES else exact_format(given) == stored
        return {"source": source} if is_stored and matrix.dtype.isnative else {}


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
    def keys(self) -> dict[str, tuple[str, int]]:
        return {self.KEY: ("uint8", FORMATS[self.dtype].row_bytes(self.dim))}

    def unpack(self, arrays: Arrays, rows: slice, stored: str) -> NDArray[Any]:
        return arrays[self.KEY][rows]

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
    guard: Callable[[Tensor, str], Tensor]

    @property
    def dtype(self) -> str:
        return self.format_name

    @property
    def _parameter_keys(self) -> tuple[str, ...]:
        return ("weight_qscale", "weight_qbias") if self.split else ()

    @property
    def keys(self) -> dict[str, tuple[str, int]]:
        parameters = dict.fromkeys(self._parameter_keys, ("float", 1))
        return {"weight": ("uint8", self.weight_bytes), **parameters}

    def unpack(self, arrays: Arrays, rows: slice, stored: str) -> NDArray[Any]:
        form, weight = FORMATS[self.dtype], arrays["weight"][rows]
        if self.quantised and self.split:
            parameters = np.hstack([arrays[key][rows] for key in self._parameter_keys])
            return form.assemble(weight[:, : form.value_bytes(self.dim)], parameters)
        packed = form.from_fbgemm(weight[:, : form.fbgemm_bytes(self.dim)])
        return packed if self.quantised else np.ascontiguousarray(packed).view(form.element)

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
        for column, key in enumerate(self._parameter_keys):
            entries[key] = ReadOnlyRows.of(torch.from_numpy(parameters[:, [column]].copy()), table)
        return entries
