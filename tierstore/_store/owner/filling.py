"""Fills the faster tiers from a file in place. The disk reads ahead while pages are copied in."""

import contextlib
import functools
import queue
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore._flash.tier import FileTier, Ints
from tierstore._memory.memory import TieredMemory
from tierstore._store.commands import CommandThread

# Of a file. Enough that the few hot pages in it fill the disk's queue many times over.
_SEARCHED_BYTES = 256 * MIB
_BATCH_BYTES, _BATCHES_AHEAD = 8 * MIB, 2


class Batch(NamedTuple):
    """Some ascending pages of one table."""

    table: int
    pages: Ints
    """Numbered within the table."""
    addresses: Ints
    """Where each page has been read to."""
    buffer: object


def fill(
    memory: TieredMemory, placement: NDArray[np.uint8], file_tier: FileTier
) -> Generator[Batch, None, None]:
    """Bring in the pages that are not in the last tier, and yield each batch when it is done."""
    offsets = memory.page_tables.page_offsets
    tiers = np.split(placement, offsets[1:-1])
    batches = _batches(tiers, len(memory.arenas), file_tier)
    resident_pages = np.zeros((len(tiers), len(memory.arenas) + 1), np.int64)
    with contextlib.closing(_read_ahead(batches, file_tier)) as read:
        for batch in read:
            pages = batch.pages + offsets[batch.table]
            targets = placement[pages]
            resident_pages[batch.table] += np.bincount(targets, minlength=resident_pages.shape[1])
            memory.make_room(resident_pages)  # page faults can take as long as the reads
            memory.bring_in(pages, targets, batch.addresses)
            yield batch


def _batches(
    tiers: list[NDArray[np.uint8]], last: int, file_tier: FileTier
) -> Iterator[tuple[int, Ints]]:
    for table, shape in enumerate(file_tier.layout.shapes.values()):
        step = max(_SEARCHED_BYTES // shape.page_bytes, 1)
        most = max(_BATCH_BYTES // shape.page_bytes, 1)
        for first in range(0, shape.pages, step):
            found = first + np.flatnonzero(tiers[table][first : first + step] != last)
            yield from ((table, found[start:][:most]) for start in range(0, len(found), most))


def _read_ahead(
    batches: Iterator[tuple[int, Ints]], file_tier: FileTier
) -> Generator[Batch, None, None]:
    """Read some pages of one table after another, on a thread that is a few batches ahead."""
    thread, waiting = CommandThread("load"), 0
    done: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()

    def read(table: int, pages: Ints) -> None:
        try:
            done.put(Batch(table, pages, *file_tier.read_first_pages(table, pages)))
        except BaseException as error:
            done.put(error)

    def take() -> Batch:
        if isinstance(outcome := done.get(), Batch):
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
