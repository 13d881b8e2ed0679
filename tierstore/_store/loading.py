"""Copies tables into a store's memory a chunk at a time, and shows how far a long load is."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.sizes import MIB, format_size
from tierstore._memory.memory import TieredMemory
from tierstore._store.table import RefusedRowError, Table
from tierstore._store.tier import Tier

# Of float32 values: small enough for the steps of quantising to stay in the CPU's cache.
_CHUNK_BYTES = 2 * MIB
_FIRST_SHOWN_SECONDS, _SHOWN_SECONDS = 1.0, 0.2


def load_tables(
    memory: TieredMemory,
    tables: Mapping[str, Table],
    tiers: Sequence[Tier],
    placement: NDArray[np.uint8],
    check_open: Callable[[], None],
) -> None:
    """Copy every page that does not stay in place into its first tier."""
    in_place, page_offsets = tiers[-1].in_place, memory.page_tables.page_offsets

    def load(index: int, table: Table, start: int, stop: int) -> None:
        check_open()
        page, end = start >> table.shape.page_shift, (stop - 1 >> table.shape.page_shift) + 1
        chunk = placement[page_offsets[index] :][page:end]
        if not in_place or chunk.min() < len(tiers) - 1:
            rows = table._source[start:stop] if in_place else table.packed_rows(start, stop)  # type: ignore[index]
            memory.load(index, page, chunk, rows)

    for_each_chunk("loading", tables, load)


def for_each_chunk(
    verb: str, tables: Mapping[str, Table], work: Callable[[int, Table, int, int], object]
) -> None:
    """Call ``work(table's number, table, first row, end row)`` on runs of whole pages."""
    with _progress(verb, sum(table.shape.total_bytes for table in tables.values())) as advance:
        for index, (name, table) in enumerate(tables.items()):
            shape = table.shape
            step = max(_CHUNK_BYTES // (4 * shape.dim * shape.page_rows), 1) * shape.page_rows
            for start in range(0, shape.rows, step):
                stop = min(start + step, shape.rows)
                try:
                    work(index, table, start, stop)
                except RefusedRowError as error:
                    raise InvalidValueError(f"table {name!r}: {error}") from None
                table._forget_rows(start, stop)
                advance((stop - start) * shape.row_bytes)


@contextlib.contextmanager
def _progress(verb: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes done. A terminal sees a line until the end."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    done_bytes, due_at, line = 0, time.monotonic() + _FIRST_SHOWN_SECONDS, ""

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes, due_at, line
        done_bytes += size_bytes
        if is_terminal and (now := time.monotonic()) >= due_at:
            due_at = now + _SHOWN_SECONDS
            line = f"tierstore: {verb} {format_size(total_bytes)}, {done_bytes / total_bytes:.0%}"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
