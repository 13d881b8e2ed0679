"""Parquet. Any log with columns of ids is read, and the native format is written too.

That has one row for each sample, and the tables in its metadata.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import FileFormatError, InvalidTypeError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore._base.sizes import MIB
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._ids import BadValue, is_list
from tierstore.traces._tables import KEYS, Declaration, declare
from tierstore.traces._trace import Block, Jagged, RequestTimes, Trace, block_samples, recut

MAGIC = b"PAR1"
VERSION = 2
_TRACE_KEY = b"tierstore.trace"
_RECORDING_KEY = b"tierstore.recording"
_TABLE_KEYS = "name", "columns", "rows", "dim", "dtype", "page_rows", "lower_bound"


def is_plain(path: Path) -> bool:
    """Tell whether a file is Parquet as it lies: reading that again is as cheap as a spool."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def fits(file: TraceFile) -> bool:
    return file.start.startswith(MAGIC) and not re.fullmatch(rb"[ -~\s]+", file.start[:16])


def read(file: TraceFile) -> Source:
    with _open(file) as opened:
        schema = opened.schema_arrow
        stored = _read_metadata(file.path, opened.metadata.metadata or {})
        if time_column := stored.pop("time_column", None):
            stored["times"] = _read_times(opened, time_column)
    names, tables = schema.names, stored.get("declarations", ())
    declared = {column for table in tables for column in table.columns}

    def records(positions: Sequence[int]) -> Records:
        wanted, rows = list(dict.fromkeys(names[at] for at in positions)), 0
        with _open(file) as opened:
            if twice := [name for name in wanted if names.count(name) > 1]:
                raise BadValue(f"it has two columns named {twice[0]!r}")
            for batch in _batches(opened, wanted, use_threads=is_plain(file.path)):
                yield [batch.column(names[at]) for at in positions], file.counting("row", rows)
                rows += batch.num_rows
            if rows != opened.metadata.num_rows:
                raise ValueError(f"its rows stop after row {rows}")

    lists = [field.name for field in schema if _holds_id_lists(field)]
    default = [name for name in names if name in declared] or lists
    ignored = [name for name in names if name == time_column or name.startswith("__index_")]
    return Source(records, names, default, ignored, **stored)


def _read_times(opened: pq.ParquetFile, name: str) -> RequestTimes:
    if [field.type for field in opened.schema_arrow if field.name == name] != [pa.int64()]:
        raise BadValue(f"it lacks its int64 column of times, {name!r}")
    time_ns, starts, samples = [np.empty(0, np.int64)], [], 0
    for batch in _batches(opened, [name], use_threads=False):
        if not (samples or batch[0][0].is_valid):
            raise BadValue("the first sample has no time")
        time_ns.append(batch[0].drop_null().to_numpy())
        starts.append(samples + np.flatnonzero(batch[0].is_valid()))
        samples += batch.num_rows
    return RequestTimes(np.concatenate(time_ns), np.concatenate([*starts, [samples]]))


def _holds_id_lists(field: pa.Field) -> bool:
    """Lists of floats are dense features or weights, unless they are asked for by name."""
    others = pa.types.is_floating, pa.types.is_nested, pa.types.is_temporal
    return is_list(field.type) and not any(test(field.type.value_type) for test in others)


def _batches(opened: pq.ParquetFile, names: list[str], use_threads: bool) -> Iterator[Any]:
    # One row group at a time: asked for them all, Arrow keeps what it has read until the end.
    for index in range(opened.num_row_groups):
        group = opened.metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        size = block_samples(group.num_rows, values, len(names))
        yield from opened.iter_batches(size, [index], names, use_threads=use_threads)


@contextlib.contextmanager
def _open(file: TraceFile) -> Iterator[pq.ParquetFile]:
    options = {"buffer_size": MIB // 4, "pre_buffer": False, "page_checksum_verification": True}
    # Arrow's threads may read only its own kind of file: for one of Python's they need the GIL.
    with file.open() as data, file.unpacked(data) as copy, pa.OSFile(os.fsencode(file.path)) as own:
        yield pq.ParquetFile(own if copy is data else copy, **options)


def _read_metadata(path: Path, entries: Mapping[bytes, bytes]) -> dict[str, Any]:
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
                "repeats_first": tuple(map(str, recording.get("repeats_first", ()))),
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


def _to_arrow(bags: Jagged, type_: pa.DataType) -> pa.Array:
    if type_ == pa.int64():
        return pa.array(bags.ids, type_).take(pa.array(bags.offsets[:-1], mask=bags.lengths == 0))
    ids = np.asarray(bags.ids, np.int32 if type_.value_type == pa.int32() else np.int64)
    return pa.ListArray.from_arrays(pa.array(bags.offsets, pa.int32()), ids)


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
