"""Counts reads over a file on real traces: ``python -m benches.flash.placement DATA``.

The first table repeats ``benches.hit_share``, with only three pages tracked for each in memory, as
in a large model. The second counts reads for each page size, in a memory of 5% of the table that
holds both the pages and what the store keeps for each. Ids there are either scattered, as hashed
ones are, or numbered as they first appear, which puts rows that are read together side by side.
"""

import itertools
from collections.abc import Iterator

import numpy as np

import tierstore
from benches.common import format_table, geometric_mean
from benches.real_traces import chosen_traces
from tierstore._base.shapes import TableShape, table_shape
from tierstore._engine.counts import count_pages
from tierstore._engine.engine import DryMover, Engine, Traffic
from tierstore._engine.protocol import build_layout
from tierstore._engine.tracking import TRACKED_BYTES, Tracker
from tierstore.policies import Learned
from tierstore.traces import Trace

BATCH, ROW_BYTES, PAGE_ROWS = 1024, (16, 32, 64, 128), (1, 2, 4, 8)
_BYTES_A_PAGE, _LONG_LOOKUPS = 3 * TRACKED_BYTES + 4, 1_000_000


class _Flash:
    def latency_ns(self, traffic: Traffic) -> np.ndarray:
        return np.array([0, 100_000.0])


def _misses(batches: list[np.ndarray], shape: TableShape, pages: int) -> Iterator[np.ndarray]:
    """Yield how often each row that is not in memory is read, for each batch after a quarter."""
    layout = build_layout({"t": shape}, [pages * shape.page_bytes, None])
    tracker = Tracker(layout, least=0)
    engine = Engine(layout, Learned(), DryMover(), _Flash(), 1 << 30, tracker=tracker)
    for number, ids in enumerate(batches):
        rows, counts = np.unique(ids, return_counts=True)
        if 4 * number >= len(batches):
            yield counts[engine.tiers_of(rows >> shape.page_shift) > 0]
        engine.run_epoch(count_pages(ids >> shape.page_shift))


def hit_shares(traces: dict[str, Trace]) -> Iterator[list[object]]:
    """The percentage of lookups from DRAM, over memory and over a file."""
    for (name, trace), percent in itertools.product(traces.items(), (1, 5, 20)):
        batches, rows = [batch.indices for batch in trace.batches(BATCH)], trace.tables[0].rows
        shape = table_shape(rows, 64, "fp32")
        missed = sum(map(np.sum, _misses(batches, shape, rows * percent // 100)))
        lookups = sum(map(len, batches[-(-len(batches) // 4) :]))
        replayed = tierstore.replay(trace, policies=["learned"], dram=f"{percent}%", dry=True)
        over_memory = 100 * replayed.results[0].lookup_share["dram"]
        yield [name, f"{percent}%", over_memory, 100 - 100 * missed / lookups]


def page_sizes(traces: dict[str, Trace]) -> Iterator[list[object]]:
    """The distinct rows that batches read from the file, over those with pages of one row."""
    numbered = {"scattered": [], "in order of appearance": []}
    for trace in traces.values():
        if len(ids := np.hstack([batch.indices for batch in trace.batches(BATCH)])) > _LONG_LOOKUPS:
            continue
        _, firsts, distinct = np.unique(ids, return_index=True, return_inverse=True)
        orders = np.random.default_rng(0).permutation(len(firsts)), firsts.argsort().argsort()
        for own, order in zip(numbered.values(), orders, strict=True):
            own.append((np.array_split(order[distinct], len(ids) // BATCH), trace.tables[0].rows))
    for (name, own), row_bytes in itertools.product(numbered.items(), ROW_BYTES):
        reads = np.zeros((len(own), len(PAGE_ROWS)))
        for trace, size in np.ndindex(reads.shape):
            batches, rows = own[trace]
            shape = table_shape(rows, row_bytes // 4, "fp32", PAGE_ROWS[size])
            pages = shape.total_bytes // 20 // (shape.page_bytes + _BYTES_A_PAGE)
            reads[trace, size] = sum(map(len, _misses(batches, shape, pages)))
        yield [name, row_bytes, *map(geometric_mean, (reads / reads[:, :1]).T.tolist())]


def main() -> None:
    traces = chosen_traces(__doc__, ("MovieTweetings", "Online Retail", "web07", "orm-night"))
    print(format_table(["trace", "DRAM", "over memory", "over a file"], list(hit_shares(traces))))
    sizes = [f"{size} rows" for size in PAGE_ROWS]
    print(format_table(["ids", "row bytes", *sizes], list(page_sizes(traces))))


if __name__ == "__main__":
    main()
