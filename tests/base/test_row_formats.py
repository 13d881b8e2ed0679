import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference import EVERY_DTYPE, FP8, random_rows
from tests.stores import rngs
from tierstore._base.formats import FORMATS

QUANTISED = pytest.mark.parametrize(("dtype", "steps"), [("int8", 255), ("int4", 15)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
@given(rng=rngs, dim=st.integers(1, 1100))
def test_rows_decode_as_the_reference_packed_them(dtype, rng, dim):
    packed, values = random_rows(rng, 4, dim, dtype)
    assert FORMATS[dtype].row_bytes(dim) == packed.shape[1]
    np.testing.assert_array_equal(FORMATS[dtype].decode(packed, dim), values.astype(np.float32))


@QUANTISED
@given(rng=rngs, dim=st.integers(1, 300), exponent=st.integers(-8, 3), shift=st.integers(-9, 9))
def test_quantising_errs_by_half_a_step(dtype, steps, rng, dim, exponent, shift):
    values = ((rng.standard_normal((6, dim)) + shift) * 10.0**exponent).astype(np.float32)
    packed, refused = FORMATS[dtype].encode(values)
    assert not refused.any()
    parameter = np.finfo(FORMATS[dtype].parameter_name)
    rounding = 2 * parameter.eps * np.abs(values).max(axis=1) + parameter.smallest_subnormal
    error = np.abs(FORMATS[dtype].decode(packed, dim) - values).max(axis=1)
    assert (error <= np.ptp(values, axis=1) / steps / 2 + rounding).all()


@QUANTISED
def test_constant_rows_are_kept_exactly(dtype, steps):
    values = np.repeat(np.float32([[0], [-2.5], [1024]]), 7, axis=1)
    np.testing.assert_array_equal(
        FORMATS[dtype].decode(FORMATS[dtype].encode(values)[0], 7), values
    )


@given(rng=rngs, dim=st.integers(1, 300), exponent=st.integers(-42, 37))
def test_fp8_keeps_three_bits_of_each_value_that_is_not_tiny_for_its_row(rng, dim, exponent):
    values = (rng.standard_normal((6, dim)) * 10.0**exponent).astype(np.float32)
    values[0] = 0
    packed, refused = FORMATS["fp8"].encode(values)
    assert not refused.any()
    smallest_step = np.maximum(np.abs(values).max(axis=1, keepdims=True) / 448, 1.2e-38) / 512
    error = np.abs(FORMATS["fp8"].decode(packed, dim).astype(np.float64) - values)
    assert (error <= np.maximum(np.abs(values) / 16, smallest_step / 2) * 1.001).all()


def test_fp8_values_are_not_rounded_again_and_what_is_not_finite_is_refused():
    codes = np.arange(256, dtype=np.uint8).reshape(64, 4)
    packed, refused = FORMATS["fp8"].encode(codes.view(FP8))
    assert np.flatnonzero(refused).tolist() == [31, 63]  # 0x7F and 0xFF are NaN
    np.testing.assert_array_equal(FORMATS["fp8"].decode(packed, 4), codes.view(FP8).astype("f4"))
    wide = np.array([[1, 2], [1, np.nan], [-np.inf, 0], [1e39, 0]])
    assert FORMATS["fp8"].encode(wide)[1].tolist() == [False, True, True, True]
