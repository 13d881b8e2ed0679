"""A trace cut into epochs: the rows and pages that each reads, and which miss the CPU cache."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.counts import PageCounts
from tierstore._planning.queueing import Floats, Load, SampleClock
from tierstore._planning.scenario import Scenario
from tierstore.traces import Batch, Trace
from tierstore.traces._trace import Jagged, positions

Ints = NDArray[np.integer[Any]]

# A row's score halves in this many reads for each row that the cache holds: long enough to
# tell steady rows from passing ones, as a cache's replacement does.
_HALF_LIFE_READS_PER_ROW = 16
# Rows are ranked by the top bits of a float32, which tell densities apart to within 2%, and are
# few enough for a radix sort.
_DROPPED_BITS = 17


@dataclass(frozen=True, eq=False)
class Picks:
    """The picked requests of an epoch. Each has an entry for each distinct row, or page, it reads.

    Attributes
    ----------
    requests, positions, counts
        Request ``requests[i]`` reads the epoch's ``positions[i]``-th row ``counts[i]`` times.
    scales
        For each request, its size over the part of it that fits the epoch: nearly always 1.
    """

    requests: Ints
    positions: Ints
    counts: Ints
    scales: Floats


@dataclass(frozen=True, eq=False)
class EpochReads:
    """What the samples from `start` to `stop` read. It is the same at every page size."""

    start: int
    stop: int
    seconds: float | None
    """How long they take to come, or None if there is no load."""
    rows: Ints
    """Distinct, ascending, and numbered across tables."""
    counts: Ints
    picks: Picks | None
    repeated: int
    """The lookups of bags that a store would copy. They read no tier, and `counts` omits them."""
    calls: list[Batch]
    """The ids themselves, which only a real store needs."""


@dataclass(frozen=True, eq=False)
class Step:
    """One epoch's reads, and the pages that they fall on."""

    reads: EpochReads
    counts: PageCounts
    misses: Floats
    """For each page of `counts`, the reads that missed the CPU cache, whatever the placement."""
    picks: Picks | None
    """Its positions are in `counts`."""


def read_epochs(trace: Trace, scenario: Scenario) -> Iterator[EpochReads]:
    """Yield the epochs of `trace`, holding one at a time."""
    first_rows = np.cumsum([0, *(table.rows for table in trace.tables)]).tolist()
    # 32 bits sort twice as fast.
    dtype: Any = np.uint32 if first_rows[-1] <= 1 << 32 else np.int64
    start, load, clock = 0, scenario.load, SampleClock(trace)
    requests = trace.requests()
    request_starts = np.cumsum(requests.samples) if requests else np.zeros(0, np.int64)
    for whole in trace.batches(scenario.batch):
        stop = start + whole.samples
        is_repeat = Jagged(whole.offsets, whole.indices).repeats().reshape(-1, whole.samples)
        is_repeat[:, 0] = False  # the bag before is of another feature
        # A store copies no bag from another call.
        cuts = request_starts[slice(*np.searchsorted(request_starts, [start + 1, stop]))] - start
        cuts = np.unique(cuts[is_repeat[:, cuts].any(axis=0)])
        is_repeat[:, cuts] = False
        batch = _without(whole, is_repeat.ravel())
        parts = [batch.ids(f) + first_rows[table] for f, table in enumerate(trace.features)]
        ids: Ints = np.concatenate(parts, dtype=dtype, casting="unsafe")
        rows, counts = np.unique(ids, return_counts=True)
        seconds, picks = clock.seconds(start, stop, load), _picks(load, start, batch, ids, rows)
        bounds = itertools.pairwise([0, *cuts.tolist(), whole.samples])
        repeated, calls = len(whole.indices) - len(ids), [cut(whole, *each) for each in bounds]
        yield EpochReads(start, stop, seconds, rows, counts, picks, repeated, calls)
        start = stop


def to_steps(epochs: Iterable[EpochReads], scenario: Scenario) -> Iterator[Step]:
    """Run each epoch through the modelled CPU cache, and add its rows up by page.

    The cache holds rows, not pages. A real one knows nothing of pages, and all-DRAM throughput
    must be the same yardstick at every page size.
    """
    layout, shapes = scenario.layout, scenario.shapes.values()
    first_rows = np.cumsum([0, *(shape.rows for shape in shapes)])
    shifts = np.array([shape.page_shift for shape in shapes])
    cache = CpuCache(scenario.profile.cpu_cache_bytes)
    for reads in epochs:
        pages, counts = reads.rows.astype(np.int64), reads.counts.astype(np.int64, copy=False)
        in_table, picks = np.diff(np.searchsorted(pages, first_rows)), reads.picks
        misses = cache.misses(pages, counts.astype(np.float64), layout.row_bytes.repeat(in_table))
        if shifts.any():
            pages = (pages - first_rows[:-1].repeat(in_table)) >> shifts.repeat(in_table)
            pages += layout.page_offsets[:-1].repeat(in_table)
            is_first = np.diff(pages, prepend=-1) != 0
            starts = np.flatnonzero(is_first)
            pages = pages[starts]
            counts, misses = np.add.reduceat(counts, starts), np.add.reduceat(misses, starts)
            picks = picks and _by_page(picks, np.cumsum(is_first) - 1)
        yield Step(reads, PageCounts(pages, counts, int(counts.sum())), misses, picks)


def cut(batch: Batch, start: int, stop: int) -> Batch:
    """Return some consecutive samples of a batch."""
    if stop - start == batch.samples:
        return batch
    first_bags = np.arange(0, len(batch.offsets) - 1, batch.samples)
    bounds = batch.offsets[first_bags[:, None] + np.arange(start, stop + 1)]  # for each feature
    ids = batch.indices[positions(bounds[:, 0], bounds[:, -1] - bounds[:, 0])]
    return Batch(ids, np.append(0, np.diff(bounds).cumsum()), stop - start)


def _without(batch: Batch, is_emptied: NDArray[np.bool_]) -> Batch:
    if not is_emptied.any():
        return batch
    sizes = np.diff(batch.offsets)
    offsets = np.append(0, np.cumsum(sizes * ~is_emptied))
    return Batch(batch.indices[~is_emptied.repeat(sizes)], offsets, batch.samples)


def _picks(load: Load, start: int, batch: Batch, ids: Ints, rows: Ints) -> Picks | None:
    """Return the picked requests that begin in `batch`. One that overhangs is moved back in."""
    picked = slice(*np.searchsorted(load.picked_starts, [start, start + batch.samples]))
    if len(whole := load.picked_samples[picked]) == 0:
        return None
    sizes = np.minimum(whole, batch.samples)
    firsts = np.minimum(load.picked_starts[picked] - start, batch.samples - sizes)
    bags = np.arange(0, len(batch.offsets) - 1, batch.samples)[:, None] + firsts
    lows = batch.offsets[bags].ravel()
    lengths = batch.offsets[bags + sizes].ravel() - lows
    read = positions(lows, lengths)
    requests = np.repeat(np.resize(np.arange(len(sizes)), len(lengths)), lengths)
    span = max(len(rows), 1)
    keys, counts = np.unique(requests * span + np.searchsorted(rows, ids[read]), return_counts=True)
    return Picks(keys // span, keys % span, counts, whole / sizes)


def _by_page(picks: Picks, page_of_row: Ints) -> Picks:
    requests, positions = picks.requests.astype(np.int64), page_of_row[picks.positions]
    starts = np.flatnonzero(np.diff(positions, prepend=-1) | np.diff(requests, prepend=-1))
    counts = np.add.reduceat(picks.counts, starts, dtype=np.int64)
    return Picks(requests[starts], positions[starts], counts, picks.scales)


class _Scored(NamedTuple):
    rows: NDArray[np.int64]  # ascending
    sizes: Ints
    scores: Floats


class CpuCache:
    """Holds the rows with the most recent reads for their size. Their reads reach no tier."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._held = _Scored(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        self._waiting: list[_Scored] = []
        self._waiting_rows = 0

    def misses(self, rows: NDArray[np.int64], reads: Floats, row_bytes: Ints) -> Floats:
        """Take in an epoch's reads of ascending rows; return how many of each went to memory."""
        if self._capacity_bytes == 0 or len(rows) == 0:
            return reads
        misses = reads * self._lacks(rows)
        self._waiting.append(_Scored(rows, row_bytes, reads))
        self._waiting_rows += len(rows)
        # A large cache is ranked again only every few epochs, so the cost follows the reads.
        if self._waiting_rows < len(self._held.rows):
            return misses
        self._rank()
        # A row that enters the cache must first be read from memory, once.
        saved = np.flatnonzero(misses > 1)
        misses[saved[~self._lacks(rows[saved])]] = 1
        return misses

    def _lacks(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        held = self._held.rows
        return np.take(held if len(held) else [-1], held.searchsorted(rows), mode="clip") != rows

    def _rank(self) -> None:
        parts, self._waiting, self._waiting_rows = self._waiting, [], 0
        half_life = _HALF_LIFE_READS_PER_ROW * self._capacity_bytes / parts[-1].sizes.mean()
        decay = 0.5 ** (sum(part.scores.sum() for part in parts) / half_life)
        parts.append(self._held._replace(scores=self._held.scores * decay))
        rows, sizes, scores = map(np.concatenate, zip(*parts, strict=True))
        order = rows.argsort(kind="stable")  # this kind merges runs that already ascend
        starts = np.flatnonzero(np.diff(rows[order], prepend=-1))
        distinct, scores = order[starts], np.add.reduceat(scores[order], starts)
        sizes = sizes[distinct]
        levels = (scores / sizes).astype(np.float32).view(np.uint32) >> _DROPPED_BITS
        densest = (~levels.astype(np.uint16)).argsort(kind="stable")
        kept = np.sort(densest[np.cumsum(sizes[densest]) <= self._capacity_bytes])
        self._held = _Scored(rows[distinct[kept]], sizes[kept], scores[kept])
