"""What a report says, apart from how it is shown, and the parts that several reports share.

All text is plain, never markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierstore._base.sizes import format_size
from tierstore._planning.results import Printable, Timeline, TraceSummary
from tierstore._planning.search import Trial

Unit = Literal["count", "share", "bytes", "ms"]
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Named lines on shared axes. A name has one colour throughout a report."""

    title: str
    x_label: str
    y_label: str
    y_unit: Unit
    lines: Mapping[str, Points]
    warmup_samples: int | None = None
    """If it is set, x counts samples. Otherwise x is a share of DRAM, on a logarithmic axis."""
    level: tuple[str, float] | None = None
    """A named horizontal line, such as a target."""
    point: tuple[str, float, float] | None = None
    """A named point, such as the recommended setting."""


@dataclass(frozen=True)
class ReportSection:
    """A heading and what stands under it. Charts appear only on a page."""

    heading: str
    rows: Sequence[Mapping[str, str | None]] = ()
    """A table's cells, by header. The first is a word, and the others are figures."""
    code: str | None = None
    charts: Sequence[Chart] = ()
    notes: Sequence[str] = ()

    def table(self) -> list[list[str]]:
        """Return the headers, and then each row. A column that is None throughout is left out."""
        headers = [key for key in self.rows[0] if any(row[key] is not None for row in self.rows)]
        return [headers, *([row[key] or "-" for key in headers] for row in self.rows)]


@dataclass(frozen=True, kw_only=True)
class Document:
    """A result for people: the conclusion first, then the evidence."""

    result: Printable
    title: str
    conclusion: str
    context: Sequence[str]
    sections: Sequence[ReportSection]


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


def trace_line(trace: TraceSummary, size_bytes: int) -> str:
    """Return what was read."""
    return (
        f"{'Generated trace, not real traffic' if trace.generated else 'Trace'}: "
        f"{counted(trace.tables, 'table')} of {format_size(size_bytes)}, "
        f"{counted(trace.samples, 'sample')}, {counted(trace.lookups, 'lookup')}, "
        f"{counted(trace.distinct_rows, 'distinct row')}."
    )


def model_line(settings: Mapping[str, Any]) -> str:
    """Return the machine that modelled figures are for."""
    cache_bytes = settings["cpu_cache_bytes"]
    return (
        f"Modelled machine: {settings['hardware']}, {counted(settings['cores'], 'core')}, "
        f"{f'{format_size(cache_bytes)} of' if cache_bytes else 'no'} CPU cache."
    )


def load_line(settings: Mapping[str, Any]) -> str:
    """Return the load that modelled figures are for."""
    samples = settings["request_samples"]
    size = f"requests of {samples:,.{0 if samples >= 10 or samples % 1 == 0 else 1}f} samples"
    if (calls := settings["request_calls"]) > 1:
        size += f" and {calls:.3g} calls"
    if (load := settings["samples_per_second"]) is None:
        return (
            f"No load is given (--samples-per-second): throughput is at saturation, and {size} are "
            "timed one at a time."
        )
    return f"Load: {compact(load)} samples a second, in {size}."


def timeline_charts(timelines: Mapping[str, Timeline], warmup_samples: int) -> list[Chart]:
    """Return the share of each tier but the last, and the migrations, over the trace."""

    def chart(title: str, y_label: str, y_unit: Unit, values: list[Sequence[float]]) -> Chart:
        lines = {
            name: list(zip(timeline.samples, y, strict=True))
            for (name, timeline), y in zip(timelines.items(), values, strict=True)
        }
        return Chart(
            title=title,
            x_label="samples replayed",
            y_label=y_label,
            y_unit=y_unit,
            lines=lines,
            warmup_samples=warmup_samples,
        )

    tiers = list(next(iter(timelines.values())).lookup_share)
    shares = [
        chart(
            f"Share of lookups served by {tier}, over time",
            "share of lookups",
            "share",
            [timeline.lookup_share[tier] for timeline in timelines.values()],
        )
        for tier in tiers[:-1] or tiers
    ]
    moved: list[Sequence[float]] = [timeline.bytes_moved for timeline in timelines.values()]
    return [*shares, chart("Migrations", "moved so far", "bytes", moved)]


def throughput_chart(
    trials: Sequence[Trial],
    settings: Mapping[str, Any],
    trace: TraceSummary,
    level: tuple[str, float],
    point: tuple[str, Trial] | None = None,
) -> Chart:
    """Return modelled throughput against the size of DRAM: a line for each policy and page size.

    The trials of each line come in ascending size.
    """
    size_bytes, lines = settings["size_bytes"], dict[str, list[tuple[float, float]]]()

    def place(trial: Trial) -> tuple[float, float]:
        return trial.dram_bytes / size_bytes, trial.modelled.lookups_per_second

    for trial in trials:
        if trial.dram_bytes:  # the axis is logarithmic
            lines.setdefault(trial.label, []).append(place(trial))
    return Chart(
        title=(
            f"Throughput at saturation against DRAM size (modelled on {settings['hardware']}"
            f"{', generated trace' if trace.generated else ''})"
        ),
        x_label=f"DRAM, as a share of the {format_size(size_bytes)} model",
        y_label="modelled lookups a second",
        y_unit="count",
        lines=lines,
        level=level,
        point=(point[0], *place(point[1])) if point and point[1].dram_bytes else None,
    )
