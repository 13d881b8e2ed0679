"""The native format: Parquet with one row per sample, and the tables in its metadata."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import FileFormatError, InvalidTypeError, InvalidValueError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import parse_size
from tierstore.traces._blocks import Bags, Block, block_samples, count_lookups, recut
from tierstore.traces._tables import KEYS, Declaration, declare
from tierstore.traces._trace import Trace

VERSION = 2
_TRACE_KEY = b"tierstore.trace"
_RECORDING_KEY = b"tierstore.recording"
_TABLE_KEYS = "name", "columns", "rows", "dim", "dtype", "page_rows", "lower_bound"
_COUNTS_BYTES = 256
"""Room kept in a size-limited file for the counts that close it."""


def read_metadata(path: Path, entries: Mapping[bytes, bytes]) -> dict[str, Any]:
    """Return the fields of a `Source` that a file stores, and the name of its column of times."""
    if _TRACE_KEY not in entries:
        return {}
    try:
        header = json.loads(entries[_TRACE_KEY])
        version = check_int("version", header["version"], 1)
        if version <= VERSION:
            recording = json.loads(entries.get(_RECORDING_KEY, b"{}"))
            ends, dropped = recording.get("epochs", ()), recording.get("dropped_lookups", 0)
            calls = recording.get("request_calls", 1)
            texts = [key for key in ("generated", "time_column") if header.get(key)]
            return {key: str(header[key]) for key in texts} | {
                "declarations": tuple(map(_read_table, header["tables"])),
                "epochs": tuple(check_int("an epoch's end", end, 0) for end in ends),
                "dropped_lookups": check_int("dropped_lookups", dropped, 0),
                "request_calls": check_float("request_calls", calls, 1, 1e9),
            }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"{error} is missing" if type(error) is KeyError else error
        raise FileFormatError(f"{path} has malformed trace metadata: {problem}") from None
    raise FileFormatError(
        f"{path} is a trace of version {version}, and this tierstore reads up to version "
        f"{VERSION}; upgrade it"
    )


def _read_table(entry: Mapping[str, Any]) -> Declaration:
    lower_bound = check_bool("lower_bound", entry.get("lower_bound", False))
    return declare(entry["name"], {key: entry.get(key) for key in KEYS}, lower_bound)


class NativeWriter(pq.ParquetWriter):
    """Writes blocks to an open file. `rows` has the size of each column's table.

    If `timed`, a block ends with one more column: a bag that holds the time of each request at
    its first sample, and is empty at the others.
    """

    def __init__(self, file: IO[bytes], rows: Mapping[str, int], *, timed: bool) -> None:
        self._header: dict[str, Any] = {"version": 1}
        # The tables of a recording may still grow.
        small = {name for name in rows if not timed and rows[name] <= 1 << 31}
        fields = [(name, pa.list_(pa.int32() if name in small else pa.int64())) for name in rows]
        if timed:
            name = "time_ns"
            while name in rows:
                name += "_"
            fields.append((name, pa.int64()))
            self._header = {"version": 2, "time_column": name}
        # Scattered row numbers gain little from a dictionary, and decode faster without one.
        super().__init__(
            file,
            pa.schema(fields),
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        )

    def append(self, block: Block) -> None:
        """Write `block` as one row group."""
        columns = [_to_arrow(*pair) for pair in zip(block, self.schema.types, strict=True)]
        table = pa.Table.from_arrays(columns, schema=self.schema)
        self.write_table(table, row_group_size=max(table.num_rows, 1))

    def finish(
        self, tables: Iterable[Mapping[str, Any]], generated: str | None = None, **recording: Any
    ) -> None:
        """End the file with its metadata."""
        entries = [{key: table[key] for key in _TABLE_KEYS} for table in tables]
        header = self._header | {"generated": generated, "tables": entries}
        self.add_key_value_metadata({_TRACE_KEY: json.dumps(header)})
        if recording:
            self.add_key_value_metadata({_RECORDING_KEY: json.dumps(recording)})
        self.close()


def _to_arrow(bags: Bags, type_: pa.DataType) -> pa.Array:
    if type_ == pa.int64():
        return pa.array(bags.ids, type_).take(pa.array(bags.offsets[:-1], mask=bags.lengths == 0))
    ids = np.asarray(bags.ids, np.int32 if type_.value_type == pa.int32() else np.int64)
    return pa.ListArray.from_arrays(pa.array(bags.offsets, pa.int32()), ids)


def _from_arrow(column: pa.Array) -> Bags:
    if column.type == pa.int64():
        return Bags.from_lengths(np.asarray(column.is_valid()), column.drop_null().to_numpy())
    return Bags(column.offsets.to_numpy().astype(np.int64), column.flatten().to_numpy())


def write_trace(
    trace: Trace, path: PathLike, *, progress: Callable[[int, int], object] | None = None
) -> None:
    """Write a trace in the native format, replacing `path` only once the new file is complete.

    Ids are written as the row numbers that they were given, so the file replays exactly as
    `trace` does. Lower bounds stay marked as such, and a generated trace as generated.

    Parameters
    ----------
    trace : Trace
    path : path
    progress : callable, optional
        Called from time to time with the samples written so far, and their total.
    """
    if not isinstance(trace, Trace):
        raise InvalidTypeError(f"trace must come from open_trace or generate, not be {trace!r}")
    tables: Any = [dict(vars(t), columns=[], lower_bound=not t.declared) for t in trace.tables]
    rows = {}
    for name, index in zip(trace.feature_names, trace.features, strict=True):
        tables[index]["columns"].append(name)
        rows[name] = tables[index]["rows"]
    # Groups are large because the footer, which a reader holds in memory, grows with each.
    sizes = itertools.repeat(2 * block_samples(trace.samples, trace.lookups, len(rows)))
    times, written = trace._times, 0
    with (
        explained(f"cannot write {check_path(path)}"),
        replacing(check_path(path)) as file,
        NativeWriter(file, rows, timed=times is not None) as writer,
    ):
        for group in recut(trace._blocks(), sizes):
            start, written = written, written + group[0].samples
            writer.append(group if times is None else [*group, times.column(start, written)])
            if progress is not None:
                progress(written, trace.samples)
        recording = {"epochs": trace.epochs, "dropped_lookups": trace._dropped_lookups}
        if trace._request_calls > 1:
            recording["request_calls"] = trace._request_calls
        generated = trace.description if trace.generated else None
        writer.finish(tables, generated, **recording if any(recording.values()) else {})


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
                    *block, times = (_from_arrow(c.combine_chunks()) for c in group.columns)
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
