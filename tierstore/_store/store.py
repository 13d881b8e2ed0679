"""The store's public face."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidTypeError
from tierstore._engine.engine import LatencySource
from tierstore._engine.protocol import Policy
from tierstore._store.options import Options
from tierstore._store.parts import Parts
from tierstore._store.provisioning import check_tables
from tierstore._store.requests import (
    NO_OFFSETS,
    NO_WEIGHTS,
    Request,
    TableInfo,
    bag_request,
    batch_request,
    index_array,
)
from tierstore._store.saving import read_store
from tierstore._store.stats import Stats
from tierstore._store.tier import Tier, resolve_tiers
from tierstore.policies import make_policy


class Store:
    """Embedding tables held in pages across tiers of memory. Any number of threads may share one.

    Results are float32, and bit-identical whatever the placement, page size or thread count.

    Parameters
    ----------
    tables
        For each name, a `Table`, or weights to make one of.
    tiers
        Fastest first. Default: DRAM, then the memory-only NUMA nodes nearest to it.
    policy
        A registered name, ``"module:Class"``, ``"file.py:Class"``, or a policy object.
    interval_seconds
        Between background epochs. With None, only `rebalance` moves pages.
    sample_rate
        The share of lookups that the policy sees: 1 for all, 0 for none. Default: all under light
        load, and evenly fewer under heavy load.
    migration_budget
        The bytes that one epoch may move.
    threads
        The most that share one call. Default: the CPUs that affinity and the container allow.
    threading
        ``"batch"`` splits the bags, ``"table"`` gives each thread whole tables, and ``"auto"``
        chooses, and keeps small calls on the caller's thread.
    pin
        Hold each thread to one of the allowed CPUs.
    out_of_range
        ``"raise"``, or ``"skip"`` such ids and count them in `stats`.
    seed
        For sampling and for the policy.
    """

    def __init__(
        self,
        tables: Mapping[str, Any],
        tiers: Sequence[Tier] | None = None,
        policy: str | Policy = "cxl-aware",
        *,
        interval_seconds: float | None = 1.0,
        sample_rate: float | None = None,
        migration_budget: int | str = "256MiB",
        threads: int | None = None,
        threading: str = "auto",
        pin: bool = False,
        out_of_range: str = "raise",
        seed: int = 0,
    ) -> None:
        self._build(
            tables,
            tiers,
            policy,
            interval_seconds=interval_seconds,
            sample_rate=sample_rate,
            migration_budget=migration_budget,
            threads=threads,
            threading=threading,
            pin=pin,
            out_of_range=out_of_range,
            seed=seed,
        )

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        tiers: Sequence[Tier] | None = None,
        policy: str | Policy = "cxl-aware",
        **options: Any,
    ) -> Self:
        """Open a saved store onto any tiers, with its hottest pages in the fastest.

        An in-place last tier reads the saved file itself. `options` are those of `Store`.
        """
        resolved = resolve_tiers(tiers)
        Options.checked(0, **options)  # like the policy, before a large file is read
        policy = make_policy(policy)
        with closing(read_store(path, in_place=resolved[-1].in_place)) as saved:
            store = cls.__new__(cls)
            store._build(saved.tables, resolved, policy, heat=saved.heat, **options)
            return store

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        """For each name: ``rows``, ``dim``, ``dtype``, ``mode``, ``page_rows``, ``padding_idx``."""
        return self._parts.tables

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
        """Pool bags of one table's rows, as ``torch.nn.functional.embedding_bag`` does.

        Parameters
        ----------
        table
            Its name.
        indices
            Row numbers: 1-D with `offsets`, or 2-D with one bag a row.
        offsets
            Where each bag starts in `indices`.
        mode, padding_idx
            Default: the table's.
        per_sample_weights
            A weight for each id, in mode ``"sum"``.
        include_last_offset
            Whether `offsets` ends with ``len(indices)``.
        out
            A float32 array to write to. Bad input leaves it as it was.

        Returns
        -------
        ndarray
            ``[bags, dim]``. An empty bag gives zeros.
        """
        self._writer.check_open()
        features = self._features.for_bags(table, mode, padding_idx)
        if per_sample_weights is not None:
            features.check_weighted()
        request = bag_request(indices, offsets, per_sample_weights, include_last_offset)
        return self._lookups.pool(features, request, out)

    def lookup_batch(
        self,
        indices: Any,
        offsets: Any,
        *,
        tables: Sequence[str] | None = None,
        per_sample_weights: Any = None,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """Pool the bags of many features in one call, in FBGEMM's and TorchRec's layout.

        Parameters
        ----------
        indices
            The ids of all features, one feature after another.
        offsets
            ``features * batch + 1`` of them: bag ``b`` of feature ``f`` is at ``f * batch + b``.
        tables
            Each feature's table; repeats are allowed. Default: every table, in order.
        per_sample_weights, out
            As for `lookup`.

        Returns
        -------
        ndarray
            ``[batch, sum of dims]``, in feature order.
        """
        self._writer.check_open()
        features = self._features.for_batch(tables)
        if per_sample_weights is not None:
            features.check_weighted()
        request = batch_request(indices, offsets, per_sample_weights, len(features.names))
        return self._lookups.pool(features, request, out)

    def gather(self, table: str, ids: Any) -> NDArray[np.float32]:
        """Return rows unpooled, in shape ``ids.shape + (dim,)``. A skipped id gives zeros."""
        self._writer.check_open()
        features, array = self._features.for_rows(table), index_array("ids", ids)
        request = Request(array.ravel(), NO_OFFSETS, array.size, 1, NO_WEIGHTS)
        return self._lookups.pool(features, request).reshape(*array.shape, features.width)

    def rebalance(self) -> None:
        """Run one epoch of the policy now, and return when its moves are done."""
        self._writer.run_epoch()

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier."""
        return self._writer.placement(table)

    def stats(self) -> Stats:
        """Return lookups, resident bytes, moves and overhead, in all and by tier and table."""
        return self._parts.stats()

    def update(self, table: str, ids: Any, rows: Any) -> None:
        """Replace the rows `ids` with ``[len(ids), dim]`` floats; the last of a repeated id wins.

        A running lookup sees each old row or its new one, and every later lookup sees the new.
        Bad input changes nothing.
        """
        self._writer.update(table, ids, rows)

    def record(
        self, path: str | os.PathLike[str], *, max_bytes: int | str | None = None
    ) -> AbstractContextManager[None]:
        """Write every thread's lookups, for the length of a ``with`` block, as a trace.

        No lookup waits for it. What it drops, to keep up or to keep to `max_bytes`, it counts.
        """
        self._writer.check_open()
        return self._parts.recordings.record(path, max_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows and the learnt heat to one file, atomically. Lookups go on meanwhile."""
        self._writer.save(path, self.tables)

    def close(self) -> None:
        """Wait for running calls, end the threads and give the memory back. Safe to repeat."""
        self._parts.close()

    def __enter__(self) -> Self:
        self._writer.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        tiers = ", ".join(f"{t.name!r}{' (emulated)' * t.emulated}" for t in self._parts.tiers)
        state = "" if self._writer.refusal is None else ", closed"
        return (
            f"<Store of {len(self.tables)} table{'s' * (len(self.tables) > 1)} on {tiers}{state}>"
        )

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a Store cannot be pickled or copied: use save() and Store.open()")

    def _build(
        self,
        tables: object,
        tiers: object,
        policy: Any,
        *,
        heat: NDArray[Any] | None = None,
        latencies: LatencySource | None = None,
        **options: Any,
    ) -> None:
        checked = check_tables(tables)
        settings = Options.checked(sum(t.shape.total_bytes for t in checked.values()), **options)
        parts = Parts(checked, resolve_tiers(tiers), make_policy(policy), settings, heat, latencies)
        self._parts, self._engine, self._memory = parts, parts.engine, parts.memory
        self._writer, self._features, self._lookups = parts.writer, parts.features, parts.lookups
        weakref.finalize(self, parts.stop_threads).atexit = False
