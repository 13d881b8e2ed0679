"""What a policy is told, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


def _no_pages() -> NDArray[np.int64]:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """The pages of a store and the room in its tiers. Tier 0 is the fastest.

    Of a large model over a file, these are only the tracked pages, whose numbers are reused.

    Attributes
    ----------
    table_names
        The tables, in order.
    page_offsets
        Pages are numbered across tables: table ``t`` has ``page_offsets[t]:page_offsets[t + 1]``.
    page_bytes
        For each table, what one of its pages takes of a tier.
    capacity_bytes
        For each tier.
    heat
        For each page, from a save or a profile trace, or None. Higher is hotter.
    seed
        For whatever the policy draws at random.
    row_bytes
        For each table, the bytes that one lookup reads. Default: `page_bytes`.
    """

    table_names: tuple[str, ...]
    page_offsets: NDArray[np.int64]
    page_bytes: NDArray[np.int64]
    capacity_bytes: NDArray[np.int64]
    heat: NDArray[Any] | None = None
    seed: int = 0
    row_bytes: NDArray[np.int64] = field(default_factory=_no_pages)

    def __post_init__(self) -> None:
        object.__setattr__(self, "table_names", tuple(self.table_names))
        if len(self.row_bytes) == 0:
            object.__setattr__(self, "row_bytes", self.page_bytes)
        for name in ("page_offsets", "page_bytes", "capacity_bytes", "row_bytes"):
            array = np.array(getattr(self, name), dtype=np.int64)
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    @property
    def page_count(self) -> int:
        """The number of pages in all tables."""
        return int(self.page_offsets[-1])

    @property
    def tier_count(self) -> int:
        """The number of tiers."""
        return len(self.capacity_bytes)

    @property
    def page_rows(self) -> NDArray[np.int64]:
        """For each table, the rows of a page."""
        return self.page_bytes // self.row_bytes

    def table_of(self, pages: NDArray[np.integer[Any]]) -> NDArray[np.intp]:
        """Return the index of each page's table."""
        return np.searchsorted(self.page_offsets, pages, side="right") - 1


@dataclass(frozen=True, eq=False)
class Moves:
    """Page ``pages[i]`` goes to tier ``tiers[i]``. ``Moves()`` moves nothing."""

    pages: NDArray[np.int64] = field(default_factory=_no_pages)
    tiers: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))


@dataclass(frozen=True, kw_only=True, eq=False)
class Epoch:
    """What was read since the last epoch, and how the tiers are doing. Arrays are read-only.

    Attributes
    ----------
    index
        Counts epochs from 0.
    lookups
        Ids read in this epoch, sampled or not.
    sample_rate
        The share of those that `counts` covers.
    pages, counts
        The distinct sampled pages, ascending, and how often each was sampled.
    placement
        The tier of each page. It is a live view: copy what you want to keep.
    applied
        The moves of the previous epoch that really happened.
    free_bytes
        For each tier, the capacity that is unused.
    traffic_bytes
        For each tier, the bytes that this epoch's lookups read, estimated from the sampled ids.
    latency_ns
        For each tier, its latency under load, queueing included. All zeros where latencies
        cannot be told apart, as on emulated tiers.
    budget_bytes
        The most that the answer may move.
    next_pages, next_counts
        The next epoch's `pages` and `counts`. Given only in a replay, and only to a policy with
        ``needs_foresight = True``.
    """

    index: int
    lookups: int
    sample_rate: float
    pages: NDArray[np.int64]
    counts: NDArray[np.int64]
    placement: NDArray[np.uint8]
    applied: Moves
    free_bytes: NDArray[np.int64]
    traffic_bytes: NDArray[np.float64]
    latency_ns: NDArray[np.float64]
    budget_bytes: int
    next_pages: NDArray[np.int64] | None = None
    next_counts: NDArray[np.int64] | None = None


@runtime_checkable
class Policy(Protocol):
    """Decides which tier holds each page.

    A policy may also have ``heat()``, which returns a number for each page: ``Store.save`` keeps
    it, and `Layout.heat` brings it back. ``forget(pages)``, if it has that, is told of the pages
    that now hold other rows. ``state_bytes``, the memory that it keeps, counts as metadata. One
    object serves one store, which calls `start` again when its layout changes.
    """

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page."""

    def step(self, epoch: Epoch) -> Moves:
        """Return the moves to make. They are checked as a whole, on their end state."""
