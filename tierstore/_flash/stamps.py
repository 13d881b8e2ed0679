"""Notices that a file with no checksums has been written to since it was opened.

Linux sets a file's times before a write's bytes land, so a check after a read covers that read.
``cp -p`` sets the modification time back, and leaves only the change time moved. So do ``chmod``,
``ln`` and ``mv``, which change no row. The store's owner tells them apart through inotify, and
moves the stamp's change time on after the harmless ones.
"""

import ctypes
import os
import select
import struct
import threading
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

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
from tierstore._flash.calls import load_word, syscall
from tierstore._flash.records import (
    CHANGED,
    FORKED,
    READ_ERROR,
    SIDE,
    TRUNCATED,
    copy_at,
    extent_at,
    failure,
    file_at,
    find_extent,
    table_of,
)
from tierstore._memory.linux import AT_EMPTY_PATH, STATX

_BASIC_FIELDS = 0x7FF
_LINKS, _SIZE, _CHANGED_TIME, _MODIFIED_TIME = 16, 40, 96, 112  # in struct statx
_MODIFIED_NS, _CHANGED_NS, _IS_OVERWRITTEN, _IS_UNJUDGED = 8, 16, 24, 32  # in a STAMP
_statx, _name = stack_words(32), stack_words(1)
# How long a read waits for the owner to judge a new change time.
_PATIENCE_NS, _POLL_US = 1_000_000_000, 200

_IN_MODIFY, _IN_ATTRIB, _IN_MOVE_SELF, _IN_Q_OVERFLOW = 0x2, 0x4, 0x800, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the size of a name, which is 0 for a file


@inline
def check_unchanged(tier: Any, copies: int, count: int) -> int:
    """Return 0 if the files of some ascending copies are as they should be, or a ``failure``."""
    checked_file, place = -1, 0
    for index in range(count):
        copy = copy_at(copies, index)
        place = max(place, copy.place)
        while place < copy.place + copy.size:
            number, table = find_extent(tier, place), table_of(tier, place)
            extent, kind = extent_at(tier.extents, number), 0
            if table.version and not place & SIDE:
                version = acquire_i64(table.version)
                if version < 0:
                    kind = CHANGED
                elif table.forked_version >= 0 and version != table.forked_version:
                    kind = FORKED
            elif extent.file != checked_file and file_at(tier.files, extent.file).stamp:
                checked_file, kind = extent.file, _change_to(file_at(tier.files, extent.file))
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
        libc, mask = ctypes.CDLL(None), _IN_MODIFY | _IN_ATTRIB | _IN_MOVE_SELF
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
