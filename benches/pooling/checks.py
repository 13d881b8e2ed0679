"""Checks the pooling benchmark's own arithmetic and guards, on tiny tables. Nothing is timed.

    python -m benches.pooling.checks

Run it after a change to the benchmark. It needs torch.
"""

from unittest import mock

import numpy as np

from benches.common import skewed_ids, time_turns
from benches.pooling import sections
from benches.pooling.contest import CONTENDERS, Entry, run_case
from benches.pooling.limit import load_rows
from benches.pooling.weights import Weights
from benches.pooling.workloads import DTYPES, Workload, traffic

TINY = Workload("tiny", 128, (5000, 3), (7, 2))


def every_call_gets_its_own_input_and_warm_ups_are_not_counted() -> None:
    seen, inputs = [], iter(range(100))
    contenders = {"a": seen.append, "b": seen.append}
    seconds = time_turns(contenders, lambda _: next(inputs), rounds=3, calls=2, warmup_calls=1)
    assert seen == list(range(2 * 4 * 3))
    assert [len(times) for times in seconds.values()] == [6, 6]


def skewed_ids_favour_a_few_scattered_rows() -> None:
    counts = np.bincount(skewed_ids(np.random.default_rng(0), 10_000, 200_000), minlength=10_000)
    hottest = np.argsort(counts)[-100:]
    assert len(counts) == 10_000
    assert 0.48 <= counts[hottest].sum() / counts.sum() <= 0.52
    assert len(set(hottest // 16)) > 80


def the_limit_loads_every_line_of_every_row(threads: int) -> None:
    copy, batch = Weights(TINY, "int8").on_huge_pages, traffic(TINY, "uniform").batch(50)
    ids = np.split(batch.indices, batch.table_offsets[1:-1])
    touched = (rows[i][:, [0, 64, 128, 135]] for rows, i in zip(copy.tables, ids, strict=True))
    total = load_rows(copy, "L2", (32, 16), threads, (batch.indices, batch.table_offsets))
    assert total == sum(int(part.sum()) for part in touched)


def a_batch_that_is_cut_for_threads_keeps_each_samples_bags() -> None:
    weights, batch = Weights(TINY, "fp32"), traffic(TINY, "uniform").batch(5)
    part = batch.of_samples(2, 4)
    for sample in range(2):
        assert (weights.expected(part, sample) == weights.expected(batch, 2 + sample)).all()


def a_contender_with_wrong_sums_stops_the_run() -> None:
    idle = Entry("torch", "idle", 1, lambda batch: batch, lambda b: np.zeros((b.samples, 256)))
    try:
        run_case([idle], Weights(TINY, "fp32"), traffic(TINY, "uniform"), 4, rounds=1)
    except AssertionError as error:
        assert "idle" in str(error)
    else:
        raise AssertionError("sums of zero were taken for right")


def the_contenders_agree(dtype: str) -> None:
    contenders = tuple(name for name in CONTENDERS if name not in ("zentorch", "limit"))
    chosen = sections.Selection((), (), (), ("uniform",), (1, 16), (1, 2), contenders, rounds=1)
    single, result = sections._matrix(Weights(TINY, dtype), chosen)
    assert {"tierstore", "torch", "torch-huge"} <= {t["contender"] for t in result["timings"]}
    assert result["bit_identical"]
    if "fbgemm" in (ran := {t["contender"] for t in single["timings"]}):
        assert "fbgemm-module" in ran


def a_rival_that_was_slow_in_the_heats_is_timed_again() -> None:
    def turns(functions, make_input, *, rounds, **_):
        return {name: [1.0 + 9 * int(name)] * rounds for name in functions}

    rivals = [Entry("torch-huge", "", threads, id, id, None) for threads in (1, 2)]
    with mock.patch("benches.pooling.contest.time_turns", turns):
        case = run_case(rivals, Weights(TINY, "fp32"), traffic(TINY, "uniform"), 4, rounds=7)
    assert [timing["calls"] for timing in case["timings"]] == [7, 7]


def main() -> None:
    """Run every check. The first that fails raises."""
    every_call_gets_its_own_input_and_warm_ups_are_not_counted()
    skewed_ids_favour_a_few_scattered_rows()
    for threads in (1, 3):
        the_limit_loads_every_line_of_every_row(threads)
    a_batch_that_is_cut_for_threads_keeps_each_samples_bags()
    a_contender_with_wrong_sums_stops_the_run()
    for dtype in DTYPES:
        the_contenders_agree(dtype)
    a_rival_that_was_slow_in_the_heats_is_timed_again()
    print("All checks passed.")


if __name__ == "__main__":
    main()
