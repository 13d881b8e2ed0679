"""Builds one generation of a store: a segment, with the tables loaded into its tiers."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.formats import Packed
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Engine, LatencySource, Traffic, common_tables
from tierstore._engine.heat import Heat
from tierstore._engine.protocol import CheckedMoves, Layout, Policy
from tierstore._engine.tracking import Tracker
from tierstore._flash.checksums import block_checksums
from tierstore._keys.buckets import index_bytes
from tierstore._keys.index import KeyIndex
from tierstore._memory import linux
from tierstore._memory.memory import ReadPages, TieredMemory
from tierstore._memory.probes import CHAIN_LOADS, compile_probes, probe_latency_ns
from tierstore._memory.regions import Regions, too_little_shared_memory
from tierstore._store.commands import CommandThread
from tierstore._store.owner.provisioning import Provision
from tierstore._store.owner.updates import Updates
from tierstore._store.reader.reader import Reader
from tierstore._store.saving import Contents
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.segment import Segment
from tierstore._store.table import Table, for_each_chunk
from tierstore._store.tier import Tier, is_file_tier, memory_kind

# One for each CPU, and at least the two that a thread may fill. Many processes need fewer each.
_MOST_BUFFERS, _MOST_SHARED_BUFFERS = 32, 4
# 32 chains: a steady median, for less than a millisecond in each tier.
_PROBE_LINES = 32 * CHAIN_LOADS
# The median of three ignores one freak epoch, and follows a real change one epoch late.
_HISTORY_EPOCHS = 3
_NOTHING = np.zeros(0, np.int64)


class Generation:
    """The owner's side of one set of tables. It is its engine's mover and source of latencies.

    Every page of this one is in memory. `GenerationOverFile` has a last tier that lies in files.

    Parameters
    ----------
    changes
        The one thread that may use its memory, once it is built.
    latencies
        In place of probes, as in a replay.
    earlier
        In a reload, the generation that is being served.
    """

    provision: Provision
    _updates_class = Updates
    _read_pages: ReadPages | None = None

    def __init__(
        self,
        reader: Reader,
        changes: CommandThread,
        latencies: LatencySource | None,
        contents: Contents,
        tiers: Sequence[Tier],
        policy: Policy,
        earlier: "Generation | None" = None,
    ) -> None:
        self._reader, options, tables = reader, reader.options, self._paged(contents.tables)
        shapes = {name: table.shape for name, table in tables.items()}
        self._carried = np.zeros((2, len(tables)), np.int64)
        """The sampler's totals, as far as later generations have been given them."""
        with contextlib.ExitStack() as stack:
            self.provision = Provision(tiers, shapes, earlier.provision if earlier else None, stack)
            layout = self.provision.first_layout(options.seed)
            manifest = self._new_manifest(contents._replace(tables=tables), layout, earlier)
            self.segment = segment = self._new_segment(manifest, tables, layout, stack)
            self.lookups = reader.prepare(segment)
            stack.callback(self.lookups.close)
            if (state := contents.state) is not None:
                segment.state.allocate()
                segment.state.memory.array(np.uint8)[: len(state.data)] = state.data
            # Those who read the earlier generation must find room in this one.
            for slot in earlier.segment.readers.used() if earlier else ():
                segment.readers.allocate_payload(slot)
            self.memory = TieredMemory(
                list(shapes.values()),
                self.provision.geometry,
                self.provision.backings,
                layout.capacity_bytes.tolist(),
                segment.rows,
                manifest.arena_spans,
                segment.page_tables,
                segment.readers,
                self._read_pages,
            )
            stack.callback(self.memory.close)
            self.updates = self._updates_class(segment, self.memory, changes)
            stack.callback(self.updates.indexes.clear)
            for name, table in tables.items():
                if table._keys is not None:
                    self.updates.build_index(name, table._keys)
            self._probes, self._rng = LiveLatencies(tiers), np.random.default_rng(options.seed)
            budget, tracker = options.budget_bytes(segment.total_bytes), self._new_tracker(layout)
            self.engine = Engine(
                layout, policy, self, latencies or self, budget, heat=contents.heat, tracker=tracker
            )
            needed_bytes = self.memory.needed_bytes(self.engine.resident_pages)
            self.provision.check_total(needed_bytes, segment.regions)
            self._load(tables)
            trim_heap()
            self._compile()
            self.updates.note_memory()
            segment.counters.copy_from(self.engine)
            self._resources = stack.pop_all()

    def move(self, moves: CheckedMoves) -> bool:
        """Copy pages between tiers."""
        return self._move(moves.pages, moves.targets, moves.resident_pages)

    def retrack(self, pages: NDArray[np.int64], lay_out: Callable[[], Any]) -> Any:
        """Lay the index out anew, between other changes."""
        return self.updates.run(lambda: self.memory.retrack(pages, lay_out))

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """Probe the tiers of memory, while no slab can be given back."""
        if not self._probes.has_probes:
            return np.zeros(len(self.provision.tiers))
        sample = functools.partial(self.memory.sample_addresses, count=_PROBE_LINES, rng=self._rng)
        return self.updates.run(lambda: self._probes.latency_ns(sample))

    def drain_counts(self) -> PageCounts:
        """Return what was read since the last epoch."""
        return self.segment.sampler.drain()

    def hot_pages(self, heat: Heat) -> NDArray[np.int64]:
        """Return the ascending pages that a save should have a second copy of."""
        return _NOTHING

    def inherit(self, earlier: "Generation") -> None:
        """Count on from the generation that this one replaces."""
        self.engine.inherit(earlier.engine)
        self.segment.counters.copy_from(self.engine)
        self.segment.inherit(earlier.segment)
        self._add_totals(earlier.segment, earlier.segment.counters["earlier_totals"])
        self._carry_totals(earlier)

    def try_to_free(self, serving: "Generation") -> bool:
        """Once another is served: close if no process is attached, and return whether none was."""
        segment = self.segment
        segment.readers.close_gate()
        is_free = segment.readers.try_to_free()
        serving._carry_totals(self)
        if is_free:
            if segment.manifest.is_shared:  # an idle forked child still has the file open
                for region in segment.large_regions:
                    region.release()
            self.close()
        return is_free

    def close(self) -> None:
        """Wait for this process's lookups, and let go of everything."""
        self._resources.close()
        vars(self).pop("engine", None)  # it has this as its mover, and the policy's memory

    def _paged(self, tables: Mapping[str, Table]) -> Mapping[str, Table]:
        """Return the tables with the pages that they have here."""
        return tables

    def _new_manifest(
        self, contents: Contents, layout: Layout, earlier: "Generation | None"
    ) -> Manifest:
        options, state, is_shared = self._reader.options, contents.state, bool(self._reader.name)
        arenas = self.provision.plan_arenas(layout.capacity_bytes.tolist())
        most_buffers = _MOST_SHARED_BUFFERS if is_shared else _MOST_BUFFERS
        return Manifest(
            generation=earlier.segment.manifest.generation + 1 if earlier else 0,
            owner_pid=os.getpid(),
            version=state.version if state else None,
            state_bytes=len(state.data) if state else 0,
            is_shared=is_shared,
            discards_changes=options.discard_changes,
            tables={name: table._info for name, table in contents.tables.items()},
            tiers=self.provision.tiers,
            arena_offsets=tuple(arena.start for arena in arenas),
            arena_bytes=tuple(map(len, arenas[:-1])),
            backing_offsets=tuple(backing.offset for backing in self.provision.backings),
            sample_rate=options.sample_rate,
            seed=options.seed,
            buffer_count=min(max(len(linux.allowed_cpus()), 2), most_buffers),
        )

    def _new_segment(
        self,
        manifest: Manifest,
        tables: Mapping[str, Table],
        layout: Layout,
        stack: contextlib.ExitStack,
    ) -> Segment:
        return Segment(manifest, self._new_regions(manifest))

    def _new_regions(self, manifest: Manifest) -> Regions:
        if self._reader.name is None:
            return Regions()
        header, file = manifest.encode(), self._reader.name.new_file()
        try:
            os.posix_fallocate(file.fileno(), 0, len(header))
        except OSError as error:
            file.close()
            raise too_little_shared_memory(self.provision.total_bytes) from error
        file.write(header)
        return Regions(file, len(header))

    def _new_tracker(self, layout: Layout) -> Tracker | None:
        return None

    def _load(self, tables: Mapping[str, Table]) -> None:
        """Copy in the pages that the policy begins with in memory."""
        placement = np.split(self.engine.placement, self.engine.layout.page_offsets[1:-1])
        shifts = [table.shape.page_shift for table in tables.values()]

        def load(table: int, start: int, packed: Packed) -> None:
            page, last = start >> shifts[table], start + len(packed) - 1 >> shifts[table]
            self.memory.load(table, page, placement[table][page : last + 1], packed)

        self.memory.make_room(self.engine.resident_pages)
        for_each_chunk("loading", tables, self._reader.check_open, load)

    def _compile(self) -> None:
        """Run on next to nothing the compiled loops that a store needs only after it is built.

        Compiling holds the GIL for seconds, which would stall the lookups beside a first epoch,
        save, resize, reload, upsert or delete.
        """
        self.segment.sampler.drain()
        block_checksums(_NOTHING, 1)
        if self.updates.indexes:
            memory = np.zeros(index_bytes(1), np.uint8)
            index = KeyIndex("", memory, 1, seed=0, wait_for_readers=bool)
            index.publish(index.reserve([0]))
            index.items()
            index.delete([0])

    def _move(
        self,
        numbers: NDArray[np.int64],
        tiers: NDArray[np.uint8],
        resident_pages: NDArray[np.int64],
    ) -> bool:
        """Move pages that have the policy's numbers."""
        order = np.argsort(pages := self.engine.pages_of(numbers), kind="stable")
        pages, tiers = pages[order], tiers[order]
        return self.updates.run(lambda: self.memory.move(pages, tiers, resident_pages))

    def _carry_totals(self, earlier: "Generation") -> None:
        """Add those lookups of a replaced generation that no later one has yet been given."""
        totals = earlier.segment.sampler.totals()
        self._add_totals(earlier.segment, totals - earlier._carried)
        earlier._carried = totals

    def _add_totals(self, earlier: Segment, totals: NDArray[np.int64]) -> None:
        ours, theirs = common_tables(list(self.segment.tables), list(earlier.tables))
        self.segment.counters["earlier_totals"][:, ours] += totals[:, theirs]


class LiveLatencies:
    """Probes the tiers that are really different kinds of memory. 0 means "not measured".

    An emulated tier, or one on the same nodes as a faster tier, would differ from that by noise
    alone, and a probe of an in-place tier would wait for the disk. These are never probed, so a
    policy balances the others and uses these for capacity. One latency has nothing to be compared
    with: with fewer than two, all are 0.
    """

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self._tier_count = len(tiers)
        self._history: dict[int, deque[float]] = {
            index: deque(maxlen=_HISTORY_EPOCHS) for index in _distinct_tiers(tiers)
        }
        self.has_probes = bool(self._history)
        if self.has_probes:
            compile_probes()

    def latency_ns(self, sample: Callable[[int], NDArray[np.int64]]) -> NDArray[np.float64]:
        """Probe the addresses ``sample(tier)`` now, while the callers' lookups load the memory."""
        latencies = np.zeros(self._tier_count)
        for index, history in self._history.items():
            if measured_ns := probe_latency_ns(sample(index)):
                history.append(measured_ns)
            if history:
                latencies[index] = median(history)
        return latencies if np.count_nonzero(latencies) > 1 else np.zeros(self._tier_count)


def _distinct_tiers(tiers: Sequence[Tier]) -> list[int]:
    real = {
        index: tier for index, tier in enumerate(tiers) if not (tier.emulated or is_file_tier(tier))
    }
    if len(real) < 2:
        return []
    first_on: dict[Hashable, int] = {}
    for index, tier in real.items():
        kind, place = memory_kind(tier)
        first_on.setdefault(kind.identify(place), index)
    return list(first_on.values()) if len(first_on) > 1 else []


def trim_heap() -> None:
    """Have glibc give back the tens of MiB that it would keep of a start's temporaries."""
    if trim := getattr(linux.libc, "malloc_trim", None):
        trim(0)
