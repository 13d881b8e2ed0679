"""Tiers as a caller describes them, and the tiers that a machine has by default."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tierstore._base.checks import check_bool, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import MAX_BYTES, parse_size
from tierstore._memory import linux, numa, topology
from tierstore._memory.backing import Backing
from tierstore._memory.devdax import DeviceBacking

logger = logging.getLogger("tierstore")
# The option of `Tier` that chooses each kind of memory. With none, it is ordinary.
_BACKINGS: dict[str, type[Backing]] = {"node": numa.NodeBacking, "device": DeviceBacking}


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
        place = {
            "node": _check_node(f"the node {of_tier}", node),
            "device": _check_path(f"the device {of_tier}", device, "/dev/dax0.0"),
            "in_place": check_bool(f"in_place {of_tier}", in_place),
            "emulated": check_bool(f"emulated {of_tier}", emulated),
            "path": _check_path(f"the path {of_tier}", path, "/mnt/nvme"),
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
        place = {field.name: getattr(self, field.name) for field in fields(self)[2:-1]}
        keywords = [f"{key}={value!r}" for key, value in place.items() if _is_set(value)]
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
    names, devices = set(), set()
    for index, tier in enumerate(tiers):
        if not isinstance(tier, Tier):
            raise InvalidTypeError(f"tiers[{index}] must be a Tier, not {tier!r}")
        if tier.name in names:
            raise InvalidValueError(f"two tiers are named {tier.name!r}")
        if tier.device is not None and tier.device in devices:
            raise InvalidValueError(f"two tiers are on the device {tier.device}")
        if index and memory_kind(tier)[1] is None and not (is_file_tier(tier) or tier.emulated):
            raise InvalidValueError(
                f"tier {tier.name!r} does not say where it is: give it node=, device=, path= or "
                "in_place=True, or emulated=True to let ordinary memory stand in"
            )
        if is_file_tier(tier) and index < len(tiers) - 1:
            where = "in place" if tier.in_place else "in a file"
            raise InvalidValueError(f"tier {tier.name!r} is {where}, so it must be the last")
        names.add(tier.name)
        devices.add(tier.device)
    return tuple(tiers)


def discover_tiers() -> tuple[Tier, ...]:
    """Return the DRAM of the allowed CPUs, then the memory-only nodes nearest them.

    Devices are never taken unasked, since a store overwrites them.
    """
    groups = topology.rank_nodes(topology.read_nodes(), linux.allowed_cpus())
    if len(groups) < 2:
        return (Tier("dram"),)
    if (reason := numa.why_binding_fails(groups[1])) is not None:
        logger.warning("not using memory-only %s: %s", numa.name_nodes(groups[1]), reason)
        return (Tier("dram"),)
    names = "dram", "cxl", *(f"cxl{rank}" for rank in range(2, len(groups)))
    return tuple(
        Tier(name, node=nodes if len(nodes) > 1 else nodes[0])
        for name, nodes in zip(names, groups, strict=True)
    )


def memory_kind(tier: Tier) -> tuple[type[Backing], Any]:
    """Return the kind of a tier's memory, and the value of the option that chose it."""
    given = ((kind, getattr(tier, option)) for option, kind in _BACKINGS.items())
    return next((found for found in given if found[1] is not None), (Backing, None))


def open_backing(tier: Tier, beside: Backing | None = None) -> Backing:
    """Take the memory of a tier that is not in files, or raise ``TierUnavailableError``."""
    kind, place = memory_kind(tier)
    return kind(tier.name, place, beside)


def is_file_tier(tier: Tier) -> bool:
    """Return whether a tier has no arena, and a fixed place for each row in a file."""
    return tier.in_place or tier.path is not None


def tier_nodes(tier: Tier) -> tuple[int, ...]:
    """Return the nodes that a tier is bound to, if any."""
    return (tier.node,) if isinstance(tier.node, int) else tier.node or ()


def _is_set(value: object) -> bool:
    return value is not None and value is not False  # node 0 is set


def _check_node(what: str, node: object) -> int | tuple[int, ...] | None:
    if isinstance(node, np.ndarray):
        node = node.tolist()
    if node is None:
        return None
    if not isinstance(node, Iterable) or isinstance(node, str | bytes):
        return check_int(what, node, 0)
    nodes = tuple(check_int(what, each, 0) for each in node)
    if not nodes or len(set(nodes)) < len(nodes):
        raise InvalidValueError(f"{what} must be one or more distinct nodes, not {list(nodes)}")
    return nodes


def _check_path(what: str, given: object, example: str) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise InvalidTypeError(f"{what} must be a path such as {example!r}, not {given!r}")
    if not (path := os.fsdecode(given)) or "\0" in path:
        raise InvalidValueError(f"{what} must be a path such as {example!r}, not {given!r}")
    return path
