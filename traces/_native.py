"""The native format: Parquet with one row per sample, and the tables in its metadata."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.checks import check_bool, check_float, check_int
from tierstore._base.errors import FileFormatError, InvalidTypeError
from tierstore._base.files import PathLike, check_path, explained, replacing
from tierstore.traces._blocks import Block, Jagged, block_samples, recut
from tierstore.traces._tables import KEYS, Declaration, declare
from tierstore.traces._trace import Trace

VERSION = 2
_TRACE_KEY = b"tierstore.trace"
_RECORDING_KEY = b"tierstore.recording"
_TABLE_KEYS = "name", "columns", "rows", "dim", "dtype", "page_rows", "lower_bound"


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
