"""Finds the best split of the traffic from nothing but the tiers' shares and latencies.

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

import collections
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# The first set points. Idle DRAM takes about 0.4 of CXL's time, so 0.5 leaves a lightly loaded
# machine alone. Slower tiers may be much alike, and start near equal latencies.
_FIRST_SET_POINT, _LATER_SET_POINT = math.log(0.5), math.log(0.9)
_DEAD_BAND, _WIDEST_DEAD_BAND = 0.02, 0.18

SLACK = 0.015
"""A share this close to its limit is left alone: chasing it would only move pages to and fro."""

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
        self._sensitivity += 0.7 * surprise * share_change / (share_change**2 + SLACK**2)

    def steer(self, share: float, ratio: float, latency: float) -> None:
        """Move the limit one step toward the set point. `latency` is the faster tier's."""
        self._ratio, self._latency = (
            _smoothed(self._ratio, ratio),
            _smoothed(self._latency, latency),
        )
        self._give_up_fruitless_shedding(share)
        error = ratio - self.set_point
        # Nearer than this, the least move that is worth making would only overshoot.
        band = min(max(_DEAD_BAND, 0.7 * SLACK * self._sensitivity), _WIDEST_DEAD_BAND)
        if abs(error) < band or abs(error) / 2 < band > abs(self._ratio - self.set_point):
            self._run = max(-1, min(self._run, 1))
            return
        if self.limit == math.inf and min(ratio, self._ratio) < self.set_point:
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
        busy = (
            self._latency > self._best_latency + _NEAR_BEST
        )  # a rising load can hide the shrinking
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
        self._window: collections.deque[_Observation] = collections.deque(
            maxlen=_WINDOW_EPOCHS + tier_count - 2
        )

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


def _smoothed(average: float, newest: float) -> float:
    return newest if math.isnan(average) else average + (newest - average) / 3


def _load_changed(before: _Observation, now: _Observation) -> bool:
    shifted = np.abs(now.faster_shares - before.faster_shares).sum()
    return abs(now.mean_latency - before.mean_latency) > _LOAD_STEP + _STEEPEST_SLOPE * shifted
