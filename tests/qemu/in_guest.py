"""Checks that test_guest.py runs inside the guest, against a real kernel.

Node 0 has the CPUs and 2 GiB, node 1 has 512 MiB and no CPUs, and the device has 254 MiB.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.processes import run, run_here, wait_until
from tierstore._base.sizes import MIB
from tierstore._calibration import diagnosis
from tierstore._calibration.profiling import compile_traffic
from tierstore._kernels.inspection import KernelReport
from tierstore._memory import devdax, linux, topology
from tierstore._memory.probes import compile_probes

DEVICE = "/dev/dax0.0"
ROWS, DIM = 16384, 128
WEIGHTS = np.random.default_rng(0).integers(-99, 99, (ROWS, DIM)).astype(np.float32)
DRAM = ts.Tier("dram", "25%", node=0)
ON_NODE, ON_DEVICE = ts.Tier("cxl", node=1), ts.Tier("dax", device=DEVICE)
CGROUPS = Path("/sys/fs/cgroup")
owned = {}  # in a forked owner: its store, by name


def build(tiers, weights=WEIGHTS, share=None):
    options = {"interval_seconds": None, "sample_rate": 1, "share": share}
    return ts.Store({"t": weights}, tiers, "frequency", **options)


def own(name, tiers):
    owned[name] = build(tiers, share=name)
    return os.getpid()


def ask_owner(name, method, *arguments):
    getattr(owned[name], method)(*arguments)


def of_size(size_bytes):
    return np.broadcast_to(np.float32(1), (size_bytes // (4 * DIM), DIM))


def addresses(store):
    return np.array([faults.row_address(store, "t", row) for row in range(0, ROWS, 16)])


def assert_lookups_are_right(store, weights=WEIGHTS):
    bags = np.random.default_rng(1).permutation(ROWS).reshape(-1, 8)
    np.testing.assert_array_equal(store.lookup("t", bags), weights[bags].sum(axis=1))


def assert_the_kernel_confirms_the_placement(store, slower):
    tiers, places = store.placement("t")[::16], addresses(store)
    if slower.device is None:
        np.testing.assert_array_equal(linux.nodes_of(places), tiers)
        return
    on_device = np.zeros(len(places), bool)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(DEVICE):
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            on_device |= (start <= places) & (places < end)
    np.testing.assert_array_equal(on_device, tiers == 1)


def promote_cold_rows(store, rebalance=None):
    """Make rows of the slow tier hot. Return them, and the rows that they pushed out."""
    before = store.placement("t")
    hot = np.flatnonzero(before == 1)[-1024:]
    for _ in range(2):
        store.lookup("t", [np.roll(hot, turn) for turn in range(20)])  # equal bags count once
        (rebalance or store.rebalance)()
    after = store.placement("t")
    demoted = np.flatnonzero((before == 0) & (after == 1))
    assert (after[hot] == 0).all() and len(demoted)
    return hot, demoted


def compile_all():
    """Run on the host what the guest will run, to fill the cache of compiled code."""
    with build([ts.Tier("dram", "25%"), ts.Tier("cxl", emulated=True)]) as store:
        assert_lookups_are_right(store)
        promote_cold_rows(store)
        store.update("t", [0], WEIGHTS[:1])
        store.reload({"t": WEIGHTS})
        store.stats()
    with ts.Store({"t": WEIGHTS}) as store:
        store.rebalance()
    compile_probes()
    compile_traffic()


def container(name, settings):
    """Make a control group, and return the file that a process joins it by."""
    (CGROUPS / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
    (CGROUPS / name).mkdir()
    for setting, value in settings.items():
        (CGROUPS / name / setting).write_text(value)
    return CGROUPS / name / "cgroup.procs"


@contextlib.contextmanager
def in_container(name, settings):
    container(name, settings).write_text("0")
    try:
        yield
    finally:
        (CGROUPS / "cgroup.procs").write_text("0")


def raises_in_a_fork(action, message):
    if (child := os.fork()) == 0:
        try:
            action()
        except ts.TierStoreError as error:
            os._exit(0 if message in str(error) else 2)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_discovery_finds_the_node_and_the_device():
    assert faults.default_tiers() == (ts.Tier("dram", node=0), ON_NODE)
    assert [(each.path, each.driver) for each in devdax.read_devices()] == [(DEVICE, "device_dax")]
    with ts.Store({"t": WEIGHTS}) as store:
        assert_lookups_are_right(store)


def test_the_kernel_confirms_each_rows_node_before_and_after_a_migration():
    with build([DRAM, ON_NODE]) as store:
        before = linux.nodes_of(addresses(store))
        np.testing.assert_array_equal(before, store.placement("t")[::16])
        assert_lookups_are_right(store)
        promote_cold_rows(store)
        after = linux.nodes_of(addresses(store))
        np.testing.assert_array_equal(after, store.placement("t")[::16])
        assert set(after - before) == {-1, 0, 1}
        assert_lookups_are_right(store)
        assert all(tier.latency_ns > 0 for tier in store.stats().tiers.values())


def test_rows_on_the_device_are_read_moved_and_updated():
    with build([DRAM, ON_DEVICE]) as store:
        assert_lookups_are_right(store)
        _, demoted = promote_cold_rows(store)
        weights = WEIGHTS.copy()
        weights[demoted[0]] = 12345
        store.update("t", demoted[:1], weights[demoted[:1]])
        assert_lookups_are_right(store, weights)
        assert_the_kernel_confirms_the_placement(store, ON_DEVICE)
    assert DEVICE not in Path("/proc/self/maps").read_text()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_device_serves_one_store_and_one_process():
    with build([DRAM, ON_DEVICE]) as store:
        with pytest.raises(ts.TierStoreError, match="in use"):
            build([DRAM, ON_DEVICE])
        assert raises_in_a_fork(lambda: faults.backing_of(ON_DEVICE), "in use")
        assert raises_in_a_fork(lambda: store.lookup("t", [[0]]), "fork")
        assert_lookups_are_right(store)
    build([DRAM, ON_DEVICE]).close()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("slower", [ON_NODE, ON_DEVICE], ids=["node", "device"])
def test_another_process_reads_through_moves_a_reload_and_a_new_owner(slower):
    name, tiers, stop = slower.name, [DRAM, slower], threading.Event()

    def keep_reading():
        while not stop.wait(0.005):
            added = store.lookup("t", np.arange(0, ROWS, 64)[:, None]) - WEIGHTS[::64]
            assert added.min() == added.max() in (0, 1, 2)

    def check(weights):
        assert_lookups_are_right(store, weights)
        assert_the_kernel_confirms_the_placement(store, slower)

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as owner:
        pid = owner.submit(own, name, tiers).result()
        with ts.Store.attach(name) as store, ThreadPoolExecutor(1) as beside:
            check(WEIGHTS)
            hot, _ = promote_cold_rows(
                store, lambda: owner.submit(ask_owner, name, "rebalance").result()
            )
            check(WEIGHTS)
            assert store.stats().tiers["dram"].huge_page_share > 0.9
            reading = beside.submit(keep_reading)
            try:
                owner.submit(ask_owner, name, "reload", {"t": WEIGHTS + 1}).result()
                check(WEIGHTS + 1)
                assert not store.placement("t")[hot].any()
                os.kill(pid, signal.SIGKILL)
                owner.shutdown()
                assert store.stats().owner_pid is None
                check(WEIGHTS + 1)
                with build(tiers, WEIGHTS + 2, share=name):
                    wait_until(lambda: store.stats().owner_pid == os.getpid())
                    check(WEIGHTS + 2)
            finally:
                stop.set()
            reading.result()
    assert os.listdir("/dev/shm") == []
    assert DEVICE not in Path("/proc/self/maps").read_text()


def test_too_little_shared_memory_is_an_error_and_a_failed_reload_changes_nothing():
    run("mount", "-t", "tmpfs", "-o", "size=64M", "tmpfs", "/dev/shm")
    try:
        with pytest.raises(MemoryError, match="--shm-size"):
            build([DRAM, ON_NODE], of_size(100 * MIB), share="small")
        with build([DRAM, ON_NODE], share="small") as store:
            with pytest.raises(MemoryError, match="--shm-size"):
                store.reload({"t": of_size(40 * MIB)})
            assert_lookups_are_right(store)
    finally:
        run("umount", "--lazy", "/dev/shm")


@pytest.mark.parametrize("slower", [ON_NODE, ON_DEVICE])
def test_an_empty_tier_has_a_latency_so_that_a_policy_can_start_to_use_it(slower):
    with build([ts.Tier("dram", node=0), slower]) as store:
        assert not store.placement("t").any()
        assert_lookups_are_right(store)
        store.rebalance()
        assert all(tier.latency_ns > 0 for tier in store.stats().tiers.values())


def test_several_nodes_are_interleaved():
    with build([ts.Tier("both", node=[0, 1])]) as store:
        assert 0.25 <= linux.nodes_of(addresses(store)).mean() <= 0.75


@pytest.mark.parametrize("place", [{"node": 1}, {"device": DEVICE}])
def test_an_oversized_tier_raises(place):
    with pytest.raises(MemoryError, match="far"):
        build([DRAM, ts.Tier("far", "1GiB", **place)])
    with pytest.raises(MemoryError):
        build([ts.Tier("dram", "1MiB"), ts.Tier("far", **place)], of_size(700 * MIB))
    with build([DRAM, ts.Tier("far", **place)]) as store:
        assert_lookups_are_right(store)


def test_a_node_that_fills_up_after_the_check_is_an_error_and_no_oom_kill(monkeypatch):
    backing = faults.backing_of(ON_NODE)
    monkeypatch.setattr(backing, "available_bytes", lambda: 1 << 40)
    with contextlib.closing(linux.reserve(600 * MIB)) as memory:
        backing.attach(memory.address, memory.size_bytes)
        with pytest.raises(MemoryError, match="could not put it on node 1"):
            backing.commit(memory.address, memory.size_bytes)
        assert linux.nodes_of(memory.address)[0] < 0
        # What the node says that it has can really be had.
        size_bytes = topology.node_available_bytes(1) // (2 * MIB) * 2 * MIB
        assert size_bytes > 300 * MIB
        backing.commit(memory.address, size_bytes)
        assert (linux.nodes_of(memory.address + np.arange(0, size_bytes, MIB)) == 1).all()


def test_a_node_full_of_page_cache_still_takes_a_tier():
    join = container("far", {"cpuset.mems": "1"})
    reader = f'echo 0 >{join}; dd if="$LARGE_FILE" of=/dev/null bs=1M status=none'
    run("sh", "-ec", reader)
    meminfo = topology.read_counters(topology.SYSFS / "devices/system/node/node1/meminfo")
    assert meminfo["MemFree"] < 150 * MIB
    with build([ON_NODE], of_size(200 * MIB)) as store:
        rows = range(0, store.tables["t"].rows, 256)
        assert (linux.nodes_of([faults.row_address(store, "t", row) for row in rows]) == 1).all()


def test_a_missing_or_forbidden_node_raises():
    with pytest.raises(ValueError, match="node 2 does not exist"):
        build([DRAM, ts.Tier("cxl", node=2)])
    with in_container("near", {"cpuset.mems": "0"}):
        with pytest.raises(ValueError, match="cpuset forbids node 1"):
            build([DRAM, ON_NODE])
        assert faults.default_tiers() == (ts.Tier("dram"),)


def test_a_containers_limits_are_respected():
    with in_container("small", {"memory.max": "200M", "cpu.max": "150000 100000"}):
        assert linux.default_thread_count() == 1
        with pytest.raises(MemoryError):
            build([ts.Tier("dram")], of_size(400 * MIB))
        # Each of these tiers would fit alone.
        with pytest.raises(MemoryError):
            build([ts.Tier("dram", "50%"), ts.Tier("far", emulated=True)], of_size(240 * MIB))


def test_doctor_prints_tiers_that_work(monkeypatch, capsys):
    # Reading the assembly compiles afresh, which takes the guest half a minute. The host tests it.
    monkeypatch.setattr(diagnosis, "inspect_kernel", lambda *row: KernelReport("", 32, (), ""))
    assert run_here("doctor", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["machine"]["mbind"] and report["machine"]["move_pages"]
    tiers = eval(report["tiers"], {"ts": ts})
    assert [(tier.node, tier.device) for tier in tiers] == [(0, None), (1, None), (None, DEVICE)]
    with build(tiers) as store:
        assert_lookups_are_right(store)


def test_calibrate_measures_nodes_and_leaves_a_device_as_it_was(capsys):
    def device_contents():
        with contextlib.closing(faults.backing_of(ON_DEVICE)) as backing:
            memory = linux.reserve(8 * MIB)
            backing.attach(memory.address, memory.size_bytes)
            with contextlib.closing(memory):
                return memory.array(np.uint8).tobytes()

    before = device_contents()
    tiers = ["--tier", "dram=0", "--tier", "cxl=1", "--tier", f"dax={DEVICE}"]
    assert run_here("calibrate", *tiers, "--size", "8MiB", "--seconds", "0.02", "--json") == 0
    profile = json.loads(capsys.readouterr().out)["profile"]
    assert [tier["name"] for tier in profile["tiers"]] == ["dram", "cxl", "dax"]
    assert device_contents() == before
