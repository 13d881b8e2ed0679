"""The ways to partition tables: whole, by modulo, balanced by traffic, and by the hash of a key."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import format_size
from tierstore._partitions.bags import Ints, MergedBags
from tierstore._partitions.partition import KeyPartition, Partition, TablePartition

# A row outside the hottest 256 for each part carries under 0.4% of a part's load, so striping such
# rows evens them out, and the pinned ones stay in the CPU cache of the splitter.
_PINS_FOR_EACH_PART = 256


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


def count_traffic(tables: int, batches: Iterable[MergedBags]) -> list[RowReads]:
    """Return the traffic of each table. Memory grows with the distinct rows, not the batches."""
    totals = [NO_READS] * tables
    waiting: list[list[Ints]] = [[] for _ in range(tables)]
    backlog = [0] * tables
    for bags in batches:
        for index, feature in enumerate(bags.features):
            offsets, table = bags.feature_offsets(index), feature.table
            waiting[table].append(bags.rows[offsets[0] : offsets[-1]].copy())
            backlog[table] += len(waiting[table][-1])
            # Waiting for as many reads as there are rows keeps the sorting linear-logarithmic.
            if backlog[table] > max(len(totals[table].rows), 1 << 16):
                totals[table] = _add(totals[table], waiting[table])
                waiting[table], backlog[table] = [], 0
    return [_add(total, rest) for total, rest in zip(totals, waiting, strict=True)]


def _add(total: RowReads, reads: list[Ints]) -> RowReads:
    rows, index = np.unique(np.concatenate([total.rows, *reads]), return_inverse=True)
    counts = np.bincount(index[len(total.rows) :], minlength=len(rows))
    counts[index[: len(total.rows)]] += total.reads
    return RowReads(rows, counts)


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
    hot = _hottest(traffic, _PINS_FOR_EACH_PART * parts)
    pins = [RowReads(t.rows[mask], t.reads[mask]) for t, mask in zip(traffic, hot, strict=True)]
    pin_counts = np.array([len(table.rows) for table in pins], np.int64)
    reads = np.concatenate([np.empty(0, np.int64), *(table.reads for table in pins)])
    pin_bytes = np.repeat(sizes.row_bytes, pin_counts)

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
        return _pack_tightly(sizes)

    # Only now is it known where the cold rows' reads fall. Pin again, to make up for them.
    cold = np.zeros(parts, np.int64)
    for table, seen, mask in zip(assemble(quotas, owners).tables, traffic, hot, strict=True):
        cold += _sum_by(table.locate(seen.rows[~mask])[0], seen.reads[~mask], parts)
    again = _spread(reads, pin_bytes, cold, sizes.capacity_bytes - sizes.row_bytes @ quotas)
    choices = [owners] if again is None else [again, owners]
    return assemble(quotas, min(choices, key=lambda at: (cold + _sum_by(at, reads, parts)).max()))


def _hottest(traffic: Sequence[RowReads], count: int) -> list[np.ndarray]:
    """Mark, in each table's traffic, the `count` most-read rows of all tables together."""
    reads = np.concatenate([np.empty(0, np.int64), *(table.reads for table in traffic)])
    hot = np.zeros(len(reads), np.bool_)
    hot[np.argsort(-reads, kind="stable")[:count]] = True
    return np.split(hot, np.cumsum([len(table.reads) for table in traffic], dtype=int))[:-1]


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


def _pack_tightly(sizes: Sizes) -> Partition:
    """Stripe every row: pinning rows of several widths can waste bytes that are needed."""
    quotas = _stripe(sizes.rows, sizes.row_bytes, sizes.capacity_bytes)
    if quotas is None:
        raise _does_not_fit(sizes, "row by row")
    tables = (TablePartition(quota, staggered=True) for quota in quotas)
    return Partition(len(sizes.capacity_bytes), tuple(tables))


def _sum_by(parts: Ints, values: Ints, count: int) -> Ints:
    return np.bincount(parts, values, count).astype(np.int64)


def _does_not_fit(sizes: Sizes, how: str) -> CapacityError:
    return CapacityError(
        f"tables of {format_size(int(sizes.rows @ sizes.row_bytes))} do not fit {how} into "
        f"{len(sizes.capacity_bytes)} parts that hold "
        f"{format_size(sum(sizes.capacity_bytes.tolist()))} together"
    )
