"""Results against torch's and FBGEMM's operators, on the same bytes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.reference import MODES, assert_close
from tests.stores import bag_lengths, dims, make_store, random_bags, random_batch, rngs
from tests.support import need

pytestmark = pytest.mark.slow
torch = need("torch")
embedding_bag = torch.nn.functional.embedding_bag
quantized = torch.ops.quantized
PACK = {"int8": quantized.embedding_bag_byte_prepack, "int4": quantized.embedding_bag_4bit_prepack}
POOL = {
    "int8": quantized.embedding_bag_byte_rowwise_offsets,
    "int4": quantized.embedding_bag_4bit_rowwise_offsets,
}
ROWS = 40


def normal(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


@given(
    rng=rngs,
    dim=dims,
    element=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    lengths=bag_lengths.filter(len),
    mode=st.sampled_from(MODES),
    padding=st.none() | st.integers(-ROWS, ROWS - 1),
    last=st.booleans(),
    weighted=st.booleans(),
)
def test_lookup_means_what_embedding_bag_means(
    rng, dim, element, lengths, mode, padding, last, weighted
):
    table = normal(rng, ROWS, dim).to(element)
    ids, offsets = map(torch.from_numpy, random_bags(rng, ROWS, lengths + [0] * last))
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
    if weighted and mode == "sum":
        options["per_sample_weights"] = normal(rng, len(ids))
    with make_store({"t": table}) as store:
        pooled = store.lookup("t", ids, offsets, **options)
    assert_close(np.asarray(pooled), embedding_bag(ids, table.float(), offsets, **options).numpy())


@given(rng=rngs, bags=st.integers(1, 5), length=st.integers(1, 40), mode=st.sampled_from(MODES))
def test_two_dimensional_ids_mean_what_they_mean_to_torch(rng, bags, length, mode):
    table, ids = normal(rng, ROWS, 20), torch.from_numpy(rng.integers(ROWS, size=(bags, length)))
    weights = normal(rng, bags, length) if mode == "sum" else None
    with make_store({"t": torch.nn.Parameter(table)}) as store:
        pooled = store.lookup("t", ids, mode=mode, per_sample_weights=weights)
    expected = embedding_bag(ids, table, mode=mode, per_sample_weights=weights)
    assert_close(np.asarray(pooled), expected.numpy())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@given(rng=rngs, dim=dims, lengths=bag_lengths.filter(sum), weighted=st.booleans())
def test_packed_rows_pool_as_in_torchs_quantised_operators(dtype, rng, dim, lengths, weighted):
    dim += dim % 2 if dtype == "int4" and dim % 16 != 15 else 0
    dim -= dim % 2 if dtype == "int4" else 0  # torch packs only whole bytes
    packed = PACK[dtype](normal(rng, ROWS, dim))
    ids, offsets = map(torch.from_numpy, random_bags(rng, ROWS, lengths))
    weights = normal(rng, len(ids)) if weighted else None
    table = ts.Table.from_packed(packed, dim=dim, dtype=dtype, layout="torch")
    with make_store({"t": table}) as store:
        pooled = store.lookup("t", ids, offsets, per_sample_weights=weights)
    expected = POOL[dtype](packed, ids, offsets, per_sample_weights=weights)
    assert_close(np.asarray(pooled), expected.numpy())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_quantising_on_load_is_as_accurate_as_torch(dtype):
    weights, ids = normal(np.random.default_rng(0), 500, 100), torch.arange(500)
    theirs = POOL[dtype](PACK[dtype](weights), ids, ids).numpy()
    with make_store({"t": ts.Table(weights, dtype=dtype)}) as store:
        ours = store.gather("t", ids.numpy())
    assert np.abs(ours - weights.numpy()).mean() <= 1.01 * np.abs(theirs - weights.numpy()).mean()


@pytest.mark.parametrize("row_alignment", [1, 16])
def test_fbgemms_own_rows_pool_as_in_fbgemm(row_alignment):
    inference = need("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    types, host = inference.SparseType, inference.EmbeddingLocation.HOST
    shapes = {"int8": 20, "int4": 104, "fp16": 12, "fp32": 6}
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(dtype, ROWS, dim, types(dtype), host) for dtype, dim in shapes.items()],
        device="cpu",
        output_dtype=types.FP32,
        row_alignment=row_alignment,
    )
    module.initialize_weights()
    rng, tables = np.random.default_rng(0), {}
    for (dtype, dim), (rows, _) in zip(
        shapes.items(), module.split_embedding_weights(split_scale_shifts=False), strict=True
    ):
        if dtype.startswith("int"):
            rows[:] = torch.from_numpy(rng.integers(256, size=rows.shape, dtype=np.uint8))
            rows[:, :4] = (normal(rng, ROWS, 2).abs() / 100).half().view(torch.uint8)
        else:
            values = normal(rng, ROWS, dim).to(types(dtype).as_dtype()).view(torch.uint8)
            rows[:, : values.shape[1]] = values
        tables[dtype] = ts.Table.from_packed(rows, dim=dim, dtype=dtype, layout="fbgemm")
    indices, offsets = random_batch(rng, [ROWS] * len(shapes), 7)
    expected = module(torch.from_numpy(indices).int(), torch.from_numpy(offsets).int())
    with make_store(tables) as store:
        assert_close(store.lookup_batch(indices, offsets), expected.numpy())
