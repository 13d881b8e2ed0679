"""Each fault of a file is an error that names it, and the store serves what it still can."""

import contextlib
import errno
import gc
import mmap
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tierstore as ts
from tests.flash.models import ROWS, WEIGHTS, direct, flash_of, on_flash, open_store
from tests.support import ROOT
from tierstore._flash.reader import FileReader
from tierstore._memory import promotions
from tierstore._store.owner import filling, snapshots
from tierstore._store.saving import reader as save_reader
from tierstore._store.saving.header import HOT_COPY, read_header
from tierstore.policies import Moves

FILES = {"save": "save", "mapped save": "save", "npy": "a.npy", "mapped npy": "a.npy"}
LAST = ROWS - 1


def spoil_last_row(folder, kind):
    start = 4096 if "save" in kind else 128
    with open(folder / FILES[kind], "r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", start + 400 * LAST)


def serves(store, ids, name="a"):
    return np.array_equal(store.gather(name, ids), WEIGHTS[name][ids])


@contextlib.contextmanager
def files_limited_to(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", ["save", "mapped save", "npy"])
def test_a_truncated_file(engine, folder, kind):
    with open_store(folder, kind) as store:
        in_dram, placement = np.flatnonzero(store.placement("a") == 0), store.placement("a")
        store.gather("a", [LAST] * 50)
        os.truncate(folder / FILES[kind], 8192)
        for call in (lambda: store.gather("a", [LAST]), store.rebalance):
            with pytest.raises(ts.TierStoreError, match=f"{FILES[kind]} was truncated"):
                call()
        assert np.array_equal(store.placement("a"), placement) and serves(store, in_dram)


@pytest.mark.parametrize("kind", ["save", "mapped save"])
def test_an_overwritten_save_serves_all_but_the_blocks_that_changed(folder, kind):
    with open_store(folder, kind) as store:
        assert serves(store, np.arange(ROWS))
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


@pytest.mark.parametrize("kind", list(FILES))
def test_save_vouches_for_no_bytes_that_changed_under_it(folder, kind):
    with open_store(folder, kind) as store:
        assert serves(store, np.arange(ROWS))
        spoil_last_row(folder, kind)
        with pytest.raises(ts.TierStoreError, match=FILES[kind]):
            store.save(folder / "laundered")
    assert not (folder / "laundered").exists()


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_block_damaged_before_opening_is_found_at_first_use(folder, monkeypatch, is_direct):
    monkeypatch.setattr(save_reader, "_CHECKED_AT_ONCE_BYTES", 0)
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
    monkeypatch.setattr(snapshots, "_LEAST_COPIED_MODEL_BYTES", 0)
    monkeypatch.setattr(filling, "_BATCH_BYTES", 1 << 14)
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
    """Call `action` on the thread that reads ahead, with each fetch's number. Returns those."""
    fetch, numbers = FileReader.fetch, []

    def fetching(*arguments):
        numbers.append(len(numbers))
        action(numbers[-1])
        fetch(*arguments)

    monkeypatch.setattr(FileReader, "fetch", fetching)
    return numbers


@pytest.mark.slow
@pytest.mark.parametrize(("share", "size"), [(0, 6), (0.5, 100_000), (1, 6)])
def test_damage_anywhere_in_the_hot_copy_fails_a_load_in_place(warm, share, size):
    with ts.Store.open(warm, direct(), interval_seconds=None) as store, open(warm, "r+b") as file:
        copy = read_header(file.read, warm)[1].section(HOT_COPY)
        os.pwrite(file.fileno(), b"x" * size, copy.offset + int(share * (copy.data_bytes - size)))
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
            while not setting.is_closing:
                time.sleep(0.001)

    with leaving_nothing_open():
        store = ts.Store.open(warm, direct())
        closer, setting = threading.Thread(target=store.close), store._owner_for("")._setting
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
    monkeypatch.setattr(promotions, "_BATCH_PAGES", 100)
    open_store(folder, "save").close()
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", "5%", emulated=True), direct()[1]]
    with ts.Store.open(folder / "save", tiers, policy, interval_seconds=None) as store:
        store.gather("a", np.tile(np.arange(ROWS - 900, ROWS), 8 * (change == "epoch")))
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
    with open_store(folder, "own") as store, open("/proc/self/mem", "rb") as failing:
        descriptor = store._reader.lookups.segment.homes.reader.descriptor(0)
        good = os.dup(descriptor)
        os.dup2(failing.fileno(), descriptor)  # its first pages give a real EIO
        with pytest.raises(ts.TierStoreError, match=re.escape(f"{folder}: Input")) as caught:
            store.gather("a", on_flash(store)[:500])
        os.dup2(good, descriptor)
        os.close(good)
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


def test_what_cannot_be_read_directly_is_refused_by_name(folder):
    np.save(folder / "a.npy", WEIGHTS["a"])
    changed = np.load(folder / "a.npy", mmap_mode="c")
    changed[7] = 0
    for weights in (WEIGHTS["a"], changed):
        with pytest.raises(ValueError, match="table 'a' must be an unchanged mapping of a file"):
            ts.Store({"a": weights}, direct())
    with pytest.raises(ts.TierStoreError, match=r"direct I/O.*/dev/shm.*tmpfs"):
        ts.Store(WEIGHTS, [ts.Tier("flash", path="/dev/shm")])
    with pytest.raises(FileNotFoundError, match="absent"):
        ts.Store(WEIGHTS, [ts.Tier("flash", path=folder / "absent")])


def test_a_forked_child_reads_flash_until_its_parent_writes_there(folder):
    with open_store(folder, "own") as store:
        (to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            try:
                os.write(from_child, bytes([serves(store, np.arange(ROWS))]))
                os.read(to_child, 1)
                with pytest.raises(ts.TierStoreError, match="overwritten"):
                    store.gather("a", [LAST])
                os._exit(0)
            finally:
                os._exit(1)
        os.close(from_child)
        was_served = os.read(to_parent, 1)
        store.update("a", [LAST], np.ones((1, 100)))
        os.write(from_parent, b".")
        assert (was_served, os.waitpid(child, 0)[1]) == (b"\1", 0)
        for descriptor in (to_child, from_parent, to_parent):
            os.close(descriptor)


def advice_flags(path):
    """Return the advice on each of this process's mappings of a file."""
    with open("/proc/self/smaps") as file:
        found = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)+?VmFlags:(.*)", file.read())
    return ["".join({"rr", "sr"} & set(line.split())) for line in found]


def test_an_attached_store_advises_its_own_mapping(folder):
    name = f"flash-{os.getpid()}"
    with open_store(folder, "mapped npy", share=name), ts.Store.attach(name):
        assert advice_flags(folder / "a.npy") == ["rr", "rr"]


@pytest.mark.parametrize(("advice", "flag"), [(mmap.MADV_NORMAL, ""), (mmap.MADV_SEQUENTIAL, "sr")])
def test_closing_the_last_store_gives_a_mapping_its_advice_back(folder, advice, flag):
    np.save(folder / "a.npy", WEIGHTS["a"])
    tables, tiers = {"a": np.load(folder / "a.npy", mmap_mode="r")}, [ts.Tier("f", in_place=True)]
    tables["a"].base.madvise(advice)
    first = ts.Store(tables, tiers)
    with ts.Store(tables, tiers):
        first.close()
        assert advice_flags(folder / "a.npy") == ["rr"]
    assert advice_flags(folder / "a.npy") == [flag]


FORBIDDING = """
import ctypes, struct, sys
from tierstore._flash import calls
from tierstore._flash.queues import engine_in_use

def forbid(number):  # as Docker's default profile does, with EPERM
    steps = (0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_long
    assert prctl(38, *map(word, (1, 0, 0, 0))) == 0
    assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

for number in (calls.IO_URING_SETUP, calls.IO_SETUP):
    forbid(number)
    print(engine_in_use())
"""


@pytest.mark.slow
def test_where_an_engine_is_forbidden_the_next_is_used():
    found = subprocess.run([sys.executable, "-c", FORBIDDING], capture_output=True, cwd=ROOT)
    assert found.stdout.split() == [b"aio", b"pread"], found.stderr


@pytest.mark.parametrize("kind", ["save", "mapped save"])
def test_a_reload_refuses_damage_in_rows_that_would_stay_in_the_file(folder, kind, monkeypatch):
    monkeypatch.setattr(save_reader, "_CHECKED_AT_ONCE_BYTES", 0)
    (later := folder / "later").mkdir()
    with open_store(folder, kind) as store:
        (later / "save").write_bytes((folder / "save").read_bytes())
        spoil_last_row(later, kind)
        with pytest.raises(ts.TierStoreError, match="corrupted"):
            store.reload(later / "save")
        assert serves(store, np.arange(ROWS))
