"""How weights get into a store: formats, layouts, chunks and refusals."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.reference import DTYPES, FLOATS, assert_close, random_rows
from tests.stores import dims, make_store, rngs


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (np.float64, "fp32"),
        (np.float32, "fp32"),
        (np.float16, "fp16"),
        (ml_dtypes.bfloat16, "bf16"),
    ],
)
def test_the_format_defaults_to_that_of_the_weights(element, dtype):
    with make_store({"t": np.ones((7, 5), element)}) as store:
        table = store.tables["t"]
    assert (table.rows, table.dim, table.dtype, table.mode) == (7, 5, dtype, "sum")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@given(rng=rngs, dim=dims)
def test_weights_are_rounded_to_the_nearest_that_the_format_holds(dtype, rng, dim):
    weights = rng.standard_normal((20, dim), np.float32)
    with make_store({"t": ts.Table(weights, dtype=dtype)}) as store:
        stored = store.gather("t", np.arange(20))
    if dtype in FLOATS:
        np.testing.assert_array_equal(stored, weights.astype(FLOATS[dtype]).astype(np.float32))
    else:
        steps, slack = (255, 1e-5) if dtype == "int8" else (15, 5e-3)
        assert (
            np.abs(stored - weights).max(1) <= np.ptp(weights, axis=1) / steps / 2 + slack
        ).all()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["torch", "fbgemm"])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@given(rng=rngs, dim=dims, padded=st.booleans())
def test_packed_rows_are_taken_without_requantising(dtype, layout, rng, dim, padded):
    packed, values = random_rows(rng, 11, dim, dtype, layout)
    if padded and layout == "fbgemm":
        packed = np.pad(packed, ((0, 0), (0, -packed.shape[1] % 16)), constant_values=0xFF)
    table = ts.Table.from_packed(packed, dim=dim, dtype=dtype, layout=layout)
    with make_store({"t": table}) as store:
        np.testing.assert_allclose(store.gather("t", np.arange(11)), values, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, value) for dtype in ("int8", "int4") for value in (np.nan, np.inf, -np.inf)),
        ("int8", 1e39),
        ("int4", -70_000),
        ("int4", 1e7),
        ("fp16", 70_000),
        ("bf16", 1e39),
        ("fp32", 1e39),
    ],
)
def test_a_weight_that_the_format_cannot_hold_is_refused_by_table_and_row(dtype, value):
    weights = np.zeros((150_000, 20))  # more than one chunk
    weights[123_457, 3] = value
    with pytest.raises(ValueError, match=r"'clicks'.*123,?457|123,?457.*'clicks'") as caught:
        make_store({"fine": np.ones((3, 3)), "clicks": ts.Table(weights, dtype=dtype)})
    assert isinstance(caught.value, ts.TierStoreError)


@pytest.mark.parametrize("layout", ["torch", "fbgemm"])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_packed_row_whose_scale_is_nan_is_refused_by_table_and_row(dtype, layout):
    packed, _ = random_rows(np.random.default_rng(0), 50, 20, dtype, layout)
    packed[37] = 0xFF
    with pytest.raises(ts.TierStoreError, match=r"'clicks'.*37|37.*'clicks'"):
        make_store({"clicks": ts.Table.from_packed(packed, dim=20, dtype=dtype, layout=layout)})


def test_a_mapped_file_is_quantised_by_chunks(tmp_path):
    weights = np.lib.format.open_memmap(tmp_path / "w.npy", "w+", np.float32, (200_000, 250))
    weights[-1] = 3
    make_store({"t": ts.Table(weights[:9], dtype="int8")}).close()  # compiling allocates too
    tracemalloc.start()
    try:
        with make_store({"t": ts.Table(weights, dtype="int8")}) as store:
            peak_bytes = tracemalloc.get_traced_memory()[1]
            assert_close(store.gather("t", [0, 199_999]), weights[[0, -1]])
    finally:
        tracemalloc.stop()
    assert peak_bytes < weights.nbytes / 4


def test_the_store_keeps_its_own_copy():
    weights = np.ones((100, 3), np.float32)
    with make_store({"t": weights}) as store:
        weights[:] = 0
        assert store.gather("t", np.arange(100)).all()


def test_a_table_with_no_rows_has_only_empty_bags():
    with make_store({"none": np.zeros((0, 3), np.float32), "one": np.ones((1, 2))}) as store:
        assert store.lookup_batch([0], [0, 0, 1]).tolist() == [[0, 0, 0, 1, 1]]
        with pytest.raises(IndexError):
            store.gather("none", [0])


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3, 4)])
def test_gather_keeps_the_shape_of_its_ids(shape):
    rows, ids = np.arange(30, dtype=np.float32).reshape(10, 3), np.full(shape, 7)
    with make_store({"t": ts.Table(rows, mode="mean")}) as store:
        assert_close(store.gather("t", ids), rows[ids])


def test_a_budget_holds_and_the_metadata_beside_it_is_small_and_reported():
    rows = np.zeros((400_000, 128), np.float32)
    with make_store({"t": rows}, policy="frequency") as store:
        store.gather("t", np.arange(300_000, 400_000, 3).repeat(3))
        store.rebalance()
        stats = store.stats()
        assert (store.placement("t") == 0).sum() * 512 <= 0.3 * rows.nbytes
    assert 4 * len(rows) <= stats.overhead_bytes < 0.15 * rows.nbytes
