"""Locks that the kernel frees when their process dies."""

import fcntl
import os
import struct
import sys
import weakref

# F_OFD_GETLK and so on, which a Python that was built with old headers lacks.
_GET, _SET, _SET_WAITING = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


class LockFile:
    """A file that is opened for locks alone.

    The locks belong to this opening (Linux's OFD locks), so two in one process exclude each other.
    A mapping or a forked child would keep an opening alive: so it is never mapped, and a child
    calls `close_inherited`.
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


def close_inherited() -> None:
    """In a forked child: neither free the parent's locks nor keep them alive."""
    for each in list(_open_files):
        each._file.close()
