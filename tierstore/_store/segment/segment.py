"""All that readers touch of one generation, as one process has it mapped."""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, MIB, round_up
from tierstore._engine.engine import Engine
from tierstore._flash.tier import FileTier, flash_address
from tierstore._kernels.records import KEYED
from tierstore._keys.buckets import NO_ROW, find_rows, index_bytes, key_count, list_keys
from tierstore._keys.index import KeyIndex
from tierstore._memory import linux
from tierstore._memory.memory import TieredMemory
from tierstore._memory.page_table import IndexedPageTables, PageTables, WholePageTables
from tierstore._memory.regions import Regions
from tierstore._memory.slots import Slots
from tierstore._store.keyed import Keys
from tierstore._store.requests import TableInfo, check_table_name, shape_of
from tierstore._store.saving import ModelState
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.sampler import Buffers, payload_dtype
from tierstore._store.tier import memory_kind

# Asking the kernel about huge pages takes milliseconds, and the answer seldom changes.
_HUGE_PAGES_SECONDS = 10
_CHUNK_PAGES = 1 << 16
_OF_THE_ENGINE = (
    "epochs",
    "policy_errors",
    "policy_bytes",
    "latency_ns",
    "bytes_moved_in",
    "bytes_moved_out",
    "resident_pages",
    "pages_moved_in",
    "pages_moved_out",
    "sampled_lookups",
)


class Segment:
    """All the regions of a segment, and a slot in it. Only the owner can write rows or entries.

    If the last tier lies in files, the owner gives its `file_tier`, and others attach to that.
    """

    def __init__(
        self, manifest: Manifest, regions: Regions, file_tier: FileTier | None = None
    ) -> None:
        self.manifest, self.regions = manifest, regions
        self.shapes = {name: shape_of(info) for name, info in manifest.tables.items()}
        self.tables = MappingProxyType(manifest.tables)
        self._indices = {name: index for index, name in enumerate(self.tables)}
        self._huge_pages: tuple[Any, list[float | None]] = None, []
        shapes = list(self.shapes.values())
        self.inode = None if regions.file is None else os.fstat(regions.file.fileno()).st_ino
        with contextlib.ExitStack() as stack:
            stack.callback(regions.close)
            self.readers = Slots(regions, payload_dtype(manifest).itemsize)
            stack.callback(self.readers.close)
            self.buffers = Buffers(self.readers, manifest)
            self.counters = OwnerCounters(regions, len(shapes), len(manifest.tiers))
            self.state = regions.region(manifest.state_bytes)
            # Where a huge page is very large, a small store is better off without.
            total_bytes = sum(shape.total_bytes for shape in shapes)
            self.rows = regions.region(
                manifest.arena_offsets[-1],
                huge_pages=max(2 * MIB, total_bytes // 64) >= HUGE_PAGE_BYTES,
                alignment_bytes=manifest.arena_offsets[0] & -manifest.arena_offsets[0],
            )
            stack.callback(self.rows.memory.close)
            self._separate_arenas()
            if not regions.is_owner:
                self._map_backings(stack)
            layout, arenas = manifest.file_layout, (self.rows.address, manifest.arena_offsets)
            self.page_tables: PageTables
            if layout is None:
                self.page_tables = WholePageTables(regions, shapes, *arenas)
            else:
                origins, sets = list(map(flash_address, range(len(shapes)))), manifest.index_sets
                self.page_tables = IndexedPageTables(regions, shapes, *arenas, origins, sets)
            self.keys = KeyRegion(regions, manifest.tables)
            self.large_regions = [self.rows, self.page_tables.region, self.keys.region]
            """What is given back at once on closing. The rest goes with the last reference."""
            self.file_tier = file_tier or (FileTier.attach(layout) if layout else None)
            if self.file_tier is not None:
                self._start_file_tier(self.file_tier, stack)
            self._resources = stack.pop_all()

    def index_of(self, name: object) -> int:
        """Return a table's number."""
        return self._indices[check_table_name(name, self._indices)]

    def model_state(self) -> ModelState | None:
        """Return a copy of a whole model's other state. It takes no memory if that is shared."""
        if (version := self.manifest.version) is None:
            return None
        return ModelState(version, self.state.copy(self.manifest.state_bytes))

    def placement(self, name: str) -> NDArray[np.uint8]:
        """Return the tier of each row of a table."""
        table, info, pages = self.index_of(name), self.tables[name], self.shapes[name].pages
        tiers = np.empty(pages, np.uint8)
        for first in range(0, pages, _CHUNK_PAGES):
            own = np.arange(first, min(first + _CHUNK_PAGES, pages))
            tiers[first : first + _CHUNK_PAGES] = self.page_tables.tiers_of(table, own)
        self.check_open()
        return np.repeat(tiers, min(info.page_rows, info.rows))[: info.rows]

    def packed_rows(self, name: str, rows: NDArray[np.int64]) -> Packed:
        """Return a copy of stored rows, whose numbers must be in range."""
        table = self.index_of(name)
        if self.file_tier is not None:  # which has every row, as it is now
            return self.file_tier.read_rows(table, rows)
        packed = np.empty((len(rows), self.shapes[name].row_bytes), np.uint8)
        targets = address_of(packed) + packed.shape[1] * np.arange(len(rows))
        self.page_tables.copy_rows(self.readers.address, table, rows, targets)
        return packed

    def packed_range(self, name: str, start: int, stop: int) -> Packed:
        """Return a copy of the stored rows ``start:stop``."""
        table = self.index_of(name)
        start, stop, _ = slice(start, stop).indices(self.shapes[name].rows)
        if self.file_tier is not None:
            return self.file_tier.read_range(table, start, max(start, stop))
        return self.packed_rows(name, np.arange(start, stop))

    def huge_page_shares(self) -> list[float | None]:
        """Return, for each tier, how much of what this process has touched is on huge pages."""
        key = self.counters["committed_bytes"].tolist(), time.monotonic() // _HUGE_PAGES_SECONDS
        if self._huge_pages[0] == key:
            return self._huge_pages[1]
        shares: list[float | None] = [None] * len(self.manifest.tiers)
        mappings = linux.mappings()
        for tier, span in enumerate(self.manifest.arena_spans):
            own = [each for each in mappings if each.start - self.rows.address in span]
            if resident_bytes := sum(each.sizes.get("Rss", 0) for each in own):
                shares[tier] = sum(each.huge_page_bytes for each in own) / resident_bytes
        self._huge_pages = key, shares
        return shares

    def check_open(self) -> None:
        """Raise if what was just read from the segment may already have been given back."""
        if self.readers.is_closed:
            raise StoreClosedError("the store is closed")

    def close(self) -> None:
        """Wait for this process's lookups, turn later ones away, and give up the slot."""
        self.readers.close_gate()
        self.unmap()

    def unmap(self) -> None:
        """Let go of the segment without writing to it, as a forked child must. Safe to repeat."""
        for region in self.large_regions:
            region.memory.close()
        self._resources.close()

    def _separate_arenas(self) -> None:
        """Have the kernel list each arena as mappings of its own, since it counts by mapping."""
        for span in self.manifest.arena_spans:
            linux.advise(self.rows.address + span.start - mmap.PAGESIZE, mmap.PAGESIZE, "random")

    def _map_backings(self, stack: contextlib.ExitStack) -> None:
        manifest = self.manifest
        arenas = zip(manifest.tiers, manifest.arena_spans, manifest.backing_offsets, strict=False)
        for tier, span, offset in arenas:
            kind, place = memory_kind(tier)
            address = self.rows.address + span.start
            if held := kind.map_for_reader(tier.name, place, address, offset, len(span)):
                stack.callback(held.close)

    def _start_file_tier(self, file_tier: FileTier, stack: contextlib.ExitStack) -> None:
        stack.callback(file_tier.close)
        region = self.regions.region(
            file_tier.layout.region_bytes, readers_write=True, huge_pages=False
        )
        stack.callback(region.memory.close)
        self.large_regions.append(region)
        if self.regions.is_owner:
            region.allocate()
        assert isinstance(self.page_tables, IndexedPageTables)
        file_tier.start(region.memory.array(np.uint8), self.page_tables.index, self.rows.address)


class OwnerCounters:
    """What the owner counts, for every process to read. Each field has one thread to write it."""

    def __init__(self, regions: Regions, tables: int, tiers: int) -> None:
        fields = {
            "epochs policy_errors policy_hangs policy_bytes metadata_bytes": (),
            "partly_reloaded outdated_processes": (),
            "capacity_bytes committed_bytes bytes_moved_in bytes_moved_out latency_ns": (tiers,),
            # The last three are from before the last reload.
            "rows_updated earlier_updated earlier_lookups earlier_skipped": (tables,),
            "resident_pages pages_moved_in pages_moved_out": (tables, tiers),
            "sampled_lookups reported_lookups": (tables, tiers),
        }
        floats = "latency_ns", "sampled_lookups"
        dtype = np.dtype(
            [
                (name, np.float64 if name in floats else np.int64, shape)
                for names, shape in fields.items()
                for name in names.split()
            ]
        )
        self.lock = threading.RLock()
        """Whoever takes the stats writes ``reported_lookups``, under this and the slots' turn."""
        region = regions.region(dtype.itemsize, readers_write=True)
        if regions.is_owner:
            region.allocate()
        self._record = region.memory.array(np.uint8)[: dtype.itemsize].view(dtype).reshape(())

    def __getitem__(self, name: str) -> Any:
        return self._record[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._record[name] = value

    def copy_from(self, engine: Engine) -> None:
        """Publish what the engine has counted."""
        for name in _OF_THE_ENGINE:
            self[name] = getattr(engine, name)
        self["capacity_bytes"] = engine.layout.capacity_bytes


class KeyRegion:
    """The indexes of a segment's keyed tables, and this process's ``KEYED`` records."""

    def __init__(self, regions: Regions, tables: Mapping[str, TableInfo]) -> None:
        self._tables = tables
        self._spans: dict[str, slice] = {}
        self.size_bytes = 0
        for name, info in tables.items():
            if info.max_rows is not None:
                end = self.size_bytes + round_up(index_bytes(info.max_rows), CACHE_LINE_BYTES)
                self._spans[name], self.size_bytes = slice(self.size_bytes, end), end
        is_large = self.size_bytes >= HUGE_PAGE_BYTES // 8  # a probe mostly waits for the TLB
        self.region = regions.region(self.size_bytes, huge_pages=is_large)
        if regions.is_owner and self.size_bytes:
            self.region.allocate(huge_pages=is_large)
        self.records = np.zeros(len(tables), KEYED)
        for record, (name, info) in zip(self.records, tables.items(), strict=True):
            if name in self._spans:
                record["index"] = self.region.address + self._spans[name].start
                record["stand_in"] = info.rows if info.missing == "row" else NO_ROW
                record["raises"] = info.missing == "raise"

    def count(self, name: str) -> int | None:
        """Return how many keys a table has, or None if it is not keyed."""
        return key_count(self._memory(name)) if name in self._spans else None

    def find(self, name: str, keys: NDArray[Any]) -> NDArray[np.int64]:
        """Return the rows that keys have now, or `NO_ROW`."""
        memory = self._memory(name)  # which keeps the addresses valid
        return find_rows(address_of(memory), keys)

    def listed(self) -> dict[str, Keys]:
        """Return the keys of each keyed table, which nothing may be changing."""
        return {
            name: Keys.listed(*list_keys(self._memory(name)), info.rows, str(info.missing))
            for name, info in self._tables.items()
            if name in self._spans
        }

    def new_index(self, name: str, keys: Keys, memory: TieredMemory) -> KeyIndex:
        """Fill a table's index, and return the writer's side of it."""
        # Not the store's seed, which is public: who knows it could choose keys that collide.
        seed = int.from_bytes(os.urandom(8))
        index = KeyIndex(
            name,
            self._memory(name),
            keys.max_rows,
            seed=seed,
            wait_for_readers=memory.wait_for_readers,
            readers_have_left=memory.readers_have_left,
        )
        index.build(*keys.read_all())
        return index

    def _memory(self, name: str) -> NDArray[np.uint8]:
        return self.region.memory.array(np.uint8)[self._spans[name]]
