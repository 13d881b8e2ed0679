"""Copies tables into a store a chunk at a time, and shows how far a long load is."""

import contextlib
import ctypes
import functools
import queue
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping

import numpy as np

from tierstore._base.errors import InvalidValueError, RefusedRowError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB, format_size
from tierstore._engine.engine import Engine
from tierstore._flash.tier import FileTier, Ints
from tierstore._memory.memory import TieredMemory
from tierstore._store.commands import CommandThread
from tierstore._store.sources import find_homes
from tierstore._store.table import Table
from tierstore._store.tier import Tier, is_file_tier

# Of float32 values: small enough for the steps of quantising to stay in the CPU's cache.
_CHUNK_BYTES = 2 * MIB
_FIRST_SHOWN_SECONDS, _SHOWN_SECONDS = 1.0, 0.2
_BATCH_BYTES, _BATCH_PAGES, _BATCHES_AHEAD = 4 * MIB, 1 << 14, 2
# A table, some of its ascending pages, where they have been read to, and what keeps them there.
_Read = tuple[int, Ints, Ints, object]


def open_file_tier(tables: Mapping[str, Table], tier: Tier, is_shared: bool) -> FileTier | None:
    """Find or make the files of a store's last tier, if it lies in any."""
    if not is_file_tier(tier):
        return None
    shapes = {name: table.shape for name, table in tables.items()}
    if tier.path is not None:
        return FileTier.in_folder(shapes, tier.path, direct=tier.direct, shared=is_shared)
    sources = {name: table._source if table.shape.rows else None for name, table in tables.items()}
    for name, source in sources.items():
        if source is not None and source.parts is None:
            raise InvalidValueError(
                f"tier {tier.name!r} is in place, so the rows of table {name!r} must be "
                f"contiguous and already stored as {shapes[name].dtype}; give the tier a path "
                "instead, or save the store and open that in place"
            )
    with contextlib.ExitStack() as files:
        homes = find_homes(sources, files)
        return FileTier.in_place(shapes, homes, direct=tier.direct, shared=is_shared)


def load_into_memory(
    memory: TieredMemory,
    tables: Mapping[str, Table],
    engine: Engine,
    check_open: Callable[[], None],
) -> None:
    """Copy every page into its first tier."""
    placement = np.split(engine.placement, engine.layout.page_offsets[1:-1])
    shapes = [table.shape for table in tables.values()]

    def load(table: int, start: int, packed: Packed) -> None:
        shift = shapes[table].page_shift
        page, end = start >> shift, (start + len(packed) - 1 >> shift) + 1
        memory.load(table, page, placement[table][page:end], packed)

    memory.make_room(engine.resident_pages)
    for_each_chunk("loading", tables, check_open, load)
    _trim_heap()


def load_over_file(
    memory: TieredMemory,
    tables: Mapping[str, Table],
    engine: Engine,
    file_tier: FileTier,
    check_open: Callable[[], None],
) -> None:
    """Write the tier's own file, if it has one, and read the pages that begin in memory."""
    if file_tier.layout.is_own:
        for_each_chunk("writing", tables, check_open, file_tier.load)
    total_bytes = int((engine.layout.page_bytes @ engine.resident_pages)[:-1].sum())
    _trim_heap()
    with (
        _progress("loading", total_bytes) as advance,
        contextlib.closing(_fill(memory, engine, file_tier)) as batches,
    ):
        for size_bytes in batches:
            check_open()
            advance(size_bytes)
    _trim_heap()


def _trim_heap() -> None:
    """Have glibc give back the tens of MiB that it would keep of a start's temporaries."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def for_each_chunk(
    verb: str,
    tables: Mapping[str, Table],
    check_open: Callable[[], None],
    work: Callable[[int, int, Packed], object] = lambda *_: None,
) -> None:
    """Read runs of whole pages, and call ``work(table's number, first row, rows)`` on each."""
    with _progress(verb, sum(table.shape.total_bytes for table in tables.values())) as advance:
        for index, (name, table) in enumerate(tables.items()):
            shape = table.shape
            step = max(_CHUNK_BYTES // (4 * shape.dim * shape.page_rows), 1) * shape.page_rows
            for start in range(0, shape.rows, step):
                stop = min(start + step, shape.rows)
                check_open()
                try:
                    work(index, start, table._read_rows(start, stop))
                except RefusedRowError as error:
                    raise InvalidValueError(f"table {name!r}: {error}") from None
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


def _fill(memory: TieredMemory, engine: Engine, file_tier: FileTier) -> Generator[int, None, None]:
    """Bring in the pages that the policy begins with in memory. Yields the bytes of each batch."""
    layout, tables = engine.layout, memory.page_tables
    memory.retrack(np.zeros(0, np.int64), lambda: None)
    batches = (
        (table, pages[first : first + step])
        for table, _, pages in tables.by_table(engine.pages_in_memory())
        for step in [int(np.clip(_BATCH_BYTES // layout.page_bytes[table], 1, _BATCH_PAGES))]
        for first in range(0, len(pages), step)
    )
    resident_pages = np.zeros_like(engine.resident_pages)
    with contextlib.closing(_read_ahead(batches, file_tier)) as read:
        for table, pages, addresses, _buffer in read:
            tiers = engine.tiers_of(pages := pages + tables.page_offsets[table])
            resident_pages[table] += np.bincount(tiers, minlength=layout.tier_count)
            memory.make_room(resident_pages)  # page faults can take as long as the reads
            memory.bring_in(pages, tiers, addresses)
            yield len(pages) * int(layout.page_bytes[table])
    file_tier.finish_loading()


def _read_ahead(
    batches: Iterator[tuple[int, Ints]], file_tier: FileTier
) -> Generator[_Read, None, None]:
    """Read some pages of one table after another, on a thread that is a few batches ahead."""
    thread, waiting = CommandThread("load"), 0
    done: queue.SimpleQueue[_Read | BaseException] = queue.SimpleQueue()

    def read(table: int, pages: Ints) -> None:
        try:
            done.put((table, pages, *file_tier.read_first_pages(table, pages)))
        except BaseException as error:
            done.put(error)

    def take() -> _Read:
        if isinstance(outcome := done.get(), tuple):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # its traceback has this frame, and would keep the whole load alive

    try:
        for batch in batches:
            thread.post(functools.partial(read, *batch))
            if waiting == _BATCHES_AHEAD:
                yield take()
            else:
                waiting += 1
        for _ in range(waiting):
            yield take()
    finally:
        thread.stop()
        thread.join()
        while not done.empty():  # a later error's traceback has the queue, likewise
            done.get()
