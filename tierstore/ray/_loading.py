"""Builds one shard's store from a save, on a thread, so that the shard can answer meanwhile.

A shard's rows lie all over the file, and the file is checked in blocks. So that not every shard
reads every block, each reads some *windows* of it and scatters their rows to their holders.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.errors import FileFormatError, StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB, ceil_div
from tierstore._partitions.bags import Ints
from tierstore._partitions.partition import Partition
from tierstore._store import internal
from tierstore._store.saving import SavedStore, read_store
from tierstore._store.store import Store
from tierstore._store.tier import Tier
from tierstore.ray._shares import (
    READ_BYTES,
    Share,
    Window,
    heat_of,
    holders,
    in_order,
    pick,
    ranges,
)

# Much less would read the blocks at a window's ends twice too often.
_LEAST_WINDOW_BYTES = MIB


@dataclass(frozen=True)
class ShardSpec:
    """All that is needed to load a shard, at first and after a crash."""

    generation: int
    path: str
    fingerprint: str
    partition: Partition
    part: int
    tiers: tuple[Tier, ...] | None
    policy: Any
    options: Mapping[str, Any]

    def open_save(self) -> SavedStore:
        """Open the save, which must be the one that the other shards have."""
        direct = bool(self.tiers and self.tiers[-1].direct)
        saved = read_store(self.path, direct=direct)
        if saved.fingerprint != self.fingerprint:
            saved.close()
            raise FileFormatError(
                f"{self.path} is no longer the save that was opened, so shard {self.part} would "
                "serve other rows than the rest: reload the store"
            )
        return saved


class LoadState(enum.Enum):
    """A load has not begun, is at work, or is waiting for scattered rows."""

    ABSENT, BUSY, WAITING = range(3)


class Piece(NamedTuple):
    """Some rows of a saved table, in rising order."""

    table: int
    rows: Ints
    packed: Packed


def windows_to_scatter(saved: SavedStore, partition: Partition) -> Iterator[Window]:
    """Cut up, in order, each table that more than one shard has rows of."""
    # More shards get smaller pieces of a window, so theirs are larger.
    most_bytes = min(max(partition.parts, 8), 64) * MIB
    for number, (table, cut) in enumerate(
        zip(saved.tables.values(), partition.tables, strict=True)
    ):
        shape = table.shape
        share_bytes = max(ceil_div(shape.total_bytes, partition.parts), _LEAST_WINDOW_BYTES)
        step = ceil_div(min(share_bytes, most_bytes), shape.row_bytes)
        if cut.is_shared:
            yield from (Window(number, *span) for span in ranges(0, table._info.rows, step))


def check_share(spec: ShardSpec) -> None:
    """Read a shard's equal share of every table, and raise if the save is damaged there."""
    with spec.open_save() as saved:
        for table in saved.tables.values():
            rows, step = table.shape.rows, ceil_div(READ_BYTES, table.shape.row_bytes)
            first, stop = (rows * (spec.part + end) // spec.partition.parts for end in (0, 1))
            for span in ranges(first, stop, step):
                table._read_rows(*span)
                if table._keys is not None:
                    table._keys.read(*span)


class Loader:
    """Starts to load at once. With `is_scattered`, it waits for rows until `end_scatter`.

    The new store starts with the heat of `earlier`, which is the shard's store until now.
    """

    def __init__(self, spec: ShardSpec, is_scattered: bool, earlier: Store | None) -> None:
        self._spec, self._is_scattered, self._is_cancelled = spec, is_scattered, False
        self._saved = spec.open_save() if is_scattered else None
        self._arrived: list[Piece] = []
        self._news, self.is_waiting, self.changes_made = threading.Condition(), False, 0
        thread = ThreadPoolExecutor(1, "tierstore-loader")
        self.store: Future[Store] = thread.submit(self._build, earlier)
        thread.shutdown(wait=False)

    def scatter(self, window: Window) -> list[Piece] | None:
        """Read a window, and return each shard's rows of it. None: it is loading alone."""
        if self._saved is None:
            return None
        partition, table = self._spec.partition, list(self._saved.tables.values())[window.table]
        rows, parts = holders(table, window, partition.tables[window.table])
        packed = table._read_rows(window.start, rows[-1] + 1 if len(rows) else window.start)
        ends = np.cumsum(np.bincount(parts, minlength=partition.parts))
        by_part = np.split(rows[np.argsort(parts, kind="stable")], ends[:-1])
        return [Piece(window.table, own, packed[own - window.start]) for own in by_part]

    def accept(self, pieces: Sequence[Piece]) -> None:
        """Take rows that another shard has read for this one."""
        with self._news:
            if self._is_scattered and pieces:
                self._arrived += pieces
                self.is_waiting = False
                self._news.notify()

    def end_scatter(self) -> None:
        """Have the rows that have not arrived read from the save."""
        with self._news:
            self._is_scattered = self.is_waiting = False
            self._news.notify()
        if self._saved is not None:
            self._saved.close()
            self._saved = None

    def close(self) -> None:
        """Stop loading, and give the memory back."""
        self._is_cancelled = True
        self.end_scatter()
        with contextlib.suppress(Exception):  # a store that was never built holds nothing
            self.store.result().close()

    def _build(self, earlier: Store | None) -> Store:
        spec, cuts = self._spec, self._spec.partition.tables
        with spec.open_save() as saved:
            named = zip(saved.tables.items(), cuts, strict=True)
            shares = {name: Share(table, cut, spec.part) for (name, table), cut in named}
            tables = {
                name: share.table(functools.partial(self._read, number, share))
                for number, (name, share) in enumerate(shares.items())
            }
            heat = heat_of(saved, shares)
            if earlier is not None:
                heat = internal.carried_heat(earlier, tables, heat)
            return internal.assemble(tables, spec.tiers, spec.policy, heat=heat, **spec.options)

    def _read(self, table: int, share: Share, start: int, stop: int) -> Packed:
        if self._is_cancelled:
            raise StoreClosedError("the shard was closed while it loaded")
        rows = share.saved_rows(start, stop)
        out, lacking = np.zeros((len(rows), share.shape.row_bytes), np.uint8), in_order(rows)
        if self._spec.partition.tables[table].is_shared:
            # A row that stands in comes after the table's own, and each shard reads it for itself.
            count = np.searchsorted(rows[lacking], share.saved_table._info.rows)
            lacking = np.r_[self._take(table, rows, lacking[:count], out), lacking[count:]]
        pick(share.saved_table._read_rows, rows, lacking, out)
        return out

    def _take(self, table: int, rows: Ints, lacking: Ints, out: Packed) -> Ints:
        """Do as `pick` does, from the pieces, and return what is lacking when no more can come."""
        with self._news:
            while True:
                kept = []
                for piece in self._arrived:
                    wanted = rows[lacking] if piece.table == table else lacking[:0]
                    if len(wanted) and piece.rows[0] <= wanted[-1] and wanted[0] <= piece.rows[-1]:
                        at = np.minimum(np.searchsorted(wanted, piece.rows), len(wanted) - 1)
                        used = wanted[at] == piece.rows
                        out[lacking[at[used]]] = piece.packed[used]
                        lacking = np.delete(lacking, at[used])
                        piece = Piece(table, piece.rows[~used], piece.packed[~used])
                    if len(piece.rows):
                        kept.append(piece)
                self._arrived = kept
                if not (len(lacking) and self._is_scattered):
                    return lacking
                self.is_waiting = True
                self._news.wait()
