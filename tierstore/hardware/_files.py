"""Profiles in files: TOML, in which the presets ship, and the output of Intel's MLC."""

import dataclasses
import os
import re
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import tomli_w

from tierstore._base.checks import check_choice
from tierstore._base.errors import (
    FileFormatError,
    InvalidTypeError,
    TierStoreError,
    UnknownNameError,
)
from tierstore._base.files import check_path, explained, replacing
from tierstore._base.sizes import parse_size
from tierstore._base.text import read_text, read_toml
from tierstore.hardware._model import Curve, Flash, Profile

DEFAULT_PRESET = "epyc9005-leo"
FORMAT_VERSION = 3
"""Version 2 added flash tiers, ``call_ns`` and ``lookup_ns``. Version 3 added ``tail_us``."""

_PRESETS = Path(__file__).parent / "_presets"
_KINDS = {"memory": Curve, "flash": Flash}

_MLC_HEADER = re.compile(r"^\s*Delay\s+\(ns\)\s+MB/sec\s*$")
_MLC_ROW = re.compile(r"^\s*\d+\s+(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s*$")

# No DRAM answers a dependent load this fast, and last-level caches take 10 to 35 ns.
_LEAST_MEMORY_LATENCY_NS = 40


def preset_names() -> tuple[str, ...]:
    """Return the names of the built-in profiles."""
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.toml")))


def load_profile(name_or_path: str | os.PathLike[str] = DEFAULT_PRESET) -> Profile:
    """Return a preset by its name, or the profile in a TOML file of at most 1 MiB."""
    path = Path(check_path(name_or_path))
    if name_or_path in preset_names():
        path = _PRESETS / f"{name_or_path}.toml"
    elif not path.exists() and name_or_path == path.stem:
        raise UnknownNameError(
            f"{name_or_path!r} is neither a file nor a hardware preset "
            f"({', '.join(preset_names())})"
        )
    document = read_toml(path)
    try:
        return _from_document(document, path.stem)
    except (ValueError, TypeError, OverflowError) as error:
        raise FileFormatError(f"{path} is not a usable hardware profile: {error}") from error


def save_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Write a profile as TOML. A file already there is replaced whole or not at all."""
    if not isinstance(profile, Profile):
        raise InvalidTypeError(f"profile must be a Profile, not {profile!r}")
    host = _values(profile)
    tiers = [
        {"kind": "flash" if isinstance(tier, Flash) else "memory", **_values(tier)}
        for tier in host.pop("tiers")
    ]
    # Readers refuse a key that they do not know, so only a file that has a tail is of version 3.
    for tier in tiers:
        if tier.get("tail_us") == Flash.tail_us:
            del tier["tail_us"]
    version = 3 if any("tail_us" in tier for tier in tiers) else 2
    document = {"version": version, "name": host.pop("name"), "host": host, "tiers": tiers}
    with explained(f"cannot write {path}"), replacing(check_path(path)) as file:
        file.write(tomli_w.dumps(document).encode(errors="replace"))


def _values(part: Curve | Profile) -> dict[str, Any]:
    return {key.name: getattr(part, key.name) for key in dataclasses.fields(part) if key.init}


def _from_document(document: dict[str, Any], default_name: str) -> Profile:
    # The version comes first: a newer file may well have keys that this code does not know.
    version = document.get("version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise FileFormatError(
            f"it has version {version!r}; this tierstore reads the numbers 1 to {FORMAT_VERSION}"
        )
    return _build(_join, "the file", {"name": default_name} | document)


def _join(version: int, name: str, host: Any, tiers: Any) -> Profile:
    if not isinstance(tiers, list) or not all(isinstance(part, dict) for part in (host, *tiers)):
        raise FileFormatError("it needs one [host], and each tier written as [[tiers]]")
    curves = []
    for tier in tiers:
        kind = check_choice("kind", tier.pop("kind", "memory"), _KINDS)
        curves.append(_build(_KINDS[kind], f'[[tiers]] of kind = "{kind}"', tier))
    host["cpu_cache_bytes"] = parse_size("cpu_cache_bytes", host.get("cpu_cache_bytes", 0))
    return _build(Profile, "[host]", host, name=name, tiers=curves)


def _build(make: Any, what: str, table: dict[str, Any], **given: Any) -> Any:
    """Call `make` with a table, whose keys must be its other parameters."""
    keys = {name: key for name, key in signature(make).parameters.items() if name not in given}
    if unknown := [name for name in table if name not in keys]:
        raise FileFormatError(f"{what} has the key {unknown[0]!r}; it takes {', '.join(keys)}")
    if absent := [n for n, key in keys.items() if key.default is key.empty and n not in table]:
        raise FileFormatError(f"{what} lacks the key {absent[0]!r}")
    return make(**table, **given)


def read_mlc(path: str | os.PathLike[str], *, name: str | None = None) -> Curve:
    """Return the curve in the loaded-latency table of Intel's Memory Latency Checker (MLC).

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
    points = _mlc_points(read_text(path).splitlines(), str(path))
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


def _mlc_points(lines: list[str], path: str) -> list[tuple[float, float]]:
    headers = [number for number, line in enumerate(lines) if _MLC_HEADER.match(line)]
    if len(headers) > 1:
        raise FileFormatError(f"{path} has {len(headers)} loaded-latency tables: keep one")
    if not headers:
        raise FileFormatError(f"{path} has no loaded-latency table: run mlc --loaded_latency")
    points = []
    for number, line in enumerate(lines[headers[0] + 1 :], start=headers[0] + 2):
        if row := _MLC_ROW.match(line):
            points.append((float(row[2]) / 1000, float(row[1])))
        elif line.lstrip()[:1].isdigit():
            raise FileFormatError(f"line {number} of {path} is not a delay, ns and MB/s")
        elif line.strip("= \t"):
            break
    if len(points) < 2:
        raise FileFormatError(f"the table in {path} has {len(points)} rows; a curve needs 2")
    return points
