"""The store's own threads, which share the parts of a large call with its caller."""

import itertools
import queue
import threading
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.driver import Driver
from tierstore._memory import linux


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
