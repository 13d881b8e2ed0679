"""New models and new capacities, while the store serves."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.stores import Scripted, make_store, new_name, two_tiers
from tierstore.policies import Frequency

ROWS = np.random.default_rng(0).random((4000, 16), np.float32)
ALL, HOT = np.arange(4000), np.arange(3008, 3392)


def heated(policy="frequency", tiers=None, **options):
    store = make_store({"t": ROWS}, tiers or two_tiers("10%"), policy, **options)
    for _ in range(3):
        store.gather("t", HOT.repeat(5))
        store.rebalance()
    assert not store.placement("t")[HOT].any()
    return store


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_each_call_sees_one_model_whatever_its_threads(shared):
    def model(version):
        return {name: np.full((500 + version, 16), version, np.float32) for name in "ab"}

    name, is_done = new_name() if shared else None, threading.Event()
    ids, offsets = np.arange(40_000) % 500, np.arange(40_001)

    def read(store):
        newest = 0
        while not is_done.is_set():
            (version,) = np.unique(store.lookup_batch(ids, offsets))
            assert version >= newest
            newest = version

    with make_store(model(0), threads=2, share=name) as owner, ThreadPoolExecutor(2) as pool:
        reader = ts.Store.attach(name, threads=2) if shared else owner
        readers = [pool.submit(read, reader) for _ in range(2)]
        try:
            for version in range(1, 12):
                owner.reload(model(version))
                assert reader.gather("a", [499 + version])[0, 0] == version
        finally:
            is_done.set()
        for each in readers:
            each.result()
        reader.close()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["frequency", "cxl-aware", "lru"])
@pytest.mark.parametrize("page_rows", [1, 4, 16])
def test_tables_grow_come_and_go_and_keep_their_heat(policy, page_rows):
    with heated(policy) as store:
        grown = ts.Table(np.vstack([-ROWS, ROWS]), page_rows=page_rows)
        store.reload({"new": ROWS[:100], "t": grown})
        assert [info.rows for info in store.tables.values()] == [100, 8000]
        assert not store.placement("t")[HOT].any()
        np.testing.assert_array_equal(store.gather("t", HOT), -ROWS[HOT])
        stats = store.stats()
        assert (stats.lookups, stats.epochs, stats.generation) == (16 * len(HOT), 3, 1)
        assert stats.tiers["dram"].capacity_bytes == 8100 * 64 // 10
        store.reload({"new": ROWS[:100]})
        with pytest.raises(KeyError):
            store.gather("t", [0])


def test_a_store_that_was_never_read_takes_the_heat_of_the_save(tmp_path):
    with heated() as warm, make_store({"t": -ROWS}, two_tiers("10%"), "frequency") as cold:
        warm.save(tmp_path / "save")
        cold.reload(tmp_path / "save")
        assert not cold.placement("t")[HOT].any()


class FailsToRestart(Frequency):
    starts = 0

    def start(self, layout):
        self.starts += 1
        placement = super().start(layout)
        return placement if self.starts != 2 else 1 / 0


@pytest.mark.parametrize("atomic", [True, False])
def test_a_reload_that_fails_changes_nothing(tmp_path, atomic):
    with make_store({"t": -ROWS}) as other:
        other.save(save := tmp_path / "save")
    content = bytearray(save.read_bytes())
    content[len(content) - 9000] ^= 1
    save.write_bytes(content)
    last_is_bad = np.vstack([-ROWS[1:], np.full((1, 16), 1e300)])
    with heated() as store:
        placement = store.placement("t")
        for source in (save, tmp_path / "missing", {}, 7, {"t": ts.Table(last_is_bad)}):
            with pytest.raises(ts.TierStoreError):
                store.reload(source, atomic=atomic)
            np.testing.assert_array_equal(store.gather("t", ALL), ROWS)
            np.testing.assert_array_equal(store.placement("t"), placement)


@pytest.mark.parametrize(
    "change", [lambda s: s.reload({"t": ROWS[:50]}), lambda s: s.resize("dram", "1%")]
)
def test_a_policy_that_fails_to_start_again_goes_on_as_it_was(change):
    with heated(FailsToRestart()) as store:
        with pytest.raises(ZeroDivisionError):
            change(store)
        assert not store.placement("t")[HOT].any()
        store.gather("t", ALL[:300].repeat(99))
        store.rebalance()
        assert not store.placement("t")[:300].any()


def test_a_streamed_reload_keeps_the_placement_and_needs_the_same_shapes():
    with heated() as store:
        placement = store.placement("t")
        for source, cause in (
            ({"t": ROWS[1:]}, "rows 3999 in place of 4000"),
            ({"t": ts.Table(ROWS, dtype="fp16")}, "dtype 'fp16'"),
            ({"t": ROWS, "u": ROWS}, "'u' is only in the new"),
        ):
            with pytest.raises(ValueError, match=cause):
                store.reload(source, atomic=False)
        store.reload({"t": ts.Table(-ROWS, page_rows=64)}, atomic=False)
        np.testing.assert_array_equal(store.gather("t", ALL), -ROWS)
        np.testing.assert_array_equal(store.placement("t"), placement)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_load_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    faults.show_progress_at_once(monkeypatch)
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    make_store({"t": ROWS}).close()
    assert ("loading 250.0 KiB, 100%" in stream.getvalue()) == is_terminal
    assert not stream.getvalue().rpartition("\r")[2]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["frequency", "cxl-aware", "lru"])
def test_a_tier_shrinks_to_its_hottest_pages_and_grows_again(policy):
    with heated(policy, two_tiers("50%")) as store:
        for capacity, rows in (("10%", 400), (0, 0), ("128000 B", 2000), (None, 4000)):
            store.resize("dram", capacity)
            tier = store.stats().tiers["dram"]
            assert tier.resident_bytes <= tier.capacity_bytes == rows * 64
            assert not rows or not store.placement("t")[HOT].any()
            np.testing.assert_array_equal(store.gather("t", HOT), ROWS[HOT])
            store.rebalance()
        store.resize("dram", "25%")
        store.reload({"t": ROWS[:2000]})
        assert store.stats().tiers["dram"].capacity_bytes == 500 * 64


def test_a_policy_that_knows_nothing_of_resizing_is_started_on_the_new_layout():
    policy = Scripted()
    with make_store({"t": ROWS}, policy=policy) as store:
        store.rebalance()
        store.resize("dram", "5%")
        store.rebalance()
        assert policy.layout.capacity_bytes[0] == 200 * 64
        epoch = policy.epochs[-1]
        assert (epoch.index, len(epoch.applied.pages), epoch.free_bytes[0]) == (0, 0, 0)
        np.testing.assert_array_equal(epoch.placement, policy.first_placement)


def test_shrinking_gives_the_memory_back():
    tables = {"t": np.broadcast_to(np.float32(1), (1_000_000, 16))}
    with make_store(tables, two_tiers("90%")) as store:
        store.resize("dram", "5%")
        tier = store.stats().tiers["dram"]
        assert tier.resident_bytes + tier.spare_bytes < 12 << 20


def test_a_resize_that_cannot_be_changes_nothing():
    tiers = [ts.Tier("dram", "50%"), ts.Tier("slow", "60%", emulated=True)]
    with heated(tiers=tiers) as store:
        before = store.stats()
        for arguments, kind in (
            (("dram", "10%"), MemoryError),
            (("cxl", "10%"), KeyError),
            (("dram", "lots"), ValueError),
            ((0, "10%"), TypeError),
        ):
            with pytest.raises(kind):
                store.resize(*arguments)
        assert store.stats().tables == before.tables


@pytest.mark.slow
def test_shares_that_make_a_whole_hold_the_model():
    rng = np.random.default_rng(0)
    tiers = [ts.Tier("dram", "25%"), ts.Tier("slow", "75%", emulated=True)]
    for _ in range(30):
        shapes = [(rng.integers(1, 999), rng.integers(8, 33)) for _ in range(rng.integers(1, 4))]
        tables = {f"t{i}": np.ones(shape, np.float32) for i, shape in enumerate(shapes)}
        with make_store(tables, tiers) as store:
            stats = store.stats()
            assert stats.tiers["dram"].resident_bytes <= stats.resident_bytes / 4


def test_a_tier_of_no_set_capacity_takes_over_the_old_models_memory(monkeypatch):
    rows = np.broadcast_to(np.float32(1), (8192, 1024))  # 32 MiB
    with make_store({"t": rows}, two_tiers(None), "frequency") as store:
        assert not store.placement("t").any()
        # Beside the old model, DRAM has room for only half of the new one.
        faults.limit_first_tier(monkeypatch, 16 << 20)
        store.reload({"t": 2 * rows})
        assert store.stats().tiers["dram"].capacity_bytes == rows.size * 4
        assert not store.placement("t").any()
        assert (store.gather("t", ALL) == 2).all()


def test_a_reload_succeeds_even_if_it_cannot_then_grow(monkeypatch, caplog):
    with make_store({"t": ROWS}, two_tiers(None), "frequency") as store:
        faults.limit_first_tier(monkeypatch, ROWS.nbytes // 2)
        faults.fail_to_grow(monkeypatch, MemoryError("none is left"))
        store.reload({"t": 2 * ROWS})
        assert "old one's memory: none is left" in caplog.text
        np.testing.assert_array_equal(store.gather("t", ALL), 2 * ROWS)
