"""What the rest of the package may do with a store, beyond its public methods."""

from collections.abc import Callable
from typing import Any

from tierstore._base.formats import Packed
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Engine, EpochReport
from tierstore._memory.memory import TieredMemory
from tierstore._store.store import Store
from tierstore._store.threads import ThreadPool


def assemble(tables: object, tiers: object, policy: Any, **options: Any) -> Store:
    """Build a store that also takes a first ``heat`` and a source of ``latencies``."""
    store = Store.__new__(Store)
    store._build(tables, tiers, policy, **options)
    return store


def engine_of(store: Store) -> Engine:
    """Return the engine, to read between epochs."""
    return store._handle.owner("inspect").generation.engine


def memory_of(store: Store) -> TieredMemory:
    """Return the memory, to read between changes."""
    return store._handle.owner("inspect").generation.memory


def run_epoch(store: Store, upcoming: PageCounts | None = None) -> EpochReport:
    """Run one epoch of a private store, and return what it saw and did."""
    report = store._handle.owner("rebalance").epochs.run(upcoming)
    assert report is not None
    return report


def packed_rows(store: Store, table: str, start: int, stop: int) -> Packed:
    """Return a copy of rows as they are stored."""
    return store._handle.read(lambda reader: reader.packed_range(table, start, stop))


def row_address(store: Store, table: str, row: int) -> int:
    """Return where a row is now."""
    return store._handle.read(lambda r: r.view.page_tables.row_address(r.index_of(table), row))


def finish_prefetches(store: Store) -> None:
    """Return when the hints that this process has given have been carried out."""
    store._reading.prefetcher.wait()


def share_name(store: Store) -> str | None:
    """Return the name by which other processes attach, if the store has one."""
    return None if store._handle.name is None else store._handle.name.name


def has_own_threads(store: Store) -> bool:
    """Return whether the store was given ``threads`` or ``pin``."""
    return store._reading.options.chose_threads


def replace_thread_pool(store: Store, replace: Callable[[ThreadPool], ThreadPool]) -> None:
    """Have large calls shared out over ``replace(the store's own threads)``, from now on."""
    store._reading.use_threads(replace(store._reading.workers))
