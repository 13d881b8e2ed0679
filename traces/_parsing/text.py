"""From the bytes of a text file to rows of cells, each with its line number."""

import functools
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from tierstore._base.errors import FileFormatError
from tierstore._base.sizes import MIB
from tierstore.traces._core.blocks import Bags, Ints
from tierstore.traces._parsing.files import open_stream, read_start

BLANKS = " "
"""The delimiter that stands for any run of spaces and tabs."""

MAX_LINE_CHARACTERS = 16 * MIB
BLOCK_CHARACTERS = MIB
_MAX_BLANK_CHARACTERS = 2 * MIB
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
# Bytes outside the encoding arrive as surrogates. No start of a file can rule out a later one.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Arrow reads a stray quote as if nothing were wrong, and one left open swallows whole records.
_CELL = r'(?:"(?:[^"]++|"")*+" *+|(?!")[^\r\0]*+)'
_WELL_QUOTED = re.compile(rf"(?:{_CELL}(?:\r{_CELL})*+\0\r)*+")
# Most TSV is written without quoting, so a title there may start with a quotation.
_QUOTATION = re.compile(r'"(?<![^\r]")[^"\r\0](?:[^"\r\0]|"")*+" *+[^\r\0]++')
_TOTALS = re.compile(r"(Grand )?(Totals?|TOTALS?|Sum|SUM):?\n[-\d., \n]*|\(\d+ rows?( affected)?\)")


@dataclass(frozen=True)
class Rows:
    """The records in a stretch of text, blank ones left out."""

    path: Path
    cells: Bags
    lines: Ints
    unterminated: bool = False
    """Whether the file ends in the last of these records, with no line break."""

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> pa.Array:
        """Return one cell of each record; empty where the record is too short."""
        at = pa.array(self.cells.offsets[:-1] + position, mask=self.cells.lengths <= position)
        return self.cells.ids.take(at).fill_null("")

    def select(self, keep: NDArray[np.bool_]) -> "Rows":
        if keep.all():
            return self
        cells = self.cells.take(np.flatnonzero(keep))
        return Rows(self.path, cells, self.lines[keep], self.unterminated and keep[-1])

    def without_header(self, header: Sequence[str]) -> "Rows":
        """Drop the header where it comes again, as it does in files joined with ``cat``."""
        if len(header) <= 1 and not re.search(r"\d", str(self.column(0)[:10].to_pylist())):
            return self  # in a lone column of words, its name may be one of them
        repeated = np.full(len(self), bool(header))
        for position, name in enumerate(header):
            if repeated.any():
                repeated &= np.asarray(pc.equal(self.column(position), name))
        return self.select(~repeated)

    def without_first(self, dropped: Any) -> Bags:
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

    def to_lists(self) -> list[list[str]]:
        return pa.LargeListArray.from_arrays(self.cells.offsets, self.cells.ids).to_pylist()

    def locate(self, record: int) -> str:
        return f"{self.path}, line {self.lines[record]}"


@functools.lru_cache(1)  # the start of a file is read several times
def find_encoding(start: bytes) -> str:
    found = chardet.detect(start, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return found["encoding"] or "utf-8-sig"  # it names none for text with ^A between fields


def read_blocks(path: Path, characters: int, first_line: int = 1) -> Iterator[tuple[int, str]]:
    """Yield stretches of whole lines, each with the number of its first line."""

    def where() -> str:
        if characters:  # a read that fails loses all that it read, so fail again in small steps
            deque(read_blocks(path, 0, line), maxlen=0)
        return f" after line {line - 1}"

    line, blank = first_line, 0
    with open_stream(path, where) as stream:
        file = io.TextIOWrapper(stream, find_encoding(read_start(path)), "surrogateescape")
        for _ in range(first_line - 1):
            file.readline()
        file._CHUNK_SIZE = 8192 if characters else 1  # type: ignore[attr-defined]
        while text := file.read(characters) + (rest := file.readline(MAX_LINE_CHARACTERS)):
            blank = blank + len(text) if text.isspace() else 0
            if len(rest) == MAX_LINE_CHARACTERS:
                raise _fault(path, line, text, "the line is longer than the limit of 16 MiB")
            if "\0" in text:
                problem = "there is a NUL byte, so the file is damaged or is not text"
                raise _fault(path, line, text[: text.index("\0")], problem)
            if blank > _MAX_BLANK_CHARACTERS:
                raise _fault(path, line, "", "blank lines run past the limit of 2 MiB")
            if not text.isascii():  # as Latin-1, each such byte is a character of its own
                text = _STRAY_BYTE.sub(lambda byte: chr(ord(byte[0]) & 0xFF), text)
            # Text that was pasted from Markdown keeps its fences.
            yield line, re.sub(r"(?m)^```\w*$", "", text) if "`" in text else text
            line += text.count("\n")


def read_head(path: Path, lines: int = 200) -> str:
    """Return the start of a file, with this many lines that are not blank."""
    _, head = next(read_blocks(path, _MAX_BLANK_CHARACTERS), (1, ""))
    return re.findall(rf"\A(?:\s*+.++\n?){{0,{lines}}}", head)[0]


def split(path: Path, head: str, delimiter: str) -> Rows:
    """Return the records in the start of a file, forgiving bad quotes."""
    return _split(path, _mark(head, delimiter), delimiter, 1)


def read_rows(
    path: Path,
    delimiter: str,
    first_line: int = 1,
    skipped: re.Pattern[str] | None = None,
    characters: int | None = None,
) -> Iterator[Rows]:
    """Yield the records from `first_line` on, without the text that `skipped` matches."""
    line, marked = first_line, ""
    for _, text in read_blocks(path, characters or BLOCK_CHARACTERS, first_line):
        marked += _mark(skipped.sub("", text) if skipped else text, delimiter)
        quoted = '"' in marked and delimiter != "::" and _WELL_QUOTED.match(marked)
        end = quoted.end() if quoted else len(marked)
        if end:
            yield _split(path, marked[:end], delimiter, line, not text.endswith("\n"))
        line, marked = line + marked.count("\0", 0, end), marked[end:]
        if len(marked) > MAX_LINE_CHARACTERS:
            break
    if marked:
        raise _fault(path, line, "", "a quote is misplaced or never closed")


def without_totals(stretches: Iterator[Rows], warnings: list[str]) -> Iterator[Rows]:
    """Leave out the last record if it is a spreadsheet's sums, a database's count or a remark."""
    for rows, following in itertools.pairwise(itertools.chain[Any](stretches, [None])):
        if following is None and len(rows) > 1:
            last, line = rows.cells.slice(len(rows) - 1, len(rows)).ids, rows.lines[-1]
            text = "\n".join(last.to_pylist())
            remark = re.match("# [A-Za-z]", text) and rows.column(0)[-2].as_py().isdigit()
            if remark or _TOTALS.fullmatch(text):
                what = "remarks" if remark else "totals"
                warnings.append(f"In {rows.path.name}, the {what} on line {line} are skipped.")
                rows = rows.select(rows.lines < line)
        yield rows


def _fault(path: Path, line: int, before: str, problem: str) -> FileFormatError:
    line += before.count("\n")
    return FileFormatError(f"{path}, line {line}: {problem}")


def _mark(text: str, delimiter: str) -> str:
    """End each cell with a carriage return, and the last of a line with a NUL before that.

    Arrow's CSV reader wants records of one width, and a delimiter of one character. Marked so,
    any file is a CSV of one column. Neither mark can be in the text that `read_blocks` gives.
    """
    if delimiter == BLANKS:
        text = text.replace("\t", " ")
    marked = (text.removesuffix("\n") + "\n").replace(delimiter, "\r").replace("\n", "\0\r")
    if delimiter == "\t" and '"' in marked:
        marked = _QUOTATION.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', marked)
    return re.sub(r'\r +"', '\r"', marked).lstrip(" ") if ' "' in marked else marked


def _split(path: Path, marked: str, delimiter: str, line: int, unterminated: bool = False) -> Rows:
    # Arrow 17 can miss the end of a record after a NUL, so it is given another mark.
    text = marked.replace("\x1f", " ").replace("\x1e", " ").replace("\0", "\x1e")
    content = text.encode(errors="backslashreplace")
    cells = csv.read_csv(
        pa.py_buffer(content),
        csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=["cell"]),
        csv.ParseOptions(
            delimiter="\x1f",
            quote_char=delimiter != "::" and '"',  # there, a quote is part of a film's title
            newlines_in_values=True,
            ignore_empty_lines=delimiter == BLANKS,
        ),
        csv.ConvertOptions(column_types={"cell": pa.string()}, check_utf8=False),
    )["cell"].combine_chunks()
    offsets = np.append(0, np.flatnonzero(pc.ends_with(cells, "\x1e")) + 1)
    lines = np.arange(len(offsets) - 1)
    if '"' in marked:
        lines = np.append(0, np.cumsum(pc.count_substring(cells, "\x1e")))[offsets[:-1]]
        cells = pc.replace_substring(pc.replace_substring(cells, "\x1e\r", "\n"), "\r", delimiter)
    bags = Bags(offsets, cells)
    if delimiter == BLANKS:
        bags = bags.filter(np.asarray(pc.not_equal(cells, "\x1e")))
    bags = Bags(bags.offsets, pc.utf8_trim(bags.ids, "\x1e \t\n\xa0\ufeff\u200b\x1a"))
    filled = np.append(0, np.cumsum(pc.binary_length(bags.ids)))[bags.offsets]
    return Rows(path, bags, line + lines, unterminated).select(np.diff(filled) > 0)
