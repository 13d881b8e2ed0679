"""``static``: place once, never move."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.shortlist import checked_pages


class Static:
    """A fixed placement: hottest bytes first by `Layout.heat`, or else in page order."""

    _heat: NDArray[Any] | None = None

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page."""
        self._layout, self._heat = layout, layout.heat
        self.state_bytes = getattr(layout.heat, "nbytes", 0)
        return hottest_first(layout)

    def step(self, epoch: Epoch) -> Moves:
        """Move nothing."""
        return Moves()

    def heat(self) -> NDArray[Any] | None:
        """Return the heat that it was given, so that a save reopens with the same placement."""
        return self._heat

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Set the heat of `pages` to 0."""
        if self._heat is not None:
            if self._heat is self._layout.heat:  # that array is the caller's
                self._heat, self._layout = np.array(self._heat), replace(self._layout, heat=None)
            self._heat[checked_pages(self._layout, pages)] = 0
