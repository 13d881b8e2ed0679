"""Values that a careless conversion or accumulator gets wrong."""

import numpy as np
import pytest

import tierstore as ts
from tests.reference import EVERY_DTYPE, FLOATS, FP8
from tests.stores import make_store

WHOLE_AND_OVERLAPPING = pytest.mark.parametrize("dim", [16, 21])


@WHOLE_AND_OVERLAPPING
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_value_is_widened_exactly(dtype, dim):
    patterns = np.resize(np.arange(2**16, dtype=np.uint16), (2**16 // dim + 1, dim))
    rows = patterns.view(FLOATS[dtype])
    with make_store({"t": rows}) as store, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            store.gather("t", np.arange(len(rows))), rows.astype(np.float32)
        )


@pytest.mark.parametrize("dim", [3, 21, 64])
def test_every_8_bit_float_is_widened_exactly(dim):
    codes = np.resize(np.arange(256, dtype=np.uint8), (256, dim))
    scales = np.resize(np.float32([1, 0.3, 7e35, 2e-38, -5]), (256, 1))
    packed = np.hstack([codes, scales.view(np.uint8)])
    table = ts.Table.from_packed(packed, dim=dim, dtype="fp8", layout="torch")
    with make_store({"t": table}) as store, np.errstate(under="ignore"):
        expected = codes.view(FP8).astype(np.float32) * scales
        np.testing.assert_array_equal(store.gather("t", np.arange(256)), expected)


@WHOLE_AND_OVERLAPPING
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_sums_are_accumulated_in_float32(dtype, dim):
    # A sum kept in fp16 would stop growing at 2048, and one in bf16 at 256.
    with make_store({"t": ts.Table(np.ones((1, dim), np.float32), dtype=dtype)}) as store:
        assert (store.lookup("t", np.zeros((1, 70_001), np.int32)) == 70_001).all()


@WHOLE_AND_OVERLAPPING
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_the_maximum_of_negative_rows_is_negative(dtype, dim):
    rows = np.repeat(np.float32([[-4], [-2], [-8], [9]]), dim, axis=1)
    with make_store({"t": ts.Table(rows, dtype=dtype, mode="max", padding_idx=3)}) as store:
        assert (store.lookup("t", np.array([[3, 0, 1, 2]])) == -2).all()


@WHOLE_AND_OVERLAPPING
def test_infinity_and_nan_stay_in_their_own_bag_and_column(dim):
    rows = np.ones((3, dim), np.float32)
    rows[1, 0], rows[2, -1] = np.inf, np.nan
    with make_store({"t": rows}) as store:
        pooled = store.lookup("t", np.array([[0, 1], [2, 0], [0, 0]]))
        np.testing.assert_array_equal(pooled, rows[[1, 2, 0]] + 1)
        padded = store.lookup("t", np.array([[0, 2]]), padding_idx=2)
        np.testing.assert_array_equal(padded, rows[:1])
