"""Several files as one trace. They must agree on their columns and on their tables."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tierstore._base.errors import FileFormatError
from tierstore.traces._core.blocks import Bags, Block, RequestTimes, count_lookups
from tierstore.traces._core.declarations import Declaration, assign_tables
from tierstore.traces._core.ids import blaming, by_sample, to_keys, to_rows
from tierstore.traces._core.names import find_name, listing
from tierstore.traces._formats import open_source
from tierstore.traces._parquet import is_plain
from tierstore.traces._parsing.source import Records, Selection, Source, check_empty_bags


@dataclass
class File:
    path: Path
    stamp: tuple[int, int]
    format: str
    source: Source
    order: list[int] = field(default_factory=list)
    """For each feature of the trace, its index in this file."""
    samples: int = 0


class FileSet:
    """Opens each file only when it is reached, since one may unpack to gigabytes."""

    def __init__(
        self,
        paths: Sequence[Path],
        format: str | None,
        selection: Selection,
        given: Sequence[Declaration],
    ) -> None:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self.description = f"{paths[0].name}{more}"
        self.files: list[File] = []
        self._unopened = self._open(paths, format, selection)
        if next(self._unopened, None) is None:
            raise FileFormatError(f"{paths[0]}{more}: the trace is empty")
        first = self.files[0].source
        features, positions, stored = first.features, first.positions, first.declarations
        chosen = bool(selection.columns)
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

    def _open(
        self, paths: Sequence[Path], format: str | None, selection: Selection
    ) -> Iterator[File]:
        for path in paths:
            stamp = _stamp(path)
            if opened := open_source(path, format, selection):
                self.files.append(file := File(path, stamp, *opened))
                file.order = _align(self.files[0], file)
                yield file

    def _encode(self, file: File, records: Records) -> Block:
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


def _align(first: File, file: File) -> list[int]:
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
