"""What a sharded store reports: a store's statistics, summed, and each shard's own."""

import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._partitions.splitting import PartAnswer, SplitBatch
from tierstore._store.stats import Stats, TableStats, TierStats, Usage, split_lookups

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


class TrafficCounts:
    """Counts the round trips that succeeded. The caller keeps them, so they outlive any shard."""

    def __init__(self, parts: int) -> None:
        self._lock = threading.Lock()
        self._lookups, self._skipped = Counter[str](), Counter[str]()
        self._parts = np.zeros((parts, 3), np.int64)  # reads, bytes sent, bytes received

    def add(self, split: SplitBatch, answers: dict[int, PartAnswer]) -> None:
        """Count one round trip."""
        bags = split.bags
        lookups = bags.sizes.reshape(len(bags.features), bags.samples).sum(axis=1).tolist()
        counts = zip(bags.features, lookups, bags.skipped.tolist(), strict=True)
        with self._lock:
            for feature, read, skipped in counts:
                self._lookups[feature.name] += read
                self._skipped[feature.name] += skipped
            for part, request in split.requests.items():
                self._parts[part] += split.loads[part], request.nbytes, answers[part].nbytes

    def combine(
        self, reports: Sequence[tuple[str, int, Stats]], restarts: Sequence[int], reloads: int
    ) -> ShardedStats:
        """Return the stats of the whole, given each shard's host, process id and stats."""
        with self._lock:
            lookups, skipped = self._lookups.copy(), self._skipped.copy()
            parts = self._parts.tolist()
        stores = [store for _, _, store in reports]
        tier_names = list(dict.fromkeys(name for store in stores for name in store.tiers))
        tables = {
            name: _table([s.tables[name] for s in stores], tier_names, lookups[name], skipped[name])
            for name in stores[0].tables
        }
        tiers = {
            name: _sum(
                TierStats,
                [store.tiers[name] for store in stores if name in store.tiers],
                lookups=sum(table.tiers[name].lookups for table in tables.values()),
            )
            for name in tier_names
        }
        return _sum(
            ShardedStats,
            stores,
            lookups=sum(table.lookups for table in tables.values()),
            skipped_ids=sum(table.skipped_ids for table in tables.values()),
            tiers=tiers,
            tables=tables,
            owner_pid=os.getpid(),
            processes=1,
            generation=reloads,
            shards=[
                ShardStats(host, pid, restarted, reads, sent, received, store)
                for (host, pid, store), restarted, (reads, sent, received) in zip(
                    reports, restarts, parts, strict=True
                )
            ],
        )


def _table(each: list[TableStats], tier_names: list[str], lookups: int, skipped: int) -> TableStats:
    """Sum a table, and split its exact `lookups` between tiers as the shards' reads were."""
    usages = [_sum(Usage, [t.tiers[name] for t in each if name in t.tiers]) for name in tier_names]
    was_read = any(usage.lookups for usage in usages)
    weights = [usage.lookups if was_read else usage.resident_bytes for usage in usages]
    shares = split_lookups(np.array([lookups]), np.array([weights]))[0]
    tiers = {
        name: dataclasses.replace(usage, lookups=int(share))
        for name, usage, share in zip(tier_names, usages, shares, strict=True)
    }
    return _sum(TableStats, each, lookups=lookups, skipped_ids=skipped, tiers=tiers)


def _sum(kind: Any, items: Sequence[Any], **given: Any) -> Any:
    """Build the dataclass `kind`. A field that is not `given` combines those of `items`.

    Numbers add up, and a flag or a name is that of any item. None is passed over.
    """
    for name in {field.name for field in dataclasses.fields(kind)} - given.keys():
        values = [value for item in items if (value := getattr(item, name)) is not None]
        combine: Any = max if values and isinstance(values[0], bool | str) else sum
        given[name] = _COMBINED_BY.get(name, combine)(values) if values else None
    return kind(**given)
