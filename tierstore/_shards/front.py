"""The calls of a store, answered by shards wherever they run."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError, StoreClosedError
from tierstore._base.files import check_path
from tierstore._shards.bags import Floats
from tierstore._shards.choice import Chooser
from tierstore._shards.fleet import Fleet, ShardUnavailableError, Transport
from tierstore._shards.generation import Generation
from tierstore._shards.loading import ShardSpec, Window, windows_to_deal
from tierstore._shards.stats import Counters, ShardedStats
from tierstore._store import requests
from tierstore._store.options import Options
from tierstore._store.saving import read_store
from tierstore._store.tier import resolve_tiers
from tierstore.policies import make_policy

MAX_SHARDS = 4096


class _Plan(NamedTuple):
    """How a save will be served, worked out before any shard hears of it."""

    tables: dict[str, requests.TableInfo]
    specs: list[ShardSpec]
    windows: list[Window]


def for_shard(setting: Any, shard: int) -> Any:
    """Return a shard's value of a setting, which may be a function of the shard's number."""
    return setting(shard) if callable(setting) and not hasattr(setting, "step") else setting


class Front:
    """Checks a call as a store does, splits it, and merges the answers.

    Every argument that can be checked here is checked before `start` is asked for the shards.
    """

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
        self._skips = Options.checked(0, **options).out_of_range == "skip"
        self._chooser = Chooser(shards, partitioning, profile, capacity)
        self._settings = [(*self._setting(tiers, policy, n), options) for n in range(shards)]
        self._timeout_seconds, self._counters = timeout_seconds, Counters(shards)
        self._numbers, self._closed, self._pid = itertools.count(), False, os.getpid()
        self._writing, self._turn = threading.Lock(), threading.Condition()
        self._in_use: list[Generation] = []  # once for each running call
        self._is_paused = False
        plan = self._plan(path)
        self._transport = start(shards)
        try:
            self._generation = self._prepare(plan)
            self._generation.fleet.load(plan.windows, is_first=True)
        except BaseException:
            self._transport.close()
            raise

    @property
    def tables(self) -> Mapping[str, requests.TableInfo]:
        """The whole tables, as in `Store.tables`."""
        return MappingProxyType(self._generation.tables)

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
    ) -> Floats:
        """Pool bags of one table's rows, as `Store.lookup` does."""
        with self._serving() as generation:
            features = generation.features.for_bags(table, mode, padding_idx)
            if per_sample_weights is not None:
                features.check_weighted()
            request = requests.bag_request(
                indices, offsets, per_sample_weights, include_last_offset
            )
            return generation.pool(features, request, out)

    def lookup_batch(
        self,
        indices: Any,
        offsets: Any,
        *,
        tables: Sequence[str] | None = None,
        per_sample_weights: Any = None,
        out: Any = None,
    ) -> Floats:
        """Pool the bags of many features, as `Store.lookup_batch` does, in one round trip."""
        with self._serving() as generation:
            features = generation.features.for_batch(tables)
            if per_sample_weights is not None:
                features.check_weighted()
            request = requests.batch_request(
                indices, offsets, per_sample_weights, len(features.names)
            )
            return generation.pool(features, request, out)

    def gather(self, table: str, ids: Any) -> Floats:
        """Return rows unpooled, as `Store.gather` does."""
        with self._serving() as generation:
            features, array = generation.features.for_rows(table), requests.index_array("ids", ids)
            request = requests.bag_request(array.reshape(-1, 1), None, None, False)
            return generation.pool(features, request).reshape(*array.shape, features.width)

    def reload(self, source: str | os.PathLike[str], *, atomic: bool = True) -> None:
        """Serve another save. Each call sees the old tables or the new, never both.

        With `atomic`, each shard holds both for a while, and a failure changes nothing. Without,
        the save is checked whole, the old rows are freed, and calls wait for the new ones.
        """
        self._check_open()
        if isinstance(source, Mapping):
            raise InvalidTypeError(
                "a sharded store reloads only from a save, which a restarted shard can read again"
            )
        atomic = check_bool("atomic", atomic)
        with self._writing:
            plan = self._plan(source)
            old, new = self._generation, self._prepare(plan)
            try:
                if not atomic:
                    new.fleet.check()
                    self._drain(old, pause=True)
                    new.fleet.drop_others()
                new.fleet.load(plan.windows, is_first=False)
                self._generation = new
                self._drain(old, pause=False)
                old.fleet.close()
            finally:
                self._drain(None, pause=False)
                self._generation.fleet.drop_others()

    def rebalance(self) -> None:
        """Run one epoch of every shard's policy, and return when the moves are done."""
        with self._serving() as generation:
            generation.fleet.ask_all("rebalance")

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier within its shard."""
        with self._serving() as generation:
            return generation.placement(table)

    def stats(self) -> ShardedStats:
        """Return the fields of `Store.stats` for the whole, and in ``shards`` each one's load."""
        with self._serving() as generation:
            reports = generation.fleet.ask_all("report")
        return self._counters.combine(reports, self._transport.restarts)

    def close(self) -> None:
        """End the shards; a call that is waiting for one raises. Safe to repeat."""
        self._closed = True
        if os.getpid() == self._pid:  # a forked child must not end its parent's shards
            self._transport.close()
            self._generation.fleet.close()

    def __enter__(self) -> Self:
        self._check_open()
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

    def _plan(self, path: str | os.PathLike[str]) -> _Plan:
        with read_store(path) as saved:
            tables = {
                name: requests.TableInfo(
                    t.shape.rows,
                    t.shape.dim,
                    t.shape.dtype,
                    t.mode,
                    t.shape.page_rows,
                    t.padding_idx,
                )
                for name, t in saved.tables.items()
            }
            partition = self._chooser.choose(tables)
            common = next(self._numbers), os.path.abspath(check_path(path)), saved.fingerprint
            specs = [ShardSpec(*common, partition, n, *own) for n, own in enumerate(self._settings)]
            return _Plan(tables, specs, list(windows_to_deal(saved, partition)))

    def _prepare(self, plan: _Plan) -> Generation:
        fleet = Fleet(self._transport, plan.specs, self._timeout_seconds)
        partition = plan.specs[0].partition
        return Generation(plan.tables, partition, fleet, self._counters, skips=self._skips)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[Generation]:
        """Yield the present generation, which the shards keep until the block ends."""
        self._check_open()
        with self._turn:
            if not self._turn.wait_for(lambda: not self._is_paused, self._timeout_seconds):
                raise ShardUnavailableError(
                    f"the shards were still reloading after {self._timeout_seconds:g} s"
                )
            self._in_use.append(generation := self._generation)
        try:
            yield generation
        finally:
            with self._turn:
                self._in_use.remove(generation)
                self._turn.notify_all()

    def _drain(self, generation: Generation | None, *, pause: bool) -> None:
        """Hold new calls back or let them in, and wait for those that use `generation`."""
        with self._turn:
            self._is_paused = pause
            self._turn.notify_all()
            self._turn.wait_for(lambda: generation not in self._in_use)

    def _check_open(self) -> None:
        if self._closed:
            raise StoreClosedError("the store is closed")
        if os.getpid() != self._pid:  # the connections' threads did not survive the fork
            raise StoreClosedError(
                "a sharded store serves only the process that opened it, not a forked child: "
                "share it by threads"
            )
