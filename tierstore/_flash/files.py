"""Opens a file for reads that pass the page cache by, and finds the size of its device's blocks."""

import ctypes
import errno
import os
import struct

from tierstore._base.errors import TierUnavailableError
from tierstore._base.files import explained
from tierstore._base.sizes import KIB
from tierstore._flash import calls

PAGE_BYTES = 4 * KIB
# tmpfs has accepted O_DIRECT since Linux 6.6, and is memory all the same.
_MEMORY_FILE_SYSTEMS = {0x01021994: "tmpfs", 0x858458F6: "ramfs", 0x958458F6: "hugetlbfs"}
_EMPTY_PATH, _DIRECT_ALIGNMENTS, _ALIGNMENTS_OFFSET = 0x1000, 0x2000, 152  # of statx


def open_direct(descriptor: int, name: str, *, writable: bool = False) -> tuple[int, int]:
    """Open an open file once more, for direct I/O. Returns the descriptor and its alignment."""
    if not calls.HAS_CALLS:
        raise _refusal(name, "that needs Linux")
    if kind := _MEMORY_FILE_SYSTEMS.get(_file_system(descriptor)):
        raise _refusal(name, f"it is on {kind}, which is memory")
    alignment = _alignment(descriptor)
    flags = os.O_DIRECT | (os.O_RDWR if writable else os.O_RDONLY)
    with explained(f"cannot open {name}"):
        try:
            if alignment:
                return os.open(f"/proc/self/fd/{descriptor}", flags), alignment
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    raise _refusal(name, "its file system has none")


def open_buffered(descriptor: int) -> tuple[int, int]:
    """Like `open_direct`, for reads through the page cache that bring in no more than they ask."""
    advise(descriptor, 0, 0, "RANDOM")
    return os.dup(descriptor), PAGE_BYTES


def advise(descriptor: int, offset: int, size_bytes: int, advice: str) -> None:
    """Give the page cache a ``POSIX_FADV_`` hint, where there is such a call."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size_bytes, getattr(os, f"POSIX_FADV_{advice}"))


def _refusal(name: str, reason: str) -> TierUnavailableError:
    return TierUnavailableError(
        f"cannot use direct I/O on {name}: {reason}; "
        "use a local disk, or direct=False to go through the page cache"
    )


def _file_system(descriptor: int) -> int:
    status = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).fstatfs(descriptor, status)
    return int(struct.unpack_from("I", status)[0])


def _alignment(descriptor: int) -> int:
    """Return 0 for a file with no direct I/O. Before Linux 6.1, assume what any disk accepts."""
    status, name = ctypes.create_string_buffer(256), ctypes.create_string_buffer(1)
    arguments = ctypes.addressof(name), _EMPTY_PATH, _DIRECT_ALIGNMENTS, ctypes.addressof(status)
    try:
        calls.checked_call(calls.STATX, descriptor, *arguments)
    except OSError:
        return PAGE_BYTES
    if not struct.unpack_from("I", status)[0] & _DIRECT_ALIGNMENTS:
        return PAGE_BYTES
    return int(max(struct.unpack_from("II", status, _ALIGNMENTS_OFFSET)))
