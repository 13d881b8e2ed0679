"""Putting samples in order, for ``--bag``, ``--time`` and the recordings of several workers."""

import contextlib
import datetime
import functools
import pickle
import re
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.sizes import MIB
from tierstore.traces._ids import BadValue, holds, matches, refuse_any, show
from tierstore.traces._tables import KeyNumbers
from tierstore.traces._trace import Block, Ints, Jagged, RequestTimes, join_blocks, to_offsets

_MEMORY_BYTES = 16 * MIB
_RANGE_LOOKUPS = 1 << 21
_FENCE_RECORDS = 256
"""One key in this many is kept in memory, to choose the ranges."""

_NUMBER = r"^[+-]?(\d{1,30}([.,]\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,2})?$"
_GROUPED = r"^[1-9]\d{0,2},\d{3}$"  # the comma could be a decimal point, or part thousands
_YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d\d?)([/. -]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
# What dateutil may read: it would also make dates of "5.102,81" and "room 12".
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(rf"(?i)\d{{4}}[/. -]\d\d?[/. -]\d|\d{{8}}[T ]|{_MONTH}|^ 00:00$")
_TIME_OF_DAY = re.compile(
    r"(?i)(?:^|,? +|(?<=\d)T|(?<=/\d{4}):)"
    r"(2[0-3]|[01]?\d):([0-5]\d)(?::([0-5]\d)(?:[.,](\d{1,9}))?)?( ?[ap]m)?"
)
# JavaScript's "GMT+0200 (its name)" is ahead of UTC. dateutil would read it as POSIX does: behind.
_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC) ?([+-][\d:]+)( \(.*\))?")
_ZONE = r":\d\d(?: ?[AP]M)? (?P<zone>[A-Z]+?)[SD]?T(?: \d{4})?$"  # "P" of PST and PDT
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_LEAP_YEAR = datetime.datetime(1972, 1, 1)
_INVALID = np.iinfo(np.int64).min
_CASES = "not day first", "not month first", "either"
_DAY_NS = 86_400 * 10**9


class Sorter:
    """Takes records in file order, and gives samples in trace order. Ties keep file order.

    This is a distribution sort. Records wait in a spool, are spread over ranges of their sort key,
    and each range is sorted in memory. Only the table of bags grows with the trace.
    """

    def __init__(self) -> None:
        self._spool = Spool()
        self._bags = KeyNumbers()
        self._size = 0

    def add(self, block: Block, bag_keys: Ints | None, times: Ints | None) -> None:
        """Take records. `times` may have a row for each of two ways to read the time column."""
        zeros = np.zeros(block[0].samples, np.int64)
        bags = zeros if bag_keys is None else self._bags.add(bag_keys)
        columns = [bags, *np.broadcast_to(zeros if times is None else times, (2, len(zeros)))]
        self._size += sum(len(ids) + len(zeros) for _, ids in block)
        self._spool.put([*block, *map(Jagged.singles, columns)])

    def samples(self, reading: int) -> Iterator[Block]:
        """Yield the samples, ordered by that reading of the times."""
        ranks = self._rank_bags(reading) if self._bags.count else None

        def keyed() -> Iterator[tuple[Block, Ints]]:
            for *block, bags, first, second in self._spool:
                yield block, (first, second)[reading].ids if ranks is None else ranks[bags.ids]

        fences = [keys[::_FENCE_RECORDS].copy() for _, keys in keyed()]
        if not fences:
            return
        parts = np.array_split(np.sort(np.concatenate(fences)), self._size // _RANGE_LOOKUPS + 1)
        bounds = np.unique([part[0] for part in parts if len(part)])

        spread, ranges = Spool(), defaultdict(list)
        for block, keys in keyed():
            # A key that equals a bound has a range to itself, which needs no sorting: a column
            # of dates, with millions of records to each, still streams.
            slots = np.searchsorted(bounds, keys, "left") + np.searchsorted(bounds, keys, "right")
            order = np.argsort(slots, kind="stable")
            for members in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
                piece = [bags.take(members) for bags in (*block, Jagged.singles(keys))]
                ranges[int(slots[members[0]])].append(spread.put(piece))

        for slot, tickets in sorted(ranges.items()):
            if slot % 2 and ranks is None:
                yield from (spread.get(ticket)[:-1] for ticket in tickets)
            else:
                joined = join_blocks([spread.get(ticket) for ticket in tickets])
                order = np.argsort(joined[-1].ids, kind="stable")
                *block, (_, keys) = (bags.take(order) for bags in joined)
                if ranks is not None:  # the records of a bag become one sample
                    starts = np.concatenate([[0], np.flatnonzero(np.diff(keys)) + 1, [len(keys)]])
                    block = [Jagged(offsets[starts], ids) for offsets, ids in block]
                yield block

    def _rank_bags(self, reading: int) -> Ints:
        """Order bags by their earliest record, and then as first seen."""
        earliest = np.full(self._bags.count, np.iinfo(np.int64).max)
        for *_, bags, first, second in self._spool:
            np.minimum.at(earliest, bags.ids, (first, second)[reading].ids)
        ranks = np.empty_like(earliest)
        ranks[np.argsort(earliest, kind="stable")] = np.arange(len(ranks))
        return ranks


class Merged:
    """Requests in the order of their times. Ties keep the order of the files."""

    def __init__(self, recordings: Sequence[RequestTimes]) -> None:
        self._starts = np.cumsum([0, *(times.bounds[-1] for times in recordings)])
        time_ns = np.concatenate([times.time_ns for times in recordings])
        sizes = np.concatenate([np.diff(times.bounds) for times in recordings])
        order = np.argsort(time_ns, kind="stable")
        self._as_read = RequestTimes(time_ns, to_offsets(sizes))
        self.times = RequestTimes(time_ns[order], to_offsets(sizes[order]))

    def sort(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Put the samples, given file after file, in order. If they are so, return `blocks`."""
        if (np.diff(self._as_read.time_ns) >= 0).all():
            return blocks
        sorter, stop = Sorter(), 0
        for block in blocks:
            start, stop = stop, stop + block[0].samples
            sorter.add(block, None, self._time_of(np.arange(start, stop)))
        return sorter.samples(0)

    def epochs(self, as_read: Sequence[int]) -> list[int]:
        """Return the ends of epochs. Where recordings overlap, one alone sets the pace."""
        last_samples = np.array([end - 1 for end in as_read if end], np.int64)
        files = np.split(self._time_of(last_samples), last_samples.searchsorted(self._starts))
        ends_ns: list[int] = []
        for later in sorted(filter(len, files), key=min):
            ends_ns += (later[later > ends_ns[-1]] if ends_ns else later).tolist()
        return self.times.bounds[self.times.time_ns.searchsorted(ends_ns, "right")].tolist()

    def _time_of(self, samples: Ints) -> Ints:
        return self._as_read.time_ns[self._as_read.bounds.searchsorted(samples, "right") - 1]


class Spool:
    """Holds blocks in memory while they are few, and then in a temporary file with no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._tickets: list[int] = []
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Block]:
        return (self.get(ticket) for ticket in self._tickets)

    def put(self, block: Block) -> int:
        """Store `block`, and return the ticket that gets it back."""
        lengths = np.stack([bags.lengths for bags in block])
        ids = np.concatenate([bags.ids for bags in block], dtype=np.int64)
        with self._lock:
            self._tickets.append(ticket := self._file.seek(0, 2))
            pickle.dump((_narrowed(lengths), _narrowed(ids)), self._file, pickle.HIGHEST_PROTOCOL)
        return ticket

    def get(self, ticket: int) -> Block:
        with self._lock:
            self._file.seek(ticket)
            lengths, ids = pickle.load(self._file)
        ends = np.cumsum(lengths.sum(axis=1, dtype=np.int64))
        parts = np.split(ids.astype(np.int64, copy=False), ends[:-1])
        return [Jagged.from_lengths(*feature) for feature in zip(lengths, parts, strict=True)]


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    if array.min(initial=0) < 0:
        return array
    return array.astype(np.min_scalar_type(array.max(initial=0)))


class Clock:
    """Turns the time column of a whole trace into integers. Only their order matters.

    ``01/02/2024`` can be read day first or month first, and often only a later line tells which.
    So every value is read both ways, and `reading` decides at the end.
    """

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling
        self._kind = ""
        self._examples: dict[str, str] = {}
        self._zones: set[str | None] = set()
        self._days: set[tuple[int, int]] = set()

    def read(self, values: pa.Array, locate: Callable[[int], str]) -> Ints:
        """Return sort keys: one row of them, or one for day first and one for month first."""
        try:
            if pa.types.is_timestamp(values.type) and not values.null_count:
                return self._of_kind("date", values, _cast(values, pa.timestamp("ns")))
            strings = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")
        except pa.ArrowException as error:
            raise BadValue(f"cannot read the times from here on: {error}") from None
        refuse_any(np.asarray(pc.equal(strings, "")), strings, "the time is missing")
        if "%" in self._spelling:
            return self._read_spelled(strings, locate)
        with contextlib.suppress(pa.ArrowInvalid):
            return self._of_kind("number", strings, _number_keys(_cast(strings, pa.int64())))
        for zone in None, "UTC":
            with contextlib.suppress(pa.ArrowInvalid):
                return self._of_kind("date", strings, _cast(strings, pa.timestamp("ns", zone)))
        numeric = matches(strings, _NUMBER) & ~matches(strings, _GROUPED)
        if not numeric[0]:
            return self._of_kind("date", strings, self._read_spelled(strings, locate))
        refuse_any(~numeric, strings, "cannot read the time {} as a number")
        numbers = pc.replace_substring(strings, ",", ".").cast(pa.float64()).to_numpy()
        return self._of_kind("number", strings, _number_keys(numbers))

    def reading(self) -> int:
        """Return which row of the keys holds, now that every value has been seen."""
        not_day_first, not_month_first, either = map(self._examples.get, _CASES)
        if not_day_first and not_month_first:
            raise FileFormatError(
                f"the dates are written in two ways: {not_day_first} cannot be day first, "
                f"and {not_month_first} cannot be month first"
            )
        by_month = sorted(self._days, key=lambda pair: pair[1])
        if not (not_day_first or not_month_first) and sorted(self._days) != by_month:
            raise FileFormatError(
                f"{either} is an ambiguous date: it could be day first or month first, "
                "and the order of the samples depends on which; add day-first or month-first to "
                "the time column, as in --time COLUMN=day-first"
            )
        return int(bool(not_day_first))

    def _read_spelled(self, strings: pa.Array, locate: Callable[[int], str]) -> Ints:
        texts = (encoded := strings.dictionary_encode()).dictionary
        pairs = [_read_moment(text, self._spelling) for text in texts.to_pylist()]
        self._days |= {(first // _DAY_NS, second // _DAY_NS) for first, second in pairs}
        keys = np.array(pairs, np.int64).T[:, encoded.indices.to_numpy()]
        advice = "a number or a date; give its format, as in --time 'COLUMN=%d.%m.%y'"
        problem = f"cannot read the time {{}} as {self._spelling or advice}"
        refuse_any((keys == _INVALID).all(axis=0), strings, problem)
        for case, shown in zip(_CASES, [*(keys == _INVALID), keys[0] != keys[1]], strict=True):
            if shown[at := int(shown.argmax())]:
                self._examples.setdefault(case, f"{show(strings, at)} ({locate(at)})")
        if holds(texts, "T"):
            self._zones |= {*pc.extract_regex(texts, _ZONE).drop_null().field(0).unique().tolist()}
            if len(self._zones) > 1 and self._zones != {"GM", "B"}:  # BST is GMT in summer
                raise BadValue("the times name several zones; write offsets such as -0500")
        return keys

    def _of_kind(self, kind: str, values: pa.Array, keys: Ints) -> Ints:
        if self._kind not in ("", kind):
            raise BadValue(f"the time {show(values, 0)} is a {kind}, after {self._kind}s")
        self._kind = kind
        return keys


def _cast(values: pa.Array, type_: pa.DataType) -> Ints:
    values[:1].cast(type_)  # a failing cast is slow, so try one value first
    return values.cast(type_).cast(pa.int64()).to_numpy()


def _number_keys(numbers: NDArray[Any]) -> Ints:
    """Return keys in one order for whole nanoseconds since 1970 and for seconds with a fraction.

    One block cannot know which the next holds. Below 2^53 a number's key is the bits of its
    float64, and above, where floats would skip integers, keys go on in steps of one.
    """
    sizes, shift = np.abs(numbers), int(np.float64(1 << 53).view(np.int64)) - (1 << 53)
    too_large = (sizes >= (1 << 63) - shift) | (sizes < 0)
    refuse_any(too_large, numbers, "the time {} is too large")
    small, large = sizes.astype(np.float64).view(np.int64), sizes.astype(np.int64) + shift
    return np.where(numbers < 0, -1, 1) * np.where(sizes < 1 << 53, small, large)


def _read_moment(text: str, spelling: str) -> tuple[int, int]:
    """Read the day and the time of day apart: dateutil is slow, and days repeat."""
    if "%" in spelling or not (match := _TIME_OF_DAY.search(text)):
        return _read_date(text, spelling)
    hour, minute, second, fraction, half = match.groups("")
    hours = int(hour) % 12 + 12 * ("p" in half.lower()) if half else int(hour)
    seconds = 3600 * hours + 60 * int(minute) + int(second or 0)
    offset_ns = seconds * 10**9 + int(fraction.ljust(9, "0"))
    days = _read_date(f"{text[: match.start()]} 00:00{text[match.end() :]}".strip("[]"), spelling)
    day_first, month_first = (day if day == _INVALID else day + offset_ns for day in days)
    return day_first, month_first


@functools.lru_cache(4096)
def _read_date(text: str, spelling: str) -> tuple[int, int]:
    if "%" in spelling or not (match := _YEAR_LAST.search(text[:100])):
        return (_parse(text, spelling),) * 2
    first, separator, second, year = match.groups()
    if separator == "-" and len(year) == 2 and not spelling:
        return _INVALID, _INVALID  # the year could as well be the first of the three
    # Told that the day is first, dateutil would still swap the two where it had to.
    year = year if len(year) == 4 else f"{19 if year >= '69' else 20}{year}"
    rest = f"{text[: match.start()]} {text[match.end() :]}"
    day_first, month_first = (
        _parse(f"{year}-{month:0>2}-{day:0>2} {rest}") if int(month) <= 12 else _INVALID
        for day, month in ((first, second), (second, first))
    )
    chosen = {"day-first": (day_first,) * 2, "month-first": (month_first,) * 2}
    return chosen.get(spelling, (day_first, month_first))


def _parse(text: str, spelling: str = "") -> int:
    """Return nanoseconds since 1970, taking a time without a zone as UTC, or `_INVALID`."""
    try:
        if "%" in spelling:
            moment = datetime.datetime.strptime(text, spelling)
        elif len(text) <= 100 and re.search(r"\d", text) and _DATE.search(text):
            moment = parser.parse(
                _BEFORE_OFFSET.sub(r" \1", text), default=_LEAP_YEAR, tzinfos=_zone_seconds
            )
        else:
            return _INVALID
        moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
        nanoseconds = (moment - _EPOCH) // datetime.timedelta(microseconds=1) * 1000
    except (ValueError, ArithmeticError, re.error):
        return _INVALID
    return nanoseconds if abs(nanoseconds) < (1 << 63) - _DAY_NS else _INVALID


def _zone_seconds(name: str | None, offset_seconds: int | None) -> int:
    """A zone with only a name counts as UTC, or as an hour ahead in summer, whatever ours is."""
    summer = re.fullmatch("[A-Z]+DT|[CEW]EST|BST", name or "")
    return 3600 * bool(summer) if offset_seconds is None else offset_seconds
