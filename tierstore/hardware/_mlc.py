"""Curves from the output of Intel's Memory Latency Checker (``mlc --loaded_latency``)."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from tierstore._base.errors import FileFormatError, InvalidTypeError, TierStoreError
from tierstore._base.files import check_path
from tierstore._base.sizes import parse_size
from tierstore._base.text import read_text
from tierstore.hardware._profile import Curve, Profile

_HEADER = re.compile(r"^\s*Delay\s+\(ns\)\s+MB/sec\s*$")
_ROW = re.compile(r"^\s*\d+\s+(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s*$")

# No DRAM answers a dependent load this fast, and last-level caches take 10 to 35 ns.
_LEAST_MEMORY_LATENCY_NS = 40


def read_mlc(path: str | os.PathLike[str], *, name: str | None = None) -> Curve:
    """Return the curve in the loaded-latency table of an MLC output file.

    Parameters
    ----------
    path
        The output of ``mlc --loaded_latency``, or of a full run.
    name
        The tier's name. Default: the file's.

    Raises
    ------
    FileFormatError
        If the file has no such table or several, or if the run measured the CPU cache.
    """
    path = Path(check_path(path))
    points = _table(read_text(path).splitlines(), str(path))
    if (fastest_ns := min(ns for _, ns in points)) < _LEAST_MEMORY_LATENCY_NS:
        raise FileFormatError(
            f"{path} measured the CPU cache, not memory: its latency falls to {fastest_ns:g} ns; "
            "run MLC again with a larger buffer (-b)"
        )
    try:
        return Curve.from_points(
            path.stem if name is None else name,
            points,
            source=f"Measured by Intel MLC: {path.name}.",
        )
    except TierStoreError as error:
        raise FileFormatError(f"{path} gives no usable curve: {error}") from error


def profile_from_mlc(
    tiers: Mapping[str, str | os.PathLike[str]],
    *,
    cores: int,
    lines_in_flight: float = 24,
    cpu_cache: int | str = 0,
    name: str = "mlc",
) -> Profile:
    """Build a profile from one MLC output file for each tier.

    Parameters
    ----------
    tiers
        Each tier's name and file, fastest first.
    cores, lines_in_flight, cpu_cache
        The host, of which MLC says nothing: see `Profile`.
    name
        The profile's name.
    """
    if not isinstance(tiers, Mapping):
        raise InvalidTypeError(f"tiers must map each tier's name to a file, not {tiers!r}")
    return Profile(
        name=name,
        tiers=[read_mlc(path, name=tier) for tier, path in tiers.items()],
        cores=cores,
        lines_in_flight=lines_in_flight,
        cpu_cache_bytes=parse_size("cpu_cache", cpu_cache),
        source="Assumed: MLC does not report the host's cores, lines in flight or cache.",
    )


def _table(lines: list[str], path: str) -> list[tuple[float, float]]:
    headers = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    if len(headers) > 1:
        raise FileFormatError(f"{path} has {len(headers)} loaded-latency tables: keep one")
    if not headers:
        raise FileFormatError(f"{path} has no loaded-latency table: run mlc --loaded_latency")
    points = []
    for number, line in enumerate(lines[headers[0] + 1 :], start=headers[0] + 2):
        if row := _ROW.match(line):
            points.append((float(row[2]) / 1000, float(row[1])))
        elif line.lstrip()[:1].isdigit():
            raise FileFormatError(f"line {number} of {path} is not a delay, ns and MB/s")
        elif line.strip("= \t"):
            break
    if len(points) < 2:
        raise FileFormatError(f"the table in {path} has {len(points)} rows; a curve needs 2")
    return points
