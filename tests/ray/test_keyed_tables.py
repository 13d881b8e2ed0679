"""Keyed tables on shards in this process, against a single store."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.keys.indexes import random_keys
from tests.keys.keyed import KEYS, spelling
from tests.ray.in_process import InProcess, open_sharded, outcome, timeout_of
from tests.reference import MODES, assert_close
from tierstore.ray import ShardUnavailableError
from tierstore.ray._cluster import NoAnswer

QUIET, DIM = {"interval_seconds": None}, 8
NAMES = "skip", "raise", "row", "empty", "full of nothing"
some_keys = st.lists(st.sampled_from(KEYS), max_size=10)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rows, folder = np.random.default_rng(0).normal(size=(20, DIM)), tmp_path_factory.mktemp("keyed")
    keyed = {"keys": KEYS[:20], "max_rows": 22}
    tables = {
        "skip": ts.Table(rows, **keyed),
        "numbered": rows,
        "raise": ts.Table(rows, missing="raise", page_rows=4, **keyed),
        "row": ts.Table(rows, missing=np.full(DIM, -2.0), mode="mean", **keyed),
        "empty": ts.Table(rows[:0], keys=[], max_rows=9),
        "full of nothing": ts.Table(rows[:0], keys=[]),
    }
    with ts.Store(tables, **QUIET) as store:
        for name in ("skip", "raise", "row"):
            store.delete(name, KEYS[2:5])  # so the save has gaps
        store.save(folder / "model")
        with store.record(folder / "profile.parquet"):
            store.lookup_batch([KEYS[9], 77, 3], [0, 2, 3], tables=["skip", "numbered"])
    return folder / "model"


@contextlib.contextmanager
def both(model, *arguments, shards=3, **options):
    with (
        open_sharded(model, *arguments, shards=shards, **options | QUIET) as sharded,
        ts.Store.open(model, **QUIET) as single,
    ):
        yield sharded, single


def assert_same(sharded, single, method, *arguments, **options):
    found, expected = (
        outcome(getattr(s, method), *arguments, **options) for s in (sharded, single)
    )
    if isinstance(expected, np.ndarray):
        assert_close(found, expected)
    else:
        assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("partitioning", ["table", "balanced"])
def test_lookups_changes_and_errors_are_a_single_stores_though_shards_die(model, partitioning):
    profile = model.with_name("profile.parquet")
    rng = np.random.default_rng(0)

    @given(
        name=st.sampled_from(NAMES),
        added=some_keys,
        deleted=some_keys,
        bags=st.lists(some_keys, min_size=1, max_size=3),
        mode=st.sampled_from(MODES),
        victim=st.integers(0, 20),
    )
    def step(name, added, deleted, bags, mode, victim):
        rows = rng.normal(size=(len(added), DIM)) - 2  # below zero, which an empty maximum is
        assert_same(*stores, "upsert", name, spelling(rng, added), rows)
        assert_same(*stores, "delete", name, spelling(rng, deleted[:4]))
        if victim < 3:
            shards.kill(victim)
        keys, offsets = [key for bag in bags for key in bag], np.cumsum([0, *map(len, bags)])
        assert_same(*stores, "lookup", name, spelling(rng, keys), offsets[:-1], mode=mode)
        batch = [*range(len(bags)), *keys], np.r_[: len(bags), len(bags) + offsets]
        assert_same(*stores, "lookup_batch", *batch, tables=["numbered", name])
        assert_same(*stores, "gather", name, KEYS)
        counts = [store.stats().tables[name] for store in stores]
        assert len({(table.keys, table.lookups, table.skipped_ids) for table in counts}) == 1

    with both(
        model, shards=(shards := InProcess(3)), partitioning=partitioning, profile=profile
    ) as stores:
        assert stores[0].tables == stores[1].tables
        step()


@pytest.mark.parametrize("second", ["skip", "raise"])
def test_unknown_keys_are_found_in_each_feature_of_a_table(model, second):
    keys = [KEYS[5], 77, 77, KEYS[6], KEYS[7], KEYS[8], 78, 77]
    with both(model) as stores:
        tables = ["skip", second, second]
        assert_same(*stores, "lookup_batch", keys, [0, 4, 5, 8], tables=tables)
        assert stores[0].stats().skipped_ids == (4 if second == "skip" else 0)


def test_a_maximum_over_nans_passes_over_unknown_keys(model):
    with both(model) as stores:
        for store in stores:
            store.upsert("skip", KEYS[5:8], np.where(np.eye(3, DIM), np.nan, -1.0))
        bags = [[77, *KEYS[5:9]], [KEYS[8], 78, *KEYS[5:8]], [77, 78, 79, 80, 81]]
        np.testing.assert_array_equal(*(store.lookup("skip", bags, mode="max") for store in stores))


@pytest.mark.parametrize(
    "call",
    [
        ("upsert", "skip", [1, 2], np.ones((3, DIM))),
        ("upsert", "skip", [0.5], np.ones((1, DIM))),
        ("upsert", "skip", range(100, 106), np.ones((6, DIM))),
        ("delete", "absent", [1]),
        ("gather", "numbered", [1, 2**64 - 2]),
    ],
)
def test_a_bad_call_gets_a_single_stores_error_and_changes_no_shard(model, call):
    with both(model, shards=(shards := InProcess(3))) as (sharded, single):
        assert isinstance(outcome(getattr(single, call[0]), *call[1:]), tuple)
        assert_same(sharded, single, *call)
        assert "change" not in {method for _, method in shards.sent}


def test_a_numbered_table_takes_no_upsert(model):
    with both(model) as (sharded, _), pytest.raises(ts.TierStoreError, match="needs a keyed table"):
        sharded.upsert("numbered", [1], np.ones((1, DIM)))


def test_whole_keyed_tables_are_served_in_place(model):
    tiers = [ts.Tier("dram", 0), ts.Tier("flash", in_place=True)]
    with both(model, tiers, partitioning="table") as (sharded, single):
        with pytest.raises(ts.TierStoreError, match="in-place"):
            sharded.upsert("skip", [1], np.ones((1, DIM)))
        for name in NAMES:
            assert_same(sharded, single, "gather", name, KEYS)


@pytest.mark.parametrize("keys", [np.arange(9000) * 6, np.arange(9000) << 48], ids=["low", "high"])
def test_keys_with_a_pattern_spread_evenly_and_fill_the_table(tmp_path, keys):
    rows = np.random.default_rng(0).random((9000, 40), np.float32)
    with ts.Store({"t": ts.Table(rows[:8000], keys=keys[:8000], max_rows=9000)}, **QUIET) as store:
        store.save(tmp_path / "model")
    with open_sharded(tmp_path / "model", shards=3, **QUIET) as store:
        store.upsert("t", keys[8000:], rows[8000:])
        assert np.array_equal(store.gather("t", keys), rows)
        held = [shard.store.tables["t"].keys for shard in store.stats().shards]
        assert held == pytest.approx([3000] * 3, rel=0.06)
    with pytest.raises(ts.TierStoreError, match="do not fit"):
        open_sharded(tmp_path / "model", shards=3, capacity="33%")


def test_saved_heat_follows_each_key_to_its_shard(tmp_path):
    keys, tiers = random_keys(400), [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    table, options = ts.Table(np.ones((400, DIM)), keys=keys), QUIET | {"sample_rate": 1}
    with ts.Store({"t": table}, tiers, "frequency", **options) as store:
        store.gather("t", np.tile(keys[300:320], 5))
        store.rebalance()
        store.save(tmp_path / "model")
    with open_sharded(tmp_path / "model", tiers, "frequency", shards=2, **options) as store:
        store.gather("t", keys[300:320])
        assert store.stats().tiers["dram"].lookups == 20


@pytest.mark.parametrize("has_run", [True, False])
def test_a_change_is_sent_again_only_to_a_shard_that_says_it_lacks_it(model, has_run):
    with both(model, shards=(shards := InProcess(1))) as (store, _):
        late = []

        def lose_the_first(shard, method, run):
            if method != "change" or late:
                return run()
            late.append(run)
            return (has_run and run(), NoAnswer(None))[1]

        shards.intercept = lose_the_first
        store.upsert("skip", [77], np.ones((1, DIM)))
        assert shards.sent.count((0, "change")) == (1 if has_run else 2)
        assert store.stats().tables["skip"].rows_updated == 1
        store.delete("skip", [77])
        late[0]()  # held up on its way until now
        assert not store.gather("skip", [77]).any()


def test_a_change_that_timed_out_is_made_before_the_next_answer_and_a_reload_drops_it(model):
    with both(model, shards=(shards := InProcess(3))) as (store, _):
        shards.intercept = lambda *_: NoAnswer(None)
        with timeout_of(0.01), pytest.raises(ShardUnavailableError, match="The change is kept"):
            store.delete("skip", KEYS)
        shards.intercept = lambda _, __, run: run()
        assert not store.gather("skip", KEYS).any()
        store.reload(model)
        shards.kill(0)
        assert store.stats().tables["skip"].keys == 17
