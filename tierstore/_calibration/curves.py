"""Measures a tier's latency while other threads read whole rows of it at random, ever harder."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.raw import load_i64, store_i64
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.probes import CHAIN_LOADS, compile_probes, probe_latency_ns

# The shares of the peak bandwidth to aim at. They crowd where a curve bends.
LOAD_SHARES = 0.05, 0.2, 0.4, 0.6, 0.75, 0.9
STEPS_PER_TIER = len(LOAD_SHARES) + 2

_PROBE_LINES = 32 * CHAIN_LOADS
# Probes take a CPU from a reader. Spaced so, they cost that one a few percent.
_PROBE_GAP_SECONDS = 0.02

ROW_BYTES = 512  # 128 float32
BURST_ROWS = 16
BURST_BYTES = BURST_ROWS * ROW_BYTES

_ROW_WORDS, _LINE_WORDS = ROW_BYTES // 8, CACHE_LINE_BYTES // 8
# Each thread has two cache lines of its own, since neighbouring lines are fetched together.
_STOP, _BURSTS, _SINK, _STATE_WORDS = 0, 1, 2, 16


@dataclass(frozen=True)
class Point:
    """A latency, and the read traffic that it was measured under."""

    bytes_per_second: float
    latency_ns: float


@dataclass(frozen=True)
class MeasuredCurve:
    """A tier's points, lightest load first, and the point that one thread alone reaches."""

    points: tuple[Point, ...]
    one_thread: Point

    @property
    def lines_in_flight(self) -> float:
        """The cache lines that one core keeps in flight, by Little's law."""
        point = self.one_thread
        return point.bytes_per_second / CACHE_LINE_BYTES * point.latency_ns * 1e-9


@contextlib.contextmanager
def tier_memory(backing: Backing, size_bytes: int) -> Iterator[NDArray[np.int64]]:
    """Yield memory of a tier, taken as a store takes it. A device is not written to."""
    reservation = linux.reserve(size_bytes, alignment_bytes=backing.alignment_bytes)
    with contextlib.closing(reservation):
        backing.attach(reservation.address, size_bytes)
        backing.commit(reservation.address, size_bytes)
        words = reservation.array(np.int64)
        if backing.is_system_memory:
            # Unwritten pages are all one page of zeros, and a hypervisor may merge equal ones.
            firsts = words[:: linux.PAGE_BYTES // words.itemsize]
            firsts[:] = np.arange(1, len(firsts) + 1)
        yield words


def measure_curve(
    words: NDArray[np.int64], cpus: Sequence[int], seconds: float, on_step: Callable[[], None]
) -> MeasuredCurve:
    """Measure for `seconds` at each load, with a reader on each of `cpus`."""
    compile_probes()
    compile_traffic()

    def measure(readers: Sequence[int], pause_steps: int) -> Point:
        point = _measure_point(words, readers, pause_steps, seconds)
        on_step()
        return point

    peak, one_thread = measure(cpus, 0), measure(cpus[:1], 0)
    # A reader's burst takes longer near saturation, so its pause is set from the two ends.
    alone_seconds = BURST_BYTES / max(one_thread.bytes_per_second, 1)
    crowded_seconds = BURST_BYTES * len(cpus) / max(peak.bytes_per_second, 1)
    busy_seconds, step_seconds = min(alone_seconds, crowded_seconds), pause_step_seconds()
    pauses = [round((crowded_seconds / s - busy_seconds) / step_seconds) for s in LOAD_SHARES]
    return MeasuredCurve((*(measure(cpus, pause) for pause in pauses), peak), one_thread)


def _measure_point(
    words: NDArray[np.int64], cpus: Sequence[int], pause_steps: int, seconds: float
) -> Point:
    rng = np.random.default_rng()
    latencies_ns: list[float] = []
    rates: list[float] = []
    with read_traffic(words, cpus, pause_steps) as bytes_read:
        end = time.perf_counter() + seconds
        while not rates or time.perf_counter() < end:
            start, start_bytes = time.perf_counter(), bytes_read()
            time.sleep(_PROBE_GAP_SECONDS)
            rates.append((bytes_read() - start_bytes) / (time.perf_counter() - start))
            addresses = words.ctypes.data + rng.integers(words.nbytes, size=_PROBE_LINES)
            latencies_ns.append(probe_latency_ns(addresses))
    return Point(statistics.median(rates), statistics.median(latencies_ns))


@contextlib.contextmanager
def read_traffic(
    words: NDArray[np.int64], cpus: Sequence[int], pause_steps: int
) -> Iterator[Callable[[], int]]:
    """Read `words` from each of `cpus`, pausing after each burst. Yields a count of bytes read."""
    states = np.zeros((len(cpus), _STATE_WORDS), np.int64)

    def work(index: int) -> None:
        linux.pin_current_thread(cpus[index])
        _read_rows(words, states[index], pause_steps, time.monotonic_ns() ^ index << 40)

    with contextlib.ExitStack() as stack:
        try:
            for index in range(len(cpus)):
                thread = threading.Thread(target=work, args=(index,), daemon=True)
                thread.start()
                stack.callback(thread.join)
            yield lambda: int(states[:, _BURSTS].sum()) * BURST_BYTES
        finally:
            states[:, _STOP] = 1


def compile_traffic() -> None:
    """Compile the readers, so that no measurement includes it."""
    _read_rows(np.zeros(_ROW_WORDS, np.int64), np.ones(_STATE_WORDS, np.int64), 0, 1)


def pause_step_seconds() -> float:
    """Return how long one step of a pause takes on this CPU."""
    steps, best = 1 << 20, np.inf
    for _ in range(5):
        start = time.perf_counter()
        _pause(1, steps)
        best = min(best, time.perf_counter() - start)
    return best / steps


@inline
def _next_random(value: int) -> int:
    value ^= value << 13
    value ^= value >> 7 & (1 << 57) - 1
    return value ^ value << 17


@jit
def _pause(value: int, steps: int) -> int:
    for _ in range(steps):
        value = _next_random(value)
    return value


@jit
def _read_rows(
    words: NDArray[np.int64], state: NDArray[np.int64], pause_steps: int, random: int
) -> None:
    rows, address = len(words) // _ROW_WORDS, np.int64(state.ctypes.data)
    total = bursts = 0
    while load_i64(address + 8 * _STOP) == 0:
        for _ in range(BURST_ROWS):
            random = _next_random(random)
            first = ((random & 0x7FFFFFFF) * rows >> 31) * _ROW_WORDS
            for line in range(ROW_BYTES // CACHE_LINE_BYTES):
                total += words[np.uint64(first + line * _LINE_WORDS)]
        random = _pause(random, pause_steps)
        bursts += 1
        store_i64(address + 8 * _BURSTS, bursts)
    state[_SINK] = total  # or the compiler would drop the reads
