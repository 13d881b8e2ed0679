"""The three kinds of memory behind an arena. `Backing` says what their methods must do."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterable

from tierstore._base.errors import CapacityError, TierUnavailableError
from tierstore._base.sizes import HUGE_PAGE_BYTES, MIB, format_size
from tierstore._memory import linux, topology
from tierstore._memory.locks import LockFile
from tierstore._memory.regions import PRIVATE, Supply

# Asking the kernel what is left costs about as much as filling a slab, so one answer is trusted
# for this many bytes.
_RECHECK_BYTES = 32 * MIB
# Large ranges are filled in steps, between which Ctrl-C and other users of memory are noticed.
_FILL_BYTES = 256 * MIB


class OrdinaryBacking:
    """Memory from wherever the kernel likes. It needs no NUMA call, so it works in any sandbox."""

    alignment_bytes = HUGE_PAGE_BYTES

    def __init__(self, tier_name: str) -> None:
        self._tier_name = tier_name
        self._credit_bytes = 0
        self._supply: Supply = PRIVATE

    def available_bytes(self) -> int | None:
        return linux.available_memory_bytes()

    def attach(self, address: int, size_bytes: int, supply: Supply = PRIVATE) -> None:
        self._supply = supply

    def commit(self, address: int, size_bytes: int) -> None:
        self._check_room(size_bytes)
        try:
            for done_bytes in range(0, size_bytes, _FILL_BYTES):
                if done_bytes:
                    self._check_room(size_bytes - done_bytes)
                self._fill(address + done_bytes, min(size_bytes - done_bytes, _FILL_BYTES))
        except BaseException:
            self.release(address, size_bytes)
            raise

    def release(self, address: int, size_bytes: int) -> None:
        self._supply.release(address, size_bytes)

    def close(self) -> None:
        pass

    def _check_room(self, size_bytes: int) -> None:
        if size_bytes <= self._credit_bytes:
            self._credit_bytes -= size_bytes
        elif (available := self.available_bytes()) is not None:
            if available < size_bytes:
                raise _exhausted(self._tier_name, size_bytes, self._source(), available)
            self._credit_bytes = min((available - size_bytes) // 2, _RECHECK_BYTES)

    def _fill(self, address: int, size_bytes: int) -> None:
        # Until it is taken, memory looks free to the next tier's check as well. Small ranges are
        # left alone, so that the spare slabs of a small store cost nothing.
        if size_bytes > _RECHECK_BYTES or not self._supply.faults_safely:
            self._populate(address, size_bytes)

    def _populate(self, address: int, size_bytes: int) -> None:
        self._supply.allocate(address, size_bytes)
        linux.populate(address, size_bytes)

    def _source(self) -> str:
        return "the machine or container"


class NodeBacking(OrdinaryBacking):
    """Memory on one NUMA node, or interleaved over several, as the kernel itself confirms."""

    def __init__(self, tier_name: str, nodes: tuple[int, ...]) -> None:
        super().__init__(tier_name)
        self._nodes = nodes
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


class DeviceBacking:
    """A part of a devdax device, which is locked against other stores. What it held is overwritten.

    Every process that maps a range holds a shared lock on it, and a new backing takes the largest
    range that has none. So a reload, or a new owner, never overwrites rows that are being read.
    A reload's backing gives that of the tables being served as `beside`, and shares its claim.
    """

    def __init__(self, tier_name: str, path: str, beside: "DeviceBacking | None" = None) -> None:
        self._tier_name, self._path = tier_name, path
        device, self._ranges = _open_device(tier_name, path)
        self._claim: _Claim | None = beside._claim if beside else None
        try:
            self._claim = self._claim or _Claim(path)
        except OSError as error:
            self._ranges.close()
            raise self._unavailable("is in use by another store or tier") from error
        self._claim.users += 1
        self.alignment_bytes = max(device.alignment_bytes, HUGE_PAGE_BYTES)
        end = device.size_bytes - device.size_bytes % self.alignment_bytes
        free = self._largest_free(range(end))
        self.offset, self._size_bytes = free.start, len(free)
        self._committed_bytes = self._end_address = 0

    def available_bytes(self) -> int:
        return self._size_bytes - self._committed_bytes

    def attach(self, address: int, size_bytes: int, supply: Supply = PRIVATE) -> None:
        # A mapping past the device's end would succeed, and raise SIGBUS when touched.
        size_bytes = min(size_bytes, self._size_bytes)
        try:
            _map_range(self._ranges, self._path, address, self.offset, size_bytes, writable=True)
        except OSError as error:
            raise self._unavailable(f"cannot be mapped ({error.strerror})") from error
        self._end_address = address + size_bytes

    def commit(self, address: int, size_bytes: int) -> None:
        if address + size_bytes > self._end_address:
            left_bytes = max(self._end_address - address, 0)
            raise _exhausted(self._tier_name, size_bytes, self._path, left_bytes)
        self._committed_bytes += size_bytes

    def release(self, address: int, size_bytes: int) -> None:
        self._committed_bytes -= size_bytes

    def close(self) -> None:
        self._ranges.close()
        if (claim := self._claim) is not None:
            self._claim, claim.users = None, claim.users - 1
            if not claim.users:
                claim.close()

    def _largest_free(self, span: range) -> range:
        if not span or (taken := self._ranges.locked_by_another(span.start, len(span))) is None:
            return span
        sides = range(span.start, taken.start), range(taken.stop, span.stop)
        return max(map(self._largest_free, sides), key=len)

    def _unavailable(self, reason: str) -> TierUnavailableError:
        return TierUnavailableError(f"tier {self._tier_name!r}: {self._path} {reason}")


class _Claim(LockFile):
    """One store's sole right to write to a device."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.users = 0
        try:
            fcntl.flock(self, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise


def read_device(tier_name: str, path: str, address: int, offset: int, size_bytes: int) -> LockFile:
    """Map the range of a device that an owner writes to. It is kept until the result is closed."""
    device, ranges = _open_device(tier_name, path)
    size_bytes = min(size_bytes, device.size_bytes - offset)
    _map_range(ranges, path, address, offset, size_bytes, writable=False)
    return ranges


def _open_device(tier_name: str, path: str) -> tuple[topology.Device, LockFile]:
    try:
        return _find_device(path), LockFile(path)
    except OSError as error:
        cure = {
            errno.ENOENT: ": `tierstore doctor` lists the devices",
            errno.EACCES: ": give this user read and write access to it",
            errno.EPERM: ": pass it to the container with --device",
        }.get(error.errno or 0, "")
        raise TierUnavailableError(
            f"tier {tier_name!r}: {path} cannot be used ({error.strerror}){cure}"
        ) from error


def _map_range(
    ranges: LockFile, path: str, address: int, offset: int, size_bytes: int, *, writable: bool
) -> None:
    if size_bytes:
        ranges.try_lock(offset, size_bytes, shared=True)
        with open(path, "r+b", buffering=0) as file:
            linux.map_file(address, size_bytes, file.fileno(), offset, writable=writable)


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


def _find_device(path: str) -> topology.Device:
    """Identify a device by its number before opening it: nothing else may be overwritten."""
    status = os.stat(path)
    number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
    for device in topology.read_devices() if stat.S_ISCHR(status.st_mode) else ():
        if device.number == number:
            if device.driver == "kmem":
                raise OSError(errno.EBUSY, f"it is system RAM: use node={device.target_node}")
            return device
    raise OSError(errno.ENODEV, "it is not a devdax device; for a file, use in_place=True")


def _exhausted(tier_name: str, size_bytes: int, source: str, left_bytes: int) -> CapacityError:
    return CapacityError(
        f"tier {tier_name!r} needs {format_size(size_bytes)} more, and only "
        f"{format_size(left_bytes)} is left on {source}"
    )
