"""What a store would find on this machine, and what stands in its way."""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tierstore._base.errors import CapacityError, TierStoreError
from tierstore._base.sizes import HUGE_PAGE_BYTES, MIB
from tierstore._flash import queues
from tierstore._kernels.inspection import inspect_kernel
from tierstore._memory import linux, topology
from tierstore._store import internal
from tierstore._store.store import Store
from tierstore._store.tier import Tier, discover_tiers

_TRIAL_BYTES, _TRIAL_DIM = 16 * MIB, 128
_MBIND_ERRORS = {
    "EPERM": (
        "mbind is forbidden",
        "Give the container CAP_SYS_NICE (docker run --cap-add SYS_NICE).",
    ),
    "ENOSYS": (
        "This kernel or sandbox does not implement mbind",
        "Run on a kernel built with CONFIG_NUMA, outside any sandbox that hides the call.",
    ),
}


@dataclass(frozen=True)
class Problem:
    """Something that keeps a store from memory or speed, and what to do about it."""

    problem: str
    cure: str


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What the kernel offers this process."""

    cpus: list[int]
    cpu_quota: float | None
    default_threads: int
    available_bytes: int | None
    nodes: list[topology.Node]
    devices: list[topology.Device]
    mbind: bool
    mbind_error: str | None
    """Why it fails, such as ``"EPERM"``."""
    move_pages: bool
    huge_page_mode: str | None


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """What the pooling loop for one kind of row was really compiled to."""

    dtype: str
    dim: int
    cpu: str
    vector_bits: int
    instructions: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """All that ``tierstore doctor`` reports."""

    machine: Machine
    kernel: Kernel
    flash_engine: str | None
    """How a direct flash tier would read: io_uring, aio or pread. None if it could not."""
    huge_page_share: dict[str, float]
    """For each discovered tier, how much of a small real store's arena got huge pages."""
    problems: list[Problem]
    tiers: str
    """Python source for the `tiers` argument."""


def diagnose(dtype: str, dim: int) -> Diagnosis:
    """Look the machine over. Devices are neither opened nor locked."""
    report = inspect_kernel(dtype, dim)
    kernel = Kernel(
        dtype=dtype,
        dim=dim,
        cpu=report.cpu,
        vector_bits=report.vector_bits,
        instructions=report.instructions,
    )
    machine, tiers = read_machine(), discover_tiers()
    problems, shares = list(find_problems(machine)), {}
    for tier in tiers:
        try:
            shares[tier.name] = _huge_page_share(tier)
        except CapacityError as error:
            problems.append(Problem(f"A small store does not fit: {error}.", "Free some memory."))
    problems += huge_page_problems(machine.huge_page_mode, shares)
    engine, trouble = _flash_engine()
    return Diagnosis(
        machine=machine,
        kernel=kernel,
        flash_engine=engine,
        huge_page_share=shares,
        problems=problems + trouble,
        tiers=suggest_tiers(tiers, machine.devices),
    )


def read_machine() -> Machine:
    """Read the topology, and try the calls that containers forbid."""
    nodes = list(topology.read_nodes().values())
    written, mbind_error = np.ones(1), _mbind_error(_usable(nodes))
    return Machine(
        cpus=linux.allowed_cpus(),
        cpu_quota=topology.cpu_quota(),
        default_threads=linux.default_thread_count(),
        available_bytes=linux.available_memory_bytes(),
        nodes=nodes,
        devices=topology.read_devices(),
        mbind=bool(_usable(nodes)) and mbind_error is None,
        mbind_error=mbind_error,
        move_pages=linux.nodes_of(written.ctypes.data)[0] not in (-errno.EPERM, -errno.ENOSYS),
        huge_page_mode=topology.huge_page_mode(),
    )


def find_problems(machine: Machine) -> Iterator[Problem]:
    """Yield what keeps a store from the machine's nodes and devices."""
    if machine.mbind_error is not None:
        other = f"mbind fails with {machine.mbind_error}", "Check the process's cpuset and limits."
        cause, cure = _MBIND_ERRORS.get(machine.mbind_error, other)
        if len(_usable(machine.nodes)) == 1:
            cure += " With one node, nothing is lost without it."
        yield Problem(f"{cause}, so no tier can be put on a node.", cure)
    for node in machine.nodes:
        if node.total_bytes and not node.allowed:
            yield Problem(
                f"The process's cpuset forbids node {node.id}.",
                "Add it to cpuset.mems (docker run --cpuset-mems).",
            )
    for device in machine.devices:
        yield from _device_problems(device, machine.nodes)
    far_memory = any(node.total_bytes and not node.cpus for node in machine.nodes)
    if not far_memory and not machine.devices and (expanders := topology.cxl_expanders()):
        yield Problem(
            f"The CXL devices {', '.join(expanders)} give no node and no dax device.",
            "Make a region of them with `cxl create-region`.",
        )
    if far_memory and topology.demotes_pages():
        yield Problem(
            "When DRAM runs short the kernel demotes pages, a store's DRAM tier among them.",
            "Leave DRAM some room, or write false to /sys/kernel/mm/numa/demotion_enabled.",
        )


def huge_page_problems(mode: str | None, shares: dict[str, float]) -> list[Problem]:
    """Return a problem if most of some tier lies on small pages."""
    if mode is None or not (poor := [name for name, share in shares.items() if share < 0.5]):
        return []
    cure = (
        "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled."
        if mode == "never"
        else "Write madvise to /sys/kernel/mm/transparent_hugepage/defrag and 1 to "
        "/proc/sys/vm/compact_memory, and check THP_enabled in /proc/self/status."
    )
    return [Problem(f"Few huge pages in {', '.join(poor)}: large tables will be slower.", cure)]


def suggest_tiers(discovered: tuple[Tier, ...], devices: list[topology.Device]) -> str:
    """Return the tiers to ask for, as Python source.

    They are the discovered ones, and the devices that can be mapped. If that is DRAM alone, flash
    is the slower tier.
    """
    tiers = list(discovered)
    tiers += [
        Tier(os.path.basename(device.path), device=device.path)
        for device in devices
        if device.driver == "device_dax" and os.access(device.path, os.R_OK | os.W_OK)
    ]
    if len(tiers) == 1:
        tiers = [Tier("dram", "10%"), Tier("flash", path="/var/tmp")]
    return f"[{', '.join(f'ts.{tier!r}' for tier in tiers)}]"


def _usable(nodes: list[topology.Node]) -> tuple[int, ...]:
    return tuple(node.id for node in nodes if node.total_bytes and node.allowed)


def _mbind_error(nodes: tuple[int, ...]) -> str | None:
    with contextlib.closing(linux.reserve(linux.PAGE_BYTES, huge_pages=False)) as page:
        try:
            if nodes:
                linux.set_node_policy(page.address, page.size_bytes, "bind", nodes)
        except OSError as error:
            return errno.errorcode.get(error.errno or 0, "an unknown error")
    return None


def _flash_engine() -> tuple[str | None, list[Problem]]:
    try:
        engine = queues.process_queues().engine
    except TierStoreError as error:
        cure = f"Correct or unset {queues.ENGINE_VARIABLE}."
        return None, [Problem(f"No direct flash tier can be read: {error}.", cure)]
    if engine != "pread":
        return engine, []
    return engine, [
        Problem(
            "A direct flash tier would read one block at a time, which is several times slower.",
            f"Allow io_uring, or raise fs.aio-max-nr, and unset {queues.ENGINE_VARIABLE}.",
        )
    ]


def _device_problems(device: topology.Device, nodes: list[topology.Node]) -> Iterator[Problem]:
    name = os.path.basename(device.path)
    if device.driver == "kmem":
        if not any(node.id == device.target_node and node.total_bytes for node in nodes):
            yield Problem(
                f"{name} is system RAM, but none of it is online.",
                f"Run `daxctl online-memory {name}`.",
            )
    elif device.driver is None:
        yield Problem(
            f"{name} is disabled.",
            f"Run `daxctl enable-device {name}`. A container then needs --device {device.path}.",
        )
    elif not os.path.exists(device.path):
        yield Problem(
            f"{device.path} is missing, though the kernel has the device.",
            f"Pass it to the container (docker run --device {device.path}).",
        )
    elif not os.access(device.path, os.R_OK | os.W_OK):
        yield Problem(
            f"This user may not read and write {device.path}.",
            "Change its group and mode, with a udev rule so that it lasts.",
        )


def _huge_page_share(tier: Tier) -> float:
    rows = np.broadcast_to(np.float32(1), (_TRIAL_BYTES // (4 * _TRIAL_DIM), _TRIAL_DIM))
    with Store({"trial": rows}, [tier], "static", interval_seconds=None, threads=1) as store:
        step = HUGE_PAGE_BYTES // (4 * _TRIAL_DIM)
        addresses = [internal.row_address(store, "trial", row) for row in range(0, len(rows), step)]
        starts = {address - address % HUGE_PAGE_BYTES for address in addresses}
        span_bytes = max(starts) + HUGE_PAGE_BYTES - min(starts)
        huge_bytes = linux.huge_page_bytes(min(starts), span_bytes)
    return min(huge_bytes / (len(starts) * HUGE_PAGE_BYTES), 1.0)
