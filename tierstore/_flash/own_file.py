"""The file of a tier that was given a folder. It has no name, so it cannot outlive its store."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore._base.files import explained
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, format_size, round_up
from tierstore._flash.files import PAGE_BYTES, open_buffered, open_direct
from tierstore._flash.ledger import Span
from tierstore._flash.reader import File

_BUFFER_BYTES = 4 * MIB


class OwnFile:
    """Room for all rows of some tables, taken at once, so that a full disk shows at once."""

    def __init__(self, folder: str, shapes: Mapping[str, TableShape], *, direct: bool) -> None:
        self._name = f"the flash tier's file in {folder}"
        self._appended_bytes, self._buffer = 0, np.zeros(0, np.uint8)
        with contextlib.ExitStack() as stack:
            with explained(f"cannot make {self._name}"):
                descriptor = stack.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
                self._descriptor, alignment = (
                    open_direct(descriptor, self._name, writable=True)
                    if direct
                    else open_buffered(descriptor)
                )
            stack.callback(os.close, self._descriptor)
            self._alignment = max(alignment, PAGE_BYTES)
            self.spans, size = [], 0
            for name, shape in shapes.items():
                label = f"table {name!r}"
                self.spans.append(Span(label=label, file=0, offset=size, size=shape.total_bytes))
                size += round_up(shape.total_bytes, self._alignment)
            if size and hasattr(os, "posix_fallocate"):
                with explained(f"cannot reserve {format_size(size)} for {self._name}"):
                    os.posix_fallocate(descriptor, 0, size)
            self.file = File(self._name, descriptor)
            self._resources = stack.pop_all()

    def append(self, table: int, rows: NDArray[np.uint8]) -> None:
        """Write a table's next rows. All of one table's come before any of the next."""
        span, data = self.spans[table], rows.reshape(-1)
        if not self._appended_bytes:
            whole = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES + self._alignment), np.uint8)
            self._buffer = whole[-address_of(whole) % self._alignment :][:_BUFFER_BYTES]
        while len(data):
            filled = self._appended_bytes % _BUFFER_BYTES
            size, offset = min(len(data), _BUFFER_BYTES - filled), self._appended_bytes - filled
            self._buffer[filled : filled + size], data = data[:size], data[size:]
            self._appended_bytes += size
            if filled + size == _BUFFER_BYTES or self._appended_bytes == span.size:
                self._write(
                    self._buffer[: round_up(filled + size, self._alignment)], span.offset + offset
                )
        if self._appended_bytes == span.size:
            self._appended_bytes, self._buffer = 0, data.copy()

    def close(self) -> None:
        """Let go of the file. It is deleted when its last reader has closed it too."""
        self._resources.close()

    def _write(self, data: NDArray[np.uint8], offset: int) -> None:
        with explained(f"cannot write {self._name}"):
            while len(data):
                done = os.pwrite(self._descriptor, data.data, offset)
                data, offset = data[done:], offset + done
