"""Writes a `Document` as one HTML page that needs no other file, no script and no network."""

import base64
import io
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MultipleLocator, NullFormatter

from tierstore._base.files import explained, replacing
from tierstore._base.sizes import format_size, next_power_of_two
from tierstore._planning.reports.document import Chart, Document, Unit, compact, milliseconds
from tierstore._planning.results import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_DASHES = ("-", "--", ":", "-.")
_LONGEST_LABEL = 40

_FORMATS: dict[Unit, Callable[[float], str]] = {
    "count": compact,
    "share": lambda share: f"{share * 100:g}%",
    "bytes": format_size,
    "ms": milliseconds,
}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a table may be named $x$
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has glyphs for names that Matplotlib's font lacks
    "svg.hashsalt": "tierstore",  # the same result gives the same file
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


def write_page(document: Document, path: Path) -> None:
    """Write the page. If that fails, an earlier file at `path` is left whole."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["line"] = printable
    templates.filters["lines"] = lambda text: "\n".join(map(printable, text.split("\n")))
    painter = Painter()
    page = templates.get_template("page.html").render(
        document=document,
        settings=[("setting", "value"), *_settings_rows(document.result.settings)],
        draw=lambda chart: base64.b64encode(painter.draw(chart)).decode(),
    )
    with explained(f"cannot write {path}"), replacing(str(path)) as file:
        file.write(page.encode())


def _settings_rows(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a row for each setting, and for each entry of one that is a mapping."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}: {key}", _shown(item)) for key, item in value.items())
        else:
            yield name, _shown(value)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Painter:
    """Draws the charts of one report, keeping each name's colour from chart to chart."""

    def __init__(self) -> None:
        self._styles: dict[str, int] = {}

    def draw(self, chart: Chart, image_format: str = "svg") -> bytes:
        """Return the chart as the content of an ``svg`` or ``png`` file."""
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure(figsize=(8.6, 3.7), layout="constrained")
            axes = figure.add_subplot()
            self._draw_lines(axes, chart)
            _draw_marks(axes, chart)
            _draw_axes(axes, chart)
            image = io.BytesIO()
            figure.savefig(image, format=image_format, dpi=110, metadata={"Date": None})
        return image.getvalue()

    def _draw_lines(self, axes: Axes, chart: Chart) -> None:
        for name, points in chart.lines.items():
            dash, colour = divmod(self._styles.setdefault(name, len(self._styles)), len(_COLOURS))
            axes.plot(
                *zip(*points, strict=True),
                label=_label(name),
                color=_COLOURS[colour],
                linestyle=_DASHES[dash % len(_DASHES)],
                linewidth=1.6,
                marker="o" if chart.warmup_samples is None or len(points) == 1 else None,
                markersize=3.5,
            )


def _draw_marks(axes: Axes, chart: Chart) -> None:
    if chart.level is not None:
        name, y = chart.level
        axes.axhline(y, color="#333333", linestyle="--", linewidth=1, label=_label(name))
    if chart.point is not None:
        name, x, y = chart.point
        axes.plot(x, y, "o", color="#111111", fillstyle="none", markersize=11, label=_label(name))
    if chart.warmup_samples:
        axes.axvspan(0, chart.warmup_samples, color="#00000012", linewidth=0, label="warm-up")


def _draw_axes(axes: Axes, chart: Chart) -> None:
    axes.set_title(printable(chart.title), loc="left", fontsize=11, fontweight="bold")
    axes.set_xlabel(printable(chart.x_label))
    axes.set_ylabel(printable(chart.y_label))
    x_unit: Unit = "share" if chart.warmup_samples is None else "count"
    if x_unit == "share":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_xlim(left=0)
    top = 1.02 if chart.y_unit == "share" else max(axes.get_ylim()[1] * 1.04, 1)
    if chart.y_unit == "ms":  # an overloaded machine is thousands of times slower
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 100 else (1,)))
    else:
        axes.set_ylim(0, top)
    if chart.y_unit == "bytes":
        axes.yaxis.set_major_locator(MultipleLocator(next_power_of_two(int(top / 8))))
    for axis, unit in ((axes.xaxis, x_unit), (axes.yaxis, chart.y_unit)):
        axis.set_major_formatter(_formatter(unit))
        axis.set_minor_formatter(NullFormatter())
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def _formatter(unit: Unit) -> FuncFormatter:
    return FuncFormatter(lambda value, _: _FORMATS[unit](value))


def _label(name: str) -> str:
    text = printable(name)
    if len(text) > _LONGEST_LABEL:
        text = text[: _LONGEST_LABEL - 3] + "..."
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    return " " + text if text.startswith("_") else text
