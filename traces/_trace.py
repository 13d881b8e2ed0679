"""A trace as its users see it, and the blocks of samples in which it streams."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import FileFormatError, InvalidValueError

Ints = NDArray[np.int64]

_MAX_EMPTY_BAGS = 1 << 25
BLOCK_LOOKUPS = 1 << 20
"""About how many ids a block holds: enough to hide Python's overhead, and only a few MiB."""


def to_offsets(lengths: NDArray[Any]) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def positions(starts: Ints, sizes: Ints) -> Ints:
    """Return the positions in some ranges, one range after another."""
    offsets = to_offsets(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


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
        return Jagged.from_lengths(lengths, self.ids.take(positions(starts, lengths)))

    def repeats(self) -> NDArray[np.bool_]:
        """Return which bags, of two ids or more, equal the one before."""
        lengths = self.lengths
        may_repeat = (lengths > 1) & (np.diff(lengths, prepend=0) == 0)
        return may_repeat & (self.common_starts(may_repeat) == lengths)

    def common_starts(self, among: NDArray[np.bool_] | bool = True) -> Ints:
        """Return how many first ids each bag shares with the one before; 0 unless it is `among`."""
        ids, starts, lengths = self.ids, self.offsets[:-1], self.lengths
        before = np.append(0, lengths[:-1])
        bags = np.flatnonzero(among & (lengths > 0) & (before > 0))
        bags = bags[ids[starts[bags]] == ids[starts[bags - 1]]]  # seldom, unless bags repeat
        common = np.zeros(self.samples, np.int64)
        common[bags] = sizes = np.minimum(lengths, before)[bags]
        at, owners = positions(starts[bags], sizes), bags.repeat(sizes)
        differs = ids[at] != ids[at - before[owners]]
        np.minimum.at(common, owners[differs], at[differs] - starts[owners[differs]])
        return common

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


@dataclass(frozen=True)
class TraceTable:
    """A table that a trace reads.

    Attributes
    ----------
    name : str
    rows : int
        Every id of the table in a batch is below this.
    dim, dtype, page_rows : optional
        None unless the trace or its table declarations give them.
    declared : bool
        Whether `rows` is the table's true size. If not, it is a lower bound: a trace shows only
        the rows that it touched.
    distinct_rows : int
        How many rows the trace reads at least once.
    """

    name: str
    rows: int
    dim: int | None = None
    dtype: str | None = None
    page_rows: int | None = None
    declared: bool = True
    distinct_rows: int = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive samples, laid out as ``Store.lookup_batch`` takes them.

    Attributes
    ----------
    indices : ndarray of int64
        Row numbers, feature after feature.
    offsets : ndarray of int64
        ``features * samples + 1`` positions in `indices`; bag ``(f, s)`` is ``f * samples + s``.
    samples : int
    """

    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    samples: int

    def ids(self, feature: int) -> NDArray[np.int64]:
        """Return the row numbers in all bags of one feature."""
        first = feature * self.samples
        return self.indices[self.offsets[first] : self.offsets[first + self.samples]]

    def lengths(self, feature: int) -> NDArray[np.int64]:
        """Return the size of each bag of one feature."""
        first = feature * self.samples
        return np.diff(self.offsets[first : first + self.samples + 1])


@dataclass(frozen=True, eq=False)
class Requests:
    """The requests of a recording, in the order of its samples.

    A request is one call of the store, or all the calls of one forward pass of a torch model.

    Attributes
    ----------
    seconds : ndarray of float64
        When each came, ascending, from 0 for the first.
    samples : ndarray of int64
        The size of each. They add up to the trace's samples.
    """

    seconds: NDArray[np.float64]
    samples: NDArray[np.int64]


@dataclass(frozen=True, eq=False, kw_only=True)
class Trace:
    """A checked trace that can be read any number of times. See `open_trace` and `generate`.

    Attributes
    ----------
    tables : tuple of TraceTable
    features : tuple of int
        For each feature (a column of ids), the index of its table.
    feature_names : tuple of str
    samples, lookups : int
        The totals of the whole trace.
    format : str
        The format that it was read as, or ``"generated"``.
    description : str
        Where it came from, in a few words.
    generated : bool
        Whether it is synthetic. The mark survives `write_trace`.
    epochs : tuple of int
        For a recording, the number of samples before the end of each of the store's epochs.
    warnings : tuple of str
        What whoever reads results from this trace should know.
    """

    tables: tuple[TraceTable, ...]
    features: tuple[int, ...]
    feature_names: tuple[str, ...]
    samples: int
    lookups: int
    format: str
    description: str
    generated: bool = False
    epochs: tuple[int, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = ()
    _blocks: Callable[[], Iterator[Block]] = field(repr=False)
    _dropped_lookups: int = field(default=0, repr=False)
    _request_calls: float = field(default=1.0, repr=False)
    _times: RequestTimes | None = field(default=None, repr=False)

    @property
    def distinct_rows(self) -> int:
        """How many rows, of all tables, the trace reads at least once."""
        return sum(table.distinct_rows for table in self.tables)

    def requests(self) -> Requests | None:
        """Return when each request came and its size, or None if the trace does not say."""
        if self._times is None:
            return None
        time_ns, bounds = self._times
        return Requests((time_ns - time_ns[0]) / 1e9, np.diff(bounds))

    def batches(self, samples: int | None = 1024) -> Iterator[Batch]:
        """Yield the whole trace, in order.

        Parameters
        ----------
        samples : int or None
            The samples in each batch; the last may have fewer. None cuts a recording where the
            store's epochs ended.
        """
        if samples is not None:
            sizes: Iterator[int] = itertools.repeat(check_int("samples", samples, 1))
        elif self.epochs:
            ends = sorted({0, *self.epochs, self.samples})
            sizes = (stop - start for start, stop in itertools.pairwise(ends))
        else:
            raise InvalidValueError("this trace records no epochs, so batches need a size")
        return map(_to_batch, recut(self._blocks(), sizes))


def part_repeats(trace: Trace, tables: Collection[str]) -> Trace:
    """Give a feature of their own to the ids with which neighbouring bags of some tables start.

    A recording has one bag for all features of a table, and puts the ids of those that repeat
    first. Apart from the rest they are repeated bags again, as they were to the store.
    """
    parted = [at for at, table in enumerate(trace.features) if trace.tables[table].name in tables]

    def part(block: Block) -> Block:
        block = list(block)
        for at in parted:
            common = (bags := block[at]).common_starts()
            runs = np.cumsum(common < 2) - 1
            # Two neighbours may share more by chance, as candidates of one category do.
            sizes = np.bincount(runs)
            medians = common[np.lexsort((common, runs))][np.cumsum(sizes) - (sizes + 1) // 2]
            common = np.maximum(common, np.append(common[1:], 0))  # the first of a run has them too
            common = np.minimum(common, medians[runs])
            is_common = np.zeros(len(bags.ids), np.bool_)
            is_common[positions(bags.offsets[:-1], common * (common > 1))] = True
            block[at] = bags.filter(~is_common)
            block.append(bags.filter(is_common))
        return block

    names = list(trace.feature_names)
    for at in parted:
        name = f"{names[at]}.repeated"
        while name in names:
            name += "_"
        names.append(name)
    return replace(
        trace,
        features=(*trace.features, *(trace.features[at] for at in parted)),
        feature_names=tuple(names),
        _blocks=lambda: map(part, trace._blocks()),
    )


def _to_batch(block: Block) -> Batch:
    indices = np.concatenate([bags.ids for bags in block], dtype=np.int64)
    lengths = np.diff(np.stack([bags.offsets for bags in block])).ravel()
    return Batch(indices, to_offsets(lengths), block[0].samples)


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
