"""Finds, or makes, the files that a store's last tier lies in."""

import contextlib
import functools
import os
from collections.abc import Mapping
from stat import S_ISREG
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._flash import records
from tierstore._flash.homes import Homes, Ints
from tierstore._flash.ledger import NO_FILE, Span
from tierstore._flash.own_file import OwnFile
from tierstore._flash.reader import File, make_wants
from tierstore._flash.region import HomeLayout
from tierstore._flash.stamps import stamp_of
from tierstore._memory.spans import FileSpan, SpanFinder
from tierstore._store.mapped import shared_mapping
from tierstore._store.saving.header import HOT_COPY, Section
from tierstore._store.saving.reader import Origin, SaveMapping
from tierstore._store.table import Table
from tierstore._store.tier import Tier

_NO_PAGES = np.zeros(0, np.uint32)


class HomeFiles:
    """The owner's side of the homes. It keeps the files open, for other processes to reach."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        tier: Tier,
        faster_bytes: int,
        is_shared: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        self.files: list[File] = []
        self.sources: list[Packed] = []
        """Each table's rows in memory, until the store is loaded."""
        self.own: OwnFile | None = None
        self._stack, self._spans = stack, list[Span]()
        self._stamps: dict[tuple[int, int], tuple[int, ...]] = {}  # by device and inode
        self._checksums: dict[int, NDArray[np.uint32]] = {}  # by span
        self._hot: dict[int, tuple[int, int, NDArray[np.uint32], int]] = {}  # by table
        shapes = {name: table.shape for name, table in tables.items()}
        if tier.path is not None:
            self.own = OwnFile(tier.path, shapes, direct=tier.direct)
            stack.callback(self.own.close)
            self.files, self._spans = [self.own.file], self.own.spans
        else:
            self._find(tables, tier, is_shared)
        self.layout = HomeLayout(
            shapes=list(shapes.values()),
            spans=self._spans,
            file_names=[file.name for file in self.files],
            direct=tier.direct,
            is_own=self.own is not None,
            faster_bytes=faster_bytes,
        )

    def whereabouts(self) -> tuple[FileSpan, ...]:
        """Return how another process opens each file."""
        found = ((file, os.fstat(file.descriptor)) for file in self.files)
        return tuple(
            FileSpan(file.name, status.st_dev, status.st_ino, 0, os.getpid(), file.descriptor)
            for file, status in found
        )

    def vouch(self, homes: Homes) -> None:
        """Tell `homes` what the files were like when they were opened, or written."""
        ledger = homes.region.ledger
        if self.own is not None:
            ledger.stamps[0] = stamp_of(os.fstat(self.own.file.descriptor))
        for index, stamp in enumerate(self._stamps.values()):
            ledger.stamps[index] = stamp
        for span, checksums in self._checksums.items():
            ledger.checksums[span][:] = checksums

    def first_wants(
        self, homes: Homes, table: int, pages: Ints
    ) -> tuple[list[NDArray[Any]], Ints, object]:
        """Return lists of wants for a table's ascending pages, their addresses, and the buffer.

        Pages that are in a save's hot copy are taken from there.
        """
        span, start, hot_pages, first_page = self._hot.get(table, (0, 0, _NO_PAGES, 0))
        numbers = (pages + first_page).astype(hot_pages.dtype)
        low, high = hot_pages.searchsorted(numbers[0]), hot_pages.searchsorted(numbers[-1], "right")
        hot_pages, page_bytes = hot_pages[low:high], self.layout.shapes[table].page_bytes
        start += int(low) * page_bytes
        if np.array_equal(hot_pages, numbers):  # as when the tiers are those that saved
            buffer = np.empty(len(pages) * page_bytes, np.uint8)
            wants = make_wants(span, start, len(buffer), address_of(buffer))
            return [wants], address_of(buffer) + page_bytes * np.arange(len(pages)), buffer
        wants, buffer = homes.page_wants(np.full(len(pages), table), pages)
        if not len(hot_pages):
            return [wants], wants["address"], buffer
        ranks = np.searchsorted(hot_pages, numbers)
        is_hot = hot_pages.take(ranks, mode="clip") == numbers
        copies = wants[is_hot]
        copies["place"] = (span << records.SPAN_SHIFT) + start + ranks[is_hot] * page_bytes
        return [copies, wants[~is_hot]], wants["address"], buffer

    def let_go(self) -> None:
        """Drop what only loading needs."""
        self.sources, self._checksums, self._hot = [], {}, {}

    def _find(self, tables: Mapping[str, Table], tier: Tier, is_shared: bool) -> None:
        saved = []
        for index, (name, table) in enumerate(tables.items()):
            if (source := table._source) is None:
                raise InvalidValueError(
                    f"tier {tier.name!r} is in place, so the rows of table {name!r} must be "
                    f"contiguous and already stored as {table.shape.dtype}; give the tier a path "
                    "instead, or save the store and open that in place"
                )
            self.sources.append(source)
            label, mapping = f"table {name!r}", shared_mapping(source)
            if not source.size:
                self._spans.append(Span(label=label, file=NO_FILE, offset=0, size=0))
            elif isinstance(mapping, SaveMapping):
                origin, start = mapping.origin, address_of(np.frombuffer(mapping, np.uint8))
                sections = [(s.offset, s.data_bytes) for s in origin.file_map.sections]
                number = sections.index((address_of(source) - start, source.size))
                self._add_section(label, origin, origin.file_map.sections[number])
                saved.append((index, origin, number))
            elif (found := self._finder.find(source)) and S_ISREG(
                os.fstat(found.descriptor).st_mode
            ):
                file = self._add_file(found.path, found.descriptor, os.fstat(found.descriptor))
                self._spans.append(
                    Span(label=label, file=file, offset=found.offset, size=source.size)
                )
            elif tier.direct or is_shared:
                why = "is direct" if tier.direct else "is in place and the store is shared"
                raise InvalidValueError(
                    f"tier {tier.name!r} {why}, so table {name!r} must be an unchanged mapping of "
                    "a file, as from Store.open, np.load(mmap_mode='r') or "
                    "safetensors.torch.load_file; a tier with a path takes any table"
                )
            else:
                self._spans.append(Span(label=label, file=NO_FILE, offset=0, size=source.size))
        self._add_hot_copies(saved)
        vars(self).pop("_finder", None)

    @functools.cached_property
    def _finder(self) -> SpanFinder:
        return self._stack.enter_context(contextlib.closing(SpanFinder()))

    def _add_file(self, name: str, descriptor: int, status: os.stat_result) -> int:
        if (key := (status.st_dev, status.st_ino)) not in self._stamps:
            self._stamps[key] = stamp_of(status)
            self.files.append(File(name, os.dup(descriptor)))
            self._stack.callback(os.close, self.files[-1].descriptor)
        return list(self._stamps).index(key)

    def _add_section(self, label: str, origin: Origin, section: Section) -> None:
        span = Span(
            label=label,
            file=self._add_file(os.path.abspath(origin.path), origin.file.fileno(), origin.status),
            offset=section.offset,
            size=section.data_bytes,
            block_bytes=origin.header.block_bytes,
        )
        self._checksums[len(self._spans)] = origin.checksums[section.first_block :][: span.blocks]
        self._spans.append(span)

    def _add_hot_copies(self, saved: list[tuple[int, Origin, int]]) -> None:
        """`saved` has a table's number, its save, and its number in that."""
        spans: dict[int, int] = {}
        for index, origin, number in saved:
            before, count = origin.header.tables[:number], origin.header.tables[number].hot_pages
            if not count:
                continue
            if id(origin) not in spans:
                spans[id(origin)] = len(self._spans)
                self._add_section(HOT_COPY, origin, origin.file_map.section(HOT_COPY))
            start = sum(table.hot_pages * table.shape.page_bytes for table in before)
            pages = origin.hot_pages[sum(table.hot_pages for table in before) :][:count]
            self._hot[index] = spans[id(origin)], start, pages, sum(t.shape.pages for t in before)
