"""Calls of every length around the distances at which the loop works ahead."""

import numpy as np
import pytest

import tierstore as ts
from tests.kernels.test_guard_pages import guarded
from tests.reference import MODES
from tests.stores import assert_same_bits, make_store, two_tiers
from tierstore._kernels.locating import ENTRIES_AHEAD, WINDOW_IDS
from tierstore._kernels.records import ROWS_AHEAD
from tierstore._memory import page_table

ROWS = 20_000
DISTANCES = 16, ROWS_AHEAD, ENTRIES_AHEAD, WINDOW_IDS
COUNTS = [*(ahead + more for ahead in DISTANCES for more in (-1, 0, 1)), ROWS]
PADDING = 7


def whole_number_rows(dtype, dim):
    """Return rows whose sums are exact in float32, in any order."""
    return np.random.default_rng(0).integers(-8, 9, (ROWS, dim)).astype(dtype)


def plainly_pooled(values, ids, starts, mode, kept, weights=None):
    pooled = np.zeros((len(starts), values.shape[1]), np.float32)
    for bag, positions in enumerate(np.split(np.arange(len(ids)), starts[1:])):
        if len(positions := positions[kept[positions]]):
            rows = values[ids[positions]].astype(np.float32)
            rows = rows if weights is None else rows * weights[positions, None]
            total = rows.max(0) if mode == "max" else rows.sum(0) + 0
            pooled[bag] = total / np.float32(len(rows) if mode == "mean" else 1)
    return pooled


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["usual", "padded", "in place", "8-byte entries", "one tier"])
@pytest.mark.parametrize(("dtype", "dim"), [(np.float32, 16), (np.float16, 3)])
def test_working_ahead_loses_and_repeats_no_row(monkeypatch, kind, dtype, dim):
    if kind == "8-byte entries":
        monkeypatch.setattr(page_table, "_NARROW_ENTRIES", 1)
    rng, values = np.random.default_rng(1), whole_number_rows(dtype, dim)
    padding = PADDING if kind in ("padded", "one tier") else None
    tables = {"t": ts.Table(values, page_rows=2, padding_idx=padding)}
    tiers = [ts.Tier("dram")] if kind == "one tier" else two_tiers()
    if kind == "in place":
        tiers[1] = ts.Tier("own", in_place=True)
    with make_store(tables, tiers, threads=1, out_of_range="skip") as store:
        skipped = 0
        for index, count in enumerate(COUNTS):
            ids = rng.integers(ROWS, size=count).astype([np.int32, np.int64][index % 2])
            ids[rng.integers(count, size=count // 8)] = rng.choice([-1, ROWS, PADDING], count // 8)
            inside = (ids >= 0) & (ids < ROWS)
            starts = np.sort([0, *rng.integers(count + 1, size=9)])
            kept, weights = inside & (ids != padding), rng.integers(1, 4, count).astype(np.float32)
            for mode in MODES:
                expected = plainly_pooled(values, ids, starts, mode, kept)
                assert_same_bits(store.lookup("t", ids, starts, mode=mode), expected)
            assert_same_bits(
                store.lookup("t", ids, starts, per_sample_weights=weights),
                plainly_pooled(values, ids, starts, "sum", kept, weights),
            )
            skipped += (len(MODES) + 1) * int((~inside).sum())
        assert store.stats().skipped_ids == skipped


@pytest.mark.slow
@pytest.mark.parametrize("id_type", [np.int32, np.int64])
def test_working_ahead_reads_no_id_past_the_last(id_type):
    values = whole_number_rows(np.float32, 16)
    with make_store({"t": values}, threads=1) as store:
        for count in COUNTS:
            ids = guarded(np.arange(count, dtype=id_type), "end")
            assert_same_bits(store.lookup("t", ids, [0]), values[:count].sum(0, keepdims=True) + 0)


@pytest.mark.parametrize("count", COUNTS)
def test_a_bad_id_at_the_end_is_named(count):
    ids = np.zeros(count, np.int64)
    ids[-1] = ROWS
    with (
        make_store({"t": ts.Table(whole_number_rows(np.float32, 16), page_rows=1)}) as store,
        pytest.raises(IndexError, match=f"position {count - 1} is {ROWS}"),
    ):
        store.lookup("t", ids, [0])


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 5), (0, 4), (5000,)])
@pytest.mark.parametrize("id_type", [np.int32, np.int64])
def test_small_and_large_gathers_give_the_same_rows_counts_and_errors(shape, id_type):
    values = whole_number_rows(np.float32, 16)
    ids = np.asarray(np.random.default_rng(0).integers(ROWS, size=shape), id_type)
    with make_store({"t": values}) as store:
        assert_same_bits(store.gather("t", ids), values[ids])
        if ids.size:
            ids.flat[-1] = -3
            with pytest.raises(IndexError, match=f"position {ids.size - 1} is -3"):
                store.gather("t", ids)
        assert store.stats().lookups == ids.size


@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("id_type", [np.int32, np.int64])
def test_a_small_lookup_is_the_same_from_arrays_as_from_lists(id_type, has_last):
    """Only arrays take the short way into the kernel."""
    values, last = whole_number_rows(np.float32, 16), [5] * has_last
    with make_store({"t": ts.Table(values, padding_idx=PADDING)}) as store:

        def outcome(ids, offsets):
            try:
                return store.lookup("t", ids, offsets, include_last_offset=has_last).tolist()
            except ts.TierStoreError as error:
                return type(error), str(error)

        good = [1, 2, PADDING, 4, 5], [0, 0, 3, *last]
        assert outcome(*good) == [[0] * 16, *(values[[1, 4]] + values[[2, 5]]).tolist()]
        bad_offsets = [1, 3, *last], [0, 4, 3, *last], [0, 6, *last], [0, -1, *last], last
        bad = [([1, 2, 3, ROWS, 5], good[1]), *((good[0], offsets) for offsets in bad_offsets)]
        for case in (good, *bad):
            assert outcome(*(np.array(part, id_type) for part in case)) == outcome(*case)
        assert all(isinstance(outcome(*case), tuple) for case in bad[:-1])
        assert store.stats().lookups == 3 * 4


@pytest.mark.parametrize("features", [256, 257, 2000])
def test_a_call_may_have_more_features_than_a_window_has_runs(features):
    values, ids = whole_number_rows(np.float32, 16), np.arange(features)
    with make_store({"t": values}, threads=1) as store:
        pooled = store.lookup_batch(ids, np.arange(features + 1), tables=["t"] * features)
        assert_same_bits(pooled, values[None, :features].reshape(1, -1))
        assert store.stats().lookups == features
