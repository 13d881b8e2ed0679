"""From a column of cells to bags of ids: lists, missing values, floats, and strings as numbers."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.jit import inline, jit
from tierstore.traces._trace import Ints, Jagged

_U = np.uint64
UNDECODED = "\uffff"
"""Stands in text for a byte that is not UTF-8. Unicode keeps it for such uses."""
NOT_UTF8 = "is not UTF-8; save the file as UTF-8, or convert it with iconv -f WINDOWS-1252 -t UTF-8"

# What a string turned out to be. A padded number ("007") can be a row number, but as a name it
# differs from "7".
NUMBER, PADDED, NEGATIVE, TEXT = range(4)

NO_LISTS = "none"
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"}
_MISSING = pa.array(MISSING)
_TEXT = pa.string(), pa.large_string(), pa.string_view()
_BINARY = pa.binary(), pa.large_binary()
_BRACKETED = r"(?s)^(\[.*\]|\{.*\}|\([^()]*,[^()]*\))$"
_NUMBERED = r"[\w.+-]*\d[\w.+-]*"
# Without brackets, "BANK CHARGES" and "Korea, Republic of" must stay whole.
_BARE_LIST = rf"\||\d\^|\x02|^\S*[,;]\S*$|^{_NUMBERED}([,;\s]+{_NUMBERED})+$"
_CONTROLS = "".join(map(chr, [0, 1, *range(3, 9), *range(14, 32)]))
_WRAPPED = r"^(?:array|tensor|c|List|WrappedArray|ArraySeq)\(\[?([^()\]]*)[^()]*\)$"
_MARKS = "-:/\\_~#&+*=@!$%>\x03、\uff0c"
_MARK = rf" ?[{re.escape(_MARKS)}]{{1,2}} ?"
_JOINED = rf"^({_MARK})?[A-Za-z]*\d+(({_MARK}[A-Za-z]*\d+)+|(\.\d+){{2,}})({_MARK})?$"
_PAIR = r"""(\w*\d['"]?: ?\d+|\w+['"]?: ?\d*\.\d+(e-\d+)?)"""
_WEIGHTED = rf"^\W*{_PAIR}([,;|^ ]\W*{_PAIR})+\W*$|^\d+:\d*\.\d+$"
_LONE = r"^[^\d]*\d*\W?$"
_LONG_FLOAT = r"^-?(\d{16,40}\.0+|\d\.\d+[eE](1[6-9]|[2-9]\d))$"
_GROUPED = r"^-?[1-9]\d{0,2}([, ]\d{3})+([.,]0+)?$"
_DECIMAL_COMMA = r"^-?\d+,0+$"
_SCIENTIFIC = r"^-?\d([.,]\d{1,40})?[eE]\+\d{1,2}$"
_LOST_DIGITS = "which may have lost its last digits; export ids as integers or text"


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


def choices(readings: Mapping[str, str]) -> str:
    """Return the end of a refusal: the flags for each reading, and when that one is right."""
    return "pass " + "; or ".join(f"{flags} if {case}" for flags, case in readings.items())


@dataclass
class CellReader:
    """Reads one column, a stretch at a time."""

    separator: str | None = None
    """What parts the ids in a cell, or `NO_LISTS`. If None, the cells must show it."""
    holds_lists: bool = False
    """Whether the column is known to have lists without brackets."""
    mark: str | None = None
    """One that is known to part ids, even words."""
    _mark_counts: set[int] = field(default_factory=set)
    _words_checked: bool = False

    def read(self, values: pa.Array | Jagged) -> Jagged:
        """Return the ids in an Arrow column of any type that can hold them."""
        if isinstance(values, Jagged):
            return values
        values = _plain(values)
        # Hive and Impala store text as binary. Hashes have control bytes, or are not UTF-8.
        if values.type in _BINARY and not holds(values, _CONTROLS):
            with contextlib.suppress(pa.ArrowInvalid):
                values = values.cast(pa.large_string())
        if values.type == pa.large_string():
            padded = holds(values, " \t\n\r\xa0\u3000")
            return self._text((pc.utf8_trim_whitespace(values) if padded else values).fill_null(""))
        if is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            bags = Jagged.from_lengths(lengths, _plain(values.flatten()))
        else:
            bags = Jagged.singles(values)
        if bags.ids.null_count or pa.types.is_floating(bags.ids.type):
            bags = bags.filter(~np.asarray(bags.ids.is_null(nan_is_null=True)))
        if bags.ids.type == pa.large_string():
            return _clean(bags)
        with by_sample(bags):
            return Jagged(bags.offsets, _to_ids(bags.ids))

    def _text(self, cells: pa.Array) -> Jagged:
        if self.separator == NO_LISTS:
            return _clean(Jagged.singles(cells))
        if self.separator is not None:
            bracketed = _bracketed(cells) if holds(cells, "[]{(") else np.zeros(len(cells), bool)
            cells = pc.replace_substring(cells, self.separator, "\x1f")
            return _clean(_split(cells, bracketed, bracketed))
        # What follows is true of a whole column, so a few cells can rule out UUIDs or URLs.
        few = cells[:: len(cells) // 64 + 1]
        if holds(cells, f"{_MARKS}.") and matches(few, f"{_JOINED}|{_LONE}").any():
            self._refuse_joined_numbers(cells)
        weighted = rf"{_WEIGHTED}|^{_PAIR}$" if self.holds_lists else _WEIGHTED
        if holds(few, ":") and matches(few, weighted).any():
            _refuse_weights(matches(cells, weighted), cells)
        if self.mark:
            cells = pc.replace_substring(cells, self.mark, "|")
        if holds(cells, "^\x02"):  # FuxiCTR's lists, and Hive's
            cells = pc.replace_substring_regex(cells, r"(\d)\^|\x02", r"\1|")
        listed = holds(cells, "[]{(|,; \t\n")
        bags = _clean(self._split_lists(cells) if listed else Jagged.singles(cells))
        if not self._words_checked and holds(bags.ids, ",;/^: ") and not holds(cells, "|[{"):
            self._words_checked = True
            if mark := _find_mark_between_words(set(bags.ids[:4096].to_pylist())):
                _refuse_as_ambiguous(matches(cells, re.escape(mark)), cells, mark)
        return bags

    def _split_lists(self, cells: pa.Array) -> Jagged:
        if holds(cells, "("):  # as NumPy, torch, R and Spark print lists
            cells = pc.replace_substring_regex(cells, _WRAPPED, r"[\1]")
        bracketed = _bracketed(cells)
        bare = matches(cells, _BARE_LIST) & ~bracketed
        # One cell cannot tell a list from a number with separators, but a column of them can.
        if bare.any() and not self.holds_lists:
            if matches(cells, f"{_DECIMAL_COMMA}|{_SCIENTIFIC}")[bare].all():
                return Jagged.singles(pc.replace_substring(cells, ",", "."))
            if matches(cells, _GROUPED)[bare].all() and not matches(cells, r"^\d{4}").any():
                _refuse_as_ambiguous(bare, cells, "," if holds(cells, ",") else " ")
            self.holds_lists = True
        if not (bracketed | bare).any():
            return Jagged.singles(cells)
        return _split(cells, bracketed, bracketed | bare)

    def _refuse_joined_numbers(self, cells: pa.Array) -> None:
        """Numbers joined by a mark are one id, such as a date, only if all have as many parts."""
        if not (joined := matches(cells, _JOINED)).any():
            return
        prefix, mark = re.findall(r"([A-Za-z]*)\d+([\W_]+)", cells[joined.argmax()].as_py())[0]
        joint, part = re.escape(mark), rf"{prefix}\d+"
        alike = matches(cells, f"^({joint})?{part}({joint}{part})*({joint})?$")
        if 2 * alike.sum() > np.count_nonzero(~_are_missing(cells)):
            self._mark_counts |= {*pc.count_substring(cells.filter(alike), mark).unique().tolist()}
            if len(self._mark_counts) > 1:
                _refuse_as_ambiguous(joined, cells, mark.strip())


def _refuse_weights(weighted: NDArray[np.bool_], cells: pa.Array) -> None:
    mark = re.findall(r"[,;|^]|$", cells[weighted.argmax()].as_py())[0] or " "
    advice = f"remove the weights, or pass --list-separator '{mark}' if each pair is one id"
    refuse_any(weighted, cells, f"{{}} may be id:weight; {advice}")


def _find_mark_between_words(ids: set[str]) -> str | None:
    """Return a mark that parts `ids` as lists, and not as it parts names or paths."""
    for mark in ",;/^:":  # in a list, what follows the mark in one cell comes first in another
        marked = [id_.partition(mark) for id_ in ids if mark in id_]
        if len(marked) > len(ids) / 10 and len({id_.count(mark) for id_ in ids}) > 1:
            starts = (ids | {first.strip() for first, _, _ in marked}) - {""}
            later = mark.join(rest for _, _, rest in marked).split(mark)
            if mostly(starts.__contains__, list(map(str.strip, later)), 0.25):
                return mark
    phrases = [id_.split() for id_ in ids if " " in id_]  # names share their words too
    return " " if len(phrases) > len(ids) / 10 and mostly(ids.issuperset, phrases, 0.25) else None


def has_bare_lists(cells: pa.Array) -> bool:
    possible = holds(cells, "|,; \t\n^\x02")
    return possible and bool((matches(cells, _BARE_LIST) & ~matches(cells, _BRACKETED)).any())


def _refuse_as_ambiguous(bad: NDArray[np.bool_], cells: pa.Array, mark: str) -> None:
    cases = {f"'{mark}'": "it is a list", NO_LISTS: "it is one id"}
    advice = choices({f"--list-separator {value}": case for value, case in cases.items()})
    refuse_any(bad, cells, f"{{}} is ambiguous; {advice}")


def whole_numbers(values: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return ids that were stored as floats, unless any may have lost digits."""
    whole = (np.abs(values) < 2.0**63) & (values == np.floor(values))
    refuse_any(~whole, values, "the id {} is not a whole number of 64 bits")
    large = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    refuse_any(large, values, f"the id {{}} is stored as {values.dtype}, {_LOST_DIGITS}")
    return values.astype(np.int64)


def is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _plain(values: pa.Array) -> pa.Array:
    """Return the same values without any encoding, and with one type for all text."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return values.cast(pa.large_string()) if values.type in _TEXT else values


def _to_ids(ids: pa.Array) -> object:
    if isinstance(ids, pa.ExtensionArray):  # such as a UUID
        ids = ids.storage
    type_ = ids.type
    if not len(ids):
        return np.empty(0, np.int64)
    if pa.types.is_integer(type_) or pa.types.is_boolean(type_):
        return ids.to_numpy(zero_copy_only=False)
    if pa.types.is_floating(type_):
        return whole_numbers(ids.to_numpy())
    if pa.types.is_decimal(type_):  # how Spark writes unsigned 64-bit integers
        return pc.replace_substring_regex(ids.cast(pa.string()), r"\.0+$", "")
    if type_ in _BINARY or pa.types.is_fixed_size_binary(type_):
        return ids
    raise BadValue(f"values of type {type_} cannot be ids")


def _bracketed(cells: pa.Array) -> NDArray[np.bool_]:
    bracketed = matches(cells, _BRACKETED)
    opened = matches(cells, r"^\[[^\]]*$") | matches(cells, r"^[^\[]*\d\]$")
    advice = f"it is cut short, or needs quotes; if it is one id, pass --list-separator {NO_LISTS}"
    refuse_any(opened, cells, f"the list {{}} lacks a bracket: {advice}")
    shortened = bracketed & matches(cells, r"[\s,]\.\.\.[\s,]")
    refuse_any(shortened, cells, "the list {} was shortened with ... when written")
    return bracketed


def _split(cells: pa.Array, bracketed: NDArray[np.bool_], listed: NDArray[np.bool_]) -> Jagged:
    """Split the `listed` cells at their punctuation, and every cell at each unit separator."""
    if listed.any():
        inner = pc.if_else(bracketed, pc.utf8_slice_codeunits(cells, 1, -1), cells)
        # NumPy prints ['a' 'b'] and [1 2]; spaces part ids only where nothing else does.
        inner = pc.replace_substring_regex(inner, r"""['"]\s+['"]""", ",")
        marked = pc.if_else(
            matches(inner, r"""[,;|'"\x1f]"""),
            pc.replace_substring_regex(inner, r"[,;|]", "\x1f"),
            pc.replace_substring_regex(inner, r"\s+", "\x1f"),
        )
        cells = pc.if_else(listed, marked, cells)
    lists = pc.split_pattern(cells, "\x1f")
    ids = pc.utf8_trim(lists.flatten(), " \t\n'\"")
    if holds(ids, "("):  # a list of NumPy's scalars
        ids = pc.replace_substring_regex(ids, r"^np\.\w+\((-?[\d.]+)\)$", r"\1")
    return Jagged(lists.offsets.to_numpy().astype(np.int64), ids)


def _are_missing(cells: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(cells, _MISSING.cast(cells.type)))


def _clean(bags: Jagged) -> Jagged:
    if (missing := _are_missing(bags.ids)).any():
        bags = bags.filter(~missing)
    ids = bags.ids
    if holds(ids, "+") and (scientific := matches(ids, _SCIENTIFIC)).any():
        with by_sample(chosen := bags.filter(scientific)):
            ids = pc.replace_with_mask(ids, scientific, _spell_out(chosen.ids))
    if holds(ids, "."):
        long = bags.filter(pc.binary_length(ids).to_numpy() > 17)
        floats = long.filter(matches(long.ids, _LONG_FLOAT))
        if len(floats.ids) and all(_may_be_rounded(number.as_py()) for number in floats.ids):
            with by_sample(floats):
                raise BadValue(f"the id {floats.ids[0]} was a float, {_LOST_DIGITS}")
    if holds(ids, [".0"]):
        # "17.000" is left alone: beside "17.850" it is seventeen thousand.
        pattern = r"^(-?\d+)\.(?:0{1,2}|0{4,})$|^(-?\d{4,}|0)\.000$"
        ids = pc.replace_substring_regex(ids, pattern, r"\1\2")
    return Jagged(bags.offsets, ids)


def _may_be_rounded(number: str) -> bool:
    """Tell whether a float64 too large to be an exact id could have been written so."""
    value = float(number)
    return abs(value) >= 2**53 and ("e" in number.lower() or Decimal(number) == value)


def _spell_out(ids: pa.Array) -> pa.Array:
    """Return ``1.785e+04`` as digits, if it still has all of them."""
    numbers = pc.replace_substring(ids, ",", ".").cast(pa.float64()).to_numpy()
    digits = pc.binary_length(pc.replace_substring_regex(ids, r"[eE].*|\D", "")).to_numpy()
    rounded = (np.abs(numbers) >= np.minimum(10.0**digits, 2.0**53)) | (numbers % 1 != 0)
    refuse_any(rounded, ids, f"the id {{}} is in scientific notation, {_LOST_DIGITS}")
    return pa.array(numbers.astype(np.int64)).cast(ids.type)


def mostly(test: Callable[[Any], object], values: Sequence[Any], share: float = 0.9) -> bool:
    return sum(map(bool, map(test, values))) > share * len(values)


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
