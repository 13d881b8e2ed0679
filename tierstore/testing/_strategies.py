"""Hypothesis strategies. Each shrinks toward two tiers, one small table and few reads.

Some versions of Hypothesis parse a lambda's source each time that a strategy is made from it. So
strategies are made once where they can be, and take no lambdas.
"""

import functools
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_int
from tierstore._engine.counts import PageCounts
from tierstore._engine.protocol import Epoch, Layout, Moves

# Some sizes divide each other, and some, like those of quantised rows, do not.
_ROW_BYTES = (64, 256, 72, 36)
_PAGE_ROWS = (1, 2, 8)
_LATENCIES_NS = (100.0, 250.0, 400.0, 1000.0)
_AMPLE_BUDGET_BYTES = 1 << 28
_MOST_EPOCHS = 8

_COUNTS, _HEATS = st.integers(1, 5) | st.integers(1, 1000), st.integers(1, 50)


@dataclass(frozen=True)
class DrawnEpoch:
    """One epoch's input, which does not depend on where the pages are."""

    counts: dict[int, int]
    sample_rate: float
    latency_ns: list[float]

    def page_counts(self) -> PageCounts:
        """Return the reads as the engine takes them."""
        pages = sorted(self.counts)
        counts = np.array([self.counts[page] for page in pages], np.int64)
        lookups = round(int(counts.sum()) / self.sample_rate)
        return PageCounts(np.array(pages, np.int64), counts, lookups, self.sample_rate)

    def __str__(self) -> str:
        rate = "" if self.sample_rate == 1 else f", sample_rate {self.sample_rate:g}"
        return f"reads {dict(sorted(self.counts.items()))}, latency_ns {self.latency_ns}{rate}"


@dataclass(frozen=True)
class Case:
    """A layout and some epochs, in plain numbers that read well when printed."""

    layout: Layout
    budget_bytes: int
    epochs: list[DrawnEpoch]

    def __str__(self) -> str:
        layout = self.layout
        fields = ["page_offsets", "page_bytes", "row_bytes", "capacity_bytes"]
        fields += ["heat"] * (layout.heat is not None)
        lines = [f"{field}: {getattr(layout, field).tolist()}" for field in fields]
        lines += [f"seed: {layout.seed}", f"budget_bytes: {self.budget_bytes}"]
        lines += [f"epoch {index}: {reads}" for index, reads in enumerate(self.epochs)]
        return "\n".join(f"  {line}" for line in lines)


def layouts(*, max_pages: int = 24, tight: bool = False) -> st.SearchStrategy[Layout]:
    """Return a strategy for layouts of 1 to 3 tables in 1 to 4 tiers.

    They have mixed page sizes, empty tables, tiers with no room, and heat or none.

    Parameters
    ----------
    max_pages
        The most pages in a table.
    tight
        If False, the last tier can hold every page. If True, the tiers may have no byte to spare,
        though some placement always fits.
    """
    return _layouts(check_int("max_pages", max_pages, 1), check_bool("tight", tight))


def epochs(layout: Layout, placement: NDArray[np.uint8]) -> st.SearchStrategy[Epoch]:
    """Return a strategy for a first epoch of `layout`, with its pages at `placement`."""
    return _epochs(layout, placement)


@st.composite
def cases(draw: st.DrawFn, tight: bool) -> Case:
    """Draw a whole test case."""
    layout = draw(layouts(tight=tight))
    each = _reads(layout.page_count, layout.tier_count)
    reads = draw(st.lists(each, min_size=1, max_size=_MOST_EPOCHS))
    return Case(layout, draw(_budgets(layout)), reads)


@st.composite
def _layouts(draw: st.DrawFn, max_pages: int, tight: bool) -> Layout:
    tier_count = draw(st.sampled_from([2, 2, 2, 3, 3, 1, 4]))
    tables = draw(_tables(max_pages))
    row_bytes, page_rows, pages = np.array(tables).T
    page_bytes = row_bytes * page_rows
    # Capacities come from sharing the pages out, so that they can always be met.
    capacities, left = [], pages
    for _ in range(tier_count - 1):
        taken = np.array([draw(st.integers(0, int(count))) for count in left])
        capacities.append(int(taken @ page_bytes) + draw(st.sampled_from([0, 0, 1, 100])))
        left = left - taken
    capacities.append(int((left if tight else pages) @ page_bytes))
    count = int(pages.sum())
    heat = draw(st.none() | _by_page(count, _HEATS))
    return Layout(
        table_names=tuple(f"table{index}" for index in range(len(tables))),
        page_offsets=np.cumsum([0, *pages]),
        page_bytes=page_bytes,
        row_bytes=row_bytes,
        capacity_bytes=np.array(capacities),
        heat=None if heat is None else np.array([heat.get(p, 0) for p in range(count)], "f4"),
        seed=draw(st.integers(0, 3)),
    )


@functools.cache
def _tables(max_pages: int) -> st.SearchStrategy[list[tuple[int, int, int]]]:
    """Return a strategy for each table's row bytes, page rows and pages."""

    def has_pages(tables: list[tuple[int, int, int]]) -> bool:
        return any(pages for _, _, pages in tables)

    sizes = st.sampled_from(_ROW_BYTES), st.sampled_from(_PAGE_ROWS)
    table = st.tuples(*sizes, st.integers(0, max_pages))
    return st.lists(table, min_size=1, max_size=3).filter(has_pages)


@functools.cache
def _by_page(page_count: int, values: st.SearchStrategy[int]) -> st.SearchStrategy[dict[int, int]]:
    # Not `dictionaries`, which draws again and again to find a page that it has not had.
    pairs = st.tuples(st.integers(0, max(page_count - 1, 0)), values)
    return st.lists(pairs, max_size=page_count).map(dict)


@st.composite
def _reads(draw: st.DrawFn, page_count: int, tier_count: int) -> DrawnEpoch:
    counts = draw(_by_page(page_count, _COUNTS))
    if draw(st.booleans()):  # those are nearly always sparse, and would seldom fill a tier
        counts = dict.fromkeys(range(page_count), draw(_COUNTS)) | counts
    sample_rate, latency_ns = draw(st.sampled_from([1.0, 1.0, 0.125])), [0.0] * tier_count
    if draw(st.booleans()):
        latency_ns = [draw(st.sampled_from(_LATENCIES_NS)) for _ in latency_ns]
    return DrawnEpoch(counts, sample_rate, latency_ns)


def _budgets(layout: Layout) -> st.SearchStrategy[int]:
    return st.just(_AMPLE_BUDGET_BYTES) | st.integers(0, 4 * int(layout.page_bytes.max()))


@st.composite
def _epochs(draw: st.DrawFn, layout: Layout, placement: NDArray[np.uint8]) -> Epoch:
    reads = draw(_reads(layout.page_count, layout.tier_count))
    counts, placement = reads.page_counts(), np.array(placement, np.uint8)
    placement.flags.writeable = False
    sizes = np.repeat(layout.page_bytes, np.diff(layout.page_offsets))
    used_bytes = np.bincount(placement, sizes, layout.tier_count).astype(np.int64)
    read_bytes = counts.counts * layout.row_bytes[layout.table_of(counts.pages)]
    traffic = np.bincount(placement[counts.pages], read_bytes, layout.tier_count)
    return Epoch(
        index=0,
        lookups=counts.lookups,
        sample_rate=counts.sample_rate,
        pages=counts.pages,
        counts=counts.counts,
        placement=placement,
        applied=Moves(),
        free_bytes=layout.capacity_bytes - used_bytes,
        traffic_bytes=traffic / counts.sample_rate,
        latency_ns=np.array(reads.latency_ns),
        budget_bytes=draw(_budgets(layout)),
    )
