"""Decayed counts of sampled ids, in four bytes a page."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.jit import jit
from tierstore._engine.protocol import Epoch, Layout
from tierstore.policies._parts.exchanges import find_table
from tierstore.policies._parts.placing import chunks, given_heat
from tierstore.policies._parts.ranking import Ranking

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
        self._weight = 1.0
        self._table_totals = np.zeros(len(layout.table_names))  # weighted, like the scores
        self._half_life_ids = half_life_per_page * _fast_pages(layout)
        self._inherited = layout.heat is not None
        scores = np.full(layout.page_count, 0, np.float32)  # page faults now, not in an epoch
        if layout.heat is not None:
            for table, pages in chunks(layout):
                heat = given_heat(layout, pages)
                scores[pages] = heat / layout.page_bytes[table]
                self._table_totals[table] += heat.sum()
        self.ranking = Ranking(layout, placement, scores)
        self._layout = self.ranking.layout
        self._add(np.zeros(0, np.int64), np.zeros(0))

    @property
    def one_count(self) -> NDArray[np.float64]:
        """For each table, the score of a page that was sampled once, just now."""
        return self._weight / self._layout.page_bytes

    @property
    def total_count(self) -> float:
        """The decayed count of all pages."""
        return float(self._table_totals.sum() / self._weight)

    @property
    def share_per_score(self) -> NDArray[np.float64]:
        """For each table, the share of all bytes read that a score of 1 stands for."""
        total = float(self._table_totals @ self._layout.row_bytes)
        return self._layout.page_bytes / (total or np.inf) * self._layout.row_bytes

    def observe(self, epoch: Epoch, least_halvings: float = 0.0) -> NDArray[np.int64]:
        """Decay the counts, add the epoch's, and return its pages."""
        pages, counts = np.array(epoch.pages, np.int64), np.array(epoch.counts, np.float64)
        if (sampled := counts.sum()) > 0:
            if self._inherited:
                # Heat from a long profile would otherwise outweigh the present for a long time.
                self._inherited = False
                self._weight *= max(1.0, self.total_count / (2 * max(self._half_life_ids, sampled)))
            halvings = max(sampled / self._half_life_ids, least_halvings)
            self._weight *= 2 ** min(halvings, _MOST_HALVINGS_PER_EPOCH)
            if self._weight > _GREATEST_WEIGHT:
                self.ranking.rescale(1 / _GREATEST_WEIGHT)
                self._table_totals /= _GREATEST_WEIGHT
                self._weight /= _GREATEST_WEIGHT
            self._add(pages, counts)
        return pages

    def counts(self) -> NDArray[np.float32]:
        """Return each page's decayed count."""
        counts, one_count = np.empty_like(self.ranking.scores), self.one_count
        for table, pages in chunks(self._layout):
            counts[pages] = self.ranking.scores[pages] / one_count[table]
        return counts

    def _add(self, pages: NDArray[np.int64], counts: NDArray[np.float64]) -> None:
        # The compiled loops check no bounds, and an Epoch may have been built by hand.
        if len(pages) != len(counts) or (pages.view(np.uint64) >= self._layout.page_count).any():
            raise InvalidValueError("an epoch needs one count for each page, and pages that exist")
        self._table_totals += self._weight * _add_scores(
            self.ranking.scores, pages, counts, self._layout.page_offsets, self.one_count
        )


@jit
def _add_scores(
    scores: NDArray[np.float32],
    pages: NDArray[np.int64],
    counts: NDArray[np.float64],
    page_offsets: NDArray[np.int64],
    one_count: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the sum of the counts in each table."""
    totals, table = np.zeros(len(one_count)), 0
    for index, page in enumerate(pages):
        if not page_offsets[table] <= page < page_offsets[table + 1]:
            table = find_table(page_offsets, page)
        scores[page] += counts[index] * one_count[table]
        totals[table] += counts[index]
    return totals


def _fast_pages(layout: Layout) -> float:
    """Return about how many pages the fastest tier with any room holds, and at least 1."""
    total_bytes = int(np.diff(layout.page_offsets) @ layout.page_bytes)
    room_bytes = next((int(c) for c in layout.capacity_bytes if c), 0)
    return max(1.0, layout.page_count * min(room_bytes, total_bytes) / max(total_bytes, 1))
