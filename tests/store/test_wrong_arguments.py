"""Each mistake gets a TierStoreError that is also the expected built-in, and names its cause."""

import contextlib

import numpy as np
import pytest

import tierstore as ts
from tests.reference import assert_close
from tests.stores import Scripted, make_store, two_tiers
from tierstore.policies import Moves

ROWS = np.arange(40, dtype=np.float32).reshape(10, 4)
IDS, STARTS, BATCH_OFFSETS = np.array([1, 2, 3, 4]), np.array([0, 2]), np.array([0, 2, 4])
EITHER = (TypeError, ValueError)


@contextlib.contextmanager
def refused(builtin, words):
    with pytest.raises(builtin, match=words) as caught:
        yield
    assert isinstance(caught.value, ts.TierStoreError)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture(scope="module")
def store():
    with make_store({"items": ROWS, "users": ts.Table(ROWS, mode="mean")}) as store:
        yield store
        assert_close(store.lookup("items", IDS, STARTS), ROWS[IDS].reshape(2, 2, 4).sum(axis=1))


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"table": "item"}, KeyError, "'item'"),
        ({"table": None}, (KeyError, TypeError), "None"),
        ({"table": ["items"]}, (KeyError, TypeError), "items"),
        ({"indices": IDS.astype(np.float32)}, TypeError, "indices"),
        ({"indices": IDS.astype(bool)}, TypeError, "indices"),
        ({"indices": ["1", "2", "3", "4"]}, TypeError, "indices"),
        ({"indices": None}, TypeError, "indices"),
        ({"indices": [[1, 2], [3]], "offsets": None}, EITHER, "indices"),
        ({"indices": [1, 2, 3, 2**70]}, (*EITHER, IndexError), "indices|id"),
        ({"indices": np.int64(1)}, ValueError, "indices"),
        ({"indices": IDS.reshape(1, 2, 2), "offsets": None}, ValueError, "indices"),
        ({"indices": IDS.reshape(2, 2)}, ValueError, "offsets"),
        ({"offsets": None}, ValueError, "offsets"),
        ({"offsets": STARTS.astype(float)}, TypeError, "offsets"),
        ({"offsets": STARTS[None]}, ValueError, "offsets"),
        ({"offsets": STARTS[:0]}, ValueError, "offsets"),
        ({"offsets": STARTS[:0], "include_last_offset": True}, ValueError, "offset"),
        ({"include_last_offset": "no"}, TypeError, "include_last_offset"),
        ({"mode": "avg"}, ValueError, "avg"),
        ({"mode": 0}, EITHER, "mode"),
        ({"padding_idx": 10}, (ValueError, IndexError), "padding_idx"),
        ({"padding_idx": -11}, (ValueError, IndexError), "padding_idx"),
        ({"padding_idx": 1.0}, TypeError, "padding_idx"),
        ({"per_sample_weights": np.ones(3, np.float32)}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": np.ones(0, np.float32)}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": np.ones((2, 2), np.float32)}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": np.ones(4, complex)}, TypeError, "per_sample_weights"),
        ({"per_sample_weights": np.ones(4, np.float32), "mode": "max"}, ValueError, "max"),
        ({"per_sample_weights": np.ones(4, np.float32), "table": "users"}, ValueError, "mean"),
        ({"out": np.zeros((2, 3), np.float32)}, ValueError, "out"),
        ({"out": np.zeros((3, 4), np.float32)}, ValueError, "out"),
        ({"out": np.zeros(8, np.float32)}, ValueError, "out"),
        ({"out": np.zeros((2, 4), np.float64)}, EITHER, "out"),
        ({"out": np.zeros((2, 4), ">f4")}, EITHER, "out"),
        ({"out": read_only(np.zeros((2, 4), np.float32))}, EITHER, "out"),
        ({"out": [[0.0] * 4] * 2}, TypeError, "out"),
    ],
)
def test_lookup(store, change, builtin, words):
    with refused(builtin, words):
        store.lookup(**{"table": "items", "indices": IDS, "offsets": STARTS} | change)


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"tables": ["items", "nobody"]}, KeyError, "nobody"),
        ({"tables": "items"}, EITHER, "tables"),
        ({"tables": 2}, TypeError, "tables"),
        ({"tables": []}, ValueError, "table"),
        ({"tables": [["items"], "users"]}, (KeyError, TypeError), "items"),
        ({"offsets": np.array([0, 1, 2, 4])}, ValueError, "offsets"),
        ({"offsets": STARTS[:0]}, ValueError, "offsets"),
        ({"offsets": None}, EITHER, "offsets"),
        ({"indices": IDS.reshape(2, 2)}, ValueError, "indices"),
        ({"indices": IDS / 1}, TypeError, "indices"),
        ({"per_sample_weights": np.ones(5), "tables": ["items"]}, ValueError, "per_sample_weights"),
        ({"out": np.zeros((1, 4), np.float32)}, ValueError, "out"),
    ],
)
def test_lookup_batch(store, change, builtin, words):
    with refused(builtin, words):
        store.lookup_batch(**{"indices": IDS, "offsets": BATCH_OFFSETS} | change)


def test_gather_and_placement(store):
    with refused(TypeError, "ids"):
        store.gather("items", [0.5])
    with refused(KeyError, "nobody"):
        store.gather("nobody", [0])
    with refused(KeyError, "nobody"):
        store.placement("nobody")


@pytest.mark.parametrize("out", [np.s_[:, 2:6], np.s_[::-1, :4], np.s_[:, ::2], np.s_[:, 3::-1]])
def test_a_strided_out_is_filled_or_refused_and_never_overrun(store, out):
    whole, expected = np.full((2, 2, 8), -1, np.float32)
    with contextlib.suppress(ts.TierStoreError):
        store.lookup("items", IDS, STARTS, out=whole[out])
        expected[out] = store.lookup("items", IDS, STARTS)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"tables": {}}, ValueError, "table"),
        ({"tables": [ROWS]}, TypeError, "tables"),
        ({"tables": {1: ROWS}}, TypeError, "name"),
        ({"tables": {"flat": ROWS[0]}}, ValueError, "flat"),
        ({"tables": {"text": "weights.npy"}}, FileNotFoundError, "text"),
        ({"tiers": []}, ValueError, "tiers"),
        ({"tiers": ["dram"]}, TypeError, "tiers"),
        ({"tiers": [ts.Tier("dram", 100)]}, MemoryError, "100"),
        ({"tiers": [ts.Tier("a", "40%"), ts.Tier("b", "40%", emulated=True)]}, MemoryError, "need"),
        ({"policy": "hottest"}, (KeyError, ValueError), "hottest"),
        ({"policy": 3}, TypeError, "policy"),
        ({"policy": "oracle"}, ValueError, "oracle|replay"),
        ({"interval_seconds": 0}, ValueError, "interval_seconds"),
        ({"interval_seconds": "1"}, TypeError, "interval_seconds"),
        ({"sample_rate": 1.5}, ValueError, "sample_rate"),
        ({"sample_rate": float("nan")}, ValueError, "sample_rate"),
        ({"migration_budget": "lots"}, ValueError, "migration_budget"),
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": 10**9}, ValueError, "threads"),
        ({"threads": 1.5}, TypeError, "threads"),
        ({"threading": "bags"}, ValueError, "threading"),
        ({"pin": "yes"}, TypeError, "pin"),
        ({"out_of_range": "clamp"}, ValueError, "out_of_range"),
        ({"seed": "x"}, TypeError, "seed"),
    ],
)
def test_store(change, builtin, words):
    with refused(builtin, words):
        ts.Store(**{"tables": {"items": ROWS}, "tiers": two_tiers()} | change)


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"weights": ROWS[None]}, ValueError, "2-D"),
        ({"weights": ROWS[:, :0]}, ValueError, "dim"),
        ({"weights": ROWS.astype(complex)}, TypeError, "complex"),
        ({"weights": ROWS.astype(np.uint8)}, EITHER, "uint8"),
        ({"weights": None}, EITHER, "weights"),
        ({"dtype": "int2"}, ValueError, "int2"),
        ({"mode": "min"}, ValueError, "min"),
        ({"padding_idx": 10}, (ValueError, IndexError), "padding_idx"),
        ({"page_rows": 3}, ValueError, "power of two"),
    ],
)
def test_table(change, builtin, words):
    with refused(builtin, words):
        ts.Table(**{"weights": ROWS} | change)


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"rows": np.zeros((3, 15), np.uint8)}, ValueError, "15"),
        ({"rows": np.zeros((3, 40), np.uint8)}, ValueError, "40"),
        ({"rows": np.zeros((3, 11), np.uint8), "layout": "fbgemm"}, ValueError, "11"),
        ({"rows": np.zeros((3, 16), np.float32)}, EITHER, "uint8"),
        ({"rows": np.zeros(16, np.uint8)}, ValueError, "2-D"),
        ({"layout": "caffe2"}, ValueError, "layout"),
        ({"dim": 0}, ValueError, "dim"),
    ],
)
def test_from_packed(change, builtin, words):
    valid = {"rows": np.zeros((3, 16), np.uint8), "dim": 8, "dtype": "int8", "layout": "torch"}
    ts.Table.from_packed(**valid)
    with refused(builtin, words):
        ts.Table.from_packed(**valid | change)


def test_a_closed_store_refuses_every_call_and_its_results_live_on():
    with make_store({"items": ROWS}) as store:
        rows, placement = store.gather("items", IDS), store.placement("items")
        before = placement.copy()
    store.close()
    for call in (
        lambda: store.lookup("items", IDS, STARTS),
        lambda: store.lookup("items", IDS[:0], IDS[:0]),
        lambda: store.lookup_batch(IDS, BATCH_OFFSETS),
        lambda: store.gather("items", IDS),
        lambda: store.placement("items"),
        lambda: store.update("items", [0], ROWS[:1]),
        store.rebalance,
    ):
        with refused(ts.TierStoreError, "closed"):
            call()
    np.testing.assert_array_equal(rows, ROWS[IDS])
    np.testing.assert_array_equal(placement, before)


def test_moves_past_the_budget_change_nothing():
    policy, table = Scripted(), ts.Table(ROWS, page_rows=1)
    with make_store({"t": table}, two_tiers("50%"), policy, migration_budget=16) as store:
        policy.answer = Moves(pages=np.array([0, 1]), tiers=np.array([1, 1]))
        with refused(ValueError, "budget"):
            store.rebalance()
        assert store.placement("t").tolist() == [0] * 5 + [1] * 5
