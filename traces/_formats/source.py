"""What the reader of a format is given, a `TraceFile`, and what it answers with, a `Source`.

A file can be read as bytes, as stretches of lines, or as `Rows` of cells.
"""

import contextlib
import csv
import errno
import functools
import io
import itertools
import json
import operator
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xopen import xopen

from tierstore._base.errors import FileFormatError, TierStoreError, UnsupportedError
from tierstore._base.sizes import MIB
from tierstore.traces._ids import UNDECODED, BadValue, holds, string_buffers
from tierstore.traces._tables import Declaration
from tierstore.traces._trace import Ints, Jagged, RequestTimes, to_offsets

BLOCK_CHARACTERS = MIB
MAX_LINE_CHARACTERS = 16 * MIB
_MAX_BLANK_CHARACTERS = 2 * MIB
_UNPACKED_BYTES, _UNPACKED_RATIO = 256 * MIB, 1000
NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_BINARY_SIGNATURES = b"PAR1\x15", NPY_MAGIC, ZIP_MAGIC

BLANKS = " "
"""The delimiter that stands for any run of spaces and tabs."""
SINGLE = "\x1e"
"""The delimiter of a file with one column: a character that text does not hold."""

_PADDING = " \t\n\xa0\ufeff\u200b\x1a"
# Most TSV is written without quoting, so a title there may start with a quotation.
_QUOTATION = re.compile(r'"(?<![^\t\n]")(?=[^"\t\n](?:[^"\t\n]|"")*+" *+[^\t\n])')
_TOTALS = re.compile(r"(Grand )?(Totals?|TOTALS?|Sum|SUM):?\n[-\d., \n]*|\(\d+ rows?( affected)?\)")

Records = Iterator[tuple[list[Any], Callable[[int], str]]]
"""Runs of records. Each has its columns, as Arrow arrays of cells or as `Jagged` ids, and a
function that says where a record is, such as ``"log.csv, line 12"``."""


@dataclass
class Source:
    """One file, opened. Only a native file has more than the defaults after `separators`."""

    read: Callable[[Sequence[int]], Records]
    """Takes the positions of the columns to read."""
    names: Sequence[str] = ("keys",)
    default: Sequence[str] = ("keys",)
    """The columns that are known to hold ids."""
    ignored: Collection[str] = ()
    """The columns that are known to hold none."""
    separators: Mapping[int, str | None] = field(default_factory=dict)
    """What parts the ids in the cells of a column, where the file says."""
    declarations: tuple[Declaration, ...] = ()
    generated: str | None = None
    epochs: tuple[int, ...] = ()
    dropped_lookups: int = 0
    request_calls: float = 1.0
    repeats_first: tuple[str, ...] = ()
    times: RequestTimes | None = None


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

    def without_footer(self) -> "Rows":
        """Drop a last record of totals, or a remark below numbers."""
        last = "\n".join(self.cells.slice(len(self) - 1, len(self)).ids.to_pylist())
        remark = re.match("# [A-Za-z]", last) and self.column(0)[len(self) - 2].as_py().isdigit()
        is_footer = len(self) > 1 and (remark or _TOTALS.fullmatch(last))
        return self.select(self.lines < self.lines[-1]) if is_footer else self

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


@dataclass(frozen=True, eq=False)
class TraceFile:
    """A file, which may be compressed, and the options of `open_trace` that say how to read it."""

    path: Path
    format: str | None
    header: bool | None
    list_separator: str | None
    columns: tuple[str, ...]
    declared: tuple[str, ...]
    """The columns that table declarations name."""
    ordering: tuple[str, ...]
    """The columns of ``--bag`` and of ``--time``, where given."""

    @property
    def wanted(self) -> tuple[str, ...]:
        return (*(self.columns or self.declared), *self.ordering)

    @functools.cached_property
    def start(self) -> bytes:
        cure = "; if its first id only looks like the mark of a compressed file, gzip it"
        with self.open(cure=cure) as stream:
            return stream.read(4096)

    @functools.cached_property
    def is_text(self) -> bool:
        if self.start.startswith(_BINARY_SIGNATURES):  # what follows may look like text
            return False
        encoding = json.detect_encoding(self.start)
        text = self.start.decode(encoding, "replace")
        # Random bytes are 8% control characters. A stray one in text gets its line number later.
        if len(re.findall(r"[\x00\x03-\x08\x0e-\x19]", text)) > len(text) // 50:
            return False
        # Without a byte-order mark, raw keys can pass for Chinese in UTF-16.
        return not encoding.endswith(("le", "be")) or sum(map(str.isascii, text)) > 0.8 * len(text)

    @functools.cached_property
    def head(self) -> str:
        """The first 200 lines that are not blank. Empty for a binary file of unnamed format."""
        stretches = self.text(size=_MAX_BLANK_CHARACTERS) if self.is_text or self.format else ()
        return re.findall(r"\A(?:\s*+.++\n?){0,200}", next(iter(stretches), (1, ""))[1])[0]

    def text(self, line: int = 1, size: int = 0) -> Iterator[tuple[int, str]]:
        """Yield stretches of whole lines from `line` on, each with the number of its first."""
        encoding, size, blank = json.detect_encoding(self.start), size or BLOCK_CHARACTERS, 0
        with self.open(lambda: f" after line {line - 1}" * (line > 1)) as stream:
            file = io.TextIOWrapper(stream, encoding, "surrogateescape")
            for _ in range(line - 1):
                file.readline()
            while text := file.read(size) + (rest := file.readline(MAX_LINE_CHARACTERS)):
                blank = blank + len(text) if text.isspace() else 0
                if len(rest) == MAX_LINE_CHARACTERS:
                    problem = "the line is longer than the limit of 16 MiB"
                    raise self.fault(line + text.count("\n"), problem)
                if "\0" in text:
                    problem = "there is a NUL byte, so the file is damaged or is not text"
                    raise self.fault(line + text.count("\n", 0, text.index("\0")), problem)
                if blank > _MAX_BLANK_CHARACTERS:
                    raise self.fault(line, "blank lines run past the limit of 2 MiB")
                if not text.isascii():  # refused where it is read: a title beside the ids is not
                    text = re.sub("[\udc80-\udcff]", UNDECODED, text)
                # Text that was pasted from Markdown keeps its fences.
                yield line, re.sub(r"(?m)^```\w*$", "", text) if "`" in text else text
                line += text.count("\n")

    def rows(
        self, line: int, delimiter: str = BLANKS, rewrite: Callable[[str], str] = str, size: int = 0
    ) -> Iterator[Rows]:
        """Yield the records from `line` on, without a footer.

        `rewrite` changes each stretch of text first, and must keep its line breaks.
        """
        rest, held = "", None
        for first, stretch in self.text(line, size):
            line, text = first - rest.count("\n"), rest + rewrite(stretch)
            rows, rest = _split(self.path, text, delimiter, line)
            if len(rows):
                yield from [held] if held else []
                held = rows
            if len(rest) > MAX_LINE_CHARACTERS:
                break
        if rest.strip():
            problem = 'a quote is misplaced or never closed; within quotes, write it ""'
            raise self.fault(line + text.count("\n") - rest.count("\n"), problem)
        yield from [held.without_footer()] if held else []

    def split(self, head: str, delimiter: str) -> tuple[list[int], list[list[str]]]:
        """Return the line and the cells of each record in the head, forgiving bad quotes."""
        rows, rest = _split(self.path, head, delimiter, 1)
        rows = _split(self.path, head, delimiter, 1, strict=False)[0] if rest else rows
        return rows.lines.tolist(), pa.LargeListArray.from_arrays(*rows.cells).to_pylist()

    @contextlib.contextmanager
    def open(self, where: Callable[[], str] = str, cure: str = "") -> Iterator[IO[bytes]]:
        """Open the content, decompressed, for a block that only decodes. `where` places damage."""
        # Opened by descriptor, the file has no name for xopen to go by, so its content decides.
        with open(os.open(self.path, os.O_RDONLY), "rb") as file:
            try:
                with xopen(file, "rb", threads=0) as stream:
                    yield stream
            except (TierStoreError, MemoryError):
                raise
            except BadValue as error:
                raise FileFormatError(f"{self.path} cannot be read as a trace: {error}") from None
            except Exception as error:  # codecs, zip, pickle and Arrow raise many types
                if getattr(error, "errno", None) not in (None, errno.EINVAL):
                    raise  # the disk's fault
                reason = " ".join(str(error).split())
                # Arrow's codecs, Thrift and thread pool report a lack of memory in words alone.
                if re.search("bad_alloc|enough memory|[Oo]ut of memory|launch worker", reason):
                    raise MemoryError(f"reading {self.path}: {reason}") from None
                if isinstance(error, NotImplementedError):
                    raise UnsupportedError(f"cannot read {self.path}: {reason}") from None
                problem = f"is truncated or corrupt{where()}: {reason}{cure}"
                raise FileFormatError(f"{self.path} {problem}") from None

    @contextlib.contextmanager
    def unpacked(self, stream: IO[bytes]) -> Iterator[IO[bytes]]:
        """Yield a stream that comes out of this file as a real file: itself, or else a copy."""
        if isinstance(getattr(stream, "raw", None), io.FileIO):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            while copy.write(stream.read(MIB)):
                if copy.tell() > max(_UNPACKED_BYTES, _UNPACKED_RATIO * self.path.stat().st_size):
                    limit = "the limit of 256 MiB and 1,000 times its size"
                    raise BadValue(f"it unpacks past {limit}; save it without compression")
            copy.seek(0)
            yield copy

    def fault(self, line: int, problem: str) -> FileFormatError:
        return FileFormatError(f"{self.path}, line {line}: {problem}")

    def counting(self, unit: str, before: int) -> Callable[[int], str]:
        """Return what places records that follow `before` others."""
        return lambda record: f"{self.path}, {unit} {before + record + 1}"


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
