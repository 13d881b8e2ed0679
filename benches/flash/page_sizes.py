"""Counts reads for each page size, in equal memory: ``python -m benches.flash.page_sizes DATA``.

The memory is 5% of the table, and holds both the pages and what the store keeps for each. A batch
reads each distinct row that is not in memory. Ids are either scattered, as hashed ones are, or
numbered as they first appear, which puts rows that are read together side by side.
"""

import itertools

import numpy as np

from benches.common import format_table, geometric_mean
from benches.real_traces import chosen_traces
from tierstore._base.shapes import table_shape
from tierstore._engine.counts import count_pages
from tierstore._engine.engine import DryMover, Engine, Traffic
from tierstore._engine.layouts import build_layout
from tierstore._engine.tracking import TRACKED_BYTES, Tracker
from tierstore.policies import Learned

ROW_BYTES, PAGE_ROWS = (16, 32, 64, 128), (1, 2, 4, 8)
_BYTES_A_PAGE = 3 * TRACKED_BYTES + 4


class _Flash:
    def latency_ns(self, traffic: Traffic) -> np.ndarray:
        return np.array([0, 100_000.0])


def reads(batches: list[np.ndarray], rows: int, row_bytes: int, page_rows: int) -> int:
    """Return the reads after the first quarter of the batches."""
    shape = table_shape(rows, row_bytes // 4, "fp32", page_rows)
    pages = shape.total_bytes // 20 // (shape.page_bytes + _BYTES_A_PAGE)
    layout = build_layout({"t": shape}, [pages * shape.page_bytes, None])
    engine = Engine(
        layout, Learned(), DryMover(), _Flash(), 1 << 30, tracker=Tracker(layout, least=0)
    )
    missed = []
    for ids in batches:
        missed.append(np.count_nonzero(engine.tiers_of(np.unique(ids) // page_rows)))
        engine.run_epoch(count_pages(ids // page_rows))
    return sum(missed[len(missed) // 4 :])


def main() -> None:
    traces = chosen_traces(__doc__, ("MovieTweetings", "Online Retail", "web07"))
    numbered = {"scattered": [], "in order of appearance": []}
    for trace in traces.values():
        ids, rows = (
            np.hstack([batch.indices for batch in trace.batches(1024)]),
            trace.tables[0].rows,
        )
        _, firsts, distinct = np.unique(ids, return_index=True, return_inverse=True)
        orders = np.random.default_rng(0).permutation(len(firsts)), firsts.argsort().argsort()
        for own, order in zip(numbered.values(), orders, strict=True):
            own.append((np.array_split(order[distinct], len(ids) // 1024), rows))
    lines = []
    for (name, own), row_bytes in itertools.product(numbered.items(), ROW_BYTES):
        counts = [[reads(*trace, row_bytes, size) for size in PAGE_ROWS] for trace in own]
        ratios = np.array(counts) / np.array(counts)[:, :1]
        lines.append([name, row_bytes, *map(geometric_mean, ratios.T.tolist())])
    print("Reads, over those with pages of one row")
    print(format_table(["ids", "row bytes", *(f"{size} rows" for size in PAGE_ROWS)], lines))


if __name__ == "__main__":
    main()
