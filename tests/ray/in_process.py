"""Shards in this process, which a test can kill, or keep from answering."""

import contextlib
import pickle
import threading
from unittest import mock

from tierstore._base.errors import StoreClosedError, TierStoreError
from tierstore.ray import ShardedStore, _fleet, _store
from tierstore.ray._cluster import NoAnswer
from tierstore.ray._shard import Shard


def open_sharded(*arguments, shards, **options):
    """Open a `ShardedStore` with no Ray. `shards` is their number, or an `InProcess`."""
    actors = InProcess(shards) if isinstance(shards, int) else shards
    with mock.patch.object(_store, "Actors", lambda *_: actors):
        return ShardedStore(*arguments, shards=len(actors.shards), **options)


@contextlib.contextmanager
def timeout_of(seconds):
    """Give the calls in the block a timeout that would be too short to load a shard in."""
    deadline = _fleet._Deadline
    with mock.patch.object(_fleet, "_Deadline", lambda _: deadline(seconds)):
        yield


class InProcess:
    """Stands in for Ray's actors."""

    def __init__(self, count):
        self.shards, self.restarts = [Shard() for _ in range(count)], [0] * count
        self.sent, self.closed, self._lock = [], False, threading.RLock()
        self.intercept = lambda shard, method, run: run()

    def start(self):
        pass

    def generations_held(self):
        return [len(shard._loaders) for shard in self.shards]

    def call(self, method, arguments, seconds):
        return {shard: self._send(shard, method, *values) for shard, values in arguments.items()}

    def scatter(self, generation, windows, seconds):
        parts = len(self.shards)
        hands = [
            self._send(s, "scatter", generation, window, parts) for s, window in windows.items()
        ]
        if any(isinstance(hand, NoAnswer) for hand in hands):
            return False
        pieces = {s: (generation, *(hand[s] for hand in hands)) for s in range(parts)}
        return not any(self.call("accept", pieces, seconds).values())

    def kill(self, shard):
        with self._lock:
            self.shards[shard].keep_only(None)
            self.shards[shard] = Shard()
            self.restarts[shard] += 1
        return NoAnswer(RuntimeError("killed"))

    def close(self):
        self.closed = True
        for shard in self.shards:
            shard.keep_only(None)

    def _send(self, shard, method, *values):
        if self.closed:
            raise StoreClosedError("the store is closed")
        values = pickle.loads(pickle.dumps(values))
        with self._lock:
            self.sent.append((shard, method))
            return self.intercept(
                shard, method, lambda: getattr(self.shards[shard], method)(*values)
            )


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except TierStoreError as error:
        return type(error), str(error)
