"""Little's law for a closed loop: ``bytes in flight = X * sum(f_i * latency_i(f_i * X))``.

A gigabyte a second is a byte a nanosecond, so no unit is ever converted.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tierstore._base.checks import check_float
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore.hardware._profile import Profile

# The search for the best split hands out the bytes in flight in this many parts.
_SEARCH_STEPS = 2048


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
