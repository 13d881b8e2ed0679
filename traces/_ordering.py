"""Putting samples in order, for ``--bag``, ``--time`` and the recordings of several workers.

This is a distribution sort. Records wait in a spool, are spread over ranges of their sort key,
and each range is sorted in memory. Only the table of bags grows with the trace.
"""

import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore.traces._blocks import Block, Ints, Jagged, RequestTimes, join_blocks, to_offsets
from tierstore.traces._ids import KeyNumbers

_MEMORY_BYTES = 16 * MIB
_RANGE_LOOKUPS = 1 << 21
_FENCE_RECORDS = 256
"""One key in this many is kept in memory, to choose the ranges."""


class Sorter:
    """Takes records in file order, and gives samples in trace order. Ties keep file order."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._bags = KeyNumbers()
        self._size = 0

    def add(self, block: Block, bag_keys: Ints | None, times: Ints | None) -> None:
        """Take records. `times` may have a row for each of two ways to read the time column."""
        zeros = np.zeros(block[0].samples, np.int64)
        bags = zeros if bag_keys is None else self._bags.add(bag_keys)
        columns = [bags, *np.broadcast_to(zeros if times is None else times, (2, len(zeros)))]
        self._size += sum(len(ids) + len(zeros) for _, ids in block)
        self._spool.put([*block, *map(Jagged.singles, columns)])

    def samples(self, reading: int) -> Iterator[Block]:
        """Yield the samples, ordered by that reading of the times."""
        ranks = self._rank_bags(reading) if self._bags.count else None

        def keyed() -> Iterator[tuple[Block, Ints]]:
            for *block, bags, first, second in self._spool:
                yield block, (first, second)[reading].ids if ranks is None else ranks[bags.ids]

        fences = [keys[::_FENCE_RECORDS].copy() for _, keys in keyed()]
        if not fences:
            return
        parts = np.array_split(np.sort(np.concatenate(fences)), self._size // _RANGE_LOOKUPS + 1)
        bounds = np.unique([part[0] for part in parts if len(part)])

        spread, ranges = Spool(), defaultdict(list)
        for block, keys in keyed():
            # A key that equals a bound has a range to itself, which needs no sorting: a column
            # of dates, with millions of records to each, still streams.
            slots = np.searchsorted(bounds, keys, "left") + np.searchsorted(bounds, keys, "right")
            order = np.argsort(slots, kind="stable")
            for members in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
                piece = [bags.take(members) for bags in (*block, Jagged.singles(keys))]
                ranges[int(slots[members[0]])].append(spread.put(piece))

        for slot, tickets in sorted(ranges.items()):
            if slot % 2 and ranks is None:
                yield from (spread.get(ticket)[:-1] for ticket in tickets)
            else:
                joined = join_blocks([spread.get(ticket) for ticket in tickets])
                order = np.argsort(joined[-1].ids, kind="stable")
                *block, (_, keys) = (bags.take(order) for bags in joined)
                if ranks is not None:  # the records of a bag become one sample
                    starts = np.concatenate([[0], np.flatnonzero(np.diff(keys)) + 1, [len(keys)]])
                    block = [Jagged(offsets[starts], ids) for offsets, ids in block]
                yield block

    def _rank_bags(self, reading: int) -> Ints:
        """Order bags by their earliest record, and then as first seen."""
        earliest = np.full(self._bags.count, np.iinfo(np.int64).max)
        for *_, bags, first, second in self._spool:
            np.minimum.at(earliest, bags.ids, (first, second)[reading].ids)
        ranks = np.empty_like(earliest)
        ranks[np.argsort(earliest, kind="stable")] = np.arange(len(ranks))
        return ranks


class Merged:
    """Requests in the order of their times. Ties keep the order of the files."""

    def __init__(self, recordings: Sequence[RequestTimes]) -> None:
        self._starts = np.cumsum([0, *(times.bounds[-1] for times in recordings)])
        time_ns = np.concatenate([times.time_ns for times in recordings])
        sizes = np.concatenate([np.diff(times.bounds) for times in recordings])
        order = np.argsort(time_ns, kind="stable")
        self._as_read = RequestTimes(time_ns, to_offsets(sizes))
        self.times = RequestTimes(time_ns[order], to_offsets(sizes[order]))
        self.reorders = bool((np.diff(time_ns) < 0).any())

    def sort(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Return the samples of all files, given file after file, in the merged order."""
        sorter, stop = Sorter(), 0
        for block in blocks:
            start, stop = stop, stop + block[0].samples
            sorter.add(block, None, self._time_of(np.arange(start, stop)))
        return sorter.samples(0)

    def epochs(self, as_read: Sequence[int]) -> tuple[int, ...]:
        """Return the ends of epochs. Where recordings overlap, one alone sets the pace."""
        last_samples = np.array([end - 1 for end in as_read if end], np.int64)
        files = np.split(self._time_of(last_samples), last_samples.searchsorted(self._starts))
        ends_ns: list[int] = []
        for later in sorted(filter(len, files), key=min):
            ends_ns += (later[later > ends_ns[-1]] if ends_ns else later).tolist()
        return tuple(self.times.bounds[self.times.time_ns.searchsorted(ends_ns, "right")].tolist())

    def _time_of(self, samples: Ints) -> Ints:
        return self._as_read.time_ns[self._as_read.bounds.searchsorted(samples, "right") - 1]


class Spool:
    """Holds blocks in memory while they are few, and then in a temporary file with no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._tickets: list[int] = []
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Block]:
        return (self.get(ticket) for ticket in self._tickets)

    def put(self, block: Block) -> int:
        """Store `block`, and return the ticket that gets it back."""
        lengths = np.stack([bags.lengths for bags in block])
        ids = np.concatenate([bags.ids for bags in block], dtype=np.int64)
        with self._lock:
            self._tickets.append(ticket := self._file.seek(0, 2))
            pickle.dump((_narrowed(lengths), _narrowed(ids)), self._file, pickle.HIGHEST_PROTOCOL)
        return ticket

    def get(self, ticket: int) -> Block:
        with self._lock:
            self._file.seek(ticket)
            lengths, ids = pickle.load(self._file)
        ends = np.cumsum(lengths.sum(axis=1, dtype=np.int64))
        parts = np.split(ids.astype(np.int64, copy=False), ends[:-1])
        return [Jagged.from_lengths(*feature) for feature in zip(lengths, parts, strict=True)]


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    if array.min(initial=0) < 0:
        return array
    return array.astype(np.min_scalar_type(array.max(initial=0)))
