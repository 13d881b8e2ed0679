"""Small pieces of LLVM IR on vectors, of which the pooling loop and its decoders are made."""

from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

from tierstore._base.raw import F32, I32, I64, call_named, pointer

I16 = ir.IntType(16)


def has_feature(name: str) -> bool:
    """Return whether the CPU that is compiled for is known to have a feature, by LLVM's name."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with a scalar in every lane."""
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return builder.shuffle_vector(single, single, constant(I32, lanes, 0))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit ``left * right + addend``, fused if the CPU can."""
    name = f"llvm.fmuladd.v{left.type.count}f32"
    return call_named(builder, name, left.type, [left, right, addend])


def load_vector(builder: Any, values: Any, column: int, element: Any, lanes: int) -> Any:
    """Emit a load of `lanes` elements, from a column of those at an address."""
    first = builder.gep(pointer(builder, values, element), [I64(column)])
    return builder.load(builder.bitcast(first, ir.VectorType(element, lanes).as_pointer()), align=1)


def constant(element: Any, lanes: int, value: float) -> Any:
    """Return a vector with a number in every lane."""
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def load_at(builder: Any, address: Any, offset: int, element: Any) -> Any:
    """Emit a load from so many bytes past an address."""
    return builder.load(pointer(builder, builder.add(address, I64(offset)), element), align=1)


def widen(builder: Any, values: Any) -> Any:
    """Emit unsigned integers as 32-bit ones."""
    return builder.zext(values, ir.VectorType(I32, values.type.count))


def as_floats(builder: Any, bits: Any) -> Any:
    """Emit the floats that have these bits."""
    return builder.bitcast(bits, ir.VectorType(F32, bits.type.count))


def from_half(builder: Any, halves: Any) -> Any:
    """Emit as float32 the float16 values that have these bits."""
    lanes = halves.type.count
    triple = cpu_target.target_context.codegen().magic_tuple()[0]
    if has_feature("f16c") or triple.startswith(("aarch64", "arm64")):
        native = builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes))
        return builder.fpext(native, ir.VectorType(F32, lanes))

    # Without an instruction for it LLVM calls a run-time library that may not be loaded.
    def each(value: int) -> Any:
        return constant(I32, lanes, value)

    bits = widen(builder, halves)
    magnitude = builder.and_(bits, each(0x7FFF))
    shifted = builder.shl(magnitude, each(13))
    normal = as_floats(builder, builder.add(shifted, each((127 - 15) << 23)))
    special = as_floats(builder, builder.or_(shifted, each(0xFF << 23)))
    subnormal = builder.fmul(builder.sitofp(magnitude, normal.type), constant(F32, lanes, 2.0**-24))
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x400)), subnormal, normal)
    value = builder.select(builder.icmp_signed("<", magnitude, each(0x7C00)), value, special)
    sign = builder.shl(builder.and_(bits, each(0x8000)), each(16))
    return as_floats(builder, builder.or_(builder.bitcast(value, bits.type), sign))
