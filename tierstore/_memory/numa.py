"""Memory that is bound to NUMA nodes, which is how Linux usually presents CXL memory."""

import contextlib
import errno
from collections.abc import Iterable
from typing import Any

from tierstore._base.errors import CapacityError, TierUnavailableError
from tierstore._memory import linux, topology
from tierstore._memory.backing import Backing
from tierstore._memory.regions import PRIVATE, Supply


class NodeBacking(Backing):
    """Memory on one NUMA node, or interleaved over several, as the kernel itself confirms."""

    is_reserved = True

    def __init__(self, tier_name: str, place: int | tuple[int, ...], beside: Any = None) -> None:
        super().__init__(tier_name)
        self._nodes = nodes = place if isinstance(place, tuple) else (place,)
        if (reason := _why_nodes_are_unusable(nodes)) is not None:
            raise TierUnavailableError(f"tier {tier_name!r}: {reason}")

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
            raise TierUnavailableError(f"tier {self._tier_name!r}: {_explain(error)}") from error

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


def why_binding_fails(nodes: tuple[int, ...]) -> str | None:
    """Try to bind a page to `nodes`. Return None if that works, or else the cause and cure."""
    with contextlib.closing(linux.reserve(linux.PAGE_BYTES, huge_pages=False)) as page:
        try:
            linux.set_node_policy(page.address, page.size_bytes, "bind", nodes)
        except OSError as error:
            return _explain(error)
    return None


def name_nodes(nodes: Iterable[int]) -> str:
    """Return ``node 2`` or ``nodes 2, 3``."""
    names = list(map(str, nodes))
    return f"node{'s' * (len(names) > 1)} {', '.join(names)}" if names else "no NUMA nodes"


def _why_nodes_are_unusable(nodes: tuple[int, ...]) -> str | None:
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
    return why_binding_fails(nodes)


def _explain(error: OSError) -> str:
    if error.errno == errno.EPERM:
        return "mbind is forbidden here: give the container CAP_SYS_NICE (--cap-add SYS_NICE)"
    return f"memory cannot be bound to a node here (mbind: {error.strerror})"
