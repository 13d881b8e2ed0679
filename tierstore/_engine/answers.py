"""Checks a policy's answers before anything is done with them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import PolicyError
from tierstore._engine.protocol import Layout, Moves

# A large table is counted in pieces, so that no second array for all its pages is needed.
_COUNT_CHUNK_PAGES = 1 << 20


@dataclass(frozen=True, eq=False)
class CheckedMoves:
    """Moves that fit. Each changes its page's tier, and they are in ascending page order."""

    pages: NDArray[np.int64]
    tables: NDArray[np.intp]
    sources: NDArray[np.uint8]
    targets: NDArray[np.uint8]
    resident_pages: NDArray[np.int64]
    """``[tables, tiers]``, once the moves are made."""


def check_start(layout: Layout, answer: object) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return a copy of the first placement, and its ``[tables, tiers]`` page counts."""
    placement = _integers("the placement from start()", answer, layout.tier_count, "tier")
    if len(placement) != layout.page_count:
        raise PolicyError(f"start() placed {len(placement)} pages of {layout.page_count}")
    placement = placement.astype(np.uint8)
    resident = count_resident(layout, placement)
    _check_capacity("the placement from start()", layout, resident)
    return placement, resident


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
    sources = placement[pages]
    if not (real := sources != targets).all():
        pages, sources, targets = pages[real], sources[real], targets[real]
    tables = tables_of_sorted(layout, pages)
    arrivals = count_by_table_and_tier(layout, tables, targets)
    if (moved_bytes := int((layout.page_bytes @ arrivals).sum())) > budget_bytes:
        raise PolicyError(f"the moves copy {moved_bytes} bytes, past the budget of {budget_bytes}")
    resident = resident_pages + arrivals - count_by_table_and_tier(layout, tables, sources)
    _check_capacity("the moves", layout, resident)
    return CheckedMoves(pages, tables, sources, targets, resident)


def tables_of_sorted(layout: Layout, pages: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return `Layout.table_of` for ascending pages, with one search a table and not one a page."""
    bounds = np.searchsorted(pages, layout.page_offsets)
    return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))


def count_by_table_and_tier(
    layout: Layout,
    tables: NDArray[np.intp],
    tiers: NDArray[np.uint8],
    weights: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """Return ``[tables, tiers]``: how often each pair occurs, or the sum of its weights."""
    shape = len(layout.table_names), layout.tier_count
    cells = np.bincount(tables * shape[1] + tiers, weights, minlength=shape[0] * shape[1])
    return cells.astype(np.int64).reshape(shape)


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
