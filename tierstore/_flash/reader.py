"""One process's way into some files: their descriptors, its queues, and the errors that arise."""

import contextlib
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore._base.errors import (
    CapacityError,
    FileFormatError,
    InvalidValueError,
    StoreClosedError,
    TierStoreError,
)
from tierstore._base.files import FileAccessError
from tierstore._base.raw import address_of
from tierstore._base.sizes import format_size, round_up
from tierstore._flash import records
from tierstore._flash.fetching import buffer_bytes, compiled_fetch
from tierstore._flash.files import PAGE_BYTES, open_buffered, open_direct
from tierstore._flash.ledger import Ledger, Span
from tierstore._flash.queues import ENGINE_VARIABLE, QUEUE, Queue, open_queue
from tierstore._flash.records import FILE, READER, SPAN, SPAN_SHIFT, STAMP, WANT
from tierstore._memory import linux

logger = logging.getLogger("tierstore")
# A thread holds a queue while it waits for the disk, so there are more than there are CPUs.
_QUEUES_A_CPU, _MOST_QUEUES = 4, 16
_open_readers: "weakref.WeakSet[FileReader]" = weakref.WeakSet()


class File(NamedTuple):
    """An open file. A reader takes a descriptor of its own."""

    name: str
    descriptor: int


class FileReader:
    """Reads many runs of bytes at a time, for any number of threads."""

    def __init__(
        self,
        files: Sequence[File],
        spans: Sequence[Span],
        ledger: Ledger,
        *,
        direct: bool,
        writable: bool = False,
    ) -> None:
        _check_limits(spans)
        self._names, self._spans, self.ledger = [file.name for file in files], spans, ledger
        self._fetch = compiled_fetch()
        self.lock = threading.RLock()
        """For those who read from Python: no gate keeps `close` and writes away from them."""
        self._files, self.spans = np.zeros(len(files), FILE), np.zeros(len(spans), SPAN)
        self._record = np.zeros(1, READER)
        self.address = address_of(self._record)
        with contextlib.ExitStack() as stack:
            for record, (name, given) in zip(self._files, files, strict=True):
                opened = (
                    open_direct(given, name, writable=writable) if direct else open_buffered(given)
                )
                stack.callback(os.close, opened[0])
                record["descriptor"], record["alignment"] = opened
            self.alignment = int(self._files["alignment"].max(initial=1))
            self._fill_records()
            self._queue_stack = stack.enter_context(contextlib.ExitStack())
            self.engine = self._open_queues() if files else None
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._release.atexit = False  # an exit handler may still save
        _open_readers.add(self)
        if direct and self.engine == "pread" and not os.environ.get(ENGINE_VARIABLE):
            logger.warning(
                "io_uring and Linux AIO are unavailable: flash is read a block at a time"
            )

    def descriptor(self, file: int) -> int:
        """Return the reader's own descriptor of a file."""
        return int(self._files["descriptor"][file])

    def fetch(self, wants: NDArray[Any], mode: int = records.READ) -> None:
        """Carry out ``WANT`` records, which ascend, lie in their spans and do not overlap."""
        self.call(self._fetch, self.address, wants, mode)

    def call(self, function: Any, address: int, wants: NDArray[Any], option: int) -> None:
        """Run a compiled function of some wants, and raise if it fails."""
        with self.lock:
            if not self._release.alive:
                raise StoreClosedError("the store is closed")
            if len(wants):
                self.check(function.ctypes(address, address_of(wants), len(wants), option))

    def read(self, span: int, start: int, stop: int, mode: int = records.BULK) -> NDArray[np.uint8]:
        """Return one range of a span's bytes."""
        data = np.empty(stop - start, np.uint8)
        if stop > start:
            self.fetch(make_wants(span, start, stop - start, address_of(data)), mode)
        return data

    def check(self, status: int) -> None:
        """Raise the error that a negative status stands for."""
        if status < 0:
            raise self.error(status)

    def error(self, status: int) -> TierStoreError:
        """Return the error that a ``failure`` stands for."""
        kind, place, number = records.read_failure(status)
        span = self._spans[place >> SPAN_SHIFT]
        if kind == records.NO_MEMORY:
            return CapacityError(f"there is no memory to stage the rows of {span.label}")
        name, at = self._names[span.file], span.offset + (place & records.OFFSET_MASK)
        if kind in (records.IO_ERROR, records.WRITE_ERROR):
            action = "read" if kind == records.IO_ERROR else "write"
            where = f"{span.label} near byte {at:,} of {name}"
            return FileAccessError(number, f"cannot {action} {where}: {os.strerror(number)}")
        fault = {
            records.TRUNCATED: "was truncated while in use",
            records.CHANGED: "was overwritten while in use",
            records.DAMAGED: f"is corrupted: the block at byte {at:,} does not match its checksum",
        }[kind]
        return FileFormatError(f"{name} {fault}, so rows of {span.label} cannot be read")

    def close(self) -> None:
        """Close the files and the queues. No fetch may be running."""
        _open_readers.discard(self)
        with self.lock:
            self._release()

    def _fill_records(self) -> None:
        ledger = self.ledger
        self._files["stamp"] = address_of(ledger.stamps) + STAMP.itemsize * np.arange(
            len(self._files)
        )
        for index, (record, span) in enumerate(zip(self.spans, self._spans, strict=True)):
            for name in ("file", "offset", "size", "padded_size"):
                record[name] = getattr(span, name)
            record["block_bytes"] = span.block_bytes or max(self.alignment, PAGE_BYTES)
            if span.blocks:
                record["checksums"] = address_of(ledger.checksums[index])
                record["checked"] = address_of(ledger.checked[index])
                self._files["has_checksums"][span.file] = True
        for name, array in (
            ("files", self._files),
            ("spans", self.spans),
            ("counters", ledger.counters),
        ):
            self._record[name] = address_of(array)
        self._record["fetch"] = self._fetch.address

    def _open_queues(self) -> str:
        queues = np.zeros(min(_QUEUES_A_CPU * len(linux.allowed_cpus()), _MOST_QUEUES), QUEUE)
        first, engine = open_queue(queues[0])
        self._queue_stack.callback(first.close)
        count = 1
        with contextlib.suppress(OSError):  # at a limit, threads take turns at fewer
            while count < len(queues):
                self._queue_stack.callback(Queue(queues[count], engine).close)
                count += 1
        size = round_up(buffer_bytes(int(self.spans["block_bytes"].max()), self.alignment), 1 << 16)
        # Shared, since a fork would otherwise make private pages copy-on-write under a read.
        buffers = self._queue_stack.enter_context(mmap.mmap(-1, (count + 1) * size))
        start = round_up(address_of(np.frombuffer(buffers, np.uint8)), self.alignment)
        queues["buffer"] = start + size * np.arange(len(queues))
        self._queues = queues
        for name, value in (("queues", address_of(queues)), ("queue_count", count)):
            self._record[name] = value
        self._record["buffer_bytes"] = size
        return engine

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        if self.engine is not None:
            self._queue_stack.close()
            self.engine = self._open_queues()


def make_wants(spans: Any, starts: Any, sizes: ArrayLike, addresses: ArrayLike) -> NDArray[Any]:
    """Return ``WANT`` records."""
    places = np.atleast_1d((np.int64(spans) << SPAN_SHIFT) + starts)
    wants = np.empty(len(places), WANT)
    wants["place"], wants["size"], wants["address"] = places, sizes, addresses
    return wants


def _check_limits(spans: Sequence[Span]) -> None:
    if len(spans) > records.MAX_SPANS or any(s.size >= records.MAX_SPAN_BYTES for s in spans):
        raise InvalidValueError(
            f"a tier in a file holds at most {records.MAX_SPANS:,} tables, "
            f"each under {format_size(records.MAX_SPAN_BYTES)}"
        )


def _after_fork_in_child() -> None:
    # The child would otherwise share its parent's rings and buffers.
    for reader in list(_open_readers):
        reader._after_fork()


os.register_at_fork(after_in_child=_after_fork_in_child)
