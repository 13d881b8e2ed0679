"""Measures a drive, and a core's own times, by timing the lookups of a real store."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.shapes import table_shape
from tierstore._base.sizes import KIB, MIB
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier

STEPS_PER_DRIVE = 3
LEAST_FILE_BYTES = 16 * MIB

# Drives that offer smaller blocks take as long over them.
_BLOCK_BYTES = 4 * KIB
_DIM, _ROW_BYTES, _BAG_IDS = 128, 512, 16
_REQUEST_READS, _DEEP_READS = 128, 2048
_CACHED_ROWS, _CACHED_LOOKUPS = 256, 2048
# A server is idle between requests, and a core and a drive both take time to wake.
_PAUSE_SECONDS = 0.002
# The paced calls get as long as a tier of memory does in all, since a tail needs many. They are
# still too few for a 99.9th percentile: one pause of the machine would set it.
_PACED_STEPS, _TAIL_PERCENTILES = 8, (90, 99)


@dataclass(frozen=True)
class MeasuredDrive:
    """The figures of a ``Flash`` tier, and the I/O engine that reached them."""

    engine: str
    latency_us: float
    reads_per_second: float
    block_bytes: int
    submit_us: float
    tail_us: tuple[float, ...]


def measure_drive(
    folder: str, size_bytes: int, threads: int, seconds: float, on_step: Callable[[], None]
) -> MeasuredDrive:
    """Measure a direct flash tier of `size_bytes`, whose file has no name in `folder`."""
    random, shape = np.random.default_rng(), table_shape(size_bytes // _ROW_BYTES, _DIM, "fp32", 1)

    def random_rows(start: int, stop: int) -> NDArray[np.uint8]:  # a drive may compress others
        return random.random((stop - start, _DIM), np.float32).view(np.uint8)

    table = Table._from_reader(shape, random_rows, mode="sum", padding_idx=None)
    tiers = [Tier("dram", 0), Tier("flash", path=folder)]
    # No row is read twice, so none is found among those read lately.
    ids = random.permutation(shape.rows)
    paced, deep = ids[: len(ids) // 2], np.array_split(ids[len(ids) // 2 :], threads)
    with Store({"t": table}, tiers, "static", interval_seconds=None, threads=1) as store:
        on_step()
        times_ns = _times_ns(store, paced, _REQUEST_READS, _PACED_STEPS * seconds, _PAUSE_SECONDS)
        one_ns, many_ns = np.median(times_ns, axis=1).tolist()
        tail_ns = np.percentile(times_ns[1], _TAIL_PERCENTILES) - many_ns
        submit_ns = max(many_ns - one_ns, 1) / (_REQUEST_READS - 1)
        on_step()
        start = time.perf_counter()

        def read_deeply(share: NDArray[np.int64]) -> int:
            done = 0
            while done < len(share) and (not done or time.perf_counter() < start + seconds):
                store.lookup("t", (some := share[done : done + _DEEP_READS]), [0])
                done += len(some)
            return done

        with ThreadPoolExecutor(threads) as pool:
            peak = sum(pool.map(read_deeply, deep)) / (time.perf_counter() - start)
        on_step()
        stats = store.stats().tiers["flash"]
    assert stats.io_engine and stats.bytes_read and stats.reads
    return MeasuredDrive(
        engine=stats.io_engine,
        latency_us=round(one_ns / 1000, 1),
        reads_per_second=round(max(peak, 1e9 / submit_ns)),
        block_bytes=max(1 << (stats.bytes_read // stats.reads).bit_length() - 1, _BLOCK_BYTES),
        submit_us=round(submit_ns / 1000, 2),
        tail_us=tuple(np.round(tail_ns / 1000).tolist()),
    )


def measure_core(seconds: float) -> tuple[float, float]:
    """Return the ns of a call, and of a lookup of 128 float32 that lie in the CPU cache."""
    tiers = [Tier("dram", "50%"), Tier("slower", emulated=True)]
    ids = np.random.default_rng(0).integers(_CACHED_ROWS, size=256 * _CACHED_LOOKUPS)
    rows = {"t": np.ones((_CACHED_ROWS, _DIM), np.float32)}
    with Store(rows, tiers, "static", interval_seconds=None, threads=1) as store:
        times_ns = _times_ns(store, ids, _CACHED_LOOKUPS, seconds, 0)
    call_ns, many_ns = np.median(times_ns, axis=1).tolist()
    return round(call_ns), round(max(many_ns - call_ns, 0) / _CACHED_LOOKUPS, 1)


def _times_ns(
    store: Store, ids: NDArray[np.int64], many: int, seconds: float, pause_seconds: float
) -> tuple[list[int], list[int]]:
    """Time calls of one id and of `many` in turns, until the time or the ids run out."""
    offsets = {1: np.arange(2), many: np.arange(0, many + 1, _BAG_IDS)}
    times: dict[int, list[int]] = {1: [], many: []}
    store.lookup_batch(ids[-1:], offsets[1])
    end = time.perf_counter() + seconds
    for first in range(0, len(ids) - many - 1, many + 1):
        for some in (ids[first : first + 1], ids[first + 1 : first + 1 + many]):
            if pause_seconds:
                time.sleep(pause_seconds)
            start = time.perf_counter_ns()
            store.lookup_batch(some, offsets[len(some)])
            times[len(some)].append(time.perf_counter_ns() - start)
        if time.perf_counter() > end:
            break
    return times[1], times[many]
