"""Run a store's lookups on torch's own threads.

After each operator, torch's OpenMP threads spin for milliseconds in wait of the next. Other threads
would have to fight them for the cores; handed a lookup, they start at once.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.threads import TEAM, compiled_join_in
from tierstore._store import internal
from tierstore._store.reader.threads import Team
from tierstore._store.store import Store

# GNU OpenMP's threads do not survive a fork, and a child that calls on them hangs.
_IMPORTING_PID = os.getpid()


def share_torch_threads(store: Store) -> None:
    """Have `store` use torch's threads, if they are OpenMP's and it was not given its own."""
    reader = internal.reader_of(store)
    has_own = reader.options.threads is not None or reader.options.pin
    if not has_own and os.getpid() == _IMPORTING_PID and (team := _team()) is not None:
        reader.workers.team = Team(torch.get_num_threads, address_of(team))


@functools.cache
def _team() -> NDArray[Any] | None:
    """Return the ``TEAM`` record of torch's OpenMP."""
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    try:
        # Looked up through torch's extension, these are of the runtime that torch is linked to.
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num  # LLVM's has both too
    except (OSError, AttributeError):
        return None
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    return np.array([(*addresses, compiled_join_in().address)], TEAM)
