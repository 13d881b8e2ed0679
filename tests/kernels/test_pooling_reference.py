"""Every format, mode and dimension against the plain reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference import EVERY_DTYPE, MODES, assert_close, pool
from tests.stores import (
    DIMS,
    bag_lengths,
    dims,
    feature_bags,
    make_store,
    random_bags,
    random_batch,
    random_table,
    rngs,
)

pytestmark = pytest.mark.slow
index_types = st.sampled_from([np.int32, np.int64])
page_sizes = st.sampled_from([None, 1, 2, 16, 128])


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
@given(rng=rngs, dim=dims, rows=st.integers(1, 70), lengths=bag_lengths, data=st.data())
def test_lookup_equals_the_reference(dtype, rng, dim, rows, lengths, data):
    table, values = random_table(rng, rows, dim, dtype, page_rows=data.draw(page_sizes))
    ids, starts = random_bags(rng, rows, lengths, data.draw(index_types), data.draw(index_types))
    padding = data.draw(st.none() | st.integers(0, rows - 1))
    weights = rng.standard_normal(len(ids), np.float32)
    with make_store({"t": table}) as store:
        for mode in MODES:
            assert_close(
                store.lookup("t", ids, starts, mode=mode, padding_idx=padding),
                pool(values, ids, starts, mode=mode, padding_idx=padding),
            )
        assert_close(
            store.lookup("t", ids, starts, per_sample_weights=weights, padding_idx=padding),
            pool(values, ids, starts, weights=weights, padding_idx=padding),
        )
        assert_close(store.gather("t", ids), values[ids])


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_every_length_of_a_row_tail_is_pooled(dtype):
    rng = np.random.default_rng(0)
    every = sorted({*DIMS, *range(1, 17)})
    made = [random_table(rng, 9, dim, dtype, mode=MODES[dim % 3]) for dim in every]
    indices, offsets = random_batch(rng, [9] * len(every), 3)
    expected = [
        pool(values, *feature_bags(indices, offsets, f, 3)[:2], mode=table.mode)
        for f, (table, values) in enumerate(made)
    ]
    with make_store({f"t{f}": table for f, (table, _) in enumerate(made)}) as store:
        assert_close(store.lookup_batch(indices, offsets), np.hstack(expected))


@given(
    rng=rngs,
    shapes=st.lists(
        st.tuples(st.integers(1, 50), dims, st.sampled_from(EVERY_DTYPE)), min_size=1, max_size=4
    ),
    samples=st.integers(0, 9),
    weighted=st.booleans(),
    skip=st.booleans(),
    data=st.data(),
)
def test_lookup_batch_equals_the_reference(rng, shapes, samples, weighted, skip, data):
    tables, values = {}, {}
    for i, (rows, dim, dtype) in enumerate(shapes):
        mode = "sum" if weighted else data.draw(st.sampled_from(MODES))
        padding = data.draw(st.none() | st.integers(0, rows - 1))
        tables[f"t{i}"], values[f"t{i}"] = random_table(
            rng, rows, dim, dtype, mode=mode, padding_idx=padding, page_rows=data.draw(page_sizes)
        )
    features = data.draw(st.lists(st.sampled_from(list(tables)), min_size=1, max_size=6))
    indices, offsets = random_batch(rng, [len(values[f]) + 4 * skip for f in features], samples, 20)
    indices = (indices - 2 * skip).astype(data.draw(index_types))
    weights = rng.standard_normal(len(indices), np.float32) if weighted else None
    expected = []
    for feature, name in enumerate(features):
        ids, starts, span = feature_bags(indices, offsets, feature, samples)
        options = {"mode": tables[name].mode, "padding_idx": tables[name].padding_idx, "skip": skip}
        some_weights = weights[span] if weighted else None
        expected.append(pool(values[name], ids, starts, weights=some_weights, **options))
    with make_store(tables, out_of_range="skip" if skip else "raise") as store:
        pooled = store.lookup_batch(indices, offsets, tables=features, per_sample_weights=weights)
    assert_close(pooled, np.hstack(expected))
