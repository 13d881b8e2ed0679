"""A batch made ready to split: ids checked, padding dropped, repeats within a bag merged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.sizes import next_power_of_two
from tierstore._store.requests import find_bad_id

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

GOLDEN = 0x61C8864680B583EB
"""2**64 over the golden ratio squared. Multiplying by it scatters ids that have a stride."""


class FeatureSpec(NamedTuple):
    """One feature of a batch, and what pooling must know of its table."""

    table: int
    name: str
    rows: int
    dim: int
    mode: str = "sum"
    padding_idx: int | None = None
    keyed: bool = False
    """Whether its ids are keys. Only the part that would hold a key can tell if it is known."""


@dataclass(frozen=True)
class MergedBags:
    """Feature-major bags in which no row occurs twice. Each entry costs one *read*."""

    features: Sequence[FeatureSpec]
    samples: int
    rows: Ints
    """For each entry, its row or its key."""
    weights: Floats
    """For each entry, the sum of the weights of the ids merged into it. An id weighs 1."""
    offsets: Ints
    """Where each bag starts among the entries, and where the last ends."""
    sizes: Ints
    """For each bag, the ids that count: the divisor of its mean."""
    skipped: Ints
    """For each feature, the ids that were out of range or unknown."""
    repeats: Ints
    """For each entry, the ids merged into it."""

    def feature_offsets(self, feature: int) -> Ints:
        """Return the ``samples + 1`` offsets of one feature's bags."""
        return self.offsets[feature * self.samples : (feature + 1) * self.samples + 1]

    def without(self, entries: Ints) -> "MergedBags":
        """Return the bags with some entries left out, and their ids counted as skipped."""
        bags = np.searchsorted(self.offsets, entries, "right") - 1
        lost = np.bincount(bags, self.repeats[entries], len(self.sizes)).astype(np.int64)
        return replace(
            self,
            rows=np.delete(self.rows, entries),
            weights=np.delete(self.weights, entries),
            repeats=np.delete(self.repeats, entries),
            offsets=self.offsets - np.searchsorted(np.sort(entries), self.offsets),
            sizes=self.sizes - lost,
            skipped=self.skipped + lost.reshape(len(self.features), self.samples).sum(axis=1),
        )


def merge_repeats(
    features: Sequence[FeatureSpec],
    indices: NDArray[Any],
    offsets: NDArray[Any],
    weights: NDArray[Any] | None = None,
    *,
    skip: bool = False,
    given: object = None,
) -> MergedBags:
    """Return the bags of a batch in ``lookup_batch``'s layout.

    The caller has checked `offsets`, and nobody else can change them. An id out of range raises,
    or with `skip` is left out and counted. `given` is `indices` as the user wrote them.
    """
    # Copies are always writable, so that one compiled variant serves every caller.
    ids, offsets = np.array(indices, np.int64), np.array(offsets, np.int64)
    samples = (len(offsets) - 1) // len(features)
    rules = np.array(
        [(f.keyed, f.rows, f.padding_idx is not None, f.padding_idx or 0) for f in features],
        np.int64,
    )
    scales = np.empty(0, np.float32) if weights is None else np.array(weights, np.float32)
    seen = np.full(next_power_of_two(4 * int(np.diff(offsets).max(initial=1))), -1)
    rows, merged = np.empty(len(ids), np.int64), np.empty(len(ids), np.float64)
    starts, sizes = np.zeros(len(offsets), np.int64), np.zeros(len(offsets) - 1, np.int64)

    repeats, skipped = np.zeros(len(ids), np.int64), np.zeros(len(features), np.int64)
    bad = _merge(ids, offsets, scales, rules, seen, rows, merged, repeats, starts, sizes, skipped)
    if bad >= 0 and not skip:
        feature = features[(int(np.searchsorted(offsets, bad, "right")) - 1) // samples]
        raise find_bad_id(feature.name, feature.rows, ids[bad:], bad, given)  # type: ignore[misc]
    count = starts[-1]
    with np.errstate(over="ignore"):
        entry_weights = merged[:count].astype(np.float32)
    return MergedBags(
        features, samples, rows[:count], entry_weights, starts, sizes, skipped, repeats[:count]
    )


@jit
def _merge(
    ids: Ints,
    offsets: Ints,
    weights: Floats,
    rules: Ints,
    seen: Ints,
    rows: Ints,
    merged: NDArray[np.float64],
    repeats: Ints,
    starts: Ints,
    sizes: Ints,
    skipped: Ints,
) -> int:
    """Fill the last six arrays. Return the position of the first id out of range, or -1.

    `seen` is a hash table of entries. Those of earlier bags count as free, so it is never cleared.
    """
    mask = len(seen) - 1
    samples, count, first_bad = len(sizes) // len(rules), 0, -1
    for bag in range(len(sizes)):
        feature, first = bag // samples, count
        keyed, limit = rules[feature, 0], rules[feature, 1]
        has_padding, padding = rules[feature, 2], rules[feature, 3]
        for position in range(offsets[bag], offsets[bag + 1]):
            row = ids[position]
            if not keyed and (row < 0 or row >= limit):
                if first_bad < 0:
                    first_bad = position
                skipped[feature] += 1
            elif row != padding or not has_padding:
                slot = (((row ^ row >> 32) * GOLDEN) >> 32) & mask
                while seen[slot] >= first and rows[seen[slot]] != row:
                    slot = (slot + 1) & mask
                if seen[slot] < first:
                    seen[slot], rows[count], merged[count] = count, row, 0.0
                    count += 1
                merged[seen[slot]] += weights[position] if len(weights) else 1.0
                repeats[seen[slot]] += 1
                sizes[bag] += 1
        starts[bag + 1] = count
    return first_bad
