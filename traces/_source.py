"""What a reader is asked for, and what it answers with. Each format is one such reader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tierstore.traces._blocks import Block, RequestTimes
from tierstore.traces._declarations import Declaration


@dataclass(frozen=True)
class Selection:
    """The columns to read, each by name or by position."""

    columns: tuple[str, ...] = ()
    bag: str | None = None
    time: str | None = None
    declared: tuple[str, ...] = ()
    """The columns that table declarations name: the default where a file has no other."""

    @property
    def names(self) -> tuple[str, ...]:
        ordering = (name for name in (self.bag, self.time) if name is not None)
        return (*(self.columns or self.declared), *ordering)


@dataclass(frozen=True)
class Records:
    """Consecutive records of a file: lines, or rows of a Parquet file."""

    block: Block
    locate: Callable[[int], str]
    """Says where a record is, such as ``"line 12"``."""
    bag: Any = None
    time: Any = None
    """With `bag`: an Arrow array with a value for each record, if the column was selected."""


@dataclass
class Source:
    """One file, opened."""

    features: tuple[str, ...]
    records: Callable[[], Iterator[Records]]
    positions: tuple[int, ...]
    """For each feature, the position of its column in the file."""
    declarations: tuple[Declaration, ...] = ()
    generated: str | None = None
    """What generated the trace, if anything did."""
    epochs: tuple[int, ...] = ()
    dropped_lookups: int = 0
    times: RequestTimes | None = None
    warnings: list[str] = field(default_factory=list)
    close: Callable[[], None] = lambda: None


def counting(unit: str, before: int) -> Callable[[int], str]:
    """Return a `Records.locate` that counts from 1, for records that follow `before` others."""
    return lambda record: f"{unit} {before + record + 1}"
