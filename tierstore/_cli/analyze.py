"""``tierstore analyze``."""

from dataclasses import dataclass
from typing import Annotated

from tierstore._cli.output import progress
from tierstore._cli.planning import ReportFlags, option, parse_page_sizes
from tierstore._planning.analysis import analyze
from tierstore._planning.reports.of_analysis import describe


@dataclass(kw_only=True)
class AnalyzeCommand(ReportFlags):
    """Show each table's skew, bag sizes, drift, and hit share against DRAM size."""

    page_sizes: Annotated[
        str, option("--page-rows", "A,B", "The page sizes to draw curves for.")
    ] = "1,8,64"

    def __call__(self) -> None:
        page_rows, settings = parse_page_sizes(self.page_sizes), self.settings()
        trace = self.trace()
        with progress("Counting") as update:
            result = analyze(trace, page_rows=page_rows, progress=update, **settings)
        result = self.noted_in(result)
        self.show(result, describe(result))


command = AnalyzeCommand
