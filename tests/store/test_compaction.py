"""Slabs of a few frames each, so that small tables meet every case of the allocator."""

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
