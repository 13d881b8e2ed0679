"""What a report says, and in what words, apart from how it is shown.

All text is plain, never markup.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Unit = Literal["count", "share", "bytes", "rate", "ms"]


@dataclass(frozen=True)
class Series:
    """One line of a chart. Series of one name have one colour throughout a report."""

    name: str
    x: Sequence[float]
    y: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Lines on shared axes."""

    title: str
    x_label: str
    y_label: str
    x_unit: Unit
    y_unit: Unit
    series: Sequence[Series]
    log_x: bool = False
    markers: bool = False
    level: tuple[str, float] | None = None
    """A named horizontal line, such as a target."""
    point: tuple[str, float, float] | None = None
    """A named point, such as the recommended setting."""
    shade: tuple[str, float] | None = None
    """A named stretch from the left edge, such as the warm-up."""


@dataclass(frozen=True)
class Grid:
    """A table whose first `text_columns` are words and whose others are figures."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


@dataclass(frozen=True, kw_only=True)
class Section:
    """A heading and what stands under it. Charts appear only on a page."""

    heading: str
    code: str | None = None
    grid: Grid | None = None
    charts: Sequence[Chart] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Document:
    """A result for people: the conclusion first, then the evidence."""

    title: str
    conclusion: str
    context: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Section]
    settings: Sequence[tuple[str, str]] = ()


def printable(text: object) -> str:
    """Return `text` with control characters spelt out, so that no terminal or parser obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def percent(share: float | None) -> str:
    """Return a share such as ``"63.7%"``, or a dash for one that is not known."""
    return "-" if share is None else f"{share:.1%}"


def compact(value: float) -> str:
    """Return three significant digits with a decimal prefix, such as ``"512M"``."""
    value = float(f"{value:.3g}")
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= scale:
            return f"{value / scale:.3g}{prefix}"
    return f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    """Return ``"1 table"`` or ``"1,024 tables"``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def milliseconds(value: float) -> str:
    """Return a time to three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
