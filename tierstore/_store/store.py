"""The store's public face."""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_float
from tierstore._base.errors import InvalidTypeError, TierStoreError
from tierstore._engine.engine import LatencySource
from tierstore._engine.protocol import Policy
from tierstore._store.calls import Calls
from tierstore._store.handle import Handle
from tierstore._store.options import Options
from tierstore._store.owner.provisioning import check_tables
from tierstore._store.reader.reader import Reader
from tierstore._store.requests import TableInfo, batch_request
from tierstore._store.saving import read_store
from tierstore._store.segment.names import SharedName
from tierstore._store.stats import Stats
from tierstore._store.tier import Tier, resolve_tiers
from tierstore.policies import make_policy


class Store(Calls):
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
    share
        A name by which this user's other processes on this machine `attach`. Forked children are
        attached already, and the store pickles as its name.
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
        share: str | None = None,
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
            share=share,
        )

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        tiers: Sequence[Tier] | None = None,
        policy: str | Policy = "cxl-aware",
        *,
        share: str | None = None,
        **options: Any,
    ) -> Self:
        """Open a saved store onto any tiers, with its hottest pages in the fastest.

        An in-place last tier reads the saved file itself. `options` are those of `Store`.
        """
        resolved = resolve_tiers(tiers)
        Options.checked(0, **options)  # like the policy, before a large file is read
        policy = make_policy(policy)
        with closing(
            read_store(path, in_place=resolved[-1].in_place, direct=resolved[-1].direct)
        ) as saved:
            store = cls.__new__(cls)
            store._build(saved.tables, resolved, policy, heat=saved.heat, share=share, **options)
            return store

    @classmethod
    def attach(cls, name: str, *, timeout_seconds: float = 0, **options: Any) -> Self:
        """Read the store that another process shares under a name.

        It sees the owner's moves, updates and reloads, and its lookups steer the policy. If the
        owner ends it goes on serving, and follows the next owner of the name.

        Parameters
        ----------
        name
            The owner's `share`.
        timeout_seconds
            How long to wait for the name to have a store.
        options
            ``threads``, ``threading``, ``pin`` and ``out_of_range``, as for `Store`.
        """
        handle = Handle(Options.for_reading(**options), SharedName(name, "name"))
        handle.attach(check_float("timeout_seconds", timeout_seconds, 0))
        store = cls.__new__(cls)
        store._hold(handle)
        return store

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        """For each name: ``rows``, ``dim``, ``dtype``, ``mode``, ``page_rows``, ``padding_idx``."""
        return self._handle.tables()

    def prefetch(self, indices: Any, offsets: Any, *, tables: Sequence[str] | None = None) -> None:
        """Start reading a coming batch's rows from flash, and return at once.

        It takes the arguments of `lookup_batch`, and copies them. It is only a hint: bad ids are
        passed over, the policy does not see it, and it is dropped if too many are waiting.
        """

        def hint(reader: Reader) -> None:
            features = reader.features.for_batch(tables)
            request = batch_request(indices, offsets, None, len(features.names))
            if reader.hints is not None:
                self._reading.prefetcher.hint(reader.hints, features, request)

        self._handle.read(hint)

    def rebalance(self) -> None:
        """Run one epoch of the policy now, and return when its moves are done."""
        self._handle.owner("rebalance").epochs.run()

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier."""
        return self._handle.read(lambda reader: reader.placement(table))

    def stats(self) -> Stats:
        """Return lookups, resident bytes, moves and overhead, in all and by tier and table."""
        return self._handle.read(lambda reader: reader.stats())

    def update(self, table: str, ids: Any, rows: Any) -> None:
        """Replace the rows `ids` with ``[len(ids), dim]`` floats; the last of a repeated id wins.

        In a keyed table `ids` are keys, all of which it must have.

        A running lookup sees each old row or its new one, and every later lookup sees the new.
        Bad input changes nothing.
        """
        self._handle.owner("update").updates.update(table, ids, rows)

    def upsert(self, table: str, keys: Any, rows: Any) -> None:
        """Add or replace the rows of `keys` in a keyed table, as `update` takes them.

        If they would pass the table's ``max_rows``, nothing changes.
        """
        self._handle.owner("upsert to").updates.upsert(table, keys, rows)

    def delete(self, table: str, keys: Any) -> None:
        """Remove keys from a keyed table, and free their rows. Unknown ones are passed over."""
        self._handle.owner("delete from").updates.delete(table, keys)

    def reload(self, source: Any, *, atomic: bool = True) -> None:
        """Serve other tables from now on, in every process. A reload that fails changes nothing.

        Heat carries over by table name, so the new model is hot at once.

        Parameters
        ----------
        source
            A save's path, or a mapping as `Store` takes. Tables may grow, come or go.
        atomic
            Each call sees the old tables or the new, and memory must hold both for a while. With
            False, tables of the same shapes are written over the old, and a call may see rows of
            both.
        """
        self._handle.owner("reload").reload(source, check_bool("atomic", atomic))

    def resize(self, tier: str, capacity: int | str | None) -> None:
        """Give a tier another capacity, as for `Tier`, and return when it is within it.

        The policy is started anew, with the heat that it had.
        """
        self._handle.owner("resize").resize(tier, capacity)

    def record(
        self, path: str | os.PathLike[str], *, max_bytes: int | str | None = None
    ) -> AbstractContextManager[None]:
        """Write this process's lookups, for the length of a ``with`` block, as a trace.

        No lookup waits for it. What it drops, to keep up or to keep to `max_bytes`, it counts.
        """
        return self._handle.read(lambda _: self._reading.recordings.record(path, max_bytes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as they are now, and the learnt heat, to one file, atomically.

        Lookups and updates go on meanwhile.
        """
        self._handle.save(path)

    def close(self) -> None:
        """Wait for running calls, end the threads and give the memory back. Safe to repeat."""
        self._handle.close()

    def __enter__(self) -> Self:
        self._handle.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        handle, count = self._handle, len(self._reading.tables)
        tiers = ", ".join(f"{t.name!r}{' (emulated)' * t.emulated}" for t in self._reading.tiers)
        shared = "" if handle.name is None else f", shared as {handle.name.name!r}"
        state = "" if handle.refusal is None else ", closed"
        return f"<Store of {count} table{'s' * (count > 1)} on {tiers}{shared}{state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._handle.name) is None:
            raise InvalidTypeError(
                "a private Store cannot be pickled or copied: build it with share=NAME, "
                "or use save() and Store.open()"
            )
        options = self._reading.options.of_reading()
        return functools.partial(Store.attach, name.name, **options), ()  # type: ignore[arg-type]

    def _build(
        self,
        tables: object,
        tiers: object,
        policy: Any,
        *,
        heat: NDArray[Any] | None = None,
        latencies: LatencySource | None = None,
        share: object = None,
        **options: Any,
    ) -> None:
        checked = check_tables(tables)
        settings = Options.checked(sum(t.shape.total_bytes for t in checked.values()), **options)
        handle = Handle(settings, None if share is None else SharedName(share))
        handle.own(checked, resolve_tiers(tiers), make_policy(policy), heat, latencies)
        self._hold(handle)

    def _hold(self, handle: Handle) -> None:
        self._handle, self._reading = handle, handle.reading
        weakref.finalize(self, handle.close, wait=False).atexit = False

    def _should_retry(self, reader: Reader, error: TierStoreError) -> bool:
        return self._handle.should_retry(reader, error)
