"""What the reader of a format is given, a `TraceFile`, and what it answers with, a `Source`."""

import contextlib
import errno
import functools
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from tierstore._base.errors import FileFormatError, TierStoreError, UnsupportedError
from tierstore._base.sizes import MIB
from tierstore.traces._blocks import RequestTimes
from tierstore.traces._ids import UNDECODED, BadValue
from tierstore.traces._tables import Declaration

BLOCK_CHARACTERS = MIB
MAX_LINE_CHARACTERS = 16 * MIB
_MAX_BLANK_CHARACTERS = 2 * MIB
_UNPACKED_BYTES, _UNPACKED_RATIO = 256 * MIB, 1000
_BINARY_SIGNATURES = b"PAR1\x15", b"\x93NUMPY", b"PK\x03\x04"  # Parquet, .npy and zip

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
    times: RequestTimes | None = None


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


def choices(readings: Mapping[str, str]) -> str:
    """Return the end of a refusal: the flags for each reading, and when that one is right."""
    return "pass " + "; or ".join(f"{flags} if {case}" for flags, case in readings.items())
