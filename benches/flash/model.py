"""The save that every section reads, and the ids that they look up in it."""

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tierstore as ts
from benches.common import skewed_ids
from tierstore._base.shapes import table_shape
from tierstore._engine.heat import Heat, TableHeat
from tierstore._store.saving import read_store, write_store

TABLES, DIM, BAG_SIZE = 8, 128, 20
NAMES = [f"t{index}" for index in range(TABLES)]
ROW_BYTES, HEADER_BYTES = 4 * DIM, 4096
SAVED_HOT_SHARE = 0.05
_PRIME = 2_654_435_761


def tiers(dram: int | str) -> list[ts.Tier]:
    """Return some DRAM over the save."""
    return [ts.Tier("dram", dram), ts.Tier("flash", in_place=True, direct=True)]


def heat_of(counts: NDArray[np.float32]) -> Heat:
    """Return `Workload.history` as a store takes it."""
    return {name: TableHeat.of(1, own) for name, own in zip(NAMES, counts, strict=True)}


def write_model(path: Path, size_bytes: int) -> None:
    """Write what a store with 5% of DRAM over flash would save after serving skewed ids.

    The rows are all different, so that no layer below can merge blocks.
    """
    rows = size_bytes // (TABLES * ROW_BYTES) // 8 * 8  # so that no padding lies between tables
    noise = np.random.default_rng(0).random((4096, DIM), np.float32)

    def table(index: int) -> ts.Table:
        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return (noise[: stop - start] + np.float32(index + start / rows)).view(np.uint8)

        return ts.Table._from_reader(table_shape(rows, DIM, "fp32"), read)

    heat = Workload("skewed", rows, None, seed=0).history().ravel()
    hot = np.sort(np.argsort(-heat, kind="stable")[: int(SAVED_HOT_SHARE * len(heat))])
    tables = {name: table(index) for index, name in enumerate(NAMES)}
    write_store(path, tables, heat_of(heat.reshape(TABLES, -1)), hot_pages=hot, direct=True)


def table_rows(path: Path) -> int:
    """Return the rows of each table."""
    with read_store(path, direct=True) as saved:
        return saved.tables[NAMES[0]].shape.rows


def map_rows(path: Path) -> tuple[mmap.mmap, NDArray[np.float32]]:
    """Map the save as another library would: ``[TABLES, rows, DIM]``."""
    rows = table_rows(path)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = np.frombuffer(mapping, np.float32, TABLES * rows * DIM, HEADER_BYTES)
    return mapping, values.reshape(TABLES, rows, DIM)


def drop_cache(path: Path) -> None:
    """Take a file that nobody has mapped out of the page cache, which needs no privileges."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Workload:
    """An endless stream of ids for each table.

    ``"skewed"`` is a power law of exponent 1. Any other name is a real trace. Those have far fewer
    keys than a table has rows, and would fit in any cache. So the trace is replayed by as many
    tenants at once as fill the table, each on its own scattered rows and from its own starting
    point. Each tenant keeps the trace's popularity and order.
    """

    def __init__(self, name: str, rows: int, data: Path | None, seed: int = 1) -> None:
        self._rows, self._rng, self._keys = rows, np.random.default_rng(seed), None
        if name != "skewed":
            from benches.real_traces import real_trace  # its imports take much memory

            assert data is not None
            keys = np.concatenate([batch.indices for batch in real_trace(data, name).batches()])
            distinct, self._keys = np.unique(keys, return_inverse=True)
            self._key_count, self._tenants = len(distinct), max(rows // len(distinct), 1)
            self._starts = self._rng.integers(len(keys), size=(TABLES, self._tenants))
            self._turns = [0] * TABLES

    def ids(self, table: int, count: int) -> NDArray[np.int64]:
        """Return a table's next ids."""
        if self._keys is None:
            return skewed_ids(self._rng, self._rows, count)
        steps, tenants = np.divmod(self._turns[table] + np.arange(count), self._tenants)
        self._turns[table] += count
        keys = self._keys[(self._starts[table, tenants] + steps) % len(self._keys)]
        return (tenants * self._key_count + keys) * _PRIME % self._rows

    def history(self) -> NDArray[np.float32]:
        """Draw as many ids as there are rows, and return each row's count: ``[TABLES, rows]``."""
        counts = np.empty((TABLES, self._rows), np.float32)
        for table in range(TABLES):
            counts[table] = np.bincount(self.ids(table, self._rows), minlength=self._rows)
        return counts
