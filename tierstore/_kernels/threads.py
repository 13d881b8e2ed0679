"""How threads share the parts of a call: the store's own *workers*, or an OpenMP *team*.

Each worker has a ``MAILBOX``, which holds one call's address at a time. The caller posts its call,
works too, takes back what no worker has taken, and waits for the workers that did. So it never
waits for one that is busy or asleep. With ``pin`` the caller only waits, and nothing is taken over,
since each part is meant for one CPU.
"""

import functools
from typing import Any

import numba
import numpy as np

from tierstore._base.jit import c_function, inline, jit, subroutine
from tierstore._base.raw import (
    I8,
    I32,
    call_named,
    caller,
    int_record,
    load_i64,
    now_ns,
    pointer,
    primitive,
    record_reader,
    sleep_us,
    stack_words,
    store_i64,
    try_claim,
    try_swap,
    yield_cpu,
)
from tierstore._kernels.records import OK, call_at, store_at

SPIN_NS = 100_000
"""How long a thread stays awake for more. A sleeping one takes a good part of that to wake."""
MAILBOX = int_record(
    "call "  # an address, EMPTY, or CLOSED if there is no worker
    "stops",
    bell=(np.int64, 14),  # a POSIX semaphore, and room that keeps mailboxes two cache lines apart
)
TEAM = int_record("parallel thread_number join_in")
"""The addresses of ``GOMP_parallel``, ``omp_get_thread_num`` and `compiled_join_in`."""
CLOSED, EMPTY = 0, 1
_STOPS, BELL, _MAILBOX_BYTES = 8, 16, MAILBOX.itemsize
_STATUS = 0  # in a CALL
_POLL_US = 50
_new_semaphore = stack_words(8)
_team_at = record_reader(TEAM)
call_part, _call_parallel, _call_thread_number = caller(2), caller(4), caller(0)


def _on_semaphore(name: str, *more: Any) -> Any:
    """Return a primitive that calls such a function of the C library's, and says if it worked."""

    @primitive(numba.boolean(numba.int64))
    def call(builder: Any, address: Any) -> Any:
        result = call_named(builder, name, I32, [pointer(builder, address, I8), *more])
        return builder.icmp_signed("==", result, I32(0))

    return call


_initialise = _on_semaphore("sem_init", I32(0), I32(0))
_post, _try_wait, _wait = map(_on_semaphore, ("sem_post", "sem_trywait", "sem_wait"))


@inline
def _await(semaphore: int, spin_ns: int) -> None:
    deadline = now_ns() + spin_ns
    while now_ns() < deadline:
        if _try_wait(semaphore):
            return
        yield_cpu()
    while not _wait(semaphore):  # a signal came
        pass


@subroutine
def _work(address: int, thread: int) -> None:
    """Pool this thread's parts of a call, and then any that nobody has begun."""
    call = call_at(address, 0)
    store, own_parts = store_at(call.store, 0), call.parts // call.threads
    for step in range(own_parts if store.pins else call.parts):
        # Others' parts are taken from the far end, where their owners will come last.
        part = thread * own_parts + (step if step < own_parts else own_parts - 1 - step)
        part %= call.parts
        if try_claim(call.claims + 8 * part):
            status = call_part(store.pool_part, address, part)
            if status != OK:
                store_i64(address + _STATUS, status)


@inline
def _offer(mailbox: int, address: int, insists: int) -> bool:
    """Post a call if the mailbox is empty, or once it is. Returns whether that was done."""
    while not try_swap(mailbox, EMPTY, address):
        if not insists or load_i64(mailbox) == CLOSED:
            return False
        sleep_us(_POLL_US)
    _post(mailbox + BELL)
    return True


@inline
def run_on_workers(address: int) -> None:
    """Return when all parts of a call are done, and no worker will touch it again."""
    call = call_at(address, 0)
    store, taken = store_at(call.store, 0), 0
    call.done = _new_semaphore()
    _initialise(call.done)
    for thread in range(1 - store.pins, call.threads):
        if _offer(store.mailboxes + thread * _MAILBOX_BYTES, address, store.pins):
            taken += 1
        elif store.pins:
            _work(address, thread)
    if not store.pins:
        _work(address, 0)
        for thread in range(1, call.threads):
            taken -= try_swap(store.mailboxes + thread * _MAILBOX_BYTES, address, EMPTY)
    for _ in range(taken):
        _await(call.done, 0 if store.pins else SPIN_NS)


@jit
def _serve(mailbox: int, thread: int, spin_ns: int) -> None:
    store_i64(mailbox, EMPTY)
    # Whoever posts a call, or sets `stops`, rings the bell afterwards.
    while not (load_i64(mailbox + _STOPS) and try_swap(mailbox, EMPTY, CLOSED)):
        _await(mailbox + BELL, spin_ns)
        address = load_i64(mailbox)
        if address != EMPTY and try_swap(mailbox, address, EMPTY):
            _work(address, thread)
            _post(call_at(address, 0).done)


@functools.cache
def compiled_worker() -> Any:
    """Return ``serve(mailbox, thread, spin_ns)``, which works until the mailbox says to stop."""
    return _serve.compile((numba.int64,) * 3)


@inline
def run_on_team(address: int) -> None:
    """Do as `run_on_workers`, on the call's team."""
    team = _team_at(call_at(address, 0).team, 0)
    # 0 asks for the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
    _call_parallel(team.parallel, team.join_in, address, 0, 0)


def _join_in(address: int) -> int:
    call = call_at(address, 0)
    thread = _call_thread_number(_team_at(call.team, 0).thread_number) & 0xFFFFFFFF  # a C int
    if thread < call.threads:
        _work(address, thread)
    return 0


@functools.cache
def compiled_join_in() -> Any:
    """Return the C function that each thread of a team runs."""
    return c_function(_join_in)
