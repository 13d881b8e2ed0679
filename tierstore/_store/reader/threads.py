"""The threads that share a large call, and which tables each gets under table threading."""

import contextlib
import ctypes
import heapq
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.threads import BELL, MAILBOX, SPIN_NS, compiled_worker
from tierstore._memory import linux
from tierstore._store.reader.features import Features
from tierstore._store.requests import Request

_CALLS_A_BALANCE = 32
# A table that changes thread leaves its cached rows behind, so a small gain is not worth it.
_LEAST_GAIN = 1.1


class Team(NamedTuple):
    """Threads of another library's, which compiled code starts and waits for."""

    size: Callable[[], int]
    address: int
    """Of its ``TEAM`` record."""


class TableOwners:
    """Gives each table a thread, so that the traffic seen so far is balanced."""

    def __init__(self, tables: int) -> None:
        self._traffic_bytes = np.zeros(tables)
        self._last = 0, np.zeros(tables, np.int64)
        self._calls = 0

    def choose(self, features: Features, request: Request, threads: int) -> NDArray[np.int64]:
        """Return each table's thread."""
        # Callers race here, harmlessly: any assignment is right, and a call keeps the one it read.
        (last_threads, owners), tables = self._last, features.records["table"]
        self._calls += 1
        is_new = last_threads != threads or not self._traffic_bytes[tables].all()
        if not is_new and self._calls % _CALLS_A_BALANCE:
            return owners
        bounds = request.feature_offsets(len(tables))
        seen_bytes = np.maximum(np.diff(bounds.astype(np.float64)), 1) * features.cost_bytes
        traffic = 0.9 * self._traffic_bytes + np.bincount(tables, seen_bytes, len(owners))
        self._traffic_bytes, balanced = traffic, _balance(traffic, threads)
        busiest, least = (np.bincount(each, traffic).max() for each in (owners, balanced))
        if is_new or busiest > _LEAST_GAIN * least:
            self._last = threads, (owners := balanced)
        return owners


def _balance(traffic: NDArray[np.float64], threads: int) -> NDArray[np.int64]:
    """Give each table, busiest first, to the thread that has least so far."""
    owners = np.zeros(len(traffic), np.int64)
    loads = [(0.0, thread) for thread in range(threads)]
    for table in np.argsort(-traffic, kind="stable"):
        load, owners[table] = loads[0]
        heapq.heapreplace(loads, (load + traffic[table], loads[0][1]))
    return owners


class Workers:
    """The store's own threads, which start when first needed. See ``_kernels/threads.py``."""

    def __init__(self, count: int, pin: bool) -> None:
        self.count, self._pin = count, pin
        self._cpus, self._serve = linux.allowed_cpus(), compiled_worker()
        self._closed = False
        self._mailboxes = np.zeros(count, MAILBOX)
        self.mailboxes_address = address_of(self._mailboxes)
        self.forget()

    def forget(self) -> None:
        """Have no threads, as in a forked child. GNU OpenMP would wait for those of a team."""
        self.team: Team | None = None
        """Threads that share large calls in place of these."""
        self._mailboxes.fill(0)
        self._threads: dict[int, threading.Thread] = {}
        self._ready = 0 if self._pin else 1  # unless it is pinned, thread 0 is the caller
        self._lock = threading.RLock()  # a signal handler may look up or close meanwhile

    def prepare(self, wanted: int) -> tuple[int, int]:
        """Return how many of so many threads a call may have, and their team's address or 0."""
        if team := self.team:
            return min(team.size(), wanted), team.address
        if (threads := min(self.count, wanted)) > self._ready:
            with self._lock:
                while self._ready < threads and not self._closed:
                    self._ready += 1
                    self._start(self._ready - 1)
        return threads, 0

    def stop(self) -> None:
        """Have the threads end after the calls that they were given."""
        with self._lock:
            self._closed = True
            self._mailboxes["stops"] = 1
            for number in list(self._threads):
                linux.libc.sem_post(self._bell(number))

    def close(self) -> None:
        """Stop the threads, and wait for them."""
        self.stop()
        for thread in list(self._threads.values()):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _start(self, number: int) -> None:
        """Start a worker if that can be done. Otherwise its mailbox stays closed."""

        def serve(mailboxes: NDArray[Any], run: Any, cpu: int | None) -> None:
            if cpu is not None:
                linux.pin_current_thread(cpu)
            run(address_of(mailboxes[number:]), number, SPIN_NS if cpu is None else 0)

        if linux.libc.sem_init(self._bell(number), 0, 0):
            return
        cpu = self._cpus[number % len(self._cpus)] if self._pin else None
        self._threads[number] = thread = threading.Thread(
            target=serve,
            args=(self._mailboxes, self._serve, cpu),
            name=f"tierstore-worker-{number}",
            daemon=True,
        )
        with contextlib.suppress(RuntimeError):  # at the thread limit, or at exit
            thread.start()

    def _bell(self, number: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.mailboxes_address + number * MAILBOX.itemsize + BELL)
