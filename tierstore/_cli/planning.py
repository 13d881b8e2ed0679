"""What the commands that answer from a trace share: their flags, and how a result is shown.

Such a command is a dataclass, so that it can inherit flags. Typer builds it, and `app` calls it.
"""

import ast
import dataclasses
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._cli import output
from tierstore._cli import trace_options as reading
from tierstore._cli.tiers import parse_tiers
from tierstore._planning.plain import to_plain
from tierstore._planning.reports.document import Document
from tierstore._planning.results import Printable
from tierstore._planning.settings import Settings
from tierstore.traces import Trace, generate, open_trace

Result = TypeVar("Result", bound=Printable)

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def option(flag: str, metavar: str, help: str) -> Any:
    """Return a flag that takes a value."""
    return typer.Option(flag, metavar=metavar, help=help)


@dataclass(kw_only=True)
class ReadingFlags:
    """The flags whose values go to `open_trace`."""

    format: reading.Format = None
    columns: reading.Columns = None
    bag: reading.Bag = None
    time: reading.Time = None
    tables: reading.Tables = None
    header: reading.Header = None
    list_separator: reading.ListSeparator = None

    def how_to_read(self) -> dict[str, Any]:
        """Return them as keywords."""
        return {name: getattr(self, name) for name in ReadingFlags.__annotations__}


@dataclass(kw_only=True)
class TraceFlags(ReadingFlags):
    """Here and below, a flag that has the name of a field of `Settings` sets it."""

    traces: reading.RequiredTraces
    seed: reading.Seed = Settings.seed
    dim: Annotated[int, option("--dim", "N", "Values in a row, unless the table is described.")] = (
        Settings.dim
    )
    as_json: output.JsonFlag = False

    def settings(self) -> dict[str, Any]:
        """Return the settings as keywords. A slip is reported now, and not after a long read."""
        given = {name: value for name, value in vars(self).items() if hasattr(Settings, name)}
        if "tiers" in given:
            given["tiers"] = parse_tiers(given["tiers"])
        Settings(**given)
        return given

    def trace(self) -> Trace:
        """Return the trace in the files given, or the built-in one."""
        how = self.how_to_read()
        if self.traces:
            with output.progress("Reading"):
                return open_trace(self.traces, seed=self.seed, **how)
        if idle := [name.replace("_", "-") for name, value in how.items() if value is not None]:
            raise InvalidValueError(f"--{idle[0]} says how to read a trace, and no trace is given")
        with output.progress("Generating"):
            return generate(seed=self.seed)


@dataclass(kw_only=True)
class ModelFlags(TraceFlags):
    """The flags of a command that runs a trace on a modelled machine."""

    batch: Annotated[
        int | None,
        option("--batch", "SAMPLES", "Samples at a time. Default: as recorded, or 1024."),
    ] = None
    warmup: Annotated[
        str, option("--warmup", "SHARE", "The start of the trace, which is not counted.")
    ] = str(Settings.warmup)
    hardware: Annotated[str, option("--hardware", "NAME|FILE", "The modelled machine.")] = str(
        Settings.hardware
    )
    cores: Annotated[int | None, option("--cores", "N", "Its cores. Default: the profile's.")] = (
        None
    )
    cpu_cache: Annotated[
        str | None,
        option("--cpu-cache", "SIZE", "Its cache. Default: the profile's, up to 1% of the model."),
    ] = None


@dataclass(kw_only=True)
class ReportFlags(TraceFlags):
    """The flags of a command whose result can be a page."""

    dtype: Annotated[
        str, option("--dtype", "NAME", "The row format, unless the table is described.")
    ] = Settings.dtype
    report: Annotated[
        Path | None, option("--report", "FILE.html", "Also write a self-contained page with plots.")
    ] = None

    def __post_init__(self) -> None:
        if self.report is not None:
            _check_report_path(self.report)

    def noted_in(self, result: Result) -> Result:
        """Return `result`, whose settings now say how its trace was read."""
        how = self.how_to_read()
        del how["format"]  # the result has the one that was found
        how["tables_file"] = how.pop("tables")
        return dataclasses.replace(result, settings={**result.settings, **to_plain(how)})

    def show(self, result: Printable, document: Document) -> None:
        """Print the result first, so that a page that cannot be written does not lose it."""
        output.print_warnings(document.warnings)
        if self.as_json:
            output.print_json(result.to_dict())
        else:
            _print(document)
        if self.report is not None:
            from tierstore._planning.reports.page import write_page  # Matplotlib is slow to load

            write_page(document, self.report)
            output.print_message(f"Wrote {self.report}")


@dataclass(kw_only=True)
class ReplayFlags(ModelFlags, ReportFlags):
    """The flags of `replay` that `plan` has too."""

    policy: Annotated[
        list[str] | None, option("--policy", "A,B", "Names, module:Class or file.py:Class.")
    ] = None
    options: Annotated[
        list[str] | None, option("--set", "POLICY.OPTION=VALUE", "An option of a policy. Repeats.")
    ] = None
    tiers: Annotated[
        list[str] | None,
        option("--tier", "NAME=WHAT", "A tier, as for share. Repeats. flash=100% is a drive."),
    ] = None
    samples_per_second: Annotated[
        float | None, option("--samples-per-second", "N", "The load. Default: as recorded.")
    ] = None
    request_samples: Annotated[
        int | None, option("--request-samples", "N", "In a request. Default: as recorded, or 128.")
    ] = None
    migration_budget: Annotated[
        str, option("--migration-budget", "SIZE", "The most that an epoch may move.")
    ] = str(Settings.migration_budget)

    def policies(self, default: tuple[str, ...]) -> tuple[list[str], dict[str, dict[str, Any]]]:
        """Return the policies, and the options of each. A value that is no literal stays text."""
        options: dict[str, dict[str, Any]] = {}
        for key, text in parse_pairs("--set", "POLICY.OPTION=VALUE", self.options).items():
            policy, _, name = key.rpartition(".")  # the policy may be file.py:Class
            if not policy or not name:
                raise InvalidValueError(f"--set takes POLICY.OPTION=VALUE, not {key}={text}")
            options.setdefault(policy, {})[name.replace("-", "_")] = _literal(text)
        return _split_names(self.policy) if self.policy else list(default), options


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


def parse_page_sizes(text: str) -> list[int]:
    """Return the numbers of ``--page-rows A,B``."""
    try:
        return [int(part) for part in _split_names([text])]
    except ValueError:
        raise InvalidValueError(f"--page-rows takes numbers like 1,8,64, not {text!r}") from None


def _split_names(values: list[str] | None) -> list[str]:
    """Return the items of a flag that takes ``A,B`` and may repeat."""
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def _check_report_path(path: Path) -> None:
    """Refuse a page that could not be written, before the work that it would show is done."""
    # The suffix also keeps `--report *.csv`, with its name forgotten, from overwriting a trace.
    if path.suffix.lower() not in (".html", ".htm") or (path.exists() and not path.is_file()):
        raise InvalidValueError(f"--report takes a file that ends in .html, not {str(path)!r}")
    if not path.parent.is_dir():
        raise MissingFileError(f"there is no folder {path.parent} to write the report in")
    if not os.access(path.parent, os.W_OK):
        raise InvalidValueError(f"the report cannot be written: {path.parent} is read-only")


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
