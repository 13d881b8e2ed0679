"""Finds the cheapest setting that reaches a target, with few trials.

Throughput need not rise with DRAM: hottest-first overloads a large DRAM, and migrations add
noise. So a size counts only if every larger size of its family that was tried reached the target
too, and the answer's family is always surveyed over the whole range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tierstore._base.sizes import GIB, KIB, MIB

SURVEY_SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)

TOLERANCE = 0.02
"""Costs closer than this are a tie: the model is not that exact."""


class Family(NamedTuple):
    """Settings that differ only in the size of DRAM."""

    policy: str
    page_rows: int | None


class Candidate(NamedTuple):
    """One setting to try."""

    family: Family
    dram_bytes: int


def survey(families: Sequence[Family], total_bytes: int) -> list[Candidate]:
    """Return candidates that span the range from a sliver of the model to all of it."""
    sizes = {total_bytes if s == 1 else _rounded(total_bytes * s) for s in SURVEY_SHARES}
    return [Candidate(family, size) for family in families for size in sorted(sizes)]


def four_fifths(dram_bytes: int) -> int:
    """Return the size that is always tried below an answer."""
    return dram_bytes * 4 // 5


@dataclass
class DramSearch:
    """What to search. `cost` is linear in the size of DRAM, or nearly."""

    policies: Sequence[str]
    page_sizes: Sequence[int | None]
    """The first is surveyed at every size; the others are tried where they would be cheaper."""
    total_bytes: int
    least_step_bytes: int
    cost: Callable[[Candidate], float]
    reaches: Callable[[Sequence[Candidate]], Sequence[bool]]
    """Tries some candidates, all at once."""

    def cheapest(self) -> Candidate | None:
        """Return the cheapest candidate found to reach the target, or None if none did."""
        self._reached: dict[Candidate, bool] = {}
        self._families = [Family(p, rows) for rows in self.page_sizes for p in self.policies]
        total_bytes = self.total_bytes
        self._try(survey(self._families[: len(self.policies)], total_bytes))
        while True:
            if (best := self._best()) is None:
                if not self._try(survey(self._families, total_bytes)):
                    return None
            elif not (
                self._try([Candidate(best.family, 0), *survey([best.family], total_bytes)])
                or self._try(self._between(best))
                or self._try([Candidate(best.family, four_fifths(best.dram_bytes))])
                or self._try(self._challengers(best))
            ):
                return best

    def _try(self, candidates: Sequence[Candidate]) -> bool:
        """Try those that are new, and return whether there were any."""
        if new := [c for c in dict.fromkeys(candidates) if c not in self._reached]:
            self._reached.update(zip(new, self.reaches(new), strict=True))
        return bool(new)

    def _best(self) -> Candidate | None:
        bars = {family: max(self._misses(family), default=-1) for family in self._families}
        winners = [c for c in self._reached if c.dram_bytes > bars[c.family]]
        return min(winners, key=lambda c: (self.cost(c), c.dram_bytes), default=None)

    def _misses(self, family: Family) -> list[int]:
        return [c.dram_bytes for c, ok in self._reached.items() if c.family == family and not ok]

    def _between(self, best: Candidate) -> list[Candidate]:
        """Return two sizes between the best and the nearest miss below it, until those meet."""
        high = best.dram_bytes
        low = max((size for size in self._misses(best.family) if size < high), default=0)
        if high - low <= max(TOLERANCE * high, self.least_step_bytes):
            return []
        # With no miss below, the answer may be orders of magnitude smaller.
        sizes = [low ** (1 - t) * high**t for t in (1 / 3, 2 / 3)] if low else [high / 8, high / 2]
        return [Candidate(best.family, _rounded(size)) for size in sizes]

    def _challengers(self, best: Candidate) -> list[Candidate]:
        """Return each other family at the largest size at which it would be clearly cheaper."""
        cost, total = self.cost, self.total_bytes
        # The tolerance is on what DRAM adds, since every setting pays for the rest of the model.
        bar = cost(best) - TOLERANCE * (cost(best) - cost(Candidate(best.family, 0)))
        challengers = []
        for family in self._families:
            least, most = cost(Candidate(family, 0)), cost(Candidate(family, total))
            if family != best.family and least < min(bar, most):
                size = _rounded(total * min((bar - least) / (most - least), 1))
                if all(miss < size for miss in self._misses(family)):
                    challengers.append(Candidate(family, size))
        return challengers


def _rounded(size_bytes: float) -> int:
    """Round down, by less than half a percent, to a size that is short to write."""
    unit = next((unit for unit in (GIB, MIB, KIB) if size_bytes >= 200 * unit), 1)
    return int(size_bytes // unit) * unit
