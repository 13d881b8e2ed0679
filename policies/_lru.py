"""``lru``: recency, by epoch."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import chunks, given_heat, greatest_heat, hottest_first
from tierstore.policies._parts.shortlist import WIDE_SAMPLE, Shortlist, checked_pages


class Lru:
    """Promotes every page that an epoch read, in place of those that were read longest ago."""

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        self._read_at = np.zeros(layout.page_count, np.float32)
        if layout.heat is not None:  # only its order counts, so it is scaled to lie below any read
            scale = 2.0 ** math.frexp(greatest_heat(layout))[1]
            for table, run in chunks(layout):
                self._read_at[run] = given_heat(layout, run) / layout.page_bytes[table] / scale
        self._layout, self.state_bytes = replace(layout, heat=None), self._read_at.nbytes
        self._random, self._now = np.random.default_rng(layout.seed), np.float32(1)
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Promote the pages just read."""
        listed = Shortlist(self._layout, epoch, sample_per_read=WIDE_SAMPLE)
        # Adding 1 would stall after 2^24 epochs; there are 2^30 floats above 1.
        self._now = np.nextafter(self._now, np.float32(np.inf))
        self._read_at[listed.pages[listed.read]] = self._now
        listed.scores = self._read_at.take(listed.pages)
        # An epoch does not say in what order its pages were read, so none is favoured.
        listed.promote(self._random.permutation(listed.read))
        return listed.moves()

    def heat(self) -> NDArray[np.float32]:
        """Return numbers that rank the pages, for each byte, by when they were last read."""
        heat = self._read_at.copy()
        for table, run in chunks(self._layout):
            heat[run] *= self._layout.page_bytes[table]
        return heat

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        self._read_at[checked_pages(self._layout, pages)] = 0
