"""The loaded latency of a live store's tiers, from small timed probes."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

from tierstore._memory import linux, topology
from tierstore._memory.probes import CHAIN_LOADS, compile_probes, probe_latency_ns
from tierstore._store.tier import Tier, is_file_tier, memory_kind, tier_nodes

# 32 chains: a steady median, for less than a millisecond in each tier.
_PROBE_LINES = 32 * CHAIN_LOADS
# The median of three ignores one freak epoch, and follows a real change one epoch late.
_HISTORY_EPOCHS = 3


class LiveLatencies:
    """Probes the tiers that are really different kinds of memory. 0 means "not measured".

    An emulated tier, or one on the same nodes as a faster tier, would differ from that by noise
    alone, and a probe of an in-place tier would wait for the disk. These are never probed, so a
    policy balances the others and uses these for capacity. One latency has nothing to be compared
    with: with fewer than two, all are 0.

    Parameters
    ----------
    tiers
        The store's tiers.
    sample_addresses
        Given a tier's index and a count, returns up to that many random addresses of the tier's
        committed memory, which must stay mapped while an epoch runs.
    """

    def __init__(
        self, tiers: Sequence[Tier], sample_addresses: Callable[[int, int], NDArray[np.int64]]
    ) -> None:
        self._tier_count, self._sample_addresses = len(tiers), sample_addresses
        self._history: dict[int, deque[float]] = {
            index: deque(maxlen=_HISTORY_EPOCHS) for index in _distinct_tiers(tiers)
        }
        if self._history:
            compile_probes()

    @property
    def has_probes(self) -> bool:
        """Whether any tier is probed."""
        return bool(self._history)

    def latency_ns(self) -> NDArray[np.float64]:
        """Probe now, while the callers' lookups load the memory."""
        latencies = np.zeros(self._tier_count)
        for index, history in self._history.items():
            if measured_ns := probe_latency_ns(self._sample_addresses(index, _PROBE_LINES)):
                history.append(measured_ns)
            if history:
                latencies[index] = median(history)
        return latencies if np.count_nonzero(latencies) > 1 else np.zeros(self._tier_count)


def _distinct_tiers(tiers: Sequence[Tier]) -> list[int]:
    real = {
        index: tier for index, tier in enumerate(tiers) if not (tier.emulated or is_file_tier(tier))
    }
    if len(real) < 2:
        return []
    local_nodes = next(iter(topology.rank_nodes(topology.read_nodes(), linux.allowed_cpus())), ())
    first_on: dict[Hashable, int] = {}
    for index, tier in real.items():
        kind, place = memory_kind(tier)
        nodes = frozenset(tier_nodes(tier) or local_nodes)
        first_on.setdefault(nodes if kind.is_system_memory else place, index)
    return list(first_on.values()) if len(first_on) > 1 else []
