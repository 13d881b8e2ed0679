import dataclasses

import pytest

from tests.policies.rig import ROW_BYTES, Rig, layout_of, machine
from tierstore import TierStoreError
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


def test_a_profile_must_have_a_curve_for_each_tier():
    one_tier = dataclasses.replace(machine(), tiers=machine().tiers[:1])
    with pytest.raises(TierStoreError, match="has curves for 1"):
        Rig("static", layout_of(4, [1, 4]), profile=one_tier)
