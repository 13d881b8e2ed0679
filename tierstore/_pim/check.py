"""Pool a trace in the banks for real, on random weights, beside a single store."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from tierstore._pim.partitionings import Partitioning
from tierstore._pim.workload import Workload
from tierstore._shards.splitter import Split
from tierstore._store.store import Store
from tierstore._store.tier import Tier
from tierstore.traces import Batch


class Check:
    """`errors` has each partitioning's largest difference so far, over the largest sum."""

    def __init__(
        self, workload: Workload, partitionings: Sequence[Partitioning], seed: int
    ) -> None:
        rng, trace = np.random.default_rng(seed), workload.trace
        tables = {
            table.name: rng.standard_normal((table.rows, dim), np.float32)
            for table, dim in zip(trace.tables, workload.dims, strict=True)
        }
        self._names = [trace.tables[table].name for table in trace.features]
        self._banks = [partitioning.load(list(tables.values())) for partitioning in partitionings]
        self._store = Store(tables, [Tier("dram")], "static", interval_seconds=None, sample_rate=0)
        self.errors = [0.0] * len(partitionings)

    def pool(self, batch: Batch, splits: Sequence[Split]) -> None:
        """Pool `batch` in every partitioning, given its split for each."""
        expected = self._store.lookup_batch(batch.indices, batch.offsets, tables=self._names)
        scale = np.abs(expected).max() or 1
        for index, (banks, split) in enumerate(zip(self._banks, splits, strict=True)):
            error = np.abs(banks.pool(split) - expected).max() / scale
            self.errors[index] = float(np.maximum(self.errors[index], error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()
