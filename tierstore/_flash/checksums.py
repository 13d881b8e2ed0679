"""CRC-32 as zlib computes it, for compiled code. Python's holds the GIL for blocks of 4 KiB."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    I8,
    I64,
    address_of,
    call_named,
    copy_bytes,
    pointer,
    stack_words,
    store_word,
)
from tierstore._base.sizes import ceil_div
from tierstore._flash.calls import load_byte, load_word

_POLYNOMIAL, _ONES = 0xEDB88320, 0xFFFFFFFF
# x^(512 + 32) and x^(512 - 32) modulo the polynomial, reflected: they carry 16 bytes on by 64.
_FOLD_BYTES, _FOLD_FACTORS = 64, (0x154442BD4, 0x1C6E41596)
_new_folded = stack_words(_FOLD_BYTES // 8)


def _slicing_tables() -> NDArray[np.uint32]:
    """Row ``k`` has the remainder of each byte that is followed by ``k`` zero bytes."""
    remainders, tables = np.arange(256, dtype=np.uint32), []
    for _ in range(16):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(_POLYNOMIAL)
        tables.append(remainders)
    return np.array(tables)


_TABLES = _slicing_tables()


@intrinsic
def _fold(_: Any, folded: Any, following: Any) -> Any:
    """Replace 64 bytes by 64 that have the remainder of those and 64 `following` ones together.

    Returns False, and does nothing, on a CPU that has no carry-less multiplication.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if "+pclmul" not in context.codegen().magic_tuple()[2].split(","):
            return context.get_constant(types.boolean, False)
        lane = ir.VectorType(I64, 2)
        for index in range(_FOLD_BYTES // 16):
            ours, theirs = (builder.gep(pointer(builder, a, lane), [I64(index)]) for a in arguments)
            value, total = builder.load(ours, align=1), builder.load(theirs, align=1)
            for halves in (0x00, 0x11):
                factors = [value, lane(list(_FOLD_FACTORS)), I8(halves)]
                total = builder.xor(total, call_named(builder, "llvm.x86.pclmulqdq", lane, factors))
            builder.store(total, ours, align=1)
        return context.get_constant(types.boolean, True)

    return types.boolean(types.int64, types.int64), generate


@inline
def crc32(address: int, size: int) -> int:
    """Return the checksum of a range of bytes."""
    crc, end = np.int64(_ONES), address + size
    if size >= _FOLD_BYTES:
        folded = _new_folded()
        copy_bytes(folded, address, _FOLD_BYTES)
        store_word(folded, load_word(folded) ^ crc)
        address += _FOLD_BYTES
        while end - address >= _FOLD_BYTES and _fold(folded, address):
            address += _FOLD_BYTES
        crc = _by_tables(np.int64(0), folded, folded + _FOLD_BYTES)
    return _by_tables(crc, address, end) ^ _ONES  # type: ignore[no-any-return]


@inline
def _by_tables(crc: Any, address: int, end: int) -> Any:
    """Go on from the remainder `crc`, 16 bytes at a step."""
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
    return crc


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
