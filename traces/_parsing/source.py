"""What a reader is asked for, and what it answers with. Each format is one such reader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierstore._base.errors import FileFormatError, InvalidValueError
from tierstore.traces._core.blocks import Block, RequestTimes
from tierstore.traces._core.declarations import Declaration
from tierstore.traces._core.names import find_column, find_columns, listing

_MAX_EMPTY_BAGS = 1 << 25


@dataclass(frozen=True)
class Selection:
    """The columns to read, each by name or by position."""

    columns: tuple[str, ...] = ()
    bag: str | None = None
    time: str | None = None
    declared: tuple[str, ...] = ()
    """The columns that table declarations name: the default where a file has no other."""

    @property
    def ordered(self) -> bool:
        return self.bag is not None or self.time is not None

    @property
    def names(self) -> tuple[str, ...]:
        ordering = (name for name in (self.bag, self.time) if name is not None)
        return (*(self.columns or self.declared), *ordering)


@dataclass(frozen=True)
class Records:
    """Consecutive records of a file: lines, or rows of a Parquet file."""

    block: Block
    locate: Callable[[int], str]
    """Says where a record is, such as ``"log.csv, line 12"``."""
    bag: Any = None
    time: Any = None
    """With `bag`: an Arrow array with a value for each record, if the column was selected."""


@dataclass
class Source:
    """One file, opened. Only a native file has more than the defaults after `warnings`."""

    features: tuple[str, ...]
    records: Callable[[], Iterator[Records]]
    positions: tuple[int, ...]
    """For each feature, the position of its column in the file."""
    warnings: list[str] = field(default_factory=list)
    declarations: tuple[Declaration, ...] = ()
    generated: str | None = None
    """What generated the trace, if anything did."""
    epochs: tuple[int, ...] = ()
    dropped_lookups: int = 0
    request_calls: float = 1.0
    times: RequestTimes | None = None


def choose_columns(
    path: Path,
    selection: Selection,
    names: Sequence[str],
    *,
    lists: Sequence[str] = (),
    ignored: Sequence[str] = (),
) -> tuple[tuple[int, ...], int | None, int | None, list[str]]:
    """Return the positions of the ids, of ``--bag`` and of ``--time``, and any warnings.

    Without ``--columns``, ids are in the declared columns and `lists`, or in the only column.
    """
    bag, time = (
        None if name is None else find_column(path, name, names)
        for name in (selection.bag, selection.time)
    )
    ids = find_columns(path, selection.columns or selection.declared, names)
    if selection.columns or (ids and not lists):
        return ids, bag, time, []
    others = [at for at, name in enumerate(names) if at not in (bag, time) and name not in ignored]
    defaults = others if len(others) == 1 else [at for at in others if names[at] in lists]
    if not (ids := tuple(sorted({*ids, *defaults}))):
        raise InvalidValueError(
            f"say with --columns which columns of {path} hold ids; it has {listing(names)}"
        )
    unread = listing([names[at] for at in others if at not in ids], 5)
    warning = f"The columns {unread} are not read as ids (see --columns)."
    return ids, bag, time, [warning] if unread else []


def check_empty_bags(path: Path, bags: int, lookups: int) -> None:
    """An empty bag may take no room in a file, but it takes time and disk to read."""
    if bags > _MAX_EMPTY_BAGS + 4096 * lookups:
        raise FileFormatError(
            f"{path} holds no lookups in almost all its bags: the limit is {_MAX_EMPTY_BAGS:,} "
            "empty bags, and 4,096 more for each lookup"
        )


def counting(path: Path, unit: str, before: int) -> Callable[[int], str]:
    """Return a `Records.locate` that counts from 1, for records that follow `before` others."""
    return lambda record: f"{path}, {unit} {before + record + 1}"
