"""`gather` into the caller's array, and of rows as they are stored."""

import numpy as np
import pytest

import tierstore as ts
from tests.reference import EVERY_DTYPE, FLOATS, random_rows
from tests.stores import Scripted, assert_same_bits, make_store, two_tiers
from tierstore._store import internal

ROWS = 500


@pytest.fixture(params=["memory", "file"])
def tiers(request, tmp_path):
    if request.param == "memory":
        return two_tiers()
    return [ts.Tier("dram", "30%"), ts.Tier("flash", path=tmp_path)]


def packed_table(packed, dim, dtype, **options):
    return ts.Table.from_packed(packed, dim=dim, dtype=dtype, layout="torch", **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_out_of_the_tables_own_type_gets_the_stored_bits(tiers, dtype):
    rng, element = np.random.default_rng(0), np.dtype(FLOATS[dtype])
    packed = rng.integers(256, size=(ROWS, 21 * element.itemsize), dtype=np.uint8)  # NaNs too
    with make_store({"t": packed_table(packed, 21, dtype)}, tiers, threads=2) as store:
        for shape in ((), (0,), (5,), (3, 7), (30_000,)):
            ids, out = rng.integers(ROWS, size=shape), np.ones((*shape, 21), element)
            assert store.gather("t", ids, out=out) is out
            np.testing.assert_array_equal(out.view(np.uint8), packed[ids])
            widened = np.ones((*shape, 42), np.float32)[..., :21]
            assert_same_bits(store.gather("t", ids, out=widened), store.gather("t", ids))


@pytest.mark.parametrize(("dtype", "dim"), [*((d, 21) for d in EVERY_DTYPE), ("bytes", 1)])
def test_stored_rows_are_copied_counted_and_sampled(tiers, dtype, dim):
    rng, policy = np.random.default_rng(0), Scripted()
    packed = rng.integers(256, size=(ROWS, dim), dtype=np.uint8)
    if dtype != "bytes":
        packed = random_rows(rng, ROWS, dim, dtype)[0]
    tables = {"t": packed_table(packed, dim, dtype, page_rows=1, padding_idx=3)}
    with make_store(tables, tiers, policy, sample_rate=1, out_of_range="skip") as store:
        rows = internal.gather_stored(store, "t", [[3, 499], [-1, 3]])
        np.testing.assert_array_equal(rows, [packed[[3, 499]], [0 * packed[0], packed[3]]])
        assert (store.stats().lookups, store.stats().skipped_ids) == (3, 1)
        store.rebalance()
        assert sorted(policy.epochs[-1].counts) == [1, 2]


def test_a_table_of_bytes_holds_only_whole_numbers_to_255():
    with make_store({"t": ts.Table([[0.0, 255.0]], dtype="bytes")}) as store:
        assert store.gather("t", [0]).tolist() == [[0, 255]]
        with pytest.raises(ValueError, match="bytes cannot hold"):
            store.update("t", [0], [[0.5, 1]])


@pytest.mark.parametrize(
    ("table", "ids", "out", "error", "message"),
    [
        ("half", [0], np.ones((1, 4)), TypeError, "float32 or float16 for table 'half', not"),
        ("int8", [0], np.ones((1, 12), np.uint8), TypeError, "float32 for table 'int8', not uint8"),
        ("half", [0], [[1.0] * 4], TypeError, "an array or a CPU tensor"),
        ("half", [[0, 1]], np.ones((2, 4), np.float16), ValueError, r"shape \(1, 2, 4\)"),
        ("half", [[0, 1]] * 2, np.ones((2, 3, 4), np.float16)[:, :2], ValueError, "evenly spaced"),
        ("half", [0], np.ones((1, 8), np.float16)[:, ::2], ValueError, "each row contiguous"),
        ("half", [0, 9], np.ones((2, 4), np.float16), IndexError, "position 1 is 9"),
    ],
)
def test_bad_input_leaves_out_as_it_was(table, ids, out, error, message):
    rows = np.zeros((9, 4), np.float16)
    with make_store({"half": rows, "int8": ts.Table(rows, dtype="int8")}) as store:
        with pytest.raises(error, match=message):
            store.gather(table, ids, out=out)
        assert np.all(np.equal(out, 1))
