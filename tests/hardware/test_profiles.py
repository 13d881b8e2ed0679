import dataclasses
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import data
from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore.hardware import (
    Curve,
    Flash,
    load_profile,
    preset_names,
    profile_from_mlc,
    read_mlc,
    save_profile,
)

VERSION_1 = Path(__file__).with_name("profile-v1.toml")
VERSION_2 = Path(__file__).with_name("profile-v2.toml")
VERSION_3 = Path(__file__).with_name("profile-v3.toml")
MLC = "Delay\t(ns)\tMB/sec\n=====\n 00000\t200.0\t 9000.0\n 00100\t100\t 50\n"


def test_a_version_1_file_opens():
    profile = load_profile(VERSION_1)
    assert (profile.cores, profile.lines_in_flight, profile.cpu_cache_bytes) == (4, 10, 1 << 20)
    assert [tier.latency_at(10.5) for tier in profile.tiers] == [150, 300]


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_says_where_its_figures_come_from(name):
    profile = load_profile(name)
    assert profile.name == name
    assert all(p.source.startswith(("Assumed", "Measured")) for p in (profile, *profile.tiers))


def test_the_default_preset_is_the_measured_pair_scaled():
    for tier, measured, peak in zip(
        load_profile().tiers, load_profile("ddr5-cxl").tiers, (400, 400 * 0.66), strict=True
    ):
        scaled = measured.scaled_to(peak)
        assert tier.bandwidth_gb_per_s == pytest.approx(scaled.bandwidth_gb_per_s, abs=1e-3)
        assert tier.latency_ns == scaled.latency_ns


@pytest.mark.slow
@given(st.text())
def test_any_text_survives_saving(tmp_path, text):
    profile = dataclasses.replace(load_profile(), name=text, source=text)
    save_profile(profile, tmp_path / "p.toml")
    assert load_profile(tmp_path / "p.toml") == profile
    assert [path.name for path in tmp_path.iterdir()] == ["p.toml"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    (path := tmp_path / "file").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert load_profile(path) == load_profile(VERSION_1)
    path.write_text(MLC, encoding, newline="\r\n")
    assert read_mlc(path).bandwidth_gb_per_s == (0.05, 9)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 4\nnovel = 1", "version 4"),
        ("version = 1", "", "lacks the key 'version'"),
        ("cores = 4", "core = 4", "has the key 'core'"),
        ("cores = 4", "cores = 0", "cores must be at least 1"),
        ("cores = 4", "cores = ", "line 5"),
        ("[1, 20]", "[20, 1]", "must rise"),
        ("[1, 20]", "[1]", "1 bandwidths and 2 latencies"),
        ("[1, 20]", f"[1, 1{'0' * 400}]", "too large"),
        ("[100, 200]", "[200, 100]", "must not fall"),
        ("[100, 200]", "[100, nan]", "finite"),
        ("[300]", "300", "a list of numbers"),
        ('"cxl"', '"dram"', "distinct names"),
        ("[host]", "#" * (1 << 20), "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, old, new, message):
    (path := tmp_path / "bad.toml").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(FileFormatError, match=rf"bad\.toml.*{message}"):
        load_profile(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("leo", "ddr5-cxl, epyc9005-leo"), ("absent.toml", "no file"), (".", "folder"), (3, "path")],
)
def test_a_profile_that_is_not_there_is_refused(name, message):
    with pytest.raises(TierStoreError, match=message):
        load_profile(name)


@given(st.lists(st.tuples(st.floats(0.1, 100), st.floats(50, 900)), min_size=1))
def test_noisy_points_become_a_curve_with_the_same_peak(points):
    curve = Curve.from_points("t", points)
    assert curve.peak_gb_per_s == max(points)[0]
    assert set(zip(curve.bandwidth_gb_per_s, curve.latency_ns, strict=True)) <= set(points)


@pytest.mark.parametrize(
    ("file", "idle_ns", "peak"),
    [
        ("cxl-random-16-threads.txt", 254.4, 47.9911),
        ("cxl-random-32-threads.txt", 273.77, 47.6858),
        ("ddr5-random-20-threads.txt", 98.77, 66.2829),
        ("full-run-sapphire-rapids.txt", 110.14, 28.4905),
    ],
)
def test_real_mlc_output_is_read(file, idle_ns, peak):
    curve = read_mlc(data("mlc") / file)
    assert (curve.latency_at(0), curve.peak_gb_per_s) == pytest.approx((idle_ns, peak))


def test_a_profile_from_mlc_matches_the_preset_taken_from_the_same_runs():
    files = {"dram": "ddr5-random-20-threads.txt", "cxl": "cxl-random-16-threads.txt"}
    profile = profile_from_mlc({tier: data("mlc") / f for tier, f in files.items()}, cores=32)
    for read, preset in zip(profile.tiers, load_profile("ddr5-cxl").tiers, strict=True):
        # The preset's first point is jitter that the reader drops, and its last lie on a cliff.
        for load in preset.bandwidth_gb_per_s[1:4]:
            assert read.latency_at(load) == pytest.approx(preset.latency_at(load), rel=0.03)


@pytest.mark.parametrize(
    ("file", "message"),
    [("bad-cache-hits.txt", "measured the CPU cache"), ("bad-no-table.txt", "no loaded-latency")],
)
def test_useless_mlc_runs_are_refused(file, message):
    with pytest.raises(FileFormatError, match=message):
        read_mlc(data("mlc") / file)


@pytest.mark.parametrize(
    ("text", "message"),
    [(MLC * 2, "2 loaded-latency tables"), (MLC + " 00200\t99", "line 5"), (MLC[:-15], "1 rows")],
)
def test_damaged_mlc_output_is_refused(tmp_path, text, message):
    (tmp_path / "mlc.txt").write_text(text)
    with pytest.raises(FileFormatError, match=message):
        read_mlc(tmp_path / "mlc.txt")


def test_a_version_2_file_opens_with_its_flash_tier():
    profile = load_profile(VERSION_2)
    assert (profile.call_ns, profile.lookup_ns) == (2000, 7)
    drive = Flash(name="disk", latency_us=50, reads_per_second=1e5, block_bytes=512, submit_us=1)
    assert profile.tiers[1] == drive
    assert (drive.latency_at(0), drive.peak_gb_per_s) == (50_000, 0.0512)
    assert drive.scaled_to(0.1024).reads_per_second == pytest.approx(2e5)


def test_a_version_3_file_opens_with_its_tail():
    drive = Flash(name="disk", latency_us=50, reads_per_second=1e5, tail_us=[10, 300])
    assert load_profile(VERSION_3).tiers[1] == drive


@pytest.mark.parametrize(("file", "version"), [(VERSION_1, 2), (VERSION_2, 2), (VERSION_3, 3)])
def test_a_saved_profile_is_of_version_3_only_if_it_has_a_tail(tmp_path, file, version):
    save_profile(profile := load_profile(file), path := tmp_path / "p.toml")
    assert load_profile(path) == profile
    saved = tomllib.loads(path.read_text())
    assert (saved["version"], "tail_us" in saved["tiers"][1]) == (version, version == 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('kind = "flash"', 'kind = "flash"\ntail_us = [-1]', "tail_us must be at least 0"),
        ('kind = "flash"', "", "\"memory\" has the key 'latency_us'"),
        ('kind = "flash"', 'kind = "tape"', "kind must be one of"),
        ("latency_us = 50", "", "lacks the key 'latency_us'"),
        ("100_000", "0", "reads_per_second must be at least 1"),
        ("512", '"big"', "block_bytes must be an integer"),
        ("call_ns = 2000", "call_ns = -1", "call_ns must be at least 0"),
    ],
)
def test_a_bad_flash_tier_is_refused_with_its_cause(tmp_path, old, new, message):
    (path := tmp_path / "bad.toml").write_text(VERSION_2.read_text().replace(old, new))
    with pytest.raises(FileFormatError, match=message):
        load_profile(path)
