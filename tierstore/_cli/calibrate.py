"""``tierstore calibrate``: measure this machine's tiers into a hardware profile."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tierstore._base.errors import InvalidValueError
from tierstore._base.sizes import parse_size
from tierstore._calibration.profiling import Calibration, calibrate
from tierstore._cli import output as terminal
from tierstore._planning.scenario import FLASH_NAMES
from tierstore._store.tier import Tier, parse_tiers, resolve_tiers
from tierstore.hardware import save_profile

_TIER_HELP = (
    "A tier to measure, fastest first: NAME=NODE[,NODE...]; NAME=/dev/daxN.M, which is only read; "
    "NAME=FOLDER for the drive under it; or as for share, whose capacities are ignored. Repeats. "
    "Default: the memory that a store discovers."
)
_SIZE_HELP = (
    "What to read in each tier. Default: 8 times the CPU cache and at least 1GiB; 1GiB of a drive."
)


def command(
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Write the profile, for --hardware."),
    ] = None,
    tier: Annotated[list[str] | None, typer.Option(metavar="NAME=WHERE", help=_TIER_HELP)] = None,
    size: Annotated[str | None, typer.Option("--size", metavar="SIZE", help=_SIZE_HELP)] = None,
    seconds: Annotated[float, typer.Option(help="Time at each of the 8 loads.")] = 1.0,
    threads: Annotated[
        int | None, typer.Option(help="Reading threads. Default: one for each allowed CPU.")
    ] = None,
    json: terminal.JsonFlag = False,
) -> None:
    """Measure each tier's latency under rising load. Run it on an idle machine."""
    memories, folders = _memories_and_folders(parse_tiers(tier, bare_places=True))
    tiers = resolve_tiers(memories or None)
    if output is not None:
        _check_writable(output)
    with terminal.progress("Measuring") as update:
        result = calibrate(
            tiers,
            folders,
            name="calibrated" if output is None else output.stem,
            size_bytes=None if size is None else parse_size("--size", size),
            seconds=seconds,
            threads=threads,
            on_progress=update,
        )
    if json:
        terminal.print_json({"schema_version": 1, **vars(result), "output": output})
    else:
        _print_calibration(result)
    terminal.print_warnings(result.warnings)
    if output is None:
        terminal.print_message("Pass --output FILE to keep the profile.")
    else:
        save_profile(result.profile, output)
        terminal.print_message(f"Wrote {output}; use it with --hardware.")


def _memories_and_folders(tiers: list[Tier]) -> tuple[list[Tier], dict[str, str]]:
    """Return the tiers of memory, and the folder of each drive."""
    for tier in tiers:
        is_drive = tier.in_place or tier.path or tier.name.lower() in FLASH_NAMES
        if is_drive and not os.path.isdir(tier.path or ""):
            raise InvalidValueError(
                f"a drive is measured in a folder that exists: write --tier {tier.name}=FOLDER"
                + (f", not {tier.path}" if tier.path else "")
            )
    return [tier for tier in tiers if not tier.path], {t.name: t.path for t in tiers if t.path}


def _check_writable(path: Path) -> None:
    """Refuse now what would otherwise be refused after the whole measurement."""
    if path.is_dir():
        raise InvalidValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidValueError(f"cannot write {path}: {path.parent} is no folder to write in")


def _print_calibration(result: Calibration) -> None:
    rows = [
        (name, f"{point.bytes_per_second / 1e9:.1f}", f"{point.latency_ns:.0f}")
        for name, curve in result.measured.items()
        for point in curve.points
    ]
    terminal.print_table(("tier", "measured GB/s", "measured ns"), rows)
    terminal.print_text()
    for name, drive in result.drives.items():
        terminal.print_text(
            f"{name}, through {drive.engine}: {drive.latency_us:g} us for one read, "
            f"{drive.submit_us:g} us for each further one, and at most "
            f"{drive.reads_per_second:,.0f} reads of {drive.block_bytes:,} bytes a second. "
            f"One request in 100 waits {drive.tail_us[1]:,.0f} us longer than the median."
        )
    profile = result.profile
    terminal.print_text(
        f"Cores: {profile.cores}. Cache lines in flight on each: {profile.lines_in_flight:g}. "
        f"A call takes {profile.call_ns:,.0f} ns, and a lookup {profile.lookup_ns:g} ns."
    )
