"""Tables cut by rows and by columns into banks, each of which pools what it holds.

The banks form a grid. A *part* is one line of it: its banks hold the same rows and get the same
ids, and each has another *slice* of the columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierstore._base.jit import jit
from tierstore._partitions.partition import Ints, Partition, TablePartition
from tierstore._partitions.splitting import Floats, PartRequest, SplitBatch, merge

VALUE_BYTES = 4
READ_UNIT_BYTES = 8


@dataclass(frozen=True)
class Columns:
    """How the columns of each table are cut."""

    dims: Ints
    slices: int

    @property
    def widths(self) -> Ints:
        """For each table, the values of a row in one bank: a whole number of read units."""
        unit = READ_UNIT_BYTES // VALUE_BYTES
        return -(-self.dims // (self.slices * unit)) * unit

    @property
    def used_slices(self) -> Ints:
        """For each table, the banks of a part that hold any of it."""
        return -(-self.dims // self.widths)


class Banks:
    """Host arrays in place of the banks. Each pools from its own memory and from no other."""

    def __init__(self, tables: Sequence[Floats], partition: Partition, slices: int) -> None:
        columns = Columns(np.array([table.shape[1] for table in tables], np.int64), slices)
        self._dims, self._widths = columns.dims, columns.widths
        sizes = np.array([table.part_rows for table in partition.tables]).T * self._widths
        self._starts = np.ascontiguousarray(np.cumsum(sizes, axis=1) - sizes)
        self.memory = [np.zeros((slices, total), np.float32) for total in sizes.sum(axis=1)]
        """For each part, ``[slices, values]``: one line for each bank."""
        for index, (weights, table) in enumerate(zip(tables, partition.tables, strict=True)):
            assert isinstance(table, TablePartition), "banks hold rows, not keys"
            width = self._widths[index]
            for part in np.flatnonzero(table.part_rows).tolist():
                rows = np.zeros((table.part_rows[part], slices * width), np.float32)
                rows[:, : weights.shape[1]] = weights[table.rows_of(part)]
                cut = rows.reshape(-1, slices, width).swapaxes(0, 1).reshape(slices, -1)
                start = self._starts[part, index]
                self.memory[part][:, start : start + cut.shape[1]] = cut

    def pool(self, split: SplitBatch) -> Floats:
        """Send each part its ids, and merge the partial results."""
        return merge(split, {part: self._ask(part, ask) for part, ask in split.requests.items()})

    def _ask(self, part: int, request: PartRequest) -> Floats:
        tables, _, bags = request.features.T
        answer = np.empty(self._dims[tables] @ bags, np.float32)
        weights = np.empty(0, np.float32) if request.weights is None else request.weights
        ids = request.features, request.offsets, request.rows, weights
        for place, bank in enumerate(self.memory[part]):
            _pool_bank(bank, place, self._starts[part], self._widths, self._dims, *ids, answer)
        return answer


@jit
def _pool_bank(
    bank: Floats,
    place: int,
    starts: Ints,
    widths: Ints,
    dims: Ints,
    features: Ints,
    offsets: Ints,
    rows: Ints,
    weights: Floats,
    answer: Floats,
) -> None:
    """Write slice `place` of each bag's pooled row into `answer`."""
    bag = position = 0
    for feature in range(len(features)):
        table, is_max, bags = features[feature, 0], features[feature, 1], features[feature, 2]
        first = min(place * widths[table], dims[table])
        count = min(widths[table], dims[table] - first)
        for _ in range(bags):
            total = answer[position + first : position + first + count]
            total[:] = -np.inf if is_max else 0
            for entry in range(offsets[bag], offsets[bag + 1]):
                row = bank[starts[table] + rows[entry] * widths[table] :]
                weight = weights[entry] if len(weights) else np.float32(1)
                for i in range(count):
                    total[i] = (
                        np.maximum(total[i], row[i]) if is_max else total[i] + weight * row[i]
                    )
            bag, position = bag + 1, position + dims[table]
