"""Passes a store's lookups and epochs to the recorders that are open on it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING

import numpy as np

from tierstore._base.shapes import TableShape
from tierstore._kernels.records import NO_PADDING
from tierstore._store.reader.features import Features
from tierstore._store.reader.lookups import Lookups
from tierstore._store.requests import Request

if TYPE_CHECKING:
    from tierstore.traces._recorder import Recorder


_MODULE_CALLS = frozenset({"_wrapped_call_impl", "forward"})  # the first is Module.__call__


class _ForwardPass:
    """Lives as long as one call of a torch model does."""


def _forward_pass() -> object:
    """Return what stands for the outermost call of a torch module on this thread's stack, if any.

    Only the stack knows of every such call. Torch's hooks miss a direct ``forward()``, and a model
    that is traced whole, such as a compiled ``nn.Sequential``. The result is kept among the call's
    variables, so that it ends with the call: a frame cannot be referred to weakly, and holding one
    would keep the tensors of a finished request.
    """
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    calls = []
    frame: FrameType | None = sys._getframe() if module else None
    while frame:
        if frame.f_code.co_name in _MODULE_CALLS:
            calls.append(frame)
        frame = frame.f_back
    for call in reversed(calls):
        if module and isinstance((variables := call.f_locals).get("self"), module):
            return variables.setdefault("__tierstore_forward_pass", _ForwardPass())
    return None


class Recordings:
    """Costs a lookup nothing while no recorder is open."""

    def __init__(self) -> None:
        self._lookups: Lookups | None = None
        self._shapes: Mapping[str, TableShape] = {}
        self._call = threading.local()
        self.forget()

    def forget(self) -> None:
        """Have no recorders, as in a forked child."""
        self._lock = threading.RLock()  # a signal handler may close the store meanwhile
        self._use(())

    @contextlib.contextmanager
    def record(self, path: str | os.PathLike[str], max_bytes: int | str | None) -> Iterator[None]:
        """Write every lookup in this block to a trace."""
        from tierstore.traces._recorder import Recorder  # loads pyarrow

        with contextlib.closing(Recorder(path, self._shapes, max_bytes=max_bytes)) as recorder:
            try:
                with self._lock:
                    recorder.reshape(self._shapes)  # they may have changed while it opened
                    self._use((*self._recorders, recorder))
                yield
            finally:
                with self._lock:
                    self._use(tuple(other for other in self._recorders if other is not recorder))

    def follow(self, lookups: Lookups | None, shapes: Mapping[str, TableShape]) -> None:
        """Record these lookups from now on, which read these tables."""
        with self._lock:
            self._lookups, self._shapes = lookups, shapes or self._shapes
            for recorder in self._recorders:
                recorder.reshape(self._shapes)
            self._use(self._recorders)

    def mark_epoch(self) -> None:
        """Note that an epoch takes the counts of all lookups so far."""
        for recorder in self._recorders:
            recorder.mark_epoch()

    def _use(self, recorders: "tuple[Recorder, ...]") -> None:
        self._recorders = recorders
        if self._lookups is None:
            return
        others = tuple(hook for hook in self._lookups.before if hook != self._begin)
        self._lookups.before = (self._begin, *others) if recorders else others
        self._lookups.after = (self._add,) if recorders else ()

    def _begin(self, features: Features, request: Request) -> None:
        self._call.began_ns = time.monotonic_ns()

    def _add(self, features: Features, request: Request) -> None:
        ids, offsets = request.ids, request.all_offsets(len(features.names))
        paddings = features.records["padding"]
        if (paddings != NO_PADDING).any():
            if offsets[0] or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
                return  # the caller has changed them since they were pooled
            bounds = offsets[np.arange(len(paddings) + 1) * request.bags]
            is_read = ids != np.repeat(paddings, np.diff(bounds))
            ids, offsets = ids[is_read], np.append(0, is_read.cumsum())[offsets]
        # A call that was under way when the recording began has no time of its own.
        began_ns, forward_pass = vars(self._call).pop("began_ns", None), _forward_pass()
        for recorder in self._recorders:
            recorder.add(
                features.names, ids, offsets[:: request.sample_bags], began_ns, forward_pass
            )
