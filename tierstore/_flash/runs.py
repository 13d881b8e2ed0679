"""A *run* is one request to the disk: some neighbouring wants, widened to the device's blocks.

Where a block still needs checking, the run is widened to that whole block as well.
"""

import errno
from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import (
    copy_bytes,
    int_record,
    load_u32,
    record_reader,
)
from tierstore._base.sizes import KIB
from tierstore._flash.calls import are_equal, atomic_or, pread, pwrite
from tierstore._flash.checksums import crc32
from tierstore._flash.queues import NOT_TRIED
from tierstore._flash.records import (
    BULK,
    DAMAGED,
    IO_ERROR,
    OFFSET_MASK,
    TRUNCATED,
    VERIFY,
    WRITE_ERROR,
    failure,
    file_at,
    is_checked,
    span_of,
    want_at,
)

_PAGE_BYTES = 4 * KIB
# A slot is as large as the largest want, within these bounds. Larger slots make a shallower queue.
_LEAST_SLOT_BYTES, _BULK_SLOT_BYTES, MOST_SLOT_BYTES = 24 * KIB, 56 * KIB, 256 * KIB
# What a disk transfers in about the time that one more request takes of it.
_BULK_GAP_BYTES = 8 * KIB
_EINTR, _ENOSPC = -errno.EINTR, errno.ENOSPC

RUN = int_record(
    "first stop "  # its wants; the first may have begun in an earlier run, and the last go on
    "low high "  # the places that it must read
    "descriptor offset size address "  # the request
    "origin "  # plus a place, where that byte lands
    "is_writing"
)
run_at = record_reader(RUN)


@inline
def _round_up(value: int, power_of_two: int) -> int:
    return (value + power_of_two - 1) & -power_of_two


@inline
def _needs_check(span: Any, block: int, mode: int) -> bool:
    return span.checksums != 0 and (mode == VERIFY or not is_checked(span, block))


@inline
def slot_sizes(reader: Any, wants: int, count: int, mode: int) -> tuple[int, int]:
    """Return the most bytes that a run may need, and the distance between slots."""
    size = _BULK_SLOT_BYTES if mode in (BULK, VERIFY) else _LEAST_SLOT_BYTES
    alignment = _PAGE_BYTES
    for index in range(count):
        want = want_at(wants, index)
        span, start = span_of(reader, want.place), want.place & OFFSET_MASK
        size = max(size, min(want.size, MOST_SLOT_BYTES))
        alignment = max(alignment, file_at(reader.files, span.file).alignment)
        if span.block_bytes > size:
            for block in range(
                start // span.block_bytes, -(-(start + want.size) // span.block_bytes)
            ):
                if _needs_check(span, block, mode):
                    size = span.block_bytes
    size = _round_up(size, alignment)
    return size, size + 2 * alignment


@inline
def plan(reader: Any, run: Any, wants: int, count: int, done: int, room: int, mode: int) -> None:
    """Fill in the run that begins with want ``run.first``, but not before the place `done`."""
    place = max(want_at(wants, run.first).place, done)
    span, base = span_of(reader, place), place & ~OFFSET_MASK
    file, block_bytes = file_at(reader.files, span.file), span.block_bytes
    gap = _BULK_GAP_BYTES if mode in (BULK, VERIFY) else 0
    low = high = limit = end = 0
    run.stop = run.first
    while run.stop < count and want_at(wants, run.stop).place & ~OFFSET_MASK == base:
        want = want_at(wants, run.stop)
        start = max(want.place, done) - base
        if _needs_check(span, start // block_bytes, mode):
            start -= start % block_bytes
        if run.stop == run.first:
            low, limit = start, start + room
            if block_bytes <= room:
                limit -= limit % block_bytes
        elif start >= limit or (span.offset + start) & -file.alignment > end + gap:
            break
        stop = min(want.place - base + want.size, limit)
        if _needs_check(span, (stop - 1) // block_bytes, mode):
            stop = min(stop + -stop % block_bytes, span.padded_size)
        high = max(high, stop)
        end = _round_up(span.offset + high, file.alignment)
        run.stop += 1
    run.low, run.high, run.is_writing = base + low, base + high, 0
    run.descriptor, run.offset = file.descriptor, (span.offset + low) & -file.alignment
    run.size, run.origin = end - run.offset, run.address + span.offset - run.offset - base


@inline
def complete(reader: Any, run: Any, result: int) -> int:
    """Carry out what is left of a request that was cut short or not tried. Returns a status."""
    alignment = file_at(reader.files, span_of(reader, run.low).file).alignment
    # The last block of a file need not be whole.
    needed, done = run.size if run.is_writing else run.origin + run.high - run.address, 0
    while result < needed:
        if result < 0 and result != NOT_TRIED and result != _EINTR:
            return failure(WRITE_ERROR if run.is_writing else IO_ERROR, run.low, -result)
        if result >= 0:
            if result & -alignment <= done:
                return failure(WRITE_ERROR if run.is_writing else TRUNCATED, run.low, _ENOSPC)
            done = result & -alignment
        if run.is_writing:
            result = pwrite(run.descriptor, run.address + done, run.size - done, run.offset + done)
        else:
            result = pread(run.descriptor, run.address + done, run.size - done, run.offset + done)
        result += done if result >= 0 else 0
    return 0


@inline
def deliver(reader: Any, run: Any, wants: int, mode: int) -> int:
    """Check a run that was read, and copy its wants out. Returns a status."""
    span, base = span_of(reader, run.low), run.low & ~OFFSET_MASK
    block_bytes, block = span.block_bytes, 0
    for index in range(run.first, run.stop):
        want = want_at(wants, index)
        start, stop = max(want.place, run.low), min(want.place + want.size, run.high)
        block = max(block, (start - base) // block_bytes)
        while span.checksums and base + block * block_bytes < stop:
            if _needs_check(span, block, mode):
                at = block * block_bytes
                found = crc32(run.origin + base + at, min(block_bytes, span.padded_size - at))
                if found != load_u32(span.checksums + 4 * block):
                    return failure(DAMAGED, base + at, 0)
                atomic_or(span.checked + 8 * (block >> 6), 1 << (block & 63))
            block += 1
        copy_bytes(want.address + start - want.place, run.origin + start, stop - start)
    return 0


@inline
def patch(reader: Any, run: Any, wants: int) -> None:
    """Copy its wants into a run that was read, and make it a write of the blocks that changed.

    So undoing a write that the disk cut short needs no block that the disk refused.
    """
    alignment, first, end = file_at(reader.files, span_of(reader, run.low).file).alignment, 0, 0
    for index in range(run.first, run.stop):
        want = want_at(wants, index)
        start, stop = max(want.place, run.low), min(want.place + want.size, run.high)
        while start < stop:
            ours, theirs = run.origin + start, want.address + start - want.place
            size = min(stop - start, alignment - ours % alignment)
            if not are_equal(ours, theirs, size):
                copy_bytes(ours, theirs, size)
                first, end = first or ours & -alignment, (ours & -alignment) + alignment
            start += size
    if first:
        run.offset += first - run.address
        run.address, run.size, run.is_writing = first, end - first, 1
