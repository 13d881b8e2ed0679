"""CRC-32 as zlib computes it, for compiled code. Python's holds the GIL for blocks of 4 KiB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.raw import address_of
from tierstore._base.sizes import ceil_div
from tierstore._flash.calls import load_byte, load_word

_POLYNOMIAL, _ONES = 0xEDB88320, 0xFFFFFFFF


def _slicing_tables() -> NDArray[np.uint32]:
    """Row ``k`` has the remainder of each byte that is followed by ``k`` zero bytes."""
    remainders, tables = np.arange(256, dtype=np.uint32), []
    for _ in range(16):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(_POLYNOMIAL)
        tables.append(remainders)
    return np.array(tables)


_TABLES = _slicing_tables()


@inline
def crc32(address: int, size: int) -> int:
    """Return the checksum of a range of bytes, taking 16 at a step."""
    crc, end = np.int64(_ONES), address + size
    while end - address >= 16:
        first, second = load_word(address) ^ crc, load_word(address + 8)
        crc = np.int64(0)
        for byte in range(8):
            crc ^= np.int64(_TABLES[7 - byte, second >> 8 * byte & 0xFF])
        for byte in range(7, -1, -1):  # the bytes that wait for the previous step come last
            crc ^= np.int64(_TABLES[15 - byte, first >> 8 * byte & 0xFF])
        address += 16
    for at in range(address, end):
        crc = crc >> 8 ^ np.int64(_TABLES[0, (crc ^ load_byte(at)) & 0xFF])
    return crc ^ _ONES  # type: ignore[return-value]


def block_checksums(data: NDArray[Any], block_bytes: int) -> NDArray[np.uint32]:
    """Return the checksum of each block of a contiguous array. The last block may be shorter."""
    checksums = np.empty(ceil_div(data.nbytes, block_bytes), np.uint32)
    _fill(checksums, address_of(data), data.nbytes, block_bytes)
    return checksums


@jit
def _fill(checksums: NDArray[np.uint32], address: int, size: int, block_bytes: int) -> None:
    for block in range(len(checksums)):
        start = block * block_bytes
        checksums[block] = crc32(address + start, min(block_bytes, size - start))
