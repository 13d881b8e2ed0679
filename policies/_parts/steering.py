"""What ``cxl-aware`` makes of the latencies: how much traffic may shift, and at what price."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore._engine.protocol import Epoch, Layout
from tierstore.policies._parts.balance import SLACK, Balancer, Vector

# The weight of the newest epoch in the running shares and latencies.
_SMOOTHING = 0.25

# When the first tier carries this much, the second shows its idle latency.
_NEARLY_ALL = 0.95

# An epoch whose load is this many times its reads has latencies that tell of its copies alone.
_MOSTLY_COPIES = 2.0

# A tier has a queue if it is this much slower than at its best, or if it is this many times as
# slow as the first: idle CXL memory takes two to three times as long as DRAM.
_QUEUED_OVER_BEST, _QUEUED_OVER_FIRST = 1.5, 4.0
# Once a queue is seen it must be well gone: every lapse lets in a burst of moves that do not pay.
_STILL_QUEUED_OVER_BEST = 1.12

# Near the balance a swap gains next to nothing now, but it keeps a drifting hot set within reach.
_MOST_READS_TO_REPAY = 16.0

# Shedding this share of the traffic within a few epochs must lower the log of the latency ratio by
# at least _LEAST_RESPONSE of it. A rise of _LOAD_STEP is a change of load, and proves nothing.
_TELLING_SHARE, _TRIAL_EPOCHS, _LEAST_RESPONSE, _LOAD_STEP = 0.04, 6, 0.4, 0.3

# Too large a guess only means that cooler pages, and so more of them, are moved to balance.
_FIRST_GUESS_BYTES, _FIRST_GUESS_SHARE, _MOST_DOUBLINGS = 512 * MIB, 0.01, 2

# If the first tier is still too slow with this little of the other traffic, the guess was wrong.
_NEARLY_NONE = 0.15

# Bursts swing the split with no move made. The hottest pages are also taken to be cached if, over
# this many epochs, the other pages' split swings by _LEAST_SWING and the latencies follow it: it
# puts few pairs of epochs in the wrong order, and the split of all pages puts clearly more.
_WATCHED_EPOCHS, _LEAST_SWING, _FEW_PAIRS, _MORE_PAIRS = 7, 0.03, 2, 3


class _Trial(NamedTuple):
    share: float
    ratio: float
    shed: float = 0.0
    epochs: int = 0


class CacheGuess:
    """How many bytes of the hottest pages seem to be cached. It starts at none.

    Sampled ids count reads that the CPU cache serves like any other. A policy that trusted them
    would move hot pages down and up again, see no effect on the latencies, and never find the
    balance.
    """

    def __init__(self, layout: Layout) -> None:
        model_bytes = int(np.diff(layout.page_offsets) @ layout.page_bytes)
        self._first_bytes = min(_FIRST_GUESS_BYTES, _FIRST_GUESS_SHARE * model_bytes)
        self._trial: _Trial | None = None
        self._watched: deque[tuple[float, ...]] = deque(maxlen=_WATCHED_EPOCHS)
        self.size_bytes = 0.0

    def cached(self, scores: NDArray[np.float32], sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which of an epoch's pages count as cached, or would with a first guess."""
        # A short epoch misses many cached pages, so its own cooler ones must not fill the guess.
        size_bytes = self.size_bytes or self._first_bytes
        count = min(int(size_bytes / sizes.mean()), len(scores) // 3)
        return scores > np.partition(scores, -count - 1)[-count - 1]

    def revise(self, share: float, cool_share: float, ratio: float, shed: float) -> bool:
        """Return whether the guess changed.

        `share` is the first tier's, `cool_share` the same without the pages that `cached` names,
        `ratio` the log of its latency over the second's, and `shed` the share that the previous
        epoch's moves took from it.
        """
        before, trial = self.size_bytes, self._trial
        self._trial = _Trial(share, ratio)
        self._watched.append((ratio, share, cool_share))
        if not before and self._follows_cool_pages():
            self.size_bytes = self._first_bytes
        elif share < _NEARLY_NONE and ratio > 0:
            self.size_bytes = before / 4 if before > self._first_bytes / 16 else 0.0
        elif trial is not None and trial.shed + shed > _TELLING_SHARE:
            shifted, response = trial.share - share, trial.ratio - ratio
            if shifted > _TELLING_SHARE / 2 and -_LOAD_STEP < response < _LEAST_RESPONSE * shifted:
                greatest = self._first_bytes * 2**_MOST_DOUBLINGS
                self.size_bytes = min(max(2 * before, self._first_bytes), greatest)
        elif trial is not None and trial.shed + shed > 0 and trial.epochs < _TRIAL_EPOCHS:
            self._trial = trial._replace(shed=trial.shed + shed, epochs=trial.epochs + 1)
        if self.size_bytes != before:
            self._trial = None
        return self.size_bytes != before

    def _follows_cool_pages(self) -> bool:
        if len(self._watched) < _WATCHED_EPOCHS:
            return False
        watched = np.array(self._watched)
        changes = watched[:, None] - watched
        _, by_all, by_cool = (changes * changes[..., :1] < 0).sum(axis=(0, 1)) // 2
        swing = changes[..., 2].max()
        return bool(swing > _LEAST_SWING and by_cool <= min(_FEW_PAIRS, by_all - _MORE_PAIRS))


class Advice(NamedTuple):
    """What an epoch's moves should keep to."""

    headroom: Vector
    """For each tier, the share of the traffic that it and the faster ones may gain; may be < 0."""
    reads_to_repay: float
    """By how many reads a page must lead for a swap to pay. 0 while no tier has a queue."""
    limits: Vector
    """For each tier, the share that it and the faster ones may carry."""


class Steering:
    """Follows `tiers`, which are those that report a latency."""

    def __init__(self, tiers: NDArray[np.intp], epoch: Epoch, cache: CacheGuess) -> None:
        self.tiers, self.cache = tiers, cache
        self._balancer = Balancer(len(tiers))
        self._shares: Vector | None = None  # of the faster side of each boundary
        self._latency_ns = self._best_ns = np.asarray(epoch.latency_ns, np.float64)[tiers]
        self._migration_bytes = np.zeros(len(epoch.latency_ns))
        self._shift = np.zeros(len(tiers) - 1)
        self._loaded = False
        self.copy_share = 0.0
        """The running share of the tiers' load that is the policy's own copies."""
        self.loaded_epochs = 0
        """How long the present spell of load has lasted."""

    def advise(self, epoch: Epoch, read_bytes: Vector, cool_bytes: Vector) -> Advice:
        """Take in an epoch whose reads of memory were `read_bytes`, and say what to keep to.

        `cool_bytes` are its reads without the pages that `CacheGuess.cached` names.
        """
        latency_ns = np.asarray(epoch.latency_ns, np.float64)[self.tiers]
        applied = len(epoch.applied.pages) > 0
        shift = self._shift * applied
        load_bytes = (read_bytes + self._migration_bytes * applied)[self.tiers]
        seen = np.cumsum(read_bytes)[self.tiers[:-1]] / read_bytes.sum()
        if self._shares is None and self._loaded:  # a new guess at the cache: go on from here
            for boundary, share in zip(self._balancer.boundaries, seen, strict=True):
                boundary.limit = share
        expected = seen if self._shares is None else np.clip(self._shares + shift, 0, 1)
        self._shares = shares = expected + _SMOOTHING * (seen - expected)
        headroom, limits = np.full((2, len(read_bytes)), np.inf)

        copied = 1 - read_bytes[self.tiers].sum() / load_bytes.sum()
        self.copy_share += _SMOOTHING * (copied - self.copy_share)
        self.loaded_epochs = (self.loaded_epochs + 1) * self._loaded
        if self._loaded and load_bytes.sum() > _MOSTLY_COPIES * read_bytes.sum():
            headroom[self.tiers[:-1]] = 0
            return Advice(headroom, self._reads_to_repay(), limits)
        self._latency_ns = self._latency_ns + _SMOOTHING * (latency_ns - self._latency_ns)
        self._best_ns = np.minimum(self._best_ns, self._latency_ns)
        first_share = load_bytes[0] / load_bytes.sum()
        cool_load = (cool_bytes + self._migration_bytes * applied)[self.tiers]
        ratio = math.log(latency_ns[0] / latency_ns[1])
        if self.cache.revise(first_share, cool_load[0] / cool_load.sum(), ratio, -shift[0]):
            # Shares mean something else from the next epoch on.
            self._balancer, self._shares = Balancer(len(self.tiers)), None
            headroom[self.tiers[:-1]] = 0
            return Advice(headroom, self._reads_to_repay(), limits)
        if first_share > _NEARLY_ALL:
            self._balancer.boundaries[0].know_idle(math.log(self._best_ns[0] / self._best_ns[1]))
        limits[self.tiers[:-1]] = self._balancer.update(load_bytes, latency_ns, shares)
        gaps = limits[self.tiers[:-1]] - shares
        headroom[self.tiers[:-1]] = np.where(np.abs(gaps) > SLACK, gaps, 0)
        self._loaded = bool(np.isfinite(gaps).any()) or self._queued()
        return Advice(headroom, self._reads_to_repay() if self._loaded else 0.0, limits)

    def expect(
        self,
        sources: NDArray[np.uint8],
        targets: NDArray[np.uint8],
        page_shares: Vector,
        page_bytes: NDArray[np.int64],
    ) -> None:
        """Take in the moves just planned, so that their effect is not mistaken for a change."""
        count = len(self._migration_bytes)
        ends = np.concatenate([sources, targets])
        self._migration_bytes = np.bincount(ends, np.tile(page_bytes, 2), count).astype(np.float64)
        gains = np.bincount(ends, np.concatenate([-page_shares, page_shares]), count)
        self._shift = np.cumsum(gains)[self.tiers[:-1]].astype(np.float64)

    def overload(self, epoch: Epoch, tier: int) -> float:
        """Return the log of `tier`'s latency over the next one's, less its set point."""
        index = int(self.tiers.searchsorted(tier))
        ratio = epoch.latency_ns[tier] / epoch.latency_ns[self.tiers[index + 1]]
        return math.log(ratio) - self._balancer.boundaries[index].set_point

    def _queued(self) -> bool:
        over_best = _STILL_QUEUED_OVER_BEST if self._loaded else _QUEUED_OVER_BEST
        limit_ns = np.minimum(over_best * self._best_ns, _QUEUED_OVER_FIRST * self._latency_ns[0])
        return bool((self._latency_ns > limit_ns).any())

    def _reads_to_repay(self) -> float:
        # One more read costs the two tiers the same at the set point, and elsewhere in proportion
        # to their latencies. A swap reads and writes a page in each; a read saves the difference.
        ratio = self._latency_ns[0] / self._latency_ns[1]
        fast_cost = min(ratio / math.exp(self._balancer.boundaries[0].set_point), 0.99)
        return float(min(2 * (1 + fast_cost) / (1 - fast_cost), _MOST_READS_TO_REPAY))
