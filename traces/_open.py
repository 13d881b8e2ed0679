"""`open_trace`: one checking pass over the files, after which a trace cannot fail to read."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tierstore._base import errors
from tierstore._base.checks import check_bool, check_choice, check_int
from tierstore._base.errors import FileFormatError, InvalidValueError
from tierstore._base.files import PathLike, check_path
from tierstore.traces import _tables
from tierstore.traces._formats import ALIASES, FORMATS, find_format
from tierstore.traces._formats.parquet import is_plain
from tierstore.traces._formats.source import Records, TraceFile
from tierstore.traces._ids import NO_LISTS, CellReader, blaming, by_sample, refuse_any, to_keys
from tierstore.traces._ordering import Clock, Merged, Sorter, Spool
from tierstore.traces._tables import Declaration, Numbering, find_column, find_name, fold, listing
from tierstore.traces._trace import (
    Block,
    Ints,
    Jagged,
    Trace,
    check_empty_bags,
    count_lookups,
    part_repeats,
)

_SEPARATOR = rf"{NO_LISTS}|[^A-Za-z0-9\"\r\n\0]+"
# What sits beside the parts of a data set: Spark's _SUCCESS and .crc files, notes and settings.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|.*\.(md|toml|crc)", re.IGNORECASE)


class _Part:
    """One file of a trace, and the columns that are read from it."""

    def __init__(self, file: TraceFile, format: str) -> None:
        self.file, self.samples, self._stamp = file, 0, _stamp(file.path)
        self.source = FORMATS[format].read(file)
        self.format = "native" if self.source.declarations else format
        self.warnings: list[str] = []
        self._ordering = [find_column(file.path, n, self.source.names) for n in file.ordering]
        self.positions = self._choose_columns()
        self.features = [self.source.names[at] for at in self.positions]
        if len(set(self.features)) < len(self.features):
            self.features = [f"{self.source.names[at]}.{at}" for at in self.positions]

    @property
    def request_calls(self) -> float:
        """The mean calls in a request. They are taken to be spread evenly over the tables."""
        share = len(self.features) / max(len(self.source.default), len(self.features))
        return max(self.source.request_calls * share, 1)

    def align(self, first: "_Part") -> None:
        """Put the columns in the order of the first file's, with which they must agree."""
        path, other, names = self.file.path, first.file.path, self.features
        tables, others = set(self.source.declarations), set(first.source.declarations)
        if any(table.lower_bound for table in tables | others) and not path.samefile(other):
            raise FileFormatError(
                f"{other} and {path} do not number their rows alike, because ids got their rows "
                "during conversion; convert the original logs together"
            )
        if tables != others:
            raise FileFormatError(f"{path} declares other tables than {other}")
        # Only the first part of a split file has the header; the others' names are positions.
        headless = self.format == "delimited" and names == list(map(str, first.positions))
        if names != first.features and not headless:
            order = [at for name in first.features if (at := find_name(name, names)) is not None]
            if not len(first.features) == len(set(order)) == len(names):
                problem = f"has the id columns {listing(names)}, but {other} has"
                raise FileFormatError(f"{path} {problem} {listing(first.features)}")
            self.positions = [self.positions[at] for at in order]

    def records(self, tables: Sequence[Declaration]) -> Records:
        """Yield the features as row numbers or keys, followed by the columns that order them."""
        file, source, samples = self.file, self.source, 0
        if _stamp(file.path) != self._stamp:
            raise FileFormatError(f"{file.path} has changed since it was opened")
        marks = (file.list_separator or source.separators.get(at) for at in self.positions)
        readers = list(zip(self.positions, map(CellReader, marks), tables, strict=True))
        for columns, locate in source.read([*self.positions, *self._ordering]):
            for index, (at, reader, table) in enumerate(readers):
                with blaming(locate, None if file.is_text else source.names[at]):
                    bags = reader.read(columns[index])
                with blaming(locate), by_sample(bags):
                    columns[index] = Jagged(bags.offsets, table.to_rows(bags.ids))
            if columns[0].samples:
                samples += columns[0].samples
                yield columns, locate
        self.samples = samples

    def _choose_columns(self) -> list[int]:
        """Without ``--columns``, ids are in the default and declared columns, or the only one."""
        file, names = self.file, self.source.names
        default = {name: rank for rank, name in enumerate(self.source.default)}
        if file.columns or (file.declared and not default):
            return _tables.find_columns(file.path, file.columns or file.declared, names)
        others = {at: name for at, name in enumerate(names) if at not in self._ordering}
        others = {at: name for at, name in others.items() if name not in self.source.ignored}
        declared = set(map(fold, file.declared))
        named = {at for at, name in others.items() if declared & {fold(name), str(at)}}
        ids = [at for at in others if names[at] in default or at in named or len(others) == 1]
        if not ids:
            problem = f"say with --columns which columns of {file.path} hold ids"
            raise InvalidValueError(f"{problem}; it has {listing(names)}")
        if unread := listing([others[at] for at in sorted(others.keys() - ids)], 5):
            self.warnings.append(f"The columns {unread} are not read as ids (see --columns).")
        usual = len(ids) == len(default)  # then in the format's order, as Criteo's C1 to C26
        return sorted(ids, key=lambda at: default.get(names[at], at)) if usual else ids


class FileSet:
    """Several files as one trace. Each is opened when reached, since it may unpack to gigabytes."""

    def __init__(self, files: Sequence[TraceFile], given: Sequence[Declaration]) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        self.description = f"{files[0].path.name}{more}"
        self.parts: list[_Part] = []
        self._unopened = self._open(files)
        if not (first := next(self._unopened, None)):
            raise FileFormatError(f"{files[0].path}{more}: the trace is empty")
        columns = first.features, first.positions, first.source.declarations
        self.tables, unread = _tables.assign_tables(*columns, given, bool(first.file.columns))
        if unread:
            first.warnings.append(f"--tables declares {listing(unread, 5)}, which --columns omits.")
        sized = all(table.rows is not None for table in self.tables)
        self._rereadable = sized and all(is_plain(file.path) for file in files)
        if first.source.times:
            list(self._unopened)  # all their times are needed, and Parquet holds nothing unpacked

    def records(self) -> Records:
        """Yield the records of each file in turn."""
        bags = lookups = 0
        for part in itertools.chain(list(self.parts), self._unopened):
            for columns, locate in part.records(self.tables):
                bags += columns[0].samples * len(self.tables)
                lookups += count_lookups(columns[: len(self.tables)])
                check_empty_bags(part.file.path, bags, lookups)
                yield columns, locate
            if not self._rereadable:
                del part.source.read  # and with it, all that was unpacked

    def blocks(self) -> Iterator[Block]:
        return (block for block, _ in self.records())

    def scan(self, by_bag: bool, clock: Clock | None, seed: int) -> Trace:
        """Check and count all samples, and return their trace."""
        parts, merged = self.parts, None
        blocks = as_read = self.blocks()
        if by_bag or clock:
            blocks = self._in_order(by_bag, clock)
        elif all(part.source.times for part in parts):
            merged = Merged([part.source.times for part in parts if part.source.times])
            blocks = merged.sort(as_read)
        reordered = blocks is not as_read
        reread = self._rereadable and not reordered
        numbering, spool = Numbering(self.tables), Spool()
        for block in map(numbering.add, blocks):
            if not reread:
                spool.put(block)
        if not numbering.lookups:
            raise FileFormatError(f"{self.description} holds no lookups")

        samples, epochs = 0, list[int]()
        for part in parts:
            epochs += [samples + end for end in part.source.epochs if end <= part.samples]
            samples += part.samples
        if reordered:
            epochs = merged.epochs(epochs) if merged else []
        warnings = list(dict.fromkeys(warning for part in parts for warning in part.warnings))
        if len({part.source.times is None for part in parts}) > 1:
            warnings += ["Some recordings have no times, so all are read in the order given."]
        if dropped := sum(part.source.dropped_lookups for part in parts):
            warnings += [f"The recording had to drop {dropped:,} lookups, which this trace lacks."]
        generator = next(filter(None, (part.source.generated for part in parts)), None)
        trace = numbering.finish(
            seed,
            feature_names=tuple(parts[0].features),
            format=parts[0].format,
            description=generator or self.description,
            generated=bool(generator),
            epochs=tuple(epochs),
            warnings=warnings,
            _blocks=self.blocks if reread else lambda: map(numbering.to_rows, spool),
            _dropped_lookups=dropped,
            _request_calls=sum(part.request_calls * part.samples for part in parts) / samples,
            _times=merged.times if merged else None,
        )
        return part_repeats(trace, {name for part in parts for name in part.source.repeats_first})

    def _in_order(self, by_bag: bool, clock: Clock | None) -> Iterator[Block]:
        """Return the samples that ``--bag`` and ``--time`` make of the records."""
        sorter, features = Sorter(), len(self.tables)
        for columns, locate in self.records():
            with blaming(locate):
                bag_keys = _bag_keys(columns[features]) if by_bag else None
                times = clock.read(columns[-1], locate) if clock else None
            sorter.add(columns[:features], bag_keys, times)
        return sorter.samples(clock.reading() if clock else 0)

    def _open(self, files: Sequence[TraceFile]) -> Iterator[_Part]:
        for file in files:
            if format := find_format(file):
                self.parts.append(part := _Part(file, format))
                part.align(self.parts[0])
                yield part


def _bag_keys(values: pa.Array) -> Ints:
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.string())
    bags = CellReader(NO_LISTS).read(values)
    refuse_any(bags.lengths != 1, bags.lengths, "the bag column needs one value in every record")
    return to_keys(bags.ids)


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
        format = ALIASES.get(check_choice("format", format, [*FORMATS, *ALIASES]), format)
    header = None if header is None else check_bool("header", header)
    mark = list_separator
    if mark is not None and not (isinstance(mark, str) and re.fullmatch(_SEPARATOR, mark)):
        wrong = InvalidValueError if isinstance(mark, str) else errors.InvalidTypeError
        raise wrong(f"list_separator must be a mark such as ':', or 'none', not {mark!r}")
    given = () if tables is None else _tables.read_declarations(tables)
    declared = tuple(column for table in given for column in table.columns)
    columns = columns.split(",") if isinstance(columns, str) else () if columns is None else columns
    listed = columns if isinstance(columns, Iterable) else [columns]
    names = tuple(_name("columns", name) for name in listed)
    ordering, clock = [] if bag is None else [_name("bag", bag)], None
    if time is not None:
        column, *spelling = re.split(r"=(?=day-first$|month-first$|.*%)", _name("time", time))
        ordering, clock = [*ordering, column], Clock("=".join(spelling))
    options = format, header, mark, names, declared, tuple(ordering)
    files = FileSet([TraceFile(path, *options) for path in list_files(paths)], given)
    return files.scan(bag is not None, clock, seed)


def _name(option: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
        raise errors.InvalidTypeError(f"{option} must name a column or its position, not {value!r}")
    if not str(value).strip():
        raise InvalidValueError(f"{option} has an empty column name")
    return str(value).strip()


def list_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files to read: `paths` as given, each folder's files in natural order."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not given:
        raise InvalidValueError("no trace file was given")
    files = []
    for path in map(Path, map(check_path, given)):
        if not (found := list(_walk(path, set()))):
            raise errors.MissingFileError(f"the folder {path} holds no trace files")
        files += found
    return files


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise errors.MissingFileError(f"there is no file or folder {path}")
    elif not path.is_dir():
        raise InvalidValueError(f"{path} is a pipe or a device; save the trace to a file first")
    elif path.resolve() not in seen:  # else a symbolic link leads back up the tree
        seen.add(path.resolve())
        for entry in sorted(path.iterdir(), key=_natural):
            if not _NOT_DATA.fullmatch(entry.name):
                yield from _walk(entry, seen)


def _natural(path: Path) -> tuple[list[Any], str]:
    """Sort ``day_2`` before ``day_10``."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
