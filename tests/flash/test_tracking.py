"""Over a file, a store tracks a bounded number of pages, and its memory follows the DRAM tier."""

import json
import threading

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.stores import Scripted, new_name, run_python
from tests.support import ROOT
from tierstore.policies import Frequency, Moves

ROWS, DIM, DRAM_ROWS = 1_500_000, 4, 20_000
"""More pages than a store tracks whole."""


def rows_of(ids, table=0):
    return np.stack([ids % 4096, ids >> 12, ids * 0 + table, ids * 0 + 1], -1).astype(np.float32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("tables") / f"{table}.npy" for table in range(3)]
    for table, path in enumerate(paths):
        np.save(path, rows_of(np.arange(ROWS), table))
    return paths


def build(files, policy="cxl-aware", dram_rows=DRAM_ROWS, page_rows=1, last=None, **options):
    tables = {str(t): ts.Table(path, page_rows=page_rows) for t, path in enumerate(files)}
    tiers = [ts.Tier("dram", dram_rows * 4 * DIM), last or ts.Tier("flash", in_place=True)]
    return ts.Store(tables, tiers, policy, **{"interval_seconds": None} | options)


def hot_ids(count, seed=0):
    return np.random.default_rng(seed).choice(ROWS, count, replace=False)


def heat_up(store, table, ids, epochs=4):
    for _ in range(epochs):
        np.testing.assert_array_equal(store.gather(str(table), ids), rows_of(ids, table))
        store.rebalance()


def share_in_dram(store, table, ids):
    return (store.placement(str(table))[ids] == 0).mean()


@pytest.mark.parametrize("policy", ["cxl-aware", "frequency", "lru"])
@pytest.mark.parametrize("page_rows", [1, 2])
def test_hot_rows_come_to_memory_from_anywhere_in_the_model(files, policy, page_rows):
    with build(files[:1], policy, page_rows=page_rows) as store:
        assert store.placement("0")[:DRAM_ROWS].max() == 0
        for seed in range(2):
            heat_up(store, 0, ids := hot_ids(DRAM_ROWS // 4, seed))
            assert share_in_dram(store, 0, ids) > 0.99
        stats = store.stats()
        assert (store.placement("0") == 0).sum() * 4 * DIM == stats.tiers["dram"].resident_bytes
        assert stats.resident_bytes == ROWS * 4 * DIM
        store.gather("0", ids[store.placement("0")[ids] == 0])
        assert store.stats().tiers["flash"].reads == stats.tiers["flash"].reads


def test_a_table_that_becomes_hot_can_take_all_the_memory(files):
    with build(files, dram_rows=300_000, sample_rate=1) as store:
        for table in (2, 1):
            heat_up(store, table, ids := hot_ids(250_000, table), epochs=5)
            assert share_in_dram(store, table, ids) > 0.95
        in_dram = sum((store.placement(name) == 0).sum() for name in store.tables)
        assert in_dram * 4 * DIM == store.stats().tiers["dram"].resident_bytes <= 300_000 * 4 * DIM


def test_the_policy_is_told_of_each_number_that_another_page_takes(files):
    policy, forgotten = Scripted(), []
    policy.forget = forgotten.append
    with build(files[:1], policy) as store:
        assert 3 * DRAM_ROWS <= policy.layout.page_count < ROWS / 2
        heat_up(store, 0, np.array([5, ROWS - 1, ROWS - 1]), epochs=2)
        first, second = policy.epochs
        assert first.pages[0] == 5 and first.counts.tolist() == [1, 2]
        assert second.pages.tolist() == first.pages.tolist()
        assert [pages.tolist() for pages in forgotten] == [[first.pages[1]]]
        policy.answer = Moves(first.pages, np.array([1, 0]))
        store.rebalance()
        assert store.placement("0")[[4, 5, ROWS - 2, ROWS - 1]].tolist() == [0, 1, 1, 0]


class InOrder:
    """Fills memory with the first table, whatever it is told, and has heat for no page."""

    starts = 0

    def start(self, layout):
        self.starts, self.pages = self.starts + 1, np.arange(layout.page_count)
        return (self.pages >= layout.capacity_bytes[0] // layout.page_bytes[0]).astype(np.uint8)

    def step(self, epoch):
        return Moves()

    def heat(self):
        return np.zeros(len(self.pages), np.int64)


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Three tables of 3,000 rows, of which about a tenth are tracked."""
    faults.track_few_pages(monkeypatch)
    for table in range(3):
        np.save(tmp_path / str(table), rows_of(np.arange(3000), table))
    return sorted(tmp_path.iterdir())


def test_a_policy_that_always_crowds_one_table_is_seldom_started_anew(small):
    with build(small, policy := InOrder(), dram_rows=300) as store:
        heat_up(store, 0, np.arange(0, 3000, 7), epochs=64)
        assert 2 < policy.starts < 12


class FailingToStart(Frequency):
    failures = 0

    def start(self, layout):
        if self.failures:
            self.failures -= 1
            raise RuntimeError("not now")
        return super().start(layout)


@pytest.mark.parametrize("change", ["epoch", "resize"])
def test_a_policy_that_fails_to_start_on_new_numbers_is_left_alone_until_it_can(small, change):
    ids, save = np.arange(2000, 2250), small[0].with_name("save")
    with build(small, policy := FailingToStart(), dram_rows=300) as store:
        policy.failures = 2
        with pytest.raises(RuntimeError, match="not now"):
            heat_up(store, 2, ids) if change == "epoch" else store.resize("dram", "20%")
        store.save(save)
        if change == "epoch":
            with pytest.raises(RuntimeError, match="not now"):
                store.rebalance()
        heat_up(store, 2, ids, epochs=8)
        assert share_in_dram(store, 2, ids) > 0.95 and store.stats().policy_errors == 0


@pytest.mark.parametrize("lacking", ["memory", "addresses"])
def test_a_resize_that_cannot_be_had_is_refused_before_an_index_is_made(
    tmp_path, monkeypatch, lacking
):
    np.lib.format.open_memmap(path := tmp_path / "t.npy", "w+", np.float32, (1 << 26, DIM))
    faults.track_few_pages(monkeypatch)
    faults.limit_memory(monkeypatch, (1 if lacking == "memory" else 64) << 30)
    if lacking == "addresses":
        faults.limit_addresses(monkeypatch)
    with build([path], policy := Scripted(), dram_rows=100) as store:
        policy.pack = lambda order: policy.first_placement  # which fits no other number of pages
        with pytest.raises(MemoryError, match="room for only" if lacking == "memory" else lacking):
            store.resize("dram", "75%")
        store.rebalance()
        assert share_in_dram(store, 0, np.arange(200)) == 0.5


def test_deleted_keys_are_forgotten_by_their_tracked_numbers(tmp_path, monkeypatch):
    faults.track_few_pages(monkeypatch)
    policy, forgotten = Scripted(), []
    policy.forget = forgotten.append
    keyed = ts.Table(rows_of(np.arange(3000)), keys=-np.arange(3000))
    tiers = [ts.Tier("dram", "3%"), ts.Tier("flash", path=tmp_path, direct=False)]
    tables = {"first": rows_of(np.arange(5)), "k": keyed}
    with ts.Store(tables, tiers, policy, interval_seconds=None) as store:
        store.gather("k", [-2500])
        store.rebalance()
        store.delete("k", [-2500, -2900])
        store.rebalance()
        assert [pages.tolist() for pages in forgotten] == [policy.epochs[0].pages.tolist()] * 2


@pytest.mark.parametrize("last", [{"in_place": True}, {"emulated": True}])
def test_the_committed_version_3_file_opens_with_its_sparse_heat_and_hot_copy(last):
    path = ROOT / "tests" / "store" / "saving" / "files" / "version-3-sparse.tierstore"
    large, whole = json.loads(path.read_bytes()[20:4096])["tables"]
    assert large["heat_pages"] == large["hot_pages"] == 5 and "heat_pages" not in whole
    with ts.Store.open(path, [ts.Tier("dram", 4 * 4 * DIM), ts.Tier("last", **last)]) as store:
        assert np.flatnonzero(store.placement("large") == 0).tolist() == [333, 640, 999]
        assert np.flatnonzero(store.placement("whole") == 0).tolist() == [6]
        for table, (name, rows) in enumerate({"large": 1000, "whole": 8}.items()):
            assert np.array_equal(store.gather(name, range(rows)), rows_of(np.arange(rows), table))


def test_heat_outlasts_a_save_a_reload_and_a_resize(files, tmp_path):
    with build(files[:2]) as store:
        heat_up(store, 1, ids := hot_ids(DRAM_ROWS // 2))
        store.save(save := tmp_path / "save")
        store.reload({"1": ts.Table(files[1], page_rows=2), "2": files[2]})
        assert share_in_dram(store, 1, ids) > 0.98
        for rows in (400_000, DRAM_ROWS):
            store.resize("dram", rows * 4 * DIM)
            assert store.stats().tiers["dram"].resident_bytes <= rows * 4 * DIM
            assert share_in_dram(store, 1, ids) > 0.98
            heat_up(store, 1, ids, epochs=1)
    with save.open("rb") as file:
        header = file.read(4096)
    assert header[8] == 3 and all(t["heat_pages"] < ROWS for t in json.loads(header[20:])["tables"])
    for last in (ts.Tier("flash", in_place=True), ts.Tier("slow", emulated=True)):
        with ts.Store.open(save, [ts.Tier("dram", DRAM_ROWS * 4 * DIM), last]) as store:
            assert share_in_dram(store, 1, ids) > 0.98
            np.testing.assert_array_equal(store.gather("1", ids), rows_of(ids, 1))


def test_the_heat_of_every_page_opens_over_a_file(files, tmp_path):
    with build(files[:2], last=ts.Tier("slow", emulated=True)) as store:
        heat_up(store, 0, np.arange(ROWS), epochs=1)
        heat_up(store, 1, np.repeat(ids := hot_ids(DRAM_ROWS // 2), 8))
        store.save(save := tmp_path / "save")
    assert save.read_bytes()[8] == 1
    tiers = [ts.Tier("dram", DRAM_ROWS * 4 * DIM), ts.Tier("flash", in_place=True)]
    with ts.Store.open(save, tiers) as store:
        assert share_in_dram(store, 1, ids) > 0.99


def test_updates_reach_rows_that_are_in_memory_tracked_or_neither(files, tmp_path):
    with build(files[:1], last=ts.Tier("flash", path=tmp_path)) as store:
        heat_up(store, 0, hot := hot_ids(1000))
        ids = np.concatenate([hot, np.arange(0, ROWS, 997)])
        store.update("0", ids, rows_of(ids, 7))
        for _ in range(3):
            np.testing.assert_array_equal(store.gather("0", ids), rows_of(ids, 7))
            store.rebalance()


def test_readers_get_the_right_rows_while_the_index_is_laid_out_anew(files):
    name, is_done, errors = new_name(), threading.Event(), []

    def read():
        with ts.Store.attach(name) as worker:
            while not is_done.is_set():
                for table in range(3):
                    if not np.array_equal(worker.gather(str(table), ids), rows_of(ids, table)):
                        errors.append(table)

    with build(files, share=name) as store:
        ids, reader = hot_ids(3000), threading.Thread(target=read)
        reader.start()
        try:
            for rows in (250_000, 2_000, 20_000) * 2:
                heat_up(store, rows % 3, ids, epochs=1)
                store.resize("dram", rows * 4 * DIM)
        finally:
            is_done.set()
            reader.join()
        assert not errors and store.stats().lookups > 7 * len(ids)


_SERVE = """
    import re, sys, numpy as np, tierstore as ts

    def status(field):
        return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

    def serve(rows, dram, epochs):
        path = f"{sys.argv[1]}/{rows}.npy"
        table = np.lib.format.open_memmap(path, "w+", np.float32, (rows, 40))
        table[-1] = 7
        table.flush()
        del table
        tiers = [ts.Tier("dram", dram), ts.Tier("flash", in_place=True)]
        with ts.Store({"t": ts.Table(path, page_rows=1)}, tiers, interval_seconds=None) as store:
            for epoch in range(epochs):
                for call in range(20):
                    rng = np.random.default_rng([epoch, call])
                    store.lookup("t", rng.integers(rows, size=(100, 50)))
                assert (store.gather("t", [rows - 1] * 9) == 7).all()
                store.rebalance()
            reads = store.stats().tiers["flash"].reads
            assert (store.gather("t", [rows - 1]) == 7).all()
            assert store.stats().tiers["flash"].reads == reads

    serve(600_000, 1 << 16, 1)
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    serve(2**40 // 160, 32 << 20, 4)
    print(status("VmHWM") - before)
"""


@pytest.mark.slow
def test_a_terabyte_of_more_than_2_to_the_32_pages_takes_the_memory_of_its_dram_tier(tmp_path):
    try:
        peak_bytes = int(run_python(_SERVE, tmp_path))
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
    assert peak_bytes < (32 << 20) * (1 + 64 / 160) + (64 << 20)


def test_an_epoch_of_very_many_pages_shows_the_policy_the_most_read(files):
    with build(files[:1], policy := Scripted()) as store:
        heat_up(store, 0, np.r_[:200_000, :200_000:100], epochs=1)
        (epoch,) = policy.epochs
        assert (epoch.counts == 2).sum() == 2000 and 60_000 < len(epoch.pages) < 80_000
        flash = store.stats().tiers["flash"]
        assert (epoch.lookups, flash.lookups) == (202_000, 202_000 - 1.01 * DRAM_ROWS)
