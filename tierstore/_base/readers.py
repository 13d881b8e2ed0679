"""Lets a writer wait for the lookups that began before it, while lookups never wait.

Each process has a *gate*: some counters, and a word that closes it. A reader adds one to a counter,
fences, and only then loads page-table entries. A writer publishes its entries, fences, and then
waits to see each counter at zero. Because of the two fences, either the writer sees the reader's
count or the reader sees the new entries. So once every counter has been seen at zero, no reader
holds an old frame.

Under steady traffic a counter might never be zero. There are therefore two sets, and new readers
are steered to the set that the writer is not waiting on, as in Linux's sleepable RCU.
"""

from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    acquire_i64,
    atomic_add,
    fence,
    load_i32,
    load_i64,
    sleep_us,
    store_i64,
    thread_hash,
)

# Threads share counters by hash, so there is no limit to the number of readers.
_STRIPES = 32
# Two cache lines, since Intel's prefetcher pairs adjacent ones.
_STRIPE_BYTES = 128
GATE_SHAPE = 1 + _STRIPES, _STRIPE_BYTES // 8
"""In words. The first stripe has the phase and the closing word, and the others the counters."""
_GATE_BYTES = GATE_SHAPE[0] * _STRIPE_BYTES
CLOSING_WORD = 1
_PHASE, _CLOSED = 0, 8 * CLOSING_WORD
_POLL_US = 50

CLOSED = 0
"""What `enter` returns in place of a ticket once the gate is closed."""
GRACE_STEPS = 4
"""Steer readers away from one set of counters, wait for it, and do the same for the other."""
NO_GATE = -1


@inline
def enter(readers: int) -> int:
    """Announce a reader at a gate. Returns a ticket for `leave`, or `CLOSED`."""
    stripe = 1 + thread_hash() % _STRIPES
    counter = readers + stripe * _STRIPE_BYTES + 8 * load_i64(readers + _PHASE)
    atomic_add(counter, 1)
    fence()
    if load_i64(readers + _CLOSED):
        leave(counter)
        return CLOSED
    return counter


@inline
def leave(ticket: int) -> None:
    """End a read. Nothing found through the page table may be used after this."""
    atomic_add(ticket, -1)


@inline
def _is_busy(gate: int, phase: int) -> bool:
    counts = 0
    for stripe in range(1, 1 + _STRIPES):
        counts |= acquire_i64(gate + stripe * _STRIPE_BYTES + 8 * phase)
    return counts != 0


@jit
def advance_grace(
    gates: int, used: int, count: int, step: int, last_step: int, patience_us: int
) -> tuple[int, int]:
    """Take steps over the gates whose int32 at `used` is set. One writer at a time.

    Returns the step reached, and the gate that outlasted the patience or `NO_GATE`.
    """
    while step < last_step:
        fence()
        for index in range(count):
            if not load_i32(used + 4 * index):
                continue
            gate = gates + index * _GATE_BYTES
            other_phase = 1 - load_i64(gate + _PHASE)
            if step % 2 == 0:
                store_i64(gate + _PHASE, other_phase)
                continue
            while _is_busy(gate, other_phase):
                if patience_us <= 0:
                    return step, index
                sleep_us(_POLL_US)
                patience_us -= _POLL_US
        step += 1
    return step, NO_GATE


@jit
def close_gate(gate: int) -> None:
    """Turn new readers away, and return when the others have left."""
    store_i64(gate + _CLOSED, 1)
    fence()
    for phase in range(2):
        while _is_busy(gate, phase):
            sleep_us(_POLL_US)
