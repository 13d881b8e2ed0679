"""Reads the machine code of a pooling loop."""

import re
from dataclasses import dataclass

from numba.core.registry import cpu_target

from tierstore._base.jit import c_function
from tierstore._base.shapes import table_shape
from tierstore._kernels.pooling import pooling_loop

_INSTRUCTION = re.compile(r"^\s+([a-z][\w.]*)[ \t]*(.*)$", re.MULTILINE)
# Packed float adds and multiply-adds of x86 and of Arm.
_ARITHMETIC = re.compile(r"v?(addps|mulps)|vfmadd\d+ps|fadd(\.4s)?|fmla(\.4s)?")
_REGISTER_BITS = (("%zmm", 512), ("%ymm", 256), ("%xmm", 128), (".4s", 128))
_NOTABLE = re.compile(r"prefetch\w*|prfm|v?cvt(ph|dq)2ps|vpmovzx\w+|vpsrlvd|fcvtl2?|[su]cvtf")


@dataclass(frozen=True)
class KernelReport:
    """What a compiled loop really uses."""

    cpu: str
    """The CPU that it was compiled for."""
    vector_bits: int
    """The widest registers that it does arithmetic in; 32 if it has no vector arithmetic."""
    instructions: tuple[str, ...]
    """Its arithmetic, conversion and prefetch instructions."""
    assembly: str


def inspect_kernel(dtype: str, dim: int) -> KernelReport:
    """Compile the loop for such rows, bypassing the cache, which keeps no assembly."""
    table_shape(0, dim, dtype)
    loop = c_function(pooling_loop(dtype, dim), cache=False)
    assembly = loop._library.get_asm_str()
    names, vector_bits = set(), 32
    for name, operands in _INSTRUCTION.findall(assembly):
        if _ARITHMETIC.fullmatch(name):
            widths = (bits for mark, bits in _REGISTER_BITS if mark in name + operands)
            vector_bits = max(vector_bits, next(widths, 32))
            names.add(name)
        elif _NOTABLE.fullmatch(name):
            names.add(name)
    cpu = cpu_target.target_context.codegen().magic_tuple()[1]
    return KernelReport(cpu, vector_bits, tuple(sorted(names)), assembly)
