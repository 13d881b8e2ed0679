"""``static``: place once, never move."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import hottest_first


class Static:
    """A fixed placement: hottest bytes first by `Layout.heat`, or else in page order."""

    _heat: NDArray[Any] | None = None

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page."""
        self._heat = layout.heat
        return hottest_first(layout)

    def step(self, epoch: Epoch) -> Moves:
        """Move nothing."""
        return Moves()

    def heat(self) -> NDArray[Any] | None:
        """Return the heat that it was given, so that a save reopens with the same placement."""
        return self._heat
