"""The name of a shared store: a file in shared memory that only its user can open.

The file is the generation being served. A new one is built without a name, and takes the name by
one rename. Beside it lies a lock file, which the owner holds.
"""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    TierUnavailableError,
    UnsupportedError,
)
from tierstore._base.files import FilePermissionError, explained
from tierstore._memory.locks import LockFile
from tierstore._memory.slots import MAX_PROCESSES, OWNER_SLOT

FOLDER = "/dev/shm"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_OWNING, _CHANGING = 0, 1  # bytes of the lock file


class SharedName:
    """One name. The methods that change it are for whoever has called `claim`."""

    def __init__(self, name: object, argument: str = "share") -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"{argument} must be a name such as 'recs', not {name!r}")
        if not _NAME.fullmatch(name):
            raise InvalidValueError(
                f"{argument} must be 1 to 128 letters, digits, '_', '.' or '-', starting with "
                f"neither of the last two, not {name!r}"
            )
        if sys.platform != "linux":
            raise UnsupportedError("only on Linux can a store be shared between processes")
        self.name = name
        self.path = f"{FOLDER}/tierstore-{os.geteuid()}-{name}"
        self._lock: LockFile | None = None

    def claim(self) -> None:
        """Become the owner, and clear what a killed one left if nobody reads it."""
        lock = self._lock_file()
        if not lock.try_lock(_OWNING):
            pid = os.pread(lock.fileno(), 20, 0).decode().strip()
            lock.close()
            raise TierUnavailableError(
                f"the name {self.name!r} already has an owner{pid and f', process {pid}'}: "
                f"read its store with Store.attach({self.name!r}), or choose another name"
            )
        lock.unlock(_CHANGING)
        self._lock = lock
        with contextlib.suppress(OSError):  # only for messages, and the folder may be full
            os.pwrite(lock.fileno(), f"{os.getpid():<20}".encode(), 0)
        self._clear_if_unread()

    def new_file(self) -> BinaryIO:
        """Return an empty file that has no name, and so vanishes if its maker is killed."""
        with explained(f"cannot share the store {self.name!r} through {FOLDER}"):
            return open(os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0)

    def publish(self, file: BinaryIO) -> None:
        """Give the name to a file from `new_file`."""
        draft = f"{self.path}@next"
        with explained(f"cannot share the store {self.name!r} through {FOLDER}"):
            _remove(draft)
            # With a folder's descriptor Python calls linkat, which can follow the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            os.replace(draft, self.path)

    def release(self) -> None:
        """Stop being the owner. If a file was published, its readers keep it, without a name."""
        if (lock := self._lock) is not None:
            self._lock = None
            if self.has_owner():
                _remove(self.path)
            _remove(f"{self.path}@lock")
            lock.close()

    def open(self, *, even_if_unused: bool) -> BinaryIO | None:
        """Return the file that has the name, if a living process uses it."""
        with self._opening(), contextlib.suppress(FileNotFoundError):
            file = open(os.open(self.path, os.O_RDWR | os.O_NOFOLLOW), "r+b", buffering=0)  # noqa: SIM115
            with contextlib.ExitStack() as stack:
                stack.enter_context(file)
                self._check_private(file.fileno())
                if even_if_unused or _is_held(f"/proc/self/fd/{file.fileno()}", 0, MAX_PROCESSES):
                    stack.pop_all()
                    return file
        return None

    def has_owner(self) -> bool:
        """Return whether the process that published the file still serves it."""
        return self._has_holder(OWNER_SLOT, 1)

    def inode(self) -> int | None:
        """Return which file has the name now."""
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def clear_if_abandoned(self) -> None:
        """Remove what a killed owner left, if no process uses it."""
        if self.inode() is None or self._has_holder(0, MAX_PROCESSES):
            return
        with contextlib.suppress(OSError), contextlib.closing(self._lock_file()) as lock:
            if lock.locked_by_another(_OWNING) is None:
                self._clear_if_unread()
                _remove(f"{self.path}@lock")

    def _lock_file(self) -> LockFile:
        """Return the lock file, with the brief lock under which it is claimed or removed."""
        path = f"{self.path}@lock"
        while True:
            with self._opening():
                lock = LockFile(path, os.O_CREAT | os.O_NOFOLLOW)
                self._check_private(lock.fileno())
            lock.lock(_CHANGING)
            if os.fstat(lock.fileno()).st_nlink:  # or it was removed while this waited
                return lock
            lock.close()

    def _clear_if_unread(self) -> None:
        _remove(f"{self.path}@next")
        if not self._has_holder(0, MAX_PROCESSES):
            _remove(self.path)

    def _has_holder(self, first_slot: int, slots: int) -> bool:
        try:
            return _is_held(self.path, first_slot, slots)
        except OSError:
            return False

    def _check_private(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise FilePermissionError(
                errno.EACCES,
                f"{self.path} or its lock is not this user's alone, so it is no store of ours: "
                "remove it, or choose another name",
            )

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        with explained(f"cannot open the shared store {self.name!r} in {FOLDER}"):
            yield


def _is_held(path: str, first_slot: int, slots: int) -> bool:
    with contextlib.closing(LockFile(path)) as locks:
        return locks.locked_by_another(first_slot, slots) is not None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
