"""A flash tier beside three rivals on the same file, under the same memory limit.

The rivals are torch on a mapping advised ``MADV_RANDOM``, the same with ``MADV_WILLNEED`` on each
call's rows first, and tierstore with no DRAM tier. Each contender is a process in a memory cgroup
of its own, which it joins after its imports. All are warmed from the same earlier ids, as many as
the model has rows: a store takes them as heat, and the page cache is filled with their hottest
pages. The two mappings share that cache, and so take their turns in one process.
"""

import collections
import contextlib
import itertools
import mmap
import multiprocessing
import os
import resource
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import tierstore as ts
from benches.flash import model
from tierstore._base.sizes import MIB, parse_size
from tierstore._store import internal
from tierstore._store.saving import read_store

BATCHES = (128, 1024)
# What the store needs beside its rows: for each page in memory, and for its buffers and an epoch.
_BYTES_A_PAGE, _FIXED_BYTES = 64, 64 * MIB
# For each name, a function that pools a table's bags; and one that counts the disk's reads so far.
Contenders = tuple[dict[str, Callable[[int, np.ndarray], np.ndarray]], Callable[[], int]]


@contextlib.contextmanager
def memory_group(name: str, limit_bytes: int) -> Iterator[Path]:
    """Yield a new cgroup of version 1 or 2 under this process's own. It needs privileges."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_old = "memory" in own
    parent = f"memory/{own['memory']}" if is_old else f"./{Path(own['']).parent}"
    group = Path("/sys/fs/cgroup", parent, f"tierstore-bench-{os.getpid()}-{name}")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_old else "memory.max")).write_text(str(limit_bytes))
        (group / ("memory.swappiness" if is_old else "memory.swap.max")).write_text("0")
        yield group
    finally:
        group.rmdir()


def dram_bytes(path: Path, limit_bytes: int) -> int:
    """Return the DRAM tier that fits a limit, beside the save's checksums."""
    room_bytes = limit_bytes - _FIXED_BYTES - path.stat().st_size // 1024
    return max(room_bytes, 0) * model.ROW_BYTES // (model.ROW_BYTES + _BYTES_A_PAGE)


def _torch(path: Path, heat: np.ndarray, limit_bytes: int, join: Callable[[], None]) -> Contenders:
    import torch

    mapping, rows = model.map_rows(path)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only buffers
        weights = torch.from_numpy(rows)
    a_page = mmap.PAGESIZE // model.ROW_BYTES
    page_heat = heat.reshape(-1, a_page).sum(axis=1)
    hottest = np.argsort(-page_heat, kind="stable")[: int(0.9 * limit_bytes) // mmap.PAGESIZE]

    def request(pages: np.ndarray) -> None:
        for offset in (model.HEADER_BYTES + pages * mmap.PAGESIZE).tolist():
            mapping.madvise(mmap.MADV_WILLNEED, offset, 1)

    def pool(table: int, ids: np.ndarray) -> np.ndarray:
        bags = torch.nn.functional.embedding_bag(torch.from_numpy(ids), weights[table], mode="sum")
        return bags.numpy()

    def request_and_pool(table: int, ids: np.ndarray) -> np.ndarray:
        request(np.unique((table * rows.shape[1] + ids) // a_page))
        return pool(table, ids)

    def reads() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 // mmap.PAGESIZE

    torch.set_num_threads(1)
    join()
    mapping.madvise(mmap.MADV_RANDOM)
    request(hottest[::-1])
    rows.reshape(len(page_heat), -1)[hottest[::-1], 0].sum()
    return {"mapping": pool, "willneed": request_and_pool}, reads


def _tierstore(
    path: Path, heat: np.ndarray, limit_bytes: int, join: Callable[[], None]
) -> Contenders:
    """With a limit of 0 it has no DRAM tier."""
    own = [ts.Tier("dram", "50%"), ts.Tier("flash", path=path.parent)]
    with ts.Store({"t": np.zeros((8, model.DIM), np.float32)}, own) as compiled:
        compiled.gather("t", [7])
        compiled.rebalance()
    join()
    tiers = model.tiers(dram_bytes(path, limit_bytes))[0 if limit_bytes else 1 :]
    with read_store(path, direct=True) as saved:
        by_table = model.heat_of(heat)
        store = internal.assemble(saved.tables, tiers, "cxl-aware", heat=by_table, threads=1)

    def pool(table: int, ids: np.ndarray) -> np.ndarray:
        return store.lookup(model.NAMES[table], ids)

    name = "tierstore" if limit_bytes else "no DRAM tier"
    return {name: pool}, lambda: store.stats().tiers["flash"].reads


def _serve(build: Callable[..., Contenders], pipe: Connection, group: Path, *given: Any) -> None:
    path, limit_bytes, workload = given

    def join() -> None:
        (group / "cgroup.procs").write_text(str(os.getpid()))

    pools, reads = build(path, workload.history(), limit_bytes, join)
    ids = np.arange(4 * model.BAG_SIZE).reshape(4, -1) * 97
    pipe.send({name: pool(3, ids) for name, pool in pools.items()})
    tables = itertools.cycle(range(model.TABLES))
    while turn := pipe.recv():
        (name, batch, seconds), times, before = turn, [], reads()
        while sum(times) < seconds:
            ids = workload.ids(table := next(tables), batch * model.BAG_SIZE).reshape(batch, -1)
            start = time.perf_counter()
            pools[name](table, ids)
            times.append(time.perf_counter() - start)
        pipe.send((times, reads() - before))


def _compare(
    path: Path, workload: model.Workload, limit_bytes: int, seconds: float
) -> Iterator[dict[str, object]]:
    builds = (_torch, limit_bytes), (_tierstore, 0), (_tierstore, limit_bytes)
    model.drop_cache(path)
    with contextlib.ExitStack() as stack:
        ends, pipes, answers = [], {}, []
        for number, (build, own_bytes) in enumerate(builds):
            group = stack.enter_context(memory_group(str(number), limit_bytes))
            ours, theirs = multiprocessing.Pipe()
            arguments = build, theirs, group, path, own_bytes, workload
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            ends.append(ours)
        for pipe in ends:
            for name, answer in pipe.recv().items():
                pipes[name] = pipe
                answers.append(answer)
                np.testing.assert_allclose(answer, answers[0], rtol=1e-5)
        times, reads = collections.defaultdict(list), collections.Counter()
        for turn, batch, name in itertools.product(range(4), BATCHES, pipes):
            pipes[name].send((name, batch, seconds / 3))
            more_times, more_reads = pipes[name].recv()
            if turn:
                times[batch, name] += more_times
                reads[batch, name] += more_reads
    for batch, name in itertools.product(BATCHES, pipes):
        ms = 1e3 * np.array(times[batch, name])
        yield {
            "batch": batch,
            "contender": name,
            "calls": len(ms),
            "reads an id": reads[batch, name] / (len(ms) * batch * model.BAG_SIZE),
            "median ms": np.median(ms),
            "p99 ms": np.percentile(ms, 99),
            "tierstore's speed-up": np.median(ms) / np.median(times[batch, "tierstore"]) / 1e3,
        }


def limited(options: Namespace) -> Iterator[dict[str, object]]:
    """Compare the contenders at each limit, on each kind of ids."""
    for limit, ids in itertools.product(options.limits, options.ids):
        limit_bytes = parse_size("--limits", limit, total_bytes=options.size_bytes)
        workload = model.Workload(ids, model.table_rows(options.path), options.data)
        share = dram_bytes(options.path, limit_bytes) / limit_bytes
        setting = {"limit": limit, "holds rows": share, "ids": ids}
        for line in _compare(options.path, workload, limit_bytes, options.seconds):
            yield setting | line
