"""Drawing one table's bags: a power law with drift, bursts and rows that are read together.

Every random choice is a hash of the seed and of its place in the trace. So any stretch can be
drawn alone, with no memory for each row, and the same seed always gives the same trace.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.jit import inline, jit
from tierstore.traces._core.blocks import Bags, Ints
from tierstore.traces._core.ids import mix

BURST_ROWS = 32
BURST_SAMPLES = 4096
GROUP_ROWS = 4
_U = np.uint64


class Popularity(NamedTuple):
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
        offsets = Bags.from_lengths(_draw_lengths(self, start, stop), None).offsets
        return Bags(offsets, _draw_ids(self, start, offsets))


@jit
def _draw_lengths(table: Popularity, start: int, stop: int) -> Ints:
    lengths = np.empty(stop - start, np.int64)
    stream, mean = mix(table.key, 0), table.bag_size
    spread = mean - 1 if table.vary_bags else 0
    for sample in range(start, stop):
        lengths[sample - start] = mean - spread + uniform(mix(stream, sample)) * (2 * spread + 1)
    return lengths


@jit
def _draw_ids(table: Popularity, start: int, offsets: Ints) -> Ints:
    key, rows, _, _, skew, turnover_per_sample, bursts, together = table
    draws, phases, orders, burst_orders = mix(key, 1), mix(key, 2), mix(key, 3), mix(key, 4)
    ids = np.empty(offsets[-1], np.int64)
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
                row = shuffled(member, rows, mix(burst_orders, sample // BURST_SAMPLES))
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
                row = shuffled(rank, rows, mix(orders, generation))
            ids[offsets[index] + slot] = row
    return ids


@inline
def uniform(bits: Any) -> Any:
    """Return random bits as a float from 0 up to, but not including, 1."""
    return np.int64(bits >> _U(11)) * 2.0**-53


@inline
def shuffled(position: int, size: int, key: Any) -> Any:
    """Return where the permutation of ``range(size)`` that `key` chooses sends `position`.

    Each step is a bijection on the bits that `size` needs, and a value past it goes round again,
    so a table of any size is shuffled without memory.
    """
    width = max(2, math.frexp(float(size - 1))[1])
    mask, half = (_U(1) << _U(width)) - _U(1), _U((width + 1) // 2)
    value = _U(position)
    while True:
        for turn in range(3):
            value = ((value + (key >> _U(16 * turn))) * _U(0x9E3779B97F4A7C15)) & mask
            value ^= value >> half
        if value < _U(size):
            return np.int64(value)
