"""``cxl-aware``: hottest first until DRAM is saturated, then the split with the most throughput."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._frequency import Frequency
from tierstore.policies._parts.steering import CacheGuess, Steering

# Even a move that displaces nothing reads its page once and writes it once.
_TRANSFERS_PER_MOVE = 2

# A page with this share of an epoch's reads swings the split as its popularity comes and goes, and
# swings it least from the tier that carries most. So it is the last to be shed.
_COARSE_SHARE = 0.005

# At the limit, what counts is the share that each page carries now, not its rank in the long run.
_HALVINGS_AT_LIMIT = 1 / 3


class _Reads(NamedTuple):
    """The part of an epoch that seems to have missed the CPU cache."""

    pages: NDArray[np.int64]
    tier_bytes: NDArray[Any]
    share: float
    cached_score: float
    """Pages from this score up are left out."""


class CxlAware(Frequency):
    """Steers each tier's share of the traffic toward the highest throughput.

    It is `Frequency` until the latencies that the epochs report show a queue. From then on it
    limits the share that the faster tiers carry, sends hot pages down to keep to that limit, and
    moves a page only if its reads would repay the copy. Tiers that report no latency are used for
    their capacity alone.

    Parameters
    ----------
    half_life
        The sampled ids after which a count has halved, for each page that the first tier holds.
    margin
        The least number of sampled ids by which a page must lead another to displace it.
    """

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = super().start(layout)
        self._heat.ranking.compile_shedding(placement)
        self._layout = self._heat.ranking.layout
        self._at_limit = False
        self._steering: Steering | None = None
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Shed traffic from tiers that carry too much, and promote within what the others may."""
        layout, heat, steering = self._layout, self._heat, self._steering_for(epoch)
        if steering is None:
            return super().step(epoch)
        pages = heat.observe(epoch, _HALVINGS_AT_LIMIT * self._at_limit)
        reads = self._memory_reads(epoch, pages, steering)
        advice = steering.advise(epoch, reads.tier_bytes)
        self._at_limit = bool(advice.headroom[steering.tiers[0]] <= 0)
        # For each table, the sampled ids whose reads cost as much as one transfer of a page.
        transfer_counts = layout.page_bytes / layout.row_bytes * epoch.sample_rate
        terms = self._terms(np.maximum(self._margin, advice.reads_to_repay * transfer_counts))
        terms = terms._replace(share=terms.share / reads.share)
        if np.isfinite(advice.headroom).any():
            pages = reads.pages
        if advice.reads_to_repay:
            floor = _TRANSFERS_PER_MOVE * transfer_counts * heat.one_count
            pages = pages[heat.ranking.scores[pages] > floor[layout.table_of(pages)]]

        plan = heat.ranking.plan(epoch, terms, advice.headroom)
        for tier, down in itertools.pairwise(steering.tiers.tolist()):
            if plan.draft.headroom[tier] < 0:  # hot pages shift the most traffic for each copy
                for candidates in _fine_then_coarse(epoch, pages):
                    plan.shed(candidates, tier, down)
        plan.promote(pages)
        moves = plan.finish()

        tables, scores = layout.table_of(moves.pages), heat.ranking.scores[moves.pages]
        shares = np.where(scores < reads.cached_score, scores * terms.share[tables], 0)
        steering.expect(plan.tiers_of(moves.pages), moves.tiers, shares, layout.page_bytes[tables])
        return moves

    def _steering_for(self, epoch: Epoch) -> Steering | None:
        latency_ns = np.asarray(epoch.latency_ns, np.float64)
        measured = np.isfinite(latency_ns) & (latency_ns > 0)
        tiers = np.flatnonzero(measured & (self._layout.capacity_bytes > 0))
        if len(tiers) < 2 or not np.asarray(epoch.traffic_bytes)[tiers].any():
            return None
        if self._steering is None or not np.array_equal(tiers, self._steering.tiers):
            self._steering = Steering(tiers, epoch, CacheGuess(self._layout))
        return self._steering

    def _memory_reads(self, epoch: Epoch, pages: NDArray[np.int64], steering: Steering) -> _Reads:
        layout = self._layout
        everything = _Reads(pages, np.asarray(epoch.traffic_bytes, np.float64), 1.0, np.inf)
        if not steering.cache.size_bytes or not len(pages):
            return everything
        tables, scores = layout.table_of(pages), self._heat.ranking.scores[pages]
        cached = steering.cache.cached(scores, layout.page_bytes[tables])
        missed_bytes = epoch.counts * layout.row_bytes[tables] * ~cached / (epoch.sample_rate or 1)
        tier_bytes = np.bincount(epoch.placement[pages], missed_bytes, layout.tier_count)
        if not cached.any() or not tier_bytes[steering.tiers].any():
            return everything
        share = 1 - float(scores[cached] @ self._heat.share_per_score[tables[cached]])
        return _Reads(pages[~cached], tier_bytes, max(share, 0.01), scores[cached].min())


def _fine_then_coarse(epoch: Epoch, pages: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    counts = np.asarray(epoch.counts)
    coarse = np.isin(pages, np.asarray(epoch.pages)[counts > _COARSE_SHARE * counts.sum()])
    return [pages[~coarse], pages[coarse]] if coarse.any() else [pages]
