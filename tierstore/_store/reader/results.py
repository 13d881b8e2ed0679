"""Arrays for results. Large ones reuse the memory of results that the caller has dropped."""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, KIB, MIB

# The allocator takes blocks of this size fresh from the kernel, which must then clear them: for
# short bags that costs as much as pooling does.
LEAST_REUSED_BYTES = 128 * KIB
_MOST_BYTES = 64 * MIB
_KEPT_BLOCKS = 3


class Results:
    """Hands out uninitialised arrays, each its holder's alone."""

    def __init__(self, model_bytes: int | None) -> None:
        """With `model_bytes`, keep only blocks that are small beside the model."""
        self._most_bytes = min(_MOST_BYTES, model_bytes // 512) if model_bytes else _MOST_BYTES
        # The last blocks, each with a weak reference to its result. A callback would be simpler,
        # but Python drops a Ctrl-C that comes during one.
        self._blocks: collections.deque[tuple[weakref.ref[NDArray[Any]], memoryview]]
        self._blocks = collections.deque(maxlen=_KEPT_BLOCKS)

    def new(self, shape: tuple[int, ...], element: np.dtype[Any]) -> NDArray[Any]:
        """Do as ``np.empty``."""
        size_bytes = (count := math.prod(shape)) * element.itemsize
        if not LEAST_REUSED_BYTES <= size_bytes <= self._most_bytes:
            return np.empty(shape, element)
        block = self._take(size_bytes) or _new_block(size_bytes)
        # Every view that the caller makes keeps `owner` alive.
        owner = np.frombuffer(block, element, count)
        self._blocks.append((weakref.ref(owner), block))
        return owner.reshape(shape)

    def close(self) -> None:
        """Let go of the blocks."""
        self._blocks = collections.deque(maxlen=0)

    def _take(self, size_bytes: int) -> memoryview | None:
        with contextlib.suppress(IndexError):  # other threads take blocks too
            for _ in range(len(self._blocks)):
                result, block = self._blocks.pop()
                if result() is None and size_bytes <= len(block) <= 2 * size_bytes:
                    return block
                self._blocks.appendleft((result, block))
        return None


def _new_block(size_bytes: int) -> memoryview:
    memory = np.empty(size_bytes + CACHE_LINE_BYTES, np.uint8)
    return memory[-address_of(memory) % CACHE_LINE_BYTES :].data
