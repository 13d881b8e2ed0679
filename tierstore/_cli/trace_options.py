"""The arguments of every command that reads a trace. Their values go straight to `open_trace`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tierstore.traces._formats import FORMATS


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Reading a trace")


Traces = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[TRACE]...",
        help="Trace files or folders, read in this order. Default: a built-in generated workload.",
        show_default=False,
    ),
]
RequiredTraces = Annotated[
    list[Path],
    typer.Argument(metavar="TRACE...", help="Trace files or folders, read in this order."),
]
Format = Annotated[
    str | None,
    _option(
        "--format",
        "NAME",
        "Default: told from the content. "
        + " ".join(f"{name}: {format.holds}." for name, format in FORMATS.items()),
    ),
]
Columns = Annotated[
    str | None,
    _option(
        "--columns", "A,B", "Id columns, one table each: names, positions from 0, or ranges (1-3)."
    ),
]
Bag = Annotated[
    str | None,
    _option("--bag", "COLUMN", "Records with the same value in this column form one sample."),
]
Time = Annotated[
    str | None,
    _option(
        "--time",
        "COLUMN",
        "Order samples by this column. For dates like 01/02/2024, write COLUMN=day-first or "
        "COLUMN=month-first.",
    ),
]
Tables = Annotated[
    Path | None,
    _option(
        "--tables",
        "FILE.toml",
        "Each table's true rows, dim and dtype, the columns that share it, and whether ids are "
        "taken modulo its rows.",
    ),
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether each text file has a header, where its first line could be either.",
        show_default=False,
        rich_help_panel="Reading a trace",
    ),
]
ListSeparator = Annotated[
    str | None,
    _option("--list-separator", "MARK", "What parts the ids in a cell, or none if each is one id."),
]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Seeds every random choice.")]
