import re

import numpy as np
import pytest

from tests.support import data
from tests.traces.trace_support import samples_of
from tierstore._base.errors import TierStoreError
from tierstore.traces import _trace as blocks
from tierstore.traces import generate, open_trace, write_trace


def ids_of(trace, feature=0):
    return np.concatenate([batch.ids(feature) for batch in trace.batches(8192)])


def one_table(**settings):
    return generate("zipf", **{"table_count": 1, "rows": 50_000, "samples": 16_384} | settings)


def hottest(ids, count=100):
    return set(np.argsort(-np.bincount(ids))[:count].tolist())


@pytest.mark.parametrize("workload", ["drift", "zipf", "mlperf", "meta"])
@pytest.mark.slow
def test_a_seed_fixes_the_trace_however_it_is_cut(workload, monkeypatch):
    whole = samples_of(generate(workload, samples=700, seed=5))
    assert whole != samples_of(generate(workload, samples=700, seed=6))
    monkeypatch.setattr(blocks, "BLOCK_LOOKUPS", 1)
    assert whole == samples_of(generate(workload, samples=700, seed=5), 33)


def test_a_generated_trace_stays_marked_through_files(tmp_path):
    trace = original = generate(samples=300)
    for name in "first", "second":
        write_trace(trace, tmp_path / name)
        trace = open_trace(tmp_path / name)
        assert (trace.generated, trace.description) == (True, "generated drift workload, seed 0")
    assert (trace.tables, samples_of(trace)) == (original.tables, samples_of(original))


@pytest.mark.parametrize("skew", [0.7, 1, 1.3])
def test_popularity_falls_with_the_given_exponent(skew):
    counts = np.sort(np.bincount(ids_of(one_table(skew=skew))))[::-1]
    slope = np.polyfit(np.log(np.arange(10, 300) + 1.5), np.log(counts[10:300]), 1)[0]
    assert slope == pytest.approx(-skew, abs=0.05)


@pytest.mark.parametrize("rows", [1, 3, 64, 1000])
def test_no_skew_reads_every_row_evenly(rows):
    counts = np.bincount(ids_of(one_table(skew=0, rows=rows)), minlength=rows)
    assert len(counts) == rows
    assert counts.min() > 0.75 * counts.mean()


def test_hot_rows_are_scattered():
    assert len({row // 8 for row in hottest(ids_of(one_table()))}) > 95


@pytest.mark.parametrize(("drift", "least", "most"), [(0, 85, 100), (0.5, 35, 70), (2, 0, 5)])
def test_drift_replaces_hot_rows(drift, least, most):
    tenths = np.array_split(ids_of(one_table(drift=drift)), 10)
    assert least <= len(hottest(tenths[0]) & hottest(tenths[-1])) <= most


def test_bursts_come_and_go():
    first, second, *_ = np.split(ids_of(one_table(skew=0, bursts=0.3)), 4)
    burst = list(hottest(first, 32))
    assert np.isin(first, burst).mean() == pytest.approx(0.3, abs=0.02)
    assert np.isin(second, burst).mean() < 0.02


def test_rows_read_together_make_pairs_repeat():
    def distinct_pairs(together):
        pairs = ids_of(one_table(skew=0, rows=1000, bag_size=2, together=together)).reshape(-1, 2)
        return len(np.unique(pairs, axis=0))

    assert distinct_pairs(1) == 1000
    assert distinct_pairs(0) > 16_000


def test_mlperf_has_its_published_shape():
    trace = generate("mlperf", samples=10)
    assert (len(trace.tables), trace.lookups) == (26, 2140)
    assert sum(table.rows * table.dim * 4 for table in trace.tables) // 10**8 == 1045


@pytest.mark.parametrize(
    "settings", [{}, {"samples": 20_000, "seed": 1}, {"table_count": 60, "samples": 8192}]
)
@pytest.mark.slow
def test_the_meta_workload_has_metas_reuse(settings):
    published = data("meta-dlrm/locality_stats_2021.txt").read_text()
    shares = [float(share) for share in re.findall(r"^\(.*: (\S+)$", published, re.MULTILINE)]
    trace = generate("meta", **settings)
    (batch,) = trace.batches(trace.samples)
    reads = np.concatenate([np.bincount(batch.ids(feature)) for feature in trace.features])
    bins = np.minimum(np.ceil(np.log2(reads)).astype(int), 16)
    assert np.bincount(bins, minlength=17) / len(reads) == pytest.approx(shares[:17], abs=0.03)
    assert np.bincount(bins, reads, 17) / reads.sum() == pytest.approx(shares[17:34], abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [{"workload": "real"}, {"samples": 0}, {"samples": 10**15}, {"skew": float("nan")}, {"rows": 0},
     {"bursts": 2}, {"table_count": 10**6}, {"seed": -1}, {"workload": "meta", "skew": 1}],
)  # fmt: skip
def test_bad_settings_are_named(settings):
    with pytest.raises(TierStoreError, match=list(settings)[-1]):
        generate(**settings)


def test_a_meta_trace_too_short_to_fit_says_so():
    assert "too short" in generate("meta", samples=100).warnings[0]
    assert not generate("meta", samples=8192).warnings
