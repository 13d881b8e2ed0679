import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.rig import ROW_BYTES, Rig, counts_of, layout_of, zipf
from tierstore.policies import Frequency, Layout


def test_heat_is_the_count_halved_by_sampled_ids():
    policy = Frequency(half_life=10)  # 2 pages in DRAM, so 20 ids
    rig = Rig(policy, layout_of(4, [2, 4]))
    rig.step([8, 0, 0, 0])
    rig.step([0, 0, 0, 0])
    rig.step([0, 20, 0, 0], sample_rate=0.01)
    assert policy.heat() == pytest.approx([4, 20, 0, 0])


def test_a_page_must_lead_by_the_margin():
    rig = Rig(Frequency(half_life=1e9, margin=3), layout_of(2, [1, 2]))
    assert rig.step([2, 4]) == 0
    assert rig.step([0, 2]) == 2


def test_pages_are_ranked_by_count_for_each_byte():
    layout = Layout(
        table_names=["big", "small"],
        page_offsets=[0, 2, 6],
        page_bytes=[256, 64],
        capacity_bytes=[256, 1024],
    )
    rig = Rig(Frequency(half_life=1e9), layout)
    rig.step([20, 0, 10, 10, 10, 10])
    assert rig.placement.tolist() == [1, 1, 0, 0, 0, 0]
    rig.step([0, 100, 0, 0, 0, 0])
    assert rig.placement.tolist() == [1, 0, 1, 1, 1, 1]


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([[30, 700], [10, 90, 700], [50, 650], [0, 9, 691]]))
def test_with_no_margin_it_ends_where_a_full_sort_would(seed, capacities):
    random = np.random.default_rng(seed)
    policy = Frequency(half_life=2, margin=0)
    rig = Rig(policy, layout_of(700, capacities))
    for _ in range(3):
        counts = random.permutation(700) ** 3 + 1  # far enough apart to clear the noise margin
        for _ in range(12):
            rig.step(counts)
        expected = np.searchsorted(np.cumsum(capacities), np.argsort(np.argsort(-counts)), "right")
        assert rig.placement.tolist() == expected.tolist()


def test_a_small_budget_goes_to_the_hottest_pages():
    rig = Rig("frequency", layout_of(10, [4, 10]), budget=5 * ROW_BYTES)
    assert rig.step([0, 0, 0, 0, 5, 9, 6, 8, 7, 0]) == 4
    assert rig.placement[4:].tolist() == [1, 0, 1, 0, 1, 1]


def test_it_follows_a_moving_hot_set_through_many_rescalings():
    policy = Frequency()
    rig = Rig(policy, layout_of(300, [3, 300]))
    for first in range(0, 300, 3):
        counts = np.zeros(300)
        counts[first : first + 3] = 10_000
        for _ in range(3):
            rig.step(counts)
        assert np.flatnonzero(rig.placement == 0).tolist() == [first, first + 1, first + 2]
    assert np.isfinite(policy.heat()).all()


def test_sampling_one_id_in_64_costs_under_three_points():
    shares, served = zipf(20_000, 0.9), {}
    for rate in (1, 1 / 64):
        rig = Rig("frequency", layout_of(20_000, [1000, 20_000]))
        rig.run(shares, 30, ids=int(100_000 * rate), sample_rate=rate)
        served[rate] = shares[rig.placement == 0].sum()
    assert served[1] > np.sort(shares)[-1000:].sum() - 0.005
    assert served[1 / 64] > served[1] - 0.03


def test_large_noisy_epochs_of_steady_traffic_move_few_pages():
    moved, _ = Rig("frequency", layout_of(20_000, [1000, 20_000])).run(zipf(20_000), 20, 250_000)
    assert moved[10:].mean() < 0.1 * 1000


def test_a_large_layout_finds_its_coldest_pages():
    pages = 1_200_000
    heat = np.zeros(pages)
    heat[::1000] = np.arange(1200) + 10.0
    rig = Rig(Frequency(half_life=1e6), layout_of(pages, [1200, pages], heat=heat))
    counts = np.zeros(pages)
    counts[[5, 777_777]] = 500
    moves = rig.engine.run_epoch(counts_of(counts)).moves
    assert moves.pages[moves.targets == 1].tolist() == [0, 1000]
