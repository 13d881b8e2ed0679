"""`open_trace`: one checking pass over the files, after which a trace cannot fail to read."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tierstore._base.checks import check_bool, check_choice, check_int
from tierstore._base.errors import (
    FileFormatError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
)
from tierstore._base.files import PathLike, check_path
from tierstore.traces._blocks import (
    Bags,
    Block,
    Ints,
    RequestTimes,
    check_empty_bags,
    count_lookups,
)
from tierstore.traces._formats import ALIASES, FORMATS, open_source
from tierstore.traces._formats.cells import NO_LISTS, CellReader
from tierstore.traces._formats.parquet import is_plain
from tierstore.traces._formats.source import ReadOptions, Records, Source, TraceFile
from tierstore.traces._ids import Numbering, blaming, by_sample, refuse_any, to_keys, to_rows
from tierstore.traces._ordering import Merged, Sorter, Spool
from tierstore.traces._tables import (
    Declaration,
    assign_tables,
    find_name,
    listing,
    read_declarations,
)
from tierstore.traces._times import Clock
from tierstore.traces._trace import Trace

_SEPARATOR = rf"{NO_LISTS}|[^A-Za-z0-9\"\r\n\0]+"
# What sits beside the parts of a data set: Spark's _SUCCESS and .crc files, notes and settings.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|.*\.(md|toml|crc)", re.IGNORECASE)


@dataclass
class _Part:
    path: Path
    stamp: tuple[int, int]
    format: str
    source: Source
    order: list[int] = field(default_factory=list)
    """For each feature of the trace, its index in this file."""
    samples: int = 0


class FileSet:
    """Several files as one trace. They must agree on their columns and on their tables.

    Each is opened only when it is reached, since one may unpack to gigabytes.
    """

    def __init__(
        self, paths: Sequence[Path], options: ReadOptions, given: Sequence[Declaration]
    ) -> None:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self.description = f"{paths[0].name}{more}"
        self.files: list[_Part] = []
        self._unopened = self._open(paths, options)
        if next(self._unopened, None) is None:
            raise FileFormatError(f"{paths[0]}{more}: the trace is empty")
        first = self.files[0].source
        features, positions, stored = first.features, first.positions, first.declarations
        chosen = bool(options.columns)
        self.tables, unread = assign_tables(features, positions, stored, given, chosen=chosen)
        if unread:
            first.warnings.append(f"--tables declares {listing(unread, 5)}, which --columns omits.")
        sized = all(table.rows is not None for table in self.tables)
        self.rereadable = sized and all(map(is_plain, paths))

    def recordings(self) -> list[RequestTimes]:
        """Return the requests of each file, if every file has times."""
        if self.files[0].source.times:
            list(self._unopened)  # an open Parquet source holds nothing unpacked
        timed = [file.source.times for file in self.files if file.source.times]
        return timed if len(timed) == len(self.files) else []

    def records(self) -> Iterator[tuple[Records, Block]]:
        """Yield each run of records, and its ids as row numbers or keys."""
        bags = lookups = 0
        for file in itertools.chain(list(self.files), self._unopened):
            if _stamp(file.path) != file.stamp:
                raise FileFormatError(f"{file.path} has changed since it was opened")
            samples = 0
            for records in file.source.records():
                if count := records.block[0].samples:
                    samples, bags = samples + count, bags + count * len(records.block)
                    lookups += count_lookups(records.block)
                    check_empty_bags(file.path, bags, lookups)
                    yield records, self._encode(file, records)
            file.samples = samples

    def blocks(self) -> Iterator[Block]:
        return (block for _, block in self.records())

    def epochs(self) -> tuple[int, ...]:
        """Return the ends of the recorded epochs, once every file has been read."""
        starts = itertools.accumulate((file.samples for file in self.files), initial=0)
        return tuple(
            start + end
            for start, file in zip(starts, self.files, strict=False)
            for end in file.source.epochs
            if end <= file.samples
        )

    def _open(self, paths: Sequence[Path], options: ReadOptions) -> Iterator[_Part]:
        for path in paths:
            stamp = _stamp(path)
            if opened := open_source(TraceFile(path, options)):
                self.files.append(file := _Part(path, stamp, *opened))
                file.order = _align(self.files[0], file)
                yield file

    def _encode(self, file: _Part, records: Records) -> Block:
        block = []
        for index, table in zip(file.order, self.tables, strict=True):
            bags = records.block[index]
            with blaming(records.locate), by_sample(bags):
                if table.rows is None:
                    ids = to_keys(bags.ids)
                else:
                    ids = to_rows(bags.ids, table.name, table.rows, table.modulo)
            block.append(Bags(bags.offsets, ids))
        return block


def _align(first: _Part, file: _Part) -> list[int]:
    wanted, names = first.source.features, file.source.features
    tables, others = set(first.source.declarations), set(file.source.declarations)
    if any(table.lower_bound for table in tables | others) and not file.path.samefile(first.path):
        raise FileFormatError(
            f"{first.path} and {file.path} do not number their rows alike, because ids got their "
            "rows during conversion; convert the original logs together"
        )
    if tables != others:
        raise FileFormatError(f"{file.path} declares other tables than {first.path}")
    # Only the first part of a split file has the header; the others' names are positions.
    if names in (wanted, tuple(map(str, first.source.positions))):
        return list(range(len(names)))
    order = [index for name in wanted if (index := find_name(name, names)) is not None]
    if len(wanted) == len(set(order)) == len(names):
        return order
    raise FileFormatError(
        f"{file.path} has the id columns {listing(names)}, but {first.path} has {listing(wanted)}"
    )


def _stamp(path: Path) -> tuple[int, int]:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else (-1, -1)


def open_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    columns: str | Sequence[str | int] | None = None,
    bag: str | int | None = None,
    time: str | int | None = None,
    tables: PathLike | Mapping[str, Any] | None = None,
    header: bool | None = None,
    list_separator: str | None = None,
    seed: int = 0,
) -> Trace:
    """Read and check a trace.

    Parameters
    ----------
    paths : path, or several
        Files and folders, read in the order given; a folder's files are read in natural order.
        Recordings are merged by time. Files may be compressed with gzip, xz, zstd or bzip2.
    format : str, optional
        A name from ``docs/traces.md`` or ``tierstore convert --help``, such as ``delimited``,
        ``sequences`` or ``int32-be``. By default each file's content decides.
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
    header : bool, optional
        Whether each text file has a header. Needed only where its first line could be either.
    list_separator : str, optional
        What parts the ids within a cell, or ``"none"`` if each cell is one id.
    seed : int
        Chooses the rows of the ids of all other tables.

    Raises
    ------
    FileFormatError
        If a file is malformed or truncated anywhere. The message names the file and the place.
        Also if a file can be read in several ways. The message then names the options for each.
    """
    seed = check_int("seed", seed, 0)
    if format is not None:
        check_choice("format", format, [*FORMATS, *ALIASES])
    header = None if header is None else check_bool("header", header)
    if list_separator is not None and not (
        isinstance(list_separator, str) and re.fullmatch(_SEPARATOR, list_separator)
    ):
        wrong = InvalidValueError if isinstance(list_separator, str) else InvalidTypeError
        raise wrong(f"list_separator must be a mark such as ':', or 'none', not {list_separator!r}")
    given = read_declarations(tables)
    time, spelling = None if time is None else _name("time", time), ""
    if time and (match := re.fullmatch(r"(.+?)=(day-first|month-first|.*%.*)", time)):
        time, spelling = match.groups()
    bag = None if bag is None else _name("bag", bag)
    declared = tuple(column for table in given for column in table.columns)
    options = ReadOptions(format, _names(columns), bag, time, declared, header, list_separator)
    return _scan(FileSet(list_files(paths), options, given), options.ordered, Clock(spelling), seed)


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
    bags = CellReader(NO_LISTS).typed(values)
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


def list_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files to read: `paths` as given, each folder's files in natural order."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not given:
        raise InvalidValueError("no trace file was given")
    files = []
    for path in map(Path, map(check_path, given)):
        if path.is_dir():
            if not (found := list(_walk(path, set()))):
                raise MissingFileError(f"the folder {path} holds no trace files")
            files += found
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise InvalidValueError(f"{path} is a pipe or a device; save the trace to a file first")
        else:
            raise MissingFileError(f"there is no file or folder {path}")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # a symbolic link back up the tree
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=_natural):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif path.is_file():
            yield path
        elif not path.exists():
            raise MissingFileError(f"{path} is a link to a file that does not exist")


def _natural(path: Path) -> tuple[list[Any], str]:
    """Sort ``day_2`` before ``day_10``."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
