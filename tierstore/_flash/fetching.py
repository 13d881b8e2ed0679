"""The loop that keeps a disk's queue full.

Wants come in ascending order and do not overlap. Neighbours are merged into a *run*, which is one
request, widened to the device's blocks, and to the checksums' blocks where those need checking. A
run passes through one slot of the queue's buffer, so memory is bounded however much is wanted.
"""

import errno
import functools
from typing import Any

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    atomic_add,
    copy_bytes,
    int_record,
    load_u32,
    record_reader,
    release_i64,
    sleep_us,
    store_word,
    try_claim,
)
from tierstore._base.sizes import KIB, MIB
from tierstore._flash import records
from tierstore._flash.calls import are_equal, atomic_or, load_word, now_ns, pread, pwrite
from tierstore._flash.checksums import crc32
from tierstore._flash.queues import DEPTH, NOT_TRIED, NOTHING, QUEUE, pop, push, queue_at, turn
from tierstore._flash.records import (
    BULK,
    DAMAGED,
    IO_ERROR,
    OFFSET_MASK,
    TRUNCATED,
    VERIFY,
    WRITE,
    WRITE_ERROR,
    failure,
    file_at,
    is_checked,
    reader_at,
    span_of,
    want_at,
)
from tierstore._flash.stamps import SUSPECT, state_of_wants

_PAGE_BYTES = 4 * KIB
# A slot is as large as the largest want, within these bounds. Larger slots make a shallower queue.
_LEAST_SLOT_BYTES, _BULK_SLOT_BYTES, _MOST_SLOT_BYTES = 24 * KIB, 56 * KIB, 256 * KIB
# What a disk transfers in about the time that one more request takes of it.
_BULK_GAP_BYTES = 16 * KIB
_SLOTS_BYTES = 4 * MIB
# The disk starts on the first requests of a call while the rest are being prepared.
_SENT_TOGETHER = 32
_QUEUE_BYTES, _POLL_US = QUEUE.itemsize, 50
_EINTR, _EIO, _ENOSPC = -errno.EINTR, errno.EIO, errno.ENOSPC

_RUN = int_record(
    "first stop "  # its wants; the first may have begun in an earlier run, and the last go on
    "low high "  # the places that it must read
    "descriptor offset size address "  # the request
    "origin "  # plus a place, where that byte lands
    "is_writing"
)
_run_at = record_reader(_RUN)
# A queue's buffer begins with the runs and a stack of the free ones.
_RUNS_BYTES = DEPTH * _RUN.itemsize
_HEAD_BYTES = 64 * KIB


def buffer_bytes(block_bytes: int, alignment: int) -> int:
    """Return the size of a queue's buffer, given the largest block and alignment of any span."""
    return _HEAD_BYTES + max(_SLOTS_BYTES, block_bytes + _MOST_SLOT_BYTES + 4 * alignment)


@functools.cache
def compiled_fetch() -> Any:
    """Return `fetch` as a C function."""
    return c_function(fetch)


@inline
def _round_up(value: int, power_of_two: int) -> int:
    return (value + power_of_two - 1) & -power_of_two


@inline
def _needs_check(span: Any, block: int, mode: int) -> bool:
    return span.checksums != 0 and (mode == VERIFY or not is_checked(span, block))


@inline
def _slot_sizes(reader: Any, wants: int, count: int, mode: int) -> tuple[int, int]:
    """Return the most bytes that a run may need, and the distance between slots."""
    size = _BULK_SLOT_BYTES if mode in (BULK, VERIFY) else _LEAST_SLOT_BYTES
    alignment = _PAGE_BYTES
    for index in range(count):
        want = want_at(wants, index)
        span, start = span_of(reader, want.place), want.place & OFFSET_MASK
        size = max(size, min(want.size, _MOST_SLOT_BYTES))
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
def _plan(reader: Any, run: Any, wants: int, count: int, done: int, room: int, mode: int) -> None:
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
def _complete(reader: Any, run: Any, result: int) -> int:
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
def _deliver(reader: Any, run: Any, wants: int, mode: int) -> int:
    """Check a run that was read, and copy its wants out or, for a write, in. Returns a status."""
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
        theirs, ours = want.address + start - want.place, run.origin + start
        if mode != WRITE:
            copy_bytes(theirs, ours, stop - start)
        elif not are_equal(ours, theirs, stop - start):
            copy_bytes(ours, theirs, stop - start)
            run.is_writing = 1
    return 0


@inline
def _claim_queue(reader: Any) -> int:
    """Take the first queue that is free, so that few buffers are ever touched."""
    while True:
        for index in range(reader.queue_count):
            if try_claim(reader.queues + index * _QUEUE_BYTES):
                return reader.queues + index * _QUEUE_BYTES
        sleep_us(_POLL_US)


@inline
def _transfer(reader: Any, wants: int, count: int, mode: int) -> int:
    began = now_ns()
    room, stride = _slot_sizes(reader, wants, count, mode)
    lock = _claim_queue(reader)
    queue = queue_at(lock, 0)
    runs, stack = queue.buffer, queue.buffer + _RUNS_BYTES
    slots = min((reader.buffer_bytes - _HEAD_BYTES) // stride, DEPTH)
    index = done = status = used = free = reads = read_bytes = written_bytes = latency_ns = 0
    if not runs:
        status = failure(IO_ERROR, want_at(wants, 0).place, _EIO)
    moment = now_ns()
    while used > free or (index < count and not status):
        while index < count and not status and used - free < slots:
            if queue.unsent >= _SENT_TOGETHER:
                break
            if free:
                free -= 1
                slot = load_word(stack + 8 * free)
            else:
                slot, used = used, used + 1
            run = _run_at(runs, slot)
            run.first, run.address = index, runs + _HEAD_BYTES + slot * stride
            _plan(reader, run, wants, count, done, room, mode)
            push(
                queue, slot, run.is_writing != 0, run.descriptor, run.address, run.size, run.offset
            )
            last = want_at(wants, run.stop - 1)
            done = min(last.place + last.size, run.high)
            index = run.stop - (done < last.place + last.size)
            reads, read_bytes = reads + 1, read_bytes + run.size
        in_flight = used - free
        broken = turn(queue, in_flight == slots or index == count or status != 0)
        if broken:
            queue.buffer = 0  # the disk may still write to it
            status = failure(IO_ERROR, want_at(wants, 0).place, -broken)
            break
        slot, result = pop(queue)
        while slot != NOTHING:
            run = _run_at(runs, slot)
            was_writing, status = run.is_writing, status or _complete(reader, run, result)
            if not was_writing and not status:
                status = _deliver(reader, run, wants, mode)
            if run.is_writing and not was_writing:
                push(
                    queue,
                    slot,
                    run.is_writing != 0,
                    run.descriptor,
                    run.address,
                    run.size,
                    run.offset,
                )
                written_bytes += run.size
            else:
                store_word(stack + 8 * free, slot)
                free += 1
            slot, result = pop(queue)
        earlier, moment = moment, now_ns()
        latency_ns += in_flight * (moment - earlier)
    release_i64(lock, 0)
    atomic_add(reader.counters + records.READS, reads)
    atomic_add(reader.counters + records.READ_BYTES, read_bytes)
    atomic_add(reader.counters + records.WRITTEN_BYTES, written_bytes)
    atomic_add(reader.counters + records.WAIT_NS, moment - began)
    atomic_add(reader.counters + records.LATENCY_NS, latency_ns)
    return status


def fetch(address: int, wants: int, count: int, mode: int) -> int:
    """Copy each want to its address, or write it from there. Returns 0 or a ``failure``.

    A write reads the blocks around its wants, and writes back those that it changes.
    """
    reader = reader_at(address, 0)
    while True:
        status = _transfer(reader, wants, count, mode)
        if not status and mode != WRITE:
            status = state_of_wants(reader, wants, count)
        if status != SUSPECT:
            break
        if mode == VERIFY:
            return 0
        mode = VERIFY
    if status:
        atomic_add(reader.counters + records.ERRORS, 1)
    return status
