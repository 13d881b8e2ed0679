"""Times random reads of a file, through the loop that a direct tier uses."""

import contextlib
import os
import time
from typing import NamedTuple

import numpy as np

from tierstore._base.errors import InvalidValueError
from tierstore._base.files import explained, open_without_waiting
from tierstore._base.raw import address_of
from tierstore._flash.ledger import Ledger, Span
from tierstore._flash.queues import DEPTH
from tierstore._flash.reader import File, FileReader, make_wants
from tierstore._flash.stamps import stamp_of

# A call of fewer reads than this would spend a good part of its time draining its queue.
_MOST_READS_A_CALL = 64 * DEPTH


class ReadRate(NamedTuple):
    """What `measure_reads` found."""

    engine: str
    block_bytes: int
    """The least that the device reads."""
    reads_per_second: float
    latency_ns: float
    """The mean time of one read, from submission to completion."""


def measure_reads(path: str, *, batch: int, seconds: float, read_bytes: int = 0) -> ReadRate:
    """Read `batch` distinct random blocks at a time, past the page cache, for about `seconds`.

    A batch of 1 gives the idle latency; one of thousands keeps `DEPTH` reads in flight, and gives
    the device's rate. The file must be written, not sparse, or the disk is never asked.
    """
    with explained(f"cannot open {path}"), open_without_waiting(path) as file:
        status = os.fstat(file.fileno())
        spans = [Span(label="the file", file=0, offset=0, size=status.st_size)]
        ledger = Ledger.private(1, spans)
        ledger.stamps[0] = stamp_of(status)
        reader = FileReader([File(path, file.fileno())], spans, ledger, direct=True)
    with contextlib.closing(reader):
        size, batch = read_bytes or reader.alignment, min(batch, _MOST_READS_A_CALL)
        if status.st_size < 2 * size * batch:
            raise InvalidValueError(f"{path} is too small for {batch} distinct reads of {size} B")
        rng, target = np.random.default_rng(), np.zeros(size, np.uint8)
        deadline, counters = time.monotonic() + seconds, ledger.counters[0]
        while not counters["reads"] or time.monotonic() < deadline:
            # Every other block, so that no two are merged.
            blocks = np.sort(rng.choice(status.st_size // (2 * size), batch, replace=False))
            reader.fetch(make_wants(0, blocks * 2 * size, size, address_of(target)))
        reads, wait_ns, latency_ns = (int(counters[n]) for n in ("reads", "wait_ns", "latency_ns"))
        assert reader.engine is not None
        return ReadRate(reader.engine, reader.alignment, 1e9 * reads / wait_ns, latency_ns / reads)
