"""What a store would find on this machine, and what stands in its way."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._base.errors import CapacityError, TierStoreError
from tierstore._base.sizes import MIB
from tierstore._flash import queues
from tierstore._kernels.inspection import inspect_kernel
from tierstore._memory import linux, numa, topology
from tierstore._memory.backing import Problem, memory_kinds
from tierstore._memory.devdax import Device, read_devices
from tierstore._store.store import Store
from tierstore._store.tier import Tier, discover_tiers

_TRIAL_BYTES, _TRIAL_DIM = 16 * MIB, 128


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What the kernel offers this process."""

    cpus: list[int]
    cpu_quota: float | None
    default_threads: int
    available_bytes: int | None
    nodes: list[topology.Node]
    devices: list[Device]
    mbind: bool
    mbind_error: str | None
    """Why it fails, such as ``"EPERM"``."""
    move_pages: bool
    huge_page_mode: str | None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """All that ``tierstore doctor`` reports."""

    machine: Machine
    kernel: dict[str, Any]
    """What the pooling loop for one kind of row was really compiled to."""
    flash_engine: str | None
    """How a direct flash tier would read: io_uring, aio or pread. None if it could not."""
    huge_page_share: dict[str, float]
    """For each discovered tier, how much of a small real store's arena got huge pages."""
    problems: list[Problem]
    tiers: str
    """Python source for the `tiers` argument."""


def diagnose(dtype: str, dim: int) -> Diagnosis:
    """Look the machine over. Devices are neither opened nor locked."""
    kernel = {"dtype": dtype, "dim": dim, **vars(inspect_kernel(dtype, dim))}
    del kernel["assembly"]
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
        tiers=suggest_tiers(tiers),
    )


def read_machine() -> Machine:
    """Read the topology, and try the calls that containers forbid."""
    nodes = list(topology.read_nodes().values())
    usable = [node.id for node in nodes if node.total_bytes and node.allowed]
    written, error = np.ones(1), numa.binding_error(usable)
    return Machine(
        cpus=linux.allowed_cpus(),
        cpu_quota=topology.cpu_quota(),
        default_threads=linux.default_thread_count(),
        available_bytes=linux.available_memory_bytes(),
        nodes=nodes,
        devices=read_devices(),
        mbind=bool(usable) and error is None,
        mbind_error=errno.errorcode.get(error.errno or 0, "an unknown error") if error else None,
        move_pages=linux.nodes_of(written.ctypes.data)[0] not in (-errno.EPERM, -errno.ENOSYS),
        huge_page_mode=topology.huge_page_mode(),
    )


def find_problems(machine: Machine) -> Iterator[Problem]:
    """Yield what keeps a store from the machine's memory."""
    for kind in memory_kinds().values():
        yield from kind.find_problems()
    far_memory = any(node.total_bytes and not node.cpus for node in machine.nodes)
    if not far_memory and not machine.devices and (expanders := topology.cxl_expanders()):
        yield Problem(
            f"The CXL devices {', '.join(expanders)} give no node and no dax device.",
            "Make a region of them with `cxl create-region`.",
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


def suggest_tiers(discovered: tuple[Tier, ...]) -> str:
    """Return the tiers to ask for, as Python source.

    They are the discovered ones, and those that each kind of memory suggests. If that is DRAM
    alone, flash is the slower tier.
    """
    tiers = list(discovered)
    for option, kind in memory_kinds().items():
        tiers += [Tier(name, **{option: place}) for name, place in kind.suggest_places().items()]
    if len(tiers) == 1:
        tiers = [Tier("dram", "10%"), Tier("flash", path="/var/tmp")]
    return f"[{', '.join(f'ts.{tier!r}' for tier in tiers)}]"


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


def _huge_page_share(tier: Tier) -> float:
    rows = np.broadcast_to(np.float32(1), (_TRIAL_BYTES // (4 * _TRIAL_DIM), _TRIAL_DIM))
    with Store({"trial": rows}, [tier], "static", interval_seconds=None, threads=1) as store:
        return store.stats().tiers[tier.name].huge_page_share or 0.0
