"""`replay`: compares policies on a trace."""

import functools
from collections.abc import Sequence
from typing import Any

from tierstore._base.checks import check_bool
from tierstore._base.sizes import format_size
from tierstore._planning.contenders import Contender, Options, PolicySources, name_contenders
from tierstore._planning.inputs import Progress, TraceSource, as_trace, check_progress
from tierstore._planning.passes import check_dry_fits, run_pass
from tierstore._planning.real import RealStage, check_real_fits
from tierstore._planning.results import PolicyResult, Replay, TierSummary, TraceSummary
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Settings, also_takes, parameters
from tierstore._planning.steps import read_epochs
from tierstore.traces import Trace, generate

DEFAULT_POLICIES = ("static", "frequency", "cxl-aware")


@also_takes(parameters())
def replay(
    trace: TraceSource | None = None,
    *,
    policies: PolicySources = DEFAULT_POLICIES,
    options: Options | None = None,
    dry: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Replay:
    """Run each policy on a trace, with the engine that a live store uses.

    Parameters
    ----------
    trace
        A trace from `tierstore.traces`, or paths that need no options to be read. Default: a
        built-in generated workload.
    policies
        Names, classes or objects, as ``Store`` takes them, or a mapping from labels to those.
    options
        Options for each policy, such as ``{"interleave": {"weights": "3:1"}}``.
    dram
        The size of the first tier: bytes, ``"8GiB"``, or a share of all rows. Default: ``"5%"``.
    tiers
        Sizes by the name of the tier. A slower tier that is left out has as much as it needs.
        One named ``flash``, ``ssd`` or ``nvme`` is a drive, and the tiers given are then all.
    page_rows
        For every table. Default: as recorded, or else as ``Table`` chooses.
    samples_per_second
        The load. Default: as recorded, or else none: the tiers are then taken as saturated.
    request_samples
        The samples in a request. Default: as recorded, or else 128.
    batch
        The samples in an epoch. Default: the epochs of a recording, or else 1024.
    warmup
        The share of the trace that is not counted, rounded up to whole epochs. It is also the
        profile that ``static`` places pages by.
    dim, dtype
        For the tables whose rows the trace does not describe.
    hardware, cores, cpu_cache
        The modelled machine: a preset, a file or a profile, and changes to it. Unless it is given,
        the cache is at most 1% of the model.
    migration_budget
        The bytes that one epoch may move.
    seed
        For the built-in workload, the order of undeclared rows, and the policies.
    dry
        Allocate no rows and run no kernel. Only the measured figures are lost.
    progress
        Called with the samples done and their total.

    Examples
    --------
    >>> result = replay(policies=["frequency"], dram="10%", dry=True)
    >>> share = result.results[0].lookup_share["dram"]
    """
    given, dry, progress = (
        Settings.given(settings),
        check_bool("dry", dry),
        check_progress(progress),
    )
    contenders = name_contenders(policies, options)
    trace = generate(seed=given.seed) if trace is None else as_trace(trace, given.seed)
    scenario = Scenario.of(trace, given)
    contenders = [contender.fitted_to(scenario.profile) for contender in contenders]
    capacities = scenario.layout().capacity_bytes.tolist()
    results = (_run_dry if dry else _run_real)(trace, scenario, contenders, progress)
    return Replay(
        settings={
            "policies": [contender.name for contender in contenders],
            "options": {contender.name: contender.resolved_options() for contender in contenders},
            **scenario.settings,
            "dry": dry,
        },
        warnings=(
            *scenario.warnings,
            *_size_warnings(scenario, capacities[0]),
            *_overloads(scenario, results),
        ),
        trace=TraceSummary.of(trace),
        tiers=tuple(
            TierSummary(name=name, capacity_bytes=capacities[index], emulated=index > 0)
            for index, name in enumerate(scenario.tier_names)
        ),
        results=tuple(results),
        _scenario=scenario,
    )


def _run_dry(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[PolicyResult]:
    check_dry_fits(scenario, len(contenders))
    epochs = read_epochs(trace, scenario)
    return run_pass(scenario, epochs, contenders, on_samples=lambda n: progress(n, trace.samples))


def _run_real(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender], progress: Progress
) -> list[PolicyResult]:
    """Run one policy at a time: stores side by side would share memory and the CPU cache."""
    check_real_fits(scenario, trace)
    results: list[PolicyResult] = []

    def report(samples: int) -> None:
        progress(len(results) * trace.samples + samples, len(contenders) * trace.samples)

    open_stage = functools.partial(RealStage, trace)
    for contender in contenders:
        epochs = read_epochs(trace, scenario)
        results += run_pass(scenario, epochs, [contender], open_stage, report)
    return results


def _size_warnings(scenario: Scenario, dram_bytes: int) -> list[str]:
    page_bytes = min(shape.page_bytes for shape in scenario.shapes.values() if shape.rows)
    limits = {
        f"Tier {scenario.tier_names[0]!r}": (dram_bytes, "it stays empty"),
        "The migration budget": (scenario.budget_bytes, "nothing moves"),
    }
    return [
        f"{what} has {format_size(size)} and a page takes {format_size(page_bytes)}, so {effect}."
        for what, (size, effect) in limits.items()
        if 0 < size < page_bytes
    ]


def _overloads(scenario: Scenario, results: Sequence[PolicyResult]) -> list[str]:
    load = scenario.load.samples_per_second or 0
    return [
        f"With {result.policy} the machine holds {highest:,.0f} samples a second and the load is "
        f"{load:,.0f}, so its queue and its request latency grow for as long as the load lasts."
        for result in results
        if (highest := result.modelled.highest_samples_per_second) < load
    ]
