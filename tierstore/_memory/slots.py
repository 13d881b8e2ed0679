"""Each process's place in a segment: its gate for readers, and room for its counts.

A process holds its slot through a lock on one byte of the segment's file, so a slot whose lock is
free belongs to nobody, whatever its counters say. The owner has slot 0.
"""

import contextlib
import enum
import time
from collections.abc import Iterator

import numba
import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.raw import address_of
from tierstore._base.readers import (
    CLOSING_WORD,
    GATE_SHAPE,
    GRACE_STEPS,
    NO_GATE,
    advance_grace,
    close_gate,
)
from tierstore._base.sizes import round_up
from tierstore._memory import linux
from tierstore._memory.linux import LockFile
from tierstore._memory.regions import Regions

MAX_PROCESSES = 512
OWNER_SLOT = 0
# After this long at one gate, the owner asks the kernel whether its process is alive.
_PATIENCE_US = 1000
_TURN_SECONDS = 0.05


class State(enum.IntEnum):
    """What has become of a segment. Leaving `SERVING` closes every gate, so that readers look."""

    SERVING = 0
    REPLACED = 1
    """The name has a newer segment. This one keeps its rows while any process is attached."""
    ORPHANED = 2
    """The owner has closed. The rows stay, and a reader may open its gate again."""
    FREED = 3
    """It was replaced, and a process that takes a slot now may find no rows."""


class Slots:
    """All the slots of a segment, one of which is this process's.

    The gates are never unmapped while this object lives: a late lookup must find its gate closed.
    """

    def __init__(self, regions: Regions, payload_bytes: int) -> None:
        count = 1 if regions.file is None else MAX_PROCESSES
        header_words = round_up(1 + count, GATE_SHAPE[1])
        gate_words = GATE_SHAPE[0] * GATE_SHAPE[1]
        control = regions.region(8 * (header_words + count * gate_words), readers_write=True)
        self._payload_bytes = round_up(payload_bytes, linux.PAGE_BYTES)
        self._payload_region = regions.region(count * self._payload_bytes, readers_write=True)
        if regions.is_owner:
            control.allocate()
        words = control.memory.array(np.int64)
        self._state, self._used = words[:1], words[1:header_words].view(np.int32)[:count]
        self._gates = words[header_words:][: count * gate_words].reshape(count, *GATE_SHAPE)
        self._payloads = self._payload_region.memory.array(np.uint8).reshape(count, -1)
        self.locks = None if regions.path is None else LockFile(regions.path)
        self.own = OWNER_SLOT if regions.is_owner else self._find_free()
        if regions.is_owner and self.locks is not None:
            self.locks.try_lock(OWNER_SLOT)
        # The slot's last holder closed its gate. The system call orders the two steps around it.
        self.reopen()
        self.allocate_payload(self.own)
        if self.state is not State.SERVING:
            self._gates[self.own, 0, CLOSING_WORD] = 1
        self.address = address_of(self._gates[self.own])
        """Of this process's gate."""
        self.forget_readers()
        self._used[self.own] = 1
        self._step = 0
        # Compiled now, because close() may run where compiling cannot.
        close_gate.compile((numba.int64,))

    @property
    def state(self) -> State:
        """What has become of the segment."""
        return State(self._state[0])

    @property
    def is_closed(self) -> bool:
        """Whether this process's gate turns readers away."""
        return bool(self._gates[self.own, 0, CLOSING_WORD])

    def used(self) -> list[int]:
        """Return the slots that any process has ever held. The others' payloads are not there."""
        return np.flatnonzero(self._used).tolist()

    def payload(self, slot: int) -> NDArray[np.uint8]:
        """Return a slot's room. It keeps its contents from one holder to the next."""
        return self._payloads[slot]

    def allocate_payload(self, slot: int) -> None:
        """Give a slot's room its memory, or raise ``CapacityError``."""
        address = address_of(self._payloads[slot])
        self._payload_region.supply.allocate(address, self._payload_bytes, huge_pages=False)

    def is_held(self, slot: int) -> bool:
        """Return whether a living process has a slot."""
        if slot == self.own or self.locks is None:
            return slot == self.own
        try:
            return self.locks.locked_by_another(slot) is not None
        except ValueError:  # another thread has just closed the file
            return False

    def attached(self) -> int:
        """Return how many living processes have a slot, besides the owner."""
        return sum(self.is_held(slot) for slot in self.used() if slot != OWNER_SLOT)

    def try_to_free(self) -> bool:
        """Turn newcomers away if no process is attached, and return whether none ever will be."""
        if self.attached():
            return False
        # A newcomer takes its slot and then reads the state, so one of the two sees the other.
        self._state[0] = State.FREED
        return self.locks is None or not self.locks.locked_by_another(1, MAX_PROCESSES - 1)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yield whether this process has, for the block, a lock that no other process has."""
        has_turn = self.locks is None
        with contextlib.suppress(ValueError):
            deadline = time.monotonic() + _TURN_SECONDS
            while not has_turn and self.locks and time.monotonic() < deadline:
                if not (has_turn := self.locks.try_lock(MAX_PROCESSES)):
                    time.sleep(_TURN_SECONDS / 50)
        try:
            yield has_turn
        finally:
            if has_turn and self.locks is not None:
                with contextlib.suppress(ValueError):
                    self.locks.unlock(MAX_PROCESSES)

    def grace(self) -> int:
        """Return a mark for `wait`, which covers every read that has begun by now."""
        return round_up(self._step, GRACE_STEPS) + GRACE_STEPS

    def wait(self, mark: int, seconds: float) -> bool:
        """Return whether the reads under a mark have ended. Only the owner's thread may call it.

        It waits for this process's readers however long they take, for another's at most `seconds`,
        and for a dead one's not at all.
        """
        deadline = time.monotonic() + seconds
        arrays = address_of(self._gates), address_of(self._used), len(self._used)
        while True:
            self._step, slot = advance_grace(*arrays, self._step, mark, _PATIENCE_US)
            if slot == NO_GATE:
                return True
            if slot != self.own and not self._clear(slot) and time.monotonic() >= deadline:
                return False

    def announce(self, state: State) -> None:
        """Say what has become of the segment, and close every gate."""
        self._state[0] = state
        self._gates[:, 0, CLOSING_WORD] = 1

    def reopen(self) -> None:
        """Open this process's gate again."""
        self._gates[self.own, 0, CLOSING_WORD] = 0

    def close_gate(self) -> None:
        """Turn this process's readers away, and return when those inside have left."""
        close_gate(self.address)

    def forget_readers(self) -> None:
        """Count no reader at this process's gate: those of a dead holder, or of a fork's parent."""
        self._gates[self.own, 1:] = 0

    def close(self) -> None:
        """Give the slot up. The gate must be closed."""
        if self.locks is not None:
            self.locks.close()

    def _find_free(self) -> int:
        assert self.locks is not None
        for slot in range(OWNER_SLOT + 1, len(self._used)):
            if self.locks.try_lock(slot):
                return slot
        raise CapacityError(f"at most {len(self._used)} processes can use one shared store")

    def _clear(self, slot: int) -> bool:
        """Forget the readers of a slot if its process is dead, and return whether it was."""
        assert self.locks is not None
        if not self.locks.try_lock(slot):
            return False
        self._gates[slot, 1:] = 0
        self.locks.unlock(slot)
        return True
