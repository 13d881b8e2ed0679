import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benches.cost_model import PUBLISHED, predicted
from tests.policies.rig import ROW_BYTES, Rig, layout_of, machine, zipf
from tierstore._base.errors import TierStoreError
from tierstore.hardware import Curve, Profile, best_split, solve
from tierstore.hardware._cache import CpuCache

POINTS = st.lists(st.tuples(st.floats(1, 500), st.floats(50, 2000)), min_size=1, max_size=6)


@st.composite
def profiles(draw, tiers):
    curves = [Curve.from_points(f"t{n}", draw(POINTS)) for n in range(tiers)]
    return Profile(name="p", tiers=curves, cores=draw(st.integers(1, 512)), lines_in_flight=16)


@pytest.mark.parametrize("case", PUBLISHED, ids=lambda case: f"{case.name} {case.weights}")
def test_published_mixed_results_follow_from_the_single_tier_ones(case):
    assert predicted(case) == pytest.approx(case.gb_per_s, rel=0.10)


@pytest.mark.slow
@given(profiles(3), st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any))
def test_a_solution_obeys_littles_law_and_the_curves(profile, weights):
    solution = solve(profile, weights)
    loads = np.multiply(solution.shares, solution.gb_per_s)
    assert loads @ solution.latency_ns == pytest.approx(profile.cores * 16 * 64)
    for tier, load, latency in zip(profile.tiers, loads, solution.latency_ns, strict=True):
        on_curve = np.interp(load, tier.bandwidth_gb_per_s, tier.latency_ns)
        if load == pytest.approx(tier.peak_gb_per_s):
            assert latency > on_curve * (1 - 1e-6)
        else:
            assert load < tier.peak_gb_per_s
            assert latency == pytest.approx(on_curve)


@pytest.mark.slow
@given(profiles(2))
def test_no_split_on_a_grid_beats_the_best(profile):
    grid = max(solve(profile, [n, 200 - n]).gb_per_s for n in range(201))
    assert best_split(profile).gb_per_s > 0.995 * grid


def test_the_default_preset_gains_about_three_fifths_from_cxl():
    best = best_split(machine())
    assert best.shares[0] == pytest.approx(0.62, abs=0.005)
    assert 1.6 < best.gb_per_s / solve(machine(), [1, 0]).gb_per_s < 1.66
    assert best_split(machine(cores=8)).shares[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("shares", [[1], [0, 0], [-1, 2], [np.nan, 1], ["1", 1], 0.5])
def test_bad_shares_are_refused(shares):
    with pytest.raises(TierStoreError):
        solve(machine(), shares)


def test_migrations_are_traffic_on_both_tiers_in_the_next_epoch():
    rig = Rig("frequency", layout_of(4, [1, 4]), profile=machine())
    rig.step([0, 0, 0, 10])
    assert rig.model.last.memory_bytes.tolist() == [0, 10 * ROW_BYTES]
    rig.step([0, 0, 0, 10])
    assert rig.model.last.memory_bytes.tolist() == [12 * ROW_BYTES, 2 * ROW_BYTES]
    expected_ns = 14 * ROW_BYTES / solve(machine(), [12, 2]).gb_per_s
    assert rig.model.last.seconds == pytest.approx(expected_ns / 1e9)


def test_a_read_takes_whole_cache_lines_and_sampling_is_scaled_up():
    rig = Rig("static", layout_of(4, [1, 4], row_bytes=[72]), profile=machine())
    rig.step([10, 0, 0, 0], sample_rate=0.25)
    assert rig.model.last.memory_bytes.tolist() == [40 * 128, 0]


def test_cached_rows_reach_no_tier_yet_take_some_time():
    rig = Rig("static", layout_of(4, [1, 4]), profile=machine(cpu_cache_bytes=ROW_BYTES))
    rig.step([3, 0, 0, 50])
    assert rig.model.last.memory_bytes.tolist() == [3 * ROW_BYTES, ROW_BYTES]
    rig.step([0, 0, 0, 50])
    assert (rig.model.last.cached_lookups, rig.model.last.memory_bytes.sum()) == (50, 0)
    assert rig.model.last.seconds > 0


@pytest.mark.parametrize("ids", [100, 5000])
def test_the_cache_serves_nearly_what_the_hottest_rows_would(ids):
    shares, random, cache = zipf(5000, 1.0), np.random.default_rng(0), CpuCache(200 * 64)
    missed = []
    for _ in range(50_000 // ids):
        pages, reads = np.unique(random.choice(5000, ids, p=shares), return_counts=True)
        ones = np.ones(len(pages), np.int64)
        missed.append(cache.misses(pages, reads.astype(float), 64 * ones, ones).sum() / ids)
    ideal = np.sort(shares)[-200:].sum()
    assert ideal - 0.04 < 1 - np.mean(missed[len(missed) // 2 :]) < ideal + 0.02


def test_an_idle_epoch_costs_nothing_and_reports_idle_latencies():
    rig = Rig("static", layout_of(4, [1, 4]), profile=machine())
    rig.step([0, 0, 0, 0])
    assert (rig.model.last.seconds, rig.engine.latency_ns.tolist()) == (0, [103, 254])


def test_a_profile_must_have_a_curve_for_each_tier():
    one_tier = dataclasses.replace(machine(), tiers=machine().tiers[:1])
    with pytest.raises(TierStoreError, match="has curves for 1"):
        Rig("static", layout_of(4, [1, 4]), profile=one_tier)
