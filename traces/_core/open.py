"""`open_trace`: one checking pass over the files, after which a trace cannot fail to read."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tierstore._base.checks import check_choice, check_int
from tierstore._base.errors import FileFormatError, InvalidTypeError, InvalidValueError
from tierstore._base.files import PathLike
from tierstore.traces._core.blocks import Block, Ints
from tierstore.traces._core.declarations import read_declarations
from tierstore.traces._core.file_set import FileSet
from tierstore.traces._core.ids import blaming, refuse_any, to_keys
from tierstore.traces._core.numbering import Numbering
from tierstore.traces._core.ordering import Merged, Sorter, Spool
from tierstore.traces._core.trace import Trace
from tierstore.traces._formats import READERS
from tierstore.traces._parsing.cells import CellReader
from tierstore.traces._parsing.files import list_files
from tierstore.traces._parsing.source import Selection, Source
from tierstore.traces._parsing.times import Clock


def open_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    columns: str | Sequence[str | int] | None = None,
    bag: str | int | None = None,
    time: str | int | None = None,
    tables: PathLike | Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Trace:
    """Read and check a trace.

    Parameters
    ----------
    paths : path, or several
        Files and folders, read in the order given; a folder's files are read in natural order.
        Recordings are merged by time. Files may be compressed with gzip, xz, zstd or bzip2.
    format : str, optional
        ``native``, ``parquet``, ``delimited``, ``jsonl``, ``sequences``, ``bags``, ``libsvm``,
        ``libffm``, ``criteo``, ``dlrm_datasets``, ``npz``, ``npy``, ``oracle-general``, or raw keys
        such as ``int32-be`` and ``int64-le``. By default each file's content decides.
    columns : sequence or comma-separated str, optional
        The id columns, one table each, by name or by position from 0. ``"1-3"`` is a range.
    bag : str or int, optional
        A column: records with the same value in it form one sample.
    time : str or int, optional
        A column to order the samples by. ``"COLUMN=day-first"``, ``"COLUMN=month-first"`` or
        ``"COLUMN=%d.%m.%Y"`` says how its dates are written.
    tables : path or mapping, optional
        A TOML file, or a mapping, that gives tables their ``rows``, ``dim``, ``dtype``,
        ``page_rows``, ``columns`` and ``modulo``. Ids are row numbers only where ``rows`` is given.
    seed : int
        Chooses the rows of the ids of all other tables.

    Raises
    ------
    FileFormatError
        If a file is malformed or truncated anywhere. The message names the file and the place.
    """
    seed = check_int("seed", seed, 0)
    if format is not None:
        check_choice("format", format, READERS)
    given = read_declarations(tables)
    time, spelling = None if time is None else _name("time", time), ""
    if time and (match := re.fullmatch(r"(.+?)=(day-first|month-first|.*%.*)", time)):
        time, spelling = match.groups()
    bag = None if bag is None else _name("bag", bag)
    declared = tuple(column for table in given for column in table.columns)
    selection = Selection(_names(columns), bag, time, declared)
    files = FileSet(list_files(paths), format, selection, given)
    return _scan(files, selection.ordered, Clock(spelling), seed)


def _scan(files: FileSet, ordered: bool, clock: Clock, seed: int) -> Trace:
    blocks = _in_order(files, clock) if ordered else files.blocks()
    merged = Merged(times) if not ordered and (times := files.recordings()) else None
    reread = files.rereadable and not ordered
    if merged and merged.reorders:
        blocks, reread = merged.sort(blocks), False
    numbering, spool = Numbering(files.tables), Spool()
    for block in map(numbering.add, blocks):
        if not reread:
            spool.put(block)
    if not numbering.lookups:
        raise FileFormatError(f"{files.description} holds no lookups")
    sources = [file.source for file in files.files]
    generators = [source.generated for source in sources if source.generated]
    dropped_lookups = sum(source.dropped_lookups for source in sources)
    calls = sum(file.source.request_calls * file.samples for file in files.files)
    epochs = () if ordered else files.epochs()
    return numbering.finish(
        seed,
        feature_names=sources[0].features,
        format=files.files[0].format,
        description=generators[0] if generators else files.description,
        generated=bool(generators),
        epochs=merged.epochs(epochs) if merged and merged.reorders else epochs,
        warnings=_warnings(sources, dropped_lookups),
        _blocks=files.blocks if reread else lambda: map(numbering.to_rows, spool),
        _dropped_lookups=dropped_lookups,
        _request_calls=calls / sum(file.samples for file in files.files),
        _times=merged.times if merged else None,
    )


def _in_order(files: FileSet, clock: Clock) -> Iterator[Block]:
    sorter = Sorter()
    for records, block in files.records():
        with blaming(records.locate):
            bag_keys = None if records.bag is None else _bag_keys(records.bag)
            times = None if records.time is None else clock.read(records.time, records.locate)
        sorter.add(block, bag_keys, times)
    return sorter.samples(clock.reading())


def _bag_keys(values: pa.Array) -> Ints:
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.string())
    bags = CellReader(split=False).typed(values)
    refuse_any(bags.lengths != 1, bags.lengths, "the bag column needs one value in every record")
    return np.asarray(to_keys(bags.ids))


def _warnings(sources: Sequence[Source], dropped_lookups: int) -> Iterator[str]:
    yield from dict.fromkeys(warning for source in sources for warning in source.warnings)
    if len({source.times is None for source in sources}) > 1:
        yield "Some of these recordings have no times, so all are read in the order given."
    if dropped_lookups:
        yield f"The recording had to drop {dropped_lookups:,} lookups, which this trace lacks."


def _name(option: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
        raise InvalidTypeError(f"{option} must name a column or give its position, not {value!r}")
    if not str(value).strip():
        raise InvalidValueError(f"{option} has an empty column name")
    return str(value).strip()


def _names(columns: object) -> tuple[str, ...]:
    if columns is None:
        return ()
    if isinstance(columns, str):
        columns = columns.split(",")
    names = columns if isinstance(columns, Iterable) else [columns]
    return tuple(_name("columns", name) for name in names)
