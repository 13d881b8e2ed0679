"""What the process's control groups, version 1 or 2, allow it of CPU time and memory."""

import functools
from pathlib import Path, PurePosixPath

# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 1 << 60


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return how many CPUs' worth of time the tightest group allows, or None for no limit."""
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
    """Return how much more the tightest group allows, or None for no limit.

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


def read_counters(path: Path) -> dict[str, int]:
    """Return the ``name value`` lines of a file such as meminfo. Kilobytes become bytes."""
    counters = {}
    for line in read_text(path).splitlines():
        words = line.removesuffix(" kB").split()
        if len(words) >= 2 and words[-1].isdigit():
            counters[words[-2].rstrip(":")] = int(words[-1]) * (1024 if line.endswith("kB") else 1)
    return counters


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
