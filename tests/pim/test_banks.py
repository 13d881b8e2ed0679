import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.reference import assert_close
from tierstore._base.errors import FileFormatError
from tierstore._partitions.partition import Sizes, by_modulo, by_traffic
from tierstore._partitions.splitting import FeatureSpec, count_traffic, merge_repeats, split
from tierstore._pim.banks import Banks, Columns, Cost, PimProfile, read_profile
from tierstore._pim.cached_sums import (
    MAX_GROUP_ROWS,
    CachedSums,
    learn_cached_sums,
    learn_groups,
    use_cached_sums,
)
from tierstore._pim.compare import Partitioning


def bags_of(bags, rows=20, dim=4):
    ids = np.array([row for bag in bags for row in bag], np.int64)
    return merge_repeats([FeatureSpec(0, "t", rows, dim)], ids, np.cumsum([0, *map(len, bags)]))


def modulo(rows, parts):
    return by_modulo(Sizes(np.array([rows]), np.array([1]), np.full(parts, 1 << 60)))


def groups_of(bags, max_sums):
    merged = bags_of(bags)
    groups = learn_groups(merged.rows, np.diff(merged.offsets), max_sums)
    return sorted(sorted(group[group >= 0].tolist()) for group in groups)


@pytest.mark.slow
def test_the_joins_that_save_most_for_each_sum_come_first():
    bags = [[1, 2, 3]] * 9 + [[1, 2]] + [[7, 8]] * 4 + [[10, 11]] + [[12]] * 50
    assert groups_of(bags, 0) == []
    assert groups_of(bags, 1) == [[1, 2]]
    assert groups_of(bags, 4) == [[1, 2], [7, 8]]
    assert groups_of(bags, 5) == groups_of(bags, 1000) == [[1, 2, 3], [7, 8]]


@given(st.lists(st.sets(st.integers(0, 19)), max_size=30), st.integers(0, 200))
def test_groups_are_disjoint_and_keep_to_their_budget(bags, max_sums):
    groups = groups_of(bags, max_sums)
    members = list(itertools.chain(*groups))
    assert len(members) == len(set(members))
    (cache,) = learn_cached_sums([20], [max_sums], [bags_of(bags)])
    assert cache.count == sum(2 ** len(group) - len(group) - 1 for group in groups) <= max_sums


@pytest.mark.slow
def test_every_subset_of_a_group_is_one_read_of_the_right_sum():
    group = [9, 2, 5, 0, 7, 3][:MAX_GROUP_ROWS]
    cache = CachedSums(20, np.array([[11, 12] + [-1] * (MAX_GROUP_ROWS - 2), group]))
    table = cache.extend(np.float32(2 ** np.arange(20))[:, None])
    subsets = [bag for size in range(1, 7) for bag in itertools.combinations(group, size)]
    rewritten = use_cached_sums([cache], bags_of(subsets))
    assert table[rewritten.rows, 0].tolist() == [sum(2**row for row in bag) for bag in subsets]
    assert rewritten.sizes.tolist() == list(map(len, subsets))


def test_a_giant_bag_does_not_make_learning_quadratic():
    rows = np.r_[np.arange(10**6), np.arange(10**6), 1, 2, 1, 2]
    assert learn_groups(rows, np.array([10**6, 10**6, 2, 2]), 10)[:, :2].tolist() == [[1, 2]]


@pytest.mark.slow
def test_each_bank_holds_one_slice_of_its_rows_and_pools_from_that_alone():
    weights, partition = np.arange(24, dtype=np.float32).reshape(4, 6), modulo(4, 2)
    banks = Banks([weights], partition, slices=2)
    assert banks.memory[1].tolist() == [[6, 7, 8, 9, 18, 19, 20, 21], [10, 11, 0, 0, 22, 23, 0, 0]]
    banks.memory[1][1] = 0
    pooled = banks.pool(split(partition, bags_of([[0, 1, 3]], rows=4, dim=6)))
    assert pooled.tolist() == [[24, 27, 30, 33, 4, 5]]


def test_the_three_stages_match_a_batch_worked_out_by_hand():
    profile = PimProfile(read_ns=100, add_ns=1, link_gb_per_second=2, transfer_ns=1000)
    cost = Cost(profile, Columns(np.array([8]), slices=2))
    cost.add(split(modulo(20, 2), bags_of([[0, 2, 1], [], [4]], dim=8)))
    # Part 0 reads 3 rows for 2 bags, part 1 one row for one. Each has 2 banks of 16-byte slices.
    assert (cost.row_reads, cost.bank_reads, cost.bytes_in, cost.bytes_out) == (4, 8, 56, 96)
    assert (cost.ids_in_ns, cost.slowest_bank_ns, cost.sums_out_ns) == (1028, 3 * 116, 1048)
    assert cost.break_even_link(cost.total_ns) == pytest.approx(2)
    assert cost.break_even_link(2000) is None


def test_a_slice_past_the_largest_read_takes_several_and_slow_adds_set_the_pace():
    cost = Cost(PimProfile(add_ns=50), Columns(np.array([1025]), slices=1))
    cost.add(split(modulo(20, 1), bags_of([[3]], dim=1025)))
    assert (cost.bank_reads, cost.slowest_bank_ns) == (3, 1026 * 50)


def test_a_profile_of_version_1_reads_with_a_byte_order_mark_and_windows_line_ends(tmp_path):
    text = 'version = 1\r\nbank_bytes = "1MiB"\r\nadd_ns = 17\r\n'
    (tmp_path / "p.toml").write_bytes(text.encode("utf-8-sig"))
    assert read_profile(tmp_path / "p.toml") == {"bank_bytes": 1 << 20, "add_ns": 17}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version = 2", "version 2"),
        (b"bank = 3", "'bank'"),
        (b"banks = 0", "banks must be at least 1"),
        (b"add_ns = nan", "add_ns must be finite"),
        (b"link_gb_per_second = 'fast'", "must be a number"),
        (b"\xff\x01", "not valid TOML"),
        pytest.param(b"#" * 2_000_000, "larger than", id="huge"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(FileFormatError, match=words):
        read_profile(tmp_path / "p.toml")


@pytest.fixture(scope="module")
def store_and_tables():
    rng = np.random.default_rng(0)
    tables = [rng.standard_normal(shape, np.float32) for shape in ((12, 8), (7, 5))]
    with ts.Store(dict(zip("ab", tables, strict=True)), interval_seconds=None) as store:
        yield store, tables


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("partitioning", ["uniform", "balanced", "cache-aware"])
@given(data=st.data(), parts=st.integers(1, 5), slices=st.integers(1, 6))
def test_banks_equal_a_single_store(store_and_tables, partitioning, mode, data, parts, slices):
    store, tables = store_and_tables
    pooling = "sum" if mode == "weighted" else mode
    features = [FeatureSpec(n, "ab"[n], *tables[n].shape, pooling) for n in (1, 0, 1)]
    bags = [data.draw(st.lists(st.integers(0, f.rows - 1))) for f in features for _ in range(3)]
    ids, offsets = np.array([*itertools.chain(*bags)], int), np.cumsum([0, *map(len, bags)])
    weights = np.resize([1, 1, -0.5], len(ids)) if mode == "weighted" else None
    merged = merge_repeats(features, ids, offsets, weights)

    # Learning from the batch itself, as sums, makes sure that there are cached sums to misuse.
    seen = merge_repeats([f._replace(mode="sum") for f in features], ids, offsets)
    budget = 99 if partitioning == "cache-aware" else 0
    caches = learn_cached_sums([12, 7], [budget] * 2, [seen, seen])
    rows = np.array([12, 7]) + [cache.count for cache in caches]
    sizes = Sizes(rows, np.array([8, 8]), np.full(parts, 1 << 60))
    traffic = count_traffic(2, [use_cached_sums(caches, seen)])
    partition = by_modulo(sizes) if partitioning == "uniform" else by_traffic(sizes, traffic)
    placed = Partitioning(partitioning, Columns(np.array([8, 5]), slices), partition, caches)

    expected = []
    for index, feature in enumerate(features):
        starts = offsets[3 * index : 3 * index + 4]
        own = slice(starts[0], starts[-1])
        options = {"mode": pooling, "per_sample_weights": None if weights is None else weights[own]}
        expected.append(store.lookup(feature.name, ids[own], starts[:-1] - starts[0], **options))
    assert_close(placed.load(tables).pool(placed.split(merged)), np.hstack(expected))
