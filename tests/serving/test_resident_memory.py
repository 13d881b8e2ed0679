"""The bound on resident memory, at 1 GB. The benchmark checks it at any size."""

import json
import os

import pytest

from tests.serving.processes import output_of
from tests.support import missing

MEASURE = """
    import json, sys
    from benches.resident_memory import measure
    peaks = measure(sys.argv[1], int(sys.argv[2]), shifts=6)
    print(json.dumps({peak.stage: [peak.resident_bytes, peak.pages] for peak in peaks}))
"""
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
    peaks = json.loads(output_of(MEASURE, tmp_path, 10**9))
    assert list(peaks) == STAGES
    for stage, (resident, pages) in peaks.items():
        assert pages == PAGES
        assert 10**9 < resident <= 1.02 * 10**9 + 14 * PAGES + 256e6, stage
