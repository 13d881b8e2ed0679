"""What a policy is told, what it answers, and how its answers are checked before use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, InvalidValueError, PolicyError
from tierstore._base.shapes import MAX_PAGES, TableShape
from tierstore._base.sizes import format_size

_MAX_TIERS = 255
# A large table is counted in pieces, so that no second array for all its pages is needed.
_COUNT_CHUNK_PAGES = 1 << 20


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

    @property
    def table_pages(self) -> NDArray[np.int64]:
        """For each table, the number of its pages."""
        return np.diff(self.page_offsets)

    @property
    def total_bytes(self) -> int:
        """What all pages take."""
        return int(self.table_pages @ self.page_bytes)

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


@dataclass(frozen=True, eq=False)
class CheckedMoves:
    """Moves that fit. Each changes its page's tier, and they are in ascending page order."""

    pages: NDArray[np.int64]
    tables: NDArray[np.intp]
    sources: NDArray[np.uint8]
    targets: NDArray[np.uint8]
    arrivals: NDArray[np.int64]
    """``[tables, tiers]``, as the next two are."""
    departures: NDArray[np.int64]
    resident_pages: NDArray[np.int64]
    """Once the moves are made."""


def build_layout(
    shapes: Mapping[str, TableShape], capacities_bytes: Sequence[int | None], *, seed: int = 0
) -> Layout:
    """Return the layout of some tables in some tiers. A capacity of None is as much as is needed.

    Tiers are charged for whole pages. One with room for every row is given room for every page,
    so that a partly empty last page does not keep ``"100%"`` from holding the model.
    """
    if not 1 <= (tiers := len(capacities_bytes)) <= _MAX_TIERS:
        raise InvalidValueError(f"there must be 1 to {_MAX_TIERS} tiers, not {tiers}")
    row_total = sum(shape.total_bytes for shape in shapes.values())
    page_total = sum(shape.pages * shape.page_bytes for shape in shapes.values())
    capacities = [page_total if c is None or c >= row_total else c for c in capacities_bytes]
    if sum(capacities) < page_total:
        raise CapacityError(
            f"the tiers hold {format_size(sum(capacities))} ({sum(capacities):,} bytes) and the "
            f"tables need {format_size(page_total)} ({page_total:,} bytes) in whole pages: "
            "raise a capacity, or leave the last tier's unset"
        )
    return Layout(
        table_names=tuple(shapes),
        page_offsets=np.cumsum([0, *(shape.pages for shape in shapes.values())]),
        page_bytes=np.array([shape.page_bytes for shape in shapes.values()]),
        row_bytes=np.array([shape.row_bytes for shape in shapes.values()]),
        capacity_bytes=np.array(capacities),
        seed=seed,
    )


def check_page_count(layout: Layout) -> None:
    """Refuse more pages than a policy, or a page table, can number."""
    if layout.page_count > MAX_PAGES:
        raise InvalidValueError(
            f"the tables have {layout.page_count:,} pages and the limit is {MAX_PAGES:,}: "
            "raise page_rows, or make the last tier a file"
        )


def check_start(layout: Layout, answer: object) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return a copy of the first placement, and its ``[tables, tiers]`` page counts."""
    placement = _integers("the placement from start()", answer, layout.tier_count, "tier")
    if len(placement) != layout.page_count:
        raise PolicyError(f"start() placed {len(placement)} pages of {layout.page_count}")
    placement = placement.astype(np.uint8)
    resident = count_resident(layout, placement)
    _check_capacity("the placement from start()", layout, resident)
    return placement, resident


def check_moves(
    layout: Layout,
    placement: NDArray[np.uint8],
    resident_pages: NDArray[np.int64],
    budget_bytes: int,
    answer: object,
) -> CheckedMoves:
    """Check an answer on its end state. A page sent to the tier that holds it costs nothing."""
    if not isinstance(answer, Moves):
        raise PolicyError(f"step() must return Moves, not {type(answer).__name__}")
    pages = _integers("Moves.pages", answer.pages, layout.page_count, "page").astype(np.int64)
    targets = _integers("Moves.tiers", answer.tiers, layout.tier_count, "tier").astype(np.uint8)
    if len(pages) != len(targets):
        raise PolicyError(f"Moves has {len(pages)} pages and {len(targets)} tiers")
    # One sort of page and tier together is several times as fast as an argsort.
    keys = np.sort(pages << 8 | targets)
    pages, targets = keys >> 8, keys.astype(np.uint8)
    if len(repeated := pages[1:][pages[1:] == pages[:-1]]):
        raise PolicyError(f"Moves names page {repeated[0]} more than once")
    sources = placement.take(pages)
    if not (real := sources != targets).all():
        pages, sources, targets = pages[real], sources[real], targets[real]
    moves = count_moves(layout, resident_pages, pages, sources, targets)
    if (moved_bytes := int((layout.page_bytes @ moves.arrivals).sum())) > budget_bytes:
        raise PolicyError(f"the moves copy {moved_bytes} bytes, past the budget of {budget_bytes}")
    _check_capacity("the moves", layout, moves.resident_pages)
    return moves


def count_moves(
    layout: Layout,
    resident_pages: NDArray[np.int64],
    pages: NDArray[np.int64],
    sources: NDArray[np.uint8],
    targets: NDArray[np.uint8],
) -> CheckedMoves:
    """Return the moves of ascending `pages`, with what they make of `resident_pages`."""
    tables = tables_of_sorted(layout, pages)
    arrivals = count_by_table_and_tier(layout, pages, targets)
    departures = count_by_table_and_tier(layout, pages, sources)
    resident_pages = resident_pages + arrivals - departures
    return CheckedMoves(pages, tables, sources, targets, arrivals, departures, resident_pages)


def count_resident(layout: Layout, placement: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return the ``[tables, tiers]`` page counts of a placement."""
    resident = np.zeros((len(layout.table_names), layout.tier_count), np.int64)
    for table, counts in enumerate(resident):
        tiers = placement[layout.page_offsets[table] : layout.page_offsets[table + 1]]
        for first in range(0, len(tiers), _COUNT_CHUNK_PAGES):
            chunk = tiers[first : first + _COUNT_CHUNK_PAGES]
            # A comparison is twenty times as fast as bincount.
            counts += [np.count_nonzero(chunk == tier) for tier in range(len(counts))]
    return resident


def tables_of_sorted(layout: Layout, pages: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return `Layout.table_of` for ascending pages, with one search a table and not one a page."""
    bounds = np.searchsorted(pages, layout.page_offsets)
    return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))


def count_by_table_and_tier(
    layout: Layout, pages: NDArray[np.int64], tiers: NDArray[np.uint8], weights: Any = 1
) -> NDArray[np.int64]:
    """Return ``[tables, tiers]``: the sum of the weights of ascending `pages` in each."""
    sums = np.zeros((len(layout.table_names), layout.tier_count), np.int64)
    bounds = pages.searchsorted(layout.page_offsets)
    tables = np.flatnonzero(bounds[:-1] < bounds[1:])
    for tier in range(layout.tier_count):  # several times as fast as one bincount
        sums[tables, tier] = np.add.reduceat((tiers == tier) * weights, bounds[tables])
    return sums


def _integers(what: str, value: object, limit: int, noun: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise PolicyError(f"{what} is not an array: {error}") from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise PolicyError(f"{what} must be a 1-D integer array, not {array.ndim}-D {array.dtype}")
    if array.size and (array.min() < 0 or array.max() >= limit):
        wrong = array[(array < 0) | (array >= limit)][0]
        raise PolicyError(f"{what} names {noun} {wrong}, and {noun}s run from 0 to {limit - 1}")
    return array


def _check_capacity(what: str, layout: Layout, resident_pages: NDArray[np.int64]) -> None:
    used_bytes = layout.page_bytes @ resident_pages
    if len(overfull := np.flatnonzero(used_bytes > layout.capacity_bytes)):
        tier = overfull[0]
        raise PolicyError(
            f"{what} would put {used_bytes[tier]} bytes in tier {tier}, "
            f"past its capacity of {layout.capacity_bytes[tier]}"
        )
