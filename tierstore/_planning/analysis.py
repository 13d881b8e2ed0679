"""What a trace says of its tables, before any policy or hardware comes into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.shapes import TableShape
from tierstore._engine.counts import Tally, sum_runs
from tierstore._planning.results import Printable, TraceSummary
from tierstore._planning.settings import (
    Progress,
    Settings,
    TraceSource,
    as_list,
    as_trace,
    check_progress,
)
from tierstore.traces import Trace

DRAM_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)

_BATCH_SAMPLES = 4096
_HOT_SHARE = 0.05
# Counts below these are mostly chance, and would pass for skew or for drift.
_LEAST_FITTED_READS = 5
_LEAST_FITTED_ROWS = 10
_LEAST_DRIFT_HITS = 100

# Each read falls in one of four cells: the half of the trace, and a coin tossed for its sample.
_EARLY_HEADS, _EARLY_TAILS, _LATE_HEADS, _LATE_TAILS = range(4)


@dataclass(frozen=True, kw_only=True)
class BagSizes:
    """The ids in a table's bags, empty bags included."""

    mean: float
    median: int
    p99: int
    max: int
    empty_share: float


@dataclass(frozen=True, kw_only=True)
class Skew:
    """How unevenly a table's rows are read.

    Attributes
    ----------
    top_1_percent_share, top_10_percent_share
        The share of the lookups that go to the most read 1% and 10% of the rows.
    zipf_exponent
        The slope of reads against rank on logarithmic axes, or None if too few rows are read often.
    """

    top_1_percent_share: float
    top_10_percent_share: float
    zipf_exponent: float | None


@dataclass(frozen=True, kw_only=True)
class HitCurve:
    """The share of lookups that a fixed placement serves from DRAM, at each of `dram_share`.

    Attributes
    ----------
    hindsight
        With the pages that the whole trace reads most. No fixed placement does better.
    learnt
        In the second half of the trace, with the pages that the first half reads most.
    """

    page_rows: int
    dram_share: tuple[float, ...]
    hindsight: tuple[float, ...]
    learnt: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class TableAnalysis:
    """One table of a trace.

    Attributes
    ----------
    rows_declared
        If False, `rows` and `size_bytes` count only the rows that were read: lower bounds.
    drift
        The share of its hits that the hottest 5% of the rows read loses from the first half of
        the trace to the second: 0 is steady, 1 a new hot set. None if there are too few reads.
    """

    name: str
    rows: int
    rows_declared: bool
    size_bytes: int
    lookups: int
    distinct_rows: int
    bag_sizes: BagSizes
    skew: Skew
    drift: float | None
    hit_curves: tuple[HitCurve, ...]


@dataclass(frozen=True, kw_only=True)
class Analysis(Printable):
    """The result of `analyze`. Its own `hit_curves` are for all tables sharing one DRAM."""

    trace: TraceSummary
    size_bytes: int
    hit_curves: tuple[HitCurve, ...]
    tables: tuple[TableAnalysis, ...]


def analyze(
    trace: TraceSource,
    *,
    page_rows: int | Sequence[int] = (1, 8, 64),
    dim: int = Settings.dim,
    dtype: str = Settings.dtype,
    seed: int = Settings.seed,
    progress: Progress | None = None,
) -> Analysis:
    """Count each table's skew, bag sizes, drift, and hit share against DRAM size.

    Parameters
    ----------
    trace
        A trace from `tierstore.traces.open_trace`, or paths that need no options to be read.
    page_rows
        The page sizes to draw hit curves for, each a power of two.
    dim, dtype
        For the tables whose rows the trace does not describe.
    seed
        For the order of undeclared rows, and the random split that drift is measured against.
    progress
        Called with the samples done and their total.
    """
    seed = check_int("seed", seed, 0)
    page_sizes = sorted({check_int("page_rows", n, 1) for n in as_list("page_rows", page_rows)})
    trace = as_trace(trace, seed)
    shapes = {
        size: list(Settings(dim=dim, dtype=dtype, page_rows=size).shapes(trace.tables).values())
        for size in {1, *page_sizes}
    }
    reads, bags = _count(trace, seed, check_progress(progress))
    tables = []
    rankings: dict[int, list[_Rankings]] = {size: [] for size in page_sizes}
    for index, (table, shape) in enumerate(zip(trace.tables, shapes[1], strict=True)):
        rows, cells = _cells(reads[index])
        curves = []
        for size in page_sizes:
            paged = shapes[size][index]
            rankings[size].append(_rankings(paged, rows, cells))
            whole_pages = [int(share * paged.pages) * paged.page_bytes for share in DRAM_SHARES]
            curves.append(_curve(size, rankings[size][-1:], whole_pages))
        tables.append(
            TableAnalysis(
                name=table.name,
                rows=shape.rows,
                rows_declared=table.declared,
                size_bytes=shape.total_bytes,
                lookups=int(cells.sum()),
                distinct_rows=len(rows),
                bag_sizes=_bag_sizes(*bags[index].totals()),
                skew=_skew(shape.rows, cells.sum(axis=1)),
                drift=_drift(shape, cells),
                hit_curves=tuple(curves),
            )
        )
    size_bytes = sum(table.size_bytes for table in tables)
    # As in a store, room for every row is room for every page, partly empty ones too.
    capacities = [np.inf if share == 1 else share * size_bytes for share in DRAM_SHARES]
    return Analysis(
        settings={
            "trace": trace.description,
            "format": trace.format,
            "page_rows": page_sizes,
            "dim": int(dim),
            "dtype": dtype,
            "seed": seed,
        },
        warnings=trace.warnings,
        trace=TraceSummary.of(trace),
        size_bytes=size_bytes,
        hit_curves=tuple(_curve(size, rankings[size], capacities) for size in page_sizes),
        tables=tuple(tables),
    )


def _count(trace: Trace, seed: int, progress: Progress) -> tuple[list[Tally], list[Tally]]:
    """Return, for each table, a tally of ``row * 4 + cell`` and a tally of bag sizes."""
    reads, bags = [Tally() for _ in trace.tables], [Tally() for _ in trace.tables]
    random, done = np.random.default_rng(seed), 0
    for batch in trace.batches(_BATCH_SAMPLES):
        late = np.arange(done, done + batch.samples) >= trace.samples // 2
        cell = 2 * late + random.integers(2, size=batch.samples)
        for feature, table in enumerate(trace.features):
            sizes = batch.lengths(feature)
            reads[table].add(batch.ids(feature) * 4 + np.repeat(cell, sizes))
            bags[table].add(sizes)
        done += batch.samples
        progress(done, trace.samples)
    return reads, bags


def _cells(reads: Tally) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows that were read, and their ``[rows, 4]`` counts."""
    keys, counts = reads.totals()
    rows, slots = np.unique(keys >> 2, return_inverse=True)
    cells = np.zeros((len(rows), 4), np.int64)
    cells[slots, keys & 3] = counts
    return rows, cells


class _Groups(NamedTuple):
    """Groups of pages that are equally hot for their size, and the reads that each group gets."""

    heat_per_byte: NDArray[np.float64]
    size_bytes: NDArray[np.int64]
    reads: NDArray[np.int64]


_Rankings = tuple[_Groups, _Groups]
"""A table's pages with their heat in hindsight, and with that of the first half."""


def _groups(shape: TableShape, heat: NDArray[np.int64], reads: NDArray[np.int64]) -> _Groups:
    """Group a table by the `heat` and `reads` of some pages; all others have none of either."""
    levels, groups, pages = np.unique(heat, return_inverse=True, return_counts=True)
    return _Groups(
        np.append(levels, 0) / shape.page_bytes,
        np.append(pages, shape.pages - len(heat)) * shape.page_bytes,
        np.append(np.bincount(groups, reads, len(levels)).astype(np.int64), 0),
    )


def _hit_shares(tables: Sequence[_Groups], capacities_bytes: Sequence[float]) -> tuple[float, ...]:
    """Return the share of the reads that a DRAM of each capacity serves, filled hottest first.

    Within a group nothing tells pages apart, so a part of its bytes gets that part of its reads:
    the mean over all ways to break the tie.
    """
    heat_per_byte, *amounts = map(np.concatenate, zip(*tables, strict=True))
    order = np.argsort(-heat_per_byte)
    _, sums = sum_runs(heat_per_byte[order], np.stack(amounts, axis=1)[order])
    filled_bytes, served = np.cumsum(np.vstack([[0, 0], sums]), axis=0).T
    return tuple((np.interp(capacities_bytes, filled_bytes, served) / max(served[-1], 1)).tolist())


def _rankings(shape: TableShape, rows: NDArray[np.int64], cells: NDArray[np.int64]) -> _Rankings:
    _, pages = sum_runs(rows >> shape.page_shift, cells)
    early = pages[:, _EARLY_HEADS] + pages[:, _EARLY_TAILS]
    late = pages[:, _LATE_HEADS] + pages[:, _LATE_TAILS]
    return _groups(shape, early + late, early + late), _groups(shape, early, late)


def _curve(page_rows: int, tables: list[_Rankings], capacities_bytes: Sequence[float]) -> HitCurve:
    """Return the curve of some tables that share one DRAM."""
    hindsight, learnt = (_hit_shares(each, capacities_bytes) for each in zip(*tables, strict=True))
    return HitCurve(page_rows=page_rows, dram_share=DRAM_SHARES, hindsight=hindsight, learnt=learnt)


def _bag_sizes(sizes: NDArray[np.int64], bags: NDArray[np.int64]) -> BagSizes:
    if len(sizes) == 0:  # a declared table that no feature reads
        return BagSizes(mean=0.0, median=0, p99=0, max=0, empty_share=1.0)
    median, p99 = np.quantile(sizes, [0.5, 0.99], weights=bags, method="inverted_cdf")
    return BagSizes(
        mean=float(np.average(sizes, weights=bags)),
        median=int(median),
        p99=int(p99),
        max=int(sizes[-1]),
        empty_share=float(bags[sizes == 0].sum() / bags.sum()),
    )


def _skew(table_rows: int, reads: NDArray[np.int64]) -> Skew:
    reads = np.sort(reads)[::-1]
    exponent = None
    if (fitted := np.count_nonzero(reads >= _LEAST_FITTED_READS)) >= _LEAST_FITTED_ROWS:
        # Evenly spaced ranks would let the long tail outvote the head.
        ranks = np.unique(np.rint(np.geomspace(1, fitted, 64)).astype(np.int64))
        exponent = abs(float(np.polyfit(np.log(ranks), np.log(reads[ranks - 1]), 1)[0]))
    total = max(int(reads.sum()), 1)
    return Skew(
        top_1_percent_share=int(reads[: max(table_rows // 100, 1)].sum()) / total,
        top_10_percent_share=int(reads[: max(table_rows // 10, 1)].sum()) / total,
        zipf_exponent=exponent,
    )


def _drift(shape: TableShape, cells: NDArray[np.int64]) -> float | None:
    """Compare a stale hot set with a fresh one, on late reads that neither was chosen from.

    Both are chosen from as many samples, so a short trace's noise costs them alike and cancels.
    """
    hot_bytes = [max(int(_HOT_SHARE * len(cells)), 1) * shape.page_bytes]
    tested = cells[:, _LATE_TAILS]
    (stale,) = _hit_shares([_groups(shape, cells[:, _EARLY_HEADS], tested)], hot_bytes)
    (fresh,) = _hit_shares([_groups(shape, cells[:, _LATE_HEADS], tested)], hot_bytes)
    if fresh * tested.sum() < _LEAST_DRIFT_HITS:
        return None
    return max(1 - stale / fresh, 0.0)
