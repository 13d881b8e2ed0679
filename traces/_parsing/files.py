"""Files: which to read, in what order, and how to get at their bytes."""

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from tierstore._base.errors import FileFormatError, InvalidValueError, MissingFileError
from tierstore._base.files import PathLike, check_path
from tierstore._base.sizes import MIB

_UNPACKED_BYTES, _UNPACKED_RATIO = 256 * MIB, 1000
# xopen goes by two or three bytes of these signatures, and an id can start with those.
_ONLY_LOOKS_COMPRESSED = re.compile(rb"\x1f\x8b[^\x08]|BZh(?![1-9](1AY&SY|\x17rE8P))")
# What sits beside the parts of a data set: Spark's _SUCCESS and .crc files, notes and settings.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|.*\.(md|toml|crc)", re.IGNORECASE)


def list_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files to read: `paths` as given, each folder's files in natural order."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not given:
        raise InvalidValueError("no trace file was given")
    files = []
    for path in map(Path, map(check_path, given)):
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


@contextlib.contextmanager
def open_stream(path: Path, where: Callable[[], str] = str) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if need be. The block only reads; `where` places damage."""
    # Opened by descriptor, the file has no name for xopen to go by, so its content decides.
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        try:
            plain = _ONLY_LOOKS_COMPRESSED.match(file.peek())
            with file if plain else xopen(file, "rb", threads=0) as stream:
                yield stream
        except Exception as error:  # each decompressor has a type of its own
            if not is_damage(error):
                raise
            raise FileFormatError(f"{path} is truncated or corrupt{where()}: {error}") from None


def read_start(path: Path) -> bytes:
    with open_stream(path) as stream:
        return stream.read(4096)


def is_damage(error: Exception) -> bool:
    """Tell whether a decoder's error is the file's fault, and not the disk's or the memory's."""
    return not (isinstance(error, FileFormatError | MemoryError) or getattr(error, "errno", None))


def open_seekable(path: Path) -> IO[bytes]:
    """Open a file for random access. A compressed one is first unpacked to a temporary file."""
    with open_stream(path) as stream:
        is_plain = isinstance(getattr(stream, "raw", None), io.FileIO)
        return path.open("rb") if is_plain else unpack(stream, path)


def unpack(stream: IO[bytes], path: Path) -> IO[bytes]:
    """Return a temporary copy of `stream`, which comes out of the file `path`."""
    with contextlib.ExitStack() as cleanup:
        copy = cleanup.enter_context(tempfile.TemporaryFile())
        while copy.write(stream.read(MIB)):
            if copy.tell() > max(_UNPACKED_BYTES, _UNPACKED_RATIO * path.stat().st_size):
                raise FileFormatError(
                    f"{path} unpacks past the limit of 256 MiB and 1,000 times its size; "
                    "save it without compression"
                )
        copy.seek(0)
        cleanup.pop_all()
        return copy


def check_target(path: Path) -> None:
    """Refuse a path that no file can be written to, before any work is done for it."""
    if path.exists() and not path.is_file():
        raise InvalidValueError(f"{path} is not a regular file; name a file to write the trace to")
    if not path.parent.is_dir():
        raise MissingFileError(f"there is no folder {path.parent} to write {path.name} in")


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
