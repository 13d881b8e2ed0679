"""Compiles the loops that epochs run, by running one on a tiny model.

A store does this on its epoch thread, so that neither its start nor a lookup waits for it.
"""

import atexit
import contextlib
import functools
import os
import threading

import numpy as np

from tierstore._base.shapes import table_shape
from tierstore._engine.counts import count_pages
from tierstore._engine.engine import DryMover, Engine, FixedLatencies
from tierstore._engine.heat import heat_by_table
from tierstore._engine.protocol import Policy, build_layout
from tierstore._engine.tracking import Tracker
from tierstore.policies._static import Static

# A fork or an exit waits for this. A child would otherwise find the compiler locked for ever, and
# an exit would take LLVM apart while it runs.
_busy = threading.RLock()


@atexit.register
def _wait() -> None:
    with _busy:
        pass


def _wait_through_signals() -> None:
    """Python forks even if a hook raises, so a Ctrl-C must not end the wait."""
    while True:
        with contextlib.suppress(BaseException):
            return _wait()


os.register_at_fork(
    before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
)
os.register_at_fork(before=_wait_through_signals)  # which runs first


def rehearse(engine: Engine) -> None:
    """Compile the loops of an engine's tracker, and of the built-in class of its policy."""
    kinds = type(engine.policy).__mro__
    built_in = (kind for kind in kinds if kind.__module__.startswith("tierstore.policies."))
    with _busy:
        _run(next(built_in, Static), is_tracked=False)
        if engine.tracker is not None:
            _run(Static, is_tracked=True)


@functools.cache
def _run(kind: type[Policy], *, is_tracked: bool) -> None:
    shape = table_shape(256, 1, "fp32", 1)
    layout = build_layout({"": shape}, [2 * shape.page_bytes, None])
    heat = heat_by_table(layout, np.zeros(shape.pages, np.float32))
    tracker = Tracker(layout, least=0) if is_tracked else None
    latencies = FixedLatencies([0, 0])
    engine = Engine(layout, kind(), DryMover(), latencies, 1 << 20, heat=heat, tracker=tracker)
    reads = count_pages(np.arange(128, 256).repeat(8))  # enough to displace the first pages
    engine.run_epoch(reads, reads)
    engine.forget(engine.pages_in_memory())
