"""``lru``: recency, by epoch."""

import math

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import chunks, given_heat, greatest_heat, hottest_first
from tierstore.policies._parts.ranking import Ranking, checked_pages


class Lru:
    """Promotes every page that an epoch read, in place of those that were read longest ago."""

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        scores = np.zeros(layout.page_count, np.float32)
        if layout.heat is not None:  # only its order counts, so it is scaled to lie below any read
            greatest = greatest_heat(layout)
            for table, run in chunks(layout):
                for_each_byte = given_heat(layout, run) / layout.page_bytes[table]
                scores[run] = for_each_byte / 2.0 ** math.frexp(greatest)[1]
        self._ranking = Ranking(layout, placement, scores)
        self.state_bytes = self._ranking.size_bytes
        self._random = np.random.default_rng(layout.seed)
        self._now = np.float32(1)
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read."""
        # Adding 1 would stall after 2^24 epochs; there are 2^30 floats above 1.
        self._now = np.nextafter(self._now, np.float32(np.inf))
        # An epoch does not say in what order its pages were read, so none is favoured.
        pages = self._random.permutation(checked_pages(self._ranking.layout, epoch.pages))
        self._ranking.scores[pages] = self._now
        return self._ranking.promote(epoch, pages, ordered=True)

    def heat(self) -> NDArray[np.float32]:
        """Return numbers that rank the pages, for each byte, by when they were last read."""
        layout, heat = self._ranking.layout, self._ranking.scores.copy()
        for table, run in chunks(layout):
            heat[run] *= layout.page_bytes[table]
        return heat

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        self._ranking.clear(checked_pages(self._ranking.layout, pages))
