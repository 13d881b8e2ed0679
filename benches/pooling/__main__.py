"""Time pooling beside torch, FBGEMM, zentorch and the memory's limit, and judge the targets.

The whole run needs 14 GiB of memory. Options that choose cases take lists, such as fp32,int8.
"""

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benches.common import describe_hardware, write_json
from benches.pooling.contest import CONTENDERS
from benches.pooling.report import terminal_report, write_docs, write_plot
from benches.pooling.results import merge
from benches.pooling.sections import SECTIONS, WORKLOADS, Selection, measure
from benches.pooling.verdicts import judge
from benches.pooling.workloads import BATCHES, DISTRIBUTIONS, DTYPES

_CASE_FIELDS = ("section", "workload", "dtype", "ids", "batch")


def main(argv: Sequence[str] | None = None) -> None:
    """Measure, or merge earlier runs, and report."""
    args = _parser().parse_args(argv)
    if args.merge:
        runs = [json.loads(path.read_text()) for path in args.merge]
        hardware, records = runs[0]["hardware"], merge(r for run in runs for r in run["records"])
        if any(run["hardware"] != hardware for run in runs):
            sys.exit("These runs come from different machines or library versions.")
        _save(args.json, records, hardware)
    else:
        hardware, records, started = describe_hardware(), [], time.monotonic()
        fields = (field.name for field in dataclasses.fields(Selection))
        for record in measure(Selection(**{name: getattr(args, name) for name in fields})):
            records.append(record)
            _save(args.json, records, hardware)  # a run that is cut short keeps what it has
            case = (record[field] for field in _CASE_FIELDS if field in record)
            if not args.quiet:
                print(f"{time.monotonic() - started:4.0f} s ", *case, file=sys.stderr)
    print(terminal_report(records, hardware))
    if args.plot:
        write_plot(args.plot, records)
    if args.docs:
        write_docs(args.docs, records, hardware)


def _save(path: Path, records: list[dict[str, Any]], hardware: dict[str, Any]) -> None:
    verdicts = [dataclasses.asdict(v) | {"outcome": v.outcome} for v in judge(records)]
    write_json(path, {"hardware": hardware, "verdicts": verdicts, "records": records})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benches.pooling", description=__doc__)
    add = parser.add_argument
    for flag, name, known in (
        ("--only", "sections", SECTIONS),
        ("--workload", "workloads", WORKLOADS),
        ("--dtype", "dtypes", DTYPES),
        ("--ids", "ids", DISTRIBUTIONS),
        ("--batch", "batches", BATCHES),
        ("--contenders", "contenders", CONTENDERS),
    ):
        add(flag, dest=name, type=_some_of(known), default=known, help=",".join(map(str, known)))
    add("--threads", type=_counts, default=(1, 2), help="thread counts (default: 1,2)")
    add("--rounds", type=_count, default=Selection.rounds, help="turns of each contender")
    add("--share-seconds", type=float, default=Selection.share_seconds, help="for --only share")
    add("--data", type=Path, default=os.environ.get("TIERSTORE_DATA"), help="for --only trace")
    add("--json", type=Path, default=Path("build/pooling.json"), help="default: %(default)s")
    add("--plot", type=Path, help="write the plot to this file")
    add("--docs", type=Path, help="rewrite this page's table, plot and data file")
    add("--merge", type=Path, nargs="+", metavar="JSON", help="report on earlier runs instead")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _some_of(known: Sequence[Any]) -> Callable[[str], tuple[Any, ...]]:
    named = {str(value): value for value in known}

    def parse(text: str) -> tuple[Any, ...]:
        if unknown := set(text.split(",")) - set(named):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(named)}")
        return tuple(named[word] for word in dict.fromkeys(text.split(",")))

    return parse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(_count, text.split(",")))))


if __name__ == "__main__":
    main()
