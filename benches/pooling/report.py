"""Tables and the plot, for the terminal and for docs/performance.md."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benches.common import format_table, geometric_mean, hardware_line
from benches.pooling.contest import CONTENDERS, PEERS
from benches.pooling.results import (
    POOLING,
    Case,
    Record,
    cases,
    groups,
    select,
    setting_seconds,
    speeds,
)
from benches.pooling.sections import MAIN_DTYPES
from benches.pooling.verdicts import judge
from benches.pooling.workloads import BATCHES, DTYPES, LARGE_BATCH, MATRIX

_RIVALS = {"fastest peer": PEERS, "torch-huge": ("torch-huge",), "limit": ("limit",)}
_RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_CASE_FIELDS = ("workload", "dtype", "ids", "batch")
_CASE_HEADERS = (
    *(*_CASE_FIELDS, "threads", "least huge-page share"),
    *(f"{name} ns" for name in CONTENDERS),
    *(f"x {name}" for name in _RIVALS),
)


def case_rows(records: Sequence[Record]) -> list[list[Any]]:
    """Return each contender's nanoseconds a lookup, and tierstore's speed against the rivals."""
    rows = []
    for case in cases(records, [*POOLING, "gather"]):
        seconds = [case.seconds([name]) for name in CONTENDERS]
        shares = [share for share in case.record["huge_page_share"].values() if share is not None]
        rows.append(
            [
                *(case.record[field] for field in _CASE_FIELDS),
                case.threads,
                min(shares, default=None),
                *(s and s * 1e9 / case.record["lookups"] for s in seconds),
                *map(case.speed, _RIVALS.values()),
            ]
        )
    return rows


def summary_table(records: Sequence[Record]) -> str:
    """Return geometric means of tierstore's speed: a column for each kind of workload."""
    kinds = groups(records)

    def row(label: str, rivals: Sequence[str], combine: Any = geometric_mean, **fields: Any) -> Any:
        found = (_speeds(group, rivals, **fields) for group in kinds.values())
        return [label, *(combine(ratios) if ratios else None for ratios in found)]

    rows = [
        row("against torch on huge pages", ["torch-huge"]),
        row("against the fastest peer", PEERS),
        *(row(f"… {dtype} alone", PEERS, dtype=dtype) for dtype in DTYPES),
        row("… worst case", PEERS, min),
        *(row(f"… at batch {b}", PEERS, batch=b) for b in BATCHES if b != LARGE_BATCH),
        row("against the limit", ["limit"]),
        ["the fastest peer against the limit", *map(_peers_share_of_limit, kinds.values())],
    ]
    return format_table(["tierstore's speed", *kinds], (row for row in rows if any(row[1:])))


def threading_table(records: Sequence[Record]) -> str:
    """Return the speed of table threading as a multiple of batch threading's."""
    rows = []
    for workload, batch in itertools.product(MATRIX, BATCHES):
        row: list[Any] = [workload.name, batch]
        for dtype in MAIN_DTYPES:
            runs = select(records, "threading", workload=workload.name, batch=batch, dtype=dtype)
            ratios = [setting_seconds(r, "batch") / setting_seconds(r, "table") for r in runs]
            row.append(geometric_mean(ratios) if ratios else None)
        rows.append(row)
    return format_table(["workload", "batch", *MAIN_DTYPES], (row for row in rows if any(row[2:])))


def verdict_table(records: Sequence[Record]) -> str:
    """Return each target beside its figure."""
    rows = [
        [v.claim, v.figure, f"{'<=' if v.at_most else '>='} {v.target:g}", v.outcome, v.note]
        for v in judge(records)
    ]
    return format_table(["figure", "measured", "target", "outcome", "note"], rows)


def terminal_report(records: Sequence[Record], hardware: dict[str, Any]) -> str:
    """Return every table that has rows."""
    parts = [f"Measured on {hardware_line(hardware)}. The second tier is emulated."]
    if rows := case_rows(records):
        parts += ["Nanoseconds a lookup, and tierstore's speed:", format_table(_CASE_HEADERS, rows)]
        parts += ["At batch 2048 unless stated:", summary_table(records)]
    if select(records, "threading"):
        parts += ["Speed of table threading / batch threading:", threading_table(records)]
    return "\n\n".join([*parts, "Targets (at batch 2048 unless stated):", verdict_table(records)])


def write_docs(page: Path, records: Sequence[Record], hardware: dict[str, Any]) -> None:
    """Rewrite the results section of the page, its plot, and the data file beside it."""
    write_plot(page.parent / "img" / "pooling.png", records)
    with (page.parent / "pooling.csv").open("w", newline="") as file:
        rows = ([f"{v:.4g}" if isinstance(v, float) else v for v in r] for r in case_rows(records))
        csv.writer(file, lineterminator="\n").writerows([_CASE_HEADERS, *rows])
    parts = [f"Measured on {hardware_line(hardware)}.", summary_table(records)]
    text, found = _RESULTS.subn(lambda _: "\n" + "\n\n".join(parts) + "\n\n", page.read_text())
    if not found:
        raise ValueError(f"{page} has no <!-- results --> section to rewrite")
    page.write_text(text)


def write_plot(path: Path, records: Sequence[Record]) -> None:
    """Draw tierstore's speed against each rival at the large batch: the mean, and every case."""
    from matplotlib.figure import Figure

    kinds = groups(records)
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True)
    for axes, (name, group) in zip(panels, kinds.items(), strict=True):
        dtypes = [dtype for dtype in DTYPES if _speeds(group, PEERS, dtype=dtype)]
        for (r, (label, rivals)), (d, dtype) in itertools.product(
            enumerate(_RIVALS.items()), enumerate(dtypes)
        ):
            if ratios := _speeds(group, rivals, dtype=dtype):
                x = d + (r - 1) * 0.27
                axes.bar(x, geometric_mean(ratios), 0.25, color=f"C{r}", label=f"against {label}")
                axes.plot([x] * len(ratios), ratios, ".", color="black", markersize=3)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=name, xticks=range(len(dtypes)), xticklabels=dtypes)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("tierstore's speed, as a multiple")
    legend = {n: h for a in panels for h, n in zip(*a.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("Measured on large batches. Bars: geometric means. Dots: cases.", size=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _peers_share_of_limit(group: Sequence[Case]) -> float | None:
    of_limit, of_peer = speeds(group, ["limit"]), speeds(group, PEERS)
    shares = [of_limit[case] / of_peer[case] for case in of_limit.keys() & of_peer.keys()]
    return geometric_mean(shares) if shares else None


def _speeds(group: Sequence[Case], rivals: Sequence[str], **fields: object) -> list[float]:
    return list(speeds(group, rivals, **fields).values())
