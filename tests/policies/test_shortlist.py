"""What the policies that move pages get from choosing them one way."""

import tracemalloc

import numpy as np
import pytest

from tests.policies.rig import Rig, counts_of, layout_of
from tierstore.policies import make_policy

MOVING = ["frequency", "learned", "cxl-aware", "lru"]


@pytest.mark.parametrize("name", [*MOVING, "oracle"])
def test_a_large_tier_is_sampled_and_still_takes_in_the_hot_set(name):
    pages, random = 1_000_000, np.random.default_rng(0)
    rig = Rig(name, layout_of(pages, [100_000, pages]))
    for _ in range(2):
        counts = np.zeros(pages, int)
        counts[random.choice(pages, 20_000, replace=False)] = 3
        for _ in range(4):
            rig.step(counts, counts)
        assert not rig.placement[counts > 0].any()


@pytest.mark.parametrize("name", MOVING)
def test_the_samples_take_turns_until_every_cold_page_has_left(name):
    pages, held = 200_001, 70_001
    rig = Rig(name, layout_of(pages, [held, pages]))
    rig.run((np.arange(pages) >= pages - held) / held, 50, ids=15_000)
    assert (rig.placement[-held:] == 0).mean() > 0.97


@pytest.mark.parametrize("name", MOVING)
def test_an_epoch_and_forgetting_take_no_memory_for_each_page(name):
    pages, policy = 4_000_000, make_policy(name)
    rig = Rig(policy, layout_of(pages, [pages // 3, pages]), latency_ns=[100, 80_000])
    read = counts_of(np.random.default_rng(0).random(pages) < 0.002)
    tracemalloc.start()
    try:
        policy.forget(read.pages)
        assert len(rig.engine.run_epoch(read).moves.pages)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        heat_bytes = policy.heat().nbytes
        heat_peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < pages
    assert heat_peak_bytes < heat_bytes + pages
    assert policy.state_bytes == heat_bytes == 4 * pages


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


def test_the_oracle_does_so_in_a_tier_that_is_sampled():
    random, rig = np.random.default_rng(0), Rig("oracle", layout_of(900_000, [300_000, 900_000]))
    for _ in range(5):
        upcoming = random.poisson(0.02, 900_000)
        rig.step(upcoming, upcoming)
        assert not rig.placement[upcoming > 0].any()
