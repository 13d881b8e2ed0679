"""``cxl-aware`` beside the other policies: ``python -m benches.balance DATA``.

Every figure is modelled, on ``epyc9005-leo`` with migrations charged, and with no CPU cache unless
it says so.
"""

import dataclasses

import numpy as np

import tierstore
from benches.common import format_table
from benches.real_traces import data_folder, real_trace
from tierstore.hardware import best_split, load_profile, solve
from tierstore.traces import Trace, generate

POLICIES = ("static", "frequency", "lru", "interleave", "cxl-aware")
NAMES = ("MovieTweetings", "Online Retail", "Online Retail, by basket", "web07", "orm-night")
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


def growth(trace: Trace, percents=PERCENTS, **machine) -> tuple[float, float]:
    """Return ``cxl-aware``'s worst fall as DRAM grows, and its least ratio to ``frequency``."""
    runs = [speeds(trace, percent, ["cxl-aware", "frequency"], **machine) for percent in percents]
    ours, plain = np.array([[run["cxl-aware"], run["frequency"]] for run in runs]).T
    return float((1 - ours / np.maximum.accumulate(ours)).max()), float((ours / plain).min())


def main() -> None:
    folder = data_folder(__doc__)
    traces = {"built-in (generated)": generate()} | {n: real_trace(folder, n) for n in NAMES}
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
