"""The layout of a store's homes, and the memory that all processes share to read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tierstore._base.shapes import TableShape
from tierstore._base.sizes import KIB, MIB, next_power_of_two
from tierstore._flash.ledger import Carver, Ledger, Span
from tierstore._flash.recent import LOG_BYTES_AN_ENTRY

# Of a larger page, a lookup reads only the part that its row is in.
_MOST_PIECE_BYTES = 4 * KIB
# The most is about a second of reads, which is what an epoch promotes from.
_LEAST_LOG_BYTES, _MOST_LOG_BYTES, _LOG_SHARE = 4 * MIB, 64 * MIB, 1 / 64
_LEAST_MISSES, _LOG_BYTES_A_MISS = 1 << 18, 64
_PATCH_BYTES, _MOST_PATCHES = 4 * MIB, 1 << 15


@dataclass(frozen=True, kw_only=True)
class HomeLayout:
    """All that a process needs, beside the files and the region, to read the homes."""

    shapes: Sequence[TableShape]
    spans: Sequence[Span]
    """One for each table, in order, and perhaps others."""
    file_names: Sequence[str]
    direct: bool
    is_own: bool
    """The file is the store's, which may write to it."""
    faster_bytes: int = 0
    """The capacity of the faster tiers, which says how much memory there is to spare."""

    @property
    def is_mapped(self) -> bool:
        """Whether lookups read rows where they lie in memory."""
        return not (self.direct or self.is_own)

    @property
    def region_bytes(self) -> int:
        """The size of the region. It starts as zeros, and is touched only as it is used."""
        HomeRegion(self, sizer := Carver())
        return sizer.used_bytes

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Undo ``dataclasses.asdict``."""
        shapes = [TableShape(**shape) for shape in fields["shapes"]]
        fields = fields | {"shapes": shapes, "spans": [Span(**s) for s in fields["spans"]]}
        return cls(**fields)


class HomeRegion:
    """The arrays of the region."""

    def __init__(self, layout: HomeLayout, carver: Carver) -> None:
        self.ledger = Ledger(carver, len(layout.file_names), layout.spans)
        self.head, self.miss_count, self.patch_count, self.overtaken = (
            carver.take(1, np.int64) for _ in range(4)
        )
        self._ledger_bytes = carver.used_bytes
        self.patch_places = carver.take(_MOST_PATCHES * layout.is_own, np.int64)
        self.patch_rows = carver.take(_PATCH_BYTES * layout.is_own, np.uint8)
        total_bytes = 0 if layout.is_mapped else sum(shape.total_bytes for shape in layout.shapes)
        afforded = max(layout.faster_bytes, int(_LOG_SHARE * total_bytes), _LEAST_LOG_BYTES)
        whole_model = next_power_of_two(max(2 * total_bytes, 64 * KIB))
        self.log_bytes = min(next_power_of_two(afforded + 1) // 2, whole_model, _MOST_LOG_BYTES)
        miss_count = max(self.log_bytes // _LOG_BYTES_A_MISS, _LEAST_MISSES) if total_bytes else 0
        self.misses = carver.take(miss_count, np.uint32)
        self.index = carver.take(self.log_bytes // LOG_BYTES_AN_ENTRY, np.int64)
        self.log = carver.take(self.log_bytes + max(map(piece_bytes, layout.shapes)) + 16, np.uint8)

    def used_bytes(self) -> int:
        """Return the memory that it has come to take."""
        logged_bytes = min(8 * int(self.head[0]), self.log_bytes)
        missed_bytes = min(4 * int(self.miss_count[0]), self.misses.nbytes)
        return (
            self._ledger_bytes + missed_bytes + logged_bytes + min(logged_bytes, self.index.nbytes)
        )


def piece_bytes(shape: TableShape) -> int:
    """Return what a lookup reads for one row: a power of two of rows, within a page."""
    rows = 1 << max((_MOST_PIECE_BYTES // shape.row_bytes).bit_length() - 1, 0)
    return min(shape.page_bytes, rows * shape.row_bytes)
