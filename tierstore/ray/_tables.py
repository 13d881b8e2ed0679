"""One save as its shards serve it: checked requests in, whole results and statistics out."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tierstore._base.arrays import as_real_array
from tierstore._base.errors import CapacityError
from tierstore._keys.given import read_keys
from tierstore._keys.index import check_room
from tierstore._partitions import splitting
from tierstore._partitions.partition import Ints, KeyPartition, Partition
from tierstore._partitions.splitting import FeatureSpec, MergedBags, SplitBatch, merge_repeats
from tierstore._store import requests
from tierstore._store.owner.updates import encode_update
from tierstore._store.reader.features import FeatureCache, Features
from tierstore._store.requests import unknown_key
from tierstore._store.stats import Stats, TableStats, split_lookups
from tierstore.ray._fleet import Fleet
from tierstore.ray._shard import KeyChange, Pooled

# How the shards' values of a field make the whole's, where that is not a sum.
_COMBINED_BY = {"latency_ns": max, "huge_page_share": min}


@dataclass(frozen=True)
class ShardStats:
    """One shard. Bytes are those of the arrays that went to it and came back."""

    host: str
    pid: int
    restarts: int
    reads: int
    """Its load: the rows asked of it, a row counting once in each bag."""
    bytes_sent: int
    bytes_received: int
    store: Stats
    """Of its own store, which starts from zero after a restart or a reload."""


@dataclass(frozen=True, kw_only=True)
class ShardedStats(Stats):
    """The fields of a store's stats for all shards together, with tiers matched by name."""

    shards: list[ShardStats]


class CallCounts:
    """Counts of the calls that succeeded. The caller keeps them, so they outlive any shard."""

    def __init__(self, parts: int) -> None:
        self.lock = threading.Lock()
        self.lookups, self.skipped = Counter[str](), Counter[str]()
        self.by_part = np.zeros((parts, 3), np.int64)  # reads, bytes sent, bytes received


class ShardedTables:
    """The tables of one save, and the shards that hold them."""

    def __init__(
        self,
        tables: Mapping[str, requests.TableInfo],
        partition: Partition,
        fleet: Fleet,
        traffic: CallCounts,
        skips: bool,
    ) -> None:
        self.tables, self.features, self.fleet = tables, FeatureCache(tables), fleet
        self._partition, self._traffic, self._skips = partition, traffic, skips
        self._numbers = {name: number for number, name in enumerate(tables)}

    def pool(self, features: Features, request: requests.Request, out: Any = None) -> NDArray[Any]:
        """Return the pooled rows: ``[bags, features.width]``."""
        if out is not None:
            out = requests.check_out(out, request, features.width, features.element)
        # What is used must be what was checked, whatever the caller does to its arrays meanwhile.
        request = request._replace(ids=request.ids.astype(np.int64), offsets=request.offsets.copy())
        self._check(features, request, check_ids=False)
        offsets = request.all_offsets(features.count)
        batch = self._describe(features), request.ids, offsets, request.weights
        bags = merge_repeats(*batch)
        if bags.skipped.any() and not self._skips:
            self._check(features, request, check_ids=True)
        cut, answers = self._ask(bags)
        if any(answer.unknown for answer in answers.values()):  # a mean must not count those
            bags = merge_repeats(*batch, self._mark_unknown(features, request, answers))
            cut = replace(cut, bags=bags)
        result = splitting.merge(cut, {part: answer.values for part, answer in answers.items()})
        self._settle_nans(bags, result)
        self._count(bags)
        if out is None:
            return result
        out[...] = result
        return out

    def upsert(self, table: str, keys: object, rows: object) -> None:
        """Add or replace rows, once it is certain that every shard can take its own."""
        info, cut = self._keyed(table, "upsert")
        bits = read_keys("keys", keys).astype(np.int64)
        encode_update(table, requests.shape_of(info), bits, rows, keys)  # a check
        bits, values = bits.ravel(), as_real_array("rows", rows).reshape(-1, info.dim)
        parts = cut.locate(bits)[0]
        asked = {p: (table, bits[parts == p]) for p in cut.holders.tolist()}
        counts = self.fleet.ask("count_keys", asked)
        held, added = map(sum, zip(*counts.values(), strict=True))
        check_room(table, held, added, info.rows)
        for part, (held, added) in counts.items():
            if added and held + added > cut.part_rows[part]:
                raise CapacityError(
                    f"table {table!r}: shard {part} has room for {cut.part_rows[part]} keys, and "
                    f"the hash gives it {held + added}; open the store with another seed"
                )
        self._change(table, bits, parts, values)

    def delete(self, table: str, keys: object) -> None:
        """Remove keys from the shards that would have them."""
        _, cut = self._keyed(table, "delete")
        bits = read_keys("keys", keys).astype(np.int64).ravel()
        self._change(table, bits, cut.locate(bits)[0], None)

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier within its shard."""
        cut = self._partition.tables[self._numbers[requests.check_table_name(table, self.tables)]]
        each = self.fleet.ask_all("placement", table)
        if isinstance(cut, KeyPartition):
            return np.concatenate(each)  # the rows have numbers only within their shards
        tiers = np.empty(self.tables[table].rows, np.uint8)
        for part, own in enumerate(each):
            tiers[cut.rows_of(part)] = own
        return tiers

    def stats(self, restarts: Sequence[int], reloads: int) -> ShardedStats:
        """Return the shards' own stats together, with the lookups as the caller made them."""
        reports, traffic = self.fleet.ask_all("report"), self._traffic
        whole = _combine([store for _, _, store in reports])
        with traffic.lock:
            by_part = traffic.by_part.tolist()
            tables = {
                name: _recount(table, traffic.lookups[name], traffic.skipped[name])
                for name, table in whole.tables.items()
            }
        tiers = {
            name: replace(tier, lookups=sum(table.tiers[name].lookups for table in tables.values()))
            for name, tier in whole.tiers.items()
        }
        own = {
            "lookups": sum(table.lookups for table in tables.values()),
            "skipped_ids": sum(table.skipped_ids for table in tables.values()),
            "tiers": tiers,
            "tables": tables,
            "owner_pid": os.getpid(),
            "processes": 1,
            "generation": reloads,
        }
        shards = [
            ShardStats(host, pid, restarted, reads, sent, received, store)
            for (host, pid, store), restarted, (reads, sent, received) in zip(
                reports, restarts, by_part, strict=True
            )
        ]
        return ShardedStats(**vars(whole) | own, shards=shards)

    def _keyed(self, table: str, action: str) -> tuple[requests.TableInfo, KeyPartition]:
        requests.check_keyed(table, self.tables, action)
        cut = self._partition.tables[self._numbers[table]]
        assert isinstance(cut, KeyPartition)
        return self.tables[table], cut

    def _change(self, table: str, keys: Ints, parts: Ints, rows: NDArray[Any] | None) -> None:
        changes = {}
        for part in np.unique(parts).tolist():
            own = parts == part
            changes[part] = KeyChange(table, keys[own], None if rows is None else rows[own])
        self.fleet.change(changes)

    def _check(self, features: Features, request: requests.Request, *, check_ids: bool) -> None:
        if fault := requests.find_fault(request, features.names, self.tables, check_ids=check_ids):
            raise fault

    def _describe(self, features: Features) -> list[FeatureSpec]:
        paddings = features.records["padding"].tolist()
        described = []
        for name, mode, padding in zip(features.names, features.modes, paddings, strict=True):
            info = self.tables[name]
            padding = padding if 0 <= padding < info.rows else None
            how = mode, padding, info.max_rows is not None
            described.append(FeatureSpec(self._numbers[name], name, info.rows, info.dim, *how))
        return described

    def _ask(self, bags: MergedBags) -> tuple[SplitBatch, dict[int, Pooled]]:
        cut = splitting.split(self._partition, bags)
        answers = self.fleet.ask("pool", {part: (sent,) for part, sent in cut.requests.items()})
        with self._traffic.lock:
            for part, (values, unknown) in answers.items():
                received = values.nbytes + sum(keys.nbytes for keys in unknown.values())
                self._traffic.by_part[part] += cut.loads[part], cut.requests[part].nbytes, received
        return cut, answers

    def _mark_unknown(
        self, features: Features, request: requests.Request, answers: Mapping[int, Pooled]
    ) -> NDArray[np.bool_]:
        """Mark the keys that the shards lacked, or raise for the first whose table asks for it."""
        marks, bounds = np.zeros(len(request.ids), bool), request.feature_offsets(features.count)
        for name, first, stop in zip(features.names, bounds, bounds[1:], strict=False):
            if lacked := [a.unknown[name] for a in answers.values() if name in a.unknown]:
                marks[first:stop] = pc.is_in(request.ids[first:stop], pa.array(np.hstack(lacked)))
                if self.tables[name].missing == "raise" and marks[first:stop].any():
                    raise unknown_key(name, request.given, int(first + marks[first:].argmax()))
        return marks

    def _settle_nans(self, bags: MergedBags, out: NDArray[Any]) -> None:
        """Work out again, from their single rows, the maximums in `out` that hold a NaN.

        A store keeps a NaN only from the first row of a bag. A part does the same with its own
        first row, and so hides the others' values, which no merge can bring back.
        """
        column = 0
        for index, feature in enumerate(bags.features):
            maximums, column = out[:, column : column + feature.dim], column + feature.dim
            if feature.mode != "max":
                continue
            offsets = bags.feature_offsets(index)
            lengths = np.diff(offsets)
            unsure = np.isnan(maximums).any(axis=1) & (lengths > 1)
            if not unsure.any():
                continue
            rows = bags.rows[offsets[0] : offsets[-1]][np.repeat(unsure, lengths)]
            cut, answers = self._ask(merge_repeats([feature], rows, np.arange(len(rows) + 1)))
            values = splitting.merge(cut, {part: answer.values for part, answer in answers.items()})
            firsts = np.cumsum(lengths[unsure]) - lengths[unsure]
            greatest = np.fmax.reduceat(values, firsts)
            maximums[unsure] = np.where(np.isnan(values[firsts]), values[firsts], greatest)

    def _count(self, bags: MergedBags) -> None:
        lookups = bags.sizes.reshape(len(bags.features), bags.samples).sum(axis=1).tolist()
        counts = zip(bags.features, lookups, bags.skipped.tolist(), strict=True)
        with self._traffic.lock:
            for feature, read, skipped in counts:
                self._traffic.lookups[feature.name] += read
                self._traffic.skipped[feature.name] += skipped


def _recount(table: TableStats, lookups: int, skipped: int) -> TableStats:
    """Give a table its exact counts, and split them between tiers as the shards' reads were."""
    was_read = any(usage.lookups for usage in table.tiers.values())
    weights = [u.lookups if was_read else u.resident_bytes for u in table.tiers.values()]
    shares = split_lookups(np.array([lookups]), np.array([weights]))[0].tolist()
    tiers = {n: replace(u, lookups=shares[at]) for at, (n, u) in enumerate(table.tiers.items())}
    return replace(table, lookups=lookups, skipped_ids=skipped, tiers=tiers)


def _combine(each: Sequence[Any], field: str = "") -> Any:
    """Return one value for those that the shards have of a field. None is passed over.

    Records and mappings are combined by name. Numbers add up, and a flag or a name is any shard's.
    """
    if not (values := [value for value in each if value is not None]):
        return None
    if isinstance(first := values[0], dict):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _combine([value.get(name) for value in values], name) for name in names}
    if is_dataclass(first):
        return replace(values[0], **_combine(list(map(vars, values))))
    combine: Any = _COMBINED_BY.get(field, max if isinstance(first, bool | str) else sum)
    return combine(values)
