from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierstore._partitions.partition import Sizes, by_modulo
from tierstore._partitions.splitting import FeatureSpec, merge, merge_repeats, split


def modulo(rows, parts):
    return by_modulo(Sizes(np.array(rows), np.ones(len(rows), np.int64), np.full(parts, 1 << 60)))


def flat(bags):
    return np.array([i for bag in bags for i in bag], np.int64), np.cumsum([0, *map(len, bags)])


@given(st.lists(st.lists(st.integers(0, 11), max_size=30), max_size=8), st.integers(1, 5))
def test_every_id_reaches_its_part_once_with_its_count(bags, parts):
    partition = modulo([12], parts)
    cut = split(partition, merge_repeats([FeatureSpec(0, "t", 12, 2)], *flat(bags)))
    received = {}
    for part, request in cut.requests.items():
        assert np.diff(request.offsets).min() > 0
        numbers = np.repeat(cut.answered_bags[part], np.diff(request.offsets))
        weights = np.ones(len(request.rows)) if request.weights is None else request.weights
        entries = zip(numbers, request.rows * parts + part, strict=True)
        received |= zip(entries, weights, strict=True)
    expected = Counter((number, row) for number, bag in enumerate(bags) for row in bag)
    assert received == expected
    assert cut.loads.tolist() == [sum(r % parts == p for _, r in expected) for p in range(parts)]


def test_a_batch_that_all_falls_on_one_part_loses_nothing():
    ids = np.arange(200_000) * 4
    cut = split(
        modulo([10**6], 4), merge_repeats([FeatureSpec(0, "t", 10**6, 1)], ids, [0, len(ids)])
    )
    assert cut.loads.tolist() == [200_000, 0, 0, 0]
    assert cut.requests[0].rows.tolist() == list(range(200_000))


def test_rows_travel_in_32_bits_only_where_they_fit():
    feature, partition = FeatureSpec(0, "t", 1 << 40, 1), modulo([1 << 40], 2)
    small, large = (
        split(partition, merge_repeats([feature], *flat([[row]]))).requests[1]
        for row in (7, (1 << 40) - 1)
    )
    assert (small.rows.dtype, small.weights, small.nbytes) == (np.int32, None, 24)
    assert large.rows.tolist() == [(1 << 39) - 1]


@pytest.mark.parametrize("bad", [-1, 5, 1 << 62])
def test_an_id_out_of_range_is_skipped_with_its_weight(bad):
    features = [FeatureSpec(0, "big", 9, 1), FeatureSpec(1, "small", 5, 1, padding_idx=0)]
    ids, offsets = flat([[8], [], [], [0, bad, 2, 2]])
    bags = merge_repeats(features, ids, offsets, np.array([1, 2, 4, 8, 16]))
    assert (bags.rows.tolist(), bags.weights.tolist()) == ([8, 2], [1, 24])
    assert (bags.sizes.tolist(), bags.skipped.tolist()) == ([1, 0, 0, 2], [0, 1])


def test_a_mean_is_divided_once_and_a_max_ignores_parts_without_a_row():
    features = [FeatureSpec(0, "t", 9, 1, "mean"), FeatureSpec(0, "t", 9, 1, "max")]
    cut = split(modulo([9], 2), merge_repeats(features, *flat([[0, 2, 2, 1], [], [1], []])))
    answers = {0: np.float32([9]), 1: np.float32([3, -5])}
    assert merge(cut, answers).tolist() == [[3, -5], [0, 0]]
    with pytest.raises(KeyError):
        merge(cut, {0: answers[0]})
    with pytest.raises(RuntimeError, match="part 1"):
        merge(cut, answers | {1: np.float32([3])})
