"""Predicts each page's share of the coming reads, and learns from how that turns out.

A prediction has three steps, all fitted to the traffic as it passes.

1. A weighted sum of the page's slow and fast counts, with weights for each class of age. They find
   the half-life that suits the traffic, and how much a recent read adds.
2. A correction for the page's table and its classes of age and count: the reads that such pages
   got, over the reads that step 1 gave them. This finds scans, and hot pages that have died.
3. If such pages are read more at some greater age, as in a loop, the page is credited with their
   mean rate from now until then. This is the hit density of LHD (NSDI 2018).

Each estimate starts from a prior, so a class with little evidence is ranked by its counts.

A page's history is one word. From the top, it holds an 8-bit *stamp*, and the slow and the fast
count as 12-bit floats. The stamp names the epoch of the page's last read, and the counts are as
they stood then. Tables by stamp say how long ago that was and how far counts have decayed since, so
an epoch writes only the words of the pages that it read. A page that was never read has the word 0.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline
from tierstore._base.raw import prefetch
from tierstore._engine.protocol import Layout
from tierstore.policies._parts.placing import chunks, fast_pages, given_heat, greatest_heat
from tierstore.policies._parts.shortlist import Shortlist, borrowing, checked_pages

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Words = NDArray[np.uint32]

_STAMPS, _STAMP_SHIFT = 256, 24
_COUNT_BITS, _COUNT_MASK = 12, 0xFFF
# When the stamps run out, ages are rounded to this many steps on a log scale, in one pass over all
# pages. That frees the other stamps.
_KEPT_STAMPS = 96

# A count keeps 6 bits of a float32's exponent and 6 of its fraction: 2^-24 to 2^40, within 1.6%.
_DROPPED_BITS, _LEAST_EXPONENT, _GREATEST_EXPONENT = 17, -24, 39
_CODE_OFFSET, _CODE_OF_ONE = (127 + _LEAST_EXPONENT) << 6, -_LEAST_EXPONENT << 6
_NEAREST = 1 << (_DROPPED_BITS - 1)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_CODES = np.arange(1 << _COUNT_BITS, dtype=np.int32)
_COUNT_OF_CODE = (_CODES + _CODE_OFFSET << _DROPPED_BITS).view(np.float32)

# Half-octaves of the epochs since the last read, and of the slow count from 1 up. The 4 keeps whole
# counts that have hardly decayed off the borders between classes.
_AGE_CLASSES, _COUNT_CLASSES = 24, 32
_CLASS_OF_CODE = np.clip(_CODES + 4 - _CODE_OF_ONE >> 5, 0, _COUNT_CLASSES - 1).astype(np.uint8)
# Tables take turns in this many groups, each of which is learnt about on its own.
_GROUPS = 16
_PAGES_AHEAD = 16

# For the slow count, the fast count, and the unit of scores: the half-life as a multiple of the
# policy's, and the most halvings in an epoch, which leave earlier epochs a say.
_SLOW, _FAST, _UNIT = 0, 1, 2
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

_NEWEST, _EPOCHS, _READ_PAGES = 0, 1, 2
_READS, _EXPECTED, _HELD = 0, 1, 2
_TINY = 1e-30  # keeps faded evidence above the denormal numbers, which are slow


class _History(NamedTuple):
    """Each change to this is one compiled call, so an exception cannot leave it half made."""

    words: Words
    age_ids: Floats
    """For each stamp, the sampled ids since."""
    decay: Floats
    """``[stamps, 2]``: what is left of a slow and of a fast count."""
    sums: Floats
    """``[stamps, groups, count classes, 2]``: the counts in all such words."""
    totals: Floats
    """The decayed count of all pages, at each of the three rates."""
    counters: Ints
    """The newest stamp, the epochs so far, and the number of words that are not 0."""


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
        self._history, self._layout = _new_history(layout), replace(layout, heat=None)
        self._half_life_ids = half_life_per_page * fast_pages(layout) * _HALF_LIVES
        self._epoch_ids = 0.0
        groups = self._history.sums.shape[1]
        self._by_weight = np.full((_AGE_CLASSES, 2, 2), _TINY)
        self._by_class = np.full((groups, _AGE_CLASSES, _COUNT_CLASSES, 3), _TINY)
        self._model: _Fit | None = None
        self.novelty = 0.0
        """The share of the last epoch's sampled ids that fell on pages with no history."""

    @property
    def total_count(self) -> float:
        """The score that stands for all reads."""
        return float(self._history.totals[_UNIT])

    @property
    def unread_count(self) -> float:
        """What a page with no history is worth: an equal part of the reads that such pages get."""
        unread_pages = len(self._history.words) - int(self._history.counters[_READ_PAGES])
        return min(self.novelty * self.total_count / max(unread_pages, 1), _MOST_UNREAD_COUNT)

    def update(
        self, listed: Shortlist, least_halvings: float = 0, plain: tuple[float, float] = (0, 0)
    ) -> None:
        """Learn from what an epoch read, and give the listed pages their predicted scores.

        `plain` is the say, out of 1, that the slow and the fast count have beside the prediction.
        """
        if self._history.counters[_NEWEST] == _STAMPS - 1:
            self._model = None
        _merge_stamps(self._history, np.zeros(_STAMPS, np.uint32))
        # In a loop of its own, the gather overlaps more cache misses.
        words = self._history.words.take(listed.pages)
        if (sampled := float(listed.counts.sum())) > 0:
            kept = self._decay(sampled, least_halvings)
            self._learn(listed, words, sampled)
            _add(self._history, words, listed.pages, listed.tables, listed.counts, sampled, kept)
        counts, says = np.empty(len(words), np.float32), map(float, plain)
        _predict(self._fitted(), words, listed.tables, self.total_count, *says, False, counts)
        listed.score_counts(counts)

    def heat(self) -> NDArray[np.float32]:
        """Return every page's score, rounded as counts are, so that a new start loses nothing."""
        model, heat = self._fitted(), np.empty(self._layout.page_count, np.float32)
        for table, pages in chunks(self._layout):
            tables = np.full(len(words := self._history.words[pages]), table)
            _predict(model, words, tables, self.total_count, 0.0, 0.0, True, heat[pages])
        return heat

    def forget(self, pages: Ints) -> None:
        """Treat `pages` as never read."""
        pages = checked_pages(self._layout, pages)
        _forget(self._history, pages, self._layout.table_of(pages))

    def _decay(self, sampled: float, least_halvings: float) -> Floats:
        """Return what an epoch of so many sampled ids leaves of a count, at the three rates."""
        halvings = np.minimum(sampled / self._half_life_ids, _MOST_HALVINGS)
        halvings[_FAST:] = np.maximum(halvings[_FAST:], least_halvings)
        kept: Floats = 0.5**halvings
        if not self._epoch_ids:
            # Heat from a long profile would otherwise outweigh the present for a long time.
            most = 2 * max(self._half_life_ids[_UNIT], sampled)
            kept *= most / max(self.total_count, most)
            self._epoch_ids = sampled
        self._epoch_ids += (sampled - self._epoch_ids) / 8
        return kept

    def _learn(self, listed: Shortlist, words: Words, sampled: float) -> None:
        # The model is derived, so an exception anywhere below loses at most this epoch.
        model, self._model = self._fitted(), None
        epochs = min(sampled / _FULL_EPOCH_IDS, 1.0)
        for evidence, memory in (self._by_weight, _WEIGHT_EPOCHS), (self._by_class, _CLASS_EPOCHS):
            evidence *= 0.5 ** (epochs / memory)
            evidence += _TINY
        _expect(model, self._history.sums, sampled)
        self.novelty = _credit(model, words, listed.tables, listed.counts) / max(sampled, 1)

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
                self._history.decay / np.maximum(self._history.totals[:_UNIT], _TINY),
                weights,
                corrections,
                self._by_weight,
                self._by_class,
            )
        return self._model


def _new_history(layout: Layout) -> _History:
    """Return a history in which both counts of each page are its `Layout.heat`, or none.

    A store waits for this while it is being built, so it runs no compiled code.
    """
    groups = min(max(len(layout.table_names), 1), _GROUPS)
    history = _History(
        words=np.full(layout.page_count, 0, np.uint32),  # page faults now, not in an epoch
        age_ids=np.zeros(_STAMPS),
        decay=np.zeros((_STAMPS, 2)),
        sums=np.zeros((_STAMPS, groups, _COUNT_CLASSES, 2)),
        totals=np.zeros(3),
        counters=np.zeros(3, np.int64),
    )
    if layout.heat is None:
        return history
    scale = 2.0 ** max(0, math.frexp(greatest_heat(layout))[1] - _GREATEST_EXPONENT)
    history.counters[_NEWEST], history.decay[1] = 1, scale
    for table, pages in chunks(layout):
        heat = given_heat(layout, pages, scale)
        codes = _encode.py_func(heat.take(warm := np.flatnonzero(heat > 0)), _NEAREST)
        history.words[pages][warm] = 1 << _STAMP_SHIFT | codes << _COUNT_BITS | codes
        counts = np.bincount(codes, minlength=len(_CODES)) * _COUNT_OF_CODE
        history.sums[1, table % _GROUPS] += np.bincount(_CLASS_OF_CODE, counts)[:, None]
        history.counters[_READ_PAGES] += len(warm)
    history.totals[:] = history.sums[..., _SLOW].sum() * scale
    return history


@inline
def _encode(count: Any, rounding: int) -> Any:
    """Return the code of a count. Uncompiled, it takes an array of them."""
    code = (np.float32(count).view(np.int32) + rounding >> _DROPPED_BITS) - _CODE_OFFSET
    return np.minimum(np.maximum(code, 0), _COUNT_MASK)


@inline
def _unpack(word: int) -> tuple[int, int, float, float]:
    """Return a word's stamp, its class of count, and its slow and fast counts."""
    slow, fast = word >> _COUNT_BITS & _COUNT_MASK, word & _COUNT_MASK
    return word >> _STAMP_SHIFT, _CLASS_OF_CODE[slow], _COUNT_OF_CODE[slow], _COUNT_OF_CODE[fast]


@inline
def _write(history: _History, page: int, table: int, old: int, new: int) -> None:
    """Replace a page's word. Stamp 0 collects rubbish in the sums, which its decay of 0 hides."""
    history.words[page] = new
    history.counters[_READ_PAGES] += int(new != 0) - int(old != 0)
    for word, sign in (np.uint32(old), -1), (np.uint32(new), 1):
        stamp, kind, slow, fast = _unpack(word)
        history.sums[stamp, table % _GROUPS, kind, _SLOW] += sign * slow
        history.sums[stamp, table % _GROUPS, kind, _FAST] += sign * fast


@borrowing
def _add(
    history: _History,
    words: Words,
    pages: Ints,
    tables: Ints,
    counts: Floats,
    sampled: float,
    kept: Floats,
) -> None:
    """Multiply all counts by `kept`, and add `counts` to the first `pages` and to their `words`."""
    age_ids, decay, counters = history.age_ids, history.decay, history.counters
    now = counters[_NEWEST] + 1
    for which in range(3):
        history.totals[which] = history.totals[which] * kept[which] + sampled
    for stamp in range(1, now):
        age_ids[stamp] += sampled
        for which in range(2):
            left = decay[stamp, which] * kept[which]
            decay[stamp, which] = left if left > 1e-60 else 0  # denormal numbers are slow
    age_ids[now], decay[now, _SLOW], decay[now, _FAST] = 0, 1, 1
    counters[_NEWEST], counters[_EPOCHS] = now, counters[_EPOCHS] + 1
    # Rounding to the nearest would lose every read that is a small part of its page's count. This
    # rounds up as often as it should, and treats equal pages alike.
    rounding = int(counters[_EPOCHS] * _GOLDEN_RATIO % 1 * (1 << _DROPPED_BITS))
    for index in range(len(counts)):
        later = pages[min(index + _PAGES_AHEAD, len(pages) - 1)]  # most writes miss the cache
        prefetch(np.int64(history.words.ctypes.data) + 4 * later)
        old = words[index]
        stamp, _, slow, fast = _unpack(old)
        slow_code = _encode(slow * decay[stamp, _SLOW] + counts[index], rounding)
        fast_code = _encode(fast * decay[stamp, _FAST] + counts[index], rounding)
        words[index] = now << _STAMP_SHIFT | slow_code << _COUNT_BITS | fast_code
        _write(history, pages[index], tables[index], old, words[index])


@borrowing
def _forget(history: _History, pages: Ints, tables: Ints) -> None:
    for index, page in enumerate(pages):
        _write(history, page, tables[index], history.words[page], np.uint32(0))


@borrowing
def _merge_stamps(history: _History, renamed: Words) -> None:
    """If all stamps are used, give each run of about one age the age and decay of its oldest."""
    words, age_ids, decay, sums, _, counters = history
    if counters[_NEWEST] < _STAMPS - 1:
        return
    kept, least_age = 0, np.inf
    step = ((age_ids[1] + 1) / (age_ids[_STAMPS - 2] + 1) + 1) ** (1 / (_KEPT_STAMPS - 2))
    for stamp in range(1, _STAMPS):
        if age_ids[stamp] + 1 < least_age:
            kept, least_age = kept + 1, (age_ids[stamp] + 1) / step
            age_ids[kept] = age_ids[stamp]
            decay[kept, _SLOW], decay[kept, _FAST] = decay[stamp, _SLOW], decay[stamp, _FAST]
        renamed[stamp] = kept << _STAMP_SHIFT
        for group in range(sums.shape[1]):
            for kind in range(_COUNT_CLASSES):
                for which in range(2):
                    amount, sums[stamp, group, kind, which] = sums[stamp, group, kind, which], 0
                    sums[kept, group, kind, which] += amount
    for page in range(len(words)):
        words[page] = renamed[words[page] >> _STAMP_SHIFT] | words[page] & (1 << _STAMP_SHIFT) - 1
    counters[_NEWEST] = kept


@borrowing
def _predict(
    model: _Fit,
    words: Words,
    tables: Ints,
    total: float,
    slow_say: float,
    fast_say: float,
    is_rounded: bool,
    scores: NDArray[np.float32],
) -> None:
    ages, shares, weights, corrections, _, _ = model
    for index in range(len(words)):
        stamp, kind, slow, fast = _unpack(words[index])
        age, slow, fast = ages[stamp], slow * shares[stamp, _SLOW], fast * shares[stamp, _FAST]
        share = slow * weights[age, _SLOW] + fast * weights[age, _FAST]
        share *= corrections[tables[index] % _GROUPS, age, kind] * (1 - slow_say - fast_say)
        score = total * (share + slow * slow_say + fast * fast_say)
        scores[index] = _COUNT_OF_CODE[_encode(score, _NEAREST)] if is_rounded and score else score


@borrowing
def _expect(model: _Fit, sums: Floats, sampled: float) -> None:
    """Add up what the model expected of all pages in an epoch of so many sampled ids."""
    ages, shares, weights, _, by_weight, by_class = model
    for stamp in range(1, len(sums)):
        age = ages[stamp]
        for group in range(sums.shape[1] if shares[stamp, _SLOW] else 0):
            for kind in range(_COUNT_CLASSES):
                held = sums[stamp, group, kind, _SLOW] * sampled
                if held > 0:
                    slow = held * shares[stamp, _SLOW]
                    fast = abs(sums[stamp, group, kind, _FAST]) * sampled * shares[stamp, _FAST]
                    by_weight[age, _SLOW, _EXPECTED] += slow
                    by_weight[age, _FAST, _EXPECTED] += fast
                    expected = slow * weights[age, _SLOW] + fast * weights[age, _FAST]
                    by_class[group, age, kind, _EXPECTED] += expected
                    by_class[group, age, kind, _HELD] += held


@borrowing
def _credit(model: _Fit, words: Words, tables: Ints, counts: Floats) -> float:
    """Add up the reads that pages really got. Return those of pages with no history."""
    ages, shares, weights, _, by_weight, by_class = model
    novel = 0.0
    for index, count in enumerate(counts):
        stamp, kind, slow, fast = _unpack(words[index])
        age = ages[stamp]
        slow *= shares[stamp, _SLOW] * weights[age, _SLOW]
        fast *= shares[stamp, _FAST] * weights[age, _FAST]
        if slow + fast > 0:
            credit = count / (slow + fast)
            by_weight[age, _SLOW, _READS] += credit * slow
            by_weight[age, _FAST, _READS] += credit * fast
            by_class[tables[index] % _GROUPS, age, kind, _READS] += count
        else:
            novel += count
    return novel


@borrowing
def _look_ahead(corrections: Floats, by_class: Floats) -> None:
    """Raise each correction to the best mean rate of reads from its age up to any later one."""
    for group in range(len(corrections)):
        for kind in range(_COUNT_CLASSES):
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
