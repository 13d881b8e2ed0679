import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.rig import layout_of
from tierstore._base.errors import CapacityError, TierStoreError
from tierstore._engine.protocol import check_start
from tierstore.policies import Interleave, Layout, Static, make_policy, policy_names
from tierstore.testing import layouts


def mixed(pages, sizes, capacities, heat=None):
    return Layout(
        table_names=[f"t{n}" for n in range(len(pages))],
        page_offsets=np.cumsum([0, *pages]),
        page_bytes=sizes,
        capacity_bytes=capacities,
        heat=heat,
    )


def test_without_heat_the_tiers_fill_in_order():
    assert Static().start(layout_of(6, [2, 0, 3, 6])).tolist() == [0, 0, 2, 2, 2, 3]


@pytest.mark.slow
@given(layouts(max_pages=60))
def test_heat_places_pages_as_a_plain_greedy_loop_does(layout):
    sizes = np.repeat(layout.page_bytes, np.diff(layout.page_offsets))
    heat = np.zeros(len(sizes)) if layout.heat is None else layout.heat
    free, expected = layout.capacity_bytes.copy(), np.zeros(len(sizes), np.uint8)
    for page in np.argsort(-(heat / sizes).astype(np.float32), kind="stable"):
        expected[page] = np.flatnonzero(free >= sizes[page])[0]
        free[expected[page]] -= sizes[page]
    assert Static().start(layout).tolist() == expected.tolist()


def test_nearly_equal_heats_are_told_apart_across_chunks():
    heat = 1e6 + np.random.default_rng(0).permutation(600_000)
    placement = Static().start(layout_of(600_000, [1234, 600_000], heat=heat))
    assert np.array_equal(placement == 0, heat >= heat.max() - 1233)


@pytest.mark.parametrize("name", ["static", "frequency"])
def test_heat_that_is_not_a_number_counts_as_cold(name):
    heat = np.array([np.nan, -3, np.inf, 0, 2])
    assert make_policy(name).start(layout_of(5, [2, 5], heat=heat)).tolist() == [1, 1, 0, 1, 0]


def test_a_heat_of_minus_zero_is_as_good_as_zero():
    assert Static().start(layout_of(3, [2, 3], heat=np.array([-0.0, 0, 1]))).tolist() == [0, 1, 0]


def test_heat_of_the_wrong_length_is_refused():
    with pytest.raises(TierStoreError, match="one number for each of 5 pages"):
        Static().start(layout_of(5, [2, 5], heat=np.ones(4)))


@given(st.data(), st.sampled_from(["static", "interleave"]))
def test_tight_tiers_are_packed_exactly_when_they_can_be(data, name):
    sizes = data.draw(st.lists(st.integers(2, 9), min_size=1, max_size=6))
    cuts = sorted(data.draw(st.lists(st.integers(0, sum(sizes)), min_size=1, max_size=2)))
    capacities = np.diff([0, *cuts, sum(sizes) + data.draw(st.integers(0, 2))])
    possible = any(
        (np.bincount(tiers, sizes, len(capacities)) <= capacities).all()
        for tiers in itertools.product(range(len(capacities)), repeat=len(sizes))
    )
    layout = mixed([1] * len(sizes), sizes, capacities)
    if possible:
        check_start(layout, make_policy(name).start(layout))
    else:
        with pytest.raises(CapacityError, match="raise a capacity"):
            make_policy(name).start(layout)


def test_packing_large_tables_keeps_the_hot_pages_up():
    pages, sizes = [200_000, 300_000, 50_000], [288, 256, 544]
    fast = 20_000 * 288 + 30_001 * 256 + 7 * 544
    heat = np.random.default_rng(0).pareto(1, sum(pages))
    tight = mixed(pages, sizes, [fast, np.dot(pages, sizes) - fast], heat)
    roomy = dataclasses.replace(tight, capacity_bytes=[fast, 1 << 40])
    placement, _ = check_start(tight, Static().start(tight))
    assert heat[placement == 0].sum() > 0.99 * heat[Static().start(roomy) == 0].sum()


@pytest.mark.parametrize("name", policy_names())
@pytest.mark.parametrize("pages", [[], [0], [0, 0]])
def test_a_layout_with_no_pages_is_placed(name, pages):
    assert len(make_policy(name).start(mixed(pages, [64] * len(pages), [0, 0]))) == 0


@pytest.mark.parametrize("name", policy_names())
def test_start_makes_no_large_temporaries_and_reports_what_it_keeps(name):
    pages, policy = 8_000_000, make_policy(name)
    make_policy(name).start(layout_of(1_100_000, [10, 1_100_000], heat=np.ones(1_100_000)))
    layout = layout_of(pages, [pages // 20, pages], heat=np.arange(pages, dtype=np.float32))
    tracemalloc.start()
    try:
        policy.start(layout)
        kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5.2 * pages + (8 << 20)  # the answer, the scores, and one chunk
    kept_bytes += layout.heat.nbytes * (name == "static")
    assert getattr(policy, "state_bytes", 0) == pytest.approx(kept_bytes, abs=2 << 20)


def test_interleave_deals_pages_by_weight():
    assert Interleave(weights="3:1").start(layout_of(8, [8, 8])).tolist() == [0, 0, 0, 1] * 2
    assert Interleave().start(layout_of(10, [10, 10])).tolist() == [0, 0, 0, 1, 1] * 2


def test_interleave_overflows_either_way():
    even = Interleave(weights=[1, 1])
    assert even.start(layout_of(8, [2, 8])).tolist() == [0, 1, 0, 1, 1, 1, 1, 1]
    assert np.bincount(even.start(layout_of(8, [8, 1]))).tolist() == [7, 1]


@pytest.mark.parametrize("weights", ["a:b", "", [0, 0], [1, -1], [1.5, 1], 3, [1, 256], [1, 1, 1]])
def test_interleave_refuses_bad_weights(weights):
    with pytest.raises(TierStoreError, match="weight"):
        Interleave(weights=weights).start(layout_of(8, [8, 8]))
