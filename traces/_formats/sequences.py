"""A bag on each line, with any delimiter. In ``sequences`` its owner, such as a user, is first."""

import re
from collections import Counter

from tierstore.traces._formats import delimited
from tierstore.traces._formats.delimited import DIGIT, USUAL_NAME, VALUE, uncommented
from tierstore.traces._formats.source import BLANKS, SINGLE, Records, Source, TraceFile
from tierstore.traces._ids import NO_LISTS, CellReader, blaming, by_sample, mostly
from tierstore.traces._trace import Jagged

_FIRST_DELIMITER = re.compile(
    r'^ *(?:"[^"\n]*"|[^\s"\[({,;|:^\x01]+)(?: *(::|->|[\t,;|:^\x01])| +\S)', re.MULTILINE
)
_NUMBERED = re.compile(r"[-\[]?\b[^\W\d]*+\d\w*\]?")
_PAIR = re.compile(r"(?m)^ *[(\[](?:\(.*?\)|[^\[\]()\n]+?), *[(\[]([^(\[\n]*)[)\]] *[)\]],? *$")
_OWNED_LIST = re.compile(r"(?m)^ *[^\s\[(,]+[ ,]+(\[[^\[\n]*\]) *$")
_BRACKETED_OWNER = re.compile(r"(?m)^ *(?!\(\d+ rows?\b)[(\[{][^()\[\]{}\n]*[)\]}]")


def fits(file: TraceFile) -> bool:
    """Only ``(owner, [ids])`` shows by itself that it has an owner."""
    return len(_PAIR.findall(file.head)) > len(re.findall(r"(?m)^\S", file.head)) / 2


def read(file: TraceFile, owners: bool = True) -> Source:
    def rewrite(text: str) -> str:
        if owners and any(bracket in text for bracket in "([{"):
            text = _BRACKETED_OWNER.sub("0", _OWNED_LIST.sub(r"0\t\1", _PAIR.sub(r"0\t[\1]", text)))
        return uncommented(text)

    head, separator = rewrite(file.head), file.list_separator
    delimiter = _find_delimiter(file, head, owners)
    lines, table = file.split(head, delimiter)
    if (titles := _count_titles(table, owners, file.header)) is None:
        raise delimited.header_in_doubt(file, lines[0], table[0])
    header = table[titles - 1] if titles and table[0][0] != "0" else ()  # 0,1,2 is a bag, too
    # After the owner there may be one cell, with a delimiter of its own.
    lists = "".join(cells[-1] for cells in table[titles:] if cells[1:])
    nested = owners and not separator and all(len(cells) <= 2 for cells in table[titles:])
    inner = next((mark for mark in "|;," if mark in lists), " ") if nested else None
    line = [*lines, head.count("\n") + 2][titles]

    def records(_: object) -> Records:
        reader = CellReader(separator, holds_lists=True, mark=inner)
        for rows in file.rows(line if titles else 1, delimiter, rewrite):
            rows = rows.without_header(header)
            cells = rows.without_first(owners)
            with blaming(rows.locate), by_sample(cells):
                ids = reader.read(cells.ids)
            yield [Jagged(ids.offsets[cells.offsets], ids.ids)], rows.locate

    return Source(records)


def _find_delimiter(file: TraceFile, head: str, owners: bool) -> str:
    """Return the delimiter that follows the first field."""
    separator = file.list_separator
    if not owners and separator not in (None, NO_LISTS) and not re.match(r"\s*[\[({]", head):
        return separator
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
    if other and not (doubtful and _space_ends_owner(file.split(head, other)[1])):
        delimiter = other
    # Names with spaces are parted by bare commas. With a space after it, a comma may be prose.
    mark = not (owners or separator) and delimited.find_mark_among_words(head)
    if mark and (delimiter == BLANKS or (delimiter == mark and f"{mark} " in head)):
        raise delimited.lines_in_doubt(file)
    return delimiter


def _space_ends_owner(table: list[list[str]]) -> bool:
    """Tell ``u1 5,6`` from ``User 1,6`` and from ``Ann Lee,6``."""
    starts, rests = ([cells[0].partition(" ")[at] for cells in table] for at in (0, 2))
    if len(set(starts)) < 0.7 * len(set(rests)) and not mostly(DIGIT.search, starts):
        return False
    ids = {_NUMBERED.sub("0", cell) for cells in table for cell in cells[1:]}
    return mostly(lambda rest: _NUMBERED.sub("0", rest.strip()) in ids, rests, 0.25)


def _count_titles(table: list[list[str]], owners: bool, header: bool | None) -> int | None:
    """Count the lines above the records; None if the first could be a header or a record."""
    if not table or header is False:
        return 0
    first, numbers = table[0], [str(at) for at in range(len(table[0]))]
    numbered = first[1:] and (first == numbers or (owners and first[1:] == numbers[:-1]))
    if numbered and (not first[0] or len(set(map(len, table))) == 1):  # as pandas names columns
        return 1 if header or not first[0] or not all(cells[-1] for cells in table) else None
    below = [cell for cells in table[len(table) // 2 :] for cell in cells[owners:] if cell]
    for count, (start, *rest) in enumerate(table):
        if start.startswith("#") and "#" not in "".join([*below, table[-1][0]]):
            continue
        names = [cell.rstrip("_ 0123456789") for cell in (start, *rest) if cell]
        above_numbers = mostly(VALUE.fullmatch, below) and (rest or DIGIT.search(table[-1][0]))
        usual = rest and mostly(USUAL_NAME.fullmatch, names, 0.49)
        is_record = DIGIT.search(start) or mostly(VALUE.fullmatch, [c for c in rest if c])
        if count and (is_record or not (above_numbers or usual)):
            return count
        if not (count or header or (not is_record and (above_numbers or usual))):
            words = {w for cells in table[1:] for c in cells for w in re.findall(r"\w+", c)}
            line = " ".join(first)
            return 0 if DIGIT.search(line) or words & {*re.findall(r"\w+", line)} else None
    return int(bool(header))
