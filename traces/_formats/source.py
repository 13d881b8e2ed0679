"""What the reader of a format is given, a `TraceFile`, and what it answers with, a `Source`."""

import contextlib
import functools
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from tierstore._base.errors import FileFormatError, InvalidValueError
from tierstore._base.sizes import MIB
from tierstore.traces._blocks import Block, RequestTimes
from tierstore.traces._ids import UNDECODED
from tierstore.traces._tables import Declaration, find_column, find_columns, listing

ONE_TABLE = ("keys",)
"""The features of a format that has no columns."""
BLOCK_CHARACTERS = MIB
MAX_LINE_CHARACTERS = 16 * MIB
_MAX_BLANK_CHARACTERS = 2 * MIB
_UNPACKED_BYTES, _UNPACKED_RATIO = 256 * MIB, 1000


@dataclass(frozen=True)
class ReadOptions:
    """What the user said of the files. Columns go by name or by position."""

    format: str | None
    columns: tuple[str, ...]
    bag: str | None
    time: str | None
    declared: tuple[str, ...]
    """The columns that table declarations name: the default where a file has no other."""
    header: bool | None
    list_separator: str | None

    @property
    def ordered(self) -> bool:
        return self.bag is not None or self.time is not None

    @property
    def names(self) -> tuple[str, ...]:
        ordering = (name for name in (self.bag, self.time) if name is not None)
        return (*(self.columns or self.declared), *ordering)


@dataclass(frozen=True)
class TraceFile:
    """A file to read, which may be compressed."""

    path: Path
    options: ReadOptions

    @functools.cached_property
    def start(self) -> bytes:
        with self.open() as stream:
            return stream.read(4096)

    @functools.cached_property
    def is_text(self) -> bool:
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
        if not (self.is_text or self.options.format):
            return ""
        text = next(self.text(size=_MAX_BLANK_CHARACTERS), (1, ""))[1]
        return re.findall(r"\A(?:\s*+.++\n?){0,200}", text)[0]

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

    @contextlib.contextmanager
    def open(self, where: Callable[[], str] = str) -> Iterator[IO[bytes]]:
        """Open the content, decompressed. The block only reads; `where` places damage."""
        # Opened by descriptor, the file has no name for xopen to go by, so its content decides.
        with open(os.open(self.path, os.O_RDONLY), "rb") as file:
            try:
                with xopen(file, "rb", threads=0) as stream:
                    yield stream
            except Exception as error:  # each decompressor has a type of its own
                if not is_damage(error):
                    raise
                raise FileFormatError(
                    f"{self.path} is truncated or corrupt{where()}: {error}; copy it again, or, "
                    "if its first id only looks like the mark of a compressed file, gzip it"
                ) from None

    def open_seekable(self) -> IO[bytes]:
        """Open the content for random access. If compressed, it is unpacked first."""
        with self.open() as stream:
            is_plain = isinstance(getattr(stream, "raw", None), io.FileIO)
            return self.path.open("rb") if is_plain else self.unpack(stream)

    def unpack(self, stream: IO[bytes]) -> IO[bytes]:
        """Return a temporary copy of a stream that comes out of this file."""
        with contextlib.ExitStack() as cleanup:
            copy = cleanup.enter_context(tempfile.TemporaryFile())
            while copy.write(stream.read(MIB)):
                if copy.tell() > max(_UNPACKED_BYTES, _UNPACKED_RATIO * self.path.stat().st_size):
                    raise FileFormatError(
                        f"{self.path} unpacks past the limit of 256 MiB and 1,000 times its size; "
                        "save it without compression"
                    )
            copy.seek(0)
            cleanup.pop_all()
            return copy

    def fault(self, line: int, problem: str) -> FileFormatError:
        return FileFormatError(f"{self.path}, line {line}: {problem}")

    def counting(self, unit: str, before: int) -> Callable[[int], str]:
        """Return a `Records.locate` for records that follow `before` others."""
        path = self.path
        return lambda record: f"{path}, {unit} {before + record + 1}"

    def choose_columns(
        self, names: Sequence[str], *, lists: Sequence[str] = (), ignored: Sequence[str] = ()
    ) -> tuple[tuple[int, ...], int | None, int | None, list[str]]:
        """Return the positions of the ids, of ``--bag`` and of ``--time``, and any warnings.

        Without ``--columns``, ids are in the declared columns and `lists`, or in the only column.
        """
        path, options = self.path, self.options
        bag, time = (
            None if name is None else find_column(path, name, names)
            for name in (options.bag, options.time)
        )
        ids = find_columns(path, options.columns or options.declared, names)
        if options.columns or (ids and not lists):
            return ids, bag, time, []
        others = [at for at, n in enumerate(names) if at not in (bag, time) and n not in ignored]
        defaults = others if len(others) == 1 else [at for at in others if names[at] in lists]
        if not (ids := tuple(sorted({*ids, *defaults}))):
            raise InvalidValueError(
                f"say with --columns which columns of {path} hold ids; it has {listing(names)}"
            )
        unread = listing([names[at] for at in others if at not in ids], 5)
        warning = f"The columns {unread} are not read as ids (see --columns)."
        return ids, bag, time, [warning] if unread else []

    def undeclared(self) -> "TraceFile":
        """Return the same file, for a reader whose columns the declarations do not choose."""
        return TraceFile(self.path, replace(self.options, declared=()))


@dataclass(frozen=True)
class Records:
    """Consecutive records of a file: lines, or rows of a Parquet file."""

    block: Block
    locate: Callable[[int], str]
    """Says where a record is, such as ``"log.csv, line 12"``."""
    bag: Any = None
    time: Any = None
    """With `bag`: an Arrow array with a value for each record, if the column was selected."""


@dataclass
class Source:
    """One file, opened. Only a native file has more than the defaults after `warnings`."""

    records: Callable[[], Iterator[Records]]
    features: tuple[str, ...] = ONE_TABLE
    positions: tuple[int, ...] = (0,)
    """For each feature, the position of its column in the file."""
    warnings: list[str] = field(default_factory=list)
    declarations: tuple[Declaration, ...] = ()
    generated: str | None = None
    """What generated the trace, if anything did."""
    epochs: tuple[int, ...] = ()
    dropped_lookups: int = 0
    request_calls: float = 1.0
    times: RequestTimes | None = None


def choices(readings: Mapping[str, str]) -> str:
    """Return the end of a refusal: the flags for each reading, and when that one is right."""
    return "pass " + "; or ".join(f"{flags} if {case}" for flags, case in readings.items())


def is_damage(error: Exception) -> bool:
    """Tell whether a decoder's error is the file's fault, and not the disk's or the memory's."""
    return not (isinstance(error, FileFormatError | MemoryError) or getattr(error, "errno", None))
