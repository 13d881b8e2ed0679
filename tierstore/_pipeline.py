"""Two phases that overlap: the lookups of the next batch, and the dense layers of this one."""

import atexit
import contextlib
import contextvars
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidTypeError, UnsupportedError

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_EXIT_WAIT_SECONDS = 0.5
_STOPPED = "this stream was stopped, because the process is ending"
_STREAMS: "weakref.WeakSet[_Ahead]" = weakref.WeakSet()


class Pipeline(Generic[Batch, Result]):
    """Compute ``dense(sparse(batch))`` for a stream of batches, with the two phases overlapping.

    Lookups wait on memory and dense layers on arithmetic, so they gain from running side by side.
    Both must release the GIL for most of their time, as a store, NumPy and torch do.

    Parameters
    ----------
    sparse
        Takes a batch and returns all that `dense` needs. It runs on a thread of the pipeline's,
        one batch at a time, in order. It must not reuse a buffer that `dense` has yet to read:
        ``depth + 1`` of its results can be in use at once.
    dense
        Takes what `sparse` returned. It runs on the thread that asks for the result, so that
        thread's settings, such as ``torch.inference_mode``, apply to it.
    depth
        How many batches may be drawn and looked up ahead of the one that `dense` is given.
    prefetch
        Is shown each batch before `sparse` is, while that works on the one before, so that it can
        call `Store.prefetch`. It has a thread of its own, which draws one more batch ahead.

    Examples
    --------
    >>> list(Pipeline(lambda batch: batch + 1, lambda pooled: pooled * 10).map(range(3)))
    [10, 20, 30]
    """

    def __init__(
        self,
        sparse: Callable[[Batch], Any],
        dense: Callable[[Any], Result],
        *,
        depth: int = 2,
        prefetch: Callable[[Batch], object] | None = None,
    ) -> None:
        for name, phase in (("sparse", sparse), ("dense", dense), ("prefetch", prefetch)):
            if not callable(phase) and (name != "prefetch" or phase is not None):
                raise InvalidTypeError(f"{name} must be callable, not {type(phase).__name__}")
        self._sparse, self._dense, self._prefetch = sparse, dense, prefetch
        self._depth = check_int("depth", depth, 1)

    def map(self, batches: Iterable[Batch]) -> Generator[Result, None, None]:
        """Yield each batch's result, in order.

        `batches` is read on the pipeline's thread, so it may be endless or wait for requests
        without holding back a finished result. An error from it or from either phase is raised
        here, after the results of all earlier batches, and ends the stream. Once the stream has
        ended or been closed, `sparse` is not running and is not called again; batches that were
        drawn ahead are dropped. Each call has its own thread, so threads may share a pipeline.
        """
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise InvalidTypeError(f"batches must be iterable, not {type(batches).__name__}")
        return self._results(iter(batches))

    def _results(self, batches: Iterator[Batch]) -> Generator[Result, None, None]:
        with contextlib.ExitStack() as threads:
            if self._prefetch is not None:
                # Drawn on the sparse phase's thread, a batch that is slow to come would hold it up.
                announced = _Ahead(partial(_announce, self._prefetch), batches, 1)
                threads.callback(announced.stop)
                batches = announced.results()
            ahead = _Ahead(self._sparse, batches, self._depth)
            threads.callback(ahead.stop)
            for item in ahead.results():
                yield self._dense(item)


def _announce(prefetch: Callable[[Batch], object], batch: Batch) -> Batch:
    prefetch(batch)
    return batch


@dataclass(frozen=True)
class _End:
    error: BaseException | None = None


class _Ahead:
    """A thread that runs one phase, at most `depth` batches ahead of `results`."""

    def __init__(self, sparse: Callable[[Any], Any], batches: Iterator[Any], depth: int) -> None:
        # SimpleQueue is written in C: a hand-over costs the other phase next to no GIL time.
        self._ready: SimpleQueue[Any] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        # Re-entrant, since the collector may close an abandoned stream on the working thread.
        self._working = threading.RLock()
        self._stopped = False
        self._pid = os.getpid()
        # A daemon, as nothing can interrupt a source that is waiting for a request.
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, sparse, batches, depth),
            name="tierstore-pipeline",
            daemon=True,
        )
        self.thread.start()
        _STREAMS.add(self)

    def results(self) -> Iterator[Any]:
        while not isinstance(item := self._take(), _End):
            yield item
        if item.error is not None:
            raise item.error

    def _take(self) -> Any:
        if os.getpid() != self._pid:
            raise UnsupportedError(
                "this stream began before a fork, and its thread stayed in the parent; "
                "call Pipeline.map again in the child"
            )
        if self._stopped:
            raise UnsupportedError(_STOPPED)
        item = self._ready.get()
        self._taken.put(None)
        return item

    def stop(self) -> None:
        self._stopped = True
        self._taken.put(None)
        self._ready.put(_End(UnsupportedError(_STOPPED)))  # wakes the next phase's thread
        if os.getpid() == self._pid and not sys.is_finalizing():
            with self._working:  # the caller may now close what the sparse phase uses
                pass

    def _run(self, sparse: Callable[[Any], Any], batches: Iterator[Any], depth: int) -> None:
        try:
            for drawn, batch in enumerate(batches, start=1):
                with self._working:
                    if self._stopped:
                        return
                    self._ready.put(sparse(batch))
                if drawn >= depth:
                    self._taken.get()
                if self._stopped:
                    return
        except BaseException as error:
            self._ready.put(_End(error))
        else:
            self._ready.put(_End())


@atexit.register
def _stop_streams() -> None:
    """Get the threads out of C++ code, where being ended by Python would abort the process."""
    streams = list(_STREAMS)
    for stream in streams:
        stream.stop()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    for stream in streams:
        stream.thread.join(max(0, deadline - time.monotonic()))
