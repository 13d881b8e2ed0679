"""Which part holds each row, in a form whose size does not grow with the tables.

A few rows of a table are *pinned*, each to a part of its own choosing. The others are *striped*:
they go round-robin to the parts that are still short of their quota. Equal quotas give modulo
sharding, and a single quota keeps the table whole. Within a part, the striped rows come first.

A keyed table's rows go where the hashes of their keys say, so a new key needs no new decision.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tierstore._base.jit import jit
from tierstore._keys.buckets import spread_keys
from tierstore._partitions.bags import GOLDEN, Ints


def _nothing() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class TablePartition:
    """The parts of one table."""

    quotas: Ints
    """For each part, the rows striped over it."""
    pinned_rows: Ints = field(default_factory=_nothing)
    """In rising order."""
    pinned_parts: Ints = field(default_factory=_nothing)
    staggered: bool = False
    """Whether each round starts at another part, so that ids with a stride spread out too."""

    @cached_property
    def part_rows(self) -> Ints:
        """For each part, the rows that it holds."""
        return self.quotas + np.bincount(self.pinned_parts, minlength=len(self.quotas))

    @property
    def is_shared(self) -> bool:
        """Whether more than one part has rows of it."""
        return bool(np.count_nonzero(self.part_rows) > 1)

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the part of each of the table's `rows`, and its row number in that part."""
        parts, local = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        _locate(rows, *self._pins, *self._stages, self.staggered, parts, local)
        return parts, local

    def rows_of(self, part: int, start: int = 0, stop: int | None = None) -> Ints:
        """Return the table's rows that `part` holds as its rows `start` to `stop`."""
        stop = int(self.part_rows[part]) if stop is None else stop
        quota = int(self.quotas[part])
        order, rounds, ranks = self._stages
        local = np.arange(min(start, quota), min(stop, quota))
        stage = np.searchsorted(rounds, local, "right") - 1
        width = len(order) - stage
        turn = np.flatnonzero(order == part)[0] - self.staggered * _first_turn(local, width)
        rank = ranks[stage] + (local - rounds[stage]) * width + turn % width
        striped_before_pin = self.pinned_rows - np.arange(len(self.pinned_rows))
        striped = rank + np.searchsorted(striped_before_pin, rank, "right")
        pinned = self.pinned_rows[self.pinned_parts == part]
        return np.concatenate([striped, pinned[max(start - quota, 0) : max(stop - quota, 0)]])

    @cached_property
    def _stages(self) -> tuple[Ints, Ints, Ints]:
        """The parts by falling quota, and the round and the striped row at which each stage starts.

        In stage ``k``, the last ``k`` parts have had their quota and get no more.
        """
        order = np.argsort(-self.quotas, kind="stable")
        rounds = np.concatenate([[0], np.sort(self.quotas)[:-1]])
        stage_rows = np.diff(rounds) * np.arange(len(order), 1, -1)
        return order, rounds, np.concatenate([[0], np.cumsum(stage_rows)])

    @cached_property
    def _pins(self) -> tuple[Ints, Ints, Ints]:
        """The pinned rows, their parts, and their row numbers there."""
        order = np.argsort(self.pinned_parts, kind="stable")
        parts = self.pinned_parts[order]
        local = np.empty(len(order), np.int64)
        local[order] = self.quotas[parts] + np.arange(len(order)) - np.searchsorted(parts, parts)
        return self.pinned_rows, self.pinned_parts, local


@dataclass(frozen=True)
class KeyPartition:
    """The parts of one keyed table."""

    part_rows: Ints
    """For each part, the rows that it has room for. Keys are spread over those with any."""
    seed: int

    @cached_property
    def holders(self) -> Ints:
        """The parts that are asked for keys. A table with no room at all has one too."""
        return np.flatnonzero(self.part_rows) if self.part_rows.any() else np.zeros(1, np.int64)

    @property
    def is_shared(self) -> bool:
        """Whether more than one part has rows of it."""
        return bool(np.count_nonzero(self.part_rows) > 1)

    def locate(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return the part of each key, and the key, which is its id there too."""
        return self.holders[spread_keys(keys, self.seed, len(self.holders))], keys


@dataclass(frozen=True)
class Partition:
    """The parts of every table."""

    parts: int
    tables: tuple[TablePartition | KeyPartition, ...]

    def part_bytes(self, row_bytes: Ints) -> Ints:
        """Return the bytes that each part holds, given those of a row of each table."""
        sizes = (table.part_rows * size for table, size in zip(self.tables, row_bytes, strict=True))
        return sum(sizes, np.zeros(self.parts, np.int64))


@jit
def _locate(
    rows: Ints,
    pinned_rows: Ints,
    pinned_parts: Ints,
    pinned_local: Ints,
    order: Ints,
    rounds: Ints,
    ranks: Ints,
    staggered: bool,
    parts: Ints,
    local: Ints,
) -> None:
    for i, row in enumerate(rows):
        pins = _count_up_to(pinned_rows, row)
        if pins and pinned_rows[pins - 1] == row:
            parts[i], local[i] = pinned_parts[pins - 1], pinned_local[pins - 1]
        else:
            rank = row - pins
            stage = _count_up_to(ranks, rank) - 1
            width = len(order) - stage
            laps, turn = divmod(rank - ranks[stage], width)
            local[i] = rounds[stage] + laps
            turn += staggered * _first_turn(local[i], width)
            parts[i] = order[turn - width * (turn >= width)]


@jit
def _first_turn(round_: Any, width: Any) -> Any:
    """Hash a round, or an array of them, to the turn that it starts at."""
    return (((round_ * GOLDEN) >> 32) & 0x7FFFFFFF) * width >> 31


@jit
def _count_up_to(values: Ints, limit: int) -> int:
    """Count the sorted `values` that are at most `limit`, without unpredictable branches."""
    low, span = 0, len(values)
    while span > 1:
        half = span >> 1
        low += half * (values[low + half - 1] <= limit)
        span -= half
    return low + (span == 1 and values[low] <= limit)
