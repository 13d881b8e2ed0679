"""``oracle``: foreknowledge of the next epoch, for replays."""

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.ranking import Ranking, checked_pages


class Oracle:
    """Puts the bytes that the next epoch will read most in the fastest tiers.

    It bounds the share of lookups that DRAM can serve. It does not bound throughput, because it
    ignores bandwidth and the cost of its own moves.
    """

    needs_foresight = True

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        self._ranking = Ranking(layout, placement, np.zeros(layout.page_count, np.float32))
        self.state_bytes = self._ranking.size_bytes
        self._foreseen = np.zeros(0, np.int64)
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages about to be read. With no next epoch, move nothing."""
        if epoch.next_pages is None or epoch.next_counts is None:
            return Moves()
        ranking, layout = self._ranking, self._ranking.layout
        ranking.clear(self._foreseen)
        pages = self._foreseen = checked_pages(layout, epoch.next_pages)
        ranking.scores[pages] = epoch.next_counts / layout.page_bytes[layout.table_of(pages)]
        return ranking.promote(epoch, pages)
