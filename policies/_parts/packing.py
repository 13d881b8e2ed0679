"""Fits pages of several sizes into tiers that have almost no room to spare."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError

# Bin packing is NP-hard. This many tries settle small cases exactly, and take under a second.
_MAX_TRIES = 100_000


def pack(
    sizes: list[int], pages: list[int], capacities: list[int], preferred: NDArray[np.int64]
) -> list[list[int]]:
    """Return ``[tiers][sizes]``: page counts that fit, near `preferred` if that can be.

    `sizes` is in descending order, and there are ``pages[i]`` pages of ``sizes[i]`` bytes.
    """
    needed = sum(size * count for size, count in zip(sizes, pages, strict=True))
    largest_first = [pages] * len(capacities)
    for wishes in (preferred.tolist(), largest_first):
        search = _Search(sizes, capacities, wishes)
        if counts := search.fill_from(0, pages, sum(capacities) - needed):
            return counts
    raise CapacityError(
        f"found no way to fit {needed:,} bytes, in whole pages of up to {sizes[0]:,} bytes, into "
        f"tiers of {' + '.join(f'{c:,}' for c in capacities)} bytes: raise a capacity, "
        "or leave the last tier's unset"
    )


class _Search:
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
