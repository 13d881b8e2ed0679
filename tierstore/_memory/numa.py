"""Memory that is bound to NUMA nodes, which is how Linux usually presents CXL memory."""

import contextlib
import errno
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from tierstore._base.checks import check_int
from tierstore._base.errors import CapacityError, InvalidValueError, TierUnavailableError
from tierstore._memory import linux, topology
from tierstore._memory.backing import Backing, Problem
from tierstore._memory.regions import PRIVATE, Supply

_NODES = re.compile(r"\d{1,9}(\s*,\s*\d{1,9})*", re.ASCII)
_MBIND_ERRORS = {
    "EPERM": (
        "mbind is forbidden",
        "give the container CAP_SYS_NICE (docker run --cap-add SYS_NICE)",
    ),
    "ENOSYS": (
        "this kernel or sandbox does not implement mbind",
        "run on a kernel built with CONFIG_NUMA, outside any sandbox that hides the call",
    ),
}


class NodeBacking(Backing):
    """Memory on one NUMA node, or interleaved over several, as the kernel itself confirms."""

    option, spelling, is_reserved = "node", "N[,N]", True

    def __init__(self, tier_name: str, place: int | tuple[int, ...], beside: Any = None) -> None:
        super().__init__(tier_name)
        self._nodes = nodes = place if isinstance(place, tuple) else (place,)
        if (reason := _why_unusable(nodes)) is not None:
            raise TierUnavailableError(f"tier {tier_name!r}: {reason}")

    @classmethod
    def check_place(cls, what: str, given: object) -> int | tuple[int, ...]:
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if not isinstance(given, Iterable) or isinstance(given, str | bytes):
            return check_int(what, given, 0)
        nodes = tuple(check_int(what, each, 0) for each in given)
        if not nodes or len(set(nodes)) < len(nodes):
            raise InvalidValueError(f"{what} must be one or more distinct nodes, not {list(nodes)}")
        return nodes

    @classmethod
    def parse_place(cls, text: str, *, is_bare: bool = False) -> int | list[int] | None:
        if not _NODES.fullmatch(text):
            return None
        return list(map(int, text.split(","))) if "," in text else int(text)

    @classmethod
    def identify(cls, place: int | tuple[int, ...]) -> frozenset[int]:
        return frozenset(place if isinstance(place, tuple) else (place,))

    @classmethod
    def find_problems(cls) -> Iterator[Problem]:
        nodes = [node for node in topology.read_nodes().values() if node.total_bytes]
        if error := binding_error(usable := [node.id for node in nodes if node.allowed]):
            cause, cure = explain(error)
            if len(usable) == 1:
                cure += ". With one node, nothing is lost without it"
            yield Problem(f"No tier can be put on a node: {cause}.", f"To cure it, {cure}.")
        for node in nodes:
            if not node.allowed:
                yield Problem(
                    f"The process's cpuset forbids node {node.id}.",
                    "Add it to cpuset.mems (docker run --cpuset-mems).",
                )
        if any(not node.cpus for node in nodes) and topology.demotes_pages():
            yield Problem(
                "When DRAM runs short the kernel demotes pages, a store's DRAM tier among them.",
                "Leave DRAM some room, or write false to /sys/kernel/mm/numa/demotion_enabled.",
            )

    def available_bytes(self) -> int:
        on_nodes = sum(map(topology.node_available_bytes, self._nodes))
        # The machine's total is in the second limit, and the container's.
        limit = linux.available_memory_bytes()
        return on_nodes if limit is None else min(on_nodes, limit)

    def attach(self, address: int, size_bytes: int, supply: Supply = PRIVATE) -> None:
        super().attach(address, size_bytes, supply)
        try:
            linux.set_node_policy(address, size_bytes, "bind", self._nodes)
        except OSError as error:
            cause, cure = explain(error)
            raise TierUnavailableError(f"tier {self._tier_name!r}: {cause}: {cure}") from error

    def _fill(self, address: int, size_bytes: int) -> None:
        try:
            self._populate_and_verify(address, size_bytes)
        except OSError as error:
            with contextlib.suppress(OSError):
                linux.set_node_policy(address, size_bytes, "bind", self._nodes)
            raise CapacityError(
                f"tier {self._tier_name!r} needs more memory, and the kernel could not put it on "
                f"{self._source()} ({error.strerror}): lower the capacity, or free memory there"
            ) from error

    def _populate_and_verify(self, address: int, size_bytes: int) -> None:
        # A fault on a bound range of a full node ends in an OOM kill. So fault under a policy
        # that may spill to other nodes, and then have the kernel check that nothing did.
        span, nodes = (address, size_bytes), self._nodes
        linux.set_node_policy(*span, "preferred" if len(nodes) == 1 else "interleave", nodes)
        self._populate(*span)
        try:
            linux.set_node_policy(*span, "bind", nodes, verify=True)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # The kernel spills rather than drop the node's page cache. A move does drop it, and
            # fails without killing when that is not enough.
            linux.set_node_policy(*span, "bind", nodes, move=True)
            linux.set_node_policy(*span, "bind", nodes, verify=True)

    def _source(self) -> str:
        return name_nodes(self._nodes)


def binding_error(nodes: Collection[int]) -> OSError | None:
    """Try to bind a page to `nodes`, if there are any, and return how that fails."""
    with contextlib.closing(linux.reserve(linux.PAGE_BYTES, huge_pages=False)) as page:
        try:
            if nodes:
                linux.set_node_policy(page.address, page.size_bytes, "bind", nodes)
        except OSError as error:
            return error.with_traceback(None)
    return None


def explain(error: OSError) -> tuple[str, str]:
    """Return the cause of a failure of mbind, and its cure."""
    name = errno.errorcode.get(error.errno or 0, "an unknown error")
    other = f"mbind fails with {name}", "check the process's cpuset and limits"
    return _MBIND_ERRORS.get(name, other)


def name_nodes(nodes: Iterable[int]) -> str:
    """Return ``node 2`` or ``nodes 2, 3``."""
    names = list(map(str, nodes))
    return f"node{'s' * (len(names) > 1)} {', '.join(names)}" if names else "no NUMA nodes"


def _why_unusable(nodes: tuple[int, ...]) -> str | None:
    # mbind quietly leaves out the unusable nodes of several, so each is checked here.
    known = topology.read_nodes()
    for node in nodes:
        if node not in known:
            return (
                f"node {node} does not exist; this machine has {name_nodes(known)} "
                "(emulated=True stands ordinary memory in for it)"
            )
        if not known[node].total_bytes:
            return f"node {node} has no memory online: `tierstore doctor` says what to do"
        if not known[node].allowed:
            return f"the process's cpuset forbids node {node}: add it to cpuset.mems"
    return ": ".join(explain(error)) if (error := binding_error(nodes)) else None
