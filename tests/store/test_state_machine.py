"""A store, and a reader if it is shared, held to a dictionary through any series of changes."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tierstore as ts
from tests.keys.keyed import KEYS, pool_known, spelling
from tests.processes import wait_until
from tests.reference import DTYPES, MODES, assert_close
from tests.stores import Scripted, assert_same_bits, files_of, make_store, rngs, unused_name
from tierstore.policies import Moves


class Shape(NamedTuple):
    rows: int
    """Of a keyed table, its ``max_rows``."""
    dim: int
    dtype: str
    page_rows: int


def shapes(rows):
    dims, page_rows = st.sampled_from([5, 16, 97, 1025]), st.sampled_from([1, 2, 8, 64])
    return st.builds(Shape, rows, dims, st.sampled_from(DTYPES), page_rows)


models = st.fixed_dictionaries(
    {},
    optional={name: shapes(st.integers(1, 90)) for name in "abc"}
    | {"keyed": shapes(st.integers(0, 30))},
).filter(bool)
some_keys = st.lists(st.sampled_from(KEYS), max_size=12)
has_owner = precondition(lambda self: self.owner is not None)
has_keys = precondition(lambda self: self.owner is not None and "keyed" in self.model)
is_scripted = precondition(lambda self: self.owner is not None and self.policy == "scripted")


def random_rows(rng, count, shape):
    """Whole numbers from the format's lowest to its highest level, so that it loses nothing."""
    highest = 15 if shape.dtype == "int4" else 255
    rows = rng.integers(highest + 1, size=(count, shape.dim)).astype(np.float32)
    rows[:, 0], rows[:, 1] = 0, highest
    return rows


class StoreMachine(RuleBasedStateMachine):
    """`model` has each table's rows by id. Under a scripted policy, `placed` has each page's tier.

    `reader` is an attached store, or the owner itself if that is private.
    """

    def __init__(self, is_shared, is_over_a_file, policy):
        super().__init__()
        self.stack, self.owner, self.reader = contextlib.ExitStack(), None, None
        self.name = self.stack.enter_context(unused_name()) if is_shared else None
        folder = self.stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        self.save, self.policy = Path(folder, "save"), policy
        self.last_place = {"path": folder} if is_over_a_file else {"emulated": True}

    @initialize(
        rng=rngs,
        shapes=models,
        shares=st.lists(st.integers(0, 45), min_size=1, max_size=2),
        is_full=st.booleans(),
    )
    def start(self, rng, shapes, shares, is_full):
        self.rng, self.capacities = rng, [*(f"{share}%" for share in shares), None]
        self.is_full = is_full and self.policy == "scripted"
        self._own(ts.Store, tables := self._new_model(shapes))
        if self.is_full:  # build it again, with not a byte to spare in any tier
            self.capacities = self._used_bytes(self.placed).astype(int).tolist()
            self.owner.close()
            self._own(ts.Store, tables)

    # Owners and readers

    @precondition(lambda self: self.owner is not None and self.name)
    @rule()
    def end_the_owner(self):
        self.owner.close()
        self.owner = None

    @precondition(lambda self: self.owner is None)
    @rule(shapes=models)
    def own(self, shapes):
        tables = self._new_model(self.shapes if self.is_full else shapes)
        self._own(ts.Store, tables, discard_changes=True)

    @precondition(lambda self: self.owner is not None and self.name)
    @rule()
    def attach_anew(self):
        self.reader.close()
        self.reader = ts.Store.attach(self.name)

    @has_owner
    @rule()
    def save_and_open(self):
        self.owner.save(self.save)
        self.owner.close()
        self._own(ts.Store.open, self.save)

    # Rows and keys

    @has_owner
    @rule()
    def update(self):
        name, ids = self._some_ids()
        rows = random_rows(self.rng, len(ids), self.shapes[name])
        self.owner.update(name, spelling(self.rng, ids), rows)
        self.model[name].update(zip(ids, rows, strict=True))

    @has_keys
    @rule(keys=some_keys)
    def upsert(self, keys):
        rows = random_rows(self.rng, len(keys), self.shapes["keyed"])
        if len(self.model["keyed"].keys() | keys) > self.shapes["keyed"].rows:
            with pytest.raises(ts.TierStoreError, match="max_rows"):
                self.owner.upsert("keyed", spelling(self.rng, keys), rows)
        else:
            self.owner.upsert("keyed", spelling(self.rng, keys), rows)
            self.model["keyed"].update(zip(keys, rows, strict=True))

    @has_keys
    @rule(keys=some_keys)
    def delete(self, keys):
        self.owner.delete("keyed", spelling(self.rng, keys))
        for key in keys:
            self.model["keyed"].pop(key, None)

    @rule(samples=st.integers(1, 5), mode=st.sampled_from(MODES))
    def pool(self, samples, mode):
        """Each table alone in any mode, and then all in one batch."""
        before, unknown, batch, sums = self.reader.stats().skipped_ids, 0, [], []
        lengths = self.rng.integers(7, size=(len(self.model), samples))
        for (name, rows), own in zip(self.model.items(), lengths, strict=True):
            ids, starts = self._choose(self._all_ids(name), own.sum()), own.cumsum() - own
            pooled = self.reader.lookup(name, spelling(self.rng, ids), starts, mode=mode)
            assert_close(pooled, pool_known(rows, self.shapes[name].dim, ids, starts, mode=mode))
            sums.append(pool_known(rows, self.shapes[name].dim, ids, starts))
            unknown, batch = unknown + sum(id_ not in rows for id_ in ids), batch + ids
        pooled = self.reader.lookup_batch(spelling(self.rng, batch), np.r_[0, lengths.cumsum()])
        assert_same_bits(pooled, np.hstack(sums).astype(np.float32))
        assert self.reader.stats().skipped_ids == before + 2 * unknown

    # Reloads

    @has_owner
    @rule(shapes=st.none() | models, from_a_save=st.booleans())
    def reload(self, shapes, from_a_save):
        """Streamed if no shapes are given."""
        source = self._new_model(self.shapes if self.is_full else shapes or self.shapes)
        if from_a_save:
            with make_store(source) as store:
                store.save(source := self.save)
        self.owner.reload(source, atomic=shapes is not None)
        if shapes is not None:
            self._policy_was_started()

    @has_keys
    @rule()
    def go_back_to_a_save(self):
        self.owner.save(self.save)
        self.owner.delete("keyed", KEYS[::2])
        self.owner.reload(self.save)
        self._policy_was_started()

    @has_owner
    @rule(atomic=st.booleans())
    def fail_to_reload(self, atomic):
        self.owner.save(self.save)
        self.save.write_bytes(self.save.read_bytes()[:-1])
        with pytest.raises(ts.TierStoreError):
            self.owner.reload(self.save, atomic=atomic)

    # Placement

    @precondition(lambda self: self.owner is not None and not self.is_full)
    @rule(capacity=st.integers(0, 20_000))
    def resize(self, capacity):
        self.owner.resize("tier0", capacity)
        self._policy_was_started()
        assert self.reader.stats().tiers["tier0"].resident_bytes <= capacity

    @precondition(lambda self: self.owner is not None and self.policy != "scripted")
    @rule()
    def heat_some_rows(self):
        name, ids = self._some_ids()
        self.reader.gather(name, spelling(self.rng, ids * 20))
        self.owner.rebalance()

    @is_scripted
    @rule(count=st.integers(1, 6))
    def move_a_few_pages_anywhere(self, count):
        tiers = self.placed.copy()
        pages = self.rng.permutation(len(tiers))[:count]
        tiers[pages] = self.rng.integers(len(self.capacities), size=len(pages))
        self._ask_for(tiers)

    @is_scripted
    @rule()
    def swap_pages_within_each_table(self):
        by_table = np.split(self.placed, self.script.layout.page_offsets[1:-1])
        self._ask_for(np.concatenate([self.rng.permutation(tiers) for tiers in by_table]))

    @is_scripted
    @rule(by_table=st.booleans())
    def refill_the_tiers_in_another_order(self, by_table):
        order = self.rng.permutation(len(self.placed))
        if by_table:  # all of a tier's capacity flows from one page size to another
            rank = self.rng.permutation(len(self.model))[self.script.layout.table_of(order)]
            order = order[np.argsort(rank, kind="stable")]
        if (tiers := self.script.pack(order)) is not None:
            self._ask_for(tiers)

    @invariant()
    def both_hold_the_dictionary(self):
        for store in filter(None, {self.reader, self.owner}):
            assert list(store.tables) == list(self.model)
            for name, rows in self.model.items():
                ids, zeros = self._all_ids(name), np.zeros(self.shapes[name].dim, np.float32)
                expected = np.array([rows.get(id_, zeros) for id_ in ids])
                assert_same_bits(store.gather(name, ids), expected)
                np.testing.assert_array_equal(store.placement(name), self.reader.placement(name))
        assert (self.reader.stats().owner_pid is None) == (self.owner is None)

    @precondition(lambda self: self.policy == "scripted")
    @invariant()
    def each_page_is_where_it_was_sent_and_is_counted_once(self):
        layout, held = self.script.layout, []
        for first, (name, shape) in zip(layout.page_offsets, self.shapes.items(), strict=False):
            expected = self.placed[first + np.arange(shape.rows) // shape.page_rows]
            np.testing.assert_array_equal(self.reader.placement(name), expected)
            held.append(np.bincount(expected, minlength=layout.tier_count))
        tiers = self.reader.stats().tiers.values()
        assert [tier.resident_bytes for tier in tiers] == (layout.row_bytes @ held).tolist()

    @invariant()
    def no_tier_passes_its_capacity_and_the_policy_never_fails(self):
        stats = self.reader.stats()
        assert all(tier.resident_bytes <= tier.capacity_bytes for tier in stats.tiers.values())
        assert stats.policy_errors == 0 or self.policy == "scripted"

    def teardown(self):
        with self.stack:
            for store in filter(None, [self.owner, self.reader]):
                store.close()
            assert self.name is None or files_of(self.name) == []

    def _new_model(self, shapes):
        """Make up rows for these shapes, and return them as tables."""
        self.shapes, self.model, tables = shapes, {}, {}
        for name, shape in shapes.items():
            ids, options = range(shape.rows), {"dtype": shape.dtype, "page_rows": shape.page_rows}
            if name == "keyed":
                order = self.rng.permutation(len(KEYS))[: self.rng.integers(shape.rows + 1)]
                ids = [KEYS[index] for index in order]
                options |= {"keys": spelling(self.rng, ids), "max_rows": shape.rows}
            rows = random_rows(self.rng, len(ids), shape)
            self.model[name] = dict(zip(ids, rows, strict=True))
            tables[name] = ts.Table(rows, **options)
        return tables

    def _own(self, build, source, **options):
        *faster, last = self.capacities
        tiers = [ts.Tier(f"tier{i}", size, emulated=i > 0) for i, size in enumerate(faster)]
        tiers.append(ts.Tier("last", last, **self.last_place))
        self.script = Scripted()
        policy = self.script if self.policy == "scripted" else self.policy
        self.owner = build(source, tiers, policy, interval_seconds=None, share=self.name, **options)
        self.reader = (self.reader or ts.Store.attach(self.name)) if self.name else self.owner
        wait_until(lambda: self.reader.stats().owner_pid)
        self._policy_was_started()

    def _policy_was_started(self):
        if self.policy == "scripted":
            self.placed = self.script.first_placement.copy()

    def _ask_for(self, tiers):
        pages = np.flatnonzero(tiers != self.placed)[::-1]
        self.script.answer = Moves(pages=pages, tiers=tiers[pages])
        if (self._used_bytes(tiers) <= self.script.layout.capacity_bytes).all():
            self.owner.rebalance()
            self.placed = tiers
        else:
            with pytest.raises(ts.TierStoreError, match="capacity"):
                self.owner.rebalance()

    def _used_bytes(self, tiers):
        return np.bincount(tiers, self.script.page_bytes, len(self.capacities))

    def _all_ids(self, name):
        """Return the ids that may be asked for, which for a keyed table include unknown keys."""
        return KEYS if name == "keyed" else list(self.model[name])

    def _some_ids(self):
        """Return a table, and ids that it has. They may repeat."""
        (name,) = self._choose(list(self.model), 1)
        return name, self._choose(list(self.model[name]), min(len(self.model[name]), 8))

    def _choose(self, values, count):
        return [values[self.rng.integers(len(values))] for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharing", "last_tier", "policy"),
    [
        ("private", "memory", "scripted"),
        ("private", "memory", "frequency"),
        ("private", "file", "cxl-aware"),
        ("shared", "memory", "lru"),
        ("shared", "file", "frequency"),
    ],
)
def test_a_store_follows_a_dictionary(sharing, last_tier, policy):
    examples = settings().max_examples // (1 if policy == "scripted" else 4)
    run_state_machine_as_test(
        lambda: StoreMachine(sharing == "shared", last_tier == "file", policy),
        settings=settings(max_examples=examples, stateful_step_count=25),
    )
