"""The load of a replay: when requests come, how large they are, and which of them are timed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import ceil_div
from tierstore._planning.settings import Settings
from tierstore.traces import Trace

DEFAULT_REQUEST_SAMPLES = 128

ARRIVALS = 1 << 14
"""The requests in a simulation of the queues: enough for a steady 99th percentile."""

# Recorded arrivals are taken in runs, so that their bursts survive.
_RUN = 1 << 10
# Each policy pays for every picked lookup, so large requests are picked less often.
_PICKED_LOOKUPS, _LEAST_PICKS, _MOST_PICKS = 1 << 20, 256, 4096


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
    gaps_seconds: NDArray[np.float64] | None
    picked_starts: NDArray[np.int64]
    picked_samples: NDArray[np.int64]

    @classmethod
    def of(cls, trace: Trace, settings: Settings, warmup_samples: int) -> Self:
        """Return the recorded load, with the rate and the size that `settings` give instead."""
        random, clock = np.random.default_rng(settings.seed), Clock(trace)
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


class Clock:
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
    wanted = int(_PICKED_LOOKUPS / (request_samples * trace.lookups / trace.samples))
    picks = min(max(wanted, _LEAST_PICKS), _MOST_PICKS, count)
    return np.sort(random.choice(count, picks, replace=False))


def _runs(gaps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `ARRIVALS` of the gaps: all of them again and again, or evenly spread runs."""
    if len(gaps) <= ARRIVALS:
        return np.resize(np.append(gaps, gaps.mean()), ARRIVALS)  # one more, between repeats
    firsts = np.linspace(0, len(gaps) - _RUN, ARRIVALS // _RUN).astype(np.int64)
    return gaps[(firsts[:, None] + np.arange(_RUN)).ravel()]
