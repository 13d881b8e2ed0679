import dataclasses
import json
import threading
import tracemalloc

import numpy as np
import pytest

from tests.planning.helpers import POLICIES, small_trace, trace_of
from tierstore import TierStoreError, replay
from tierstore.hardware import load_profile, solve
from tierstore.policies import Frequency, Moves
from tierstore.traces import generate


class Follower:
    """Keeps exactly the first page of each epoch in DRAM, and remembers what it was shown."""

    def start(self, layout):
        self.layout, self.epochs = layout, []
        return np.ones(layout.page_count, np.uint8)

    def step(self, epoch):
        self.epochs.append(epoch)
        held, wanted = np.flatnonzero(epoch.placement == 0), epoch.pages[:1]
        leaving = np.setdiff1d(held, wanted)
        return Moves(
            np.r_[wanted, leaving], np.r_[[0] * len(wanted), [1] * len(leaving)].astype(int)
        )


def dry(trace, **options):
    return replay(trace, **{"dry": True, "batch": 128, **options})


def test_shares_and_moves_are_counted_after_the_warm_up_only(tmp_path):
    ids = np.array([0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 2, 9, 2, 3, 4, 5])
    trace = trace_of(tmp_path, {"t": 16}, t=ids)
    (result,) = dry(trace, policies=Follower, batch=4, dram=1024, page_rows=2).results
    # Epoch 1 finds page 0 in DRAM, epoch 2 misses and swaps it for page 1, epoch 3 hits twice.
    assert result.lookups == 12
    assert result.lookup_share == {"dram": 6 / 12, "cxl": 6 / 12}
    assert (result.rows_moved, result.rows_promoted, result.bytes_moved) == (4, 2, 2048)
    assert result.placement("t").tolist() == [1, 1, 0, 0] + [1] * 12
    assert result.timeline.samples == (4, 8, 12, 16)
    assert result.timeline.lookup_share["dram"] == (0, 1, 0, 0.5)
    assert result.timeline.bytes_moved == (1024, 1024, 3072, 3072)


def test_a_policy_sees_each_epochs_pages_across_tables(tmp_path):
    declared = {"a": 5, "unread": 3, "b": {"rows": 100, "dim": 16}}
    trace = trace_of(tmp_path, declared, a=[[4, 4], [0]], unread=[[], []], b=[[0, 3, 4], [99]])
    policy = Follower()
    dry(trace, policies=policy, batch=2, dram="50%")
    (epoch,) = policy.epochs
    assert policy.layout.page_offsets.tolist() == [0, 5, 8, 33]
    assert policy.layout.heat is None
    assert (epoch.pages.tolist(), epoch.counts.tolist()) == ([0, 4, 8, 9, 32], [1, 2, 2, 1, 1])


def test_rows_past_32_bits_keep_their_pages(tmp_path):
    trace = trace_of(tmp_path, {"t": {"rows": 1 << 34, "dim": 1}}, t=np.array([7, (1 << 33) + 7]))
    policy = Follower()
    dry(trace, policies=policy, page_rows=1 << 20)
    assert policy.epochs[0].pages.tolist() == [0, 1 << 13]


def test_static_is_placed_by_the_warm_up_and_knows_nothing_later(tmp_path):
    trace = trace_of(tmp_path, {"t": 10}, t=np.array([7] * 4 + [7, 3, 3, 3] * 3))
    (result,) = dry(trace, policies="static", batch=4, dram=512).results
    assert np.flatnonzero(result.placement("t") == 0).tolist() == [7]
    assert result.lookup_share["dram"] == 0.25


def test_the_oracle_is_shown_the_next_epoch(tmp_path):
    trace = trace_of(tmp_path, {"t": 10}, t=np.repeat([5, 2, 8, 1], 4))
    (result,) = dry(trace, policies="oracle", batch=4, dram=512).results
    assert result.lookup_share["dram"] == 1


def test_modelled_figures_are_the_closed_loop_solution(tmp_path):
    trace = trace_of(tmp_path, {"t": 4}, t=[[0, 0, 0, 3], [3, 0, 0, 0]] * 4)
    (result,) = dry(trace, policies="static", batch=2, dram=512, cpu_cache=0).results
    mixed, all_dram = (solve(load_profile(), shares) for shares in ([3, 1], [1, 0]))
    modelled = result.modelled
    assert modelled.lookups_per_second == pytest.approx(mixed.gb_per_s * 1e9 / 512)
    assert modelled.samples_per_second == pytest.approx(modelled.lookups_per_second / 4)
    assert modelled.relative_to_all_dram == pytest.approx(mixed.gb_per_s / all_dram.gb_per_s)
    assert list(modelled.latency_ns.values()) == pytest.approx(mixed.latency_ns)


def test_all_dram_is_the_same_yardstick_at_every_page_size():
    trace = small_trace()
    results = [dry(trace, policies="frequency", page_rows=n).results[0].modelled for n in (1, 16)]
    (all_dram,) = dry(trace, policies="static", dram="100%").results
    assert all_dram.modelled.relative_to_all_dram == pytest.approx(1)
    for modelled in results:
        assert modelled.lookups_per_second / modelled.relative_to_all_dram == pytest.approx(
            all_dram.modelled.lookups_per_second
        )


def test_one_pass_feeds_all_policies_and_each_does_as_it_would_alone():
    source, passes = small_trace(), []
    trace = dataclasses.replace(source, _blocks=lambda: passes.append(1) or source._blocks())
    together = dry(trace, policies=POLICIES).results
    assert len(passes) == 1
    assert together == tuple(dry(trace, policies=name).results[0] for name in POLICIES)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trace():
    def peak_bytes(samples):
        trace = generate("zipf", samples=samples, rows=2000, table_count=1, bag_size=64)
        tracemalloc.start()
        try:
            dry(trace, policies="frequency", batch=1024)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1024)  # compiles
    # The extra ids take 36 MB. Reading ahead holds up to 5 MB, as the threads happen to run.
    assert peak_bytes(120_000) - peak_bytes(50_000) < 8e6


def test_json_has_the_documented_shape_and_every_resolved_option():
    result = dry(small_trace(), options={"frequency": {"margin": 3}}, cores=8, dtype="int8")
    printed = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert printed == result.to_dict()
    assert list(printed) == ["schema_version", "settings", "warnings", "trace", "tiers", "results"]
    settings = printed["settings"]
    assert settings["options"]["frequency"]["margin"] == 3
    assert "half_life" in settings["options"]["frequency"]
    assert (settings["cores"], settings["warmup_samples"]) == (8, 768)
    assert settings["tables"]["user"] == {"rows": 4000, "dim": 128, "dtype": "int8", "page_rows": 2}
    assert [tier["emulated"] for tier in printed["tiers"]] == [False, True]
    assert printed["trace"]["generated"]
    assert printed["results"][0]["measured"] is None
    assert "timeline" not in printed["results"][0]


def test_a_scaled_down_cpu_cache_is_reported_and_a_given_one_is_kept():
    scaled, given = (dry(small_trace(), policies="static", cpu_cache=c) for c in (None, "1MiB"))
    assert scaled.settings["cpu_cache_bytes"] == scaled.settings["size_bytes"] // 100
    assert any("scaled down" in warning for warning in scaled.warnings)
    assert given.settings["cpu_cache_bytes"] == 1 << 20
    assert not given.warnings


@pytest.mark.parametrize(
    ("samples", "batch", "warmup", "counted"),
    [
        (100, 10, 0.25, 70),
        (100, 1, 0.07, 93),
        (100, 10, 0, 100),
        (100, 60, 0.9, 40),
        (7, 9, 0.5, 7),
    ],
)
def test_the_warm_up_is_whole_epochs_and_leaves_one(tmp_path, samples, batch, warmup, counted):
    trace = trace_of(tmp_path, {"t": 4}, t=np.zeros(samples, int))
    result = dry(trace, batch=batch, warmup=warmup)
    assert {policy.lookups for policy in result.results} == {counted}
    assert any("one epoch" in warning for warning in result.warnings) == (batch > samples)


def test_epochs_without_lookups_are_passed_over(tmp_path):
    trace = trace_of(tmp_path, {"t": 40}, t=[[], [], [1], [], [1, 2], [], []])
    for result in dry(trace, policies=POLICIES, batch=1, page_rows=2, dram="50%").results:
        assert (result.lookups, result.timeline.samples) == (3, (3, 5))
    with pytest.raises(ValueError, match="no lookups after its warm-up"):
        dry(trace, batch=1, warmup=0.8)


def test_a_tier_that_the_profile_lacks_borrows_a_curve_and_says_so():
    result = dry(small_trace(), tiers={"dram": "2%", "cxl": "10%", "far": None})
    assert [tier.name for tier in result.tiers] == ["dram", "cxl", "far"]
    assert any("'far'" in warning and "'cxl'" in warning for warning in result.warnings)
    assert all(share > 0 for share in result.results[1].lookup_share.values())


def test_interleave_gets_the_weights_of_the_machine():
    dram, cxl = load_profile().tiers
    profile = dataclasses.replace(load_profile(), tiers=[dram, cxl.scaled_to(100)])
    result = dry(small_trace(), policies="interleave", hardware=profile, dram="100%")
    assert result.settings["options"]["interleave"]["weights"] == [4, 1]
    assert (result.results[0].placement("user") == 0).mean() == pytest.approx(0.8)


def test_labels_let_one_policy_be_compared_with_itself():
    policies = {"eager": "frequency", "wary": Frequency(margin=8)}
    eager, wary = dry(small_trace(), policies=policies).results
    assert (eager.policy, wary.policy) == ("eager", "wary")
    assert wary.rows_moved < eager.rows_moved


def test_reading_ahead_changes_no_result(monkeypatch):
    in_turn = dry(small_trace(), batch=512)
    monkeypatch.setattr("tierstore._planning.passes._LEAST_LOOKUPS_READ_AHEAD", 0)
    assert dry(small_trace(), batch=512).results == in_turn.results


def test_a_failing_policy_is_named_and_leaves_no_thread(monkeypatch):
    monkeypatch.setattr("tierstore._planning.passes._LEAST_LOOKUPS_READ_AHEAD", 0)

    class Faulty(Follower):
        def step(self, epoch):
            return 1 / 0

    with pytest.raises(TierStoreError, match=r"'Faulty' raised ZeroDivisionError.*test_replay_dry"):
        dry(small_trace(), policies=["frequency", Faulty])
    for thread in threading.enumerate():
        if thread.name == "tierstore-pipeline":
            thread.join(30)
            assert not thread.is_alive()


def test_progress_rises_to_its_total():
    calls = []
    dry(small_trace(), progress=lambda *call: calls.append(call))
    assert calls == [(done, 3072) for done in range(128, 3073, 128)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": []}, "policies must not be empty"),
        ({"policies": "lru,lru"}, "more than once"),
        ({"policies": "nope"}, "no policy 'nope'"),
        ({"policies": dict.fromkeys("ab", Frequency())}, "given twice"),
        ({"options": {"lru": {"x": 1}}}, "not among the policies"),
        ({"options": {"frequency": 3}}, "must be a mapping"),
        ({"dram": "5 percent"}, "size of tier 'dram'"),
        ({"dram": 0.05}, "size of tier 'dram'"),
        ({"dram": "1%", "tiers": {"dram": "2%"}}, "given twice"),
        ({"tiers": {"drma": "2%"}}, "no tier 'drma'"),
        ({"tiers": {"cxl": "2%"}}, "the tiers hold"),
        ({"tiers": {"flash": "50%", "cxl": None}}, "must be the last"),
        ({"page_rows": 3}, "power of two"),
        ({"page_rows": 0}, "page_rows must be at least 1"),
        ({"batch": 0}, "batch must be at least 1"),
        ({"warmup": 1}, "below 1"),
        ({"warmup": float("nan")}, "finite"),
        ({"dim": 0}, "dim must be at least 1"),
        ({"dtype": "fp64"}, "dtype must be one of"),
        ({"cores": 0}, "cores must be at least 1"),
        ({"hardware": "nope"}, "neither a file nor a hardware preset"),
        ({"samples_per_second": 0}, "above 0"),
        ({"request_samples": 0}, "request_samples must be at least 1"),
        ({"core": 1}, "no setting 'core'"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"progress": True}, "progress must be a function"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(TierStoreError, match=message):
        dry(small_trace(samples=8), **options)


def test_rows_that_do_not_fit_are_refused_at_once(tmp_path):
    trace = trace_of(tmp_path, {"t": {"rows": 1 << 32, "dim": 4096}}, t=np.arange(4))
    with pytest.raises(MemoryError, match="--dry"):
        replay(trace, page_rows=1 << 16)
    assert replay(trace, page_rows=1 << 16, dry=True).results[0].lookups == 4


def test_page_metadata_that_does_not_fit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("tierstore._planning.passes.available_memory_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="--page-rows"):
        dry(small_trace())


def test_over_a_file_a_model_of_a_terabyte_takes_the_memory_that_its_dram_needs(tmp_path):
    rows = 7 * 10**9
    hot = np.random.default_rng(0).integers(rows, size=64)
    trace = trace_of(tmp_path, {"t": {"rows": rows, "dim": 40}}, t=[hot.tolist()] * 64)
    options = {"dram": "1MiB", "tiers": {"flash": None}, "page_rows": 1, "batch": 8}
    dry(small_trace(), tiers={"flash": None})  # compiles
    tracemalloc.start()
    try:
        results = dry(trace, policies="static,frequency", **options).results
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [result.lookup_share["dram"] for result in results] == [1, 1]
    assert peak_bytes < 400e6
