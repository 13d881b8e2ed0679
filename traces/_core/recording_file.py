"""The file of a recording: it keeps to its size limit, and follows the tables as they change."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.errors import InvalidValueError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import parse_size
from tierstore.traces._core.blocks import Bags, Block, count_lookups
from tierstore.traces._native import NativeWriter
from tierstore.traces._parsing.cells import CellReader

_COUNTS_BYTES = 256
"""Room kept in a size-limited file for the counts that close it."""


class RecordingFile(contextlib.ExitStack):
    """A draft, which takes its name when a ``with`` block on it ends without error."""

    def __init__(
        self, path: PathLike, shapes: Mapping[str, TableShape], max_bytes: int | str | None
    ) -> None:
        super().__init__()
        self._limit_bytes = None if max_bytes is None else parse_size("max_bytes", max_bytes)
        self.shapes, self.full = dict(shapes), False
        """Every table that the store has had, each at its largest."""
        self._offered_lookups = 0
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
        self._offered_lookups += count_lookups(block[:-1])
        self._write(block, epoch_ends)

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

    def finish(self, dropped_lookups: int, request_calls: float) -> None:
        dropped_lookups += self._offered_lookups - self._lookups
        counts: dict[str, Any] = {"lookups": self._lookups, "dropped_lookups": dropped_lookups}
        counts["request_calls"], tables = round(request_calls, 3), _describe(self.shapes)
        self._writer.finish(tables, **counts, size_limit_reached=self.full, epochs=self._epochs)

    def _begin(self) -> None:
        self._writer = NativeWriter(self._sink, dict.fromkeys(self.shapes, 0), timed=True)
        self._size_bytes = _measure(self.shapes) + _COUNTS_BYTES
        self._samples = self._lookups = 0
        self._epochs: list[int] = []

    def _fits(self, more_bytes: int) -> bool:
        return self._limit_bytes is None or self._size_bytes + more_bytes <= self._limit_bytes

    def _write(self, block: Block, epoch_ends: Sequence[int]) -> None:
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
        self._lookups += count_lookups(block[:-1])
        self._epochs += ends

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
                    *block, times = (CellReader().typed(c.combine_chunks()) for c in group.columns)
                    ends = [end - self._samples for end in epochs[len(self._epochs) :]]
                    block += [*[Bags(times.offsets * 0, times.ids[:0])] * count, times]
                    self._write(block, [end for end in ends if end <= times.samples])


def _describe(shapes: Mapping[str, TableShape]) -> list[dict[str, Any]]:
    return [vars(shapes[n]) | {"name": n, "columns": [n], "lower_bound": False} for n in shapes]


def _measure(shapes: Mapping[str, TableShape], *blocks: Block) -> int:
    """Return the size that a recording of just these blocks would have."""
    writer = NativeWriter(sink := pa.MockOutputStream(), dict.fromkeys(shapes, 0), timed=True)
    for block in blocks:
        writer.append(block)
    writer.finish(_describe(shapes))
    return int(sink.size())
