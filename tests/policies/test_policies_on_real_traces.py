import functools

import pytest

from benches.balance import best_speed, growth, speeds
from benches.real_traces import TRACES, real_trace
from tests.support import DATA, data, need
from tierstore.traces import generate

pytestmark = pytest.mark.slow

NAMES = ["MovieTweetings", "Online Retail", "web07"]


@functools.cache
def trace(name):
    data(TRACES[name][0])
    return real_trace(DATA, name)


# Each cache is the best of those that benches.hit_share tries on its trace.
@pytest.mark.parametrize(
    ("name", "cache"), list(zip(NAMES, ["SIEVE", "SIEVE", "S3-FIFO"], strict=True))
)
def test_both_policies_serve_as_much_as_the_best_cache_with_far_fewer_promotions(name, cache):
    need("libcachesim")
    from benches.hit_share import cache_score, policy_score

    best = cache_score(trace(name), 5, cache)
    for policy, fewer in ("frequency", 10), ("learned", 3):
        ours = policy_score(trace(name), 5, policy)
        assert ours.dram_lookups >= best.dram_lookups
        assert ours.rows_promoted <= best.rows_promoted / fewer


def test_learned_beats_the_cache_that_frequency_loses_to():
    need("libcachesim")
    from benches.hit_share import cache_score, policy_score

    learned, plain = (policy_score(trace("web07"), 20, name) for name in ("learned", "frequency"))
    arc = cache_score(trace("web07"), 20, "ARC")
    assert learned.dram_lookups > arc.dram_lookups > plain.dram_lookups


@pytest.mark.parametrize("name", ["MovieTweetings", "web07", "Online Retail, by basket"])
def test_cxl_aware_never_does_much_worse_with_more_dram_or_than_frequency(name):
    fall, of_frequency = growth(trace(name), (5, 50, 75, 100), cpu_cache=None)
    assert fall < 0.03
    assert of_frequency > 0.97


def test_with_a_fifth_in_dram_cxl_aware_leads_or_stays_close():
    runs = [speeds(trace(name), 20) for name in NAMES]
    for run in runs:
        assert run["cxl-aware"] >= 0.99 * max(run["frequency"], run["lru"], run["interleave"])
        assert run["cxl-aware"] >= 0.95 * run["static"]
    assert sum(run["cxl-aware"] >= 1.1 * run["frequency"] for run in runs) >= 2


@pytest.mark.parametrize("name", ["generated", "MovieTweetings"])
def test_with_room_for_everything_cxl_aware_still_uses_both_tiers(name):
    lookups = generate() if name == "generated" else trace(name)
    assert speeds(lookups, 100, ["cxl-aware"])["cxl-aware"] >= max(1.5, 0.95 * best_speed())
