"""A keyed store against a dictionary, through changes, moves, saves and reloads."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tierstore as ts
from tests.keys.keyed import KEYS, pool_known, spelling
from tests.reference import MODES, assert_close
from tests.stores import make_store, rngs, two_tiers

pytestmark = pytest.mark.slow

DIM = 5
some_keys = st.lists(st.sampled_from(KEYS), max_size=12)
distinct_keys = st.lists(st.sampled_from(KEYS), max_size=12, unique=True)


class KeyedStore(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.store = tempfile.TemporaryDirectory(), None
        self.path = Path(self.folder.name) / "model"

    def new_rows(self, keys):
        return self.rng.standard_normal((len(keys), DIM), np.float32)

    def new_tables(self, keys, spare):
        rows = self.new_rows(keys)
        self.expected, self.max_rows = dict(zip(keys, rows, strict=True)), len(keys) + spare
        options = {"max_rows": self.max_rows, "page_rows": self.page_rows}
        table = ts.Table(rows, keys=spelling(self.rng, keys), **options)
        return {"numbered": np.ones((9, DIM)), "t": table}

    @initialize(keys=distinct_keys, spare=st.integers(0, 20), shift=st.integers(0, 3), rng=rngs)
    def build(self, keys, spare, shift, rng):
        self.rng, self.page_rows = rng, 1 << shift
        self.store = make_store(self.new_tables(keys, spare), policy="frequency")

    @rule(keys=some_keys)
    def upsert(self, keys):
        rows = self.new_rows(keys)
        if len(self.expected.keys() | keys) > self.max_rows:
            with pytest.raises(ts.TierStoreError, match="max_rows"):
                self.store.upsert("t", spelling(self.rng, keys), rows)
        else:
            self.store.upsert("t", spelling(self.rng, keys), rows)
            self.expected.update(zip(keys, rows, strict=True))

    @rule(keys=some_keys)
    def update(self, keys):
        keys = [key for key in keys if key in self.expected]
        rows = self.new_rows(keys)
        self.store.update("t", spelling(self.rng, keys), rows)
        self.expected.update(zip(keys, rows, strict=True))

    @rule(keys=some_keys)
    def delete(self, keys):
        self.store.delete("t", spelling(self.rng, keys))
        for key in keys:
            self.expected.pop(key, None)

    @rule(bags=st.lists(some_keys, min_size=1, max_size=4), mode=st.sampled_from(MODES))
    def look_up(self, bags, mode):
        keys, starts = sum(bags, []), np.cumsum([0, *map(len, bags)])[:-1]  # noqa: RUF017
        before = self.store.stats().skipped_ids
        pooled = self.store.lookup("t", spelling(self.rng, keys), starts, mode=mode)
        assert_close(pooled, pool_known(self.expected, DIM, keys, starts, mode=mode))
        unknown = sum(key not in self.expected for key in keys)
        assert self.store.stats().skipped_ids == before + unknown

    @rule(hot=some_keys)
    def rebalance(self, hot):
        self.store.gather("t", hot * 20)
        self.store.rebalance()

    @rule()
    def save_and_open(self):
        self.store.save(self.path)
        self.store.close()
        self.store = ts.Store.open(self.path, two_tiers(), "frequency", interval_seconds=None)

    @rule()
    def save_and_reload(self):
        self.store.save(self.path)
        self.store.delete("t", KEYS[::2])
        self.store.reload(self.path)

    @rule(keys=distinct_keys, spare=st.integers(0, 20))
    def reload_other_keys(self, keys, spare):
        self.store.reload(self.new_tables(keys, spare))

    @invariant()
    def holds_what_the_dictionary_does(self):
        expected = [self.expected.get(key, np.zeros(DIM)) for key in KEYS]
        np.testing.assert_array_equal(self.store.gather("t", KEYS), expected)
        assert (self.store.gather("numbered", range(9)) == 1).all()
        assert self.store.stats().policy_errors == 0

    def teardown(self):
        if self.store is not None:
            self.store.close()
        self.folder.cleanup()


TestKeyedStore = KeyedStore.TestCase
TestKeyedStore.settings = settings(
    max_examples=settings().max_examples // 4, stateful_step_count=15
)
