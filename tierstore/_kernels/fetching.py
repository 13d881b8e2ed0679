"""Brings entries and rows into the CPU cache ahead of their being added, across bag boundaries.

Pooling is as fast as the cache and TLB misses that it keeps in flight. CPUs disagree on how to keep
the most, so there are two fetchers: `steady.py` and `bursts.py`. All their distances were measured.
Every request is for the L2 cache, by which Zen 4 gains half, and Zen 3 and Skylake lose nothing.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from tierstore._base.jit import inline
from tierstore._base.raw import load_i64, prefetch_to_l2, primitive, stack_words
from tierstore._base.sizes import CACHE_LINE_BYTES, KIB
from tierstore._kernels.locating import BLOCK_IDS, Locator, guess_entries, locate_block

ENTRIES_AHEAD = 80
# Wider rows are asked for later, or the L2 cache would not keep them until they are added.
_MOST_BYTES_AHEAD = 32 * KIB
# Of a first row, which nothing else overlaps, the hardware prefetcher fetches the rest.
_MOST_REQUESTED_BYTES = 1024

_new_block = stack_words(BLOCK_IDS)


class Fetcher(NamedTuple):
    """Fills a *queue* on the stack with the addresses of coming rows, one to a *slot*.

    An id that has no row gets the queue's own address, which unlike 0 costs nothing to prefetch.
    """

    step_ids: int
    """The rows that are added between two calls of `advance`."""
    rest_ids: int
    """How far ahead the loop asks for all but the first line of a row."""
    new_queue: Any
    begin: Any
    """``(locator, queue, position)``. Returns the number of ids found out of range."""
    advance: Any
    """``(locator, queue, position, slot)``, with the slot after the last one used, or at first the
    queue. Returns the number of ids found out of range, and the slot of `position`."""
    request_ahead: Any
    """``(slot)``. Prefetches what is due when the row in that slot is added."""


@inline
def rest_ahead(rest_ids: int, row_bytes: int) -> int:
    """Return how many ids ahead the rest of a row of this size is asked for."""
    if row_bytes <= _MOST_BYTES_AHEAD // rest_ids:
        return rest_ids
    return max(_MOST_BYTES_AHEAD // row_bytes, 1)


@inline
def request_row(row: int, row_bytes: int) -> None:
    """Prefetch each cache line of a row."""
    line, stop = row & -CACHE_LINE_BYTES, row + min(row_bytes, _MOST_REQUESTED_BYTES)
    while line < stop:
        keep_rolled()
        prefetch_to_l2(line)
        line += CACHE_LINE_BYTES


@primitive(types.void())
def keep_rolled(builder: Any) -> None:
    """Emit no instruction, but keep LLVM from unrolling the loop, which only adds to its size."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@inline
def request_entries(locator: Locator, first: int, stop: int) -> None:
    """Prefetch the entries of the blocks between two positions, all at once."""
    addresses = _new_block()
    for position in range(first, min(stop, locator.stop) if locator.entries else 0, BLOCK_IDS):
        keep_rolled()
        guess_entries(locator, position, addresses)
        for lane in range(BLOCK_IDS):
            prefetch_to_l2(load_i64(addresses + 8 * lane))


@inline
def locate_all(locator: Locator, first: int, addresses: int) -> None:
    """Write out the address of each id from `first` on, in whole blocks, and fetch no row."""
    request_entries(locator, first, first + ENTRIES_AHEAD)
    for position in range(first, locator.stop, BLOCK_IDS):
        request_entries(locator, position + ENTRIES_AHEAD, position + ENTRIES_AHEAD + 1)
        locate_block(locator, position, addresses + 8 * (position - first))
