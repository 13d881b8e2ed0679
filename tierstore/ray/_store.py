"""A saved store, served by Ray actors."""

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError, StoreClosedError
from tierstore._base.files import check_path
from tierstore._engine.protocol import Policy
from tierstore._keys.given import read_keys
from tierstore._store import requests
from tierstore._store.options import Options
from tierstore._store.saving import read_store
from tierstore._store.tier import Tier, resolve_tiers
from tierstore.policies import make_policy
from tierstore.ray._cluster import Actors, ShardUnavailableError
from tierstore.ray._fleet import Fleet
from tierstore.ray._shard import ShardSpec
from tierstore.ray._shares import Partitioner, windows_to_scatter
from tierstore.ray._tables import CallCounts, ShardedStats, ShardedTables
from tierstore.traces import Trace

MAX_SHARDS = 4096


class ShardedStore:
    """The lookups and stats of a `Store`, over Ray actors that each hold a part of the rows.

    Each shard pools its own rows, and only partial results come back. They equal a single store's
    within float32 rounding. A shard that dies is started and loaded again; meanwhile a call waits
    or raises `ShardUnavailableError`, and never returns a partial sum. Threads may share a store.

    Keyed tables are partitioned by hash, unless tables are kept whole. Upserts and deletes are kept
    in a temporary file until the next `reload`, so that a restarted shard has them too.

    Parameters
    ----------
    path
        A file from `Store.save`. Every node must see it at this path, for as long as the store is
        open.
    tiers, policy
        As for `Store`, for each shard; or functions that give them for a shard's number. A
        capacity in percent is of the shard's rows.
    shards
        The number of actors.
    partitioning
        ``"table"`` keeps tables whole, ``"modulo"`` gives row ``r`` to shard ``r % shards``, and
        ``"balanced"`` evens out the traffic of `profile`. Default: ``"balanced"`` with a profile,
        and ``"modulo"`` without.
    profile
        A trace of these tables, or its path; for instance one from `Store.record`.
    capacity
        The most row bytes in a shard: one size for all, or a list. Default: no limit.
    address
        The cluster to join, unless the process is connected already. With None, Ray looks at
        ``RAY_ADDRESS``, then for a cluster on this machine, and otherwise starts one.
    actor_options
        Ray's options for each actor, such as ``{"num_cpus": 4}``, or a function that gives them
        for a shard's number. By default actors reserve nothing and are spread over the nodes.
    timeout_seconds
        How long a call waits for its shards, restarts included; None waits for ever. Opening and
        reloading have no limit.
    **options
        The keyword options of `Store`, for each shard. ``threads`` defaults to 1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tiers: Sequence[Tier] | Callable[[int], Sequence[Tier]] | None = None,
        policy: str | Policy | Callable[[int], str | Policy] = "cxl-aware",
        *,
        shards: int,
        partitioning: str | None = None,
        profile: Trace | str | os.PathLike[str] | None = None,
        capacity: int | str | Sequence[int | str | None] | None = None,
        address: str | None = None,
        actor_options: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None,
        timeout_seconds: float | None = 120.0,
        **options: Any,
    ) -> None:
        shards = check_int("shards", shards, 1, MAX_SHARDS)
        if timeout_seconds is not None:
            timeout_seconds = check_float("timeout_seconds", timeout_seconds, 0.001, 1e9)
        options = {"threads": 1} | options  # several shards may share a node's CPUs
        checked = Options.checked(**options)
        self._skips, self._timeout_seconds = checked.out_of_range == "skip", timeout_seconds
        self._partitioner = Partitioner(shards, partitioning, profile, capacity, checked.seed)
        self._settings = [(*self._setting(tiers, policy, n), options) for n in range(shards)]
        self._actors = Actors(address, [_for_shard(actor_options, n) for n in range(shards)])
        self._traffic, self._generations, self._reloads = CallCounts(shards), itertools.count(), 0
        self._pid, self._is_closed, self._is_serving = os.getpid(), False, True
        self._writing, self._changed = threading.Lock(), threading.Condition()
        self._running_calls = Counter[ShardedTables]()
        self._tables = self._prepare(path)  # the last check that needs no cluster
        try:
            self._actors.start()
            self._tables.fleet.load()
        except BaseException:
            self._actors.close()
            raise

    @property
    def tables(self) -> Mapping[str, requests.TableInfo]:
        """The whole tables, as in `Store.tables`."""
        return MappingProxyType(self._tables.tables)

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
        with self._serving() as served:
            features = served.features.for_bags(table, mode, padding_idx)
            if per_sample_weights is not None:
                features.check_weighted()
            request = requests.bag_request(
                indices, offsets, per_sample_weights, include_last_offset
            )
            return served.pool(features, request, out)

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
        with self._serving() as served:
            features = served.features.for_batch(tables)
            if per_sample_weights is not None:
                features.check_weighted()
            request = requests.batch_request(indices, offsets, per_sample_weights, features.count)
            return served.pool(features, request, out)

    def gather(self, table: str, ids: Any, *, out: Any = None) -> NDArray[Any]:
        """Return rows unpooled, as `Store.gather` does."""
        with self._serving() as served:
            if out is None:
                features = served.features.for_rows(table)
            else:
                out = requests.out_array(out)
                features = served.features.for_rows_in(table, out.dtype)
            request = requests.gather_request(keys := read_keys("ids", ids), ids)
            if out is None:
                return served.pool(features, request).reshape(*keys.shape, features.width)
            served.pool(features, request, requests.gather_out(out, keys, features.width))
            return out

    def upsert(self, table: str, keys: Any, rows: Any) -> None:
        """Add or replace the rows of keys, as `Store.upsert` does, on each shard that has any.

        The change is made once, even if a shard dies or this call times out. It is not saved.
        """
        with self._changing() as served:
            served.upsert(table, keys, rows)

    def delete(self, table: str, keys: Any) -> None:
        """Remove keys, as `Store.delete` does. It is made once, as `upsert` is."""
        with self._changing() as served:
            served.delete(table, keys)

    def reload(self, source: str | os.PathLike[str], *, atomic: bool = True) -> None:
        """Serve another save. Each call sees the old tables or the new, never both.

        With `atomic`, each shard holds both for a while, and a failure changes nothing. Without,
        the save is checked whole, the old rows are freed, and calls wait for the new ones.
        """
        if isinstance(source, Mapping):
            raise InvalidTypeError(
                "a sharded store reloads only from a save, which a restarted shard can read again"
            )
        atomic = check_bool("atomic", atomic)
        with self._changing() as old:
            new = self._prepare(source)
            try:
                if not atomic:
                    new.fleet.check()
                    self._is_serving = False
                    self._wait_for_calls(old)
                    new.fleet.drop_others()
                new.fleet.load()
                self._tables, self._reloads = new, self._reloads + 1
                self._wait_for_calls(old)
                old.fleet.journal.close()
            finally:  # after a failure, shards that have dropped the old tables load them if asked
                with self._changed:
                    self._is_serving = True
                    self._changed.notify_all()
                self._tables.fleet.drop_others()

    def rebalance(self) -> None:
        """Run one epoch of every shard's policy, and return when the moves are done."""
        with self._serving() as served:
            served.fleet.ask_all("rebalance")

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier within its shard."""
        with self._serving() as served:
            return served.placement(table)

    def stats(self) -> ShardedStats:
        """Return the fields of `Store.stats` for the whole, and in ``shards`` each one's load."""
        with self._serving() as served:
            return served.stats(self._actors.restarts, self._reloads)

    def close(self) -> None:
        """End the shards; a call that is waiting for one raises. Safe to repeat."""
        self._is_closed = True
        if os.getpid() == self._pid:  # a forked child must not end its parent's shards
            self._actors.close()
            self._tables.fleet.journal.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a sharded store cannot be pickled or copied: share it by threads")

    def _setting(self, tiers: Any, policy: Any, shard: int) -> tuple[Any, Any]:
        tiers, policy = _for_shard(tiers, shard), _for_shard(policy, shard)
        if tiers is not None:  # or else the shard discovers those of its own node
            tiers = resolve_tiers(tiers)
            if tiers[-1].in_place and self._partitioner.partitioning != "table":
                raise InvalidValueError(
                    "a tier in place needs partitioning='table': only then do a shard's rows "
                    "lie together in the save"
                )
        make_policy(policy)  # a check: a name travels as it is, for the shard to resolve
        return tiers, policy

    def _prepare(self, path: str | os.PathLike[str]) -> ShardedTables:
        """Work out how a save will be served, before any shard hears of it."""
        with read_store(path) as saved:
            tables = {name: table._info for name, table in saved.tables.items()}
            partition = self._partitioner.choose(tables)
            common = next(self._generations), os.path.abspath(check_path(path)), saved.fingerprint
            specs = [ShardSpec(*common, partition, n, *own) for n, own in enumerate(self._settings)]
            windows = list(windows_to_scatter(saved.tables, partition))
        fleet = Fleet(self._actors, specs, windows, self._timeout_seconds)
        return ShardedTables(tables, partition, fleet, self._traffic, self._skips)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[ShardedTables]:
        """Yield the present tables, which the shards keep until the block ends."""
        self._check_open()
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_serving, self._timeout_seconds):
                raise ShardUnavailableError(
                    f"the shards were still reloading after {self._timeout_seconds:g} s"
                )
            self._running_calls[served := self._tables] += 1
        try:
            yield served
        finally:
            with self._changed:
                self._running_calls -= Counter([served])  # which drops a count of 0
                self._changed.notify_all()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[ShardedTables]:
        """Yield the present tables, once any other change or reload has ended."""
        self._check_open()
        with self._writing:
            self._check_open()
            yield self._tables

    def _wait_for_calls(self, served: ShardedTables) -> None:
        with self._changed:
            self._changed.wait_for(lambda: served not in self._running_calls)

    def _check_open(self) -> None:
        if self._is_closed:
            raise StoreClosedError("the store is closed")
        if os.getpid() != self._pid:  # the connections' threads did not survive the fork
            raise StoreClosedError(
                "a sharded store serves only the process that opened it, not a forked child: "
                "share it by threads"
            )


def _for_shard(setting: Any, shard: int) -> Any:
    """Return a shard's value of a setting, which may be a function of the shard's number."""
    return setting(shard) if callable(setting) and not hasattr(setting, "step") else setting
