"""``frequency``: the hottest bytes go to the fastest tier."""

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_float
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.exchanges import Terms
from tierstore.policies._parts.heat import Heat
from tierstore.policies._parts.placing import hottest_first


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
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read that have earned it."""
        pages = self._heat.observe(epoch)
        plan = self._heat.ranking.plan(epoch, self._terms(self._margin))
        plan.promote(pages)
        return plan.finish()

    def heat(self) -> NDArray[np.float32]:
        """Return each page's decayed count of sampled ids."""
        return self._heat.counts()

    def _terms(self, margin: float | NDArray[np.float64]) -> Terms:
        one_count = self._heat.one_count
        # A lead of exactly the margin must clear it, whichever way float32 rounded the score.
        return Terms(margin * one_count * (1 - 1e-6), one_count, self._heat.share_per_score)
