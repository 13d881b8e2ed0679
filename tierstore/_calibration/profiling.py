"""Measures this machine into a hardware profile.

A tier of memory is probed for its latency while other threads read whole rows of it at random,
ever harder. A drive, and a core's own times, are measured by timing the lookups of a real store.
"""

import contextlib
import dataclasses
import itertools
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.jit import jit
from tierstore._base.raw import load_i64, now_ns, store_i64
from tierstore._base.shapes import table_shape
from tierstore._base.sizes import CACHE_LINE_BYTES, GIB, KIB, MIB, format_size, round_up
from tierstore._memory import linux, topology
from tierstore._memory.backing import Backing
from tierstore._memory.probes import CHAIN_LOADS, compile_probes, probe_latency_ns
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier, open_backing
from tierstore.hardware import Curve, Flash, Profile

# Random reads of this many times the CPU cache miss it seven times in eight, or more.
_CACHE_MULTIPLE = 8
# Memory at its limit answers at least this much slower than when idle.
_SATURATED_RATIO = 1.5

# The shares of the peak bandwidth to aim at. They crowd where a curve bends.
LOAD_SHARES = 0.05, 0.2, 0.4, 0.6, 0.75, 0.9
STEPS_PER_TIER = len(LOAD_SHARES) + 2

_PROBE_LINES = 32 * CHAIN_LOADS
# Probes take a CPU from a reader. Spaced so, they cost that one a few percent.
_PROBE_GAP_SECONDS = 0.02

_DIM, ROW_BYTES, BURST_ROWS = 128, 512, 16
BURST_BYTES = BURST_ROWS * ROW_BYTES

_ROW_WORDS, _LINE_WORDS = ROW_BYTES // 8, CACHE_LINE_BYTES // 8
# Each thread has two cache lines of its own, since neighbouring lines are fetched together.
_STOP, _BURSTS, _SINK, _STATE_WORDS = 0, 1, 2, 16

STEPS_PER_DRIVE = 3
LEAST_FILE_BYTES = 16 * MIB

# Drives that offer smaller blocks take as long over them.
_BLOCK_BYTES = 4 * KIB
_BAG_IDS = 16
_REQUEST_READS, _DEEP_READS = 128, 2048
_CACHED_ROWS, _CACHED_LOOKUPS = 256, 2048
# A server is idle between requests, and a core and a drive both take time to wake.
_PAUSE_SECONDS = 0.002
# The paced calls get as long as a tier of memory does in all, since a tail needs many. They are
# still too few for a 99.9th percentile: one pause of the machine would set it.
_PACED_STEPS, _TAIL_PERCENTILES = 8, (90, 99)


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


@dataclass(frozen=True)
class MeasuredDrive:
    """The figures of a ``Flash`` tier, and the I/O engine that reached them."""

    engine: str
    latency_us: float
    reads_per_second: float
    block_bytes: int
    submit_us: float
    tail_us: tuple[float, ...]


@dataclass(frozen=True)
class Calibration:
    """A profile, every point that was measured for it, and reasons to doubt it."""

    profile: Profile
    measured: dict[str, MeasuredCurve]
    drives: dict[str, MeasuredDrive]
    warnings: list[str]


def calibrate(
    tiers: Sequence[Tier],
    folders: Mapping[str, str],
    *,
    name: str,
    size_bytes: int | None,
    seconds: float,
    threads: int | None,
    on_progress: Callable[[int, int], None],
) -> Calibration:
    """Measure the tiers of memory, then the drive under each folder. All are checked first."""
    check_float("--seconds", seconds, 0.01, 600)
    cpus = linux.allowed_cpus()
    threads = linux.default_thread_count() if threads is None else threads
    cpus = cpus[: check_int("--threads", threads, 1, len(cpus))]
    cache_bytes = topology.cpu_cache_bytes(cpus) or 0
    file_bytes = max(size_bytes or GIB, LEAST_FILE_BYTES)
    _check_folders(tiers, folders, file_bytes)
    steps = itertools.count(1)

    def on_step() -> None:
        on_progress(next(steps), len(tiers) * STEPS_PER_TIER + len(folders) * STEPS_PER_DRIVE)

    measured, curves, warnings = {}, [], []
    with contextlib.ExitStack() as stack:
        backings = {t: stack.enter_context(contextlib.closing(open_backing(t))) for t in tiers}
        sizes = {t: _choose_size(t, backings[t], size_bytes, cache_bytes) for t in tiers}
        for tier in tiers:
            with tier_memory(backings[tier], sizes[tier]) as words:
                measured[tier.name] = curve = measure_curve(words, cpus, seconds, on_step)
            doubts = _doubts(tier.name, curve, sizes[tier], cache_bytes)
            method = f"Measured by tierstore calibrate on {format_size(sizes[tier])} of {tier!r}."
            points = [
                (round(p.bytes_per_second / 1e9, 4), round(p.latency_ns, 1)) for p in curve.points
            ]
            curves.append(Curve.from_points(tier.name, points, source=" ".join([method, *doubts])))
            warnings += doubts
    drives = {}
    for tier_name, folder in folders.items():
        drives[tier_name] = drive = measure_drive(folder, file_bytes, len(cpus), seconds, on_step)
        figures = dataclasses.asdict(drive)
        method = (
            f"Measured by tierstore calibrate on {format_size(file_bytes)} in {folder}, through "
            f"{figures.pop('engine')}."
        )
        curves.append(Flash(name=tier_name, source=method, **figures))
    if len(curves) == 1:
        warnings.append(
            "Only one tier was measured; a replay needs a curve for each of its tiers. "
            "--tier flash=FOLDER measures a drive."
        )
    call_ns, lookup_ns = measure_core(seconds)
    profile = Profile(
        name=name,
        tiers=curves,
        cores=topology.core_count(cpus),
        lines_in_flight=max(round(measured[tiers[0].name].lines_in_flight, 1), 1),
        cpu_cache_bytes=cache_bytes,
        call_ns=call_ns,
        lookup_ns=lookup_ns,
        source=f"Measured by tierstore calibrate, with {len(cpus)} reading threads.",
    )
    return Calibration(profile, measured, drives, warnings)


def _check_folders(tiers: Sequence[Tier], folders: Mapping[str, str], file_bytes: int) -> None:
    for name, folder in folders.items():
        if any(tier.name == name for tier in tiers):
            raise InvalidValueError(f"two tiers are named {name!r}")
        if (free_bytes := shutil.disk_usage(folder).free) < file_bytes:
            raise CapacityError(
                f"{folder} has {format_size(free_bytes)} free and the measurement writes "
                f"{format_size(file_bytes)}: lower --size"
            )


def _choose_size(tier: Tier, backing: Backing, asked_bytes: int | None, cache_bytes: int) -> int:
    available_bytes = backing.available_bytes()
    if asked_bytes == 0:
        raise InvalidValueError("--size must be more than 0")
    size_bytes = asked_bytes or max(GIB, _CACHE_MULTIPLE * cache_bytes)
    if asked_bytes is None and available_bytes:
        size_bytes = min(size_bytes, available_bytes // 2)
    size_bytes = round_up(size_bytes, backing.alignment_bytes)
    if available_bytes is not None and size_bytes > available_bytes:
        raise CapacityError(
            f"tier {tier.name!r} has {format_size(available_bytes)} available and the measurement "
            f"reads {format_size(size_bytes)}: lower --size"
        )
    return size_bytes


def _doubts(name: str, curve: MeasuredCurve, size_bytes: int, cache_bytes: int) -> list[str]:
    doubts = []
    if curve.points[-1].latency_ns < _SATURATED_RATIO * curve.points[0].latency_ns:
        doubts.append(
            f"The threads did not saturate {name}: its last point is their limit, "
            "and the memory may carry more."
        )
    if size_bytes < _CACHE_MULTIPLE * cache_bytes:
        doubts.append(
            f"The {format_size(size_bytes)} read of {name} is small beside the CPU cache of "
            f"{format_size(cache_bytes)}, so its bandwidth is overstated."
        )
    return doubts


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

    def measure(readers: Sequence[int], interval_ns: int) -> Point:
        point = _measure_point(words, readers, interval_ns, seconds)
        on_step()
        return point

    peak, one_thread = measure(cpus, 0), measure(cpus[:1], 0)
    peak_interval_ns = 1e9 * BURST_BYTES * len(cpus) / max(peak.bytes_per_second, 1)
    paced = [measure(cpus, round(peak_interval_ns / share)) for share in LOAD_SHARES]
    return MeasuredCurve((*paced, peak), one_thread)


def _measure_point(
    words: NDArray[np.int64], cpus: Sequence[int], interval_ns: int, seconds: float
) -> Point:
    rng = np.random.default_rng()
    latencies_ns: list[float] = []
    rates: list[float] = []
    with read_traffic(words, cpus, interval_ns) as bytes_read:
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
    words: NDArray[np.int64], cpus: Sequence[int], interval_ns: int
) -> Iterator[Callable[[], int]]:
    """Read `words` from each of `cpus`, a burst in each interval. Yields a count of bytes read."""
    states = np.zeros((len(cpus), _STATE_WORDS), np.int64)

    def work(index: int) -> None:
        linux.pin_current_thread(cpus[index])
        _read_rows(words, states[index], interval_ns, time.monotonic_ns() ^ index << 40)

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


@jit
def _read_rows(
    words: NDArray[np.int64], state: NDArray[np.int64], interval_ns: int, random: int
) -> None:
    rows, address = len(words) // _ROW_WORDS, np.int64(state.ctypes.data)
    total = bursts = due_ns = 0
    while load_i64(address + 8 * _STOP) == 0:
        if interval_ns:
            if now_ns() < due_ns:
                continue
            due_ns = now_ns() + interval_ns
        for _ in range(BURST_ROWS):
            random ^= random << 13  # xorshift
            random ^= random >> 7 & (1 << 57) - 1
            random ^= random << 17
            first = ((random & 0x7FFFFFFF) * rows >> 31) * _ROW_WORDS
            for line in range(ROW_BYTES // CACHE_LINE_BYTES):
                total += words[np.uint64(first + line * _LINE_WORDS)]
        bursts += 1
        store_i64(address + 8 * _BURSTS, bursts)
    state[_SINK] = total  # or the compiler would drop the reads


def measure_drive(
    folder: str, size_bytes: int, threads: int, seconds: float, on_step: Callable[[], None]
) -> MeasuredDrive:
    """Measure a direct flash tier of `size_bytes`, whose file has no name in `folder`."""
    random, shape = np.random.default_rng(), table_shape(size_bytes // ROW_BYTES, _DIM, "fp32", 1)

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
