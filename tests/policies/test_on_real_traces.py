import functools

import numpy as np
import pytest

import tierstore
from tests.support import data
from tierstore.hardware import best_split, load_profile, solve
from tierstore.traces import generate, open_trace

pytestmark = pytest.mark.slow

TRACES = {
    "movies": ("movietweetings/ratings.dat", {"columns": "1", "time": "3"}),
    "retail": ("online-retail/baskets.csv.gz", {"columns": "StockCode"}),
    "baskets": ("online-retail/baskets.csv.gz", {"columns": "StockCode", "bag": "InvoiceNo"}),
    "web07": ("cache2k/web07.trace.xz", {"format": "int32-be"}),
    "orm-night": ("cache2k/orm-night.trace.xz", {"format": "int32-be"}),
}


@functools.cache
def trace(name):
    if name == "generated":
        return generate()
    path, options = TRACES[name]
    return open_trace(data(path), **options)


def replayed(name, percent, policies, **settings):
    run = tierstore.replay(trace(name), policies=policies, dram=f"{percent}%", dry=True, **settings)
    return run.results


def speeds(name, percent, policies, **settings):
    """Return each policy's modelled throughput, over that of all rows in DRAM."""
    results = replayed(name, percent, policies, **settings)
    return np.array([result.modelled.relative_to_all_dram for result in results])


# The best of libCacheSim's algorithms, as benches.hit_share counts it: SIEVE, SIEVE and S3-FIFO.
@pytest.mark.parametrize(
    ("name", "cache_hits", "cache_promotions"),
    [("movies", 0.620, 0.368), ("retail", 0.298, 0.698), ("web07", 0.519, 0.401)],
)
def test_both_policies_serve_more_than_the_best_cache_with_far_fewer_promotions(
    name, cache_hits, cache_promotions
):
    for result, fewer in zip(replayed(name, 5, ["frequency", "learned"]), (10, 3), strict=True):
        assert result.lookup_share["dram"] > cache_hits + 0.0005
        assert result.rows_promoted / result.lookups <= cache_promotions / fewer


def test_learned_beats_the_cache_that_frequency_loses_to():
    learned, plain = replayed("web07", 20, ["learned", "frequency"])
    assert learned.lookup_share["dram"] > 0.632 > plain.lookup_share["dram"]  # ARC's


@pytest.mark.parametrize("name", ["movies", "web07", "baskets"])
def test_cxl_aware_never_does_much_worse_with_more_dram_or_than_frequency(name):
    runs = [speeds(name, percent, ["cxl-aware", "frequency"]) for percent in (5, 50, 75, 100)]
    ours, plain = np.transpose(runs)
    assert (ours > 0.97 * np.maximum.accumulate(ours)).all()
    assert (ours > 0.97 * plain).all()


def test_with_a_fifth_in_dram_cxl_aware_leads_or_stays_close():
    policies = ["cxl-aware", "static", "frequency", "lru", "interleave"]
    runs = [speeds(name, 20, policies, cpu_cache=0) for name in ("movies", "retail", "web07")]
    for ours, static, *others in runs:
        assert ours >= 0.99 * max(others)
        assert ours >= 0.95 * static
    assert sum(ours >= 1.1 * plain for ours, _, plain, *_ in runs) >= 2


@pytest.mark.parametrize("name", ["generated", "movies"])
def test_with_room_for_everything_cxl_aware_still_uses_both_tiers(name):
    best = best_split(load_profile()).gb_per_s / solve(load_profile(), [1, 0]).gb_per_s
    assert speeds(name, 100, ["cxl-aware"], cpu_cache=0)[0] >= max(1.5, 0.95 * best)


@pytest.mark.parametrize(
    ("name", "percent"), [("web07", 20), ("web07", 75), ("baskets", 20), ("orm-night", 20)]
)
def test_on_narrow_cxl_it_keeps_up_with_static_and_frequency(name, percent):
    policies = ["cxl-aware", "static", "frequency"]
    ours, *others = speeds(name, percent, policies, hardware="narrow-cxl", cpu_cache=0)
    assert ours > 0.97 * max(others)
