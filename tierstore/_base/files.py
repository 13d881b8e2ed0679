"""Paths, errors of the file system, and replacing a file all at once."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    TierStoreError,
)

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_DRAFT = re.compile(r"\.tierstore-[0-9a-f]{16}\.draft")


class FileAccessError(TierStoreError, OSError):
    """The file system refused a read or a write; ``errno`` says why."""


class FilePermissionError(FileAccessError, PermissionError):
    """The process may not read or write the path."""


def check_path(path: PathLike) -> str:
    """Return `path` as text."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"path must be a string or a Path, not {path!r}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidValueError(f"path must name a file, not {text!r}")
    return text


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn an ``OSError`` into a ``TierStoreError`` whose message begins with `failure`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, TierStoreError):
            raise
        kinds = {FileNotFoundError: MissingFileError, PermissionError: FilePermissionError}
        kind = kinds.get(type(error), FileAccessError)
        raise kind(error.errno, f"{failure}: {error.strerror or error}") from error


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path`, durably, if the block ends without error.

    The old file is never written to, so whoever has it open or mapped keeps reading it whole.
    """
    target = os.path.realpath(path)  # a symbolic link stays, and points to the new file
    folder = os.path.dirname(target)
    permissions = _permissions_to_keep(path)
    with new_draft(folder) as file:
        try:
            if permissions is not None:
                with contextlib.suppress(PermissionError):  # FAT and some network mounts have none
                    os.fchmod(file.fileno(), permissions)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, target)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(file.name)
    _sync_folder(folder)


def _permissions_to_keep(path: str) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if not path.endswith(os.sep):
            return None
        mode = stat.S_IFDIR
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise InvalidValueError(f"cannot write one file to {path}: it is {kind}")
    return stat.S_IMODE(mode)


def new_draft(folder: str, permissions: int = 0o666) -> BinaryIO:
    """Return a new, locked file, having removed the drafts whose writers were killed."""
    with contextlib.suppress(OSError):  # a folder may be writable and not readable
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            remove_if_stale(os.path.join(folder, name))
    while True:
        name = os.path.join(folder, f".tierstore-{secrets.token_hex(8)}.draft")
        file = open(name, "x+b", opener=functools.partial(os.open, mode=permissions))  # noqa: SIM115
        with contextlib.suppress(OSError):  # with no locks, no draft is taken for stale
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(name):  # or another swept it away before it was locked
            return file
        file.close()


def remove_if_stale(draft: str) -> None:
    """Remove a draft that nobody has locked."""
    with contextlib.suppress(OSError), open_without_waiting(draft) as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(draft)


def open_without_waiting(path: str) -> BinaryIO:
    """Open `path` to read. A plain ``open`` would hang on a pipe that has no writer."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def _sync_folder(folder: str) -> None:
    """Make the rename survive a power cut, where the file system lets a folder be synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # a folder may be writable and not readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
