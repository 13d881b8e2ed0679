"""What each shard holds of a save: which rows, with which keys and heat, and how it reads them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.checks import check_choice
from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MAX_BYTES, MIB, ceil_div, format_size, parse_size
from tierstore._engine.heat import TableHeat
from tierstore._partitions.partition import (
    NO_READS,
    Ints,
    KeyPartition,
    Partition,
    RowReads,
    Sizes,
    TablePartition,
    by_hash,
    by_modulo,
    by_table,
    by_traffic,
)
from tierstore._partitions.splitting import FeatureSpec, count_traffic, merge_repeats
from tierstore._store.requests import TableInfo, check_table_name, shape_of
from tierstore._store.sources import Keys
from tierstore._store.table import Table
from tierstore.traces import Trace, open_trace

PARTITIONINGS = ("table", "modulo", "balanced")
READ_BYTES = 4 * MIB
_STEP_ROWS = 1 << 20
# Much less would read the blocks at a window's ends twice too often.
_LEAST_WINDOW_BYTES = MIB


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
        row_bytes = np.array([shape_of(info).row_bytes for info in tables.values()], np.int64)
        room = _capacities(self._capacity, self._parts, int(rows @ row_bytes))
        keyed = [number for number, info in enumerate(tables.values()) if info.max_rows is not None]
        traffic = self._traffic(tables)
        if self.partitioning == "table":
            cuts = by_table(Sizes(rows, row_bytes, room), traffic).tables
            by_key = {number: KeyPartition(cuts[number].part_rows, self._seed) for number in keyed}
        else:  # keyed tables take their room first, and the others are laid out as if alone
            by_key = {n: by_hash(int(rows[n]), self._parts, self._seed) for n in keyed}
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
            cuts = (by_modulo(sizes) if traffic is None else by_traffic(sizes, traffic)).tables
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


def _capacities(capacity: Any, parts: int, total_bytes: int) -> Ints:
    is_list = isinstance(capacity, Sequence) and not isinstance(capacity, str)
    each = capacity if is_list else [capacity] * parts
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
        # Of a keyed table, only the number of reads is of use.
        if info.max_rows is None and (not table.declared or table.rows != info.rows):
            found = f"declares {table.rows}" if table.declared else "does not declare them"
            raise InvalidValueError(
                f"table {table.name!r} has {info.rows} rows and the profile {found}, so its ids "
                "are not this table's rows: use a recording, or open_trace(..., tables=...)"
            )
        how = "sum", info.padding_idx, info.max_rows is not None
        features.append(FeatureSpec(numbers[table.name], table.name, info.rows, info.dim, *how))
    batches = (merge_repeats(features, each.indices, each.offsets) for each in trace.batches(4096))
    return count_traffic(len(tables), batches)


class Share:
    """A shard's rows of one saved table.

    Of a keyed table it has the rows of its keys, then free rows, then any row that stands in. A
    shard that has a whole keyed table keeps the rows where they are, so it can serve them in place.
    """

    def __init__(self, table: Table, cut: TablePartition | KeyPartition, part: int) -> None:
        self.saved_table, self.cut, self._part = table, cut, part
        rows = int(cut.part_rows[part])
        self._keys: Keys | None = None
        self._key_rows: Ints | None = None
        if isinstance(cut, KeyPartition):
            # The caller raises for an unknown key, since it knows where that was in the batch.
            missing = "row" if table._info.missing == "row" and part in cut.holders else "skip"
            keys, key_rows = self._own_keys()
            if rows and not cut.is_shared:
                self._keys = Keys.listed(keys, key_rows, rows, missing)
            else:
                self._keys = Keys.listed(keys, None, max(rows, len(keys)), missing)
                self._key_rows = key_rows
            rows = self._keys.table_rows
        self.shape = replace(table.shape, rows=rows)

    def saved_rows(self, start: int, stop: int) -> Ints:
        """Return which saved rows are the shard's `start` to `stop`, with -1 for a free row."""
        if not isinstance(self.cut, KeyPartition):
            return self.cut.rows_of(self._part, start, stop)
        if self._keys is None or self._key_rows is None:
            return np.arange(start, stop)
        rows, own = np.full(stop - start, -1), self._key_rows[start:stop]
        rows[: len(own)] = own
        if stop > self._keys.max_rows:
            rows[-1] = self.saved_table.shape.rows - 1
        return rows

    def table(self, read: Callable[[int, int], Packed]) -> Table:
        """Return the shard's table. Padding ids never reach a shard, so it has none."""
        # A tier in place is allowed only where a shard has all of a table's rows or none.
        parts = self.saved_table._source.parts if self.shape == self.saved_table.shape else None
        return Table._from_reader(self.shape, read, source=parts, keys=self._keys)

    def heat(self, saved: TableHeat) -> TableHeat:
        """Return the heat of the shard's pages: each row brings its share of its saved page's."""
        shape, pieces = self.shape, [np.empty(0)]
        by_page = saved.by_page(self.saved_table.shape.pages)
        for start, stop in ranges(0, shape.rows, max(_STEP_ROWS, shape.page_rows)):
            rows, by_row = self.saved_rows(start, stop), np.zeros(stop - start)
            by_row[rows >= 0] = by_page[rows[rows >= 0] >> shape.page_shift]
            firsts = np.arange(0, len(by_row), shape.page_rows)
            pieces.append(np.add.reduceat(by_row, firsts) / np.diff(firsts, append=len(by_row)))
        return TableHeat.of(shape.page_rows, np.concatenate(pieces).astype(np.float32))

    def read(self, rows: Ints, places: Ints, out: Packed) -> None:
        """Set ``out[place]`` to the saved row ``rows[place]``, for `places` in the save's order."""
        wanted, step, done = rows[places], ceil_div(READ_BYTES, self.shape.row_bytes), 0
        while done < len(wanted):
            first = int(wanted[done])
            end = int(np.searchsorted(wanted, first + step))
            stretch = self.saved_table._read_rows(first, int(wanted[end - 1]) + 1)
            out[places[done:end]], done = stretch[wanted[done:end] - first], end

    def _own_keys(self) -> tuple[Ints, Ints]:
        """Return the shard's keys and their saved rows, without ever holding all the table's."""
        saved, pieces = self.saved_table._keys, [np.empty((2, 0), np.int64)]
        assert saved is not None
        for span in ranges(0, saved.max_rows if self.cut.part_rows[self._part] else 0, _STEP_ROWS):
            keys, rows = saved.read(*span)
            is_own = self.cut.locate(keys)[0] == self._part
            pieces.append(np.stack([keys[is_own], rows[is_own]]))
        keys, rows = np.hstack(pieces)
        return keys, rows


class Window(NamedTuple):
    """A range of a saved table's rows, which one shard reads for all."""

    table: int
    start: int
    stop: int


def windows_to_scatter(tables: Mapping[str, Table], partition: Partition) -> Iterator[Window]:
    """Cut up, in order, each table that more than one shard has rows of."""
    # More shards get smaller pieces of a window, so theirs are larger.
    most_bytes = min(max(partition.parts, 8), 64) * MIB
    for number, table in enumerate(tables.values()):
        share_bytes = max(ceil_div(table.shape.total_bytes, partition.parts), _LEAST_WINDOW_BYTES)
        step = ceil_div(min(share_bytes, most_bytes), table.shape.row_bytes)
        if partition.tables[number].is_shared:
            yield from (Window(number, *span) for span in ranges(0, table._info.rows, step))


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range into pieces of `step`."""
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
