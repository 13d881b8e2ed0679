"""Tables that lie in many files, or in none."""

import os
import tempfile

import ml_dtypes
import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.flash.models import ROWS, WEIGHTS, direct, flash_of, serves

EVERY = np.arange(ROWS)


def saved_parts(folder, weights, cuts):
    paths = [folder / f"{number}.npy" for number in range(len(cuts) + 1)]
    for path, part in zip(paths, np.split(weights, cuts), strict=True):
        np.save(path, part)
    return paths


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("last", ["in place", "path", "emulated"])
@pytest.mark.parametrize("page_rows", [None, 512])
def test_parts_are_one_table_wherever_they_are_cut(folder, last, page_rows):
    paths = saved_parts(folder, WEIGHTS["b"], [0, 1, 2, 7, 7, 4099, ROWS - 1, ROWS])
    parts = [paths[0], str(paths[1]), *(np.load(path, mmap_mode="r") for path in paths[2:])]
    table = ts.Table.from_parts(iter(parts), mode="mean", page_rows=page_rows)
    place = {"in place": {"in_place": True}, "path": {"path": folder}}.get(last, {last: True})
    with ts.Store({"b": table}, [ts.Tier("dram", "10%"), ts.Tier("flash", **place)]) as store:
        assert serves(store, EVERY, "b") and flash_of(store).emulated == (last == "emulated")
        assert np.allclose(store.lookup("b", [[1, 4099]]), WEIGHTS["b"][[1, 4099]].mean(axis=0))
        store.resize("dram", "90%")
        assert serves(store, EVERY, "b")
        store.save(folder / "save")
    with ts.Store.open(folder / "save") as store:
        assert serves(store, EVERY, "b")


def test_parts_may_be_quantised_and_keyed(folder):
    options = {"dtype": "int8", "keys": EVERY * 7, "max_rows": ROWS + 5}
    parts = ts.Table.from_parts(saved_parts(folder, WEIGHTS["a"], [5, 9000]), **options)
    with ts.Store({"parts": parts, "whole": ts.Table(WEIGHTS["a"], **options)}) as store:
        assert np.array_equal(store.gather("parts", EVERY * 7), store.gather("whole", EVERY * 7))


def test_hundreds_of_parts_take_one_descriptor_for_each_file(folder):
    paths = saved_parts(folder, WEIGHTS["a"], np.arange(120, ROWS, 120))
    parts = [part for path in paths for part in np.split(np.load(path, mmap_mode="r"), 5)]
    with ts.Store({"a": paths[0]}, direct()):  # which opens the process's queues
        before = descriptors()
        with ts.Store({"a": ts.Table.from_parts(parts)}, direct()) as store:
            assert descriptors() - before <= len(paths) + 2 and serves(store, EVERY[::2])
            np.save(paths[70], np.zeros((120, 100), np.float32))
            with pytest.raises(ts.TierStoreError, match=r"70\.npy was overwritten"):
                store.gather("a", EVERY[1::2])
            assert serves(store, np.delete(EVERY, np.s_[8400:8520]))


def test_a_path_stands_for_its_mapped_array(folder):
    np.save(folder / "a.npy", WEIGHTS["a"])
    with ts.Store({"a": folder / "a.npy"}, direct()) as store:
        assert serves(store, EVERY) and flash_of(store).direct
        store.reload({"a": ts.Table(str(folder / "a.npy"), mode="max")})
        assert serves(store, EVERY)


def test_bad_parts_and_paths_are_refused_by_name(folder):
    rows = WEIGHTS["b"]
    np.savez(folder / "z.npz", rows)
    np.save(folder / "objects.npy", np.array([[{}]]))
    np.save(folder / "flat.npy", rows[0])
    np.save(folder / "cut.npy", rows)
    os.truncate(folder / "cut.npy", 999)
    (folder / "empty.npy").touch()
    for parts, error, message in [
        ([], ValueError, "parts is empty"),
        (rows, TypeError, "a list of arrays or paths"),
        (folder, TypeError, "a list of arrays or paths"),
        ([rows, rows[:, :3]], ValueError, r"parts\[1\] has 3 columns"),
        ([rows, rows.astype(np.float16)], ValueError, r"parts\[1\] has 16 columns of float16"),
        ([rows, rows[0]], ValueError, r"parts\[1\] must be 2-D"),
        ([folder / "absent.npy"], FileNotFoundError, "absent.npy"),
        ([folder], ValueError, "not a .npy file"),
        ([folder / "flat.npy"], ValueError, "flat.npy must be 2-D"),
        *(([folder / n], ValueError, n) for n in ("z.npz", "objects.npy", "cut.npy", "empty.npy")),
    ]:
        with pytest.raises(error, match=message) as caught:
            ts.Table.from_parts(parts)
        assert isinstance(caught.value, ts.TierStoreError)
    with pytest.raises(ValueError, match=f"table 't': row {ROWS + 1} has the value 1e"):
        late = np.array([[0] * 16, [1e9] * 16], np.float32)
        ts.Store({"t": ts.Table.from_parts([rows, late], dtype="fp16")})


@pytest.mark.parametrize("scales", [None, "one", np.float32, ml_dtypes.bfloat16])
def test_fp8_rows_are_served_in_place_with_their_scales_apart(folder, scales):
    values = WEIGHTS["a"].astype(ml_dtypes.float8_e4m3fn)
    paths = saved_parts(folder, values.view(np.uint8), [3, 5001])
    parts, factors = [np.load(path, mmap_mode="r") for path in paths], np.array([0.37])
    if scales is None:
        table, factors = ts.Table.from_parts([part.view(values.dtype) for part in parts]), 1
    else:
        if scales != "one":
            np.random.default_rng(0).uniform(0.1, 9, ROWS).astype(scales).tofile(folder / "scales")
            factors = np.memmap(folder / "scales", scales, "r").reshape(-1, 1)
        table = faults.table_of_parts(parts, factors)
    wanted, name = values.astype(np.float32) * np.float32(factors), f"flash-{os.getpid()}"
    np.save(folder / "b.npy", WEIGHTS["b"])
    tables = {"a": table, "b": folder / "b.npy"}
    with ts.Store(tables, direct(), share=name) as owner, ts.Store.attach(name) as attached:
        assert not flash_of(owner).emulated and serves(attached, EVERY, "b")
        assert np.array_equal(attached.gather("a", EVERY[::9]), wanted[::9])
        owner.resize("dram", "70%")
        assert np.array_equal(owner.gather("a", EVERY), wanted)
        owner.save(folder / "save")
    with ts.Store.open(folder / "save") as store:
        assert np.array_equal(store.gather("a", EVERY), wanted)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_arrays_in_no_file_are_held_in_memory_and_reported_as_emulated(
    folder, caplog, monkeypatch, is_swapped
):
    if is_swapped:
        faults.swap_out_changed_pages(monkeypatch)
    np.save(folder / "a.npy", -WEIGHTS["a"])
    np.save(folder / "b.npy", WEIGHTS["b"])
    changed, name = np.load(folder / "a.npy", mmap_mode="c"), f"flash-{os.getpid()}"
    changed[:] = WEIGHTS["a"]
    for weights in (WEIGHTS["a"].copy(), changed):
        tables = {"a": weights, "b": folder / "b.npy"}
        with ts.Store(tables, direct(), share=name) as store, ts.Store.attach(name) as attached:
            weights[:] = 0
            assert serves(attached, EVERY) and serves(attached, EVERY, "b")
            assert flash_of(attached).emulated and "(emulated)" in repr(store)
            assert not store.stats().tiers["dram"].emulated and "table 'a'" in caplog.text
            store.reload({"b": folder / "b.npy"})
            assert not flash_of(attached).emulated


@pytest.mark.parametrize("is_named", [False, True])
def test_an_array_in_shared_memory_is_copied_since_writes_to_it_set_no_time(is_named):
    make = tempfile.NamedTemporaryFile if is_named else tempfile.TemporaryFile
    with make(dir="/dev/shm") as file:
        shared = np.memmap(file, np.float32, "w+", shape=WEIGHTS["a"].shape)
        shared[:] = WEIGHTS["a"]
        with ts.Store({"a": shared}, direct()) as store:
            shared[:] = 0
            assert serves(store, EVERY) and flash_of(store).emulated


def test_an_array_too_large_to_hold_is_refused(monkeypatch):
    faults.limit_memory(monkeypatch, 200 << 20)
    with pytest.raises(MemoryError, match="table 't' is no unchanged mapping"):
        ts.Store({"t": np.zeros((1 << 16, 1024), np.float32)}, direct(0))


def test_a_file_with_no_direct_io_is_read_buffered():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", suffix=".npy") as file:
        np.save(file.name, WEIGHTS["a"])
        with ts.Store({"a": file.name}, direct()) as store:
            assert serves(store, EVERY) and not flash_of(store).direct
