"""LLVM IR that reads some columns of a stored row as floats: one decoder for each row format.

A decoder never reads a byte outside its row.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

from tierstore._base.raw import F32, I8, I32, I64, call_named, pointer

I16 = ir.IntType(16)

Decoder = Callable[[Any, int, int], Any]
"""``(values, column, lanes)`` emits so many floats, from a column of the values at an address."""


def has_feature(name: str) -> bool:
    """Return whether the CPU that is compiled for is known to have a feature, by LLVM's name."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with a scalar in every lane."""
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return builder.shuffle_vector(single, single, _constant(I32, lanes, 0))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit ``left * right + addend``, fused if the CPU can."""
    name = f"llvm.fmuladd.v{left.type.count}f32"
    return call_named(builder, name, left.type, [left, right, addend])


def load_vector(builder: Any, values: Any, column: int, element: Any, lanes: int) -> Any:
    """Emit a load of `lanes` elements, from a column of those at an address."""
    first = builder.gep(pointer(builder, values, element), [I64(column)])
    return builder.load(builder.bitcast(first, ir.VectorType(element, lanes).as_pointer()), align=1)


def _constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def _load(builder: Any, address: Any, offset: int, element: Any) -> Any:
    return builder.load(pointer(builder, builder.add(address, I64(offset)), element), align=1)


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
        return _constant(I32, lanes, value)

    bits = _widen(builder, halves)
    magnitude = builder.and_(bits, each(0x7FFF))
    shifted = builder.shl(magnitude, each(13))
    normal = _as_floats(builder, builder.add(shifted, each((127 - 15) << 23)))
    special = _as_floats(builder, builder.or_(shifted, each(0xFF << 23)))
    subnormal = builder.fmul(
        builder.sitofp(magnitude, normal.type), _constant(F32, lanes, 2.0**-24)
    )
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x400)), subnormal, normal)
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x7C00)), value, special)
    sign = builder.shl(builder.and_(bits, each(0x8000)), each(16))
    return _as_floats(builder, builder.or_(builder.bitcast(value, bits.type), sign))


def _dequantise(builder: Any, q: Any, scale: Any, bias: Any) -> Any:
    scales, biases = (splat(builder, value, q.type.count) for value in (scale, bias))
    return multiply_add(builder, builder.sitofp(q, scales.type), scales, biases)


def _fp32(builder: Any, row: Any, dim: int) -> Decoder:
    return lambda values, column, lanes: load_vector(builder, values, column, F32, lanes)


def _fp16(builder: Any, row: Any, dim: int) -> Decoder:
    def decode(values: Any, column: int, lanes: int) -> Any:
        return _from_half(builder, load_vector(builder, values, column, I16, lanes))

    return decode


def _bf16(builder: Any, row: Any, dim: int) -> Decoder:
    def decode(values: Any, column: int, lanes: int) -> Any:
        bits = _widen(builder, load_vector(builder, values, column, I16, lanes))
        return _as_floats(builder, builder.shl(bits, _constant(I32, lanes, 16)))

    return decode


def _bytes(builder: Any, row: Any, dim: int) -> Decoder:
    def decode(values: Any, column: int, lanes: int) -> Any:
        q = load_vector(builder, values, column, I8, lanes)
        return builder.uitofp(q, ir.VectorType(F32, lanes))

    return decode


def _int8(builder: Any, row: Any, dim: int) -> Decoder:
    scale, bias = _load(builder, row, dim, F32), _load(builder, row, dim + 4, F32)

    def decode(values: Any, column: int, lanes: int) -> Any:
        q = _widen(builder, load_vector(builder, values, column, I8, lanes))
        return _dequantise(builder, q, scale, bias)

    return decode


def _nibbles(builder: Any, values: Any, column: int, lanes: int) -> Any:
    """Emit words whose low 4 bits are the nibbles from `column` on."""
    # Whole words are read, and from an odd column a byte more. The scale and bias leave room.
    bits = max(4 * lanes, 32)
    word = _load(builder, values, column // 2, ir.IntType(bits + 8 * (column % 2)))
    if column % 2:
        word = builder.trunc(builder.lshr(word, word.type(4)), ir.IntType(bits))
    if lanes <= 8:
        shifts = ir.VectorType(I32, lanes)([4 * lane for lane in range(lanes)])
        return builder.lshr(splat(builder, word, lanes), shifts)
    pairs = builder.zext(builder.bitcast(word, ir.VectorType(I8, 8)), ir.VectorType(I64, 8))
    # A second copy of each byte, 28 bits up, puts its high nibble at the bottom of the next word.
    spread = builder.mul(pairs, _constant(I64, 8, 1 + (1 << 28)))
    return builder.bitcast(spread, ir.VectorType(I32, 16))


def _int4(builder: Any, row: Any, dim: int) -> Decoder:
    halves = _from_half(builder, _load(builder, row, (dim + 1) // 2, ir.VectorType(I16, 2)))
    scale, bias = (builder.extract_element(halves, I32(index)) for index in range(2))
    levels = _dequantise(builder, ir.VectorType(I32, 16)(list(range(16))), scale, bias)

    def decode(values: Any, column: int, lanes: int) -> Any:
        q = _nibbles(builder, values, column, lanes)
        if lanes == 16:  # one AVX-512 register holds all of the row's levels
            return call_named(builder, "llvm.x86.avx512.permvar.sf.512", levels.type, [levels, q])
        return _dequantise(builder, builder.and_(q, _constant(I32, lanes, 15)), scale, bias)

    return decode


def _fp8(builder: Any, row: Any, dim: int) -> Decoder:
    """Put the bits in their places in a half, which is then the value divided by 256."""
    scale = builder.fmul(_load(builder, row, dim, F32), F32(256))

    def decode(values: Any, column: int, lanes: int) -> Any:
        codes = load_vector(builder, values, column, I8, lanes)
        bits = builder.shl(builder.sext(codes, ir.VectorType(I16, lanes)), _constant(I16, lanes, 7))
        # The exponent's top bit is now a copy of the sign. It must be clear, and set for NaN,
        # which is the one code in which adding 1 carries into that bit.
        top = builder.add(bits, _constant(I16, lanes, 0x80))
        halves = builder.xor(bits, builder.and_(top, _constant(I16, lanes, 0x4000)))
        return builder.fmul(_from_half(builder, halves), splat(builder, scale, lanes))

    return decode


DECODERS: dict[str, Callable[[Any, Any, int], Decoder]] = {
    "fp32": _fp32,
    "fp16": _fp16,
    "bf16": _bf16,
    "int8": _int8,
    "int4": _int4,
    "fp8": _fp8,
    "bytes": _bytes,
}
