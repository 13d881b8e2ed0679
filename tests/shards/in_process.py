"""Shards in this process, which a test can kill, or keep from answering."""

import pickle
import threading

from tierstore._base.errors import StoreClosedError, TierStoreError
from tierstore._shards.fleet import NoAnswer
from tierstore._shards.shard import Shard


class InProcess:
    def __init__(self, count):
        self.shards, self.restarts = [Shard() for _ in range(count)], [0] * count
        self.sent, self.closed, self._lock = [], False, threading.RLock()
        self.intercept = lambda shard, method, run: run()

    def call(self, method, arguments, seconds):
        return {shard: self._send(shard, method, *values) for shard, values in arguments.items()}

    def deal(self, generation, windows, seconds):
        parts = len(self.shards)
        hands = [self._send(s, "deal", generation, window, parts) for s, window in windows.items()]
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
