"""The report of `plan`."""

from tierstore._base.sizes import format_size
from tierstore._planning.choices import Choice
from tierstore._planning.plan import Plan
from tierstore._planning.reports.document import (
    Chart,
    Document,
    ReportSection,
    compact,
    counted,
    load_line,
    milliseconds,
    model_line,
    percent,
    throughput_chart,
    timeline_charts,
    trace_line,
)
from tierstore._planning.search import Trial

_SPOKEN = {"dram": "DRAM", "cxl": "CXL memory"}
# Another machine is pointed out if it would save this much of the recommended one's cost.
_LEAST_SAVING = 0.1


def describe(plan: Plan) -> Document:
    """Return what `plan` recommends, and the code for it."""
    choice = plan.choices[1]
    plots = ReportSection("Plots", charts=_charts(plan, choice))
    return Document(
        result=plan,
        title="tierstore plan",
        conclusion=_conclusion(plan, choice),
        context=[
            *_cheaper(plan, choice),
            _target_line(plan),
            load_line(plan.settings),
            trace_line(plan.trace, plan.settings["size_bytes"]),
            model_line(plan.settings),
        ],
        sections=[_side_by_side(plan), *_to_paste(plan), plots],
    )


def _conclusion(plan: Plan, choice: Choice) -> str:
    size_bytes, outcome = plan.settings["size_bytes"], _outcome(choice)
    if not choice.reached:
        return f"No setting tried reaches the target. The nearest has {_parts(choice)}. {outcome}"
    if plan.dram_alone:
        decision = (
            f"se DRAM alone, {format_size(size_bytes)} of it: adding {_slower(choice)} would save "
            f"nothing. {_outcome(plan.choices[0])}"
        )
    else:
        price = f", which costs {_cost(choice)} as much as DRAM alone" * bool(choice.relative_cost)
        decision = f"se {_parts(choice)}{price}. {outcome}"
        if choice.setting.dram_bytes == 0:
            decision += " That DRAM is for metadata and buffers: no row needs to be in it."
        if plan.total_dram_range_bytes is not None:
            low, high = map(format_size, plan.total_dram_range_bytes)
            decision += f" The halves of the trace disagree: the DRAM needed is {low} to {high}."
    if plan.too_short:
        return f"This trace is too short to answer. As a first guess, u{decision}"
    return f"U{decision}"


def _outcome(choice: Choice) -> str:
    modelled, target = choice.setting.modelled, choice.target
    parts = []
    if target.relative_to_all_dram is not None:
        parts.append(f"it gives {percent(modelled.relative_to_all_dram)} of all-DRAM throughput")
    if (load := target.samples_per_second) and modelled.highest_samples_per_second < load:
        parts.append(
            f"it holds only {compact(modelled.highest_samples_per_second)} of the {compact(load)} "
            "samples a second"
        )
    elif load:
        parts.append(f"it serves {compact(load)} samples a second")
    if load or target.max_request_ms:
        parts.append(f"99% of requests take at most {_p99(choice)} ms")
    if target.max_latency_ns:
        parts.append(f"its slowest tier in use takes {choice.setting.highest_latency_ns:,.0f} ns")
    return f"As modelled, {_listed(parts)}."


def _listed(parts: list[str]) -> str:
    return ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _parts(choice: Choice) -> str:
    sizes = choice.tier_bytes.items()
    return " and ".join(f"{format_size(n)} of {_SPOKEN.get(tier, tier)}" for tier, n in sizes if n)


def _slower(choice: Choice) -> str:
    return " and ".join(_SPOKEN.get(tier, tier) for tier in list(choice.tier_bytes)[1:])


def _name(choice: Choice) -> str:
    return f"with {_slower(choice)}" if len(choice.tier_bytes) > 1 else "DRAM alone"


def _role(plan: Plan) -> str:
    """Return what the shown setting of the machine with a slower tier is."""
    if plan.recommendation is None:
        return "nearest"
    return "cheapest" if plan.dram_alone else "recommended"


def _p99(choice: Choice) -> str:
    return milliseconds(choice.setting.modelled.request_latency_ms.p99)


def _cost(choice: Choice) -> str:
    return "-" if choice.relative_cost is None else f"{choice.relative_cost:.0%}"


def _cheaper(plan: Plan, choice: Choice) -> list[str]:
    """Point out a machine that was not in the running, since the user gave no price for it."""
    bar = (1 - _LEAST_SAVING) * min(choice.relative_cost or 0, 1) if choice.reached else 1
    return [
        f"Cheaper still, {_parts(other)} would cost {_cost(other)} as much as DRAM alone, and 99% "
        f"of requests would take at most {_p99(other)} ms. To have the cheapest machine "
        "recommended, give each tier's --price."
        for other in plan.choices[2:]
        if other.reached and (other.relative_cost or 0) < bar
    ]


def _target_line(plan: Plan) -> str:
    target, parts = plan.target, []
    if target.samples_per_second is not None:
        parts.append("hold the load")
    if target.relative_to_all_dram is not None:
        parts.append(f"{target.relative_to_all_dram * 100:g}% of all-DRAM throughput")
    if target.max_request_ms is not None:
        parts.append(f"99% of requests within {target.max_request_ms:g} ms")
    if target.max_latency_ns is not None:
        parts.append(f"at most {target.max_latency_ns:g} ns on any tier in use")
    line = f"Target: {_listed(parts)}."
    if plan.settings["default_target"] and target.max_request_ms is not None:
        line += " That is 1.5 times DRAM alone, plus 1 ms with flash; --max-request-ms sets it."
    return line


def _side_by_side(plan: Plan) -> ReportSection:
    rows, limit_ms = [_cells(choice) for choice in plan.choices], plan.target.max_request_ms
    notes = [
        "Total DRAM is rows, their metadata and a drive's buffers, for one store that workers "
        "share. Add the memory of the processes themselves."
    ]
    if limit_ms is not None:
        notes.append(
            "p99 counts queues, and a drive's slow reads if tierstore calibrate measured them. It "
            "leaves out long pauses of the process or the machine, so keep a margin."
        )
    if assumed := plan.settings["assumed_price_shares"]:
        shares = ", ".join(f"{tier} {share:.0%}" for tier, share in assumed.items())
        notes.append(f"Assumed prices, as shares of DRAM's: {shares}. --price sets them.")
    charts = [] if limit_ms is None else [_latency_chart(plan, plan.choices[1], limit_ms)]
    return ReportSection("What to buy (modelled)", rows, charts=charts, notes=notes)


def _cells(choice: Choice) -> dict[str, str | None]:
    (first, *slower), modelled = choice.tier_bytes.values(), choice.setting.modelled
    cost, limit_ms = choice.cost, choice.target.max_request_ms
    parts = [*modelled.utilisation.items(), ("cores", modelled.core_utilisation)]
    fullest, share = max(parts, key=lambda part: part[1])
    return {
        "": _name(choice),
        "total\nDRAM": format_size(first),
        "slower\ntier": " + ".join(map(format_size, slower)),
        "cost": None if cost is None else f"{cost:,.{2 if cost >= 1 else 4}f}",
        "cost vs\nDRAM": _cost(choice),
        "from\nDRAM": percent(next(iter(choice.setting.lookup_share.values()))),
        "p50\nms": milliseconds(modelled.request_latency_ms.p50),
        "p99\nms": _p99(choice),
        "limit\nms": None if limit_ms is None else milliseconds(limit_ms),
        "holds\nsamples/s": compact(modelled.highest_samples_per_second),
        "fullest\npart": f"{fullest} {share:,.0%}" if share >= 0.01 else f"{fullest} <1%",
        "reaches\ntarget": "yes" if choice.reached else "no",
    }


def _to_paste(plan: Plan) -> list[ReportSection]:
    if plan.recommendation is None:
        return []
    notes = ["weights maps each table to its array. Add any mode, padding_idx or keys that it has."]
    if "nodes[" in (plan.store_call or ""):
        notes[0] += (
            " nodes maps each tier to its NUMA node, which tierstore doctor lists; to try the code "
            "on a machine that lacks one, write emulated=True."
        )
    if not plan.dram_alone:
        notes.append(
            f"To check it, run tierstore replay with {plan._replay_flags} and the same flags for "
            "the trace, the load, the machine and this policy."
        )
    if not plan.dram_alone and (batch := plan.settings["batch"]):
        notes.append(
            f"The replays moved pages every {counted(batch, 'sample')}. If a store serves many "
            "more in one interval_seconds, plan again with a larger --batch."
        )
    shared = (
        "model.tierstore is what store.save writes; it keeps the row formats and page sizes. "
        "share takes no options for the policy and no migration budget."
    )
    if "direct" in (plan.share_command or ""):
        shared += " A save's checksums take further DRAM: a thousandth of the model."
    if "NODE" in (plan.share_command or ""):
        shared += " Put the tier's NUMA node in place of NODE."
    return [
        ReportSection("The store, for a PyTorch model", code=plan.torch_call),
        ReportSection("The store, for arrays", code=plan.store_call, notes=notes),
        ReportSection("The store, for several processes", code=plan.share_command, notes=[shared]),
    ]


def _charts(plan: Plan, choice: Choice) -> list[Chart]:
    shown, share = choice.setting, choice.target.relative_to_all_dram
    all_dram = plan.choices[0].setting.modelled.lookups_per_second
    level = ("target" if share else "all DRAM"), (share or 1) * all_dram
    point = (_role(plan), shown) if choice.reached else None
    throughput = throughput_chart(plan.trials, plan.settings, plan.trace, level, point)
    warmup_samples = plan.settings["warmup_samples"]
    return [throughput, *timeline_charts({shown.label: shown.timeline}, warmup_samples)]


def _latency_chart(plan: Plan, choice: Choice, limit_ms: float) -> Chart:
    size_bytes = plan.settings["size_bytes"]

    def place(trial: Trial) -> tuple[float, float]:
        return trial.total_dram_bytes / size_bytes, trial.modelled.request_latency_ms.p99

    lines = {
        _name(each): [place(trial) for trial in each.trials if trial.label == each.setting.label]
        for each in plan.choices[1:]
    }
    return Chart(
        title=f"Request latency against total DRAM (modelled on {plan.settings['hardware']})",
        x_label=f"total DRAM, as a share of the {format_size(size_bytes)} model",
        y_label="99th percentile, ms",
        y_unit="ms",
        lines=lines,
        level=(f"limit {_name(choice)}", limit_ms),
        point=(_role(plan), *place(choice.setting)) if choice.reached else None,
    )
