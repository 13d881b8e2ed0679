"""Started by test_ray_clusters.py. The tests share a cluster, and the last removes a node."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.loopback import is_isolated, two_nodes
from tests.ray.in_process import timeout_of
from tests.reference import assert_close
from tierstore.ray import RayExecutor, ShardedStore, ShardUnavailableError
from tierstore.traces import generate

assert is_isolated(), "Ray may start only where there is nothing but loopback"

ROWS, SAMPLES, BAG_IDS = 5000, 16, 10
TIERS = [ts.Tier("dram", "20%"), ts.Tier("cxl", emulated=True)]


def make_batch(rng):
    return rng.zipf(1.2, 3 * SAMPLES * BAG_IDS) % ROWS, np.arange(3 * SAMPLES + 1) * BAG_IDS


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def single(folder):
    rng = np.random.default_rng(0)
    tables = {m: ts.Table(rng.normal(size=(ROWS, 8)), mode=m) for m in ("sum", "mean", "max")}
    with ts.Store(tables) as store:
        store.save(folder / "model")
        with store.record(folder / "profile.parquet"):
            for _ in range(20):
                store.lookup_batch(*make_batch(rng))
        yield store


@pytest.fixture(scope="module")
def store(cluster, single, folder):
    options = {"profile": folder / "profile.parquet", "interval_seconds": 0.1}
    options["timeout_seconds"] = 400  # on a busy machine, an actor takes minutes to start
    with ShardedStore(folder / "model", TIERS, shards=2, address=cluster.address, **options) as s:
        yield s


@contextlib.contextmanager
def under_load(store, single):
    """Look up from two threads, check every result, and yield a wait for 20 more of them."""
    stop, done = threading.Event(), []

    def serve(seed):
        rng = np.random.default_rng(seed)
        while not stop.is_set():
            batch = make_batch(rng)
            assert_close(store.lookup_batch(*batch), single.lookup_batch(*batch))
            done.append(seed)

    def keep_serving():
        goal = len(done) + 20
        wait_for(lambda: len(done) >= goal or any(caller.done() for caller in callers))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(serve, seed) for seed in (1, 2)]
        try:
            keep_serving()
            yield keep_serving
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def node_of_each_actor():
    import ray

    actors = ray._private.state.actors().values()
    return {a["Pid"]: a["Address"]["NodeID"] for a in actors if a["State"] == "ALIVE"}


def restarts(store):
    return [shard.restarts for shard in store.stats().shards]


def test_shards_spread_over_both_nodes_and_each_holds_and_tiers_its_own_rows(store, single):
    with under_load(store, single):
        store.rebalance()
    stats = store.stats()
    assert len({node_of_each_actor()[shard.pid] for shard in stats.shards}) == 2
    assert stats.resident_bytes == single.stats().resident_bytes
    for shard in stats.shards:
        assert shard.store.resident_bytes == pytest.approx(stats.resident_bytes / 2, rel=0.05)
        assert shard.store.pages_moved > 0
        assert shard.reads == shard.store.lookups > 0
    ids = np.arange(ROWS)  # large enough to travel through the object store
    assert np.array_equal(
        store.gather("max", np.tile(ids, 8)), single.gather("max", np.tile(ids, 8))
    )


def test_an_actor_killed_under_load_is_reloaded_and_no_result_is_wrong(store, single):
    victim, lookups = store.stats().shards[0].pid, store.stats().lookups
    with under_load(store, single) as keep_serving:
        os.kill(victim, signal.SIGKILL)
        keep_serving()
    assert restarts(store) == [1, 0]
    assert store.stats().shards[0].pid != victim
    assert len(set(node_of_each_actor().values())) == 2
    assert store.stats().lookups > lookups


def test_a_call_raises_while_a_shard_is_silent_and_leaves_out_alone(store, single):
    batch, pid = make_batch(np.random.default_rng(0)), store.stats().shards[1].pid
    out = np.full((SAMPLES, 24), 7, np.float32)
    os.kill(pid, signal.SIGSTOP)
    try:
        with (
            timeout_of(2),
            pytest.raises(ShardUnavailableError, match="shard 1 gave no answer within 2 s"),
        ):
            store.lookup_batch(*batch, out=out)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (out == 7).all()
    assert_close(store.lookup_batch(*batch, out=out), single.lookup_batch(*batch))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tiers": [ts.Tier("dram", "1%")]}, MemoryError, "raised in shard 0"),
        ({"actor_options": {"num_cpus": 99}, "timeout_seconds": 0.5}, ConnectionError, "waiting"),
        ({"actor_options": {"colour": "red"}}, ValueError, "colour"),
    ],
)
def test_a_store_that_cannot_open_says_why_and_leaves_no_actor(
    store, folder, options, error, words
):
    with pytest.raises(error, match=words) as raised:
        ShardedStore(folder / "model", shards=1, **options)
    assert isinstance(raised.value, ts.TierStoreError)
    wait_for(lambda: len(node_of_each_actor()) == 2)


def bytes_read(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def test_a_reload_under_load_has_each_actor_read_only_its_share(store, single, folder):
    wide = np.random.default_rng(0).random((200_000, 40), np.float32)
    with ts.Store({"wide": wide}) as other:
        other.save(folder / "wide")
    with under_load(store, single):
        store.reload(folder / "model")
    before = {shard.pid: bytes_read(shard.pid) for shard in store.stats().shards}
    store.reload(folder / "wide")
    assert all(bytes_read(pid) - then < 0.65 * wide.nbytes for pid, then in before.items())
    assert np.array_equal(store.gather("wide", np.arange(0, 200_000, 7)), wide[::7])
    store.reload(folder / "model", atomic=False)


def test_changes_to_keys_are_made_once_and_outlive_an_actor(store, folder):
    keys, rows = [2**64 - 1 - key for key in range(40)], np.arange(320.0).reshape(40, 8)
    with ts.Store({"t": ts.Table(rows[:20], keys=keys[:20], max_rows=40)}) as other:
        other.save(folder / "keyed")
    store.reload(folder / "keyed")
    store.upsert("t", keys[20:], rows[20:])
    pids = [shard.pid for shard in store.stats().shards]
    os.kill(pids[1], signal.SIGSTOP)
    try:
        with timeout_of(1), pytest.raises(ShardUnavailableError, match="The change is kept"):
            store.delete("t", keys[:10])
    finally:
        os.kill(pids[1], signal.SIGCONT)
    os.kill(pids[0], signal.SIGKILL)
    assert np.array_equal(store.gather("t", keys), np.r_[0 * rows[:10], rows[10:]])
    assert store.stats().tables["t"].rows_updated == 20
    store.reload(folder / "model")


def test_the_executor_runs_elsewhere_and_passes_on_results_and_errors(cluster):
    with RayExecutor(address=cluster.address) as executor:
        assert executor.submit(os.getpid).result() != os.getpid()
        assert list(executor.map(pow, [2, 3], [5, 2])) == [32, 9]
        error = executor.submit(int, "x", base=3).exception()
        assert (type(error), "base 3" in str(error)) == (ValueError, True)
    with pytest.raises(RuntimeError):
        executor.submit(os.getpid)


def test_plan_finds_the_same_on_the_cluster_as_here(cluster):
    trace = generate("zipf", samples=1000, rows=500, table_count=2)
    options = {"policies": ["static", "frequency"], "page_rows": 1, "batch": 100}
    with RayExecutor(address=cluster.address) as executor:
        spread = ts.plan(trace, executor=executor, **options)
    assert len(spread.trials) > 2
    assert spread.to_dict() == ts.plan(trace, **options).to_dict()


def test_the_shards_of_a_lost_node_move_to_the_other(cluster, store, single):
    (node,) = cluster.worker_nodes
    nodes = node_of_each_actor()
    lost = [nodes[shard.pid] == node.node_id for shard in store.stats().shards]
    before = restarts(store)
    assert any(lost)
    with under_load(store, single) as keep_serving:
        cluster.remove_node(node, allow_graceful=False)
        wait_for(lambda: restarts(store) != before)
        keep_serving()
    assert [now > then for now, then in zip(restarts(store), before, strict=True)] == lost
    store.close()
    wait_for(lambda: not node_of_each_actor())
