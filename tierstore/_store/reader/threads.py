"""How a large call is cut into parts, and the store's own threads, which share them."""

import heapq
import itertools
import queue
import threading
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.driver import Driver
from tierstore._memory import linux
from tierstore._store.reader.features import Features
from tierstore._store.requests import Request

# About 50 microseconds of pooling. A thread with less to do costs more to wake than it saves.
_BYTES_A_THREAD = 400_000
# More parts than threads let the others make up for one that starts late.
_PARTS_A_THREAD = 8
_CALLS_A_BALANCE = 32
# A table that changes thread leaves its cached rows behind, so a small gain is not worth it.
_LEAST_GAIN = 1.1


class Split(NamedTuple):
    """How a call is shared out."""

    threads: int
    parts: int
    least_reads: int = 0
    """If repeated bags leave fewer rows to read than this, the caller's thread does it all."""
    owners: NDArray[np.int64] | None = None
    """Under table threading, each table's thread."""


class Splitter:
    """Cuts calls by bags, or by tables that are balanced by the traffic seen so far."""

    def __init__(self, threading: str, tables: int) -> None:
        self._threading, self.parts_a_thread = threading, _PARTS_A_THREAD
        self.least_bytes = 2 * _BYTES_A_THREAD if threading == "auto" else 0
        """A call with less work than this stays on the caller's thread."""
        self._traffic_bytes = np.zeros(tables)
        self._by_table = Split(0, 0)
        self._calls = 0

    def split(
        self, features: Features, request: Request, work_bytes: int, threads: int
    ) -> Split | None:
        """Return how at most `threads` share a call, or None to keep it on the caller's."""
        by_table = self._threading == "table"
        if self._threading == "auto":
            by_table = request.bags < min(threads, len(features.names))
            threads = threads if by_table else min(threads, work_bytes // _BYTES_A_THREAD)
        if by_table:
            # A thread that could own no table would be woken for nothing.
            return self._split_by_table(features, request, min(threads, len(self._traffic_bytes)))
        threads = min(threads, request.bags)
        if threads < 2:
            return None
        spare_bytes = self.least_bytes - request.bags * features.result_bytes
        parts = threads * min(self.parts_a_thread, request.bags // threads)
        return Split(threads, parts, spare_bytes // features.mean_cost_bytes)

    def _split_by_table(self, features: Features, request: Request, threads: int) -> Split:
        # Callers race here, harmlessly: any assignment is right, and a call keeps the one it read.
        split, tables = self._by_table, features.records["table"]
        self._calls += 1
        is_new = split.threads != threads or not self._traffic_bytes[tables].all()
        if not is_new and self._calls % _CALLS_A_BALANCE:
            return split
        bounds = request.feature_offsets(len(tables))
        seen_bytes = np.maximum(np.diff(bounds.astype(np.float64)), 1) * features.cost_bytes
        traffic = 0.9 * self._traffic_bytes + np.bincount(
            tables, seen_bytes, len(self._traffic_bytes)
        )
        self._traffic_bytes = traffic
        owners = _balance(traffic, threads)
        if is_new or _busiest(split.owners, traffic) > _LEAST_GAIN * _busiest(owners, traffic):
            split = self._by_table = Split(threads, threads, owners=owners)
        return split


def _balance(traffic: NDArray[np.float64], threads: int) -> NDArray[np.int64]:
    """Give each table, busiest first, to the thread that has least so far."""
    owners = np.zeros(len(traffic), np.int64)
    loads = [(0.0, thread) for thread in range(threads)]
    for table in np.argsort(-traffic, kind="stable"):
        load, owners[table] = loads[0]
        heapq.heapreplace(loads, (load + traffic[table], loads[0][1]))
    return owners


def _busiest(owners: NDArray[np.int64] | None, traffic: NDArray[np.float64]) -> float:
    return np.inf if owners is None else float(np.bincount(owners, traffic).max())


class Job:
    """A call that was cut into parts for `threads` threads."""

    def __init__(
        self, driver: Driver, scratch: NDArray[np.int64], threads: int, arrays: object
    ) -> None:
        self.driver, self.scratch, self.threads, self.number = driver, scratch, threads, 0
        self.arrays = arrays
        """If the caller is interrupted, a worker may still be using these."""
        self.unfinished = threading.Lock()
        """Released by the worker that ends the last part."""
        self.unfinished.acquire()


class ThreadPool(Protocol):
    """Threads that can run a job."""

    @property
    def count(self) -> int:
        """The most threads that a job may be cut for."""

    def run(self, job: Job) -> None:
        """Return when the job is done."""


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
        """Have no threads, as in a forked child."""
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
