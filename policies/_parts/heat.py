"""Decayed counts of sampled ids, in four bytes a page."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._engine.protocol import Epoch, Layout
from tierstore.policies._parts.exchanges import find_table
from tierstore.policies._parts.placing import chunks, given_heat
from tierstore.policies._parts.ranking import Ranking, checked_reads

# Old counts never shrink: new ones are given ever more weight. Only when the weight nears the
# range of a float32 are all pages scaled down, which is at most once in 30 epochs.
_GREATEST_WEIGHT = 2.0**60

# However many ids an epoch brings, those before it keep a say: noise then moves fewer pages.
_MOST_HALVINGS_PER_EPOCH = 2.0


class Heat:
    """Ranks pages by their decayed count for each byte."""

    def __init__(
        self, layout: Layout, placement: NDArray[np.uint8], half_life_per_page: float
    ) -> None:
        self._weight = np.ones(1)  # an array, to change in one call with the scores
        self._half_life_ids = half_life_per_page * fast_pages(layout)
        self._inherited_count = 0.0
        scores = np.full(layout.page_count, 0, np.float32)  # page faults now, not in an epoch
        if layout.heat is not None:
            for table, pages in chunks(layout):
                heat = given_heat(layout, pages)
                scores[pages] = heat / layout.page_bytes[table]
                self._inherited_count += float(heat.sum(dtype=np.float64))
        self.ranking = Ranking(layout, placement, scores)
        self._layout = self.ranking.layout
        _add_scores(scores, np.zeros(0, np.int64), np.zeros(0), layout.page_offsets, self.one_count)
        _scale(scores[:0], self._weight, 1.0)  # both to compile

    @property
    def one_count(self) -> NDArray[np.float64]:
        """For each table, the score of a page that was sampled once, just now."""
        return self._weight / self._layout.page_bytes

    def observe(self, epoch: Epoch) -> NDArray[np.int64]:
        """Decay the counts, add the epoch's, and return its pages."""
        pages, counts = checked_reads(self._layout, epoch)
        if (sampled := counts.sum()) > 0:
            # Heat from a long profile would otherwise outweigh the present for a long time.
            inherited, self._inherited_count = self._inherited_count, 0.0
            self._weight *= max(1.0, inherited / (2 * max(self._half_life_ids, sampled)))
            self._weight *= 2 ** min(sampled / self._half_life_ids, _MOST_HALVINGS_PER_EPOCH)
            scores = self.ranking.scores
            if self._weight[0] > _GREATEST_WEIGHT:
                self.ranking.scale_bounds(1 / _GREATEST_WEIGHT)
                _scale(scores, self._weight, 1 / _GREATEST_WEIGHT)
            _add_scores(scores, pages, counts, self._layout.page_offsets, self.one_count)
        return pages

    def counts(self) -> NDArray[np.float32]:
        """Return each page's decayed count."""
        counts, one_count = np.empty_like(self.ranking.scores), self.one_count
        for table, pages in chunks(self._layout):
            counts[pages] = self.ranking.scores[pages] / one_count[table]
        return counts


def fast_pages(layout: Layout) -> float:
    """Return about how many pages the fastest tier with any room holds, and at least 1."""
    total_bytes = int(np.diff(layout.page_offsets) @ layout.page_bytes)
    room_bytes = next((int(c) for c in layout.capacity_bytes if c), 0)
    return max(1.0, layout.page_count * min(room_bytes, total_bytes) / max(total_bytes, 1))


@jit
def _add_scores(
    scores: NDArray[np.float32],
    pages: NDArray[np.int64],
    counts: NDArray[np.float64],
    page_offsets: NDArray[np.int64],
    one_count: NDArray[np.float64],
) -> None:
    table = 0
    for index, page in enumerate(pages):
        if not page_offsets[table] <= page < page_offsets[table + 1]:
            table = find_table(page_offsets, page)
        scores[page] += counts[index] * one_count[table]


@jit
def _scale(scores: NDArray[np.float32], weight: NDArray[np.float64], factor: float) -> None:
    for page in range(len(scores)):
        scores[page] *= np.float32(factor)
    weight[0] *= factor
