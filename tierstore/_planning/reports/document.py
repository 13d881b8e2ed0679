"""What a report says, apart from how it is shown, and the parts that several reports share.

All text is plain, never markup.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierstore._base.sizes import format_size
from tierstore._planning.results import Timeline, TraceSummary
from tierstore._planning.trials import Trial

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

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, str | None]]) -> "Grid":
        """Take each row's cells by header. A column that is None throughout is left out."""
        headers = [header for header in rows[0] if any(row[header] is not None for row in rows)]
        return cls(headers, [[row[header] or "-" for header in headers] for row in rows])


@dataclass(frozen=True, kw_only=True)
class ReportSection:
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
    sections: Sequence[ReportSection]
    settings: Sequence[tuple[str, str]] = ()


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


def list_settings(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a line for each setting, and for each entry of one that is a mapping."""
    lines = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            lines += [(f"{name}: {key}", _shown(item)) for key, item in value.items()]
        else:
            lines.append((name, _shown(value)))
    return lines


def timeline_charts(
    timelines: Mapping[str, Timeline], tiers: Sequence[str], warmup_samples: int
) -> list[Chart]:
    """Return the share of each tier but the last, and the migrations, over the trace."""

    def chart(title: str, y_label: str, y_unit: Any, values: list[Sequence[float]]) -> Chart:
        return Chart(
            title=title,
            x_label="samples replayed",
            y_label=y_label,
            x_unit="count",
            y_unit=y_unit,
            series=[
                Series(name, timeline.samples, y)
                for (name, timeline), y in zip(timelines.items(), values, strict=True)
            ],
            shade=("warm-up", warmup_samples),
        )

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
    """Return modelled throughput against the size of DRAM: a line for each policy and page size."""
    size_bytes = settings["size_bytes"]
    lines: dict[str, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: trial.dram_bytes):
        if trial.dram_bytes:  # the axis is logarithmic
            lines.setdefault(trial_label(trial), []).append(trial)
    mark = None
    if point is not None and point[1].dram_bytes:
        mark = point[0], point[1].dram_bytes / size_bytes, point[1].modelled.lookups_per_second
    return Chart(
        title=(
            f"Throughput at saturation against DRAM size (modelled on {settings['hardware']}"
            f"{', generated trace' if trace.generated else ''})"
        ),
        x_label=f"DRAM, as a share of the {format_size(size_bytes)} model",
        y_label="modelled lookups a second",
        x_unit="share",
        y_unit="rate",
        series=[
            Series(
                label,
                [trial.dram_bytes / size_bytes for trial in lines[label]],
                [trial.modelled.lookups_per_second for trial in lines[label]],
            )
            for label in dict.fromkeys(map(trial_label, trials))
            if label in lines
        ],
        log_x=True,
        markers=True,
        level=level,
        point=mark,
    )


def trial_label(trial: Trial) -> str:
    """Return the policy, and the page size unless it is the default."""
    return trial.policy + ("" if trial.page_rows is None else f", {trial.page_rows}-row pages")


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
