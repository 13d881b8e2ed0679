"""Results do not depend on threads, page size, placement or how a batch is cut up."""

import numpy as np
import pytest

import tierstore as ts
from tests.reference import DTYPES, MODES
from tests.stores import (
    assert_same_bits,
    feature_bags,
    make_store,
    random_batch,
    random_table,
    two_tiers,
)

ROWS, SAMPLES = 700, 301
SHAPES = [(dtype, dim) for dtype in DTYPES for dim in (16, 37)]
BATCH = random_batch(np.random.default_rng(1), [ROWS] * len(SHAPES), SAMPLES, longest=60)


def tables(page_rows=None):
    rng = np.random.default_rng(0)
    return {
        f"t{i}": random_table(rng, ROWS, dim, dtype, mode=MODES[i % 3], page_rows=page_rows)[0]
        for i, (dtype, dim) in enumerate(SHAPES)
    }


@pytest.fixture(scope="module")
def expected():
    with make_store(tables(), [ts.Tier("dram")], threads=1, sample_rate=0) as store:
        return store.lookup_batch(*BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("threading", ["batch", "table", "auto"])
@pytest.mark.parametrize("threads", [1, 2, 3, 13])
def test_threads_do_not_change_a_bit(expected, threads, threading, pin):
    with make_store(tables(), threads=threads, threading=threading, pin=pin) as store:
        for _ in range(3):  # tables are dealt out to the threads again as their traffic is seen
            assert_same_bits(store.lookup_batch(*BATCH), expected)
            store.rebalance()


@pytest.mark.parametrize("page_rows", [1, 8, 256, 4096])
@pytest.mark.parametrize(
    "tiers",
    [
        two_tiers(0),
        two_tiers("100%"),
        [ts.Tier("dram", "10%"), ts.Tier("b", "30%", emulated=True), ts.Tier("c", emulated=True)],
    ],
)
def test_page_size_and_placement_do_not_change_a_bit(expected, page_rows, tiers):
    with make_store(tables(page_rows), tiers, "frequency") as store:
        for _ in range(2):
            assert_same_bits(store.lookup_batch(*BATCH), expected)
            store.rebalance()


def test_a_bag_gives_the_same_bits_alone_as_in_a_batch(expected):
    with make_store(tables()) as store:
        alone = []
        for feature, name in enumerate(store.tables):
            ids, starts, _ = feature_bags(*BATCH, feature, SAMPLES)
            bags = np.split(ids.astype(np.int32), starts[1:])
            alone.append(np.vstack([store.lookup(name, bag, [0]) for bag in bags]))
    assert_same_bits(np.hstack(alone), expected)


@pytest.mark.parametrize("threading", ["batch", "table"])
@pytest.mark.parametrize("samples", [0, 1, 2])
def test_more_threads_than_bags(threading, samples):
    batch = random_batch(np.random.default_rng(2), [ROWS] * len(SHAPES), samples, longest=3000)
    with (
        make_store(tables(), threads=1) as one,
        make_store(tables(), threads=5, threading=threading) as many,
    ):
        assert_same_bits(many.lookup_batch(*batch), one.lookup_batch(*batch))


@pytest.mark.parametrize("threading", ["batch", "table"])
@pytest.mark.parametrize("position", [0, len(BATCH[0]) // 2, len(BATCH[0]) - 1])
def test_a_bad_id_is_reported_from_any_thread(expected, threading, position):
    indices = BATCH[0].copy()
    indices[position] = 12345
    with make_store(tables(), threads=3, threading=threading) as store:
        with pytest.raises(IndexError, match=r"12,?345"):
            store.lookup_batch(indices, BATCH[1])
        assert_same_bits(store.lookup_batch(*BATCH), expected)
