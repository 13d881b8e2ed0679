"""``tierstore analyze``."""

from typing import Annotated, Any

from tierstore._cli import replay_options as flags
from tierstore._cli import trace_options as reading
from tierstore._cli.documents import show
from tierstore._cli.output import JsonFlag, progress
from tierstore._planning.analysis import analyze
from tierstore._planning.reports.of_analysis import describe
from tierstore._planning.settings import also_takes


@also_takes(flags.shared("dim", "dtype", "seed"))
def command(
    traces: reading.RequiredTraces,
    page_rows: Annotated[
        str, flags.option("--page-rows", "A,B", "The page sizes to draw curves for.")
    ] = "1,8,64",
    as_json: JsonFlag = False,
    report: flags.Report = None,
    **shared: Any,
) -> None:
    """Show each table's skew, bag sizes, drift, and hit share against DRAM size."""
    flags.check_report_path(report)
    page_sizes, given = flags.parse_page_sizes(page_rows), flags.Given(shared)
    trace = given.trace(traces)
    with progress("Counting") as update:
        result = analyze(trace, page_rows=page_sizes, progress=update, **given.settings)
    result = given.noted_in(result)
    show(result, describe(result), as_json, report)
