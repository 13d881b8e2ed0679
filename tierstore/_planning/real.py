"""A replay's real store: rows in arenas, pooled by the kernel and copied by migrations."""

import time
from collections.abc import Callable

import numpy as np

from tierstore._base.errors import CapacityError
from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, format_size
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import EpochReport, LatencySource
from tierstore._engine.protocol import Layout, Policy
from tierstore._memory.linux import available_memory_bytes
from tierstore._planning.scenario import Scenario
from tierstore._planning.steps import Step
from tierstore._store import internal
from tierstore._store.table import Table
from tierstore._store.tier import Tier
from tierstore.traces import Trace

# What a store takes beyond its rows: partly filled slabs, spare frames and buffers.
_STORE_SLACK_SHARE = 0.02
_STORE_SLACK_BYTES = 256 * MIB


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


def check_real_fits(scenario: Scenario, trace: Trace) -> None:
    """Raise unless there is room for one real store, and for a batch of its results."""
    shapes = list(scenario.shapes.values())
    paged_bytes = sum(shape.pages * shape.page_bytes for shape in shapes)
    pooled_bytes = 4 * sum(shapes[table].dim for table in trace.features)
    needed = (
        paged_bytes * (1 + _STORE_SLACK_SHARE)
        + _STORE_SLACK_BYTES
        + scenario.metadata_bytes()
        + min(scenario.batch or 0, scenario.samples) * pooled_bytes
    )
    if (available := available_memory_bytes()) is not None and needed > available:
        raise CapacityError(
            f"a replay with real rows needs about {format_size(needed)} of memory and "
            f"{format_size(available)} is available: --dry (dry=True) gives the same placements "
            "and modelled figures without allocating rows"
        )


def _invented_rows(shape: TableShape) -> Callable[[int, int], Packed]:
    """Return a reader of rows that repeat: a trace has no weights, and speed ignores them."""
    count = max(min(shape.rows, MIB // (16 * shape.dim)), 1)
    values = np.random.default_rng(0).standard_normal((count, shape.dim), np.float32)
    block, _ = FORMATS[shape.dtype].encode(values)
    return lambda start, stop: block[np.arange(start, stop) % count]
