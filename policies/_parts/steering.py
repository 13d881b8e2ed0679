"""Finds ``cxl-aware``'s split of the traffic from nothing but the tiers' shares and latencies.

With a fixed number of reads in flight, throughput is highest where the mean latency is lowest.
That is not where the tiers' latencies are equal: a read added to a busy tier also delays all the
others there, and DRAM's queue grows far more suddenly than CXL's. So there are two loops for each
pair of neighbouring tiers:

- The inner one holds the *ratio* of their latencies at a set point. The ratio reacts to a small
  change of share many times as strongly as the mean does, so it can be followed through noise.
- The outer one moves that set point whenever recent epochs show beyond doubt that the mean latency
  falls on one side of it.

Ratios and latencies are kept as logarithms.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore._engine.protocol import Epoch

Vector = NDArray[np.float64]

# The first set points. Idle DRAM takes about 0.4 of CXL's time, so 0.5 leaves a lightly loaded
# machine alone. Slower tiers may be much alike, and start near equal latencies.
_FIRST_SET_POINT, _LATER_SET_POINT = math.log(0.5), math.log(0.9)
_DEAD_BAND, _WIDEST_DEAD_BAND = 0.02, 0.18

# A share this close to its limit is left alone: chasing it would only move pages to and fro.
_SLACK = 0.015

# A slower tier may be so slow that DRAM saturates below the first set point. DRAM's curve turns
# steeply upward at about this multiple of its idle latency.
_QUEUED_OVER_IDLE = math.log(1.5)

# The share moved for a unit of error. It halves after an overshoot and grows while the error
# keeps its sign, so it dies away under noise and recovers within a few epochs of a real change.
_FIRST_GAIN, _LEAST_GAIN, _GREATEST_GAIN = 0.06, 0.004, 0.6
_GAIN_GROWTH, _RUN_TO_GROW = 1.8, 4
_GREATEST_STEP = 0.12
_RUN_TO_RELEASE = 10

# The outer loop fits a line to this many epochs, and acts on a slope that is steeper than
# _FLAT_SLOPE by _SURE standard errors. It then puts the set point a push past the ratio it saw.
_WINDOW_EPOCHS = 8
_FLAT_SLOPE, _SURE, _FIRST_PUSH = 0.1, 3.5, 0.12

# With a queue on the faster side, its latency falls by more than the share that is shed.
_TRIAL_SHARE, _LEAST_RESPONSE = 0.2, 0.7
_NEAR_BEST = 0.2

# A change of split alone cannot move the mean latency faster than about this; with an allowance
# for noise, anything more is a change of load, and makes earlier epochs useless.
_STEEPEST_SLOPE, _LOAD_STEP = 4.0, 0.25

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
# at least _LEAST_FALL of it. A rise of _LOAD_RISE is a change of load, and proves nothing.
_TELLING_SHARE, _TRIAL_EPOCHS, _LEAST_FALL, _LOAD_RISE = 0.04, 6, 0.4, 0.3

# Too large a guess only means that cooler pages, and so more of them, are moved to balance.
_FIRST_GUESS_BYTES, _FIRST_GUESS_SHARE, _MOST_DOUBLINGS = 512 * MIB, 0.01, 2

# If the first tier is still too slow with this little of the other traffic, the guess was wrong.
_NEARLY_NONE = 0.15

# Bursts swing the split with no move made. The hottest pages are also taken to be cached if, over
# this many epochs, the other pages' split swings by _LEAST_SWING and the latencies follow it: it
# puts few pairs of epochs in the wrong order, and the split of all pages puts clearly more.
_WATCHED_EPOCHS, _LEAST_SWING, _FEW_PAIRS, _MORE_PAIRS = 7, 0.03, 2, 3


class Boundary:
    """The inner loop between a tier and the next slower one.

    `limit` is the share of the traffic that the faster side may carry. It is infinite while that
    side has bandwidth to spare.
    """

    def __init__(self, set_point: float) -> None:
        self.limit = math.inf
        self.set_point = self._first_set_point = set_point
        self._ratio = self._latency = math.nan  # smoothed
        self._best_latency = math.inf
        self._learnt = 0  # the direction in which the set point last moved
        self.restart()

    def restart(self) -> None:
        """Prepare for a new load. A set point learnt under a heavy one could be below idle."""
        self.set_point = max(self.set_point, self._first_set_point)
        self._gain, self._run, self._push = _FIRST_GAIN, 0, _FIRST_PUSH
        self._sensitivity = 0.0  # how fast the ratio rises with the share
        self._trial: tuple[float, float] | None = None  # share and latency as shedding began

    def know_idle(self, ratio: float) -> None:
        """Take in that the idle tiers' ratio is no higher than this."""
        self._first_set_point = min(self._first_set_point, ratio + _QUEUED_OVER_IDLE)
        if not self._learnt:
            self.set_point = self._first_set_point

    def learn(self, slope: float, ratio: float) -> None:
        """Take in that, around `ratio`, the mean latency has this slope in the faster share."""
        direction = -1 if slope > 0 else 1
        if direction == -self._learnt:
            self._push /= 2  # the best point lies between: close in on it
        self._learnt = direction
        if slope > 0:
            self.set_point = min(self.set_point, ratio - self._push)
        else:
            # Never past equal latencies: whatever misled the fit, that split is still a fair one.
            self.set_point = min(0.0, max(self.set_point, ratio + self._push))

    def sense(self, share_change: float, ratio_change: float) -> None:
        """Take in how the ratio answered a change of share. A small change says little."""
        surprise = ratio_change - self._sensitivity * share_change
        self._sensitivity += 0.7 * surprise * share_change / (share_change**2 + _SLACK**2)

    def steer(self, share: float, ratio: float, latency: float) -> None:
        """Move the limit one step toward the set point. `latency` is the faster tier's."""
        self._ratio = _smoothed(self._ratio, ratio)
        self._latency = _smoothed(self._latency, latency)
        self._give_up_fruitless_shedding(share)
        error = ratio - self.set_point
        # Nearer than this, the least move that is worth making would only overshoot.
        band = min(max(_DEAD_BAND, 0.7 * _SLACK * self._sensitivity), _WIDEST_DEAD_BAND)
        if abs(error) < band or abs(error) / 2 < band > abs(self._ratio - self.set_point):
            self._run = max(-1, min(self._run, 1))
            return
        # Shedding needs the smoothed ratio over the set point too. If the split swings by itself,
        # what one epoch shed would overload the slower tier in the next, at a far greater cost.
        if min(ratio, self._ratio) < self.set_point and (error > 0 or self.limit == math.inf):
            return
        sign = 1 if error > 0 else -1
        followed = abs(self.limit - share) < _GREATEST_STEP / 2
        if sign * self._run < 0:
            self._gain, self._run = max(self._gain / 2, _LEAST_GAIN), 0
        self._run += sign
        if abs(self._run) >= _RUN_TO_GROW and followed:
            self._gain = min(self._gain * _GAIN_GROWTH, _GREATEST_GAIN)
        self._gain = min(self._gain, 1 / max(self._sensitivity, 1))
        step = min(self._gain * min(abs(error), 1.0), _GREATEST_STEP)
        # The limit stays within a step of the real share, which capacity or budget may hold back.
        if error > 0:
            self.limit = max(min(self.limit, share + 0.01) - step, share - _GREATEST_STEP, 0.0)
        elif self._run < -_RUN_TO_RELEASE and self.limit > share + _GREATEST_STEP / 2:
            self.limit, self._gain, self._run = math.inf, _FIRST_GAIN, 0
        else:
            self.limit = min(max(self.limit, share - 0.01) + step, share + _GREATEST_STEP)

    def _give_up_fruitless_shedding(self, share: float) -> None:
        # Where the tiers are alike even when idle, the first set point is too low, and noise may
        # hide the slope from the outer loop. The faster tier shows it: a queue would have shrunk.
        self._best_latency = min(self._best_latency, self._latency)
        # A rising load can hide the shrinking.
        busy = self._latency > self._best_latency + _NEAR_BEST
        if busy or self._ratio > 0 or self.limit == math.inf:
            self._trial = None
        elif self._trial is None or share > self._trial[0]:
            self._trial = share, self._latency
        elif (shed := self._trial[0] - share) > _TRIAL_SHARE:
            if abs(self._trial[1] - self._latency) < _LEAST_RESPONSE * shed:
                self._learnt = 1
                self.set_point = min(0.0, max(self.set_point, self._ratio + 2 * _FIRST_PUSH))
            self._trial = None


class _Observation(NamedTuple):
    faster_shares: Vector
    ratios: Vector
    mean_latency: float


class Balancer:
    """Both loops, for two or more tiers."""

    def __init__(self, tier_count: int) -> None:
        set_points = [_FIRST_SET_POINT] + [_LATER_SET_POINT] * (tier_count - 2)
        self.boundaries = [Boundary(set_point) for set_point in set_points]
        self._window = deque[_Observation](maxlen=_WINDOW_EPOCHS + tier_count - 2)

    def update(self, load_bytes: Vector, latency_ns: Vector, faster_shares: Vector) -> Vector:
        """Take in an epoch and return each boundary's limit.

        `load_bytes` is what caused the latencies, migrations included. `faster_shares` is what
        the faster side of each boundary is expected to carry if nothing moves.
        """
        split = load_bytes / load_bytes.sum()
        now = _Observation(
            np.cumsum(split)[:-1], -np.diff(np.log(latency_ns)), math.log(split @ latency_ns)
        )
        if self._window and _load_changed(self._window[-1], now):
            self._window.clear()
            for boundary in self.boundaries:
                boundary.restart()
        elif self._window:
            before = self._window[-1]
            changes = now.faster_shares - before.faster_shares, now.ratios - before.ratios
            for boundary, share_change, ratio_change in zip(self.boundaries, *changes, strict=True):
                boundary.sense(share_change, ratio_change)
        self._window.append(now)
        self._learn()
        for index, boundary in enumerate(self.boundaries):
            boundary.steer(faster_shares[index], now.ratios[index], math.log(latency_ns[index]))
        return np.array([boundary.limit for boundary in self.boundaries])

    def _learn(self) -> None:
        freedom = len(self._window) - len(self.boundaries) - 2
        if freedom < 1:
            return
        shares, ratios, means = (np.array(column) for column in zip(*self._window, strict=True))
        # Time is a cause too, or a load that drifts would be blamed on the shares that follow it.
        causes = np.column_stack([shares, np.arange(len(shares))])
        causes, means = causes - causes.mean(axis=0), means - means.mean()
        inverse = np.linalg.inv(causes.T @ causes + 1e-8 * np.eye(causes.shape[1]))
        slopes = inverse @ causes.T @ means
        variance = max(np.square(means - causes @ slopes).sum() / freedom, 1e-8)
        # The last factor stands in for Student's t: a fit to few epochs must be all the clearer.
        doubts = _SURE * np.sqrt(variance * np.diag(inverse)) * (1 + 2 / freedom**2)
        for index, boundary in enumerate(self.boundaries):
            if abs(slopes[index]) > _FLAT_SLOPE + doubts[index]:
                boundary.learn(slopes[index], float(ratios[:, index].mean()))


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

    def __init__(self, model_bytes: int) -> None:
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
            if shifted > _TELLING_SHARE / 2 and -_LOAD_RISE < response < _LEAST_FALL * shifted:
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


class Steering:
    """Follows `tiers`, which are those that report a latency, and says what moves must keep to."""

    def __init__(self, tiers: NDArray[np.intp], epoch: Epoch, model_bytes: int) -> None:
        self.tiers, self.cache = tiers, CacheGuess(model_bytes)
        self._balancer = Balancer(len(tiers))
        self._shares: Vector | None = None  # of the faster side of each boundary
        self._latency_ns = self._best_ns = np.asarray(epoch.latency_ns, np.float64)[tiers]
        self._migration_bytes = np.zeros(len(epoch.latency_ns))
        self._shift = np.zeros(len(tiers) - 1)
        self._loaded = False
        self.limits = np.full(len(epoch.latency_ns), np.inf)
        """For each tier, the share of the traffic that it and the faster ones may carry."""
        self.reads_to_repay = 0.0
        """By how many reads a page must lead for a swap to pay. 0 while no tier has a queue."""
        self.copy_share = 0.0
        """The running share of the tiers' load that is the policy's own copies."""
        self.loaded_epochs = 0
        """How long the present spell of load has lasted."""

    def advise(self, epoch: Epoch, read_bytes: Vector, cool_bytes: Vector) -> Vector:
        """Take in an epoch whose reads of memory were `read_bytes`, and return the headroom.

        That is the share of the traffic that each tier and the faster ones may gain, or must shed.
        `cool_bytes` are the reads without the pages that `CacheGuess.cached` names.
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

        copied = 1 - read_bytes[self.tiers].sum() / load_bytes.sum()
        self.copy_share += _SMOOTHING * (copied - self.copy_share)
        self.loaded_epochs = (self.loaded_epochs + 1) * self._loaded
        if self._loaded and load_bytes.sum() > _MOSTLY_COPIES * read_bytes.sum():
            return self._hold()
        self._latency_ns = self._latency_ns + _SMOOTHING * (latency_ns - self._latency_ns)
        self._best_ns = np.minimum(self._best_ns, self._latency_ns)
        first_share = load_bytes[0] / load_bytes.sum()
        cool_load = (cool_bytes + self._migration_bytes * applied)[self.tiers]
        ratio = math.log(latency_ns[0] / latency_ns[1])
        if self.cache.revise(first_share, cool_load[0] / cool_load.sum(), ratio, -shift[0]):
            # Shares mean something else from the next epoch on.
            self._balancer, self._shares = Balancer(len(self.tiers)), None
            return self._hold()
        if first_share > _NEARLY_ALL:
            self._balancer.boundaries[0].know_idle(math.log(self._best_ns[0] / self._best_ns[1]))
        limits = self._balancer.update(load_bytes, latency_ns, shares)
        self.limits[self.tiers[:-1]] = limits
        self._loaded = bool(np.isfinite(limits).any()) or self._queued()
        self.reads_to_repay = self._swap_cost() if self._loaded else 0.0
        return self._headroom(np.where(np.abs(limits - shares) > _SLACK, limits - shares, 0))

    def expect(
        self,
        sources: NDArray[np.uint8],
        targets: NDArray[np.uint8],
        page_shares: Vector,
        page_bytes: NDArray[np.int64],
    ) -> None:
        """Take in the moves just planned, so that their effect is not mistaken for a change."""
        count = len(self._migration_bytes)
        routes = sources.astype(np.intp) * count + targets
        copied = np.bincount(routes, page_bytes, count * count).reshape(count, count)
        shifted = np.bincount(routes, page_shares, count * count).reshape(count, count)
        self._migration_bytes = (copied + copied.T).sum(axis=0, dtype=np.float64)
        self._shift = (shifted - shifted.T).sum(axis=0, dtype=np.float64).cumsum()[self.tiers[:-1]]

    def overload(self, epoch: Epoch, tier: int) -> float:
        """Return the log of `tier`'s latency over the next one's, less its set point."""
        index = int(self.tiers.searchsorted(tier))
        ratio = epoch.latency_ns[tier] / epoch.latency_ns[self.tiers[index + 1]]
        return math.log(ratio) - self._balancer.boundaries[index].set_point

    def _hold(self) -> Vector:
        """Return the headroom after an epoch whose latencies say nothing of the split."""
        self.reads_to_repay = self._swap_cost()
        return self._headroom(0.0)

    def _headroom(self, of_boundaries: Vector | float) -> Vector:
        headroom = np.full(len(self.limits), np.inf)
        headroom[self.tiers[:-1]] = of_boundaries
        return headroom

    def _queued(self) -> bool:
        over_best = _STILL_QUEUED_OVER_BEST if self._loaded else _QUEUED_OVER_BEST
        limit_ns = np.minimum(over_best * self._best_ns, _QUEUED_OVER_FIRST * self._latency_ns[0])
        return bool((self._latency_ns > limit_ns).any())

    def _swap_cost(self) -> float:
        # One more read costs the two tiers the same at the set point, and elsewhere in proportion
        # to their latencies. A swap reads and writes a page in each; a read saves the difference.
        ratio = self._latency_ns[0] / self._latency_ns[1]
        fast_cost = min(ratio / math.exp(self._balancer.boundaries[0].set_point), 0.99)
        return float(min(2 * (1 + fast_cost) / (1 - fast_cost), _MOST_READS_TO_REPAY))


def _smoothed(average: float, newest: float) -> float:
    return newest if math.isnan(average) else average + (newest - average) / 3


def _load_changed(before: _Observation, now: _Observation) -> bool:
    shifted = np.abs(now.faster_shares - before.faster_shares).sum()
    return abs(now.mean_latency - before.mean_latency) > _LOAD_STEP + _STEEPEST_SLOPE * shifted
