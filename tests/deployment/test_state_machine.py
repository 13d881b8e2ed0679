"""A shared store and an attached reader, held to a dictionary through any series of changes."""

import contextlib
import tempfile
from pathlib import Path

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
from tests.processes import wait_until
from tests.stores import files_of, make_store, rngs, two_tiers, unused_name

DIM, MAX_KEYS = 4, 24
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 32)
# For each table, its rows and its page_rows.
shapes = st.dictionaries(
    st.sampled_from(["a", "b", "keyed"]),
    st.tuples(st.integers(1, MAX_KEYS), st.sampled_from([1, 4])),
    min_size=1,
)
has_owner = precondition(lambda self: self.owner is not None)


def random_rows(rng, ids):
    return dict(zip(ids.tolist(), rng.random((len(ids), DIM), np.float32), strict=True))


def random_model(rng, shapes):
    return {
        name: random_rows(rng, rng.permutation(KEYS)[:rows] if name == "keyed" else np.arange(rows))
        for name, (rows, _) in shapes.items()
    }


def tables_of(model, shapes):
    def table(name, rows):
        keys = {"keys": list(rows), "max_rows": MAX_KEYS} if name == "keyed" else {}
        return ts.Table(np.array(list(rows.values())), page_rows=shapes[name][1], **keys)

    return {name: table(name, rows) for name, rows in model.items()}


class SharedStore(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.owner, self.reader = contextlib.ExitStack(), None, None
        self.name = self.stack.enter_context(unused_name())
        self.save = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "save")

    @initialize(rng=rngs, shapes=shapes)
    def start(self, rng, shapes):
        self.own(rng, shapes)

    @precondition(lambda self: self.owner is None)
    @rule(rng=rngs, shapes=shapes)
    def own(self, rng, shapes):
        self.model, self.shapes = random_model(rng, shapes), shapes
        tables = tables_of(self.model, shapes)
        self.owner = make_store(tables, two_tiers("50%"), "lru", share=self.name)
        self.reader = self.reader or ts.Store.attach(self.name)
        wait_until(lambda: self.reader.stats().owner_pid)

    @has_owner
    @rule()
    def end_the_owner(self):
        self.owner.close()
        self.owner = None

    @has_owner
    @rule()
    def attach_anew(self):
        self.reader.close()
        self.reader = ts.Store.attach(self.name)

    @has_owner
    @rule(rng=rngs)
    def migrate(self, rng):
        name, ids = self._some_ids(rng)
        self.reader.gather(name, np.tile(ids, 20))
        self.owner.rebalance()

    @has_owner
    @rule(rng=rngs)
    def update(self, rng):
        name, ids = self._some_ids(rng)
        rows = random_rows(rng, ids)
        self.owner.update(name, ids, np.reshape(list(rows.values()), (-1, DIM)))
        self.model[name] |= rows

    @precondition(lambda self: self.owner is not None and "keyed" in self.model)
    @rule(rng=rngs, deleted=st.integers(0, 16), added=st.integers(1, 16))
    def delete_and_upsert(self, rng, deleted, added):
        self.owner.delete("keyed", keys := rng.permutation(KEYS)[:deleted])
        kept = {key: row for key, row in self.model["keyed"].items() if key not in keys}
        rows = random_rows(rng, rng.permutation(KEYS)[:added])
        fits = len(kept | rows) <= MAX_KEYS
        with contextlib.nullcontext() if fits else pytest.raises(ts.TierStoreError):
            self.owner.upsert("keyed", list(rows), list(rows.values()))
        self.model["keyed"] = kept | rows if fits else kept

    @has_owner
    @rule(capacity=st.integers(0, 1000))
    def resize(self, capacity):
        self.owner.resize("dram", capacity)
        assert self.reader.stats().tiers["dram"].resident_bytes <= capacity

    @has_owner
    @rule(rng=rngs, shapes=st.none() | shapes, from_a_save=st.booleans())
    def reload(self, rng, shapes, from_a_save):
        """Streamed if no shapes are given."""
        self.shapes = shapes or self.shapes
        self.model = random_model(rng, self.shapes)
        source = tables_of(self.model, self.shapes)
        if from_a_save:
            with make_store(source) as store:
                store.save(source := self.save)
        self.owner.reload(source, atomic=shapes is not None)

    @has_owner
    @rule(atomic=st.booleans())
    def fail_to_reload(self, atomic):
        self.owner.save(self.save)
        self.save.write_bytes(self.save.read_bytes()[:-1])
        with pytest.raises(ts.TierStoreError):
            self.owner.reload(self.save, atomic=atomic)

    @invariant()
    def both_hold_the_dictionary(self):
        for store in filter(None, [self.reader, self.owner]):
            assert list(store.tables) == list(self.model)
            for name, rows in self.model.items():
                ids = KEYS.tolist() if name == "keyed" else list(rows)
                expected = [rows.get(id_, np.zeros(DIM)) for id_ in ids]
                np.testing.assert_array_equal(store.gather(name, ids), expected)
                np.testing.assert_array_equal(store.placement(name), self.reader.placement(name))
        assert (self.reader.stats().owner_pid is None) == (self.owner is None)

    def teardown(self):
        with self.stack:
            for store in filter(None, [self.owner, self.reader]):
                store.close()
            assert files_of(self.name) == []

    def _some_ids(self, rng):
        name = rng.choice(list(self.model)).item()
        return name, rng.permutation(np.array(list(self.model[name]), np.int64))[:5]


@pytest.mark.slow
def test_the_owner_and_a_reader_follow_a_dictionary():
    examples = settings().max_examples // 4
    run_state_machine_as_test(
        SharedStore, settings=settings(max_examples=examples, stateful_step_count=20)
    )
