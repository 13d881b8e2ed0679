"""Slabs of a few frames each, so that small tables meet every case of the allocator."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.stores import Scripted, assert_same_bits, make_store, two_tiers
from tierstore._base.shapes import table_shape
from tierstore._memory import backings, linux
from tierstore._memory.geometry import Geometry
from tierstore._memory.memory import TieredMemory
from tierstore._store import internal
from tierstore.policies import Moves


@pytest.mark.slow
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
        layout, memory = policy.layout, internal.memory_of(store)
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
                needed = memory.slabs_needed(arena, internal.engine_of(store).resident_pages)
                assert arena.committed_slabs <= 1.01 * needed + 1
            for name, rows in values.items():
                ids = np.flatnonzero(rng.random(len(rows)) < rng.random())
                rows[ids] = rng.random((len(ids), rows.shape[1]))
                store.update(name, ids, rows[ids])
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            assert memory._frames.slab_used.sum() == layout.page_count


@pytest.mark.slow
def test_moves_do_not_scatter_large_tables_among_each_other(monkeypatch):
    monkeypatch.setattr(backings.OrdinaryBacking, "alignment_bytes", linux.PAGE_BYTES)
    rng, policy = np.random.default_rng(0), Scripted()
    values = {f"t{i}": rng.random((8000, 64), np.float32) for i in range(3)}
    with make_store(values, two_tiers("50%"), policy) as store:
        memory, pages = internal.memory_of(store), policy.layout.page_count
        for step in range(6):
            order = rng.permutation(pages)
            if step % 2:  # capacity flows from some tables to others
                order = order[np.argsort((policy.layout.table_of(order) + step) % 3, kind="stable")]
            policy.answer = Moves(np.arange(pages), policy.pack(order))
            store.rebalance()
            slabs = [
                {
                    internal.row_address(store, name, row) // memory._frames.slab_bytes
                    for row in range(8000)
                }
                for name in values
            ]
            assert sum(map(len, slabs)) == len(set.union(*slabs))
            for name, rows in values.items():
                assert_same_bits(store.gather(name, np.arange(len(rows))), rows)
            assert sum(memory.committed_bytes()) <= 1.1 * 3 * values["t0"].nbytes


@pytest.mark.parametrize("dims", [(64, 64, 64, 64), (64, 128, 256, 512)])
def test_a_table_whose_slabs_are_all_but_full_is_not_updated_page_by_page(monkeypatch, dims):
    monkeypatch.setattr(backings.OrdinaryBacking, "alignment_bytes", 1 << 16)
    waves, run_wave = [], TieredMemory._run_wave
    monkeypatch.setattr(TieredMemory, "_run_wave", lambda *a: waves.append(1) or run_wave(*a))
    rng = np.random.default_rng(0)
    values = {f"t{i}": np.zeros((2**20 // dim - 1, dim), np.float32) for i, dim in enumerate(dims)}
    with make_store(values, [ts.Tier("dram")]) as store:
        for name, rows in 2 * list(values.items()):
            rows[:] = rng.random(rows.shape)
            waves.clear()
            store.update(name, np.arange(len(rows)), rows)
            assert len(waves) < 60
        for name, rows in values.items():
            assert_same_bits(store.gather(name, np.arange(len(rows))), rows)


@given(
    tables=st.lists(st.tuples(st.integers(0, 10**8), st.sampled_from([8, 64, 100])), min_size=1),
    share=st.floats(0, 1),
)
def test_groups_never_mix_page_sizes_nor_outgrow_their_arena(tables, share):
    shapes = [table_shape(rows, dim, "fp32") for rows, dim in tables]
    geometry = Geometry(shapes)
    held = (np.array([shape.pages for shape in shapes]) * share).astype(np.int64)
    capacity_bytes = int(held @ [shape.page_bytes for shape in shapes])
    groups = geometry.groups(capacity_bytes)
    count = groups.max() + 1
    assert len({(g, shape.page_bytes) for g, shape in zip(groups, shapes, strict=True)}) == count
    assert geometry.slabs_for(held, count) <= geometry.arena_slabs(capacity_bytes)
    extra_bytes = (count - len(geometry.class_bytes)) * geometry.slab_bytes
    assert extra_bytes <= min(capacity_bytes / 25, 2**24 + capacity_bytes / 1000)
