"""Builds one shard's store from a save, on a thread, so that the shard can answer meanwhile.

A shard's rows lie all over the file, and the file is checked in blocks. So that not every shard
reads every block, each reads some *windows* of it and deals their rows out to their holders.
"""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.errors import FileFormatError, StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB, ceil_div
from tierstore._shards.bags import Floats, Ints
from tierstore._shards.partition import KeyPartition, Partition, TablePartition
from tierstore._store import internal
from tierstore._store.saving import SavedStore, read_store
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier

_READ_BYTES = 4 * MIB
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

    def open_save(self, *, in_place: bool = False) -> SavedStore:
        """Open the save, which must be the one that the other shards have."""
        saved = read_store(self.path, in_place=in_place)
        if saved.fingerprint != self.fingerprint:
            saved.close()
            raise FileFormatError(
                f"{self.path} is no longer the save that was opened, so shard {self.part} would "
                "serve other rows than the rest: reload the store"
            )
        return saved


class State(enum.Enum):
    """How far a shard has come with a generation."""

    ABSENT, BUSY, WANTS_ROWS, LOADED = range(4)


class Window(NamedTuple):
    """A range of a saved table's rows."""

    table: int
    start: int
    stop: int


class Piece(NamedTuple):
    """Some rows of a saved table, in rising order."""

    table: int
    rows: Ints
    packed: Packed


def windows_to_deal(saved: SavedStore, partition: Partition) -> Iterator[Window]:
    """Cut up, in order, each table that more than one shard has rows of."""
    # More shards get smaller pieces of a window, so theirs are larger.
    most_bytes = min(max(partition.parts, 8), 64) * MIB
    for number, (table, cut) in enumerate(
        zip(saved.tables.values(), partition.tables, strict=True)
    ):
        shape = table.shape
        share_bytes = max(ceil_div(shape.total_bytes, partition.parts), _LEAST_WINDOW_BYTES)
        step = ceil_div(min(share_bytes, most_bytes), shape.row_bytes)
        if _is_shared(cut):
            for start in range(0, shape.rows, step):
                yield Window(number, start, min(start + step, shape.rows))


def check_share(spec: ShardSpec) -> None:
    """Read a shard's equal share of every table, and raise if the save is damaged there."""
    with spec.open_save() as saved:
        for table in saved.tables.values():
            rows, step = table.shape.rows, ceil_div(_READ_BYTES, table.shape.row_bytes)
            first, stop = (rows * (spec.part + end) // spec.partition.parts for end in (0, 1))
            for start in range(first, stop, step):
                table.packed_rows(start, min(start + step, stop))


class Loader:
    """Starts to load at once. With `is_dealt`, it waits for rows until `end_dealing`."""

    def __init__(self, spec: ShardSpec, is_dealt: bool) -> None:
        self._spec, self._is_dealt, self._is_cancelled = spec, is_dealt, False
        self._dealer = spec.open_save() if is_dealt else None
        self._arrived: list[Piece] = []
        self._news, self._wants_rows = threading.Condition(), False
        thread = ThreadPoolExecutor(1, "tierstore-loader")
        self.store: Future[Store] = thread.submit(self._build)
        thread.shutdown(wait=False)

    @property
    def state(self) -> State:
        """A load that failed counts as `LOADED`: its `store` raises."""
        if self.store.done():
            return State.LOADED
        return State.WANTS_ROWS if self._wants_rows else State.BUSY

    def deal(self, window: Window) -> list[Piece] | None:
        """Read a window, and return each shard's rows of it. None: this shard is no dealer."""
        if self._dealer is None:
            return None
        partition, rows = self._spec.partition, np.arange(window.start, window.stop)
        table = list(self._dealer.tables.values())[window.table]
        packed = table.packed_rows(window.start, window.stop)
        parts, _ = partition.tables[window.table].locate(rows)
        ends = np.cumsum(np.bincount(parts, minlength=partition.parts))
        shares = np.split(np.argsort(parts, kind="stable"), ends[:-1])
        return [Piece(window.table, rows[share], packed[share]) for share in shares]

    def accept(self, pieces: Sequence[Piece]) -> None:
        """Take rows that were dealt to this shard."""
        with self._news:
            if self._is_dealt and (pieces := [piece for piece in pieces if len(piece.rows)]):
                self._arrived += pieces
                self._wants_rows = False
                self._news.notify()

    def end_dealing(self) -> None:
        """Have the rows that have not arrived read from the save."""
        with self._news:
            self._is_dealt = self._wants_rows = False
            self._news.notify()
        if self._dealer is not None:
            self._dealer.close()
            self._dealer = None

    def close(self) -> None:
        """Stop loading, and give the memory back."""
        self._is_cancelled = True
        self.end_dealing()
        with contextlib.suppress(Exception):  # a store that was never built holds nothing
            self.store.result().close()

    def _build(self) -> Store:
        spec = self._spec
        with spec.open_save(in_place=bool(spec.tiers and spec.tiers[-1].in_place)) as saved:
            tables = {
                name: self._own_table(number, table)
                for number, (name, table) in enumerate(saved.tables.items())
            }
            heat = _own_heat(saved, spec.partition, spec.part)
            return internal.assemble(tables, spec.tiers, spec.policy, heat=heat, **spec.options)

    def _own_table(self, number: int, table: Table) -> Table:
        """Return the shard's rows of `table`. Padding ids never reach a shard, so it has none."""
        cut, part = self._spec.partition.tables[number], self._spec.part
        shape, is_shared = replace(table.shape, rows=int(cut.part_rows[part])), _is_shared(cut)

        def read(start: int, stop: int) -> Packed:
            if self._is_cancelled:
                raise StoreClosedError("the shard was closed while it loaded")
            rows = cut.rows_of(part, start, stop)
            out = np.empty((len(rows), shape.row_bytes), np.uint8)
            lacking = np.argsort(rows, kind="stable")
            if is_shared:
                lacking = self._take(number, rows, lacking, out)
            _pick(table.packed_rows, rows, lacking, out)
            return out

        # In place, a shard has all of a table's rows or none.
        source = None if table._source is None else table._source[: shape.rows]
        return Table._from_reader(shape, read, mode="sum", padding_idx=None, source=source)

    def _take(self, table: int, rows: Ints, lacking: Ints, out: Packed) -> Ints:
        """Do as `_pick` does, from the pieces, and return what is lacking when no more can come."""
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
                if not (len(lacking) and self._is_dealt):
                    return lacking
                self._wants_rows = True
                self._news.wait()


def _is_shared(cut: KeyPartition | TablePartition) -> bool:
    return np.count_nonzero(cut.part_rows) > 1


def _own_heat(saved: SavedStore, partition: Partition, part: int) -> Floats | None:
    """Return the heat of the part's pages: each row brings its share of its saved page's."""
    if saved.read_heat(0, 0) is None:
        return None
    pieces, first_page = [], 0
    for table, cut in zip(saved.tables.values(), partition.tables, strict=True):
        shape, rows = table.shape, int(cut.part_rows[part])
        step = max(MIB, shape.page_rows)
        for start in range(0, rows, step):
            pages = cut.rows_of(part, start, min(start + step, rows)) >> shape.page_shift
            heat = np.empty(len(pages))
            _pick(saved.read_heat, first_page + pages, np.argsort(pages, kind="stable"), heat)
            firsts = np.arange(0, len(pages), shape.page_rows)
            pieces.append(np.add.reduceat(heat, firsts) / np.diff(firsts, append=len(pages)))
        first_page += shape.pages
    return np.concatenate([np.empty(0), *pieces]).astype(np.float32)


def _pick(read: Callable[[int, int], Any], items: Ints, places: Ints, out: np.ndarray) -> None:
    """Set ``out[place]`` to item ``items[place]``, for `places` in the order of their items."""
    wanted, step, done = items[places], max(_READ_BYTES // max(out[:1].nbytes, 1), 1), 0
    while done < len(wanted):
        first = int(wanted[done])
        end = int(np.searchsorted(wanted, first + step))
        out[places[done:end]] = read(first, int(wanted[end - 1]) + 1)[wanted[done:end] - first]
        done = end
