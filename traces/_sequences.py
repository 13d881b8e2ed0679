"""A bag on each line, with any delimiter. In ``sequences`` its owner, such as a user, is first."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tierstore.traces._core.blocks import Bags
from tierstore.traces._core.ids import blaming, by_sample
from tierstore.traces._core.names import find_columns, listing
from tierstore.traces._parsing.cells import CellReader
from tierstore.traces._parsing.sniffing import COMMENT, DIGIT, SINGLE, USUAL_NAME, VALUE, mostly
from tierstore.traces._parsing.source import Records, Selection, Source
from tierstore.traces._parsing.text import BLANKS, Rows, read_head, read_rows, split, without_totals

_FIRST_DELIMITER = re.compile(
    r'^ *(?:"[^"\n]*"|[^\s"\[({,;|:^\x01]+)(?: *(::|->|[\t,;|:^\x01])| +\S)', re.MULTILINE
)
_NUMBERED = re.compile(r"[-\[]?\b[^\W\d]*+\d\w*\]?")
_LEAST_LINES = 10
"""In fewer lines, first fields that never repeat are no sign of anything."""


def is_likely(path: Path) -> bool:
    """Tell whether the lines are ragged, and their first field never repeats."""
    for lines in 200, 20_000:
        _, rows = _examine(path, lines)
        if len(rows) < _LEAST_LINES or len(rows.column(0).unique()) < len(rows):
            return False
        if np.bincount(rows.cells.lengths).max() > 0.9 * len(rows):
            return False
    return True


def read(owners: bool, path: Path, selection: Selection) -> Source:
    find_columns(path, selection.columns, ["keys"])
    delimiter, first = _examine(path, 200, owners)
    table, warnings = first.to_lists(), []
    if titles := _count_titles(table, owners):
        skipped = listing([" ".join(cells) for cells in table[:titles]], 3)
        warnings.append(f"In {path.name}, {skipped} is skipped as a title or a header.")
    header = table[titles - 1] if titles and table[0][0] != "0" else ()  # 0,1,2 is a bag, too
    # After the owner there may be one cell, with a delimiter of its own.
    lists = "".join(cells[-1] for cells in table[titles:] if cells[1:])
    nested = owners and all(len(cells) <= 2 for cells in table[titles:])
    inner = next((mark for mark in "|;," if mark in lists), " ") if nested else None

    def records() -> Iterator[Records]:
        reader = CellReader(holds_lists=True)
        stretches = read_rows(path, delimiter, first.lines[titles] if titles else 1, COMMENT)
        for rows in without_totals(stretches, warnings):
            rows = rows.without_header(header)
            cells = rows.without_first(owners)
            text = pc.replace_substring(cells.ids, inner, "|") if inner else cells.ids
            with blaming(rows.locate), by_sample(cells):
                ids = reader.text(text)
            yield Records([Bags(ids.offsets[cells.offsets], ids.ids)], rows.locate)

    return Source(("keys",), records, (0,), warnings)


def _examine(path: Path, lines: int, owners: bool = True) -> tuple[str, Rows]:
    """Return the delimiter that follows the first field, and the first records."""
    head = COMMENT.sub("", read_head(path, lines))
    # A colon is no delimiter in a time, or after a usual prefix such as "item:" or "http:".
    plain = re.sub(r"(?<=\dT\d\d)(:\d+)+", "", head)
    for prefix, count in Counter(re.findall(r"\b[A-Za-z_]+:(?=[^\s:])", head)).most_common(4):
        plain = plain.replace(prefix, "_") if 2 * count > head.count("\n") + 2 else plain
    counts = Counter(found or BLANKS for found in _FIRST_DELIMITER.findall(plain))
    delimiter = max(counts, key=counts.__getitem__, default=SINGLE)
    # The space may be inside a name, such as "User 1" or "whole milk".
    others = ["\t", "\x01", "::", ",", ";", "|", *[":"] * owners] if delimiter == BLANKS else []
    other = next((mark for mark in others if 2 * plain.count(mark) > counts[BLANKS]), None)
    doubtful = owners and other in (",", ";", "|", ":")
    if other and not (doubtful and _space_ends_owner(split(path, head, other).to_lists())):
        delimiter = other
    return delimiter, split(path, head, delimiter)


def _space_ends_owner(table: list[list[str]]) -> bool:
    """Tell ``u1 5,6`` from ``User 1,6`` and from ``Ann Lee,6``."""
    starts, rests = ([cells[0].partition(" ")[at] for cells in table] for at in (0, 2))
    if len(set(starts)) < 0.7 * len(set(rests)) and not mostly(DIGIT.search, starts):
        return False
    ids = {_NUMBERED.sub("0", cell) for cells in table for cell in cells[1:]}
    return mostly(lambda rest: _NUMBERED.sub("0", rest.strip()) in ids, rests, 0.25)


def _count_titles(table: list[list[str]], owners: bool) -> int:
    """Count the first lines that have usual names of columns, or words above ids that are not."""
    if table and (numbers := table[0][owners:])[1:] and numbers == [*map(str, range(len(numbers)))]:
        padded = len(set(map(len, table))) == 1 and not all(cells[-1] for cells in table)
        if padded or not table[0][0]:
            return 1  # pandas' numbered columns
    below = [cell for cells in table[len(table) // 2 :] for cell in cells[owners:] if cell]
    for count, (first, *rest) in enumerate(table):
        names = [cell.rstrip("_ 0123456789") for cell in (first, *rest) if cell]
        worded = mostly(VALUE.fullmatch, below) and (rest or DIGIT.search(table[-1][0]))
        is_record = DIGIT.search(first) or mostly(VALUE.fullmatch, [c for c in rest if c])
        if first.startswith("#") and "#" not in "".join([*below, table[-1][0]]):
            continue
        if is_record or not (worded or mostly(USUAL_NAME.fullmatch, names, 0.49)):
            return count
    return 0
