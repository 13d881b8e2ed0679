"""All that an owner does otherwise when its last tier lies in files."""

import collections
import contextlib
import functools
import logging
import os
import re
import stat
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, FileFormatError, InvalidValueError
from tierstore._base.files import FileAccessError, explained
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import MIB, format_size
from tierstore._engine.counts import PageCounts, count_pages
from tierstore._engine.engine import Traffic
from tierstore._engine.heat import Heat
from tierstore._engine.protocol import CheckedMoves, Layout
from tierstore._engine.tracking import Tracker, most_sets
from tierstore._flash.files import is_in_memory
from tierstore._flash.layout import Extent, Home, SourceFile
from tierstore._flash.tier import FileTier, Ints
from tierstore._memory import linux
from tierstore._store.commands import Command, CommandThread
from tierstore._store.owner.generation import Generation, trim_heap
from tierstore._store.owner.updates import Updates
from tierstore._store.segment.manifest import Manifest
from tierstore._store.segment.segment import Segment, SegmentOverFile
from tierstore._store.table import Table, for_each_chunk, progress
from tierstore._store.tier import Tier

logger = logging.getLogger("tierstore")
_BATCH_BYTES, _BATCH_PAGES, _BATCHES_AHEAD = 4 * MIB, 1 << 14, 2
# Below this size, or past this share, reading the hot pages where they lie is about as fast.
_LEAST_COPIED_MODEL_BYTES, _MOST_COPIED_SHARE = 32 * MIB, 1 / 4
_SHARED = re.compile(r"VmFlags:.* sh\b")  # of a mapping through which its file can be written
# A table, some of its ascending pages, where they have been read to, and what keeps them there.
_Batch = tuple[int, Ints, tuple[Ints, object]]


class _UpdatesOverFile(Updates):
    _segment: SegmentOverFile

    def _store(self, table: int, rows: Ints, packed: Packed, is_free: object) -> None:
        self._segment.file_tier.write_rows(table, rows, packed)  # first, since it may fail
        self._memory.update(table, rows, packed)


class GenerationOverFile(Generation):
    """Only some of its pages are in memory, and the policy sees only those that are tracked."""

    segment: SegmentOverFile
    _updates_class = _UpdatesOverFile

    def move(self, moves: CheckedMoves) -> bool:
        try:
            return super().move(moves)
        except (FileFormatError, FileAccessError):
            # Or one bad block would hold up every later epoch, resize and reload.
            if (made := self.updates.run(lambda: self._take_back(moves))) is not None:
                self.engine.end_moves(made)
            raise

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        """The disk's reads are timed."""
        latencies = super().latency_ns(traffic)
        latencies[-1] = self.segment.file_tier.latency_ns()
        return latencies

    def drain_counts(self) -> PageCounts:
        """If all misses were noted, they take the place of the sampled pages of the file.

        The rest of the sample is then scaled up, or the missed pages would seem the hotter.
        """
        sample, last = super().drain_counts(), len(self.provision.tiers) - 1
        if self.segment.manifest.sample_rate is not None:
            return sample
        if (misses := self.segment.file_tier.take_misses()) is None or sample.sample_rate == 1:
            return sample
        exact, tiers_of = count_pages(misses), self.engine.tiers_of
        ours, theirs = tiers_of(sample.pages) != last, tiers_of(exact.pages) == last
        scaled = np.rint(sample.counts[ours] / sample.sample_rate).astype(np.int64)
        at = np.searchsorted(sample.pages[ours], exact.pages[theirs])
        pages = np.insert(sample.pages[ours], at, exact.pages[theirs])
        return PageCounts(pages, np.insert(scaled, at, exact.counts[theirs]), sample.lookups)

    def hot_pages(self, heat: Heat) -> Ints:
        """Those in memory that were read, if a copy of them would speed a restart up."""
        tables, last = self.segment.page_tables, len(self.provision.tiers) - 1
        hot, hot_bytes, total_bytes = [super().hot_pages(heat)], 0, self.segment.total_bytes
        for table, (name, shape) in enumerate(self.segment.shapes.items()):
            for pages, values in heat[name].chunks(heat[name].page_rows, shape.pages):
                pages = pages[(values > 0) & (tables.tiers_of(table, pages) < last)]
                hot.append(pages + tables.page_offsets[table])
                hot_bytes += len(pages) * shape.page_bytes
        if total_bytes < _LEAST_COPIED_MODEL_BYTES or hot_bytes > _MOST_COPIED_SHARE * total_bytes:
            return hot[0]
        return np.sort(np.concatenate(hot))

    def _paged(self, tables: Mapping[str, Table]) -> Mapping[str, Table]:
        return {name: table._over_file() for name, table in tables.items()}

    def _new_segment(
        self,
        manifest: Manifest,
        tables: Mapping[str, Table],
        layout: Layout,
        stack: contextlib.ExitStack,
    ) -> Segment:
        file_tier = _open_file_tier(tables, manifest.tiers[-1], manifest.is_shared)
        stack.callback(file_tier.close)
        sets = most_sets(layout, manifest.arena_offsets[-1])
        manifest = replace(manifest, file_layout=file_tier.layout, index_sets=sets)
        self._read_pages = file_tier.read_pages
        return SegmentOverFile(manifest, self._new_regions(manifest), file_tier)

    def _new_tracker(self, layout: Layout) -> Tracker:
        is_frugal = self.segment.manifest.sample_rate is None
        return Tracker(layout, self.segment.page_tables.index, is_frugal=is_frugal)

    def _load(self, tables: Mapping[str, Table]) -> None:
        """Write the tier's own file, if it has one, and read the pages that begin in memory."""
        memory, engine, file_tier = self.memory, self.engine, self.segment.file_tier
        if file_tier.layout.is_own:
            for_each_chunk("writing", tables, self._reader.check_open, file_tier.load)
        trim_heap()
        memory.retrack(np.zeros(0, np.int64), lambda: None)
        layout, resident_pages = engine.layout, np.zeros_like(engine.resident_pages)
        total_bytes = int((layout.page_bytes @ engine.resident_pages)[:-1].sum())
        batches = self._read_ahead()
        with progress("loading", total_bytes) as advance, contextlib.closing(batches):
            for table, pages, (addresses, _buffer) in batches:
                tiers = engine.tiers_of(pages := pages + layout.page_offsets[table])
                resident_pages[table] += np.bincount(tiers, minlength=layout.tier_count)
                memory.make_room(resident_pages)  # page faults can take as long as the reads
                memory.bring_in(pages, tiers, addresses)
                self._reader.check_open()
                advance(len(pages) * int(layout.page_bytes[table]))
        file_tier.finish_loading()

    def _read_ahead(self) -> Generator[_Batch, None, None]:
        """Read the pages that begin in memory, on a thread that is a few batches ahead."""
        page_bytes, thread = self.engine.layout.page_bytes, CommandThread("load")
        ahead: collections.deque[Command[_Batch]] = collections.deque()

        def read(table: int, pages: Ints) -> _Batch:
            return table, pages, self.segment.file_tier.read_first_pages(table, pages)

        try:
            for table, _, pages in self.segment.page_tables.by_table(self.engine.pages_in_memory()):
                step = int(np.clip(_BATCH_BYTES // page_bytes[table], 1, _BATCH_PAGES))
                for first in range(0, len(pages), step):
                    batch = pages[first : first + step]
                    ahead.append(thread.submit(functools.partial(read, table, batch)))
                    if len(ahead) > _BATCHES_AHEAD:
                        yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            thread.stop()
            thread.join()
            for command in ahead:  # an error that is left in a reply would keep the load alive
                command.reply.get()

    def _take_back(self, moves: CheckedMoves) -> CheckedMoves | None:
        """Undo the moves that were made, but for those to the file, and return these.

        That needs no read, and leaves each tier of memory with no more than it had before.
        None if a stopped reader is in the way.
        """
        order = np.argsort(pages := self.engine.pages_of(moves.pages))
        last, tiers = len(self.provision.tiers) - 1, np.empty_like(moves.targets)
        tiers[order] = self.segment.page_tables.locate(pages[order])[1]
        made = self.engine.part_of(moves, (tiers == last) & (moves.targets == last))
        is_undone = (tiers != last) & (tiers != moves.sources)
        undone = moves.pages[is_undone], moves.sources[is_undone], made.resident_pages
        return made if self._move(*undone) else None


def _open_file_tier(tables: Mapping[str, Table], tier: Tier, is_shared: bool) -> FileTier:
    """Make the tier's own file, or find the files that the tables lie in."""
    shapes = {name: table.shape for name, table in tables.items()}
    if tier.path is not None:
        return FileTier.in_folder(shapes, tier.path, direct=tier.direct, shared=is_shared)
    for name, table in tables.items():
        if table.shape.rows and table._source.parts is None:
            raise InvalidValueError(
                f"tier {tier.name!r} is in place, so the rows of table {name!r} must be "
                f"contiguous and already stored as {table.shape.dtype}; give the tier a path "
                "instead, or save the store and open that in place"
            )
    with contextlib.ExitStack() as files:
        finder = _FileFinder(files)
        homes = [finder.home_of(name, table) for name, table in tables.items()]
        return FileTier.in_place(shapes, homes, direct=tier.direct, shared=is_shared)


class _FileFinder:
    """Finds the files behind mapped arrays, and opens each once, until `files` are closed.

    An array that lies in no file is copied to one in memory.
    """

    def __init__(self, files: contextlib.ExitStack) -> None:
        self._resources = files
        self._mappings: list[linux.MappedRange] = []
        self._files: dict[tuple[int, int], SourceFile] = {}  # by device and inode
        self._memory: SourceFile | None = None

    def home_of(self, name: str, table: Table) -> Home:
        source = table._source
        if not table.shape.rows or source.parts is None:
            return Home([])
        extents = [self._extent_of(name, part) for part in source.parts if part.size]
        scales: Extent | float | None = None
        if (given := source.scales) is not None and given.size == 1:
            scales = float(given.item())
        elif given is not None:
            dtype = given.dtype if given.dtype.name == "bfloat16" else np.float32
            scales = self._extent_of(name, np.ascontiguousarray(given, dtype))
        return Home(extents, scales, source.hot_copy)

    def _extent_of(self, name: str, part: NDArray[Any] | Extent) -> Extent:
        if isinstance(part, Extent):
            return part
        self._mappings = self._mappings or linux.mappings()
        start, end = address_of(part), address_of(part) + part.nbytes
        # Advice on a part of a mapping splits it in the kernel's list.
        ranges = [each for each in self._mappings if each.start < end and start < each.end]
        origins = {(each.inode, each.offset - each.start) for each in ranges}
        is_changed = any(each.sizes.get(kind) for each in ranges for kind in ("Anonymous", "Swap"))
        file = None if is_changed or len(origins) != 1 else self._open(ranges[0])
        # A write to shared memory sets no time, so it would go unnoticed.
        if not file or (is_in_memory(file.descriptor) and _SHARED.search(ranges[0].details)):
            return self._copy(name, part)
        return Extent(file, ranges[0].offset + start - ranges[0].start, part.nbytes)

    def _open(self, mapping: linux.MappedRange) -> SourceFile | None:
        names, path = [mapping.path], mapping.path.removesuffix(" (deleted)")
        if path != mapping.path:  # it can still be reached through an open descriptor
            links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
            names += (link for link in links if os.path.realpath(link) == mapping.path)
        for name in names if mapping.inode else ():
            with explained(f"cannot open {path}"), contextlib.suppress(FileNotFoundError):
                status = os.stat(name)
                if status.st_ino == mapping.inode and stat.S_ISREG(status.st_mode):
                    if (key := (status.st_dev, status.st_ino)) not in self._files:
                        self._files[key] = self._keep(path, os.open(name, os.O_RDONLY))
                        # A write through a mapping sets no time if its page is dirty already.
                        with contextlib.suppress(OSError):  # as on a read-only file system
                            os.fdatasync(self._files[key].descriptor)
                    return self._files[key]
        return None

    def _copy(self, name: str, part: NDArray[Any]) -> Extent:
        if part.nbytes > (available := linux.available_memory_bytes() or part.nbytes):
            raise CapacityError(
                f"table {name!r} is no unchanged mapping of a file, and a copy needs "
                f"{format_size(part.nbytes)} of the {format_size(available)} of memory that is "
                "left; save it to a .npy file and pass that, or give the tier a path"
            )
        if self._memory is None:
            self._memory = self._keep("", os.memfd_create("tierstore"))
            logger.warning(
                "table %r is no unchanged mapping of a file, so its tier in place is emulated in "
                "memory; save the table to a .npy file and pass that, or give the tier a path",
                name,
            )
        with open(self._memory.descriptor, "ab", closefd=False) as file:
            return Extent(self._memory, file.tell(), file.write(part.view(np.uint8).data))

    def _keep(self, path: str, descriptor: int) -> SourceFile:
        self._resources.callback(os.close, descriptor)
        return SourceFile(path, descriptor)
