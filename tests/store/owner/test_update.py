"""``update`` against a plain array. Its races with readers are in the stress test."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.reference import EVERY_DTYPE
from tests.stamped import Shuffle, three_tiers

ROWS, DIM = 301, 12
ALL = np.arange(ROWS)


def weights(rows=ROWS, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, DIM), np.float32)


def stored(values, dtype):
    with ts.Store({"t": ts.Table(values, dtype=dtype)}, [ts.Tier("dram")]) as store:
        return store.gather("t", ALL)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
@given(
    st.sampled_from([1, 8, 512]),
    st.lists(st.lists(st.integers(0, ROWS - 1), max_size=40), max_size=4),
)
def test_updates_between_migrations_match_an_array(dtype, page_rows, updates):
    expected = weights()
    table = ts.Table(weights(), dtype=dtype, page_rows=page_rows)
    with ts.Store({"t": table}, three_tiers(), Shuffle(), interval_seconds=None) as store:
        for step, ids in enumerate(updates, start=1):
            rows, placement = weights(len(ids), step), store.placement("t")
            store.update("t", np.array(ids, np.int64), rows)
            for row_id, row in zip(ids, rows, strict=True):  # of a repeated id, the last wins
                expected[row_id] = row
            assert np.array_equal(store.placement("t"), placement)
            store.rebalance()
        np.testing.assert_array_equal(store.gather("t", ALL), stored(expected, dtype))


@pytest.mark.slow
def test_every_row_of_a_large_table_can_change_while_the_tiers_are_full():
    tiers = [ts.Tier("dram", "50%"), ts.Tier("cxl", "50%", emulated=True)]
    rows = 1 << 20
    with ts.Store({"t": weights(rows)}, tiers) as store:
        ids, values = np.random.default_rng(0).permutation(rows), weights(rows, 1)
        store.update("t", ids, values)
        assert np.array_equal(store.gather("t", ids), values)


def test_lists_and_strided_views_are_taken_and_the_source_array_is_left_alone():
    source = weights()
    with ts.Store({"t": source}) as store:
        store.update("t", [3], [[1] * DIM])
        store.update("t", np.arange(10, 14, dtype=np.uint16)[::2], np.full((DIM, 2), 2.0).T)
        assert store.gather("t", [3, 10, 12]).tolist() == [[1] * DIM, [2] * DIM, [2] * DIM]
    assert np.array_equal(source, weights())


@pytest.mark.parametrize("out_of_range", ["raise", "skip"])
@pytest.mark.parametrize(
    ("table", "ids", "rows", "kind"),
    [
        ("t", [0, ROWS], np.ones((2, DIM)), IndexError),
        ("t", [0, -1], np.ones((2, DIM)), IndexError),
        ("t", np.array([0, 1 << 63], np.uint64), np.ones((2, DIM)), IndexError),
        ("t", [0.0, 1.5], np.ones((2, DIM)), TypeError),
        ("t", [True, False], np.ones((2, DIM)), TypeError),
        ("t", [0, 1], np.ones((2, DIM + 1)), ValueError),
        ("t", [0, 1], np.ones((1, DIM)), ValueError),
        ("t", [0, 1], np.ones(DIM), ValueError),
        ("t", [0, 1], np.full((2, DIM), "1"), TypeError),
        ("t", [0, 1], np.array([[1.0] * DIM, [np.nan] * DIM]), ValueError),
        ("absent", [0], np.ones((1, DIM)), KeyError),
    ],
)
def test_a_bad_update_changes_nothing(table, ids, rows, kind, out_of_range):
    with ts.Store({"t": ts.Table(weights(), dtype="int8")}, out_of_range=out_of_range) as store:
        before = store.gather("t", ALL)
        cause = "(ids|rows) must hold" if kind is TypeError else f"'{table}'"
        with pytest.raises(kind, match=cause) as caught:
            store.update(table, ids, rows)
        assert isinstance(caught.value, ts.TierStoreError)
        assert np.array_equal(store.gather("t", ALL), before)


def test_a_bad_last_row_of_a_large_update_changes_nothing():
    rows = 1 << 19
    with ts.Store({"t": ts.Table(np.zeros((rows, DIM)), dtype="fp16")}) as store:
        values = np.ones((rows, DIM), np.float32)
        values[-1, -1] = 1e6  # more than fp16 holds
        with pytest.raises(ValueError, match="fp16"):
            store.update("t", np.arange(rows), values)
        assert not store.gather("t", np.arange(rows)).any()


def test_an_update_that_a_reload_overtakes_is_made_to_the_new_tables():
    class Reloading:
        """Rows that are first looked at while the store is reloaded."""

        def __array__(self, *_, **__):
            if not store.stats().generation:
                store.reload({"t": weights(seed=1)})
            return np.ones((1, DIM), np.float32)

    with ts.Store({"t": weights()}, [ts.Tier("dram")]) as store:
        store.update("t", [5], Reloading())
        expected = weights(seed=1)
        expected[5] = 1
        assert np.array_equal(store.gather("t", ALL), expected)
