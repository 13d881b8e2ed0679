"""Every way to read and write a file, on every engine and alignment."""

import contextlib
import itertools
import json
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.flash.models import (
    ROWS,
    files_limited_to,
    flash_of,
    open_store,
    own_file_in,
    resident_pages,
    serves,
)

# Rows, bytes in a row, and rows in a page.
SHAPES = {"odd": (5001, 45, 8), "empty": (0, 4, 1), "paged": (3000, 400, 256)}
SHAPES |= {"wide": (150, 12_000, 1), "tiny": (700, 1, 1)}


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    return {name: rng.integers(0, 256, shape[:2], np.uint8) for name, shape in SHAPES.items()}


def tables_of(rows):
    return {
        name: ts.Table.from_packed(
            own, dim=own.shape[1], dtype="bytes", layout="torch", page_rows=SHAPES[name][2]
        )
        for name, own in rows.items()
    }


def in_own_file(folder, rows, dram=0, **place):
    tiers = [ts.Tier("dram", dram), ts.Tier("flash", path=folder, **place)]
    return ts.Store(tables_of(rows), tiers, interval_seconds=None)


def stored(store, name, ids):
    return store.gather(name, ids, out=np.empty((len(ids), SHAPES[name][1]), np.uint8))


def check_reads(store, rows):
    """Read scattered rows, all rows, and pages on their way to memory."""
    rng = np.random.default_rng(1)
    for count in (1, 40, None):
        for name, own in rows.items():
            ids = np.append(rng.permutation(len(own))[:count], np.arange(len(own))[-1:])
            assert np.array_equal(stored(store, name, ids), own[ids]), (name, count)
    store.resize("dram", "60%")
    assert all(np.array_equal(stored(store, n, np.arange(len(r))), r) for n, r in rows.items())
    store.resize("dram", 0)


def check_every_path(folder, rows, **place):
    rng, in_place = np.random.default_rng(2), ts.Tier("flash", in_place=True, **place)
    with in_own_file(folder, rows, "5%", **place) as store:
        check_reads(store, rows)
        for name, own in rows.items():
            for ids in (rng.permutation(len(own))[:25], np.arange(len(own))[len(own) // 2 :]):
                own[ids] = ~own[ids]
                store.update(name, ids, own[ids])
        check_reads(store, rows)
        store.save(folder / "save")
    with ts.Store.open(folder / "save", [ts.Tier("dram", "5%"), in_place]) as store:
        check_reads(store, rows)
    (folder / "raw").write_bytes(b"x" * 131 + b"".join(own.tobytes() for own in rows.values()))
    ends = np.cumsum([own.size for own in rows.values()])
    parts = np.split(np.memmap(folder / "raw", np.uint8, "r", 131), ends[:-1])
    mapped = {name: part.reshape(SHAPES[name][:2]) for name, part in zip(rows, parts, strict=True)}
    with ts.Store(tables_of(mapped), [ts.Tier("dram", "5%"), in_place]) as store:
        check_reads(store, rows)
        assert flash_of(store).direct == in_place.direct and not flash_of(store).emulated


@pytest.mark.parametrize("direct", [True, False])
def test_rows_come_back_as_they_were_written(folder, rows, engine, direct, monkeypatch):
    faults.shrink_file_buffers(monkeypatch)
    check_every_path(folder, rows, direct=direct)


@pytest.mark.parametrize("alignment", [512, 4096, 1 << 14, 1 << 16, 1 << 17, 1 << 18, 1 << 20])
def test_any_alignment_of_direct_io(folder, rows, alignment, monkeypatch):
    with in_own_file(folder, rows) as store:  # the disk itself may have larger blocks
        stored(store, "tiny", [0])
        faults.report_alignment(monkeypatch, max(alignment, flash_of(store).bytes_read))
    check_every_path(folder, rows)


@pytest.mark.parametrize("block_bytes", [5000, 1 << 20, 4 << 20])
def test_a_save_may_have_blocks_of_any_size(folder, block_bytes):
    weights = np.random.default_rng(0).standard_normal((9001, 77), np.float32)
    table = {"name": "t", "rows": 9001, "dim": 77, "dtype": "fp32", "page_rows": 1}
    table |= {"mode": "sum", "padding_idx": None}
    header = {"block_bytes": block_bytes, "heat_dtype": None, "tables": [table]}
    text = json.dumps(header).encode().ljust(4096 - 20)
    data = weights.tobytes() + bytes(-weights.nbytes % 4096)
    sums = [zlib.crc32(data[at : at + block_bytes]) for at in range(0, len(data), block_bytes)]
    start = struct.pack("<8sIII", b"TIERSAVE", 1, len(text), zlib.crc32(text))
    (folder / "save").write_bytes(start + text + data + np.array(sums, "<u4").tobytes())
    with ts.Store.open(folder / "save", [ts.Tier("flash", in_place=True)]) as store:
        for ids in ([9000], np.arange(5, 9001, 700), np.arange(9001)):
            assert np.array_equal(store.gather("t", ids), weights[ids])


def test_reads_are_of_the_devices_blocks_with_neighbours_merged(folder, monkeypatch):
    faults.report_alignment(monkeypatch, 4096)
    np.zeros((1 << 14, 100), np.float32).tofile(folder / "raw")
    table = ts.Table(np.memmap(folder / "raw", np.float32, "r").reshape(-1, 100), page_rows=1)
    with ts.Store({"t": table}, [ts.Tier("flash", in_place=True)]) as store:
        store.gather("t", [0, 1, 12, 100, 204])  # the last straddles two blocks
        assert (flash_of(store).reads, flash_of(store).bytes_read) == (3, 5 * 4096)


def test_a_row_of_a_large_page_costs_a_small_read(folder, rows):
    with in_own_file(folder, rows) as store:
        stored(store, "paged", [1000, 1000])
        assert flash_of(store).reads == 1 and flash_of(store).bytes_read <= 8192


def test_a_buffered_tier_brings_only_a_calls_own_pages_into_the_cache(folder, engine):
    with open_store(folder, "buffered npy") as store, open(folder / "a.npy", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cached, ids = resident_pages(folder / "a.npy"), np.arange(6000, ROWS, 100)
        assert serves(store, ids) and not flash_of(store).direct
        assert len(ids) <= resident_pages(folder / "a.npy") - cached <= 2 * len(ids)


def test_what_was_just_read_is_not_read_again(folder, rows):
    with in_own_file(folder, rows) as store:
        stored(store, "odd", ids := np.arange(0, 5000, 40))
        reads = flash_of(store).reads
        assert np.array_equal(stored(store, "odd", ids + 1), rows["odd"][ids + 1])
        assert (flash_of(store).reads, flash_of(store).reads_avoided) == (reads, len(ids))


@pytest.mark.parametrize(("at", "value"), [(20, 7), (8 + 44, 7), (slice(8), 0)])
def test_a_kept_piece_that_a_stalled_or_dead_process_spoilt_is_read_again(folder, rows, at, value):
    with in_own_file(folder, rows) as store:
        stored(store, "odd", [5000])
        faults.recent_reads(store)[at] = value
        assert np.array_equal(stored(store, "odd", [5000]), rows["odd"][5000:])
        assert flash_of(store).reads == 2


def test_lookups_see_old_rows_and_then_new_ones_at_each_step_of_a_write(folder, rows, monkeypatch):
    faults.shrink_file_buffers(monkeypatch)
    every, ids, before = np.arange(5001), np.append(np.arange(3, 5001, 20), 3), rows["odd"]
    after, changed = before.copy(), []
    after[ids] = new = np.random.default_rng(1).integers(0, 256, (len(ids), 45), np.uint8)

    def look():
        found = stored(store, "odd", every)
        is_old = (found == before).all(axis=1)
        assert (is_old | (found == after).all(axis=1)).all()
        changed.append((~is_old).sum())

    with in_own_file(folder, rows) as store:
        faults.before_each_step_of_a_write(monkeypatch, look)
        store.update("odd", ids, new)
        assert changed == [0, 100, 100, 100, 200, 200, 200, 250, 250]
        assert np.array_equal(stored(store, "odd", every), after)


def test_a_piece_that_is_half_written_is_not_read(folder, rows, monkeypatch):
    found = []

    def tear_and_look():
        if len(found) == 1:  # the patch is published, and the file is about to be written
            with open(own_file_in(folder), "r+b") as file:
                os.pwrite(file.fileno(), b"half", 0)
        found.append(stored(store, "odd", [0, 1]))

    with in_own_file(folder, rows) as store:
        faults.before_each_step_of_a_write(monkeypatch, tear_and_look)
        store.update("odd", [0], np.ones((1, 45)))
        found.append(stored(store, "odd", [0, 1]))
    assert [(own[0] == 1).all() for own in found] == [False, True, True, True]
    assert all(np.array_equal(own[1], rows["odd"][1]) for own in found)


def test_a_write_that_fails_part_way_changes_nothing(folder, rows, engine, monkeypatch):
    faults.shrink_file_buffers(monkeypatch)
    with in_own_file(folder, rows) as store:
        ids, message = np.arange(0, 3000, 7), r"cannot write table 'paged'.*flash tier's file"
        with files_limited_to(1 << 20), pytest.raises(ts.TierStoreError, match=message):
            store.update("paged", ids, ~rows["paged"][ids])
        assert flash_of(store).bytes_written > 0
        assert np.array_equal(stored(store, "paged", np.arange(3000)), rows["paged"])


def test_a_table_whose_failed_update_cannot_be_undone_is_refused(folder, rows, monkeypatch):
    faults.shrink_file_buffers(monkeypatch)
    steps = itertools.count()
    with in_own_file(folder, rows) as store, contextlib.ExitStack() as limits:
        faults.before_each_step_of_a_write(
            monkeypatch, lambda: next(steps) == 3 and limits.enter_context(files_limited_to(0))
        )
        with pytest.raises(ts.TierStoreError, match="cannot write table 'odd'"):
            store.update("odd", np.arange(5001), ~rows["odd"])
        limits.close()
        with pytest.raises(ts.TierStoreError, match="table 'odd' cannot be read"):
            stored(store, "odd", [0])
        assert np.array_equal(stored(store, "tiny", [5]), rows["tiny"][5:6])


def test_an_update_that_changes_no_byte_writes_none(folder, rows):
    with in_own_file(folder, rows) as store:
        store.update("odd", np.arange(5001), rows["odd"])
        assert flash_of(store).bytes_written == 0


def reads_rightly(store, seed):
    return serves(store, np.random.default_rng(seed).integers(0, ROWS, 300))


@pytest.mark.slow
def test_more_threads_than_queues(folder, engine):
    with open_store(folder, "save") as store, ThreadPoolExecutor(20) as pool:
        assert all(pool.map(reads_rightly, [store] * 40, range(40)))


@pytest.mark.slow
def test_a_forked_child_and_its_parent_read_at_once(folder, engine):
    with open_store(folder, "npy") as store:
        child, is_right = os.fork(), False
        try:
            is_right = all(reads_rightly(store, [seed, bool(child)]) for seed in range(9))
        finally:
            if not child:
                os._exit(not is_right)
        assert (is_right, os.waitpid(child, 0)[1]) == (True, 0)
