"""Full tiers trade pages. Slabs of a few frames let small tables meet every case of that."""

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.stores import Scripted, assert_same_bits, make_store, two_tiers
from tierstore.policies import Moves


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_full_tiers_trade_and_update_any_pages_and_give_unused_slabs_back(monkeypatch, seed):
    faults.shrink_slabs(monkeypatch)
    rng, policy = np.random.default_rng(seed), Scripted()
    shapes = [(rng.integers(1, 500), rng.choice([3, 50, 100, 255])) for _ in range(seed % 5 + 1)]
    values = {f"t{i}": rng.random(shape, np.float32) for i, shape in enumerate(shapes)}
    tables = {name: ts.Table(v, page_rows=int(rng.choice([1, 2]))) for name, v in values.items()}
    shares = [f"{share}%" for share in rng.integers(0, 48, seed % 2 + 1)]
    tiers = [ts.Tier(f"tier{i}", size, emulated=i > 0) for i, size in enumerate([*shares, None])]
    with make_store(tables, tiers, policy) as store:
        layout = policy.layout
        for step in range(24):
            order = rng.permutation(layout.page_count)
            if step % 2:  # all of a tier's capacity flows from one page size to another
                rank = rng.permutation(len(tables))[layout.table_of(order)]
                order = order[np.argsort(rank, kind="stable")]
            target = policy.pack(order)
            if step % 5 == 4:  # the fast tiers shrink, and are left full of holes
                target[rng.random(len(target)) < 0.9] = len(shares)
            policy.answer = Moves(np.arange(len(target)), target)
            store.rebalance()
            for held, needed in faults.slabs_held_and_needed(store):
                assert held <= 1.01 * needed + 1
            for name, rows in values.items():
                ids = np.flatnonzero(rng.random(len(rows)) < rng.random())
                rows[ids] = rng.random((len(ids), rows.shape[1]))
                store.update(name, ids, rows[ids])
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            assert faults.frames_in_use(store) == layout.page_count


@pytest.mark.slow
def test_moves_do_not_scatter_large_tables_among_each_other(monkeypatch):
    faults.shrink_slabs(monkeypatch)
    rng, policy = np.random.default_rng(0), Scripted()
    values = {f"t{i}": rng.random((8000, 64), np.float32) for i in range(3)}
    with make_store(values, two_tiers("50%"), policy) as store:
        slab_bytes, pages = faults.slab_bytes(store), policy.layout.page_count
        for step in range(6):
            order = rng.permutation(pages)
            if step % 2:  # capacity flows from some tables to others
                order = order[np.argsort((policy.layout.table_of(order) + step) % 3, kind="stable")]
            policy.answer = Moves(np.arange(pages), policy.pack(order))
            store.rebalance()
            slabs = [
                {faults.row_address(store, name, row) // slab_bytes for row in range(8000)}
                for name in values
            ]
            assert sum(map(len, slabs)) == len(set.union(*slabs))
            for name, rows in values.items():
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            held_bytes = sum(t.resident_bytes + t.spare_bytes for t in store.stats().tiers.values())
            assert held_bytes <= 1.1 * 3 * values["t0"].nbytes


@pytest.mark.parametrize("dims", [(64, 64, 64, 64), (64, 128, 256, 512)])
def test_a_table_whose_slabs_are_all_but_full_is_not_updated_page_by_page(monkeypatch, dims):
    faults.shrink_slabs(monkeypatch, 1 << 16)
    waves = []
    faults.before_each_wave(monkeypatch, lambda: waves.append(1))
    rng = np.random.default_rng(0)
    values = {f"t{i}": np.zeros((2**20 // dim - 1, dim), np.float32) for i, dim in enumerate(dims)}
    with make_store(values, [ts.Tier("dram")]) as store:
        for name, rows in 2 * list(values.items()):
            rows[:] = rng.random(rows.shape)
            waves.clear()
            store.update(name, np.arange(len(rows)), rows)
            assert 0 < len(waves) < 60
        for name, rows in values.items():
            assert_same_bits(store.gather(name, np.arange(len(rows))), rows)


@pytest.mark.slow
def test_full_tiers_of_many_slabs_trade_all_their_pages_between_page_sizes():
    rng = np.random.default_rng(0)
    shapes = {"a": (60_000, 100, 1), "b": (24_000, 250, 4), "c": (6_000, 1000, 2)}  # 24 MB each
    values = {name: rng.random((rows, dim), np.float32) for name, (rows, dim, _) in shapes.items()}
    tables = {name: ts.Table(values[name], page_rows=shapes[name][2]) for name in shapes}
    tiers = [ts.Tier("dram", 24_000_000), ts.Tier("slow", 48_000_000, emulated=True)]
    policy = Scripted()
    with make_store(tables, tiers, policy) as store:
        table_of = policy.layout.table_of(np.arange(policy.layout.page_count))
        scattered = (np.arange(len(table_of)) % 3 != 0).astype(np.uint8)
        for target in (table_of != 1, scattered, table_of != 2, scattered, table_of != 0):
            policy.answer = Moves(np.arange(len(target)), target.astype(np.uint8))
            store.rebalance()
            for index, (name, rows) in enumerate(values.items()):
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
                pages = store.placement(name)[:: shapes[name][2]]
                np.testing.assert_array_equal(pages, target[table_of == index])
