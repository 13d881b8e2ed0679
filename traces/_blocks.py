"""Blocks: runs of consecutive samples, the unit in which a trace streams from stage to stage."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError

Ints = NDArray[np.int64]

_MAX_EMPTY_BAGS = 1 << 25
BLOCK_LOOKUPS = 1 << 20
"""About how many ids a block holds: enough to hide Python's overhead, and only a few MiB."""


def to_offsets(lengths: NDArray[Any]) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


class Jagged(NamedTuple):
    """One feature's bags. Sample ``s`` has ``ids[offsets[s]:offsets[s + 1]]``."""

    offsets: Ints
    ids: Any
    """A NumPy array of integers or, as they leave a reader, an Arrow array of strings."""

    @classmethod
    def from_lengths(cls, lengths: NDArray[Any], ids: Any) -> "Jagged":
        return cls(to_offsets(lengths), ids)

    @classmethod
    def singles(cls, ids: Any) -> "Jagged":
        return cls(np.arange(len(ids) + 1), ids)

    @property
    def samples(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def slice(self, start: int, stop: int) -> "Jagged":
        offsets = self.offsets[start : stop + 1]
        return Jagged(offsets - offsets[0], self.ids[offsets[0] : offsets[-1]])

    def take(self, samples: NDArray[Any]) -> "Jagged":
        starts = self.offsets[samples]
        lengths = self.offsets[samples + 1] - starts
        offsets = to_offsets(lengths)
        positions = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Jagged(offsets, self.ids.take(positions))

    def filter(self, keep: NDArray[np.bool_]) -> "Jagged":
        """Return the same bags with only the ids that `keep` marks."""
        ids = self.ids[keep] if isinstance(self.ids, np.ndarray) else self.ids.filter(keep)
        return Jagged(to_offsets(keep)[self.offsets], ids)


Block = list[Jagged]
"""The bags of every feature, for the same samples."""


class RequestTimes(NamedTuple):
    """Request ``r`` came at ``time_ns[r]``, and has the samples ``bounds[r]:bounds[r + 1]``."""

    time_ns: Ints
    bounds: Ints

    def column(self, start: int, stop: int) -> Jagged:
        """Return a bag for each sample of a range, with the time of any request that it begins."""
        offsets = np.searchsorted(self.bounds, np.arange(start, stop + 1))
        return Jagged(offsets - offsets[0], self.time_ns[offsets[0] : offsets[-1]])


def count_lookups(block: Block) -> int:
    return sum(len(bags.ids) for bags in block)


def block_samples(samples: int, lookups: int, features: int) -> int:
    """Return how many samples of a trace with these totals make one block."""
    size = max(BLOCK_LOOKUPS, min(features, 2048) * 4096)  # the overhead is for each feature
    return max(1, size * samples // max(lookups, samples * features, 1))


def check_empty_bags(path: object, bags: int, lookups: int) -> None:
    """An empty bag may take no room in a file, but it takes time and disk to read."""
    if bags > _MAX_EMPTY_BAGS + 4096 * lookups:
        raise FileFormatError(
            f"{path} holds no lookups in almost all its bags: the limit is {_MAX_EMPTY_BAGS:,} "
            "empty bags, and 4,096 more for each lookup"
        )


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Return the samples of `blocks`, one after another."""
    if len(blocks) == 1:
        return blocks[0]
    joined = []
    for parts in zip(*blocks, strict=True):
        ids = np.concatenate([bags.ids for bags in parts], dtype=np.int64)
        joined.append(Jagged.from_lengths(np.concatenate([bags.lengths for bags in parts]), ids))
    return joined


def recut(blocks: Iterable[Block], sizes: Iterator[int]) -> Iterator[Block]:
    """Yield the same samples in blocks of the given sizes; the last may be short."""
    parts: list[Block] = []
    wanted = 0
    for block in blocks:
        start, samples = 0, block[0].samples
        while start < samples:
            wanted = wanted or next(sizes)
            stop = min(start + wanted, samples)
            parts.append([bags.slice(start, stop) for bags in block])
            wanted -= stop - start
            start = stop
            if not wanted:
                yield join_blocks(parts)
                parts = []
    if parts:
        yield join_blocks(parts)
