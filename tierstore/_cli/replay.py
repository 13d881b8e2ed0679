"""``tierstore replay``."""

import dataclasses
from typing import Annotated

import typer

from tierstore._cli import planning as flags
from tierstore._cli import trace_options as reading
from tierstore._cli.output import JsonFlag, progress
from tierstore._planning.contenders import name_contenders
from tierstore._planning.replay import DEFAULT_POLICIES, replay
from tierstore._planning.reports.of_replay import describe
from tierstore._planning.scenario import SCALED_CACHE
from tierstore._planning.trials import sweep

SHARED_FLAGS = flags.shared_flags()


def command(
    context: typer.Context,
    traces: reading.Traces = None,
    policy: flags.Policies = None,
    set_: flags.Set = None,
    tier: flags.Tiers = None,
    dry: Annotated[bool, typer.Option("--dry", help="Placement only: allocate no rows.")] = False,
    as_json: JsonFlag = False,
    report: flags.Report = None,
) -> None:
    """Compare placement policies on a trace, or on a built-in generated one.

    The default policies are static, frequency and cxl-aware; interleave, lru and oracle are
    baselines. Throughput and latency are modelled. The kernel's time is measured.
    """
    flags.check_report_path(report)
    policies, options = flags.parse_policies(policy, DEFAULT_POLICIES), flags.parse_options(set_)
    contenders, given = name_contenders(policies, options), flags.Given(context, tier)
    trace = given.trace(traces)
    with progress("Replaying") as update:
        result = replay(
            trace, policies=policies, options=options, dry=dry, progress=update, **given.keywords
        )
    result, trials = given.noted_in(result), []
    if report is not None:
        with progress("Trying other sizes of DRAM") as update:
            trials = sweep(trace, result._scenario, contenders, update)
    if not traces:
        # The built-in model is small on purpose, and the report gives its cache with the machine.
        kept = tuple(line for line in result.warnings if not line.startswith(SCALED_CACHE))
        result = dataclasses.replace(result, warnings=kept)
    flags.show(result, describe(result, trials), as_json, report)
