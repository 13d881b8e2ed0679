"""Parquet: the native format, and any other log with columns of ids or of lists of ids."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.sizes import MIB
from tierstore.traces._blocks import RequestTimes, block_samples
from tierstore.traces._formats.cells import is_list
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._ids import BadValue
from tierstore.traces._native import read_metadata

MAGIC = b"PAR1"


def is_plain(path: Path) -> bool:
    """Tell whether a file is Parquet as it lies: reading that again is as cheap as a spool."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def fits(file: TraceFile) -> bool:
    return file.start.startswith(MAGIC) and not re.fullmatch(rb"[ -~\s]+", file.start[:16])


def read(file: TraceFile) -> Source:
    with _open(file) as opened:
        schema = opened.schema_arrow
        stored = read_metadata(file.path, opened.metadata.metadata or {})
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
