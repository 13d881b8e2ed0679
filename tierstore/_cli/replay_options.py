"""The flags that `replay`, `analyze` and `plan` share, and how their text is read."""

import ast
import dataclasses
import inspect
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._cli import trace_options as reading
from tierstore._cli.output import progress
from tierstore._planning.inputs import parse_share
from tierstore._planning.results import Printable
from tierstore._planning.settings import Settings, parameters
from tierstore.traces import Trace, generate, open_trace

Result = TypeVar("Result", bound=Printable)


def option(flag: str, metavar: str, help: str, **settings: Any) -> Any:
    """Return a flag that takes a value."""
    return typer.Option(flag, metavar=metavar, help=help, **settings)


def _share(value: str) -> float:
    if (share := parse_share(str(value))) is None:
        raise typer.BadParameter(f"{value!r} is not a share like 0.25 or 25%")
    return share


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

# The flag of each field of `Settings`, which has its default.
_SETTINGS = {
    "dram": Annotated[
        str | None, option("--dram", "SIZE", "Short for --tier dram=SIZE. Default: 5%.")
    ],
    "tiers": Annotated[
        list[str] | None,
        option(
            "--tier",
            "NAME=SIZE",
            "A tier's size: bytes, 8GiB or 5% of the model. Repeats. flash=100% is a drive.",
        ),
    ],
    "page_rows": Annotated[
        int | None, option("--page-rows", "N", "A power of two. Default: enough for 256 bytes.")
    ],
    "samples_per_second": Annotated[
        float | None, option("--samples-per-second", "N", "The load. Default: as recorded.")
    ],
    "request_samples": Annotated[
        int | None,
        option(
            "--request-samples", "N", "Samples in a request. Default: as recorded, or else 128."
        ),
    ],
    "batch": Annotated[
        int | None,
        option("--batch", "SAMPLES", "Samples in an epoch. Default: as recorded, or else 1024."),
    ],
    "warmup": Annotated[
        float, option("--warmup", "SHARE", "The start of the trace, not counted.", parser=_share)
    ],
    "dim": Annotated[int, option("--dim", "N", "Values in a row, unless the table is described.")],
    "dtype": Annotated[str, option("--dtype", "NAME", "The row format, such as int8, likewise.")],
    "hardware": Annotated[str, option("--hardware", "NAME|FILE", "The modelled machine.")],
    "cores": Annotated[int | None, option("--cores", "N", "Its cores. Default: the profile's.")],
    "cpu_cache": Annotated[
        str | None,
        option("--cpu-cache", "SIZE", "Its cache. Default: the profile's, up to 1% of the model."),
    ],
    "migration_budget": Annotated[
        str, option("--migration-budget", "SIZE", "The most that an epoch may move.")
    ],
    "seed": reading.Seed,
}
_READING = {
    "format": reading.Format,
    "columns": reading.Columns,
    "bag": reading.Bag,
    "time": reading.Time,
    "tables": reading.Tables,
}

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def shared(*names: str) -> list[inspect.Parameter]:
    """Return the flags of these settings, or of all, and those that say how to read a trace."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    return parameters({name: _SETTINGS[name] for name in names or _SETTINGS}) + [
        inspect.Parameter(name, keyword, default=None, annotation=flag)
        for name, flag in _READING.items()
    ]


class Given:
    """The values of the `shared` flags. `settings` are keywords for the command's function."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self._how = {name: flags.pop(name) for name in _READING}
        if "tiers" in flags:
            flags["tiers"] = parse_pairs("--tier", "NAME=SIZE", flags["tiers"])
        self._seed = Settings.given(flags).seed  # so that a slip is reported before a long read
        self.settings = flags

    def trace(self, paths: list[Path] | None) -> Trace:
        """Return the trace in these files, or the built-in one."""
        if not paths and (idle := [name for name, value in self._how.items() if value is not None]):
            raise InvalidValueError(f"--{idle[0]} says how to read a trace, and no trace is given")
        with progress("Reading" if paths else "Generating"):
            if paths:
                return open_trace(paths, seed=self._seed, **self._how)
            return generate(seed=self._seed)

    def noted_in(self, result: Result) -> Result:
        """Return `result`, whose settings now say how its trace was read."""
        how = {name: self._how[name] for name in ("columns", "bag", "time")}
        how["tables_file"] = self._how["tables"] and str(self._how["tables"])
        return dataclasses.replace(result, settings={**result.settings, **how})


def split_names(values: list[str] | None) -> list[str]:
    """Return the items of a flag that takes ``A,B`` and may repeat."""
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def parse_policies(values: list[str] | None, default: tuple[str, ...]) -> list[str]:
    """Return the policies of ``--policy``."""
    return split_names(values) if values else list(default)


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
        return [int(part) for part in split_names([text])]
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


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    items = value if isinstance(value, list | tuple) else [value]
    return value if all(isinstance(item, int | float | str) for item in items) else text
