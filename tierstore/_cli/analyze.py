"""``tierstore analyze``."""

from typing import Annotated

import typer

from tierstore._cli import planning as flags
from tierstore._cli import trace_options as reading
from tierstore._cli.output import JsonFlag, progress
from tierstore._planning.analysis import analyze
from tierstore._planning.reports.of_analysis import describe

SHARED_FLAGS = flags.shared_flags("dim", "dtype", "seed")


def command(
    context: typer.Context,
    traces: reading.RequiredTraces,
    page_rows: Annotated[
        str, flags.option("--page-rows", "A,B", "The page sizes to draw curves for.")
    ] = "1,8,64",
    as_json: JsonFlag = False,
    report: flags.Report = None,
) -> None:
    """Show each table's skew, bag sizes, drift, and hit share against DRAM size."""
    flags.check_report_path(report)
    page_sizes, given = flags.parse_page_sizes(page_rows), flags.Given(context)
    trace = given.trace(traces)
    with progress("Counting") as update:
        result = analyze(trace, page_rows=page_sizes, progress=update, **given.keywords)
    result = given.noted_in(result)
    flags.show(result, describe(result), as_json, report)
