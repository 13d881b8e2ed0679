"""``tierstore generate``: write a seeded, synthetic trace in the native format."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tierstore._base.errors import InvalidValueError
from tierstore._cli import output
from tierstore._cli.convert import check_output, write_and_report
from tierstore._cli.trace_options import Seed
from tierstore.traces import generate
from tierstore.traces._generate import WORKLOADS


def _count(help: str) -> Any:
    return typer.Option(metavar="N", help=help)


def _share(help: str) -> Any:
    return typer.Option(metavar="SHARE", help=help)


def command(
    path: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The Parquet file to write.")
    ] = None,
    workload: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="drift: five tables whose popularity moves. zipf: steady popularity. mlperf: "
            "MLPerf DLRM-v2's 26 tables. meta: fitted to Meta's published reuse histogram.",
        ),
    ] = "drift",
    samples: Annotated[int | None, _count("Samples to write.")] = None,
    table_count: Annotated[int | None, _count("Number of tables.")] = None,
    rows: Annotated[int | None, _count("Rows of the largest table.")] = None,
    bag_size: Annotated[int | None, _count("Ids in a bag.")] = None,
    skew: Annotated[
        float | None, typer.Option(metavar="EXPONENT", help="Of the power law; 0 is uniform.")
    ] = None,
    drift: Annotated[float | None, _share("Popular rows replaced over the whole trace.")] = None,
    bursts: Annotated[float | None, _share("Lookups that go to short-lived hot rows.")] = None,
    together: Annotated[float | None, _share("Ids followed by another of their group.")] = None,
    seed: Seed = 0,
    as_json: output.JsonFlag = False,
) -> None:
    """Write a seeded, generated trace. Settings left out are the workload's own."""
    if path is None:
        raise InvalidValueError("name one file to write, as in: tierstore generate trace.parquet")
    check_output(path)
    if path.name in WORKLOADS and not path.exists():
        raise InvalidValueError(
            f"choose that workload with --workload {path.name}, and name a file"
        )
    with output.progress("Generating"):
        trace = generate(
            workload,
            samples=samples,
            seed=seed,
            table_count=table_count,
            rows=rows,
            bag_size=bag_size,
            skew=skew,
            drift=drift,
            bursts=bursts,
            together=together,
        )
    write_and_report(trace, path, as_json=as_json)
