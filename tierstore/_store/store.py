"""The store's public face."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool
from tierstore._base.errors import InvalidTypeError, TierStoreError
from tierstore._engine.protocol import Policy
from tierstore._keys.given import read_keys
from tierstore._memory import linux
from tierstore._memory.slots import OWNER_SLOT
from tierstore._store.options import Options
from tierstore._store.owner.owner import Owner
from tierstore._store.owner.updates import Snapshot
from tierstore._store.reader.follower import Follower
from tierstore._store.reader.lookups import Lookups
from tierstore._store.reader.reader import Reader
from tierstore._store.requests import TableInfo, bag_request, batch_request, out_array
from tierstore._store.saving import Contents, read_store
from tierstore._store.segment.manifest import note_unsaved_changes
from tierstore._store.stats import Stats
from tierstore._store.table import check_tables
from tierstore._store.tier import Tier, resolve_tiers
from tierstore.policies import make_policy

_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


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
    share
        A name by which this user's other processes on this machine `attach`. Forked children are
        attached already, and the store pickles as its name.
    discard_changes
        Take the name even if its attached processes hold updates that were never saved.
    """

    # No thread of the store refers to it, so one that is dropped is closed.
    _reader: Reader
    _owner: Owner | None = None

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
        discard_changes: bool = False,
    ) -> None:
        options = Options(
            interval_seconds=interval_seconds,
            sample_rate=sample_rate,
            migration_budget=migration_budget,
            threads=threads,
            threading=threading,
            pin=pin,
            out_of_range=out_of_range,
            seed=seed,
            discard_changes=discard_changes,
        )
        self._serve(Owner(Contents(check_tables(tables)), tiers, policy, options, share))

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
        checked = Options.checked(**options)  # like the policy, before a large file is read
        tiers, policy = resolve_tiers(tiers), make_policy(policy)
        with read_store(path, direct=tiers[-1].direct) as saved:
            return cls.__new__(cls)._serve(Owner(saved.contents(), tiers, policy, checked, share))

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
        return cls.__new__(cls)._serve(Follower.attach(name, timeout_seconds, options))

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        """For each name: ``rows``, ``dim``, ``dtype``, ``mode``, ``page_rows``, ``padding_idx``."""
        return self._reader.tables()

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
            Row numbers, or keys: 1-D with `offsets`, or 2-D with one bag a row.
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
        while True:
            lookups = self._reader.lookups
            try:
                features = lookups.features.for_bags(table, mode, padding_idx)
                if per_sample_weights is None and out is None:
                    return lookups.pool_bags(features, indices, offsets, include_last_offset)
                if per_sample_weights is not None:
                    features.check_weighted()
                request = bag_request(indices, offsets, per_sample_weights, include_last_offset)
                return lookups.pool(features, request, out)
            except TierStoreError as error:
                if not self._reader.should_retry(lookups, error):
                    raise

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
        while True:
            lookups = self._reader.lookups
            try:
                features = lookups.features.for_batch(tables)
                if per_sample_weights is not None:
                    features.check_weighted()
                request = batch_request(indices, offsets, per_sample_weights, len(features.names))
                return lookups.pool(features, request, out)
            except TierStoreError as error:
                if not self._reader.should_retry(lookups, error):
                    raise

    def gather(self, table: str, ids: Any, *, out: Any = None) -> NDArray[Any]:
        """Return rows unpooled, in shape ``ids.shape + (dim,)``. A skipped id gives zeros.

        The result is float32. `out` is an array of that shape to write to: float32, or the
        table's own float type, which then gets the stored bits. Bad input leaves it as it was.
        """
        while True:
            lookups = self._reader.lookups
            try:
                if out is None:
                    features = lookups.features.for_rows(table)
                else:
                    features = lookups.features.for_rows_in(table, (out := out_array(out)).dtype)
                return lookups.gather(features, read_keys("ids", ids), ids, out)
            except TierStoreError as error:
                if not self._reader.should_retry(lookups, error):
                    raise

    def prefetch(self, indices: Any, offsets: Any, *, tables: Sequence[str] | None = None) -> None:
        """Start reading a coming batch's rows from flash, and return at once.

        It takes the arguments of `lookup_batch`, and copies them. It is only a hint: bad ids are
        passed over, the policy does not see it, and it is dropped if too many are waiting.
        """
        self._reader.prefetch(indices, offsets, tables)

    def rebalance(self) -> None:
        """Run one epoch of the policy now, and return when its moves are done."""
        self._owner_for("rebalance").epochs.run()

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier."""
        return self._reader.read(lambda lookups: lookups.segment.placement(table))

    def stats(self) -> Stats:
        """Return lookups, resident bytes, moves and overhead, in all and by tier and table."""
        return self._reader.stats()

    def update(self, table: str, ids: Any, rows: Any) -> None:
        """Replace the rows `ids` with ``[len(ids), dim]`` floats; the last of a repeated id wins.

        In a keyed table `ids` are keys, all of which it must have.

        A running lookup sees each old row or its new one, and every later lookup sees the new.
        Bad input changes nothing.
        """
        self._owner_for("update").change(lambda updates: updates.update(table, ids, rows))

    def upsert(self, table: str, keys: Any, rows: Any) -> None:
        """Add or replace the rows of `keys` in a keyed table, as `update` takes them.

        If they would pass the table's ``max_rows``, nothing changes.
        """
        self._owner_for("upsert to").change(lambda updates: updates.upsert(table, keys, rows))

    def delete(self, table: str, keys: Any) -> None:
        """Remove keys from a keyed table, and free their rows. Unknown ones are passed over."""
        self._owner_for("delete from").change(lambda updates: updates.delete(table, keys))

    def reload(self, source: Any, *, atomic: bool = True) -> None:
        """Serve other tables from now on, in every process.

        Heat carries over by table name, so the new model is hot at once.

        Parameters
        ----------
        source
            A save's path, or a mapping as `Store` takes. Tables may grow, come or go.
        atomic
            Each call sees the old tables or the new, and memory must hold both for a while. A
            failure changes nothing. With False, tables of the same shapes are written over the
            old, and a call may see rows of both. If that stops part-way, rows of both remain, and
            ``stats().partly_reloaded`` is true until a reload succeeds.
        """
        self._owner_for("reload").reload(source, check_bool("atomic", atomic))

    def resize(self, tier: str, capacity: int | str | None) -> None:
        """Give a tier another capacity, as for `Tier`, and return when it is within it.

        The policy is started anew, with the heat that it had.
        """
        self._owner_for("resize").resize(tier, capacity)

    def record(
        self, path: str | os.PathLike[str], *, max_bytes: int | str | None = None
    ) -> AbstractContextManager[None]:
        """Write this process's lookups, for the length of a ``with`` block, as a trace.

        No lookup waits for it. What it drops, to keep up or to keep to `max_bytes`, it counts.
        """
        return self._reader.read(lambda _: self._reader.recordings.record(path, max_bytes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as they are now, and the learnt heat, to one file, atomically.

        Lookups and updates go on meanwhile. An attached process can save a store whose owner has
        ended, without the heat. A store that was opened from a whole model's save writes that
        save's dense layers too, and refuses if a tiered model's have changed since.
        """
        for model in list(self._reader.models):
            model.check_unchanged()
        self._save(path, None)

    def close(self) -> None:
        """Wait for running calls, end the threads and give the memory back. Safe to repeat."""
        self._close(wait=True)

    def __enter__(self) -> Self:
        self._reader.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # At exit it stays open, since another object's __del__ may still read it.
        if hasattr(self, "_reader") and not sys.is_finalizing():
            self._close(wait=False)

    def __repr__(self) -> str:
        return f"<Store of {self._reader.describe()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._reader.name) is None:
            raise InvalidTypeError(
                "a private Store cannot be pickled or copied: build it with share=NAME, "
                "or use save() and Store.open()"
            )
        options = self._reader.options.of_reading()
        return functools.partial(Store.attach, name.name, **options), ()

    def _serve(self, party: Owner | Reader) -> Self:
        """Hand calls to an owner and its reader or, in an attached process, to a reader alone."""
        if isinstance(party, Owner):
            self._owner, party = party, party.reader
        self._reader = party
        _open_stores.add(self)
        return self

    def _save(self, path: str | os.PathLike[str], state: NDArray[np.uint8] | None) -> str:
        if self._owner is not None:
            return self._owner_for("save").save(path, state)

        def save(lookups: Lookups) -> str:
            segment = lookups.segment
            if segment.manifest.is_shared and segment.readers.is_held(OWNER_SLOT):
                raise self._reader.not_the_owner("save")
            version = Snapshot(segment, segment.keys.items).save(path, state)
            note_unsaved_changes(segment.regions.file, False)
            return version

        return self._reader.read(save)

    def _owner_for(self, action: str) -> Owner:
        """Return the owner, or raise if it is in another process."""
        owner = self._owner  # first, since `_close` refuses before it lets go of this
        self._reader.check_open()
        if owner is None:
            raise self._reader.not_the_owner(action)
        return owner

    def _close(self, *, wait: bool) -> None:
        if sys.is_finalizing():  # as from a __del__: no thread can be waited for any more
            return self._reader.refuse()
        self._reader.close()
        if (owner := self._owner) is not None:
            owner.close(wait=wait)
        if wait:
            self._reader.join()
            self._owner = None
            _open_stores.discard(self)


def _after_fork_in_child() -> None:
    linux.close_inherited_locks()
    for store in list(_open_stores):
        store._owner = None
        if store._reader.refusal is None:
            store._reader.after_fork()


@atexit.register
def _at_exit() -> None:
    # Stores stay open, since a later exit handler may still save one.
    for store in list(_open_stores):
        (store._owner or store._reader).leave_name()


os.register_at_fork(after_in_child=_after_fork_in_child)
