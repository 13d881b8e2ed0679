"""``cxl-aware``: hottest first until DRAM is saturated, then the split with the most throughput."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._learned import STORAGE_NS, Learned
from tierstore.policies._parts.placing import fast_pages
from tierstore.policies._parts.shortlist import Positions, Shortlist
from tierstore.policies._parts.steering import Steering

# Even a move that displaces nothing reads its page once and writes it once.
_TRANSFERS_PER_MOVE = 2

# A page with this share of an epoch's reads swings the split as its popularity comes and goes, and
# swings it least from the tier that carries most. So it is the last to be shed.
_COARSE_SHARE = 0.005

# At the limit, what counts is the share that each page carries now, not its rank in the long run.
_HALVINGS_AT_LIMIT = 1 / 3

# A forecast of the next epoch earns its keep only if moves are cheap. When a copy costs this many
# sampled ids, it and the plain counts have an equal say.
_CAUTION_COUNTS = 0.1
# While the first tier is under its limit, the slow count has up to half of the plain counts' say.
# It only lags where epochs are large, so that is halved at this many ids for each page of the tier.
_SLOW_SAY, _AMPLE_IDS_PER_PAGE = 0.5, 20

# With no queue a move must lead by one read, and by this many more if all the load were copies. A
# queue that was there from the first epoch cannot be seen, and copies would only lengthen it.
_READS_FOR_COPYING = 12.0

# Shedding hot pages cannot steer the reads of pages that have no history. If those are this share
# of the traffic, and a tier's share of the pages is this far above its limit, pages are shed at
# random, until the tier holds only what a smaller one would.
_NOVEL_SHARE, _SURPLUS_SHARE = 0.1, 0.02
# That takes many copies, once. It is done only in the first epochs of a spell of load, when it has
# longest to repay them, and only if so many epochs read as many bytes as the model has.
_SPREADING_EPOCHS, _MOST_MODEL_EPOCHS = range(2, 18), 128
# Cold pages do not come back by themselves, so it must stop short of the balance.
_LEAST_OVERLOAD, _SHARE_FOR_OVERLOAD = 0.4, 0.08


class _MemoryReads(NamedTuple):
    """The part of an epoch that seems to have missed the CPU cache."""

    positions: Positions
    """In the shortlist."""
    tier_bytes: NDArray[Any]
    cool_bytes: NDArray[Any]
    """The same without the hottest pages, even while they are not taken to be cached."""
    share_per_score: NDArray[np.float64]
    """For each table, the share of those reads that a score of 1 stands for."""
    cached_score: float
    """Pages from this score up are left out."""


class CxlAware(Learned):
    """Steers each tier's share of the traffic toward the highest throughput.

    It ranks pages as `Learned` does. Once the latencies that the epochs report show a queue, it
    limits the share that the faster tiers carry, sends pages down to keep to that limit, and moves
    a page only if its reads would repay the copy. Storage, and tiers that report no latency, are
    used for their capacity alone.

    Parameters
    ----------
    half_life, margin
        As for `Learned`.
    """

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        self._at_limit = False
        self._model_bytes = layout.total_bytes
        self._steering: Steering | None = None
        self._random = np.random.default_rng(layout.seed)
        return super().start(layout)

    def step(self, epoch: Epoch) -> Moves:
        """Shed traffic from tiers that carry too much, and promote within what the others may."""
        layout, steering = self._layout, self._steering_for(epoch)
        if steering is None:
            return super().step(epoch)
        # Shedding into a full tier is a swap, which needs cold pages from there.
        may_swap = self._at_limit and bool(layout.capacity_bytes[-1] < self._model_bytes)
        listed = Shortlist(layout, epoch, every_tier=may_swap)
        # For each table, the sampled ids whose reads cost as much as one transfer of a page.
        transfer_counts = layout.page_bytes / layout.row_bytes * epoch.sample_rate
        caution = 1 - _CAUTION_COUNTS / (_CAUTION_COUNTS + transfer_counts.min())
        ampleness = listed.counts.sum() / (_AMPLE_IDS_PER_PAGE * fast_pages(layout))
        slow_say = 0 if self._at_limit else _SLOW_SAY * caution / (1 + ampleness)
        halvings = _HALVINGS_AT_LIMIT * self._at_limit
        self._forecast.update(listed, halvings, (slow_say, caution - slow_say))
        reads = self._memory_reads(epoch, listed, steering)
        listed.headroom = steering.advise(epoch, reads.tier_bytes, reads.cool_bytes)
        listed.share_per_score = reads.share_per_score
        self._at_limit = bool(listed.headroom[steering.tiers[0]] <= 0)

        positions = reads.positions if np.isfinite(listed.headroom).any() else listed.read
        if steering.reads_to_repay:
            floor = _TRANSFERS_PER_MOVE * transfer_counts / layout.page_bytes
            repays = listed.scores.take(positions) > floor.take(listed.tables.take(positions))
            positions = positions.compress(repays)
        novelty = self._shed(epoch, listed, steering, positions)
        repay = steering.reads_to_repay or 1 + _READS_FOR_COPYING * steering.copy_share
        # Pages with no history are the first to be displaced, and their reads then join the queue.
        is_queued_below = steering.reads_to_repay and not self._at_limit
        lost_count = self._forecast.unread_count if is_queued_below else 0.0
        self._promote(listed, positions, epoch, repay, lost_count)

        moves, moved = listed.moves(), listed.moved()
        tables, scores = listed.tables[moved], listed.scores[moved]
        shares = np.where(scores < reads.cached_score, scores * reads.share_per_score[tables], 0)
        shares = (1 - novelty) * shares + novelty / layout.page_count
        steering.expect(listed.tiers[moved], moves.tiers, shares, layout.page_bytes[tables])
        return moves

    def _steering_for(self, epoch: Epoch) -> Steering | None:
        latency_ns = np.asarray(epoch.latency_ns, np.float64)
        is_memory = latency_ns < STORAGE_NS
        if self._steering is not None:  # however long its queue has grown
            is_memory[self._steering.tiers] = np.isfinite(latency_ns[self._steering.tiers])
        tiers = np.flatnonzero(is_memory & (latency_ns > 0) & (self._layout.capacity_bytes > 0))
        if len(tiers) < 2 or not np.asarray(epoch.traffic_bytes)[tiers].any():
            return None
        if self._steering is None or not np.array_equal(tiers, self._steering.tiers):
            self._steering = Steering(tiers, epoch, self._model_bytes)
        return self._steering

    def _memory_reads(self, epoch: Epoch, listed: Shortlist, steering: Steering) -> _MemoryReads:
        layout, counts = self._layout, listed.counts
        tier_bytes: NDArray[Any] = np.asarray(epoch.traffic_bytes, np.float64)
        mean_row_bytes = tier_bytes.sum() * (epoch.sample_rate or 1) / max(counts.sum(), 1)
        total_bytes = self._forecast.total_count * mean_row_bytes
        share: NDArray[Any] = layout.page_bytes / (total_bytes or np.inf) * layout.row_bytes
        everything = _MemoryReads(listed.read, tier_bytes, tier_bytes, share, np.inf)
        if not (steering.cache.size_bytes or steering.loaded_epochs) or not len(counts):
            return everything
        tables, scores = listed.tables[: len(counts)], listed.scores[: len(counts)]
        cached = steering.cache.cached(scores, layout.page_bytes[tables])
        missed_bytes = counts * layout.row_bytes[tables] * ~cached / (epoch.sample_rate or 1)
        tier_bytes = np.bincount(listed.tiers[: len(counts)], missed_bytes, layout.tier_count)
        if not cached.any() or not tier_bytes[steering.tiers].any():
            return everything
        if not steering.cache.size_bytes:
            return everything._replace(cool_bytes=tier_bytes)
        share = share / max(1 - float(scores[cached] @ share[tables[cached]]), 0.01)
        missed = np.flatnonzero(~cached)
        return _MemoryReads(missed, tier_bytes, tier_bytes, share, scores[cached].min())

    def _shed(
        self, epoch: Epoch, listed: Shortlist, steering: Steering, positions: Positions
    ) -> float:
        """Demote pages from tiers that are over their limit, by preference those at `positions`.

        Returns `Forecast.novelty` if any were chosen at random, and otherwise 0.
        """
        novelty = 0.0
        for tier, down in itertools.pairwise(steering.tiers.tolist()):
            if listed.headroom[tier] >= 0:
                continue
            if len(surplus := self._surplus(epoch, listed, steering, tier)):
                novelty = self._forecast.novelty
                listed.headroom[tier] = -np.inf  # all of them go, and the tier then rests
                listed.demote(surplus, tier, down)
                listed.headroom[tier] = 0
            else:  # hot pages shift the most traffic for each copy
                is_coarse = listed.counts[positions] > _COARSE_SHARE * listed.counts.sum()
                listed.demote(listed.hottest_first(positions[~is_coarse]), tier, down)
                listed.demote(listed.hottest_first(positions[is_coarse]), tier, down)
        return novelty

    def _surplus(self, epoch: Epoch, listed: Shortlist, steering: Steering, tier: int) -> Positions:
        """Return pages of `tier` to shed at random, or none if hot pages will do."""
        used_bytes = self._layout.capacity_bytes - epoch.free_bytes
        surplus = used_bytes[: tier + 1].sum() / self._model_bytes - steering.limits[tier]
        overload = steering.overload(epoch, tier)
        if (
            overload < _LEAST_OVERLOAD
            or self._forecast.novelty < _NOVEL_SHARE
            or steering.loaded_epochs not in _SPREADING_EPOCHS
            or surplus < _SURPLUS_SHARE
            or self._model_bytes > _MOST_MODEL_EPOCHS * np.sum(epoch.traffic_bytes)
        ):
            return np.zeros(0, np.int64)
        shed_share = min(surplus, -listed.headroom[tier], _SHARE_FOR_OVERLOAD * overload)
        chance = shed_share * self._model_bytes * listed.stride / max(used_bytes[tier], 1)
        is_drawn = self._random.random(len(listed.pages)) < chance
        return np.flatnonzero((listed.tiers == tier) & is_drawn)
