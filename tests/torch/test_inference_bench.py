import json
from functools import partial

import pytest

from tests.support import need

torch, bench = need("torch"), need("benches.inference")
pytestmark = pytest.mark.slow


def test_every_contender_is_measured_at_every_batch(tmp_path, monkeypatch, request):
    for name, value in {"TABLES": 2, "BOTTOM": [13, 8], "TOP": [8, 1]}.items():
        monkeypatch.setattr(bench, name, value)
    # The benchmark sets both for its whole process.
    monkeypatch.delattr("os.sched_setaffinity", raising=False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    # Turns have the fewest batches from 640 samples up.
    sizes = ["--rows", "100", "--bag", "2", "--batches", "640", "650", "--rounds", "1"]
    bench.main([*sizes, "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    assert [result["batch"] for result in results["whole"]] == [640] * 7 + [650] * 7
    assert [result["contender"] for result in results["balanced"]] == ["in turn", "pipeline"]
    assert all(0 < result["median_ms"] <= result["p99_ms"] for result in results["whole"])
    assert all(0 < result["lookup_share"] <= 1 for result in results["whole"])
