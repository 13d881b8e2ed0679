"""What the commands that answer from a trace share: their flags, and how a result is shown."""

import ast
import dataclasses
import inspect
import os
import textwrap
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperOption

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._cli import output
from tierstore._cli import trace_options as reading
from tierstore._cli.tiers import parse_tiers
from tierstore._planning.reports.document import Document
from tierstore._planning.results import Printable
from tierstore._planning.settings import Settings
from tierstore.traces import Trace, generate, open_trace

Result = TypeVar("Result", bound=Printable)

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def option(flag: str, metavar: str, help: str) -> Any:
    """Return a flag that takes a value."""
    return typer.Option(flag, metavar=metavar, help=help)


Policies = Annotated[
    list[str] | None,
    option("--policy", "A,B", "Policies: names, module:Class or file.py:Class."),
]
Set = Annotated[
    list[str] | None, option("--set", "POLICY.OPTION=VALUE", "An option of a policy. Repeats.")
]
Report = Annotated[
    Path | None, option("--report", "FILE.html", "Also write a self-contained page with plots.")
]
Tiers = Annotated[
    list[str] | None,
    option(
        "--tier",
        "NAME=WHAT",
        "A tier's capacity, place or both, as for share. Repeats. flash=100% is a drive.",
    ),
]


def _how_to_read(
    format: reading.Format = None,
    columns: reading.Columns = None,
    bag: reading.Bag = None,
    time: reading.Time = None,
    tables: reading.Tables = None,
) -> None:
    """Declare the flags whose values go to `open_trace`."""


def shared_flags(*names: str, but: tuple[str, ...] = ()) -> list[Any]:
    """Return the flags of these `Settings`, or of all, and those that say how to read a trace.

    Their values are no arguments of the command: `Given` has them.
    """
    flags: list[Any] = [
        TyperOption(
            param_decls=[f"--{field.name.replace('_', '-')}"],
            default=field.default,
            show_default=True,
            **field.metadata,
        )
        for field in dataclasses.fields(Settings)
        if field.metadata and field.name not in but and (not names or field.name in names)
    ]
    holder = typer.Typer(add_completion=False)
    holder.command()(_how_to_read)
    flags += typer.main.get_command(holder).params
    for flag in flags:
        flag.expose_value = False
        flag.callback = lambda context, flag, value: context.meta.update({flag.name: value})
    return flags


class Given:
    """The values of a command's `shared_flags`. A slip is reported at once, before a long read."""

    def __init__(self, context: typer.Context, tiers: list[str] | None = None) -> None:
        values: dict[str, Any] = context.meta | ({"tiers": parse_tiers(tiers)} if tiers else {})
        self._how = {name: values[name] for name in inspect.signature(_how_to_read).parameters}
        self.keywords = {name: values[name] for name in vars(Settings()) if name in values}
        self.settings = Settings(**self.keywords)

    def trace(self, paths: list[Path] | None) -> Trace:
        """Return the trace in these files, or the built-in one."""
        if not paths and (idle := [name for name, value in self._how.items() if value is not None]):
            raise InvalidValueError(
                f"--{idle[0].replace('_', '-')} says how to read a trace, and no trace is given"
            )
        with output.progress("Reading" if paths else "Generating"):
            if paths:
                return open_trace(paths, seed=self.settings.seed, **self._how)
            return generate(seed=self.settings.seed)

    def noted_in(self, result: Result) -> Result:
        """Return `result`, whose settings now say how its trace was read."""
        how = {name: value for name, value in self._how.items() if name not in result.settings}
        how["tables_file"] = self._how["tables"]  # "tables" holds their shapes
        how.pop("tables", None)
        return dataclasses.replace(result, settings={**result.settings, **how})


def _split_names(values: list[str] | None) -> list[str]:
    """Return the items of a flag that takes ``A,B`` and may repeat."""
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def parse_policies(values: list[str] | None, default: tuple[str, ...]) -> list[str]:
    """Return the policies of ``--policy``."""
    return _split_names(values) if values else list(default)


def parse_pairs(flag: str, form: str, values: list[str] | None) -> dict[str, str]:
    """Return the ``NAME=VALUE`` pairs of a flag that repeats."""
    pairs: dict[str, str] = {}
    for pair in values or []:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise InvalidValueError(f"{flag} takes {form}, not {pair!r}")
        if name in pairs:
            raise InvalidValueError(f"{flag} sets {name!r} more than once")
        pairs[name] = value
    return pairs


def parse_options(values: list[str] | None) -> dict[str, dict[str, Any]]:
    """Return the options of ``--set`` for each policy. A value that is no literal stays text."""
    options: dict[str, dict[str, Any]] = {}
    for key, text in parse_pairs("--set", "POLICY.OPTION=VALUE", values).items():
        policy, _, name = key.rpartition(".")  # the policy may be file.py:Class
        if not policy or not name:
            raise InvalidValueError(f"--set takes POLICY.OPTION=VALUE, not {key}={text}")
        options.setdefault(policy, {})[name.replace("-", "_")] = _literal(text)
    return options


def parse_page_sizes(text: str) -> list[int]:
    """Return the numbers of ``--page-rows A,B``."""
    try:
        return [int(part) for part in _split_names([text])]
    except ValueError:
        raise InvalidValueError(f"--page-rows takes numbers like 1,8,64, not {text!r}") from None


def check_report_path(path: Path | None) -> None:
    """Refuse a page that could not be written, before the work that it would show is done."""
    if path is None:
        return
    # The suffix also keeps `--report *.csv`, with its name forgotten, from overwriting a trace.
    if path.suffix.lower() not in (".html", ".htm") or (path.exists() and not path.is_file()):
        raise InvalidValueError(f"--report takes a file that ends in .html, not {str(path)!r}")
    if not path.parent.is_dir():
        raise MissingFileError(f"there is no folder {path.parent} to write the report in")
    if not os.access(path.parent, os.W_OK):
        raise InvalidValueError(f"the report cannot be written: {path.parent} is read-only")


def show(result: Printable, document: Document, as_json: bool, report: Path | None) -> None:
    """Print the result first, so that a page that cannot be written does not lose it."""
    output.print_warnings(document.warnings)
    if as_json:
        output.print_json(result.to_dict())
    else:
        _print(document)
    if report is not None:
        from tierstore._planning.reports.page import write_page  # Matplotlib takes a while to load

        write_page(document, report)
        output.print_message(f"Wrote {report}")


def _print(document: Document) -> None:
    _print_prose(document.conclusion, "bold")
    output.print_text()
    for line in document.context:
        _print_prose(line)
    for section in document.sections:
        if section.code is None and section.grid is None:
            continue
        output.print_text()
        _print_prose(section.heading, "bold")
        if section.code is not None:
            output.print_text(section.code)
        if (grid := section.grid) is not None:
            output.print_table(grid.headers, grid.rows, text_columns=grid.text_columns)
        for note in section.notes:
            _print_prose(note, "dim")


def _print_prose(text: str, style: str | None = None) -> None:
    text = output.plain(text)
    if output.out.is_terminal:  # piped text keeps each sentence on one line, for grep
        text = textwrap.fill(text, min(output.out.width, 100), break_on_hyphens=False)
    output.print_text(text, style=style)


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    items = value if isinstance(value, list | tuple) else [value]
    return value if all(isinstance(item, int | float | str) for item in items) else text
