"""The name of a shared store: a file in shared memory that only its user can open.

The file is the generation being served. A new one is built without a name, and takes the name by
one rename. Beside it lies a lock file, which the owner holds. If either is removed, as systemd does
when their user logs out, the owner puts it back.
"""

import contextlib
import errno
import functools
import logging
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    TierStoreError,
    TierUnavailableError,
    UnsupportedError,
)
from tierstore._base.files import FilePermissionError, explained
from tierstore._memory.linux import LockFile
from tierstore._memory.slots import MAX_PROCESSES, OWNER_SLOT
from tierstore._store.commands import CommandThread
from tierstore._store.segment.manifest import has_unsaved_changes

logger = logging.getLogger("tierstore")
FOLDER = "/dev/shm"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_OWNING, _CHANGING = 0, 1  # bytes of the lock file
_O_TMPFILE = 0o20000000 | os.O_DIRECTORY  # a Python that was built with old headers lacks it
_KEEP_SECONDS, _RETRY_SECONDS = 0.25, 5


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
        self._published: tuple[int, int] | None = None
        """The descriptor and the inode of this owner's file."""
        self._keeper, self._turn = CommandThread("name"), threading.RLock()

    def claim(self, *, discard_changes: bool) -> None:
        """Become the owner, and clear what a killed one left if nobody reads it."""
        self._lock = self._take_lock(discard_changes)
        self._clear_if_unread()
        self._keeper.repeat(self._keep, _KEEP_SECONDS)

    def new_file(self) -> BinaryIO:
        """Return an empty file that has no name, and so vanishes if its maker is killed."""
        with self._sharing():
            return open(os.open(FOLDER, _O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0)

    def publish(self, file: BinaryIO) -> None:
        """Give the name to a file from `new_file`, or raise if another owner has taken it."""
        with self._turn, self._sharing():
            self._renew_lock()
            # With a folder's descriptor Python calls linkat, which can follow the link in /proc.
            source = f"/proc/self/fd/{file.fileno()}"
            self._rename(functools.partial(os.link, source, src_dir_fd=file.fileno()))
            self._published = file.fileno(), os.fstat(file.fileno()).st_ino

    def release(self) -> None:
        """Stop being the owner. Readers keep the file, and its name if they must still save it."""
        self._keeper.stop()
        with self._turn:
            lock, self._lock = self._lock, None
            if lock is None:
                return
            with contextlib.closing(lock):
                if self._has_ours() and (os.path.islink(self.path) or not self._holds_changes()):
                    _remove(self.path)
                if os.fstat(lock.fileno()).st_nlink:  # or the one that is there is another's
                    _remove(f"{self.path}@lock")
        self._keeper.join()

    def open(self, *, even_if_unused: bool) -> BinaryIO | None:
        """Return the file that has the name, if a living process uses it."""
        with self._opening(), contextlib.suppress(FileNotFoundError):
            self._check_private(os.lstat(self.path))  # before following another user's link
            file = open(self.path, "r+b", buffering=0)  # noqa: SIM115
            with contextlib.ExitStack() as stack:
                stack.enter_context(file)
                self._check_private(os.fstat(file.fileno()))
                if even_if_unused or _is_held(f"/proc/self/fd/{file.fileno()}", 0, MAX_PROCESSES):
                    stack.pop_all()
                    return file
        return None

    def inode(self) -> int | None:
        """Return which file has the name now."""
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def clear_if_abandoned(self) -> None:
        """Remove what a killed owner left, if no process uses it."""
        if not os.path.lexists(self.path) or self._has_holder(0, MAX_PROCESSES):
            return
        with contextlib.suppress(OSError), contextlib.closing(self._lock_file()) as lock:
            if lock.locked_by_another(_OWNING) is None:
                self._clear_if_unread()
                _remove(f"{self.path}@lock")

    def _take_lock(self, discard_changes: bool) -> LockFile:
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(contextlib.closing(self._lock_file()))
            if not lock.try_lock(_OWNING):
                pid = os.pread(lock.fileno(), 20, 0).decode().strip()
                raise TierUnavailableError(
                    f"the name {self.name!r} already has an owner{pid and f', process {pid}'}: "
                    f"read its store with Store.attach({self.name!r}), or choose another name"
                )
            if not (discard_changes or self._has_ours()) and self._holds_changes():
                _remove(f"{self.path}@lock")
                raise TierUnavailableError(
                    f"the processes attached to {self.name!r} hold updates that its last owner did "
                    "not save. Keep them by calling save(path) on an attached store, as in "
                    f"Store.attach({self.name!r}).save(path), and then open that save; or drop "
                    "them with discard_changes=True (tierstore share --discard-changes)"
                )
            lock.unlock(_CHANGING)
            with contextlib.suppress(OSError):  # only for messages, and the folder may be full
                os.pwrite(lock.fileno(), f"{os.getpid():<20}".encode(), 0)
            stack.pop_all()
            return lock

    def _renew_lock(self) -> None:
        if (old := self._lock) is not None and not os.fstat(old.fileno()).st_nlink:
            self._lock = self._take_lock(discard_changes=False)
            old.close()

    def _keep(self) -> float:
        with self._turn:
            try:
                self._renew_lock()
                if self._lock is not None and self._published and not self._has_ours():
                    # Linux cannot link a file again once it has lost its last name.
                    target = f"/proc/{os.getpid()}/fd/{self._published[0]}"
                    self._rename(functools.partial(os.symlink, target))
                    logger.warning("%s was removed, and has been put back", self.path)
            except (TierStoreError, OSError) as error:
                logger.error("%s was removed, and cannot be put back: %s", self.path, error)
                return _RETRY_SECONDS
        return _KEEP_SECONDS

    def _rename(self, make: Callable[[str], None]) -> None:
        """Give the name, in one step, to what ``make(path)`` creates."""
        _remove(draft := f"{self.path}@next")
        make(draft)
        os.replace(draft, self.path)

    def _has_ours(self) -> bool:
        return self._published is not None and self.inode() == self._published[1]

    def _holds_changes(self) -> bool:
        """Return whether attached processes have updates that are in no save."""
        if not self._has_holder(OWNER_SLOT + 1, MAX_PROCESSES - 1):
            return False
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            return has_unsaved_changes(file)
        return False

    def _lock_file(self) -> LockFile:
        """Return the lock file, with the brief lock under which it is claimed or removed."""
        path = f"{self.path}@lock"
        while True:
            with self._opening():
                lock = LockFile(path, os.O_CREAT | os.O_NOFOLLOW)
                self._check_private(os.fstat(lock.fileno()))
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

    def _check_private(self, status: os.stat_result) -> None:
        is_open_to_others = status.st_mode & 0o077 and not stat.S_ISLNK(status.st_mode)
        if status.st_uid != os.geteuid() or is_open_to_others:
            raise FilePermissionError(
                errno.EACCES,
                f"{self.path} or its lock is not this user's alone, so it is no store of ours: "
                "remove it, or choose another name",
            )

    def _opening(self) -> AbstractContextManager[None]:
        return explained(f"cannot open the shared store {self.name!r} in {FOLDER}")

    def _sharing(self) -> AbstractContextManager[None]:
        return explained(f"cannot share the store {self.name!r} through {FOLDER}")


def _is_held(path: str, first_slot: int, slots: int) -> bool:
    with contextlib.closing(LockFile(path)) as locks:
        return locks.locked_by_another(first_slot, slots) is not None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
