"""JSON Lines: an object on each line, whose values are ids or lists of ids."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from tierstore._base.errors import FileFormatError
from tierstore.traces._core.ids import BadValue, blaming
from tierstore.traces._parsing.cells import CellReader
from tierstore.traces._parsing.source import Records, Selection, Source, choose_columns
from tierstore.traces._parsing.text import BLOCK_CHARACTERS, read_blocks

# Numbers stay text, so that no id passes through a float.
_AS_TEXT = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read(path: Path, selection: Selection) -> Source:
    blocks = (objects for objects, _ in _objects(path, json.JSONDecoder()) if objects)
    first = next(blocks, [])
    items = [item for record in first for item in record.items()]
    names = list(dict.fromkeys(name for name, _ in items))
    lists = {name for name, value in items if type(value) is list}
    lists -= {name for name, value in items if type(value) is list and not _are_ids(value)}
    positions, bag, time, warnings = choose_columns(path, selection, names, lists=list(lists))
    features = tuple(names[at] for at in positions)
    if len(first) == 1 < len(features) and not selection.columns and not any(blocks):
        warnings.append(f"{path.name} is one object, read as one sample with a table for each key.")

    def records() -> Iterator[Records]:
        readers = {name: CellReader() for name in features}
        for objects, locate in _objects(path, _AS_TEXT):
            with blaming(locate):
                block = [reader.typed(_column(objects, name)) for name, reader in readers.items()]
                ordering = [
                    None if at is None else _column(objects, names[at]) for at in (bag, time)
                ]
            yield Records(block, locate, *ordering)

    return Source(features, records, positions, warnings=warnings)


def _are_ids(values: list[Any]) -> bool:
    """Lists of floats are dense features or weights, unless they are asked for by name."""
    return all(type(value) in (int, str, type(None)) for value in values)


def _objects(
    path: Path, decoder: json.JSONDecoder
) -> Iterator[tuple[list[dict[str, Any]], Callable[[int], str]]]:
    for first, text in read_blocks(path, BLOCK_CHARACTERS):
        objects, lines = [], []
        for number, line in enumerate(text.split("\n"), first):
            if (line := line.strip(" \t\ufeff\x1a")) and not line.startswith(("#", "//")):
                try:
                    objects.append({**decoder.decode(line)})
                except (ValueError, TypeError, RecursionError):
                    problem = "JSON Lines has one whole object on each line, and this is not one"
                    raise FileFormatError(f"{path}, line {number}: {problem}") from None
                lines.append(number)
        yield objects, lambda record, lines=lines: f"{path}, line {lines[record]}"  # type: ignore[misc]


def _column(objects: list[dict[str, Any]], name: str) -> pa.Array:
    values, type_ = [record.get(name) for record in objects], pa.string()
    if list in map(type, values):
        values, type_ = [v if type(v) is list else [v] for v in values], pa.list_(type_)
    try:
        return pa.array(values, type_)
    except (pa.ArrowException, UnicodeError):
        sound = [_are_ids(value if type(value) is list else [value]) for value in values]
        problem = f"{name!r} is not a number, a string of Unicode or a list of them"
        raise BadValue(problem, sound.index(all(sound))) from None
