"""What ``learned`` remembers of a page, in four bytes: two decayed counts and its last read.

From the top, a page's word holds an 8-bit *stamp*, and its slow and its fast count as 12-bit
floats. The stamp names the epoch of its last read, and the counts are as they stood then. Tables by
stamp say how long ago that was and how far counts have decayed since, so an epoch writes only the
words of the pages that it read. The word of a page that was never read is 0.

Each change is one compiled call, so an exception cannot leave it half made.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import inline
from tierstore._base.raw import prefetch
from tierstore._engine.protocol import Layout
from tierstore.policies._parts.placing import chunks, given_heat, greatest_heat
from tierstore.policies._parts.shortlist import borrowing

Floats = NDArray[np.float64]

SLOW, FAST, UNIT = 0, 1, 2
"""The two counts, and a third rate of decay that is kept only for the total."""
COUNT_CLASSES = 32
"""Half-octaves of the slow count, from 1 up."""

_STAMPS, _STAMP_SHIFT = 256, 24
_COUNT_BITS, _COUNT_MASK = 12, 0xFFF

# A count keeps 6 bits of a float32's exponent and 6 of its fraction: 2^-24 to 2^40, within 1.6%.
_DROPPED_BITS, _LEAST_EXPONENT, _GREATEST_EXPONENT = 17, -24, 39
_CODE_OFFSET, _CODE_OF_ONE = (127 + _LEAST_EXPONENT) << 6, -_LEAST_EXPONENT << 6
_NEAREST = 1 << (_DROPPED_BITS - 1)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

# When the stamps run out, ages are rounded to this many steps on a log scale, in one pass over all
# pages. That frees the other stamps.
_KEPT_STAMPS = 96
_NEWEST, _EPOCHS = 0, 1

# Tables take turns in this many groups, each of which is learnt about on its own.
_MOST_GROUPS = 16
_PAGES_AHEAD = 16


class History(NamedTuple):
    """The pages' words, and what is needed to read them."""

    words: NDArray[np.uint32]
    page_offsets: NDArray[np.int64]
    age_ids: Floats
    """For each stamp, the sampled ids since."""
    decay: Floats
    """``[stamps, 2]``: what is left of a slow and of a fast count."""
    sums: Floats
    """``[stamps, groups, count classes, 2]``: the counts in all such words."""
    totals: Floats
    """The decayed count of all pages, at each of the three rates."""
    clock: NDArray[np.int64]
    """The newest stamp, and the epochs so far."""
    read_pages: NDArray[np.int64]
    """Its one entry is the number of words that are not 0."""


def new_history(layout: Layout) -> History:
    """Return a history in which both counts of each page are its `Layout.heat`, or none."""
    groups = min(max(len(layout.table_names), 1), _MOST_GROUPS)
    history = History(
        words=np.full(layout.page_count, 0, np.uint32),  # page faults now, not in an epoch
        page_offsets=layout.page_offsets,
        age_ids=np.zeros(_STAMPS),
        decay=np.zeros((_STAMPS, 2)),
        sums=np.zeros((_STAMPS, groups, COUNT_CLASSES, 2)),
        totals=np.zeros(3),
        clock=np.zeros(2, np.int64),
        read_pages=np.zeros(1, np.int64),
    )
    if layout.heat is not None:
        scale = 2.0 ** max(0, math.frexp(greatest_heat(layout))[1] - _GREATEST_EXPONENT)
        history.clock[_NEWEST], history.decay[1] = 1, scale
        for table, pages in chunks(layout):
            _inherit(history, pages.start, table % groups, given_heat(layout, pages), scale)
        history.totals[:] = history.sums[..., SLOW].sum() * scale
    _merge_stamps(history, np.zeros(_STAMPS, np.uint32))  # only compiles
    return history


def add_epoch(history: History, pages: NDArray[np.int64], counts: Floats, kept: Floats) -> None:
    """Multiply all counts by the three factors `kept`, and add those of ascending `pages`."""
    if history.clock[_NEWEST] == _STAMPS - 1:
        _merge_stamps(history, np.zeros(_STAMPS, np.uint32))
    _add(history, pages, counts, float(counts.sum()), kept)


@inline
def unpack(word: int) -> tuple[int, int, float, float]:
    """Return a word's stamp, its class of count, and its slow and fast counts."""
    slow, fast = word >> _COUNT_BITS & _COUNT_MASK, word & _COUNT_MASK
    # The 4 keeps whole counts that have hardly decayed off the borders between classes.
    kind = min(max(slow + 4 - _CODE_OF_ONE >> 5, 0), COUNT_CLASSES - 1)
    return np.uint64(word >> _STAMP_SHIFT), np.uint64(kind), _decode(slow), _decode(fast)  # type: ignore[return-value]


@inline
def word_of(words: NDArray[np.uint32], pages: NDArray[np.int64], index: int) -> int:
    """Return the word of ``pages[index]``, and prefetch a later one: most miss the cache."""
    later = np.uint64(min(np.int64(index) + _PAGES_AHEAD, np.int64(len(pages) - 1)))
    prefetch(np.int64(words.ctypes.data) + 4 * pages[later])
    return np.int64(words[np.uint64(pages[np.uint64(index)])])  # type: ignore[return-value]


@inline
def rounded(count: float) -> float:
    """Return the nearest count that a word can hold."""
    return _decode(_encode(count, _NEAREST))


@borrowing
def _add(
    history: History, pages: NDArray[np.int64], counts: Floats, sampled: float, kept: Floats
) -> None:
    words, offsets, age_ids, decay, sums, totals, clock, _ = history
    if sampled == 0:
        return
    now = clock[_NEWEST] + 1
    for which in range(3):
        totals[which] = totals[which] * kept[which] + sampled
    for stamp in range(1, now):
        age_ids[stamp] += sampled
        for which in range(2):
            left = decay[stamp, which] * kept[which]
            decay[stamp, which] = left if left > 1e-60 else 0  # denormal numbers are slow
    age_ids[now], decay[now, SLOW], decay[now, FAST] = 0, 1, 1
    clock[_NEWEST], clock[_EPOCHS] = now, clock[_EPOCHS] + 1
    # Rounding to the nearest would lose every read that is a small part of its page's count. This
    # rounds up as often as it should, and treats equal pages alike.
    rounding = int(clock[_EPOCHS] * _GOLDEN_RATIO % 1 * (1 << _DROPPED_BITS))
    table = group = 0
    for index, page in enumerate(pages):
        while page >= offsets[table + 1]:
            table, group = table + 1, (table + 1) % sums.shape[1]
        old = word_of(words, pages, index)
        stamp, _, slow, fast = unpack(old)
        slow_code = _encode(slow * decay[stamp, SLOW] + counts[index], rounding)
        fast_code = _encode(fast * decay[stamp, FAST] + counts[index], rounding)
        new = now << _STAMP_SHIFT | slow_code << _COUNT_BITS | fast_code
        words[page] = new
        _count(history, group, old, -1)
        _count(history, group, new, 1)


@borrowing
def forget(history: History, pages: NDArray[np.int64], tables: NDArray[np.intp]) -> None:
    """Make `pages`, which are in `tables`, as if never read."""
    words, sums = history.words, history.sums
    for index, page in enumerate(pages):
        _count(history, tables[index] % sums.shape[1], np.int64(words[page]), -1)
        words[page] = 0


@inline
def _count(history: History, group: int, word: int, sign: int) -> None:
    # Stamp 0 collects rubbish, which its decay of 0 hides.
    stamp, kind, slow, fast = unpack(word)
    history.sums[stamp, np.uint64(group), kind, SLOW] += sign * slow
    history.sums[stamp, np.uint64(group), kind, FAST] += sign * fast
    history.read_pages[0] += sign * (word != 0)


@inline
def _decode(code: int) -> float:
    return np.uint32(code + _CODE_OFFSET << _DROPPED_BITS).view(np.float32)  # type: ignore[return-value]


@inline
def _encode(count: float, rounding: int) -> int:
    bits = np.int64(np.float32(count).view(np.uint32))
    return min(max((bits + rounding >> _DROPPED_BITS) - _CODE_OFFSET, 0), _COUNT_MASK)  # type: ignore[return-value]


@borrowing
def _inherit(
    history: History, first_page: int, group: int, heat: NDArray[np.float32], scale: float
) -> None:
    """Set the words of consecutive pages, and use `heat` up. No loop branches on a page's heat."""
    words, warm = history.words[first_page:], 0
    for index in range(len(heat)):
        code = _encode(heat[index] * np.float32(1 / scale), _NEAREST)
        words[index] = (1 << _STAMP_SHIFT | code << _COUNT_BITS | code) * (heat[index] > 0)
    kept = heat.view(np.uint32)
    for index in range(len(heat)):
        kept[np.uint64(warm)] = words[index]
        warm += words[index] != 0
    for word in kept[:warm]:
        _count(history, group, np.int64(word), 1)


@borrowing
def _merge_stamps(history: History, renamed: NDArray[np.uint32]) -> None:
    """If all stamps are used, give each run of about one age the age and decay of its oldest."""
    words, _, age_ids, decay, sums, _, clock, _ = history
    if clock[_NEWEST] < _STAMPS - 1:
        return
    kept, least_age = 0, np.inf
    step = ((age_ids[1] + 1) / (age_ids[_STAMPS - 2] + 1) + 1) ** (1 / (_KEPT_STAMPS - 2))
    for stamp in range(1, _STAMPS):
        if age_ids[stamp] + 1 < least_age:
            kept, least_age = kept + 1, (age_ids[stamp] + 1) / step
            age_ids[kept] = age_ids[stamp]
            decay[kept, SLOW], decay[kept, FAST] = decay[stamp, SLOW], decay[stamp, FAST]
        renamed[stamp] = kept << _STAMP_SHIFT
        for group in range(sums.shape[1]):
            for kind in range(COUNT_CLASSES):
                for which in range(2):
                    amount, sums[stamp, group, kind, which] = sums[stamp, group, kind, which], 0
                    sums[kept, group, kind, which] += amount
    for page in range(len(words)):
        words[page] = renamed[words[page] >> _STAMP_SHIFT] | words[page] & (1 << _STAMP_SHIFT) - 1
    clock[_NEWEST] = kept
