"""Parquet: the native format, and any other log with columns of ids or of lists of ids."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.errors import FileFormatError, UnsupportedError
from tierstore._base.sizes import MIB
from tierstore.traces._blocks import RequestTimes, block_samples
from tierstore.traces._formats.cells import CellReader, is_list
from tierstore.traces._formats.source import Records, Source, TraceFile, is_damage
from tierstore.traces._ids import blaming
from tierstore.traces._native import read_metadata

MAGIC = b"PAR1"


def is_plain(path: Path) -> bool:
    """Tell whether a file is Parquet as it lies: reading that again is as cheap as a spool."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def fits(file: TraceFile) -> bool:
    return file.start.startswith(MAGIC) and not re.fullmatch(rb"[ -~\s]+", file.start[:16])


def read(file: TraceFile) -> Source:
    path = file.path
    with _open(file) as opened:
        schema, stored = opened.schema_arrow, read_metadata(path, opened.metadata.metadata or {})
    names, tables = schema.names, stored.get("declarations", ())
    if time_column := stored.pop("time_column", None):
        stored["times"] = _read_times(file, schema, time_column)
    lists = [column for table in tables for column in table.columns if column in names]
    positions, bag, time, warnings = (file.undeclared() if lists else file).choose_columns(
        names,
        lists=lists or [field.name for field in schema if _holds_id_lists(field)],
        ignored=[name for name in names if name == time_column or name[:8] == "__index_"],
    )
    features = tuple(names[at] for at in positions)
    if len(features) < len(lists):  # calls are taken to be spread evenly over tables
        stored["request_calls"] = max(stored["request_calls"] * len(features) / len(lists), 1)
    wanted = list(dict.fromkeys(names[at] for at in (*positions, bag, time) if at is not None))
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise FileFormatError(f"{path} has two columns named {twice[0]!r}")

    def records() -> Iterator[Records]:
        readers = {name: CellReader(file.options.list_separator) for name in features}
        for before, batch in _batches(file, wanted):
            locate, block = file.counting("row", before), []
            for name, reader in readers.items():
                with blaming(locate, name):
                    block.append(reader.typed(batch.column(name)))
            ordering = (None if at is None else batch.column(names[at]) for at in (bag, time))
            yield Records(block, locate, *ordering)

    return Source(records, features, positions, warnings, **stored)


def _read_times(file: TraceFile, schema: pa.Schema, name: str) -> RequestTimes:
    if schema.names.count(name) != 1 or schema.field(name).type != pa.int64():
        raise FileFormatError(f"{file.path} lacks its int64 column of times, {name!r}")
    time_ns, starts, samples = [np.empty(0, np.int64)], [], 0
    for before, batch in _batches(file, [name]):
        column, samples = batch.column(0), before + batch.num_rows
        if not before and not column[0].is_valid:
            raise FileFormatError(f"{file.path}, row 1: the first sample has no time")
        time_ns.append(column.drop_null().to_numpy())
        starts.append(before + np.flatnonzero(column.is_valid()))
    return RequestTimes(np.concatenate(time_ns), np.concatenate([*starts, [samples]]))


def _holds_id_lists(field: pa.Field) -> bool:
    """Lists of floats are dense features or weights, unless they are asked for by name."""
    others = pa.types.is_floating, pa.types.is_nested, pa.types.is_temporal
    return is_list(field.type) and not any(test(field.type.value_type) for test in others)


def _batches(file: TraceFile, columns: list[str]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield batches, each with the number of rows before it."""
    rows, path = 0, file.path
    with _open(file) as opened:
        # One row group at a time: asked for them all, Arrow keeps what it has read until the end.
        for index in range(opened.num_row_groups):
            group = opened.metadata.row_group(index)
            values = sum(group.column(column).num_values for column in range(group.num_columns))
            size = block_samples(group.num_rows, values, len(columns))
            for batch in opened.iter_batches(size, [index], columns, use_threads=is_plain(path)):
                yield rows, batch
                rows += batch.num_rows
        if rows != opened.metadata.num_rows:
            raise FileFormatError(f"{path} is corrupt: its rows stop after row {rows}")


@contextlib.contextmanager
def _open(file: TraceFile) -> Iterator[pq.ParquetFile]:
    path = file.path
    # Arrow's threads may read only its own kind of file: for one of Python's they need the GIL.
    with pa.OSFile(os.fsencode(path)) if is_plain(path) else file.open_seekable() as stream:
        try:
            yield pq.ParquetFile(
                stream, buffer_size=MIB // 4, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split())
            if not is_damage(error):
                raise
            # Codecs, Thrift and the thread pool report a lack of memory in words alone.
            if re.search("bad_alloc|enough memory|[Oo]ut of memory|launch worker", reason):
                raise MemoryError(f"reading {path}: {reason}") from None
            if isinstance(error, NotImplementedError):
                raise UnsupportedError(f"Arrow cannot read {path}: {reason}") from None
            raise FileFormatError(
                f"{path} is truncated, corrupt or not Parquet: {reason}"
            ) from None
