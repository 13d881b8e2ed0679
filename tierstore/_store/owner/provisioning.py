"""Turns tiers into capacities, and into ranges of addresses of the right size."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, InvalidTypeError, UnknownNameError
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import format_size, parse_size, round_up
from tierstore._engine.protocol import Layout, build_layout
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.geometry import Geometry
from tierstore._memory.memory import BORROWED_BYTES
from tierstore._memory.page_index import ENTRY_MASK
from tierstore._memory.regions import Regions
from tierstore._store.tier import Tier, is_file_tier, memory_kind

# A tier has addresses to grow to this many times the machine's memory, which may be added to.
_MOST_GROWTH = 4
# Page table, placement, heat and the frame's owner.
_METADATA_BYTES_A_PAGE = 14
# Over a file: for each page in memory, its own and those of two more that are tracked.
_FILE_BYTES_A_PAGE = 64
# What a tier of no set capacity leaves to the rest of the process.
_HEADROOM = 0.03


def tier_capacities(
    tiers: Sequence[Tier],
    backings: Sequence[Backing],
    shapes: Sequence[TableShape],
    geometry: Geometry,
) -> list[int | None]:
    """Return each tier's capacity in bytes, or None where every page would fit."""
    total_bytes = sum(shape.total_bytes for shape in shapes)
    capacities = _asked_capacities(tiers, shapes)
    for index, (tier, backing) in enumerate(zip(tiers, backings, strict=False)):
        if (available := backing.available_bytes()) is None:
            continue
        if backing.is_system_memory:
            available = int(available * (1 - _HEADROOM))
            available -= _metadata_bytes(tiers, shapes, available) if index == 0 else 0
        most, asked = geometry.capacity_within(available), capacities[index]
        if asked is None:
            capacities[index] = most
        # A node or a device must have all that was asked; other memory, all that will be used.
        elif (most is not None and min(asked, total_bytes) > most) or (
            asked > available and backing.is_reserved
        ):
            raise CapacityError(
                f"tier {tier.name!r} is to hold {format_size(asked)}, and its memory has room for "
                f"only {format_size(available if most is None else most)} of rows"
            )
    if tiers[-1].capacity is None and None not in capacities:
        _check_room(sum(filter(None, capacities)), total_bytes)
    return capacities


def _metadata_bytes(tiers: Sequence[Tier], shapes: Sequence[TableShape], room_bytes: int) -> int:
    """Return how much of some memory the records of the pages will take."""
    pages = sum(shape.pages for shape in shapes)
    if not is_file_tier(tiers[-1]):
        return min(_METADATA_BYTES_A_PAGE * pages, room_bytes)
    page_bytes = sum(shape.total_bytes for shape in shapes) // max(pages, 1)
    return _FILE_BYTES_A_PAGE * min(pages, room_bytes // (page_bytes + _FILE_BYTES_A_PAGE))


def check_growth(
    tiers: Sequence[Tier],
    backings: Sequence[Backing],
    shapes: Sequence[TableShape],
    more_bytes: Sequence[int],
) -> None:
    """Refuse to give the tiers more capacity than their memory has room for."""
    for tier, backing, more in zip(tiers, backings, more_bytes, strict=False):
        if more > 0 and (room := backing.available_bytes()) is not None:
            room -= _metadata_bytes(tiers, shapes, room) * backing.is_system_memory
            if more > room:
                raise CapacityError(
                    f"tier {tier.name!r} is to hold {format_size(more)} more, and its memory has "
                    f"room for only {format_size(room)} more of rows"
                )


def _check_room(room_bytes: int, needed_bytes: int) -> None:
    if needed_bytes > room_bytes:
        raise CapacityError(
            f"the tables need {format_size(needed_bytes)} and the tiers' memory has room for only "
            f"{format_size(room_bytes)}; a last tier with a path would leave the rest in a file"
        )


def check_total(backings: Sequence[Backing], needed_bytes: Sequence[int], regions: Regions) -> None:
    """Tiers that each fit may still draw on the same memory."""
    in_memory = (n for each, n in zip(backings, needed_bytes, strict=True) if each.is_system_memory)
    regions.check_room(total_bytes := sum(in_memory))
    if (available := linux.available_memory_bytes()) is not None:
        _check_room(available, total_bytes)


def plan_arenas(
    backings: Sequence[Backing], geometry: Geometry, capacity_bytes: Sequence[int]
) -> list[range]:
    """Return each arena's range of addresses, with room to grow, and an empty one at the end.

    A gap comes before each: so no frame's entry is ``NO_FRAME``, and the kernel counts them apart.
    """
    alignment = max([geometry.slab_bytes, *(backing.alignment_bytes for backing in backings)])
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    growth_bytes = 0 if linux.addresses_are_limited() else _MOST_GROWTH * machine_bytes
    # No more than an entry can count.
    growth_bytes = min(growth_bytes, ENTRY_MASK // (2 * len(capacity_bytes)))
    arenas, start = [], alignment
    for backing, capacity in zip(backings, capacity_bytes, strict=False):
        size_bytes = geometry.arena_slabs(max(capacity, growth_bytes))
        size_bytes = size_bytes * geometry.slab_bytes + BORROWED_BYTES
        if not backing.is_system_memory:
            # Half a device is left, if the capacity allows, for the next reload or the next owner.
            least_bytes = geometry.arena_slabs(capacity) * geometry.slab_bytes
            size_bytes = max(least_bytes, min(size_bytes, (backing.available_bytes() or 0) // 2))
        arenas.append(range(start, start + round_up(size_bytes, alignment)))
        start = arenas[-1].stop + alignment
    return [*arenas, range(start, start)]


def resized(
    tiers: Sequence[Tier],
    shapes: Sequence[TableShape],
    layout: Layout,
    name: object,
    capacity: object,
) -> tuple[tuple[Tier, ...], Layout]:
    """Return the tiers and the layout in which one tier has another capacity."""
    names = [tier.name for tier in tiers]
    if not isinstance(name, str):
        raise InvalidTypeError(f"a tier is named by a string, not {name!r}")
    if name not in names:
        raise UnknownNameError(
            f"there is no tier {name!r}; the tiers are {', '.join(map(repr, names))}"
        )
    index = names.index(name)
    tier = copy.copy(tiers[index])
    object.__setattr__(tier, "capacity", Tier(name, capacity).capacity)  # type: ignore[arg-type]
    tiers = (*tiers[:index], tier, *tiers[index + 1 :])
    capacities = _asked_capacities(tiers, shapes)
    for other, present in enumerate(layout.capacity_bytes.tolist()):
        if capacities[other] is None and other != index:
            capacities[other] = present
    named = dict(zip(layout.table_names, shapes, strict=True))
    return tiers, replace(layout, capacity_bytes=build_layout(named, capacities).capacity_bytes)


def grown(tiers: Sequence[Tier], layout: Layout, freed_bytes: NDArray[np.int64]) -> Layout | None:
    """Return the layout in which tiers of no set capacity have what an older model held in them.

    They were sized while both models were in memory. None if that changes nothing.
    """
    grows = [tier.capacity is None and memory_kind(tier)[0].is_system_memory for tier in tiers]
    total_bytes = int(np.diff(layout.page_offsets) @ layout.page_bytes)
    capacity_bytes = np.minimum(layout.capacity_bytes + freed_bytes * grows, total_bytes)
    if np.array_equal(capacity_bytes, layout.capacity_bytes):
        return None
    return replace(layout, capacity_bytes=capacity_bytes)


def _asked_capacities(tiers: Sequence[Tier], shapes: Sequence[TableShape]) -> list[int | None]:
    """Return the capacities in bytes. Shares that add up to the whole hold it, in whole pages."""
    total_bytes = sum(shape.total_bytes for shape in shapes)
    capacities = [
        None
        if tier.capacity is None
        else parse_size(
            f"the capacity of tier {tier.name!r}", tier.capacity, total_bytes=total_bytes
        )
        for tier in tiers
    ]
    shares = [index for index, t in enumerate(tiers) if str(t.capacity).rstrip().endswith("%")]
    sizes = [size for size in capacities if size is not None]
    # Each share was rounded down to a byte.
    if shares and len(sizes) == len(tiers) and sum(sizes) + len(shares) > total_bytes:
        page_sizes = {shape.page_bytes for shape in shapes}
        largest = max(page_sizes)
        filled = [
            size - size % largest if len(page_sizes) == 1 else max(size - largest + 1, 0)
            for size in sizes
        ]
        missing_bytes = sum(shape.pages * shape.page_bytes for shape in shapes) - sum(filled)
        if missing_bytes > 0:
            capacities[shares[-1]] = max(sizes[shares[-1]], filled[shares[-1]]) + missing_bytes
    return capacities
