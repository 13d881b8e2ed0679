"""The report of `replay`."""

from collections.abc import Sequence

from tierstore._base.sizes import format_size
from tierstore._planning.replay import Replay
from tierstore._planning.reports.document import (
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
from tierstore._planning.results import PolicyResult
from tierstore._planning.search import Trial

_TIE = 0.005


def describe(replay: Replay, sweep: Sequence[Trial] = ()) -> Document:
    """Return how the policies compare. `sweep` holds them at other sizes of DRAM."""
    settings, first = replay.settings, replay.tiers[0]
    # Of policies that tie, the one that moves least is the better.
    best = max(
        replay.results, key=lambda r: (round(r.modelled.relative_to_all_dram, 3), -r.bytes_moved)
    )
    timelines = {result.policy: result.timeline for result in replay.results}
    charts = timeline_charts(timelines, settings["warmup_samples"])
    notes = []
    if sweep:
        all_dram = best.modelled.lookups_per_second / best.modelled.relative_to_all_dram
        charts.insert(-1, throughput_chart(sweep, settings, replay.trace, ("all DRAM", all_dram)))
    if "static" in timelines and settings["warmup_samples"]:
        notes.append("static is placed by the warm-up's counts, so it starts where that ends.")
    tiers = ", ".join(
        f"{tier.name} {format_size(tier.capacity_bytes)}{' (emulated)' if tier.emulated else ''}"
        for tier in replay.tiers
    )
    plots = ReportSection("Plots", charts=charts, notes=notes)
    return Document(
        result=replay,
        title="tierstore replay",
        conclusion=(
            f"With {percent(min(first.capacity_bytes / settings['size_bytes'], 1))} of the model "
            f"in {first.name}, {best.policy} {_standing(best, replay.results)}"
            f"serves {percent(best.lookup_share[first.name])} of the lookups from there, at a "
            f"modelled {_times(best.modelled.relative_to_all_dram)} times the saturated "
            "throughput of all rows in DRAM."
        ),
        context=[
            trace_line(replay.trace, settings["size_bytes"]),
            f"Tiers: {tiers}.",
            model_line(settings),
            load_line(settings),
        ],
        sections=[_comparison(replay), _requests(replay), plots],
    )


def _standing(best: PolicyResult, results: Sequence[PolicyResult]) -> str:
    """Say how `best` ranks, without claiming a lead that the model is too rough to show."""
    least = (1 - _TIE) * best.modelled.relative_to_all_dram
    others = [result for result in results if result is not best]
    if tied := [other.policy for other in others if other.modelled.relative_to_all_dram >= least]:
        return f"ties with {' and '.join(tied)} for fastest: it "
    return "is fastest: it " if others else ""


def _comparison(replay: Replay) -> ReportSection:
    rows = [
        {
            "policy": each.policy,
            **{f"from\n{tier}": percent(share) for tier, share in each.lookup_share.items()},
            "rows\nmoved": f"{each.rows_moved:,}",
            "modelled\nlookups/s": compact(each.modelled.lookups_per_second),
            "vs all\nDRAM": f"{_times(each.modelled.relative_to_all_dram)}x",
            f"modelled ns\n{'/'.join(each.lookup_share)}": "/".join(
                f"{latency:.0f}" for latency in each.modelled.latency_ns.values()
            ),
            "measured\nns/lookup": f"{each.measured.ns_per_lookup:.1f}" if each.measured else None,
        }
        for each in replay.results
    ]
    note = "Measured: on one thread, with every tier in ordinary memory and every id sampled."
    heading = f"After the warm-up: {counted(replay.results[0].lookups, 'lookup')}"
    return ReportSection(heading, rows, notes=[] if replay.settings["dry"] else [note])


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def _requests(replay: Replay) -> ReportSection:
    rows = [
        {
            "policy": each.policy,
            "p50\nms": milliseconds(each.modelled.request_latency_ms.p50),
            "p99\nms": milliseconds(each.modelled.request_latency_ms.p99),
            "holds\nsamples/s": compact(each.modelled.highest_samples_per_second),
            **{f"{tier}\nbusy": percent(busy) for tier, busy in each.modelled.utilisation.items()},
            "cores\nbusy": percent(each.modelled.core_utilisation),
        }
        for each in replay.results
    ]
    idle = replay.settings["samples_per_second"] is None
    notes = ["Busy: at the highest load that the machine holds."] if idle else []
    return ReportSection("Requests, modelled", rows, notes=notes)
