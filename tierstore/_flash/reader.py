"""One process's way into some files: their descriptors, its queues, and the errors that arise."""

import contextlib
import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore._base.errors import CapacityError, FileFormatError, InvalidValueError, TierStoreError
from tierstore._base.files import FileAccessError
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div, format_size, round_up
from tierstore._flash import records
from tierstore._flash.fetching import buffer_bytes, compiled_fetch
from tierstore._flash.files import PAGE_BYTES, open_buffered, open_direct
from tierstore._flash.queues import ENGINE_VARIABLE, QUEUE, Queue, open_queue
from tierstore._flash.records import COUNTERS, FILE, READER, SPAN, SPAN_SHIFT, STAMP, WANT
from tierstore._memory import linux

logger = logging.getLogger("tierstore")
NO_FILE = -1
# A thread holds a queue while it waits for the disk, so there are more than there are CPUs.
_QUEUES_A_CPU, _MOST_QUEUES = 4, 16
_open_readers: "weakref.WeakSet[FileReader]" = weakref.WeakSet()


class File(NamedTuple):
    """An open file. A reader takes a descriptor of its own."""

    name: str
    descriptor: int


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of bytes in one of a reader's files."""

    label: str
    file: int
    """An index into the reader's files, or `NO_FILE` for a span that is never read here."""
    offset: int
    size: int
    block_bytes: int = 0
    """Of the blocks that have checksums, or 0. These go on to a multiple of 4 KiB."""

    @property
    def padded_size(self) -> int:
        """The bytes that its blocks cover."""
        return round_up(self.size, PAGE_BYTES)

    @property
    def blocks(self) -> int:
        """The number of its checksums."""
        return ceil_div(self.padded_size, self.block_bytes) if self.block_bytes else 0


class Carver:
    """Hands out consecutive arrays of a region. With no region, it only adds up their sizes."""

    def __init__(self, region: NDArray[np.uint8] | None = None) -> None:
        self._region, self.used_bytes = region, 0

    def take(self, count: int, dtype: Any) -> NDArray[Any]:
        """Return the next array."""
        start, size = self.used_bytes, count * np.dtype(dtype).itemsize
        self.used_bytes += round_up(size, CACHE_LINE_BYTES)
        if self._region is None:
            return np.zeros(0, dtype)
        return self._region[start : start + size].view(dtype)


class Ledger:
    """What all readers of the same files have in common. Its maker fills in the first two."""

    def __init__(self, carver: Carver, file_count: int, spans: Sequence[Span]) -> None:
        self.stamps = carver.take(file_count, STAMP)
        self.checksums = [carver.take(span.blocks, np.uint32) for span in spans]
        self.checked = [carver.take(ceil_div(span.blocks, 64), np.int64) for span in spans]
        self.counters = carver.take(1, COUNTERS)

    @classmethod
    def private(cls, file_count: int, spans: Sequence[Span]) -> "Ledger":
        """Return one in this process's own memory."""
        cls(sizer := Carver(), file_count, spans)
        return cls(Carver(np.zeros(sizer.used_bytes, np.uint8)), file_count, spans)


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
        self._names, self._spans = [file.name for file in files], spans
        self._fetch = compiled_fetch()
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
            for record, span in zip(self.spans, spans, strict=True):
                for name in ("file", "offset", "size", "padded_size"):
                    record[name] = getattr(span, name)
                record["block_bytes"] = span.block_bytes or max(self.alignment, PAGE_BYTES)
                if span.block_bytes:
                    self._files["has_checksums"][span.file] = True
            self._record["files"] = address_of(self._files)
            self._record["spans"] = address_of(self.spans)
            self._record["fetch"] = self._fetch.address
            self.keep_books_in(ledger)
            self._queue_stack = stack.enter_context(contextlib.ExitStack())
            self.engine = self._open_queues() if files else None
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._release.atexit = False  # an exit handler may still save
        _open_readers.add(self)
        if direct and self.engine == "pread" and not os.environ.get(ENGINE_VARIABLE):
            logger.warning(
                "io_uring and Linux AIO are unavailable: flash is read a block at a time"
            )

    def keep_books_in(self, ledger: Ledger) -> None:
        """Use a ledger from now on. No fetch may be running."""
        self.ledger = ledger
        stamps = address_of(ledger.stamps) + STAMP.itemsize * np.arange(len(self._files))
        self._files["stamp"], self._record["counters"] = stamps, address_of(ledger.counters)
        for record, sums, bits in zip(self.spans, ledger.checksums, ledger.checked, strict=True):
            record["checksums"], record["checked"] = (
                len(sums) and address_of(sums),
                address_of(bits),
            )

    def descriptor(self, file: int) -> int:
        """Return the reader's own descriptor of a file."""
        return int(self._files["descriptor"][file])

    def fetch(self, wants: NDArray[Any], mode: int = records.READ) -> None:
        """Carry out ``WANT`` records, which ascend, lie in their spans and do not overlap."""
        if len(wants):
            self.check(self._fetch.ctypes(self.address, address_of(wants), len(wants), mode))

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
        self._release()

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
