"""The report of `analyze`."""

from collections.abc import Mapping, Sequence

from tierstore._base.sizes import format_size
from tierstore._planning.analysis import DRAM_SHARES, Analysis, HitCurve, TableAnalysis
from tierstore._planning.reports.document import (
    Chart,
    Document,
    ReportSection,
    counted,
    percent,
    trace_line,
)

_SHOWN_SHARES = (0.01, 0.05, 0.2, 0.5)
_CONCLUDING_SHARE = 0.05
_MOST_CHARTED_TABLES = 7


def describe(analysis: Analysis) -> Document:
    """Return what `analysis` found."""
    curve = analysis.hit_curves[0]
    point = curve.dram_share.index(_CONCLUDING_SHARE)
    sections = [_whole_model(analysis), _tables(analysis.tables)]
    if len(analysis.tables) > 1:
        sections.append(_each_table(analysis.tables))
    return Document(
        result=analysis,
        title="tierstore analyze",
        conclusion=(
            f"With {_CONCLUDING_SHARE:.0%} of the model in DRAM "
            f"({format_size(_CONCLUDING_SHARE * analysis.size_bytes)}) and {curve.page_rows}-row "
            f"pages, the best fixed placement serves {percent(curve.hindsight[point])} of the "
            f"lookups from DRAM; one learnt on the first half serves "
            f"{percent(curve.learnt[point])} of the second."
        ),
        context=[trace_line(analysis.trace, analysis.size_bytes)],
        sections=sections,
    )


def _whole_model(analysis: Analysis) -> ReportSection:
    curves = {f"{curve.page_rows}-row pages": curve for curve in analysis.hit_curves}
    hindsight = {name: curve.hindsight for name, curve in curves.items()}
    learnt = {name: curve.learnt for name, curve in curves.items()}
    return ReportSection(
        "Lookups served from DRAM, all tables together",
        [_cells(curve) for curve in analysis.hit_curves],
        charts=[
            _chart("Best fixed placement, in hindsight", hindsight, "model"),
            _chart("Learnt on the first half, counted on the second", learnt, "model"),
        ],
        notes=[
            "Each cell is the best fixed placement in hindsight / one learnt on the first half "
            "and counted on the second. A wide gap means drift, or too short a trace."
        ],
    )


def _tables(tables: Sequence[TableAnalysis]) -> ReportSection:
    rows = [
        {
            "table": table.name,
            "rows": f"{table.rows:,}{'' if table.rows_declared else '+'}",
            "size": format_size(table.size_bytes),
            "lookups": f"{table.lookups:,}",
            "rows\nread": f"{table.distinct_rows:,}",
            "bag\nmean": f"{table.bag_sizes.mean:.1f}",
            "bag\np99": f"{table.bag_sizes.p99:,}",
            "top\n1%": percent(table.skew.top_1_percent_share),
            "top\n10%": percent(table.skew.top_10_percent_share),
            "Zipf": "-" if table.skew.zipf_exponent is None else f"{table.skew.zipf_exponent:.2f}",
            "drift": "-" if table.drift is None else f"{table.drift:.0%}",
        }
        for table in tables
    ]
    notes = [
        "Top 1% and 10%: the share of lookups that go to the most read rows. Drift: the share of "
        "its hits that the hot set loses from one half of the trace to the next. "
        "A dash: too few reads to tell."
    ]
    if not all(table.rows_declared for table in tables):
        notes.append("A plus marks a lower bound: the table's true size was not declared.")
    return ReportSection("Tables", rows, notes=notes)


def _each_table(tables: Sequence[TableAnalysis]) -> ReportSection:
    busiest = sorted(tables, key=lambda table: -table.lookups)[:_MOST_CHARTED_TABLES]
    page_rows = tables[0].hit_curves[0].page_rows
    title = f"The busiest {counted(len(busiest), 'table')} in hindsight, {page_rows}-row pages"
    chart = _chart(title, {table.name: table.hit_curves[0].hindsight for table in busiest}, "table")
    rows = [{"table": each.name, **_cells(curve)} for each in tables for curve in each.hit_curves]
    return ReportSection("Lookups served from DRAM, each table alone", rows, charts=[chart])


def _cells(curve: HitCurve) -> dict[str, str]:
    points = zip(curve.dram_share, curve.hindsight, curve.learnt, strict=True)
    return {"page\nrows": str(curve.page_rows)} | {
        f"{share:.0%}\nin DRAM": f"{percent(hindsight)} / {percent(learnt):>5}"
        for share, hindsight, learnt in points
        if share in _SHOWN_SHARES
    }


def _chart(title: str, hit_shares: Mapping[str, Sequence[float]], whole: str) -> Chart:
    return Chart(
        title=title,
        x_label=f"DRAM, as a share of the {whole}",
        y_label="lookups served from DRAM",
        y_unit="share",
        lines={name: list(zip(DRAM_SHARES, y, strict=True)) for name, y in hit_shares.items()},
    )
