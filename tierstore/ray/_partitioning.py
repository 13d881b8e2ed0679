"""From a user's arguments to a partition of a store's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tierstore._base.checks import check_choice
from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.formats import FORMATS
from tierstore._base.sizes import MAX_BYTES, format_size, parse_size
from tierstore._partitions.bags import FeatureSpec, Ints, merge_repeats
from tierstore._partitions.partition import KeyPartition, Partition
from tierstore._partitions.partitioners import (
    NO_READS,
    RowReads,
    Sizes,
    by_hash,
    by_modulo,
    by_table,
    by_traffic,
    count_traffic,
)
from tierstore._store.requests import TableInfo, check_table_name
from tierstore.traces import Trace, open_trace

PARTITIONINGS = ("table", "modulo", "balanced")


class Partitioner:
    """Partitions the first save, and each later one. Its arguments are ``ShardedStore``'s."""

    def __init__(
        self, parts: int, partitioning: object, profile: Any, capacity: object, seed: int
    ) -> None:
        if partitioning is None:
            partitioning = "modulo" if profile is None else "balanced"
        self.partitioning = check_choice("partitioning", partitioning, PARTITIONINGS)
        if partitioning == "modulo" and profile is not None:
            raise InvalidValueError("partitioning 'modulo' has no use for a profile")
        if partitioning == "balanced" and profile is None:
            raise InvalidValueError(
                "partitioning 'balanced' needs profile=, a trace such as Store.record writes"
            )
        self._parts, self._profile, self._capacity = parts, profile, capacity
        self._seed = seed % 2**63
        self._reads: dict[str, RowReads] | None = None

    def choose(self, tables: Mapping[str, TableInfo]) -> Partition:
        """Return the partition of `tables`. The profile must be of the first that were given."""
        rows = np.array([table.rows for table in tables.values()], np.int64)
        row_bytes = np.array([FORMATS[t.dtype].row_bytes(t.dim) for t in tables.values()], np.int64)
        room = _capacities(self._capacity, self._parts, int(rows @ row_bytes))
        keyed = [number for number, info in enumerate(tables.values()) if info.max_rows is not None]
        traffic = self._traffic(tables)
        if self.partitioning == "table":
            cuts = list(by_table(Sizes(rows, row_bytes, room), traffic).tables)
            by_key = {number: KeyPartition(cuts[number].part_rows, self._seed) for number in keyed}
        else:
            by_key = {
                number: by_hash(int(rows[number]), self._parts, self._seed) for number in keyed
            }
            for number, cut in by_key.items():
                room, rows[number] = room - cut.part_rows * row_bytes[number], 0
                if traffic is not None:
                    traffic[number] = NO_READS
            if room.min() < 0:
                raise CapacityError(
                    f"the keyed tables, at their max_rows, do not fit: shard {room.argmin()} "
                    f"lacks {format_size(-int(room.min()))}"
                )
            sizes = Sizes(rows, row_bytes, room)
            cuts = list(
                (by_modulo(sizes) if traffic is None else by_traffic(sizes, traffic)).tables
            )
        return Partition(self._parts, tuple(by_key.get(n, cut) for n, cut in enumerate(cuts)))

    def _traffic(self, tables: Mapping[str, TableInfo]) -> list[RowReads] | None:
        if self._profile is None:
            return None
        if self._reads is None:
            profile = self._profile
            trace = profile if isinstance(profile, Trace) else open_trace(profile)
            self._reads = dict(zip(tables, _count_reads(trace, tables), strict=True))
        traffic = []
        for name, info in tables.items():  # a later save may have other tables, or fewer rows
            rows, reads = self._reads.get(name, NO_READS)
            traffic.append(RowReads(rows[rows < info.rows], reads[rows < info.rows]))
        return traffic


def _capacities(capacity: object, parts: int, total_bytes: int) -> Ints:
    is_list = isinstance(capacity, Sequence) and not isinstance(capacity, str)
    each = list(capacity) if isinstance(capacity, Sequence) and is_list else [capacity] * parts
    if len(each) != parts:
        raise InvalidValueError(f"capacity has {len(each)} sizes for {parts} shards")
    sizes = [
        MAX_BYTES if size is None else parse_size("capacity", size, total_bytes=total_bytes)
        for size in each
    ]
    return np.array(sizes, np.int64)


def _count_reads(trace: Trace, tables: Mapping[str, TableInfo]) -> list[RowReads]:
    numbers = {name: number for number, name in enumerate(tables)}
    features = []
    for table in (trace.tables[index] for index in trace.features):
        info = tables[check_table_name(table.name, tables)]
        is_keyed = info.max_rows is not None  # then only the number of its reads is of use
        if not is_keyed and (not table.declared or table.rows != info.rows):
            found = f"declares {table.rows}" if table.declared else "does not declare them"
            raise InvalidValueError(
                f"table {table.name!r} has {info.rows} rows and the profile {found}, so its ids "
                "are not this table's rows: use a recording, or open_trace(..., tables=...)"
            )
        name = table.name
        features.append(
            FeatureSpec(numbers[name], name, info.rows, info.dim, "sum", info.padding_idx, is_keyed)
        )
    batches = (merge_repeats(features, each.indices, each.offsets) for each in trace.batches(4096))
    return count_traffic(len(tables), batches)
