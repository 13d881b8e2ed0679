"""``tierstore convert`` and ``tierstore generate``, and the flags for reading a trace."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._base.sizes import format_size
from tierstore._cli import output
from tierstore._cli.output import option
from tierstore._planning.results import SCHEMA_VERSION, TraceSummary
from tierstore.traces import Trace, generate, open_trace, write_trace
from tierstore.traces._formats import FORMATS
from tierstore.traces._formats.parquet import is_plain
from tierstore.traces._generate import WORKLOADS
from tierstore.traces._open import list_files

_SHOWN_TABLES = 30
_OTHER_FORMATS = {".csv", ".tsv", ".txt", ".json", ".toml", ".npz", ".pt", ".gz", ".xz", ".zst"}
_OTHER_FORMATS |= {".jsonl", ".npy", ".libsvm", ".ffm"}


@dataclass(kw_only=True)
class CommonFlags:
    """The flags of every command that reads or writes a trace."""

    seed: int = option("--seed N", "Seeds every random choice.", 0)
    as_json: output.JsonFlag = False


@dataclass(kw_only=True)
class ReadingFlags:
    """The flags that say how to read a trace. Their values go straight to `open_trace`."""

    format: str | None = option(
        "--format NAME",
        "Default: told from the content. "
        + " ".join(f"{name}: {format.holds}." for name, format in FORMATS.items()),
    )
    columns: str | None = option(
        "--columns A,B", "Id columns, one table each: names, positions from 0, or ranges (1-3)."
    )
    bag: str | None = option(
        "--bag COLUMN", "Records with the same value in this column form one sample."
    )
    time: str | None = option(
        "--time COLUMN",
        "Order samples by this column. For dates like 01/02/2024, write COLUMN=day-first or "
        "COLUMN=month-first.",
    )
    tables: Path | None = option(
        "--tables FILE.toml",
        "Each table's true rows, dim and dtype, the columns that share it, and whether ids are "
        "taken modulo its rows.",
    )
    header: bool | None = option(
        "--header/--no-header",
        "Whether each text file has a header, where its first line could be either.",
    )
    list_separator: str | None = option(
        "--list-separator MARK", "What parts the ids in a cell, or none if each is one id."
    )


@dataclass(kw_only=True)
class TraceFlags(CommonFlags, ReadingFlags):
    """The flags of a command that reads a trace."""

    traces: list[Path] = typer.Argument(
        metavar="TRACE...", help="Trace files or folders, read in this order."
    )

    def keywords_of(self, owner: type) -> dict[str, Any]:
        """Return the flags that are named as fields of a dataclass."""
        names = (field.name for field in dataclasses.fields(owner))
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def trace(self) -> Trace:
        """Return the trace in the files given, or else the built-in one."""
        how = self.keywords_of(ReadingFlags)
        if self.traces:
            with output.progress("Reading"):
                return open_trace(self.traces, seed=self.seed, **how)
        if idle := [name.replace("_", "-") for name, value in how.items() if value is not None]:
            raise InvalidValueError(f"--{idle[0]} says how to read a trace, and no trace is given")
        with output.progress("Generating"):
            return generate(seed=self.seed)


@dataclass(kw_only=True)
class ConvertCommand(TraceFlags):
    """Write any trace in the native format: Parquet, with row numbers for ids."""

    target: Path | None = option("--output FILE", "The file to write.")

    def __call__(self) -> None:
        if (target := self.target) is None:
            raise InvalidValueError("name the file to write with --output FILE.parquet")
        inputs = [
            file for file in (*list_files(self.traces), self.tables) if file and file.exists()
        ]
        if target.exists() and any(target.samefile(path) for path in inputs):
            raise InvalidValueError(f"{target} is one of the files to read; write to another")
        _check_output(target)
        _write_and_report(self.trace(), target, as_json=self.as_json)


@dataclass(kw_only=True)
class GenerateCommand(CommonFlags):
    """Write a seeded, generated trace. Settings left out are the workload's own."""

    path: Path | None = typer.Argument(None, metavar="FILE", help="The Parquet file to write.")
    workload: str = option(
        "--workload NAME",
        "drift: five tables whose popularity moves. zipf: steady popularity. mlperf: MLPerf "
        "DLRM-v2's 26 tables. meta: fitted to Meta's published reuse histogram.",
        "drift",
    )
    samples: int | None = option("--samples N", "Samples to write.")
    table_count: int | None = option("--table-count N", "Number of tables.")
    rows: int | None = option("--rows N", "Rows of the largest table.")
    bag_size: int | None = option("--bag-size N", "Ids in a bag.")
    skew: float | None = option("--skew EXPONENT", "Of the power law; 0 is uniform.")
    drift: float | None = option("--drift SHARE", "Popular rows replaced over the whole trace.")
    bursts: float | None = option("--bursts SHARE", "Lookups that go to short-lived hot rows.")
    together: float | None = option("--together SHARE", "Ids followed by another of their group.")

    def __call__(self) -> None:
        if (path := self.path) is None:
            raise InvalidValueError(
                "name one file to write, as in: tierstore generate trace.parquet"
            )
        _check_output(path)
        if path.name in WORKLOADS and not path.exists():
            raise InvalidValueError(
                f"choose that workload with --workload {path.name}, and name a file"
            )
        keywords = {name: v for name, v in vars(self).items() if name not in ("path", "as_json")}
        with output.progress("Generating"):
            trace = generate(**keywords)
        _write_and_report(trace, path, as_json=self.as_json)


def _check_output(target: Path) -> None:
    """Refuse a name that suggests another format, or that was meant as a log to read."""
    if target.exists() and not target.is_file():
        raise InvalidValueError(f"{target} is not a regular file; name a file to write to")
    if not target.parent.is_dir():
        raise MissingFileError(f"there is no folder {target.parent} to write {target.name} in")
    suffix = target.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InvalidValueError(
            f"the native format is Parquet, not {suffix}; name a file such as trace.parquet"
        )
    if suffix != ".parquet" and target.exists() and target.stat().st_size and not is_plain(target):
        raise InvalidValueError(f"{target} exists and is not Parquet; write to another file")


def _write_and_report(trace: Trace, target: Path, *, as_json: bool) -> None:
    """Write `trace` behind a progress bar, and print what the file holds."""
    with output.progress("Writing") as update:
        write_trace(trace, target, progress=update)
    size_bytes = target.stat().st_size
    if as_json:
        output.print_json(
            {
                "schema_version": SCHEMA_VERSION,
                "output": target,
                "size_bytes": size_bytes,
                "trace": TraceSummary.of(trace),
                "tables": trace.tables,
                "warnings": trace.warnings,
            }
        )
        return
    output.print_text(
        f"Wrote {output.plain(target)} ({format_size(size_bytes)}): {trace.samples:,} samples, "
        f"{trace.lookups:,} lookups\nSource: {output.plain(trace.description)}\n"
    )
    rows = [
        (t.name, f"{'' if t.declared else 'at least '}{t.rows:,}", f"{t.distinct_rows:,}")
        for t in trace.tables[:_SHOWN_TABLES]
    ]
    output.print_table(["table", "rows", "rows read"], rows)
    if len(trace.tables) > _SHOWN_TABLES:
        output.print_text(f"and {len(trace.tables) - _SHOWN_TABLES} more; --json lists them all")
    output.print_warnings(trace.warnings)
