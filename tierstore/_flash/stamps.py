"""Tells from a file's size and times whether it has been written to since it was opened.

Linux sets the times before a write's bytes land, so a check after a read covers that read.
"""

import os
from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import load_i64, load_u32, stack_words, store_word
from tierstore._flash.calls import STATX, load_word, syscall
from tierstore._flash.records import CHANGED, TRUNCATED, failure, file_at, span_of, want_at

INTACT = 0
SUSPECT = 1
"""A file with checksums may have changed. A block that matches its checksum now is still good."""
ANY_TIME = -1
"""A stamp's ``modified_ns`` while the store itself writes to the file."""

_EMPTY_PATH, _BASIC_FIELDS = 0x1000, 0x7FF
_LINKS, _SIZE, _CHANGED_TIME, _MODIFIED_TIME = 16, 40, 96, 112  # in struct statx
_statx, _name = stack_words(32), stack_words(1)


def stamp_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """Return the fields of a ``STAMP``."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink


@inline
def _time_ns(address: int) -> int:
    return load_word(address) * 1_000_000_000 + load_u32(address + 8)


@inline
def state_at(reader: Any, place: int) -> int:
    """Return `INTACT`, `SUSPECT` or a ``failure``, for the file that a place is in."""
    file, found, name = file_at(reader.files, span_of(reader, place).file), _statx(), _name()
    store_word(name, 0)
    if syscall(STATX, file.descriptor, name, _EMPTY_PATH, _BASIC_FIELDS, found, 0) < 0:
        return SUSPECT if file.has_checksums else INTACT
    size, modified_ns = load_i64(file.stamp), load_i64(file.stamp + 8)
    changed_ns, links = load_i64(file.stamp + 16), load_i64(file.stamp + 24)
    is_written = load_word(found + _SIZE) != size or (
        modified_ns != ANY_TIME and _time_ns(found + _MODIFIED_TIME) != modified_ns
    )
    if file.has_checksums:
        # The change time cannot be set back. It also moves, harmlessly, when the file loses its
        # link to a newer save.
        is_touched = _time_ns(found + _CHANGED_TIME) != changed_ns
        is_touched &= load_u32(found + _LINKS) == links
        return SUSPECT if is_written or is_touched else INTACT
    if is_written:
        return failure(TRUNCATED if load_word(found + _SIZE) < size else CHANGED, place, 0)
    return INTACT


@inline
def state_of_wants(reader: Any, wants: int, count: int) -> int:
    """Return the worst `state_at` of some ascending wants."""
    worst, file = INTACT, -1
    for index in range(count):
        place = want_at(wants, index).place
        if span_of(reader, place).file != file:
            file, state = span_of(reader, place).file, state_at(reader, place)
            if state < 0:
                return state
            worst = max(worst, state)
    return worst
