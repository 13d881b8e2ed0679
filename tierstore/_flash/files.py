"""Opens a tier's files: for direct I/O, which passes the page cache by, or for buffered I/O."""

import contextlib
import ctypes
import errno
import glob
import os
import struct
import weakref
from dataclasses import dataclass
from itertools import chain
from typing import Self

from tierstore._base.errors import TierUnavailableError
from tierstore._base.files import explained, new_draft
from tierstore._base.sizes import KIB
from tierstore._memory.linux import AT_EMPTY_PATH, HAS_CALLS, STATX, checked_call

PAGE_BYTES = 4 * KIB
_BUFFERED_ALIGNMENT = 512
# tmpfs, ramfs and hugetlbfs. The first has accepted O_DIRECT since Linux 6.6, and is memory still.
_MEMORY_FILE_SYSTEMS = 0x01021994, 0x858458F6, 0x958458F6
_DIRECT_ALIGNMENTS, _ALIGNMENTS_OFFSET = 0x2000, 152  # of statx


@dataclass(frozen=True, kw_only=True)
class TierFile:
    """A file of a tier, as its owner has it open: as `descriptor` in the process `pid`."""

    name: str
    """For messages."""
    path: str
    device: int
    inode: int
    pid: int
    descriptor: int
    is_direct: bool
    alignment: int

    @classmethod
    def of(cls, given: int, name: str, path: str, *, direct: bool, writable: bool = False) -> Self:
        """Open an open file once more, for direct I/O if that is asked for and can be had."""
        descriptor, alignment = None, _BUFFERED_ALIGNMENT
        with explained(f"cannot open {name}"):
            if direct and HAS_CALLS and not is_in_memory(given):
                try:
                    if alignment := _alignment(given):
                        flags = os.O_DIRECT | (os.O_RDWR if writable else os.O_RDONLY)
                        descriptor = os.open(f"/proc/self/fd/{given}", flags)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
            if not (is_direct := descriptor is not None):
                advise(given, 0, 0, "RANDOM")
                os.set_blocking(given, True)  # or io_uring would not wait for the disk
            status = os.fstat(given)
            return cls(
                name=name,
                path=path,
                device=status.st_dev,
                inode=status.st_ino,
                pid=os.getpid(),
                descriptor=os.dup(given) if descriptor is None else descriptor,
                is_direct=is_direct,
                alignment=alignment if is_direct else _BUFFERED_ALIGNMENT,
            )

    def reopen(self) -> int:
        """In another process, open that very file, even if another has since taken its name."""
        # If the owner has ended, a forked worker's parent may still have it open.
        of_the_parent = glob.iglob(f"/proc/{os.getppid()}/fd/*")
        for path in chain((self.path, f"/proc/{self.pid}/fd/{self.descriptor}"), of_the_parent):
            with (
                explained(f"cannot open {self.name}"),
                contextlib.suppress(FileNotFoundError, PermissionError),
            ):
                if self._is(os.stat(path)):  # before opening, since that may block on a pipe
                    descriptor = os.open(path, os.O_DIRECT if self.is_direct else os.O_RDONLY)
                    if self._is(os.fstat(descriptor)):
                        advise(descriptor, 0, 0, "RANDOM")
                        return descriptor
                    os.close(descriptor)
        raise TierUnavailableError(
            f"the store reads {self.name}, which was replaced or removed or is not mounted at the "
            f"same path here, and process {self.pid}, which has it open, cannot be reached"
        )

    def _is(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) == (self.device, self.inode)


def make_own_file(
    folder: str, resources: contextlib.ExitStack, *, direct: bool, is_shared: bool
) -> TierFile:
    """Return an empty file that goes with `resources`.

    It keeps its name only if the store is shared, for processes that cannot see the owner's
    descriptors. It is a locked draft, so that what a killed owner leaves is swept away.
    """
    name = f"the flash tier's file in {folder}"
    with explained(f"cannot make {name}"):
        made = resources.enter_context(new_draft(os.path.abspath(folder), 0o600))
    remove = weakref.finalize(made, _remove, made.name, os.getpid())  # which also runs at exit
    resources.callback(remove)
    if not is_shared:
        remove()
    file = TierFile.of(made.fileno(), name, made.name, direct=direct, writable=True)
    resources.callback(os.close, file.descriptor)
    if direct and not file.is_direct:
        raise TierUnavailableError(
            f"cannot use direct I/O on {name}: its file system has none, or is memory, as tmpfs "
            "is; use a local disk, or direct=False to go through the page cache"
        )
    return file


def advise(descriptor: int, offset: int, size_bytes: int, advice: str) -> None:
    """Give the page cache a ``POSIX_FADV_`` hint, where there is such a call."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size_bytes, getattr(os, f"POSIX_FADV_{advice}"))


def is_in_memory(descriptor: int) -> bool:
    """Return whether a file's file system is memory, as tmpfs is."""
    status = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).fstatfs(descriptor, status)
    return struct.unpack_from("I", status)[0] in _MEMORY_FILE_SYSTEMS


def _remove(path: str, process: int) -> None:
    if os.getpid() == process:  # and not in a forked child
        with contextlib.suppress(OSError):
            os.unlink(path)


def _alignment(descriptor: int) -> int:
    """Return 0 for a file with no direct I/O. Before Linux 6.1, assume what any disk accepts."""
    status, name = ctypes.create_string_buffer(256), ctypes.create_string_buffer(1)
    arguments = ctypes.addressof(name), AT_EMPTY_PATH, _DIRECT_ALIGNMENTS, ctypes.addressof(status)
    try:
        checked_call(STATX, descriptor, *arguments)
    except OSError:
        return PAGE_BYTES
    if not struct.unpack_from("I", status)[0] & _DIRECT_ALIGNMENTS:
        return PAGE_BYTES
    return int(max(struct.unpack_from("II", status, _ALIGNMENTS_OFFSET)))
