"""Delimited text: CSV, TSV, ``::`` and their kin, with one id or a list of them in each cell.

The delimiter, any title and the header are worked out from the head of the file.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tierstore._base.errors import FileFormatError, UnknownNameError
from tierstore.traces import _ids
from tierstore.traces._formats.source import BLANKS, SINGLE, Records, Source, TraceFile
from tierstore.traces._ids import MISSING, NO_LISTS, choices, has_bare_lists, mostly
from tierstore.traces._tables import TYPE, find_columns, fold, is_position, listing

# On a tie the first wins. Those that also part the ids within a cell come last.
_DELIMITERS = "\t", "\x01", "::", ";", ",", "|", BLANKS
VALUE = re.compile(r"[\[({]?[-+]?[.,]?\d[\d\s.,:;|/+\-TZeE]*[\])}]?|\[(['\"].*)?\]")
USUAL_NAME = re.compile(
    r"(?i)(.*[\s_.-]|user|item|(?-i:.*[a-z](?=[A-Z])))?"
    r"(id|key|item|user|sku|product|name|token|query|url|code|hash|word|tag|asin|isbn|uuid)s?"
)
DIGIT = re.compile(r"\d")
_COMMENT = re.compile(r"^(?:#+(?:[ \t].*|$)|% [^,;|\t\n]*$)", re.MULTILINE)
_HASH = re.compile("[0-9a-fA-F]{6,}")
_RECBOLE_SEPARATORS = {"token": NO_LISTS, "tokenseq": " "}

_Table = list[tuple[int, list[str]]]
"""Records, each with the number of its line."""


class Dialect(NamedTuple):
    delimiter: str
    header: list[str] | None
    records: list[list[str]]
    """The first few."""
    first_line: int
    """Where the records start, counted from 1."""
    rewrite: Callable[[str], str]
    """Removes comments, if the file starts with one."""
    doubtful: bool
    """Whether the first record could as well be a header."""


def read(file: TraceFile) -> Source:
    delimiter, header, first, first_line, rewrite, doubtful = sniff(file)
    width = len(header) if header else max(len(first[0]), _usual(first))
    named = [name for name in file.wanted if not is_position(name)]

    # Without a header that says otherwise, each line may be a bag, or an owner and its bag.
    titled = header and (named or not re.search(r"[\s,;|]", header[0]))
    uncut = width == 1 and not titled and file.list_separator is None
    chosen = file.columns or (header and (file.wanted or sum(map(bool, header)) == 1))
    ragged = len(first) > 1 and not mostly(_usual(first).__eq__, list(map(len, first)))
    if (ragged and width > 1 and not chosen) or (uncut and _have_fields(first, file.format)):
        raise lines_in_doubt(file)
    lone = width == 1 and not header and not file.columns  # it takes the only table declared
    if doubtful:  # but a name that is not there is the likelier mistake
        find_columns(file.path, [] if lone else list(dict.fromkeys(named)), first[0])
        raise header_in_doubt(file, first_line, first[0])
    if named and not (header or lone):
        cure = f"choose among its {width} columns by position, from 0"
        raise UnknownNameError(f"{file.path} has no header with a column {named[0]!r}; {cure}")
    if header and first and all(len(cells) == width + 1 and cells[-1] for cells in first):
        problem = "the header is one field short; choose columns by position, from 0"
        raise file.fault(first_line - 1, problem)
    least = max((at + 1 for at, name in enumerate(header or ()) if name), default=width)
    # Joined files repeat their header, but a line of numbers that comes again is a record.
    repeated = header if header and not all(map(VALUE.fullmatch, header)) else ()

    def records(positions: Sequence[int]) -> Records:
        for rows in file.rows(first_line, delimiter, rewrite):
            rows = rows.without_header(repeated)
            rows.check_widths(least, width)
            columns = list(map(rows.column, positions))
            if uncut and not file.format and has_bare_lists(columns[0]):
                raise lines_in_doubt(file)
            yield columns, rows.locate

    cells = header or [""] * width
    numbers = [number if number not in cells else "index" for number in _numbers(width)]
    names = [TYPE.sub("", cell) or numbers[at] for at, cell in enumerate(cells)]
    # A column without a name is pandas' index, R's row names, or a stray delimiter.
    nameless = [names[at] for at, cell in enumerate(header or ()) if not cell]
    marks = (_RECBOLE_SEPARATORS.get(fold(cell.partition(":")[2])) for cell in cells)
    return Source(records, names, names if lone else (), nameless, dict(enumerate(marks)))


def uncommented(text: str) -> str:
    return _COMMENT.sub("", text) if "#" in text or "%" in text else text


def _have_fields(rows: list[list[str]], format: str | None) -> bool:
    """Tell whether lines could be cut further. If the format was named, numbers are one list."""
    whole = r"\[.*\]|\{.*\}|\([^()]*\)" + (r"|[\d\s,;|]+" if format else "")
    bare = [line for line, *_ in rows if not re.fullmatch(whole, line)]
    spaced = sum(bool(re.search(r"[\s,\x01]|::|->", line)) for line in bare)
    owned = Counter(line.partition(":")[0] for line in bare if ":" in line)
    return (
        spaced > len(rows) / 10
        or any(" " in line and re.search(r"[,;]\S", line) for line in bare)
        or (len(owned) == len(rows) and len({line.count(":") for line in bare}) > 1)
    )


def lines_in_doubt(file: TraceFile) -> FileFormatError:
    readings = {"--format bags": "every field is an id"}
    if mark := find_mark_among_words(file.head):
        readings = {
            f"--format bags --list-separator '{mark}'": "ids may have spaces in them",
            "--format bags --list-separator ' '": "spaces part the ids",
        }
    readings["--format sequences"] = "the first field is an owner, such as a user"
    readings[f"--format delimited --list-separator {NO_LISTS}"] = "each line is one id"
    return FileFormatError(f"the lines of {file.path} split in several ways; {choices(readings)}")


def find_mark_among_words(head: str) -> str | None:
    """Return the commonest delimiter below the first line, if spaces part words there too."""
    mark = max(",;|", key=(head := uncommented(head).partition("\n")[2]).count)
    return mark if mark in head and re.search(r"[^\W\d] [^\W\d]", head) else None


def header_in_doubt(file: TraceFile, line: int, cells: list[str]) -> FileFormatError:
    readings = {"--header": "it names the columns", "--no-header": "it is a record"}
    return file.fault(line, f"{listing(cells, 4)} could be a header or data; {choices(readings)}")


def sniff(file: TraceFile, among: Sequence[str] = ()) -> Dialect:
    """Return the dialect of a file, whose delimiter may be known to be `among` a few."""
    head = file.head
    possible = (d for d in _DELIMITERS if d != file.list_separator or '"' in head)
    delimiters = among or [*(d for d in possible if d in head), SINGLE]
    if hint := re.match(r'\s*"?sep=([^"\n])"?[ \t]*$', head, re.MULTILINE):  # Excel's
        delimiters, head = [hint[1], SINGLE], "\n" * hint[0].count("\n") + head[hint.end() :]
    rewrite = uncommented if _COMMENT.match(head.lstrip("\n")) else str
    names = [] if file.header is False else [n for n in file.wanted if not is_position(n)]
    tables = {d: t for d in delimiters if (t := _split(file, head, d, rewrite, names))}
    if not tables:
        raise FileFormatError(f"{file.path} is empty")
    # One column wins over a delimiter that cuts fewer than this share of the lines alike.
    single = 0.9 if file.list_separator and not (file.columns or file.ordering) else 0.45
    ranked = sorted(tables, key=lambda d: -(single if d == SINGLE else _fitness(d, tables[d])))

    # A header that has the names asked for settles everything.
    headed: bool | None = True
    for delimiter in ranked if names else ():
        table = tables[delimiter]
        if found := list(_headers_with(names, table)):
            width = _usual(_cells(table))
            table = table[min(found, key=lambda index: len(table[index][1]) != width) :]
            break
    else:
        delimiter = ranked[0]
        table = _below_title(tables[delimiter], file.header)
        if table[0][0]:  # else the header is in a comment
            headed = _is_header(_cells(table), strict=True) if file.header is None else file.header
        if names and headed is not False and _ids.UNDECODED in "".join(table[0][1]):
            raise file.fault(table[0][0] or 1, f"the header {_ids.NOT_UTF8}")
    header = table[0][1] if headed else None
    if header:
        table = table[2:] if table[1:] and _is_decoration(table[1][1]) else table[1:]
    first_line = table[0][0] if table else head.count("\n") + 2
    return Dialect(delimiter, header, _cells(table), first_line, rewrite, headed is None)


def _split(
    file: TraceFile, head: str, delimiter: str, rewrite: Callable[[str], str], names: list[str]
) -> _Table:
    """Return the records, and the comment above them, as line 0, if it can be their header."""
    table = list(zip(*file.split(rewrite(head), delimiter), strict=True))
    if not table or file.header is False:
        return table
    if _has_row_names(table, lines := head.split("\n")):
        table[0][1].insert(0, "")
    # Any remark splits at spaces, so that is a header only if one is asked for.
    possible = names or file.header or delimiter not in (BLANKS, SINGLE)
    known = _is_header(_cells(table)) if possible and rewrite is not str else True
    if known is False or (known is None and not file.header):
        above = _COMMENT.findall("\n".join(lines[: table[0][0]]))
        last = max(above[::-1], key=lambda c: (all(fold(n) in fold(c) for n in names), c != "#"))
        for cells in file.split(f"{last[2:]}\n{last}", delimiter)[1]:
            if len(cells) == _usual(_cells(table)) and not any(map(VALUE.fullmatch, cells)):
                return [(0, cells), *table]
    return table


def _has_row_names(table: _Table, lines: list[str]) -> bool:
    """Tell whether R wrote this: records start with a name or number that the header omits."""
    header, *records = _cells(table)
    if {len(cells) for cells in records} != {len(header) + 1} or not any(r[-1] for r in records):
        return False
    firsts = [cells[0] for cells in records]
    quoted = all(lines[number - 1].startswith('"') for number, _ in table)
    counted = min(len(header), len(firsts)) > 1 and firsts == _numbers(len(table))[1:]
    distinct = len(set(firsts)) == len(firsts) and not any(map(VALUE.fullmatch, header))
    return distinct and (counted or (quoted and not _is_header(records)))


def _headers_with(names: Sequence[str], table: _Table) -> Iterator[int]:
    """Yield the lines that have all of `names`, unless they are records with those as values."""
    above: set[tuple[int, int]] = set()
    for index, (_, cells) in enumerate(table):
        values = {(len(cells), at) for at, cell in enumerate(cells) if VALUE.fullmatch(cell)}
        if not values & above:
            # Folded, "-1" would match the number 1.
            words = {fold(cell) for cell in cells if not VALUE.fullmatch(cell)}
            if all(name in cells or fold(name) in words for name in names):
                yield index
        above |= values


def _fitness(delimiter: str, table: _Table) -> float:
    """Return the share of lines that `delimiter` cuts into the same number of cells."""
    if (width := _usual(_cells(table))) == 1:
        return 0
    share = sum(len(cells) == width for _, cells in table) / len(table)
    if delimiter in ("|", BLANKS) and share < 0.9:
        return 0.4 * share  # more likely one column of lists
    # Spaces are in dates and names too, so any real delimiter that fits goes first.
    return 0.48 * share if delimiter == BLANKS else share


def _below_title(table: _Table, header: bool | None) -> _Table:
    """Drop lines of prose at the top: narrower than the records, or padded by a spreadsheet."""
    rows = _cells(table)
    width = _usual(rows)
    for index, (number, cells) in enumerate(table[:-1]):
        filled = [cell for cell in cells if cell]
        prose = not VALUE.fullmatch(filled[0]) and (" " in filled[0] or not DIGIT.search(filled[0]))
        # A title padded with delimiters, or a row of group names. A header may lack a name or two.
        gaps = not all(cells) and not any(map(VALUE.fullmatch, filled))
        full = next((at for at in range(index + 1, len(rows)) if all(rows[at][1:-1])), -1)
        above_header = (gaps or (width == 1 and " " in filled[0])) and header is not False
        above_header = above_header and 0 < full <= index + 10 and bool(_is_header(rows[full:]))
        set_apart = filled == cells[:1] and " " in cells[0] and table[index + 1][0] > number + 1
        # "#version 2" is a remark above numbers. "#user item" is a header, and "#N/A 2" a record.
        worded = re.match(r"#[A-Z]?[a-z]", cells[0]) and VALUE.fullmatch(rows[-1][0])
        remark = worded and any(map(VALUE.fullmatch, cells))
        comment = filled[0].startswith("#") and (len(cells) != width or remark)
        if not (comment or (prose and (len(cells) < width or above_header or set_apart))):
            return table[index:]
    return table[-1:]


def _is_header(rows: list[list[str]], *, strict: bool = False) -> bool | None:
    """Tell whether the first of `rows` names their columns; None if it could be either.

    If `strict`, one odd word above codes shows nothing: it may be ``guest`` above ``u1``.
    """
    first = rows[0]
    if all(map(TYPE.search, first)) or (first[1:] and first == ["", *_numbers(len(first) - 1)]):
        return True  # RecBole's types, or pandas' numbered columns beside its index
    # The header comes again in joined files.
    rest = [row for row in rows[1:] if not (_is_decoration(row) or (row == first and first[1:]))]
    below = {cell for row in rest for cell in row} - MISSING
    if first == _numbers(len(first)):  # pandas' names, but a lone 0 that recurs or counts up is not
        return False if not first[1:] and ("0" in below or rest[:1] in ([], [["1"]])) else None
    is_record = is_header = may_be_record = False
    hints = 0.0
    for at, name in enumerate(first):
        values = [row[at] for row in rest if at < len(row) and row[at] not in (*MISSING, name)]
        if name in below and not USUAL_NAME.fullmatch(name):
            is_record = True
            is_header |= any(map(USUAL_NAME.fullmatch, first)) and not DIGIT.search("".join(first))
        elif VALUE.fullmatch(name):
            is_record = True
            is_header |= len(values) > 2 and not any(map(VALUE.fullmatch, values))
        elif name in MISSING:
            hints += not (at or name) and mostly(str.isdigit, values)  # above an index
        elif _HASH.fullmatch(name) and {len(value) for value in values} == {len(name)}:
            may_be_record = True
        elif mostly(VALUE.fullmatch, values):
            is_header |= all(map(VALUE.fullmatch, values))
            hints += 1
        elif DIGIT.search(name):
            may_be_record |= any(_are_alike(name, value) for value in values) or not values
        elif USUAL_NAME.fullmatch(name):
            hints += mostly(DIGIT.search, values, 0.5)
        else:
            hints += mostly(DIGIT.search, values) / (1 + strict)
    if is_record:
        return None if is_header else False
    if hints >= 1 or (first[1:] and all(map(USUAL_NAME.fullmatch, filter(None, first)))):
        return True
    numbered = re.match(r"(\D+)(0,(\1)1|1,(\1)2)\b", ",".join(first))  # such as col1,col2
    return False if may_be_record and not (numbered or hints) else None


def _are_alike(code: str, other: str) -> bool:
    """Tell whether two codes, such as ``u7`` and ``u12``, or two hashes, are of one kind."""
    letters = ("".join(filter(str.isalpha, text)) for text in (code, other))
    return 5 < len(code) == len(other) or len(set(letters)) == 1


def _is_decoration(cells: Sequence[str]) -> bool:
    """Tell whether the line below a header is a rule, or a row of units such as ``$``."""
    return all(re.fullmatch(r"[-=+:_$%€£ ]*", cell) for cell in cells)


def _cells(table: _Table) -> list[list[str]]:
    return [cells for _, cells in table]


def _usual(rows: list[list[str]]) -> int:
    """Return the commonest width."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]
