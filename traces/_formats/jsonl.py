"""JSON Lines: an object on each line, whose values are ids or lists of ids."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tierstore._base.errors import FileFormatError
from tierstore.traces._formats.source import Records, Source, TraceFile
from tierstore.traces._ids import BadValue, blaming

_IDS = {str, type(None)}
_NOT_A_RECORD = (
    "JSON Lines has one whole object on each line, and this is not one: look for a stray comma, "
    "a wrong quote or a cut line, or convert a JSON array with jq -c '.[]'"
)


class _Fraction(str):
    """A number that was written as a float. Numbers stay text, so that no id loses digits."""


def fits(file: TraceFile) -> bool:
    """Other JSON fits too, so that it is refused as what it is."""
    pattern = r"""\s*+((#|//).*+\s*+)*+(\[\s*)?\{\s*(["'].*["']\s*:|\}\s*\{\s*")"""
    return bool(re.match(pattern, file.head))


def read(file: TraceFile) -> Source:
    blocks = (block for block in _objects(file) if block[0])
    head = list(itertools.islice(blocks, 2))
    items = [item for objects, _ in head[:1] for record in objects for item in record.items()]
    names = list(dict.fromkeys(name for name, _ in items))
    lists = {name for name, value in items if type(value) is list}
    # Lists of floats are dense features or weights, unless they are asked for by name.
    lists -= {name for name, value in items if type(value) is list and {*map(type, value)} - _IDS}
    if len(lists) > 1 and len(head) == len(head[0][0]) == 1 and not (file.wanted or file.format):
        raise FileFormatError(
            f"{file.path} is one object; pass --format jsonl if it is one sample with a table for "
            "each key; if its keys are samples, write an object on a line for each"
        )

    def records(positions: Sequence[int]) -> Records:
        for objects, locate in itertools.chain(head, blocks):
            with blaming(locate):
                yield [_column(objects, names[at]) for at in positions], locate

    return Source(records, names, [name for name in names if name in lists])


def _objects(file: TraceFile) -> Records:
    decoder = json.JSONDecoder(parse_int=str, parse_float=_Fraction, parse_constant=_Fraction)
    for first, text in file.text():
        objects, lines = [], []
        for number, line in enumerate(text.split("\n"), first):
            if (line := line.strip(" \t\ufeff\x1a")) and not line.startswith(("#", "//")):
                try:
                    objects.append({**decoder.decode(line)})
                except (ValueError, TypeError, RecursionError):
                    raise file.fault(number, _NOT_A_RECORD) from None
                lines.append(number)
        yield objects, lambda record, lines=lines: f"{file.path}, line {lines[record]}"  # type: ignore[misc]


def _column(objects: list[dict[str, Any]], name: str) -> pa.Array:
    values, type_ = [record.get(name) for record in objects], pa.string()
    if list in map(type, values):
        values, type_ = [v if type(v) is list else [v] for v in values], pa.list_(type_)
    try:
        return pa.array(values, type_)
    except (pa.ArrowException, UnicodeError):
        sound = [{*map(type, v if type(v) is list else [v])} <= {*_IDS, _Fraction} for v in values]
        problem = f"{name!r} is not a number, a string of Unicode or a list of them"
        raise BadValue(problem, sound.index(all(sound))) from None
