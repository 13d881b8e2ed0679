"""No page-table entry is read for a table whose rows still lie in order, in one tier."""

import threading

import numpy as np

import tierstore as ts
from tests import faults
from tests.stores import Scripted, assert_same_bits, make_store, new_name, two_tiers
from tierstore.policies import Moves


def test_rows_are_found_before_and_after_an_update_takes_them_out_of_order():
    rng = np.random.default_rng(0)
    # Pages of 400 bytes leave gaps between slabs, so the last table is never in order.
    shapes = {"a": (20_001, 16), "b": (3, 16), "c": (70_000, 16), "d": (7, 100), "e": (9000, 100)}
    values = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    with make_store(values, [ts.Tier("dram")]) as store:
        assert faults.tables_in_order(store) == [True, True, True, True, False]
        for count, updated in enumerate(values):
            for name, rows in values.items():
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            values[updated][1] = 5
            store.update(updated, [1], values[updated][1:2])
            assert not any(faults.tables_in_order(store)[: count + 1])
            assert_same_bits(store.gather(updated, [0, 1, 2]), values[updated][:3])


def test_a_table_is_in_order_for_every_process_until_a_page_moves():
    rows, policy = np.random.default_rng(0).random((100, 64), np.float32), Scripted()
    tables, name = dict.fromkeys("abc", rows), new_name()
    with (
        make_store(tables, two_tiers("50%"), policy, share=name) as owner,
        ts.Store.attach(name) as store,
    ):
        assert faults.tables_in_order(store) == [True, False, True]
        policy.answer = Moves([0, 299], [1, 0])
        owner.rebalance()
        assert not any(faults.tables_in_order(store))
        for table in tables:
            assert_same_bits(store.gather(table, np.arange(100)), rows)


def test_a_lookup_that_began_in_order_sees_only_old_or_new_rows():
    ids = np.arange(50_000)
    old = np.repeat(ids.astype(np.float32)[:, None], 16, axis=1)

    def update_twice(store, reading):
        reading.wait(60)
        for shift in (0.25, 0.5):  # the second reuses the frames that the first gave up
            store.update("t", ids[::-1], old[::-1] + shift)

    for _ in range(10):
        with make_store({"t": old}, [ts.Tier("dram")], threads=1) as store:
            reading = threading.Event()
            writer = threading.Thread(target=update_twice, args=(store, reading))
            writer.start()
            while writer.is_alive():
                reading.set()  # so the updates cannot end before the first lookup
                assert np.isin(store.gather("t", ids) - old, [0, 0.25, 0.5]).all()
            assert_same_bits(store.gather("t", ids), old + np.float32(0.5))
