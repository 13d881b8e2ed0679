"""Delimited text: CSV, TSV, ``::`` and their kin, with one id or a list of them in each cell."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import multimode

import pyarrow as pa
import pyarrow.compute as pc

from tierstore._base.errors import UnknownNameError
from tierstore.traces._core.blocks import Bags
from tierstore.traces._core.ids import blaming
from tierstore.traces._core.names import TYPE, is_position
from tierstore.traces._parsing.cells import CellReader
from tierstore.traces._parsing.sniffing import COMMENT, ONE_NAME, sniff
from tierstore.traces._parsing.source import Records, Selection, Source, choose_columns
from tierstore.traces._parsing.text import read_rows, without_totals


def read(path: Path, selection: Selection) -> Source:
    delimiter, header, first, first_line, commented, doubtful = sniff(path, selection.names)
    cells = header or [""] * max(len(first[0]), *multimode(map(len, first)))
    names = [cell or str(position) for position, cell in enumerate(cells)]
    if not header and (named := [name for name in selection.names if not is_position(name)]):
        raise UnknownNameError(
            f"{path} has no header with a column {named[0]!r}; choose among its "
            f"{len(names)} columns by position, from 0"
        )
    # A column without a name is pandas' index, or a stray delimiter.
    nameless = [str(position) for position, cell in enumerate(header or ()) if not cell]
    positions, bag, time, warnings = choose_columns(path, selection, names, ignored=nameless)
    least = max((at + 1 for at, name in enumerate(header or ()) if name), default=len(names))
    if doubtful:
        warnings.append(
            f"In {path.name}, line {first_line} is read as data; if it is a header, choose "
            "columns by its names."
        )

    def records() -> Iterator[Records]:
        readers = {
            at: CellReader(split=not names[at].lower().endswith(":token")) for at in positions
        }
        stretches = read_rows(path, delimiter, first_line, COMMENT if commented else None)
        for rows in without_totals(stretches, warnings):
            rows = rows.without_header(header or ())
            rows.check_widths(least, len(names))
            with blaming(rows.locate):
                block = [_ids(readers[at], names[at], rows.column(at)) for at in positions]
            ordering = (None if at is None else rows.column(at) for at in (bag, time))
            yield Records(block, rows.locate, *ordering)
        if len(names) == 1 and not (header and re.fullmatch(ONE_NAME, header[0])):
            spaced = sum(bool(re.match(r"[^\[({].*[\s,]", cells[0])) for cells in first)
            if readers[0].holds_lists or 2 * spaced > len(first):
                warnings.append(
                    f"Each line of {path.name} is read as one "
                    f"{'bag' if readers[0].holds_lists else 'id'}; if its first field is an owner, "
                    "such as a user, pass --format sequences; if all its fields are ids, bags."
                )

    features = tuple(TYPE.sub("", names[at]) for at in positions)
    if len(set(features)) < len(features):
        features = tuple(f"{names[at]}.{at}" for at in positions)
    return Source(features, records, positions, warnings=warnings)


def _ids(reader: CellReader, name: str, cells: pa.Array) -> Bags:
    if re.search("(?i):token.seq$", name) and pc.any(pc.match_substring(cells, " ")).as_py():
        return reader.typed(pc.utf8_split_whitespace(cells))
    return reader.text(cells)
