"""The first placement. It works in chunks, so that it needs no second array for all pages."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._engine.protocol import Layout
from tierstore.policies._parts.packing import pack

_CHUNK_PAGES = 1 << 18
_DIGIT_BITS = 16

Fill = Callable[[Layout, NDArray[np.uint8], list[int], int, int], object]
"""Takes pages of some tables from the last tier, to fill some bytes of another tier."""


def chunks(layout: Layout, tables: Iterable[int] | None = None) -> Iterator[tuple[int, slice]]:
    """Yield the pages of `tables`, by default of all, as short runs that lie in one table."""
    for table in range(len(layout.table_names)) if tables is None else tables:
        first, end = map(int, layout.page_offsets[table : table + 2])
        for start in range(first, end, _CHUNK_PAGES):
            yield table, slice(start, min(start + _CHUNK_PAGES, end))


def given_heat(layout: Layout, pages: slice) -> NDArray[np.float64]:
    """Return some of `Layout.heat`, finite and not negative."""
    assert layout.heat is not None
    heat = np.asarray(layout.heat[pages], np.float64)
    return np.minimum(np.where(heat > 0, heat, 0), 1e30)


def hottest_first(layout: Layout) -> NDArray[np.uint8]:
    """Fill the tiers in order: by heat for each byte if there is heat, else by page number."""
    if layout.heat is None:
        return place(layout, fill_in_order)
    if np.shape(layout.heat) != (layout.page_count,):
        raise InvalidValueError(
            f"heat must have one number for each of {layout.page_count} pages, "
            f"not the shape {np.shape(layout.heat)}"
        )
    return place(layout, _fill_by_heat)


def place(layout: Layout, fill: Fill, *, refill: Fill | None = None) -> NDArray[np.uint8]:
    """Return a placement that fits, made by `fill`, or raise `CapacityError`.

    If the tiers turn out too tight, `refill`, by default `fill`, must use all the room it is given.
    """
    last = layout.tier_count - 1
    tables = np.flatnonzero(np.diff(layout.page_offsets)).tolist()
    placement = np.full(layout.page_count, last, np.uint8)
    for tier in range(last):
        fill(layout, placement, tables, tier, int(layout.capacity_bytes[tier]))
    resident = np.zeros((layout.tier_count, len(layout.table_names)), np.int64)
    for table, pages in chunks(layout):
        resident[:, table] += np.bincount(placement[pages], minlength=layout.tier_count)
    if resident[last] @ layout.page_bytes <= layout.capacity_bytes[last]:
        return placement

    # The gaps left in the faster tiers are more than the last can make up for.
    sizes = sorted({int(layout.page_bytes[table]) for table in tables}, reverse=True)
    kinds = [[table for table in tables if layout.page_bytes[table] == size] for size in sizes]
    preferred = np.column_stack([resident[:, kind].sum(axis=1) for kind in kinds])
    counts = pack(sizes, preferred.sum(axis=0).tolist(), layout.capacity_bytes.tolist(), preferred)
    placement[:] = last
    for tier in range(last):
        for size, kind, count in zip(sizes, kinds, counts[tier], strict=True):
            (refill or fill)(layout, placement, kind, tier, size * count)
    return placement


def fill_in_order(
    layout: Layout,
    placement: NDArray[np.uint8],
    tables: list[int],
    tier: int,
    room_bytes: int,
    wanted: Callable[[int, slice], NDArray[np.bool_]] | None = None,
) -> int:
    """A `Fill` that takes the lowest page numbers that are `wanted`. Returns the room left."""
    for table, pages in chunks(layout, tables):
        size = int(layout.page_bytes[table])
        if size <= room_bytes:
            open_ = placement[pages] == layout.tier_count - 1
            if wanted is not None:
                open_ &= wanted(table, pages)
            taken = np.flatnonzero(open_)[: room_bytes // size]
            placement[pages][taken] = tier
            room_bytes -= len(taken) * size
    return room_bytes


def _fill_by_heat(
    layout: Layout, placement: NDArray[np.uint8], tables: list[int], tier: int, room_bytes: int
) -> None:
    # Each round ends at a page that does not fit, and the next looks only at smaller ones.
    while tables := [table for table in tables if layout.page_bytes[table] <= room_bytes]:
        cut = _cut(layout, placement, tables, room_bytes)
        for compare in (np.greater, np.equal):

            def wanted(table: int, pages: slice, compare: Any = compare, cut: int = cut) -> Any:
                return compare(_keys(layout, table, pages), cut)

            room_bytes = fill_in_order(layout, placement, tables, tier, room_bytes, wanted)
        if cut == 0:
            return


def _cut(layout: Layout, placement: NDArray[np.uint8], tables: list[int], room_bytes: int) -> int:
    """Return the key at which the hottest unplaced pages overflow the room, by radix selection."""
    cut, room = 0, float(room_bytes)
    for shift in (_DIGIT_BITS, 0):
        histogram = np.zeros(1 << _DIGIT_BITS)
        for table, pages in chunks(layout, tables):
            keys = _keys(layout, table, pages)[placement[pages] == layout.tier_count - 1]
            digits = keys >> shift if shift else keys[keys >> _DIGIT_BITS == cut] & 0xFFFF
            counts = np.bincount(digits)
            histogram[: len(counts)] += counts * float(layout.page_bytes[table])
        from_top = np.cumsum(histogram[::-1])
        fitting = min(int(np.searchsorted(from_top, room, side="right")), len(histogram) - 1)
        room -= from_top[fitting - 1] if fitting else 0
        cut = cut << _DIGIT_BITS | len(histogram) - 1 - fitting
    return cut


def _keys(layout: Layout, table: int, pages: slice) -> NDArray[np.uint32]:
    # Floats that are not negative have the same order as their bits.
    return (given_heat(layout, pages) / layout.page_bytes[table]).astype(np.float32).view(np.uint32)
