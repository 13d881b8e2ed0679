"""Measures a drive as a direct flash tier reads it, and a core's own time for lookups."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tierstore._base.files import explained
from tierstore._base.sizes import KIB, MIB
from tierstore._flash.measuring import measure_reads
from tierstore._store.store import Store
from tierstore._store.tier import Tier

STEPS_PER_DRIVE = 4
LEAST_FILE_BYTES = 16 * MIB

# Drives that offer smaller blocks take as long over them.
_BLOCK_BYTES = 4 * KIB
_REQUEST_READS, _DEEP_READS = 128, 2048
_DIM, _CACHED_ROWS, _BAG_IDS, _BAGS = 128, 256, 16, 128


@dataclass(frozen=True)
class MeasuredDrive:
    """The figures of a ``Flash`` tier, and the I/O engine that reached them."""

    engine: str
    latency_us: float
    reads_per_second: float
    block_bytes: int
    submit_us: float


def measure_drive(
    folder: str, size_bytes: int, threads: int, seconds: float, on_step: Callable[[], None]
) -> MeasuredDrive:
    """Measure the drive under `folder`, with a file of `size_bytes` that has no name there."""
    with explained(f"cannot measure {folder}"), tempfile.TemporaryFile(dir=folder) as file:
        # Random bytes, since a drive may compress or skip others.
        random = np.random.default_rng()
        for _ in range(size_bytes // MIB):
            file.write(random.bytes(MIB))
        file.flush()
        os.fsync(file.fileno())
        on_step()
        path = f"/proc/self/fd/{file.fileno()}"
        least = measure_reads(path, batch=1, seconds=0)
        block_bytes = max(least.block_bytes, _BLOCK_BYTES)

        def rate(batch: int) -> float:
            found = measure_reads(path, batch=batch, seconds=seconds, read_bytes=block_bytes)
            return found.reads_per_second

        latency_us = 1e6 / rate(1)
        on_step()
        submit_us = (1e6 * _REQUEST_READS / rate(_REQUEST_READS) - latency_us) / _REQUEST_READS
        on_step()
        with ThreadPoolExecutor(threads) as pool:
            deep = min(_DEEP_READS, size_bytes // (2 * block_bytes))
            peak = sum(pool.map(rate, [deep] * threads))
        on_step()
    return MeasuredDrive(
        least.engine, round(latency_us, 1), round(peak), block_bytes, round(max(submit_us, 0), 2)
    )


def measure_core(seconds: float) -> tuple[float, float]:
    """Return the ns of a call, and of a lookup of 128 float32 that lie in the CPU cache."""
    tiers = [Tier("dram", "50%"), Tier("slower", emulated=True)]
    ids = np.random.default_rng(0).integers(_CACHED_ROWS, size=_BAGS * _BAG_IDS)
    rows = {"t": np.ones((_CACHED_ROWS, _DIM), np.float32)}
    with Store(rows, tiers, "static", interval_seconds=None, threads=1) as store:

        def median_ns(count: int) -> float:
            some, offsets = ids[:count], np.append(np.arange(0, count, _BAG_IDS), count)
            times: list[int] = []
            store.lookup_batch(some, offsets)
            end = time.perf_counter() + seconds / 2
            while not times or time.perf_counter() < end:
                start = time.perf_counter_ns()
                store.lookup_batch(some, offsets)
                times.append(time.perf_counter_ns() - start)
            return statistics.median(times)

        call_ns, full_ns = median_ns(1), median_ns(len(ids))
    return round(call_ns), round(max(full_ns - call_ns, 0) / len(ids), 1)
