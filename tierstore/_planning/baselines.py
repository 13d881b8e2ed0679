"""Times a tiered store beside plainer ways to read the same rows, on this machine."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np

from tierstore._base.sizes import MIB
from tierstore._planning.scenario import Scenario
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier
from tierstore.traces import Batch, Trace

_SAMPLES, _WARM_TURNS, _TURNS = 1024, 8, 24
_MAX_BYTES = 256 * MIB  # the rows are held three times over


def time_baselines(trace: Trace, scenario: Scenario) -> dict[str, float]:
    """Return the median ns a lookup of each way, the tiered store's first; none for a large model.

    They take turns on one thread, with new ids in each turn.
    """
    shapes = scenario.shapes
    if sum(4 * shape.rows * shape.dim for shape in shapes.values()) > _MAX_BYTES:
        return {}
    arrays = {name: np.ones((s.rows, s.dim), np.float32) for name, s in shapes.items()}
    tables = {n: Table(arrays[n], dtype=s.dtype, page_rows=s.page_rows) for n, s in shapes.items()}
    names = [trace.tables[table].name for table in trace.features]
    batches = list(itertools.islice(trace.batches(_SAMPLES), _WARM_TURNS + _TURNS))
    most = max(len(batch.indices) for batch in batches)
    gathered = {name: np.ones((most, shapes[name].dim), np.float32) for name in names}
    pooled = np.ones((_SAMPLES, sum(shapes[name].dim for name in names)), np.float32)

    def gather(batch: Batch) -> None:
        for feature, name in enumerate(names):
            ids = batch.ids(feature)
            # The default mode would copy the result once more.
            arrays[name].take(ids, axis=0, out=gathered[name][: len(ids)], mode="clip")

    with contextlib.ExitStack() as stack:

        def pooling(tiers: list[Tier]) -> Callable[[Batch], object]:
            store = stack.enter_context(Store(tables, tiers, interval_seconds=None, threads=1))
            return lambda batch: store.lookup_batch(
                batch.indices, batch.offsets, tables=names, out=pooled[: batch.samples]
            )

        first = Tier("dram", scenario.capacities_bytes[0])
        ways = {
            "store, two tiers": pooling([first, Tier("slower", emulated=True)]),
            "store, one tier": pooling([Tier("dram")]),
            "numpy.take, with no sums": gather,
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for batch, (name, way) in itertools.product(batches, ways.items()):
            start = time.perf_counter_ns()
            way(batch)
            times[name].append((time.perf_counter_ns() - start) / max(len(batch.indices), 1))
    return {name: statistics.median(each[-_TURNS:]) for name, each in times.items()}
