"""Rows of plain values: fp32, fp16, bf16, and bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tierstore._base.formats.interface import Decoder, Packed, RowFormat
from tierstore._base.raw import F32, I8, I32
from tierstore._base.vectors import I16, as_floats, constant, from_half, load_vector, widen


class FloatFormat(RowFormat):
    """Rows of floating-point values, with no parameters."""

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.ascontiguousarray(values, dtype=self.element)
        refused = np.zeros(len(values), np.bool_)
        if values.dtype != self.element and (infinite := np.isinf(stored)).any():
            refused = (infinite & np.isfinite(values)).any(axis=1)
        return stored.view(np.uint8), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        return np.ascontiguousarray(packed).view(self.element).astype(np.float32)

    def decoder(self, builder: Any, row: Any, dim: int) -> Decoder:
        def decode(values: Any, column: int, lanes: int) -> Any:
            if self.bits == 32:
                return load_vector(builder, values, column, F32, lanes)
            bits = load_vector(builder, values, column, I16, lanes)
            if self.element_name == "float16":
                return from_half(builder, bits)
            return as_floats(builder, builder.shl(widen(builder, bits), constant(I32, lanes, 16)))

        return decode


class _ByteFormat(FloatFormat):
    """Rows whose meaning the store does not know. As numbers, their bytes are 0 to 255."""

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        stored, _ = super().encode(values)
        return stored, (stored != values).any(axis=1)

    def decoder(self, builder: Any, row: Any, dim: int) -> Decoder:
        def decode(values: Any, column: int, lanes: int) -> Any:
            q = load_vector(builder, values, column, I8, lanes)
            return builder.uitofp(q, ir.VectorType(F32, lanes))

        return decode


FP32 = FloatFormat("fp32", bits=32, step=2**-20, save_version=1, element_name="float32")
FP16 = FloatFormat("fp16", bits=16, step=2**-10, save_version=1, element_name="float16")
BF16 = FloatFormat("bf16", bits=16, step=2**-7, save_version=1, element_name="bfloat16")
BYTES = _ByteFormat("bytes", bits=8, step=0, save_version=2, element_name="uint8")
