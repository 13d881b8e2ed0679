"""The memory of a segment: regions of private memory, or of one shared file."""

import contextlib
import errno
import mmap
import os
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.sizes import HUGE_PAGE_BYTES, format_size, round_up
from tierstore._memory import linux


class Supply:
    """Gives anonymous memory to a region's addresses, and takes it back."""

    faults_safely = True
    """Whether a range may be written without `allocate`."""

    def allocate(self, address: int, size_bytes: int, *, huge_pages: bool = True) -> None:
        """Give memory to a range that holds nothing yet, or raise ``CapacityError``."""
        if huge_pages:
            linux.advise(address, size_bytes, "populate")
            linux.collapse(address, size_bytes)

    def release(self, address: int, size_bytes: int) -> None:
        """Take the memory of a range back."""
        linux.advise(address, size_bytes, "dontneed")


PRIVATE = Supply()


@dataclass(frozen=True)
class SharedSupply(Supply):
    """A file in shared memory. Touching a hole in a full one would be a ``SIGBUS``."""

    file: BinaryIO
    origin: int
    """The address that the file's first byte would have."""
    faults_safely = False

    def allocate(self, address: int, size_bytes: int, *, huge_pages: bool = True) -> None:
        descriptor, offset = self.file.fileno(), address - self.origin
        try:
            if huge_pages:
                # Shared memory often gets huge pages only by collapsing, which needs one page each.
                first, end = round_up(offset, HUGE_PAGE_BYTES), offset + size_bytes
                for start in range(first, end - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
                    os.pwrite(descriptor, b"\0", start)
                linux.collapse(address, size_bytes)
            os.posix_fallocate(descriptor, offset, size_bytes)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise
            raise too_little_shared_memory(size_bytes) from error

    def release(self, address: int, size_bytes: int) -> None:
        linux.advise(address, size_bytes, "remove")


@dataclass(frozen=True)
class Region:
    """A part of a segment, at this process's addresses."""

    memory: linux.Reservation
    supply: Supply

    @property
    def address(self) -> int:
        """Where it starts."""
        return self.memory.address

    def allocate(self, *, huge_pages: bool = False) -> None:
        """Give all of it memory. It still reads as zeros."""
        self.supply.allocate(self.address, self.memory.size_bytes, huge_pages=huge_pages)

    def copy(self, size_bytes: int) -> NDArray[np.uint8]:
        """Return a copy of its start. That of a shared region is made as it is written to."""
        if not isinstance(supply := self.supply, SharedSupply):
            return self.memory.array(np.uint8)[:size_bytes].copy()
        descriptor, offset = supply.file.fileno(), self.address - supply.origin
        mapping = mmap.mmap(descriptor, size_bytes, access=mmap.ACCESS_COPY, offset=offset)
        return np.frombuffer(mapping, np.uint8)

    def release(self) -> None:
        """Take all its memory back, from every process."""
        self.supply.release(self.address, self.memory.size_bytes)


class Regions:
    """Hands out regions. Every process asks for the same ones in the same order.

    Parameters
    ----------
    file
        The shared file, or None for private memory. `close` closes it.
    start
        The offset in the file at which the regions begin.
    is_owner
        The owner makes the regions and may write to all of them.
    """

    def __init__(self, file: BinaryIO | None = None, start: int = 0, is_owner: bool = True) -> None:
        self.file, self.is_owner, self._end = file, is_owner, start

    @property
    def path(self) -> str | None:
        """A path that opens the shared file again, even if it has no name."""
        return None if self.file is None else f"/proc/self/fd/{self.file.fileno()}"

    def region(
        self,
        size_bytes: int,
        *,
        readers_write: bool = False,
        huge_pages: bool = False,
        alignment_bytes: int = mmap.PAGESIZE,
    ) -> Region:
        """Return the next region. It has no memory yet, and reads as zeros."""
        alignment_bytes = max(alignment_bytes, HUGE_PAGE_BYTES * huge_pages)
        size_bytes = round_up(max(size_bytes, 1), alignment_bytes)
        memory = linux.reserve(size_bytes, alignment_bytes=alignment_bytes, huge_pages=huge_pages)
        if self.file is None:
            return Region(memory, PRIVATE)
        offset = round_up(self._end, alignment_bytes)
        self._end = offset + size_bytes
        if self.is_owner:
            self.file.truncate(self._end)
        writable = self.is_owner or readers_write
        linux.map_file(memory.address, size_bytes, self.file.fileno(), offset, writable=writable)
        linux.advise(memory.address, size_bytes, "hugepage" if huge_pages else "nohugepage")
        return Region(memory, SharedSupply(self.file, memory.address - offset))

    def check_room(self, size_bytes: int) -> None:
        """Raise if shared memory has no room for so much more."""
        if self.file is not None:
            status = os.fstatvfs(self.file.fileno())
            # A tmpfs of no set size reports no blocks.
            if status.f_blocks and size_bytes > (left := status.f_bavail * status.f_frsize):
                raise too_little_shared_memory(size_bytes, left)

    def close(self) -> None:
        """Close the file. Regions last until they are closed or dropped."""
        if self.file is not None:
            with contextlib.suppress(OSError):
                self.file.close()


def too_little_shared_memory(size_bytes: int, left_bytes: int | None = None) -> CapacityError:
    """Return the error for a full /dev/shm."""
    left = "is full" if left_bytes is None else f"has only {format_size(left_bytes)} left"
    return CapacityError(
        f"the shared store needs {format_size(size_bytes)} of shared memory, and /dev/shm {left}: "
        "enlarge it (docker run --shm-size; in Kubernetes, mount an emptyDir with medium: Memory "
        "there; on a host, mount -o remount,size=SIZE /dev/shm)"
    )
