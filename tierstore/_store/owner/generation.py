"""Builds one generation of a store: a segment, with the tables loaded into its tiers."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError, StoreClosedError
from tierstore._base.files import FileAccessError
from tierstore._base.shapes import table_shape
from tierstore._base.sizes import HUGE_PAGE_BYTES
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Engine, LatencySource, Traffic
from tierstore._engine.heat import Heat
from tierstore._engine.protocol import CheckedMoves, Layout, Policy, build_layout, check_page_count
from tierstore._engine.tracking import Tracker, most_sets
from tierstore._flash.checksums import block_checksums
from tierstore._keys.buckets import index_bytes
from tierstore._keys.index import KeyIndex
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.geometry import FILE_SPARE_BYTES, USUAL_SLAB_BYTES, WAVE_BYTES, Geometry
from tierstore._memory.memory import TieredMemory
from tierstore._memory.page_table import IndexedPageTables
from tierstore._memory.regions import Regions, too_little_shared_memory
from tierstore._store.commands import CommandThread
from tierstore._store.owner import provisioning
from tierstore._store.owner.latencies import LiveLatencies
from tierstore._store.owner.loading import load_into_memory, load_over_file, open_file_tier
from tierstore._store.reader.reader import Reader
from tierstore._store.saving import ModelState
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.names import SharedName
from tierstore._store.segment.sampler import with_exact_counts
from tierstore._store.segment.segment import Segment
from tierstore._store.table import Table
from tierstore._store.tier import Tier, is_file_tier, open_backing
from tierstore.policies import Learned, Static

# One for each CPU, and at least the two that a thread may fill. Many processes need fewer each.
_MOST_BUFFERS, _MOST_SHARED_BUFFERS = 32, 4
_NOTHING = np.zeros(0, np.int64)


@dataclass
class Setting:
    """What all the generations of a store have in common."""

    reader: Reader
    name: SharedName | None
    changes: CommandThread
    """The one thread that may use a generation's memory, once it is built."""
    latencies: LatencySource | None
    """In place of probes, as in a replay."""
    is_closing: bool = False

    def check_open(self) -> None:
        """Raise once the store is being closed."""
        if self.is_closing:
            raise StoreClosedError("the store is closed")


class Generation:
    """The owner's side of one set of tables. It is its engine's mover and source of latencies."""

    def __init__(
        self,
        setting: Setting,
        tables: Mapping[str, Table],
        tiers: Sequence[Tier],
        policy: Policy,
        heat: Heat | None,
        state: ModelState | None,
        earlier: "Generation | None" = None,
    ) -> None:
        self._setting, self.tiers = setting, tuple(tiers)
        self.change_seconds = 0.0
        """The CPU time of all changes so far."""
        options = setting.reader.options
        if is_file_tier(tiers[-1]):
            tables = {name: table._over_file() for name, table in tables.items()}
        shapes = {name: table.shape for name, table in tables.items()}
        self.shapes = list(shapes.values())
        is_shared = setting.name is not None
        with contextlib.ExitStack() as stack:
            self._backings: list[Backing] = []
            for index, tier in enumerate(tier for tier in tiers if not is_file_tier(tier)):
                self._backings.append(
                    open_backing(tier, earlier._backings[index] if earlier else None)
                )
                stack.callback(self._backings[-1].close)
            alignment = max((b.alignment_bytes for b in self._backings), default=HUGE_PAGE_BYTES)
            spare_bytes = (
                FILE_SPARE_BYTES if len(self._backings) == len(tiers) - 1 == 1 else WAVE_BYTES
            )
            geometry = Geometry(
                self.shapes, min(alignment, USUAL_SLAB_BYTES), len(self._backings), spare_bytes
            )
            capacities = provisioning.tier_capacities(tiers, self._backings, self.shapes, geometry)
            layout = build_layout(shapes, capacities, seed=options.seed)
            if not is_file_tier(tiers[-1]):
                check_page_count(layout)
            capacity_bytes = layout.capacity_bytes.tolist()
            arenas = provisioning.plan_arenas(self._backings, geometry, capacity_bytes)
            if (file_tier := open_file_tier(tables, tiers[-1], is_shared)) is not None:
                stack.callback(file_tier.close)
            most_buffers = _MOST_SHARED_BUFFERS if is_shared else _MOST_BUFFERS
            manifest = Manifest(
                generation=earlier.segment.manifest.generation + 1 if earlier else 0,
                owner_pid=os.getpid(),
                version=state.version if state else None,
                state_bytes=len(state.data) if state else 0,
                is_shared=is_shared,
                discards_changes=options.discard_changes,
                tables={name: table._info for name, table in tables.items()},
                tiers=self.tiers,
                arena_offsets=tuple(arena.start for arena in arenas),
                arena_bytes=tuple(map(len, arenas[:-1])),
                backing_offsets=tuple(backing.offset for backing in self._backings),
                file_layout=file_tier.layout if file_tier else None,
                index_sets=most_sets(layout, arenas[-1].stop),
                sample_rate=options.sample_rate,
                buffer_count=min(max(len(linux.allowed_cpus()), 2), most_buffers),
            )
            self.segment: Segment = Segment(manifest, self._new_regions(manifest), file_tier)
            self.lookups = setting.reader.prepare(self.segment)
            stack.callback(self.lookups.close)
            if state is not None:
                self.segment.state.allocate()
                self.segment.state.memory.array(np.uint8)[: len(state.data)] = state.data
            # Those who read the earlier generation must find room in this one.
            for slot in earlier.segment.readers.used() if earlier else ():
                self.segment.readers.allocate_payload(slot)
            self.memory = TieredMemory(
                self.shapes,
                geometry,
                self._backings,
                capacity_bytes,
                self.segment.rows,
                manifest.arena_spans,
                self.segment.page_tables,
                self.segment.readers,
                file_tier.read_pages if file_tier else None,
            )
            stack.callback(self.memory.close)
            self.indexes = {
                name: self.segment.keys.new_index(name, table._keys, self.memory)
                for name, table in tables.items()
                if table._keys is not None
            }
            """Like the memory, these are for the one thread that makes changes."""
            stack.callback(self.indexes.clear)
            self.is_freed = {name: np.zeros(shapes[name].pages, np.bool_) for name in self.indexes}
            """Whether each page has lost all its keys since the policy was last told."""
            rng, memory = np.random.default_rng(options.seed), self.memory
            self._probes = LiveLatencies(tiers, lambda t, n: memory.sample_addresses(t, n, rng))
            tracker, latencies = None, setting.latencies or self
            if isinstance(page_tables := self.segment.page_tables, IndexedPageTables):
                tracker = Tracker(layout, page_tables.index, is_frugal=options.sample_rate is None)
                tracker.compile()
            self.engine = Engine(
                layout, policy, self, latencies, options.budget_bytes, heat=heat, tracker=tracker
            )
            self._load(tables)
            self.lookups.sampler.drain()  # compiles
            _compile_changes(policy, has_keys=bool(self.indexes))
            self.segment.counters.copy_from(self.engine)
            self._resources = stack.pop_all()

    def move(self, moves: CheckedMoves) -> bool:
        """Copy pages between tiers."""
        try:
            return self._move(moves.pages, moves.targets, moves.resident_pages)
        except (FileFormatError, FileAccessError):
            # Or one bad block would hold up every later epoch, resize and reload.
            if (made := self.change(lambda _: self._take_back(moves))) is not None:
                self.engine.end_moves(made)
            raise

    def retrack(self, pages: NDArray[np.int64], lay_out: Callable[[], Any]) -> Any:
        """Lay the index out anew, between other changes."""
        return self.change(lambda memory: memory.retrack(pages, lay_out))

    def check_growth(self, layout: Layout) -> None:
        """Over a file, refuse capacities that cannot be had, before an index is made for them."""
        if self.segment.file_tier is not None:
            more_bytes = layout.capacity_bytes - self.engine.layout.capacity_bytes
            provisioning.check_growth(self.tiers, self._backings, self.shapes, more_bytes.tolist())

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """Probe the tiers of memory, while no slab can be given back. A disk's reads are timed."""
        latencies, file_tier = np.zeros(len(self.tiers)), self.segment.file_tier
        if self._probes.has_probes:
            latencies = self.change(lambda _: self._probes.latency_ns())
        if file_tier is not None:
            latencies[-1] = file_tier.latency_ns()
        return latencies

    def drain_counts(self) -> PageCounts:
        """Return what was read since the last epoch: a sample, with every miss if they are few."""
        counts, file_tier = self.lookups.sampler.drain(), self.segment.file_tier
        if file_tier is None or self.segment.manifest.sample_rate is not None:
            return counts
        if (misses := file_tier.take_misses()) is None or counts.sample_rate == 1:
            return counts
        last = len(self.tiers) - 1
        return with_exact_counts(counts, misses, lambda pages: self.engine.tiers_of(pages) == last)

    def change(self, work: Callable[[TieredMemory], Any]) -> Any:
        """Return ``work(memory)``, from the one thread that may use it."""

        def command() -> Any:
            if self.segment.readers.is_closed:
                raise StoreClosedError("the store is closed")
            started = time.thread_time()
            try:
                return work(self.memory)
            finally:
                self.change_seconds += time.thread_time() - started
                self._note_memory()

        return self._setting.changes.call(command)

    def _note_memory(self) -> None:
        """Publish how much memory the store has."""
        counters = self.segment.counters
        counters["committed_bytes"] = self.memory.committed_bytes()
        counters["metadata_bytes"] = self.memory.metadata_bytes()

    def close(self) -> None:
        """Wait for this process's lookups, and let go of everything."""
        self._resources.close()
        vars(self).pop("engine", None)  # it has this as its mover, and the policy's memory

    def _load(self, tables: Mapping[str, Table]) -> None:
        """Copy in the pages that the policy begins with in memory."""
        memory, engine, check_open = self.memory, self.engine, self._setting.check_open
        needed_bytes = memory.needed_bytes(engine.resident_pages)
        provisioning.check_total(self._backings, needed_bytes, self.segment.regions)
        if (file_tier := self.segment.file_tier) is None:
            load_into_memory(memory, tables, engine, check_open)
        else:
            load_over_file(memory, tables, engine, file_tier, check_open)
        self._note_memory()

    def _move(
        self,
        numbers: NDArray[np.int64],
        tiers: NDArray[np.uint8],
        resident_pages: NDArray[np.int64],
    ) -> bool:
        """Move pages that have the policy's numbers."""
        order = np.argsort(pages := self.engine.pages_of(numbers), kind="stable")
        pages, tiers = pages[order], tiers[order]
        return self.change(lambda memory: memory.move(pages, tiers, resident_pages))

    def _take_back(self, moves: CheckedMoves) -> CheckedMoves | None:
        """Undo the moves that were made, but for those to the file, and return these.

        That needs no read, and leaves each tier of memory with no more than it had before.
        None if a stopped reader is in the way.
        """
        order = np.argsort(pages := self.engine.pages_of(moves.pages))
        last, tiers = len(self.tiers) - 1, np.empty_like(moves.targets)
        tiers[order] = self.segment.page_tables.locate(pages[order])[1]
        made = self.engine.part_of(moves, (tiers == last) & (moves.targets == last))
        is_undone = (tiers != last) & (tiers != moves.sources)
        undone = moves.pages[is_undone], moves.sources[is_undone], made.resident_pages
        return made if self._move(*undone) else None

    def _new_regions(self, manifest: Manifest) -> Regions:
        if self._setting.name is None:
            return Regions()
        header, file = manifest.encode(), self._setting.name.new_file()
        try:
            os.posix_fallocate(file.fileno(), 0, len(header))
        except OSError as error:
            file.close()
            raise too_little_shared_memory(sum(s.total_bytes for s in self.shapes)) from error
        file.write(header)
        return Regions(file, len(header))


def _compile_changes(policy: Policy, *, has_keys: bool) -> None:
    """Run on next to nothing the compiled loops that a store needs only after it is built.

    Compiling holds the GIL for seconds, which would stall the lookups beside a first save, resize,
    reload, upsert or delete.
    """
    block_checksums(_NOTHING, 1)
    _start_from_heat(Static)  # for a reload's first placement and a save's hot pages
    if isinstance(policy, Learned):
        _start_from_heat(Learned)
    if has_keys:
        index = KeyIndex("", np.zeros(index_bytes(1), np.uint8), 1, seed=0, wait_for_readers=bool)
        index.publish(index.reserve([0]))
        index.items()
        index.delete([0])


@functools.cache
def _start_from_heat(kind: type[Static | Learned]) -> None:
    shape, policy = table_shape(2, 1, "fp32", 1), kind()
    policy.start(replace(build_layout({"": shape}, [shape.page_bytes, None]), heat=np.ones(2)))
    policy.forget(_NOTHING)
