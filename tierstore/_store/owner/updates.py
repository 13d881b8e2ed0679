"""Changes to a generation's rows and keys, and the snapshot that a save keeps while they go on."""

import contextlib
import dataclasses
import functools
import heapq
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_real_array
from tierstore._base.errors import InvalidValueError, RefusedRowError, UnsupportedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._engine.heat import Heat
from tierstore._keys.given import given_key, read_keys
from tierstore._keys.index import KeyIndex
from tierstore._memory.memory import TieredMemory
from tierstore._store.commands import CommandThread
from tierstore._store.requests import check_keyed, check_table_name, find_bad_id, unknown_key
from tierstore._store.saving import write_store
from tierstore._store.segment.manifest import note_unsaved_changes
from tierstore._store.segment.segment import Segment
from tierstore._store.sources import Keys, KeysAndRows, encode_rows
from tierstore._store.table import Table, for_each_chunk

Ints = NDArray[np.int64]
_Result = TypeVar("_Result")
# The first of some ascending rows, all of them, and their contents. No row is in two of these.
_OldRows = tuple[int, Ints, Packed]


class Updates:
    """Checks and encodes rows on the caller's thread, and writes them on `thread`.

    Once the generation is served, no other thread uses its memory or its `indexes`.
    """

    def __init__(self, segment: Segment, memory: TieredMemory, thread: CommandThread) -> None:
        self._segment, self._memory, self._thread = segment, memory, thread
        self.indexes: dict[str, KeyIndex] = {}
        self.seconds = 0.0
        """The CPU time of all changes so far."""
        self._is_freed: dict[str, NDArray[np.bool_]] = {}
        """Whether each page has lost all its keys since `take_freed`."""
        self._snapshot: Snapshot | None = None
        self._count = 0
        """The updates, upserts and deletes so far."""

    def build_index(self, name: str, keys: Keys) -> None:
        """Give a keyed table its first keys."""
        self.indexes[name] = index = KeyIndex(
            name,
            self._segment.keys.memory(name),
            keys.max_rows,
            # Not the store's seed, which is public: who knows it could choose keys that collide.
            seed=int.from_bytes(os.urandom(8)),
            wait_for_readers=self._memory.wait_for_readers,
            readers_have_left=self._memory.readers_have_left,
        )
        index.build(*keys.read_all())
        self._is_freed[name] = np.zeros(self._segment.shapes[name].pages, np.bool_)

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Return what `work` returns on the thread.

        A reload closes the gate on that same thread, so no change is made to replaced tables.
        """

        def command() -> _Result:
            self._segment.check_open()
            started = time.thread_time()
            try:
                return work()
            finally:
                self.seconds += time.thread_time() - started
                self.note_memory()

        return self._thread.call(command)

    def note_memory(self) -> None:
        """Publish how much memory the store has."""
        self._segment.counters["committed_bytes"] = self._memory.committed_bytes()
        self._segment.counters["metadata_bytes"] = self._memory.metadata_bytes()

    def update(self, name: str, ids: object, rows: object) -> None:
        """Replace rows, by number or by key, having checked all of them."""
        info = self._segment.tables[check_table_name(name, self._segment.tables)]
        self._check_writable("updated")
        bits, packed = self._encode(name, "ids", ids, rows)
        if info.max_rows is not None:
            return self._change(lambda: self._write(name, self._rows_of(name, bits, ids), packed))
        if error := find_bad_id(name, info.rows, bits, given=ids):
            raise error
        self._change(lambda: self._write(name, bits, packed))

    def upsert(self, name: str, keys: object, rows: object) -> None:
        """Add or replace the rows of keys, having checked all of them."""
        check_keyed(name, self._segment.tables, "upsert")
        self._check_writable("upserted to")
        bits, packed = self._encode(name, "keys", keys, rows)
        self._change(lambda: self._upsert(name, bits, packed))

    def delete(self, name: str, keys: object) -> None:
        """Free the rows of those keys that a table has."""
        check_keyed(name, self._segment.tables, "delete")
        bits = read_keys("keys", keys).astype(np.int64).ravel()
        self._change(lambda: self._delete(name, bits))

    def stream(self, tables: Mapping[str, Table], check_open: Callable[[], None]) -> None:
        """Write tables over these, having first read all of them to find any damage."""
        self._check_writable("reloaded with atomic=False")
        self._check_alike(tables)
        keys = {name: table._keys.read_all()[0] for name, table in tables.items() if table._keys}
        for_each_chunk("checking", tables, check_open)
        counters, named = self._segment.counters, list(tables.items())
        counters["partly_reloaded"] = True
        try:
            with self._settling():
                while keys:
                    self._delete_others(*keys.popitem())
                for_each_chunk(
                    "reloading",
                    tables,
                    check_open,
                    lambda table, start, packed: self._stream_chunk(*named[table], start, packed),
                )
        except Exception as error:
            note = "the reload stopped part-way, so rows are of two models until another succeeds"
            if isinstance(error, OSError) and error.strerror:
                error.strerror += f"; {note}"
            else:
                error.args = (f"{error}; {note}",)
            raise
        counters["earlier_updated"], counters["partly_reloaded"] = counters["rows_updated"], False

    @contextlib.contextmanager
    def saving(self, is_wanted: Callable[[], bool]) -> Iterator["Snapshot"]:
        """Yield the keys and the rows as they are now, however they change during the block."""

        def begin() -> Snapshot:
            self._snapshot = Snapshot(self._segment, lambda n: self.indexes[n].items(), is_wanted)
            return self._snapshot

        with self._settling():
            try:
                yield self._thread.call(begin)
            finally:
                self._snapshot = None

    def take_freed(self) -> Ints:
        """Return the ascending pages that have lost all their keys since the last call."""
        freed, segment = [np.zeros(0, np.int64)], self._segment
        for name, is_freed in self._is_freed.items():
            is_freed[own := np.flatnonzero(is_freed)] = False
            freed.append(segment.page_tables.page_offsets[segment.index_of(name)] + own)
        return np.concatenate(freed)

    def _change(self, work: Callable[[], None]) -> None:
        """Make a change that is in no save."""

        def command() -> None:
            work()
            self._count += 1
            note_unsaved_changes(self._segment.regions.file, True)

        self.run(command)

    @contextlib.contextmanager
    def _settling(self) -> Iterator[None]:
        """Around a save or a reload: if it succeeds, only changes since it began are unsaved."""
        count, file = self._count, self._segment.regions.file
        yield
        self._thread.call(lambda: note_unsaved_changes(file, self._count != count))

    def _stream_chunk(self, name: str, table: Table, start: int, packed: Packed) -> None:
        stop = start + len(packed)
        if (keys := table._keys) is None:
            return self.run(lambda: self._write(name, np.arange(start, stop), packed))
        # Each key keeps the row that it has here, whichever it has in the source.
        own_keys, rows = keys.read(start, stop)
        self.run(lambda: self._upsert(name, own_keys, packed[rows - start]))
        if stop > keys.max_rows:  # the row that stands in
            self.run(lambda: self._write(name, np.array([keys.max_rows]), packed[-1:]))

    def _delete_others(self, name: str, keys: Ints) -> None:
        others = np.setdiff1d(self.run(self.indexes[name].items)[0], keys, assume_unique=True)
        self.run(lambda: self._delete(name, others))

    def _write(
        self, name: str, rows: Ints, packed: Packed, is_free: NDArray[np.bool_] | None = None
    ) -> None:
        table = self._segment.index_of(name)
        if self._snapshot is not None:  # which may still have free rows under deleted keys
            self._snapshot.keep(name, rows)
        self._store(table, rows, packed, is_free)
        self._segment.counters["rows_updated"][table] += len(rows)

    def _store(
        self, table: int, rows: Ints, packed: Packed, is_free: NDArray[np.bool_] | None
    ) -> None:
        """Give the rows' pages new frames. No reader sees a free row, so that needs none."""
        if is_free is not None and len(places := np.flatnonzero(is_free)):
            sources = address_of(packed) + places * packed.shape[1]
            self._memory.write_free_rows(table, rows[places], sources)
            rows, packed = rows[~is_free], packed[~is_free]
        if len(rows):
            self._memory.update(table, rows, packed)

    def _upsert(self, name: str, keys: Ints, packed: Packed) -> None:
        reservation = self.indexes[name].reserve(keys)
        self._write(name, reservation.rows, packed, reservation.is_new)
        self.indexes[name].publish(reservation)

    def _delete(self, name: str, keys: Ints) -> None:
        index, shape = self.indexes[name], self._segment.shapes[name]
        pages = index.delete(keys) >> shape.page_shift
        if shape.page_rows > 1:  # a page's heat is its other rows' too
            pages = np.unique(pages)
            rows = pages[:, None] * shape.page_rows + np.arange(min(shape.page_rows, shape.rows))
            pages = pages[~index.have_keys(rows).any(axis=1)]
        self._is_freed[name][pages] = True

    def _rows_of(self, name: str, keys: Ints, given: object) -> Ints:
        rows = self.indexes[name].find(keys)
        if len(unknown := np.flatnonzero(rows < 0)):
            error = unknown_key(name, given, int(unknown[0]))
            raise type(error)(f"{error}; upsert adds keys")
        return rows

    def _encode(self, name: str, argument: str, ids: object, rows: object) -> tuple[Ints, Packed]:
        bits = read_keys(argument, ids).astype(np.int64)
        return bits.ravel(), encode_update(name, self._segment.shapes[name], bits, rows, ids)

    def _check_writable(self, verb: str) -> None:
        if self._segment.manifest.tiers[-1].in_place:
            raise UnsupportedError(
                f"a store with an in-place tier cannot be {verb}, since it never writes to the "
                "tables' own files: give the tier a path instead, or reload a new save"
            )

    def _check_alike(self, tables: Mapping[str, Table]) -> None:
        serving = self._segment.tables
        if odd := tables.keys() ^ serving.keys():
            raise InvalidValueError(
                f"atomic=False needs the same tables, and {min(odd)!r} is only in the "
                f"{'new' if min(odd) in tables else 'old'} model"
            )
        for name, table in tables.items():
            for field, new in dataclasses.asdict(table._info).items():
                if field != "page_rows" and new != (old := getattr(serving[name], field)):
                    raise InvalidValueError(
                        f"atomic=False needs tables of the same shape, and {name!r} has {field} "
                        f"{new!r} in place of {old!r}"
                    )


class Snapshot:
    """A segment's keys and rows, as they are when this is made, which no change may overlap.

    It holds the old contents of the rows that change before the save reaches them. The save ends
    with an error once `is_wanted` returns False.
    """

    def __init__(
        self,
        segment: Segment,
        list_keys: Callable[[str], KeysAndRows],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._segment, self._is_wanted = segment, is_wanted
        self._keys = {
            name: Keys.listed(*list_keys(name), info.rows, info.missing)
            for name, info in segment.tables.items()
            if info.missing is not None
        }
        self._read_to = dict.fromkeys(segment.tables, 0)
        self._is_kept: dict[str, NDArray[np.uint8]] = {}
        self._arrived: dict[str, deque[_OldRows]] = {name: deque() for name in segment.tables}
        # Heaps, so that a chunk looks only at those that reach into it.
        self._waiting: dict[str, list[_OldRows]] = {name: [] for name in segment.tables}

    def keep(self, name: str, rows: Ints) -> None:
        """Copy rows that are about to change, unless they are saved or kept already."""
        if name not in self._is_kept:
            self._is_kept[name] = np.zeros(self._segment.shapes[name].rows // 8 + 1, np.uint8)
        is_kept, rows = self._is_kept[name], np.unique(rows[rows >= self._read_to[name]])
        if len(rows := rows[is_kept[rows >> 3] >> (rows & 7) & 1 == 0]):
            self._arrived[name].append((int(rows[0]), rows, self._segment.packed_rows(name, rows)))
            np.bitwise_or.at(is_kept, rows >> 3, (1 << (rows & 7)).astype(np.uint8))

    def save(
        self,
        path: str | os.PathLike[str],
        state: NDArray[np.uint8] | None,
        heat: Heat | None = None,
        hot_pages: Ints | None = None,
    ) -> str:
        """Write the save, with any `state` in place of the segment's. Returns its fingerprint."""
        segment = self._segment
        if segment.counters["partly_reloaded"]:
            raise UnsupportedError(
                "the store has rows of two models, since a streamed reload stopped part-way: "
                "reload it before you save it"
            )
        if state is None and (own := segment.model_state()):
            state = own.data
        tables = {
            name: Table._from_reader(
                segment.shapes[name],
                functools.partial(self._read, name),
                mode=info.mode,
                padding_idx=info.padding_idx,
                keys=self._keys.get(name),
            )
            for name, info in segment.tables.items()
        }
        direct = segment.manifest.tiers[-1].direct
        return write_store(path, tables, heat, hot_pages=hot_pages, direct=direct, state=state)

    def _read(self, name: str, start: int, stop: int) -> Packed:
        """Return a table's next rows as they were."""
        if not self._is_wanted():
            raise InterruptedError("the save was abandoned")
        packed = self._segment.packed_range(name, start, stop)
        # Any row that was read in its new state was kept before that, and so has arrived.
        arrived, waiting = self._arrived[name], self._waiting[name]
        while arrived:
            heapq.heappush(waiting, arrived.popleft())
        while waiting and waiting[0][0] < stop:
            _, rows, old = heapq.heappop(waiting)
            first, end = np.searchsorted(rows, [start, stop])
            packed[rows[first:end] - start] = old[first:end]
            if end < len(rows):
                heapq.heappush(waiting, (int(rows[end]), rows[end:], old[end:]))
        self._read_to[name] = stop
        return packed


def encode_update(
    name: str, shape: TableShape, ids: NDArray[np.integer], rows: object, given: object
) -> Packed:
    """Return a copy of the new rows of `ids`, in the table's format."""
    values = as_real_array("rows", rows)
    if not ids.size and not values.size:
        values = values.reshape(0, shape.dim)
    if ids.ndim > 1 or values.shape != (*ids.shape, shape.dim):
        raise InvalidValueError(
            f"table {name!r}: an update takes 1-D ids and rows of shape [ids, {shape.dim}], "
            f"not {ids.shape} and {values.shape}"
        )
    try:
        shown = functools.partial(given_key, given)
        packed = encode_rows(shape, values.reshape(-1, shape.dim), shown)
    except RefusedRowError as refusal:
        raise InvalidValueError(f"table {name!r}: {refusal}") from None
    # An interrupted caller may change its array while the update goes on.
    return packed.copy() if np.may_share_memory(packed, values) else packed
