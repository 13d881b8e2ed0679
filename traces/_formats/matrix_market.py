"""Matrix Market's coordinate format. Each row is a sample, and its entries' columns are the ids."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tierstore._base.errors import FileFormatError
from tierstore.traces._blocks import BLOCK_LOOKUPS, Bags, Ints, check_empty_bags
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._formats.text import BLANKS, read_rows
from tierstore.traces._ids import NEGATIVE, blaming, parse_integers, refuse_any
from tierstore.traces._ordering import Sorter
from tierstore.traces._tables import find_column, find_columns

_NAMES = "row", "column", "value"
_BANNER = r"(?i)\s*%%?MatrixMarket"
_START = re.compile(
    rf"{_BANNER} +matrix +coordinate +(\w+) +([\w-]+)\s*?\n(?:\s*%.*\n)*+"
    r"\s*(\d{1,15})[ \t]+(\d{1,15})[ \t]+(\d{1,15})[ \t]*$",
    re.MULTILINE,
)


def fits(file: TraceFile) -> bool:
    return bool(re.match(_BANNER, file.head))


def read(file: TraceFile) -> Source:
    options, path = file.options, file.path
    if not (start := _START.match(next(file.text())[1])):
        problem = "only 'matrix coordinate' is read, with a line of rows, columns and entries"
        raise file.fault(1, f"{problem}; save the matrix as a sparse one")
    width = {"pattern": 2, "complex": 4}.get(start[1].lower(), 3)
    *sizes, promised = map(int, start.groups()[2:])
    positions = find_columns(path, options.columns, _NAMES[:2]) or (1,)
    ordering = [n and find_column(path, n, _NAMES[:width]) for n in (options.bag, options.time)]

    def entries() -> Iterator[tuple[Records, Ints]]:
        found = 0
        for rows in read_rows(file, BLANKS, start[0].count("\n") + 2):
            rows.check_widths(width, width)
            found, ids = found + len(rows), []
            for at, size in enumerate(sizes):
                with blaming(rows.locate):
                    numbers, _, kinds = parse_integers(cells := rows.column(at))
                    outside = (kinds >= NEGATIVE) | (numbers < 1) | (numbers > size)
                    refuse_any(outside, cells, f"{{}} is not a {_NAMES[at]} from 1 to {size}")
                ids.append(numbers.view(np.int64) - 1)
            order = np.arange(len(rows))
            if start[2].lower() != "general":  # only one triangle is stored
                order = np.append(order, mirrored := np.flatnonzero(ids[0] != ids[1]))
                ids = [np.append(ids[at], ids[1 - at][mirrored]) for at in (0, 1)]
            columns = [*map(pa.array, ids), rows.column(2).take(order) if 2 in ordering else None]
            block = [Bags.singles(ids[at]) for at in positions]
            bag, time = (None if at is None else columns[int(at)] for at in ordering)
            yield Records(block, replace(rows, lines=rows.lines[order]).locate, bag, time), ids[0]
        if found != promised:
            problem = f"it has {found:,} entries, and its head promises {promised:,}"
            raise FileFormatError(f"{path} is truncated or malformed: {problem}")
        check_empty_bags(path, sizes[0], found)

    def by_row() -> Iterator[Records]:
        sorter, before = Sorter(), 0
        for records, row in entries():
            sorter.add(records.block, row, row)
        for first in range(0, sizes[0], BLOCK_LOOKUPS):  # a row without entries is a sample too
            row = np.arange(first, min(first + BLOCK_LOOKUPS, sizes[0]))
            sorter.add([Bags.from_lengths(row * 0, row[:0])] * len(positions), row, row)
        for block in sorter.samples(0):
            yield Records(block, file.counting("row", before))
            before += block[0].samples

    records = (lambda: (records for records, _ in entries())) if options.ordered else by_row
    return Source(records, tuple(("row", "keys")[at] for at in positions), positions)
