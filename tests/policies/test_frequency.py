import dataclasses
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.rig import ROW_BYTES, Rig, counts_of, layout_of, zipf
from tierstore._base.errors import TierStoreError
from tierstore.policies import Frequency, Layout, make_policy
from tierstore.policies._parts import coldest, exchanges
from tierstore.policies._parts.heat import _add_scores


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


@pytest.mark.parametrize("name", ["frequency", "cxl-aware"])
def test_saved_heat_restarts_warm(name):
    layout, shares = layout_of(5000, [250, 5000]), zipf(5000)
    before = Rig(name, layout)
    before.run(shares, 20)
    heat = before.engine.heat()
    after = Rig(name, dataclasses.replace(layout, heat=heat))
    assert after.engine.heat() == pytest.approx(heat, rel=1e-6)
    assert shares[after.placement == 0].sum() > shares[before.placement == 0].sum() - 0.005
    assert after.run(shares, 1, ids=500)[0] < 10


@pytest.mark.parametrize("name", ["frequency", "cxl-aware", "lru", "oracle"])
def test_saved_heat_is_not_kept_in_memory(name):
    policy, heat = make_policy(name), np.ones(10, np.float32)
    kept = weakref.ref(heat)
    policy.start(layout_of(10, [2, 10], heat=heat))
    del heat
    assert kept() is None


def test_pages_sampled_once_displace_those_never_sampled():
    rig = Rig("frequency", layout_of(1000, [200, 1000]))
    for first in range(200, 400, 50):
        rig.step(np.isin(np.arange(1000), range(first, first + 50)), sample_rate=1 / 64)
        assert not rig.placement[200 : first + 50].any()


def test_heat_from_a_long_profile_gives_way_to_the_present():
    rig = Rig("frequency", layout_of(4, [2, 4], heat=np.array([1e12, 1e12, 0, 0])))
    for _ in range(10):
        rig.step([0, 0, 16, 16])
    assert rig.placement.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["frequency", "cxl-aware", "lru"])
def test_moves_that_were_not_made_are_asked_for_again(name):
    rig = Rig(name, layout_of(400, [3, 400]))
    counts = np.zeros(400)
    counts[[200, 300, 399]] = 9

    def refuse(moves):
        raise MemoryError

    rig.engine._mover.move = refuse
    with pytest.raises(MemoryError):
        rig.step(counts)
    del rig.engine._mover.move
    assert rig.step(counts) == 6


def test_a_large_layout_finds_its_coldest_pages():
    pages = 1_200_000
    heat = np.zeros(pages)
    heat[::1000] = np.arange(1200) + 10.0
    rig = Rig(Frequency(half_life=1e6), layout_of(pages, [1200, pages], heat=heat))
    counts = np.zeros(pages)
    counts[[5, 777_777]] = 500
    moves = rig.engine.run_epoch(counts_of(counts)).moves
    assert moves.pages[moves.targets == 1].tolist() == [0, 1000]


@pytest.mark.parametrize("name", ["frequency", "cxl-aware", "lru", "oracle"])
def test_no_epoch_compiles_anything(name):
    compiled = [coldest.admit_all, exchanges.promote, exchanges.shed, _add_scores]
    compiled += [exchanges.sort_keys]
    rig = Rig(make_policy(name), layout_of(50, [25, 50]), latency_ns=[900, 300])
    before = [len(function.signatures) for function in compiled]
    for _ in range(5):
        rig.step(np.arange(50), upcoming=np.arange(50))
    assert [len(function.signatures) for function in compiled] == before


@pytest.mark.parametrize("options", [{"half_life": 0}, {"margin": -1}, {"margin": "1"}])
def test_bad_options_are_refused(options):
    with pytest.raises(TierStoreError, match=next(iter(options))):
        Frequency(**options)


def test_lru_evicts_what_was_read_longest_ago():
    rig = Rig("lru", layout_of(4, [2, 4]))
    rig.step([0, 1, 0, 0])
    rig.step([1000, 0, 0, 0])
    rig.step([0, 1, 0, 0])
    rig.step([0, 0, 0, 1])
    assert rig.placement.tolist() == [1, 0, 1, 0]


def test_the_oracle_serves_the_most_that_any_placement_could():
    random = np.random.default_rng(0)
    rig = Rig("oracle", layout_of(500, [40, 500]))
    for _ in range(20):
        upcoming = random.poisson(0.7, 500)
        rig.step(np.zeros(500), upcoming)
        assert upcoming[rig.placement == 0].sum() == np.sort(upcoming)[-40:].sum()
    assert rig.step(np.ones(500)) == 0
