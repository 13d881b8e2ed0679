"""``frequency``: the hottest bytes go to the fastest tier."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_float
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import chunks, fast_pages, given_heat, hottest_first
from tierstore.policies._parts.shortlist import Shortlist, checked_pages

# Old counts never shrink: new ones are given ever more weight. Only when the weight nears the
# range of a float32 are all pages scaled down, which is at most once in 30 epochs.
_GREATEST_WEIGHT = 2.0**60

# However many ids an epoch brings, those before it keep a say: noise then moves fewer pages.
_MOST_HALVINGS_PER_EPOCH = 2.0


class Frequency:
    """Keeps the pages with the highest decayed count for each byte in the fastest tiers.

    Parameters
    ----------
    half_life
        The sampled ids after which a count has halved, for each page that the first tier holds.
    margin
        The sampled ids by which a page must lead another to displace it.
    """

    def __init__(self, *, half_life: float = 32.0, margin: float = 1.0) -> None:
        self._half_life = check_float("half_life", half_life, 1e-3, 1e12)
        self._margin = check_float("margin", margin, 0, 1e12)

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        self._counts = np.full(layout.page_count, 0, np.float32)  # page faults now, not in an epoch
        if layout.heat is not None:
            for _, pages in chunks(layout):
                self._counts[pages] = given_heat(layout, pages)
        self._layout, self.state_bytes = replace(layout, heat=None), self._counts.nbytes
        self._weight, self._inherited = 1.0, float(self._counts.sum(dtype=np.float64))
        self._half_life_ids = self._half_life * fast_pages(layout)
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read that have earned it."""
        listed = Shortlist(self._layout, epoch)
        if (sampled := float(listed.counts.sum())) > 0:
            self._decay(sampled)
        counts, read = self._counts.take(listed.pages), slice(len(listed.read))
        counts[read] += listed.counts * self._weight
        self._counts[listed.pages[read]] = counts[read]
        listed.score_counts(counts / self._weight)
        # A lead of exactly the margin must clear it, whichever way float32 rounded the count.
        listed.promote_leaders(listed.read, self._margin * (1 - 1e-6))
        return listed.moves()

    def heat(self) -> NDArray[np.float32]:
        """Return each page's decayed count of sampled ids."""
        return self._counts / self._weight

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        self._counts[checked_pages(self._layout, pages)] = 0

    def _decay(self, sampled: float) -> None:
        # Heat from a long profile would otherwise outweigh the present for a long time.
        weight = self._weight * max(1.0, self._inherited / (2 * max(self._half_life_ids, sampled)))
        weight *= 2 ** min(sampled / self._half_life_ids, _MOST_HALVINGS_PER_EPOCH)
        if weight > _GREATEST_WEIGHT:
            self._counts *= 1 / weight
            weight = 1.0
        self._weight, self._inherited = weight, 0.0
