"""Key indexes on their own, outside any store."""

import numpy as np

from tierstore._keys.buckets import index_bytes
from tierstore._keys.index import KeyIndex


def new_index(max_rows, *, seed=1, wait=lambda: None):
    """Return an empty index and its memory."""
    memory = np.zeros(index_bytes(max_rows), np.uint8)
    return KeyIndex("t", memory, max_rows, seed=seed, wait_for_readers=wait), memory


def upsert(index, keys):
    reservation = index.reserve(keys)
    index.publish(reservation)
    return reservation.rows


def random_keys(count, seed=0):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, count, np.int64)
