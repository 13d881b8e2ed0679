import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.planning.helpers import small_trace, trace_of
from tests.support import data
from tierstore import analyze, replay
from tierstore._engine.counts import Tally
from tierstore.traces import generate, open_trace


def at(curve, kind, dram_share):
    return getattr(curve, kind)[curve.dram_share.index(dram_share)]


@given(st.lists(st.lists(st.integers(0, 20))))
def test_a_tally_counts_like_a_counter(parts):
    tally = Tally()
    for index, part in enumerate(parts):
        tally.add(np.array(part, np.int64))
        if index % 2:
            tally.totals()
    expected = collections.Counter(value for part in parts for value in part)
    assert list(zip(*tally.totals(), strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("page_rows", [1, 8])
def test_figures_match_plain_counting(tmp_path, page_rows):
    random = np.random.default_rng(0)
    bags = [(random.zipf(1.3, n) * 91 % 1600).tolist() for n in random.poisson(2, 9000)]
    (table,) = analyze(trace_of(tmp_path, {"t": 1600}, t=bags), page_rows=page_rows).tables
    ids, sizes = np.concatenate(bags).astype(int), np.array([len(bag) for bag in bags])
    rows, pages = (np.sort(np.bincount(ids // n))[::-1] for n in (1, page_rows))
    assert (table.lookups, table.distinct_rows) == (len(ids), len(set(ids)))
    assert table.skew.top_1_percent_share == rows[:16].sum() / len(ids)
    assert table.skew.top_10_percent_share == rows[:160].sum() / len(ids)
    bag = table.bag_sizes
    assert (bag.mean, bag.empty_share) == pytest.approx((sizes.mean(), (sizes == 0).mean()))
    assert (bag.median, bag.p99, bag.max) == tuple(np.quantile(sizes, [0.5, 0.99, 1]))
    (curve,) = table.hit_curves
    for share, hits in zip(curve.dram_share, curve.hindsight, strict=True):
        assert hits == pytest.approx(pages[: int(share * 1600 / page_rows)].sum() / len(ids))


def test_the_learnt_curve_is_what_static_serves_in_a_replay():
    trace = small_trace(samples=8192)
    (curve,) = analyze(trace, page_rows=1).hit_curves
    (static,) = replay(trace, policies="static", warmup=0.5, dram="5%", dry=True).results
    assert at(curve, "learnt", 0.05) == pytest.approx(static.lookup_share["dram"], abs=0.005)


def test_tables_share_dram_by_reads_for_each_byte(tmp_path):
    declared = {"wide": {"rows": 10, "dim": 900}, "narrow": {"rows": 10, "dim": 100}}
    trace = trace_of(tmp_path, declared, wide=[[0, 0, 0]] * 10, narrow=np.arange(10))
    (curve,) = analyze(trace, page_rows=1).hit_curves
    # A twentieth of the bytes holds five ninths of the wide row, which is denser than any other.
    assert at(curve, "hindsight", 0.05) == pytest.approx(30 * 5 / 9 / 40)
    assert at(curve, "hindsight", 0.2) == 1


@pytest.mark.parametrize("skew", [0.7, 1.2])
def test_the_exponent_of_a_power_law_is_recovered(skew):
    trace = generate("zipf", samples=20_000, rows=20_000, table_count=1, skew=skew)
    assert analyze(trace).tables[0].skew.zipf_exponent == pytest.approx(skew, abs=0.08)


def test_drift_tells_a_moving_hot_set_from_the_noise_of_a_sparse_trace(tmp_path):
    ids = np.random.default_rng(0).zipf(1.1, 40_000) % 500_000
    moved = np.r_[ids[:20_000], ids[20_000:] + 500_000]
    steady, moving = analyze(trace_of(tmp_path, dict.fromkeys("ab", 10**6), a=ids, b=moved)).tables
    assert steady.drift < 0.03
    assert moving.drift > 0.97


def test_tiny_and_unread_tables_give_no_invented_figure(tmp_path):
    result = analyze(trace_of(tmp_path, {"a": 3, "b": 9}, a=[[1]], b=[[]]))
    json.dumps(result.to_dict(), allow_nan=False)
    assert [(t.drift, t.skew.zipf_exponent) for t in result.tables] == [(None, None)] * 2
    assert at(result.hit_curves[-1], "hindsight", 1.0) == 1


def test_real_baskets_have_their_published_counts_and_favour_small_pages():
    path = data("online-retail/baskets.csv.gz")
    result = analyze(open_trace(path, columns=["StockCode"], bag="InvoiceNo"))
    (table,) = result.tables
    assert (table.rows, table.lookups, table.rows_declared) == (4070, 541_909, False)
    assert table.bag_sizes.mean == pytest.approx(541_909 / 25_900)
    assert any("lower bounds" in warning for warning in result.warnings)
    one, eight, many = (at(curve, "hindsight", 0.05) for curve in table.hit_curves)
    assert one > eight > many
