"""The tables that are pooled, and the ids that are read from them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benches.common import skewed_ids
from benches.real_traces import real_trace

DTYPES = ("fp32", "fp16", "bf16", "int8", "int4")
DISTRIBUTIONS = ("uniform", "skewed")
BATCHES = (1, 128, 2048)
LARGE_BATCH = 2048
CANDIDATES = (100, 1000)

# Drawing ids costs as much as pooling them, so batches are cut from a ring drawn once. An id comes
# round again after this many lookups, which is long after its row has left every cache.
_RING_IDS = 8_000_000

# fmt: off
_MLPERF_ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)
_MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on


@dataclass(frozen=True)
class Workload:
    """Tables of one dimension, each read with bags of a fixed size."""

    name: str
    dim: int
    rows: tuple[int, ...]
    bag_ids: tuple[int, ...]
    user_tables: int = 0
    """So many of the first tables have one bag for a whole batch, as in a ranking request."""

    def lookups(self, samples: int) -> int:
        """Return the number of ids in a batch."""
        return samples * sum(self.bag_ids)


MATRIX = (
    Workload("large", 128, (8_000_000,), (40,)),
    Workload("mlperf", 128, tuple(min(rows, 1_000_000) for rows in _MLPERF_ROWS), _MLPERF_BAGS),
    Workload("eight", 64, (1_000_000,) * 8, (100,) * 8),
)
# One table each, of at most 512 MB in fp32.
DIMENSIONS = tuple(
    Workload(f"dim-{dim}", dim, (min(128_000_000 // dim, 4_000_000),), (20,))
    for dim in (8, 10, 24, 50, 100, 160, 384, 768, 1024)
)
GATHERS = tuple(Workload(f"gather-{dim}", dim, (128_000_000 // dim,), (1,)) for dim in (768, 4096))
# A user's history, given again with each candidate, and ten ids of the candidate's own.
RANKING = tuple(
    Workload(f"ranking-{ids}", 64, (1_000_000,) * 2, (ids, 10), user_tables=1)
    for ids in (20, 100, 500)
)
TRACE = Workload("trace", 128, (86_466,), (40,))
TRACE_NAME = "orm-night"


@dataclass(frozen=True, eq=False)
class Batch:
    """The ids of all tables, feature-major, as ``Store.lookup_batch`` takes them."""

    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    samples: int

    @property
    def table_offsets(self) -> NDArray[np.int64]:
        """Where each table's ids start, and where the last one's end."""
        return self.offsets[:: self.samples].copy()

    def of_samples(self, start: int, stop: int) -> "Batch":
        """Return some of the samples as a batch of their own."""
        tables = np.split(self.indices, self.table_offsets[1:-1])
        bags = [ids.reshape(self.samples, -1)[start:stop] for ids in tables]
        return _batch(bags)


class Traffic:
    """An endless supply of fresh batches, from a ring of bags for each table."""

    def __init__(self, rings: list[NDArray[np.int32]], user_tables: int = 0) -> None:
        self._users, self._rings = rings[:user_tables], rings[user_tables:]
        self._ring_samples, self._cursor = len(rings[-1]), 0

    def batch(self, samples: int) -> Batch:
        """Return the next batch."""
        start = self._cursor if self._cursor + samples <= self._ring_samples else 0
        self._cursor = start + samples
        users = [ring[[start // CANDIDATES[0]] * samples] for ring in self._users]
        return _batch([*users, *(ring[start : self._cursor] for ring in self._rings)])


@functools.lru_cache(maxsize=4)
def traffic(workload: Workload, distribution: str, ids: int = _RING_IDS) -> Traffic:
    """Return a supply of generated batches. Supplies of different sizes are drawn apart."""
    rng, rings, users = np.random.default_rng(ids), [], workload.user_tables
    samples = ids // sum(workload.bag_ids[users:])
    for table, (rows, bag_ids) in enumerate(zip(workload.rows, workload.bag_ids, strict=True)):
        count = bag_ids * (samples // CANDIDATES[0] + 1 if table < users else samples)
        if distribution == "skewed":
            ring = skewed_ids(rng, rows, count).astype(np.int32)
        else:
            ring = rng.integers(rows, size=count, dtype=np.int32)
        rings.append(ring.reshape(-1, bag_ids))
    return Traffic(rings, users)


@functools.cache
def trace_traffic(data: Path) -> Traffic:
    """Return bags of consecutive ids of a real trace.

    The bags are shuffled, or one contender would get an easier hour of the trace than another.
    """
    ids = np.concatenate([batch.indices for batch in real_trace(data, TRACE_NAME).batches(1 << 20)])
    bags = ids.astype(np.int32).reshape(-1, TRACE.lookups(1))
    return Traffic([np.random.default_rng(0).permutation(bags)])


def _batch(bags: list[NDArray[Any]]) -> Batch:
    samples, bag_ids = len(bags[0]), tuple(table.shape[1] for table in bags)
    indices = np.concatenate(bags, axis=None, dtype=np.int64)
    return Batch(indices, _offsets(bag_ids, samples), samples)


@functools.cache
def _offsets(bag_ids: tuple[int, ...], samples: int) -> NDArray[np.int64]:
    return np.concatenate([[0], np.repeat(bag_ids, samples).cumsum()])
