import numpy as np
import pytest

import tierstore as ts
from tests.stores import Scripted, make_store
from tests.traces.trace_support import samples_of
from tierstore.traces import generate, open_trace, write_trace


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


@pytest.mark.parametrize("dry", [True, False])
def test_replay_shows_the_policy_what_the_store_did_of_repeated_bags(tmp_path, dry):
    live, replayed = Scripted(), Scripted()
    tables = {name: ts.Table(np.ones((9, 4), np.float32), page_rows=1) for name in "ab"}
    users, items = [[1, 2, 3]] * 3 + [[1, 2, 4]], [[5], [5], [6, 7], [6, 7]]
    with (
        make_store(tables, policy=live, sample_rate=1) as store,
        store.record(tmp_path / "live.parquet"),
    ):
        for step in (1, -1, 1):  # each call begins with the bags that the one before ended with
            bags = users[::step] + items[::step]
            store.lookup_batch(np.concatenate(bags), np.cumsum([0, *map(len, bags)]))
        store.rebalance()
    options = {"policies": [replayed], "dram": "30%", "warmup": 0, "dry": dry}
    (result,) = ts.replay(open_trace(tmp_path / "live.parquet"), **options).results
    assert result.lookups == 3 * 18
    for policy in (live, replayed):
        assert policy.epochs[0].pages.tolist() == [1, 2, 3, 4, 14, 15, 16]
        assert policy.epochs[0].counts.tolist() == [6, 6, 3, 3, 6, 3, 3]


@pytest.mark.parametrize("dry", [True, False])
@pytest.mark.parametrize("user_first", [True, False])
def test_replay_finds_the_repeats_of_a_feature_that_shares_its_table(tmp_path, dry, user_first):
    live, replayed, rng = Scripted(), Scripted(), np.random.default_rng(0)
    table = ts.Table(np.ones((99, 4), np.float32), page_rows=1)
    with make_store({"item": table}, policy=live, sample_rate=1) as store:
        with store.record(tmp_path / "ranking.parquet"):
            for ids in rng.permuted(np.tile(np.arange(99), (4, 1)), axis=1):
                bags = [*[ids[:7]] * 10, *ids[7:27].reshape(10, 2)][:: 1 if user_first else -1]
                offsets = np.cumsum([0, *map(len, bags)])
                store.lookup_batch(np.concatenate(bags), offsets, tables=["item", "item"])
            store.rebalance()
        with store.record(tmp_path / "plain.parquet"):
            store.lookup("item", [[1, 2]])
    trace = open_trace(tmp_path / "ranking.parquet", columns="item")
    write_trace(trace, tmp_path / "converted.parquet")
    for each in (trace, open_trace(tmp_path / "converted.parquet")):
        assert (each.feature_names, each.lookups) == (("item", "item.repeated"), 4 * 90)
        ts.replay(each, policies=[replayed], dram="30%", warmup=0, dry=dry)
    assert live.epochs[0].counts.sum() == 4 * 27
    np.testing.assert_array_equal(replayed.epochs[0].pages, live.epochs[0].pages)
    np.testing.assert_array_equal(replayed.epochs[0].counts, live.epochs[0].counts)
    assert open_trace(tmp_path / "plain.parquet").feature_names == ("item",)
    both = open_trace([tmp_path / "plain.parquet", tmp_path / "ranking.parquet"])
    assert sum(len(batch.indices) for batch in both.batches()) == 4 * 90 + 2


def test_neighbouring_candidates_with_one_id_do_not_end_a_run_of_repeats(tmp_path):
    live, replayed = Scripted(), Scripted()
    table = ts.Table(np.ones((30, 4), np.float32), page_rows=1)
    categories = [1, 2, 2, 3, 1, 1, 1, 4, 2, 5]
    store = make_store({"category": table}, policy=live, sample_rate=1)
    with store, store.record(tmp_path / "ranking.parquet"):
        for history in ([6, 7, 8, 9], [10, 11, 12]):
            offsets = np.cumsum([0, *[len(history)] * 10, *[1] * 10])
            store.lookup_batch(history * 10 + categories, offsets, tables=["category"] * 2)
        store.rebalance()
    ts.replay(open_trace(tmp_path / "ranking.parquet"), policies=[replayed], dram="30%", warmup=0)
    np.testing.assert_array_equal(replayed.epochs[0].pages, live.epochs[0].pages)
    np.testing.assert_array_equal(replayed.epochs[0].counts, live.epochs[0].counts)
