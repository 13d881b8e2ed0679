"""Which of the lookups that fall on a flash tier make a drive read."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB
from tierstore._flash.ledger import Carver
from tierstore._flash.region import HomeLayout, HomeRegion, piece_bytes

Ints = NDArray[np.integer[Any]]

# As with the CPU cache: the buffer would swallow a sample's model, and not the real one.
_LEAST_BUFFERED_MODEL_BYTES = 64 * MIB


class Buffer(NamedTuple):
    """Where a direct tier keeps the pages that it read last: its room for them, and its DRAM."""

    log_bytes: int
    dram_bytes: int

    @classmethod
    def of(cls, shapes: Mapping[str, TableShape], faster_bytes: int) -> Self:
        """Return the buffer that a store of these tables has. A small model's keeps no page."""
        layout = HomeLayout(
            shapes=list(shapes.values()),
            spans=[],
            file_names=[],
            direct=True,
            is_own=True,
            faster_bytes=faster_bytes,
        )
        is_small = sum(shape.total_bytes for shape in shapes.values()) < _LEAST_BUFFERED_MODEL_BYTES
        return cls(0 if is_small else HomeRegion(layout, Carver()).log_bytes, layout.region_bytes)


class DriveReads:
    """Follows one store's buffer. Its arrays have an entry for each page on flash that is read.

    Of a page larger than a piece, a lookup reads only its own piece. Epochs are counted by page,
    so each such lookup is taken to be a read.
    """

    def __init__(self, shapes: Mapping[str, TableShape], faster_bytes: int, seed: int) -> None:
        self.piece_bytes = np.array([piece_bytes(shape) for shape in shapes.values()])
        self._is_one_piece = self.piece_bytes == [shape.page_bytes for shape in shapes.values()]
        self._log_bytes = Buffer.of(shapes, faster_bytes).log_bytes
        self._random = np.random.default_rng(seed)
        # For each page, how many bytes must have been read for it to have left the buffer.
        pages = sum(shape.pages for shape in shapes.values())
        self._leaves_at, self._bytes_read = np.zeros(pages * bool(self._log_bytes), np.int64), 0
        self._picked_pages = self._picked_lookups = 1

    def of_epoch(
        self, pages: Ints, tables: Ints, lookups: Ints, picked_lookups: Ints
    ) -> NDArray[np.float64]:
        """Return the reads of each page. `picked_lookups` are those of a page by one request."""
        if self._log_bytes:
            # The epoch's order is not kept, so its lookups are taken to come in any.
            order = self._random.permutation(np.repeat(np.arange(len(pages)), lookups))
            reads, self._bytes_read = _read(
                order,
                pages,
                self.piece_bytes[tables],
                self._leaves_at,
                self._bytes_read,
                self._log_bytes,
            )
        else:  # a request still reads a page once, and a promotion uses the epoch's read
            self._epoch_pages = pages
            self._picked_pages += len(picked_lookups)
            self._picked_lookups += int(picked_lookups.sum())
            reads = lookups * (self._picked_pages / self._picked_lookups)
        return np.where(self._is_one_piece[tables], reads, lookups)

    def of_request(
        self, tables: Ints, lookups: Ints, reads_per_lookup: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return one request's share of the epoch's reads of each page."""
        reads = np.minimum(lookups * reads_per_lookup, 1) if self._log_bytes else 1.0
        return np.where(self._is_one_piece[tables], reads, lookups)

    def lacks(self, pages: Ints, tables: Ints) -> NDArray[np.bool_]:
        """Return which pages a promotion must read."""
        if self._log_bytes:
            gone = self._leaves_at[pages] <= self._bytes_read
        else:
            gone = ~np.isin(pages, self._epoch_pages, assume_unique=True)
        return gone | ~self._is_one_piece[tables]


@jit
def _read(
    order: Ints, pages: Ints, sizes: Ints, leaves_at: Ints, bytes_read: int, log_bytes: int
) -> tuple[NDArray[np.float64], int]:
    """Look the pages up in `order`, through a buffer that drops what was read first."""
    reads = np.zeros(len(pages))
    for index in order:
        if leaves_at[pages[index]] <= bytes_read:
            leaves_at[pages[index]] = bytes_read + log_bytes
            bytes_read += sizes[index]
            reads[index] += 1
    return reads, bytes_read
