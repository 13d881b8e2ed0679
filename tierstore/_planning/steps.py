"""A trace cut into epochs, with the rows and the pages that each reads."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.counts import PageCounts
from tierstore._planning.queueing import Load, SampleClock
from tierstore._planning.scenario import Scenario
from tierstore.hardware._cache import CpuCache
from tierstore.traces import Batch, Trace

Ints = NDArray[np.integer[Any]]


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
    scales: NDArray[np.float64]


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
    misses: NDArray[np.float64]
    """For each page of `counts`, the reads that missed the CPU cache, whatever the placement."""
    table_starts: NDArray[np.intp]
    """Where each table's pages begin in `counts`, and where the last table's end."""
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
        stop, is_repeat = start + whole.samples, _repeats(whole)
        # A store copies no bag from another call.
        cuts = request_starts[slice(*np.searchsorted(request_starts, [start + 1, stop]))] - start
        cuts = np.unique(cuts[is_repeat[:, cuts].any(axis=0)])
        is_repeat[:, cuts] = False
        batch = _without(whole, is_repeat.ravel())
        parts = [batch.ids(f) + first_rows[table] for f, table in enumerate(trace.features)]
        ids: Ints = np.concatenate(parts, dtype=dtype, casting="unsafe")
        rows, counts = np.unique(ids, return_counts=True)
        seconds, picks = clock.seconds(start, stop, load), _picks(load, start, batch, ids, rows)
        repeated, calls = len(whole.indices) - len(ids), _cut(whole, cuts.tolist())
        yield EpochReads(start, stop, seconds, rows, counts, picks, repeated, calls)
        start = stop


def to_steps(epochs: Iterable[EpochReads], scenario: Scenario) -> Iterator[Step]:
    """Run each epoch through the modelled CPU cache, and add its rows up by page.

    The cache holds rows, not pages. A real one knows nothing of pages, and all-DRAM throughput
    must be the same yardstick at every page size.
    """
    layout, shapes = scenario.layout(), scenario.shapes.values()
    first_rows = np.cumsum([0, *(shape.rows for shape in shapes)])
    shifts = np.array([shape.page_shift for shape in shapes])
    cache = CpuCache(scenario.profile.cpu_cache_bytes)
    for reads in epochs:
        pages, counts = reads.rows.astype(np.int64), reads.counts.astype(np.int64, copy=False)
        in_table, picks = np.diff(np.searchsorted(pages, first_rows)), reads.picks
        row_bytes, one_row = layout.row_bytes.repeat(in_table), np.ones(1, np.int64)
        misses = cache.misses(pages, counts.astype(np.float64), row_bytes, one_row)
        if shifts.any():
            pages = (pages - first_rows[:-1].repeat(in_table)) >> shifts.repeat(in_table)
            pages += layout.page_offsets[:-1].repeat(in_table)
            is_first = np.diff(pages, prepend=-1) != 0
            starts = np.flatnonzero(is_first)
            pages = pages[starts]
            counts, misses = np.add.reduceat(counts, starts), np.add.reduceat(misses, starts)
            picks = picks and _by_page(picks, np.cumsum(is_first) - 1)
        table_starts = np.searchsorted(pages, layout.page_offsets)
        yield Step(reads, PageCounts(pages, counts, int(counts.sum())), misses, table_starts, picks)


def _repeats(batch: Batch) -> NDArray[np.bool_]:
    """Return ``[features, samples]``: which bags, of two ids or more, equal the one before."""
    ids, sizes = batch.indices, np.diff(batch.offsets).reshape(-1, batch.samples)
    is_repeat = (sizes > 1) & (np.diff(sizes, prepend=0) == 0)
    bags = np.flatnonzero(is_repeat)
    starts, sizes = batch.offsets[bags], sizes.ravel()[bags]
    is_open = ids[starts] == ids[starts - sizes]
    is_repeat.flat[bags] = is_open
    bags, starts, sizes = bags[is_open], starts[is_open], sizes[is_open]
    at = _positions(starts, sizes)
    is_repeat.flat[bags.repeat(sizes)[ids[at] != ids[at - sizes.repeat(sizes)]]] = False
    return is_repeat


def _without(batch: Batch, is_emptied: NDArray[np.bool_]) -> Batch:
    if not is_emptied.any():
        return batch
    sizes = np.diff(batch.offsets)
    offsets = np.append(0, np.cumsum(sizes * ~is_emptied))
    return Batch(batch.indices[~is_emptied.repeat(sizes)], offsets, batch.samples)


def _cut(batch: Batch, cuts: list[int]) -> list[Batch]:
    """Return a batch in pieces, each of which but the first begins at one of these samples."""
    if not cuts:
        return [batch]
    starts, pieces = batch.offsets[:-1].reshape(-1, batch.samples), []
    sizes = np.diff(batch.offsets).reshape(starts.shape)
    for first, stop in itertools.pairwise([0, *cuts, batch.samples]):
        own = sizes[:, first:stop]
        ids = batch.indices[_positions(starts[:, first], own.sum(axis=1))]
        pieces.append(Batch(ids, np.append(0, own.cumsum()), stop - first))
    return pieces


def _positions(starts: Ints, sizes: Ints) -> Ints:
    """Return the positions in some ranges, one range after another."""
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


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
    read = _positions(lows, lengths)
    requests = np.repeat(np.resize(np.arange(len(sizes)), len(lengths)), lengths)
    span = max(len(rows), 1)
    keys, counts = np.unique(requests * span + np.searchsorted(rows, ids[read]), return_counts=True)
    return Picks(keys // span, keys % span, counts, whole / sizes)


def _by_page(picks: Picks, page_of_row: Ints) -> Picks:
    requests, positions = picks.requests.astype(np.int64), page_of_row[picks.positions]
    starts = np.flatnonzero(np.diff(positions, prepend=-1) | np.diff(requests, prepend=-1))
    counts = np.add.reduceat(picks.counts, starts, dtype=np.int64)
    return Picks(requests[starts], positions[starts], counts, picks.scales)
