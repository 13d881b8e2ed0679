"""The pooling benchmark, run as a program. Nothing here asserts a speed."""

import csv
import json
import sys

import pytest

from tests.processes import run
from tests.support import need

pytestmark = pytest.mark.slow

HARDWARE = {
    "cpu": "a CPU",
    "virtual_machine": False,
    "cpus": 2,
    "vectors": "AVX2",
    "memory_bytes": 1 << 33,
    "numa_nodes": 1,
    "transparent_huge_pages": "always",
    "versions": {},
}


def record(dtype, **seconds):
    timings = [
        {"contender": name, "setting": "", "threads": threads, "seconds": time}
        for name, times in seconds.items()
        for threads, time in enumerate(times, start=1)
    ]
    case = {"section": "matrix", "workload": "large", "dtype": dtype, "ids": "uniform"}
    shares = {"huge_page_share": {"dram": 1.0, "slow": 0.25}}
    return (
        case | {"batch": 2048, "lookups": 1000, "bit_identical": True, "timings": timings} | shares
    )


def test_verdicts_take_each_peer_at_its_best_and_tierstore_as_it_comes(tmp_path):
    stale = record("fp32", tierstore=[1, 1], torch=[99, 99])
    fresh = record("fp32", tierstore=[2, 4], torch=[8, 9], fbgemm=[3], limit=[2, 1])
    runs = [tmp_path / "stale.json", tmp_path / "fresh.json"]
    for path, each in zip(runs, (stale, fresh), strict=True):
        path.write_text(json.dumps({"hardware": HARDWARE, "records": [each]}))
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n")
    merged = tmp_path / "merged.json"
    run(sys.executable, "-m", "benches.pooling", "--merge", *runs, "--json", merged, "--docs", page)
    verdicts = {each["claim"]: each for each in json.loads(merged.read_text())["verdicts"]}
    assert verdicts["large: speed / fastest peer"]["figure"] == pytest.approx((1.5 * 0.75) ** 0.5)
    assert verdicts["worst case: speed / fastest peer"]["figure"] == 0.75
    assert verdicts["worst case: speed / fastest peer"]["outcome"] == "MISSED (2 of 190 cases)"
    assert verdicts["large: gain from a second thread / the limit's"]["figure"] == pytest.approx(
        0.25
    )
    text = page.read_text()
    assert ("0.75" in text, "stale" in text, text.endswith("after\n")) == (True, False, True)
    one, two = csv.DictReader((tmp_path / "pooling.csv").read_text().splitlines())
    assert (one["x fastest peer"], two["x fastest peer"]) == ("1.5", "0.75")
    assert one["least huge-page share"] == "0.25"
    assert (tmp_path / "img" / "pooling.png").read_bytes().startswith(b"\x89PNG")


def test_its_own_checks_pass():
    need("torch")
    assert run(sys.executable, "-m", "benches.pooling.checks").endswith("All checks passed.")
