"""All that readers touch of one generation, as one process has it mapped."""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import StoreClosedError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, MIB, round_up
from tierstore._engine.engine import Engine, common_tables
from tierstore._flash.tier import FileTier, flash_address
from tierstore._kernels.records import KEYED
from tierstore._keys.buckets import NO_ROW, find_rows, index_bytes, key_count, list_keys
from tierstore._memory import linux
from tierstore._memory.page_table import IndexedPageTables, PageTables, WholePageTables
from tierstore._memory.regions import Region, Regions
from tierstore._memory.slots import Slots
from tierstore._store.requests import TableInfo, check_table_name, shape_of
from tierstore._store.save_format import ModelState
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.sampler import Sampler, payload_dtype
from tierstore._store.sources import KeysAndRows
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

    Every page of this one is in memory. `SegmentOverFile` has a last tier that lies in files.
    """

    file_tier: FileTier | None = None
    page_tables: PageTables

    def __init__(self, manifest: Manifest, regions: Regions) -> None:
        self.manifest, self.regions, self.tables = manifest, regions, manifest.tables
        self.shapes = {name: shape_of(info) for name, info in self.tables.items()}
        self.total_bytes = sum(shape.total_bytes for shape in self.shapes.values())
        self.inode = None if regions.file is None else os.fstat(regions.file.fileno()).st_ino
        self._indices = {name: index for index, name in enumerate(self.tables)}
        self._huge_pages: tuple[Any, list[float | None]] = None, []
        with contextlib.ExitStack() as stack:
            stack.callback(regions.close)
            self.readers = Slots(regions, payload_dtype(manifest).itemsize)
            stack.callback(self.readers.close)
            self.sampler = Sampler(self.readers, manifest)
            self.counters = OwnerCounters(regions, len(self.tables), len(manifest.tiers))
            self.state = regions.region(manifest.state_bytes)
            self.keys = KeyRegion(regions, self.tables)
            self.rows = self._map_rows(stack)
            self.large_regions = [self.rows, self.keys.region]
            """What is given back at once on closing. The rest goes with the last reference."""
            self._map_pages(stack)
            self.large_regions.append(self.page_tables.region)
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
        packed = np.empty((len(rows), self.shapes[name].row_bytes), np.uint8)
        targets = address_of(packed) + packed.shape[1] * np.arange(len(rows))
        self.page_tables.copy_rows(self.readers.address, table, rows, targets)
        return packed

    def packed_range(self, name: str, start: int, stop: int) -> Packed:
        """Return a copy of the stored rows ``start:stop``, which must be in range."""
        return self.packed_rows(name, np.arange(start, stop))

    def totals(self) -> NDArray[np.int64]:
        """Return ``[2, tables]``: lookups and skipped ids, with those of earlier generations."""
        return self.sampler.totals() + self.counters["earlier_totals"]

    def metadata_bytes(self) -> int:
        """Return the memory of all but the rows, in the segment and in its owner."""
        of_owner = int(self.counters["metadata_bytes"] + self.counters["policy_bytes"])
        return of_owner + self.sampler.size_bytes + self.keys.size_bytes

    def disk_stats(self) -> dict[str, Any]:
        """Return those fields of the last tier's stats that only files have."""
        return {}

    def inherit(self, earlier: "Segment") -> None:
        """Count on from an earlier generation, by table name."""
        ours, theirs = common_tables(list(self.tables), list(earlier.tables))
        self.counters["policy_hangs"] = earlier.counters["policy_hangs"]
        for name in ("rows_updated", "reported_lookups"):
            self.counters[name][ours] = earlier.counters[name][theirs]
        self.counters["earlier_updated"] = self.counters["rows_updated"]

    def after_fork(self) -> None:
        """In a child with a copy of a private segment: forget the parent's threads."""
        self.readers.forget_readers()
        self.sampler.stop()
        self.counters.lock = threading.RLock()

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

    def _map_rows(self, stack: contextlib.ExitStack) -> Region:
        manifest = self.manifest
        rows = self.regions.region(
            manifest.arena_offsets[-1],
            # Where a huge page is very large, a small store is better off without.
            huge_pages=max(2 * MIB, self.total_bytes // 64) >= HUGE_PAGE_BYTES,
            alignment_bytes=manifest.arena_offsets[0] & -manifest.arena_offsets[0],
        )
        stack.callback(rows.memory.close)
        arenas = zip(manifest.tiers, manifest.arena_spans, manifest.backing_offsets, strict=False)
        for tier, span, offset in arenas:
            address = rows.address + span.start
            # Has the kernel list each arena as mappings of its own, since it counts by mapping.
            linux.advise(address - mmap.PAGESIZE, mmap.PAGESIZE, "random")
            if not self.regions.is_owner:
                kind, place = memory_kind(tier)
                if held := kind.map_for_reader(tier.name, place, address, offset, len(span)):
                    stack.callback(held.close)
        return rows

    def _map_pages(self, stack: contextlib.ExitStack) -> None:
        shapes, offsets = list(self.shapes.values()), self.manifest.arena_offsets
        self.page_tables = WholePageTables(self.regions, shapes, self.rows.address, offsets)


class SegmentOverFile(Segment):
    """Its files have every row as it is now, and only the pages in memory have entries.

    The owner gives its `file_tier`, and other processes attach to that.
    """

    file_tier: FileTier
    page_tables: IndexedPageTables

    def __init__(
        self, manifest: Manifest, regions: Regions, file_tier: FileTier | None = None
    ) -> None:
        self._given = file_tier
        super().__init__(manifest, regions)

    def packed_rows(self, name: str, rows: NDArray[np.int64]) -> Packed:
        return self.file_tier.read_rows(self.index_of(name), rows)

    def packed_range(self, name: str, start: int, stop: int) -> Packed:
        return self.file_tier.read_range(self.index_of(name), start, stop)

    def metadata_bytes(self) -> int:
        return super().metadata_bytes() + self.file_tier.used_bytes()

    def disk_stats(self) -> dict[str, Any]:
        counters = self.file_tier.counters()
        return {
            "direct": self.file_tier.layout.is_direct,
            "io_engine": self.file_tier.engine,
            "reads": counters["reads"],
            "bytes_read": counters["read_bytes"],
            "bytes_written": counters["written_bytes"],
            "wait_ns": counters["wait_ns"],
            "reads_avoided": counters["reused"],
            "io_errors": counters["errors"],
        }

    def inherit(self, earlier: Segment) -> None:
        assert earlier.file_tier is not None
        super().inherit(earlier)
        self.file_tier.inherit(earlier.file_tier)

    def after_fork(self) -> None:
        super().after_fork()
        self.file_tier.after_fork()

    def _map_pages(self, stack: contextlib.ExitStack) -> None:
        manifest, shapes, base = self.manifest, list(self.shapes.values()), self.rows.address
        layout = manifest.file_layout
        assert layout is not None
        origins = [flash_address(table) for table in range(len(shapes))]
        self.page_tables = IndexedPageTables(
            self.regions, shapes, base, manifest.arena_offsets, origins, manifest.index_sets
        )
        self.file_tier = self._given or FileTier.attach(layout)
        stack.callback(self.file_tier.close)
        region = self.regions.region(layout.region_bytes, readers_write=True)
        stack.callback(region.memory.close)
        self.large_regions.append(region)
        if self.regions.is_owner:
            region.allocate()
        self.file_tier.start(region.memory.array(np.uint8), self.page_tables.index, base)


def attach_segment(manifest: Manifest, regions: Regions) -> Segment:
    """Map a segment that another process owns."""
    return (Segment if manifest.file_layout is None else SegmentOverFile)(manifest, regions)


class OwnerCounters:
    """What the owner counts, for every process to read. Each field has one thread to write it."""

    def __init__(self, regions: Regions, tables: int, tiers: int) -> None:
        fields = {
            "epochs policy_errors policy_hangs policy_bytes metadata_bytes": (),
            "partly_reloaded outdated_processes": (),
            "capacity_bytes committed_bytes bytes_moved_in bytes_moved_out latency_ns": (tiers,),
            # What is earlier is from before the last reload.
            "rows_updated earlier_updated": (tables,),
            "earlier_totals": (2, tables),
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

    def memory(self, name: str) -> NDArray[np.uint8]:
        """Return the bytes of a table's index."""
        return self.region.memory.array(np.uint8)[self._spans[name]]

    def count(self, name: str) -> int | None:
        """Return how many keys a table has, or None if it is not keyed."""
        return key_count(self.memory(name)) if name in self._spans else None

    def find(self, name: str, keys: NDArray[Any]) -> NDArray[np.int64]:
        """Return the rows that keys have now, or `NO_ROW`."""
        memory = self.memory(name)  # which keeps the addresses valid
        return find_rows(address_of(memory), keys)

    def items(self, name: str) -> KeysAndRows:
        """Return the keys of a table, which nothing may be changing, and their rows."""
        return list_keys(self.memory(name))
