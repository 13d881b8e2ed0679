"""Changes to rows."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_real_array
from tierstore._base.errors import InvalidValueError, UnsupportedError
from tierstore._base.formats import Packed
from tierstore._base.shapes import TableShape
from tierstore._memory.memory import TieredMemory
from tierstore._store.commands import CommandThread
from tierstore._store.epochs import Epochs
from tierstore._store.generation import Generation
from tierstore._store.requests import find_bad_id, index_array
from tierstore._store.snapshots import Snapshot
from tierstore._store.table import RefusedRowError, encode_rows


class Updates:
    """Checks and encodes rows on the caller's thread, and writes them on the owner's."""

    def __init__(self, changes: CommandThread, epochs: Epochs) -> None:
        self._changes, self._epochs = changes, epochs
        self._snapshot: Snapshot | None = None

    def update(self, name: str, ids: object, rows: object) -> None:
        """Replace rows, having checked all of them."""
        while True:
            generation = self._epochs.generation
            generation.reader.index_of(name)
            check_writable(generation, "updated")
            shape = generation.view.shapes[name]
            row_ids = index_array("ids", ids).astype(np.int64)
            packed = encode_update(name, shape, row_ids, rows)
            if error := find_bad_id(name, shape.rows, row_ids.ravel()):
                raise error
            if self.write(generation, name, row_ids.ravel(), packed):
                return

    def write(
        self, generation: Generation, name: str, rows: NDArray[np.int64], packed: Packed
    ) -> bool:
        """Store rows. Returns False, with none stored, if a reload has replaced the generation."""

        def command() -> bool:
            if generation is not self._epochs.generation:
                return False
            table = generation.reader.index_of(name)
            if self._snapshot is not None:
                self._snapshot.keep(name, rows)
            generation.change(lambda memory: _store_rows(generation, memory, table, rows, packed))
            generation.view.books["rows_updated"][table] += len(rows)
            return True

        return self._changes.call(command)

    @contextlib.contextmanager
    def keeping(self, snapshot: Snapshot) -> Iterator[None]:
        """Have `snapshot` keep the rows that change during this block."""
        self._changes.call(lambda: setattr(self, "_snapshot", snapshot))
        try:
            yield
        finally:
            self._snapshot = None


def _store_rows(
    generation: Generation,
    memory: TieredMemory,
    table: int,
    rows: NDArray[np.int64],
    packed: Packed,
) -> None:
    if (homes := generation.view.homes) is not None:  # first, since this is what may fail
        homes.write_rows(table, rows, packed, memory.outlast_readers)
    memory.update(table, rows, packed)


def check_writable(generation: Generation, verb: str) -> None:
    """Refuse to change rows that lie in the user's own file or array."""
    if generation.tiers[-1].in_place:
        raise UnsupportedError(
            f"a store with an in-place tier cannot be {verb}, since it never writes to the "
            "tables' own arrays: give the tier a path instead, or reload a new save"
        )


def encode_update(name: str, shape: TableShape, ids: NDArray[np.integer], rows: object) -> Packed:
    """Return a copy of the new rows of `ids`, in the table's format."""
    values = as_real_array("rows", rows)
    if ids.ndim > 1 or values.shape != (*ids.shape, shape.dim):
        raise InvalidValueError(
            f"table {name!r}: an update takes 1-D ids and rows of shape [ids, {shape.dim}], "
            f"not {ids.shape} and {values.shape}"
        )
    try:
        packed = encode_rows(shape, values.reshape(-1, shape.dim), ids.ravel())
    except RefusedRowError as refusal:
        raise InvalidValueError(f"table {name!r}: {refusal}") from None
    # An interrupted caller may change its array while the update goes on.
    return packed.copy() if np.may_share_memory(packed, values) else packed
