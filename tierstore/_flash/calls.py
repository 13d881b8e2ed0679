"""System calls from compiled code, so that a loop of reads never needs the GIL.

The Python bindings of io_uring take the GIL for every request, and cannot be called from a kernel.
"""

import errno
import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tierstore._base.raw import I8, I32, I64, call_named, pointer, primitive
from tierstore._memory.linux import HAS_CALLS, IS_LINUX

_int = types.int64


def _or_errno(builder: Any, result: Any) -> Any:
    """Emit `result`, or minus ``errno`` if it is -1."""
    name = "__errno_location" if IS_LINUX else "__error"
    code = builder.sext(builder.load(call_named(builder, name, I32.as_pointer(), [])), I64)
    return builder.select(builder.icmp_signed("==", result, I64(-1)), builder.neg(code), result)


@intrinsic
def syscall(_: Any, number: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """Make a system call. A failure is minus its ``errno``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not HAS_CALLS:
            return I64(-errno.ENOSYS)
        function = builder.module.globals.get("syscall") or ir.Function(
            builder.module, ir.FunctionType(I64, [I64], var_arg=True), "syscall"
        )
        return _or_errno(builder, builder.call(function, arguments))

    return _int(*[_int] * 7), generate


def _by_position(name: str) -> Any:
    @primitive(_int(_int, _int, _int, _int))
    def transfer(builder: Any, descriptor: Any, address: Any, size: Any, offset: Any) -> Any:
        arguments = [builder.trunc(descriptor, I32), address, size, offset]
        return _or_errno(builder, call_named(builder, name, I64, arguments))

    return transfer


pread, pwrite = _by_position("pread"), _by_position("pwrite")


@primitive(_int(_int))
def load_word(builder: Any, address: Any) -> Any:
    """Load an int64 that no other thread writes, from any address."""
    return builder.load(pointer(builder, address, I64), align=1)


@primitive(_int(_int))
def load_byte(builder: Any, address: Any) -> Any:
    """Load an unsigned byte."""
    return builder.zext(builder.load(pointer(builder, address, I8)), I64)


@primitive(types.void(_int, _int, _int))
def start_reading(builder: Any, descriptor: Any, offset: Any, size: Any) -> None:
    """Have the page cache start to read a range."""
    if IS_LINUX:
        arguments = [builder.trunc(descriptor, I32), offset, size, I32(os.POSIX_FADV_WILLNEED)]
        call_named(builder, "posix_fadvise", I32, arguments)
