"""The recordings of several workers as one trace, merged by the times of their requests."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tierstore.traces._blocks import Block, RequestTimes
from tierstore.traces._ordering import Sorter


class Recording(NamedTuple):
    times: RequestTimes
    epochs: tuple[int, ...]


class Merged:
    """Requests in the order of their times. Ties keep the order of the files."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._recordings = [part for part in recordings if len(part.times.time_ns)]
        time_ns = np.concatenate([part.times.time_ns for part in recordings])
        sizes = np.concatenate([np.diff(part.times.bounds) for part in recordings])
        order = np.argsort(time_ns, kind="stable")
        self._as_read = RequestTimes.from_sizes(time_ns, sizes)
        self.times = RequestTimes.from_sizes(time_ns[order], sizes[order])
        self.reorders = bool((np.diff(time_ns) < 0).any())

    def sort(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Return the samples of all files, given file after file, in the merged order."""
        sorter, stop = Sorter(), 0
        for block in blocks:
            start, stop = stop, stop + block[0].samples
            sorter.add(
                block, None, np.stack([self._as_read.of_samples(np.arange(start, stop))] * 2)
            )
        return sorter.samples(0)

    def epochs(self) -> tuple[int, ...]:
        """Return the ends of epochs. Where recordings overlap, one alone sets the pace."""
        ends_ns: list[int] = []
        for times, epochs in sorted(self._recordings, key=lambda part: part.times.time_ns[0]):
            last_samples = np.array([end - 1 for end in epochs if 0 < end <= times.bounds[-1]], int)
            later = times.of_samples(last_samples)
            ends_ns += (later[later > ends_ns[-1]] if ends_ns else later).tolist()
        ends = self.times.bounds[np.searchsorted(self.times.time_ns, ends_ns, "right")]
        return tuple(ends.tolist())
