"""Matrix Market's coordinate format. Each row is a sample, and its entries' columns are the ids."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tierstore._base.errors import FileFormatError
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._ids import NEGATIVE, blaming, parse_integers, refuse_any
from tierstore.traces._ordering import Sorter
from tierstore.traces._trace import BLOCK_LOOKUPS, Jagged, check_empty_bags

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
    if not (start := _START.match(next(file.text())[1])):
        problem = "only 'matrix coordinate' is read, with a line of rows, columns and entries"
        raise file.fault(1, f"{problem}; save the matrix as a sparse one")
    width = {"pattern": 2, "complex": 4}.get(start[1].lower(), 3)
    *sizes, promised = map(int, start.groups()[2:])
    check_empty_bags(file.path, sizes[0], promised)

    def entries(positions: Sequence[int]) -> Records:
        found = 0
        for rows in file.rows(start[0].count("\n") + 2):
            rows.check_widths(width, width)
            found, ids = found + len(rows), []
            for at, size in enumerate(sizes):
                with blaming(rows.locate):
                    numbers, _, kinds = parse_integers(cells := rows.column(at))
                    outside = (kinds >= NEGATIVE) | (numbers < 1) | (numbers > size)
                    refuse_any(outside, cells, f"{{}} is not a {_NAMES[at]} from 1 to {size}")
                ids.append(numbers.view(np.int64) - 1)
            if start[2].lower() != "general":  # only one triangle is stored
                rows = rows.take(np.append(np.arange(len(rows)), np.flatnonzero(ids[0] != ids[1])))
                ids = [np.append(ids[at], ids[1 - at][ids[0] != ids[1]]) for at in (0, 1)]
            yield [pa.array(ids[at]) if at < 2 else rows.column(2) for at in positions], rows.locate
        if found != promised:
            problem = f"it has {found:,} entries, and its head promises {promised:,}"
            raise FileFormatError(f"{file.path} is truncated or malformed: {problem}")

    def by_row(positions: Sequence[int]) -> Records:
        sorter, before = Sorter(), 0
        for columns, _ in entries([0, *positions]):
            row, *ids = map(np.asarray, columns)
            sorter.add(list(map(Jagged.singles, ids)), row, row)
        for first in range(0, sizes[0], BLOCK_LOOKUPS):  # a row without entries is a sample too
            row = np.arange(first, min(first + BLOCK_LOOKUPS, sizes[0]))
            sorter.add([Jagged.from_lengths(row * 0, row[:0])] * len(positions), row, row)
        for block in sorter.samples(0):
            yield block, file.counting("row", before)
            before += block[0].samples

    records, names = (entries, _NAMES[:width]) if file.ordering else (by_row, _NAMES[:2])
    return Source(records, names, ["column"], ["row", "value"])
