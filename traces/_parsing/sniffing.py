"""Working out a delimited file's dialect from its first lines: delimiter, title and header."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tierstore._base.errors import FileFormatError
from tierstore.traces._core.names import TYPE, fold, is_position
from tierstore.traces._parsing.text import BLANKS, read_head, split

SINGLE = "\x1e"
"""The delimiter of a file with one column: a character that text does not hold."""

COMMENT = re.compile(r"^(?:#+(?:[ \t].*|$)|% [^,;|\t\n]*$)", re.MULTILINE)
ONE_NAME = r"[^\s,;|]+"

# On a tie the first wins. Those that also part the ids within a cell come last.
_DELIMITERS = "\t", "\x01", "::", ";", ",", "|", BLANKS
VALUE = re.compile(r"[\[({]?[-+]?[.,]?\d[\d\s.,:;|/+\-TZeE]*[\])}]?|\[(['\"].*)?\]")
USUAL_NAME = re.compile(r"(.*[\s_.-])?(id|key|item|user|sku|product|name|token|query|url)s?", re.I)
DIGIT = re.compile(r"\d")

_Table = list[tuple[int, list[str]]]
"""Records, each with the number of its line."""


class Dialect(NamedTuple):
    delimiter: str
    header: list[str] | None
    records: list[list[str]]
    """The first few."""
    first_line: int
    """Where the records start, counted from 1."""
    commented: bool
    """Whether the file starts with a `COMMENT`, and so may have more."""
    doubtful: bool
    """Whether the first record could as well be a header."""


def sniff(path: Path, wanted: Sequence[str] = (), among: Sequence[str] = ()) -> Dialect:
    """Return the dialect of a file that should have the columns `wanted`."""
    head = read_head(path)
    delimiters = among or [*(d for d in _DELIMITERS if d in head), SINGLE]
    if hint := re.match(r'\s*"?sep=([^"\n])"?[ \t]*$', head, re.MULTILINE):  # Excel's
        delimiters, head = [hint[1], SINGLE], "\n" * hint[0].count("\n") + head[hint.end() :]
    commented = bool(COMMENT.match(head.lstrip("\n")))
    names = [name for name in wanted if not is_position(name)]
    tables = {d: t for d in delimiters if (t := _split(path, head, d, commented, names))}
    if not tables:
        raise FileFormatError(f"{path} is empty, or starts with a quote that is never closed")
    ranked = sorted(tables, key=lambda delimiter: -_fitness(delimiter, tables[delimiter]))

    # A header that has the names asked for settles everything.
    for delimiter in ranked if names else ():
        table, width = tables[delimiter], _usual_width(tables[delimiter])
        if found := list(_headers_with(names, table)):
            table = table[min(found, key=lambda index: len(table[index][1]) != width) :]
            headed: bool | None = True
            break
    else:
        delimiter = ranked[0]
        table = _below_title(tables[delimiter])
        headed = _is_header(table[0][1], [cells for _, cells in table[1:]])
        if table[0][0] == 0 or (headed is None and names):
            headed = True
    header = table[0][1] if headed else None
    if header:
        table = table[2:] if table[1:] and _is_decoration(table[1][1]) else table[1:]
    first_line = table[0][0] if table else head.count("\n") + 2
    records = [cells for _, cells in table]
    return Dialect(delimiter, header, records, first_line, commented, headed is None)


def _split(path: Path, head: str, delimiter: str, commented: bool, names: list[str]) -> _Table:
    """Return the records, and the comment above them, as line 0, if it can be their header."""
    rows = split(path, COMMENT.sub("", head) if commented else head, delimiter)
    table = list(zip(rows.lines.tolist(), rows.to_lists(), strict=True))
    # Any remark splits at spaces, so that is a header only if columns are asked for by name.
    possible = commented and table and (names or delimiter not in (BLANKS, SINGLE))
    if possible and not _is_header(table[0][1], [cells for _, cells in table[1:]]):
        above = COMMENT.findall("\n".join(head.split("\n")[: table[0][0]]))
        last = max(above[::-1], key=lambda c: (all(fold(n) in fold(c) for n in names), c != "#"))
        for cells in split(path, f"{last[2:]}\n{last}", delimiter).to_lists():
            if len(cells) == _usual_width(table) and not any(map(VALUE.fullmatch, cells)):
                return [(0, cells), *table]
    return table


def _headers_with(names: Sequence[str], table: _Table) -> Iterator[int]:
    """Yield the lines that have all of `names`, unless they are records with those as values."""
    above: set[tuple[int, int]] = set()
    for index, (_, cells) in enumerate(table):
        values = {(len(cells), at) for at, cell in enumerate(cells) if VALUE.fullmatch(cell)}
        # Folded, "-1" would match the number 1.
        words = {fold(cell) for cell in cells if not VALUE.fullmatch(cell)}
        if not values & above and all(name in cells or fold(name) in words for name in names):
            yield index
        above |= values


def _is_decoration(cells: Sequence[str]) -> bool:
    """Tell whether the line below a header is a rule, or a row of units such as ``$``."""
    return all(re.fullmatch(r"[-=+:_$%€£ ]*", cell) for cell in cells)


def _usual_width(table: _Table) -> int:
    counts = Counter(len(cells) for _, cells in table)
    return max(counts, key=lambda width: (counts[width], width))


def _fitness(delimiter: str, table: _Table) -> float:
    """Return the share of lines that `delimiter` cuts into the same number of cells."""
    if delimiter == SINGLE:
        return 0.45
    width = _usual_width(table)
    if width == 1:
        return 0
    share = sum(len(cells) == width for _, cells in table) / len(table)
    if delimiter in ("|", BLANKS) and share < 0.9:
        return 0.4 * share  # more likely one column of lists
    # Spaces are in dates and names too, so any real delimiter that fits goes first.
    return 0.48 * share if delimiter == BLANKS else share


def _below_title(table: _Table) -> _Table:
    """Drop lines of prose at the top: narrower than the records, or padded by a spreadsheet."""
    width = _usual_width(table)
    for index, (number, cells) in enumerate(table[:-1]):
        filled = [cell for cell in cells if cell]
        prose = not VALUE.fullmatch(filled[0]) and (" " in filled[0] or not DIGIT.search(filled[0]))
        # A title padded with delimiters, or a row of group names. A header may lack a name or two.
        gaps = not all(cells) and not any(map(VALUE.fullmatch, filled))
        padded = gaps and _header_follows(table[index + 1 :])
        set_apart = filled == cells[:1] and table[index + 1][0] > number + 1
        # "#version 2" is a remark above numbers. "#user item" is a header, and "#N/A 2" a record.
        worded = re.match(r"#[A-Z]?[a-z]", cells[0]) and VALUE.fullmatch(table[-1][1][0])
        remark = worded and any(map(VALUE.fullmatch, cells))
        comment = filled[0].startswith("#") and (len(cells) != width or remark)
        alone = width == 1 and " " in filled[0] and _header_follows(table[index + 1 :])
        title = len(cells) < width or padded or alone or (set_apart and " " in cells[0])
        if not (comment or (prose and title)):
            return table[index:]
    return table[-1:]


def _header_follows(table: _Table) -> bool:
    """Tell whether the next full line is a header."""
    rows = [cells for _, cells in table]
    full = next((index for index, cells in enumerate(rows[:10]) if all(cells[1:-1])), None)
    return full is not None and bool(_is_header(rows[full], rows[full + 1 :]))


def _is_header(first: list[str], rest: list[list[str]]) -> bool | None:
    """Tell whether `first` names the columns of `rest`; None if nothing shows either way."""
    if first[1:] and first == [*first[:1], *map(str, range(len(first) - 1))] and not first[0]:
        return True  # pandas' numbered columns, beside its index
    if all(map(TYPE.search, first)):
        return True
    if any(map(VALUE.fullmatch, first)):
        return False
    # The header comes again in joined files.
    rest = [row for row in rest if not (_is_decoration(row) or (row == first and first[1:]))]
    columns = [
        (name, [cells[index] for cells in rest if index < len(cells) and cells[index]])
        for index, name in enumerate(first)
        if name
    ]
    if any(name in values for name, values in columns if not USUAL_NAME.fullmatch(name)):
        return False
    for name, values in columns:
        numeric = mostly(VALUE.fullmatch, values)
        coded = mostly(DIGIT.search, values) and not DIGIT.search(name)
        same_length = {len(value) for value in values} == {len(name)}  # hexadecimal, say
        if numeric or (coded and not same_length) or USUAL_NAME.fullmatch(name):
            return True
    return False if all(DIGIT.search(name) for name, _ in columns) else None


def mostly(test: Callable[[str], object], values: Sequence[str], share: float = 0.9) -> bool:
    return sum(bool(test(value)) for value in values) > share * len(values)
