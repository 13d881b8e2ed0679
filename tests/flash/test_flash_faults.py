"""Each fault of a file is an error that names it, and the store serves what it still can."""

import contextlib
import errno
import gc
import os
import re
import shutil
import signal
import threading
import time

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.flash.models import (
    ROWS,
    WEIGHTS,
    direct,
    files_limited_to,
    flash_of,
    on_flash,
    open_store,
    own_file_in,
    serves,
)
from tests.stores import start_python, unused_name
from tierstore.policies import Moves

FILES = {"save": "save", "buffered save": "save", "npy": "a.npy", "buffered npy": "a.npy"}
LAST = ROWS - 1


def spoil_last_row(folder, kind):
    start = 4096 if "save" in kind else 128
    with open(folder / FILES[kind], "r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", start + 400 * LAST)


@pytest.mark.parametrize("kind", list(FILES))
def test_a_truncated_file(engine, folder, kind):
    with open_store(folder, kind) as store:
        in_dram, placement = np.flatnonzero(store.placement("a") == 0), store.placement("a")
        os.truncate(folder / FILES[kind], 8192)
        for call in (lambda: store.gather("a", [LAST]), lambda: store.resize("dram", "100%")):
            with pytest.raises(ts.TierStoreError, match=f"{FILES[kind]} was truncated"):
                call()
        assert np.array_equal(store.placement("a"), placement) and serves(store, in_dram)


@pytest.mark.parametrize("kind", ["save", "buffered save"])
def test_an_overwritten_save_serves_all_but_the_blocks_that_changed(folder, kind):
    with open_store(folder, kind) as store:
        assert serves(store, np.arange(LAST))  # which reads the last row's block too
        spoil_last_row(folder, kind)
        with pytest.raises(ts.TierStoreError, match=r"save is corrupted.*table 'a'"):
            store.gather("a", [5000, LAST])
        assert serves(store, np.arange(LAST - 20)) and serves(store, np.arange(ROWS), "b")


def test_an_overwritten_npy_is_refused_until_a_reload(folder):
    with open_store(folder, "npy") as store:
        spoil_last_row(folder, "npy")
        with pytest.raises(ts.TierStoreError, match=r"a\.npy was overwritten"):
            store.gather("a", [LAST])
        assert serves(store, np.arange(ROWS), "b") and flash_of(store).io_errors == 1
        store.reload({"a": np.load(folder / "a.npy", mmap_mode="r")})
        assert store.gather("a", [LAST]).tobytes().startswith(b"spoilt")


def copy_with_times(path):
    np.save(other := path.with_name("other.npy"), -WEIGHTS["a"])
    shutil.copystat(path, other)
    shutil.copy2(other, path)


def change_one_row_and_hide_it(path):
    os.chmod(path, 0o600)
    spoil_last_row(path.parent, "npy")
    os.utime(path, (1, 1))
    os.chmod(path, 0o640)


@pytest.mark.parametrize("kind", ["npy", "buffered npy"])
@pytest.mark.parametrize(
    "change",
    [
        lambda path: np.save(path, -WEIGHTS["a"]),
        lambda path: np.save(path, WEIGHTS["a"][:10]),
        copy_with_times,
        change_one_row_and_hide_it,
    ],
)
def test_no_row_of_a_file_that_was_written_over_is_served(folder, kind, change):
    name = f"flash-{os.getpid()}"
    with open_store(folder, kind, share=name) as owner, ts.Store.attach(name) as early:
        time.sleep(0.02)  # file times may tick only every few milliseconds
        change(folder / "a.npy")
        with ts.Store.attach(name) as late:
            for store in (late, early, owner):
                with pytest.raises(ts.TierStoreError, match=r"a\.npy was (overwritten|truncated)"):
                    store.gather("a", [LAST])


@pytest.mark.parametrize("is_by_path", [False, True])
def test_a_write_through_an_earlier_mapping_is_noticed(folder, is_by_path):
    mapped = np.lib.format.open_memmap(folder / "a.npy", "w+", np.float32, (ROWS, 100))
    mapped[:] = WEIGHTS["a"]
    with ts.Store({"a": folder / "a.npy" if is_by_path else mapped}, direct(0)) as store:
        time.sleep(0.02)
        mapped[LAST] = 0
        with pytest.raises(ts.TierStoreError, match=r"a\.npy was overwritten"):
            store.gather("a", [LAST])


@pytest.mark.parametrize("kind", ["save", "npy"])
def test_chmod_ln_mv_and_a_new_file_under_the_name_are_harmless(folder, kind):
    path, other, name = folder / FILES[kind], folder / "other", f"flash-{os.getpid()}"
    changes = [
        lambda: path.chmod(0o400),
        lambda: path.chmod(0o400),
        lambda: (os.link(path, other), other.unlink()),
        lambda: (path.rename(other), other.rename(path)),
        lambda: (other.write_bytes(b"new"), other.replace(path)),
    ]
    with open_store(folder, kind, share=name) as owner:
        for number, change in enumerate(changes):
            time.sleep(0.02)
            change()
            with ts.Store.attach(name) as attached:
                assert serves(attached, [LAST - number]) and serves(owner, [9000 + number])


@pytest.mark.slow
def test_with_no_owner_to_watch_cp_p_is_refused_and_a_new_file_is_harmless(folder):
    name = f"flash-{os.getpid()}"
    with open_store(folder, "npy", share=name) as owner, ts.Store.attach(name) as attached:
        owner.close()
        time.sleep(0.02)
        copy_with_times(folder / "a.npy")
        (folder / "other.npy").replace(folder / "b.npy")
        for _ in range(2):  # a new file under its name does not undo the overwriting
            with pytest.raises(ts.TierStoreError, match=r"a\.npy was overwritten"):
                attached.gather("a", [LAST])
            np.save(folder / "new.npy", WEIGHTS["a"])
            (folder / "new.npy").replace(folder / "a.npy")
        assert serves(attached, np.arange(ROWS), "b")


@pytest.mark.slow
def test_a_chmod_while_the_owner_is_stopped_is_harmless_once_it_goes_on(folder):
    script = """
        import pathlib, sys, time
        from tests.flash.models import open_store

        store = open_store(pathlib.Path(sys.argv[1]), "npy", share=sys.argv[2])
        print(flush=True)
        time.sleep(300)
    """
    with unused_name() as name, start_python(script, folder, name) as owner:
        try:
            owner.stdout.readline()
            with ts.Store.attach(name) as attached:
                owner.send_signal(signal.SIGSTOP)
                os.waitpid(owner.pid, os.WUNTRACED)
                (folder / "a.npy").chmod(0o400)
                with pytest.raises(ts.TierStoreError, match=r"a\.npy"):
                    attached.gather("a", [LAST])
                owner.send_signal(signal.SIGCONT)
                for _ in range(3000):
                    with contextlib.suppress(ts.TierStoreError):
                        attached.gather("a", [LAST])
                        break
                    time.sleep(0.01)
                (folder / "a.npy").chmod(0o600)
                assert serves(attached, np.arange(ROWS))
        finally:
            owner.kill()


def test_a_block_that_decays_in_the_tiers_own_file_is_neither_served_nor_saved(folder):
    with open_store(folder, "own") as store:
        assert serves(store, np.arange(LAST))
        with open(own_file_in(folder), "r+b") as file:
            os.pwrite(file.fileno(), b"x", file.read().find(WEIGHTS["a"][LAST].tobytes()))
        for call in (lambda: store.gather("a", [LAST]), lambda: store.save(folder / "copy")):
            with pytest.raises(ts.TierStoreError, match=f"{folder} is corrupted.*table 'a'"):
                call()
        assert serves(store, np.arange(LAST)) and os.listdir(folder) == []


@pytest.mark.parametrize("kind", list(FILES))
def test_a_save_takes_no_bytes_that_changed_under_it(folder, kind):
    with open_store(folder, kind) as store:
        assert serves(store, np.arange(ROWS))
        spoil_last_row(folder, kind)
        with pytest.raises(ts.TierStoreError, match=FILES[kind]):
            store.save(folder / "laundered")
    assert not (folder / "laundered").exists()


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_block_damaged_before_opening_is_found_at_first_use(folder, is_direct):
    open_store(folder, "save").close()
    spoil_last_row(folder, "save")
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True, direct=is_direct)]
    with ts.Store.open(folder / "save", tiers) as store:
        for _ in range(2):
            store.prefetch([LAST], [0, 1], tables=["a"])
            with pytest.raises(ts.TierStoreError, match="save is corrupted"):
                store.lookup("a", [5000, LAST], [0])
            assert serves(store, np.arange(LAST - 20))
    with pytest.raises(ts.TierStoreError, match="save is corrupted"):
        ts.Store.open(folder / "save", [ts.Tier("dram", "100%"), tiers[1]])


@pytest.fixture
def warm(folder, monkeypatch):
    """A save with a copy of its hot pages, which is loaded in about 35 batches."""
    faults.copy_hot_pages_of_small_models(monkeypatch)
    faults.fill_in_small_batches(monkeypatch, 1 << 14)
    with open_store(folder, "save") as store:
        store.gather("a", np.arange(0, ROWS, 20))
        store.rebalance()
        store.save(folder / "warm")
    return folder / "warm"


@contextlib.contextmanager
def leaving_nothing_open():
    """Threads and files must go at once, since an idle server may never run the collector."""
    threads, files = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    gc.disable()
    try:
        yield
        assert set(threading.enumerate()) <= threads
        assert set(os.listdir("/proc/self/fd")) <= files
    finally:
        gc.enable()


def before_reads(monkeypatch, action):
    """Call `action` on the thread that reads ahead, with each batch's number. Returns those."""
    numbers = []

    def reading():
        numbers.append(len(numbers))
        action(numbers[-1])

    faults.before_each_first_read(monkeypatch, reading)
    return numbers


@pytest.mark.slow
@pytest.mark.parametrize(("share", "size"), [(0, 6), (0.5, 100_000), (1, 6)])
def test_damage_anywhere_in_the_hot_copy_fails_a_load_in_place(warm, share, size):
    with ts.Store.open(warm, direct(), interval_seconds=None) as store, open(warm, "r+b") as file:
        offset, copy_bytes = faults.hot_copy_of(warm)
        os.pwrite(file.fileno(), b"x" * size, offset + int(share * (copy_bytes - size)))
        for load in (
            lambda: ts.Store.open(warm, direct()),  # from the copy alone
            lambda: ts.Store.open(warm, direct("20%")),
            lambda: store.reload(warm),
        ):
            with leaving_nothing_open(), pytest.raises(ts.TierStoreError, match="warm is corrupt"):
                load()
        assert serves(store, np.arange(ROWS))
    with ts.Store.open(warm, [ts.Tier("dram")]) as store:
        assert serves(store, np.arange(ROWS))


@pytest.mark.slow
def test_ctrl_c_ends_a_load_and_its_reads(warm, monkeypatch):
    def interrupt(number):
        if number == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    numbers = before_reads(monkeypatch, interrupt)
    with leaving_nothing_open(), pytest.raises(KeyboardInterrupt):
        ts.Store.open(warm, direct())
    assert len(numbers) < 15


@pytest.mark.slow
def test_closing_ends_a_reload_and_its_reads(warm, monkeypatch):
    def close(number):
        if number == 5:
            closer.start()
            while not is_closing():
                time.sleep(0.001)

    with leaving_nothing_open():
        store = ts.Store.open(warm, direct())
        closer, is_closing = threading.Thread(target=store.close), faults.watch_closing(store)
        numbers = before_reads(monkeypatch, close)
        with pytest.raises(ts.TierStoreError, match="closed"):
            store.reload(warm)
        closer.join()
    assert len(numbers) < 15


def test_an_epoch_that_meets_a_bad_block_does_not_hold_up_the_next(folder):
    class Promoting:
        def start(self, layout):
            return np.ones(layout.page_count, np.uint8)

        def step(self, epoch):
            return Moves(np.array([5000 if epoch.index else LAST]), np.zeros(1, np.uint8))

    with open_store(folder, "save", policy=Promoting()) as store:
        spoil_last_row(folder, "save")
        with pytest.raises(ts.TierStoreError, match="save is corrupted"):
            store.rebalance()
        store.rebalance()
        assert np.flatnonzero(store.placement("a") == 0).tolist() == [5000]


@pytest.mark.parametrize(("change", "policy"), [("resize", "frequency"), ("epoch", "cxl-aware")])
def test_moves_that_meet_a_fault_part_way_hold_up_nothing(folder, monkeypatch, change, policy):
    faults.promote_in_small_batches(monkeypatch)
    open_store(folder, "save").close()
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", "5%", emulated=True), direct()[1]]
    with ts.Store.open(folder / "save", tiers, policy, interval_seconds=None) as store:
        store.gather("a", np.tile(np.arange(ROWS - 900, ROWS), 8 * (change == "epoch")))
        faults.recent_reads(store)[:] = 1  # so that promotions go to the file
        spoil_last_row(folder, "save")
        with pytest.raises(ts.TierStoreError, match="save is corrupted"):
            store.rebalance() if change == "epoch" else store.resize("dram", "95%")
        for index, tier in enumerate(store.stats().tiers.values()):
            row_bytes = (
                w[0].nbytes * (store.placement(n) == index).sum() for n, w in WEIGHTS.items()
            )
            assert tier.resident_bytes == sum(row_bytes) <= tier.capacity_bytes
        assert serves(store, np.tile(hot := np.arange(6000, 6100), 50))
        store.rebalance()
        assert (store.placement("a")[hot] < 2).all() and serves(store, np.arange(LAST - 20))
        open_store(folder, "save").close()
        store.reload(folder / "save")
        assert serves(store, np.arange(ROWS))


def test_a_disk_error(engine, folder):
    with open_store(folder, "own") as store:
        message = f"cannot read table 'a'.*{re.escape(str(folder))}: Input"
        with faults.failing_reads(store), pytest.raises(ts.TierStoreError, match=message) as caught:
            store.gather("a", on_flash(store)[:900:3])
        assert caught.value.errno == errno.EIO and serves(store, np.arange(ROWS))


def test_a_full_disk_changes_nothing(folder):
    with open_store(folder, "own") as store, files_limited_to(1 << 20):
        for change in (
            lambda: open_store(folder, "own"),
            lambda: store.reload({"a": -WEIGHTS["a"]}),
            lambda: store.update("a", np.arange(ROWS), -WEIGHTS["a"]),
        ):
            with pytest.raises(ts.TierStoreError, match=re.escape(f"{folder}: File too large")):
                change()
        assert serves(store, np.arange(ROWS)) and os.listdir(folder) == []


def test_a_folder_that_cannot_be_used_is_refused_by_name(folder):
    with pytest.raises(ts.TierStoreError, match=r"direct I/O.*/dev/shm.*tmpfs"):
        ts.Store(WEIGHTS, [ts.Tier("flash", path="/dev/shm")])
    with pytest.raises(FileNotFoundError, match="absent"):
        ts.Store(WEIGHTS, [ts.Tier("flash", path=folder / "absent")])


def test_a_forked_child_reads_a_table_until_its_parent_updates_it(folder):
    with open_store(folder, "own") as store:
        (to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            try:
                os.write(from_child, bytes([serves(store, np.arange(LAST))]))
                os.read(to_child, 1)
                with pytest.raises(ts.TierStoreError, match=r"table 'a'.*share=NAME"):
                    store.gather("a", [LAST])
                os._exit(not serves(store, np.arange(ROWS), "b"))
            finally:
                os._exit(1)
        os.close(from_child)
        was_served = os.read(to_parent, 1)
        store.update("a", [LAST], np.ones((1, 100)))
        os.write(from_parent, b".")
        assert (was_served, os.waitpid(child, 0)[1]) == (b"\1", 0)
        for descriptor in (to_child, from_parent, to_parent):
            os.close(descriptor)


@pytest.mark.parametrize("kind", ["save", "buffered save"])
def test_a_reload_refuses_damage_in_rows_that_would_stay_in_the_file(folder, kind):
    (later := folder / "later").mkdir()
    with open_store(folder, kind) as store:
        (later / "save").write_bytes((folder / "save").read_bytes())
        spoil_last_row(later, kind)
        with pytest.raises(ts.TierStoreError, match="corrupted"):
            store.reload(later / "save")
        assert serves(store, np.arange(ROWS))
