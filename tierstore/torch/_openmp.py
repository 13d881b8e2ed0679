"""Run a store's lookups on torch's own threads.

After each operator, torch's OpenMP threads spin for milliseconds in wait of the next. Other threads
would have to fight them for the cores; handed a lookup, they start at once.
"""

import ctypes
import functools
import os
from typing import Any

import numba
import torch

from tierstore._base.jit import c_function
from tierstore._kernels.records import call_at
from tierstore._kernels.threads import work
from tierstore._store import internal
from tierstore._store.reader.threads import Team
from tierstore._store.store import Store

# GNU OpenMP's threads do not survive a fork, and a child that calls on them hangs.
_IMPORTING_PID = os.getpid()


def share_torch_threads(store: Store) -> None:
    """Have `store` use torch's threads, if they are OpenMP's and it was not given its own."""
    reader = internal.reader_of(store)
    has_own = reader.options.threads is not None or reader.options.pin
    if not has_own and os.getpid() == _IMPORTING_PID and (team := _compiled_team()):
        reader.workers.team = Team(torch.get_num_threads, team[0].address)


@functools.cache
def _compiled_team() -> tuple[Any, Any] | None:
    """Return the C function that runs a call on the team, and the one that each thread runs."""
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    try:
        # Looked up through torch's extension, these are of the runtime that torch is linked to.
        library = ctypes.CDLL(torch._C.__file__)
        parallel, thread_number = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    thread_number.argtypes, thread_number.restype = (), ctypes.c_int

    # Neither is cached on disk, since they hold addresses of this process.
    def join_in(call: int) -> int:
        thread = numba.int64(thread_number())
        if thread < call_at(call, 0).threads:
            work(call, thread)
        return 0

    work_address = (each := c_function(join_in, cache=False)).address

    def run(call: int) -> int:
        # 0 asks for the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        parallel(work_address, call, 0, 0)
        return 0

    return c_function(run, cache=False), each
