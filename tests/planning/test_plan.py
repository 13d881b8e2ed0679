import functools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.planning.helpers import MOVIES, small_trace, trace_of
from tests.support import data
from tierstore.policies import Frequency
from tierstore.traces import open_trace

pytestmark = pytest.mark.slow

QUICK = {"batch": 512, "policies": "frequency", "page_rows": 1}


@functools.cache
def quick_plan():
    return ts.plan(small_trace(), **QUICK)


def replayed(trace, trial, dram_bytes, **options):
    setting = {"policies": trial.policy, "page_rows": trial.page_rows, "dram": dram_bytes}
    return ts.replay(trace, **setting, **options).results[0].modelled


def assert_is_least(trace, plan, **options):
    """Check the plan with real replays, against a replay with every row in DRAM."""
    chosen = plan.recommendation
    (all_dram,) = ts.replay(trace, policies="static", dram="100%", dry=True, **options).results
    target = plan.target.relative_to_all_dram * all_dram.modelled.lookups_per_second
    enough = replayed(trace, chosen, chosen.dram_bytes, **options)
    less = replayed(trace, chosen, int(chosen.dram_bytes * 0.8), dry=True, **options)
    assert less.lookups_per_second < target <= enough.lookups_per_second
    assert enough == chosen.modelled
    assert not plan.fifth_less.reached


@pytest.mark.parametrize("target", [None, "80%", 1.1])
def test_the_recommendation_reaches_the_target_and_a_fifth_less_does_not(target):
    trace = small_trace()
    assert_is_least(trace, ts.plan(trace, target=target, batch=256), batch=256)


@pytest.mark.parametrize(
    ("name", "reading"),
    [(MOVIES, {"columns": [1], "time": 3}), ("cache2k/web07.trace.xz", {"format": "int32-be"})],
)
def test_so_it_is_on_real_traces(name, reading):
    trace = open_trace(data(name), **reading)
    assert_is_least(trace, ts.plan(trace, batch=2048), batch=2048)


def test_a_load_must_be_held_and_replaces_the_default_target():
    trace, options = small_trace(), {"max_request_ms": 1e6, **QUICK}
    most = quick_plan().choices[0].setting.modelled.highest_samples_per_second
    plan = ts.plan(trace, samples_per_second=0.8 * most, **options)
    assert plan.target.relative_to_all_dram is None
    less, enough = (trial.modelled for trial in (plan.fifth_less, plan.recommendation))
    assert less.highest_samples_per_second < 0.8 * most <= enough.highest_samples_per_second


def test_a_latency_limit_costs_dram():
    trace = small_trace()
    free = quick_plan().recommendation
    limited = ts.plan(trace, max_latency_ns=500, **QUICK).recommendation
    assert limited.modelled.latency_ns["cxl"] <= 500 < free.modelled.latency_ns["cxl"]
    assert limited.dram_bytes > free.dram_bytes


def test_a_target_that_needs_no_dram_gets_none():
    plan = ts.plan(small_trace(), target=0.1, **QUICK)
    assert (plan.recommendation.dram_bytes, plan.fifth_less) == (0, None)


def test_an_unreachable_target_has_no_recommendation():
    plan = ts.plan(small_trace(), target=3, **QUICK)
    assert (plan.recommendation, plan.store_call) == (None, None)
    assert plan.trials and not any(trial.reached for trial in plan.trials)
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["recommendation"] is None


def test_large_pages_win_when_hot_rows_lie_together(tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, (2000, 10)).tolist()
    plan = ts.plan(trace_of(tmp_path, {"t": 100_000}, t=ids), batch=250, cpu_cache=0)
    assert plan.recommendation.page_rows == 64
    assert plan.recommendation.dram_bytes < 256 * 512


def test_prices_cover_both_tiers_and_the_metadata():
    plan = ts.plan(small_trace(), prices={"dram": 8, "cxl": 3}, **QUICK)
    chosen, size = plan.recommendation, plan.settings["size_bytes"]
    dram = chosen.dram_bytes + chosen.metadata_bytes
    assert chosen.cost == pytest.approx((8 * dram + 3 * (size - chosen.dram_bytes)) / 1e9)
    assert plan.choices[0].cost == pytest.approx(8 * size / 1e9)


def test_cheap_dram_is_used_for_everything_and_equal_prices_keep_the_least():
    trace = small_trace()
    cheap, equal = (ts.plan(trace, prices={"dram": p, "cxl": 3}, **QUICK) for p in (1, 3))
    assert cheap.recommendation.dram_bytes == cheap.settings["size_bytes"]
    assert any("cheaper than a slower tier" in warning for warning in cheap.warnings)
    assert equal.recommendation.dram_bytes == quick_plan().recommendation.dram_bytes


def test_dram_takes_what_a_small_slower_tier_cannot():
    plan = ts.plan(small_trace(), tiers={"cxl": "60%"}, **QUICK)
    assert 0.4 <= plan.recommendation.dram_bytes / plan.settings["size_bytes"] <= 0.42


def test_dram_takes_what_a_small_drive_cannot():
    plan = ts.plan(
        small_trace(), tiers={"flash": "50%"}, target=0.001, **QUICK | {"page_rows": [1, 8]}
    )
    assert 0.5 <= plan.recommendation.dram_bytes / plan.settings["size_bytes"] <= 0.52


def test_the_printed_call_builds_the_recommended_store(tmp_path):
    name = 'it\'s "é"\x1b'
    ids = np.random.default_rng(0).zipf(1.2, (1000, 8)) % 900
    trace = trace_of(tmp_path, {name: {"rows": 900, "dim": 64}}, **{name: ids.tolist()})
    options = {**QUICK, "batch": 100, "options": {"frequency": {"margin": 2}}}
    plan = ts.plan(trace, migration_budget="1MiB", **options)
    assert "\x1b" not in plan.store_call
    source = plan.store_call.replace('node=nodes["cxl"]', "emulated=True")
    names = {"weights": {name: np.zeros((900, 64), np.float32)}}
    exec(source, names)
    with names["store"] as store:
        assert (store.placement(name) == 0).sum() == plan.recommendation.dram_bytes // 256
    assert "margin=2" in source and 'migration_budget="1MiB"' in source


def test_a_short_trace_is_warned_of_and_a_long_one_is_not():
    steady = {"rows": 1000, "drift": 0, "bursts": 0}
    short, long = (ts.plan(small_trace(samples=n, **steady), **QUICK) for n in (600, 16_384))
    assert any("too short" in warning for warning in short.warnings)
    assert not any("too short" in w or "not settled" in w for w in long.warnings)


def test_traffic_that_changes_is_warned_of(tmp_path):
    random = np.random.default_rng(0)
    ids = np.r_[random.integers(0, 50, (2500, 4)), random.integers(0, 1000, (1500, 4))]
    trace = trace_of(tmp_path, {"t": 1000}, t=ids.tolist())
    plan = ts.plan(trace, target=0.8, **{**QUICK, "batch": 250})
    assert any("not settled" in warning for warning in plan.warnings)
    (early, late), chosen = plan.choices[1].halves_dram_bytes, plan.recommendation
    assert early < chosen.total_dram_bytes < late
    assert plan.total_dram_range_bytes == (early, late)


def test_other_processes_give_the_same_plan():
    trace, options = small_trace(), {"batch": 512, "page_rows": [1, 8]}
    here = ts.plan(trace, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert ts.plan(trace, executor=executor, **options) == here


def test_a_trace_too_large_to_keep_is_read_again_and_not_sent(monkeypatch):
    kept = quick_plan()
    monkeypatch.setattr("tierstore._planning.search.MAX_KEPT_BYTES", 1000)
    assert ts.plan(small_trace(), **QUICK) == kept
    with ThreadPoolExecutor(1) as executor, pytest.raises(MemoryError, match="sent to workers"):
        ts.plan(small_trace(), executor=executor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 95}, "like 0.95 or '95%'"),
        ({"target": "most"}, "like 0.95 or '95%'"),
        ({"target": 0}, "like 0.95 or '95%'"),
        ({"target": "nan"}, "finite"),
        ({"samples_per_second": 0}, "above 0"),
        ({"max_request_ms": 0}, "above 0"),
        ({"max_latency_ns": -1}, "above 0"),
        ({"prices": {"dram": 1}}, "'cxl' has none"),
        ({"prices": {"dram": 1, "cxl": 1, "ssd": 1}}, "price for 'ssd'"),
        ({"prices": {"dram": -1, "cxl": 1}}, "at least 0"),
        ({"policies": "oracle"}, "see the future"),
        ({"policies": [Frequency()]}, "takes names"),
        ({"page_rows": []}, "must not be empty"),
        ({"tiers": {"dram": "5%"}}, "finds the size of DRAM"),
        ({"executor": "ray"}, "concurrent.futures.Executor"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ts.TierStoreError, match=message):
        ts.plan(small_trace(samples=8), **options)
