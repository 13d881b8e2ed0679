"""Drawing one table's bags: a power law with drift, bursts and rows that are read together.

Every random choice is a hash of the seed and of its place in the trace. So any stretch can be
drawn alone, with no memory for each row, and the same seed always gives the same trace.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._base.jit import jit
from tierstore.traces._core.blocks import Bags, Ints
from tierstore.traces._core.hashing import bit_width, mix, shuffled, uniform

BURST_ROWS = 32
BURST_SAMPLES = 4096
GROUP_ROWS = 4


@dataclass(frozen=True)
class Popularity:
    """How one table is read. `generate` explains the settings."""

    key: int
    rows: int
    bag_size: int
    vary_bags: bool
    skew: float
    turnover_per_sample: float
    bursts: float
    together: float

    def bags(self, start: int, stop: int) -> Bags:
        spread = self.bag_size - 1 if self.vary_bags else 0
        bags = Bags.from_lengths(_draw_lengths(self.key, start, stop, self.bag_size, spread), None)
        ids = np.empty(bags.offsets[-1], np.int64)
        shape = self.skew, self.turnover_per_sample, self.bursts, self.together
        _draw_ids(self.key, start, self.rows, *shape, bags.offsets, ids)
        return Bags(bags.offsets, ids)


@jit
def _draw_lengths(key: int, start: int, stop: int, mean: int, spread: int) -> Any:
    lengths = np.empty(stop - start, np.int64)
    stream = mix(key, 0)
    for sample in range(start, stop):
        lengths[sample - start] = mean - spread + uniform(mix(stream, sample)) * (2 * spread + 1)
    return lengths


@jit
def _draw_ids(
    key: int,
    start: int,
    rows: int,
    skew: float,
    turnover_per_sample: float,
    bursts: float,
    together: float,
    offsets: Ints,
    ids: Ints,
) -> None:
    draws, phases, orders, burst_orders = mix(key, 1), mix(key, 2), mix(key, 3), mix(key, 4)
    width = bit_width(rows)
    # Ranks invert the integral of x^-skew from 1 to rows + 1. At a skew of 1 it is a logarithm,
    # which a power close to 0 matches to many digits.
    power = 1 - skew if abs(1 - skew) > 1e-6 else 1e-6
    span = (rows + 1.0) ** power - 1
    for index in range(len(offsets) - 1):
        sample = start + index
        stream = mix(draws, sample)
        rank, company = -1, 0
        for slot in range(offsets[index + 1] - offsets[index]):
            bits = mix(stream, slot)
            if bursts > 0 and uniform(mix(bits, 0)) < bursts:
                member = np.int64(uniform(bits) * min(BURST_ROWS, rows))
                row = shuffled(member, rows, width, mix(burst_orders, sample // BURST_SAMPLES))
            else:
                if company > 0 and uniform(mix(bits, 1)) < together:
                    rank = min(rank - rank % GROUP_ROWS + (rank + 1) % GROUP_ROWS, rows - 1)
                    company -= 1
                else:
                    rank = int(np.exp(np.log(1 + uniform(bits) * span) / power)) - 1
                    rank, company = max(0, min(rank, rows - 1)), GROUP_ROWS - 1
                # Each group of ranks passes to new rows at moments of its own, so drift is steady.
                phase = uniform(mix(phases, rank // GROUP_ROWS))
                generation = np.int64(sample * turnover_per_sample + phase)
                row = shuffled(rank, rows, width, mix(orders, generation))
            ids[offsets[index] + slot] = row
