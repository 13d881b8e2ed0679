"""``tierstore convert``: write any trace in the native format."""

from pathlib import Path
from typing import Annotated

import typer

from tierstore._base.errors import InvalidValueError, MissingFileError
from tierstore._base.sizes import format_size
from tierstore._cli import output
from tierstore._cli import trace_options as reading
from tierstore.traces import Trace, open_trace, write_trace
from tierstore.traces._formats.parquet import is_plain
from tierstore.traces._open import list_files

_SHOWN_TABLES = 30
_OTHER_FORMATS = {".csv", ".tsv", ".txt", ".json", ".toml", ".npz", ".pt", ".gz", ".xz", ".zst"}
_OTHER_FORMATS |= {".jsonl", ".npy", ".libsvm", ".ffm"}


def command(
    traces: reading.RequiredTraces,
    target: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="The file to write.")
    ] = None,
    format: reading.Format = None,
    columns: reading.Columns = None,
    bag: reading.Bag = None,
    time: reading.Time = None,
    tables: reading.Tables = None,
    header: reading.Header = None,
    list_separator: reading.ListSeparator = None,
    seed: reading.Seed = 0,
    as_json: output.JsonFlag = False,
) -> None:
    """Write any trace in the native format: Parquet, with row numbers for ids."""
    if target is None:
        raise InvalidValueError("name the file to write with --output FILE.parquet")
    inputs = [*list_files(traces), *([tables] if tables and tables.exists() else [])]
    if target.exists() and any(target.samefile(path) for path in inputs):
        raise InvalidValueError(f"{target} is one of the files to read; write to another")
    check_output(target)
    with output.progress("Reading"):
        trace = open_trace(
            traces,
            format=format,
            columns=columns,
            bag=bag,
            time=time,
            tables=tables,
            header=header,
            list_separator=list_separator,
            seed=seed,
        )
    write_and_report(trace, target, as_json=as_json)


def check_output(target: Path) -> None:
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


def write_and_report(trace: Trace, target: Path, *, as_json: bool) -> None:
    """Write `trace` behind a progress bar, and print what the file holds."""
    with output.progress("Writing") as update:
        write_trace(trace, target, progress=update)
    size_bytes = target.stat().st_size
    if as_json:
        totals = {
            "tables": len(trace.tables),
            "samples": trace.samples,
            "lookups": trace.lookups,
            "distinct_rows": trace.distinct_rows,
            "generated": trace.generated,
        }
        output.print_json(
            {
                "schema_version": 1,
                "output": target,
                "size_bytes": size_bytes,
                "trace": totals,
                "tables": trace.tables,
                "warnings": trace.warnings,
            }
        )
        return
    output.print_text(
        f"Wrote {output.plain(target)} ({format_size(size_bytes)}): {trace.samples:,} samples, "
        f"{trace.lookups:,} lookups\nSource: {output.plain(trace.description)}\n"
    )
    output.print_table(
        ["table", "rows", "rows read"],
        [
            (
                t.name,
                f"{t.rows:,}" if t.declared else f"at least {t.rows:,}",
                f"{t.distinct_rows:,}",
            )
            for t in trace.tables[:_SHOWN_TABLES]
        ],
    )
    if len(trace.tables) > _SHOWN_TABLES:
        output.print_text(f"and {len(trace.tables) - _SHOWN_TABLES} more; --json lists them all")
    output.print_warnings(trace.warnings)
