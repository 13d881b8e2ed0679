"""Lookups interleaved with arbitrary migrations, over mixed page sizes and full tiers."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tierstore as ts
from tests.reference import DTYPES
from tests.stores import Scripted, assert_same_bits, make_store, random_batch, random_table, rngs
from tierstore.policies import Moves

table_shapes = st.tuples(
    st.integers(1, 90),
    st.sampled_from([3, 16, 100, 1025]),
    st.sampled_from(DTYPES),
    st.sampled_from([1, 2, 8, 64]),
)


class Migrations(RuleBasedStateMachine):
    """`self.tiers` is the model: the tier that each page should be in."""

    store = unmoved = None

    @initialize(
        rng=rngs,
        shapes=st.lists(table_shapes, min_size=1, max_size=4),
        shares=st.lists(st.integers(0, 45), min_size=1, max_size=2),
        last_is_full=st.booleans(),
    )
    def build(self, rng, shapes, shares, last_is_full):
        tables = {
            f"t{i}": random_table(rng, rows, dim, dtype, page_rows=page_rows)[0]
            for i, (rows, dim, dtype, page_rows) in enumerate(shapes)
        }
        self.unmoved = make_store(tables, [ts.Tier("dram")])
        self.policy = Scripted()
        self.store = self.open(tables, [*(f"{share}%" for share in shares), None])
        if last_is_full:  # build it again, with not a byte to spare in any tier
            first, sizes = self.policy.first_placement, self.policy.page_bytes
            self.store.close()
            exact = np.bincount(first, sizes, len(shares) + 1).astype(int).tolist()
            self.store = self.open(tables, exact)
        self.tiers = self.policy.first_placement.copy()

    def open(self, tables, capacities):
        tiers = [ts.Tier(f"tier{i}", size, emulated=i > 0) for i, size in enumerate(capacities)]
        return make_store(tables, tiers, self.policy)

    def teardown(self):
        for store in (self.store, self.unmoved):
            if store is not None:
                store.close()

    def used_bytes(self, tiers):
        return np.bincount(tiers, self.policy.page_bytes, self.policy.layout.tier_count)

    def ask_for(self, tiers):
        pages = np.flatnonzero(tiers != self.tiers)[::-1]
        self.policy.answer = Moves(pages=pages, tiers=tiers[pages])
        if (self.used_bytes(tiers) <= self.policy.layout.capacity_bytes).all():
            self.store.rebalance()
            self.tiers = tiers
        else:
            with pytest.raises(ts.TierStoreError, match="capacity"):
                self.store.rebalance()

    @rule(rng=rngs, count=st.integers(1, 6))
    def move_a_few_pages_anywhere(self, rng, count):
        tiers = self.tiers.copy()
        pages = rng.integers(len(tiers), size=count)
        tiers[pages] = rng.integers(self.policy.layout.tier_count, size=count)
        self.ask_for(tiers)

    @rule(rng=rngs)
    def swap_pages_within_each_table(self, rng):
        by_table = np.split(self.tiers, self.policy.layout.page_offsets[1:-1])
        self.ask_for(np.concatenate([rng.permutation(tiers) for tiers in by_table]))

    @rule(rng=rngs, by_table=st.booleans())
    def refill_the_tiers_in_another_order(self, rng, by_table):
        order = rng.permutation(len(self.tiers))
        if by_table:  # all of a tier's capacity flows from one page size to another
            layout = self.policy.layout
            rank = rng.permutation(len(layout.table_names))[layout.table_of(order)]
            order = order[np.argsort(rank, kind="stable")]
        if (tiers := self.policy.pack(order)) is not None:
            self.ask_for(tiers)

    @rule(rng=rngs, samples=st.integers(1, 5))
    def pool(self, rng, samples):
        batch = random_batch(rng, [table.rows for table in self.store.tables.values()], samples)
        assert_same_bits(self.store.lookup_batch(*batch), self.unmoved.lookup_batch(*batch))

    @invariant()
    def every_row_is_intact_and_in_the_tier_of_its_page(self):
        firsts = self.policy.layout.page_offsets
        for first, (name, table) in zip(firsts, self.store.tables.items(), strict=False):
            ids = np.arange(table.rows)
            assert_same_bits(self.store.gather(name, ids), self.unmoved.gather(name, ids))
            expected = self.tiers[first + ids // table.page_rows]
            np.testing.assert_array_equal(self.store.placement(name), expected)

    @invariant()
    def each_page_is_counted_once_and_no_tier_passes_its_capacity(self):
        tiers = list(self.store.stats().tiers.values())
        held = [
            np.bincount(self.store.placement(n), minlength=len(tiers)) for n in self.store.tables
        ]
        row_bytes = self.policy.layout.row_bytes @ held
        assert [tier.resident_bytes for tier in tiers] == row_bytes.tolist()
        assert all(tier.resident_bytes <= tier.capacity_bytes for tier in tiers)


TestMigrations = pytest.mark.slow(Migrations.TestCase)
TestMigrations.settings = settings(stateful_step_count=20)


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
