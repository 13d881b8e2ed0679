"""A bag on each line, with any delimiter. In ``sequences`` its owner, such as a user, is first."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tierstore.traces._core.blocks import Bags
from tierstore.traces._core.ids import blaming, by_sample
from tierstore.traces._core.names import find_columns
from tierstore.traces._parsing.cells import CellReader, matches
from tierstore.traces._parsing.sniffing import COMMENT, SINGLE
from tierstore.traces._parsing.source import Records, Selection, Source
from tierstore.traces._parsing.text import BLANKS, Rows, read_head, read_rows, split

_FIRST_DELIMITER = re.compile(
    r'^ *(?:"[^"\n]*"|[^\s"\[({,;|:\x01]+)(?: *(::|[\t,;|:\x01])| +\S)', re.MULTILINE
)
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
    # After the owner there may be one cell, with a delimiter of its own.
    spaced = owners and first.cells.lengths.max(initial=0) <= 2

    def records() -> Iterator[Records]:
        reader = CellReader(holds_lists=True)
        for rows in read_rows(path, delimiter, first.lines[0] if len(first) else 1, COMMENT):
            cells = rows.without_first(owners)
            text = pc.replace_substring(cells.ids, " ", "|") if spaced else cells.ids
            with blaming(rows.locate), by_sample(cells):
                ids = reader.text(text)
            yield Records([Bags(ids.offsets[cells.offsets], ids.ids)], rows.locate)

    return Source(("keys",), records, (0,))


def _examine(path: Path, lines: int, owners: bool = True) -> tuple[str, Rows]:
    """Return the delimiter that follows the first field, and the first records."""
    head = COMMENT.sub("", read_head(path, lines))
    counts = Counter(found or BLANKS for found in _FIRST_DELIMITER.findall(head))
    delimiter = max(counts, key=counts.__getitem__, default=SINGLE)
    if delimiter == BLANKS and not owners:  # the space may be inside an id, as in "whole milk"
        delimiter = next((d for d in "\t,;|" if 2 * head.count(d) > counts[BLANKS]), BLANKS)
    rows = split(path, head, delimiter)
    # Where first fields have digits, the lines above that have none there are a title or a header.
    numbered = matches(rows.column(0), r"\d")
    if 2 * numbered.sum() > len(rows) and numbered[numbered.argmax() :].all():
        rows = rows.select(numbered)
    return delimiter, rows
