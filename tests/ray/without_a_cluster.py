"""Started by test_ray_clusters.py."""

import json

import numpy as np
import pytest

import tierstore as ts
from tests.loopback import is_isolated
from tierstore._cli.app import run
from tierstore.ray import RayExecutor, ShardedStore, ShardUnavailableError
from tierstore.traces import generate, write_trace

assert is_isolated(), "Ray may start only where there is nothing but loopback"


def test_a_local_cluster_is_started_once_and_serves_plan_and_shards(tmp_path, capfd):
    import ray

    write_trace(generate("zipf", samples=600, rows=500, table_count=1), tmp_path / "t.parquet")
    plan = ["plan", str(tmp_path / "t.parquet"), "--policy", "static", "--batch", "100", "--json"]
    assert run(plan) == 0
    expected = json.loads(capfd.readouterr().out)
    assert not ray.is_initialized()
    assert run([*plan, "--ray"]) == 0
    assert json.loads(capfd.readouterr().out) == expected

    with ts.Store({"t": np.arange(32.0).reshape(4, 8)}) as single:
        single.save(tmp_path / "model")
    with ShardedStore(tmp_path / "model", shards=1) as store, RayExecutor() as executor:
        assert store.lookup("t", [[1, 2]])[0, 0] == 24
        assert len(ray.nodes()) == 1
        ray.shutdown()
        with pytest.raises(ShardUnavailableError, match="shut down"):
            store.lookup("t", [[1, 2]])
        with pytest.raises(ShardUnavailableError, match="shut down"):
            executor.submit(abs, -1).result()
    assert not ray.is_initialized()
