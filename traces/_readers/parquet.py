"""Parquet: the native format, and any other log with columns of ids or of lists of ids."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.errors import FileFormatError, InvalidValueError, TierStoreError
from tierstore._base.sizes import MIB
from tierstore.traces._blocks import RequestTimes, block_samples
from tierstore.traces._files import open_seekable
from tierstore.traces._ids import BadValue
from tierstore.traces._names import find_column, find_columns, listing
from tierstore.traces._native import read_metadata
from tierstore.traces._readers.cells import CellReader, is_list
from tierstore.traces._source import Records, Selection, Source, counting

MAGIC = b"PAR1"


def is_plain(path: Path) -> bool:
    """Tell whether a file is Parquet as it lies: reading that again is as cheap as a spool."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read(path: Path, selection: Selection) -> Source:
    with _open(path) as file:
        schema, stored = file.schema_arrow, read_metadata(path, file.metadata.metadata or {})
        times = _read_times(path, file, stored.time_column) if stored.time_column else None
    names = schema.names
    bag, time = (
        None if name is None else names[find_column(path, name, names)]
        for name in (selection.bag, selection.time)
    )
    native = {column for table in stored.declarations for column in table.columns}
    positions = find_columns(path, selection.columns, names)
    warnings = []
    if not positions:
        ordering = bag, time, stored.time_column
        others = [name for name in names if name not in ordering and name[:8] != "__index_"]
        lists = [name for name in others if name in native] or [
            field.name for field in schema if field.name in others and _holds_id_lists(field)
        ]
        declared = () if native else find_columns(path, selection.declared, names)
        defaults = find_columns(path, lists or (others if len(others) == 1 else []), names)
        positions = tuple(sorted({*declared, *defaults}))
        if not positions:
            raise InvalidValueError(
                f"say with --columns which columns of {path} hold ids; it has {listing(names)}"
            )
        if unread := [name for name in others if names.index(name) not in positions]:
            warnings.append(
                f"The columns {listing(unread, 5)} are not read as ids (see --columns)."
            )
    features = tuple(names[position] for position in positions)
    if twice := [name for name in features if names.count(name) > 1]:
        raise FileFormatError(f"{path} has two columns named {twice[0]!r}")
    wanted = list(dict.fromkeys(name for name in (*features, bag, time) if name is not None))

    def records() -> Iterator[Records]:
        before, readers = 0, {name: CellReader() for name in features}
        with _open(path) as file:
            for batch in _batches(file, wanted, threads=is_plain(path)):
                locate, block = counting("row", before), []
                for name in features:
                    try:
                        block.append(readers[name].typed(batch.column(name)))
                    except BadValue as bad:
                        place = f"{locate(bad.position)}, column {name!r}"
                        raise FileFormatError(f"{path}, {place}: {bad}") from None
                ordering = (None if name is None else batch.column(name) for name in (bag, time))
                yield Records(block, locate, *ordering)
                before += batch.num_rows
            if before != file.metadata.num_rows:
                raise FileFormatError(f"{path} is corrupt: its rows stop after row {before}")

    return Source(
        features,
        records,
        positions,
        stored.declarations,
        generated=stored.generated,
        epochs=stored.epochs,
        dropped_lookups=stored.dropped_lookups,
        times=times,
        warnings=warnings,
    )


def _read_times(path: Path, file: pq.ParquetFile, name: str) -> RequestTimes:
    schema = file.schema_arrow
    if schema.names.count(name) != 1 or schema.field(name).type != pa.int64():
        raise FileFormatError(f"{path} lacks its int64 column of times, {name!r}")
    time_ns, starts, before = [np.empty(0, np.int64)], [], 0
    for batch in file.iter_batches(columns=[name]):
        column = batch.column(0)
        if not before and not column[0].is_valid:
            raise FileFormatError(f"{path}, row 1: the first sample has no time")
        time_ns.append(column.drop_null().to_numpy())
        starts.append(before + np.flatnonzero(column.is_valid()))
        before += len(column)
    return RequestTimes(np.concatenate(time_ns), np.concatenate([*starts, [before]]))


def _holds_id_lists(field: pa.Field) -> bool:
    """Lists of floats are dense features or weights, unless they are asked for by name."""
    return is_list(field.type) and not pa.types.is_floating(field.type.value_type)


def _batches(file: pq.ParquetFile, columns: list[str], threads: bool) -> Iterator[pa.RecordBatch]:
    # One row group at a time: asked for them all, Arrow keeps what it has read until the end.
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        size = block_samples(group.num_rows, values, len(columns))
        yield from file.iter_batches(size, [index], columns, use_threads=threads)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    # Arrow's threads may read only its own kind of file: for one of Python's they need the GIL.
    with pa.OSFile(os.fsencode(path)) if is_plain(path) else open_seekable(path) as stream:
        try:
            yield pq.ParquetFile(
                stream, buffer_size=MIB // 4, pre_buffer=False, page_checksum_verification=True
            )
        except TierStoreError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split())
            raise FileFormatError(
                f"{path} is truncated, corrupt or not Parquet: {reason}"
            ) from None
