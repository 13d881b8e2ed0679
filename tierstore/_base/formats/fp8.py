"""fp8 rows: e4m3fn values, then a float32 scale. They hold ``value = q * scale``."""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError, RefusedRowError
from tierstore._base.formats.interface import Decoder, Packed, RowFormat
from tierstore._base.raw import F32, I8
from tierstore._base.vectors import I16, constant, from_half, load_at, load_vector, splat

_LARGEST_VALUE = np.float32(448)
_LARGEST_SCALE = np.finfo(np.float32).max / 256  # the decoder multiplies it by so much


class _Fp8Format(RowFormat):
    def fbgemm_bytes(self, dim: int) -> int:
        raise InvalidValueError(
            "FBGEMM's fp8 rows have another encoding and no scale: decode them to floats"
        )

    def check(self, packed: Packed, dim: int, first_row: int, layout: str) -> None:
        scales = self.parameters(packed, dim)[:, 0]
        if len(wrong := np.flatnonzero(~(np.abs(scales) <= _LARGEST_SCALE))):
            raise RefusedRowError(
                f"row {first_row + wrong[0]} has the scale {scales[wrong[0]]:g}, which fp8 "
                "cannot hold; is it a float32, after the row's values?"
            )

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Values that are of the element's type already keep their bits, under a scale of 1."""
        with np.errstate(all="ignore"):
            if values.dtype == self.element:
                q, scale = values, np.ones((len(values), 1), np.float32)
                refused = np.isnan(values).any(axis=1)
            else:
                values = np.asarray(values, dtype=np.float32)
                scale = np.abs(values).max(axis=1, keepdims=True) / _LARGEST_VALUE
                scale = np.maximum(scale, np.finfo(np.float32).tiny)
                q = (values / scale).astype(self.element)
                refused = ~np.isfinite(scale * _LARGEST_VALUE)[:, 0]
        return self.assemble(q.view(np.uint8), scale), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        return packed[:, :dim].view(self.element).astype(np.float32) * self.parameters(packed, dim)

    def decoder(self, builder: Any, row: Any, dim: int) -> Decoder:
        """Put the bits in their places in a half, which is then the value divided by 256."""
        scale = builder.fmul(load_at(builder, row, dim, F32), F32(256))

        def decode(values: Any, column: int, lanes: int) -> Any:
            codes = load_vector(builder, values, column, I8, lanes)
            bits = builder.shl(
                builder.sext(codes, ir.VectorType(I16, lanes)), constant(I16, lanes, 7)
            )
            # The exponent's top bit is now a copy of the sign. It must be clear, and set for NaN,
            # which is the one code in which adding 1 carries into that bit.
            top = builder.add(bits, constant(I16, lanes, 0x80))
            halves = builder.xor(bits, builder.and_(top, constant(I16, lanes, 0x4000)))
            return builder.fmul(from_half(builder, halves), splat(builder, scale, lanes))

        return decode


FP8 = _Fp8Format(
    "fp8", bits=8, step=2**-3, save_version=2, element_name="float8_e4m3fn", parameter_count=1
)
