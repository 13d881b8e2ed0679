"""Shards that load, die and reload, in this process."""

import collections
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.ray.in_process import InProcess, open_sharded, timeout_of
from tierstore._store.saving import SavedStore
from tierstore.ray import ShardUnavailableError
from tierstore.ray._cluster import NoAnswer

QUIET = {"interval_seconds": None}
ROWS = 100_000


def save(path, **tables):
    with ts.Store(tables, **QUIET) as store:
        store.save(path)
    return path


def damage(path, value):
    path.write_bytes(path.read_bytes().replace(np.float32([value] * 8).tobytes(), bytes(32), 1))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A save of several windows, its rows, and a profile that pins rows all over it."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    weights = rng.random((ROWS, 40), np.float32)
    with ts.Store({"t": weights}, **QUIET) as store:
        store.save(folder / "model")
        with store.record(folder / "profile.parquet"):
            store.lookup("t", rng.integers(ROWS, size=(500, 4)))
    return folder / "model", weights, folder / "profile.parquet"


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a save, by the open file that it went through."""
    sizes, read = collections.defaultdict(list), SavedStore._read

    def spy(saved, offset, size_bytes):
        sizes[saved].append(size_bytes)
        return read(saved, offset, size_bytes)

    monkeypatch.setattr(SavedStore, "_read", spy)
    return sizes


@pytest.mark.parametrize("is_balanced", [False, True])
def test_each_shard_reads_only_its_share_of_the_save(large, reads, is_balanced):
    path, weights, profile = large
    options = {"profile": profile if is_balanced else None, **QUIET}
    with open_sharded(path, shards=4, **options) as store:
        assert np.array_equal(store.gather("t", np.arange(ROWS)), weights)
    totals = [sum(sizes) / os.path.getsize(path) for sizes in reads.values()]
    assert max(totals) < 0.3
    assert sum(totals) < 1.2


def test_a_restarted_shard_streams_its_rows_alone(large, reads):
    path, weights, _ = large
    with open_sharded(path, shards=(shards := InProcess(3)), **QUIET) as store:
        shards.kill(1)
        reads.clear()
        assert np.array_equal(store.gather("t", np.arange(ROWS)), weights)
        assert [shard.restarts for shard in store.stats().shards] == [0, 1, 0]
    (sizes,) = reads.values()
    assert max(sizes) < 5 << 20


@pytest.mark.slow
@pytest.mark.parametrize("step", ["load", "state", "scatter", "accept", "end_scatter"])
def test_a_shard_may_die_at_any_step_of_a_load(large, step):
    path, weights, _ = large

    shards = InProcess(3)
    shards.intercept = lambda shard, method, run: (
        shards.kill(1) if (shard, method, shards.restarts[1]) == (1, step, 0) else run()
    )
    with open_sharded(path, shards=shards, **QUIET) as store:
        assert shards.restarts == [0, 1, 0]
        assert np.array_equal(store.gather("t", np.arange(ROWS)), weights)


def test_a_shard_of_whole_tables_reads_no_other_table(tmp_path):
    path = save(tmp_path / "model", a=np.full((4, 8), 1.5), b=np.full((4, 8), 2.5))
    with open_sharded(
        path, shards=(shards := InProcess(2)), partitioning="table", **QUIET
    ) as store:
        damage(path, 2.5)
        shards.kill(0), shards.kill(1)
        assert store.gather("a", 0)[0] == 1.5
        with pytest.raises(ts.TierStoreError, match="corrupted"):
            store.gather("b", 0)


def test_a_restarted_shard_refuses_another_save_at_the_same_path_until_a_reload(tmp_path):
    path = save(tmp_path / "model", t=np.ones((4, 8)))
    with open_sharded(path, shards=(shards := InProcess(2)), **QUIET) as store:
        save(path, t=np.full((4, 8), 2))
        shards.kill(1)
        with pytest.raises(ts.TierStoreError, match="no longer the save that was opened"):
            store.lookup("t", [[0, 1]])
        store.reload(path)
        assert store.lookup("t", [[0, 1]])[0, 0] == 4


def test_a_call_gives_up_on_a_shard_that_is_silent_or_keeps_dying(tmp_path):
    path = save(tmp_path / "model", t=np.ones((4, 8)))
    with open_sharded(path, shards=(shards := InProcess(2)), **QUIET) as store:
        shards.intercept = lambda n, method, run: shards.kill(n) if method == "answer" else run()
        with pytest.raises(ShardUnavailableError, match="shard 1 failed 5 times"):
            store.gather("t", 1)
        shards.intercept = lambda *_: NoAnswer(None)
        with timeout_of(0.05), pytest.raises(ShardUnavailableError, match=r"1 gave no .* 0\.05 s"):
            store.gather("t", 1)


@pytest.mark.slow
@pytest.mark.parametrize("atomic", [True, False])
def test_each_call_during_reloads_sees_one_model(tmp_path, atomic):
    paths = [save(tmp_path / str(v), t=np.full((6 * v, 8), v)) for v in (1, 2)]
    stop, seen = threading.Event(), set()

    def serve():
        while not stop.is_set():
            seen.add(store.lookup("t", [range(6)])[0, 0])

    with (
        open_sharded(paths[0], shards=(shards := InProcess(3)), **QUIET) as store,
        ThreadPoolExecutor(2) as pool,
    ):
        store.lookup("t", [[0]])
        callers = [pool.submit(serve) for _ in range(2)]
        try:
            for version in (2, 1, 2):
                store.reload(paths[version - 1], atomic=atomic)
                assert store.tables["t"].rows == 6 * version
                seen.add(store.lookup("t", [range(6)])[0, 0])
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert seen == {6, 12}
        assert shards.generations_held() == [1, 1, 1]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_failed_reload_changes_nothing(tmp_path, atomic):
    path = save(tmp_path / "model", t=np.ones((4, 8)))
    with open_sharded(path, shards=(shards := InProcess(2)), **QUIET) as store:
        damage(save(path, t=np.full((9, 8), 2.5)), 2.5)
        for source, words in [(path, "corrupted"), (tmp_path / "x", "x"), ({}, "only from a save")]:
            with pytest.raises(ts.TierStoreError, match=words):
                store.reload(source, atomic=atomic)
            assert store.lookup("t", [[0, 1]])[0, 0] == 2
        assert shards.generations_held() == [1, 1]


def test_tables_may_shrink_come_and_go_under_a_profile_of_the_first_save(large, tmp_path):
    path, weights, profile = large
    with open_sharded(path, shards=2, profile=profile, **QUIET) as store:
        store.gather("t", [1, 2, 3])
        store.reload(save(tmp_path / "next", new=np.ones((3, 8)), t=weights[:900]))
        assert np.array_equal(store.gather("t", range(900)), weights[:900])
        assert {n: t.lookups for n, t in store.stats().tables.items()} == {"new": 0, "t": 903}
        store.reload(save(tmp_path / "last", new=np.ones((3, 8))))
        assert list(store.tables) == ["new"]


def test_a_reloaded_shard_starts_with_the_heat_that_it_had_learnt(tmp_path):
    path, hot = save(tmp_path / "model", t=np.ones((400, 64))), np.arange(300, 320)
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", emulated=True)]
    with open_sharded(path, tiers, "frequency", shards=2, sample_rate=1, **QUIET) as store:
        store.gather("t", np.tile(hot, 5))
        store.rebalance()
        store.reload(path)
        assert np.flatnonzero(store.placement("t") == 0).tolist() == hot.tolist()
        assert store.stats().generation == 1
