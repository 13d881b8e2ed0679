"""Opens a tier's files, and notices if one that has no checksums is written to.

Such a file has a *stamp*: its size and times when it was opened.
Linux sets a file's times before a write's bytes land, so a check after a read covers that read.
``cp -p`` sets the modification time back, and leaves only the change time moved. So do ``chmod``,
``ln`` and ``mv``, which change no row. The store's owner tells them apart through inotify, and
moves the stamp's change time on after the harmless ones.
"""

import contextlib
import ctypes
import errno
import glob
import os
import select
import struct
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from numpy.typing import NDArray

from tierstore._base.errors import TierUnavailableError
from tierstore._base.files import explained, new_draft
from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_i64,
    load_u32,
    now_ns,
    sleep_us,
    stack_words,
    store_i64,
    store_word,
)
from tierstore._base.sizes import KIB
from tierstore._flash.records import (
    CHANGED,
    READ_ERROR,
    TRUNCATED,
    copy_at,
    extent_at,
    failure,
    file_at,
    find_extent,
    load_word,
    tier_at,
)
from tierstore._memory.linux import AT_EMPTY_PATH, HAS_CALLS, STATX, checked_call, libc, syscall

PAGE_BYTES = 4 * KIB
_BUFFERED_ALIGNMENT = 512
# tmpfs, ramfs and hugetlbfs. The first has accepted O_DIRECT since Linux 6.6, and is memory still.
_MEMORY_FILE_SYSTEMS = 0x01021994, 0x858458F6, 0x958458F6
_DIRECT_ALIGNMENTS, _ALIGNMENTS_OFFSET = 0x2000, 152  # of statx
_BASIC_FIELDS = 0x7FF
_LINKS, _SIZE, _CHANGED_TIME, _MODIFIED_TIME = 16, 40, 96, 112  # in struct statx
_MODIFIED_NS, _CHANGED_NS, _IS_OVERWRITTEN, _IS_UNJUDGED = 8, 16, 24, 32  # in a STAMP
_statx, _name = stack_words(32), stack_words(1)
# How long a read waits for the owner to judge a new change time.
_PATIENCE_NS, _POLL_US = 1_000_000_000, 200

_IN_MODIFY, _IN_ATTRIB, _IN_MOVE_SELF, _IN_Q_OVERFLOW = 0x2, 0x4, 0x800, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the size of a name, which is 0 for a file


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
    libc.fstatfs(descriptor, status)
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


def check_stamps(address: int, copies: int, count: int, _: int) -> int:
    """Return 0 if the files of some ascending copies match their stamps, or a ``failure``."""
    tier, checked_file, place = tier_at(address, 0), -1, 0
    for index in range(count):
        copy = copy_at(copies, index)
        place = max(place, copy.place)
        while place < copy.place + copy.size:
            number = find_extent(tier, place)
            extent = extent_at(tier.extents, number)
            file = file_at(tier.files, extent.file)
            if file.stamp and extent.file != checked_file:
                checked_file, kind = extent.file, _change_to(file)
                if kind:
                    return failure(kind if kind > 0 else READ_ERROR, number, 0, max(-kind, 0))
            place = extent.place + extent.size
    return 0


@inline
def _change_to(file: Any) -> int:
    """Return 0, a kind of failure, or minus the errno that keeps the file from being checked."""
    found, name, stamp, deadline = _statx(), _name(), file.stamp, 0
    store_word(name, 0)
    while True:
        error = syscall(STATX, file.descriptor, name, AT_EMPTY_PATH, _BASIC_FIELDS, found, 0)
        if error:
            return error
        size, changed_ns = load_word(found + _SIZE), _time_ns(found + _CHANGED_TIME)
        is_same = changed_ns == acquire_i64(stamp + _CHANGED_NS)
        if (
            size != acquire_i64(stamp)
            or _time_ns(found + _MODIFIED_TIME) != acquire_i64(stamp + _MODIFIED_NS)
            or acquire_i64(stamp + _IS_OVERWRITTEN)
        ):
            store_i64(stamp + _IS_OVERWRITTEN, 1)
            return TRUNCATED if size < acquire_i64(stamp) else CHANGED
        if is_same:
            return 0
        if acquire_i64(stamp + _IS_UNJUDGED):  # even once a newer file has taken its name
            return CHANGED
        deadline = deadline or now_ns() + _PATIENCE_NS
        if now_ns() > deadline:  # nobody is watching
            if load_u32(found + _LINKS):
                store_i64(stamp + _IS_UNJUDGED, 1)
            else:  # a newer file has taken its name
                store_i64(stamp + _CHANGED_NS, changed_ns)
        sleep_us(_POLL_US)


@inline
def _time_ns(address: int) -> int:
    return load_word(address) * 1_000_000_000 + load_u32(address + 8)


class Watcher:
    """Stamps some open files, and keeps their `stamps` true from a thread of its own.

    `descriptors` are by the number of their ``STAMP``.
    """

    def __init__(self, descriptors: Mapping[int, int], stamps: NDArray[Any]) -> None:
        self._descriptors, self._stamps, self._process = descriptors, stamps, os.getpid()
        mask = _IN_MODIFY | _IN_ATTRIB | _IN_MOVE_SELF
        # Past the user's limits these fail, and then the harmless changes are refused too.
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched = {
            libc.inotify_add_watch(self._events, b"/proc/self/fd/%d" % descriptor, mask): number
            for number, descriptor in descriptors.items()
        }
        for number, descriptor in descriptors.items():
            status = os.fstat(descriptor)
            stamps[number] = status.st_size, status.st_mtime_ns, status.st_ctime_ns, 0, 0
        if self._events >= 0:
            self._stop = os.eventfd(0)
            self._thread = threading.Thread(target=self._run, name="tierstore-watch", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """End the thread. A forked child only closes its descriptors."""
        if self._events >= 0:
            if os.getpid() == self._process:
                os.eventfd_write(self._stop, 1)
                self._thread.join()
            os.close(self._stop)
            os.close(self._events)

    def _run(self) -> None:
        waiting = select.poll()
        for descriptor in (self._events, self._stop):
            waiting.register(descriptor, select.POLLIN)
        while self._stop not in dict(waiting.poll()):
            touched = self._take_events()
            while touched:
                times = {n: os.fstat(self._descriptors[n]).st_ctime_ns for n in touched}
                touched = self._take_events()  # any write that those times hide is among these
                for number, changed_ns in times.items():
                    self._stamps["is_unjudged"][number] = 0
                    self._stamps["changed_ns"][number] = changed_ns

    def _take_events(self) -> set[int]:
        """Mark the files that were written to, and return the others that something happened to."""
        touched: set[int] = set()
        while True:
            try:
                events = os.read(self._events, 256 * _EVENT.size)
            except BlockingIOError:
                return touched
            for watch, mask, _, _ in _EVENT.iter_unpack(events):
                if mask & _IN_Q_OVERFLOW:
                    self._stamps["is_overwritten"] = 1
                elif mask & _IN_MODIFY:
                    self._stamps["is_overwritten"][self._watched[watch]] = 1
                else:
                    touched.add(self._watched[watch])
