"""Columns, by the names that people type, and the tables that are declared for them."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierstore._base.checks import check_bool, check_choice, check_int
from tierstore._base.errors import FileFormatError, InvalidValueError, UnknownNameError
from tierstore._base.files import PathLike, check_path
from tierstore._base.formats import FORMATS
from tierstore._base.shapes import MAX_DIM, table_shape
from tierstore._base.sizes import MIB
from tierstore._base.text import read_toml

MAX_ROWS = 1 << 48
_SHAPE = "rows", "dim", "dtype", "page_rows"
KEYS = *_SHAPE, "columns", "modulo"
TYPE = re.compile(r"(?i):(token|float)([_ ]seq)?$")
"""What RecBole writes after the name of a column."""


def fold(name: str) -> str:
    """Return `name` without what varies between copies of a header: case, spaces and ``_-``."""
    name = unicodedata.normalize("NFKC", TYPE.sub("", name).lstrip("#") or name)
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name.casefold())


def is_position(name: str) -> bool:
    """Tell whether `name` is a position, or a range of them."""
    return re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?", name) is not None


def find_name(name: str, names: Sequence[str], path: object = "the trace") -> int | None:
    """Return the position of `name`, preferring the exact spelling."""
    found = [index for index, other in enumerate(names) if other == name] or [
        index
        for index, other in enumerate(names)
        if fold(other) == fold(name) and not fold(name).isdigit()  # "1-3" is not "13"
    ]
    if len(found) > 1:
        raise InvalidValueError(
            f"columns {found[0]} and {found[1]} of {path} are both named {name!r}; "
            "choose one by its position"
        )
    return found[0] if found else None


def find_column(path: Path, name: str, names: Sequence[str]) -> int:
    """Return the position of the column that `name` names or numbers."""
    if (index := find_name(name, names, path)) is not None:
        return index
    if re.fullmatch(r"[0-9]{1,9}", name) and int(name) < len(names):
        return int(name)
    raise UnknownNameError(f"{path} has no column {name!r}; its columns are {listing(names)}")


def find_columns(path: Path, wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the positions of columns, and of ranges such as ``1-3`` or ``C1-C26``."""
    positions: list[int] = []
    for name in wanted:
        span = re.fullmatch(r"([^-]+?) *- *([^-]+)", name)
        ends = span.groups() if span and find_name(name, names, path) is None else (name, name)
        first, last = (find_column(path, end, names) for end in ends)
        if first > last:
            raise InvalidValueError(f"the range of columns {name!r} runs backwards in {path}")
        positions += range(first, last + 1)
    if len(set(positions)) < len(positions):
        raise InvalidValueError(f"the columns {listing(wanted)} name one column of {path} twice")
    return positions


def listing(names: Sequence[str], most: int = 12) -> str:
    """Return the first few of `names`, for a message."""
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


@dataclass(frozen=True)
class Declaration:
    """One table, and the columns that read it."""

    name: str
    columns: tuple[str, ...]
    rows: int | None = None
    dim: int | None = None
    dtype: str | None = None
    page_rows: int | None = None
    modulo: bool = False
    lower_bound: bool = False
    """Ids are row numbers below `rows`, but the true table may be larger."""


def read_declarations(tables: PathLike | Mapping[str, Any]) -> tuple[Declaration, ...]:
    """Return the declarations in a TOML file, or in a mapping of the same shape."""
    if isinstance(tables, Mapping):
        return _parse(tables)
    document = read_toml(path := Path(check_path(tables)), 16 * MIB)
    try:
        return _parse(document)
    except (ValueError, TypeError) as error:
        raise FileFormatError(f"{path}: {error}") from None


def declare(name: object, settings: object, lower_bound: bool = False) -> Declaration:
    """Return one checked declaration."""
    if not isinstance(name, str) or not name:
        raise InvalidValueError(f"each table needs a name, not {name!r}")
    of = f"of table {name!r}"
    if not isinstance(settings, Mapping):
        example = "a section like [tables.item] with rows = 1000 below it"
        raise InvalidValueError(f"the settings {of} must be {example}, not {settings!r}")
    for key in settings:
        check_choice(f"a setting {of}", key, KEYS)
    rows, dim, dtype, page_rows, columns, modulo = map(settings.get, KEYS)
    modulo = modulo is not None and check_bool(f"modulo {of}", modulo)
    if rows is not None:
        rows = check_int(f"rows {of}", rows, int(modulo), MAX_ROWS)
    elif modulo:
        raise InvalidValueError(f"table {name!r} takes ids modulo its rows, so it needs rows")
    if dim is not None:
        dim = check_int(f"dim {of}", dim, 1, MAX_DIM)
    if dtype is not None:
        check_choice(f"dtype {of}", dtype, FORMATS)
    if page_rows is not None:
        page_rows = table_shape(1, 1, "fp32", page_rows).page_rows
    columns = [name] if columns is None else [columns] if type(columns) in (str, int) else columns
    if not (isinstance(columns, list | tuple) and {str, int} >= set(map(type, columns)) > set()):
        raise InvalidValueError(f"columns {of} must list names or positions, not {columns!r}")
    columns = tuple(map(str, columns))
    return Declaration(name, columns, rows, dim, dtype, page_rows, modulo, lower_bound)


def assign_tables(
    features: Sequence[str],
    positions: Sequence[int],
    stored: Sequence[Declaration],
    given: Sequence[Declaration],
    chosen: bool,
) -> tuple[list[Declaration], list[str]]:
    """Return the table of each feature, and the declared columns that are not among them.

    What the user gives overrides what the file stores. A declared column may go unread only if
    the features were `chosen`, from a model's many, and some other declaration applies.
    """
    by_column = {column: table for table in stored for column in table.columns}
    tables = [by_column.get(feature, Declaration(feature, (feature,))) for feature in features]
    nameless = len(features) == 1 and re.fullmatch(r"keys|table_0|column|\d+", features[0])
    claimed: dict[int, str] = {}
    overridden, unread = list(tables), []
    for table in given:
        found = {name: _features_named(name, features, positions, tables) for name in table.columns}
        indices = [index for named in found.values() for index in named]
        if nameless and len(given) == 1 and table.columns == (table.name,):
            indices = [0]  # the only column has no name of its own to go by
        else:
            unread += [name for name, named in found.items() if not named]
        if not indices:
            continue
        old = tables[indices[0]]
        kept = {key: getattr(old, key) for key in _SHAPE if getattr(table, key) is None}
        merged = dataclasses.replace(table, **kept, lower_bound=old.lower_bound and "rows" in kept)
        for index in indices:
            if claimed.setdefault(index, table.name) != table.name:
                raise InvalidValueError(
                    f"column {features[index]!r} is declared for both table "
                    f"{claimed[index]!r} and table {table.name!r}"
                )
            overridden[index] = merged
    if unread and not (chosen and claimed):
        raise UnknownNameError(
            f"--tables declares column {unread[0]!r}, but the id columns are {listing(features)}"
        )
    names = [table.name for table in dict.fromkeys(overridden)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidValueError(f"two tables are named {twice!r}; rename one in --tables")
    return overridden, unread


def _features_named(
    column: str, features: Sequence[str], positions: Sequence[int], tables: Sequence[Declaration]
) -> list[int]:
    if (index := find_name(column, features)) is not None:
        return [index]
    shared = [index for index, table in enumerate(tables) if table.name == column]
    placed = [index for index, at in enumerate(positions) if str(at) == column]
    return shared or [index for index in placed if not features[index].isdigit()]


def _parse(document: Mapping[str, Any]) -> tuple[Declaration, ...]:
    entries = document["tables"] if set(document) == {"tables"} else document
    if isinstance(entries, list) and all(isinstance(entry, Mapping) for entry in entries):
        return tuple(declare(entry.pop("name", None), entry) for entry in map(dict, entries))
    if isinstance(entries, Mapping) and entries:
        return tuple(declare(name, settings) for name, settings in entries.items())
    raise InvalidValueError("no table is declared; write a section like [tables.item]")
