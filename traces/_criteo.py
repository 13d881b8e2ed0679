"""Criteo's click logs: a label, 13 counts and 26 hexadecimal ids on each line.

Copies differ: some have a header, commas or a leading id, the test set has no label, and some
have lost their trailing tabs.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tierstore._base.errors import FileFormatError, UnknownNameError
from tierstore.traces._core.blocks import Bags
from tierstore.traces._core.ids import NEGATIVE, blaming, parse_integers, refuse_any, show
from tierstore.traces._core.names import find_columns, fold
from tierstore.traces._parsing.sniffing import COMMENT, Dialect, sniff
from tierstore.traces._parsing.source import Records, Selection, Source
from tierstore.traces._parsing.text import Rows, read_head, read_rows

_COUNTS = 13
_NAMES = [f"C{number}" for number in range(1, 27)]
_HASH = re.compile(r"[0-9a-fA-F]{8}")


class _Copy(NamedTuple):
    dialect: Dialect
    names: list[str]
    """Of every column. Those that hold no ids go by their positions."""
    stripped: bool
    """Whether lines end at their last id, rather than keep their empty fields."""
    hashed: bool
    """Whether ids look as Criteo published them."""
    base: int
    """10 for a copy whose ids have been renumbered."""

    def find(self, path: Path, selection: Selection) -> tuple[int, ...]:
        positions = find_columns(path, selection.columns or _NAMES, self.names)
        if others := [at for at in positions if self.names[at] not in _NAMES]:
            first = self.names.index("C1")
            raise UnknownNameError(f"column {others[0]} of {path} holds no ids; C1 is at {first}")
        return positions


def recognises(path: Path, selection: Selection) -> bool:
    """Tell whether a file is Criteo's, and nothing but its id columns is asked for."""
    try:
        return bool((copy := _examine(path)) and copy.hashed and copy.find(path, selection))
    except UnknownNameError:
        return False


def read(path: Path, selection: Selection) -> Source:
    if not (copy := _examine(path)):
        raise FileFormatError(
            f"{path}, line 1: this is not Criteo's layout of a label, 13 counts and 26 "
            "hexadecimal ids; read other logs with --format delimited and --columns"
        )
    positions, dialect, width = copy.find(path, selection), copy.dialect, len(copy.names)

    def records() -> Iterator[Records]:
        skipped = COMMENT if dialect.commented else None
        for rows in read_rows(path, dialect.delimiter, dialect.first_line, skipped):
            least = np.full(len(rows), copy.names.index("C1") if copy.stripped else width)
            if rows.unterminated:  # then a short last line may as well be cut as stripped
                least[-1] = width
            rows.check_widths(least, width)
            with blaming(rows.locate):
                block = [_ids(rows, position, copy) for position in positions]
            yield Records(block, rows.locate)

    return Source(tuple(copy.names[at] for at in positions), records, positions)


def _examine(path: Path) -> _Copy | None:
    dialect = sniff(path, among=[max("\t,;|", key=read_head(path).count)])
    header, rows = [fold(name).upper() for name in dialect.header or ()], dialect.records
    if not rows:
        return None
    if not set(header) >= set(_NAMES):
        if "C1" in header or not _COUNTS <= (first_id := _find_first_id(rows)) <= _COUNTS + 2:
            return None
        header = [""] * first_id + _NAMES
    names = [name if name in _NAMES else str(at) for at, name in enumerate(header)]
    pairs = (pair for cells in rows for pair in zip(names, cells, strict=False))
    ids, width = [cell for name, cell in pairs if cell and name[0] == "C"], len(names)
    hashes, decimal = sum(bool(_HASH.fullmatch(cell)) for cell in ids), all(map(str.isdigit, ids))
    fits = 2 * sum(width - 8 <= len(cells) <= width + 1 for cells in rows) >= len(rows)
    hashed = fits and hashes > 0.9 * len(ids) and not decimal
    # One short line among many whole ones is damage, not a habit of whatever wrote the file.
    often_short = sum(len(cells) < width for cells in rows) > len(rows) / 50
    stripped = dialect.delimiter == "\t" and all(cells[-1] for cells in rows) and often_short
    base = 10 if decimal and hashes < len(ids) else 16
    return _Copy(dialect, names, stripped, hashed, base)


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


def _ids(rows: Rows, position: int, copy: _Copy) -> Bags:
    cells = rows.column(position)
    sizes = pc.binary_length(cells).to_numpy()
    numbers, _, kinds = parse_integers(cells, copy.base)
    bad = (sizes > 0) & (kinds >= NEGATIVE)
    if rows.unterminated and copy.hashed:
        bad[-1] |= 0 < sizes[-1] < 8 and position == len(copy.names) - 1
    name, kind = copy.names[position], "hexadecimal" if copy.base == 16 else "decimal"
    refuse_any(bad, lambda at: f"{name} is {show(cells, at)}, which is not a whole {kind} id")
    return Bags.from_lengths(sizes > 0, numbers[sizes > 0])
