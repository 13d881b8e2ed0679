"""Turns tiers into memory, capacities, and ranges of addresses of the right size."""

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, InvalidTypeError, UnknownNameError
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import HUGE_PAGE_BYTES, format_size, parse_size, round_up
from tierstore._engine.protocol import Layout, build_layout, check_page_count
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.geometry import Geometry
from tierstore._memory.memory import BORROWED_BYTES
from tierstore._memory.page_index import ENTRY_MASK
from tierstore._memory.regions import Regions
from tierstore._store.tier import Tier, is_file_tier, memory_kind, open_backing

# A tier has addresses to grow to this many times the machine's memory, which may be added to.
_MOST_GROWTH = 4
# Page table, placement, heat and the frame's owner.
_METADATA_BYTES_A_PAGE = 14
# Over a file: for each page in memory, its own and those of two more that are tracked.
_FILE_BYTES_A_PAGE = 64
# What a tier of no set capacity leaves to the rest of the process.
_HEADROOM = 0.03


class Provision:
    """The memory of one generation's tiers, which is let go of with `resources`."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        shapes: Mapping[str, TableShape],
        earlier: "Provision | None",
        resources: contextlib.ExitStack,
    ) -> None:
        self.tiers, self._shapes, self._is_over_file = tuple(tiers), shapes, is_file_tier(tiers[-1])
        self.total_bytes = sum(shape.total_bytes for shape in shapes.values())
        self.backings: list[Backing] = []
        """One for each tier but a file."""
        for index, tier in enumerate(tiers[:-1] if self._is_over_file else tiers):
            self.backings.append(open_backing(tier, earlier.backings[index] if earlier else None))
            resources.callback(self.backings[-1].close)
        count = len(self.backings)
        alignment = max((each.alignment_bytes for each in self.backings), default=HUGE_PAGE_BYTES)
        self.geometry = Geometry(list(shapes.values()), count, self._is_over_file, alignment)

    def first_layout(self, seed: int) -> Layout:
        """Return the layout that the tiers begin with, or raise if their memory has no room."""
        layout = build_layout(self._shapes, self._capacities(), seed=seed)
        if not self._is_over_file:
            check_page_count(layout)
        return layout

    def plan_arenas(self, capacity_bytes: Sequence[int]) -> list[range]:
        """Return each arena's range of addresses, with room to grow, and an empty one at the end.

        A gap comes before each: so no frame's entry is ``NO_FRAME``, and the kernel counts them
        apart.
        """
        geometry = self.geometry
        alignment = max([geometry.slab_bytes, *(each.alignment_bytes for each in self.backings)])
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        growth_bytes = 0 if linux.addresses_are_limited() else _MOST_GROWTH * machine_bytes
        # No more than an entry can count.
        growth_bytes = min(growth_bytes, ENTRY_MASK // (2 * len(capacity_bytes)))
        arenas, start = [], alignment
        for backing, capacity in zip(self.backings, capacity_bytes, strict=False):
            size_bytes = geometry.arena_slabs(max(capacity, growth_bytes))
            size_bytes = size_bytes * geometry.slab_bytes + BORROWED_BYTES
            if not backing.is_system_memory:
                # Half a device is left, if the capacity allows, for the next reload or owner.
                least_bytes = geometry.arena_slabs(capacity) * geometry.slab_bytes
                half_bytes = (backing.available_bytes() or 0) // 2
                size_bytes = max(least_bytes, min(size_bytes, half_bytes))
            arenas.append(range(start, start + round_up(size_bytes, alignment)))
            start = arenas[-1].stop + alignment
        return [*arenas, range(start, start)]

    def check_total(self, needed_bytes: Sequence[int], regions: Regions) -> None:
        """Tiers that each fit may still draw on the same memory."""
        needs = zip(self.backings, needed_bytes, strict=True)
        total_bytes = sum(size for backing, size in needs if backing.is_system_memory)
        regions.check_room(total_bytes)
        if (available := linux.available_memory_bytes()) is not None:
            _check_room(available, total_bytes)

    def resized(
        self, layout: Layout, name: object, capacity: object
    ) -> tuple[tuple[Tier, ...], Layout]:
        """Return the tiers and the layout in which one tier has another capacity."""
        names = [tier.name for tier in self.tiers]
        if not isinstance(name, str):
            raise InvalidTypeError(f"a tier is named by a string, not {name!r}")
        if name not in names:
            raise UnknownNameError(
                f"there is no tier {name!r}; the tiers are {', '.join(map(repr, names))}"
            )
        index = names.index(name)
        tier = copy.copy(self.tiers[index])
        object.__setattr__(tier, "capacity", Tier(name, capacity).capacity)  # type: ignore[arg-type]
        tiers = (*self.tiers[:index], tier, *self.tiers[index + 1 :])
        capacities = self._asked_capacities(tiers)
        for other, present in enumerate(layout.capacity_bytes.tolist()):
            if capacities[other] is None and other != index:
                capacities[other] = present
        capacity_bytes = build_layout(self._shapes, capacities).capacity_bytes
        if self._is_over_file:  # before an index is made for what cannot be had
            self._check_growth((capacity_bytes - layout.capacity_bytes).tolist())
        return tiers, replace(layout, capacity_bytes=capacity_bytes)

    def grown(self, layout: Layout, freed_bytes: NDArray[np.int64]) -> Layout | None:
        """Return the layout in which tiers of no set capacity have what an older model held there.

        They were sized while both models were in memory. None if that changes nothing.
        """
        grows = [t.capacity is None and memory_kind(t)[0].is_system_memory for t in self.tiers]
        total_bytes = int(np.diff(layout.page_offsets) @ layout.page_bytes)
        capacity_bytes = np.minimum(layout.capacity_bytes + freed_bytes * grows, total_bytes)
        if np.array_equal(capacity_bytes, layout.capacity_bytes):
            return None
        return replace(layout, capacity_bytes=capacity_bytes)

    def _capacities(self) -> list[int | None]:
        """Return each tier's capacity in bytes, or None where every page would fit."""
        capacities = self._asked_capacities(self.tiers)
        for index, (tier, backing) in enumerate(zip(self.tiers, self.backings, strict=False)):
            if (available := backing.available_bytes()) is None:
                continue
            if backing.is_system_memory:
                available = int(available * (1 - _HEADROOM))
                available -= self._metadata_bytes(available) if index == 0 else 0
            most, asked = self.geometry.capacity_within(available), capacities[index]
            if asked is None:
                capacities[index] = most
            # A node or a device must have all that was asked; other memory, all that will be used.
            elif (most is not None and min(asked, self.total_bytes) > most) or (
                asked > available and backing.is_reserved
            ):
                raise CapacityError(
                    f"tier {tier.name!r} is to hold {format_size(asked)}, and its memory has room "
                    f"for only {format_size(available if most is None else most)} of rows"
                )
        if self.tiers[-1].capacity is None and None not in capacities:
            _check_room(sum(filter(None, capacities)), self.total_bytes)
        return capacities

    def _asked_capacities(self, tiers: Sequence[Tier]) -> list[int | None]:
        """Return the capacities in bytes. Shares that add up to the whole hold all its pages."""
        shapes, total_bytes = self._shapes.values(), self.total_bytes
        capacities = [
            None
            if t.capacity is None
            else parse_size(f"the capacity of tier {t.name!r}", t.capacity, total_bytes=total_bytes)
            for t in tiers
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

    def _metadata_bytes(self, room_bytes: int) -> int:
        """Return how much of some memory the records of the pages will take."""
        pages = sum(shape.pages for shape in self._shapes.values())
        if not self._is_over_file:
            return min(_METADATA_BYTES_A_PAGE * pages, room_bytes)
        page_bytes = self.total_bytes // max(pages, 1)
        return _FILE_BYTES_A_PAGE * min(pages, room_bytes // (page_bytes + _FILE_BYTES_A_PAGE))

    def _check_growth(self, more_bytes: Sequence[int]) -> None:
        for tier, backing, more in zip(self.tiers, self.backings, more_bytes, strict=False):
            if more > 0 and (room := backing.available_bytes()) is not None:
                room -= self._metadata_bytes(room) * backing.is_system_memory
                if more > room:
                    raise CapacityError(
                        f"tier {tier.name!r} is to hold {format_size(more)} more, and its memory "
                        f"has room for only {format_size(room)} more of rows"
                    )


def _check_room(room_bytes: int, needed_bytes: int) -> None:
    if needed_bytes > room_bytes:
        raise CapacityError(
            f"the tables need {format_size(needed_bytes)} and the tiers' memory has room for only "
            f"{format_size(room_bytes)}; a last tier with a path would leave the rest in a file"
        )
