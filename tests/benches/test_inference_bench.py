import json
import sys

import pytest

from tests.processes import run
from tests.support import need

need("torch")
pytestmark = pytest.mark.slow


def test_every_contender_is_measured_at_every_batch(tmp_path):
    # Turns have the fewest batches from 640 samples up.
    sizes = "--rows", 100, "--bag", 2, "--batches", 640, 650, "--rounds", 1
    run(sys.executable, "-m", "benches.inference", *sizes, "--json", tmp_path / "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert [result["batch"] for result in results["whole"]] == [640] * 7 + [650] * 7
    assert [result["contender"] for result in results["balanced"]] == ["in turn", "pipeline"]
    assert all(0 < result["median_ms"] <= result["p99_ms"] for result in results["whole"])
    assert all(0 < result["lookup_share"] <= 1 for result in results["whole"])
