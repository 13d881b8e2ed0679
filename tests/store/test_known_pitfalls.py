"""Inputs that other embedding libraries have been reported to get wrong."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python, wait_until
from tests.reference import DTYPES, MODES, assert_close, pool, random_rows
from tests.stores import (
    assert_same_bits,
    make_store,
    random_bags,
    random_batch,
    random_table,
)

ROWS = np.arange(1, 31, dtype=np.float32).reshape(10, 3)
NO_IDS = np.zeros(0, np.int64)


@pytest.fixture
def store():
    with make_store({"items": ROWS}) as store:
        yield store


@pytest.mark.parametrize("dim", [16, 5])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_empty_and_all_padding_bags_are_zeros_and_padding_never_counts(dtype, mode, dim):
    table, values = random_table(np.random.default_rng(0), 4, dim, dtype, mode=mode, padding_idx=2)
    out = np.full((5, dim), np.nan, np.float32)
    with make_store({"t": table}) as store:
        store.lookup("t", [2, 2, 2, 1, 2], [0, 0, 2, 5, 5], out=out)
    assert not out[[0, 1, 3, 4]].any()
    assert_close(out[2], values[1])


@pytest.mark.parametrize("out_of_range", ["raise", "skip"])
@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        (0, [0, 2, 0]),
        (4, [1, 2, 4]),
        (4, [-1, 2, 4]),
        (4, [0, 3, 2, 4]),
        (4, [0, -1, 4]),
        (4, [0, 5, 4]),
        (4, [0, 2, 5]),
        (4, [0, 2**32 + 1, 4]),
        (4, [0, 2**63 - 1, 4]),
        (4, [0, -(2**63), 4]),
    ],
)
def test_offsets_that_start_late_fall_or_pass_the_end_are_refused(ids, offsets, out_of_range):
    indices, offsets = np.zeros(ids, np.int64), np.array(offsets)
    with make_store({"items": ROWS}, out_of_range=out_of_range) as store:
        for last in (False, True):
            with pytest.raises(ValueError, match="offset"):
                store.lookup("items", indices, offsets, include_last_offset=last)
        with pytest.raises(ValueError, match="offset"):
            store.lookup_batch(indices, offsets)


def test_a_last_offset_short_of_the_ids_is_refused(store):
    with pytest.raises(ValueError, match="offset"):
        store.lookup("items", [1, 2, 3], [0, 2], include_last_offset=True)
    with pytest.raises(ValueError, match="offset"):
        store.lookup_batch([1, 2, 3], [0, 2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_offsets_and_no_ids_give_no_rows(dtype):
    with make_store({"t": ts.Table(ROWS, dtype=dtype)}) as store:
        for pooled in (
            store.lookup("t", NO_IDS, NO_IDS),
            store.lookup("t", [], []),
            store.lookup("t", NO_IDS, [0], include_last_offset=True),
            store.lookup("t", np.zeros((0, 4), np.int32)),
            store.lookup_batch(NO_IDS, [0]),
            store.gather("t", NO_IDS),
        ):
            assert (pooled.shape, pooled.dtype) == ((0, 3), np.float32)


def test_two_dimensional_ids_ignore_include_last_offset(store):
    ids = np.array([[0, 1], [2, 3], [4, 9]])
    assert_close(store.lookup("items", ids, include_last_offset=True), ROWS[ids].sum(axis=1))


VIEWS = {
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "column-major": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tables_ids_offsets_and_weights_are_read_correctly(view):
    ids, starts = np.array([9, 0, 3, 3, 7, 1]), np.array([0, 1, 4])
    weights = np.arange(6, dtype=np.float32)
    expected = pool(ROWS, ids, starts, weights=weights)
    with make_store({"t": view(ROWS)}) as store:
        options = {"per_sample_weights": view(weights)}
        assert_close(store.lookup("t", view(ids), view(starts), **options), expected)
        assert_close(store.lookup_batch(view(ids), view(np.append(starts, 6)), **options), expected)
        square = ids.reshape(2, 3)
        assert_close(store.lookup("t", view(square)), ROWS[square].sum(axis=1))
        assert_close(store.gather("t", view(square)), ROWS[square])


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_addresses_past_four_gibibytes_are_not_narrowed(in_place, tmp_path):
    rows, dim = 2**21 + 3, 1024  # over 2^31 elements and 2^32 bytes
    # What is never written reads as zeros, and takes no room.
    if in_place:
        weights = np.memmap(tmp_path / "rows", np.float16, "w+", shape=(rows, dim))
    else:
        mapping = mmap.mmap(-1, rows * dim * 2, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        weights = np.frombuffer(mapping, np.float16).reshape(rows, dim)
    ids = np.array([0, 2**20 - 1, 2**20, 2**21 - 1, 2**21, rows - 1], np.int32)
    weights[ids] = np.arange(1, 7)[:, None]
    last = ts.Tier("last", in_place=True) if in_place else ts.Tier("last", emulated=True)
    with make_store({"t": weights}, [ts.Tier("dram", 2048), last]) as store:
        assert_close(store.lookup("t", ids[:, None]), weights[ids].astype(np.float64))


@pytest.mark.parametrize("bad", [-1, 10, 2**31, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("position", [0, 17, 99])
def test_an_id_outside_the_table_is_named_and_nothing_is_changed(store, bad, position):
    ids = np.ones(100, np.int64)
    ids[position] = bad
    before, out = ids.copy(), np.full((2, 3), 7, np.float32)
    for call in (
        lambda: store.lookup("items", ids, [0, 50], out=out),
        lambda: store.lookup_batch(ids, [0, 50, 100], out=out),
        lambda: store.gather("items", ids),
    ):
        with pytest.raises(IndexError) as caught:
            call()
        assert isinstance(caught.value, ts.TierStoreError)
        assert all(str(part) in str(caught.value) for part in ("items", position, bad))
    np.testing.assert_array_equal(ids, before)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "ids", [np.uint64([2**64 - 1]), np.uint32([2**32 - 1]), np.int8([-1]), np.int32([-(2**31)])]
)
def test_ids_of_other_widths_do_not_wrap_into_the_table(store, ids):
    with pytest.raises(IndexError):
        store.lookup("items", ids, [0])


def test_an_id_in_the_unused_part_of_the_last_page_is_outside_the_table():
    with make_store({"t": ts.Table(ROWS, page_rows=8)}) as store, pytest.raises(IndexError):
        store.gather("t", [12])


def test_a_skipped_id_takes_its_weight_and_its_share_of_the_mean_with_it():
    ids, weights = np.array([1, -1, 10, 2]), np.float32([2, np.nan, 100, 3])
    with make_store({"t": ROWS}, out_of_range="skip") as store:
        pooled = store.lookup("t", ids, [0], per_sample_weights=weights)
        assert_close(pooled[0], 2 * ROWS[1] + 3 * ROWS[2])
        assert_close(store.lookup("t", ids, [0], mode="mean")[0], ROWS[1:3].mean(axis=0))
    assert ids.tolist() == [1, -1, 10, 2]


def test_int4_rows_of_dimension_100_with_a_padded_stride():
    packed, values = random_rows(np.random.default_rng(0), 9, 100, "int4", "fbgemm")
    padded = np.pad(packed, ((0, 0), (0, 10)), constant_values=0xFF)
    assert (packed.shape[1], padded.shape[1]) == (54, 64)
    for rows in (padded, padded[:, :54]):
        table = ts.Table.from_packed(rows, dim=100, dtype="int4", layout="fbgemm")
        with make_store({"t": table}) as store:
            assert_close(store.gather("t", np.arange(9)), values)


def test_features_come_out_in_their_order_and_are_checked_against_their_own_table():
    rng = np.random.default_rng(0)
    (few, few_values), (many, many_values) = (
        random_table(rng, 3, 5, "int8"),
        random_table(rng, 50, 16, "fp16"),
    )
    features, offsets = ["many", "few", "many"], np.arange(4)
    with make_store({"few": few, "many": many}) as store:
        pooled = store.lookup_batch([49, 2, 0], offsets, tables=features)
        assert_close(pooled[0], np.hstack([many_values[49], few_values[2], many_values[0]]))
        with pytest.raises(IndexError, match="few"):
            store.lookup_batch([2, 49, 0], offsets, tables=features)


@pytest.mark.parametrize("threading_mode", ["batch", "table", "auto"])
def test_many_threads_call_at_once_while_pages_move(threading_mode):
    rng = np.random.default_rng(0)
    tables = {dtype: random_table(rng, 2000, 16, dtype)[0] for dtype in DTYPES}
    batches = [random_batch(rng, [2000] * 5, samples, 30) for samples in (1, 3, 40, 400) * 2]
    options = {"threads": 3, "threading": threading_mode, "interval_seconds": 0.01}
    with make_store(tables, policy="lru", **options) as store:
        expected = [store.lookup_batch(*batch) for batch in batches]

        def call(batch, bits):
            for turn in range(30):
                assert_same_bits(store.lookup_batch(*batch), bits)
                if turn == 15:
                    store.rebalance()

        with ThreadPoolExecutor(len(batches)) as callers:
            list(callers.map(call, batches, expected))


def test_a_caller_that_changes_its_arrays_during_a_lookup_gets_an_answer_or_an_error():
    ids, starts = random_bags(np.random.default_rng(0), 10, [50] * 2000)
    stop, outcomes = threading.Event(), {"answer": 0, "error": 0}

    def scribble():
        while not stop.is_set():
            for array, position in ((ids, 77_777), (starts, 1500)):
                kept, array[position] = array[position], 2**40
                stop.wait(0.0001)
                array[position] = kept
                stop.wait(0.0003)

    def has_had_each_outcome_often():
        try:
            assert_same_bits(store.lookup("t", ids, starts), expected)
            outcomes["answer"] += 1
        except ts.TierStoreError:
            outcomes["error"] += 1
        return min(outcomes.values()) >= 20

    with make_store({"t": ROWS}, sample_rate=1) as store, ThreadPoolExecutor(1) as other:
        expected = store.lookup("t", ids, starts)
        scribbling = other.submit(scribble)
        try:
            wait_until(has_had_each_outcome_often)
        finally:
            stop.set()
        scribbling.result()
        store.rebalance()  # which would fail on a scribbled id that had been sampled
        assert_same_bits(store.lookup("t", ids, starts), expected)


@pytest.mark.slow
def test_a_forked_child_serves_with_threads_of_its_own():
    script = """
        import os, signal
        import numpy as np
        from tests.stores import make_store

        rows = np.random.default_rng(0).random((1000, 20), np.float32)
        ids = np.arange(400_000).reshape(-1, 40) % 1000
        store = make_store({"t": rows}, threads=2, threading="batch", interval_seconds=0.01)
        expected = store.lookup("t", ids)
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                right = (store.lookup("t", ids) == expected).all()
                store.close()
                os._exit(0 if right else 1)
            assert os.waitpid(child, 0)[1] == 0
            assert (store.lookup("t", ids) == expected).all()
    """
    run_python(script)


def test_a_node_that_cannot_be_had_is_an_error_not_dram():
    with pytest.raises(ts.TierStoreError, match="node"):
        ts.Store({"t": ROWS}, [ts.Tier("dram", "50%"), ts.Tier("cxl", node=1000)])
    with pytest.raises(ts.TierStoreError, match="emulated"):
        ts.Store({"t": ROWS}, [ts.Tier("dram", "50%"), ts.Tier("cxl")])
