"""A trace as its users see it: tables, totals, and batches that a store can look up."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidValueError
from tierstore.traces._blocks import Block, RequestTimes, recut, to_offsets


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


def _to_batch(block: Block) -> Batch:
    indices = np.concatenate([bags.ids for bags in block], dtype=np.int64)
    lengths = np.diff(np.stack([bags.offsets for bags in block])).ravel()
    return Batch(indices, to_offsets(lengths), block[0].samples)
