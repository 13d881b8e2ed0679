"""int8 and int4 rows, as torch packs them: the values, then a scale, then a bias.

They hold ``value = q * scale + bias``, with ``q`` unsigned and ``bias`` the row's minimum.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tierstore._base.errors import RefusedRowError
from tierstore._base.formats.interface import Decoder, Packed, RowFormat
from tierstore._base.raw import F32, I8, I32, I64, call_named
from tierstore._base.vectors import (
    I16,
    constant,
    from_half,
    load_at,
    load_vector,
    multiply_add,
    splat,
    widen,
)

_FBGEMM_PARAMETER_BYTES = 4  # two float16, before the values


class QuantisedFormat(RowFormat):
    """Rows of small unsigned integers with a scale and a bias of their own."""

    def fbgemm_bytes(self, dim: int) -> int:
        return _FBGEMM_PARAMETER_BYTES + self.value_bytes(dim)

    def from_fbgemm(self, rows: Packed) -> Packed:
        parameters, values = np.hsplit(rows, [_FBGEMM_PARAMETER_BYTES])
        return self.assemble(values, parameters.copy().view(np.float16))

    def check(self, packed: Packed, dim: int, first_row: int, layout: str) -> None:
        if len(wrong := np.flatnonzero(~np.isfinite(self.parameters(packed, dim)))):
            raise RefusedRowError(
                f"row {first_row + wrong[0] // 2} has a scale or bias that is not finite; "
                f"are the rows in the {layout} layout?"
            )

    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        levels, parameter = np.float32((1 << self.bits) - 1), np.dtype(self.parameter_name)
        with np.errstate(all="ignore"):
            values = np.asarray(values, dtype=np.float32)
            # Values are rounded against the scale and bias as stored, not as first computed.
            bias = values.min(axis=1, keepdims=True).astype(parameter)
            span = values.max(axis=1, keepdims=True) - bias.astype(np.float32)
            scale = (np.maximum(span, 0) / levels).astype(parameter)
            # A subnormal scale is coarse; rounded down, it would clip the top of the row.
            coarse = (scale < np.finfo(parameter).tiny) & (scale * levels < span)
            scale[coarse] = np.nextafter(scale[coarse], parameter.type(1))
            steps = values - bias.astype(np.float32)
            steps /= np.where(scale > 0, scale, np.inf).astype(np.float32)
            q = np.clip(np.rint(steps, out=steps), 0, levels, out=steps).astype(np.uint8)
            refused = ~np.isfinite(scale * levels + bias)[:, 0]
        if self.bits == 4:
            odd, q = q[:, 1::2], q[:, ::2].copy()
            q[:, : odd.shape[1]] |= odd << 4
        return self.assemble(q, np.hstack([scale, bias])), refused

    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        q = packed[:, : self.value_bytes(dim)]
        if self.bits == 4:
            q = np.stack([q & 15, q >> 4], axis=2).reshape(len(q), 2 * q.shape[1])[:, :dim]
        parameters = self.parameters(packed, dim).astype(np.float64)
        return (q * parameters[:, :1] + parameters[:, 1:]).astype(np.float32)

    def decoder(self, builder: Any, row: Any, dim: int) -> Decoder:
        return (_int8 if self.bits == 8 else _int4)(builder, row, dim)


def _dequantise(builder: Any, q: Any, scale: Any, bias: Any) -> Any:
    scales, biases = (splat(builder, value, q.type.count) for value in (scale, bias))
    return multiply_add(builder, builder.sitofp(q, scales.type), scales, biases)


def _int8(builder: Any, row: Any, dim: int) -> Decoder:
    scale, bias = load_at(builder, row, dim, F32), load_at(builder, row, dim + 4, F32)

    def decode(values: Any, column: int, lanes: int) -> Any:
        q = widen(builder, load_vector(builder, values, column, I8, lanes))
        return _dequantise(builder, q, scale, bias)

    return decode


def _nibbles(builder: Any, values: Any, column: int, lanes: int) -> Any:
    """Emit words whose low 4 bits are the nibbles from `column` on."""
    # Whole words are read, and from an odd column a byte more. The scale and bias leave room.
    bits = max(4 * lanes, 32)
    word = load_at(builder, values, column // 2, ir.IntType(bits + 8 * (column % 2)))
    if column % 2:
        word = builder.trunc(builder.lshr(word, word.type(4)), ir.IntType(bits))
    if lanes <= 8:
        shifts = ir.VectorType(I32, lanes)([4 * lane for lane in range(lanes)])
        return builder.lshr(splat(builder, word, lanes), shifts)
    pairs = builder.zext(builder.bitcast(word, ir.VectorType(I8, 8)), ir.VectorType(I64, 8))
    # A second copy of each byte, 28 bits up, puts its high nibble at the bottom of the next word.
    spread = builder.mul(pairs, constant(I64, 8, 1 + (1 << 28)))
    return builder.bitcast(spread, ir.VectorType(I32, 16))


def _int4(builder: Any, row: Any, dim: int) -> Decoder:
    halves = from_half(builder, load_at(builder, row, (dim + 1) // 2, ir.VectorType(I16, 2)))
    scale, bias = (builder.extract_element(halves, I32(index)) for index in range(2))
    levels = _dequantise(builder, ir.VectorType(I32, 16)(list(range(16))), scale, bias)

    def decode(values: Any, column: int, lanes: int) -> Any:
        q = _nibbles(builder, values, column, lanes)
        if lanes == 16:  # one AVX-512 register holds all of the row's levels
            return call_named(builder, "llvm.x86.avx512.permvar.sf.512", levels.type, [levels, q])
        return _dequantise(builder, builder.and_(q, constant(I32, lanes, 15)), scale, bias)

    return decode


INT8 = QuantisedFormat("int8", bits=8, step=2 / 255, save_version=1, parameter_count=2)
INT4 = QuantisedFormat(
    "int4", bits=4, step=2 / 15, save_version=1, parameter_count=2, parameter_name="float16"
)
