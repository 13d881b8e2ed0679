"""From lines of text to rows of cells, each row with its line number."""

import contextlib
import csv
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore.traces._blocks import Ints, Jagged, to_offsets
from tierstore.traces._formats.source import MAX_LINE_CHARACTERS, TraceFile
from tierstore.traces._ids import holds, string_buffers

BLANKS = " "
"""The delimiter that stands for any run of spaces and tabs."""
SINGLE = "\x1e"
"""The delimiter of a file with one column: a character that text does not hold."""

COMMENT = re.compile(r"^(?:#+(?:[ \t].*|$)|% [^,;|\t\n]*$)", re.MULTILINE)
_PADDING = " \t\n\xa0\ufeff\u200b\x1a"
# Most TSV is written without quoting, so a title there may start with a quotation.
_QUOTATION = re.compile(r'"(?<![^\t\n]")(?=[^"\t\n](?:[^"\t\n]|"")*+" *+[^\t\n])')
_TOTALS = re.compile(r"(Grand )?(Totals?|TOTALS?|Sum|SUM):?\n[-\d., \n]*|\(\d+ rows?( affected)?\)")


@dataclass(frozen=True)
class Rows:
    """The records in a stretch of text, blank ones left out."""

    path: Path
    cells: Jagged
    lines: Ints
    unterminated: bool = False
    """Whether the file ends in the last of these records, with no line break."""

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> pa.Array:
        """Return one cell of each record; empty where the record is too short."""
        at = pa.array(self.cells.offsets[:-1] + position, mask=self.cells.lengths <= position)
        return self.cells.ids.take(at).fill_null("")

    def take(self, records: Ints) -> "Rows":
        ends = self.unterminated and len(self) - 1 in records[-1:]
        return Rows(self.path, self.cells.take(records), self.lines[records], ends)

    def select(self, keep: NDArray[np.bool_]) -> "Rows":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def without_header(self, header: Sequence[str]) -> "Rows":
        """Drop the header where it comes again, as it does in files joined with ``cat``."""
        if len(header) <= 1 and not re.search(r"\d", str(self.column(0)[:10].to_pylist())):
            return self  # in a lone column of words, its name may be one of them
        repeated = np.full(len(self), bool(header))
        for position, name in enumerate(header):
            if repeated.any():
                repeated &= np.asarray(pc.equal(self.column(position), name))
        return self.select(~repeated)

    def without_first(self, dropped: Any) -> Jagged:
        """Return the cells, without the first of each record that `dropped` marks."""
        keep = np.ones(len(self.cells.ids), np.bool_)
        keep[self.cells.offsets[:-1]] = np.logical_not(dropped)
        return self.cells.filter(keep)

    def check_widths(self, least: Any, most: int) -> None:
        """Refuse a record with too few cells, or with anything in those past `most`."""
        ends, widths = self.cells.offsets[1:] - 1, self.cells.lengths
        wrong = short = widths < least
        if (extra := np.maximum(widths - most, 0)).any():
            filled = np.cumsum(pc.binary_length(self.cells.ids))
            wrong = short | (filled[ends] > filled[ends - extra])
        if wrong.any():
            record = wrong.argmax()
            cut = self.unterminated and record == len(self) - 1 and short[record]
            cause = "; the file seems to be truncated" if cut else ""
            problem = f"expected {most} fields but found {widths[record]}{cause}"
            raise FileFormatError(f"{self.locate(record)}: {problem}")

    def locate(self, record: int) -> str:
        return f"{self.path}, line {self.lines[record]}"


def uncommented(text: str) -> str:
    return COMMENT.sub("", text) if "#" in text or "%" in text else text


def split(path: Path, head: str, delimiter: str) -> tuple[list[int], list[list[str]]]:
    """Return the line and the cells of each record in the start of a file, forgiving bad quotes."""
    rows, rest = _split(path, head, delimiter, 1)
    rows = _split(path, head, delimiter, 1, strict=False)[0] if rest else rows
    return rows.lines.tolist(), pa.LargeListArray.from_arrays(*rows.cells).to_pylist()


def read_rows(
    file: TraceFile, delimiter: str, line: int, rewrite: Callable[[str], str] = str, size: int = 0
) -> Iterator[Rows]:
    """Yield the records from `line` on, without a last one of totals or remarks.

    `rewrite` changes each stretch of text first, and must keep its line breaks.
    """
    rest, held = "", None
    for first, stretch in file.text(line, size):
        line, text = first - rest.count("\n"), rest + rewrite(stretch)
        rows, rest = _split(file.path, text, delimiter, line)
        if len(rows):
            yield from [held] if held else []
            held = rows
        if len(rest) > MAX_LINE_CHARACTERS:
            break
    if rest.strip():
        line += text.count("\n") - rest.count("\n")
        raise file.fault(line, 'a quote is misplaced or never closed; within quotes, write it ""')
    if held:
        last = "\n".join(held.cells.slice(len(held) - 1, len(held)).ids.to_pylist())
        remark = re.match("# [A-Za-z]", last) and held.column(0)[len(held) - 2].as_py().isdigit()
        skipped = len(held) > 1 and (remark or _TOTALS.fullmatch(last))
        yield held.select(held.lines < held.lines[-1]) if skipped else held


def _split(
    path: Path, text: str, delimiter: str, line: int, *, strict: bool = True
) -> tuple[Rows, str]:
    """Return the whole records in `text`, and the rest of it, from a bad or open quote on."""
    # Between "::", a quote is part of a film's title.
    if '"' in text and len(delimiter) == 1:
        spellings = [text]
        if "\\" in text and '\\"' in text:  # an escaped quote, unless it also reads as standard CSV
            spellings.append(re.sub(r'\\[\\"]', lambda pair: pair[0].replace('\\"', '""'), text))
        readings = (_split_quoted(spelling, delimiter, strict) for spelling in spellings)
        cells, starts = max(readings, key=lambda reading: reading[1][-1])
        left = text.count("\n") + 1 - starts[-1]
        rest = "\n".join(text.rsplit("\n", left)[1:] if starts[-1] else [text])
    else:
        lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten()
        if delimiter == BLANKS:
            lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        else:
            lists = pc.split_pattern(lines, delimiter)
        cells = Jagged(lists.offsets.to_numpy().astype(np.int64), lists.flatten())
        starts, rest = np.arange(len(lines) + 1), ""
    if holds(cells.ids, _PADDING):
        cells = Jagged(cells.offsets, pc.utf8_trim(cells.ids, _PADDING))
    filled = np.diff(string_buffers(cells.ids)[1][cells.offsets]) > 0
    return Rows(path, cells, line + starts[:-1], not text.endswith("\n")).select(filled), rest


def _split_quoted(text: str, delimiter: str, strict: bool) -> tuple[Jagged, Ints]:
    """Return the records before any fault, and the number of lines before each and after all."""
    if delimiter == BLANKS:
        text = "\n".join(map(str.strip, text.replace("\t", " ").split("\n")))
    elif " " in text and '" ' in text:  # one character is found much faster than two
        text = re.sub(rf'" +(?={re.escape(delimiter)}|\n|$)', '"', text)
    if delimiter == "\t":
        text = _QUOTATION.sub('\ufeff"', text)  # behind padding, the quote opens nothing
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    cells: list[str] = []
    ends: list[int] = []
    limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        with contextlib.suppress(csv.Error):  # each record extends `cells`, with no loop in Python
            ends += map(len, itertools.accumulate(reader, operator.iadd, initial=cells))
    finally:
        csv.field_size_limit(limit)  # it is the whole process's
    offsets, ids = np.array(ends), pa.array(cells, pa.string())
    breaks = to_offsets(pc.count_substring(ids, "\n"))[offsets] if holds(ids, "\n") else 0
    return Jagged(offsets, ids), np.arange(len(ends)) + breaks
