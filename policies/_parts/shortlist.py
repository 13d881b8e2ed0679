"""The pages that an epoch of ``learned`` scores, so that it need not score them all.

They are the pages just read, which may move up, and the faster tiers' pages in every so many
blocks, which may move down. The blocks take turns. Small tiers are looked at whole; the pages that
leave a large one are the coldest of a sample.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts import coldest
from tierstore.policies._parts.exchanges import Pages
from tierstore.policies._parts.ranking import read_only

_BLOCK_PAGES = 64  # one bit of a word for each

# The sample aims at one page for so many pages read, and at no fewer than cost about as much as an
# epoch's Python does. To find each, it passes over at most so many others.
_READS_FOR_EACH, _LEAST_PAGES, _MOST_PASSED = 2, 1 << 14, 128


class Shortlist:
    """Ascending `pages`, with their `tiers`. A `Plan` knows each of them by its position.

    `read` holds the positions of the pages just read. With `every_tier`, the last is sampled too.
    """

    def __init__(
        self,
        layout: Layout,
        epoch: Epoch,
        read: NDArray[np.int64],
        turn: int,
        every_tier: bool = False,
    ) -> None:
        tiers = layout.tier_count - (not every_tier)
        used_bytes = (layout.capacity_bytes - epoch.free_bytes).tolist()
        held = layout.page_count * sum(used_bytes[:tiers]) // max(sum(used_bytes), 1)
        wanted = max(len(read) // _READS_FOR_EACH, _LEAST_PAGES)
        stride = max(held // wanted, layout.page_count // (wanted * _MOST_PASSED), 1)
        self._layout, self.stride = layout, stride
        self.pages, self.tiers, self.read = _choose(
            read, read_only(epoch.placement), tiers, turn % stride, stride
        )

    def scored(self, counts: NDArray[np.float32]) -> Pages:
        """Return what a plan needs to know, given a predicted count for each page."""
        layout, offsets = self._layout, self.pages.searchsorted(self._layout.page_offsets)
        offsets.flags.writeable = False  # as a layout's are, so that one compilation serves both
        scores = counts / layout.page_bytes.astype(np.float32).repeat(offsets[1:] - offsets[:-1])
        bits, tiers = scores.view(np.uint32), read_only(self.tiers)
        trees = coldest.new_trees(layout.tier_count, len(scores))
        coldest.tighten(trees, bits, tiers)
        return Pages(scores, bits, trees, tiers, offsets, layout.page_bytes)

    def named(self, moves: Moves) -> Moves:
        """Return a plan's moves with page numbers in place of positions."""
        return Moves(self.pages[moves.pages], moves.tiers)


@jit
def _choose(
    read: NDArray[np.int64], placement: NDArray[np.uint8], tiers: int, first_block: int, stride: int
) -> tuple[NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]:
    firsts = range(first_block * _BLOCK_PAGES, len(placement), stride * _BLOCK_PAGES)
    masks, room = np.empty(len(firsts), np.uint64), len(read)
    for block, first in enumerate(firsts):
        # Unsigned indices and no branch let LLVM vectorise this.
        mask = np.uint64(0)
        for offset in range(np.uint64(min(_BLOCK_PAGES, len(placement) - first))):
            is_held = placement[np.uint64(first) + offset] < tiers
            mask |= np.uint64(is_held) << offset
            room += is_held
        masks[block] = mask
    pages, positions = np.empty(room, np.int64), np.empty(len(read), np.int64)
    count = at = 0
    for block, first in enumerate(firsts):
        mask = masks[block]
        while mask:
            page = first + np.int64(trailing_zeros(mask))
            mask &= mask - np.uint64(1)
            while at < len(read) and read[at] <= page:
                pages[count], positions[at] = read[at], count
                count += read[at] < page
                at += 1
            pages[count] = page
            count += 1
    for rest in range(at, len(read)):
        pages[count], positions[rest] = read[rest], count
        count += 1
    homes = np.empty(count, np.uint8)
    for index in range(count):
        homes[index] = placement[pages[index]]
    return pages[:count], homes, positions
