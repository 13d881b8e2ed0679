"""A trace's tables: the columns that read each, what is declared of it, and its ids' rows."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_choice, check_int
from tierstore._base.errors import FileFormatError, InvalidValueError, UnknownNameError
from tierstore._base.files import PathLike, check_path
from tierstore._base.formats import FORMATS
from tierstore._base.jit import jit
from tierstore._base.shapes import MAX_DIM, table_shape
from tierstore._base.sizes import MIB, next_power_of_two
from tierstore._base.text import read_toml
from tierstore._keys.index import UsedRows
from tierstore.traces._ids import NEGATIVE, TEXT, mix, parse_integers, refuse_any, to_keys
from tierstore.traces._trace import Block, Ints, Jagged, Trace, TraceTable, count_lookups

MAX_ROWS = 1 << 48
_SHAPE = "rows", "dim", "dtype", "page_rows"
KEYS = *_SHAPE, "columns", "modulo"
TYPE = re.compile(r"(?i):(token|float)([_ ]seq)?$")
"""What RecBole writes after the name of a column."""
_MAX_BITMAP_ROWS = 1 << 32
_LOWER_BOUNDS = (
    "Sizes are lower bounds: a trace shows only the rows that it touched, and the true row count "
    "of {} is not declared (see --tables)."
)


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

    def to_rows(self, ids: Any) -> NDArray[Any]:
        """Return the row of each id or, if the table's size is not declared, its key."""
        if (rows := self.rows) is None:
            return to_keys(ids)
        if isinstance(ids, np.ndarray):
            if ids.min(initial=0) >= 0 and int(ids.max(initial=0)) < rows:
                return ids
            numbers = ids.astype(np.uint64 if ids.dtype.kind == "u" else np.int64, copy=False)
            if self.modulo:
                return (numbers % rows).view(np.int64)
        else:
            numbers, hashes, kinds = parse_integers(ids)
            if self.modulo:
                wrapped = (np.where(kinds == TEXT, hashes, numbers) % rows).view(np.int64)
                return np.where(kinds == NEGATIVE, numbers.view(np.int64) % rows, wrapped)
            numbers[kinds == TEXT] = rows
        problem = f"id {{}} is not a row of table {self.name!r}, which has {rows:,} rows"
        cure = "write ids as plain digits, correct its rows in --tables, or set modulo = true there"
        refuse_any(numbers.view(np.uint64) >= rows, ids, f"{problem}; {cure} for hashes or names")
        return numbers.view(np.int64)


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


class Numbering:
    """Sees a trace once, in order, and then knows its tables.

    A table of declared size arrives as row numbers. Any other arrives as keys, which `add`
    numbers as first seen and `to_rows` then shuffles: left in that order, the hot rows would lie
    side by side and flatter every page size.
    """

    def __init__(self, feature_tables: Sequence[Declaration]) -> None:
        self.samples = self.lookups = 0
        self._readers: dict[Declaration, list[int]] = {table: [] for table in feature_tables}
        for feature, table in enumerate(feature_tables):
            self._readers[table].append(feature)
        index_of = {table: index for index, table in enumerate(self._readers)}
        self._features = tuple(index_of[table] for table in feature_tables)
        self._seen = {
            t: KeyNumbers() if t.rows is None or t.rows > _MAX_BITMAP_ROWS else UsedRows(t.rows)
            for t in self._readers
        }
        self._distinct = dict.fromkeys(self._readers, 0)
        self._shuffles: dict[int, Ints] = {}

    def add(self, block: Block) -> Block:
        """Count `block`, and return it with each key replaced by its number."""
        self.samples += block[0].samples
        self.lookups += count_lookups(block)
        numbered = list(block)
        for table, features in self._readers.items():
            if isinstance(seen := self._seen[table], UsedRows):
                for rows in (np.require(block[at].ids, np.int64, ["C", "W"]) for at in features):
                    self._distinct[table] += seen.mark(rows, used=True)
                continue
            numbers = _number(seen, [block[at] for at in features])
            self._distinct[table] = seen.count
            if table.rows is None:
                for at, ids in zip(features, numbers, strict=True):
                    numbered[at] = Jagged(block[at].offsets, ids)
        return numbered

    def finish(self, seed: int = 0, *, warnings: Iterable[str], **fields: Any) -> Trace:
        """Choose the rows, and return the trace, which has these other `fields`."""
        self._seen, tables = {}, []
        for index, (table, distinct) in enumerate(self._distinct.items()):
            if table.rows is None:
                shuffle = np.random.default_rng([seed, index]).permutation(distinct)
                self._shuffles |= dict.fromkeys(self._readers[table], shuffle)
            shape = table.rows or distinct, table.dim, table.dtype, table.page_rows
            declared = table.rows is not None and not table.lower_bound
            tables.append(TraceTable(table.name, *shape, declared, distinct))
        if unsized := listing([table.name for table in tables if not table.declared], 3):
            warnings = *warnings, _LOWER_BOUNDS.format(unsized)
        fields |= {"samples": self.samples, "lookups": self.lookups, "features": self._features}
        return Trace(tables=tuple(tables), warnings=tuple(warnings), **fields)

    def to_rows(self, block: Block) -> Block:
        """Return a block that `add` returned, with row numbers throughout."""
        return [
            Jagged(bags.offsets, self._shuffles[at][bags.ids]) if at in self._shuffles else bags
            for at, bags in enumerate(block)
        ]


class KeyNumbers:
    """Numbers 64-bit keys from 0, in the order in which they are first seen."""

    _STEP = 1 << 16
    """Keys added between checks for room, so that the table's size follows the distinct keys."""

    def __init__(self) -> None:
        self._slots = np.zeros((0, 2), np.int64)  # a key, and its number plus one
        self.count = 0

    def add(self, keys: Ints) -> Ints:
        """Return the number of each key."""
        numbers = keys.astype(np.int64)
        for part in np.split(numbers, range(self._STEP, len(keys), self._STEP)):
            if (least := (self.count + len(part)) * 3 // 2 + 1) > len(self._slots):
                used = self._slots[self._slots[:, 1] > 0]
                known = np.empty(self.count, np.int64)
                known[used[:, 1] - 1] = used[:, 0]
                self._slots = np.zeros((next_power_of_two(least), 2), np.int64)
                _number_in_place(self._slots, 0, known)
            self.count = _number_in_place(self._slots, self.count, part)
        return numbers


def _number(index: KeyNumbers, features: list[Jagged]) -> list[Ints]:
    if len(features) == 1:
        return [index.add(features[0].ids)]
    # Sample by sample, or the numbers would depend on where the blocks happen to be cut.
    samples = np.concatenate([np.arange(bags.samples).repeat(bags.lengths) for bags in features])
    keys = np.concatenate([bags.ids for bags in features], dtype=np.int64)
    order = samples.argsort(kind="stable")
    keys[order] = index.add(keys[order])
    return np.split(keys, np.cumsum([len(bags.ids) for bags in features])[:-1])


@jit
def _number_in_place(slots: Ints, count: int, keys: Ints) -> int:
    mask = len(slots) - 1
    for position in range(len(keys)):
        key = keys[position]
        slot = np.int64(mix(0, key)) & mask
        while slots[slot, 1] != 0 and slots[slot, 0] != key:
            slot = (slot + 1) & mask
        if slots[slot, 1] == 0:
            count += 1
            slots[slot, 0], slots[slot, 1] = key, count
        keys[position] = slots[slot, 1] - 1
    return count
