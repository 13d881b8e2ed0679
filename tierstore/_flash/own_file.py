"""The file of a tier that was given a folder. It has no name, so it cannot outlive its store."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore._base.files import explained
from tierstore._base.raw import address_of
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, format_size, round_up
from tierstore._flash.files import PAGE_BYTES, open_buffered, open_direct
from tierstore._flash.reader import File, Span

_BUFFER_BYTES = 4 * MIB


class OwnFile:
    """Room for all rows of some tables, taken at once, so that a full disk shows at once."""

    def __init__(self, folder: str, shapes: Mapping[str, TableShape], *, direct: bool) -> None:
        self._name = f"the flash tier's file in {folder}"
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

    def write(self, table: int, chunks: Iterable[NDArray[np.uint8]]) -> None:
        """Write all of a table's rows, which come in order."""
        whole = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES + self._alignment), np.uint8)
        buffer = whole[-address_of(whole) % self._alignment :][:_BUFFER_BYTES]
        offset, filled = self.spans[table].offset, 0
        for chunk in chunks:
            data = chunk.reshape(-1)
            while size := min(len(data), _BUFFER_BYTES - filled):
                buffer[filled : filled + size], data = data[:size], data[size:]
                if (filled := filled + size) == _BUFFER_BYTES:
                    self._write(buffer, offset)
                    offset, filled = offset + filled, 0
        self._write(buffer[: round_up(filled, self._alignment)], offset)

    def close(self) -> None:
        """Let go of the file. It is deleted when its last reader has closed it too."""
        self._resources.close()

    def _write(self, data: NDArray[np.uint8], offset: int) -> None:
        with explained(f"cannot write {self._name}"):
            while len(data):
                done = os.pwrite(self._descriptor, data.data, offset)
                data, offset = data[done:], offset + done
