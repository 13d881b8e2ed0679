"""Queues of requests to a disk: io_uring, Linux AIO, or one ``pread`` at a time.

Compiled code uses all three alike: `push` requests, `turn` to submit them and wait for one, and
`pop` what has finished. One thread at a time uses a queue, and only in the process that made it.
"""

import contextlib
import errno
import mmap
import os
import struct
from typing import Any

import numpy as np

from tierstore._base.checks import check_choice
from tierstore._base.errors import TierUnavailableError
from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_u32,
    address_of,
    int_record,
    load_i32,
    load_i64,
    load_u32,
    record_reader,
    release_u32,
    store_word,
)
from tierstore._flash import calls
from tierstore._flash.calls import IO_GETEVENTS, IO_SUBMIT, IO_URING_ENTER, checked_call, syscall

ENGINES = ("io_uring", "aio", "pread")
"""Best first. Docker's default profile forbids io_uring, and ``fs.aio-max-nr`` can run out."""
ENGINE_VARIABLE = "TIERSTORE_FLASH_ENGINE"
DEPTH = 128
"""The most requests that a queue has in flight."""
NOTHING = -1
NOT_TRIED = -errno.EAGAIN
"""The result of a request that the caller should carry out itself."""

_URING, _AIO, _PREAD = range(3)
_EINTR, _EBUSY = -errno.EINTR, -errno.EBUSY
_REQUEST_BYTES, _COMPLETION_BYTES, _EVENT_BYTES = 64, 16, 32
_URING_READ, _URING_WRITE, _ENTER_GETEVENTS = 22, 23, 1
_COOP_TASKRUN = 1 << 8  # Linux 5.19: a completion does not interrupt a thread that is running
_NEEDED_FEATURES = 1 | 1 << 3  # one mapping for both rings; and Linux 5.6, for plain reads
_REQUESTS_OFFSET = 0x10000000

QUEUE = int_record(
    "lock "  # first, since atomics find it by address
    "engine handle "  # the ring's descriptor, or the AIO context
    "requests unsent "
    "request_tail completion_head completion_tail completion_mask "  # io_uring only
    "completions "
    "pointers finished "  # without io_uring: the address of each request; events not yet popped
    "buffer"  # for the reader that owns the queue
)
queue_at = record_reader(QUEUE)


class Queue:
    """Fills in a ``QUEUE`` record, and holds what it points to. Raises ``OSError`` if it cannot."""

    def __init__(self, record: Any, engine: str) -> None:
        self._process = os.getpid()
        record["engine"], record["unsent"], record["finished"] = ENGINES.index(engine), 0, 0
        with contextlib.ExitStack() as stack:
            if engine == "io_uring":
                self._open_ring(record, stack)
            else:
                self._open_list(record)
            if engine == "aio":
                context = np.zeros(1, np.int64)
                checked_call(calls.IO_SETUP, DEPTH, address_of(context))
                record["handle"] = context[0]
                stack.callback(self._destroy, int(context[0]))
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Give the queue back. Nothing may be in flight."""
        self._resources.close()

    def _open_ring(self, record: Any, stack: contextlib.ExitStack) -> None:
        parameters = np.zeros(30, np.uint32)  # struct io_uring_params
        try:
            parameters[2] = _COOP_TASKRUN
            ring = checked_call(calls.IO_URING_SETUP, DEPTH, address_of(parameters))
        except OSError:
            parameters[2] = 0
            ring = checked_call(calls.IO_URING_SETUP, DEPTH, address_of(parameters))
        stack.callback(os.close, ring)
        if parameters[5] & _NEEDED_FEATURES != _NEEDED_FEATURES:
            raise OSError(errno.ENOSYS, "it needs Linux 5.6")
        checked_call(IO_URING_ENTER, ring, 0, 0, 0, 0, 0)  # a filter may forbid only this
        completion_count, request_tail, order = map(int, parameters[[1, 11, 16]])
        completion_head, completion_tail, completions = map(int, parameters[[20, 21, 25]])
        size_bytes = max(order + 4 * DEPTH, completions + completion_count * _COMPLETION_BYTES)
        rings = stack.enter_context(mmap.mmap(ring, size_bytes))
        requests = stack.enter_context(
            mmap.mmap(ring, DEPTH * _REQUEST_BYTES, offset=_REQUESTS_OFFSET)
        )
        struct.pack_into(f"{DEPTH}I", rings, order, *range(DEPTH))
        start = address_of(np.frombuffer(rings, np.uint8))
        record["handle"], record["requests"] = ring, address_of(np.frombuffer(requests, np.uint8))
        record["request_tail"], record["completions"] = start + request_tail, start + completions
        record["completion_head"] = start + completion_head
        record["completion_tail"] = start + completion_tail
        record["completion_mask"] = completion_count - 1

    def _open_list(self, record: Any) -> None:
        requests, events = np.zeros((2, DEPTH, _REQUEST_BYTES // 8), np.int64)
        pointers = address_of(requests) + _REQUEST_BYTES * np.arange(DEPTH)
        self._arrays = requests, events, pointers
        record["requests"], record["completions"], record["pointers"] = map(
            address_of, self._arrays
        )

    def _destroy(self, context: int) -> None:
        if os.getpid() == self._process:  # a forked child does not inherit a context
            checked_call(calls.IO_DESTROY, context)


def open_queue(record: Any) -> tuple[Queue, str]:
    """Return a queue of the best engine that can be had, and the engine's name."""
    if asked := os.environ.get(ENGINE_VARIABLE):
        try:
            return Queue(record, check_choice(ENGINE_VARIABLE, asked, ENGINES)), asked
        except OSError as error:
            raise TierUnavailableError(
                f"{ENGINE_VARIABLE} asks for {asked}, which cannot be had: {error.strerror}"
            ) from error
    for engine in ENGINES[:-1]:
        with contextlib.suppress(OSError):
            return Queue(record, engine), engine
    return Queue(record, ENGINES[-1]), ENGINES[-1]


def engine_in_use() -> str:
    """Return the engine that a flash tier would get now."""
    queue, engine = open_queue(np.zeros(1, QUEUE)[0])
    queue.close()
    return engine


def why_engine_fails(engine: str) -> str | None:
    """Return the reason why an engine cannot be had, if there is one."""
    try:
        Queue(np.zeros(1, QUEUE)[0], engine).close()
    except OSError as error:
        return error.strerror
    return None


@inline
def push(
    queue: Any, tag: int, writes: bool, descriptor: int, address: int, size: int, offset: int
) -> None:
    """Add a read or a write, which `pop` will return by its `tag`."""
    if queue.engine == _URING:
        tail = load_u32(queue.request_tail)
        request = queue.requests + (tail & (DEPTH - 1)) * _REQUEST_BYTES  # struct io_uring_sqe
        store_word(request, (_URING_WRITE if writes else _URING_READ) | descriptor << 32)
        store_word(request + 8, offset)
        store_word(request + 16, address)
        store_word(request + 24, size)
        store_word(request + 32, tag)
        release_u32(queue.request_tail, tail + 1)
    else:
        request = queue.requests + queue.unsent * _REQUEST_BYTES  # struct iocb
        store_word(request, tag)
        store_word(request + 16, (1 if writes else 0) | descriptor << 32)
        store_word(request + 24, address)
        store_word(request + 32, size)
        store_word(request + 40, offset)
    queue.unsent += 1


@inline
def turn(queue: Any, waits: bool) -> int:
    """Submit what was pushed, and perhaps wait for a request to finish.

    Returns 0, even if a signal cut the wait short, or minus the errno of a queue that is broken.
    """
    least = 1 if waits else 0
    if queue.engine == _URING:
        result = syscall(IO_URING_ENTER, queue.handle, queue.unsent, least, _ENTER_GETEVENTS, 0, 0)
        queue.unsent -= max(result, 0)
    else:
        sent = result = 0
        while sent < queue.unsent:
            taken = NOT_TRIED
            if queue.engine == _AIO:
                pointers = queue.pointers + 8 * sent
                taken = syscall(IO_SUBMIT, queue.handle, queue.unsent - sent, pointers, 0, 0, 0)
            if taken <= 0:
                event = queue.completions + queue.finished * _EVENT_BYTES  # struct io_event
                store_word(event, load_i64(queue.requests + sent * _REQUEST_BYTES))
                store_word(event + 16, NOT_TRIED)
                queue.finished += 1
            sent += max(taken, 1)
        queue.unsent = 0
        if waits and not queue.finished:
            result = syscall(IO_GETEVENTS, queue.handle, 1, DEPTH, queue.completions, 0, 0)
            queue.finished = max(result, 0)
    return 0 if result >= 0 or result in (_EINTR, _EBUSY, NOT_TRIED) else result


@inline
def pop(queue: Any) -> tuple[int, int]:
    """Return the tag of a finished request, or `NOTHING`, and its bytes or minus its errno."""
    tag, result = NOTHING, 0
    if queue.engine == _URING:
        head = load_u32(queue.completion_head)
        if head != acquire_u32(queue.completion_tail):
            completion = queue.completions + (head & queue.completion_mask) * _COMPLETION_BYTES
            tag, result = load_i64(completion), load_i32(completion + 8)
            release_u32(queue.completion_head, head + 1)
    elif queue.finished:
        queue.finished -= 1
        event = queue.completions + queue.finished * _EVENT_BYTES
        tag, result = load_i64(event), load_i64(event + 16)
    return tag, result
