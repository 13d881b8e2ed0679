import dataclasses

import numpy as np
import pytest

import tierstore as ts
from tests.planning.helpers import MOVIES, POLICIES, small_trace, trace_of
from tests.support import data
from tierstore.traces import open_trace

pytestmark = pytest.mark.slow


def assert_alike(trace, **options):
    real, dry = (ts.replay(trace, dry=dry, **options).results for dry in (False, True))
    for with_rows, without in zip(real, dry, strict=True):
        assert with_rows.measured.ns_per_lookup > 0
        assert dataclasses.replace(with_rows, measured=None) == without
        for table in trace.tables:
            assert np.array_equal(with_rows.placement(table.name), without.placement(table.name))
    return real


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"page_rows": 8, "dram": "20%", "migration_budget": "32KiB"},
        {"tiers": {"dram": "3%", "cxl": "20%", "far": None}},
        {"dram": 0},
        {"tiers": {"flash": None}, "samples_per_second": 1000},
        {"dram": "100%", "cpu_cache": 0},
    ],
)
def test_a_real_and_a_dry_replay_agree_on_everything(options):
    assert_alike(small_trace(), policies=POLICIES, batch=256, **options)


def test_they_agree_on_mixed_shared_and_empty_tables(tmp_path):
    ids = np.random.default_rng(0).zipf(1.3, (3, 2000, 3)) % 300
    declared = {
        "shared": {"rows": 300, "dim": 24, "dtype": "int8", "columns": ["a", "b"]},
        "c": {"rows": 301, "dim": 100},
        "unread": 5,
    }
    bags = dict(zip("abc", ids.tolist(), strict=True))
    trace = trace_of(tmp_path, declared, **bags, unread=[[]] * 2000)
    assert any(result.rows_moved for result in assert_alike(trace, batch=100, dram="10%"))


def test_they_agree_when_one_epoch_has_millions_of_lookups():
    assert_alike(small_trace(samples=4096, bag_size=200), policies="frequency", batch=2048)


def test_frequency_serves_62_percent_of_real_ratings_from_525_rows():
    trace = open_trace(data(MOVIES), columns=[1], time=3)
    result = ts.replay(trace, dram="5%", batch=1024)
    static, frequency, _ = result.results
    assert [tier.capacity_bytes for tier in result.tiers] == [268_953, 5_379_072]
    assert frequency.lookups == 74_400
    assert (frequency.placement(trace.tables[0].name) == 0).sum() == 525
    assert frequency.lookup_share["dram"] >= 0.62 > static.lookup_share["dram"]


def test_a_recording_replays_at_its_own_epochs_to_the_stores_placement(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "live.parquet"
    table = ts.Table(np.ones((2000, 32), np.float32), page_rows=4)
    tiers = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    with ts.Store({"t": table}, tiers, "frequency", interval_seconds=None, sample_rate=1) as store:
        with store.record(path):
            for bags in random.integers(50, 400, 12):
                store.lookup("t", random.zipf(1.2, (bags, 5)) * 37 % 2000)
                store.rebalance()
        live = store.placement("t")
    result = ts.replay(path, policies="frequency", dram="10%", dry=True)
    assert result.settings["batch"] is None
    assert result.results[0].rows_moved > 0
    assert np.array_equal(result.results[0].placement("t"), live)


def test_they_agree_over_a_file_whose_pages_are_not_all_tracked(tmp_path):
    rows = 1 << 20
    ids = np.random.default_rng(0).zipf(1.2, (1024, 8)) * 7919 % rows
    trace = trace_of(tmp_path, {"t": {"rows": rows, "dim": 2}}, t=ids.tolist())
    options = {"page_rows": 1, "batch": 128, "dram": 8 * 100, "tiers": {"flash": None}}
    static, frequency = assert_alike(trace, policies="static,frequency", **options)
    for result in static, frequency:
        assert result.placement("t")[7919] == 0 and (result.placement("t") == 0).sum() == 100
        assert result.lookup_share["dram"] > 0.5
