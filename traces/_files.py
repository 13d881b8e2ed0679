"""Files: which to read and in what order, decompression, and writing without leaving halves."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tierstore._base.errors import (
    FileFormatError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
)
from tierstore._base.sizes import MIB

PathLike = str | os.PathLike[str]

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# What sits beside the parts of a data set: Spark's _SUCCESS and .crc files, notes and settings.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|.*\.(md|toml|crc)", re.IGNORECASE)


def list_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files to read: `paths` as given, each folder's files in natural order."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not given:
        raise InvalidValueError("no trace file was given")
    files = []
    for path in map(as_path, given):
        if path.is_dir():
            if not (found := list(_walk(path, set()))):
                raise MissingFileError(f"the folder {path} holds no trace files")
            files += found
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise InvalidValueError(f"{path} is a pipe or a device; save the trace to a file first")
        else:
            raise MissingFileError(f"there is no file or folder {path}")
    return files


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a trace's path must be a string or a Path, not {path!r}")
    return Path(path)


@contextlib.contextmanager
def open_stream(path: Path, where: Callable[[], str] = str) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if its first bytes say so. `where` places any damage."""
    decompress = _decompressor(path)
    if decompress is None:
        with path.open("rb") as file:
            yield file
        return
    try:
        with decompress(path) as file:
            yield file
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise FileFormatError(f"{path} is truncated or corrupt{where()}: {error}") from None


def read_head(path: Path, size_bytes: int) -> bytes:
    with open_stream(path) as file:
        return file.read(size_bytes)


def is_compressed(path: Path) -> bool:
    return _decompressor(path) is not None


@contextlib.contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for random access. A compressed one is first unpacked to a temporary file."""
    if not is_compressed(path):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        with open_stream(path) as stream:
            shutil.copyfileobj(stream, copy, MIB)
        copy.seek(0)
        yield copy


def check_target(path: Path) -> None:
    """Refuse a path that no file can be written to, before any work is done for it."""
    if path.exists() and not path.is_file():
        raise InvalidValueError(f"{path} is not a regular file; name a file to write the trace to")
    if not path.parent.is_dir():
        raise MissingFileError(f"there is no folder {path.parent} to write {path.name} in")


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        start = file.read(10)
    return next((open_ for magic, open_ in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # a symbolic link back up the tree
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=_natural):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif path.is_file():
            yield path
        elif not path.exists():
            raise MissingFileError(f"{path} is a link to a file that does not exist")


def _natural(path: Path) -> tuple[list[Any], str]:
    """Sort ``day_2`` before ``day_10``."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
