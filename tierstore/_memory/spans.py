"""Where in which file a mapped array lies, so that another process can reach the same bytes."""

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

from numpy.typing import NDArray

from tierstore._base.errors import TierUnavailableError
from tierstore._base.raw import address_of
from tierstore._memory import linux


@dataclass(frozen=True)
class FileSpan:
    """The start of some bytes in a file. `descriptor` is the file's number in the process `pid`."""

    path: str
    device: int
    inode: int
    offset: int
    pid: int
    descriptor: int

    def open(self, flags: int = 0) -> BinaryIO:
        """Open that very file, even if another has since taken its name."""
        for path in (self.path, f"/proc/{self.pid}/fd/{self.descriptor}"):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = os.stat(path)
                if (status.st_dev, status.st_ino) == (self.device, self.inode):
                    return open(os.open(path, os.O_RDONLY | flags), "rb", buffering=0)
        raise TierUnavailableError(
            f"the store reads {self.path}, which was replaced or removed, and process "
            f"{self.pid}, which has it open, cannot be reached from here"
        )


class SpanFinder:
    """Finds the files behind arrays, and keeps them open until `close`."""

    def __init__(self) -> None:
        self._mappings = linux.mappings()
        self._files: dict[tuple[str, int], BinaryIO] = {}

    def find(self, array: NDArray[Any]) -> FileSpan | None:
        """Return where a contiguous array lies, or None unless a file holds the same bytes."""
        start, end = address_of(array), address_of(array) + max(array.nbytes, 1)
        # Advice on a part of a mapping splits it in the kernel's list.
        parts = [part for part in self._mappings if part.start < end and start < part.end]
        origins = {(part.inode, part.offset - part.start) for part in parts}
        if len(origins) != 1 or any(part.sizes.get("Anonymous") for part in parts):
            return None
        first = parts[0]
        if (file := self._open(first.path, first.inode)) is None:
            return None
        status, offset = os.fstat(file.fileno()), first.offset + start - first.start
        path = re.sub(r" \(deleted\)$", "", first.path)
        return FileSpan(path, status.st_dev, status.st_ino, offset, os.getpid(), file.fileno())

    def close(self) -> None:
        """Close the files."""
        for file in self._files.values():
            file.close()

    def _open(self, path: str, inode: int) -> BinaryIO | None:
        if inode and (path, inode) not in self._files:
            # A file that has lost its name can still be reached through an open descriptor.
            descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
            for candidate in (path, *descriptors):
                with contextlib.suppress(OSError):
                    if os.stat(candidate).st_ino == inode and (
                        candidate == path or os.readlink(candidate) == path
                    ):
                        self._files[path, inode] = open(candidate, "rb", buffering=0)  # noqa: SIM115
                        break
        return self._files.get((path, inode))
