import pytest

from tests.memory.machines import ONE_EXPANDER, node, pretend_machine, write_files
from tests.support import data
from tierstore._base.sizes import GIB, MIB
from tierstore._memory import devdax, linux, topology


def test_a_captured_sysfs_is_read(monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "SYSFS", data("sysfs-two-nodes"))
    monkeypatch.setattr(topology, "PROCESS_STATUS", tmp_path / "none")
    dram, far = topology.read_nodes().values()
    assert (dram.cpus, far.cpus) == ((0, 1), ())
    assert (dram.memory_tier, far.memory_tier) == (4, 37)
    assert (far.read_latency_ns, far.read_bytes_per_second) == (250, 30 * GIB)
    assert far.distances == {0: 20, 1: 10}
    assert 300 * MIB < far.available_bytes < far.total_bytes <= 512 * MIB
    assert topology.rank_nodes(topology.read_nodes(), [0]) == [(0,), (1,)]
    (device,) = devdax.read_devices()
    assert (device.path, device.number, device.target_node) == ("/dev/dax0.0", "252:0", 1)
    assert (device.size_bytes, device.alignment_bytes) == (254 * MIB, 2 * MIB)
    assert topology.huge_page_mode() == "always"


def test_a_machine_without_sysfs_has_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "SYSFS", tmp_path / "none")
    assert topology.read_nodes() == {}
    assert devdax.read_devices() == []
    assert topology.huge_page_mode() is None
    assert topology.cpu_cache_bytes([0]) is None
    assert topology.core_count([0, 1]) == 2


@pytest.mark.parametrize(
    ("text", "numbers"), [("", ()), ("3\n", (3,)), ("0-2,8,10-11\n\0", (0, 1, 2, 8, 10, 11))]
)
def test_kernel_lists(text, numbers):
    assert topology.parse_list(text) == numbers


def test_a_nodes_page_cache_counts_as_available(monkeypatch, tmp_path):
    lines = {"MemTotal": 8 << 20, "MemFree": 1 << 20, "Inactive(file)": 4 << 20, "Shmem": 2 << 20}
    meminfo = "\n".join(f"Node 1 {name}:  {kib} kB" for name, kib in lines.items())
    files = {"devices/system/node/node1/meminfo": meminfo}
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER, files=files)
    assert 4.8 * GIB < topology.node_available_bytes(1) < 5 * GIB


def test_shared_caches_and_cores_are_counted_once(monkeypatch, tmp_path):
    for cpu in range(8):
        write_files(
            tmp_path / f"devices/system/cpu/cpu{cpu}",
            {
                "topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}",
                "cache/index2/level": 2,
                "cache/index2/size": "1024K",
                "cache/index3/level": 3,
                "cache/index3/size": "32768K",
                "cache/index3/shared_cpu_list": f"{cpu & ~3}-{cpu | 3}",
            },
        )
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    assert topology.cpu_cache_bytes(range(8)) == 64 * MIB
    assert topology.core_count(range(8)) == 4


def test_version_2_limits_come_from_the_tightest_ancestor(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/memory.max": 1000,
        "sys/fs/cgroup/pod/memory.current": 900,
        "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 100\ninactive_file 200",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
    }
    write_files(tmp_path, files)
    assert topology.cpu_quota(tmp_path) == 2.5
    assert topology.memory_headroom_bytes(tmp_path) == 400


def test_version_1_limits_are_found_where_a_container_mounts_its_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n0::/",
        "proc/self/mountinfo": "1 0 0:1 /docker/a:b /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/a:b /cg/memory ro - cgroup cgroup rw,memory",
        "cg/cpu/cpu.cfs_quota_us": 50000,
        "cg/cpu/cpu.cfs_period_us": 100000,
        "cg/memory/memory.limit_in_bytes": 1000,
        "cg/memory/memory.usage_in_bytes": 700,
        "cg/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
    }
    write_files(tmp_path, files)
    assert topology.cpu_quota(tmp_path) == 0.5
    assert topology.memory_headroom_bytes(tmp_path) == 350
    unlimited = {"cg/cpu/cpu.cfs_quota_us": -1, "cg/memory/memory.limit_in_bytes": 2**63 - 4096}
    write_files(tmp_path, unlimited)
    assert topology.cpu_quota(tmp_path) is None
    assert topology.memory_headroom_bytes(tmp_path) is None


def test_no_control_groups_mean_no_limits(tmp_path):
    assert topology.cpu_quota(tmp_path) is None
    assert topology.memory_headroom_bytes(tmp_path) is None


def test_memory_high_is_a_limit_too(tmp_path):
    files = {
        "proc/self/cgroup": "0::/app",
        "proc/self/mountinfo": "30 20 0:26 / /cg rw - cgroup2 cgroup2 rw",
        "cg/app/memory.max": 1000,
        "cg/app/memory.high": 700,
        "cg/app/memory.current": 500,
    }
    write_files(tmp_path, files)
    assert topology.memory_headroom_bytes(tmp_path) == 200


def test_free_memory_counts_only_the_nodes_that_the_cpuset_allows(monkeypatch, tmp_path):
    machine = {0: node("10 20", cpus="0-1", gib=1), 1: node("20 10", gib=64)}
    pretend_machine(monkeypatch, tmp_path, machine, allowed="0")
    assert linux.available_memory_bytes() <= topology.node_available_bytes(0) < GIB
