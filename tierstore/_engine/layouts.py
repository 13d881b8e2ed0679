"""Builds the `Layout` of some tables in some tiers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.shapes import MAX_PAGES, TableShape
from tierstore._base.sizes import format_size
from tierstore._engine.protocol import Layout

MAX_TIERS = 255


def build_layout(
    shapes: Mapping[str, TableShape],
    capacities_bytes: Sequence[int | None],
    *,
    heat: NDArray[Any] | None = None,
    seed: int = 0,
) -> Layout:
    """Return the layout; a capacity of None is as much as is needed.

    Tiers are charged for whole pages. One with room for every row is given room for every page,
    so that a partly empty last page does not keep ``"100%"`` from holding the model.
    """
    pages = [shape.pages for shape in shapes.values()]
    if not 1 <= len(capacities_bytes) <= MAX_TIERS:
        raise InvalidValueError(
            f"there must be 1 to {MAX_TIERS} tiers, not {len(capacities_bytes)}"
        )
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
        page_offsets=np.cumsum([0, *pages]),
        page_bytes=np.array([shape.page_bytes for shape in shapes.values()]),
        row_bytes=np.array([shape.row_bytes for shape in shapes.values()]),
        capacity_bytes=np.array(capacities),
        heat=heat,
        seed=seed,
    )


def check_page_count(layout: Layout) -> None:
    """Refuse more pages than a policy, or a page table, can number."""
    if layout.page_count > MAX_PAGES:
        raise InvalidValueError(
            f"the tables have {layout.page_count:,} pages and the limit is {MAX_PAGES:,}: "
            "raise page_rows, or make the last tier a file"
        )


def common_tables(ours: Sequence[str], theirs: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the indices, in each list, of the names that are in both."""
    their_index = {name: index for index, name in enumerate(theirs)}
    common = [index for index, name in enumerate(ours) if name in their_index]
    return common, [their_index[ours[index]] for index in common]
