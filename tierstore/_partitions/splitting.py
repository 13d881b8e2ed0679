"""A batch on its way through the parts: repeats merged, split into requests, answers combined."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.sizes import next_power_of_two
from tierstore._engine.counts import Tally
from tierstore._partitions.partition import GOLDEN, Ints, Partition, RowReads

Floats = NDArray[np.float32]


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

    def feature_offsets(self, feature: int) -> Ints:
        """Return the ``samples + 1`` offsets of one feature's bags."""
        return self.offsets[feature * self.samples : (feature + 1) * self.samples + 1]


def merge_repeats(
    features: Sequence[FeatureSpec],
    indices: NDArray[Any],
    offsets: NDArray[Any],
    weights: NDArray[Any] | None = None,
    is_unknown: NDArray[np.bool_] | None = None,
) -> MergedBags:
    """Return the bags of a batch in ``lookup_batch``'s layout, without their padding.

    The caller has checked `offsets`, and nobody else can change them. Ids that are out of range,
    or that `is_unknown` marks, are left out and counted.
    """
    # The arrays are always writable, so that one compiled variant serves every caller.
    ids, offsets = (np.require(array, np.int64, ["C", "W"]) for array in (indices, offsets))
    scales = np.array(() if weights is None else weights, np.float32)
    marks = np.zeros(0, np.bool_) if is_unknown is None else is_unknown
    rules = [(f.keyed, f.rows, -1 if f.padding_idx is None else f.padding_idx) for f in features]
    slots = next_power_of_two(4 * int(np.diff(offsets).max(initial=1)))
    merged = _merge(ids, offsets, scales, marks, np.array(rules, np.int64), slots)
    return MergedBags(features, (len(offsets) - 1) // len(features), *merged)


@jit
def _merge(
    ids: Ints, offsets: Ints, weights: Floats, is_unknown: Any, rules: Ints, slots: int
) -> tuple[Ints, Floats, Ints, Ints, Ints]:
    """Return the arrays of `MergedBags`. `weights` and `is_unknown` may be empty."""
    rows, merged = np.empty(len(ids), np.int64), np.empty(len(ids), np.float64)
    starts, sizes = np.zeros(len(offsets), np.int64), np.zeros(len(offsets) - 1, np.int64)
    skipped, samples, count = np.zeros(len(rules), np.int64), len(sizes) // len(rules), 0
    # A hash table of entries. Those of earlier bags count as free, so it is never cleared.
    seen, mask = np.full(slots, -1), slots - 1
    for bag in range(len(sizes)):
        feature, first = bag // samples, count
        keyed, limit, padding = rules[feature, 0], rules[feature, 1], rules[feature, 2]
        for position in range(offsets[bag], offsets[bag + 1]):
            row = ids[position]
            if not (keyed or 0 <= row < limit) or (len(is_unknown) and is_unknown[position]):
                skipped[feature] += 1
            elif keyed or row != padding:
                slot = (((row ^ row >> 32) * GOLDEN) >> 32) & mask
                while seen[slot] >= first and rows[seen[slot]] != row:
                    slot = (slot + 1) & mask
                if seen[slot] < first:
                    seen[slot], rows[count], merged[count] = count, row, 0.0
                    count += 1
                merged[seen[slot]] += weights[position] if len(weights) else 1.0
                sizes[bag] += 1
        starts[bag + 1] = count
    return rows[:count], merged[:count].astype(np.float32), starts, sizes, skipped


def count_traffic(tables: int, batches: Iterable[MergedBags]) -> list[RowReads]:
    """Return the traffic of each table. Memory grows with the distinct rows, not the batches."""
    tallies = [Tally() for _ in range(tables)]
    for bags in batches:
        for index, feature in enumerate(bags.features):
            offsets = bags.feature_offsets(index)
            tallies[feature.table].add(bags.rows[offsets[0] : offsets[-1]])
    return [RowReads(*tally.totals()) for tally in tallies]


class PartRequest(NamedTuple):
    """All that travels to one part. Bags with no row there are left out, in both directions."""

    features: NDArray[np.int32]
    """``[features, 3]``: the table, whether to take maximums or sums, and the number of bags."""
    offsets: NDArray[Any]
    rows: NDArray[Any]
    """Numbered within the part, or keys."""
    weights: Floats | None
    """None if all are 1."""

    @property
    def nbytes(self) -> int:
        """The size of the arrays."""
        return sum(array.nbytes for array in self if array is not None)


@dataclass(frozen=True)
class SplitBatch:
    """A batch, cut up. Every entry of `bags` is in exactly one request."""

    bags: MergedBags
    requests: dict[int, PartRequest]
    """By part, in rising order."""
    answered_bags: dict[int, Ints]
    """By part, the bags of the batch that its answer holds."""
    loads: Ints
    """For each part, the rows that it reads."""


def split(partition: Partition, bags: MergedBags) -> SplitBatch:
    """Return each part's share of `bags`."""
    parts, local = np.empty_like(bags.rows), np.empty_like(bags.rows)
    for index, feature in enumerate(bags.features):
        offsets = bags.feature_offsets(index)
        entries = slice(offsets[0], offsets[-1])
        parts[entries], local[entries] = partition.tables[feature.table].locate(bags.rows[entries])

    loads = np.bincount(parts, minlength=partition.parts)
    starts = np.concatenate([[0], np.cumsum(loads)])
    rows, weights, numbers, firsts, counts = _group(
        parts, local, bags.weights, bags.offsets, starts
    )
    narrow = max(len(rows), rows.max(initial=0), ~rows.min(initial=0)) <= np.iinfo(np.int32).max
    wire_type = np.int32 if narrow else np.int64
    header = np.array([(f.table, f.mode == "max", 0) for f in bags.features], np.int32)
    feature_starts = np.arange(len(bags.features) + 1) * bags.samples

    requests, answered = {}, {}
    for part in np.flatnonzero(loads).tolist():
        entries = slice(starts[part], starts[part + 1])
        present = slice(starts[part], starts[part] + counts[part])
        answered[part] = numbers[present]
        header[:, 2] = np.diff(np.searchsorted(numbers[present], feature_starts))
        requests[part] = PartRequest(
            header[header[:, 2] > 0],
            np.append(firsts[present], loads[part]).astype(wire_type),
            rows[entries].astype(wire_type),
            None if (weights[entries] == 1).all() else weights[entries],
        )
    return SplitBatch(bags, requests, answered, loads)


def merge(split: SplitBatch, answers: Mapping[int, Floats]) -> Floats:
    """Return ``[samples, sum of dims]``, given the answer to every request.

    Parts are combined in a fixed order, so the result does not depend on which answered first.
    A NaN in any part's maximum stays.
    """
    bags = split.bags
    dims = np.array([feature.dim for feature in bags.features], np.int64)
    columns = np.concatenate([[0], np.cumsum(dims)])
    is_max = np.array([feature.mode == "max" for feature in bags.features], np.bool_)
    out = np.zeros((bags.samples, columns[-1]), np.float32)
    started = np.zeros(len(bags.sizes), np.bool_)
    for part, numbers in split.answered_bags.items():
        expected = int(dims[numbers // bags.samples].sum())
        if answers[part].shape != (expected,):  # compiled code trusts the length
            raise RuntimeError(f"part {part} gave {answers[part].shape} values, not {expected}")
        answer = answers[part].view()
        answer.flags.writeable = False  # as Ray's arrays are: one compiled variant serves all
        _combine(answer, numbers, columns, is_max, started, out)
    for index, feature in enumerate(bags.features):
        own = slice(index * bags.samples, (index + 1) * bags.samples)
        results = out[:, columns[index] : columns[index + 1]]
        if feature.mode == "mean":
            results /= np.maximum(bags.sizes[own, None], 1).astype(np.float32)
        elif feature.mode == "max" and feature.keyed:
            results[bags.sizes[own] == 0] = 0  # the parts knew none of the bag's keys
    return out


@jit
def _group(
    parts: Ints, local: Ints, weights: Floats, offsets: Ints, starts: Ints
) -> tuple[Ints, Floats, Ints, Ints, Ints]:
    """Sort entries by part, keeping their order, and list each part's bags.

    A part has no more bags than entries, so both lists begin at its element of `starts`. Return
    the rows, their weights, each bag's number, its first entry in the part, and the bag counts.
    """
    rows, sorted_weights = np.empty_like(local), np.empty_like(weights)
    numbers, firsts = np.empty_like(local), np.empty_like(local)
    ends, counts = starts[:-1].copy(), np.zeros(len(starts) - 1, np.int64)
    last_bag = np.full(len(counts), -1)
    for bag in range(len(offsets) - 1):
        for entry in range(offsets[bag], offsets[bag + 1]):
            part = parts[entry]
            if last_bag[part] != bag:
                slot = starts[part] + counts[part]
                last_bag[part], numbers[slot], firsts[slot] = bag, bag, ends[part] - starts[part]
                counts[part] += 1
            rows[ends[part]], sorted_weights[ends[part]] = local[entry], weights[entry]
            ends[part] += 1
    return rows, sorted_weights, numbers, firsts, counts


@jit
def _combine(
    answer: Floats,
    numbers: Ints,
    columns: Ints,
    is_max: NDArray[np.bool_],
    started: NDArray[np.bool_],
    out: Floats,
) -> None:
    position = 0
    for bag in numbers:
        feature, sample = divmod(bag, len(out))
        total = out[sample, columns[feature] : columns[feature + 1]]
        partial = answer[position : position + len(total)]
        position += len(total)
        if not started[bag]:
            started[bag] = True
            for i in range(len(total)):
                total[i] = partial[i]
        elif is_max[feature]:
            for i in range(len(total)):
                wins = partial[i] > total[i] or np.isnan(partial[i])
                total[i] = partial[i] if wins else total[i]
        else:
            for i in range(len(total)):
                total[i] += partial[i]
