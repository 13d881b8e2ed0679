"""The first placement. It works in chunks, so that it needs no second array for all pages.

A store waits for it while it is being built, so nothing here is compiled.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._engine.protocol import Layout, count_resident

_CHUNK_PAGES = 1 << 16  # so that a chunk's temporaries stay in the CPU's cache
_DIGIT_BITS = 16
_MOST_HEAT = 1e30

# Bin packing is NP-hard. This many tries settle small cases exactly, and take under a second.
_MAX_TRIES = 100_000

Fill = Callable[[Layout, NDArray[np.uint8], list[int], int, int], object]
"""Takes pages of some tables from the last tier, to fill some bytes of another tier."""


def chunks(layout: Layout, tables: Iterable[int] | None = None) -> Iterator[tuple[int, slice]]:
    """Yield the pages of `tables`, by default of all, as short runs that lie in one table."""
    for table in range(len(layout.table_names)) if tables is None else tables:
        first, end = map(int, layout.page_offsets[table : table + 2])
        for start in range(first, end, _CHUNK_PAGES):
            yield table, slice(start, min(start + _CHUNK_PAGES, end))


def given_heat(layout: Layout, pages: slice, divisor: float = 1) -> NDArray[np.float32]:
    """Return a copy of some of `Layout.heat`, finite and not negative, over `divisor`."""
    assert layout.heat is not None
    with np.errstate(all="ignore"):
        heat: NDArray[np.float32] = np.fmax(layout.heat[pages], 0, dtype=np.float32)
        np.clip(heat, 0, _MOST_HEAT, out=heat)
        heat /= np.float32(divisor)
    return np.abs(heat, out=heat)  # the bits of -0.0 would not sort as those of 0


def greatest_heat(layout: Layout) -> float:
    """Return the greatest `given_heat`."""
    assert layout.heat is not None
    return min(float(np.fmax.reduce(layout.heat, initial=0)), _MOST_HEAT)


def fast_pages(layout: Layout) -> float:
    """Return about how many pages the fastest tier with any room holds, and at least 1."""
    total_bytes = layout.total_bytes
    room_bytes = next((int(c) for c in layout.capacity_bytes if c), 0)
    return max(1.0, layout.page_count * min(room_bytes, total_bytes) / max(total_bytes, 1))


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
    tables = np.flatnonzero(layout.table_pages).tolist()
    placement = np.full(layout.page_count, last, np.uint8)
    for tier in range(last):
        fill(layout, placement, tables, tier, int(layout.capacity_bytes[tier]))
    resident = count_resident(layout, placement).T
    if resident[last] @ layout.page_bytes <= layout.capacity_bytes[last]:
        return placement

    # The gaps left in the faster tiers are more than the last can make up for.
    sizes = sorted({int(layout.page_bytes[table]) for table in tables}, reverse=True)
    kinds = [[table for table in tables if layout.page_bytes[table] == size] for size in sizes]
    preferred = np.column_stack([resident[:, kind].sum(axis=1) for kind in kinds])
    counts = _pack(sizes, preferred.sum(axis=0).tolist(), layout.capacity_bytes.tolist(), preferred)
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
    last = layout.tier_count - 1
    # Each round ends at a page that does not fit, and the next looks only at smaller ones.
    while tables := [table for table in tables if layout.page_bytes[table] <= room_bytes]:
        cut, room_bytes = _cut(layout, placement, tables, room_bytes)
        for table, pages in chunks(layout, tables):
            keys, tiers = _keys(layout, placement, table, pages), placement[pages]
            tiers -= (keys > cut) * np.uint8(last - tier)
            if (size := int(layout.page_bytes[table])) <= room_bytes:
                tied = np.flatnonzero(keys == cut)[: room_bytes // size]
                tiers[tied] = tier
                room_bytes -= len(tied) * size
        if cut == 0:
            return


def _cut(
    layout: Layout, placement: NDArray[np.uint8], tables: list[int], room_bytes: int
) -> tuple[int, int]:
    """Return the key at which the hottest pages overflow the room, and what those above it leave.

    It is a radix selection, of two digits.
    """
    cut = 0
    for shift in (_DIGIT_BITS, 0):
        histogram = np.zeros(1 << _DIGIT_BITS, np.int64)
        for table, pages in chunks(layout, tables):
            digits = _keys(layout, placement, table, pages) - cut >> shift
            # Most keys have digit 0, which needs no count: the cut falls there if all others fit.
            digits = digits.compress((digits > 0) & (digits < len(histogram)))
            np.add.at(histogram, digits, layout.page_bytes[table])
        from_top = np.cumsum(histogram[::-1])
        fitting = min(int(np.searchsorted(from_top, room_bytes, side="right")), len(histogram) - 1)
        room_bytes -= int(from_top[fitting - 1]) if fitting else 0
        cut |= len(histogram) - 1 - fitting << shift
    return cut, room_bytes


def _keys(
    layout: Layout, placement: NDArray[np.uint8], table: int, pages: slice
) -> NDArray[np.int32]:
    """Return numbers in the order of heat for each byte. Those of placed pages are negative."""
    # Floats that are not negative have the same order as their bits.
    keys = given_heat(layout, pages, int(layout.page_bytes[table])).view(np.int32)
    if placement[pages].min() < layout.tier_count - 1:
        keys[placement[pages] < layout.tier_count - 1] = -1
    return keys


def _pack(
    sizes: list[int], pages: list[int], capacities: list[int], preferred: NDArray[np.int64]
) -> list[list[int]]:
    """Return ``[tiers][sizes]``: page counts that fit tight tiers, near `preferred` if they can.

    `sizes` is in descending order, and there are ``pages[i]`` pages of ``sizes[i]`` bytes.
    """
    needed = sum(size * count for size, count in zip(sizes, pages, strict=True))
    largest_first = [pages] * len(capacities)
    for wishes in (preferred.tolist(), largest_first):
        search = _Packer(sizes, capacities, wishes)
        if counts := search.fill_from(0, pages, sum(capacities) - needed):
            return counts
    raise CapacityError(
        f"found no way to fit {needed:,} bytes, in whole pages of up to {sizes[0]:,} bytes, into "
        f"tiers of {' + '.join(f'{c:,}' for c in capacities)} bytes: raise a capacity, "
        "or leave the last tier's unset"
    )


class _Packer:
    """Depth first, tier by tier, never wasting more room than the tiers have to spare."""

    def __init__(self, sizes: list[int], capacities: list[int], wishes: list[list[int]]) -> None:
        self._sizes, self._capacities, self._wishes = sizes, capacities, wishes
        self._tries = 0

    def fill_from(self, tier: int, left: list[int], spare: int) -> list[list[int]] | None:
        if spare < 0:
            return None
        if tier == len(self._capacities) - 1:
            return [left]
        for counts, waste in self._fillings(tier, 0, left, self._capacities[tier], spare):
            rest = [have - taken for have, taken in zip(left, counts, strict=True)]
            if others := self.fill_from(tier + 1, rest, spare - waste):
                return [counts, *others]
        return None

    def _fillings(
        self, tier: int, kind: int, left: list[int], room: int, spare: int
    ) -> Iterator[tuple[list[int], int]]:
        if kind == len(self._sizes):
            yield [], room
            return
        size = self._sizes[kind]
        smaller = sum(s * n for s, n in zip(self._sizes[kind + 1 :], left[kind + 1 :], strict=True))
        most = min(left[kind], room // size)
        least = max(0, -((smaller + spare - room) // size))
        last = kind == len(self._sizes) - 1  # nothing is gained by leaving out a page that fits
        for count in _outward(self._wishes[tier][kind], max(least, most) if last else least, most):
            self._tries += 1
            if self._tries > _MAX_TRIES:
                return
            for counts, waste in self._fillings(tier, kind + 1, left, room - count * size, spare):
                yield [count, *counts], waste


def _outward(wish: int, least: int, most: int) -> Iterator[int]:
    """Yield the numbers from `least` to `most`, nearest to `wish` first."""
    if least > most:
        return
    yield (start := min(max(wish, least), most))
    for distance in range(1, max(start - least, most - start) + 1):
        yield from (n for n in (start - distance, start + distance) if least <= n <= most)
