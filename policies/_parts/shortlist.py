"""How every policy that moves pages chooses them, without looking at all pages.

An epoch's *shortlist* has the pages just read, which may move up, and the faster tiers' pages in
every so many blocks, which may move down. The blocks take turns. So small tiers are looked at
whole, and the pages that leave a large one are the coldest of a sample.

A policy scores the listed pages, promotes or demotes some, and returns the moves. They always fit
the tiers and the budget. Nothing here outlasts the epoch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import prefetch
from tierstore._engine.protocol import Epoch, Layout, Moves, tables_of_sorted

Positions = NDArray[np.int64]
Scores = NDArray[np.float32]

WIDE_SAMPLE = 8.0
"""A `sample_per_read` for a policy that promotes all that is read, and so needs many victims."""

_BLOCK_PAGES = 64  # one bit of a word for each
_BLOCKS_AHEAD = 8

# A smaller sample would cost less than an epoch's Python does anyway. To find each of its pages,
# the search passes over at most so many others.
_LEAST_SAMPLE_PAGES, _MOST_PASSED = 1 << 14, 128

# Bounds an epoch's time whatever the budget. What is left waits for the next epoch.
_MAX_MOVES = 1 << 19
_MOVES, _BYTES = 0, 1

# Counts are noisy by about their square root, and pages with high, nearly equal counts would trade
# places for ever. So from about 11 counts up, the margin grows with the noise.
_DEVIATIONS, _FORGIVEN_COUNTS = 1.5, 4.0

# A page that was never read is not worth moving, even into free room.
_LEAST_SCORE = 1e-30


def checked_pages(layout: Layout, pages: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a copy of `pages` that is safe to hand to compiled loops, which check no bounds."""
    pages = np.array(pages, np.int64)
    if pages.ndim != 1 or (pages.view(np.uint64) >= layout.page_count).any():
        raise InvalidValueError(f"pages must be a list of numbers below {layout.page_count}")
    return pages


def borrowing(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates nothing, and so needs no reference counts.

    Counting them takes two atomic operations for each array in each call: most of a move's time,
    and much of the compiler's.
    """
    dispatcher = jit(function)
    dispatcher.targetoptions["_nrt"] = False
    return dispatcher


class _Lead(NamedTuple):
    """What a page needs to displace another: see `Shortlist.promote_leaders`."""

    margin: Any = 0.0
    ratio: float = 1.0
    deviations: float = 0.0


_NO_LEAD = _Lead()


class _Arrays(NamedTuple):
    """A shortlist as the compiled loop sees it."""

    scores: Scores
    tables: NDArray[np.intp]
    sources: NDArray[np.uint8]
    targets: NDArray[np.uint8]
    page_bytes: NDArray[np.int64]
    share_per_score: NDArray[np.float64]
    headroom: NDArray[np.float64]
    free_bytes: NDArray[np.int64]
    allowance: NDArray[np.int64]
    """The ``_MOVES`` and the ``_BYTES`` that are left."""


class Shortlist:
    """One epoch's candidates, each known by its position in `pages`, and the moves made so far.

    Parameters
    ----------
    sample_per_read
        How many pages that may move down to list for each page that was read.
    every_tier
        Sample the last tier too, so that `demote` can swap with it.

    Attributes
    ----------
    pages, tables, tiers
        The listed pages, with their tables and where they are before any move.
    read, counts
        The positions of the pages that were read, which come first, and their sampled ids.
    stride
        The sample has one block of pages in so many.
    scores
        For the policy to set: what each page is worth for each of its bytes. None is negative.
    headroom, share_per_score
        For a policy that limits traffic to set: the share of it that each tier and the faster ones
        may still gain, and for each table the share that a score of 1 stands for.
    """

    def __init__(
        self,
        layout: Layout,
        epoch: Epoch,
        *,
        sample_per_read: float = 0.5,
        every_tier: bool = False,
    ) -> None:
        # An epoch may have been built by hand.
        read, self.counts = checked_pages(layout, epoch.pages), np.array(epoch.counts, np.float64)
        placement = np.ascontiguousarray(epoch.placement, np.uint8)
        if self.counts.shape != read.shape or placement.shape != (layout.page_count,):
            raise InvalidValueError("an epoch needs a count for each page read, and a tier for all")
        if (read[1:] <= read[:-1]).any():
            raise InvalidValueError("an epoch's pages must be distinct and ascending")

        tiers = layout.tier_count - (not every_tier)
        used_bytes = (layout.capacity_bytes - epoch.free_bytes).tolist()
        held = layout.page_count * sum(used_bytes[:tiers]) // max(sum(used_bytes), 1)
        wanted = max(int(len(read) * sample_per_read), _LEAST_SAMPLE_PAGES)
        self.stride = max(held // wanted, layout.page_count // (wanted * _MOST_PASSED), 1)
        most_held = sum(used_bytes[:tiers]) // int(layout.page_bytes.min(initial=1 << 62))
        sample = np.empty(min(most_held, len(placement) // self.stride + _BLOCK_PAGES), np.int64)
        found = _sample(placement, tiers, epoch.index % self.stride, self.stride, read, sample)
        parts = read, sample[:found]

        self.pages, self.read = np.concatenate(parts), np.arange(len(read))
        self.tables = np.concatenate([tables_of_sorted(layout, part) for part in parts])
        self.tiers = placement.take(self.pages)
        self.scores = np.zeros(len(self.pages), np.float32)
        self.headroom = np.full(layout.tier_count, np.inf)
        self.share_per_score = np.zeros(len(layout.table_names))
        self._layout, self._targets = layout, self.tiers.copy()
        self._free_bytes = np.array(epoch.free_bytes, np.int64)
        self._allowance = np.array([_MAX_MOVES, min(epoch.budget_bytes, 1 << 62)], np.int64)

    def score_counts(self, counts: Scores) -> None:
        """Set `scores`, given a count of sampled ids for each listed page."""
        self.scores = counts / self._layout.page_bytes.astype(np.float32).take(self.tables)

    def hottest_first(self, positions: Positions) -> Positions:
        """Return `positions` by falling score."""
        return _sorted(positions, ~self.scores.view(np.uint32).take(positions), len(positions))

    def promote(self, positions: Positions, lead: _Lead = _NO_LEAD) -> None:
        """Move each of `positions` in turn to the fastest tier that has room or colder pages."""
        for tier in np.flatnonzero(self._layout.capacity_bytes[:-1]).tolist():
            if self.headroom[tier] > 0:
                self._exchange(positions[self.tiers.take(positions) > tier], tier, lead)

    def promote_leaders(self, positions: Positions, margin: Any, ratio: float = 1.0) -> None:
        """Promote pages, hottest first, in place of those that they clearly lead.

        A page's count, less `margin` sampled ids, must be `ratio` times as high for each byte.
        `margin` is one number, or one for each table.
        """
        page_bytes, least = self._layout.page_bytes, _LEAST_SCORE
        if len(positions) and self._free_bytes[:-1].max(initial=0) < page_bytes.min():
            # Most pages that are read could displace none, and need no sorting.
            is_above = self.tiers < self._layout.tier_count - 1
            coldest = self.scores.compress(is_above).min(initial=np.inf)
            least = max(least, ratio * float(coldest) + np.min(margin / page_bytes))
        may_rise = (self.tiers > 0) & (self.scores > least)
        leaders = self.hottest_first(positions.compress(may_rise.take(positions)))
        self.promote(leaders, _Lead(margin, float(ratio), _DEVIATIONS))

    def demote(self, positions: Positions, tier: int, down: int) -> None:
        """Move those of `positions` that are in `tier` to tier `down`, until it has headroom."""
        # If the slower tier is full, a much colder page comes up in exchange.
        self._exchange(positions[self.tiers[positions] == tier], down, _Lead(ratio=4.0))

    def moved(self) -> Positions:
        """Return the positions of the pages in `moves`."""
        return np.flatnonzero(self._targets != self.tiers)

    def moves(self) -> Moves:
        """Return the moves."""
        moved = self.moved()
        return Moves(self.pages[moved], self._targets[moved])

    def _exchange(self, candidates: Positions, tier: int, lead: _Lead) -> None:
        if not len(candidates):
            return
        page_bytes = self._layout.page_bytes
        residents = np.flatnonzero((self.tiers == tier) & (self._targets == tier))
        most = min(len(candidates) * -int(-page_bytes.max() // page_bytes.min()), _MAX_MOVES)
        victims = _sorted(residents, self.scores.view(np.uint32).take(residents), most)
        arrays = _Arrays(
            self.scores,
            self.tables,
            self.tiers,
            self._targets,
            page_bytes,
            self.share_per_score,
            self.headroom,
            self._free_bytes,
            self._allowance,
        )
        lead = lead._replace(margin=np.full(len(page_bytes), lead.margin, np.float64))
        _exchange(arrays, candidates, victims, tier, lead)


def _sorted(positions: Positions, ranks: NDArray[np.uint32], count: int) -> Positions:
    """Return the `count` positions of lowest rank, in order.

    Scores that are not negative have the order of their bits, and one sort of rank and position
    together is several times as fast as an argsort.
    """
    keys = ranks.astype(np.uint64)
    keys <<= 32
    keys |= positions.view(np.uint64)
    if count < len(keys):
        keys.partition(count)
    (keys := keys[:count]).sort()
    keys &= 0xFFFFFFFF
    return keys.view(np.int64)


@borrowing
def _exchange(
    arrays: _Arrays, candidates: Positions, victims: Positions, tier: int, lead: _Lead
) -> None:
    """Move `candidates` to `tier`, making room with `victims`, which come coldest first."""
    scores, tables, sources, targets, page_bytes, shares, headroom, free_bytes, allowance = arrays
    hopeless_bytes, taken = np.iinfo(np.int64).max, 0
    for page in candidates:
        source, size = int(sources[page]), page_bytes[tables[page]]
        # Going up, to overshoot by less than half of the page's share still ends nearer the limit.
        room = 2 * headroom[tier] if source > tier else -headroom[source]
        is_wanted = scores[page] * shares[tables[page]] < room
        if targets[page] != source or size >= hopeless_bytes or not is_wanted:
            continue
        count = scores[page] * size
        noise = lead.deviations * np.sqrt(count) - _FORGIVEN_COUNTS
        bar = np.float32((count - max(lead.margin[tables[page]], noise)) / (lead.ratio * size))
        first, copied_bytes = taken, size
        _move(arrays, page, tier)
        while free_bytes[tier] < 0 and taken < len(victims) and scores[victims[taken]] < bar:
            size_out = page_bytes[tables[victims[taken]]]
            home = min(tier + 1, source)
            while home < len(free_bytes) and (home == tier or free_bytes[home] < size_out):
                home += 1
            if home == len(free_bytes):
                break
            _move(arrays, victims[taken], home)
            taken, copied_bytes = taken + 1, copied_bytes + size_out
        moves = 1 + taken - first
        if (
            free_bytes[tier] >= 0
            and moves <= allowance[_MOVES]
            and copied_bytes <= allowance[_BYTES]
        ):
            allowance[_MOVES] -= moves
            allowance[_BYTES] -= copied_bytes
        else:
            _move(arrays, page, source)
            for victim in victims[first:taken]:
                _move(arrays, victim, tier)
            hopeless_bytes, taken = size, first  # the candidates that follow are colder still


@inline
def _move(arrays: _Arrays, page: int, tier: int) -> None:
    table, source = arrays.tables[page], int(arrays.targets[page])
    share = arrays.scores[page] * arrays.share_per_score[table]
    arrays.targets[page] = tier
    arrays.free_bytes[source] += arrays.page_bytes[table]
    arrays.free_bytes[tier] -= arrays.page_bytes[table]
    for above in range(min(source, tier), max(source, tier)):
        arrays.headroom[above] += share if source < tier else -share


@borrowing
def _sample(
    placement: NDArray[np.uint8],
    tiers: int,
    first_block: int,
    stride: int,
    read: NDArray[np.int64],
    sample: NDArray[np.int64],
) -> int:
    """List the pages of some blocks that are in the first `tiers` and not `read`. Say how many."""
    count, at, step = 0, 0, stride * _BLOCK_PAGES
    for first in range(first_block * _BLOCK_PAGES, len(placement), step):
        later = np.int64(placement.ctypes.data) + first + _BLOCKS_AHEAD * step
        prefetch(later)
        prefetch(later + _BLOCK_PAGES - 1)  # a block may lie in two lines
        # Unsigned indices and no branch let LLVM vectorise this.
        mask = np.uint64(0)
        for offset in range(np.uint64(min(_BLOCK_PAGES, len(placement) - first))):
            mask |= np.uint64(placement[np.uint64(first) + offset] < tiers) << offset
        while mask and at < len(read) and read[at] < first + _BLOCK_PAGES:
            if read[at] >= first:
                mask &= ~np.uint64(1 << read[at] - first)
            at += 1
        while mask and count < len(sample):
            sample[count] = first + np.int64(trailing_zeros(mask))
            mask &= mask - np.uint64(1)
            count += 1
    return count
