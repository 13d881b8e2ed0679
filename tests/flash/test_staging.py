"""Staging, the pieces kept from it, and writes to the homes, with no store around them."""

import contextlib
import ctypes
import os
import resource

import numpy as np
import pytest

from tierstore._base.errors import TierStoreError
from tierstore._base.raw import address_of
from tierstore._base.shapes import table_shape
from tierstore._flash import region
from tierstore._flash.homes import Homes, flash_address
from tierstore._flash.own_file import OwnFile
from tierstore._flash.region import HomeLayout
from tierstore._flash.stamps import stamp_of

SHAPES = {
    "odd": table_shape(5001, 37, "int8"),
    "empty": table_shape(0, 4, "fp32"),
    "paged": table_shape(3000, 100, "fp32", 256),
    "wide": table_shape(700, 3000, "fp32"),
}


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (s.rows, s.row_bytes), np.uint8) for s in SHAPES.values()]


@pytest.fixture
def homes(folder, rows, monkeypatch):
    monkeypatch.setattr(region, "_MOST_LOG_BYTES", 1 << 20)  # so that the log wraps
    monkeypatch.setattr(region, "_MOST_PATCHES", 100)
    with contextlib.closing(OwnFile(str(folder), SHAPES, direct=True)) as own:
        for index, table in enumerate(rows):
            for chunk in np.array_split(table, 3):
                own.append(index, chunk)
        layout = HomeLayout(
            shapes=list(SHAPES.values()),
            spans=own.spans,
            file_names=[own.file.name],
            direct=True,
            is_own=True,
        )
        found = Homes(layout, [own.file], np.zeros(layout.region_bytes, np.uint8), writable=True)
        found.reader.ledger.stamps[0] = stamp_of(os.fstat(own.file.descriptor))
    with contextlib.closing(found):
        yield found


def staged(homes, table, ids):
    """Stage rows as a kernel does, with a slot that is not on flash before each."""
    size = homes.layout.shapes[table].row_bytes
    slots = np.column_stack([np.arange(len(ids)), flash_address(table) + ids * size]).ravel()
    stage = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(homes.stager[0])
    held, done, found = np.zeros(1, np.int64), 0, []
    while done < len(slots):
        count = stage(
            homes.stager[1], address_of(held), address_of(slots[done:]), len(slots) - done
        )
        homes.reader.check(count)
        found += [ctypes.string_at(int(slots[i]), size) for i in range(done | 1, done + count, 2)]
        done += count
    stage(homes.stager[1], address_of(held), 0, 0)
    assert slots[::2].tolist() == list(range(len(ids)))
    return np.frombuffer(b"".join(found), np.uint8).reshape(-1, size)


def test_any_rows_are_staged_rightly_while_the_log_wraps(homes, rows):
    rng = np.random.default_rng(0)
    for count in (1, 900, 30, 900):
        for table in (0, 2, 3):
            ids = np.append(rng.integers(0, len(rows[table]), count), len(rows[table]) - 1)
            assert np.array_equal(staged(homes, table, ids), rows[table][ids])
    assert homes.counters()["reused"] > 0


def test_a_row_of_a_large_page_costs_a_small_read(homes):
    staged(homes, 2, np.array([1000, 1000]))
    assert homes.counters()["reads"] == 1 and homes.counters()["read_bytes"] <= 8192


def test_what_was_just_staged_is_not_read_again(homes, rows):
    ids = np.arange(0, 5001, 40)
    staged(homes, 0, ids)
    reads = homes.counters()["reads"]
    assert np.array_equal(staged(homes, 0, ids[:-1] + 1), rows[0][ids[:-1] + 1])
    addresses, _copies = homes.read_pages(np.zeros(2, np.int64), np.array([5, 625]))
    assert ctypes.string_at(int(addresses[1]), 45) == rows[0][5000].tobytes()
    assert ctypes.string_at(int(addresses[0]), 360) == rows[0][40:48].tobytes()
    assert homes.counters()["reads"] == reads


@pytest.mark.parametrize("scribble", ["overwritten", "never finished"])
def test_a_kept_piece_that_a_stalled_or_dead_process_spoilt_is_read_again(homes, rows, scribble):
    ids = np.array([80])
    staged(homes, 0, ids)
    if scribble == "overwritten":
        homes.region.log[20] ^= 1
    else:
        homes.region.log[:8] = 0
    assert np.array_equal(staged(homes, 0, ids), rows[0][ids])
    assert homes.counters()["reads"] == 2


@pytest.mark.parametrize("has_left", [True, False])
def test_lookups_see_old_or_new_rows_at_each_step_of_a_write(homes, rows, has_left):
    every, ids = np.arange(5001), np.append(np.arange(3, 5001, 20), 3)
    new = np.random.default_rng(1).integers(0, 256, (len(ids), 45), np.uint8)
    after = rows[0].copy()
    after[ids] = new

    def look():
        found = staged(homes, 0, every)
        assert ((found == rows[0]).all(axis=1) | (found == after).all(axis=1)).all()
        return has_left

    homes.write_rows(0, ids, new, look)
    assert np.array_equal(staged(homes, 0, every), after)
    assert np.array_equal(homes.read_range(0, 0, 5001), after)


def test_a_write_that_fails_part_way_changes_nothing(engine, homes, rows):
    ids, limits = np.arange(0, 3000, 7), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(TierStoreError, match=r"cannot write table 'paged'.*flash tier's file"):
            homes.write_rows(2, ids, ~rows[2][ids], lambda: True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert homes.counters()["written_bytes"] > 0
    assert np.array_equal(staged(homes, 2, np.arange(3000)), rows[2])
