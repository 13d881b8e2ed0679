"""Combine the parts' partial results into the result of the whole batch."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._shards.bags import Bags, Floats, Ints
from tierstore._shards.splitter import Split


def merge(split: Split, answers: Mapping[int, Floats]) -> Floats:
    """Return ``[samples, sum of dims]``, given the answer to every request.

    Parts are combined in a fixed order, so the result does not depend on which answered first.
    A NaN in any part's maximum stays, for `settle_nans`.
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


def settle_nans(bags: Bags, out: Floats, pool: Callable[[Bags], Floats]) -> None:
    """Work out again, from their single rows, the maximums in `out` that hold a NaN.

    A store keeps a NaN only from the first row of a bag. A part does the same with its own first
    row, and so hides the others' values, which no merge of partial results can bring back.
    """
    column = 0
    for index, feature in enumerate(bags.features):
        maximums, column = out[:, column : column + feature.dim], column + feature.dim
        if feature.mode != "max":
            continue
        offsets = bags.feature_offsets(index)
        lengths = np.diff(offsets)
        unsure = np.isnan(maximums).any(axis=1) & (lengths > 1)
        if not unsure.any():
            continue
        rows = bags.rows[offsets[0] : offsets[-1]][np.repeat(unsure, lengths)]
        count = len(rows)
        singles = Bags(
            features=[feature],
            samples=count,
            rows=rows,
            weights=np.ones(count, np.float32),
            offsets=np.arange(count + 1),
            sizes=np.zeros(count, np.int64),  # the caller made no more lookups
            skipped=np.zeros(1, np.int64),
            repeats=np.zeros(count, np.int64),
        )
        values, firsts = pool(singles), np.cumsum(lengths[unsure]) - lengths[unsure]
        greatest = np.fmax.reduceat(values, firsts)
        maximums[unsure] = np.where(np.isnan(values[firsts]), values[firsts], greatest)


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
