"""One part of a saved store, in a store of its own. `_fleet.py` describes what it is asked."""

import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._partitions.bags import Ints
from tierstore._partitions.splitting import PartAnswer, PartRequest
from tierstore._store import internal
from tierstore._store.store import Store
from tierstore.ray._loading import Loader, LoadState, Piece, ShardSpec, check_share
from tierstore.ray._shares import Window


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


class Shard:
    """Holds a generation, and two during a reload. It is called by one thread at a time."""

    def __init__(self) -> None:
        self._loaders: dict[int, Loader] = {}

    def check(self, spec: ShardSpec) -> None:
        """Check this shard's share of a save's blocks."""
        check_share(spec)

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


def _pool(store: Store, request: PartRequest) -> PartAnswer:
    """Return the partial result of each bag of `request`."""
    tables = list(store.tables.items())
    size = sum(tables[table][1].dim * bags for table, _, bags in request.features.tolist())
    values, position, unknown = np.empty(size, np.float32), 0, [np.empty(0, np.int64)]
    for run in request.runs():
        name, info = tables[run.table]
        out = values[position : position + (len(run.offsets) - 1) * info.dim].reshape(-1, info.dim)
        store.lookup(
            name, run.rows, run.offsets[:-1], mode=run.mode, per_sample_weights=run.weights, out=out
        )
        position += out.size
        if info.missing == "skip":
            is_unknown = internal.find_rows(store, name, run.rows) < 0
            unknown.append(run.first + np.flatnonzero(is_unknown))
            if run.mode == "max":  # zeros for a bag that has no row here could win the merge
                out[np.logical_and.reduceat(is_unknown, run.offsets[:-1])] = -np.inf
    return PartAnswer(values, np.concatenate(unknown))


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
