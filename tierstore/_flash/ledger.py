"""Where rows lie in some files, and the books that all who read them keep together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div, round_up
from tierstore._flash.files import PAGE_BYTES
from tierstore._flash.records import COUNTERS, STAMP

NO_FILE = -1
"""The file of a span that lies in memory alone."""


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of bytes in one of a reader's files."""

    label: str
    file: int
    """An index into the reader's files, or `NO_FILE` for a span that is never read here."""
    offset: int
    size: int
    block_bytes: int = 0
    """Of the blocks that have checksums, or 0. These go on to a multiple of 4 KiB."""

    @property
    def padded_size(self) -> int:
        """The bytes that its blocks cover."""
        return round_up(self.size, PAGE_BYTES)

    @property
    def blocks(self) -> int:
        """The number of its checksums."""
        return ceil_div(self.padded_size, self.block_bytes) if self.block_bytes else 0


class Carver:
    """Hands out consecutive arrays of a region. With no region, it only adds up their sizes."""

    def __init__(self, region: NDArray[np.uint8] | None = None) -> None:
        self._region, self.used_bytes = region, 0

    def take(self, count: int, dtype: Any) -> NDArray[Any]:
        """Return the next array."""
        start, size = self.used_bytes, count * np.dtype(dtype).itemsize
        self.used_bytes += round_up(size, CACHE_LINE_BYTES)
        if self._region is None:
            return np.zeros(0, dtype)
        return self._region[start : start + size].view(dtype)


class Ledger:
    """What all readers of the same files have in common. Its maker fills in the first two."""

    def __init__(self, carver: Carver, file_count: int, spans: Sequence[Span]) -> None:
        self.stamps = carver.take(file_count, STAMP)
        self.checksums = [carver.take(span.blocks, np.uint32) for span in spans]
        self.checked = [carver.take(ceil_div(span.blocks, 64), np.int64) for span in spans]
        self.counters = carver.take(1, COUNTERS)

    @classmethod
    def private(cls, file_count: int, spans: Sequence[Span]) -> "Ledger":
        """Return one in this process's own memory."""
        cls(sizer := Carver(), file_count, spans)
        return cls(Carver(np.zeros(sizer.used_bytes, np.uint8)), file_count, spans)
