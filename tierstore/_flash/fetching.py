"""The loop that keeps a disk's queue full.

Wants come in ascending order and do not overlap. Each run of them passes through one slot of the
queue's buffer, so memory is bounded however much is wanted.
"""

import errno
import functools
from typing import Any

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    atomic_add,
    release_i64,
    sleep_us,
    store_word,
    try_claim,
)
from tierstore._base.sizes import KIB, MIB
from tierstore._flash import records
from tierstore._flash.calls import load_word, now_ns
from tierstore._flash.queues import DEPTH, NOTHING, QUEUE, pop, push, queue_at, turn
from tierstore._flash.records import (
    IO_ERROR,
    VERIFY,
    WRITE,
    failure,
    reader_at,
    want_at,
)
from tierstore._flash.runs import (
    MOST_SLOT_BYTES,
    RUN,
    complete,
    deliver,
    patch,
    plan,
    run_at,
    slot_sizes,
)
from tierstore._flash.stamps import SUSPECT, state_of_wants

_SLOTS_BYTES = 4 * MIB
# The disk starts on the first requests of a call while the rest are being prepared.
_SENT_TOGETHER = 32
_QUEUE_BYTES, _POLL_US = QUEUE.itemsize, 50
_EIO = errno.EIO

# A queue's buffer begins with the runs and a stack of the free ones.
_RUNS_BYTES = DEPTH * RUN.itemsize
_HEAD_BYTES = 64 * KIB


def buffer_bytes(block_bytes: int, alignment: int) -> int:
    """Return the size of a queue's buffer, given the largest block and alignment of any span."""
    return _HEAD_BYTES + max(_SLOTS_BYTES, block_bytes + MOST_SLOT_BYTES + 4 * alignment)


@functools.cache
def compiled_fetch() -> Any:
    """Return `fetch` as a C function."""
    return c_function(fetch)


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
    room, stride = slot_sizes(reader, wants, count, mode)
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
            run = run_at(runs, slot)
            run.first, run.address = index, runs + _HEAD_BYTES + slot * stride
            plan(reader, run, wants, count, done, room, mode)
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
            run = run_at(runs, slot)
            was_writing, status = run.is_writing, status or complete(reader, run, result)
            if not was_writing and not status:
                if mode == WRITE:
                    patch(reader, run, wants)
                else:
                    status = deliver(reader, run, wants, mode)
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
