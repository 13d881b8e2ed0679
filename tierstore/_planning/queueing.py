"""Requests: when they come, how busy they keep the machine, and how long they take.

Each core runs one worker, which takes the next request in line and keeps it to the end. The
worker first asks the drive for all the blocks that the request needs, and then pools. A request
of several calls waits for the drive again in each call that reads it.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div
from tierstore._planning.settings import Settings
from tierstore.hardware import Flash, Profile
from tierstore.traces import Trace

Floats = NDArray[np.float64]

DEFAULT_REQUEST_SAMPLES = 128

ARRIVALS = 1 << 14
"""The requests in a simulation of the queues: enough for a steady 99th percentile."""

# Recorded arrivals are taken in runs, so that their bursts survive.
_RUN = 1 << 10
# Each policy pays for every picked lookup, so large requests are picked less often.
_PICKED_LOOKUPS, _LEAST_PICKS, _MOST_PICKS = 1 << 20, 256, 4096

# An arrival takes its work from among this many neighbouring picks. That keeps the phases of a
# trace, and does not repeat one slow pick many times in a row.
_NEIGHBOURS = 64
# Moves that would fill a drive slow its requests down by this much at most, not for ever.
_LEAST_FREE_SHARE = 0.05
_BISECTIONS = 24


@dataclass(frozen=True, eq=False)
class Load:
    """Requests after the warm-up. It is small, whatever the length of the trace.

    Attributes
    ----------
    samples_per_second
        None if it was neither given nor recorded.
    request_samples
        The mean size of a request.
    request_calls
        How many calls of the store it makes on average, one after another.
    gaps_seconds
        `ARRIVALS` times between one request and the next, or None if there is no load.
    picked_starts, picked_samples
        The first sample and the size of some requests, picked at random and in order. Their ids
        stand for those of all requests.
    """

    samples_per_second: float | None
    request_samples: float
    request_calls: float
    gaps_seconds: Floats | None
    picked_starts: NDArray[np.int64]
    picked_samples: NDArray[np.int64]

    @classmethod
    def of(cls, trace: Trace, settings: Settings, warmup_samples: int) -> Self:
        """Return the recorded load, with the rate and the size that `settings` give instead."""
        random, clock = np.random.default_rng(settings.seed), SampleClock(trace)
        rate = settings.samples_per_second or clock.samples_per_second
        requests, gaps = trace.requests(), None
        if requests is None or settings.request_samples is not None:
            size = settings.request_samples or DEFAULT_REQUEST_SAMPLES
            count = ceil_div(trace.samples - warmup_samples, size)
            starts = warmup_samples + size * _pick(count, size, trace, random)
            sizes, mean = np.full(len(starts), size), float(size)
        else:
            ends = np.cumsum(requests.samples)
            counted = np.flatnonzero((ends > warmup_samples) & (requests.samples > 0))
            mean = float(requests.samples[counted].mean())
            picked = counted[_pick(len(counted), mean, trace, random)]
            sizes = requests.samples[picked]
            starts = np.maximum(ends[picked] - sizes, warmup_samples)
            if rate and clock.samples_per_second and len(counted) > 1:
                gaps = _runs(np.diff(requests.seconds[counted])) * clock.samples_per_second / rate
        if rate and gaps is None:
            gaps = random.exponential(size=ARRIVALS)
            gaps *= mean / rate / gaps.mean()
        return cls(rate and float(rate), mean, trace._request_calls, gaps, starts, sizes)


class SampleClock:
    """When each sample of a trace came. `samples_per_second` is None if the trace does not say."""

    def __init__(self, trace: Trace) -> None:
        self.samples_per_second: float | None = None
        requests = trace.requests()
        if requests is not None and len(requests.seconds) > 1:
            seconds = requests.seconds - requests.seconds[0]
            if seconds[-1] > 0:
                # The last request lasts as long as the others do on average.
                self._seconds = np.append(seconds, seconds[-1] * len(seconds) / (len(seconds) - 1))
                self._samples = np.append(0.0, np.cumsum(requests.samples))
                self.samples_per_second = trace.samples / float(self._seconds[-1])

    def seconds(self, start: int, stop: int, load: Load) -> float | None:
        """Return how long the samples from `start` to `stop` take to come, under `load`."""
        if load.samples_per_second is None:
            return None
        if self.samples_per_second is None:
            return (stop - start) / load.samples_per_second
        first, last = np.interp([start, stop], self._samples, self._seconds)
        return float(last - first) * self.samples_per_second / load.samples_per_second


def _pick(
    count: int, request_samples: float, trace: Trace, random: np.random.Generator
) -> NDArray[np.int64]:
    affordable = int(_PICKED_LOOKUPS / (request_samples * trace.lookups / trace.samples))
    picks = min(max(affordable, _LEAST_PICKS), _MOST_PICKS, count)
    return np.sort(random.choice(count, picks, replace=False))


def _runs(gaps: Floats) -> Floats:
    """Return `ARRIVALS` of the gaps: all of them again and again, or evenly spread runs."""
    if len(gaps) <= ARRIVALS:
        return np.resize(np.append(gaps, gaps.mean()), ARRIVALS)  # one more, between repeats
    firsts = np.linspace(0, len(gaps) - _RUN, ARRIVALS // _RUN).astype(np.int64)
    return gaps[(firsts[:, None] + np.arange(_RUN)).ravel()]


class Work(NamedTuple):
    """For each of some requests, a core's time, and what it asks of the drive."""

    core_ns: Floats
    drive_bytes: Floats
    drive_calls: Floats
    """How many of its calls wait for the drive, if it makes several."""


class Demand(NamedTuple):
    """What a sample asks of the machine, on average. The arrays have an entry for each tier."""

    lookups: float
    read_bytes: Floats
    moved_bytes: Floats


class Server:
    """A machine that serves requests like those of `works`, whose mean is `demand`."""

    def __init__(
        self, profile: Profile, load: Load, demand: Demand, works: Sequence[Work], seed: int
    ) -> None:
        self._profile, self._load, self._demand = profile, load, demand
        self._random = np.random.default_rng(seed)
        work = Work(*map(np.concatenate, zip(*works, strict=True)))
        self._core_ns = work.core_ns
        # The arrivals pass through the picked requests in order, and each has its own luck.
        self._picks = np.arange(ARRIVALS) * len(self._core_ns) // ARRIVALS
        self._reads, self._again_ns = np.zeros((2, len(self._core_ns)))
        self._first_ns, self._wait_ns = np.zeros((2, ARRIVALS))
        self._read_ns = self._submit_ns = 0.0
        if isinstance(drive := profile.tiers[-1], Flash):
            self._wait_for(drive, work)
        call_ns = load.request_calls * profile.call_ns + float(self._wait_ns.mean())
        self._own_ns = call_ns / load.request_samples + profile.lookup_ns * demand.lookups

    def _wait_for(self, drive: Flash, work: Work) -> None:
        # A request may have a share of a read that several need. It makes the read or it does not.
        blocks = work.drive_bytes / drive.block_bytes
        self._reads = np.floor(blocks + self._random.random(len(blocks)))
        # Moves come all through the epoch, and leave the requests the rest of the drive.
        rate, load = drive.reads_per_second, self._load.samples_per_second or 0
        free = rate - self._demand.moved_bytes[-1] / drive.block_bytes * load
        self._read_ns = 1e9 / max(free, _LEAST_FREE_SHARE * rate)
        self._submit_ns = drive.submit_us * 1e3
        each_ns = max(1e9 / rate, self._submit_ns)
        # In each later call, one read takes the drive's whole latency and not just its turn.
        calls = np.minimum(work.drive_calls, self._reads)
        self._again_ns = np.maximum(calls - 1, 0) * max(drive.latency_us * 1e3 - each_ns, 0)
        further_ns = (self._reads - 1) * each_ns + self._again_ns
        self._first_ns = self._random.permutation(_first_reads_ns(drive))
        self._wait_ns = (self._first_ns + further_ns[self._picks]) * (self._reads[self._picks] > 0)

    def utilisation(self, samples_per_second: float) -> tuple[list[float], float]:
        """Return the share of each tier's peak that a load takes, and the share of the cores."""
        profile, demand, rate = self._profile, self._demand, samples_per_second / 1e9
        # Epochs come by the clock, so a higher load than the replay's moves no more in a second.
        moving_rate = min(rate, (self._load.samples_per_second or np.inf) / 1e9)
        loads = (demand.read_bytes * rate + demand.moved_bytes * moving_rate).tolist()
        stall_ns = sum(
            size * tier.latency_at(load) / CACHE_LINE_BYTES / profile.lines_in_flight
            for tier, size, load in zip(
                profile.tiers, demand.read_bytes.tolist(), loads, strict=True
            )
            if not isinstance(tier, Flash)
        )
        tiers = [load / tier.peak_gb_per_s for tier, load in zip(profile.tiers, loads, strict=True)]
        return tiers, rate * (self._own_ns + stall_ns) / profile.cores

    def highest_load(self, ceiling: float) -> float:
        """Return the most samples a second, up to `ceiling`, that fill no tier nor the cores."""

        def fullest(samples_per_second: float) -> float:
            tiers, cores = self.utilisation(samples_per_second)
            return max(*tiers, cores)

        if fullest(ceiling) <= 1:
            return ceiling
        low, high = ceiling / 2, ceiling
        while fullest(low) > 1:
            low, high = low / 2, low
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if fullest(middle) <= 1 else (low, middle)
        return low

    def latencies_ns(self) -> Floats:
        """Return how long requests take under the load or, if there is none, one at a time."""
        if self._load.gaps_seconds is None:
            return self._core_ns[self._picks] + self._wait_ns
        nearby = self._random.integers(_NEIGHBOURS, size=ARRIVALS)
        picks = (self._picks + nearby) % len(self._core_ns)
        return _simulate(
            self._load.gaps_seconds * 1e9,
            self._core_ns[picks],
            self._reads[picks],
            self._first_ns + self._again_ns[picks],
            self._read_ns,
            self._submit_ns,
            min(self._profile.cores, ARRIVALS),
        )


def _first_reads_ns(drive: Flash) -> Floats:
    """Return `ARRIVALS` evenly spaced quantiles of a request's wait for its first read."""
    nines = -np.log10((np.arange(ARRIVALS) + 0.5) / ARRIVALS)  # 2 is the 99th percentile
    known = [np.log10(2), *range(1, len(drive.tail_us) + 1)]
    return 1e3 * (drive.latency_us + np.interp(nines, known, [0, *drive.tail_us]))


@jit
def _simulate(
    gaps_ns: Floats,
    core_ns: Floats,
    reads: Floats,
    first_ns: Floats,
    read_ns: float,
    submit_ns: float,
    workers: int,
) -> Floats:
    """Return each request's time from its arrival to its end."""
    workers_free, drive_free = [0.0] * workers, 0.0
    latencies_ns, now = np.empty(len(gaps_ns)), 0.0
    for i in range(len(gaps_ns)):
        now += gaps_ns[i]
        # Times are from the arrival, so that a long gap costs no precision.
        ready = max(workers_free[0] - now, 0.0)
        if reads[i] > 0:
            turn, further = max(drive_free - now, ready), reads[i] - 1
            drive_free = now + turn + reads[i] * read_ns
            ready = max(turn + further * read_ns, ready + further * submit_ns) + first_ns[i]
        latencies_ns[i] = ready + core_ns[i]
        heapq.heapreplace(workers_free, now + latencies_ns[i])
    return latencies_ns
