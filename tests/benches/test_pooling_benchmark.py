"""The benchmark's own arithmetic and checks. Nothing here asserts a speed."""

import csv

import numpy as np
import pytest

from benches.common import skewed_ids, time_turns
from benches.pooling import report, sections
from benches.pooling.contest import CONTENDERS, Entry, run_case
from benches.pooling.limit import load_rows
from benches.pooling.results import merge
from benches.pooling.verdicts import judge
from benches.pooling.weights import Weights
from benches.pooling.workloads import DTYPES, Workload, traffic
from tests.support import need

TINY = Workload("tiny", 128, (5000, 3), (7, 2))


def record(dtype, **seconds):
    timings = [
        {"contender": name, "setting": "", "threads": threads, "seconds": time}
        for name, times in seconds.items()
        for threads, time in enumerate(times, start=1)
    ]
    case = {"section": "matrix", "workload": "large", "dtype": dtype, "ids": "uniform"}
    shares = {"huge_page_share": {"dram": 1.0, "slow": 0.25}}
    return (
        case | {"batch": 2048, "lookups": 1000, "bit_identical": True, "timings": timings} | shares
    )


def test_every_call_gets_its_own_input_and_warm_ups_are_not_counted():
    seen, inputs = [], iter(range(100))
    contenders = {"a": seen.append, "b": seen.append}
    seconds = time_turns(contenders, lambda _: next(inputs), rounds=3, calls=2, warmup_calls=1)
    assert seen == list(range(2 * 4 * 3))
    assert [len(times) for times in seconds.values()] == [6, 6]


def test_skewed_ids_favour_a_few_scattered_rows():
    counts = np.bincount(skewed_ids(np.random.default_rng(0), 10_000, 200_000), minlength=10_000)
    hottest = np.argsort(counts)[-100:]
    assert len(counts) == 10_000
    assert counts[hottest].sum() / counts.sum() == pytest.approx(0.5, abs=0.02)
    assert len(set(hottest // 16)) > 80


@pytest.mark.slow
def test_verdicts_take_each_peer_at_its_best_and_tierstore_as_it_comes(tmp_path):
    stale = record("fp32", tierstore=[1, 1], torch=[99, 99])
    fresh = record("fp32", tierstore=[2, 4], torch=[8, 9], fbgemm=[3], limit=[2, 1])
    records = merge([stale, fresh])
    verdicts = {verdict.claim: verdict for verdict in judge(records)}
    assert verdicts["large: speed / fastest peer"].figure == pytest.approx((1.5 * 0.75) ** 0.5)
    assert verdicts["worst case: speed / fastest peer"].figure == 0.75
    assert verdicts["worst case: speed / fastest peer"].outcome == "MISSED (2 of 142 cases)"
    assert verdicts["large: gain from a second thread / the limit's"].figure == pytest.approx(0.25)
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n")
    report.write_docs(page, records, None)
    text = page.read_text()
    assert ("0.75" in text, "stale" in text, text.endswith("after\n")) == (True, False, True)
    one, two = csv.DictReader((tmp_path / "pooling.csv").read_text().splitlines())
    assert (one["x fastest peer"], two["x fastest peer"]) == ("1.5", "0.75")
    assert one["least huge-page share"] == "0.25"
    assert (tmp_path / "img" / "pooling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("threads", [1, 3])
def test_the_limit_loads_every_line_of_every_row(threads):
    copy, batch = Weights(TINY, "int8").on_huge_pages, traffic(TINY, "uniform").batch(50)
    ids = np.split(batch.indices, batch.table_offsets[1:-1])
    touched = (rows[i][:, [0, 64, 128, 135]] for rows, i in zip(copy.tables, ids, strict=True))
    total = load_rows(copy, "L2", (32, 16), threads, (batch.indices, batch.table_offsets))
    assert total == sum(int(part.sum()) for part in touched)


def test_a_batch_that_is_cut_for_threads_keeps_each_samples_bags():
    weights, batch = Weights(TINY, "fp32"), traffic(TINY, "uniform").batch(5)
    part = batch.of_samples(2, 4)
    for sample in range(2):
        assert (weights.expected(part, sample) == weights.expected(batch, 2 + sample)).all()


def test_a_contender_with_wrong_sums_stops_the_run():
    idle = Entry("torch", "idle", 1, lambda batch: batch, lambda b: np.zeros((b.samples, 256)))
    with pytest.raises(AssertionError, match="idle"):
        run_case([idle], Weights(TINY, "fp32"), traffic(TINY, "uniform"), 4, rounds=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_contenders_agree(dtype):
    need("torch")
    # zentorch is left out, so that other tests in this process get torch as it is installed.
    contenders = tuple(name for name in CONTENDERS if name not in ("zentorch", "limit"))
    chosen = sections.Selection((), (), (), ("uniform",), (1, 16), (1, 2), contenders, rounds=1)
    threads = need("torch").get_num_threads()
    try:
        single, result = sections._matrix(Weights(TINY, dtype), chosen)
    finally:
        need("torch").set_num_threads(threads)
    assert {"tierstore", "torch", "torch-huge"} <= {t["contender"] for t in result["timings"]}
    assert result["bit_identical"]
    if "fbgemm" in (ran := {t["contender"] for t in single["timings"]}):
        assert "fbgemm-module" in ran


def test_a_rival_that_was_slow_in_the_heats_is_timed_again(monkeypatch):
    def turns(functions, make_input, *, rounds, **_):
        return {name: [1.0 + 9 * int(name)] * rounds for name in functions}

    monkeypatch.setattr("benches.pooling.contest.time_turns", turns)
    rivals = [Entry("torch-huge", "", threads, id, id, None) for threads in (1, 2)]
    case = run_case(rivals, Weights(TINY, "fp32"), traffic(TINY, "uniform"), 4, rounds=7)
    assert [timing["calls"] for timing in case["timings"]] == [7, 7]
