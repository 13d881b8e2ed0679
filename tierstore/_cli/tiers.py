"""``--tier``, as every command reads it."""

import os
import re
from typing import Any

from tierstore._base.errors import InvalidValueError
from tierstore._store.tier import Tier

PLACES = "node:N[,N], device:PATH, emulated, mapped, direct or path:FOLDER"

_NAMED_PLACES: dict[str, dict[str, Any]] = {
    "": {},
    "emulated": {"emulated": True},
    "mapped": {"in_place": True, "direct": False},
    "direct": {"in_place": True, "direct": True},
}
# A capacity starts with a digit or a point, and no place does. A path may hold commas.
_CAPACITY_AND_PLACE = re.compile(r"(?:([\d.][^,]*)(?:,(?=.)|$))?\s*(.*)", re.DOTALL)
_NODES = re.compile(r"\d{1,9}(\s*,\s*\d{1,9})*", re.ASCII)
_MOST_NODES = 1024  # as in Linux


def parse_tiers(texts: list[str] | None, *, bare_places: bool = False) -> list[Tier]:
    """Return the tier of each ``NAME[=[CAPACITY,]PLACE]``.

    With `bare_places`, as in ``calibrate``, nodes, a folder and a device need no prefix.
    """
    tiers: dict[str, Tier] = {}
    for text in texts or []:
        name, equals, what = (part.strip() for part in text.partition("="))
        if bare_places:
            what = _prefixed(what)
        if (tier := _parse(name, what)) is None or (equals and not what):
            raise InvalidValueError(
                "--tier takes NAME=CAPACITY, NAME=PLACE or NAME=CAPACITY,PLACE, where a place is "
                f"{PLACES}; not {text!r}"
            )
        if tiers.setdefault(name, tier) is not tier:
            raise InvalidValueError(f"--tier sets {name!r} more than once")
    return list(tiers.values())


def _prefixed(what: str) -> str:
    if _NODES.fullmatch(what):
        return f"node:{what}"
    if what.startswith("/dev/") and not os.path.isdir(what):
        return f"device:{what}"
    is_folder = what not in _NAMED_PLACES and (os.path.isdir(what) or what.startswith(("/", "./")))
    return f"path:{what}" if is_folder else what


def _parse(name: str, what: str) -> Tier | None:
    match = _CAPACITY_AND_PLACE.fullmatch(what)
    assert match is not None
    capacity, place = match.groups()
    if capacity and _NODES.fullmatch(capacity) and 0 < int(capacity) < _MOST_NODES:
        nodes = what if _NODES.fullmatch(what) else capacity
        raise InvalidValueError(
            f"--tier {name}={what} would hold {capacity} bytes: write {name}=node:{nodes} for a "
            f"NUMA node, or give the size a unit, as in {name}={capacity}GiB"
        )
    kind, _, where = place.partition(":")
    if place in _NAMED_PLACES:
        return Tier(name, capacity, **_NAMED_PLACES[place])
    if kind == "node" and _NODES.fullmatch(where):
        numbers = [int(node) for node in where.split(",")]
        return Tier(name, capacity, node=numbers if len(numbers) > 1 else numbers[0])
    if kind == "device":
        return Tier(name, capacity, device=where)
    return Tier(name, capacity, path=where) if kind == "path" else None
