"""The limit: a loop that loads every cache line of the same rows, and computes nothing.

It has all that could help: huge pages, no page table, no checks, no result to write, and software
prefetch with the best of several hints and distances. It must really load each line. A loop that
only prefetches can look twice as fast, because a CPU may drop prefetches that it has no room for.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numba

from benches.pooling.contest import Entry, in_parallel
from benches.pooling.weights import Copy, Weights
from benches.pooling.workloads import Batch
from tierstore._base.jit import jit
from tierstore._base.raw import I8, I64, pointer, prefetch, prefetch_to_l2, primitive
from tierstore._base.sizes import CACHE_LINE_BYTES

_HINTS = {"L1": prefetch, "L2": prefetch_to_l2}
# How many rows ahead a row's first line is asked for, and the rest.
_DISTANCES = ((12, 12), (32, 32), (32, 16))


def limit_entries(weights: Weights, threads: Sequence[int]) -> list[Entry]:
    """Return the loop at each thread count, hint and pair of distances."""
    return [
        Entry(
            "limit",
            f"{hint}, {distances[0]} and {distances[1]} rows ahead",
            count,
            _arguments,
            functools.partial(load_rows, weights.on_huge_pages, hint, distances, count),
            None,
        )
        for count, hint, distances in itertools.product(threads, _HINTS, _DISTANCES)
    ]


def load_rows(
    copy: Copy, hint: str, distances: tuple[int, int], threads: int, batch: tuple[Any, Any]
) -> int:
    """Load the rows of a batch, and return the sum of the bytes that were touched."""
    loop = _compile(copy.tables[0].shape[1], hint)
    shared = copy.memory, copy.starts, *batch, *distances, threads
    return sum(in_parallel(functools.partial(loop, *shared), range(threads)))


def _arguments(batch: Batch) -> tuple[Any, Any]:
    return batch.indices, batch.table_offsets


@functools.cache
def _compile(row_bytes: int, hint: str) -> Callable[..., int]:
    # One byte in each line. Rows that are not whole lines may reach into one more.
    straddles, request = row_bytes % CACHE_LINE_BYTES != 0, _HINTS[hint]

    def loop(memory, starts, indices, table_offsets, far, near, parts, part):
        total = 0
        for table in range(len(starts)):
            first, count = table_offsets[table], table_offsets[table + 1] - table_offsets[table]
            first, stop = first + count * part // parts, first + count * (part + 1) // parts
            base = numba.int64(memory.ctypes.data) + starts[table]
            for i in range(first - far, stop):
                if i + far < stop:
                    request(base + indices[numba.uint64(i + far)] * row_bytes)
                if first <= i + near < stop:
                    row = base + indices[numba.uint64(i + near)] * row_bytes
                    for byte in range(CACHE_LINE_BYTES, row_bytes, CACHE_LINE_BYTES):
                        request(row + byte)
                    if straddles:
                        request(row + row_bytes - 1)
                if i >= first:
                    row = base + indices[numba.uint64(i)] * row_bytes
                    for byte in range(0, row_bytes, CACHE_LINE_BYTES):
                        total += _load_byte(row + byte)
                    if straddles:
                        total += _load_byte(row + row_bytes - 1)
        return total

    loop.__qualname__ = f"load_rows_of_{row_bytes}_bytes_{hint}"  # its name in the disk cache
    return jit(loop)


@primitive(numba.int64(numba.int64))
def _load_byte(builder: Any, address: Any) -> Any:
    # Atomic, so that LLVM does not make a slow gather of these.
    return builder.zext(builder.load_atomic(pointer(builder, address, I8), "monotonic", 1), I64)
