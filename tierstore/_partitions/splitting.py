"""Splits a batch into a request for each part that has rows of it, and merges the answers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._partitions.bags import Floats, Ints, MergedBags
from tierstore._partitions.partition import Partition


class Run(NamedTuple):
    """The bags of one feature within a request."""

    table: int
    mode: str
    """``"sum"`` or ``"max"``. A mean is a sum until the merge."""
    rows: NDArray[Any]
    offsets: NDArray[Any]
    """One for each bag, and the end."""
    weights: Floats | None
    first: int
    """Where `rows` start in the request."""


class PartRequest(NamedTuple):
    """All that travels to one part. Bags with no row there are left out, in both directions."""

    features: NDArray[np.int32]
    """``[features, 3]``: the table, whether the mode is max, and the number of bags."""
    offsets: NDArray[Any]
    rows: NDArray[Any]
    """Numbered within the part, or keys."""
    weights: Floats | None
    """None if all are 1."""

    @property
    def nbytes(self) -> int:
        """The size of the arrays."""
        return sum(array.nbytes for array in self if array is not None)

    def runs(self) -> Iterator[Run]:
        """Yield each feature that has a bag here."""
        first = 0
        for table, is_max, bags in self.features.tolist():
            offsets = self.offsets[first : first + bags + 1]
            entries = slice(offsets[0], offsets[-1])
            weights = None if is_max or self.weights is None else self.weights[entries]
            mode = "max" if is_max else "sum"
            yield Run(table, mode, self.rows[entries], offsets - offsets[0], weights, entries.start)
            first += bags


class PartAnswer(NamedTuple):
    """All that comes back from one part."""

    values: Floats
    """The pooled row of each bag, in order, flat."""
    unknown: Ints
    """The positions in the request of the keys that the part does not have."""

    @property
    def nbytes(self) -> int:
        """The size of the arrays."""
        return self.values.nbytes + self.unknown.nbytes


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
    parts: Ints
    """For each entry of `bags`. A request holds its part's entries in their order."""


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
    return SplitBatch(bags, requests, answered, loads, parts)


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
            results[np.diff(bags.offsets)[own] == 0] = 0  # the parts knew none of the bag's keys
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
