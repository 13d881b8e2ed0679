"""Our policies beside libCacheSim's algorithms: ``python -m benches.hit_share DATA``.

Both place rows only between batches of 1024 lookups, and the first quarter is warm-up. A cache
sees each lookup in order, and what it holds at the end of a batch serves the next. Its promotions
are counted in two ways: every row that it admits, which is what a cache copies, and only the rows
that are still there when the batch ends, which is the least that it could be made to copy.
"""

import itertools
from typing import NamedTuple

import libcachesim
import numpy as np

import tierstore
from benches.common import format_table
from benches.real_traces import chosen_traces
from tierstore.traces import Trace

BATCH = 1024
POLICIES = ("learned", "frequency")
ALGORITHMS = {"S3-FIFO": "S3FIFO", "SIEVE": "Sieve", "ARC": "ARC", "LIRS": "LIRS"}


class Score(NamedTuple):
    """All are for each 100 lookups."""

    dram_lookups: float
    rows_promoted: float
    rows_kept: float

    def __str__(self) -> str:
        return f"{self.dram_lookups:.1f} ({self.rows_promoted:.1f}, {self.rows_kept:.1f})"


def policy_score(trace: Trace, percent: int, policy: str) -> Score:
    run = tierstore.replay(trace, policies=[policy], dram=f"{percent}%", dry=True)
    result = run.results[0]
    promoted = 100 * result.rows_promoted / result.lookups
    return Score(100 * result.lookup_share["dram"], promoted, promoted)


def cache_score(trace: Trace, percent: int, algorithm: str) -> Score:
    rows = trace.tables[0].rows
    size = rows * percent // 100
    cache = getattr(libcachesim, ALGORITHMS[algorithm])(cache_size=size, hashpower=16)
    requests = np.array([libcachesim.Request(obj_size=1, obj_id=row + 1) for row in range(rows)])

    def held(ids: np.ndarray) -> np.ndarray:
        found = [cache.find(request, False) is not None for request in requests[ids]]
        return np.array(found, bool)

    batches = [batch.indices for batch in trace.batches(BATCH)]
    warmup = -(-len(batches) // 4)
    lookups = hits = promoted = kept = 0
    for ids in batches[:warmup]:
        sum(map(cache.get, requests[ids]))
    for ids in batches[warmup:]:
        distinct, counts = np.unique(ids, return_counts=True)
        before = held(distinct)
        lookups += len(ids)
        hits += counts[before].sum()
        promoted += len(ids) - sum(map(cache.get, requests[ids]))
        kept += held(distinct[~before]).sum()
    assert held(np.arange(rows)).sum() <= size, "ghost entries were counted as held"
    return Score(100 * hits / lookups, 100 * promoted / lookups, 100 * kept / lookups)


def main() -> None:
    traces = chosen_traces(__doc__, ("MovieTweetings", "Online Retail", "web07", "orm-night"))
    rows, leads = [], []
    for (name, trace), percent in itertools.product(traces.items(), (1, 5, 20)):
        caches = {algorithm: cache_score(trace, percent, algorithm) for algorithm in ALGORITHMS}
        ours = [policy_score(trace, percent, policy) for policy in POLICIES]
        best = max(caches, key=caches.get)
        leads.append(ours[0].dram_lookups - caches[best].dram_lookups)
        cells = [f"{score.dram_lookups:.1f} ({score.rows_promoted:.1f})" for score in ours]
        rows.append([name, f"{percent}%", *cells, f"{best} {caches[best]}"])
    print("For each 100 lookups: served from DRAM (rows promoted, rows kept to the batch's end)")
    print(format_table(["trace", "DRAM", *POLICIES, "best cache"], rows))
    print(f"learned leads by {np.mean(leads):.2f} points on average, and at least {min(leads):.2f}")


if __name__ == "__main__":
    main()
