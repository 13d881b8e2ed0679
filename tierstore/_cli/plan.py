"""``tierstore plan``."""

import contextlib
from concurrent.futures import Executor
from typing import Annotated

import typer

from tierstore._base.errors import InvalidValueError
from tierstore._cli import planning as flags
from tierstore._cli import trace_options as reading
from tierstore._cli.output import JsonFlag, progress
from tierstore._planning.choices import Target
from tierstore._planning.plan import DEFAULT_POLICIES, plan, servable_contenders
from tierstore._planning.reports.of_plan import describe

EXIT_UNREACHED = 1
SHARED_FLAGS = flags.shared_flags(but=("dram", "page_rows"))


def command(
    context: typer.Context,
    traces: reading.RequiredTraces,
    max_request_ms: Annotated[
        float | None, flags.option("--max-request-ms", "MS", "A limit on p99 request latency.")
    ] = None,
    target: Annotated[
        str | None,
        flags.option("--target", "SHARE", "A share of all-DRAM saturated throughput to reach."),
    ] = None,
    max_latency_ns: Annotated[
        float | None,
        flags.option(
            "--max-latency-ns", "NS", "A limit on the loaded latency of each tier in use."
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        flags.option("--price", "TIER=PRICE", "The price of a GB of dram, cxl or flash. Repeats."),
    ] = None,
    policy: flags.Policies = None,
    set_: flags.Set = None,
    tier: flags.Tiers = None,
    page_rows: Annotated[
        str | None,
        flags.option("--page-rows", "A,B", "Sizes to try. Default: each table's own, 1, 8 and 64."),
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Spread the search over Ray.")] = False,
    as_json: JsonFlag = False,
    report: flags.Report = None,
) -> None:
    """Find what to buy: DRAM alone, with CXL or with flash, and the least DRAM for each.

    The machine must hold the load. Unless a limit or a target is given, p99 may be 1.5 times that
    of DRAM alone, and 1 ms more with flash; with no load, the target is 95%. The default policies
    are frequency and cxl-aware. The exit status is 1 if no setting reaches the target.
    """
    flags.check_report_path(report)
    policies, options = flags.parse_policies(policy, DEFAULT_POLICIES), flags.parse_options(set_)
    # Checked now as well, so that a slip is not reported only after a long read.
    servable_contenders(policies, options)
    Target.checked(target, max_request_ms, max_latency_ns)
    given, prices = flags.Given(context, tier), _parse_prices(price)
    page_sizes = None if page_rows is None else flags.parse_page_sizes(page_rows)
    trace = given.trace(traces)
    with _executor(ray) as executor, progress("Searching") as update:
        result = plan(
            trace,
            target=target,
            max_request_ms=max_request_ms,
            max_latency_ns=max_latency_ns,
            prices=prices,
            policies=policies,
            options=options,
            page_rows=page_sizes,
            executor=executor,
            progress=update,
            **given.keywords,
        )
    result = given.noted_in(result)
    flags.show(result, describe(result), as_json, report)
    if result.recommendation is None:
        raise typer.Exit(EXIT_UNREACHED)


def _parse_prices(values: list[str] | None) -> dict[str, float] | None:
    pairs = flags.parse_pairs("--price", "TIER=PRICE", values)
    try:
        return {tier: float(price) for tier, price in pairs.items()} or None
    except ValueError:
        raise InvalidValueError(
            f"--price takes plain numbers, like dram=4.5, not {values}"
        ) from None


def _executor(ray: bool) -> contextlib.AbstractContextManager[Executor | None]:
    if not ray:
        return contextlib.nullcontext()
    from tierstore.ray import RayExecutor

    return RayExecutor()
