"""Criteo's click logs: a label, 13 counts and 26 hexadecimal ids on each line.

Copies differ: some have a header, commas or a leading id, the test set has no label, and some
have lost their trailing tabs.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tierstore._base.errors import FileFormatError, UnknownNameError
from tierstore.traces._formats.delimited import Dialect, sniff
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._ids import NEGATIVE, blaming, parse_integers, refuse_any
from tierstore.traces._tables import find_columns, fold
from tierstore.traces._trace import Jagged

_COUNTS = 13
_NAMES = [f"C{number}" for number in range(1, 27)]
_HASH = re.compile(r"[0-9a-fA-F]{8}")
_WIDE = re.compile(rf"(?m)^([^\t,;|\n]*+[\t,;|]){{{_COUNTS}}}")


def fits(file: TraceFile) -> bool:
    """Tell whether a file is Criteo's, and nothing but its id columns is asked for."""
    try:
        return bool(_WIDE.search(file.head) and read(file, only_hashed=True))
    except (FileFormatError, UnknownNameError):
        return False


def read(file: TraceFile, *, only_hashed: bool = False) -> Source:
    """If `only_hashed`, refuse a copy whose ids do not look as Criteo published them."""
    path, dialect = file.path, sniff(file, among=[max("\t,;|", key=file.head.count)])
    head, names = dialect.records, _column_names(dialect)
    pairs = (pair for cells in head for pair in zip(names, cells, strict=False))
    ids, width = [cell for name, cell in pairs if cell and name in _NAMES], len(names)
    hashes, decimal = sum(bool(_HASH.fullmatch(cell)) for cell in ids), all(map(str.isdigit, ids))
    wide = 2 * sum(width - 8 <= len(cells) <= width + 1 for cells in head) >= len(head)
    hashed = wide and hashes > 0.9 * len(ids) and not decimal
    if not names or (only_hashed and not hashed):
        layout = "Criteo's layout of a label, 13 counts and 26 hexadecimal ids"
        raise file.fault(1, f"this is not {layout}; read other logs with --format delimited")
    others, first_id = [name for name in names if name not in _NAMES], names.index("C1")
    if wrong := [at for at in find_columns(path, file.columns, names) if names[at] in others]:
        raise UnknownNameError(f"column {wrong[0]} of {path} holds no ids; C1 is at {first_id}")
    # One short line among many whole ones is damage, not a habit of whatever wrote the file.
    often_short = sum(len(cells) < width for cells in head) > len(head) / 50
    stripped = dialect.delimiter == "\t" and all(cells[-1] for cells in head) and often_short
    base = 10 if decimal and hashes < len(ids) else 16  # some copies are renumbered

    def records(positions: Sequence[int]) -> Records:
        for rows in file.rows(dialect.first_line, dialect.delimiter, dialect.rewrite):
            # pandas numbers the columns of a frame that has no names.
            rows = rows.without_header(dialect.header or [str(at) for at in range(width)])
            least = np.full(len(rows), first_id if stripped else width)
            if rows.unterminated:  # then a short last line may as well be cut as stripped
                least[-1] = width
            rows.check_widths(least, width)
            last = width - 1 if hashed and rows.unterminated else None
            with blaming(rows.locate):
                block = [_ids(rows.column(at), names[at], base, at == last) for at in positions]
            yield block, rows.locate

    return Source(records, names, _NAMES, others)


def _column_names(dialect: Dialect) -> list[str]:
    """Return none for another layout. Columns that hold no ids go by their positions."""
    header, rows = [fold(name).upper() for name in dialect.header or ()], dialect.records
    if rows and "C1" not in header and _COUNTS <= (first := _find_first_id(rows)) <= _COUNTS + 2:
        header = [""] * first + _NAMES
    names = [name if name in _NAMES else str(at) for at, name in enumerate(header)]
    return names if rows and set(names) >= set(_NAMES) else []


def _find_first_id(rows: list[list[str]]) -> int:
    # Widths cannot tell a missing label from a stripped tab, but where the ids start can.
    starts = (enumerate(cells[_COUNTS : _COUNTS + 3], _COUNTS) for cells in rows)
    hashes = Counter(at for cells in starts for at, cell in cells if _HASH.fullmatch(cell))
    usual = [at for at in hashes if hashes[at] > len(rows) / 10]
    by_width = max(map(len, rows)) - len(_NAMES)
    if usual and all(cells[-1] for cells in rows):
        by_width = max(by_width, _COUNTS + 1)
    # C1 may be empty throughout, so the first hash only says where it is at the latest.
    return min([by_width, *usual])


def _ids(cells: pa.Array, name: str, base: int, ends_file: bool) -> Jagged:
    sizes = pc.binary_length(cells).to_numpy()
    numbers, _, kinds = parse_integers(cells, base)
    bad = (sizes > 0) & (kinds >= NEGATIVE)
    if ends_file:  # with no line break after it, a short hash was cut
        bad[-1] |= 0 < sizes[-1] < 8
    kind = "hexadecimal" if base == 16 else "decimal"
    refuse_any(bad, cells, f"{name} is {{}}, which is not a whole {kind} id")
    return Jagged.from_lengths(sizes > 0, numbers[sizes > 0])
