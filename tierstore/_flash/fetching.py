"""The loop that keeps a disk's queue full.

Copies come in ascending order and do not overlap. A *run* is one request to the disk: neighbouring
copies of one extent, widened to whole blocks of checksums and of the device. Each run passes
through one slot of the queue's buffer, so memory is bounded however much is asked for.
"""

import errno
from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import (
    atomic_add,
    copy_bytes,
    int_record,
    load_u32,
    now_ns,
    prefetch_to_l2,
    record_reader,
    release_i64,
    same_bytes,
    sleep_us,
    stack_words,
    store_word,
    try_claim,
)
from tierstore._base.sizes import KIB
from tierstore._flash import records
from tierstore._flash.checksums import RESIDUE, crc32
from tierstore._flash.queues import (
    DEPTH,
    NOT_TRIED,
    NOTHING,
    QUEUE,
    pop,
    pread,
    push,
    pwrite,
    queue_at,
    turn,
)
from tierstore._flash.records import (
    BULK,
    DAMAGED,
    READ_ERROR,
    TRUNCATED,
    WRITE,
    WRITE_ERROR,
    call_step,
    copy_at,
    extent_at,
    failure,
    file_at,
    find_extent,
    load_word,
    tier_at,
)

# Larger slots make larger requests and a shallower queue.
_SLOT_BYTES, _BULK_SLOT_BYTES, _DENSE_SLOT_BYTES = 16 * KIB, 32 * KIB, 256 * KIB
# What a disk transfers in about the time that one more request takes of it.
_GAP_BYTES = 8 * KIB
# The disk starts on the first requests of a call while the rest are being prepared.
_SENT_TOGETHER = 32
_QUEUE_BYTES, _POLL_US = QUEUE.itemsize, 50
_EINTR, _EIO, _ENOSPC = -errno.EINTR, errno.EIO, errno.ENOSPC

_RUN = int_record(
    "extent "
    "first stop "  # its copies; the first may have begun in an earlier run, and the last go on
    "low high "  # the places that it serves
    "descriptor is_direct alignment is_writing address offset size "  # the request
    "needed_bytes"  # of the request, since the last block of a file need not be whole
)
_run_at = record_reader(_RUN)
_new_runs, _new_stack = stack_words(DEPTH * _RUN.itemsize // 8), stack_words(DEPTH)


def fetch(address: int, copies: int, count: int, mode: int) -> int:
    """Read each copy to its address, or write it from there. Returns 0 or a ``failure``.

    A write reads the device's blocks around its copies, and writes back those that it changes.
    """
    tier, began = tier_at(address, 0), now_ns()
    slot_bytes, gap = _slot_and_gap(tier, copies, count, mode)
    number = _claim_queue(tier)
    queue, buffer = queue_at(tier.queues, number), tier.buffers + number * tier.buffer_bytes
    runs, free_slots = _new_runs(), _new_stack()
    slots = min(tier.buffer_bytes // slot_bytes, queue.depth)
    index = done = status = used = free = reads = read_bytes = written_bytes = latency_ns = 0
    if not slots:
        status = failure(READ_ERROR, find_extent(tier, copy_at(copies, 0).place), 0, _EIO)
    moment = now_ns()
    while used > free or (index < count and not status):
        while index < count and not status and used - free < slots:
            if queue.unsent >= _SENT_TOGETHER:
                break
            if free:
                free -= 1
                slot = load_word(free_slots + 8 * free)
            else:
                slot, used = used, used + 1
            run = _run_at(runs, slot)
            run.first, run.address = index, buffer + slot * slot_bytes
            run.low = max(copy_at(copies, index).place, done)
            _plan(tier, run, copies, count, slot_bytes, gap)
            push(queue, slot, run)
            last, done = copy_at(copies, run.stop - 1), run.high
            index = run.stop - (done < last.place + last.size)
            reads, read_bytes = reads + 1, read_bytes + run.size
        in_flight = used - free
        broken = turn(queue, in_flight == slots or index == count or status != 0)
        if broken:
            queue.depth = 0  # what it has in flight would be taken for a later call's
            status = failure(READ_ERROR, _run_at(runs, 0).extent, 0, -broken)
            break
        for _ in range(_SENT_TOGETHER):  # then refill, or the disk would stand idle
            slot, result = pop(queue)
            if slot == NOTHING:
                break
            run = _run_at(runs, slot)
            status = status or _complete(run, result)
            if not status and mode != WRITE:
                status = _deliver(tier, run, copies)
            may_write = not status and mode == WRITE and not run.is_writing
            if may_write and call_step(tier.modify, address, copies, runs, slot):
                push(queue, slot, run)
                written_bytes += run.size
            else:
                store_word(free_slots + 8 * free, slot)
                free += 1
        earlier, moment = moment, now_ns()
        latency_ns += in_flight * (moment - earlier)
    release_i64(tier.queues + number * _QUEUE_BYTES, 0)
    atomic_add(tier.counters + records.READS, reads)
    atomic_add(tier.counters + records.READ_BYTES, read_bytes)
    atomic_add(tier.counters + records.WRITTEN_BYTES, written_bytes)
    atomic_add(tier.counters + records.WAIT_NS, moment - began)
    atomic_add(tier.counters + records.LATENCY_NS, latency_ns)
    return call_step(tier.check, address, copies, count, mode) or status


@inline
def _claim_queue(tier: Any) -> int:
    """Take the first queue that is free, so that few buffers are ever touched."""
    while True:
        for number in range(tier.queue_count):
            if try_claim(tier.queues + number * _QUEUE_BYTES):
                return number
        sleep_us(_POLL_US)


@inline
def _slot_and_gap(tier: Any, copies: int, count: int, mode: int) -> tuple[int, int]:
    """Return the size of a slot, and the longest gap between copies that a run reads through."""
    size, last = 0, copy_at(copies, count - 1)
    for index in range(count):
        size += copy_at(copies, index).size
    slot_bytes, gap = (_BULK_SLOT_BYTES, _GAP_BYTES) if mode == BULK else (_SLOT_BYTES, 0)
    if 2 * size > last.place + last.size - copy_at(copies, 0).place:
        slot_bytes, gap = _DENSE_SLOT_BYTES, _GAP_BYTES
    # Both are multiples of the alignment, if they are the larger. So every slot is aligned.
    return max(slot_bytes, tier.least_slot_bytes), gap


@inline
def _plan(tier: Any, run: Any, copies: int, count: int, slot_bytes: int, gap: int) -> None:
    """Fill in the run that begins at the place ``run.low`` of the copy ``run.first``.

    In an extent with no checksums, no two runs share a block of the device. Writes rely on that.
    """
    run.extent = find_extent(tier, run.low)
    extent = extent_at(tier.extents, run.extent)
    file, block = file_at(tier.files, extent.file), extent.block_bytes
    stride, alignment = block + extent.trailer_bytes, file.alignment
    run.offset = (extent.offset + (run.low - extent.place) // block * stride) & -alignment
    limit = min((run.offset + slot_bytes - extent.offset) // stride * block, extent.size)
    run.stop, end = run.first, run.offset
    while run.stop < count:
        copy = copy_at(copies, run.stop)
        start = max(copy.place, run.low) - extent.place
        if start >= limit or (extent.offset + start // block * stride) & -alignment > end + gap:
            break
        high = min(copy.place + copy.size - extent.place, limit)
        needed = extent.offset + min((high + block - 1) // block * stride, extent.file_bytes)
        run.high, run.needed_bytes = extent.place + high, needed - run.offset
        run.stop, end = run.stop + 1, (needed + alignment - 1) & -alignment
    run.descriptor, run.is_direct, run.alignment = file.descriptor, file.is_direct, alignment
    run.size, run.is_writing = end - run.offset, 0
    prefetch_to_l2(extent.checksums + 4 * ((run.low - extent.place) // block))


@inline
def _complete(run: Any, result: int) -> int:
    """Carry out what is left of a request that was cut short or not tried. Returns a status."""
    done = 0
    while result < run.needed_bytes:
        if result < 0 and result != NOT_TRIED and result != _EINTR:
            kind = WRITE_ERROR if run.is_writing else READ_ERROR
            return failure(kind, run.extent, run.offset, -result)
        if result >= 0:
            if result & -run.alignment <= done:
                kind = WRITE_ERROR if run.is_writing else TRUNCATED
                return failure(kind, run.extent, run.offset, _ENOSPC)
            done = result & -run.alignment
        if run.is_writing:
            result = pwrite(run.descriptor, run.address + done, run.size - done, run.offset + done)
        else:
            result = pread(run.descriptor, run.address + done, run.size - done, run.offset + done)
        result += done if result >= 0 else 0
    return 0


@inline
def _deliver(tier: Any, run: Any, copies: int) -> int:
    """Check the blocks of a run that was read, and copy out of them. Returns a status."""
    extent, checked = extent_at(tier.extents, run.extent), -1
    origin, block_bytes = run.address - run.offset + extent.offset, extent.block_bytes
    stride = block_bytes + extent.trailer_bytes
    for index in range(run.first, run.stop):
        copy = copy_at(copies, index)
        start = max(copy.place, run.low) - extent.place
        stop = min(copy.place + copy.size, run.high) - extent.place
        while start < stop:
            at, size = start, stop - start
            if stride > 1:
                block, inside = start // block_bytes, start % block_bytes
                at, size = block * stride + inside, min(size, block_bytes - inside)
                if block != checked:
                    first, checked = block * stride, block
                    wanted = load_u32(extent.checksums + 4 * block) if extent.checksums else RESIDUE
                    if crc32(origin + first, min(stride, extent.file_bytes - first)) != wanted:
                        return failure(DAMAGED, run.extent, extent.offset + first, 0)
            copy_bytes(copy.address + extent.place + start - copy.place, origin + at, size)
            start += size
    return 0


def modify(address: int, copies: int, runs: int, slot: int) -> int:
    """Copy into a run that was read, and make it a write of the blocks that changed, if any did.

    So undoing a write that the disk cut short needs no block that the disk refused.
    """
    run = _run_at(runs, slot)
    extent, alignment = extent_at(tier_at(address, 0).extents, run.extent), run.alignment
    origin, first, end = run.address - run.offset + extent.offset - extent.place, 0, 0
    for index in range(run.first, run.stop):
        copy = copy_at(copies, index)
        start, stop = max(copy.place, run.low), min(copy.place + copy.size, run.high)
        while start < stop:
            old, new = origin + start, copy.address + start - copy.place
            size = min(stop - start, alignment - old % alignment)
            if not same_bytes(old, new, size):
                copy_bytes(old, new, size)
                first, end = first or old & -alignment, (old & -alignment) + alignment
            start += size
    run.offset += first - run.address
    run.address, run.size, run.needed_bytes, run.is_writing = first, end - first, end - first, 1
    return first != 0
