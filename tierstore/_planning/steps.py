"""A trace cut into epochs, with the rows and the pages that each reads."""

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
    batch: Batch | None = None
    """Only a real store needs the ids themselves."""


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
    for batch in trace.batches(scenario.batch):
        parts = [batch.ids(f) + first_rows[table] for f, table in enumerate(trace.features)]
        ids: Ints = np.concatenate(parts, dtype=dtype, casting="unsafe")
        rows, counts = np.unique(ids, return_counts=True)
        stop, picks = start + batch.samples, _picks(load, start, batch, ids, rows)
        yield EpochReads(start, stop, clock.seconds(start, stop, load), rows, counts, picks, batch)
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
    read = np.arange(lengths.sum()) + np.repeat(lows - (np.cumsum(lengths) - lengths), lengths)
    requests = np.repeat(np.resize(np.arange(len(sizes)), len(lengths)), lengths)
    span = max(len(rows), 1)
    keys, counts = np.unique(requests * span + np.searchsorted(rows, ids[read]), return_counts=True)
    return Picks(keys // span, keys % span, counts, whole / sizes)


def _by_page(picks: Picks, page_of_row: Ints) -> Picks:
    requests, positions = picks.requests.astype(np.int64), page_of_row[picks.positions]
    starts = np.flatnonzero(np.diff(positions, prepend=-1) | np.diff(requests, prepend=-1))
    counts = np.add.reduceat(picks.counts, starts, dtype=np.int64)
    return Picks(requests[starts], positions[starts], counts, picks.scales)
