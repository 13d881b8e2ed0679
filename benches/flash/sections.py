"""The sections that need no memory limit. Each returns the lines of its table."""

import itertools
import json
import mmap
import multiprocessing
import os
import statistics
import subprocess
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import take_turns
from benches.flash import model
from tierstore._base.sizes import MIB
from tierstore._flash.queues import DEPTH, ENGINE_VARIABLE
from tierstore._memory.cgroups import read_counters
from tierstore._store import internal

Lines = list[list[object]]
_FIO_ENGINES = {"io_uring": "io_uring", "aio": "libaio"}


def _fio(path: Path, seconds: float | None, *options: str) -> dict[str, float]:
    """Read for some seconds, or else the whole file once."""
    fixed = "--name=read --readonly --direct=1 --invalidate=0 --norandommap --output-format=json"
    command = ["fio", *fixed.split(), f"--filename={path}", *options]
    command += [] if seconds is None else ["--time_based", f"--runtime={int(1000 * seconds)}ms"]
    return json.loads(subprocess.check_output(command))["jobs"][0]["read"]


def read_rate(path: Path, seconds: float) -> Lines:
    """Uniform lookups on one thread, beside fio with the same engine, depth and size of read."""
    rng, lines = np.random.default_rng(), []
    arrays = dict(zip(model.NAMES, model.map_rows(path)[1], strict=True))
    options = {"tiers": model.tiers(0)[1:], "threads": 1, "interval_seconds": None}
    sources = {"array": partial(ts.Store, arrays), "save": partial(ts.Store.open, path)}

    def turn(store: ts.Store) -> tuple[float, int]:
        before, spent = store.stats().tiers["flash"], 0.0
        while spent < seconds / 5:
            ids = rng.integers(0, len(arrays["t0"]), model.TABLES * 128 * model.BAG_SIZE)
            start = time.perf_counter()
            store.lookup_batch(ids, np.arange(0, len(ids) + 1, model.BAG_SIZE))
            spent += time.perf_counter() - start
        after = store.stats().tiers["flash"]
        reads = after.reads - before.reads
        return reads / spent, (after.bytes_read - before.bytes_read) // reads

    for engine, fio_engine in _FIO_ENGINES.items():
        os.environ[ENGINE_VARIABLE] = engine
        for source, build in sources.items():
            ours, theirs = [], []
            with build(**options) as store:
                size = 1 << round(np.log2(turn(store)[1]))
                same = f"--bs={size}", f"--ioengine={fio_engine}", f"--iodepth={DEPTH}"
                for _ in range(5):
                    ours.append(turn(store)[0])
                    theirs.append(_fio(path, seconds / 5, "--rw=randread", *same)["iops"])
            rates = statistics.median(theirs), statistics.median(ours)
            lines.append([engine, source, size, *rates, rates[1] / rates[0]])
    del os.environ[ENGINE_VARIABLE]
    return lines


def _open_and_serve(path: Path, dram: str, direct: bool, seconds: float) -> list[object]:
    small = path.with_suffix(".small")
    with ts.Store({"t": np.zeros((8, model.DIM), np.float32)}, [ts.Tier("dram")]) as store:
        store.save(small)
    ts.Store.open(small, model.tiers("50%", direct=direct)).close()  # loads the compiled code
    small.unlink()
    model.drop_cache(path)
    start = time.perf_counter()
    with ts.Store.open(path, model.tiers(dram, direct=direct)) as store:
        opened = time.perf_counter()
        workload = model.Workload("skewed", store.tables["t0"].rows, None)
        while time.perf_counter() < opened + seconds:
            for table, name in enumerate(model.NAMES):
                store.lookup(name, workload.ids(table, 128 * model.BAG_SIZE).reshape(128, -1))
        stats, peak = store.stats(), read_counters(Path("/proc/self/status"))["VmHWM"]
    cached = int(subprocess.check_output(["fincore", "-bnro", "RES", path]))
    counted = stats.tiers["dram"].resident_bytes + stats.metadata_bytes
    return [opened - start, counted // MIB, peak // MIB, cached // MIB]


def opening(path: Path, seconds: float) -> Lines:
    """Open the save in a new process, and serve for a while. Reading it whole is fio's time."""
    large = "--rw=read", "--bs=1M", "--ioengine=libaio", "--iodepth=16"
    read_seconds = _fio(path, None, *large)["runtime"] / 1000
    lines = []
    for dram, direct, serves in (("0%", True, 0), ("5%", True, 2), ("5%", False, 0)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            took, *memory = pool.apply(_open_and_serve, (path, dram, direct, serves * seconds))
        lines.append([dram, direct, read_seconds, took, took / read_seconds, *memory])
    return lines


def cached(path: Path, seconds: float) -> Lines:
    """One table that is all in the page cache: the mapped tier's speed over torch's."""
    import torch

    torch.set_num_threads(1)
    ours, theirs = (model.map_rows(path)[1][0] for _ in range(2))
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only buffers
        weight = torch.from_numpy(theirs)
    a_page, rng, lines = mmap.PAGESIZE // model.ROW_BYTES, np.random.default_rng(0), []
    theirs[::a_page, 0].sum()
    options = {"tiers": model.tiers(0, direct=False)[1:], "threads": 1}
    with ts.Store({"t0": ours}, **options) as array, ts.Store.open(path, **options) as save:
        contenders = {
            "torch": lambda ids: torch.nn.functional.embedding_bag(
                torch.from_numpy(ids), weight, mode="sum"
            ),
            "array": partial(array.lookup, "t0"),
            "save": partial(save.lookup, "t0"),
        }
        for pool in 2 * list(contenders.values()):  # checks the save's blocks, then maps them
            pool(np.arange(0, len(ours), a_page)[None])
        for batch in (1, 16, 128, 2048):
            times = take_turns(
                contenders,
                lambda _, batch=batch: rng.integers(0, len(ours), (batch, model.BAG_SIZE)),
                rounds=max(int(5 * seconds), 1),
                calls=8,
                warmup_calls=2,
            )
            lines.append([batch, *(times["torch"] / times[name] for name in ("array", "save"))])
    return lines


def dlrm(path: Path, seconds: float) -> Lines:
    """A DLRM with MLPerf's dense layers on one thread, and a tenth of its rows in DRAM."""
    import torch

    from examples.dlrm import DLRM

    torch.set_num_threads(1)
    with torch.device("meta"):
        net = DLRM([1] * model.TABLES, [13, 512, 256, model.DIM], [1024, 1024, 512, 256, 1])
    for layers in (net.bot_l, net.top_l):
        for weights in layers.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(weights, std=0.01)
    batch, lines = 512, []
    features = torch.rand(batch, 13)

    def seconds_of(store: ts.Store, prefetches: bool, bag_size: int) -> float:
        """Time a batch of a steady stream: the first is not timed, and the last only hinted."""
        count, offsets = batch * bag_size, bag_size * np.arange(model.TABLES * batch + 1)
        stream = [
            np.hstack([workload.ids(table, count) for table in range(model.TABLES)])
            for _ in range(2 + 24 // min(bag_size, 6))
        ]
        ends = []
        for ids, coming in itertools.pairwise(stream):
            pooled = store.lookup_batch(ids, offsets)
            if prefetches:
                store.prefetch(coming, offsets)
            net.dense(features, [torch.from_numpy(pooled)])
            ends.append(time.perf_counter())
        internal.finish_prefetches(store)
        return float(np.diff(ends).mean())

    with (
        ts.Store.open(path, [ts.Tier("dram")], threads=1) as whole,
        ts.Store.open(path, model.tiers("10%"), threads=1) as tiered,
        torch.inference_mode(),
    ):
        contenders = (whole, False), (tiered, False), (tiered, True)
        workload = model.Workload("skewed", whole.tables["t0"].rows, None)
        for bag_size in (1, 3, 20):
            turns = [
                [seconds_of(*contender, bag_size) for contender in contenders]
                for _ in range(max(int(seconds), 1))
            ]
            dram, plain, prefetched = np.median(turns, axis=0)
            lines.append([bag_size, batch / dram, dram / plain, dram / prefetched])
    return lines
