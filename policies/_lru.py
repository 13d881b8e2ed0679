"""``lru``: recency, by epoch."""

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.ranking import Ranking


class Lru:
    """Promotes every page that an epoch read, in place of those that were read longest ago."""

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        self._ranking = Ranking(layout, placement, np.zeros(layout.page_count, np.float32))
        self._random = np.random.default_rng(layout.seed)
        self._now = np.float32(1)
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read."""
        # Adding 1 would stall after 2^24 epochs; there are 2^30 floats above 1.
        self._now = np.nextafter(self._now, np.float32(np.inf))
        # An epoch does not say in what order its pages were read, so none is favoured.
        pages = self._random.permutation(np.array(epoch.pages, np.int64))
        self._ranking.scores[pages] = self._now
        plan = self._ranking.plan(epoch)
        plan.promote(pages, ordered=True)
        return plan.finish()
