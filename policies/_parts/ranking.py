"""Plans that keep the pages with the best scores in the fastest tiers."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts import coldest, exchanges
from tierstore.policies._parts.exchanges import MOVES, Draft, Pages, Terms

# Bounds an epoch's time and memory whatever the budget. What is left waits for the next epoch.
_MAX_MOVES = 1 << 19

# Up to here, finding the bounds as they are needed costs an epoch at most a few milliseconds.
_MOST_LAZY_PAGES = 1 << 20

# A page that was never read is not worth moving, even into free room.
_LEAST_SCORE = 1e-30

_NO_PAGES = np.zeros(0, np.int64)


def checked_pages(layout: Layout, pages: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a copy of `pages` that is safe to hand to compiled loops, which check no bounds."""
    pages = np.array(pages, np.int64)
    if pages.ndim != 1 or (pages.view(np.uint64) >= layout.page_count).any():
        raise InvalidValueError(f"pages must be a list of numbers below {layout.page_count}")
    return pages


def checked_reads(layout: Layout, epoch: Epoch) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return copies of the pages and counts of an epoch, which may have been built by hand."""
    pages, counts = checked_pages(layout, epoch.pages), np.array(epoch.counts, np.float64)
    if counts.shape != pages.shape or np.shape(epoch.placement) != (layout.page_count,):
        raise InvalidValueError("an epoch needs a count for each page read, and a tier for all")
    return pages, counts


def read_only(placement: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a view of one type, and so one compilation, for every caller."""
    placement = np.ascontiguousarray(placement, np.uint8).view()
    placement.flags.writeable = False
    return placement


def idle_epoch(layout: Layout, placement: NDArray[np.uint8]) -> Epoch:
    """Return an epoch that reads nothing and may move nothing, on which to compile at the start.

    No epoch of a serving store then holds the GIL to compile.
    """
    zeros = np.zeros(layout.tier_count)
    return Epoch(
        index=0,
        lookups=0,
        sample_rate=1.0,
        pages=_NO_PAGES,
        counts=_NO_PAGES,
        placement=placement,
        applied=Moves(),
        free_bytes=zeros.astype(np.int64),
        traffic_bytes=zeros,
        latency_ns=zeros,
        budget_bytes=0,
    )


class Ranking:
    """A lasting score for every page.

    Scores are not negative. They may be raised freely, and lowered only by `clear`.
    """

    def __init__(
        self, layout: Layout, placement: NDArray[np.uint8], scores: NDArray[np.float32]
    ) -> None:
        self.layout = replace(layout, heat=None)  # it is as large as the scores, and is in them
        self.scores = scores
        self._bits = scores.view(np.uint32)
        self._trees = coldest.new_trees(layout.tier_count, layout.page_count)
        self.size_bytes = scores.nbytes + self._trees.nbytes
        # The pages whose bounds may be untrue. They stay here until an epoch has mended them.
        self._unsettled = [_NO_PAGES]
        self._planned = 0
        if layout.page_count > _MOST_LAZY_PAGES:
            coldest.tighten(self._trees, self._bits, read_only(placement))
        self.promote(idle_epoch(layout, placement), _NO_PAGES)

    def clear(self, pages: NDArray[np.int64]) -> None:
        """Set these pages' scores to 0."""
        self._unsettled.append(pages)
        self.scores[pages] = 0

    def scale_bounds(self, factor: float) -> None:
        """Prepare for every score to be multiplied by a power of two below 1."""
        with np.errstate(under="ignore"):
            self._trees.view(np.float32)[:, 1:] *= np.float32(factor)

    def promote(
        self,
        epoch: Epoch,
        pages: NDArray[np.int64],
        terms: Terms | None = None,
        *,
        ordered: bool = False,
    ) -> Moves:
        """Return the moves of `Plan.promote`. By default there are no margins."""
        layout, placement = self.layout, read_only(epoch.placement)
        if len(epoch.applied.pages) != self._planned:  # a subclass may have added its own
            self._unsettled.append(checked_pages(layout, epoch.applied.pages))
        coldest.admit_all(self._trees, self._bits, placement, np.concatenate(self._unsettled))
        self._unsettled = [_NO_PAGES]
        known = Pages(
            self.scores, self._bits, self._trees, placement, layout.page_offsets, layout.page_bytes
        )
        plan = Plan(layout, epoch, known, terms or Terms(*np.zeros((3, len(layout.page_bytes)))))
        try:
            plan.promote(pages, ordered=ordered)
            moves = plan.moves()
            self._bits[moves.pages] ^= np.uint32(coldest.TAKEN)
            self._unsettled, self._planned = [moves.pages.copy()], len(moves.pages)
        except BaseException:
            # Neither line allocates, so this also works when memory has run out.
            self._bits &= np.uint32(coldest.TAKEN - 1)
            self._trees.fill(0)
            raise
        return moves


class Plan:
    """One epoch's moves in the making. It marks each page that it moves, so none moves twice."""

    def __init__(
        self,
        layout: Layout,
        epoch: Epoch,
        known: Pages,
        terms: Terms,
        headroom: NDArray[np.float64] | None = None,
    ) -> None:
        self._capacity_bytes, self._known, self._terms = layout.capacity_bytes, known, terms
        self._smallest_bytes = int(layout.page_bytes.min(initial=1 << 62))
        budget_bytes = int(min(epoch.budget_bytes, 1 << 62))
        room = min(budget_bytes // self._smallest_bytes, len(known.scores), _MAX_MOVES)
        self.draft = Draft(
            pages=np.empty(room, np.int64),
            tiers=np.empty(room, np.uint8),
            tally=np.array([0, budget_bytes]),
            free_bytes=np.array(epoch.free_bytes, np.int64),
            headroom=np.full(layout.tier_count, np.inf) if headroom is None else headroom.copy(),
        )

    def promote(self, pages: NDArray[np.int64], *, ordered: bool = False) -> None:
        """Move each of `pages` to the fastest tier that it earns, best first or as `ordered`."""
        for tier in np.flatnonzero(self._capacity_bytes[:-1]).tolist():
            if ordered:
                candidates = pages[self._known.placement[pages] > tier]
            elif self.draft.headroom[tier] > 0:
                last = len(self._capacity_bytes) - 1
                candidates = self._best_first(pages, tier + 1, last, self._entry_score(tier))
            else:
                continue
            exchanges.promote(self._known, self._terms, self.draft, candidates, tier)

    def shed(self, pages: NDArray[np.int64], tier: int, down: int) -> None:
        """Move the hottest of `pages` in `tier` to tier `down`, until it has headroom again."""
        candidates = self._best_first(pages, tier, tier, 0.0)
        exchanges.shed(self._known, self._terms, self.draft, candidates, tier, down)

    def send(self, pages: NDArray[np.int64], tier: int, down: int) -> None:
        """Move `pages` from `tier` to tier `down`, whatever their scores. `tier` then rests."""
        self.draft.headroom[tier] = -np.inf
        exchanges.shed(self._known, self._terms, self.draft, pages, tier, down)
        self.draft.headroom[tier] = 0

    def moves(self) -> Moves:
        """Return the moves."""
        count = self.draft.tally[MOVES]
        return Moves(self.draft.pages[:count].copy(), self.draft.tiers[:count].copy())

    def _entry_score(self, tier: int) -> float:
        """Return a score below which no page can enter `tier`. Most pages then need no sorting."""
        if self.draft.free_bytes[tier] >= self._smallest_bytes:
            return _LEAST_SCORE
        least = self._known.trees[tier].view(np.float32)[1]
        lead = self._terms.least_ratio * least + self._terms.margin.min(initial=np.inf)
        return max(float(lead), _LEAST_SCORE)

    def _best_first(
        self, pages: NDArray[np.int64], first_tier: int, last_tier: int, least_score: float
    ) -> NDArray[np.int64]:
        keys = exchanges.sort_keys(self._known, pages, first_tier, last_tier, least_score)
        keys.sort()
        keys &= 0xFFFFFFFF
        return keys.view(np.int64)
