"""``tierstore plan``."""

import contextlib
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Annotated

import typer

from tierstore._base.errors import InvalidValueError
from tierstore._cli.output import progress
from tierstore._cli.planning import ReplayFlags, option, parse_page_sizes, parse_pairs
from tierstore._planning.choices import Target
from tierstore._planning.plan import DEFAULT_POLICIES, plan, servable_contenders
from tierstore._planning.reports.of_plan import describe

EXIT_UNREACHED = 1


@dataclass(kw_only=True)
class PlanCommand(ReplayFlags):
    """Find what to buy: DRAM alone, with CXL or with flash, and the least DRAM for each.

    The machine must hold the load. Unless a limit or a target is given, p99 may be 1.5 times that
    of DRAM alone, and 1 ms more with flash; with no load, the target is 95%. The default policies
    are frequency and cxl-aware. The exit status is 1 if no setting reaches the target.
    """

    max_request_ms: Annotated[
        float | None, option("--max-request-ms", "MS", "A limit on p99 request latency.")
    ] = None
    target: Annotated[
        str | None,
        option("--target", "SHARE", "A share of all-DRAM saturated throughput to reach."),
    ] = None
    max_latency_ns: Annotated[
        float | None,
        option("--max-latency-ns", "NS", "A limit on the loaded latency of each tier in use."),
    ] = None
    price: Annotated[
        list[str] | None,
        option("--price", "TIER=PRICE", "The price of a GB of dram, cxl or flash. Repeats."),
    ] = None
    page_sizes: Annotated[
        str | None,
        option("--page-rows", "A,B", "Sizes to try. Default: each table's own, 1, 8 and 64."),
    ] = None
    ray: Annotated[bool, typer.Option("--ray", help="Spread the search over Ray.")] = False

    def __call__(self) -> int:
        policies, options = self.policies(DEFAULT_POLICIES)
        # Checked now as well, so that a slip is not reported only after a long read.
        servable_contenders(policies, options)
        Target.checked(self.target, self.max_request_ms, self.max_latency_ns)
        settings, prices = self.settings(), _parse_prices(self.price)
        page_rows = None if self.page_sizes is None else parse_page_sizes(self.page_sizes)
        trace = self.trace()
        with _executor(self.ray) as executor, progress("Searching") as update:
            result = plan(
                trace,
                target=self.target,
                max_request_ms=self.max_request_ms,
                max_latency_ns=self.max_latency_ns,
                prices=prices,
                policies=policies,
                options=options,
                page_rows=page_rows,
                executor=executor,
                progress=update,
                **settings,
            )
        result = self.noted_in(result)
        self.show(result, describe(result))
        return EXIT_UNREACHED if result.recommendation is None else 0


command = PlanCommand


def _parse_prices(values: list[str] | None) -> dict[str, float] | None:
    pairs = parse_pairs("--price", "TIER=PRICE", values)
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
