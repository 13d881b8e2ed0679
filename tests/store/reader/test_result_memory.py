"""Large results reuse memory, but never memory that the caller can still see."""

import tempfile
import tracemalloc

import numpy as np
import pytest

import tierstore as ts

ROWS = np.arange(8 * 64, dtype=np.float32).reshape(8, 64)


@pytest.fixture
def store():
    with ts.Store({"t": ROWS}, interval_seconds=None, threads=1) as opened:
        yield opened


@pytest.mark.parametrize(
    "keep", [lambda a: a, lambda a: a[5:].T[::2].T, memoryview], ids=["array", "view", "buffer"]
)
def test_a_result_that_is_kept_is_never_written_again(store, keep):
    kept = keep(store.gather("t", np.full(4096, 1)))
    before = np.array(kept)
    for row in range(2, 8):
        store.gather("t", np.full(4096, row))
    store.close()
    np.testing.assert_array_equal(kept, before)


def test_a_dropped_result_lends_its_memory_to_the_next(store):
    address = store.gather("t", np.full(4096, 1)).ctypes.data
    blocker = np.empty((4096, 64), np.float32)  # would take the block, had it been freed
    assert store.gather("t", np.full(4096, 2)).ctypes.data == address != blocker.ctypes.data


@pytest.mark.parametrize("first_column", [0, 1])
def test_a_result_too_large_for_the_cache_is_right_at_any_alignment(store, first_column):
    ids = np.random.default_rng(0).integers(8, size=(40_000, 2))
    out = np.zeros((len(ids), 65), np.float32)[:, first_column : first_column + 64]
    np.testing.assert_array_equal(store.lookup("t", ids), ROWS[ids].sum(axis=1))
    np.testing.assert_array_equal(store.lookup("t", ids, out=out), ROWS[ids].sum(axis=1))


def test_a_store_over_a_direct_tier_keeps_no_result_that_is_large_beside_the_model():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tiers = [ts.Tier("dram", "50%"), ts.Tier("flash", path=folder)]
        with ts.Store({"t": ROWS}, tiers) as store:
            tracemalloc.start()
            try:
                size_bytes = store.gather("t", np.full(1 << 15, 1)).nbytes
                kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
    assert kept_bytes < size_bytes / 4 < size_bytes <= peak_bytes
