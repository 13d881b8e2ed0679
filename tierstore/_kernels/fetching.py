"""Brings rows into the CPU cache ahead of their being added.

Pooling is as fast as the cache and TLB misses that it keeps in flight. Two things hold that number
down: the CPU looks only some hundred instructions ahead, and it drops a prefetch that it has no
room for. So every row is asked for twice. All distances here count rows, and were measured.
"""

from tierstore._base.jit import inline
from tierstore._base.raw import load_i64, load_u8, prefetch
from tierstore._base.sizes import CACHE_LINE_BYTES

SLOT_BYTES = 8
"""Rows are named by *slots*: the addresses of consecutive words, each the address of a row."""
ROWS_AHEAD = 32
_BURST_ROWS = 16
MOST_AHEAD = ROWS_AHEAD + _BURST_ROWS
"""So many slots past the last must name memory that can be read, as long as a fetched row."""
MOST_FETCHED_BYTES = 1024
"""Of a longer row, the hardware prefetcher fetches the rest."""
_STEADY_FAR, _STEADY_NEAR = 16, 4


@inline
def request_row(row: int, row_bytes: int, is_aligned: bool) -> None:
    """Prefetch a row. Unless it `is_aligned` to cache lines, it may reach into one more."""
    fetched_bytes = min(row_bytes, MOST_FETCHED_BYTES)
    for line in range(0, fetched_bytes, CACHE_LINE_BYTES):
        prefetch(row + line)
    if not is_aligned:
        prefetch(row + fetched_bytes - 1)


@inline
def _await_row(row: int, row_bytes: int, is_aligned: bool) -> None:
    """Load from each line of a row. Unlike a prefetch, a load is never dropped."""
    fetched_bytes = min(row_bytes, MOST_FETCHED_BYTES)
    for line in range(0, fetched_bytes, CACHE_LINE_BYTES):
        load_u8(row + line)
    if not is_aligned:
        load_u8(row + fetched_bytes - 1)


@inline
def fetch_steadily(slot: int, row_bytes: int, is_aligned: bool) -> None:
    """Look ahead from one row of a loop that has few instructions for each cache line."""
    request_row(load_i64(slot + _STEADY_FAR * SLOT_BYTES), row_bytes, is_aligned)
    request_row(load_i64(slot + _STEADY_NEAR * SLOT_BYTES), row_bytes, is_aligned)


@inline
def fetch_in_bursts(slot: int, row_bytes: int, is_aligned: bool) -> None:
    """Look ahead from one row of a loop that decodes, and so would overlap few misses.

    Every so many rows, a short loop waits for the next ones together, and asks for later ones.
    """
    if slot % (_BURST_ROWS * SLOT_BYTES) == 0:
        for coming in range(slot, slot + _BURST_ROWS * SLOT_BYTES, SLOT_BYTES):
            request_row(load_i64(coming + ROWS_AHEAD * SLOT_BYTES), row_bytes, is_aligned)
            _await_row(load_i64(coming), row_bytes, is_aligned)
    request_row(load_i64(slot + ROWS_AHEAD * SLOT_BYTES), row_bytes, is_aligned)
