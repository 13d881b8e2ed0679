"""The calls of a store, answered by shards wherever they run."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.files import check_path
from tierstore._keys.given import read_keys
from tierstore._shards.choice import Chooser
from tierstore._shards.fleet import Fleet, Transport
from tierstore._shards.generation import Generation
from tierstore._shards.loading import ShardSpec, windows_to_deal
from tierstore._shards.serving import Serving
from tierstore._shards.stats import Counters, ShardedStats
from tierstore._store.options import Options
from tierstore._store.requests import (
    TableInfo,
    bag_request,
    batch_request,
    check_out,
    gather_out,
    gather_request,
    out_array,
)
from tierstore._store.saving import read_store
from tierstore._store.tier import resolve_tiers
from tierstore.policies import make_policy

MAX_SHARDS = 4096


def for_shard(setting: Any, shard: int) -> Any:
    """Return a shard's value of a setting, which may be a function of the shard's number."""
    return setting(shard) if callable(setting) and not hasattr(setting, "step") else setting


class Front:
    """Checks a call as a store does, splits it, and merges the answers.

    Every argument that can be checked here is checked before `start` is asked for the shards.
    """

    _reading: Serving

    def __init__(
        self,
        start: Callable[[int], Transport],
        path: str | os.PathLike[str],
        tiers: Any = None,
        policy: Any = "cxl-aware",
        *,
        shards: int,
        partitioning: str | None = None,
        profile: Any = None,
        capacity: Any = None,
        timeout_seconds: float | None = None,
        **options: Any,
    ) -> None:
        shards = check_int("shards", shards, 1, MAX_SHARDS)
        if timeout_seconds is not None:
            timeout_seconds = check_float("timeout_seconds", timeout_seconds, 0.001, 1e9)
        options = {"threads": 1} | options  # several shards may share a node's CPUs
        checked = Options.checked(0, **options)
        self._skips = checked.out_of_range == "skip"
        self._chooser = Chooser(shards, partitioning, profile, capacity, checked.seed)
        self._settings = [(*self._setting(tiers, policy, n), options) for n in range(shards)]
        self._timeout_seconds, self._counters = timeout_seconds, Counters(shards)
        self._numbers = itertools.count()
        prepare, transport = self._plan(path), start(shards)
        try:
            self._reading = Serving(transport, prepare(transport), timeout_seconds)
            self._reading.generation.fleet.load(is_first=True)
        except BaseException:
            transport.close()
            raise

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        """The whole tables, as in `Store.tables`."""
        return MappingProxyType(self._reading.generation.tables)

    def lookup(
        self,
        table: str,
        indices: Any,
        offsets: Any = None,
        *,
        mode: str | None = None,
        per_sample_weights: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """Pool bags of one table's rows, as `Store.lookup` does."""

        def pool(generation: Generation) -> NDArray[np.float32]:
            features = generation.features.for_bags(table, mode, padding_idx)
            if per_sample_weights is not None:
                features.check_weighted()
            request = bag_request(indices, offsets, per_sample_weights, include_last_offset)
            return generation.pool(features, request, out)

        return self._reading.read(pool)

    def lookup_batch(
        self,
        indices: Any,
        offsets: Any,
        *,
        tables: Sequence[str] | None = None,
        per_sample_weights: Any = None,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """Pool the bags of many features in one call, as `Store.lookup_batch` does."""

        def pool(generation: Generation) -> NDArray[np.float32]:
            features = generation.features.for_batch(tables)
            if per_sample_weights is not None:
                features.check_weighted()
            request = batch_request(indices, offsets, per_sample_weights, len(features.names))
            return generation.pool(features, request, out)

        return self._reading.read(pool)

    def gather(self, table: str, ids: Any, *, out: Any = None) -> NDArray[Any]:
        """Return rows unpooled, as `Store.gather` does."""

        def gather(generation: Generation) -> NDArray[Any]:
            if out is None:
                features = generation.features.for_rows(table)
            else:
                features = generation.features.for_rows_in(table, (target := out_array(out)).dtype)
            keys, width = read_keys("ids", ids), features.width
            request = gather_request(keys, ids)
            if out is None:
                return generation.pool(features, request).reshape(*keys.shape, width)
            matrix = check_out(gather_out(target, keys, width), request, width, target.dtype)
            matrix[...] = generation.pool(features, request)
            return target

        return self._reading.read(gather)

    def upsert(self, table: str, keys: Any, rows: Any) -> None:
        """Add or replace the rows of keys, as `Store.upsert` does, on each shard that has any.

        The change is made once, even if a shard dies or this call times out. It is not saved.
        """
        self._reading.write(lambda generation: generation.upsert(table, keys, rows))

    def delete(self, table: str, keys: Any) -> None:
        """Remove keys, as `Store.delete` does. It is made once, as `upsert` is."""
        self._reading.write(lambda generation: generation.delete(table, keys))

    def reload(self, source: str | os.PathLike[str], *, atomic: bool = True) -> None:
        """Serve another save. Each call sees the old tables or the new, never both.

        With `atomic`, each shard holds both for a while, and a failure changes nothing. Without,
        the save is checked whole, the old rows are freed, and calls wait for the new ones.
        """
        if isinstance(source, Mapping):
            raise InvalidTypeError(
                "a sharded store reloads only from a save, which a restarted shard can read again"
            )
        serving, atomic = self._reading, check_bool("atomic", atomic)
        serving.replace(lambda: self._plan(source)(serving.transport), atomic=atomic)

    def rebalance(self) -> None:
        """Run one epoch of every shard's policy, and return when the moves are done."""
        self._reading.read(lambda generation: generation.fleet.ask_all("rebalance"))

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier within its shard."""
        return self._reading.read(lambda generation: generation.placement(table))

    def stats(self) -> ShardedStats:
        """Return the fields of `Store.stats` for the whole, and in ``shards`` each one's load."""
        reports = self._reading.read(lambda generation: generation.fleet.ask_all("report"))
        return self._counters.combine(
            reports, self._reading.transport.restarts, self._reading.reloads
        )

    def close(self) -> None:
        """End the shards; a call that is waiting for one raises. Safe to repeat."""
        self._reading.close()

    def __enter__(self) -> Self:
        self._reading.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a sharded store cannot be pickled or copied: share it by threads")

    def _setting(self, tiers: Any, policy: Any, shard: int) -> tuple[Any, Any]:
        tiers, policy = for_shard(tiers, shard), for_shard(policy, shard)
        if tiers is not None:  # or else the shard discovers those of its own node
            tiers = resolve_tiers(tiers)
            if tiers[-1].in_place and self._chooser.partitioning != "table":
                raise InvalidValueError(
                    "a tier in place needs partitioning='table': only then do a shard's rows "
                    "lie together in the save"
                )
        make_policy(policy)  # a check: a name travels as it is, for the shard to resolve
        return tiers, policy

    def _plan(self, path: str | os.PathLike[str]) -> Callable[[Transport], Generation]:
        """Work out how a save will be served, before any shard hears of it."""
        with read_store(path) as saved:
            tables = {name: table._info for name, table in saved.tables.items()}
            partition = self._chooser.choose(tables)
            common = next(self._numbers), os.path.abspath(check_path(path)), saved.fingerprint
            specs = [ShardSpec(*common, partition, n, *own) for n, own in enumerate(self._settings)]
            windows = list(windows_to_deal(saved, partition))

        def prepare(transport: Transport) -> Generation:
            fleet = Fleet(transport, specs, windows, self._timeout_seconds)
            return Generation(tables, partition, fleet, self._counters, skips=self._skips)

        return prepare
