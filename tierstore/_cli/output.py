"""The terminal: results go to standard output, progress and messages to standard error.

Names come from users' files, so nothing printed is read as markup, and `plain` spells out the
control characters that a terminal would obey.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tierstore._planning.results import printable, to_plain

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_UNLIMITED_COLUMNS = 10_000


def option(usage: str, help: str, default: object = None, **keywords: Any) -> Any:
    """Return the default of a command's field, given its flag as in ``"--batch SAMPLES"``."""
    flag, _, metavar = usage.partition(" ")
    return typer.Option(default, flag, metavar=metavar or None, help=help, **keywords)


def plain(text: object) -> str:
    """Return `text` with control characters, and what standard output cannot encode, escaped."""
    return printable(text).encode(out.encoding, "backslashreplace").decode(out.encoding)


def print_text(text: str = "", *, style: str | None = None) -> None:
    """Print lines of a result. They are never broken, so that they can be pasted."""
    for line in text.split("\n"):
        out.print(plain(line), style=style, soft_wrap=True)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` are words and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        lines = Text("\n".join(map(plain, header.split("\n"))))
        table.add_column(lines, justify="left" if index < text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    # Rich would fit a narrow terminal by cutting figures short.
    table.width = out.measure(table, options=out.options.update_width(_UNLIMITED_COLUMNS)).maximum
    out.print(table, crop=False)


def print_json(document: object) -> None:
    """Print strict JSON. Dataclasses, arrays and paths are converted; NaN becomes null."""
    json.dump(to_plain(document), sys.stdout, indent=2, allow_nan=False)
    print(flush=True)


def print_message(message: str) -> None:
    """Tell the user something that is no part of the result."""
    err.print(plain(message), soft_wrap=True)


def print_warnings(warnings: Iterable[str]) -> None:
    """Print each warning to standard error."""
    for warning in warnings:
        err.print(Text.assemble(("warning: ", "yellow"), plain(warning)), soft_wrap=True)


def print_error(sentence: str) -> None:
    """Print a mistake to standard error, on one line."""
    line = " ".join(part.strip() for part in sentence.splitlines())
    err.print(Text.assemble(("error: ", "bold red"), plain(line)), soft_wrap=True)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Show a bar on a terminal, and yield ``update(done, total)``. It pulses until that is called.

    The bar is erased at the end, and nothing is written when standard error is not a terminal.
    """
    if not err.is_terminal:  # a disabled bar still ends a line in older releases of Rich
        yield lambda done, total: None
        return
    columns = TextColumn(plain(description), markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
