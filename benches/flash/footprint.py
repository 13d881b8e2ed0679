"""The peak memory of a store over a large sparse file, through opening, serving and epochs."""

import multiprocessing
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import skewed_ids
from tierstore._base.sizes import GIB, MIB
from tierstore._memory.topology import read_counters

DIM, ROW_BYTES, DRAM_BYTES = 40, 160, 256 * MIB


def _status(field: str) -> int:
    return read_counters(Path("/proc/self/status"))[field]


def _open(folder: Path, size_bytes: int, dram_bytes: int) -> tuple[ts.Store, float]:
    path = folder / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (size_bytes // ROW_BYTES, DIM))
    tiers, start = [ts.Tier("dram", dram_bytes), ts.Tier("flash", in_place=True)], time.monotonic()
    try:
        return ts.Store({"t": path}, tiers), time.monotonic() - start
    finally:
        path.unlink()


def _serve(store: ts.Store, seconds: float) -> None:
    rng, end = np.random.default_rng(0), time.monotonic() + seconds
    while time.monotonic() < end:
        store.lookup("t", skewed_ids(rng, store.tables["t"].rows, 128 * 20).reshape(128, 20))
    store.rebalance()


def _measure(folder: Path, size_bytes: int, seconds: float) -> dict[str, object]:
    with _open(folder, GIB, MIB)[0] as store:  # loads the compiled code
        _serve(store, 0.01)
    del store
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    store, first_seconds = _open(folder, size_bytes, DRAM_BYTES)
    with store:
        _serve(store, seconds)
        stats, peak = store.stats(), _status("VmHWM") - before
        pages = DRAM_BYTES // (ROW_BYTES * store.tables["t"].page_rows)
    opens = [first_seconds]
    for _ in range(2):
        store, more_seconds = _open(folder, size_bytes, DRAM_BYTES)
        opens.append(more_seconds)
        store.close()
    return {
        "GiB": size_bytes // GIB,
        "open s": statistics.median(opens),
        "epochs": stats.epochs,
        "pages moved": stats.pages_moved,
        "peak MiB": peak / MIB,
        "bound MiB": (DRAM_BYTES + 64 * pages + 64 * MIB) / MIB,
    }


def footprint(options: Namespace) -> Iterator[dict[str, object]]:
    """The peak is over what the process has once tierstore and its compiled code are loaded."""
    for size_bytes in (48 * GIB, 1024 * GIB):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            yield pool.apply(_measure, (options.folder, size_bytes, 4 * options.seconds))
