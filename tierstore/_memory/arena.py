"""One tier's slabs: which are committed, which are empty, and which are worth emptying."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import ceil_div, format_size
from tierstore._memory.backing import Backing
from tierstore._memory.frames import NONE, Frames


class Arena:
    """A run of slabs on one backing."""

    def __init__(
        self, tier: int, backing: Backing, frames: Frames, base: int, slabs: range
    ) -> None:
        self.tier, self.backing, self.slabs = tier, backing, slabs
        self.group_count = int(frames.table_group[tier].max()) + 1
        self._frames, self._base = frames, base
        self._committed = np.zeros(len(slabs), np.bool_)
        # Views of this arena's part of the allocator's arrays.
        self._classes = frames.slab_class[slabs.start : slabs.stop]
        self._groups = frames.slab_group[slabs.start : slabs.stop]
        self._used = frames.slab_used[slabs.start : slabs.stop]
        frames.slab_tier[slabs.start : slabs.stop] = tier

    @property
    def committed_slabs(self) -> int:
        """The number of slabs that may hold memory."""
        return int(np.count_nonzero(self._committed))

    def committed(self) -> NDArray[np.int64]:
        """Return the slabs that may hold memory."""
        return np.flatnonzero(self._committed) + self.slabs.start

    def grow_to(self, slabs: int) -> None:
        """Have at least so many slabs committed, or raise ``CapacityError``."""
        if (missing := slabs - self.committed_slabs) <= 0:
            return
        if slabs > len(self.slabs):
            raise CapacityError(
                f"tier {self.tier} has addresses for only "
                f"{format_size(len(self.slabs) * self._frames.slab_bytes)}: a reload makes new ones"
            )
        try:
            for run, address, size_bytes in self._runs(np.flatnonzero(~self._committed)[:missing]):
                self.backing.commit(address, size_bytes)
                self._committed[run] = True
        finally:
            self._relink_empty()

    def shrink_to(self, slabs: int) -> None:
        """Release empty slabs while more than so many are committed."""
        if (excess := self.committed_slabs - slabs) <= 0:
            return
        for run, address, size_bytes in self._runs(self._empty()[-excess:]):
            self.backing.release(address, size_bytes)
            self._committed[run] = False
        self._relink_empty()

    def close_sparse_slabs(self) -> NDArray[np.int64]:
        """Stop allocating from the slabs that the rest have room to absorb, and return them."""
        frames, closed = self._frames, [np.zeros(0, np.int64)]
        groups = np.where(self._classes == NONE, NONE, self._groups)
        for group in np.unique(groups[groups != NONE]):
            slabs = np.flatnonzero(groups == group)
            slab_frames = frames.class_frames[self._classes[slabs[0]]]
            slabs = slabs[np.argsort(-self._used[slabs], kind="stable")]
            kept = slabs[: ceil_div(int(self._used[slabs].sum()), int(slab_frames))]
            # None of the others is full, so freeing their frames will not reopen them.
            closed.append(slabs[len(kept) :] + self.slabs.start)
            frames.open_slabs[self.tier, group] = self._link(kept[self._used[kept] < slab_frames])
        return np.concatenate(closed)

    def reopen(self) -> None:
        """After compacting, however far that got: list every slab that is empty or has room."""
        frames = self._frames
        self._classes[self._used == 0] = NONE
        has_room = (self._classes != NONE) & (self._used < frames.class_frames[self._classes])
        slabs = np.flatnonzero(has_room)
        for group in range(self.group_count):
            own = slabs[self._groups[slabs] == group]
            frames.open_slabs[self.tier, group] = self._link(own)
        self._relink_empty()

    def _empty(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._committed & (self._classes == NONE))

    def _relink_empty(self) -> None:
        self._frames.empty_slabs[self.tier] = self._link(self._empty())

    def _link(self, own_slabs: NDArray[np.intp]) -> int:
        chain = np.append(own_slabs + self.slabs.start, NONE)
        self._frames.slab_next[chain[:-1]] = chain[1:]
        return int(chain[0])

    def _runs(self, own_slabs: NDArray[np.intp]) -> Iterator[tuple[NDArray[np.intp], int, int]]:
        """Yield runs of adjacent slabs, each with its address and size."""
        slab_bytes = self._frames.slab_bytes
        for run in np.split(own_slabs, np.flatnonzero(np.diff(own_slabs) != 1) + 1):
            if len(run):
                first = self.slabs.start + int(run[0])
                yield run, self._base + first * slab_bytes, len(run) * slab_bytes
