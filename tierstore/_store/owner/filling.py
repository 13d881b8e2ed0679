"""Fills the memory tiers from a file tier. The disk reads ahead while pages are copied in."""

import contextlib
import functools
import queue
from collections.abc import Generator, Iterator

import numpy as np

from tierstore._base.sizes import MIB
from tierstore._engine.engine import Engine
from tierstore._flash.tier import FileTier, Ints
from tierstore._memory.memory import TieredMemory
from tierstore._store.commands import CommandThread

_BATCH_BYTES, _BATCH_PAGES, _BATCHES_AHEAD = 4 * MIB, 1 << 14, 2
# A table, some of its ascending pages, where they have been read to, and what keeps them there.
_Read = tuple[int, Ints, Ints, object]


def fill(memory: TieredMemory, engine: Engine, file_tier: FileTier) -> Generator[int, None, None]:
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
