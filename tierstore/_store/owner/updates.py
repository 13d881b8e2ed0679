"""Changes to rows and keys."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_real_array
from tierstore._base.errors import InvalidValueError, RefusedRowError, UnsupportedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._keys.given import given_key, read_keys
from tierstore._store.commands import CommandThread
from tierstore._store.keyed import Keys, unknown_key
from tierstore._store.owner.epochs import Epochs
from tierstore._store.owner.generation import Generation
from tierstore._store.owner.snapshots import Snapshot
from tierstore._store.requests import find_bad_id
from tierstore._store.segment.manifest import note_unsaved_changes
from tierstore._store.table import encode_rows


class Updates:
    """Checks and encodes rows on the caller's thread, and writes them on the owner's."""

    def __init__(self, changes: CommandThread, epochs: Epochs) -> None:
        self._changes, self._epochs = changes, epochs
        self._snapshot: Snapshot | None = None
        self._count = 0
        """The updates, upserts and deletes so far."""

    def update(self, name: str, ids: object, rows: object) -> None:
        """Replace rows, by number or by key, having checked all of them."""

        def prepare(generation: Generation) -> Callable[[], None]:
            check_writable(generation, "updated")
            info, bits = generation.segment.tables[name], read_keys("ids", ids).astype(np.int64)
            packed = encode_update(name, generation.segment.shapes[name], bits, rows, ids)
            if info.max_rows is not None:
                return lambda: self._write(
                    generation, name, _rows_of(generation, name, bits.ravel(), ids), packed
                )
            if error := find_bad_id(name, info.rows, bits.ravel(), given=ids):
                raise error
            return lambda: self._write(generation, name, bits.ravel(), packed)

        self._change(name, prepare)

    def upsert(self, name: str, keys: object, rows: object) -> None:
        """Add or replace the rows of keys, having checked all of them."""

        def prepare(generation: Generation) -> Callable[[], None]:
            _check_keyed(generation, name, "upsert")
            check_writable(generation, "upserted to")
            bits = read_keys("keys", keys).astype(np.int64)
            packed = encode_update(name, generation.segment.shapes[name], bits, rows, keys)
            return lambda: self._upsert(generation, name, bits.ravel(), packed)

        self._change(name, prepare)

    def delete(self, name: str, keys: object) -> None:
        """Free the rows of those keys that a table has."""

        def prepare(generation: Generation) -> Callable[[], None]:
            _check_keyed(generation, name, "delete")
            bits = read_keys("keys", keys).astype(np.int64).ravel()
            return lambda: self._delete(generation, name, bits)

        self._change(name, prepare)

    def write(self, name: str, rows: NDArray[np.int64], packed: Packed) -> None:
        """For a streamed reload: store packed rows by number."""
        generation = self._epochs.generation
        generation.change(lambda _: self._write(generation, name, rows, packed))

    def write_keys(self, name: str, keys: NDArray[np.int64], packed: Packed) -> None:
        """For a streamed reload: store packed rows by key."""
        generation = self._epochs.generation
        generation.change(lambda _: self._upsert(generation, name, keys, packed))

    def keep_keys(self, name: str, keys: NDArray[np.int64]) -> None:
        """For a streamed reload: delete all other keys."""
        generation = self._epochs.generation
        others = np.setdiff1d(self.keys_of(name).read_all()[0], keys, assume_unique=True)
        generation.change(lambda _: self._delete(generation, name, others))

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Around a save or a reload: if it succeeds, only changes since it began are unsaved."""
        count, file = self._count, self._epochs.generation.segment.regions.file
        yield
        self._changes.call(lambda: note_unsaved_changes(file, self._count != count))

    def keys_of(self, name: str) -> Keys:
        """Return a keyed table's keys as they are now."""
        generation = self._epochs.generation
        keys, rows = self._changes.call(generation.indexes[name].items)
        info = generation.segment.tables[name]
        return Keys.listed(keys, rows, info.rows, str(info.missing))

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """Yield the keys and the rows as they are now, however they change during the block."""
        generation = self._epochs.generation

        def begin() -> Snapshot:
            keys = {name: self.keys_of(name) for name in generation.indexes}
            self._snapshot = Snapshot(generation.segment, keys)
            return self._snapshot

        try:
            yield self._changes.call(begin)
        finally:
            self._snapshot = None

    def _change(self, name: str, prepare: Callable[[Generation], Callable[[], None]]) -> None:
        """Prepare a change here and make it on the owner's thread, anew after a reload."""

        def make(generation: Generation, change: Callable[[], None]) -> bool:
            if is_served := generation is self._epochs.generation:
                generation.change(lambda _: change())
                self._count += 1
                note_unsaved_changes(generation.segment.regions.file, True)
            return is_served

        while True:
            generation = self._epochs.generation
            generation.segment.index_of(name)
            if self._changes.call(functools.partial(make, generation, prepare(generation))):
                return

    def _write(
        self, generation: Generation, name: str, rows: NDArray[np.int64], packed: Packed
    ) -> None:
        table = generation.segment.index_of(name)
        if self._snapshot is not None:
            self._snapshot.keep(name, rows)
        if file_tier := generation.segment.file_tier:  # first, since this is what may fail
            file_tier.write_rows(table, rows, packed)
        generation.memory.update(table, rows, packed)
        generation.segment.counters["rows_updated"][table] += len(rows)

    def _upsert(
        self, generation: Generation, name: str, keys: NDArray[np.int64], packed: Packed
    ) -> None:
        index = generation.indexes[name]
        reservation = index.reserve(keys)
        segment, rows, is_new = generation.segment, reservation.rows, reservation.is_new
        if segment.file_tier is None and len(places := np.flatnonzero(is_new)):
            table = segment.index_of(name)
            if self._snapshot is not None:  # the save may still have these under deleted keys
                self._snapshot.keep(name, reservation.new_rows)
            sources = address_of(packed) + places * packed.shape[1]
            generation.memory.write_free_rows(table, rows[places], sources)
            if len(places) < len(rows):
                self._write(generation, name, rows[~is_new], packed[~is_new])
            segment.counters["rows_updated"][table] += len(places)
        else:
            self._write(generation, name, rows, packed)
        index.publish(reservation)

    def _delete(self, generation: Generation, name: str, keys: NDArray[np.int64]) -> None:
        index, shape = generation.indexes[name], generation.segment.shapes[name]
        pages = index.delete(keys) >> shape.page_shift
        if shape.page_rows > 1:  # a page's heat is its other rows' too
            pages = np.unique(pages)
            rows = pages[:, None] * shape.page_rows + np.arange(min(shape.page_rows, shape.rows))
            pages = pages[~index.have_keys(rows).any(axis=1)]
        generation.is_freed[name][pages] = True


def _rows_of(
    generation: Generation, name: str, keys: NDArray[np.int64], given: object
) -> NDArray[np.int64]:
    rows = generation.indexes[name].find(keys)
    if len(unknown := np.flatnonzero(rows < 0)):
        error = unknown_key(name, given, int(unknown[0]))
        raise type(error)(f"{error}; upsert adds keys")
    return rows


def _check_keyed(generation: Generation, name: str, action: str) -> None:
    if generation.segment.tables[name].max_rows is None:
        raise UnsupportedError(
            f"{action} needs a keyed table, and {name!r} is numbered: build it as "
            "Table(weights, keys=...), or replace its rows with update"
        )


def check_writable(generation: Generation, verb: str) -> None:
    """Refuse to change rows that lie in the user's own files."""
    if generation.tiers[-1].in_place:
        raise UnsupportedError(
            f"a store with an in-place tier cannot be {verb}, since it never writes to the "
            "tables' own files: give the tier a path instead, or reload a new save"
        )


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
