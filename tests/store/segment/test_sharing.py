"""One store for many processes. Two attachments in one process act as two processes do."""

import contextlib
import copy
import ctypes
import os
import pickle
import re
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.processes import run_python, start_python, wait_until
from tests.stores import files_of, make_store, new_name
from tests.support import missing

ROWS = np.random.default_rng(0).random((4000, 16), np.float32)
ALL, HOT = np.arange(4000), np.arange(3000, 3400)


@pytest.fixture
def name():
    yield (chosen := new_name())
    assert files_of(chosen) == []


@pytest.fixture
def pair(name):
    with (
        make_store({"t": ROWS}, policy="frequency", share=name) as owner,
        ts.Store.attach(name) as reader,
    ):
        yield owner, reader


def segment_of(name):
    """Return the file in shared memory that holds a store."""
    (path,) = (path for path in files_of(name) if path.name.endswith(name))
    return path


def contents_of(descriptor):
    """Return the bytes of a sparse file, without its holes."""
    parts, end = [], 0
    with contextlib.suppress(OSError):  # there is no more data
        while True:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            parts.append(os.pread(descriptor, end - start, start))
    return b"".join(parts)


def test_an_attached_store_steers_the_policy_and_sees_every_change(pair):
    owner, reader = pair
    assert reader.tables == owner.tables
    assert reader.placement("t")[HOT].all()
    np.testing.assert_array_equal(reader.gather("t", HOT.repeat(5)), ROWS[HOT.repeat(5)])
    owner.rebalance()
    assert not reader.placement("t")[HOT].any()
    owner.update("t", [7], np.ones((1, 16)))
    assert reader.lookup("t", [[7, 7]]).tolist() == [[2] * 16]
    ours, theirs = owner.stats(), reader.stats()
    assert (theirs.lookups, theirs.epochs, theirs.processes) == (2002, 1, 2)
    assert (theirs.tables, theirs.owner_pid) == (ours.tables, os.getpid())


def test_a_change_asked_of_an_attached_store_names_the_owner(pair, tmp_path):
    _, reader = pair
    for change in (
        reader.rebalance,
        lambda: reader.update("t", [0], ROWS[:1]),
        lambda: reader.reload({"t": ROWS}),
        lambda: reader.resize("dram", "5%"),
        lambda: reader.save(tmp_path / "save"),
    ):
        with pytest.raises(ts.TierStoreError, match=f"owner .* process {os.getpid()}"):
            change()


def test_readers_map_rows_and_page_tables_read_only(pair):
    owner, reader = pair

    def permissions(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]

    for store, expected in ((owner, "rw-s"), (reader, "r--s")):
        assert permissions(faults.row_address(store, "t", 0)) == expected
        assert permissions(faults.page_table_address(store)) == expected


def test_attach_takes_only_the_options_of_reading(pair, name):
    with ts.Store.attach(name, threads=1, out_of_range="skip") as reader:
        assert not reader.gather("t", [-1]).any()
        with pickle.loads(pickle.dumps(reader)) as unpickled:
            assert not unpickled.gather("t", [-1]).any()
    for option in ("sample_rate", "seed"):
        with pytest.raises(TypeError, match=f"{option} is the owner's"):
            ts.Store.attach(name, **{option: 1})


def test_a_shared_store_pickles_as_its_name_and_a_private_one_says_how(pair):
    assert len(pickle.dumps(pair[0])) < 300
    with make_store({"t": ROWS}) as private, pytest.raises(TypeError, match="share="):
        copy.deepcopy(private)


def test_a_name_has_one_owner_until_that_closes(pair, name):
    with pytest.raises(ts.TierStoreError, match=f"already has an owner, process {os.getpid()}"):
        make_store({"t": ROWS}, share=name)
    owner, reader = pair
    owner.close()
    assert files_of(name) == []
    np.testing.assert_array_equal(reader.gather("t", ALL), ROWS)
    assert reader.stats().owner_pid is None
    with make_store({"t": -ROWS[:9]}, share=name):
        np.testing.assert_array_equal(reader.gather("t", ALL[:9]), -ROWS[:9])
        assert reader.stats().owner_pid == os.getpid()


def test_a_slot_serves_one_attachment_after_another(pair, name):
    for _ in range(3):
        with ts.Store.attach(name) as reader:
            reader.gather("t", HOT)
    assert (pair[0].stats().lookups, pair[0].stats().processes) == (3 * len(HOT), 2)


def test_attach_waits_for_an_owner_as_long_as_it_is_told(name):
    with pytest.raises(ts.TierStoreError, match=f"no store is shared under the name '{name}'"):
        ts.Store.attach(name, timeout_seconds=0.05)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ts.Store.attach, name, timeout_seconds=200)
        with make_store({"t": ROWS}, share=name), waiting.result() as reader:
            assert list(reader.tables) == ["t"]


@pytest.mark.parametrize("bad", ["", "../x", "a/b", ".hidden", "a@lock", "x" * 200, "a\n", 3])
def test_a_name_is_never_a_path(bad):
    for use in (lambda: make_store({"t": ROWS}, share=bad), lambda: ts.Store.attach(bad)):
        with pytest.raises(ts.TierStoreError, match="must be"):
            use()


def test_a_build_that_fails_leaves_the_name_free(name):
    with pytest.raises(ValueError, match="cannot hold"):
        make_store({"t": ts.Table(np.full((4, 16), np.nan), dtype="int8")}, share=name)
    assert files_of(name) == []


def test_only_a_file_of_this_user_alone_is_attached_to(pair, name):
    path = segment_of(name)
    assert os.stat(path).st_mode & 0o777 == 0o600
    os.chmod(path, 0o644)
    with pytest.raises(PermissionError, match="not this user's alone"):
        ts.Store.attach(name)


def test_another_layout_version_is_refused_by_name(pair, name):
    with open(segment_of(name), "r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<I", 77), 8)
    with pytest.raises(ts.TierStoreError, match=f"'{name}' has layout version 77"):
        ts.Store.attach(name)


def test_an_idle_reader_lets_go_of_a_replaced_model(pair, name):
    def is_mapped():
        return re.search(rf" {inode} +/dev/shm/", Path("/proc/self/maps").read_text())

    def rows_held():
        contents = contents_of(old.fileno())
        return [row.tobytes() in contents for row in ROWS[::100]]

    with open(segment_of(name), "rb") as old:
        inode = os.fstat(old.fileno()).st_ino
        assert is_mapped() and all(rows_held())
        pair[0].reload({"t": -ROWS})
        wait_until(lambda: not is_mapped(), 20)
        assert not any(rows_held())


@pytest.mark.parametrize("suffix", [".npy", ".tierstore"])
def test_a_file_tier_is_shared_even_once_its_name_is_taken(name, tmp_path, suffix):
    path, tiers = tmp_path / f"m{suffix}", [ts.Tier("dram", "10%"), ts.Tier("f", in_place=True)]
    if suffix == ".npy":
        np.save(path, ROWS)
        owner = make_store({"t": np.load(path, mmap_mode="r")}, tiers, share=name)
    else:
        with make_store({"t": ROWS}) as first:
            first.save(path)
        owner = ts.Store.open(path, tiers, share=name)
    (tmp_path / "new").write_bytes(b"another model")
    os.replace(tmp_path / "new", path)
    with owner, ts.Store.attach(name) as reader:
        np.testing.assert_array_equal(reader.gather("t", ALL), ROWS)


def test_shared_rows_are_on_huge_pages_wherever_private_ones_are(name):
    tables = {"t": np.broadcast_to(np.float32(1), (1_000_000, 16))}
    with make_store(tables) as private, make_store(tables, share=name), ts.Store.attach(name) as r:
        shares = []
        for store in (private, r):
            store.gather("t", np.arange(0, 1_000_000, 50))
            shares.append(store.stats().tiers["slow"].huge_page_share)
    assert shares[1] >= shares[0] - 0.2


def test_a_stopped_reader_holds_up_no_change_and_keeps_its_frames(name, monkeypatch):
    faults.shorten_waits_for_readers(monkeypatch)
    rows = np.random.default_rng(0).random((100_000, 16), np.float32)
    with (
        make_store({"t": rows}, policy="frequency", share=name) as owner,
        ts.Store.attach(name) as reader,
    ):
        usual_bytes = owner.stats().overhead_bytes
        resume, address = faults.stop_in_a_lookup(reader), faults.row_address(reader, "t", 5)
        for turn in range(3):
            owner.update("t", np.arange(100_000), rows + turn + 1)
            owner.gather("t", np.arange(20_000) + 30_000 * turn)
            owner.rebalance()
        assert ctypes.string_at(address, rows[5].nbytes) == rows[5].tobytes()
        np.testing.assert_array_equal(owner.gather("t", np.arange(100_000)), rows + 2 + 1)
        assert owner.stats().overhead_bytes > usual_bytes + (8 << 20)
        resume()
        owner.resize("dram", "30%")
        assert owner.stats().overhead_bytes < usual_bytes + (5 << 20)  # a slab a tier


def test_a_stopped_reader_keeps_deleted_rows_and_holds_up_no_upsert(name):
    table = ts.Table(ROWS[:2], keys=[10, 11], max_rows=4)
    with make_store({"t": table}, share=name) as owner, ts.Store.attach(name) as reader:
        resume = faults.stop_in_a_lookup(reader)
        owner.delete("t", [10])
        owner.upsert("t", [12], ROWS[:1])
        resume()
        owner.upsert("t", [13], ROWS[:1])
        owner.upsert("t", [], [])
        assert faults.rows_of_keys(owner, "t", [10, 11, 12, 13]) == [-1, 1, 2, 0]


def test_close_ends_an_update_that_waits_for_a_stopped_reader(name, monkeypatch):
    faults.shorten_waits_for_readers(monkeypatch)
    faults.lend_no_frames(monkeypatch)
    owner, has_begun = make_store({"t": ROWS}, share=name), threading.Event()

    def update_until_closed():
        with pytest.raises(ts.TierStoreError, match="closed"):
            while True:
                owner.update("t", ALL, ROWS)
                has_begun.set()

    with ts.Store.attach(name) as reader, ThreadPoolExecutor(1) as pool:
        resume = faults.stop_in_a_lookup(reader)
        updating = pool.submit(update_until_closed)
        has_begun.wait()
        counts = [-1]

        def has_stalled():
            time.sleep(0.1)
            counts.append(owner.stats().tables["t"].rows_updated)
            return counts[-1] == counts[-2]

        wait_until(has_stalled)
        owner.close()
        updating.result()
        resume()


@pytest.mark.slow
def test_readers_outlive_a_killed_owner_and_the_last_clears_up(name):
    script = """
        import sys, numpy as np
        from tests.stores import make_store
        store = make_store({"t": np.ones((100, 16), "f")}, share=sys.argv[1])
        print(flush=True)
        import time; time.sleep(300)
    """
    with start_python(script, name) as owner:
        try:
            owner.stdout.readline()
            reader = ts.Store.attach(name)
            assert reader.stats().owner_pid == owner.pid
        finally:
            owner.send_signal(signal.SIGKILL)
    with reader, ts.Store.attach(name) as restarted:
        assert reader.stats().owner_pid is None
        assert reader.gather("t", [99]).all() and restarted.gather("t", [99]).all()


@pytest.mark.slow
def test_forked_and_spawned_children_are_attached_and_exit_leaves_nothing(name):
    script = """
        import multiprocessing, os, sys, warnings, numpy as np
        from tests.stores import make_store
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        store = make_store({"t": np.ones((100, 16), "f")}, share=sys.argv[1])
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            print(store.gather("t", [1]).sum(), store.stats().owner_pid == os.getppid())
            sys.exit()  # runs the exit handlers, which must leave the name alone
        store.reload({"t": np.full((100, 16), 2, "f")})
        os.write(writing, b"x")
        os.waitpid(child, 0)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(store.gather, ["t", [1]]).sum(), store.stats().lookups)
    """
    assert run_python(script, name, quiet=True).split() == ["32.0", "True", "32.0", "2"]


@pytest.mark.slow
def test_too_little_shared_memory_is_an_error_that_names_the_cure():
    if os.geteuid():
        missing("the right to mount a tmpfs")
    script = """
        import os, numpy as np, tierstore as ts
        from tests.processes import run
        from tests.stores import make_store
        run(*"mount -t tmpfs -o size=64m tmpfs /dev/shm".split())
        def model(mib):
            return {"t": np.broadcast_to(np.float32(mib), (mib << 14, 16))}
        with make_store(model(24), share="fits") as store:
            too_large = lambda: make_store(model(200), share="x")
            for attempt in (too_large, lambda: store.reload(model(24))):
                try:
                    attempt()
                except MemoryError as error:
                    print("--shm-size" in str(error))
            with open("/dev/shm/filler", "wb", 0) as filler:
                while filler.write(bytes(1 << 20)) == 1 << 20 and os.statvfs("/dev/shm").f_bavail:
                    pass
            try:
                ts.Store.attach("fits")
            except MemoryError as error:
                print("--shm-size" in str(error))
            store.update("t", np.arange(1 << 16), np.ones((1 << 16, 16)))
            print(store.gather("t", [0, 1 << 16])[:, 0].tolist(), store.stats().lookups)
        print(os.listdir("/dev/shm"))
    """
    lines = run_python(script, prefix=["unshare", "--mount"], quiet=True).splitlines()
    assert lines == ["True", "True", "True", "[1.0, 24.0] 2", "['filler']"]
