"""Row formats: how many bytes a row takes, and how floats turn into those bytes and back.

A quantised row holds ``value = q * scale + bias``, with ``q`` unsigned and ``bias`` the row's
minimum. It is stored as torch packs it: the values, then the scale, then the bias.
An fp8 row holds ``value = q * scale``, with ``q`` in e4m3fn: the values, then a float32 scale.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_choice
from tierstore._base.sizes import ceil_div

Packed = NDArray[np.uint8]
"""Rows in a stored format: ``[rows, row_bytes]``."""


@dataclass(frozen=True)
class FloatFormat:
    """Rows of plain floating-point values."""

    name: str
    element_name: str
    element_bytes: int

    @functools.cached_property
    def element(self) -> np.dtype[Any]:
        """The type of one value."""
        is_numpys = hasattr(np, self.element_name)
        return np.dtype(self.element_name) if is_numpys else _ml_dtype(self.element_name)

    def row_bytes(self, dim: int) -> int:
        """Return the size of one stored row."""
        return dim * self.element_bytes

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return the stored rows, and for each whether the format could not hold it."""
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.ascontiguousarray(values, dtype=self.element)
        refused = np.zeros(len(values), np.bool_)
        if values.dtype != self.element and (infinite := np.isinf(stored)).any():
            refused = (infinite & np.isfinite(values)).any(axis=1)
        return stored.view(np.uint8), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        """Return stored rows as float32."""
        return np.ascontiguousarray(packed).view(self.element).astype(np.float32)


class ByteFormat(FloatFormat):
    """Rows whose meaning the store does not know. As numbers, their bytes are 0 to 255."""

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return the stored rows, and for each whether the format could not hold it."""
        stored, _ = super().encode(values)
        return stored, (stored != values).any(axis=1)


@dataclass(frozen=True)
class QuantisedFormat:
    """Rows of small unsigned integers with a scale and a bias of their own."""

    name: str
    bits: int
    parameter: np.dtype[Any]
    """The type of the scale and of the bias."""

    def value_bytes(self, dim: int) -> int:
        """Return the size of a row's values, which is also the offset of its scale."""
        return ceil_div(dim * self.bits, 8)

    def row_bytes(self, dim: int) -> int:
        """Return the size of one stored row."""
        return self.value_bytes(dim) + 2 * self.parameter.itemsize

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return the stored rows, and for each whether the format could not hold it."""
        levels = np.float32((1 << self.bits) - 1)
        with np.errstate(all="ignore"):
            values = np.asarray(values, dtype=np.float32)
            # Values are rounded against the scale and bias as stored, not as first computed.
            bias = values.min(axis=1, keepdims=True).astype(self.parameter)
            span = values.max(axis=1, keepdims=True) - bias.astype(np.float32)
            scale = (np.maximum(span, 0) / levels).astype(self.parameter)
            # A subnormal scale is coarse; rounded down, it would clip the top of the row.
            coarse = (scale < np.finfo(self.parameter).tiny) & (scale * levels < span)
            scale[coarse] = np.nextafter(scale[coarse], self.parameter.type(1))
            steps = values - bias.astype(np.float32)
            steps /= np.where(scale > 0, scale, np.inf).astype(np.float32)
            q = np.clip(np.rint(steps, out=steps), 0, levels, out=steps).astype(np.uint8)
            refused = ~np.isfinite(scale * levels + bias)[:, 0]
        if self.bits == 4:
            odd, q = q[:, 1::2], q[:, ::2].copy()
            q[:, : odd.shape[1]] |= odd << 4
        return self.assemble(q, np.hstack([scale, bias])), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        """Return stored rows as float32."""
        q = packed[:, : self.value_bytes(dim)]
        if self.bits == 4:
            q = np.stack([q & 15, q >> 4], axis=2).reshape(len(q), 2 * q.shape[1])[:, :dim]
        parameters = self.parameters(packed, dim).astype(np.float64)
        return (q * parameters[:, :1] + parameters[:, 1:]).astype(np.float32)

    def parameters(self, packed: Packed, dim: int) -> NDArray[Any]:
        """Return the scale and the bias of stored rows: ``[rows, 2]``."""
        return np.ascontiguousarray(packed[:, self.value_bytes(dim) :]).view(self.parameter)

    def assemble(self, value_bytes: Packed, parameters: NDArray[Any]) -> Packed:
        """Return stored rows from their packed values and their ``[rows, 2]`` scale and bias."""
        return _joined(value_bytes, np.ascontiguousarray(parameters, dtype=self.parameter))


@dataclass(frozen=True)
class ScaledFormat:
    """Rows of 8-bit floats with a float32 scale of their own."""

    name: str
    element_name: str
    largest: float
    """Of the 8-bit floats."""

    @functools.cached_property
    def element(self) -> np.dtype[Any]:
        """The type of one value."""
        return _ml_dtype(self.element_name)

    def value_bytes(self, dim: int) -> int:
        """Return the size of a row's values, which is also the offset of its scale."""
        return dim

    def row_bytes(self, dim: int) -> int:
        """Return the size of one stored row."""
        return dim + 4

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return the stored rows, and for each whether the format could not hold it.

        Values that are of the element's type already keep their bits, under a scale of 1.
        """
        largest = np.float32(self.largest)
        with np.errstate(all="ignore"):
            if values.dtype == self.element:
                q, scale = values, np.ones((len(values), 1), np.float32)
                refused = np.isnan(values).any(axis=1)
            else:
                values = np.asarray(values, dtype=np.float32)
                scale = np.abs(values).max(axis=1, keepdims=True) / largest
                scale = np.maximum(scale, np.finfo(np.float32).tiny)
                q = (values / scale).astype(self.element)
                refused = ~np.isfinite(scale * largest)[:, 0]
        return self.assemble(q.view(np.uint8), scale), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        """Return stored rows as float32."""
        return packed[:, :dim].view(self.element).astype(np.float32) * self.parameters(packed, dim)

    def parameters(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        """Return the scale of stored rows: ``[rows, 1]``."""
        return np.ascontiguousarray(packed[:, dim:]).view(np.float32)

    def assemble(self, value_bytes: Packed, parameters: NDArray[Any]) -> Packed:
        """Return stored rows from their packed values and their ``[rows, 1]`` scale."""
        return _joined(value_bytes, np.ascontiguousarray(parameters, dtype=np.float32))


def _joined(value_bytes: Packed, parameters: NDArray[Any]) -> Packed:
    return np.ascontiguousarray(np.hstack([value_bytes, parameters.view(np.uint8)]))


def _ml_dtype(name: str) -> np.dtype[Any]:
    # Importing this can take over a second, which only users of its types should wait for.
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


RowFormat = FloatFormat | QuantisedFormat | ScaledFormat

FP8 = ScaledFormat("fp8", "float8_e4m3fn", 448.0)
BF16 = FloatFormat("bf16", "bfloat16", 2)
FORMATS: dict[str, RowFormat] = {
    "fp32": FloatFormat("fp32", "float32", 4),
    "fp16": FloatFormat("fp16", "float16", 2),
    "bf16": BF16,
    "int8": QuantisedFormat("int8", 8, np.dtype(np.float32)),
    "int4": QuantisedFormat("int4", 4, np.dtype(np.float16)),
    "fp8": FP8,
    "bytes": ByteFormat("bytes", "uint8", 1),
}


def row_format(name: object) -> RowFormat:
    """Return the format that a ``dtype`` argument names."""
    return FORMATS[check_choice("dtype", name, FORMATS)]
