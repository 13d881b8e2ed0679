"""The reader of each format, and the choice among them by a file's content."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tierstore._base.errors import FileFormatError, InvalidValueError
from tierstore.traces import (
    _criteo,
    _delimited,
    _dlrm_datasets,
    _jsonl,
    _libsvm,
    _numpy,
    _parquet,
    _raw,
    _sequences,
)
from tierstore.traces._parsing import text
from tierstore.traces._parsing.files import read_start
from tierstore.traces._parsing.sniffing import ONE_NAME, sniff
from tierstore.traces._parsing.source import Selection, Source

READERS: dict[str, Callable[[Path, Selection], Source]] = {
    **dict.fromkeys(["native", "parquet"], _parquet.read),
    **dict.fromkeys(["delimited", "csv", "tsv"], _delimited.read),
    "jsonl": _jsonl.read,
    "sequences": partial(_sequences.read, True),
    "bags": partial(_sequences.read, False),
    "libsvm": _libsvm.read_libsvm,
    "libffm": _libsvm.read_libffm,
    "criteo": _criteo.read,
    "dlrm_datasets": _dlrm_datasets.read,
    "npz": _numpy.read_npz,
    "npy": _numpy.read_npy,
    **{name: partial(_raw.read, name) for name in _raw.RECORDS},
}
_WITH_COLUMNS = _parquet.read, _delimited.read, _jsonl.read


def open_source(path: Path, format: str | None, selection: Selection) -> tuple[str, Source] | None:
    """Return a file's format and its source, or None if it is empty, as parts of a set can be."""
    head = read_start(path)
    if not head and format not in ("native", "parquet") and path.suffix != ".parquet":
        return None
    if format in _raw.RECORDS and head.startswith(_numpy.MAGIC):  # its header would pass for ids
        raise FileFormatError(f"{path} is a NumPy array, not {format}; leave --format out")
    name = format or _detect_binary(path, head) or _detect_text(path, selection)
    if selection.ordered and READERS[name] not in _WITH_COLUMNS:
        raise InvalidValueError(
            f"--bag and --time need delimited text, JSON Lines or Parquet; {path} is read as {name}"
        )
    source = READERS[name](path, selection)
    return "native" if source.declarations else name, source


def _detect_binary(path: Path, head: bytes) -> str | None:
    if head.startswith(_parquet.MAGIC) or not head:
        return "parquet"
    if head.startswith(_numpy.MAGIC):
        return "npy"
    if head.startswith(b"PK\x03\x04"):
        if b".npy" in head:
            return "npz"
        if re.search(rb"data\.pkl|/version|/\.format_version", head):
            return "dlrm_datasets"
        raise FileFormatError(
            f"{path} is a zip archive or a workbook; unpack it, or save it as CSV or Parquet"
        )
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:100]:
        raise FileFormatError(f"{path} is a tar archive; unpack it")
    if _dlrm_datasets.LEGACY_MAGIC in head[:32]:
        return "dlrm_datasets"
    if _raw.is_oracle_general(head):
        return "oracle-general"
    # Random bytes are 8% control characters. A stray one in text gets its line number later.
    decoded = head.decode(encoding := text.find_encoding(head), "replace")
    is_binary = len(re.findall(r"[\x00\x03-\x08\x0e-\x19]", decoded)) > len(decoded) // 50
    unmarked = encoding.lower().endswith(("le", "be"))  # then keys can pass for Chinese in UTF-16
    if is_binary or (unmarked and sum(map(str.isascii, decoded)) < 0.8 * len(decoded)):
        raise FileFormatError(
            f"{path} is binary, in no format that can be told from its content; if you know that "
            f"it holds nothing but keys, name their type with --format: {', '.join(_raw.KEY_TYPES)}"
            "; libCacheSim's records of 24 bytes are oracle-general"
        )
    return None


def _detect_text(path: Path, selection: Selection) -> str:
    head = text.read_head(path)
    if re.match(r"""\s*+((#|//).*+\s*+)*+(\[\s*)?\{\s*(["'].*["']\s*:|\}\s*\{\s*")""", head):
        return "jsonl"
    if selection.ordered:
        return "delimited"
    if name := _libsvm.recognise(head, selection):
        return name
    if _criteo.recognises(path, selection):
        return "criteo"
    if not selection.columns and _sequences.is_likely(path):
        header = sniff(path, selection.names).header
        if not header or not (selection.names or re.fullmatch(ONE_NAME, " ".join(header))):
            raise FileFormatError(
                f"the lines of {path} differ in length, and their first field never repeats: if "
                "it is an owner, such as a user, that the ids follow, pass --format sequences; "
                "if it is an id like the rest, pass --format bags"
            )
    return "delimited"
