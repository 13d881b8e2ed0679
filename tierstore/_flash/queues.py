"""Queues of requests to a disk: io_uring, Linux AIO, or one ``pread`` at a time.

Compiled code uses all three alike: `push` requests, `turn` to submit them and wait for one, and
`pop` what has finished. One thread at a time uses a queue, and only in the process that made it.
The Python bindings of io_uring would take the GIL for every request.

All of a process's file tiers share one set of queues, so a reload opens and closes none. Closing an
AIO context takes over 30 ms.
"""

import contextlib
import errno
import mmap
import os
import struct
import weakref
from typing import Any

import numpy as np
from numba import types

from tierstore._base.checks import check_choice
from tierstore._base.errors import TierUnavailableError
from tierstore._base.jit import inline
from tierstore._base.raw import (
    I32,
    I64,
    acquire_u32,
    address_of,
    call_named,
    int_record,
    load_i32,
    load_i64,
    load_u32,
    primitive,
    record_reader,
    release_u32,
    store_word,
)
from tierstore._memory import linux
from tierstore._memory.linux import IO_GETEVENTS, IO_SUBMIT, IO_URING_ENTER, checked_call, syscall

ENGINES = ("io_uring", "aio", "pread")
"""Best first. Docker's default profile forbids io_uring, and ``fs.aio-max-nr`` can run out."""
ENGINE_VARIABLE = "TIERSTORE_FLASH_ENGINE"
DEPTH = 128
"""The most requests that a queue has in flight."""
NOTHING = -1
NOT_TRIED = -errno.EAGAIN
"""The result of a request that the caller should carry out itself."""

# A thread holds a queue while it waits for the disk, so there are more than there are CPUs.
_QUEUES_A_CPU, _MOST_QUEUES = 4, 16
# Linux gives an AIO context room for twice what it asks of fs.aio-max-nr, which is 65,536 for the
# whole host. A process asks for 120, so that the 512 of a shared store fit.
_AIO_DEPTHS = 128, 64, 32, 16
_URING, _AIO, _PREAD = range(3)
_EINTR, _EBUSY = -errno.EINTR, -errno.EBUSY
_REQUEST_BYTES, _COMPLETION_BYTES, _EVENT_BYTES = 64, 16, 32
_URING_READ, _URING_WRITE, _ENTER_GETEVENTS = 22, 23, 1
_COOP_TASKRUN = 1 << 8  # Linux 5.19: a completion does not interrupt a thread that is running
_NEEDED_FEATURES = 1 | 1 << 3  # one mapping for both rings; and Linux 5.6, for plain reads
_REQUESTS_OFFSET = 0x10000000
_int = types.int64

QUEUE = int_record(
    "lock "  # first, since atomics find it by address
    "engine handle "  # the ring's descriptor, or the AIO context
    "depth "  # 0 once it is broken
    "requests unsent "
    "request_tail completion_head completion_tail completion_mask "  # io_uring only
    "completions "
    "pointers finished"  # without io_uring: the address of each request; events not yet popped
)
queue_at = record_reader(QUEUE)


class Queues:
    """``QUEUE`` records of one engine, open while this lives. Raises ``OSError`` if it has none."""

    def __init__(self, engine: str) -> None:
        count = min(_QUEUES_A_CPU * len(linux.allowed_cpus()), _MOST_QUEUES)
        depths = _AIO_DEPTHS if engine == "aio" else (DEPTH,) * count
        records, opened, resources = np.zeros(len(depths), QUEUE), 0, contextlib.ExitStack()
        records["engine"], records["depth"] = ENGINES.index(engine), depths
        self._lists = np.zeros((len(depths), 3, DEPTH * _REQUEST_BYTES // 8), np.int64)
        weakref.finalize(self, resources.close).atexit = False  # an exit handler may still save
        try:
            for record, lists in zip(records, self._lists, strict=True):
                if engine == "io_uring":
                    _open_ring(record, resources)
                else:
                    _open_list(record, lists, resources)
                opened += 1
        except OSError:
            if not opened:  # at a limit, threads take turns at fewer
                resources.close()
                raise
        self.engine, self.records = engine, records[:opened]


_open_queues: "weakref.WeakValueDictionary[str, Queues]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_open_queues.clear)


def process_queues() -> Queues:
    """Return this process's queues, of the best engine that can be had."""
    asked = os.environ.get(ENGINE_VARIABLE, "")
    return _open_queues.get(asked) or _open_queues.setdefault(asked, _best_queues(asked))


def _best_queues(asked: str) -> Queues:
    if asked:
        try:
            return Queues(check_choice(ENGINE_VARIABLE, asked, ENGINES))
        except OSError as error:
            raise TierUnavailableError(
                f"{ENGINE_VARIABLE} asks for {asked}, which cannot be had: {error.strerror}"
            ) from error
    for engine in ENGINES[:-1]:
        with contextlib.suppress(OSError):
            return Queues(engine)
    return Queues(ENGINES[-1])


def _open_ring(record: Any, stack: contextlib.ExitStack) -> None:
    parameters = np.zeros(30, np.uint32)  # struct io_uring_params
    try:
        parameters[2] = _COOP_TASKRUN
        ring = checked_call(linux.IO_URING_SETUP, DEPTH, address_of(parameters))
    except OSError:
        parameters[2] = 0
        ring = checked_call(linux.IO_URING_SETUP, DEPTH, address_of(parameters))
    stack.callback(os.close, ring)
    if parameters[5] & _NEEDED_FEATURES != _NEEDED_FEATURES:
        raise OSError(errno.ENOSYS, "it needs Linux 5.6")
    checked_call(IO_URING_ENTER, ring, 0, 0, 0, 0, 0)  # a filter may forbid only this
    completion_count, request_tail, order = map(int, parameters[[1, 11, 16]])
    completion_head, completion_tail, completions = map(int, parameters[[20, 21, 25]])
    size_bytes = max(order + 4 * DEPTH, completions + completion_count * _COMPLETION_BYTES)
    rings = stack.enter_context(mmap.mmap(ring, size_bytes))
    requests = stack.enter_context(mmap.mmap(ring, DEPTH * _REQUEST_BYTES, offset=_REQUESTS_OFFSET))
    struct.pack_into(f"{DEPTH}I", rings, order, *range(DEPTH))
    start = address_of(np.frombuffer(rings, np.uint8))
    record["handle"], record["requests"] = ring, address_of(np.frombuffer(requests, np.uint8))
    record["request_tail"], record["completions"] = start + request_tail, start + completions
    record["completion_head"] = start + completion_head
    record["completion_tail"] = start + completion_tail
    record["completion_mask"] = completion_count - 1


def _open_list(record: Any, lists: Any, stack: contextlib.ExitStack) -> None:
    record["requests"], record["completions"], record["pointers"] = map(address_of, lists)
    lists[2, :DEPTH] = record["requests"] + _REQUEST_BYTES * np.arange(DEPTH)
    if record["engine"] == _AIO:
        context = np.zeros(1, np.int64)
        checked_call(linux.IO_SETUP, int(record["depth"]) // 2, address_of(context))
        record["handle"] = context[0]
        stack.callback(_destroy_context, int(context[0]), os.getpid())


def _destroy_context(context: int, process: int) -> None:
    if os.getpid() == process:  # a forked child does not inherit it
        checked_call(linux.IO_DESTROY, context)


def _by_position(name: str) -> Any:
    @primitive(_int(_int, _int, _int, _int))
    def transfer(builder: Any, descriptor: Any, address: Any, size: Any, offset: Any) -> Any:
        arguments = [builder.trunc(descriptor, I32), address, size, offset]
        return linux.emit_errno(builder, call_named(builder, name, I64, arguments))

    return transfer


pread, pwrite = _by_position("pread"), _by_position("pwrite")


@primitive(types.void(_int, _int, _int))
def _start_reading(builder: Any, descriptor: Any, offset: Any, size: Any) -> None:
    """Have the page cache start to read a range."""
    if linux.IS_LINUX:
        arguments = [builder.trunc(descriptor, I32), offset, size, I32(os.POSIX_FADV_WILLNEED)]
        call_named(builder, "posix_fadvise", I32, arguments)


@inline
def push(queue: Any, tag: int, run: Any) -> None:
    """Add a run's read or write, which `pop` will return by its `tag`."""
    writes, descriptor = run.is_writing, run.descriptor
    address, offset, size = run.address, run.offset, run.size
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
        if not (run.is_direct or writes):  # these would otherwise wait for the disk one by one
            _start_reading(descriptor, offset, size)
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
