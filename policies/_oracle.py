"""``oracle``: foreknowledge of the next epoch, for replays."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.shortlist import WIDE_SAMPLE, Shortlist


class Oracle:
    """Puts the bytes that the next epoch will read most in the fastest tiers.

    It bounds the share of lookups that DRAM can serve. It does not bound throughput, because it
    ignores bandwidth and the cost of its own moves.
    """

    needs_foresight = True

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        self._layout = replace(layout, heat=None)
        return hottest_first(layout)

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages about to be read. With no next epoch, move nothing."""
        if epoch.next_pages is None or epoch.next_counts is None:
            return Moves()
        coming = replace(epoch, pages=epoch.next_pages, counts=epoch.next_counts)
        listed = Shortlist(self._layout, coming, sample_per_read=WIDE_SAMPLE)
        listed.scores[listed.read] = listed.counts
        listed.score_counts(listed.scores)
        listed.promote(listed.hottest_first(listed.read))
        return listed.moves()
