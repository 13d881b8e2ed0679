"""Stores whose last tier is a file: the same bits as in memory, with few reads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.flash.models import ROWS, WEIGHTS, direct, flash_of, on_flash, open_store, resident_pages
from tests.processes import run_python
from tests.support import ROOT, need


def batch(seed, count=3000):
    rng = np.random.default_rng(seed)
    offsets = np.sort(np.append(rng.integers(0, count, 2 * 40 - 1), [0, count]))
    return rng.integers(0, ROWS, count), offsets


@pytest.fixture(scope="module")
def in_memory():
    with ts.Store(WEIGHTS, [ts.Tier("dram")]) as store:
        yield store


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["save", "npy", "own", "own buffered", "buffered save"])
def test_results_have_the_bits_of_a_store_in_memory(folder, in_memory, kind):
    with open_store(folder, kind, threads=2, threading="batch") as store:
        for seed in range(3):
            assert np.array_equal(
                store.lookup_batch(*batch(seed)), in_memory.lookup_batch(*batch(seed))
            )
            store.rebalance()
        assert store.stats().pages_moved > 0
        store.save(folder / "again")
    with ts.Store.open(folder / "again", [ts.Tier("dram")]) as again:
        assert np.array_equal(again.gather("b", np.arange(ROWS)), WEIGHTS["b"])


def test_each_engine_serves_and_is_named_in_the_stats(engine, folder):
    with open_store(folder, "npy") as store:
        ids, before = on_flash(store)[::100], flash_of(store)
        assert np.array_equal(store.gather("a", np.tile(ids, 3)), WEIGHTS["a"][np.tile(ids, 3)])
        store.rebalance()
        flash = flash_of(store)
        assert (flash.io_engine, flash.direct, flash.io_errors) == (engine, True, 0)
        assert flash.reads - before.reads == len(ids)
        assert len(ids) * 400 <= flash.bytes_read - before.bytes_read <= len(ids) * 8192
        assert flash.wait_ns > before.wait_ns and flash.latency_ns > 0
        assert store.stats().tiers["dram"].reads is None


def test_a_bag_larger_than_the_staging_buffer_is_summed_in_order(folder, in_memory):
    ids = np.random.default_rng(0).integers(0, ROWS, 100_000)
    with open_store(folder, "npy") as store:
        assert np.array_equal(store.lookup("a", ids, [0, 5]), in_memory.lookup("a", ids, [0, 5]))


def test_a_float_table_is_quantised_onto_flash_under_two_tiers_of_memory(folder):
    tables = {"a": ts.Table(WEIGHTS["a"], dtype="int8"), "empty": np.zeros((0, 100), np.float32)}
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", "9%", emulated=True), ts.Tier("f", path=folder)]
    every = np.arange(ROWS)
    with ts.Store(tables, [ts.Tier("dram")]) as plain, ts.Store(tables, tiers) as store:
        assert set(store.placement("a")) == {0, 1, 2} and os.listdir(folder) == []
        for _ in range(3):
            store.gather("a", np.random.default_rng(0).integers(ROWS // 2, ROWS, 5000))
            store.rebalance()
        assert np.array_equal(store.gather("a", every), plain.gather("a", every))


def test_a_page_that_was_just_read_is_promoted_without_a_second_read(folder):
    with open_store(folder, "save") as store:
        ids = on_flash(store)[::50]
        store.gather("a", np.tile(ids, 4))
        reads = flash_of(store).reads
        store.rebalance()
        assert (store.placement("a")[ids] == 0).all() and flash_of(store).reads == reads
        assert np.array_equal(store.gather("a", ids), WEIGHTS["a"][ids])


def test_the_policy_sees_every_miss_however_thin_the_sample(folder):
    with open_store(folder, "own") as store:
        missed, hit = on_flash(store)[::7], np.flatnonzero(store.placement("a") == 0)[0]
        store.prefetch(missed + 1, [0, len(missed)], tables=["a"])
        faults.finish_prefetches(store)
        store.lookup("a", np.full(1_000_000, hit), [0])
        store.gather("a", np.append(missed, missed[0]))
        counts = faults.counts_of_an_epoch(store)
    assert counts.pages.tolist() == [hit, *missed] and counts.sample_rate == 1
    assert counts.counts[1:].tolist() == [2] + [1] * (len(missed) - 1)
    assert counts.counts[0] == pytest.approx(1_000_000, rel=0.1)


def test_a_direct_save_is_opened_by_reading_little_and_leaves_nothing_cached(folder):
    open_store(folder, "save").close()
    with open(folder / "save", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ts.Store.open(folder / "save", direct("1%")) as store:
        assert flash_of(store).bytes_read < 0.02 * os.path.getsize(folder / "save")
        store.lookup_batch(*batch(0))
        store.rebalance()
        store.save(folder / "again")
        assert resident_pages(folder / "save") == resident_pages(folder / "again") == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_restart_reads_the_hot_rows_in_large_requests(folder, monkeypatch, is_direct):
    faults.copy_hot_pages_of_small_models(monkeypatch)
    hot = np.arange(ROWS - 1, 0, -40)
    with open_store(folder, "save") as store:
        for name in WEIGHTS:
            store.gather(name, np.tile(hot, 3))
        store.rebalance()
        store.save(folder / "warm")
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True, direct=is_direct)]
    with ts.Store.open(folder / "warm", tiers, interval_seconds=None) as store:
        assert flash_of(store).reads < len(hot) / 10
        for name, weights in WEIGHTS.items():
            assert (store.placement(name)[hot] == 0).all()
            assert np.array_equal(store.gather(name, np.arange(ROWS)), weights)


@pytest.mark.slow
@pytest.mark.parametrize("dram", ["2%", "10%", "30%"])
def test_a_restart_fills_any_tiers_in_many_batches(folder, monkeypatch, dram):
    faults.copy_hot_pages_of_small_models(monkeypatch)
    faults.fill_in_small_batches(monkeypatch, 1 << 15)
    with open_store(folder, "save") as store:
        store.lookup_batch(*batch(0))
        store.save(folder / "warm")
    tiers = [ts.Tier("dram", dram), ts.Tier("cxl", "3%", emulated=True), direct()[1]]
    threads = threading.active_count()
    with ts.Store.open(folder / "warm", tiers, interval_seconds=None) as store:
        reads = flash_of(store).reads
        for name, weights in WEIGHTS.items():
            ids = np.flatnonzero(store.placement(name) < 2) * store.tables[name].page_rows
            assert np.array_equal(store.gather(name, ids), weights[ids])
        assert flash_of(store).reads == reads
        for tier in list(store.stats().tiers.values())[:2]:
            assert tier.resident_bytes > tier.capacity_bytes - 400
    assert threading.active_count() == threads


def test_a_prefetched_batch_needs_no_read_and_is_not_counted(folder, in_memory):
    with open_store(folder, "save") as store:
        ids, offsets = batch(0)
        store.prefetch(ids, offsets)
        ids[:] = 0  # the caller's array is its own again at once
        faults.finish_prefetches(store)
        before = store.stats()
        assert np.array_equal(store.lookup_batch(*batch(0)), in_memory.lookup_batch(*batch(0)))
        assert before.lookups == 0 and flash_of(store).reads == before.tiers["flash"].reads


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own", "buffered save", "memory"])
def test_hints_that_are_wrong_or_too_many_cost_only_time(folder, in_memory, kind, caplog):
    threads = threading.active_count()
    with open_store(folder, kind) as store:
        store.prefetch([-1, ROWS, 1 << 62], [0, 1, 3])
        store.prefetch([1, 2, 3], [0, 9, 2])
        for seed in range(30):
            store.prefetch(*batch(seed, 100_000))
        assert np.array_equal(store.lookup_batch(*batch(1)), in_memory.lookup_batch(*batch(1)))
        assert faults.waiting_hint_bytes(store) <= 16 << 20
        with pytest.raises(KeyError, match="no table 'c'"):
            store.prefetch([0], [0, 1], tables=["c"])
    assert threading.active_count() == threads and not caplog.records
    with pytest.raises(ts.TierStoreError, match="closed"):
        store.prefetch([0], [0, 1, 1])


@pytest.mark.slow
def test_updates_reach_rows_in_every_tier_and_outlast_moves_saves_and_reloads(folder):
    every, wanted = np.arange(ROWS), WEIGHTS["a"].copy()
    with open_store(folder, "own") as store:
        store.gather("a", every)
        wanted[::3] *= 2
        store.update("a", np.append(0, every[::3]), np.vstack([wanted[1], wanted[::3]]))
        assert np.array_equal(store.gather("a", every), wanted)
        store.save(folder / "updated")
        store.resize("dram", 0)
        assert np.array_equal(store.gather("a", every), wanted)
        store.resize("dram", "30%")
        store.reload(WEIGHTS, atomic=False)
        assert np.array_equal(store.gather("a", every), WEIGHTS["a"])
        reads = flash_of(store).reads
        store.reload(folder / "updated")
        assert np.array_equal(store.gather("a", every), wanted) and flash_of(store).reads > reads


@pytest.mark.slow
def test_threads_see_whole_rows_that_never_go_back_while_updates_and_epochs_run(folder):
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", path=folder)]
    done, stop = [0], threading.Event()

    def read(seed):
        rng = np.random.default_rng(seed)
        while not stop.is_set():
            least, ids = done[0], rng.integers(0, 600, 50)
            store.prefetch(ids + 1, [0, 50])
            rows = store.gather("t", ids)
            assert (rows == rows[:, :1]).all() and (rows >= least).all()

    with ts.Store({"t": np.zeros((601, 300), np.float32)}, tiers, interval_seconds=0.005) as store:
        with ThreadPoolExecutor(3) as pool:
            readers = [pool.submit(read, seed) for seed in range(3)]
            try:
                for version in range(1, 9):
                    store.update("t", np.arange(601), np.full((601, 300), version))
                    done[0] = version
            finally:
                stop.set()
        assert [reader.result() for reader in readers] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["save", "own", "buffered save"])
def test_an_attached_store_reads_the_file_and_teaches_the_owner(folder, kind):
    name = f"flash-{os.getpid()}"
    with open_store(folder, kind, share=name) as owner, ts.Store.attach(name) as attached:
        ids = on_flash(owner)[::50]
        assert np.array_equal(attached.gather("a", np.tile(ids, 4))[: len(ids)], WEIGHTS["a"][ids])
        reads = flash_of(owner).reads
        owner.rebalance()
        assert (attached.placement("a")[ids] == 0).all() and flash_of(attached).reads == reads
        if kind == "own":
            row = on_flash(owner)[-1]
            attached.gather("a", [row])
            owner.update("a", [row], np.ones((1, 100)))
            assert (attached.gather("a", [row]) == 1).all()
        owner.save(folder / "save")
        owner.reload(folder / "save")
        assert np.array_equal(attached.gather("b", np.arange(ROWS)), WEIGHTS["b"])


_ATTACHED = """
    import sys
    import numpy as np
    from numba.core import event
    import tierstore as ts
    from tests.flash.models import WEIGHTS

    ids = np.load(sys.argv[2])
    with ts.Store.attach(sys.argv[1]) as store:
        with event.install_recorder("numba:compiler_lock") as serving:
            store.prefetch(ids, [0, len(ids)], tables=["a"])
            rows = store.gather("a", np.tile(ids, 4))[: len(ids)]
    print(np.array_equal(rows, WEIGHTS["a"][ids]), len(serving.buffer))
"""


@pytest.mark.slow
def test_another_process_reads_the_owners_nameless_file_and_spares_it_the_reads(folder):
    name = f"flash-{os.getpid()}"
    with open_store(folder, "own", share=name) as owner:
        np.save(folder / "ids.npy", ids := on_flash(owner)[::50])
        assert run_python(_ATTACHED, name, folder / "ids.npy") == "True 0"
        assert (reads := flash_of(owner).reads) >= len(ids)
        owner.rebalance()
        assert (owner.placement("a")[ids] == 0).all() and flash_of(owner).reads == reads


_CHANGED = """
    import sys
    import numpy as np
    import tierstore as ts
    from pytest import MonkeyPatch
    from tests import faults

    faults.copy_hot_pages_of_small_models(MonkeyPatch())
    folder, rows, ids = sys.argv[1], np.ones((999, 16), np.float32), np.arange(999)
    place = {"path": folder} if sys.argv[2] == "flash" else {"emulated": True}
    tiers = [ts.Tier("dram", "10%"), ts.Tier("slow", **place)]
    with ts.Store({"a": ts.Table(rows, keys=ids)}, tiers, interval_seconds=None) as store:
        store.rebalance()
        faults.report_compiling(print)
        store.gather("a", ids)
        store.delete("a", ids[:500])
        store.upsert("a", [-1], rows[:1])
        store.rebalance()
        store.save(f"{folder}/save")
        store.resize("dram", "30%")
        store.reload(f"{folder}/save")
"""


@pytest.mark.slow
@pytest.mark.parametrize("slow_tier", ["flash", "memory"])
def test_no_first_change_to_a_store_compiles(folder, slow_tier):
    assert run_python(_CHANGED, folder, slow_tier) == ""


_IN_PLACE = """
    import sys
    import numpy as np
    import tierstore as ts
    from tests import faults

    np.save(path := f"{sys.argv[1]}/rows.npy", np.ones((999, 16), np.float32))
    faults.report_compiling(lambda function: print(function.__name__))
    ts.Store({"a": path}, [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True)]).close()
"""


@pytest.mark.slow
def test_a_tier_compiles_only_the_steps_that_it_can_come_to_need(folder):
    compiled = set(run_python(_IN_PLACE, folder).split())
    assert compiled >= {"fetch", "check_stamps"}
    assert not compiled & {"modify", "turn_patches", "check_versions", "fetch_scaled"}


_RELOADED = """
    import sys
    import numpy as np
    import tierstore as ts
    from tests import faults

    folder, dtype, rows = sys.argv[1], sys.argv[2], np.ones((999, 16), np.float32)
    with ts.Store({"a": ts.Table(rows, dtype=dtype)}, interval_seconds=None) as store:
        store.save(f"{folder}/save")
    np.save(table := f"{folder}/rows.npy", rows.astype(np.uint8) if dtype == "fp8" else rows)
    if dtype == "fp8":
        table = faults.table_of_parts([np.load(table, mmap_mode="r")], np.ones(1, np.float32))
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True)]
    with ts.Store.open(f"{folder}/save", tiers, interval_seconds=None) as store:
        store.rebalance()
        faults.report_compiling(print)
        store.reload({"a": table})
        store.gather("a", np.arange(999))
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp8"])
def test_a_reload_from_a_save_to_another_kind_of_file_compiles_nothing(folder, dtype):
    assert run_python(_RELOADED, folder, dtype) == ""


@pytest.mark.slow
def test_a_safetensors_file_is_read_past_the_page_cache(folder):
    torch, path = need("torch"), folder / "model.safetensors"
    from tierstore.torch import tier

    # The header leaves the rows at an offset that is no multiple of any block.
    need("safetensors.numpy").save_file({f"{n}.weight": w for n, w in WEIGHTS.items()}, path)
    with torch.device("meta"):
        model = torch.nn.ModuleDict({n: torch.nn.Embedding(*w.shape) for n, w in WEIGHTS.items()})
    with tier(model.eval(), checkpoint=path, tiers=direct(), interval_seconds=None) as tiered:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cached, reads = resident_pages(path), flash_of(tiered).reads
        for name, weights in WEIGHTS.items():
            assert np.array_equal(model[name](torch.arange(ROWS)).numpy(), weights)
        assert flash_of(tiered).reads > reads
        assert resident_pages(path) == cached < os.path.getsize(path) / 4096 / 2


def test_the_metrics_give_the_disks_counters_for_the_flash_tier_alone(folder):
    registry = need("prometheus_client").CollectorRegistry()
    with open_store(folder, "own") as store:
        registry.register(ts.PrometheusCollector(store))
        ids = on_flash(store)[::100]
        store.gather("a", ids)
        store.gather("a", ids)
        flash = flash_of(store)
        store.update("a", ids[:1] + 1, np.ones((1, 100)))

        def value(name, tier="flash"):
            labels = {"tier": tier, "emulated": "false"}
            return registry.get_sample_value(f"tierstore_disk_{name}_total", labels)

        assert flash.reads == value("reads_avoided") == len(ids) < value("reads")
        flash = flash_of(store)
        assert value("read_bytes") == flash.bytes_read >= 400 * len(ids)
        assert value("written_bytes") == flash.bytes_written >= 400
        assert value("wait_seconds") == pytest.approx(flash.wait_ns / 1e9) and flash.wait_ns
        assert value("errors") == 0 and value("reads", "dram") is None


def test_the_policys_memory_counts_as_metadata(folder):
    def metadata_bytes(policy):
        with open_store(folder, "npy", policy=policy) as store:
            return store.stats().metadata_bytes

    assert metadata_bytes("learned") - metadata_bytes("static") == 4 * 2 * ROWS


def test_closing_lets_go_of_the_tiers_own_file(folder):
    def files():
        links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        return sorted(os.readlink(link) for link in links if os.path.exists(link))

    before = files()
    with open_store(folder, "own") as store:
        store.reload(WEIGHTS)
        assert len({name for name in files() if str(folder) in name}) == 1
    assert files() == before


@pytest.mark.parametrize("version", ["1", "2-hot"])
def test_a_committed_save_of_each_version_opens_on_flash(version):
    path = ROOT / "tests" / "store" / "saving" / "files" / f"version-{version}.tierstore"
    with (
        ts.Store.open(path, [ts.Tier("dram")]) as plain,
        ts.Store.open(path, direct("50%")) as store,
    ):
        assert all(tier.resident_bytes for tier in store.stats().tiers.values())
        assert np.array_equal(store.gather("fp32", range(6)), plain.gather("fp32", range(6)))
