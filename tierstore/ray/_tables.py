"""One save as its shards serve it: checked requests in, whole results out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_real_array
from tierstore._base.errors import CapacityError, UnsupportedError
from tierstore._keys.given import read_keys
from tierstore._keys.index import check_room
from tierstore._partitions.bags import FeatureSpec, Floats, Ints, MergedBags, merge_repeats
from tierstore._partitions.partition import KeyPartition, Partition
from tierstore._partitions.splitting import PartAnswer, SplitBatch, merge, split
from tierstore._store import requests
from tierstore._store.keyed import unknown_key
from tierstore._store.owner.updates import encode_update
from tierstore._store.reader.features import FeatureCache, Features
from tierstore.ray._fleet import Fleet
from tierstore.ray._shard import KeyChange
from tierstore.ray._stats import TrafficCounts


class ShardedTables:
    """The tables of one save, and the shards that hold them."""

    def __init__(
        self,
        tables: Mapping[str, requests.TableInfo],
        partition: Partition,
        fleet: Fleet,
        counters: TrafficCounts,
        *,
        skips: bool,
    ) -> None:
        self.tables, self.features, self.fleet = tables, FeatureCache(tables), fleet
        self._partition, self._counters, self._skips = partition, counters, skips
        self._numbers = {name: number for number, name in enumerate(tables)}

    def pool(self, features: Features, request: requests.Request, out: object = None) -> Floats:
        """Return the pooled rows: ``[bags, features.width]``."""
        target = None if out is None else requests.check_out(out, request, features.width)
        # The offsets that are used must be the ones that were checked, whatever the caller does.
        request = request._replace(offsets=request.offsets.copy())
        if fault := requests.find_fault(request, features.names, self.tables, check_ids=False):
            raise fault
        ids, offsets = request.ids, request.all_offsets(len(features.names))
        described = self._describe(features)
        bags = merge_repeats(
            described, ids, offsets, request.weights, skip=self._skips, given=request.given
        )
        cut, answers = self._ask(bags)
        if any(len(answer.unknown) for answer in answers.values()):
            unknown = _unknown_entries(cut, answers)
            self._raise_if_asked(bags, unknown, request)
            cut = replace(cut, bags=bags.without(unknown))
        result = self._merge(cut, answers)
        self._settle_nans(cut.bags, result)
        if target is None:
            return result
        target[...] = result
        return target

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

    def _keyed(self, table: str, action: str) -> tuple[requests.TableInfo, KeyPartition]:
        info = self.tables[requests.check_table_name(table, self.tables)]
        cut = self._partition.tables[self._numbers[table]]
        if not isinstance(cut, KeyPartition):
            raise UnsupportedError(
                f"{action} needs a keyed table, and {table!r} is numbered: build it as "
                "Table(weights, keys=...)"
            )
        return info, cut

    def _change(self, table: str, keys: Ints, parts: Ints, rows: NDArray[Any] | None) -> None:
        changes = {}
        for part in np.unique(parts).tolist():
            own = parts == part
            changes[part] = KeyChange(table, keys[own], None if rows is None else rows[own])
        self.fleet.change(changes)

    def _ask(self, bags: MergedBags) -> tuple[SplitBatch, dict[int, PartAnswer]]:
        cut = split(self._partition, bags)
        return cut, self.fleet.ask("pool", {part: (r,) for part, r in cut.requests.items()})

    def _merge(self, cut: SplitBatch, answers: dict[int, PartAnswer]) -> Floats:
        self._counters.add(cut, answers)
        return merge(cut, {part: answer.values for part, answer in answers.items()})

    def _settle_nans(self, bags: MergedBags, out: Floats) -> None:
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
            count = len(rows)
            singles = MergedBags(
                features=[feature],
                samples=count,
                rows=rows,
                weights=np.ones(count, np.float32),
                offsets=np.arange(count + 1),
                sizes=np.zeros(count, np.int64),  # the caller made no more lookups
                skipped=np.zeros(1, np.int64),
                repeats=np.zeros(count, np.int64),
            )
            values = self._merge(*self._ask(singles))
            firsts = np.cumsum(lengths[unsure]) - lengths[unsure]
            greatest = np.fmax.reduceat(values, firsts)
            maximums[unsure] = np.where(np.isnan(values[firsts]), values[firsts], greatest)

    def _raise_if_asked(self, bags: MergedBags, unknown: Ints, request: requests.Request) -> None:
        """Raise for the first of the `unknown` entries whose table has ``missing="raise"``."""
        for number, feature in enumerate(bags.features):
            own = unknown[slice(*np.searchsorted(unknown, bags.feature_offsets(number)[[0, -1]]))]
            if len(own) and self.tables[feature.name].missing == "raise":
                first = request.all_offsets(len(bags.features))[number * bags.samples]
                position = first + np.argmax(request.ids[first:] == bags.rows[own[0]])
                raise unknown_key(feature.name, request.given, int(position))

    def _describe(self, features: Features) -> list[FeatureSpec]:
        paddings = features.records["padding"].tolist()
        described = []
        for name, mode, padding in zip(features.names, features.modes, paddings, strict=True):
            info = self.tables[name]
            padding = padding if 0 <= padding < info.rows else None
            how = mode, padding, info.max_rows is not None
            described.append(FeatureSpec(self._numbers[name], name, info.rows, info.dim, *how))
        return described


def _unknown_entries(cut: SplitBatch, answers: Mapping[int, PartAnswer]) -> Ints:
    """Return, in order, the entries of the batch whose keys the shards did not have."""
    by_part, starts = np.argsort(cut.parts, kind="stable"), np.cumsum(cut.loads) - cut.loads
    return np.sort(by_part[np.concatenate([starts[p] + a.unknown for p, a in answers.items()])])
