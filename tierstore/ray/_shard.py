"""One part of a saved store, in a store of its own. `_fleet.py` describes what it is asked.

A shard's rows lie all over the file, and the file is checked in blocks. So that not every shard
reads every block, each reads some *windows* of it and scatters their rows to their holders.
"""

import contextlib
import enum
import functools
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError, StoreClosedError, TierStoreError
from tierstore._base.formats import Packed
from tierstore._base.sizes import ceil_div
from tierstore._partitions.partition import Ints, Partition
from tierstore._partitions.splitting import Floats, PartRequest
from tierstore._store import internal
from tierstore._store.saving import SavedStore, read_store
from tierstore._store.store import Store
from tierstore._store.tier import Tier
from tierstore.ray._shares import READ_BYTES, Share, Window, ranges


@dataclass(frozen=True)
class ShardSpec:
    """All that is needed to load a shard, at first and after a crash."""

    generation: int
    path: str
    fingerprint: str
    partition: Partition
    part: int
    tiers: tuple[Tier, ...] | None
    policy: Any
    options: Mapping[str, Any]

    def open_save(self) -> SavedStore:
        """Open the save, which must be the one that the other shards have."""
        direct = bool(self.tiers and self.tiers[-1].direct)
        saved = read_store(self.path, direct=direct)
        if saved.fingerprint != self.fingerprint:
            saved.close()
            raise FileFormatError(
                f"{self.path} is no longer the save that was opened, so shard {self.part} would "
                "serve other rows than the rest: reload the store"
            )
        return saved


class LoadState(enum.Enum):
    """A load has not begun, is at work, or is waiting for scattered rows."""

    ABSENT, BUSY, WAITING = range(3)


class Piece(NamedTuple):
    """Some rows of a saved table, in rising order."""

    table: int
    rows: Ints
    packed: Packed


class KeyChange(NamedTuple):
    """One shard's share of an upsert or, without `rows`, of a delete."""

    table: str
    keys: Ints
    rows: NDArray[Any] | None


class Behind:
    """The answer of a shard that lacks the rows or the changes that a call needs."""


class Refusal(NamedTuple):
    """The answer to a change that the shard's store raised on, and so did not make."""

    error: Exception


class Pooled(NamedTuple):
    """The answer to a `PartRequest`."""

    values: Floats
    """The partial result of each bag, in order, flat."""
    unknown: dict[str, Ints]
    """By table, the keys that the shard does not have."""


class Shard:
    """Holds a generation, and two during a reload. It is called by one thread at a time."""

    def __init__(self) -> None:
        self._loaders: dict[int, Loader] = {}

    def check(self, spec: ShardSpec) -> None:
        """Read an equal share of every table, and raise if the save is damaged there."""
        with spec.open_save() as saved:
            for table in saved.tables.values():
                rows, step = table.shape.rows, ceil_div(READ_BYTES, table.shape.row_bytes)
                first, stop = (rows * (spec.part + end) // spec.partition.parts for end in (0, 1))
                for span in ranges(first, stop, step):
                    table._read_rows(*span)
                    if table._keys is not None:
                        table._keys.read(*span)

    def load(self, spec: ShardSpec, is_scattered: bool) -> None:
        """Start to load a generation, unless that has begun."""
        if spec.generation not in self._loaders:
            earlier = self._store(min(self._loaders), 0) if self._loaders and is_scattered else None
            self._loaders[spec.generation] = Loader(spec, is_scattered, earlier)

    def state(self, generation: int) -> LoadState | int:
        """Return how far a load has come, or after it the number of changes made.

        A load that failed raises, and can be started again.
        """
        if (loader := self._loaders.get(generation)) is None:
            return LoadState.ABSENT
        if not loader.store.done():
            return LoadState.WAITING if loader.is_waiting else LoadState.BUSY
        if error := loader.store.exception():
            self._loaders.pop(generation).close()
            raise error
        return loader.changes_made

    def scatter(self, generation: int, window: Window, parts: int) -> list[Piece | None]:
        """Return each shard's piece of a window, then None, which the caller can cheaply await."""
        loader = self._loaders.get(generation)
        pieces = loader.scatter(window) if loader else None
        return [*pieces, None] if pieces else [None] * (parts + 1)

    def accept(self, generation: int, *pieces: Piece | None) -> None:
        """Take this shard's pieces of some windows."""
        if loader := self._loaders.get(generation):
            loader.accept([piece for piece in pieces if piece and len(piece.rows)])

    def end_scatter(self, generation: int) -> None:
        """Expect no more pieces."""
        if loader := self._loaders.get(generation):
            loader.end_scatter()

    def keep_only(self, generation: int | None) -> None:
        """Free the other generations."""
        for other in self._loaders.keys() - {generation}:
            self._loaders.pop(other).close()

    def answer(self, generation: int, changes: int, method: str, arguments: Sequence[Any]) -> Any:
        """Answer one of `_QUESTIONS`, if so many changes have been made."""
        store = self._store(generation, changes)
        return Behind() if store is None else _QUESTIONS[method](store, *arguments)

    def change(
        self, generation: int, first: int, changes: Sequence[KeyChange]
    ) -> Behind | Refusal | None:
        """Make the changes numbered from `first` that are not yet made."""
        if (store := self._store(generation, first)) is None:
            return Behind()
        loader = self._loaders[generation]
        for table, keys, rows in changes[loader.changes_made - first :]:
            try:
                if rows is None:
                    store.delete(table, keys)
                else:
                    store.upsert(table, keys, rows)
            except (TierStoreError, MemoryError) as error:
                return Refusal(error)
            loader.changes_made += 1
        return None

    def _store(self, generation: int, changes: int) -> Store | None:
        if isinstance(made := self.state(generation), int) and made >= changes:
            return self._loaders[generation].store.result()
        return None


def _pool(store: Store, request: PartRequest) -> Pooled:
    tables, features = list(store.tables.items()), request.features.tolist()
    values = np.empty(sum(tables[table][1].dim * bags for table, _, bags in features), np.float32)
    unknown: dict[str, Ints] = {}
    offsets, unfilled = request.offsets, values
    for table, is_max, bags in features:
        name, info = tables[table]
        entries, starts = slice(offsets[0], offsets[bags]), offsets[:bags] - offsets[0]
        ids, out = request.rows[entries], unfilled[: bags * info.dim].reshape(bags, info.dim)
        offsets, unfilled = offsets[bags:], unfilled[out.size :]
        weights = None if is_max or request.weights is None else request.weights[entries]
        mode = "max" if is_max else "sum"  # a mean is a sum until the merge
        store.lookup(name, ids, starts, mode=mode, per_sample_weights=weights, out=out)
        if info.missing == "skip" and (lacks := internal.find_rows(store, name, ids) < 0).any():
            unknown[name] = np.concatenate([unknown.get(name, ids[:0]), ids[lacks]], dtype=np.int64)
            if is_max:  # zeros for a bag that has no row here could win the merge
                out[np.logical_and.reduceat(lacks, starts)] = -np.inf
    return Pooled(values, unknown)


def _count_keys(store: Store, table: str, keys: Ints) -> tuple[int, int]:
    """Return how many keys the shard has, and how many of `keys` it lacks."""
    lacking = np.unique(keys[internal.find_rows(store, table, keys) < 0])
    return store.stats().tables[table].keys or 0, len(lacking)


_QUESTIONS: dict[str, Any] = {
    "pool": _pool,
    "count_keys": _count_keys,
    "report": lambda store: (socket.gethostname(), os.getpid(), store.stats()),
    "rebalance": Store.rebalance,
    "placement": Store.placement,
}


class Loader:
    """Builds a shard's store on a thread, so that the shard can answer meanwhile.

    With `is_scattered`, it waits for the rows that other shards read, until `end_scatter`. The new
    store starts with the heat of `earlier`, which is the shard's store until now.
    """

    def __init__(self, spec: ShardSpec, is_scattered: bool, earlier: Store | None) -> None:
        self._spec, self._is_scattered, self._is_cancelled = spec, is_scattered, False
        self._saved = spec.open_save() if is_scattered else None
        self._arrived: list[Piece] = []
        self._news, self.is_waiting, self.changes_made = threading.Condition(), False, 0
        thread = ThreadPoolExecutor(1, "tierstore-loader")
        self.store: Future[Store] = thread.submit(self._build, earlier)
        thread.shutdown(wait=False)

    def scatter(self, window: Window) -> list[Piece] | None:
        """Read a window, and return each shard's rows of it. None: it is loading alone."""
        if self._saved is None:
            return None
        partition, table = self._spec.partition, list(self._saved.tables.values())[window.table]
        if table._keys is None:
            ids = rows = np.arange(window.start, window.stop)
        else:  # only the rows that are in use
            ids, rows = table._keys.read(window.start, window.stop)
        parts = partition.tables[window.table].locate(ids)[0]
        packed = table._read_rows(window.start, rows[-1] + 1 if len(rows) else window.start)
        ends = np.cumsum(np.bincount(parts, minlength=partition.parts))
        by_part = np.split(rows[np.argsort(parts, kind="stable")], ends[:-1])
        return [Piece(window.table, own, packed[own - window.start]) for own in by_part]

    def accept(self, pieces: Sequence[Piece]) -> None:
        """Take rows that another shard has read for this one."""
        with self._news:
            if self._is_scattered and pieces:
                self._arrived += pieces
                self.is_waiting = False
                self._news.notify()

    def end_scatter(self) -> None:
        """Have the rows that have not arrived read from the save."""
        with self._news:
            self._is_scattered = self.is_waiting = False
            self._news.notify()
        if self._saved is not None:
            self._saved.close()
            self._saved = None

    def close(self) -> None:
        """Stop loading, and give the memory back."""
        self._is_cancelled = True
        self.end_scatter()
        with contextlib.suppress(Exception):  # a store that was never built holds nothing
            self.store.result().close()

    def _build(self, earlier: Store | None) -> Store:
        spec, cuts = self._spec, self._spec.partition.tables
        with spec.open_save() as saved:
            named = zip(saved.tables.items(), cuts, strict=True)
            shares = {name: Share(table, cut, spec.part) for (name, table), cut in named}
            tables = {
                name: share.table(functools.partial(self._read, number, share))
                for number, (name, share) in enumerate(shares.items())
            }
            if (heat := saved.heat) is not None:
                heat = {name: share.heat(heat[name]) for name, share in shares.items()}
            if earlier is not None:
                heat = internal.epochs_of(earlier).carried_heat(tables, heat)
            return internal.assemble(tables, spec.tiers, spec.policy, heat=heat, **spec.options)

    def _read(self, table: int, share: Share, start: int, stop: int) -> Packed:
        if self._is_cancelled:
            raise StoreClosedError("the shard was closed while it loaded")
        rows = share.saved_rows(start, stop)
        out = np.zeros((len(rows), share.shape.row_bytes), np.uint8)
        lacking = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]  # not free rows
        if share.cut.is_shared:
            # A row that stands in comes after the table's own, and each shard reads it for itself.
            count = np.searchsorted(rows[lacking], share.saved_table._info.rows)
            lacking = np.r_[self._take(table, rows, lacking[:count], out), lacking[count:]]
        share.read(rows, lacking, out)
        return out

    def _take(self, table: int, rows: Ints, lacking: Ints, out: Packed) -> Ints:
        """Do as `Share.read` does, from the pieces. Return what is lacking once no more come."""
        with self._news:
            while True:
                kept = []
                for piece in self._arrived:
                    wanted = rows[lacking] if piece.table == table else lacking[:0]
                    if len(wanted) and piece.rows[0] <= wanted[-1] and wanted[0] <= piece.rows[-1]:
                        at = np.minimum(np.searchsorted(wanted, piece.rows), len(wanted) - 1)
                        used = wanted[at] == piece.rows
                        out[lacking[at[used]]] = piece.packed[used]
                        lacking = np.delete(lacking, at[used])
                        piece = Piece(table, piece.rows[~used], piece.packed[~used])
                    if len(piece.rows):
                        kept.append(piece)
                self._arrived = kept
                if not (len(lacking) and self._is_scattered):
                    return lacking
                self.is_waiting = True
                self._news.wait()
