"""Slabs of a few frames each, so that small tables meet every case of the allocator."""

import numpy as np
import pytest

import tierstore as ts
from tests.stores import Scripted, assert_same_bits, make_store
from tierstore._memory import backings, linux
from tierstore.policies import Moves


@pytest.mark.parametrize("seed", range(24))
def test_full_tiers_trade_and_update_any_pages_and_give_unused_slabs_back(monkeypatch, seed):
    monkeypatch.setattr(backings.OrdinaryBacking, "alignment_bytes", linux.PAGE_BYTES)
    rng, policy = np.random.default_rng(seed), Scripted()
    shapes = [(rng.integers(1, 500), rng.choice([3, 50, 100, 255])) for _ in range(seed % 5 + 1)]
    values = {f"t{i}": rng.random(shape, np.float32) for i, shape in enumerate(shapes)}
    tables = {name: ts.Table(v, page_rows=int(rng.choice([1, 2]))) for name, v in values.items()}
    shares = [f"{share}%" for share in rng.integers(0, 48, seed % 2 + 1)]
    tiers = [ts.Tier(f"tier{i}", size, emulated=i > 0) for i, size in enumerate([*shares, None])]
    with make_store(tables, tiers, policy) as store:
        layout, memory = policy.layout, store._memory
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
            for arena in memory.arenas:
                needed = memory.slabs_needed(arena, store._engine.resident_pages)
                assert arena.committed_slabs <= 1.01 * needed + 1
            for name, rows in values.items():
                ids = np.flatnonzero(rng.random(len(rows)) < rng.random())
                rows[ids] = rng.random((len(ids), rows.shape[1]))
                store.update(name, ids, rows[ids])
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            assert memory._frames.slab_used.sum() == layout.page_count
