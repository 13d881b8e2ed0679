"""Finds a tier's coldest page without looking at all pages.

Each tier has a tournament tree whose leaves are blocks of pages. A leaf holds a *lower bound* on
the scores of the block's pages in that tier. A score that rises leaves the bound true, so reads
cost the tree nothing, and a bound is made exact only when a search lands on it.

Scores are float32 and never negative, so they are compared by their bits. That leaves the sign
bit to mark a page as taken by the plan in hand, which also puts it above every real score.
"""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore._base.sizes import ceil_div, next_power_of_two

# A search scans one block. With 128 pages, a tree takes at most an eighth of a byte for each page.
BLOCK_PAGES = 128
EMPTY = 0x7F800000  # infinity
TAKEN = 0x80000000

Bits = NDArray[np.uint32]


def new_trees(tier_count: int, page_count: int) -> Bits:
    """Return ``[tiers, nodes]`` bounds of zero, which are true of any placement."""
    return np.zeros((tier_count, 2 * next_power_of_two(ceil_div(page_count, BLOCK_PAGES))), "u4")


@jit
def tighten(trees: Bits, scores: Bits, placement: NDArray[np.uint8]) -> None:
    """Make every bound exact."""
    leaves = trees.shape[1] // 2
    for tier in range(len(trees)):
        for leaf in range(leaves):
            first = min(leaf * BLOCK_PAGES, len(scores))
            end = min(first + BLOCK_PAGES, len(scores))
            trees[tier, leaves + leaf] = _least(scores, placement, tier, first, end)
        for node in range(leaves - 1, 0, -1):
            trees[tier, node] = min(trees[tier, 2 * node], trees[tier, 2 * node + 1])


@jit
def admit_all(
    trees: Bits, scores: Bits, placement: NDArray[np.uint8], pages: NDArray[np.int64]
) -> None:
    """Make the bounds true of pages that changed tier or whose score fell."""
    for page in pages:
        admit(trees[placement[page]], page, scores[page])


@inline
def admit(tree: Bits, page: int, score: int) -> None:
    """Lower the bounds above `page` to its score."""
    node = len(tree) // 2 + page // BLOCK_PAGES
    while node and tree[node] > score:
        tree[node] = score
        node //= 2


@inline
def take_coldest(
    tree: Bits, scores: Bits, placement: NDArray[np.uint8], tier: int, below: int
) -> int:
    """Mark and return the tier's coldest page, or -1 if none scores less than `below`."""
    leaves = len(tree) // 2
    # Pages that were never read tie for coldest, and lie in runs. Node 0 is no part of the tree,
    # and remembers where the last search ended.
    after = np.int64(tree[0]) + 1
    if after < len(scores) and scores[after] <= tree[1] < below and placement[after] == tier:
        scores[after] |= TAKEN
        tree[0] = after
        return after  # type: ignore[return-value]
    while tree[1] < below:
        node = 1
        while node < leaves:
            node = 2 * node + (tree[2 * node] > tree[2 * node + 1])
        bound, first = tree[node], (node - leaves) * BLOCK_PAGES
        end = min(first + BLOCK_PAGES, len(scores))
        found, least = -1, _least(scores, placement, tier, first, end)
        if least <= bound:
            found = first
            while (scores[found] != least) | (placement[found] != tier):
                found += 1
            scores[found] |= TAKEN
            least = _least(scores, placement, tier, first, end)
        while node and tree[node] != least:
            tree[node] = least
            least = min(least, tree[node ^ 1])
            node //= 2
        if found >= 0:
            tree[0] = found
            return found
    return -1


@inline
def _least(scores: Bits, placement: NDArray[np.uint8], tier: int, first: int, end: int) -> int:
    # Unsigned indices and 32-bit values, with no branch, let LLVM vectorise this.
    least = np.uint32(EMPTY)
    for page in range(np.uint64(first), np.uint64(end)):
        elsewhere = np.uint32(TAKEN) if placement[page] != np.uint8(tier) else np.uint32(0)
        least = min(least, np.uint32(scores[page] | elsewhere))
    return least  # type: ignore[return-value]
