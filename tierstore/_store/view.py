"""One process's mapping of a segment, with its own records of where things are."""

import contextlib
import mmap
import os
from collections.abc import Sequence

import numpy as np

from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import HUGE_PAGE_BYTES, MIB
from tierstore._memory import backings, linux
from tierstore._memory.page_table import PageTables
from tierstore._memory.segment import Segment
from tierstore._memory.slots import Slots
from tierstore._store.books import Books
from tierstore._store.buffers import Buffers
from tierstore._store.manifest import Manifest


class View:
    """All the regions of a segment, and a slot in it. Only the owner can write rows or entries.

    The owner gives `sources`, each table's own rows, if a tier is in place. Others map the files
    that the manifest names.
    """

    def __init__(
        self, manifest: Manifest, segment: Segment, sources: Sequence[Packed] = ()
    ) -> None:
        self.manifest, self.segment, self.shapes = manifest, segment, manifest.shapes
        shapes = list(self.shapes.values())
        self.has_in_place_tier = len(manifest.arena_bytes) < len(manifest.tiers)
        self.inode = None if segment.file is None else os.fstat(segment.file.fileno()).st_ino
        with contextlib.ExitStack() as stack:
            stack.callback(segment.close)
            self.readers = Slots(segment, Buffers.payload_bytes(manifest))
            stack.callback(self.readers.close)
            self.buffers = Buffers(self.readers, manifest)
            self.books = Books(segment, len(shapes), len(manifest.tiers))
            # Where a huge page is very large, a small store is better off without.
            total_bytes = sum(shape.total_bytes for shape in shapes)
            self.rows = segment.region(
                manifest.arena_offsets[-1],
                huge_pages=max(2 * MIB, total_bytes // 64) >= HUGE_PAGE_BYTES,
                alignment_bytes=manifest.arena_offsets[0] & -manifest.arena_offsets[0],
            )
            stack.callback(self.rows.memory.close)
            self._separate_arenas()
            self.sources = sources
            if not segment.is_owner:
                self._map_devices(stack)
                self.sources = self._map_files() if self.has_in_place_tier else ()
            addresses = [address_of(source) for source in self.sources] or [0] * len(shapes)
            self.page_tables = PageTables(
                segment, shapes, addresses, self.rows.address, manifest.arena_offsets
            )
            self.large_regions = [self.rows, self.page_tables.region]
            """What is given back at once on closing. The rest goes with the last reference."""
            self._resources = stack.pop_all()

    def huge_page_shares(self) -> list[float | None]:
        """Return, for each tier, how much of what this process has touched is on huge pages."""
        shares: list[float | None] = [None] * len(self.manifest.tiers)
        mappings = linux.mappings()
        for tier, span in enumerate(self.manifest.arena_spans):
            own = [each for each in mappings if each.start - self.rows.address in span]
            if resident_bytes := sum(each.sizes.get("Rss", 0) for each in own):
                shares[tier] = sum(each.huge_page_bytes for each in own) / resident_bytes
        return shares

    def close(self) -> None:
        """Wait for this process's lookups, turn later ones away, and give up the slot."""
        self.readers.close_gate()
        self.unmap()

    def unmap(self) -> None:
        """Let go of the segment without writing to it, as a forked child must. Safe to repeat."""
        for region in self.large_regions:
            region.memory.close()
        self.sources = ()
        self._resources.close()

    def _separate_arenas(self) -> None:
        """Have the kernel list each arena as mappings of its own, since it counts by mapping."""
        for span in self.manifest.arena_spans:
            linux.advise(self.rows.address + span.start - mmap.PAGESIZE, mmap.PAGESIZE, "random")

    def _map_devices(self, stack: contextlib.ExitStack) -> None:
        manifest = self.manifest
        arenas = zip(manifest.tiers, manifest.arena_spans, manifest.device_offsets, strict=False)
        for tier, span, offset in arenas:
            if tier.device is not None:
                address = self.rows.address + span.start
                held = backings.read_device(tier.name, tier.device, address, offset, len(span))
                stack.callback(held.close)

    def _map_files(self) -> list[Packed]:
        files: dict[tuple[int, int], Packed] = {}
        sources = []
        for span, shape in zip(self.manifest.spans, self.shapes.values(), strict=True):
            if span is None:  # a table of no rows
                sources.append(np.zeros((0, shape.row_bytes), np.uint8))
                continue
            if (key := (span.device, span.inode)) not in files:
                with span.open() as file:
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                files[key] = np.frombuffer(mapping, np.uint8)
            rows = files[key][span.offset : span.offset + shape.total_bytes]
            sources.append(rows.reshape(shape.rows, shape.row_bytes))
        return sources
