"""A bag that repeats the one before it gets a copy of its result."""

import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.processes import wait_until
from tests.reference import EVERY_DTYPE, MODES
from tests.stores import Scripted, assert_same_bits, make_store, random_table, two_tiers
from tierstore._kernels.locating import WINDOW_IDS

ROWS = 300


def repeating_bags(rng, sizes):
    """Return bags of these sizes, each a few times over, and then with one id changed."""
    bags = []
    for size in sizes:
        bags += [bag := rng.integers(-2, ROWS, size)] * rng.integers(1, 5)
        bags.append(np.where(np.arange(size) == rng.integers(size + 1), 7, bag))
    return bags


def joined(bags):
    return np.concatenate(bags), np.cumsum([0, *map(len, bags[:-1])])


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
@pytest.mark.parametrize("kind", ["numbered", "keyed", "over a file"])
def test_results_and_counts_are_those_of_each_bag_alone(kind, dtype, tmp_path):
    rng = np.random.default_rng(0)
    options = {"keys": rng.permutation(ROWS)} if kind == "keyed" else {"padding_idx": 5}
    tables = {"t": random_table(rng, ROWS, 21, dtype, **options)[0]}
    tiers = two_tiers()
    if kind == "over a file":
        tiers[1] = ts.Tier("flash", path=tmp_path)
    bags = repeating_bags(rng, [*rng.integers(40, size=20), 0, 1, 2, WINDOW_IDS + 1])
    # Some repeats of ids have other weights.
    weights = [np.full(len(bag), rng.choice([0.3, 0.7]), np.float32) for bag in bags]
    ids, starts = joined(bags)
    with make_store(tables, tiers, out_of_range="skip", threads=2, threading="batch") as store:
        ways = [*((mode, [None] * len(bags)) for mode in MODES), ("sum", weights)]
        alone = [
            [
                store.lookup("t", bag, [0], mode=mode, per_sample_weights=own)[0]
                for bag, own in zip(bags, each, strict=True)
            ]
            for mode, each in ways
        ]
        before = store.stats()
        for id_type in (np.int32, np.int64):
            for (mode, each), expected in zip(ways, alone, strict=True):
                given = np.concatenate(each) if each is weights else None
                pooled = store.lookup(
                    "t", ids.astype(id_type), starts, mode=mode, per_sample_weights=given
                )
                assert_same_bits(pooled, np.array(expected))
        after = store.stats()
        assert (after.lookups, after.skipped_ids) == (3 * before.lookups, 3 * before.skipped_ids)


def test_a_bag_is_not_copied_from_another_feature():
    tables = {"a": np.ones((2, 1), np.float32), "b": np.full((2, 1), 5, np.float32)}
    with make_store(tables) as store:
        assert store.lookup_batch([0, 1] * 4, range(0, 9, 2)).tolist() == [[2, 10]] * 2


def test_a_call_may_have_any_number_of_different_repeats():
    values = np.arange(ROWS, dtype=np.float32)[:, None]
    bags = np.random.default_rng(0).integers(ROWS, size=(3000, 2)).repeat(2, axis=0)
    with make_store({"t": values}, threads=1) as store:
        assert_same_bits(store.lookup("t", bags), values[bags].sum(1))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("sample_rate", [None, 1])
def test_the_policy_sees_the_ids_of_a_repeated_bag_once(threads, sample_rate):
    policy = Scripted()
    table = ts.Table(np.ones((9, 1), np.float32), page_rows=1, padding_idx=0)
    ids, starts = joined([[1, 0, 2]] * 50 + [[3]] * 4 + [[1, 0, 2]] * 3)
    options = {"threads": threads, "threading": "batch", "sample_rate": sample_rate}
    with make_store({"t": table}, policy=policy, **options) as store:
        store.lookup("t", ids, starts)
        store.lookup("t", ids, starts, per_sample_weights=np.arange(len(ids)))
        store.rebalance()
        assert store.stats().lookups == 2 * 110
    seen = policy.epochs[-1]
    assert (seen.pages.tolist(), seen.counts.tolist(), seen.lookups) == ([1, 2, 3], [4, 4, 8], 16)


@pytest.mark.parametrize("keys", [None, np.arange(9)])
@pytest.mark.parametrize("sample_rate", [None, 1])
def test_the_policy_sees_equal_rows_of_a_gather_once_as_it_does_in_a_replay(keys, sample_rate):
    policy, values = Scripted(), np.arange(1, 10, dtype=np.float32)[:, None]
    ids = np.array([[1, 99, 2]] * 50 + [[3, 3, 3]] + [[1, 99, 2]] * 2)
    options = {"policy": policy, "sample_rate": sample_rate, "out_of_range": "skip"}
    with make_store({"t": ts.Table(values, page_rows=1, keys=keys)}, **options) as store:
        assert (store.gather("t", ids)[..., 0] == np.where(ids < 9, ids + 1, 0)).all()
        store.rebalance()
        assert store.stats().lookups == 107
    seen = policy.epochs[-1]
    assert (seen.pages.tolist(), seen.counts.tolist(), seen.lookups) == ([1, 2, 3], [2, 2, 3], 7)


def test_a_call_that_is_large_only_by_its_repeats_wakes_no_thread():
    def sleeps():
        """Return how often the worker has gone to sleep, once it has."""
        task = Path(f"/proc/self/task/{worker.native_id}/status")
        time.sleep(0.05)
        wait_until(lambda: "S (sleeping)" in task.read_text())
        return re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", task.read_text())[1]

    bags, before = np.random.default_rng(0).integers(ROWS, size=(100, 100)), threading.enumerate()
    with make_store({"t": np.ones((ROWS, 64), np.float32)}, threads=2) as store:
        store.lookup("t", bags)
        (worker,) = (t for t in threading.enumerate() if "worker" in t.name and t not in before)
        first = sleeps()
        assert (store.lookup("t", bags[[0] * 100]) == 100).all()
        assert sleeps() == first
        assert (store.lookup("t", bags) == 100).all()
        assert sleeps() != first


def test_a_caller_that_changes_its_arrays_gets_rows_or_an_error():
    ids, offsets = np.tile(np.arange(50), 400), np.arange(0, 20_000, 50)
    is_done = threading.Event()

    def scribble():
        rng = np.random.default_rng(0)
        while not is_done.is_set():
            array = ids if rng.random() < 0.5 else offsets
            at = rng.integers(len(array))
            good, array[at] = array[at], rng.choice([-1, 3, 1 << 40])
            is_done.wait(1e-5)
            array[at] = good

    with make_store({"t": np.ones((50, 8), np.float32)}, out_of_range="skip") as store:
        (writer := threading.Thread(target=scribble)).start()
        try:
            for _ in range(500):
                try:
                    assert np.isin(store.lookup("t", ids, offsets), np.arange(101)).all()
                except ValueError:
                    continue
        finally:
            is_done.set()
            writer.join()
