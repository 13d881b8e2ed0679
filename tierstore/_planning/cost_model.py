"""Prices the engine's epochs on a hardware profile, and so gives a replay its latencies."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.jit import jit
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._engine.engine import Traffic
from tierstore._engine.protocol import Layout
from tierstore.hardware import Flash, Profile
from tierstore.hardware._cache import CpuCache
from tierstore.hardware._solver import bytes_in_flight, settle

Floats = NDArray[np.float64]

# Assumed. It matters only when nearly every read hits the cache, and keeps that case finite.
_CACHE_LATENCY_NS = 15.0


@dataclass(frozen=True, eq=False)
class EpochCost:
    """One epoch as modelled. The arrays have an entry for each tier.

    Attributes
    ----------
    seconds
        What its lookups take on a saturated machine. Over several epochs, throughput is all
        lookups over all seconds.
    latency_ns
        Under the epoch's own load, or at saturation if that is not known.
    read_bytes
        What the lookups fetched: cache lines that missed the CPU cache, or blocks of a drive.
    """

    lookups: int
    seconds: float
    latency_ns: Floats
    read_bytes: Floats
    moved_bytes: Floats
    cached_lookups: float

    @property
    def memory_bytes(self) -> Floats:
        """All that each tier carried."""
        return self.read_bytes + self.moved_bytes


class CostModel:
    """A ``LatencySource`` for one engine. `last` is the cost of the latest epoch.

    A layout may have fewer tiers than the profile, and then has its first ones. `profile` may be
    replaced between epochs by one with other cores or curves. `piece_bytes` is, for each table,
    what a lookup asks of a drive; by default, its page.
    """

    def __init__(
        self, profile: Profile, layout: Layout, piece_bytes: NDArray[np.int64] | None = None
    ) -> None:
        if layout.tier_count > len(profile.tiers):
            raise InvalidValueError(
                f"there are {layout.tier_count} tiers, and the hardware profile {profile.name!r} "
                f"has curves for {len(profile.tiers)}: give a profile with one for each tier"
            )
        self.profile, self._layout = profile, layout
        self._cache = CpuCache(profile.cpu_cache_bytes)
        tiers = profile.tiers[: layout.tier_count]
        self.on_flash = np.array([isinstance(tier, Flash) for tier in tiers])
        self._unit_bytes = np.array(
            [tier.block_bytes if isinstance(tier, Flash) else CACHE_LINE_BYTES for tier in tiers]
        )
        pieces = layout.page_bytes if piece_bytes is None else piece_bytes
        wanted = np.where(self.on_flash, pieces[:, None], layout.row_bytes[:, None])
        self.fetch_bytes = self.in_whole_units(wanted)
        nothing = np.zeros(wanted.shape)
        self.last = self.price(nothing, nothing, np.zeros(len(tiers)))

    def in_whole_units(self, size_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Round ``[tables, tiers]`` sizes up to memory's cache lines, or to a drive's blocks."""
        return -(-size_bytes // self._unit_bytes) * self._unit_bytes

    def latency_ns(self, traffic: Traffic) -> Floats:
        """Price an epoch of a saturated machine, and return each tier's latency in it."""
        counts, page_bytes = traffic.counts, self._layout.page_bytes[traffic.tables]
        reads = counts.counts / (counts.sample_rate or 1.0)
        page_rows = page_bytes // self._layout.row_bytes[traffic.tables]
        misses = by_table_and_tier(
            traffic, self._cache.misses(counts.pages, reads, page_bytes, page_rows)
        )
        fetches = np.where(self.on_flash, traffic.lookups, misses)
        return self.price(
            traffic.lookups, fetches, traffic.migration_bytes.astype(float)
        ).latency_ns

    def price(
        self,
        lookups: Floats,
        fetches: Floats,
        moved_bytes: Floats,
        lasts_seconds: float | None = None,
    ) -> EpochCost:
        """Return the cost of an epoch that lasts so long, or else no longer than it must.

        `lookups` is ``[tables, tiers]``, and `fetches` those of them that reach their tier.
        """
        read_bytes = (fetches * self.fetch_bytes).sum(axis=0)
        lasts_ns = (lasts_seconds or 0) * 1e9
        busy_ns, latency_ns = self._carry(read_bytes + moved_bytes, lasts_ns)
        if busy_ns < lasts_ns and moved_bytes.any():
            # The moves are spread over the whole epoch, and so take a fixed part of the machine.
            reading_ns, _ = self._carry(read_bytes, 0)
            busy_ns = reading_ns / (1 - (busy_ns - reading_ns) / lasts_ns)
        if cached := float((lookups - fetches)[:, ~self.on_flash].sum()):
            row_bytes = lookups.sum(axis=1) @ self.fetch_bytes[:, 0]
            busy_ns = max(busy_ns, row_bytes * _CACHE_LATENCY_NS / bytes_in_flight(self.profile))
        self.last = EpochCost(
            round(lookups.sum()), float(busy_ns) / 1e9, latency_ns, read_bytes, moved_bytes, cached
        )
        return self.last

    def _carry(self, tier_bytes: Floats, lasts_ns: float) -> tuple[float, Floats]:
        """Return the least time in which the tiers carry these bytes, and their latencies."""
        profile, sizes = self.profile, tier_bytes.tolist()
        if len(profile.tiers) > len(sizes):
            profile = dataclasses.replace(profile, tiers=profile.tiers[: len(sizes)])
        pairs = list(zip(profile.tiers, sizes, strict=True))
        # A drive has a queue of its own, and takes none of the cores' lines in flight.
        drives_ns = max(n / t.peak_gb_per_s if isinstance(t, Flash) else 0 for t, n in pairs)
        in_memory = [0.0 if isinstance(t, Flash) else n for t, n in pairs]
        memory_ns = 0.0
        if total := sum(in_memory):
            solution = settle(profile, [n / total for n in in_memory])
            if (memory_ns := total / solution.gb_per_s) >= max(drives_ns, lasts_ns):
                return memory_ns, np.array(solution.latency_ns)
        elapsed_ns = max(drives_ns, lasts_ns) or 1
        return max(memory_ns, drives_ns), np.array([t.latency_at(n / elapsed_ns) for t, n in pairs])


def by_table_and_tier(traffic: Traffic, amounts: Floats) -> Floats:
    """Add up an amount for each page of `traffic`."""
    sums = np.zeros(traffic.lookups.shape)
    _add_up(sums, traffic.tables, traffic.tiers, amounts)
    return sums


@jit
def _add_up(
    sums: Floats, tables: NDArray[np.intp], tiers: NDArray[np.uint8], amounts: Floats
) -> None:
    for page in range(len(amounts)):
        sums[tables[page], tiers[page]] += amounts[page]
