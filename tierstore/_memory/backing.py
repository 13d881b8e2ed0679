"""What an arena needs from the memory behind it."""

from typing import Protocol

from tierstore._memory.regions import Supply


class Backing(Protocol):
    """The memory of one tier: ordinary, bound to NUMA nodes, or a devdax device.

    The store reserves one range of addresses for all its tiers, untouched and advised to use huge
    pages. Each backing is given a part of it, which starts and ends at a multiple of
    `alignment_bytes`, and commits it in whole slabs.
    """

    @property
    def alignment_bytes(self) -> int:
        """A power of two, at least a huge page."""

    def available_bytes(self) -> int | None:
        """Return how much could be committed now, or None if that is not known."""

    def attach(self, address: int, size_bytes: int, supply: Supply = ...) -> None:
        """Take over a part of the reserved range. Called once, before any write to it."""

    def commit(self, address: int, size_bytes: int) -> None:
        """Make a range safe to write, in this tier's memory, or raise ``CapacityError``.

        A failed commit leaves the range as it was.
        """

    def release(self, address: int, size_bytes: int) -> None:
        """Give the memory of a committed range back. It may be committed again."""

    def close(self) -> None:
        """Let go of locks and files, after the range is unmapped. Safe to repeat."""
