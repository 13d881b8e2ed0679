"""Predicts each page's share of the coming reads, and learns from how that turns out.

A prediction has three steps, all fitted to the traffic as it passes.

1. A weighted sum of the page's slow and fast counts, with weights for each class of age. They find
   the half-life that suits the traffic, and how much a recent read adds.
2. A correction for the page's table and its classes of age and count: the reads that such pages
   got, over the reads that step 1 gave them. This finds scans, and hot pages that have died.
3. If such pages are read more at some greater age, as in a loop, the page is credited with their
   mean rate from now until then. This is the hit density of LHD (NSDI 2018).

Each estimate starts from a prior, so a class with little evidence is ranked by its counts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Layout
from tierstore.policies._parts import history
from tierstore.policies._parts.history import COUNT_CLASSES, FAST, SLOW, UNIT, Floats, unpack
from tierstore.policies._parts.placing import fast_pages
from tierstore.policies._parts.shortlist import borrowing

_AGE_CLASSES = 24  # half-octaves of the epochs since the last read

# For the slow count, the fast count, and the unit of scores: the half-life as a multiple of the
# policy's, and the most halvings in an epoch, which leave earlier epochs a say.
_HALF_LIVES = np.array([8.0, 0.5, 1.0])
_MOST_HALVINGS = np.array([1 / 16, 1.0, 2.0])

# The reads that each prior is worth, and the epochs in which evidence halves. The weights are found
# by expectation-maximisation, one step an epoch, and would creep with a longer memory.
_WEIGHT_PRIOR, _CLASS_PRIOR, _GROUP_PRIOR = 20.0, 50.0, 200.0
_WEIGHT_EPOCHS, _CLASS_EPOCHS = 4.0, 32.0
# An epoch with fewer sampled ids than this is a part of an epoch to those memories.
_FULL_EPOCH_IDS = 1024

# A page that was worth more than this would most likely have been read by now.
_MOST_UNREAD_COUNT = 2.0

_READS, _EXPECTED, _HELD = 0, 1, 2
_TINY = 1e-30  # keeps faded evidence above the denormal numbers, which are slow


class _Fit(NamedTuple):
    """What turns a word into a share of the reads, and the evidence that it is fitted to."""

    ages: NDArray[np.uint8]
    """For each stamp, its class of age."""
    shares: Floats
    """``[stamps, 2]``: the share of all reads that a slow or a fast count of 1 stands for."""
    weights: Floats
    """``[ages, 2]``"""
    corrections: Floats
    """``[groups, ages, count classes]``"""
    by_weight: Floats
    """For each weight, the reads credited to it, and those expected at a weight of 1."""
    by_class: Floats
    """For each correction, the reads, those that step 1 expected, and the slow counts held."""


class Forecast:
    """A score is in sampled ids: the count that a page would reach at its predicted share."""

    def __init__(self, layout: Layout, half_life_per_page: float) -> None:
        self._history = history.new_history(layout)
        self._half_life_ids = half_life_per_page * fast_pages(layout) * _HALF_LIVES
        self._epoch_ids = 0.0
        classes = self._history.sums.shape[1], _AGE_CLASSES, COUNT_CLASSES
        self._by_weight = np.full((_AGE_CLASSES, 2, 2), _TINY)
        self._by_class = np.full((*classes, 3), _TINY)
        self._model: _Fit | None = None
        self.novelty = 0.0
        """The share of the last epoch's sampled ids that fell on pages with no history."""
        no_pages = np.zeros(0, np.int64)  # to compile now, and not in an epoch
        self._learn(no_pages, np.zeros(0), np.ones(3))
        self.counts(no_pages)
        self.forget(no_pages)

    @property
    def total_count(self) -> float:
        """The score that stands for all reads."""
        return float(self._history.totals[UNIT])

    @property
    def unread_count(self) -> float:
        """What a page with no history is worth: an equal part of the reads that such pages get."""
        unread_pages = len(self._history.words) - int(self._history.read_pages[0])
        return min(self.novelty * self.total_count / max(unread_pages, 1), _MOST_UNREAD_COUNT)

    def observe(self, pages: NDArray[np.int64], counts: Floats, least_halvings: float = 0) -> None:
        """Learn from an epoch's reads of ascending `pages`, and add them to the history."""
        if not (sampled := float(counts.sum())) > 0:
            return
        halvings = np.minimum(sampled / self._half_life_ids, _MOST_HALVINGS)
        halvings[FAST:] = np.maximum(halvings[FAST:], least_halvings)
        kept = 0.5**halvings
        if not self._epoch_ids:
            # Heat from a long profile would otherwise outweigh the present for a long time.
            most = 2 * max(self._half_life_ids[UNIT], sampled)
            kept *= most / max(self.total_count, most)
            self._epoch_ids = sampled
        self._epoch_ids += (sampled - self._epoch_ids) / 8
        self._learn(pages, counts, kept)

    def counts(
        self, pages: NDArray[np.int64], plain: tuple[float, float] = (0.0, 0.0)
    ) -> NDArray[np.float32]:
        """Return the predicted counts of ascending `pages`.

        `plain` is the say, out of 1, that the slow and the fast count have beside the prediction.
        """
        # In a loop of its own, the gather overlaps more cache misses.
        words = self._history.words.take(pages)
        bounds = pages.searchsorted(self._history.page_offsets)
        scores = np.empty(len(words), np.float32)
        _predict(self._fitted(), words, bounds, self.total_count, *map(float, plain), False, scores)
        return scores

    def heat(self) -> NDArray[np.float32]:
        """Return every page's score, rounded as counts are, so that a new start loses nothing."""
        words, bounds = self._history.words, self._history.page_offsets.copy()
        heat = np.empty(len(words), np.float32)
        _predict(self._fitted(), words, bounds, self.total_count, 0.0, 0.0, True, heat)
        return heat

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        tables = self._history.page_offsets.searchsorted(pages, "right") - 1
        history.forget(self._history, pages, tables)

    def _learn(self, pages: NDArray[np.int64], counts: Floats, kept: Floats) -> None:
        # The model is derived, so an exception anywhere below loses at most this epoch.
        model, self._model, sampled = self._fitted(), None, float(counts.sum())
        epochs = min(sampled / _FULL_EPOCH_IDS, 1.0)
        for evidence, memory in (self._by_weight, _WEIGHT_EPOCHS), (self._by_class, _CLASS_EPOCHS):
            evidence *= 0.5 ** (epochs / memory)
            evidence += _TINY
        _expect(model, self._history.sums, sampled)
        words, bounds = self._history.words, pages.searchsorted(self._history.page_offsets)
        self.novelty = _credit(model, words, pages, bounds, counts) / max(sampled, 1)
        history.add_epoch(self._history, pages, counts, kept)

    def _fitted(self) -> _Fit:
        if self._model is None:
            reads, expected = self._by_weight[..., _READS], self._by_weight[..., _EXPECTED]
            weights = (reads + _WEIGHT_PRIOR / 2) / (expected + _WEIGHT_PRIOR)
            reads, expected = self._by_class[..., _READS], self._by_class[..., _EXPECTED]
            corrections = (reads.sum(0) + _CLASS_PRIOR) / (expected.sum(0) + _CLASS_PRIOR)
            if len(reads) > 1:  # a table is like the rest until shown otherwise
                corrections = (reads + _GROUP_PRIOR * corrections) / (expected + _GROUP_PRIOR)
            corrections = corrections.reshape(reads.shape)
            _look_ahead(corrections, self._by_class)
            # The quarter keeps whole numbers of epochs off the borders between classes.
            ages = 2 * np.log2(1 + self._history.age_ids / max(self._epoch_ids, 1)) + 0.25
            self._model = _Fit(
                np.minimum(ages, _AGE_CLASSES - 1).astype(np.uint8),
                self._history.decay / np.maximum(self._history.totals[:UNIT], _TINY),
                weights,
                corrections,
                self._by_weight,
                self._by_class,
            )
        return self._model


@borrowing
def _predict(
    model: _Fit,
    words: NDArray[np.uint32],
    bounds: NDArray[np.intp],
    total: float,
    slow_say: float,
    fast_say: float,
    is_rounded: bool,
    scores: NDArray[np.float32],
) -> None:
    """Score each of `words`, among which table ``t`` begins at ``bounds[t]``."""
    ages, shares, weights, corrections, _, _ = model
    for table in range(len(bounds) - 1):
        group = np.uint64(table % len(corrections))
        for index in range(np.uint64(bounds[table]), np.uint64(bounds[table + 1])):
            stamp, kind, slow, fast = unpack(np.int64(words[index]))
            age, slow, fast = ages[stamp], slow * shares[stamp, SLOW], fast * shares[stamp, FAST]
            share = slow * weights[age, SLOW] + fast * weights[age, FAST]
            share *= corrections[group, age, kind] * (1 - slow_say - fast_say)
            score = total * (share + slow * slow_say + fast * fast_say)
            scores[index] = history.rounded(score) if is_rounded and score > 0 else score


@borrowing
def _expect(model: _Fit, sums: Floats, sampled: float) -> None:
    """Add up what the model expected of all pages in an epoch of so many sampled ids."""
    ages, shares, weights, _, by_weight, by_class = model
    for stamp in range(1, len(sums)):
        age = ages[stamp]
        for group in range(sums.shape[1] if shares[stamp, SLOW] else 0):
            for kind in range(COUNT_CLASSES):
                held = sums[stamp, group, kind, SLOW] * sampled
                if held > 0:
                    slow = held * shares[stamp, SLOW]
                    fast = abs(sums[stamp, group, kind, FAST]) * sampled * shares[stamp, FAST]
                    by_weight[age, SLOW, _EXPECTED] += slow
                    by_weight[age, FAST, _EXPECTED] += fast
                    expected = slow * weights[age, SLOW] + fast * weights[age, FAST]
                    by_class[group, age, kind, _EXPECTED] += expected
                    by_class[group, age, kind, _HELD] += held


@borrowing
def _credit(
    model: _Fit,
    words: NDArray[np.uint32],
    pages: NDArray[np.int64],
    bounds: NDArray[np.intp],
    counts: Floats,
) -> float:
    """Add up the reads that pages really got. Return those of pages with no history."""
    ages, shares, weights, _, by_weight, by_class = model
    novel = 0.0
    for table in range(len(bounds) - 1):
        group = np.uint64(table % len(by_class))
        for index in range(np.uint64(bounds[table]), np.uint64(bounds[table + 1])):
            stamp, kind, slow, fast = unpack(history.word_of(words, pages, index))
            age = ages[stamp]
            slow *= shares[stamp, SLOW] * weights[age, SLOW]
            fast *= shares[stamp, FAST] * weights[age, FAST]
            if slow + fast > 0:
                credit = counts[index] / (slow + fast)
                by_weight[age, SLOW, _READS] += credit * slow
                by_weight[age, FAST, _READS] += credit * fast
                by_class[group, age, kind, _READS] += counts[index]
            else:
                novel += counts[index]
    return novel


@borrowing
def _look_ahead(corrections: Floats, by_class: Floats) -> None:
    """Raise each correction to the best mean rate of reads from its age up to any later one."""
    for group in range(len(corrections)):
        for kind in range(COUNT_CLASSES):
            for age in range(_AGE_CLASSES):
                if by_class[group, age, kind, _EXPECTED] < 1e-6:
                    continue
                reads = held = best = 0.0
                for later in range(age, _AGE_CLASSES):
                    expected = by_class[group, later, kind, _EXPECTED]
                    reads += corrections[group, later, kind] * expected
                    held += by_class[group, later, kind, _HELD]
                    best = max(best, reads / held)
                rate = by_class[group, age, kind, _EXPECTED] / by_class[group, age, kind, _HELD]
                corrections[group, age, kind] = best / rate
