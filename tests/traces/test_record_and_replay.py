import numpy as np
import pytest

import tierstore as ts
from tests.traces.trace_support import samples_of
from tierstore.traces import generate, open_trace


@pytest.mark.parametrize("dry", [True, False])
@pytest.mark.parametrize("calls", ["lookup_batch", "lookup"])
@pytest.mark.slow
def test_replaying_a_recording_gives_the_stores_placement(tmp_path, calls, dry):
    traffic = generate(samples=4096, rows=4000, table_count=3)
    shapes = (64, "fp32"), (16, "fp32"), (32, "int8")
    tables = {
        table.name: ts.Table(np.ones((table.rows, dim), np.float32), dtype=dtype)
        for table, (dim, dtype) in zip(traffic.tables, shapes, strict=True)
    }
    tiers = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    with ts.Store(tables, tiers, "frequency", sample_rate=1, interval_seconds=None) as store:
        first = {name: store.placement(name).copy() for name in tables}
        with store.record(tmp_path / "live.parquet"):
            for batch in traffic.batches(200):
                if calls == "lookup_batch":
                    store.lookup_batch(batch.indices, batch.offsets)
                else:
                    for feature, name in enumerate(tables):
                        starts = np.cumsum(batch.lengths(feature)) - batch.lengths(feature)
                        store.lookup(name, batch.ids(feature), starts)
                store.rebalance()
        live = {name: store.placement(name) for name in tables}

    recorded = open_trace(tmp_path / "live.parquet")
    assert recorded.lookups == traffic.lookups
    if calls == "lookup_batch":
        assert samples_of(recorded) == samples_of(traffic)
    (result,) = ts.replay(recorded, policies=["frequency"], dram="10%", dry=dry).results
    for name in tables:
        assert (live[name] != first[name]).any()
        np.testing.assert_array_equal(result.placement(name), live[name])
