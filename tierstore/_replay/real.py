"""A replay's real store: rows in arenas, pooled by the kernel and copied by migrations."""

import time
from collections.abc import Callable

import numpy as np

from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import EpochReport, LatencySource
from tierstore._engine.protocol import Layout, Policy
from tierstore._replay.scenario import Scenario
from tierstore._replay.steps import Step
from tierstore._store import internal
from tierstore._store.table import Table
from tierstore._store.tier import Tier
from tierstore.traces import Trace


class RealStage:
    """A store that sees every id, and whose slower tiers are emulated."""

    has_rows = True

    def __init__(
        self,
        trace: Trace,
        scenario: Scenario,
        layout: Layout,
        policy: Policy,
        latencies: LatencySource,
    ) -> None:
        tables = {
            name: Table._from_reader(shape, _invented_rows(shape), mode="sum", padding_idx=None)
            for name, shape in scenario.shapes.items()
        }
        sizes = zip(scenario.tier_names, layout.capacity_bytes.tolist(), strict=True)
        self._store = internal.assemble(
            tables,
            [Tier(name, size, emulated=index > 0) for index, (name, size) in enumerate(sizes)],
            policy,
            heat=layout.heat,
            latencies=latencies,
            interval_seconds=None,
            sample_rate=1,
            migration_budget=scenario.budget_bytes,
            threads=1,
            seed=scenario.seed,
        )
        self.engine = internal.engine_of(self._store)
        self._features = tuple(layout.table_names[table] for table in trace.features)
        self._out = np.zeros((0, sum(scenario.shapes[n].dim for n in self._features)), np.float32)

    def serve(self, step: Step) -> float:
        batch = step.reads.batch
        assert batch is not None
        if len(self._out) < batch.samples:
            # Written now, so that its page faults are not timed as lookups.
            self._out = np.ones((batch.samples, self._out.shape[1]), np.float32)
        out = self._out[: batch.samples]
        start = time.perf_counter()
        self._store.lookup_batch(batch.indices, batch.offsets, tables=self._features, out=out)
        return time.perf_counter() - start

    def end_epoch(self, step: Step, upcoming: PageCounts | None) -> EpochReport:
        return internal.run_epoch(self._store, upcoming)

    def close(self) -> None:
        self._store.close()


def _invented_rows(shape: TableShape) -> Callable[[int, int], Packed]:
    """Return a reader of rows that repeat: a trace has no weights, and speed ignores them."""
    count = max(min(shape.rows, MIB // (16 * shape.dim)), 1)
    values = np.random.default_rng(0).standard_normal((count, shape.dim), np.float32)
    block, _ = FORMATS[shape.dtype].encode(values)
    return lambda start, stop: block[np.arange(start, stop) % count]
