"""Which tiers a live store probes, and what it makes of the readings."""

from functools import partial

import pytest

from tests.memory.machines import ONE_EXPANDER, pretend_machine
from tierstore import Tier
from tierstore._store.owner import generation

DRAM, CXL = Tier("dram"), Tier("cxl", node=1)


@pytest.fixture
def live(monkeypatch, tmp_path):
    """Build a source of latencies whose probes of tier i answer with readings[i], in turn."""
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    monkeypatch.setattr(generation, "compile_probes", lambda: None)
    monkeypatch.setattr(generation, "probe_latency_ns", lambda readings: readings.pop(0))
    return lambda tiers, readings: partial(generation.LiveLatencies(tiers).latency_ns, readings.get)


@pytest.mark.parametrize(
    "slower", [Tier("b", emulated=True), Tier("b", in_place=True), Tier("b", node=0)]
)
def test_tiers_that_differ_by_noise_alone_are_never_probed(live, slower):
    assert live([DRAM, slower], {})().tolist() == [0, 0]
    mixed = live([DRAM, CXL, slower], {0: [100], 1: [250]})
    assert mixed().tolist() == [100, 250, 0]


def test_latency_ignores_a_freak_probe_and_outlasts_an_empty_tier(live):
    source = live([DRAM, CXL], {0: [100, 100, 9000, 100], 1: [0, 250, 250, 0]})
    assert [source().tolist() for _ in range(4)] == [[0, 0], *[[100, 250]] * 3]
