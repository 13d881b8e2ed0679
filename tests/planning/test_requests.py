"""Request latency, utilisation and the highest load, against sums done by hand."""

import collections
import dataclasses

import numpy as np
import pytest

import tierstore as ts
from tests.planning.helpers import recording, small_trace, trace_of
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Settings
from tierstore.hardware import Curve, Flash, Profile, load_profile

DRAM = Curve(name="dram", bandwidth_gb_per_s=[100], latency_ns=[100])
CXL = Curve(name="cxl", bandwidth_gb_per_s=[10], latency_ns=[300])
DRIVE = Flash(name="flash", latency_us=100, reads_per_second=100_000)
# A row of 512 bytes is 8 lines, so with 8 in flight a lookup waits for one latency.
HOST = {"name": "round", "cores": 1, "lines_in_flight": 8, "call_ns": 5000, "lookup_ns": 20}


def modelled(trace, slower, *, policies="static", host=None, **options):
    profile = Profile(tiers=[DRAM, slower], **HOST | (host or {}))
    (result,) = ts.replay(trace, policies=policies, hardware=profile, dry=True, **options).results
    return result.modelled


@pytest.fixture
def steady(tmp_path):
    """Each sample reads row 0 three times, and one row that few others read."""
    bags = [[0, 0, 0, 1 + sample % 64] for sample in range(1024)]
    return trace_of(tmp_path, {"t": 65}, t=bags)


STEADY = {"dram": 512, "batch": 64, "request_samples": 10}


def test_a_request_takes_the_cores_own_time_and_its_waits_for_memory(steady):
    found = modelled(steady, CXL, **STEADY)
    request_ns = 5000 + 40 * 20 + 30 * 100 + 10 * 300
    latency = found.request_latency_ms
    assert (latency.p50, latency.p99) == pytest.approx((request_ns / 1e6,) * 2)
    assert found.highest_samples_per_second == pytest.approx(10e9 / request_ns, rel=1e-5)
    assert found.core_utilisation == pytest.approx(1, rel=1e-5)


def test_utilisation_is_the_load_over_each_peak(steady):
    found = modelled(steady, CXL, samples_per_second=1e5, **STEADY)
    assert found.utilisation == pytest.approx({"dram": 3 * 512e5 / 100e9, "cxl": 512e5 / 10e9})
    assert found.core_utilisation == pytest.approx(1e4 * 11.8e-6)


def test_a_busy_core_queues_as_lindleys_recursion_says(steady):
    service_ms, waits, wait = 0.0118, [], 0.0
    for gap in np.random.default_rng(1).exponential(service_ms / 0.6, 200_000):
        waits.append(wait := max(wait + service_ms - gap, 0))
    latency = modelled(
        steady, CXL, samples_per_second=6e3 / service_ms, **STEADY
    ).request_latency_ms
    expected = service_ms + np.percentile(waits, [50, 99])
    assert (latency.p50, latency.p99) == pytest.approx(expected, rel=0.12)


def test_a_request_reads_each_page_of_a_drive_once_and_all_at_a_time(tmp_path):
    bags = [[row, row, row + 1] for row in 2 * (np.arange(1024) % 32)]
    trace, options = trace_of(tmp_path, {"t": 64}, t=bags), STEADY | {"dram": 0}
    for page_rows, reads in ((1, 20), (2, 10)):
        found = modelled(trace, DRIVE, page_rows=page_rows, **options)
        request_us = 5 + 30 * 0.02 + 100 + (reads - 1) * 10
        assert found.request_latency_ms.p50 == pytest.approx(request_us / 1000)
        assert found.samples_per_second == pytest.approx(100_000 / reads * 10, rel=0.01)
    slow_to_ask = dataclasses.replace(DRIVE, submit_us=30)
    found = modelled(trace, slow_to_ask, page_rows=2, **options)
    assert found.request_latency_ms.p50 == pytest.approx((105.6 + 9 * 30) / 1000)


@pytest.mark.parametrize("load", [None, 1])
@pytest.mark.parametrize(("dram", "waits"), [(0, 4), (2 * 64 * 512, 2), ("100%", 0)])
def test_each_call_of_a_request_that_reads_a_drive_waits_for_it(tmp_path, load, dram, waits):
    tables = dict.fromkeys("abcd", np.arange(1024) % 64)
    trace = trace_of(tmp_path, dict.fromkeys(tables, 64), **tables)
    options = STEADY | {"dram": dram, "samples_per_second": load, "warmup": 0}
    one, four = (
        modelled(dataclasses.replace(trace, _request_calls=calls), DRIVE, **options)
        for calls in (1, 4)
    )
    more_us = 3 * 5 + max(waits - 1, 0) * (100 - 10)
    assert four.request_latency_ms.p50 == pytest.approx(one.request_latency_ms.p50 + more_us / 1e3)
    assert four.highest_samples_per_second < one.highest_samples_per_second


@pytest.mark.parametrize("load", [None, 1])
def test_a_drives_tail_lengthens_p99_and_only_of_requests_that_read_it(steady, load):
    uneven = dataclasses.replace(DRIVE, tail_us=[200, 1000, 5000])
    options = STEADY | {"samples_per_second": load}
    even, found = (modelled(steady, d, **options).request_latency_ms for d in (DRIVE, uneven))
    assert (found.p50, found.p99) == pytest.approx((even.p50, even.p99 + 1), rel=0.02)
    assert modelled(steady, uneven, **options | {"dram": "100%"}).request_latency_ms.p99 < 0.01


def test_requests_queue_behind_one_that_the_drive_is_slow_to_serve(steady):
    random, count = np.random.default_rng(1), 100_000
    # One request in 100 stalls for 1 ms or more, and one in 1000 for 5 ms.
    stalls = np.interp(-np.log10(random.random(count)), [1, 2, 3], [0, 1, 5])
    latencies, wait = [], 0.0
    for service, gap in zip(0.1988 + stalls, random.exponential(0.5, count), strict=True):
        latencies.append(wait + service)
        wait = max(wait + service - gap, 0)
    uneven = dataclasses.replace(DRIVE, tail_us=[0, 1000, 5000])
    found = modelled(steady, uneven, samples_per_second=20_000, **STEADY).request_latency_ms
    assert (found.p50, found.p99) == pytest.approx(np.percentile(latencies, [50, 99]), rel=0.12)


@pytest.mark.slow
def test_a_large_models_buffer_spares_the_drive_as_a_plain_queue_of_pages_does(tmp_path):
    rows, options = 1 << 17, {"dram": 0, "batch": 4096, "samples_per_second": 100}
    ids = np.random.default_rng(0).integers(rows // 2, size=1 << 17)
    trace = trace_of(tmp_path, {"t": rows}, t=ids)
    room = Scenario.of(trace, Settings(dram=0, tiers={"flash": None})).buffer_bytes // 512
    held, reads = collections.OrderedDict(), []
    for row in ids.tolist():
        reads.append(row not in held)
        held.setdefault(row)
        if len(held) > room:
            held.popitem(last=False)
    share = np.mean(reads[len(ids) // 4 :])
    found = modelled(trace, DRIVE, policies="frequency", **options)
    assert share < 0.95
    assert found.utilisation["flash"] == pytest.approx(100 * share / 100_000, rel=0.01)
    request_us = 5 + 128 * 0.02 + 90 + 128 * share * 10
    assert found.request_latency_ms.p50 == pytest.approx(request_us / 1000, rel=0.04)


def test_many_cores_share_one_drive(steady):
    light, heavy = (
        modelled(steady, DRIVE, host={"cores": 64}, samples_per_second=load, **STEADY)
        for load in (1000, 90_000)
    )
    assert heavy.utilisation["flash"] == pytest.approx(0.9)
    assert heavy.highest_samples_per_second == pytest.approx(100_000)
    assert light.request_latency_ms.p50 == pytest.approx((5 + 0.8 + 3 + 190) / 1000)
    assert heavy.request_latency_ms.p99 > 5 * light.request_latency_ms.p99


def test_a_load_that_the_machine_cannot_hold_is_warned_of(steady):
    options = {"policies": "static", "tiers": {"ssd": None}, "dry": True, **STEADY}
    held, too_much = (ts.replay(steady, samples_per_second=n, **options) for n in (1e5, 2e6))
    assert not any("its queue" in warning for warning in held.warnings)
    assert any("holds 1,000,000 samples a second" in warning for warning in too_much.warnings)
    assert too_much.results[0].modelled.utilisation["ssd"] == pytest.approx(2)


@pytest.mark.slow
def test_a_recording_gives_its_own_load_sizes_and_bursts(tmp_path):
    requests = [np.tile([[0] * 4, [1] * 4], (4, 1))] * 400  # no bag repeats the one before
    even = np.arange(400) * 1e-3
    traces = [
        recording(tmp_path / f"{name}.parquet", 4, requests, seconds)
        for name, seconds in {"even": even, "in fours": np.arange(400) // 4 * 4e-3}.items()
    ]
    settings = ts.replay(traces[0], dry=True).settings
    assert (settings["samples_per_second"], settings["request_samples"]) == pytest.approx((8e3, 8))
    alone_ms = (5000 + 32 * 120) / 1e6
    calm, bursty = (modelled(t, CXL, dram="100%").request_latency_ms for t in traces)
    assert (calm.p99, bursty.p99) == pytest.approx((alone_ms, 4 * alone_ms))
    doubled = modelled(traces[0], CXL, dram="100%", samples_per_second=16e3)
    assert doubled.core_utilisation == pytest.approx(2 * alone_ms)


@pytest.mark.slow
def test_the_99th_percentile_follows_the_largest_requests(tmp_path):
    requests = [np.zeros((100 if n % 20 == 0 else 1, 1), int) for n in range(400)]
    trace = recording(tmp_path / "mixed.parquet", 4, requests, np.arange(400.0))
    latency = modelled(trace, CXL, dram="100%").request_latency_ms
    assert (latency.p50, latency.p99) == pytest.approx((0.00512, 0.017))


def test_moves_are_charged_over_the_time_that_an_epoch_lasts(tmp_path):
    class Churning:
        """Swaps two pages that are never read for each other, in every epoch."""

        def start(self, layout):
            return (np.arange(layout.page_count) == 2).astype(np.uint8)

        def step(self, epoch):
            return ts.policies.Moves(np.array([1, 2]), 1 - epoch.placement[1:3])

    class Still(Churning):
        def step(self, epoch):
            return ts.policies.Moves()

    trace = trace_of(tmp_path, {"t": 4096}, t=np.zeros(1024, int))
    options = {"dram": "100%", "page_rows": 1024, "batch": 64}

    def slowdown(**load):
        moving, still = (
            modelled(trace, CXL, policies=p, **options, **load) for p in (Churning, Still)
        )
        return still.samples_per_second / moving.samples_per_second

    assert slowdown() > 1.5
    # In each second 1 MiB passes through each tier, with 512 bytes in flight.
    moving_seconds = (1 << 20) / 512 * (100 + 300) / 1e9
    assert slowdown(samples_per_second=64) == pytest.approx(1 + moving_seconds, abs=1e-5)


@pytest.mark.parametrize(
    ("tiers", "names"),
    [
        ({"flash": None}, ["dram", "flash"]),
        ({"dram": "5%", "NVMe": "100%"}, ["dram", "NVMe"]),
        ({"cxl": "10%", "ssd": None}, ["dram", "cxl", "ssd"]),
    ],
)
def test_a_tier_named_as_flash_is_the_presets_drive(tiers, names):
    result = ts.replay(small_trace(), policies="static", tiers=tiers, cpu_cache=0, dry=True)
    found = result.results[0].modelled
    assert ([tier.name for tier in result.tiers], result.warnings) == (names, ())
    assert found.latency_ns[names[-1]] == load_profile("nvme").tiers[1].latency_us * 1000
    assert found.relative_to_all_dram < 0.02


def test_a_profiles_own_drive_comes_before_the_presets():
    drive = dataclasses.replace(DRIVE, name="disk")
    found = modelled(small_trace(), drive, tiers={"flash": None})
    assert found.latency_ns["flash"] == 100_000
