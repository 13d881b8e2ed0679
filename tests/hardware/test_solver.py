import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.rig import machine
from tierstore._base.errors import TierStoreError
from tierstore.hardware import Curve, Profile, best_split, load_profile, solve

POINTS = st.lists(st.tuples(st.floats(1, 500), st.floats(50, 2000)), min_size=1, max_size=6)


@st.composite
def profiles(draw, tiers):
    curves = [Curve.from_points(f"t{n}", draw(POINTS)) for n in range(tiers)]
    return Profile(name="p", tiers=curves, cores=draw(st.integers(1, 512)), lines_in_flight=16)


# Linux's DAMON and weighted interleaving patches, and arXiv 2412.12491: see docs/hardware.md.
@pytest.mark.parametrize(
    ("peaks", "weights", "published"),
    [
        ((72, 26), (3, 1), 97.4),
        ((208.5, 24.5), (1, 1), 48.7),
        ((208.5, 24.5), (9, 1), 217.7),
        ((556, 205), (1, 1), 394),
        ((556, 205), (3, 1), 690),
    ],
)
def test_published_mixed_results_follow_from_the_single_tier_ones(peaks, weights, published):
    tiers = list(map(Curve.scaled_to, load_profile("ddr5-cxl").tiers, peaks))
    saturating = sum(tier.peak_gb_per_s * tier.latency_ns[-1] for tier in tiers) / 64
    profile = Profile(name="p", tiers=tiers, cores=1, lines_in_flight=saturating)
    assert solve(profile, weights).gb_per_s == pytest.approx(published, rel=0.10)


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
