"""``oracle``: foreknowledge of the next epoch, for replays."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.shortlist import (
    WIDE_SAMPLE,
    Shortlist,
    checked_reads,
    compile_shortlist,
)


class Oracle:
    """Puts the bytes that the next epoch will read most in the fastest tiers.

    It bounds the share of lookups that DRAM can serve. It does not bound throughput, because it
    ignores bandwidth and the cost of its own moves.
    """

    needs_foresight = True

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        self._layout = replace(layout, heat=None)
        compile_shortlist()
        return hottest_first(layout)

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages about to be read. With no next epoch, move nothing."""
        if epoch.next_pages is None or epoch.next_counts is None:
            return Moves()
        coming = replace(epoch, pages=epoch.next_pages, counts=epoch.next_counts)
        pages, counts = checked_reads(self._layout, coming)
        listed = Shortlist(self._layout, epoch, pages, sample_per_read=WIDE_SAMPLE)
        listed.scores[listed.read] = counts / self._layout.page_bytes[listed.tables[listed.read]]
        listed.promote(listed.hottest_first(listed.read))
        return listed.moves()
