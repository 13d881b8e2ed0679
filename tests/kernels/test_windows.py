"""Calls long enough for the kernel's window of located rows to be filled more than once."""

import contextlib
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.reference import MODES
from tests.stores import assert_same_bits, make_store, two_tiers
from tierstore._kernels.window import NARROW_SLOTS, STACK_SLOTS, WIDE_SLOTS
from tierstore._memory import page_table

# With pages of one row, a sweep of these entries takes twice as many ids as a narrow window holds.
ROWS = 32 * NARROW_SLOTS
COUNTS = [
    *(STACK_SLOTS + more for more in (0, 1)),
    *(NARROW_SLOTS + more for more in (-1, 0, 1)),
    *(2 * NARROW_SLOTS + more for more in (-1, 0, 1)),
    *(WIDE_SLOTS + more for more in (0, 1, 3 * NARROW_SLOTS)),
]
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


def random_starts(rng, count):
    """Return bags that end at, just before and just after the windows' ends, and anywhere."""
    edges = [edge + more for edge in (NARROW_SLOTS, WIDE_SLOTS) for more in (-1, 0, 0, 1)]
    edges = rng.choice(edges, rng.integers(6))
    return np.sort([0, *np.minimum(edges, count), *rng.integers(count + 1, size=9)])


@pytest.mark.parametrize("kind", ["usual", "padded", "in place", "8-byte entries", "one tier"])
@pytest.mark.parametrize(("dtype", "dim"), [(np.float32, 16), (np.float16, 16), (np.float16, 3)])
def test_bags_that_span_windows_lose_and_repeat_no_row(monkeypatch, kind, dtype, dim):
    if kind == "8-byte entries":
        monkeypatch.setattr(page_table, "_NARROW_ENTRIES", 1)
    rng, values = np.random.default_rng(1), whole_number_rows(dtype, dim)
    padding = PADDING if kind in ("padded", "one tier") else None
    tables = {"t": ts.Table(values, page_rows=1, padding_idx=padding)}
    tiers = [ts.Tier("dram")] if kind == "one tier" else two_tiers()
    if kind == "in place":
        tiers[1] = ts.Tier("own", in_place=True)
    with make_store(tables, tiers, threads=1, out_of_range="skip") as store:
        # Pages of 6 bytes would leave gaps between slabs, but these all fit in one.
        assert bool(store._memory.page_tables.records["origin"][0]) == (kind == "one tier")
        skipped = 0
        for index, count in enumerate(COUNTS):
            ids = rng.integers(ROWS, size=count).astype([np.int32, np.int64][index % 2])
            ids[rng.integers(count, size=count // 8)] = rng.choice([-1, ROWS, PADDING], count // 8)
            inside, starts = (ids >= 0) & (ids < ROWS), random_starts(rng, count)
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


@pytest.mark.parametrize("count", [NARROW_SLOTS + 1, WIDE_SLOTS + 1])
def test_a_bad_id_in_a_later_window_is_named(count):
    ids = np.zeros(count, np.int64)
    ids[-1] = ROWS
    with (
        make_store({"t": ts.Table(whole_number_rows(np.float32, 16), page_rows=1)}) as store,
        pytest.raises(IndexError, match=f"position {count - 1} is {ROWS}"),
    ):
        store.lookup("t", ids, [0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("last_id", "last_start"), [(0, 2), (ROWS, 2), (0, 0)])
def test_a_wide_window_is_given_back_however_the_call_ends(last_id, last_start):
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    ids = np.zeros(WIDE_SLOTS, np.int64)
    ids[-1], is_good = last_id, last_id < ROWS and last_start > 0
    table = ts.Table(whole_number_rows(np.float32, 16), page_rows=1)
    with make_store({"t": table}, threads=1) as store:
        before = mapped_bytes()
        for _ in range(200):
            with contextlib.nullcontext() if is_good else pytest.raises(ts.TierStoreError):
                store.lookup("t", ids, [0, 1, last_start])
        assert mapped_bytes() - before < 100 * ids.nbytes
