"""``cxl-aware`` beside the other policies: ``python -m benches.balance DATA``.

Every figure is a modelled throughput over that of all rows in DRAM, with moves charged. The
built-in trace is generated.
"""

import numpy as np

import tierstore
from benches.common import format_table
from benches.real_traces import GENERATED, TRACES, chosen_traces
from tierstore.hardware import best_split, load_profile, solve
from tierstore.traces import Trace

POLICIES = ("static", "frequency", "cxl-aware")
PERCENTS = (1, 5, 20, 50, 75, 100)
SHOWN_PERCENT = {"epyc9005-leo": 20, "narrow-cxl": 75}
HOSTS = {"with its CPU cache": {"cpu_cache": None}, "on 8 cores": {"cores": 8}}
TOO_LONG_FOR_HOSTS = "orm-night"


def speeds(trace: Trace, percent: int, policies=POLICIES, **settings) -> list[float]:
    settings = {"cpu_cache": 0, **settings}
    run = tierstore.replay(trace, policies=policies, dram=f"{percent}%", dry=True, **settings)
    return [result.modelled.relative_to_all_dram for result in run.results]


def sweep(trace: Trace, **settings) -> np.ndarray:
    """Return ``[policies, percents]``."""
    return np.transpose([speeds(trace, percent, **settings) for percent in PERCENTS])


def worst(static, frequency, ours) -> list[str]:
    """Return ``cxl-aware``'s least ratios to the other two, and its worst fall as DRAM grows."""
    fall = 1 - ours / np.maximum.accumulate(ours)
    return [f"{min(ours / static):.3f}", f"{min(ours / frequency):.3f}", f"{max(fall):.1%}"]


def main() -> None:
    traces = chosen_traces(__doc__, [GENERATED, *TRACES])
    worst_headers = ["least over static", "least over frequency", "worst fall"]
    for hardware, percent in SHOWN_PERCENT.items():
        profile, rows = load_profile(hardware), []
        best = best_split(profile).gb_per_s / solve(profile, [1, 0]).gb_per_s
        for name, trace in traces.items():
            swept = sweep(trace, hardware=hardware)
            shown = speeds(trace, percent, ["interleave"], hardware=hardware)
            shown += [*swept[:, PERCENTS.index(percent)], swept[-1, -1]]
            rows.append([name, *shown, *worst(*swept)])
        print(f"\n{hardware}, no CPU cache, {percent}% DRAM. The best split gives {best:.2f}.")
        print(f"The last three columns are over {PERCENTS} percent DRAM.")
        headers = ["trace", "interleave", *POLICIES, "cxl-aware, 100%", *worst_headers]
        print(format_table(headers, rows), flush=True)
        rows = [
            [name, host, *worst(*sweep(trace, hardware=hardware, **settings))]
            for host, settings in HOSTS.items()
            for name, trace in traces.items()
            if name != TOO_LONG_FOR_HOSTS
        ]
        print(format_table(["trace", hardware, *worst_headers], rows), flush=True)


if __name__ == "__main__":
    main()
