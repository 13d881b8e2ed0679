"""Frames that no page points to any more, and that a reader may still be using."""

import time

import numpy as np

from tierstore._memory.copying import Retired, free_retired
from tierstore._memory.frames import Frames
from tierstore._memory.slots import Slots

# A lookup in another process has usually ended by then. If not, the writer goes on without it.
_PATIENCE_SECONDS = 0.05


class Limbo:
    """Holds retired frames until the readers that began before have left, and then frees them."""

    def __init__(self, frames: Frames, slots: Slots) -> None:
        self._frames, self._slots = frames, slots
        self._retired = Retired(np.empty((0, 2), np.int64), np.zeros(1, np.int64))
        self._mark, self._covered, self._marked_at = 0, 0, 0.0

    def __len__(self) -> int:
        return int(self._retired.length[0])

    def with_room(self, count: int) -> Retired:
        """Return the list, which so many more frames can be added to."""
        if (needed := len(self) + count) > len(self._retired.frames):
            frames = np.empty((needed + len(self), 2), np.int64)
            frames[: len(self)] = self._retired.frames[: len(self)]
            self._retired = Retired(frames, self._retired.length)
        return self._retired

    def reclaim(self, patience_seconds: float = _PATIENCE_SECONDS) -> bool:
        """Free what can be freed, and return whether that was all.

        The patience counts from when the oldest frame began to wait, so a process that is stopped
        in a lookup is waited for once.
        """
        while len(self):
            if not self._covered:
                self._mark, self._marked_at = self._slots.grace(), time.monotonic()
                self._covered = len(self)
            seconds = self._marked_at + patience_seconds - time.monotonic()
            if not self._slots.wait(self._mark, seconds):
                return False
            covered, self._covered = self._covered, 0
            free_retired(self._frames, self._retired, covered)
        return True
