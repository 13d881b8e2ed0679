"""zlib-ng's CRC-32, for compiled code. Its Python wrapper would need the GIL for each block."""

import ctypes
from typing import Any

import llvmlite.binding
import numpy as np
from numba import types
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from tierstore._base.jit import jit
from tierstore._base.raw import I32, I64, address_of, call_named, primitive, store_i32
from tierstore._base.sizes import ceil_div

CHECKSUM_BYTES = 4
RESIDUE = 0x2144DF1C
"""The checksum of any bytes that are followed by their own checksum."""

_function = ctypes.cast(ctypes.CDLL(zlib_ng.__file__).zng_crc32_z, ctypes.c_void_p)
llvmlite.binding.add_symbol("zng_crc32_z", _function.value)


@primitive(types.int64(types.int64, types.int64))
def crc32(builder: Any, address: Any, size: Any) -> Any:
    """Return the checksum of a range of bytes."""
    return builder.zext(call_named(builder, "zng_crc32_z", I32, [I32(0), address, size]), I64)


def block_checksums(data: NDArray[Any], block_bytes: int) -> NDArray[np.uint32]:
    """Return the checksum of each block of a contiguous array. The last block may be shorter."""
    checksums = np.empty(ceil_div(data.nbytes, block_bytes), np.uint32)
    _fill(address_of(checksums), address_of(data), data.nbytes, block_bytes)
    return checksums


@jit
def _fill(checksums: int, address: int, size: int, block_bytes: int) -> None:
    for start in range(0, size, block_bytes):
        store_i32(checksums, crc32(address + start, min(block_bytes, size - start)))
        checksums += CHECKSUM_BYTES
