"""``tierstore replay``."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

import typer

from tierstore._cli.output import progress
from tierstore._cli.planning import ReplayFlags, option
from tierstore._cli.trace_options import Traces
from tierstore._planning.contenders import name_contenders
from tierstore._planning.replay import DEFAULT_POLICIES, replay
from tierstore._planning.reports.of_replay import describe
from tierstore._planning.scenario import SCALED_CACHE
from tierstore._planning.trials import sweep


@dataclass(kw_only=True)
class ReplayCommand(ReplayFlags):
    """Compare placement policies on a trace, or on a built-in generated one.

    The default policies are static, frequency and cxl-aware; interleave, lru and oracle are
    baselines. Throughput and latency are modelled. The kernel's time is measured.
    """

    traces: Traces = None  # type: ignore[assignment]
    dram: Annotated[
        str | None, option("--dram", "SIZE", "Short for --tier dram=SIZE. Default: 5%.")
    ] = None
    page_rows: Annotated[
        int | None, option("--page-rows", "N", "A power of two. Default: as a store chooses.")
    ] = None
    dry: Annotated[bool, typer.Option("--dry", help="Placement only: allocate no rows.")] = False

    def __call__(self) -> None:
        policies, options = self.policies(DEFAULT_POLICIES)
        contenders, settings = name_contenders(policies, options), self.settings()
        trace = self.trace()
        with progress("Replaying") as update:
            result = replay(
                trace, policies=policies, options=options, dry=self.dry, progress=update, **settings
            )
        result, trials = self.noted_in(result), []
        if self.report is not None:
            with progress("Trying other sizes of DRAM") as update:
                trials = sweep(trace, result._scenario, contenders, update)
        if not self.traces:
            # The built-in model is small on purpose, and the report gives its cache anyway.
            kept = tuple(line for line in result.warnings if not line.startswith(SCALED_CACHE))
            result = dataclasses.replace(result, warnings=kept)
        self.show(result, describe(result, trials))


command = ReplayCommand
