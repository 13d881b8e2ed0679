"""Ids as readers find them (integers or strings), turned into row numbers or 64-bit keys."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.jit import inline, jit
from tierstore.traces._core.blocks import Bags, Ints

_U = np.uint64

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
def by_sample(bags: Bags) -> Iterator[None]:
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


def parse_integers(strings: pa.Array, base: int = 10) -> tuple[NDArray[Any], ...]:
    """Return each string's number (two's complement, with no float in between), hash and kind."""
    data, offsets = string_buffers(strings)
    parsed = tuple(np.empty(len(strings), type_) for type_ in (_U, _U, np.uint8))
    _parse(np.require(data, requirements="W"), offsets, base, *parsed)
    return parsed


def to_keys(ids: Any) -> Ints:
    """Return a 64-bit key for each id. The integer 7 and the string "7" get the same."""
    if isinstance(ids, np.ndarray):
        return ids.astype(np.int64, copy=False)
    numbers, hashes, kinds = parse_integers(ids)
    return np.where((kinds == NUMBER) | (kinds == NEGATIVE), numbers, hashes).view(np.int64)


def to_rows(ids: Any, table: str, rows: int, modulo: bool) -> Ints:
    """Return the row of each id in a table of declared size."""
    if isinstance(ids, np.ndarray):
        unsigned = ids.dtype.kind == "u"
        numbers = ids.astype(_U if unsigned else np.int64, copy=False)
        if modulo:
            return (numbers % rows).view(np.int64)
    else:
        numbers, hashes, kinds = parse_integers(ids)
        if modulo:
            wrapped = (np.where(kinds == TEXT, hashes, numbers) % rows).view(np.int64)
            return np.where(kinds == NEGATIVE, numbers.view(np.int64) % rows, wrapped)
        numbers[kinds == TEXT] = rows
    refuse_any(
        numbers.view(_U) >= rows,
        ids,
        f"id {{}} is not a row of table {table!r}, which has {rows:,} rows; correct its rows in "
        "--tables, or set modulo = true there if ids are hashes or names",
    )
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
