"""``Store.save`` and ``Store.open``, and tiers that leave their rows in a file."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.reference import EVERY_DTYPE
from tests.stamped import ROWS, Shuffle, make_store, rows_of

ALL = np.arange(ROWS)
TIERS = {
    "default": None,
    "emulated": [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)],
    "in place": [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True)],
    "only in place": [ts.Tier("flash", in_place=True)],
}


def weights(dim=64):
    return np.random.default_rng(0).standard_normal((ROWS, dim), np.float32)


@pytest.mark.parametrize("opened_on", TIERS)
def test_a_save_opens_on_any_tiers_with_the_same_answers(tmp_path, opened_on):
    tables = {
        dtype: ts.Table(weights(12)[:-3], dtype=dtype, mode="mean", padding_idx=2, page_rows=8)
        for dtype in EVERY_DTYPE
    }
    ids, offsets = np.tile(ALL[:-3], len(tables)), np.arange(0, len(tables) * (ROWS - 3) + 1, 5)
    with ts.Store(tables, TIERS["emulated"], Shuffle()) as store:
        store.update("int4", [7], np.ones((1, 12)))
        store.rebalance()
        store.save(tmp_path / "save")
        expected, described = store.lookup_batch(ids, offsets), dict(store.tables)
    with ts.Store.open(tmp_path / "save", TIERS[opened_on]) as store:
        assert dict(store.tables) == described
        for _ in range(2):
            assert np.array_equal(store.lookup_batch(ids, offsets), expected)
            store.rebalance()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["frequency", "cxl-aware", "static"])
@pytest.mark.parametrize("opened_on", ["emulated", "in place"])
def test_a_restart_begins_warm_and_so_does_the_next(tmp_path, policy, opened_on):
    hot = ALL[-1::-20]
    with ts.Store({"t": weights()}, TIERS["emulated"], interval_seconds=None) as store:
        store.gather("t", np.tile(hot, 20))
        assert store.placement("t")[hot].mean() > 0.8
        store.rebalance()
        store.save(tmp_path / "save")
    for _ in range(2):
        with ts.Store.open(tmp_path / "save", TIERS[opened_on], policy) as store:
            assert not store.placement("t")[hot].any()
            store.save(tmp_path / "save")


@pytest.mark.parametrize("opened_on", TIERS)
def test_a_damaged_save_is_refused_and_nothing_is_left_open(tmp_path, opened_on):
    with ts.Store({"item": weights()}) as store:
        store.save(tmp_path / "save")
    with open(tmp_path / "save", "r+b") as file:
        file.seek(400_000)
        file.write(b"oops")
    threads = set(threading.enumerate())
    with (
        pytest.raises(ts.TierStoreError, match=r"save is corrupted.*'item'"),
        ts.Store.open(tmp_path / "save", TIERS[opened_on]) as store,
    ):
        assert "in place" in opened_on  # where a block is checked as it is read
        store.gather("item", ALL)
    assert set(threading.enumerate()) <= threads
    opened = [os.path.realpath(f"/dev/fd/{name}") for name in os.listdir("/dev/fd")]
    assert str(tmp_path / "save") not in opened


def test_a_save_holds_each_update_whole_or_not_at_all(tmp_path):
    def update():
        for version in range(1, 100):
            store.update("wide", ALL, rows_of("wide", ALL, version))

    with make_store(interval_seconds=0.001) as store, ThreadPoolExecutor(1) as pool:
        updates, finished = pool.submit(update), False
        while not finished:
            finished = updates.done()
            store.save(tmp_path / "save")
            with ts.Store.open(tmp_path / "save") as opened:
                rows = opened.gather("wide", ALL)
            assert np.array_equal(rows, rows_of("wide", ALL, rows[0, 1]))
        assert rows[0, 1] == 99


def test_an_in_place_store_outlives_the_replacement_and_removal_of_its_file(tmp_path):
    path = tmp_path / "save"
    with ts.Store({"t": weights()}) as store:
        store.save(path)
    with ts.Store.open(path, TIERS["in place"]) as store:
        store.save(path)
        with ts.Store({"other": np.zeros((1, 1))}) as other:
            other.save(path)
        path.unlink()
        assert np.array_equal(store.gather("t", ALL), weights())
        store.save(path)
    with ts.Store.open(path) as store:
        assert np.array_equal(store.gather("t", ALL), weights())


def test_an_in_place_tier_follows_the_heat_and_never_writes_to_its_file(tmp_path):
    np.save(tmp_path / "t.npy", weights())
    mapped = np.load(tmp_path / "t.npy", mmap_mode="r+")
    with ts.Store({"t": mapped}, TIERS["in place"], "frequency", interval_seconds=None) as store:
        for hot in (ALL[3::20], ALL[7::20], ALL[11::20], ALL[3::20]):
            store.gather("t", np.tile(hot, 200))
            store.rebalance()
            assert not store.placement("t")[hot].any()
            assert (store.placement("t") == 0).mean() <= 0.1
            assert np.array_equal(store.gather("t", ALL), weights())
        with pytest.raises(ts.TierStoreError, match=r"in.place"):
            store.update("t", [3], np.ones((1, 64)))
    assert np.array_equal(np.load(tmp_path / "t.npy"), weights())


@pytest.mark.parametrize(
    "make_table",
    [
        lambda: weights()[:, ::2],
        lambda: np.asfortranarray(weights()),
        lambda: weights().astype(np.float64),
        lambda: weights().astype(">f4"),
        lambda: ts.Table(weights(), dtype="int8"),
    ],
    ids=["strided", "by column", "float64", "big-endian", "to quantise"],
)
def test_rows_that_are_not_in_the_stored_format_cannot_stay_in_place(make_table):
    with pytest.raises(ts.TierStoreError, match=r"'t'.*in.place|in.place.*'t'"):
        ts.Store({"t": make_table()}, TIERS["in place"])
