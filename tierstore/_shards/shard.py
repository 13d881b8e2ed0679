"""One part of a saved store, in a store of its own. `fleet.py` describes what it is asked."""

import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.errors import TierStoreError
from tierstore._shards.bags import Ints
from tierstore._shards.journal import Change
from tierstore._shards.loading import Loader, Piece, ShardSpec, State, check_share
from tierstore._shards.shares import Window
from tierstore._shards.splitter import Answer, Request
from tierstore._shards.stats import Report
from tierstore._store import internal
from tierstore._store.store import Store


class Behind:
    """The answer of a shard that lacks the rows or the changes that a call needs."""


class Refusal(NamedTuple):
    """The answer to a change that the shard's store raised on, and so did not make."""

    error: Exception


class Shard:
    """Holds a generation, and two during a reload. It is called by one thread at a time."""

    def __init__(self) -> None:
        self._loaders: dict[int, Loader] = {}
        self._changes_made: dict[int, int] = {}

    def ping(self) -> None:
        """Answer."""

    def check(self, spec: ShardSpec) -> None:
        """Check this shard's share of a save's blocks."""
        check_share(spec)

    def load(self, spec: ShardSpec, is_dealt: bool) -> None:
        """Start to load a generation, unless that has begun."""
        if spec.generation not in self._loaders:
            earlier = self._store(min(self._loaders), 0) if self._loaders and is_dealt else None
            self._loaders[spec.generation] = Loader(spec, is_dealt, earlier)
            self._changes_made[spec.generation] = 0

    def state(self, generation: int) -> State:
        """Return how far a load has come. One that failed raises, and can be started again."""
        if generation not in self._loaders:
            return State.ABSENT
        state = self._loaders[generation].state
        if state is State.LOADED and (error := self._loaders[generation].store.exception()):
            self._loaders.pop(generation).close()
            raise error
        return state

    def deal(self, generation: int, window: Window, parts: int) -> list[Piece | None]:
        """Return each shard's piece of a window, then None, which the caller can cheaply await."""
        loader = self._loaders.get(generation)
        pieces = loader.deal(window) if loader else None
        return [*pieces, None] if pieces else [None] * (parts + 1)

    def accept(self, generation: int, *pieces: Piece | None) -> None:
        """Take this shard's pieces of some windows."""
        if loader := self._loaders.get(generation):
            loader.accept([piece for piece in pieces if piece])

    def end_dealing(self, generation: int) -> None:
        """Expect no more pieces."""
        if loader := self._loaders.get(generation):
            loader.end_dealing()

    def keep_only(self, generation: int | None) -> None:
        """Free the other generations."""
        for other in self._loaders.keys() - {generation}:
            self._loaders.pop(other).close()
            del self._changes_made[other]

    def answer(self, generation: int, changes: int, method: str, arguments: Sequence[Any]) -> Any:
        """Answer one of `_QUESTIONS`, or ``confirm`` with the number of changes made."""
        store = self._store(generation, changes)
        if store is None:
            return Behind()
        if method == "confirm":
            return self._changes_made[generation]
        return _QUESTIONS[method](store, *arguments)

    def change(
        self, generation: int, first: int, changes: Sequence[Change]
    ) -> int | Behind | Refusal:
        """Make the changes numbered from `first` that are not yet made, and return the count."""
        store = self._store(generation, first)
        if store is None:
            return Behind()
        for table, keys, rows in changes[self._changes_made[generation] - first :]:
            try:
                if rows is None:
                    store.delete(table, keys)
                else:
                    store.upsert(table, keys, rows)
            except (TierStoreError, MemoryError) as error:
                return Refusal(error)
            self._changes_made[generation] += 1
        return self._changes_made[generation]

    def _store(self, generation: int, changes: int) -> Store | None:
        if self.state(generation) is State.LOADED and self._changes_made[generation] >= changes:
            return self._loaders[generation].store.result()
        return None


def _pool(store: Store, request: Request) -> Answer:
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
    return Answer(values, np.concatenate(unknown))


def _count_keys(store: Store, table: str, keys: Ints) -> tuple[int, int]:
    """Return how many keys the shard has, and how many of `keys` it lacks."""
    lacking = np.unique(keys[internal.find_rows(store, table, keys) < 0])
    return store.stats().tables[table].keys or 0, len(lacking)


def _report(store: Store) -> Report:
    return Report(socket.gethostname(), os.getpid(), store.stats())


_QUESTIONS: dict[str, Any] = {
    "pool": _pool,
    "count_keys": _count_keys,
    "report": _report,
    "rebalance": Store.rebalance,
    "placement": Store.placement,
}
