"""``tierstore replay``, ``analyze`` and ``plan``: dataclasses, so that they can inherit flags."""

import ast
import contextlib
import dataclasses
import os
import textwrap
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._cli import output
from tierstore._cli.output import option
from tierstore._cli.traces import ReadingFlags, TraceFlags
from tierstore._planning import plan, replay
from tierstore._planning.analysis import analyze
from tierstore._planning.choices import Target
from tierstore._planning.reports import of_analysis, of_plan, of_replay
from tierstore._planning.reports.document import Document
from tierstore._planning.results import to_plain
from tierstore._planning.scenario import SCALED_CACHE
from tierstore._planning.search import sweep
from tierstore._planning.settings import Settings, name_contenders
from tierstore._store.tier import parse_tiers

EXIT_UNREACHED = 1

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(kw_only=True)
class SettingsFlags(TraceFlags):
    """Here and below, a flag that has the name of a field of `Settings` sets it."""

    dim: int = option("--dim N", "Values in a row, unless the table is described.", Settings.dim)

    def settings(self) -> dict[str, Any]:
        """Return the settings as keywords. A slip is reported now, and not after a long read."""
        given = self.keywords_of(Settings)
        if "tiers" in given:
            given["tiers"] = parse_tiers(given["tiers"])
        Settings(**given)
        return given


@dataclass(kw_only=True)
class ModelFlags(SettingsFlags):
    """The flags of a command that runs a trace on a modelled machine."""

    batch: int | None = option(
        "--batch SAMPLES", "Samples at a time. Default: as recorded, or 1024."
    )
    warmup: str = option(
        "--warmup SHARE", "The start of the trace, which is not counted.", str(Settings.warmup)
    )
    hardware: str = option("--hardware NAME|FILE", "The modelled machine.", Settings.hardware)
    cores: int | None = option("--cores N", "Its cores. Default: the profile's.")
    cpu_cache: str | None = option(
        "--cpu-cache SIZE", "Its cache. Default: the profile's, up to 1% of the model."
    )


@dataclass(kw_only=True)
class ReportFlags(SettingsFlags):
    """The flags of a command whose result can be a page."""

    dtype: str = option(
        "--dtype NAME", "The row format, unless the table is described.", Settings.dtype
    )
    report: Path | None = option(
        "--report FILE.html", "Also write a self-contained page with plots."
    )

    def __post_init__(self) -> None:
        if self.report is not None:
            _check_report_path(self.report)

    def show(self, document: Document) -> None:
        """Print the result first, so that a page that cannot be written does not lose it."""
        how = self.keywords_of(ReadingFlags)
        del how["format"]  # the result has the one that was found
        how["tables_file"] = how.pop("tables")
        settings = {**document.result.settings, **to_plain(how)}
        result = dataclasses.replace(document.result, settings=settings)
        output.print_warnings(result.warnings)
        if self.as_json:
            output.print_json(result.to_dict())
        else:
            _print(document)
        if self.report is not None:
            from tierstore._planning.reports.page import write_page  # Matplotlib is slow to load

            write_page(dataclasses.replace(document, result=result), self.report)
            output.print_message(f"Wrote {self.report}")


@dataclass(kw_only=True)
class ReplayFlags(ModelFlags, ReportFlags):
    """The flags of `replay` that `plan` has too."""

    policy: list[str] | None = option("--policy A,B", "Names, module:Class or file.py:Class.")
    options: list[str] | None = option(
        "--set POLICY.OPTION=VALUE", "An option of a policy. Repeats."
    )
    tiers: list[str] | None = option(
        "--tier NAME=WHAT", "A tier, as for share. Repeats. flash=100% is a drive."
    )
    samples_per_second: float | None = option(
        "--samples-per-second N", "The load. Default: as recorded."
    )
    request_samples: int | None = option(
        "--request-samples N", "In a request. Default: as recorded, or 128."
    )
    migration_budget: str = option(
        "--migration-budget SIZE", "The most that an epoch may move.", Settings.migration_budget
    )

    def policies(self, default: tuple[str, ...]) -> dict[str, Any]:
        """Return ``policies`` and ``options`` as keywords. What is no literal stays text."""
        options: dict[str, dict[str, Any]] = {}
        for key, text in _parse_pairs("--set", "POLICY.OPTION=VALUE", self.options).items():
            policy, _, name = key.rpartition(".")  # the policy may be file.py:Class
            if not policy or not name:
                raise InvalidValueError(f"--set takes POLICY.OPTION=VALUE, not {key}={text}")
            options.setdefault(policy, {})[name.replace("-", "_")] = _literal(text)
        names = _split_names(self.policy) if self.policy else default
        return {"policies": names, "options": options}


@dataclass(kw_only=True)
class ReplayCommand(ReplayFlags):
    """Compare placement policies on a trace, or on a built-in generated one.

    The default policies are static, frequency and cxl-aware; interleave, lru and oracle are
    baselines. Throughput and latency are modelled. The kernel's time is measured.
    """

    traces: list[Path] = typer.Argument(
        None,
        metavar="[TRACE]...",
        help="Trace files or folders, read in this order. Default: a built-in generated workload.",
    )
    dram: str | None = option("--dram SIZE", "Short for --tier dram=SIZE. Default: 5%.")
    page_rows: int | None = option("--page-rows N", "A power of two. Default: as a store chooses.")
    dry: bool = option("--dry", "Placement only: allocate no rows.", False)

    def __call__(self) -> None:
        policies = self.policies(replay.DEFAULT_POLICIES)
        contenders, settings = name_contenders(**policies), self.settings()
        trace, trials = self.trace(), []
        with output.progress("Replaying") as update:
            result = replay.replay(trace, dry=self.dry, progress=update, **policies, **settings)
        if self.report is not None:
            with output.progress("Trying other sizes of DRAM") as update:
                trials = sweep(trace, result._scenario, contenders, update)
        if not self.traces:
            # The built-in model is small on purpose, and the report gives its cache anyway.
            kept = tuple(line for line in result.warnings if not line.startswith(SCALED_CACHE))
            result = dataclasses.replace(result, warnings=kept)
        self.show(of_replay.describe(result, trials))


@dataclass(kw_only=True)
class AnalyzeCommand(ReportFlags):
    """Show each table's skew, bag sizes, drift, and hit share against DRAM size."""

    page_sizes: str = option("--page-rows A,B", "The page sizes to draw curves for.", "1,8,64")

    def __call__(self) -> None:
        page_rows, settings = _parse_page_sizes(self.page_sizes), self.settings()
        trace = self.trace()
        with output.progress("Counting") as update:
            result = analyze(trace, page_rows=page_rows, progress=update, **settings)
        self.show(of_analysis.describe(result))


@dataclass(kw_only=True)
class PlanCommand(ReplayFlags):
    """Find what to buy: DRAM alone, with CXL or with flash, and the least DRAM for each.

    The machine must hold the load. Unless a limit or a target is given, p99 may be 1.5 times that
    of DRAM alone, and 1 ms more with flash; with no load, the target is 95%. The default policies
    are frequency and cxl-aware. The exit status is 1 if no setting reaches the target.
    """

    max_request_ms: float | None = option("--max-request-ms MS", "A limit on p99 request latency.")
    target: str | None = option(
        "--target SHARE", "A share of all-DRAM saturated throughput to reach."
    )
    max_latency_ns: float | None = option(
        "--max-latency-ns NS", "A limit on the loaded latency of each tier in use."
    )
    price: list[str] | None = option(
        "--price TIER=PRICE", "The price of a GB of dram, cxl or flash. Repeats."
    )
    page_sizes: str | None = option(
        "--page-rows A,B", "Sizes to try. Default: each table's own, 1, 8 and 64."
    )
    ray: bool = option("--ray", "Spread the search over Ray.", False)

    def __call__(self) -> int:
        policies = self.policies(plan.DEFAULT_POLICIES)
        # Checked now as well, so that a slip is not reported only after a long read.
        plan.servable_contenders(**policies)
        Target.checked(self.target, self.max_request_ms, self.max_latency_ns)
        settings, prices = self.settings(), _parse_prices(self.price)
        page_rows = None if self.page_sizes is None else _parse_page_sizes(self.page_sizes)
        trace = self.trace()
        with _executor(self.ray) as executor, output.progress("Searching") as update:
            result = plan.plan(
                trace,
                target=self.target,
                max_request_ms=self.max_request_ms,
                max_latency_ns=self.max_latency_ns,
                prices=prices,
                page_rows=page_rows,
                executor=executor,
                progress=update,
                **policies,
                **settings,
            )
        self.show(of_plan.describe(result))
        return EXIT_UNREACHED if result.recommendation is None else 0


def _parse_prices(values: list[str] | None) -> dict[str, float] | None:
    pairs = _parse_pairs("--price", "TIER=PRICE", values)
    try:
        return {tier: float(price) for tier, price in pairs.items()} or None
    except ValueError:
        raise InvalidValueError(
            f"--price takes plain numbers, like dram=4.5, not {values}"
        ) from None


def _executor(ray: bool) -> contextlib.AbstractContextManager[Executor | None]:
    if not ray:
        return contextlib.nullcontext()
    from tierstore.ray import RayExecutor

    return RayExecutor()


def _parse_pairs(flag: str, form: str, values: list[str] | None) -> dict[str, str]:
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


def _parse_page_sizes(text: str) -> list[int]:
    """Return the numbers of ``--page-rows A,B``."""
    try:
        return [int(part) for part in _split_names([text])]
    except ValueError:
        raise InvalidValueError(f"--page-rows takes numbers like 1,8,64, not {text!r}") from None


def _split_names(values: list[str]) -> list[str]:
    """Return the items of a flag that takes ``A,B`` and may repeat."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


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
        if section.code is None and not section.rows:
            continue
        output.print_text()
        _print_prose(section.heading, "bold")
        if section.code is not None:
            output.print_text(section.code)
        if section.rows:
            headers, *rows = section.table()
            output.print_table(headers, rows)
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
