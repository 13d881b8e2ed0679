"""One small model, on each kind of file."""

import contextlib
import ctypes
import mmap
import os
import resource

import numpy as np

import tierstore as ts

ROWS = 12_000
# Rows of 400 bytes straddle the device's blocks, and those of 64 share a page.
WEIGHTS = {
    name: np.random.default_rng(dim).standard_normal((ROWS, dim), np.float32)
    for name, dim in (("a", 100), ("b", 16))
}


def direct(dram="10%"):
    return [ts.Tier("dram", dram), ts.Tier("flash", in_place=True)]


def open_store(folder, kind, **options):
    options = {"interval_seconds": None} | options
    dram, buffered = ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True, direct=False)
    if kind.endswith("save"):
        with ts.Store(WEIGHTS, [ts.Tier("dram")]) as store:
            store.save(folder / "save")
        os.utime(folder / "save", (1, 1))  # file times may tick only every few milliseconds
        tiers = direct() if kind == "save" else [dram, buffered]
        return ts.Store.open(folder / "save", tiers, **options)
    if kind.endswith("npy"):
        for name, weights in WEIGHTS.items():
            np.save(folder / name, weights)
            os.utime(folder / f"{name}.npy", (1, 1))
        tables = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in WEIGHTS}
        return ts.Store(tables, direct() if kind == "npy" else [dram, buffered], **options)
    own = [ts.Tier("flash", path=folder, direct=kind == "own")]
    return ts.Store(WEIGHTS, [ts.Tier("dram")] if kind == "memory" else [dram, *own], **options)


def flash_of(store):
    return store.stats().tiers["flash"]


def on_flash(store):
    return np.flatnonzero(store.placement("a") == 1)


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


def own_file_in(folder):
    """Return a path by which this process can reach the nameless file of a tier."""
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return next(link for link in links if os.path.realpath(link).startswith(f"{folder}/."))


def resident_pages(path):
    """Return how many of a file's pages the page cache holds."""
    with open(path, "rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    flags = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    arguments = map(ctypes.c_void_p, (data.ctypes.data, len(data), flags.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int((flags & 1).sum())
