"""Recording live lookups in the native format, without ever holding one up."""

import atexit
import collections
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, parse_size
from tierstore.traces._formats.parquet import NativeWriter
from tierstore.traces._ids import CellReader
from tierstore.traces._trace import BLOCK_LOOKUPS, Block, Jagged, RequestTimes, to_offsets

BUFFER_BYTES = 64 * MIB
_CALL_BYTES = 512
"""What Python spends on a queued call, beside its arrays."""
_GROUP_CALLS = 16_384
_COUNTS_BYTES = 256
"""Room kept in a size-limited file for the counts that close it."""


class _Call(NamedTuple):
    tables: tuple[str, ...]
    indices: NDArray[Any]
    offsets: NDArray[Any]

    @property
    def samples(self) -> int:
        return (len(self.offsets) - 1) // len(self.tables)

    @property
    def size_bytes(self) -> int:
        return self.indices.nbytes + self.offsets.nbytes + _CALL_BYTES


class _Request(NamedTuple):
    time_ns: int
    shapes: Mapping[str, TableShape]
    calls: list[_Call]
    forward_pass: Callable[[], object] | None
    """A weak reference: while the pass lives, it may add calls."""

    @property
    def samples(self) -> int:
        """The size that most of its calls have. On a tie, the least that is not a broadcast 1."""
        if len(self.calls) == 1:
            return self.calls[0].samples
        counts = collections.Counter(call.samples for call in self.calls)
        return min(counts, key=lambda size: (-counts[size], size == 1, size))


class RecordingFile(contextlib.ExitStack):
    """A draft, which takes its name when a ``with`` block on it ends without error."""

    def __init__(
        self, path: PathLike, shapes: Mapping[str, TableShape], max_bytes: int | str | None
    ) -> None:
        super().__init__()
        self._limit_bytes = None if max_bytes is None else parse_size("max_bytes", max_bytes)
        self.shapes, self.full = dict(shapes), False
        """Every table that the store has had, each at its largest."""
        self._repeats_first: set[str] = set()
        with contextlib.ExitStack() as draft:
            draft.enter_context(explained(f"cannot write {check_path(path)}"))
            self._sink = draft.enter_context(replacing(check_path(path)))
            self._begin()
            draft.callback(lambda: self._writer.close())
            if not self._fits(0):
                raise InvalidValueError(
                    f"max_bytes must be at least {self._size_bytes}, which a trace of these tables "
                    f"takes when empty, not {max_bytes!r}"
                )
            self.push(draft.pop_all())

    def append(self, block: Block, epoch_ends: Sequence[int]) -> None:
        """Write as much of `block` as fits. Its last column has the times; it may have none."""
        samples = block[0].samples if block else 0
        ends = [self._samples + end for end in epoch_ends]
        while self._limit_bytes is not None:
            ends = [end for end in ends if end <= self._samples + samples]
            size_bytes = len(str(ends))
            if samples:  # the footer's file positions take more digits in a longer file
                size_bytes += _measure(self.shapes, block) - _measure(self.shapes)
                size_bytes += 16 * (len(block) + 1)
            if self._fits(size_bytes):
                self._size_bytes += size_bytes
                break
            self.full = True
            samples = int(0.98 * samples * (self._limit_bytes - self._size_bytes) / size_bytes)
            if not samples:
                return
            block = [bags.slice(0, samples) for bags in block]
        if samples:
            self._writer.append(block)
        self._samples += samples
        self._lookups += sum(len(ids) for _, ids in block[:-1])
        self._epochs += ends

    def reshape(self, shapes: Mapping[str, TableShape]) -> None:
        """Make room for these tables, or else be full."""
        grown = self.shapes | dict(shapes)
        for name, old in self.shapes.items():
            grown[name] = dataclasses.replace(grown[name], rows=max(grown[name].rows, old.rows))
        if grown == self.shapes or self.full:
            return
        added, more_bytes = len(grown) - len(self.shapes), _measure(grown) - _measure(self.shapes)
        self.full = not self._fits(more_bytes)
        if not self.full:
            self.shapes = grown
            self._size_bytes += more_bytes
            if added:
                self._add_columns(added)

    def note_repeats(self, tables: set[str]) -> None:
        """Note that these tables' bags may start with repeated ids, or else be full."""
        more_bytes = sum(len(json.dumps(name)) + 2 for name in tables - self._repeats_first)
        self.full |= not self._fits(more_bytes)
        if not self.full:
            self._repeats_first |= tables
            self._size_bytes += more_bytes

    def finish(self, offered_lookups: int, request_calls: float) -> None:
        dropped_lookups = offered_lookups - self._lookups
        counts: dict[str, Any] = {"lookups": self._lookups, "dropped_lookups": dropped_lookups}
        counts["request_calls"], tables = round(request_calls, 3), _describe(self.shapes)
        counts["repeats_first"] = sorted(self._repeats_first)
        self._writer.finish(tables, **counts, size_limit_reached=self.full, epochs=self._epochs)

    def _begin(self) -> None:
        self._writer = NativeWriter(self._sink, dict.fromkeys(self.shapes, 0), timed=True)
        self._size_bytes = (
            _measure(self.shapes) + _COUNTS_BYTES + len(json.dumps([*self._repeats_first]))
        )
        self._samples = self._lookups = 0
        self._epochs: list[int] = []

    def _fits(self, more_bytes: int) -> bool:
        return self._limit_bytes is None or self._size_bytes + more_bytes <= self._limit_bytes

    def _add_columns(self, count: int) -> None:
        """Write the file again, since Parquet fixes its columns at the start."""
        self._writer.close()
        self._sink.flush()
        epochs = self._epochs
        with tempfile.TemporaryFile() as copy, open(self._sink.name, "rb") as draft:
            shutil.copyfileobj(draft, copy)
            self._sink.truncate(self._sink.seek(0))
            self._begin()
            file = pq.ParquetFile(copy)
            for index in range(file.num_row_groups):
                if not self.full:
                    group = file.read_row_group(index, use_threads=False)
                    *block, times = (CellReader().read(c.combine_chunks()) for c in group.columns)
                    ends = [end - self._samples for end in epochs[len(self._epochs) :]]
                    block += [*[Jagged(times.offsets * 0, times.ids[:0])] * count, times]
                    self.append(block, [end for end in ends if end <= times.samples])


def _describe(shapes: Mapping[str, TableShape]) -> list[dict[str, Any]]:
    return [vars(shapes[n]) | {"name": n, "columns": [n], "lower_bound": False} for n in shapes]


def _measure(shapes: Mapping[str, TableShape], *blocks: Block) -> int:
    """Return the size that a recording of just these blocks would have."""
    writer = NativeWriter(sink := pa.MockOutputStream(), dict.fromkeys(shapes, 0), timed=True)
    for block in blocks:
        writer.append(block)
    writer.finish(_describe(shapes))
    return int(sink.size())


class Recorder:
    """Writes the lookups of any number of threads as a trace.

    Callers copy their ids into a bounded queue, which one thread empties into the file. What finds
    the queue or the file full is dropped, and counted in the file. The lock guards only the
    queue and the counts, and is never held across a copy or a write.

    In a forked child that thread's stack still refers to the file, so the child never finalises
    it: it neither adds a footer to its parent's draft nor removes it.
    """

    def __init__(
        self,
        path: PathLike,
        shapes: Mapping[str, TableShape],
        *,
        max_bytes: int | str | None = None,
    ) -> None:
        self._shapes = dict(shapes)
        self._file = RecordingFile(path, self._shapes, max_bytes)
        # The calendar's clock is common to processes and machines; the monotonic one never steps.
        self._boot_ns = time.time_ns() - time.monotonic_ns()
        self._lock = threading.Lock()
        self._queue: collections.deque[_Request | None] = collections.deque()  # None ends an epoch
        self._running: weakref.WeakKeyDictionary[Any, _Request] = weakref.WeakKeyDictionary()
        self._queued_bytes = self._latest_ns = self._lookups = self._requests = self._calls = 0
        self._closed = False
        self._failure: Exception | None = None
        self._wake = threading.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tierstore-recorder", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(
        self,
        feature_tables: tuple[str, ...],
        indices: NDArray[Any],
        offsets: NDArray[Any],
        began_ns: int | None = None,
        forward_pass: object = None,
    ) -> None:
        """Record one call, in ``lookup_batch``'s layout. The arrays are copied.

        `began_ns` is by the monotonic clock. Calls with the same `forward_pass` are one request.
        That object is referred to weakly, and the request is complete when it is freed.
        """
        # A forked child has no writer thread, and the file is its parent's.
        if os.getpid() != self._pid or not feature_tables or len(offsets) <= 1:
            return
        time_ns = self._boot_ns + (began_ns or time.monotonic_ns())
        size_bytes, copy = _Call(feature_tables, indices, offsets).size_bytes, None
        if self._has_room(size_bytes):
            with contextlib.suppress(MemoryError):
                copy = _Call(feature_tables, indices.copy(), offsets.copy())
        with self._lock:
            if self._closed:
                return
            self._lookups += len(indices)
            if copy is None or not self._has_room(size_bytes):
                return
            if forward_pass is None:
                self._queue.append(_Request(time_ns, self._shapes, [copy], None))
            elif request := self._running.get(forward_pass):
                request.calls.append(copy)
            else:
                request = _Request(time_ns, self._shapes, [copy], weakref.ref(forward_pass))
                self._running[forward_pass] = request
                self._queue.append(request)
            self._queued_bytes += size_bytes
        if self._queued_bytes >= BUFFER_BYTES // 8 and not self._wake.is_set():
            self._wake.set()

    def reshape(self, shapes: Mapping[str, TableShape]) -> None:
        """Note that the calls from now on read these tables, which may be larger, or new."""
        if os.getpid() == self._pid and shapes != self._shapes:
            with self._lock:
                self._shapes = dict(shapes)
                self._running.clear()

    def mark_epoch(self) -> None:
        """Note that the store ended an epoch here, so that a replay can end one here too."""
        if os.getpid() == self._pid:
            with self._lock:
                if not (self._closed or self._file.full or (self._queue and not self._queue[-1])):
                    self._queue.append(None)

    def close(self) -> None:
        """Write what is queued and finish the file. An error of the disk is raised only here."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        self._wake.set()
        with self._file:
            self._thread.join()
            if self._failure is not None:
                raise self._failure
            self._file.reshape(self._shapes)
            self._file.finish(self._lookups, self._calls / self._requests if self._calls else 1)

    def _has_room(self, size_bytes: int) -> bool:
        # A call larger than the buffer is let in alone, or it could never be recorded.
        fits = self._queued_bytes + size_bytes <= BUFFER_BYTES or not self._queued_bytes
        return fits and not self._file.full

    def _run(self) -> None:
        try:
            while not self._closed or self._queue:
                due = self._closed or self._queued_bytes >= BUFFER_BYTES // 8
                if due and (group := self._take_group()):
                    self._write_group(group)
                elif not self._closed:
                    self._wake.wait()
                    self._wake.clear()
        except Exception as error:
            self._failure, self._file.full = error, True
            self._queue.clear()

    def _take_group(self) -> list[_Request | None]:
        """Take about a block's worth of requests that read the same tables, and epochs' ends."""
        group: list[_Request | None] = []
        shapes, cells, calls = None, 0, 0
        while self._queue and cells < 2 * BLOCK_LOOKUPS and calls < _GROUP_CALLS:
            if request := self._queue[0]:
                if shapes is not None and request.shapes is not shapes:
                    break
                if request.forward_pass and (running := request.forward_pass()):
                    # A pass is cut in two only if waiting for its end would soon drop lookups.
                    if not self._closed and self._queued_bytes < BUFFER_BYTES // 2:
                        break
                    with self._lock:
                        self._running.pop(running, None)
                shapes, calls = request.shapes, calls + len(request.calls)
                cells += sum(len(call.indices) for call in request.calls)
                cells += request.calls[0].samples * len(shapes)
            group.append(self._queue.popleft())
        return group

    def _write_group(self, group: Sequence[_Request | None]) -> None:
        calls = [call for request in group if request for call in request.calls]
        requests: list[_Request] = []
        ends = []
        for is_end, run in itertools.groupby(group, lambda request: request is None):
            # Calls are queued as they end, which on several threads is not as they began.
            requests += sorted((r for r in run if r and _is_sound(r)), key=lambda r: r.time_ns)
            if is_end:
                ends.append(len(requests))
        time_ns = np.maximum.accumulate([self._latest_ns, *(r.time_ns for r in requests)])
        self._latest_ns = int(time_ns[-1])
        times = RequestTimes(time_ns[1:], to_offsets(np.array([r.samples for r in requests], int)))
        self._file.reshape(requests[0].shapes if requests else {})
        skipped = 0  # ids out of range, which the store skipped too: they are no loss
        if not self._file.full:
            self._requests += len(requests)
            self._calls += sum(len(request.calls) for request in requests)
            block, mixed = _to_block(requests, times, list(self._file.shapes))
            self._file.note_repeats(mixed)
            self._file.append(block, times.bounds[ends].tolist())
            skipped = sum(len(call.indices) for request in requests for call in request.calls)
            skipped -= sum(len(ids) for _, ids in block[:-1])
        with self._lock:
            self._lookups -= skipped
            self._queued_bytes -= sum(call.size_bytes for call in calls)


def _to_block(
    requests: Sequence[_Request], times: RequestTimes, tables: list[str]
) -> tuple[Block, set[str]]:
    """Return a column for each table and the times, and the tables that `part_repeats` is for.

    Features that share a table share its bag. Those whose bags mostly repeat come first in it.
    """
    if not requests:
        return [], set()
    calls = [call for request in requests for call in request.calls]
    lengths = np.concatenate([np.diff(call.offsets) for call in calls], dtype=np.int64)
    bags = Jagged.from_lengths(lengths, np.concatenate([call.indices for call in calls]))
    # A run is the bags of one feature of one call. They are spread evenly over their request.
    features = [len(call.tables) for call in calls]
    runs = Jagged.from_lengths(np.repeat([call.samples for call in calls], features), None)
    owners = np.repeat(np.arange(len(requests)), [len(r.calls) for r in requests]).repeat(features)
    index_of = {name: index for index, name in enumerate(tables)}
    run_tables = np.array([index_of[name] for call in calls for name in call.tables])
    total = int(times.bounds[-1])
    run = np.repeat(np.arange(runs.samples), runs.lengths)
    within = (np.arange(len(run)) - runs.offsets[run]) * np.diff(times.bounds)[owners][run]
    cells = (run_tables * total + times.bounds[owners])[run] + within // runs.lengths[run]
    cell_lengths = np.zeros(len(tables) * total, np.int64)
    np.add.at(cell_lengths, cells, lengths)
    uses = owners * len(tables) + run_tables  # of one table in one request
    repeats = np.zeros(runs.samples, np.bool_)
    if len(np.unique(uses)) < len(uses):  # only features that share a table are worth comparing
        repeats = 2 * np.bincount(run, bags.repeats(), runs.samples) >= np.maximum(runs.lengths, 3)
    mixed = {tables[use % len(tables)] for use in np.intersect1d(uses[repeats], uses[~repeats])}
    order = np.argsort(2 * cells + ~repeats[run], kind="stable")
    merged = Jagged.from_lengths(cell_lengths, bags.take(order).ids)
    block = []
    for index, name in enumerate(tables):
        column = merged.slice(index * total, (index + 1) * total)
        shape = requests[0].shapes.get(name)
        valid = (column.ids >= 0) & (column.ids < (shape.rows if shape else 0))
        block.append(column if valid.all() else column.filter(valid))
    return [*block, times.column(0, total)], mixed


def _is_sound(request: _Request) -> bool:
    """Check the copies: a caller may have changed its offsets since the kernel checked them."""
    return all(
        (len(offsets) - 1) % len(tables) == 0
        and (offsets[0], offsets[-1]) == (0, len(indices))
        and (offsets[1:] >= offsets[:-1]).all()
        and request.shapes.keys() >= set(tables)
        for tables, indices, offsets in request.calls
    )
