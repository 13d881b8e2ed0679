import dataclasses

import numpy as np
import pytest

from tests.policies.rig import ROW_BYTES, Rig, layout_of, machine, zipf
from tierstore.hardware import best_split, solve
from tierstore.policies import Layout

pytestmark = pytest.mark.slow

PAGES = 10_000
SHARES = zipf(PAGES)
DRAM, CXL = machine().tiers


def slower(curve, factor, name):
    return dataclasses.replace(curve, name=name, latency_ns=np.multiply(curve.latency_ns, factor))


def roomy(profile, **options):
    layout = layout_of(PAGES, [PAGES] * len(profile.tiers))
    return Rig("cxl-aware", layout, profile=profile, **options)


def test_under_full_load_it_beats_all_dram_by_half_with_few_moves_and_settles():
    moved, speeds = roomy(machine()).run(SHARES, 60)
    assert speeds[20:].mean() > 1.5 * solve(machine(), [1, 0]).gb_per_s
    assert speeds[20:].min() > 0.95 * best_split(machine()).gb_per_s
    assert moved.sum() < 0.1 * PAGES
    assert moved[30:].sum() < 0.002 * PAGES


@pytest.mark.parametrize("cores", [8, 48, 128, 256])
@pytest.mark.parametrize(
    "tiers",
    [
        [DRAM, CXL],
        [DRAM, slower(CXL, 0.6, "near")],
        [DRAM, slower(DRAM, 1.3, "other-socket")],
        [DRAM, CXL.scaled_to(50)],
        [DRAM, CXL.scaled_to(150), slower(CXL, 1.5, "far").scaled_to(150)],
    ],
    ids=["leo", "near", "socket", "thin", "three"],
)
def test_it_finds_the_best_split_of_machines_it_was_not_told_about(tiers, cores):
    profile = machine(tiers=tiers, cores=cores)
    _, speeds = roomy(profile).run(SHARES, 60)
    assert speeds[30:].mean() > 0.94 * best_split(profile).gb_per_s


@pytest.mark.parametrize(("before", "after"), [(8, 128), (128, 8), (128, 48), (64, 192)])
def test_it_follows_a_step_in_load_within_20_epochs(before, after):
    rig = roomy(machine(cores=before))
    rig.run(SHARES, 50)
    rig.model.profile = machine(cores=after)
    _, speeds = rig.run(SHARES, 40)
    assert speeds[19:].min() > 0.95 * best_split(machine(cores=after)).gb_per_s


def test_it_follows_a_slow_rise_and_fall_in_load():
    rig, reached = roomy(machine(cores=8)), []
    loads = [*range(8, 160, 8), *range(160, 0, -8)]
    for cores in loads:
        rig.model.profile = machine(cores=cores)
        reached.append(rig.run(SHARES, 3)[1].mean() / best_split(rig.model.profile).gb_per_s)
    assert np.mean(reached) > 0.96
    assert reached[-1] > 0.95


@pytest.mark.parametrize("cores", [8, 128])
def test_noisy_probes_do_not_mislead_it(cores):
    _, speeds = roomy(machine(cores=cores), noise=0.1).run(SHARES, 100)
    assert speeds[30:].mean() > 0.95 * best_split(machine(cores=cores)).gb_per_s


def test_it_sees_past_pages_that_the_cpu_cache_serves():
    shares = zipf(PAGES, 1.0)
    missing = 1 - np.sort(shares)[-100:].sum()
    _, speeds = roomy(machine(cpu_cache_bytes=100 * ROW_BYTES)).run(shares, 80)
    assert speeds[40:].mean() * missing > 0.92 * best_split(machine()).gb_per_s


@pytest.mark.parametrize(
    "latencies",
    [
        {"latency_ns": [0, 0]},
        {"latency_ns": [900, 0]},
        {"latency_ns": [np.nan, 300]},
        {"latency_ns": [100, 80_000]},
    ],
)
def test_it_is_learned_without_two_measured_tiers_of_memory(latencies):
    rigs = [Rig(p, layout_of(PAGES, [500, PAGES]), **latencies) for p in ("cxl-aware", "learned")]
    moved = [rig.run(SHARES, 20, ids=3000)[0] for rig in rigs]
    assert moved[0].sum() > 0
    assert np.array_equal(*moved)
    assert np.array_equal(rigs[0].placement, rigs[1].placement)


def test_without_load_it_is_as_fast_as_frequency():
    layout = layout_of(PAGES, [500, PAGES])
    ours, plain = (
        Rig(name, layout, profile=machine(cores=8)).run(SHARES, 40, ids=3000)[1][10:].mean()
        for name in ("cxl-aware", "frequency")
    )
    assert ours > 0.99 * plain


def test_spare_dram_does_no_harm_when_most_reads_are_of_new_pages():
    shares = zipf(40_000, 0.5)

    def speed(dram_pages):
        rig = Rig("cxl-aware", layout_of(40_000, [dram_pages, 40_000]), profile=machine())
        return rig.run(shares, 40, ids=2000)[1][20:].mean()

    assert speed(40_000) > 0.97 * speed(24_000) > 1.45 * solve(machine(), [1, 0]).gb_per_s


@pytest.mark.parametrize("last_ns", [0, 80_000])
def test_storage_and_unmeasured_tiers_get_none_of_the_shed_traffic(last_ns):
    rig = Rig("cxl-aware", layout_of(PAGES, [PAGES] * 3), latency_ns=[900, 300, last_ns])
    rig.run(SHARES, 10)
    assert set(rig.placement.tolist()) == {0, 1}


def test_it_balances_within_a_small_budget():
    _, speeds = roomy(machine(), budget=8 * ROW_BYTES).run(SHARES, 100)
    assert speeds[80:].mean() > 0.95 * best_split(machine()).gb_per_s


def test_it_balances_full_tiers_by_swapping():
    layout = layout_of(PAGES, [PAGES // 2, PAGES // 2], heat=SHARES)
    _, speeds = Rig("cxl-aware", layout, profile=machine()).run(SHARES, 50)
    assert speeds[25:].mean() > 0.95 * best_split(machine()).gb_per_s


def test_it_balances_pages_of_mixed_size():
    sizes, rows = np.array([512, 2048, 256]), np.array([512, 256, 64])
    offsets = np.array([0, 4000, 6000, PAGES])
    total = int(np.diff(offsets) @ sizes)
    layout = Layout(
        table_names="abc",
        page_offsets=offsets,
        page_bytes=sizes,
        row_bytes=rows,
        capacity_bytes=[total * 3 // 4, total],
    )
    rig = Rig("cxl-aware", layout, profile=machine())
    rig.run(SHARES, 50)
    read_bytes = np.bincount(rig.placement, SHARES * np.repeat(rows, np.diff(offsets)))
    assert solve(machine(), read_bytes).gb_per_s > 0.95 * best_split(machine()).gb_per_s


def test_under_load_a_page_moves_only_if_its_reads_repay_the_copy():
    rig = Rig("cxl-aware", layout_of(4, [2, 4]), latency_ns=[110, 700])
    assert rig.step([0, 0, 2, 0]) == 0
    assert rig.step([0, 0, 0, 20]) == 2


def test_a_page_with_much_of_the_traffic_is_the_last_to_be_shed():
    counts = np.full(1000, 20)
    counts[0] = 400
    rig = Rig("cxl-aware", layout_of(1000, [1000, 1000]), profile=machine())
    assert sum(rig.step(counts) for _ in range(20)) > 300
    assert rig.placement[0] == 0


def test_it_balances_when_a_few_pages_have_all_the_traffic():
    rig = Rig("cxl-aware", layout_of(50, [50, 50]), profile=machine())
    _, speeds = rig.run(np.full(50, 1 / 50), 50)
    assert speeds[25:].mean() > 0.95 * best_split(machine()).gb_per_s


@pytest.mark.parametrize(("pages", "is_promoted"), [(500, False), (50_000, True)])
def test_under_load_a_page_with_no_history_is_worth_its_part_of_the_new_reads(pages, is_promoted):
    # 300 pages are read for the first time. The fewer are left, the sooner each will be read too.
    rig, counts = (
        Rig("cxl-aware", layout_of(pages, [100, pages]), latency_ns=[110, 2000]),
        np.zeros(pages),
    )
    counts[100:400], counts[400] = 1, 4
    rig.step(counts)
    assert (rig.placement[400] == 0) == is_promoted
