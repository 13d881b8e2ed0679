"""Tiers as a caller describes them, in Python or by ``--tier``, and as a machine has them."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tierstore._base.checks import check_bool
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import MAX_BYTES, parse_size
from tierstore._memory import linux, numa, topology
from tierstore._memory.backing import Backing, memory_kinds

logger = logging.getLogger("tierstore")
_NAMED_PLACES: dict[str, dict[str, Any]] = {
    "": {},
    "emulated": {"emulated": True},
    "mapped": {"in_place": True, "direct": False},
    "direct": {"in_place": True, "direct": True},
}
# A capacity starts with a digit or a point, and no place does. A path may hold commas.
_CAPACITY_AND_PLACE = re.compile(r"(?:([\d.][^,]*)(?:,(?=.)|$))?\s*(.*)", re.DOTALL)
_MOST_NODES = 1024  # as in Linux


@dataclass(frozen=True, init=False, repr=False)
class Tier:
    """One kind of memory, and how much of it a store may use.

    Every tier after the first must say where it is, with one of `node`, `device`, `in_place`,
    `path` and `emulated`. Whether that place can be had is checked when the store is built.

    Parameters
    ----------
    name
        The tier's label in statistics and errors.
    capacity
        The most row bytes that it holds: bytes, ``"8GiB"``, or ``"5%"`` of all row bytes.
        Default: as much as is needed and the memory has.
    node
        A NUMA node, or several to interleave.
    device
        A devdax device, such as ``"/dev/dax0.0"``. What it holds is overwritten.
    in_place
        Rows are read from the files that they lie in: a save, .npy files or a checkpoint. Arrays
        that lie in no file are held in memory, and reported as emulated. Last tier only.
    path
        A folder for a file of the tier's own, which holds every row and goes with the store.
        Last tier only.
    direct
        Read the file past the page cache, so that it takes no DRAM. Only with `in_place` or
        `path`, and then the default. In place, a file that has no direct I/O is read buffered.
    emulated
        Ordinary memory stands in for a slower kind, and is labelled so wherever it is shown.

    Examples
    --------
    >>> tiers = [Tier("dram", "8GiB"), Tier("cxl", node=2)]
    >>> tiers = [Tier("dram", "10%"), Tier("flash", path="/mnt/nvme")]
    """

    name: str
    capacity: int | str | None
    node: int | tuple[int, ...] | None
    device: str | None
    in_place: bool
    emulated: bool
    path: str | None = None
    direct: bool = False

    def __init__(
        self,
        name: str,
        capacity: int | str | None = None,
        *,
        node: int | Iterable[int] | None = None,
        device: str | os.PathLike[str] | None = None,
        in_place: bool = False,
        emulated: bool = False,
        path: str | os.PathLike[str] | None = None,
        direct: bool | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a tier's name must be a string, not {name!r}")
        if not name.strip():
            raise InvalidValueError("a tier's name must not be empty")
        of_tier = f"of tier {name!r}"
        if capacity is not None:
            size = parse_size(f"the capacity {of_tier}", capacity, total_bytes=MAX_BYTES)
            capacity = capacity if isinstance(capacity, str) else size
        arguments, place = locals(), {}  # each kind of memory must have a keyword above
        for option, kind in memory_kinds().items():
            what, value = f"the {option} {of_tier}", arguments[option]
            place[option] = None if value is None else kind.check_place(what, value)
        place |= {
            "in_place": check_bool(f"in_place {of_tier}", in_place),
            "emulated": check_bool(f"emulated {of_tier}", emulated),
            "path": None if path is None else Backing.check_place(f"the path {of_tier}", path),
        }
        if len(given := [key for key, value in place.items() if _is_set(value)]) > 1:
            raise InvalidValueError(
                f"tier {name!r} can be in one place only, and has {' and '.join(given)}"
            )
        in_files = bool(in_place) or path is not None
        direct = in_files if direct is None else check_bool(f"direct {of_tier}", direct)
        if direct and not in_files:
            raise InvalidValueError(f"tier {name!r} is direct, so it needs in_place=True or a path")
        for key, value in {"name": name, "capacity": capacity, **place, "direct": direct}.items():
            object.__setattr__(self, key, value)

    def __repr__(self) -> str:
        positional = [repr(value) for value in (self.name, self.capacity) if value is not None]
        places = *memory_kinds(), "in_place", "emulated", "path"
        keywords = [f"{key}={value!r}" for key in places if _is_set(value := getattr(self, key))]
        if self.direct != is_file_tier(self):
            keywords.append(f"direct={self.direct}")
        return f"Tier({', '.join(positional + keywords)})"


def resolve_tiers(tiers: object) -> tuple[Tier, ...]:
    """Return a store's `tiers` argument, checked as a whole. None discovers them."""
    if tiers is None:
        return discover_tiers()
    if not isinstance(tiers, Sequence) or isinstance(tiers, str | bytes):
        raise InvalidTypeError(f"tiers must be a list of Tier, fastest first, not {tiers!r}")
    if not tiers:
        raise InvalidValueError("tiers must have at least one Tier, or be None to discover them")
    for index, tier in enumerate(tiers):
        if not isinstance(tier, Tier):
            raise InvalidTypeError(f"tiers[{index}] must be a Tier, not {tier!r}")
        if any(earlier.name == tier.name for earlier in tiers[:index]):
            raise InvalidValueError(f"two tiers are named {tier.name!r}")
        kind, place = memory_kind(tier)
        if not kind.is_system_memory and (kind, place) in map(memory_kind, tiers[:index]):
            raise InvalidValueError(f"two tiers are on the {kind.option} {place}")
        if index and place is None and not (is_file_tier(tier) or tier.emulated):
            raise InvalidValueError(
                f"tier {tier.name!r} does not say where it is: give it {'=, '.join(memory_kinds())}"
                "=, path= or in_place=True, or emulated=True to let ordinary memory stand in"
            )
        if is_file_tier(tier) and index < len(tiers) - 1:
            where = "in place" if tier.in_place else "in a file"
            raise InvalidValueError(f"tier {tier.name!r} is {where}, so it must be the last")
    return tuple(tiers)


def discover_tiers() -> tuple[Tier, ...]:
    """Return the DRAM of the allowed CPUs, then the memory-only nodes nearest them.

    Devices are never taken unasked, since a store overwrites them.
    """
    groups = topology.rank_nodes(topology.read_nodes(), linux.allowed_cpus())
    if len(groups) < 2:
        return (Tier("dram"),)
    if error := numa.binding_error(groups[1]):
        logger.warning(
            "not using memory-only %s: %s: %s", numa.name_nodes(groups[1]), *numa.explain(error)
        )
        return (Tier("dram"),)
    names = "dram", "cxl", *(f"cxl{rank}" for rank in range(2, len(groups)))
    return tuple(
        Tier(name, node=nodes if len(nodes) > 1 else nodes[0])
        for name, nodes in zip(names, groups, strict=True)
    )


def memory_kind(tier: Tier) -> tuple[type[Backing], Any]:
    """Return the kind of a tier's memory, and the value of the option that chose it."""
    given = ((kind, getattr(tier, option)) for option, kind in memory_kinds().items())
    return next((found for found in given if found[1] is not None), (Backing, None))


def open_backing(tier: Tier, beside: Backing | None = None) -> Backing:
    """Take the memory of a tier that is not in files, or raise ``TierUnavailableError``."""
    kind, place = memory_kind(tier)
    return kind(tier.name, place, beside)


def is_file_tier(tier: Tier) -> bool:
    """Return whether a tier has no arena, and a fixed place for each row in a file."""
    return tier.in_place or tier.path is not None


def place_spellings() -> str:
    """Return the places that ``--tier`` takes, for its help and its errors."""
    kinds = (f"{option}:{kind.spelling}" for option, kind in memory_kinds().items())
    return f"{', '.join([*kinds, *filter(None, _NAMED_PLACES)])} or path:FOLDER"


def parse_tiers(texts: list[str] | None, *, bare_places: bool = False) -> list[Tier]:
    """Return the tier of each ``--tier NAME[=[CAPACITY,]PLACE]``.

    With `bare_places`, as in ``calibrate``, a place of memory or a folder needs no prefix.
    """
    tiers: dict[str, Tier] = {}
    for text in texts or []:
        name, equals, what = (part.strip() for part in text.partition("="))
        capacity, options = None, _bare_place(what) if bare_places else None
        if options is None:
            capacity, place = _split_capacity(name, what)
            options = _prefixed_place(place)
        if options is None or (equals and not what):
            raise InvalidValueError(
                "--tier takes NAME=CAPACITY, NAME=PLACE or NAME=CAPACITY,PLACE, where a place is "
                f"{place_spellings()}; not {text!r}"
            )
        if name in tiers:
            raise InvalidValueError(f"--tier sets {name!r} more than once")
        tiers[name] = Tier(name, capacity, **options)
    return list(tiers.values())


def _split_capacity(name: str, what: str) -> tuple[str | None, str]:
    match = _CAPACITY_AND_PLACE.fullmatch(what)
    assert match is not None
    capacity, place = match.groups()
    if capacity and re.fullmatch("[0-9]{1,9}", capacity) and 0 < int(capacity) < _MOST_NODES:
        nodes = what if numa.NodeBacking.parse_place(what) else capacity
        raise InvalidValueError(
            f"--tier {name}={what} would hold {capacity} bytes: write {name}=node:{nodes} for a "
            f"NUMA node, or give the size a unit, as in {name}={capacity}GiB"
        )
    return capacity, place


def _prefixed_place(text: str) -> dict[str, Any] | None:
    option, _, where = text.partition(":")
    if kind := memory_kinds().get(option):
        return None if (place := kind.parse_place(where)) is None else {option: place}
    return {"path": where} if option == "path" else _NAMED_PLACES.get(text)


def _bare_place(text: str) -> dict[str, Any] | None:
    for option, kind in memory_kinds().items():
        if (place := kind.parse_place(text, is_bare=True)) is not None:
            return {option: place}
    is_folder = text not in _NAMED_PLACES and (os.path.isdir(text) or text.startswith(("/", "./")))
    return {"path": text} if is_folder else None


def _is_set(value: object) -> bool:
    return value is not None and value is not False  # node 0 is set
