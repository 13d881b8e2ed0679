"""``learned``: the bytes that are predicted to be read most go to the fastest tier."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_float
from tierstore._engine.protocol import Epoch, Layout, Moves
from tierstore.policies._parts.forecast import Forecast
from tierstore.policies._parts.placing import hottest_first
from tierstore.policies._parts.shortlist import Shortlist

STORAGE_NS = 10_000.0
"""A tier this slow is storage. Memory takes under a microsecond, and flash tens."""

# The lead over a resident page that any move needs, since predictions are noisy, and the further
# lead that a move at full price needs.
_LEAST_LEAD, _PRICED_LEAD = 0.1, 0.1
# The reads by which a page must lead, for each of its rows, at full price. A swap costs about four,
# but it runs beside the lookups and delays none while the tiers have bandwidth to spare.
_PRICED_READS = 0.1
# The further lead at full price where few of the ids are sampled, since chance then orders the
# pages near the border. On drifting traffic it halved the moves for 0.1 points of DRAM's share.
_SAMPLED_LEAD = 0.8


class Learned:
    """Keeps the pages with the most predicted reads for each byte in the fastest tiers.

    It predicts a page's reads in the next epoch from its age and its counts, with a model that it
    fits to the traffic as it passes. The slower the next tier, the less a move has to gain.

    Parameters
    ----------
    half_life
        The span that predictions are scaled to, in sampled ids for each page that the first tier
        holds. A page has one count that halves in half of that, and one in eight times that.
    margin
        The least number of predicted sampled ids by which a page must lead another to displace it.
    """

    def __init__(self, *, half_life: float = 32.0, margin: float = 0.0) -> None:
        self._half_life = check_float("half_life", half_life, 1e-3, 1e12)
        self._margin = check_float("margin", margin, 0, 1e12)

    def start(self, layout: Layout) -> NDArray[np.uint8]:
        """Return a tier for each page: by `Layout.heat` if there is one, else in order."""
        placement = hottest_first(layout)
        self._forecast = Forecast(layout, self._half_life)
        self._layout = replace(layout, heat=None)  # it is as large as the history, and is in it
        self.state_bytes = 4 * layout.page_count  # a word of history each
        return placement

    def step(self, epoch: Epoch) -> Moves:
        """Learn from the epoch, and promote the pages that are predicted to earn it."""
        self._forecast.update(listed := Shortlist(self._layout, epoch))
        self._promote(listed, listed.read, epoch, _PRICED_READS * _price(epoch))
        return listed.moves()

    def heat(self) -> NDArray[np.float32]:
        """Return each page's predicted count of sampled ids."""
        return self._forecast.heat()

    def forget(self, pages: NDArray[np.int64]) -> None:
        """Treat `pages` as never read."""
        self._forecast.forget(pages)

    def _promote(
        self,
        listed: Shortlist,
        positions: NDArray[np.int64],
        epoch: Epoch,
        reads: float,
        extra_count: float = 0.0,
    ) -> None:
        """Promote pages that earn a move, which costs `reads` for each row, and `extra_count`."""
        cost = reads * epoch.sample_rate * self._layout.page_bytes / self._layout.row_bytes
        lead = _PRICED_LEAD + _SAMPLED_LEAD * (1 - epoch.sample_rate)
        ratio = 1 + _LEAST_LEAD + lead * _price(epoch)
        listed.promote_leaders(positions, np.maximum(self._margin, cost + extra_count), ratio)


def _price(epoch: Epoch) -> float:
    """Return what a move costs beside what a read of the slowest tier loses, from 0 to 1.

    It is 1 where that tier takes up to three times as long as the first, as CXL memory does, or
    where its latency is unknown.
    """
    first_ns, slowest_ns = epoch.latency_ns[0], np.max(epoch.latency_ns)
    if first_ns > 0 and slowest_ns > 3 * first_ns:
        return float(2 * first_ns / (slowest_ns - first_ns))
    return 0.0 if slowest_ns >= STORAGE_NS else 1.0
