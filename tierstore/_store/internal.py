"""What the rest of the package may do with a store, beyond its public methods."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.formats import Packed
from tierstore._engine.engine import LatencySource
from tierstore._engine.heat import Heat
from tierstore._keys.given import read_keys
from tierstore._store.options import Options
from tierstore._store.owner.epochs import Epochs
from tierstore._store.owner.owner import Owner
from tierstore._store.reader.follower import PinnedReader
from tierstore._store.reader.lookups import Lookups
from tierstore._store.reader.reader import Reader
from tierstore._store.requests import check_table_name
from tierstore._store.saving import Contents, ModelState
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.segment import Segment
from tierstore._store.store import Store
from tierstore._store.table import check_tables


def assemble(
    tables: object,
    tiers: Any,
    policy: Any,
    *,
    heat: Heat | None = None,
    latencies: LatencySource | None = None,
    **options: Any,
) -> Store:
    """Build a private store that also takes a first `heat` and a source of `latencies`."""
    contents, checked = Contents(check_tables(tables), heat), Options.checked(**options)
    return Store.__new__(Store)._serve(Owner(contents, tiers, policy, checked, None, latencies))


def attach_pinned(name: str, timeout_seconds: float, options: Mapping[str, Any]) -> Store:
    """Attach to the tables that have a name now, and follow no reload and no new owner."""
    return Store.__new__(Store)._serve(PinnedReader.attach(name, timeout_seconds, options))


def reader_of(store: Store) -> Reader:
    """Return the reader, whose ``manifest`` is another object after each reload."""
    return store._reader


def segment_of(store: Store) -> Segment:
    """Return the newest segment. A reload may free its rows and keys at any time."""
    return store._reader.read(lambda lookups: lookups.segment)


def epochs_of(store: Store) -> Epochs:
    """Return the owner's epochs, whose generation's engine may be read between them."""
    return store._owner_for("rebalance").epochs


def save_model(store: Store, path: str | os.PathLike[str], state: NDArray[np.uint8]) -> str:
    """Save the store with a model's other state, and return the save's version."""
    return store._save(path, state)


def contents(store: Store) -> tuple[Manifest, ModelState | None]:
    """Return what one generation holds: its tables, and a copy of a whole model's other state."""
    return store._reader.read(lambda each: (each.segment.manifest, each.segment.model_state()))


def packed_rows(store: Store, table: str, start: int, stop: int) -> Packed:
    """Return a copy of rows as they are stored, or of as many of them as the table has."""

    def read(lookups: Lookups) -> Packed:
        segment = lookups.segment
        rows = range(segment.shapes[check_table_name(table, segment.shapes)].rows)[start:stop]
        return segment.packed_range(table, rows.start, rows.start + len(rows))

    return store._reader.read(read)


def gather_stored(store: Store, table: str, ids: Any, out: Packed | None = None) -> Packed:
    """Do as ``store.gather``, but return each row's stored bytes: ``[*ids.shape, row_bytes]``."""
    keys = read_keys("ids", ids)
    return store._reader.read(lambda r: r.gather(r.features.for_stored_rows(table), keys, ids, out))


def find_rows(store: Store, table: str, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the rows that keys of a keyed table have now, or -1."""

    def find(lookups: Lookups) -> NDArray[np.int64]:
        rows = lookups.segment.keys.find(table, read_keys("keys", keys))
        lookups.segment.check_open()
        return rows

    return store._reader.read(find)


def updated_rows(store: Store, table: str) -> int:
    """Return how many rows have been updated since the table was loaded, counting repeats."""
    segment = segment_of(store)
    updated = segment.counters["rows_updated"] - segment.counters["earlier_updated"]
    return int(updated[segment.index_of(table)])
