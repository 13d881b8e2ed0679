"""LLVM IR that reads some columns of a stored row as floats: one decoder for each row format.

A decoder never reads a byte outside its row.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

from tierstore._base.raw import F32, I8, I32, I64, call_named, pointer

I16 = ir.IntType(16)

Decoder = Callable[[Any, int], Any]
"""Emits ``lanes`` floats of one row, from the column that an int64 value gives."""


def has_feature(name: str) -> bool:
    """Return whether the CPU that is compiled for is known to have a feature, by LLVM's name."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def constant(element: Any, lanes: int, value: float) -> Any:
    """Return a vector with one value in every lane."""
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with a scalar in every lane."""
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return builder.shuffle_vector(single, single, constant(I32, lanes, 0))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit ``left * right + addend``, fused if the CPU can."""
    name = f"llvm.fmuladd.v{left.type.count}f32"
    return call_named(builder, name, left.type, [left, right, addend])


def vector_pointer(builder: Any, row: Any, column: Any, element: Any, lanes: int) -> Any:
    """Emit a pointer to `lanes` elements of a row, from `column` on."""
    first = builder.gep(pointer(builder, row, element), [column])
    return builder.bitcast(first, ir.VectorType(element, lanes).as_pointer())


def _load(builder: Any, row: Any, column: Any, element: Any, lanes: int) -> Any:
    return builder.load(vector_pointer(builder, row, column, element, lanes), align=1)


def _widen(builder: Any, values: Any) -> Any:
    return builder.zext(values, ir.VectorType(I32, values.type.count))


def _as_floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.VectorType(F32, bits.type.count))


def _from_half(builder: Any, halves: Any) -> Any:
    lanes = halves.type.count
    triple = cpu_target.target_context.codegen().magic_tuple()[0]
    if has_feature("f16c") or triple.startswith(("aarch64", "arm64")):
        native = builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes))
        return builder.fpext(native, ir.VectorType(F32, lanes))

    # Without an instruction for it LLVM calls a run-time library that may not be loaded.
    def each(value: int) -> Any:
        return constant(I32, lanes, value)

    bits = _widen(builder, halves)
    magnitude = builder.and_(bits, each(0x7FFF))
    shifted = builder.shl(magnitude, each(13))
    normal = _as_floats(builder, builder.add(shifted, each((127 - 15) << 23)))
    special = _as_floats(builder, builder.or_(shifted, each(0xFF << 23)))
    subnormal = builder.fmul(builder.sitofp(magnitude, normal.type), constant(F32, lanes, 2.0**-24))
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x400)), subnormal, normal)
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x7C00)), value, special)
    sign = builder.shl(builder.and_(bits, each(0x8000)), each(16))
    return _as_floats(builder, builder.or_(builder.bitcast(value, bits.type), sign))


def _dequantise(builder: Any, q: Any, scale: Any, bias: Any) -> Any:
    scales, biases = (splat(builder, value, q.type.count) for value in (scale, bias))
    return multiply_add(builder, builder.sitofp(q, scales.type), scales, biases)


def _load_float(builder: Any, address: Any, index: int = 0) -> Any:
    return builder.load(builder.gep(pointer(builder, address, F32), [I64(index)]), align=1)


def _fp32(builder: Any, row: Any, dim: Any) -> Decoder:
    return lambda column, lanes: _load(builder, row, column, F32, lanes)


def _fp16(builder: Any, row: Any, dim: Any) -> Decoder:
    return lambda column, lanes: _from_half(builder, _load(builder, row, column, I16, lanes))


def _bf16(builder: Any, row: Any, dim: Any) -> Decoder:
    def decode(column: Any, lanes: int) -> Any:
        bits = _widen(builder, _load(builder, row, column, I16, lanes))
        return _as_floats(builder, builder.shl(bits, constant(I32, lanes, 16)))

    return decode


def _int8(builder: Any, row: Any, dim: Any) -> Decoder:
    scale, bias = (_load_float(builder, builder.add(row, dim), index) for index in range(2))

    def decode(column: Any, lanes: int) -> Any:
        q = _widen(builder, _load(builder, row, column, I8, lanes))
        return _dequantise(builder, q, scale, bias)

    return decode


def _nibbles(builder: Any, row: Any, column: Any, lanes: int) -> Any:
    """Emit words whose low 4 bits are the row's nibbles from `column` on."""
    # From an odd column they lie in one more byte. The scale and the bias leave room to read it.
    address = builder.add(row, builder.lshr(column, I64(1)))
    odd_bits = builder.shl(builder.and_(column, I64(1)), I64(2))
    word = builder.load(pointer(builder, address, I8 if lanes == 1 else I64), align=1)
    if lanes <= 8:
        word = builder.trunc(builder.lshr(builder.zext(word, I64), odd_bits), I32)
        shifts = ir.VectorType(I32, lanes)([4 * lane for lane in range(lanes)])
        return builder.lshr(splat(builder, word, lanes), shifts)
    ninth = builder.zext(builder.load(pointer(builder, builder.add(address, I64(8)), I8)), I64)
    word = call_named(builder, "llvm.fshr.i64", I64, [ninth, word, odd_bits])
    pairs = builder.zext(builder.bitcast(word, ir.VectorType(I8, 8)), ir.VectorType(I64, 8))
    # A second copy of each byte, 28 bits up, puts its high nibble at the bottom of the next word.
    spread = builder.mul(pairs, constant(I64, 8, 1 + (1 << 28)))
    return builder.bitcast(spread, ir.VectorType(I32, 16))


def _int4(builder: Any, row: Any, dim: Any) -> Decoder:
    trailer = builder.add(row, builder.lshr(builder.add(dim, I64(1)), I64(1)))
    halves = _from_half(builder, _load(builder, trailer, I64(0), I16, 2))
    scale, bias = (builder.extract_element(halves, I32(index)) for index in range(2))
    levels = _dequantise(builder, ir.VectorType(I32, 16)(list(range(16))), scale, bias)

    def decode(column: Any, lanes: int) -> Any:
        q = _nibbles(builder, row, column, lanes)
        if lanes == 16 and has_feature("avx512f"):  # one register holds all of the row's levels
            return call_named(builder, "llvm.x86.avx512.permvar.sf.512", levels.type, [levels, q])
        return _dequantise(builder, builder.and_(q, constant(I32, lanes, 15)), scale, bias)

    return decode


def _fp8(builder: Any, row: Any, dim: Any) -> Decoder:
    """Put the bits in their places in a half, which is then the value divided by 256."""
    scale = builder.fmul(_load_float(builder, builder.add(row, dim)), F32(256))

    def decode(column: Any, lanes: int) -> Any:
        bits = builder.sext(_load(builder, row, column, I8, lanes), ir.VectorType(I16, lanes))
        bits = builder.shl(bits, constant(I16, lanes, 7))
        # The exponent's top bit is now a copy of the sign. It must be clear, and set for NaN,
        # which is the one code in which adding 1 carries into that bit.
        top = builder.add(bits, constant(I16, lanes, 0x80))
        halves = builder.xor(bits, builder.and_(top, constant(I16, lanes, 0x4000)))
        return builder.fmul(_from_half(builder, halves), splat(builder, scale, lanes))

    return decode


def _bytes(builder: Any, row: Any, dim: Any) -> Decoder:
    return lambda column, lanes: builder.uitofp(
        _load(builder, row, column, I8, lanes), ir.VectorType(F32, lanes)
    )


DECODERS: dict[str, Callable[[Any, Any, Any], Decoder]] = {
    "fp32": _fp32,
    "fp16": _fp16,
    "bf16": _bf16,
    "int8": _int8,
    "int4": _int4,
    "fp8": _fp8,
    "bytes": _bytes,
}
