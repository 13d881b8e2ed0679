"""The memory behind an arena. This is the ordinary kind, and each other kind is a subclass.

A kind is one file of this folder, where `memory_kinds` finds it. Its class methods say how a tier
names a *place* of that kind, and what ``doctor`` reports of it. Its instances hold the memory.
"""

import functools
import importlib
import os
import pkgutil
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from tierstore._base.errors import CapacityError, InvalidTypeError, InvalidValueError
from tierstore._base.sizes import HUGE_PAGE_BYTES, MIB, format_size
from tierstore._memory import linux, topology
from tierstore._memory.regions import PRIVATE, Supply

# Asking the kernel what is left costs about as much as filling a slab, so one answer is trusted
# for this many bytes.
_RECHECK_BYTES = 32 * MIB
# Large ranges are filled in steps, between which Ctrl-C and other users of memory are noticed.
_FILL_BYTES = 256 * MIB


@dataclass(frozen=True)
class Problem:
    """Something that keeps a store from memory or speed, and what to do about it."""

    problem: str
    cure: str


class Backing:
    """Memory from wherever the kernel likes. It needs no NUMA call, so it works in any sandbox.

    The store reserves one range of addresses for all its tiers, untouched and advised to use huge
    pages. Each backing is given a part of it, which starts and ends at a multiple of
    `alignment_bytes`, and commits it in whole slabs.

    Parameters
    ----------
    place
        The value of the tier's option that chose the kind, such as its nodes.
    beside
        In a reload, the same tier's backing in the generation that is being served.
    """

    option = ""
    """The keyword of ``Tier`` that chooses the kind, and its prefix in ``--tier``."""
    spelling = "PATH"
    """What follows that prefix, for the help."""
    caution = ""
    """What ``doctor`` says if it suggests such a tier."""
    alignment_bytes = HUGE_PAGE_BYTES
    """A power of two, at least a huge page."""
    is_system_memory = True
    """Whether the kernel manages it. If not, it has a fixed size, and a fork does not copy it."""
    is_reserved = False
    """Whether it must have room for all of a tier's capacity, used or not."""
    offset = 0
    """Where the backing starts in its place, as `map_for_reader` is told."""

    def __init__(self, tier_name: str, place: Any = None, beside: Any = None) -> None:
        self._tier_name, self._credit_bytes = tier_name, 0
        self._supply = PRIVATE

    @classmethod
    def check_place(cls, what: str, given: object) -> Any:
        """Return the option's value in a form that can be hashed and written as JSON, or raise."""
        message = f"{what} must be a path, not {given!r}"
        if not isinstance(given, str | os.PathLike):
            raise InvalidTypeError(message)
        if not (path := os.fsdecode(given)) or "\0" in path:
            raise InvalidValueError(message)
        return path

    @classmethod
    def parse_place(cls, text: str, *, is_bare: bool = False) -> Any:
        """Return the place that follows the prefix, or None. A bare text had no prefix."""
        return None if is_bare else text

    @classmethod
    def identify(cls, place: Any) -> Hashable:
        """Return what is equal for places that are the same memory. None is the local nodes."""
        if place is not None:
            return cls.option, place
        groups = topology.rank_nodes(topology.read_nodes(), linux.allowed_cpus())
        return frozenset(groups[0] if groups else ())

    @classmethod
    def suggest_places(cls) -> dict[str, Any]:
        """Return, by a name for its tier, each usable place that a store does not take unasked."""
        return {}

    @classmethod
    def find_problems(cls) -> Iterable[Problem]:
        """Return what keeps a store from this machine's memory of the kind."""
        return ()

    @classmethod
    def map_for_reader(
        cls, tier_name: str, place: Any, address: int, offset: int, size_bytes: int
    ) -> linux.LockFile | None:
        """In another process, map what the segment's file does not hold. Returns what to close."""
        return None

    def available_bytes(self) -> int | None:
        """Return how much could be committed now, or None if that is not known."""
        return linux.available_memory_bytes()

    def attach(self, address: int, size_bytes: int, supply: Supply = PRIVATE) -> None:
        """Take over a part of the reserved range. Called once, before any write to it."""
        self._supply = supply

    def commit(self, address: int, size_bytes: int) -> None:
        """Make a range safe to write, or raise ``CapacityError`` and leave it as it was."""
        self._check_room(size_bytes)
        try:
            for done_bytes in range(0, size_bytes, _FILL_BYTES):
                if done_bytes:
                    self._check_room(size_bytes - done_bytes)
                self._fill(address + done_bytes, min(size_bytes - done_bytes, _FILL_BYTES))
        except BaseException:
            self.release(address, size_bytes)
            raise

    def release(self, address: int, size_bytes: int) -> None:
        """Give the memory of a committed range back. It may be committed again."""
        self._supply.release(address, size_bytes)

    def close(self) -> None:
        """Let go of locks and files, after the range is unmapped. Safe to repeat."""

    def _check_room(self, size_bytes: int) -> None:
        if size_bytes <= self._credit_bytes:
            self._credit_bytes -= size_bytes
        elif (available := self.available_bytes()) is not None:
            if available < size_bytes:
                raise exhausted(self._tier_name, size_bytes, self._source(), available)
            self._credit_bytes = min((available - size_bytes) // 2, _RECHECK_BYTES)

    def _fill(self, address: int, size_bytes: int) -> None:
        # Until it is taken, memory looks free to the next tier's check as well. Small ranges are
        # left alone, so that the spare slabs of a small store cost nothing.
        if size_bytes > _RECHECK_BYTES or not self._supply.faults_safely:
            self._populate(address, size_bytes)

    def _populate(self, address: int, size_bytes: int) -> None:
        self._supply.allocate(address, size_bytes)
        linux.populate(address, size_bytes)

    def _source(self) -> str:
        return "the machine or container"


@functools.cache
def memory_kinds() -> dict[str, type[Backing]]:
    """Return the kinds of memory in this folder's files, by their options."""
    kinds = {}
    for file in pkgutil.iter_modules([os.path.dirname(__file__)]):
        for value in vars(importlib.import_module(f"{__package__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Backing) and value.option:
                kinds[value.option] = value
    return kinds


def exhausted(tier_name: str, size_bytes: int, source: str, left_bytes: int) -> CapacityError:
    """Return the error for memory that has run out."""
    return CapacityError(
        f"tier {tier_name!r} needs {format_size(size_bytes)} more, and only "
        f"{format_size(left_bytes)} is left on {source}"
    )
