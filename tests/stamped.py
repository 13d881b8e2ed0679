"""Small tables whose rows say what they are, and a policy that never lets them rest.

A row holds its own number in its even columns and its version in the odd ones. So a row from a
reused frame, a mix of two versions and a version that is too old can each be told at a glance.
"""

import numpy as np

import tierstore as ts
from tierstore.policies import Moves

ROWS = 2048
# Pages of three sizes, so that frames also pass from one table to another.
SHAPES = {"narrow": (4, 1), "paged": (4, 8), "wide": (20, 1)}  # dim, page_rows


class Shuffle:
    """Places all pages anew in each epoch, filling the first two tiers to the brim."""

    def start(self, layout):
        self._rng, self._limits = np.random.default_rng(0), np.cumsum(layout.capacity_bytes[:-1])
        self._bytes = np.repeat(layout.page_bytes, np.diff(layout.page_offsets))
        return self._shuffled()

    def step(self, epoch):
        tiers = self._shuffled()
        pages = np.flatnonzero(tiers != epoch.placement)
        return Moves(pages=pages, tiers=tiers[pages])

    def _shuffled(self):
        order, tiers = self._rng.permutation(len(self._bytes)), np.empty(len(self._bytes), np.uint8)
        ends = np.cumsum(self._bytes[order])
        tiers[order] = np.searchsorted(self._limits, ends)
        # A page that straddles two tiers' shares goes to the last tier, which has no limit.
        tiers[order[np.searchsorted(ends, self._limits, side="right")]] = len(self._limits)
        return tiers


def three_tiers(percent=30, **last):
    """`last` says where the last tier is, if not in ordinary memory."""
    return [
        ts.Tier("dram", f"{percent}%"),
        ts.Tier("near", f"{percent}%", emulated=True),
        ts.Tier("far", **last or {"emulated": True}),
    ]


def rows_of(table, ids, versions):
    rows = np.empty((len(ids), SHAPES[table][0]), np.float32)
    rows[:, 0::2] = (ids + ROWS * list(SHAPES).index(table))[:, None]
    rows[:, 1::2] = np.reshape(versions, (-1, 1))
    return rows


def make_store(**options):
    tables = {
        name: ts.Table(rows_of(name, np.arange(ROWS), 0), page_rows=page_rows)
        for name, (_, page_rows) in SHAPES.items()
    }
    return ts.Store(tables, three_tiers(), Shuffle(), **options)
