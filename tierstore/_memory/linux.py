"""Every Linux-only call. Elsewhere each does nothing, or fails as an unknown system call does."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import platform
import re
import resource
import struct
import sys
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tierstore._base.errors import CapacityError, StoreClosedError
from tierstore._base.raw import I32, I64, call_named, primitive
from tierstore._base.sizes import HUGE_PAGE_BYTES, format_size, round_up
from tierstore._memory import topology

IS_LINUX = sys.platform == "linux"
PAGE_BYTES = mmap.PAGESIZE

Advice = Literal["random", "dontneed", "remove", "hugepage", "nohugepage", "populate", "collapse"]
NodePolicy = Literal["preferred", "bind", "interleave"]

_ADVICE = {"random": 1, "dontneed": 4} | (
    {"remove": 9, "hugepage": 14, "nohugepage": 15, "populate": 23, "collapse": 25}
    if IS_LINUX
    else {}
)
_NODE_POLICIES = {"preferred": 1, "bind": 2, "interleave": 3}
_MPOL_MF_STRICT, _MPOL_MF_MOVE = 1, 2
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if IS_LINUX and not platform.machine().startswith("ppc") else 0x40
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
# The C library wraps few of these calls, and libnuma and libaio are often not installed.
_GENERIC = 235, 239, 0, 1, 2, 4, 291
_NUMBERS = {
    "x86_64": (237, 279, 206, 207, 209, 208, 332),
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
    "ppc64le": (259, 301, 227, 228, 230, 229, 383),
}.get(platform.machine() if IS_LINUX else "")
_MBIND, _MOVE_PAGES, IO_SETUP, IO_DESTROY, IO_SUBMIT, IO_GETEVENTS, STATX = _NUMBERS or _GENERIC
IO_URING_SETUP, IO_URING_ENTER = 425, 426
HAS_CALLS = _NUMBERS is not None
"""Whether the numbers are known here. If not, every system call fails with ``ENOSYS``."""
AT_EMPTY_PATH = 0x1000
# F_OFD_GETLK and so on, which a Python that was built with old headers lacks.
_GET, _SET, _SET_WAITING = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
libc.mmap.restype = ctypes.c_ssize_t
libc.syscall.restype = ctypes.c_long

_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) \S+ ([0-9a-f]+) \S+ (\d+) *(.*)\n((?:\w+:.*\n?)*)", re.MULTILINE
)


class MappedRange(NamedTuple):
    """One entry of the kernel's list of this process's mappings."""

    start: int
    end: int
    offset: int
    inode: int
    path: str
    details: str

    @property
    def sizes(self) -> dict[str, int]:
        """The kernel's counts, such as ``Rss``, in bytes."""
        found = re.findall(r"^(\w+): +(\d+) kB", self.details, re.MULTILINE)
        return {name: int(kib) * 1024 for name, kib in found}

    @property
    def huge_page_bytes(self) -> int:
        """How much of it lies on transparent huge pages."""
        sizes = self.sizes
        return sizes.get("AnonHugePages", 0) + sizes.get("ShmemPmdMapped", 0)


class Reservation:
    """A range of addresses that reads as zeros, and takes memory only where it is written."""

    def __init__(self, mapping: mmap.mmap, size_bytes: int, alignment_bytes: int) -> None:
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        self.address = round_up(start, alignment_bytes)
        self.size_bytes = size_bytes
        self._mapping: mmap.mmap | None = mapping
        self._offset = self.address - start

    def array(self, dtype: DTypeLike) -> NDArray[Any]:
        """Return the range as a flat array, which keeps the addresses valid while it lives."""
        if self._mapping is None:
            raise StoreClosedError("the memory has been given back")
        count = self.size_bytes // np.dtype(dtype).itemsize
        return np.frombuffer(self._mapping, dtype, count, self._offset)

    def close(self) -> None:
        """Give the memory back now. Arrays that outlive this read zeros. Safe to repeat."""
        mapping, self._mapping = self._mapping, None
        if mapping is None:
            return
        try:
            mapping.close()
        except BufferError:
            # The last array unmaps the range. Until then it must hold no memory and no device.
            if self.size_bytes:
                _map_fixed(self.address, round_up(self.size_bytes, PAGE_BYTES), _ANONYMOUS, -1)


class LockFile:
    """A file that is opened for locks alone, which the kernel frees when their process dies.

    The locks belong to this opening (Linux's OFD locks), so two in one process exclude each other.
    A mapping or a forked child would keep an opening alive: so it is never mapped, and a child
    calls `close_inherited_locks`.
    """

    def __init__(self, path: str, flags: int = 0) -> None:
        self._file = open(os.open(path, os.O_RDWR | flags, 0o600), "r+b", buffering=0)  # noqa: SIM115
        _open_files.add(self)

    def fileno(self) -> int:
        """Return the descriptor."""
        return self._file.fileno()

    def try_lock(self, start: int, length: int = 1, *, shared: bool = False) -> bool:
        """Lock some bytes, and return whether that could be done at once."""
        try:
            self._control(_SET, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, start, length)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def lock(self, start: int) -> None:
        """Lock one byte, waiting for it if need be."""
        self._control(_SET_WAITING, fcntl.F_WRLCK, start, 1)

    def unlock(self, start: int, length: int = 1) -> None:
        """Free some bytes. A `length` of 0 reaches past the end."""
        self._control(_SET, fcntl.F_UNLCK, start, length)

    def locked_by_another(self, start: int, length: int = 1) -> range | None:
        """Return one range that another opening has locked and that overlaps these bytes."""
        kind, _, first, size, _ = self._control(_GET, fcntl.F_WRLCK, start, length)
        return None if kind == fcntl.F_UNLCK else range(first, first + (size or sys.maxsize))

    def close(self) -> None:
        """Free the locks, even if a child that is just being started has the file. Repeatable."""
        if not self._file.closed:
            self.unlock(0, 0)
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()

    def _control(self, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return _FLOCK.unpack(fcntl.fcntl(self._file, command, request))


def close_inherited_locks() -> None:
    """In a forked child: neither free the parent's locks nor keep them alive."""
    for each in list(_open_files):
        each._file.close()


def reserve(
    size_bytes: int, *, alignment_bytes: int = HUGE_PAGE_BYTES, huge_pages: bool = True
) -> Reservation:
    """Reserve private addresses. Without `huge_pages`, a sparse range stays small in memory."""
    alignment_bytes = max(alignment_bytes, PAGE_BYTES)
    try:
        mapping = mmap.mmap(-1, round_up(size_bytes, PAGE_BYTES) + alignment_bytes, _ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise CapacityError(
            f"cannot reserve {format_size(size_bytes)} of addresses ({error}): "
            "check ulimit -v and vm.overcommit_memory"
        ) from error
    reservation = Reservation(mapping, size_bytes, alignment_bytes)
    advise(reservation.address, size_bytes, "hugepage" if huge_pages else "nohugepage")
    return reservation


def advise(address: int, size_bytes: int, advice: Advice) -> bool:
    """Advise on every page that the range touches, and return whether the kernel agreed.

    The advice "dontneed" erases private memory.
    """
    code = _ADVICE.get(advice)
    start = address - address % PAGE_BYTES
    return code is not None and libc.madvise(start, address + size_bytes - start, code) == 0


def populate(address: int, size_bytes: int) -> None:
    """Make the kernel allocate an unwritten range now, and keep it. It no longer reads as zeros."""
    advise(address, size_bytes, "populate")  # since Linux 5.14; faster than a fault for each page
    # Since 6.12 the kernel frees the all-zero parts of a huge page that it splits, as it does to
    # move one to a nearly full node. They would pass as placed, and fault again when written.
    memory = memoryview((ctypes.c_uint8 * size_bytes).from_address(address))
    np.frombuffer(memory, np.uint8)[::PAGE_BYTES] = 1


def collapse(address: int, size_bytes: int) -> None:
    """Ask for huge pages where a range that has memory got none (since Linux 6.1)."""
    start, end = round_up(address, HUGE_PAGE_BYTES), address + size_bytes
    end -= end % HUGE_PAGE_BYTES
    if start < end:
        advise(start, end - start, "collapse")


def map_file(
    address: int, size_bytes: int, descriptor: int, offset: int = 0, *, writable: bool = True
) -> None:
    """Map a part of an open file or device over a part of a reservation."""
    _map_fixed(address, size_bytes, mmap.MAP_SHARED, descriptor, offset, writable)


def set_node_policy(
    address: int,
    size_bytes: int,
    policy: NodePolicy,
    nodes: Collection[int],
    *,
    verify: bool = False,
    move: bool = False,
) -> None:
    """Say which nodes a range takes its memory from (mbind), or raise ``OSError``.

    With `verify`, a page that lies on another node gives ``EIO``. With `move`, it is moved.
    """
    words = max(nodes) // 64 + 1
    mask = (ctypes.c_uint64 * words)()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    flags = _MPOL_MF_STRICT * verify | _MPOL_MF_MOVE * move
    bits = words * 64 + 1  # the kernel subtracts one
    mode = _NODE_POLICIES[policy]
    checked_call(_MBIND, address, size_bytes, mode, ctypes.addressof(mask), bits, flags)


def nodes_of(addresses: ArrayLike) -> NDArray[np.int32]:
    """Ask the kernel which node holds each address (move_pages).

    A negative answer is an errno: the page was never written, or the call is forbidden.
    """
    pages = np.array(addresses, np.int64, ndmin=1, order="C") & -PAGE_BYTES
    nodes = np.empty(pages.shape, np.int32)
    try:
        checked_call(_MOVE_PAGES, 0, pages.size, pages.ctypes.data, 0, nodes.ctypes.data, 0)
    except OSError as error:
        nodes[:] = -(error.errno or errno.ENOSYS)
    return nodes


def mappings() -> list[MappedRange]:
    """Return this process's mappings. That takes some milliseconds in a large process."""
    return [
        MappedRange(int(start, 16), int(end, 16), int(offset, 16), int(inode), path, details)
        for start, end, offset, inode, path, details in _MAPPING.findall(
            topology.read_text(Path("/proc/self/smaps"))
        )
    ]


def available_memory_bytes() -> int | None:
    """Return what the process can still allocate, on its nodes and in its container."""
    machine = topology.read_counters(Path("/proc/meminfo")).get("MemAvailable")
    limits = machine, topology.cpuset_available_bytes(), topology.memory_headroom_bytes()
    return min((limit for limit in limits if limit is not None), default=None)


def addresses_are_limited() -> bool:
    """Return whether even untouched addresses count against a limit."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    is_strict = topology.read_text(Path("/proc/sys/vm/overcommit_memory")) == "2"
    return is_strict or any(limit != resource.RLIM_INFINITY for limit in limits)


def allowed_cpus() -> list[int]:
    """Return the CPUs that the calling thread may run on, ascending."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_thread_count() -> int:
    """Return how many threads can run without being throttled: a quota is rounded down."""
    return max(int(min(len(allowed_cpus()), topology.cpu_quota() or math.inf)), 1)


def pin_current_thread(cpu: int) -> None:
    """Hold the calling thread to one CPU. If that was taken away, it runs where it may."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, {cpu})


def checked_call(number: int, *arguments: int) -> int:
    """Make a system call, or raise ``OSError``."""
    if not HAS_CALLS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    return _check(libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def emit_errno(builder: Any, result: Any) -> Any:
    """Emit the int64 `result` of a C function, or minus ``errno`` if it is -1."""
    name = "__errno_location" if IS_LINUX else "__error"
    code = builder.sext(builder.load(call_named(builder, name, I32.as_pointer(), [])), I64)
    return builder.select(builder.icmp_signed("==", result, I64(-1)), builder.neg(code), result)


@primitive(types.int64(*[types.int64] * 7))
def syscall(builder: Any, *arguments: Any) -> Any:
    """Make a system call of six arguments from compiled code. A failure is minus its ``errno``."""
    if not HAS_CALLS:
        return I64(-errno.ENOSYS)
    function = builder.module.globals.get("syscall") or ir.Function(
        builder.module, ir.FunctionType(I64, [I64], var_arg=True), "syscall"
    )
    return emit_errno(builder, builder.call(function, arguments))


def _map_fixed(
    address: int,
    size_bytes: int,
    flags: int,
    descriptor: int,
    offset: int = 0,
    writable: bool = True,
) -> None:
    protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
    _check(libc.mmap(address, size_bytes, protection, flags | _MAP_FIXED, descriptor, offset))


def _check(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
