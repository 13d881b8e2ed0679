"""Profiles as TOML files, and the presets that ship as such."""

import dataclasses
import os
from inspect import signature
from pathlib import Path
from typing import Any

import tomli_w

from tierstore._base.checks import check_choice
from tierstore._base.errors import FileFormatError, InvalidTypeError, UnknownNameError
from tierstore._base.files import check_path, explained, replacing
from tierstore._base.sizes import parse_size
from tierstore._base.text import read_toml
from tierstore.hardware._profile import Curve, Flash, Profile

DEFAULT_PRESET = "epyc9005-leo"
FORMAT_VERSION = 3
"""Version 2 added flash tiers, ``call_ns`` and ``lookup_ns``. Version 3 added ``tail_us``."""

_PRESETS = Path(__file__).parent / "_presets"
_KINDS = {"memory": Curve, "flash": Flash}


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
