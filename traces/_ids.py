"""From ids as readers find them (integers or strings) to row numbers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.jit import inline, jit
from tierstore._base.sizes import next_power_of_two
from tierstore._keys.index import UsedRows
from tierstore.traces._blocks import Block, Ints, Jagged, count_lookups
from tierstore.traces._tables import Declaration, listing
from tierstore.traces._trace import Trace, TraceTable

_U = np.uint64
_MAX_BITMAP_ROWS = 1 << 32
_LOWER_BOUNDS = (
    "Sizes are lower bounds: a trace shows only the rows that it touched, and the true row count "
    "of {} is not declared (see --tables)."
)

UNDECODED = "\uffff"
"""Stands in text for a byte that is not UTF-8. Unicode keeps it for such uses."""
NOT_UTF8 = "is not UTF-8; save the file as UTF-8, or convert it with iconv -f WINDOWS-1252 -t UTF-8"

# What a string turned out to be. A padded number ("007") can be a row number, but as a name it
# differs from "7".
NUMBER, PADDED, NEGATIVE, TEXT = range(4)


class BadValue(Exception):
    """A whole file holds a value that cannot be used. Whoever knows the place reports it."""

    def __init__(self, problem: str, position: int = 0) -> None:
        super().__init__(problem)
        self.position = position


@contextlib.contextmanager
def blaming(locate: Callable[[int], str], column: str | None = None) -> Iterator[None]:
    """Turn a `BadValue` into an error that says where its record is."""
    try:
        yield
    except BadValue as bad:
        within = "" if column is None else f", column {column!r}"
        raise FileFormatError(f"{locate(bad.position)}{within}: {bad}") from None


@contextlib.contextmanager
def by_sample(bags: Jagged) -> Iterator[None]:
    """Turn the position of a `BadValue` among the ids of `bags` into that of its sample."""
    try:
        yield
    except BadValue as bad:
        bad.position = int(np.searchsorted(bags.offsets, bad.position, side="right")) - 1
        raise


def refuse_any(bad: NDArray[np.bool_], values: Any, problem: str) -> None:
    """Raise `BadValue` for the first of `values` that `bad` marks. It stands for ``{}``."""
    if bad.any():
        position = int(bad.argmax())
        raise BadValue(problem.replace("{}", show(values, position), 1), position)


def show(values: Any, position: int) -> str:
    """Return a value of a NumPy or Arrow array for a message: quoted if text, and short."""
    value = values[position]
    text = repr(value.item() if isinstance(value, np.generic) else value.as_py())
    return text if len(text) <= 60 else f"{text[:57]}..."


def string_buffers(strings: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """Return the bytes of `strings`, and the offsets that cut them apart."""
    strings = strings.cast(pa.large_binary())
    if not len(strings):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, strings.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def holds(strings: pa.Array, marks: Iterable[str]) -> bool:
    """Tell at memory speed whether the strings may have one of `marks`, to skip slower checks."""
    content = string_buffers(strings)[0].tobytes()
    return any(mark[0] in content and mark in content for mark in map(str.encode, marks))


def matches(strings: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(strings, pattern))


def parse_integers(strings: pa.Array, base: int = 10) -> tuple[NDArray[Any], ...]:
    """Return each string's number (two's complement, with no float in between), hash and kind."""
    data, offsets = string_buffers(strings)
    if strings.type in (pa.string(), pa.large_string()) and holds(strings, UNDECODED):
        shown = pc.replace_substring(strings, UNDECODED, "?")
        refuse_any(np.asarray(pc.not_equal(shown, strings)), shown, f"{{}} {NOT_UTF8}")
    parsed = tuple(np.empty(len(strings), type_) for type_ in (_U, _U, np.uint8))
    _parse(np.require(data, requirements="W"), offsets, base, *parsed)
    return parsed


def to_keys(ids: Any) -> Ints:
    """Return a 64-bit key for each id. The integer 7 and the string "7" get the same."""
    if isinstance(ids, np.ndarray):
        return ids.astype(np.int64, copy=False)
    numbers, hashes, kinds = parse_integers(ids)
    return np.where((kinds == NUMBER) | (kinds == NEGATIVE), numbers, hashes).view(np.int64)


def to_rows(ids: Any, table: Declaration, rows: int) -> NDArray[Any]:
    """Return the row of each id in a table of declared size."""
    if isinstance(ids, np.ndarray):
        if ids.min(initial=0) >= 0 and int(ids.max(initial=0)) < rows:
            return ids
        numbers = ids.astype(_U if ids.dtype.kind == "u" else np.int64, copy=False)
        if table.modulo:
            return (numbers % rows).view(np.int64)
    else:
        numbers, hashes, kinds = parse_integers(ids)
        if table.modulo:
            wrapped = (np.where(kinds == TEXT, hashes, numbers) % rows).view(np.int64)
            return np.where(kinds == NEGATIVE, numbers.view(np.int64) % rows, wrapped)
        numbers[kinds == TEXT] = rows
    problem = f"id {{}} is not a row of table {table.name!r}, which has {rows:,} rows"
    cure = "write ids as plain digits, correct its rows in --tables, or set modulo = true there"
    refuse_any(numbers.view(_U) >= rows, ids, f"{problem}; {cure} for hashes or names")
    return numbers.view(np.int64)


@inline
def mix(state: Any, value: Any) -> Any:
    """Return 64 well-mixed bits of both arguments, by SplitMix64's finaliser."""
    bits = _U(state) + (_U(value) + _U(1)) * _U(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> _U(27))) * _U(0x94D049BB133111EB)
    return bits ^ (bits >> _U(31))


@jit
def _parse(data: Any, offsets: Ints, base: int, numbers: Any, hashes: Any, kinds: Any) -> None:
    largest = _U(0xFFFFFFFFFFFFFFFF) // _U(base)
    for index in range(len(kinds)):
        start, stop = offsets[index], offsets[index + 1]
        negative = stop - start > 1 and data[start] == 45  # "-"
        first = start + negative
        number, digest, whole = _U(0), mix(stop - start, negative), stop > start
        for position in range(first, stop):
            byte = np.int64(data[position])
            digest = mix(digest, byte)
            digit = byte - 48 if byte <= 57 else (byte | 32) - 87 if byte >= 65 else -1
            grown = number * _U(base) + _U(digit)
            whole &= 0 <= digit < base and number <= largest and grown >= _U(digit)
            number = grown
        if not whole or (negative and number > _U(1) << _U(63)):
            kinds[index] = TEXT
        elif negative:
            kinds[index], number = NEGATIVE, _U(0) - number
        else:
            kinds[index] = PADDED if stop - start > 1 and data[start] == 48 else NUMBER
        numbers[index], hashes[index] = number, digest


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
