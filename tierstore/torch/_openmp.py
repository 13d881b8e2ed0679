"""Run a store's lookups on torch's own threads.

After each operator, torch's OpenMP threads spin for milliseconds in wait of the next. Other threads
would have to fight them for the cores; handed a lookup, they start at once.
"""

import ctypes
import functools
import os
from typing import Any, NamedTuple

import numba
import torch

from tierstore._kernels.driver import _work
from tierstore._kernels.records import call_at
from tierstore._store import internal
from tierstore._store.reader.threads import Job, ThreadPool
from tierstore._store.store import Store

# GNU OpenMP's threads do not survive a fork, and a child that calls on them hangs.
_IMPORTING_PID = os.getpid()


class _Runtime(NamedTuple):
    parallel: Any
    """``GOMP_parallel(function, data, threads, flags)``, which LLVM's OpenMP has too."""
    work: Any
    """The C function that each thread runs. It needs no GIL."""


class TorchThreads:
    """The calling thread's OpenMP team; in a forked child, the store's own threads."""

    def __init__(self, runtime: _Runtime, fallback: ThreadPool) -> None:
        self._runtime, self._fallback = runtime, fallback

    @property
    def count(self) -> int:
        """The most threads that a job may be cut for."""
        return torch.get_num_threads()

    def run(self, job: Job) -> None:
        """Return when the job is done."""
        if os.getpid() != _IMPORTING_PID:
            return self._fallback.run(job)
        # Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        self._runtime.parallel(self._runtime.work.address, job.scratch.ctypes.data, self.count, 0)


def share_torch_threads(store: Store) -> None:
    """Have `store` use torch's threads, if they are OpenMP's and it was not given its own."""
    reader = internal.reader_of(store)
    if reader.options.threads is None and not reader.options.pin and (runtime := _runtime()):
        reader.use_threads(TorchThreads(runtime, reader.workers))


@functools.cache
def _runtime() -> _Runtime | None:
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    try:
        # Looked up through torch's extension, these are of the runtime that torch is linked to.
        library = ctypes.CDLL(torch._C.__file__)
        parallel, thread_number = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    thread_number.argtypes, thread_number.restype = (), ctypes.c_int

    # Not cached on disk, since it holds an address of this process.
    @numba.cfunc(numba.void(numba.types.CPointer(numba.int64)), error_model="numpy")
    def work(start: Any) -> None:
        scratch, thread = numba.carray(start, 1), numba.int64(thread_number())
        if thread < call_at(numba.int64(scratch.ctypes.data), 0).threads:
            _work(scratch, thread, numba.boolean(True))

    return _Runtime(parallel, work)
