"""``frequency``: the hottest bytes go to the fastest tier."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_float
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.exchanges import Terms
from tierstore.policies._parts.heat import Heat
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.ranking import checked_pages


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
        self._heat = Heat(layout, placement, self._half_life)
        self.state_bytes = self._heat.ranking.size_bytes
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read that have earned it."""
        pages = self._heat.observe(epoch)
        one_count = self._heat.one_count
        # A lead of exactly the margin must clear it, whichever way float32 rounded the score.
        terms = Terms(self._margin * one_count * (1 - 1e-6), one_count, np.zeros(len(one_count)))
        return self._heat.ranking.promote(epoch, pages, terms)

    def heat(self) -> NDArray[np.float32]:
        """Return each page's decayed count of sampled ids."""
        return self._heat.counts()

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        self._heat.ranking.clear(checked_pages(self._heat.ranking.layout, pages))
