"""Pooling and row formats, written slowly and obviously. It shares no code with the product."""

import ml_dtypes
import numpy as np

DTYPES = ("fp32", "fp16", "bf16", "int8", "int4")
EVERY_DTYPE = (*DTYPES, "fp8")
MODES = ("sum", "mean", "max")
FLOATS = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
FP8 = ml_dtypes.float8_e4m3fn


def pool(rows, indices, offsets, *, mode="sum", weights=None, padding_idx=None, skip=False):
    """Pool in float64. `offsets` has the start of each bag; the last bag runs to the end.

    With `skip`, ids outside the table are left out, as padding is.
    """
    bounds = [*map(int, offsets), len(indices)]
    pooled = np.zeros((len(offsets), rows.shape[1]))
    for bag in range(len(offsets)):
        terms = []
        for position in range(bounds[bag], bounds[bag + 1]):
            row = int(indices[position])
            inside = 0 <= row < len(rows)
            assert inside or skip
            if inside and row != padding_idx:
                weight = 1.0 if weights is None else float(weights[position])
                terms.append(rows[row].astype(np.float64) * weight)
        if terms:
            pooled[bag] = {"sum": np.sum, "mean": np.mean, "max": np.max}[mode](terms, axis=0)
    return pooled


def random_rows(rng, rows, dim, dtype, layout="torch"):
    """Return random packed rows as uint8, and the values that they stand for as float64."""
    if dtype in FLOATS:
        values = rng.standard_normal((rows, dim)).astype(FLOATS[dtype])
        return values.view(np.uint8), values.astype(np.float64)
    if dtype == "fp8":
        q = np.clip(100 * rng.standard_normal((rows, dim)), -448, 448).astype(FP8)
        scale = rng.uniform(0.002, 0.01, (rows, 1)).astype(np.float32)
        return np.hstack([q.view(np.uint8), scale.view(np.uint8)]), q.astype(np.float64) * scale
    levels = 256 if dtype == "int8" else 16
    q = rng.integers(levels, size=(rows, dim), dtype=np.uint8)
    parameter = np.float32 if (dtype, layout) == ("int8", "torch") else np.float16
    scale = (rng.uniform(1, 4, (rows, 1)) / levels).astype(parameter)
    bias = rng.uniform(-3, 1, (rows, 1)).astype(parameter)
    body = q
    if dtype == "int4":
        even = np.pad(q, ((0, 0), (0, dim % 2)))
        body = even[:, 0::2] | even[:, 1::2] << 4
    parameters = [scale.view(np.uint8), bias.view(np.uint8)]
    packed = np.hstack([body, *parameters] if layout == "torch" else [*parameters, body])
    return packed, q * scale.astype(np.float64) + bias.astype(np.float64)


def assert_close(pooled, expected):
    """Compare a result with the reference, allowing for float32 sums of values near 1."""
    assert pooled.dtype == np.float32
    assert pooled.shape == expected.shape
    np.testing.assert_allclose(pooled, expected, rtol=1e-5, atol=1e-4)
