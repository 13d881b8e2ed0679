"""Sharded lookups against a single store, with the shards in this process. No Ray starts here."""

import contextlib
import functools
import itertools
import json
import os
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.ray.in_process import InProcess, open_sharded, outcome
from tests.reference import MODES, assert_close
from tierstore.ray import ShardedStore
from tierstore.traces import open_trace

QUIET = {"interval_seconds": None}
# rows, dtype, mode, padding
TABLES = {
    "sum": (60, "fp32", "sum", None),
    "mean": (41, "fp32", "mean", 3),
    "max": (23, "int8", "max", 0),
    "tiny": (2, "int4", "sum", None),
    "none": (0, "fp32", "sum", None),
}
DIMS = {"fp32": 8, "int8": 5, "int4": 3}
CUTS = [("table", 3), ("modulo", 1), ("modulo", 3), ("balanced", 3), ("balanced", 7)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def single(folder):
    rng = np.random.default_rng(0)
    tables = {
        name: ts.Table(
            rng.normal(size=(rows, DIMS[dtype])), dtype=dtype, mode=mode, padding_idx=pad
        )
        for name, (rows, dtype, mode, pad) in TABLES.items()
    }
    with ts.Store(tables, **QUIET) as store:
        store.save(folder / "model")
        with store.record(folder / "profile.parquet"):
            for name in ("sum", "mean", "max"):  # some rows get pinned, and the rest striped
                store.lookup(name, rng.zipf(1.5, (20, 3)) % 20)
        yield store


@pytest.fixture(scope="module")
def sharded(single, folder):
    @functools.cache
    def open_(partitioning, shards):
        profile = None if partitioning == "modulo" else folder / "profile.parquet"
        options = {"shards": shards, "partitioning": partitioning, "profile": profile}
        return stack.enter_context(open_sharded(folder / "model", **options, **QUIET))

    with contextlib.ExitStack() as stack:
        yield open_


@pytest.fixture
def model(single, folder):
    return folder / "model"


def draw_bags(data, names, samples):
    bags = [
        data.draw(st.lists(st.integers(0, TABLES[name][0] - 1), max_size=12))
        if TABLES[name][0]
        else []
        for name in names
        for _ in range(samples)
    ]
    return np.array([*itertools.chain(*bags)], np.int64), np.cumsum([0, *map(len, bags)])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODES, "weighted"])
@pytest.mark.parametrize("cut", CUTS, ids=str)
@given(data=st.data())
def test_every_partitioning_and_mode_equals_a_single_store(single, sharded, cut, mode, data):
    name = data.draw(st.sampled_from(list(TABLES)))
    ids, offsets = draw_bags(data, [name], data.draw(st.integers(0, 4)))
    options = {"mode": mode, "include_last_offset": True}
    if mode == "weighted":
        weights = np.random.default_rng(len(ids)).integers(-4, 5, len(ids)) / 2
        options |= {"mode": "sum", "per_sample_weights": weights}
    if len(ids) and data.draw(st.booleans()):
        options["padding_idx"] = int(ids[0])
    found = sharded(*cut).lookup(name, ids, offsets, **options)
    expected = single.lookup(name, ids, offsets, **options)
    assert_close(found, expected)
    assert mode != "max" or np.array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cut", CUTS, ids=str)
@given(data=st.data())
def test_a_batch_of_features_in_any_order_equals_a_single_store(single, sharded, cut, data):
    names = data.draw(st.lists(st.sampled_from(list(TABLES)), min_size=1, max_size=5))
    ids, offsets = draw_bags(data, names, data.draw(st.integers(0, 3)))
    found = sharded(*cut).lookup_batch(ids.astype(np.int32), offsets, tables=names)
    assert_close(found, single.lookup_batch(ids, offsets, tables=names))


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_the_shards_hold_every_row_once_and_bit_for_bit(single, sharded, cut):
    store = sharded(*cut)
    assert store.tables == single.tables
    assert store.stats().resident_bytes == single.stats().resident_bytes
    for name, info in store.tables.items():
        ids = np.arange(info.rows)[::-1].reshape(1, -1)
        assert store.gather(name, ids).tobytes() == single.gather(name, ids).tobytes()
    assert store.gather("sum", 5).shape == (8,)


@pytest.mark.parametrize("shards", [2, 5])
def test_a_max_over_nans_and_infinities_equals_a_single_stores(tmp_path, shards):
    rng = np.random.default_rng(0)
    weights = rng.choice([np.nan, np.inf, -np.inf, *range(-6, 6)], (30, 8))
    tables = {"max": ts.Table(weights, mode="max", padding_idx=4), "sum": np.ones((30, 8))}
    names, offsets = ["max", "sum", "max"], np.cumsum([0, *rng.integers(7, size=3 * 100)])
    ids = rng.integers(30, size=offsets[-1])
    with ts.Store(tables, **QUIET) as one:
        one.save(tmp_path / "model")
        expected = one.lookup_batch(ids, offsets, tables=names)
        with open_sharded(tmp_path / "model", shards=shards, **QUIET) as store:
            np.testing.assert_array_equal(store.lookup_batch(ids, offsets, tables=names), expected)
            assert store.stats().lookups == one.stats().lookups


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("absent", [0], [0]), {}),
        (("sum", [0, 60], [0]), {}),
        (("sum", [-1], [0]), {}),
        (("sum", [0.5], [0]), {}),
        (("sum", [], [0, 2, 0]), {}),
        (("sum", [1, 2], [1]), {}),
        (("sum", [1, 2], [0, 3]), {}),
        (("sum", [1, 2], [0, 1]), {"include_last_offset": True}),
        (("sum", [1, 2], [0]), {"include_last_offset": True}),
        (("sum", [1], [0]), {"mode": "median"}),
        (("mean", [1], [0]), {"per_sample_weights": [1.0]}),
        (("sum", [1], [0]), {"per_sample_weights": [1.0, 2.0]}),
        (("sum", [1], [0]), {"out": np.zeros((2, 8), np.float32)}),
    ],
)
def test_bad_input_gets_the_error_that_a_single_store_gives(single, sharded, arguments, options):
    expected = outcome(single.lookup, *arguments, **options)
    assert isinstance(expected, tuple)
    assert outcome(sharded("modulo", 3).lookup, *arguments, **options) == expected


@pytest.mark.parametrize("bad", [-1, 41, 1 << 62])
def test_an_id_out_of_range_is_named_with_its_table_and_place(sharded, bad):
    with pytest.raises(IndexError, match=f"'mean' has 41 rows.* position 2 is {bad}"):
        sharded("modulo", 3).lookup_batch([59, 3, bad, 2], [0, 1, 4], tables=["sum", "mean"])


def test_rows_are_gathered_into_their_own_float_type(tmp_path):
    rows, out = np.arange(32, dtype=np.float16).reshape(4, 8), np.zeros((1, 2, 8), np.float16)
    with ts.Store({"t": ts.Table(rows, dtype="fp16")}, **QUIET) as one:
        one.save(tmp_path / "model")
    with open_sharded(tmp_path / "model", shards=2, **QUIET) as store:
        assert store.gather("t", [[3, 0]], out=out) is out
    assert np.array_equal(out, rows[[[3, 0]]])


def test_out_is_written_only_by_a_call_that_succeeds(single, sharded):
    out = np.full((1, 8), 7, np.float32)
    with pytest.raises(IndexError):
        sharded("modulo", 3).lookup("sum", [[1, 99]], out=out)
    assert (out == 7).all()
    assert sharded("modulo", 3).lookup("sum", [[1, 2]], out=out) is out
    assert_close(out, single.lookup("sum", [[1, 2]]))


def test_stats_count_as_a_single_store_does_and_give_each_shards_load(model):
    options = QUIET | {"out_of_range": "skip"}
    with (
        open_sharded(model, shards=2, **options) as store,
        ts.Store.open(model, **options) as one,
    ):
        ids = [[2, 2, 4, 3, 99], [5, 3, 3, 3, -1]]  # 3 is padding
        assert_close(store.lookup("mean", ids), one.lookup("mean", ids))
        stats, expected = store.stats(), one.stats()
    assert (stats.lookups, stats.skipped_ids) == (expected.lookups, expected.skipped_ids) == (4, 2)
    assert stats.tables["mean"] == expected.tables["mean"]
    assert [(s.reads, s.bytes_sent, s.bytes_received) for s in stats.shards] == [
        (2, 36, 32),
        (1, 24, 32),
    ]
    assert set(json.loads(json.dumps(stats.to_dict()))) == {*expected.to_dict(), "shards"}


def test_each_shard_has_its_own_tiers_and_policy_and_starts_from_the_saved_heat(tmp_path):
    weights = np.random.default_rng(0).normal(size=(400, 64))
    hot, later = np.arange(300, 320), np.arange(100, 120)
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", emulated=True)]
    with ts.Store({"t": weights}, tiers, "frequency", sample_rate=1, **QUIET) as store:
        store.gather("t", np.tile(hot, 5))
        store.rebalance()
        store.save(tmp_path / "model")
    policy = ["static", "frequency"].__getitem__
    with open_sharded(tmp_path / "model", tiers, policy, shards=2, sample_rate=1, **QUIET) as store:
        assert np.flatnonzero(store.placement("t") == 0).tolist() == hot.tolist()
        store.gather("t", np.tile(later, 100))
        store.rebalance()
        assert np.flatnonzero(store.placement("t") == 0).tolist() == [*later[1::2], *hot[::2]]
        assert store.stats().tiers["cxl"].emulated


def test_whole_tables_can_be_served_in_place_from_the_save(single, model):
    tiers = [ts.Tier("dram", 0), ts.Tier("flash", in_place=True)]
    with open_sharded(model, tiers, shards=2, partitioning="table", **QUIET) as store:
        assert_close(store.lookup("sum", [[1, 59]]), single.lookup("sum", [[1, 59]]))
        assert store.stats().tiers["dram"].resident_bytes == 0


def test_a_shard_keeps_to_its_capacity(model, folder):
    options = {"profile": folder / "profile.parquet", "capacity": [200, None, "20%"]}
    with open_sharded(model, shards=3, **options, **QUIET) as store:
        held = [shard.store.resident_bytes for shard in store.stats().shards]
    assert 0 < held[0] <= 200 < held[2] <= 0.2 * sum(held)


def test_a_closed_store_refuses_calls_and_none_can_be_pickled(model):
    with open_sharded(model, shards=2, **QUIET) as store, pytest.raises(TypeError):
        pickle.dumps(store)
    store.close()
    for call in (store.stats, lambda: store.gather("sum", [])):
        with pytest.raises(ts.TierStoreError, match="closed"):
            call()


def test_a_forked_child_is_refused_and_cannot_end_the_shards(model):
    with open_sharded(model, shards=(shards := InProcess(2)), **QUIET) as store:
        expected = store.gather("sum", [1, 2])
        if (pid := os.fork()) == 0:
            try:
                refusal = outcome(store.gather, "sum", [1, 2])
                store.close()
                os._exit("forked child" not in refusal[1] or shards.closed)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert np.array_equal(store.gather("sum", [1, 2]), expected)


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it now fails


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, r"tierstore\[ray\]"),
        ({"shards": 0}, "shards must be at least 1"),
        ({"shards": 10**9}, "shards must be at most"),
        ({"partitioning": "hash"}, "partitioning must be one of"),
        ({"partitioning": "balanced"}, "needs profile="),
        ({"partitioning": "modulo", "profile": "p"}, "no use for a profile"),
        ({"profile": "absent.parquet"}, "absent.parquet"),
        ({"capacity": 100}, "do not fit"),
        ({"capacity": ["1GiB"]}, "1 sizes for 2 shards"),
        ({"tiers": [ts.Tier("a"), ts.Tier("b", in_place=True)]}, "needs partitioning='table'"),
        ({"policy": "psychic"}, "psychic"),
        ({"thread": 2}, "no option 'thread'"),
        ({"timeout_seconds": -1}, "timeout_seconds"),
        ({"address": 6379}, "address must be"),
        ({"actor_options": {"max_restarts": 3}}, "max_restarts"),
        ({"actor_options": 3}, "must be a mapping"),
    ],
)
def test_a_mistake_is_refused_before_ray_is_reached(model, no_ray, options, words):
    with pytest.raises(ts.TierStoreError, match=words):
        ShardedStore(model, **{"shards": 2} | options)


@pytest.mark.parametrize(
    ("column", "tables", "words"),
    [
        ("sum", None, "does not declare"),
        ("sum", {"sum": {"rows": 9}}, "declares 9"),
        ("x", None, "'x'"),
    ],
)
def test_a_profile_of_other_tables_is_refused(model, no_ray, tmp_path, column, tables, words):
    (tmp_path / "ids.csv").write_text(f"{column}\n1\n2\n")
    profile = open_trace(tmp_path / "ids.csv", columns=[column], tables=tables)
    with pytest.raises(ts.TierStoreError, match=words):
        ShardedStore(model, shards=2, profile=profile)
