"""LIBSVM's ``label id:value ...``, and LIBFFM's ``label field:id:value ...``."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tierstore._base.errors import FileFormatError
from tierstore.traces._core.blocks import Bags
from tierstore.traces._core.ids import blaming, by_sample, refuse_any
from tierstore.traces._core.names import find_columns
from tierstore.traces._parsing.cells import matches
from tierstore.traces._parsing.source import Records, Selection, Source
from tierstore.traces._parsing.text import BLANKS, BLOCK_CHARACTERS, Rows, read_head, read_rows

MAX_FIELDS = 1024
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|-?inf"
_ENTRIES = {
    "libsvm": rf"(?P<id>[^\s:,]+|[A-Za-z][^\s:]*):(?:{_NUMBER})",
    "libffm": rf"(?P<field>\d{{1,9}}):(?P<id>[^\s:]+):(?:{_NUMBER})",
}
# Comments, SVMlight's marks, and the spaces among the labels of "3, 7 12:1".
_NOT_ENTRIES = re.compile(r"#.*|(qid|sid|cost):\S*|(?<=\d,) +(?=\d+(?![\d:]))")
_HEADER = re.compile(r"(\d+ \d+( \d+)?|Data|sep=.) *\n")  # the XML Repository's, LSHTC's, Excel's


def recognise(head: str, selection: Selection) -> str | None:
    """Return which of the two formats most lines are in, if any."""
    lines = [line.split()[1:] for line in _NOT_ENTRIES.sub("", head).splitlines()]
    lines = [entries[:9] for entries in lines if entries]
    if selection.columns and all(len(entries) == 1 for entries in lines):
        return None  # as likely an id and a time of day
    for format, entry in _ENTRIES.items():
        if 2 * sum(all(re.fullmatch(entry, e) for e in line) for line in lines) > len(lines):
            return format
    return None


def read_libsvm(path: Path, selection: Selection) -> Source:
    find_columns(path, selection.columns, ["keys"])
    # XGBoost's label:weight looks like the first entry of a line that has no label. But labels
    # are few, and ids usually ascend. The same "1:1" on every line is a model's bias.
    head = _NOT_ENTRIES.sub("", read_head(path))
    pairs = re.findall(r"(?m)^([-+.\d]+):\S+(?:[ \t]+(\d+):)?", head)
    labels = {"-1", "+1", "0", "1", *re.findall(r"(?m)^([^\s:]+)\s", head)}
    later = re.findall(r"[ \t](\d{1,20}):(?=\S+[ \t]+(\d{1,20}):)", head)
    ascend, firsts = all(int(a) < int(b) for a, b in later), {first for first, _ in pairs}
    bias = re.fullmatch(r"([01]:1(\.0*)?)( \1)+", " ".join(re.findall(r"(?m)^\S+", head)[1:]))
    weighted = (bool(pairs) and labels >= firsts and not bias) or any(
        not a.isdigit() or (b and ascend and int(a[:20]) >= int(b[:20])) for a, b in pairs
    )
    meaning = "label:weight" if weighted else "an id, in a line with no label"
    warning = f"In {path.name}, a first field with a colon is read as {meaning}."

    def records() -> Iterator[Records]:
        for rows, entries in _entries(path, "libsvm", weighted=weighted):
            yield Records([Bags(entries.offsets, entries.ids.field("id"))], rows.locate)

    return Source(("keys",), records, (0,), [warning] if pairs else [])


def read_libffm(path: Path, selection: Selection) -> Source:
    fields: set[int] = set()
    for _, entries in _entries(path, "libffm"):  # a field may first come on the last line
        fields.update(entries.ids.field("field").cast("int64").unique().to_pylist())
        if len(fields) > MAX_FIELDS:
            raise FileFormatError(f"{path} has more fields than the limit of {MAX_FIELDS:,}")
    if not fields:
        raise FileFormatError(f"{path} holds no lookups")
    found = sorted(fields)
    positions = find_columns(path, selection.columns, [str(field) for field in found])
    chosen = tuple(found[at] for at in positions) or tuple(found)

    def records() -> Iterator[Records]:
        # Each line has a bag for every field, so a block of many fields must be shorter.
        for rows, entries in _entries(path, "libffm", BLOCK_CHARACTERS // (len(chosen) // 64 + 1)):
            ids = Bags(entries.offsets, entries.ids.field("id"))
            fields = entries.ids.field("field").cast("int64").to_numpy()
            yield Records([ids.filter(fields == field) for field in chosen], rows.locate)

    return Source(tuple(map(str, chosen)), records, chosen)


def _entries(
    path: Path, format: str, characters: int | None = None, *, weighted: bool = False
) -> Iterator[tuple[Rows, Bags]]:
    shape = "id:value" if format == "libsvm" else "field:id:value"
    first_line = 2 if _HEADER.match(read_head(path)) else 1
    for rows in read_rows(path, BLANKS, first_line, _NOT_ENTRIES, characters):
        unlabelled = matches(rows.column(0), ":" if format == "libsvm" else ":.*:")
        cells = rows.without_first(weighted | ~unlabelled)
        entries = pc.extract_regex(cells.ids, f"^{_ENTRIES[format]}$")
        with blaming(rows.locate), by_sample(cells):
            refuse_any(np.asarray(entries.is_null()), cells.ids, f"{{}} is not {shape}")
        yield rows, Bags(cells.offsets, entries)
