import json
import threading

import numpy as np
import pytest

from tierstore._calibration import profiling
from tierstore._calibration.profiling import MeasuredCurve, Point
from tierstore._cli.app import run
from tierstore._memory import linux
from tierstore.hardware import load_profile

pytestmark = pytest.mark.slow

QUICK = ["--size", "16MiB", "--seconds", "0.02", "--threads", "1"]


def test_a_measured_profile_loads_again(tmp_path, capsys):
    path, cpus = tmp_path / "mine.toml", linux.allowed_cpus()
    assert run(["calibrate", "--tier", "dram", "--json", "--output", str(path), *QUICK]) == 0
    result, profile = json.loads(capsys.readouterr().out), load_profile(path)
    points = result["measured"]["dram"]["points"]
    assert len(points) == len(profiling.LOAD_SHARES) + 1
    assert all(point["latency_ns"] > 0 for point in points)
    peak = max(point["bytes_per_second"] for point in points) / 1e9
    assert profile.tiers[0].peak_gb_per_s == pytest.approx(peak, abs=1e-3)
    assert (profile.name, profile.cores) == ("mine", 1)
    assert "Measured" in profile.tiers[0].source
    assert linux.allowed_cpus() == cpus


def test_a_drives_figures_are_those_of_its_timed_calls(tmp_path, monkeypatch):
    one_ns, many_ns = [100_000] * 1001, 1_370_000 + 1000 * np.arange(-500, 501)
    monkeypatch.setattr(profiling, "_times_ns", lambda *arguments: (one_ns, many_ns))
    drive = profiling.measure_drive(str(tmp_path), 1 << 20, 1, 0.01, lambda: None)
    assert (drive.latency_us, drive.submit_us, drive.tail_us) == (100, 10, (400, 490))


def test_a_drive_is_measured_into_the_profile_and_leaves_no_file(tmp_path, capsys):
    path = tmp_path / "mine.toml"
    assert (
        run(["calibrate", "--tier", f"ssd={tmp_path}", "--json", "--output", str(path), *QUICK])
        == 0
    )
    measured, drive = (
        json.loads(capsys.readouterr().out)["drives"]["ssd"],
        load_profile(path).tiers[-1],
    )
    assert (drive.name, drive.latency_us) == ("ssd", measured["latency_us"])
    assert drive.reads_per_second == measured["reads_per_second"]
    assert list(drive.tail_us) == measured["tail_us"]
    assert measured["engine"] in drive.source
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("loaded_ns", "doubted"), [(110, True), (300, False)])
def test_a_curve_that_never_bends_is_called_a_lower_bound(monkeypatch, capsys, loaded_ns, doubted):
    curve = MeasuredCurve((Point(1e9, 100), Point(50e9, loaded_ns)), Point(12.8e9, 100))
    monkeypatch.setattr(profiling, "measure_curve", lambda *args: curve)
    assert run(["calibrate", "--tier", "dram", *QUICK]) == 0
    printed = capsys.readouterr()
    assert ("did not saturate dram" in printed.err) == doubted
    assert "in flight on each: 20." in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tier", "cxl=999"], "node 999 does not exist"),
        (["--tier", "dram=near"], "--tier takes"),
        (["--tier", "dram=5%", "--tier", "cxl=8GiB,node:999"], "node 999 does not exist"),
        (["--tier", "disk=direct"], "disk=FOLDER"),
        (["--tier", "dram", "--tier", "cxl"], "does not say where"),
        (["--tier", "cxl=/dev/null"], "not a devdax device"),
        (["--size", "900TiB"], "lower --size"),
        (["--tier", "flash=/no/such/folder"], "a folder that exists"),
        (["--tier", "flash"], "flash=FOLDER"),
        (["--tier", "dram=."], "two tiers are named"),
        (["--tier", "flash=.", "--size", "900TiB"], "measurement writes"),
        (["--size", "0"], "--size"),
        (["--seconds", "nan"], "--seconds"),
        (["--threads", "100000"], "--threads"),
        (["--output", "no/such/folder.toml"], "cannot write"),
        (["--output", "."], "is a folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(profiling, "measure_curve", lambda *args: pytest.fail("measured"))
    assert run(["calibrate", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_ctrl_c_stops_the_readers():
    before = set(threading.enumerate())
    readers = profiling.read_traffic(np.ones(1 << 16, np.int64), linux.allowed_cpus()[:2], 0)
    with pytest.raises(KeyboardInterrupt), readers as bytes_read:
        while not bytes_read():
            pass
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before
