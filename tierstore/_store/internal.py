"""What the rest of the package may do with a store, beyond its public methods."""

from collections.abc import Callable
from typing import Any

from tierstore._base.formats import Packed
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Engine, EpochReport
from tierstore._store.store import Store
from tierstore._store.threads import ThreadPool


def assemble(tables: object, tiers: object, policy: Any, **options: Any) -> Store:
    """Build a store that also takes a first ``heat`` and a source of ``latencies``."""
    store = Store.__new__(Store)
    store._build(tables, tiers, policy, **options)
    return store


def engine_of(store: Store) -> Engine:
    """Return the engine, to read between epochs."""
    return store._engine


def run_epoch(store: Store, upcoming: PageCounts | None = None) -> EpochReport:
    """Run one epoch, and return what it saw and did."""
    report = store._writer.run_epoch(upcoming)
    assert report is not None
    return report


def packed_rows(store: Store, table: str, start: int, stop: int) -> Packed:
    """Return a copy of rows as they are stored."""
    return store._writer.packed_rows(table, start, stop)


def row_address(store: Store, table: str, row: int) -> int:
    """Return where a row is now."""
    return store._writer.row_address(table, row)


def replace_thread_pool(store: Store, replace: Callable[[ThreadPool], ThreadPool]) -> None:
    """Have large calls shared out over ``replace(the present pool)``."""
    store._lookups.thread_pool = replace(store._lookups.thread_pool)
