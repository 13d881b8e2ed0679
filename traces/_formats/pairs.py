"""Lines of LIBSVM's ``id:value``, LIBFFM's ``field:id:value`` or PaddleRec's ``slot:id``."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tierstore._base.errors import FileFormatError
from tierstore.traces._blocks import Bags
from tierstore.traces._formats.cells import matches
from tierstore.traces._formats.source import BLOCK_CHARACTERS, Records, Source, TraceFile, choices
from tierstore.traces._formats.text import BLANKS, Rows, read_rows, without_comments
from tierstore.traces._ids import blaming, by_sample, refuse_any
from tierstore.traces._tables import find_columns, is_position

MAX_FIELDS = 1024
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|-?inf"
_FRACTION = r"^[-+]?(\d*\.\d*([eE][-+]?\d+)?|\d+[eE]-\d+)$"
_LIBSVM, _LIBFFM, _SLOTS = "id:value", "field:id:value", "slot:id"
_ENTRIES = {
    _LIBSVM: rf"(?P<id>[^\s:,]+|[A-Za-z][^\s:]*):(?:{_NUMBER})",
    _LIBFFM: rf"0*(?P<field>\d{{1,9}}):(?P<id>[^\s:]+):(?:{_NUMBER})",
    _SLOTS: r'(?P<field>[^\s:,"]+):(?P<id>[^\s:,/]+)',
}
# Comments, SVMlight's marks, and the spaces among the labels of "3, 7 12:1".
_NOT_ENTRIES = re.compile(r"#.*|\b(qid|sid|cost):\S*|(?<=\d,) +(?=\d+(?![\d:]))")
_HEADER = re.compile(r"(\d+ \d+( \d+)?|Data|sep=.) *\n")  # the XML Repository's, LSHTC's, Excel's


def libsvm(weighted: bool | None) -> tuple[Callable[..., Source], Callable[..., bool]]:
    """Return a reader and its test. `weighted` says whether a first ``a:b`` is a label."""

    def fits(file: TraceFile) -> bool:
        if not _fits(file, _LIBSVM) or (_repeats_slots(file) and fits_slots(file)):
            return False
        return (weighted is None) != (_is_weighted(file) is None)

    def read(file: TraceFile) -> Source:
        find_columns(file.path, file.options.columns, ["keys"])
        if (labelled := _is_weighted(file) if weighted is None else weighted) is None:
            readings = {
                "--format libsvm-weighted": "it is label:weight",
                "--format libsvm-unlabelled": "it is id:value",
            }
            problem = f"the first field could be a label or an id; {choices(readings)}"
            raise FileFormatError(f"{file.path}: {problem}")

        def records() -> Iterator[Records]:
            for rows, entries in _entries(file, _LIBSVM, labelled=labelled):
                yield Records([Bags(entries.offsets, entries.ids.field("id"))], rows.locate)

        return Source(records)

    return read, fits


def _is_weighted(file: TraceFile) -> bool | None:
    """Tell XGBoost's ``label:weight`` from the first entry of a line that has no label."""
    lines = _lines(file)
    keys = [[entry.partition(":")[0] for entry in line] for line in lines if ":" in line[0]]
    firsts, later = {first for first, *_ in keys}, {key for _, *rest in keys for key in rest}
    if not any(re.fullmatch(_NUMBER, first) for first in firsts):
        return False
    numbers = [[int(key[:20]) for key in line if key.isdecimal()] for line in keys]
    ascend = [all(line[at:] == sorted(set(line[at:])) for line in numbers) for at in (0, 1)]
    if not all(map(str.isdecimal, firsts)) or re.search(r"(?m)^\S+:\S+\s+qid:", file.head):
        return True
    if ascend == [False, True] and any(line[2:] for line in numbers):
        return True  # only the first fields break the order of the ids
    labels = {"0", "1", *(line[0] for line in lines)}
    unweighted = all(re.search(r":1(\.0*)?$", line[0]) for line in lines if ":" in line[0])
    if unweighted and len(firsts) == 1:
        return False  # a model's bias
    return False if firsts - labels and (unweighted or firsts & later) else None


def fits_libffm(file: TraceFile) -> bool:
    return _fits(file, _LIBFFM)


def read_libffm(file: TraceFile) -> Source:
    fields = _list_fields(file, _LIBFFM)
    positions = find_columns(file.path, file.options.columns, fields)
    return _by_field(file, _LIBFFM, fields, positions or range(len(fields)), [])


def fits_slots(file: TraceFile) -> bool:
    """Tell whether the right sides could be ids: not fractions, and not a few counts."""
    lines = _lines(file) if _fits(file, _SLOTS) else []
    pairs = [entry.partition(":")[::2] for line in lines for entry in line if ":" in entry]
    dense = {slot for slot, value in pairs if re.match(_FRACTION, value)}
    ids = {pair for pair in pairs if pair[0] not in dense and pair[1] not in ("0", "1")}
    if not ids or 2 * len(dense) > len({slot for slot, _ in pairs}) + 1:
        return False
    if all(re.fullmatch(_ENTRIES[_SLOTS], line[0]) for line in lines):
        return True
    many = len({value for _, value in ids}) > len({slot for slot, _ in pairs})
    return all(re.fullmatch(_NUMBER, line[0]) for line in lines) and many


def read_slots(file: TraceFile) -> Source:
    dense: set[str] = set()
    varied: set[str] = set()

    def classify(entries: pa.Array) -> None:
        slots, values = entries.field("field"), entries.field("id")
        dense.update(slots.filter(matches(values, _FRACTION)).unique().to_pylist())
        varied.update(slots.filter(~matches(values, "^[01]$")).unique().to_pylist())

    slots, lists = _list_fields(file, _SLOTS, classify), []
    if not file.options.names:
        first = _lines(file)[0][0].partition(":")[0]
        labels = {"click", "label"} - varied  # PaddleRec's names for it
        lists = [slot for slot in slots if slot not in dense | labels]
        if first in lists and first not in varied and lists[1:]:
            without, whole = (
                shlex.quote(",".join(s for s in lists if s != n)) for n in (first, "")
            )
            readings = {
                f"--columns {without}": "it is a label",
                f"--columns {whole}": "it is an id",
            }
            problem = f"the first slot, {first!r}, is always 0 or 1; {choices(readings)}"
            raise FileFormatError(f"{file.path}: {problem}")
    positions, _, _, warnings = file.choose_columns(slots, lists=lists)
    return _by_field(file, _SLOTS, slots, positions, warnings)


def _fits(file: TraceFile, shape: str) -> bool:
    """Tell whether, in most lines, all that follows the first field has this shape."""
    lines, columns = [line[1:10] for line in _lines(file) if line[1:]], file.options.columns
    if columns and all(map(is_position, columns)) and all(len(line) == 1 for line in lines):
        return False  # as likely an id and a time of day
    entry = re.compile(_ENTRIES[shape])
    return 2 * sum(all(map(entry.fullmatch, line)) for line in lines) > len(lines)


def _repeats_slots(file: TraceFile) -> bool:
    """Tell whether a line has several values for one left side, which LIBSVM does not allow."""
    entries = [set(line[1:]) for line in _lines(file)]
    return any(len({entry.partition(":")[0] for entry in line}) < len(line) for line in entries)


def _lines(file: TraceFile) -> list[list[str]]:
    """Return the first fields of the first lines."""
    lines = file.head.split("\n")[_first_line(file) - 1 :] if ":" in file.head else []
    return [fields for line in lines if (fields := _entries_only(line).split(None, 100)[:100])]


def _first_line(file: TraceFile) -> int:
    header = file.options.header
    return 1 + bool(_HEADER.match(file.head) if header is None else header)


def _entries_only(text: str) -> str:
    marks = "#", "id:", "cost:", ", "
    return _NOT_ENTRIES.sub("", text) if any(mark in text for mark in marks) else text


def _list_fields(
    file: TraceFile, shape: str, visit: Callable[[pa.Array], object] = len
) -> list[str]:
    """Return names as first seen, then numbers in order. One may first come on the last line."""
    fields: dict[str, None] = {}
    for _, entries in _entries(file, shape):
        fields |= dict.fromkeys(entries.ids.field("field").unique().to_pylist())
        if len(fields) > MAX_FIELDS:
            raise FileFormatError(f"{file.path} has more fields than the limit of {MAX_FIELDS:,}")
        visit(entries.ids)
    if not fields:
        raise FileFormatError(f"{file.path} holds no lookups")
    return sorted(fields, key=lambda name: int(name[:20]) if name.isdecimal() else -1)


def _by_field(
    file: TraceFile, shape: str, fields: list[str], positions: Sequence[int], warnings: list[str]
) -> Source:
    chosen = tuple(fields[at] for at in positions)

    def records() -> Iterator[Records]:
        # Each line has a bag for every field, so a block of many fields must be shorter.
        for rows, entries in _entries(file, shape, BLOCK_CHARACTERS // (len(chosen) // 64 + 1)):
            ids = Bags(entries.offsets, entries.ids.field("id"))
            at = pc.index_in(entries.ids.field("field"), pa.array(chosen)).fill_null(-1).to_numpy()
            block = [ids.filter(at == index) for index in range(len(chosen))]
            yield Records(block, rows.locate)

    places = tuple(int(fields[at]) if shape == _LIBFFM else at for at in positions)
    return Source(records, chosen, places, warnings)


def _entries(
    file: TraceFile, shape: str, characters: int | None = None, *, labelled: bool = False
) -> Iterator[tuple[Rows, Bags]]:
    # To PaddleRec, "qid" is a slot like any other.
    rewrite = without_comments if shape == _SLOTS else _entries_only
    for rows in read_rows(file, BLANKS, _first_line(file), rewrite, characters):
        unlabelled = matches(rows.column(0), ":.*:" if shape == _LIBFFM else ":")
        cells = rows.without_first(labelled | ~unlabelled)
        entries = pc.extract_regex(cells.ids, f"^{_ENTRIES[shape]}$")
        with blaming(rows.locate), by_sample(cells):
            refuse_any(np.asarray(entries.is_null()), cells.ids, f"{{}} is not {shape}")
        yield rows, Bags(cells.offsets, entries)
