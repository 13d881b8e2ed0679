"""What /sys and /proc say of the machine: its nodes and CPUs, and a container's limits."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tierstore._base.sizes import KIB, MIB

SYSFS = Path("/sys")
PROCESS_STATUS = Path("/proc/self/status")
# Version 1 of control groups writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 1 << 60


@dataclass(frozen=True, kw_only=True)
class Node:
    """A NUMA node. Latency and bandwidth are the firmware's claims, not measurements."""

    id: int
    cpus: tuple[int, ...]
    total_bytes: int
    available_bytes: int
    allowed: bool
    """False if the process's cpuset forbids the node's memory."""
    distances: dict[int, int]
    memory_tier: int | None
    """The kernel's ranking; lower is faster."""
    read_latency_ns: int | None
    read_bytes_per_second: int | None


def read_nodes() -> dict[int, Node]:
    """Return the online nodes by id, which can have gaps; none on a machine without NUMA."""
    root = SYSFS / "devices/system/node"
    online = parse_list(read_text(root / "online"))
    allowed = _allowed_nodes()
    ranks = {
        node: int(folder.name.removeprefix("memory_tier"))
        for folder in (SYSFS / "devices/virtual/memory_tiering").glob("memory_tier[0-9]*")
        for node in parse_list(read_text(folder / "nodelist"))
    }
    nodes = {}
    for node in online:
        folder = root / f"node{node}"
        distances = map(int, read_text(folder / "distance").split())
        mib_per_second = read_int(folder / "access0/initiators/read_bandwidth")
        nodes[node] = Node(
            id=node,
            cpus=parse_list(read_text(folder / "cpulist")),
            total_bytes=read_counters(folder / "meminfo").get("MemTotal", 0),
            available_bytes=node_available_bytes(node),
            allowed=allowed is None or node in allowed,
            distances=dict(zip(online, distances, strict=False)),
            memory_tier=ranks.get(node),
            read_latency_ns=read_int(folder / "access0/initiators/read_latency") or None,
            read_bytes_per_second=mib_per_second * MIB if mib_per_second else None,
        )
    return nodes


def node_available_bytes(node: int) -> int:
    """Return a node's free memory and page cache, less what the kernel keeps for itself."""
    memory = read_counters(SYSFS / f"devices/system/node/node{node}/meminfo")
    usable = sum(memory.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)"))
    # Allocations spill to other nodes below the watermarks: a few percent of a small node, and
    # about 0.3% of a large one.
    total = memory.get("MemTotal", 0)
    return max(usable - min(total // 16, 128 * MIB) - total // 256, 0)


def cpuset_available_bytes() -> int | None:
    """Return what the nodes that the process may use have left, or None if it may use all."""
    online = parse_list(read_text(SYSFS / "devices/system/node/online"))
    if len(online) < 2 or (allowed := _allowed_nodes()) is None or set(online) <= set(allowed):
        return None
    return sum(map(node_available_bytes, allowed))


def rank_nodes(nodes: dict[int, Node], cpus: Collection[int]) -> list[tuple[int, ...]]:
    """Return the usable nodes in groups, fastest first.

    First come the nodes of `cpus`. Then come the memory-only nodes that are nearer to those than
    to any other CPUs, a group for each of the kernel's memory tiers.
    """
    hosts = [node for node in nodes.values() if node.cpus]
    ours = [node for node in hosts if not set(node.cpus).isdisjoint(cpus)]
    local = [node for node in ours if node.total_bytes and node.allowed]
    if not local:
        return []
    groups: dict[int, list[int]] = {}
    for node in nodes.values():
        if node.cpus or not node.total_bytes or not node.allowed or _is_faster(node, local[0]):
            continue
        if _distance(node, ours) == _distance(node, hosts):
            groups.setdefault(node.memory_tier or 0, []).append(node.id)
    return [tuple(node.id for node in local), *(tuple(groups[rank]) for rank in sorted(groups))]


def huge_page_mode() -> str | None:
    """Return the setting of transparent huge pages: always, madvise or never."""
    words = read_text(SYSFS / "kernel/mm/transparent_hugepage/enabled").split()
    return next((word.strip("[]") for word in words if word.startswith("[")), None)


def demotes_pages() -> bool:
    """Return whether the kernel moves cold pages to slower nodes, which it does to bound ones."""
    return read_text(SYSFS / "kernel/mm/numa/demotion_enabled") in ("true", "1")


def cxl_expanders() -> list[str]:
    """Return the CXL memory devices that the kernel knows, whether or not they are set up."""
    return sorted(path.name for path in (SYSFS / "bus/cxl/devices").glob("mem[0-9]*"))


def cpu_cache_bytes(cpus: Collection[int]) -> int | None:
    """Return the total size of the last-level caches of `cpus`."""
    caches: dict[int, dict[str, int]] = {}
    for cpu in cpus:
        for folder in (SYSFS / f"devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            kib = read_text(folder / "size").removesuffix("K")
            if kib.isdigit() and (level := read_int(folder / "level")):
                sharers = read_text(folder / "shared_cpu_list")
                caches.setdefault(level, {})[sharers] = int(kib) * KIB
    return sum(caches[max(caches)].values()) if caches else None


def core_count(cpus: Collection[int]) -> int:
    """Return how many cores `cpus` lie on: the hardware threads of one share its load buffers."""
    folder = SYSFS / "devices/system/cpu"
    return len({read_text(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus})


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return how many CPUs' worth of time the tightest control group allows, or None."""
    quotas = []
    for group in _groups("cpu", root):
        words = read_text(group / "cpu.max").split() or [
            read_text(group / "cpu.cfs_quota_us"),
            read_text(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom_bytes(root: Path = Path("/")) -> int | None:
    """Return how much more the tightest control group allows, or None.

    The page cache counts as room: the kernel drops it before it kills anything.
    """
    headrooms = []
    for group in _groups("memory", root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),  # past it, the kernel stalls the process
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = read_text(group / limit_file)
            if limit.isdigit() and int(limit) < _UNLIMITED_BYTES:
                stat = read_counters(group / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                used = int(read_text(group / usage_file) or 0) - cache
                headrooms.append(max(int(limit) - max(used, 0), 0))
    return min(headrooms, default=None)


def read_text(path: Path) -> str:
    """Return a kernel file's text, stripped; empty if it is missing or hidden from us."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    """Return the number in a kernel file, or None."""
    text = read_text(path)
    return int(text) if text.isdigit() else None


def read_counters(path: Path) -> dict[str, int]:
    """Return the ``name value`` lines of a file such as meminfo. Kilobytes become bytes."""
    counters = {}
    for line in read_text(path).splitlines():
        words = line.removesuffix(" kB").split()
        if len(words) >= 2 and words[-1].isdigit():
            counters[words[-2].rstrip(":")] = int(words[-1]) * (1024 if line.endswith("kB") else 1)
    return counters


def parse_list(text: str) -> tuple[int, ...]:
    """Return the numbers of a kernel list such as ``0-3,8``."""
    spans = [part.split("-") for part in text.strip("\0\n\t ").split(",") if part]
    return tuple(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))


def _groups(controller: str, root: Path) -> list[Path]:
    """Return the folders of the process's group and of its ancestors, whose limits bind it too."""
    return _find_groups(controller, root, read_text(root / "proc/self/cgroup"))


@functools.lru_cache(maxsize=8)
def _find_groups(controller: str, root: Path, membership: str) -> list[Path]:
    # Mounts are slow to read, so they are read again only if the process has changed groups.
    memberships: dict[str, PurePosixPath] = {}
    for line in membership.splitlines():
        _, names, path = line.split(":", 2)
        memberships |= dict.fromkeys(names.split(","), PurePosixPath(path))
    # Version 2 lists no controller names, and has a controller only if version 1 does not.
    version_1 = controller in memberships
    if (group := memberships.get(controller if version_1 else "")) is None:
        return []
    folders = []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] != ("cgroup" if version_1 else "cgroup2"):
            continue
        if version_1 and controller not in filesystem[-1].split(","):
            continue
        # A container often has its own group mounted as if it were the whole hierarchy.
        inner = group.relative_to(mount[3]) if group.is_relative_to(mount[3]) else PurePosixPath()
        folders += [root / mount[4].lstrip("/") / folder for folder in (inner, *inner.parents)]
    return folders


def _distance(node: Node, hosts: list[Node]) -> int:
    return min(host.distances.get(node.id, 255) for host in hosts)


def _is_faster(node: Node, dram: Node) -> bool:
    """High-bandwidth memory has no CPUs either, and is no slower tier."""
    if node.memory_tier is not None and node.memory_tier < (dram.memory_tier or 0):
        return True
    ours, theirs = dram.read_bytes_per_second, node.read_bytes_per_second
    return ours is not None and theirs is not None and theirs > 2 * ours


def _allowed_nodes() -> tuple[int, ...] | None:
    for line in read_text(PROCESS_STATUS).splitlines():
        if line.startswith("Mems_allowed_list:"):
            return parse_list(line.partition(":")[2])
    return None
