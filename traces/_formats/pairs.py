"""Lines of LIBSVM's ``id:value``, LIBFFM's ``field:id:value`` or PaddleRec's ``slot:id``."""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tierstore._base.errors import FileFormatError
from tierstore.traces._formats.delimited import uncommented
from tierstore.traces._formats.source import BLOCK_CHARACTERS, Records, Rows, Source, TraceFile
from tierstore.traces._ids import blaming, by_sample, choices, matches, mostly, refuse_any
from tierstore.traces._tables import is_position
from tierstore.traces._trace import Jagged

MAX_FIELDS = 1024
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|-?inf"
_FRACTION = r"^[-+]?(\d*\.\d*([eE][-+]?\d+)?|\d+[eE]-\d+)$"
_LIBSVM, _LIBFFM, _SLOTS = "id:value", "field:id:value", "slot:id"
_BITS, _IDS, _FRACTIONS = range(3)
_ENTRIES = {
    _LIBSVM: rf"(?P<id>[^\s:,]+|[A-Za-z][^\s:]*):(?:{_NUMBER})",
    _LIBFFM: rf"0*(?P<field>\d{{1,9}}):(?P<id>[^\s:]+):(?:{_NUMBER})",
    _SLOTS: r'(?P<field>[^\s:,"]+):(?P<id>[^\s:,/]+)',
}
# Comments, SVMlight's marks, and the spaces among the labels of "3, 7 12:1".
_NOT_ENTRIES = re.compile(r"#.*|\b(qid|sid|cost):\S*|(?<=\d,) +(?=\d+(?![\d:]))")
_HEADER = re.compile(r"(\d+ \d+( \d+)?|Data|sep=.) *\n")  # the XML Repository's, LSHTC's, Excel's
# Cut at its space, "5,tea,2024-01-28 10:00:00" would pass for a label and an entry.
_TIMESTAMP = re.compile(r"(?<![\w:])(\d+[-/.]\w+[-/.]\d+|\d{8})[ T]\d\d?(:\d\d){1,2}(\.\d+)?$")
_TIME_OF_DAY = re.compile(r"[0-2]?\d(:[0-5]\d){1,2}(\.\d+)?")
_LABELS_OR_ENTRY = re.compile(r"[-+.,\deE]+|nan|NaN|.*:.*")


def fits_libsvm(file: TraceFile) -> bool:
    return _holds_values(file) and _is_weighted(file) is not None


def fits_either(file: TraceFile) -> bool:
    """Tell whether this is LIBSVM whose first field could be a label or an id."""
    return _holds_values(file) and _is_weighted(file) is None


def read_libsvm(file: TraceFile, weighted: bool | None = None) -> Source:
    if weighted is None and (weighted := _is_weighted(file)) is None:
        readings = {"weighted": "it is label:weight", "unlabelled": "it is id:value"}
        advice = choices({f"--format libsvm-{name}": case for name, case in readings.items()})
        raise FileFormatError(f"{file.path}: the first field could be a label or an id; {advice}")

    def records(_: object) -> Records:
        for rows, entries in _entries(file, _LIBSVM, labelled=bool(weighted)):
            yield [Jagged(entries.offsets, entries.ids.field("id"))], rows.locate

    return Source(records)


read_weighted = functools.partial(read_libsvm, weighted=True)
read_unlabelled = functools.partial(read_libsvm, weighted=False)


def _holds_values(file: TraceFile) -> bool:
    """Unlike a slot, an id of LIBSVM has one value in a line."""
    if {*file.columns} - {"keys", "0"} or not _fits(file, _LIBSVM):  # it has one column
        return False
    lines = [set(line[1:]) for line in _lines(file)]
    repeats = any(len({entry.partition(":")[0] for entry in line}) < len(line) for line in lines)
    return not (repeats and fits_slots(file))


def _is_weighted(file: TraceFile) -> bool | None:
    """Tell XGBoost's ``label:weight`` from the first entry of a line that has no label."""
    lines = [[entry.partition(":") for entry in line] for line in _lines(file) if ":" in line[0]]
    firsts = {line[0][0] for line in lines}
    if not any(re.fullmatch(_NUMBER, first) for first in firsts):
        return False
    if not all(map(str.isdecimal, firsts)) or re.search(r"(?m)^\S+:\S+\s+qid:", file.head):
        return True
    # Nobody writes weights that are all 1, and labels are not found among the ids.
    unweighted = all(re.fullmatch(r"1(\.0*)?", line[0][2]) for line in lines)
    as_ids = (firsts - {"0", "1"}) & {key for line in lines for key, _, _ in line[1:]}
    return False if (unweighted and firsts != {"0", "1"}) or len(as_ids) > 9 else None


def fits_libffm(file: TraceFile) -> bool:
    return _fits(file, _LIBFFM)


def read_libffm(file: TraceFile) -> Source:
    fields = list(_survey(file, _LIBFFM))
    return Source(functools.partial(_by_field, file, _LIBFFM, fields), fields, fields)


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
    kinds, lists = _survey(file, _SLOTS), []
    if not file.wanted:
        labels = [name for name in ("click", "label") if kinds.get(name) == _BITS]  # PaddleRec's
        lists = [slot for slot, kind in kinds.items() if kind != _FRACTIONS and slot not in labels]
        first = _lines(file)[0][0].partition(":")[0]
        if first in lists and kinds[first] == _BITS and lists[1:]:
            cases = {"a label": [slot for slot in lists if slot != first], "an id": lists}
            readings = {f"--columns {shlex.quote(','.join(cases[c]))}": f"it is {c}" for c in cases}
            raise FileFormatError(f"{file.path}: {first!r} is always 0 or 1; {choices(readings)}")
    return Source(functools.partial(_by_field, file, _SLOTS, list(kinds)), list(kinds), lists)


def _fits(file: TraceFile, shape: str) -> bool:
    """Tell whether, in most lines, all that follows the first field has this shape.

    Raise if it has, but the lines may as well be columns, and no option says that they are.
    """
    lines, entry = [line[:10] for line in _lines(file) if line[1:]], re.compile(_ENTRIES[shape])
    untimed = (line for line in lines if line[2:] or not _TIMESTAMP.search(" ".join(line)))
    fitting = [line for line in untimed if all(map(entry.fullmatch, line[1:]))]
    if file.ordering or 2 * len(fitting) <= len(lines):
        return False
    doubt = None if shape == _SLOTS else _sign_of_columns(fitting)
    is_chosen = file.columns and (doubt or all(map(is_position, file.columns)))
    if is_chosen and all(len(line) == 2 for line in lines):
        return False  # as likely an id and a time of day
    if doubt:
        readings = {
            f"--format {'libsvm' if shape == _LIBSVM else 'libffm'}": f"it holds lines of {shape}",
            "--format delimited": "it holds columns, and choose among them with --columns",
        }
        raise FileFormatError(f"{file.path}: {doubt}; {choices(readings)}")
    return True


def _sign_of_columns(lines: list[list[str]]) -> str | None:
    """Return what suggests that the colons are in the cells of a log, if anything does."""
    if mostly(_TIME_OF_DAY.fullmatch, [field for line in lines for field in line if ":" in field]):
        return f"{lines[0][1]!r} could be a time of day"
    words = [first for first, *_ in lines if not _LABELS_OR_ENTRY.fullmatch(first)]
    return f"{words[0]!r} may be no label" if 2 * len(words) > len(lines) else None


@functools.lru_cache(1)  # the test of each format asks
def _lines(file: TraceFile) -> list[list[str]]:
    """Return the first fields of the first lines."""
    lines = file.head.split("\n")[_first_line(file) - 1 :] if ":" in file.head else []
    return [fields for line in lines if (fields := _entries_only(line).split(None, 100)[:100])]


def _first_line(file: TraceFile) -> int:
    return 1 + bool(_HEADER.match(file.head) if file.header is None else file.header)


def _entries_only(text: str) -> str:
    marks = "#", "id:", "cost:", ", "
    return _NOT_ENTRIES.sub("", text) if any(mark in text for mark in marks) else text


def _survey(file: TraceFile, shape: str) -> dict[str, int]:
    """Return what each field holds: names as first seen, then numbers in order.

    This reads the whole file, since a field may first come on the last line.
    """
    kinds: dict[str, int] = {}
    for _, entries in _entries(file, shape):
        fields, ids = entries.ids.field("field"), entries.ids.field("id")
        found = {_BITS: fields}
        if shape == _SLOTS:
            found[_IDS] = fields.filter(~matches(ids, "^[01]$"))
            found[_FRACTIONS] = fields.filter(matches(ids, _FRACTION))
        for kind, names in found.items():
            kinds |= {name: max(kind, kinds.get(name, kind)) for name in names.unique().tolist()}
        if len(kinds) > MAX_FIELDS:
            raise FileFormatError(f"{file.path} has more fields than the limit of {MAX_FIELDS:,}")
    if not kinds:
        raise FileFormatError(f"{file.path} holds no lookups")
    return {n: kinds[n] for n in sorted(kinds, key=lambda n: int(n[:20]) if n.isdecimal() else -1)}


def _by_field(file: TraceFile, shape: str, fields: list[str], positions: Sequence[int]) -> Records:
    chosen = pa.array([fields[at] for at in positions])
    # Each line has a bag for every field, so a block of many fields must be shorter.
    for rows, entries in _entries(file, shape, BLOCK_CHARACTERS // (len(chosen) // 64 + 1)):
        ids = Jagged(entries.offsets, entries.ids.field("id"))
        at = pc.index_in(entries.ids.field("field"), chosen).fill_null(-1).to_numpy()
        yield [ids.filter(at == index) for index in range(len(chosen))], rows.locate


def _entries(
    file: TraceFile, shape: str, size: int = 0, *, labelled: bool = False
) -> Iterator[tuple[Rows, Jagged]]:
    # To PaddleRec, "qid" is a slot like any other.
    rewrite = uncommented if shape == _SLOTS else _entries_only
    for rows in file.rows(_first_line(file), rewrite=rewrite, size=size):
        unlabelled = matches(rows.column(0), ":.*:" if shape == _LIBFFM else ":")
        cells = rows.without_first(labelled | ~unlabelled)
        entries = pc.extract_regex(cells.ids, f"^{_ENTRIES[shape]}$")
        with blaming(rows.locate), by_sample(cells):
            refuse_any(np.asarray(entries.is_null()), cells.ids, f"{{}} is not {shape}")
        yield rows, Jagged(cells.offsets, entries)
