"""A score for each page, and plans that keep the best pages in the fastest tiers."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts import coldest, exchanges
from tierstore.policies._parts.exchanges import MOVES, Draft, Pages, Terms

# Bounds an epoch's time and memory whatever the budget. What is left waits for the next epoch.
_MAX_MOVES = 1 << 19

# Up to here, finding the bounds as they are needed costs an epoch at most a few milliseconds.
_MOST_LAZY_PAGES = 1 << 20


class Ranking:
    """Scores are not negative. They may be raised freely; `lowered` must hear of any that fall."""

    def __init__(
        self, layout: Layout, placement: NDArray[np.uint8], scores: NDArray[np.float32]
    ) -> None:
        self.layout = replace(layout, heat=None)  # it is as large as the scores, and is in them
        self.scores = scores
        self._bits = scores.view(np.uint32)
        self._trees = coldest.new_trees(layout.tier_count, layout.page_count)
        self._unsettled = [np.zeros(0, np.int64)]
        self.planned = self._unsettled[0]
        if layout.page_count > _MOST_LAZY_PAGES:
            coldest.tighten(self._trees, self._bits, placement)
        # Compile now, so that no epoch of a serving store holds the GIL to do it.
        idle = self._plan(placement, np.zeros(layout.tier_count), 0, None, None)
        exchanges.sort_keys(idle.known, self._unsettled[0], 0, 0, 0.0)
        exchanges.promote(idle.known, idle.terms, idle.draft, self._unsettled[0], 0)

    def lowered(self, pages: NDArray[np.int64]) -> None:
        """Note that these pages' scores fell."""
        self._unsettled.append(pages)

    def rescale(self, factor: float) -> None:
        """Multiply every score by a power of two."""
        with np.errstate(under="ignore"):
            self.scores *= np.float32(factor)
            self._trees.view(np.float32)[:, 1:] *= np.float32(factor)

    def plan(
        self, epoch: Epoch, terms: Terms | None = None, headroom: NDArray[np.float64] | None = None
    ) -> "Plan":
        """Begin an epoch's moves. By default there are no margins and no limits on traffic."""
        self._unsettled.append(np.asarray(epoch.applied.pages, np.int64))
        if len(self.planned) != len(epoch.applied.pages):  # refused: the victims are still there
            self._unsettled.append(self.planned)
        return self._plan(epoch.placement, epoch.free_bytes, epoch.budget_bytes, terms, headroom)

    def compile_shedding(self, placement: NDArray[np.uint8]) -> None:
        """Compile what `Plan.shed` runs."""
        idle = self._plan(placement, np.zeros(self.layout.tier_count), 0, None, None)
        exchanges.shed(idle.known, idle.terms, idle.draft, self._unsettled[0], 0, 0)

    def _plan(
        self,
        placement: NDArray[np.uint8],
        free_bytes: NDArray[Any],
        budget_bytes: int,
        terms: Terms | None,
        headroom: NDArray[np.float64] | None,
    ) -> "Plan":
        layout = self.layout
        placement = np.ascontiguousarray(placement, np.uint8).view()
        placement.flags.writeable = False  # one type, and so one compilation, for every caller
        coldest.admit_all(self._trees, self._bits, placement, np.concatenate(self._unsettled))
        self._unsettled = [np.zeros(0, np.int64)]
        budget_bytes = int(min(budget_bytes, 1 << 62))
        smallest = int(layout.page_bytes.min(initial=1 << 62))
        room = min(budget_bytes // smallest, layout.page_count, _MAX_MOVES)
        draft = Draft(
            pages=np.empty(room, np.int64),
            tiers=np.empty(room, np.uint8),
            tally=np.array([0, budget_bytes]),
            free_bytes=np.array(free_bytes, np.int64),
            headroom=np.full(layout.tier_count, np.inf) if headroom is None else headroom.copy(),
        )
        known = Pages(
            self.scores, self._bits, self._trees, placement, layout.page_offsets, layout.page_bytes
        )
        return Plan(self, known, terms or Terms(*np.zeros((3, len(layout.page_bytes)))), draft)


class Plan:
    """One epoch's moves in the making. No page moves twice, and `finish` must be called."""

    def __init__(self, ranking: Ranking, known: Pages, terms: Terms, draft: Draft) -> None:
        self._ranking, self.known, self.terms, self.draft = ranking, known, terms, draft

    def tiers_of(self, pages: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Return where `pages` are before the moves."""
        return self.known.placement[pages]

    def promote(self, pages: NDArray[np.int64], *, ordered: bool = False) -> None:
        """Move each of `pages` to the fastest tier that it earns, best first or as `ordered`."""
        layout = self._ranking.layout
        for tier in np.flatnonzero(layout.capacity_bytes[:-1]).tolist():
            if ordered:
                candidates = pages[self.tiers_of(pages) > tier]
            elif self.draft.headroom[tier] > 0:
                last = layout.tier_count - 1
                candidates = self._best_first(pages, tier + 1, last, self._entry_score(tier))
            else:
                continue
            exchanges.promote(self.known, self.terms, self.draft, candidates, tier)

    def shed(self, pages: NDArray[np.int64], tier: int, down: int) -> None:
        """Move the hottest of `pages` in `tier` to tier `down`, until it has headroom again."""
        candidates = self._best_first(pages, tier, tier, 0.0)
        exchanges.shed(self.known, self.terms, self.draft, candidates, tier, down)

    def _entry_score(self, tier: int) -> float:
        """Return a score below which no page can enter `tier`. Most pages then need no sorting."""
        if self.draft.free_bytes[tier] >= self.known.page_bytes.min(initial=1 << 62):
            return 0.0
        least = self.known.trees[tier].view(np.float32)[1]
        return float(least + self.terms.margin.min(initial=np.inf))

    def _best_first(
        self, pages: NDArray[np.int64], first_tier: int, last_tier: int, least_score: float
    ) -> NDArray[np.int64]:
        keys = exchanges.sort_keys(self.known, pages, first_tier, last_tier, least_score)
        keys.sort()
        keys &= 0xFFFFFFFF
        return keys.view(np.int64)

    def finish(self) -> Moves:
        """Return the moves."""
        count = self.draft.tally[MOVES]
        pages, tiers = self.draft.pages[:count].copy(), self.draft.tiers[:count].copy()
        self.known.bits[pages] ^= np.uint32(coldest.TAKEN)
        self._ranking.planned = pages.copy()
        return Moves(pages=pages, tiers=tiers)
