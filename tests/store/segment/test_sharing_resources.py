"""What a store takes from the process, and what two stores may have in common."""

import threading

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.stores import Scripted, make_store
from tierstore.policies import CxlAware, Frequency, Lru


@pytest.mark.parametrize("kind", [Frequency, CxlAware, Lru])
def test_one_built_in_policy_object_can_be_given_to_two_stores(kind):
    policy = kind()
    with (
        make_store({"t": np.ones((100, 100))}, policy=policy) as small,
        make_store({"t": np.ones((900, 100))}, policy=policy) as large,
    ):
        for store, hot in ((small, np.arange(80, 100)), (large, np.arange(700, 900))):
            store.gather("t", hot.repeat(9))
            store.rebalance()
            assert not store.placement("t")[hot].any()


def test_sharing_ones_own_policy_object_between_open_stores_is_warned_of(caplog):
    policy, tables = Scripted(), {"t": np.ones((10, 100))}
    make_store(tables, policy=policy).close()
    with make_store(tables, policy=policy):
        assert not caplog.text
        make_store(tables, policy=policy).close()
    assert "share one Scripted object" in caplog.text


def test_table_threading_starts_no_more_threads_than_there_are_tables():
    before, rows = set(threading.enumerate()), np.ones((10, 3))
    with make_store({"a": rows, "b": rows}, threads=16, threading="table") as store:
        assert store.lookup_batch([1, 2], [0, 1, 2]).all()
        assert sum("worker" in thread.name for thread in set(threading.enumerate()) - before) == 1


@pytest.mark.parametrize("tiers", [[ts.Tier("dram")], [ts.Tier("a"), ts.Tier("b", emulated=True)]])
def test_a_model_larger_than_memory_is_refused_with_the_cure(monkeypatch, tiers):
    faults.limit_memory(monkeypatch, 100 << 20)
    with pytest.raises(MemoryError, match="last tier with a path"):
        make_store({"t": np.broadcast_to(np.float32(1), (300_000, 128))}, tiers)
