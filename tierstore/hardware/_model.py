"""What the model knows of a machine, and the throughput at which that machine settles.

A machine is a curve for each tier, and the host that loads them. It obeys Little's law for a closed
loop: ``bytes in flight = X * sum(f_i * latency_i(f_i * X))``. A gigabyte a second is a byte a
nanosecond, so no unit is ever converted.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import CACHE_LINE_BYTES, MAX_BYTES, MIB

MAX_POINTS = 1024
MAX_CORES = 1 << 20

# Wide enough for tape and for SRAM, narrow enough that no product of figures overflows.
_LEAST_FIGURE, _GREATEST_FIGURE = 1e-9, 1e12
# The search for the best split hands out the bytes in flight in this many parts.
_SEARCH_STEPS = 2048


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One tier's latency under load, linear between its points.

    Attributes
    ----------
    name
        The tier's name.
    bandwidth_gb_per_s
        The load at each point, strictly rising, in 10^9 bytes a second. The tier never carries
        more than the last.
    latency_ns
        The latency at each point. It never falls.
    source
        Where the points come from, or that they are assumed.
    """

    name: str
    bandwidth_gb_per_s: Sequence[float]
    latency_ns: Sequence[float]
    source: str = ""

    def __post_init__(self) -> None:
        _check_text("a tier's name", self.name)
        _check_text("source", self.source)
        what = f"of tier {self.name!r}"
        loads = _figures(f"bandwidth_gb_per_s {what}", self.bandwidth_gb_per_s, 0)
        latencies = _figures(f"latency_ns {what}", self.latency_ns, _LEAST_FIGURE)
        if len(loads) != len(latencies):
            raise InvalidValueError(
                f"the curve {what} has {len(loads)} bandwidths and {len(latencies)} latencies"
            )
        if loads[-1] < _LEAST_FIGURE or any(a >= b for a, b in itertools.pairwise(loads)):
            raise InvalidValueError(f"bandwidth_gb_per_s {what} must rise from point to point")
        if any(a > b for a, b in itertools.pairwise(latencies)):
            raise InvalidValueError(f"latency_ns {what} must not fall as the load rises")
        _set(self, bandwidth_gb_per_s=loads, latency_ns=latencies)

    @classmethod
    def from_points(
        cls, name: str, points: Iterable[tuple[float, float]], *, source: str = ""
    ) -> "Curve":
        """Build a curve from measured ``(GB/s, ns)`` pairs, in any order and with noise.

        A point is dropped if another carries at least as much at a lower latency. That removes
        jitter, and the points past saturation, whose queueing the model works out for itself.
        """
        checked = [(check_float("GB/s", load), check_float("ns", ns)) for load, ns in points]
        kept: list[tuple[float, float]] = []
        for load, latency in sorted(checked, key=lambda point: (-point[0], point[1])):
            if not kept or (load < kept[0][0] and latency <= kept[0][1]):
                kept.insert(0, (load, latency))
        return cls(
            name=name,
            bandwidth_gb_per_s=[load for load, _ in kept],
            latency_ns=[latency for _, latency in kept],
            source=source,
        )

    @property
    def peak_gb_per_s(self) -> float:
        """The most that the tier carries."""
        return self.bandwidth_gb_per_s[-1]

    def latency_at(self, gb_per_s: float) -> float:
        """Return the latency in ns at a load, queueing beyond the peak aside."""
        loads, latencies = self.bandwidth_gb_per_s, self.latency_ns
        above = bisect.bisect_right(loads, gb_per_s)
        if above in (0, len(loads)):
            return latencies[max(above - 1, 0)]
        part = (gb_per_s - loads[above - 1]) / (loads[above] - loads[above - 1])
        return latencies[above - 1] + part * (latencies[above] - latencies[above - 1])

    def scaled_to(self, peak_gb_per_s: float) -> "Curve":
        """Return the curve of the same memory with more or fewer channels."""
        peak = check_float("peak_gb_per_s", peak_gb_per_s, _LEAST_FIGURE)
        return dataclasses.replace(
            self,
            bandwidth_gb_per_s=[x / self.peak_gb_per_s * peak for x in self.bandwidth_gb_per_s],
            source=f"{self.source} Scaled to {peak:g} GB/s.".strip(),
        )


@dataclass(frozen=True, kw_only=True)
class Flash(Curve):
    """A tier on a drive, which is read in blocks. As a `Curve` it is flat up to its peak.

    Attributes
    ----------
    latency_us
        What one read takes on an idle drive.
    reads_per_second
        The most random reads of one block that the drive serves.
    block_bytes
        The least that a read fetches.
    submit_us
        A core's own time for each further read that it has in flight.
    tail_us
        How much longer than the median one request in 10, in 100, and so on, waits for the drive.
    """

    latency_us: float
    reads_per_second: float
    block_bytes: int = 4096
    submit_us: float = 0.0
    tail_us: Sequence[float] = (0.0,)
    bandwidth_gb_per_s: Sequence[float] = field(init=False, repr=False)
    latency_ns: Sequence[float] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        checked = {
            "latency_us": check_float("latency_us", self.latency_us, 0.001, 1e9),
            "reads_per_second": check_float("reads_per_second", self.reads_per_second, 1, 1e12),
            "block_bytes": check_int("block_bytes", self.block_bytes, 1, 16 * MIB),
            "submit_us": check_float("submit_us", self.submit_us, 0, 1e9),
            "tail_us": tuple(sorted(_figures("tail_us", self.tail_us, 0))),
        }
        peak = self.reads_per_second * self.block_bytes / 1e9
        _set(self, **checked, bandwidth_gb_per_s=[peak], latency_ns=[self.latency_us * 1000])
        super().__post_init__()

    def scaled_to(self, peak_gb_per_s: float) -> "Flash":
        """Return the tier with more or fewer such drives."""
        peak = check_float("peak_gb_per_s", peak_gb_per_s, _LEAST_FIGURE)
        return dataclasses.replace(self, reads_per_second=peak * 1e9 / self.block_bytes)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A machine. ``dataclasses.replace(profile, cores=8)`` gives a variant.

    Attributes
    ----------
    name
        What reports call it.
    tiers
        A `Curve` or a `Flash` for each tier, fastest first.
    cores
        The cores that look rows up.
    lines_in_flight
        The 64-byte cache lines that each core keeps in flight.
    cpu_cache_bytes
        The last-level cache of all cores together.
    call_ns, lookup_ns
        A core's own time for one call, and for one lookup whose row is in its cache.
    source
        Where the host's figures come from, or that they are assumed.
    """

    name: str
    tiers: Sequence[Curve]
    cores: int
    lines_in_flight: float
    cpu_cache_bytes: int = 0
    call_ns: float = 10_000.0
    lookup_ns: float = 15.0
    source: str = ""

    def __post_init__(self) -> None:
        _check_text("a profile's name", self.name)
        _check_text("source", self.source)
        if not isinstance(self.tiers, Sequence) or not all(
            isinstance(tier, Curve) for tier in self.tiers
        ):
            raise InvalidTypeError(f"tiers must be a list of Curve, not {self.tiers!r}")
        names = [tier.name for tier in self.tiers]
        if not names or len(set(names)) < len(names):
            raise InvalidValueError(f"a profile needs tiers with distinct names, not {names}")
        if isinstance(self.tiers[0], Flash):
            raise InvalidValueError(f"the first tier must be memory, and {names[0]!r} is flash")
        _set(
            self,
            tiers=tuple(self.tiers),
            cores=check_int("cores", self.cores, 1, MAX_CORES),
            lines_in_flight=check_float("lines_in_flight", self.lines_in_flight, 0.01, 1e6),
            cpu_cache_bytes=check_int("cpu_cache_bytes", self.cpu_cache_bytes, 0, MAX_BYTES),
            call_ns=check_float("call_ns", self.call_ns, 0, _GREATEST_FIGURE),
            lookup_ns=check_float("lookup_ns", self.lookup_ns, 0, _GREATEST_FIGURE),
        )


@dataclass(frozen=True, kw_only=True)
class Solution:
    """Where a machine settles under one split of its traffic. All of it is modelled.

    Attributes
    ----------
    gb_per_s
        The throughput of all tiers together.
    shares
        Each tier's share of it.
    latency_ns
        Each tier's latency, queueing included.
    """

    gb_per_s: float
    shares: tuple[float, ...]
    latency_ns: tuple[float, ...]


def solve(profile: Profile, shares: Iterable[float]) -> Solution:
    """Return the throughput and latencies when the tiers share the traffic in this proportion.

    Parameters
    ----------
    profile
        The machine.
    shares
        One weight for each tier, such as ``[3, 1]`` or the bytes that each was asked for.
    """
    if not isinstance(profile, Profile):
        raise InvalidTypeError(f"profile must be a Profile, from load_profile, not {profile!r}")
    if not isinstance(shares, Iterable):
        raise InvalidTypeError(f"shares must be a list of numbers, not {shares!r}")
    weights = np.array([check_float("a share", share, 0) for share in shares])
    if len(weights) != len(profile.tiers):
        raise InvalidValueError(
            f"profile {profile.name!r} has {len(profile.tiers)} tiers, not {len(weights)}"
        )
    if not weights.any():
        raise InvalidValueError("at least one share must be above 0")
    weights /= weights.max()
    return settle(profile, (weights / weights.sum()).tolist())


def settle(profile: Profile, split: list[float]) -> Solution:
    """Do the work of `solve`, for shares that add up to 1."""
    in_flight_bytes = bytes_in_flight(profile)
    # A share this small changes no digit of the result, and its reciprocal could overflow.
    used = [(f, tier) for f, tier in zip(split, profile.tiers, strict=True) if f > 1e-18]

    def mean_ns(throughput: float) -> float:
        return sum(f * tier.latency_at(f * throughput) for f, tier in used)

    ceiling = min(tier.peak_gb_per_s / f for f, tier in used)
    throughput, queueing_ns = ceiling, in_flight_bytes / ceiling - mean_ns(ceiling)
    if queueing_ns < 0:
        low = 0.0  # the bytes in flight rise with the throughput, so halving finds it
        while low < (middle := (low + throughput) / 2) < throughput:
            too_few = middle * mean_ns(middle) < in_flight_bytes
            low, throughput = (middle, throughput) if too_few else (low, middle)
    loads = [(f * throughput, tier) for f, tier in zip(split, profile.tiers, strict=True)]
    latency_ns = [tier.latency_at(load) for load, tier in loads]
    if queueing_ns > 0:
        full = [i for i, (load, tier) in enumerate(loads) if load / tier.peak_gb_per_s > 1 - 1e-9]
        for index in full:
            latency_ns[index] += queueing_ns / sum(split[i] for i in full)
    return Solution(gb_per_s=throughput, shares=tuple(split), latency_ns=tuple(latency_ns))


def best_split(profile: Profile) -> Solution:
    """Return the split with the highest throughput, to within about 0.1%.

    It takes no account of capacity or of migrations, so it bounds what any policy can reach.
    """
    # Each tier turns bytes in flight into throughput on its own, so this is a knapsack problem.
    # Measured curves are not convex, which rules out following the gradient.
    saturating = sum(tier.peak_gb_per_s * tier.latency_ns[-1] for tier in profile.tiers)
    parts = np.linspace(0, min(bytes_in_flight(profile), 1.01 * saturating), _SEARCH_STEPS + 1)
    best = np.zeros((len(parts), 0))  # [parts spent, tiers so far]: each tier's load
    for tier in profile.tiers:
        loads = np.union1d(np.linspace(0, tier.peak_gb_per_s, 4096), tier.bandwidth_gb_per_s)
        held = loads * np.interp(loads, tier.bandwidth_gb_per_s, tier.latency_ns)
        carried, others = np.interp(parts, held, loads), best.sum(axis=1)
        given = np.array([np.argmax(carried[: n + 1] + others[n::-1]) for n in range(len(parts))])
        best = np.column_stack([best[np.arange(len(parts)) - given], carried[given]])
    return solve(profile, best[-1])


def bytes_in_flight(profile: Profile) -> float:
    """Return the bytes that all cores together have asked for and not yet received."""
    return profile.cores * profile.lines_in_flight * CACHE_LINE_BYTES


def _set(frozen: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{name} must be text, not {value!r}")


def _figures(name: str, values: object, least: float) -> tuple[float, ...]:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, list | tuple):
        raise InvalidTypeError(f"{name} must be a list of numbers, not {values!r}")
    if not 1 <= len(values) <= MAX_POINTS:
        raise InvalidValueError(f"{name} must have 1 to {MAX_POINTS} points, not {len(values)}")
    return tuple(check_float(name, value, least, _GREATEST_FIGURE) for value in values)
