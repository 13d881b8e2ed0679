"""``cxl-aware`` beside the other policies: ``python -m benches.balance DATA``.

Every figure is modelled, on ``epyc9005-leo`` with migrations charged, and with no CPU cache unless
it says so. The built-in trace is generated.
"""

import dataclasses

import numpy as np

import tierstore
from benches.common import format_table
from benches.real_traces import GENERATED, TRACES, chosen_traces
from tierstore._planning.contenders import Contender
from tierstore._planning.passes import run_pass
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Settings
from tierstore._planning.steps import read_epochs
from tierstore.hardware import best_split, load_profile, solve
from tierstore.traces import Trace

POLICIES = ("static", "frequency", "lru", "interleave", "cxl-aware")
PERCENTS = (1, 5, 20, 50, 75, 100)


def speeds(
    trace: Trace, percent: float, policies=POLICIES, cores: int = 128, cpu_cache: int | None = 0
) -> dict[str, float]:
    """Return each policy's throughput over that of all rows in DRAM."""
    run = tierstore.replay(
        trace, policies=policies, dram=f"{percent}%", cores=cores, cpu_cache=cpu_cache, dry=True
    )
    return {result.policy: result.modelled.relative_to_all_dram for result in run.results}


def best_speed(cores: int = 128) -> float:
    profile = dataclasses.replace(load_profile(), cores=cores)
    return best_split(profile).gb_per_s / solve(profile, [1, 0]).gb_per_s


def growth(trace: Trace, percents=PERCENTS, cpu_cache: int | None = 0, cores: int = 128):
    """Return ``cxl-aware``'s worst fall as DRAM grows, and its least ratio to ``frequency``."""
    scenario = Scenario.of(trace, Settings(cores=cores, cpu_cache=cpu_cache))
    contenders = [
        Contender(policy, policy, {}, dram_bytes=scenario.total_bytes * percent // 100)
        for policy in ("cxl-aware", "frequency")
        for percent in percents
    ]
    results = run_pass(scenario, read_epochs(trace, scenario), contenders)  # one pass for all
    ours, plain = np.reshape([r.modelled.relative_to_all_dram for r in results], (2, -1))
    return float((1 - ours / np.maximum.accumulate(ours)).max()), float((ours / plain).min())


def main() -> None:
    traces = chosen_traces(__doc__, [GENERATED, *TRACES])
    print("Modelled throughput over all rows in DRAM, with 20% DRAM and 128 cores")
    print(f"The last column has 100% DRAM, where the best split gives {best_speed():.2f}")
    rows = [
        [name, *speeds(trace, 20).values(), *speeds(trace, 100, ["cxl-aware"]).values()]
        for name, trace in traces.items()
    ]
    print(format_table(["trace", *POLICIES, "cxl-aware, 100%"], rows))

    print(f"\nAt {PERCENTS} percent DRAM: the worst fall, and the least ratio to frequency")
    machines = {"no cache": {}, "default cache": {"cpu_cache": None}, "8 cores": {"cores": 8}}
    rows = [
        [name, *("{:.1%}, {:.3f}".format(*growth(trace, **m)) for m in machines.values())]
        for name, trace in traces.items()
    ]
    print(format_table(["trace", *machines], rows))


if __name__ == "__main__":
    main()
