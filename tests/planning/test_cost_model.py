import numpy as np
import pytest

from tests.policies.rig import ROW_BYTES, Rig, layout_of, machine, zipf
from tierstore._planning.steps import CpuCache
from tierstore.hardware import solve


def carried_bytes(rig):
    return (rig.model.last.read_bytes + rig.model.last.moved_bytes).tolist()


def test_migrations_are_traffic_on_both_tiers_in_the_next_epoch():
    rig = Rig("frequency", layout_of(4, [1, 4]), profile=machine())
    rig.step([0, 0, 0, 10])
    assert carried_bytes(rig) == [0, 10 * ROW_BYTES]
    rig.step([0, 0, 0, 10])
    assert carried_bytes(rig) == [12 * ROW_BYTES, 2 * ROW_BYTES]
    expected_ns = 14 * ROW_BYTES / solve(machine(), [12, 2]).gb_per_s
    assert rig.model.last.seconds == pytest.approx(expected_ns / 1e9)


def test_a_read_takes_whole_cache_lines_and_sampling_is_scaled_up():
    rig = Rig("static", layout_of(4, [1, 4], row_bytes=[72]), profile=machine())
    rig.step([10, 0, 0, 0], sample_rate=0.25)
    assert carried_bytes(rig) == [40 * 128, 0]


def test_cached_rows_reach_no_tier_yet_take_some_time():
    rig = Rig("static", layout_of(4, [1, 4]), profile=machine(cpu_cache_bytes=ROW_BYTES))
    rig.step([3, 0, 0, 50])
    assert carried_bytes(rig) == [3 * ROW_BYTES, ROW_BYTES]
    rig.step([0, 0, 0, 50])
    assert (rig.model.last.lookups, carried_bytes(rig)) == (50, [0, 0])
    assert rig.model.last.seconds > 0


def test_an_idle_epoch_costs_nothing_and_reports_idle_latencies():
    rig = Rig("static", layout_of(4, [1, 4]), profile=machine())
    rig.step([0, 0, 0, 0])
    assert (rig.model.last.seconds, rig.engine.latency_ns.tolist()) == (0, [103, 254])


@pytest.mark.parametrize("ids", [100, 5000])
def test_the_cache_serves_nearly_what_the_hottest_rows_would(ids):
    shares, random, cache = zipf(5000, 1.0), np.random.default_rng(0), CpuCache(200 * 64)
    missed = []
    for _ in range(50_000 // ids):
        rows, reads = np.unique(random.choice(5000, ids, p=shares), return_counts=True)
        missed.append(cache.misses(rows, reads.astype(float), np.full(len(rows), 64)).sum() / ids)
    ideal = np.sort(shares)[-200:].sum()
    assert ideal - 0.04 < 1 - np.mean(missed[len(missed) // 2 :]) < ideal + 0.02
