"""Which part holds each row, in a form whose size does not grow with the tables, and its choice.

A few rows of a table are *pinned*, each to a part of its own choosing. The others are *striped*:
they go round-robin to the parts that are still short of their quota. Equal quotas give modulo
sharding, and a single quota keeps the table whole. Within a part, the striped rows come first.

A keyed table's rows go where the hashes of their keys say, so a new key needs no new decision.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.jit import jit
from tierstore._base.sizes import format_size
from tierstore._keys.buckets import spread_keys

Ints = NDArray[np.int64]

GOLDEN = 0x61C8864680B583EB
"""2**64 over the golden ratio squared. Multiplying by it scatters ids that have a stride."""

# A row outside the hottest 256 for each part carries under 0.4% of a part's load, so striping such
# rows evens them out, and the pinned ones stay in the CPU cache of the splitter.
_PINS_FOR_EACH_PART = 256


@dataclass(frozen=True)
class TablePartition:
    """The parts of one table."""

    quotas: Ints
    """For each part, the rows striped over it."""
    pinned_rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """In rising order."""
    pinned_parts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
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
        return _locate(rows, self._pins, self._stages, self.staggered)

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
def _locate(rows: Ints, pins: Any, stages: Any, staggered: bool) -> tuple[Ints, Ints]:
    (pinned_rows, pinned_parts, pinned_local), (order, rounds, ranks) = pins, stages
    parts, local = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        pin = _count_up_to(pinned_rows, row) - 1
        if pin >= 0 and pinned_rows[pin] == row:
            parts[i], local[i] = pinned_parts[pin], pinned_local[pin]
        else:
            rank = row - (pin + 1)
            stage = _count_up_to(ranks, rank) - 1
            width = len(order) - stage
            laps, turn = divmod(rank - ranks[stage], width)
            local[i] = rounds[stage] + laps
            turn += staggered * _first_turn(local[i], width)
            parts[i] = order[turn - width * (turn >= width)]
    return parts, local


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


class Sizes(NamedTuple):
    """What must fit where."""

    rows: Ints
    """For each table."""
    row_bytes: Ints
    """For each table."""
    capacity_bytes: Ints
    """For each part."""


class RowReads(NamedTuple):
    """The distinct rows of one table that were read, in rising order, and the reads of each."""

    rows: Ints
    reads: Ints


NO_READS = RowReads(np.empty(0, np.int64), np.empty(0, np.int64))


def by_table(sizes: Sizes, traffic: Sequence[RowReads] | None = None) -> Partition:
    """Keep each table whole. Even out the parts' traffic if it is known, or else their bytes."""
    parts, table_bytes = len(sizes.capacity_bytes), sizes.rows * sizes.row_bytes
    idle = np.zeros(parts, np.int64)
    owners = None
    if traffic is not None:
        # One more read each, so that tables which the profile never saw do not pile up.
        reads = np.array([table.reads.sum() + 1 for table in traffic], np.int64)
        owners = _spread(reads, table_bytes, idle, sizes.capacity_bytes)
    if owners is None:
        owners = _spread(table_bytes, table_bytes, idle, sizes.capacity_bytes)
    if owners is None:
        owners = _first_fit(table_bytes, sizes.capacity_bytes)
    if owners is None:
        raise _does_not_fit(sizes, f"whole (the largest is {format_size(table_bytes.max())})")
    quotas = sizes.rows[:, None] * (owners[:, None] == np.arange(parts))
    return Partition(parts, tuple(map(TablePartition, quotas)))


def by_modulo(sizes: Sizes) -> Partition:
    """Give row ``r`` of every table to part ``r % parts``, as its row ``r // parts``."""
    parts = len(sizes.capacity_bytes)
    quotas = (sizes.rows[:, None] + np.arange(parts - 1, -1, -1)) // parts
    partition = Partition(parts, tuple(map(TablePartition, quotas)))
    if (partition.part_bytes(sizes.row_bytes) > sizes.capacity_bytes).any():
        raise _does_not_fit(sizes, "by modulo")
    return partition


def by_hash(max_rows: int, parts: int, seed: int) -> KeyPartition:
    """Spread a keyed table over all parts, each with room for more than an even share."""
    share = max_rows / parts
    # By Chernoff's bound, fewer than one part in 10**10 would need more.
    room = min(math.ceil(share + 7 * math.sqrt(share)) + 16, max_rows)
    return KeyPartition(np.full(parts, room), seed)


def by_traffic(sizes: Sizes, traffic: Sequence[RowReads]) -> Partition:
    """Stripe the cold rows evenly, and pin the hot ones so that the parts' reads even out."""
    parts = len(sizes.capacity_bytes)
    all_reads = np.concatenate([NO_READS.reads, *(table.reads for table in traffic)])
    is_hot = np.zeros(len(all_reads), np.bool_)
    is_hot[np.argsort(-all_reads, kind="stable")[: _PINS_FOR_EACH_PART * parts]] = True
    hot = np.split(is_hot, np.cumsum([len(table.reads) for table in traffic], dtype=int))[:-1]
    pins = [RowReads(t.rows[mask], t.reads[mask]) for t, mask in zip(traffic, hot, strict=True)]
    pin_counts = np.array([len(table.rows) for table in pins], np.int64)
    reads, pin_bytes = all_reads[is_hot], np.repeat(sizes.row_bytes, pin_counts)

    def assemble(quotas: Ints, owners: Ints) -> Partition:
        pieces = zip(quotas, pins, np.split(owners, np.cumsum(pin_counts))[:-1], strict=True)
        tables = (TablePartition(q, pin.rows, at, staggered=True) for q, pin, at in pieces)
        return Partition(parts, tuple(tables))

    # Hot rows choose first, so that a small part gets few rows but its share of the reads.
    owners = _spread(reads, pin_bytes, np.zeros(parts, np.int64), sizes.capacity_bytes)
    quotas = None
    if owners is not None:
        room = sizes.capacity_bytes - _sum_by(owners, pin_bytes, parts)
        quotas = _stripe(sizes.rows - pin_counts, sizes.row_bytes, room)
    if owners is None or quotas is None:
        # Pinning rows of several widths can waste bytes that are needed, so stripe them all.
        if (quotas := _stripe(*sizes)) is None:
            raise _does_not_fit(sizes, "row by row")
        return Partition(parts, tuple(TablePartition(quota, staggered=True) for quota in quotas))

    # Only now is it known where the cold rows' reads fall. Pin again, to make up for them.
    cold = np.zeros(parts, np.int64)
    for table, seen, mask in zip(assemble(quotas, owners).tables, traffic, hot, strict=True):
        cold += _sum_by(table.locate(seen.rows[~mask])[0], seen.reads[~mask], parts)
    again = _spread(reads, pin_bytes, cold, sizes.capacity_bytes - sizes.row_bytes @ quotas)
    choices = [owners] if again is None else [again, owners]
    return assemble(quotas, min(choices, key=lambda at: (cold + _sum_by(at, reads, parts)).max()))


def _spread(loads: Ints, item_bytes: Ints, part_loads: Ints, room_bytes: Ints) -> Ints | None:
    """Give each item, heaviest first, to the least loaded part with room. None: one had none."""
    heap = sorted((load, part) for part, load in enumerate(part_loads.tolist()))
    room, owners = room_bytes.tolist(), np.empty(len(loads), np.int64)
    smallest = item_bytes.min() if len(item_bytes) else 0
    for item in np.argsort(-loads, kind="stable").tolist():
        size, passed_over = int(item_bytes[item]), []
        while heap and room[heap[0][1]] < size:
            entry = heapq.heappop(heap)
            if room[entry[1]] >= smallest:
                passed_over.append(entry)
        if not heap:
            return None
        load, part = heap[0]
        heapq.heapreplace(heap, (load + int(loads[item]), part))
        owners[item], room[part] = part, room[part] - size
        for entry in passed_over:
            heapq.heappush(heap, entry)
    return owners


def _first_fit(item_bytes: Ints, room_bytes: Ints) -> Ints | None:
    """Give each item, largest first, to the first part with room, whatever its load."""
    room, owners = room_bytes.copy(), np.empty(len(item_bytes), np.int64)
    for item in np.argsort(-item_bytes, kind="stable"):
        owners[item] = np.argmax(room >= item_bytes[item])
        room[owners[item]] -= item_bytes[item]
    return owners if (room >= 0).all() else None


def _stripe(rows: Ints, row_bytes: Ints, room_bytes: Ints) -> Ints | None:
    """Return ``[tables, parts]`` quotas, as even as the room allows. None: it is too little."""
    room, quotas = room_bytes.copy(), np.zeros((len(rows), len(room_bytes)), np.int64)
    for table in np.argsort(-row_bytes, kind="stable"):  # narrow rows last, to fill the gaps
        left, size = int(rows[table]), int(row_bytes[table])
        for done, part in enumerate(np.argsort(room, kind="stable").tolist()):
            share = min(left // (len(room) - done), int(room[part]) // size)
            quotas[table, part], left = share, left - share
            room[part] -= share * size
        if left:
            return None
    return quotas


def _sum_by(parts: Ints, values: Ints, count: int) -> Ints:
    return np.bincount(parts, values, count).astype(np.int64)


def _does_not_fit(sizes: Sizes, how: str) -> CapacityError:
    return CapacityError(
        f"tables of {format_size(int(sizes.rows @ sizes.row_bytes))} do not fit {how} into "
        f"{len(sizes.capacity_bytes)} parts that hold "
        f"{format_size(sum(sizes.capacity_bytes.tolist()))} together"
    )
