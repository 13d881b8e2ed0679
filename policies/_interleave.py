"""``interleave``: Linux's weighted interleave."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.placing import fill_in_order, place

_MAX_WEIGHT = 255  # as in Linux


class Interleave:
    """Deals pages out to the tiers in turn, blind to heat, and never moves them.

    As in Linux, pages whose tier is full go to another.

    Parameters
    ----------
    weights
        How many pages each tier takes in its turn, as a list or as text like ``"3:1"``. The best
        weights follow the tiers' bandwidths. Default: 3 for the first tier and 2 for each other,
        which suits CXL memory with two thirds of DRAM's bandwidth.
    """

    def __init__(self, *, weights: Sequence[int] | str | None = None) -> None:
        self._weights = None if weights is None else _parse_weights(weights)

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page."""
        weights = self._weights or [3] + [2] * (layout.tier_count - 1)
        if len(weights) != layout.tier_count:
            raise InvalidValueError(
                f"interleave has {len(weights)} weights for {layout.tier_count} tiers"
            )
        turns = np.repeat(np.arange(layout.tier_count, dtype=np.uint8), weights)
        unplaced_bytes = layout.total_bytes

        def deal(
            layout: Layout, placement: NDArray[np.uint8], tables: list[int], tier: int, room: int
        ) -> None:
            def in_turn(table: int, pages: slice) -> NDArray[np.bool_]:
                return turns[np.arange(pages.start, pages.stop) % len(turns)] == tier

            nonlocal unplaced_bytes
            left = fill_in_order(layout, placement, tables, tier, room, in_turn)
            unplaced_bytes -= room - left
            # It also takes what the slower tiers have no room for.
            overflow = unplaced_bytes - sum(layout.capacity_bytes[tier + 1 :].tolist())
            if overflow > 0:
                extra = min(left, overflow + int(layout.page_bytes.max()) - 1)
                unplaced_bytes -= extra - fill_in_order(layout, placement, tables, tier, extra)

        return place(layout, deal, refill=fill_in_order)

    def step(self, epoch: Epoch) -> Moves:
        """Move nothing."""
        return Moves()


def _parse_weights(weights: object) -> list[int]:
    if isinstance(weights, str):
        try:
            weights = [int(part) for part in weights.replace(",", ":").split(":")]
        except ValueError:
            raise InvalidValueError(f"weights must look like '3:1', not {weights!r}") from None
    if not isinstance(weights, Sequence | np.ndarray):
        raise InvalidTypeError(f"weights must be a list or text like '3:1', not {weights!r}")
    checked = [check_int("a weight", weight, 0, _MAX_WEIGHT) for weight in weights]
    if not any(checked):
        raise InvalidValueError("at least one weight must be above 0")
    return checked
