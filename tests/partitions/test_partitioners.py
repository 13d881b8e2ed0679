import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierstore._base.errors import CapacityError
from tierstore._partitions.partition import (
    RowReads,
    Sizes,
    TablePartition,
    by_modulo,
    by_table,
    by_traffic,
)
from tierstore._partitions.splitting import FeatureSpec, count_traffic, merge_repeats, split

PLENTY = 1 << 60


def sizes(rows, row_bytes, capacities):
    return Sizes(*(np.array(values, np.int64) for values in (rows, row_bytes, capacities)))


def traffic(reads):
    reads = np.asarray(reads, np.int64)
    return RowReads(np.flatnonzero(reads), reads[reads > 0])


def loads(partition, seen):
    return sum(
        np.bincount(table.locate(rows)[0], reads, partition.parts)
        for table, (rows, reads) in zip(partition.tables, seen, strict=True)
    )


def assert_each_row_has_one_place(table, rows):
    parts, local = table.locate(np.arange(rows))
    assert table.part_rows.sum() == rows
    for part, count in enumerate(table.part_rows):
        held = table.rows_of(part)
        assert (parts[held] == part).all()
        assert local[held].tolist() == list(range(count))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6), st.integers(0, 9), st.integers(0, 99))
def test_any_quotas_and_pins_give_each_row_one_place(quotas, pins, seed):
    rng, rows = np.random.default_rng(seed), sum(quotas) + pins
    pinned = np.sort(rng.permutation(rows)[:pins])
    homes = rng.integers(len(quotas), size=pins)
    table = TablePartition(np.array(quotas), pinned, homes, staggered=seed % 2 == 1)
    assert_each_row_has_one_place(table, rows)
    start, stop = np.sort(rng.integers(table.part_rows[0] + 1, size=2))
    assert table.rows_of(0, start, stop).tolist() == table.rows_of(0)[start:stop].tolist()


@pytest.mark.parametrize("rows", [0, 3, 16, 1000, 2 * 10**10 + 5])
def test_modulo_is_the_remainder_and_the_quotient(rows):
    table = by_modulo(sizes([rows], [512], [PLENTY] * 7)).tables[0]
    ids = np.unique(np.r_[np.arange(min(rows, 50)), np.arange(max(rows - 50, 0), rows)])
    parts, local = table.locate(ids)
    assert parts.tolist() == (ids % 7).tolist()
    assert local.tolist() == (ids // 7).tolist()


def test_whole_tables_are_balanced_by_traffic_if_known_and_else_by_size():
    shape = sizes([30, 10, 10, 10], [4] * 4, [PLENTY] * 2)
    assert by_table(shape).part_bytes(shape.row_bytes).tolist() == [120, 120]
    seen = [traffic([reads]) for reads in (10, 10, 10, 30)]
    partition = by_table(shape, seen)
    assert loads(partition, seen).tolist() == [30, 30]
    assert all(np.count_nonzero(table.part_rows) == 1 for table in partition.tables)


def test_whole_tables_are_packed_when_spreading_them_would_not_fit():
    shape = sizes([3, 3, 2, 2, 2], [1] * 5, [6, 6])
    assert by_table(shape).part_bytes(shape.row_bytes).tolist() == [6, 6]


@given(st.data())
def test_balanced_parts_keep_their_capacity_and_hold_every_row(data):
    tables = data.draw(st.lists(st.tuples(st.integers(0, 900), st.integers(1, 9)), min_size=1))
    shares = np.array(data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=5))) + 0.01
    rows, row_bytes = np.array(tables).T
    capacities = (rows @ row_bytes * shares / shares.sum()).astype(int) + row_bytes.max() + 1
    rng = np.random.default_rng(0)
    seen = [traffic(np.minimum(rng.zipf(1.5, count), 10**6) - 1) for count in rows]
    partition = by_traffic(sizes(rows, row_bytes, capacities), seen)
    assert (partition.part_bytes(row_bytes) <= capacities).all()
    for table, count in zip(partition.tables, rows, strict=True):
        assert_each_row_has_one_place(table, count)


@pytest.mark.parametrize("capacities", [[PLENTY] * 4, [40_000] * 4, [4000, 52_000, 52_000, 52_000]])
def test_balance_holds_where_modulo_sends_everything_to_one_part(capacities):
    reads = np.zeros(40_000, np.int64)
    reads[::4] = 10**6 // np.arange(10, 10_010)
    seen = [traffic(reads)]
    assert loads(by_modulo(sizes([40_000], [4], [PLENTY] * 4)), seen)[0] == reads.sum()
    balanced = loads(by_traffic(sizes([40_000], [4], capacities), seen), seen)
    assert balanced.max() <= 1.05 * balanced.mean()


@pytest.mark.parametrize(
    ("partition", "words"),
    [(by_table, "whole"), (by_modulo, "modulo"), (lambda s: by_traffic(s, [traffic([5])]), "row")],
)
def test_parts_that_are_too_small_are_refused(partition, words):
    with pytest.raises(CapacityError, match=f"400 B do not fit .*{words}.* 3 parts"):
        partition(sizes([100], [4], [132] * 3))


def test_traffic_counts_a_row_once_in_each_bag_over_all_features_of_its_table():
    features = [FeatureSpec(1, "b", 300, 1), FeatureSpec(1, "b", 300, 1)]
    ids = np.random.default_rng(0).integers(300, size=(5, 2 * 1000, 20))
    batches = (merge_repeats(features, one.ravel(), np.arange(2001) * 20) for one in ids)
    unread, seen = count_traffic(2, batches)
    expected = np.bincount(np.concatenate([np.unique(bag) for bag in ids.reshape(-1, 20)]))
    assert len(unread.rows) == 0
    assert seen.rows.tolist() == list(range(300))
    assert seen.reads.tolist() == expected.tolist()


def test_16_parts_are_within_a_tenth_of_even_on_ids_that_the_profile_never_saw():
    rng = np.random.default_rng(0)
    rows, bag_ids = [40_000_000, 3, 7122, 63, 590_152], [40, 1, 6, 1, 10]  # some of MLPerf's tables
    features = [FeatureSpec(table, str(table), count, 1) for table, count in enumerate(rows)]

    def draw(samples):
        ids = [rng.zipf(1.05, samples * n) % count for count, n in zip(rows, bag_ids, strict=True)]
        offsets = np.r_[0, np.cumsum(np.repeat(bag_ids, samples))]
        return merge_repeats(features, np.concatenate(ids), offsets)

    traffic, fresh = count_traffic(len(rows), [draw(4096)]), draw(2048)
    tight = sizes(rows, [1] * len(rows), [int(1.01 * sum(rows) / 16)] * 16)
    roomy = sizes(rows, [1] * len(rows), [PLENTY] * 16)
    partitions = by_traffic(tight, traffic), by_modulo(tight), by_table(roomy, traffic)
    balanced, modulo, whole = (split(partition, fresh).loads for partition in partitions)
    assert balanced.max() <= 1.1 * balanced.mean()
    assert balanced.max() < modulo.max()
    assert balanced.sum() == modulo.sum() == whole.sum()
