"""The threads that share a large call, and which tables each gets under table threading."""

import heapq
import itertools
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.driver import THREADS_WORD, Driver
from tierstore._memory import linux
from tierstore._store.reader.features import Features
from tierstore._store.requests import Request

_CALLS_A_BALANCE = 32
# A table that changes thread leaves its cached rows behind, so a small gain is not worth it.
_LEAST_GAIN = 1.1


class Team(NamedTuple):
    """Threads of another library's, which compiled code starts and waits for."""

    size: Callable[[], int]
    run: int
    """The address of the C function that ``_kernels/driver.py`` describes."""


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


class Job:
    """A call that was cut into parts for threads."""

    def __init__(self, driver: Driver, scratch: NDArray[np.int64], arrays: object) -> None:
        self.driver, self.scratch, self.number = driver, scratch, 0
        self.threads = scratch.item(THREADS_WORD)
        self.arrays = arrays
        """If the caller is interrupted, a worker may still be using these."""
        self.unfinished = threading.Lock()
        """Released by the worker that ends the last part."""
        self.unfinished.acquire()


class Workers:
    """Threads that start when first needed.

    The caller works too, and takes over what a busy or descheduled worker has not begun. A worker
    stays awake for a moment after a job, since waking it takes as long as a small job does. With
    `pin` the caller only waits, and nothing is taken over, since each part is meant for one CPU.
    """

    def __init__(self, count: int, pin: bool) -> None:
        self.count, self._pin = count, pin
        self._cpus = linux.allowed_cpus()
        self._closed = False
        self._bell, self._numbers = np.zeros(1, np.int64), itertools.count(1)
        self._bell_address = address_of(self._bell)
        self.forget()

    def forget(self) -> None:
        """Have no threads, as in a forked child. GNU OpenMP would wait for those of a team."""
        self.team: Team | None = None
        """Threads that share large calls in place of these."""
        self._queues: list[queue.SimpleQueue[Job | None]] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()  # a signal handler may look up or close during `run`

    def run(self, job: Job) -> None:
        """Return when the job is done."""
        first_worker = 0 if self._pin else 1
        with self._lock:
            self._start(job.threads - first_worker, first_worker)
            helpers = self._queues[: job.threads - first_worker]
            job.number = next(self._numbers)
            for jobs in helpers:
                jobs.put(job)
        caller_works = self._closed or len(helpers) < job.threads
        if not (caller_works and job.driver.lead(job.scratch, self._bell_address, job.number)):
            job.unfinished.acquire()
        job.arrays = None

    def stop(self) -> None:
        """Have the threads end after the jobs that they were given."""
        with self._lock:
            self._closed = True
            queues, self._queues = self._queues, []
        for jobs in queues:
            jobs.put(None)

    def close(self) -> None:
        """Stop the threads, and wait for them."""
        self.stop()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, workers: int, first_worker: int) -> None:
        while len(self._queues) < workers and not self._closed:
            number = first_worker + len(self._queues)
            jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            cpu = self._cpus[number % len(self._cpus)] if self._pin else None
            thread = threading.Thread(
                target=_serve,
                args=(jobs, number, cpu, self._bell),
                name=f"tierstore-worker-{number}",
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:  # at the thread limit or at exit, the caller does the rest
                return
            self._queues.append(jobs)
            self._threads.append(thread)


def _serve(
    jobs: "queue.SimpleQueue[Job | None]", number: int, cpu: int | None, bell: NDArray[np.int64]
) -> None:
    bell_address = address_of(bell)
    if cpu is not None:
        linux.pin_current_thread(cpu)
    while (job := jobs.get()) is not None:
        if cpu is None:
            was_last = job.driver.follow(job.scratch, number, bell_address, job.number)
        else:
            was_last = job.driver.work(job.scratch, number, False)
        if was_last:
            job.unfinished.release()
        del job  # or the caller's arrays would live until the next job
