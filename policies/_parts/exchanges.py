"""The compiled loops that turn candidates into moves that fit the tiers and the budget."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline, jit
from tierstore.policies._parts.coldest import EMPTY, TAKEN, Bits, admit, take_coldest

MOVES, BUDGET_BYTES = 0, 1

# Counts are noisy by about their square root, and pages with high, nearly equal counts would trade
# places for ever. So from about 11 counts up, the margin grows with the noise.
_DEVIATIONS, _FORGIVEN_COUNTS = 1.5, 4.0


class Pages(NamedTuple):
    """What is known of the pages. `scores` and `bits` are two views of one array."""

    scores: NDArray[np.float32]
    bits: Bits
    trees: Bits
    placement: NDArray[np.uint8]
    page_offsets: NDArray[np.int64]
    page_bytes: NDArray[np.int64]


class Terms(NamedTuple):
    """For each table, what a page's score is worth and what it must clear."""

    margin: NDArray[np.float64]
    """The least lead by which a page displaces another."""
    one_count: NDArray[np.float64]
    """What one sampled id adds to a score; 0 if scores are exact."""
    share: NDArray[np.float64]
    """The share of all traffic that a score of 1 stands for."""
    least_ratio: float = 1.0
    """A page displaces another only if its score, less the margin, is this many times as high."""


class Draft(NamedTuple):
    """The moves so far, and what they leave."""

    pages: NDArray[np.int64]
    tiers: NDArray[np.uint8]
    tally: NDArray[np.int64]
    """At ``MOVES`` their number, and at ``BUDGET_BYTES`` the bytes that may still move."""
    free_bytes: NDArray[np.int64]
    headroom: NDArray[np.float64]
    """For each tier, the share of traffic that it and the faster ones may still gain."""


def borrowing(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates nothing, and so needs no reference counts.

    Counting them takes two atomic operations for each array in each call: most of a move's time,
    and much of the compiler's.
    """
    dispatcher = jit(function)
    dispatcher.targetoptions["_nrt"] = False
    return dispatcher


@jit
def sort_keys(
    known: Pages, pages: NDArray[np.int64], first_tier: int, last_tier: int, least_score: float
) -> NDArray[np.uint64]:
    """Return keys that sort best first, for the pages in these tiers that reach `least_score`.

    A key has the page in its low half. Sorting keys is several times as fast as an argsort.
    """
    bits, scores, placement = known.bits, known.scores, known.placement
    keys, count = np.empty(len(pages), np.uint64), 0
    for page in pages:
        keys[count] = (TAKEN - 1 - np.int64(bits[page])) << 32 | page
        tier = placement[page]
        count += (first_tier <= tier) & (tier <= last_tier) & (scores[page] >= least_score)
    return keys[:count]


@borrowing
def promote(
    known: Pages, terms: Terms, draft: Draft, candidates: NDArray[np.int64], tier: int
) -> None:
    """Bring `candidates`, best first, up to `tier`, displacing pages that are clearly colder."""
    hopeless_bytes = smallest_bytes = np.iinfo(np.int64).max
    for size in known.page_bytes:
        smallest_bytes = min(smallest_bytes, size)
    for page in candidates:
        table = find_table(known.page_offsets, page)
        size, score = known.page_bytes[table], np.float64(known.scores[page])
        if known.bits[page] >= TAKEN or size >= hopeless_bytes:
            continue
        # Overshooting by less than half of the page's share still ends nearer to the target.
        if score * terms.share[table] < 2 * draft.headroom[tier]:
            one_count = terms.one_count[table]
            noise = _DEVIATIONS * np.sqrt(score * one_count) - _FORGIVEN_COUNTS * one_count
            bar = (score - max(terms.margin[table], noise)) / terms.least_ratio
            below = np.float32(max(bar, 0.0)).view(np.uint32)
            if not _exchange(known, terms, draft, page, tier, np.int64(below)):
                hopeless_bytes = size  # the candidates that follow are colder still
                if size == smallest_bytes:
                    return


@borrowing
def shed(
    known: Pages, terms: Terms, draft: Draft, candidates: NDArray[np.int64], tier: int, down: int
) -> None:
    """Send `candidates` to the slower tier `down` until `tier` has no more traffic than it may."""
    hopeless_bytes = np.iinfo(np.int64).max
    for page in candidates:
        table = find_table(known.page_offsets, page)
        size, score = known.page_bytes[table], np.float64(known.scores[page])
        if known.bits[page] >= TAKEN or size >= hopeless_bytes:
            continue
        if score * terms.share[table] < -draft.headroom[tier]:
            # If the slower tier is full, a much colder page comes up in exchange.
            below = np.float32(score / 4).view(np.uint32)
            if not _exchange(known, terms, draft, page, down, np.int64(below)):
                hopeless_bytes = size


@borrowing
def _exchange(known: Pages, terms: Terms, draft: Draft, page: int, tier: int, below: int) -> bool:
    """Move `page` to `tier`, and out of it enough pages scoring under `below`; or do nothing."""
    start, origin = draft.tally[MOVES], known.placement[page]
    if start == len(draft.pages):
        return False
    known.bits[page] |= TAKEN
    _append(known, terms, draft, page, tier)
    fits = True
    while fits and draft.free_bytes[tier] < 0:
        fits = draft.tally[MOVES] < len(draft.pages) and draft.tally[BUDGET_BYTES] > 0
        if fits:
            tree = known.trees[tier]
            victim = take_coldest(tree, known.bits, known.placement, tier, min(below, EMPTY))
            fits = victim >= 0
            if fits:
                size = known.page_bytes[find_table(known.page_offsets, victim)]
                home = tier + 1 if origin > tier else origin
                while home < len(draft.free_bytes) - 1 and (
                    home == tier or draft.free_bytes[home] < size
                ):
                    home += 1
                fits = home != tier and draft.free_bytes[home] >= size
                _append(known, terms, draft, victim, home)
    if fits and draft.tally[BUDGET_BYTES] >= 0:
        return True
    for move in range(start, draft.tally[MOVES]):
        undone = draft.pages[move]
        _account(known, terms, draft, undone, draft.tiers[move], -1)
        known.bits[undone] ^= TAKEN
        admit(known.trees[known.placement[undone]], undone, known.bits[undone])
    draft.tally[MOVES] = start
    return False


@inline
def _append(known: Pages, terms: Terms, draft: Draft, page: int, tier: int) -> None:
    draft.pages[draft.tally[MOVES]] = page
    draft.tiers[draft.tally[MOVES]] = tier
    draft.tally[MOVES] += 1
    _account(known, terms, draft, page, tier, 1)


@inline
def _account(known: Pages, terms: Terms, draft: Draft, page: int, tier: int, sign: int) -> None:
    table, origin = find_table(known.page_offsets, page), known.placement[page]
    size = sign * known.page_bytes[table]
    share = sign * abs(known.scores[page]) * terms.share[table]
    draft.tally[BUDGET_BYTES] -= size
    draft.free_bytes[origin] += size
    draft.free_bytes[tier] -= size
    for above in range(min(origin, tier), max(origin, tier)):
        draft.headroom[above] += share if origin < tier else -share


@inline
def find_table(page_offsets: NDArray[np.int64], page: int) -> int:
    """Return the index of the table that has `page`."""
    low, high = 0, len(page_offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if page_offsets[middle] <= page else (low, middle)
    return low
