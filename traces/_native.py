"""The native format: Parquet with one row per sample, and the tables in its metadata."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.checks import check_bool, check_int
from tierstore._base.errors import FileFormatError, InvalidTypeError
from tierstore._base.files import explained, replacing
from tierstore.traces._core.blocks import BLOCK_LOOKUPS, Bags, Block, count_lookups, join_blocks
from tierstore.traces._core.declarations import Declaration, declare
from tierstore.traces._core.trace import Trace
from tierstore.traces._parsing.files import PathLike, as_path, check_target
from tierstore.traces._parsing.source import Metadata

VERSION = 2
_TRACE_KEY = b"tierstore.trace"
_RECORDING_KEY = b"tierstore.recording"
_SETTINGS = "columns", "rows", "dim", "dtype", "page_rows"


def read_metadata(path: Path, entries: Mapping[bytes, bytes]) -> Metadata:
    if _TRACE_KEY not in entries:
        return Metadata()
    try:
        header = json.loads(entries[_TRACE_KEY])
        version = check_int("version", header["version"], 1)
        if version <= VERSION:
            recording = json.loads(entries.get(_RECORDING_KEY, b"{}"))
            generated = header.get("generated")
            return Metadata(
                tuple(map(_read_table, header["tables"])),
                str(generated) if generated else None,
                tuple(check_int("an epoch's end", end, 0) for end in recording.get("epochs", ())),
                check_int("dropped_lookups", recording.get("dropped_lookups", 0), 0),
                str(header["time_column"]) if header.get("time_column") else None,
            )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"{error} is missing" if type(error) is KeyError else error
        raise FileFormatError(f"{path} has malformed trace metadata: {problem}") from None
    raise FileFormatError(
        f"{path} is a trace of version {version}, and this tierstore reads up to version "
        f"{VERSION}; upgrade it"
    )


def _read_table(entry: Mapping[str, Any]) -> Declaration:
    table = declare(entry["name"], {key: entry.get(key) for key in (*_SETTINGS, "modulo")})
    lower_bound = check_bool("lower_bound", entry.get("lower_bound", False))
    return dataclasses.replace(table, lower_bound=lower_bound)


class NativeWriter:
    """Writes blocks to an open file.

    If `timed`, a block ends with one more column: a bag that holds the time of each request at
    its first sample, and is empty at the others. `tables` may be replaced until `finish`.
    """

    def __init__(
        self,
        file: IO[bytes],
        columns: Sequence[str],
        tables: Sequence[Declaration],
        *,
        generated: str | None = None,
        timed: bool = False,
    ) -> None:
        self.tables = tables
        self._header: dict[str, Any] = {"version": 1, "generated": generated}
        # The tables of a recording may still grow.
        small = {c for t in tables for c in t.columns if not timed and (t.rows or 0) <= 1 << 31}
        fields = [(name, pa.list_(pa.int32() if name in small else pa.int64())) for name in columns]
        if timed:
            name = "time_ns"
            while name in columns:
                name += "_"
            fields.append((name, pa.int64()))
            self._header |= {"version": 2, "time_column": name}
        self._schema = pa.schema(fields)
        self._writer = self._open(file)

    def size_bytes(self, *blocks: Block) -> int:
        """Return the size that a file of just these blocks would have."""
        writer = self._open(sink := pa.MockOutputStream())
        for block in blocks:
            self._write(writer, block)
        self._finish(writer, None)
        return int(sink.size())

    def group_bytes(self, block: Block) -> int:
        """Return no less than what writing `block` would add to the finished file."""
        # The footer's file positions take more digits in a longer file.
        return self.size_bytes(block) - self.size_bytes() + 16 * (len(block) + 1)

    def write(self, block: Block) -> None:
        """Write `block` as one row group."""
        self._write(self._writer, block)

    def finish(self, recording: Mapping[str, Any] | None = None) -> None:
        self._finish(self._writer, recording)

    def close(self) -> None:
        """Let go of the file, finished or not."""
        self._writer.close()

    def _open(self, sink: Any) -> pq.ParquetWriter:
        # Scattered row numbers gain little from a dictionary, and decode faster without one.
        return pq.ParquetWriter(
            sink,
            self._schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        )

    def _write(self, writer: pq.ParquetWriter, block: Block) -> None:
        columns = [_to_arrow(*pair) for pair in zip(block, self._schema.types, strict=True)]
        table = pa.Table.from_arrays(columns, schema=self._schema)
        writer.write_table(table, row_group_size=max(table.num_rows, 1))

    def _finish(self, writer: pq.ParquetWriter, recording: Mapping[str, Any] | None) -> None:
        keys = "name", *_SETTINGS, "lower_bound"
        tables = [{key: getattr(table, key) for key in keys} for table in self.tables]
        writer.add_key_value_metadata({_TRACE_KEY: json.dumps(self._header | {"tables": tables})})
        if recording:
            writer.add_key_value_metadata({_RECORDING_KEY: json.dumps(recording)})
        writer.close()


def _to_arrow(bags: Bags, type_: pa.DataType) -> pa.Array:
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
    readers = list(zip(trace.feature_names, trace.features, strict=True))
    tables = [
        Declaration(
            table.name,
            tuple(name for name, read in readers if read == index),
            table.rows,
            table.dim,
            table.dtype,
            table.page_rows,
            lower_bound=not table.declared,
        )
        for index, table in enumerate(trace.tables)
    ]
    generated = trace.description if trace.generated else None
    check_target(target := as_path(path))
    times, written = trace._times, 0
    with explained(f"cannot write {target}"), replacing(str(target)) as file:
        timed = times is not None
        writer = NativeWriter(file, trace.feature_names, tables, generated=generated, timed=timed)
        with contextlib.closing(writer):
            for group in _row_groups(trace._blocks()):
                start, written = written, written + group[0].samples
                writer.write(group if times is None else [*group, times.column(start, written)])
                if progress is not None:
                    progress(written, trace.samples)
            recording = {"epochs": trace.epochs, "dropped_lookups": trace._dropped_lookups}
            writer.finish(recording if any(recording.values()) else None)


def _row_groups(blocks: Iterable[Block]) -> Iterator[Block]:
    """Gather small blocks: the footer, which a reader holds in memory, grows with each group."""
    pending: list[Block] = []
    size = 0
    for block in blocks:
        pending.append(block)
        size += max(count_lookups(block), len(block) * block[0].samples)
        if size >= 2 * BLOCK_LOOKUPS:
            yield join_blocks(pending)
            pending, size = [], 0
    if pending:
        yield join_blocks(pending)
