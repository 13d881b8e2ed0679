"""The bound on resident memory, at 1 GB. The benchmark checks it at any size."""

import os
import re
import sys

import pytest

from tests.processes import run
from tests.support import missing

# Worked out here, so that the benchmark cannot move the bound that it is held to.
PAGES = sum(-(-(10**9 // 3 // size) // rows) for size, rows in [(256, 1), (96, 4), (512, 8)])
STAGES = [
    "load from mapped .npy files",
    "then save",
    "open the save",
    "then move the heat 6 times",
    "then save again",
]


@pytest.mark.slow
def test_loading_saving_and_moving_heat_stay_within_the_bound(tmp_path):
    if not os.path.exists("/proc/self/status"):
        missing("Linux's record of peak memory")
    benchmark = "benches.resident_memory", "--size", 10**9, "--shifts", 6, "--folder", tmp_path
    printed = run(sys.executable, "-m", *benchmark, quiet=True)
    assert f"in {PAGES:,} pages" in printed
    peaks = dict(re.findall(r"^\| (.*?) +\| (\d+) ", printed.replace(",", ""), re.MULTILINE))
    assert list(peaks) == STAGES
    for stage, megabytes in peaks.items():
        assert 10**9 < int(megabytes) * 10**6 <= 1.02 * 10**9 + 14 * PAGES + 256e6, stage
