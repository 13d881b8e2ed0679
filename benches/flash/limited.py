"""A direct tier beside torch on a mapping of the same file, under the same memory limit.

Each contender is a process in a memory cgroup of its own, which it joins after its imports. Both
are warmed from the same earlier ids: the store takes them as heat, and torch's page cache is filled
with their hottest pages. They then take turns on the ids that follow.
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
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.flash import model
from tierstore._base.sizes import MIB
from tierstore._store import internal
from tierstore._store.saving import read_store

BATCHES = (128, 1024)
ADVICE = {"normal": mmap.MADV_NORMAL, "random": mmap.MADV_RANDOM}
# What the store needs beside its rows: for each page, and for the flash buffers and an epoch.
_BYTES_A_PAGE, _BUFFER_BYTES = 10, 160 * MIB
# Pages on their way up are held twice, so an epoch may move only so much.
_MIGRATION_BUDGET = "16MiB"
# Pools a table's bags; and counts the reads of the disk so far.
Contender = tuple[Callable[[int, np.ndarray], np.ndarray], Callable[[], int]]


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


def _torch(
    path: Path, heat: np.ndarray, limit_bytes: int, threads: int, join: Callable[[], None]
) -> Contender:
    import torch

    mapping, rows = model.map_rows(path)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only buffers
        weights = torch.from_numpy(rows)
    page_heat = heat.reshape(-1, mmap.PAGESIZE // model.ROW_BYTES).sum(axis=1)
    hottest = np.argsort(-page_heat, kind="stable")[: int(0.9 * limit_bytes) // mmap.PAGESIZE]

    def pool(table: int, ids: np.ndarray) -> np.ndarray:
        bags = torch.nn.functional.embedding_bag(torch.from_numpy(ids), weights[table], mode="sum")
        return bags.numpy()

    torch.set_num_threads(threads)
    join()
    seconds, rng = {}, np.random.default_rng(0)
    for name, advice in ADVICE.items():
        mapping.madvise(advice)
        start = time.perf_counter()
        pool(0, rng.integers(0, rows.shape[1], (16, model.BAG_SIZE)))
        seconds[name] = time.perf_counter() - start
        mapping.madvise(mmap.MADV_DONTNEED)
        model.drop_cache(path)
    print("torch's seconds for 320 cold ids, by advice:", seconds)
    mapping.madvise(ADVICE[min(seconds, key=seconds.__getitem__)])
    for page in hottest[::-1].tolist():
        mapping.madvise(mmap.MADV_WILLNEED, model.HEADER_BYTES + page * mmap.PAGESIZE, 1)
    rows.reshape(len(page_heat), -1)[hottest[::-1], 0].sum()
    return pool, lambda: resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def _tierstore(
    path: Path, heat: np.ndarray, limit_bytes: int, threads: int, join: Callable[[], None]
) -> Contender:
    own = [ts.Tier("dram", "50%"), ts.Tier("flash", path=path.parent)]
    with ts.Store({"t": np.zeros((8, model.DIM), np.float32)}, own) as compiled:
        compiled.gather("t", [7])
        compiled.rebalance()
    join()
    dram = max(limit_bytes - _BYTES_A_PAGE * heat.size - _BUFFER_BYTES, 0)
    options = {"heat": heat.ravel(), "threads": threads, "migration_budget": _MIGRATION_BUDGET}
    with read_store(path, direct=True) as saved:
        store = internal.assemble(saved.tables, model.tiers(dram), "cxl-aware", **options)
    print(f"tierstore's DRAM tier: {dram // MIB} MiB")
    return (
        lambda table, ids: store.lookup(model.NAMES[table], ids),
        lambda: store.stats().tiers["flash"].reads,
    )


def _serve(
    name: str, pipe: Connection, group: Path, path: Path, limit_bytes: int, threads: int
) -> None:
    workload = pipe.recv()
    heat = workload.history()

    def join() -> None:
        (group / "cgroup.procs").write_text(str(os.getpid()))

    build = {"torch": _torch, "tierstore": _tierstore}[name]
    pool, reads = build(path, heat, limit_bytes, threads, join)
    pipe.send(pool(3, np.arange(4 * model.BAG_SIZE).reshape(4, -1) * 97))
    tables = itertools.cycle(range(model.TABLES))
    while turn := pipe.recv():
        (batch, seconds), times, before = turn, [], reads()
        while sum(times) < seconds:
            ids = workload.ids(table := next(tables), batch * model.BAG_SIZE).reshape(batch, -1)
            start = time.perf_counter()
            pool(table, ids)
            times.append(time.perf_counter() - start)
        pipe.send((times, reads() - before))


def compare(
    path: Path, workload: model.Workload, limit_bytes: int, threads: int, seconds: float
) -> list[list[object]]:
    """Return, for each batch size: each contender's figures, and the ratio of their mean times."""
    pipes = {}
    model.drop_cache(path)
    with contextlib.ExitStack() as stack:
        for name in ("torch", "tierstore"):
            group = stack.enter_context(memory_group(name, limit_bytes))
            pipes[name], theirs = multiprocessing.Pipe()
            arguments = name, theirs, group, path, limit_bytes, threads
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes[name].send(workload)
        np.testing.assert_allclose(*(pipe.recv() for pipe in pipes.values()), rtol=1e-5)
        times, reads = collections.defaultdict(list), collections.Counter()
        for _, batch, name in itertools.product(range(3), BATCHES, pipes):
            pipes[name].send((batch, seconds * (2 if name == "torch" else 1) / 3))
            more_times, more_reads = pipes[name].recv()
            times[batch, name] += more_times
            reads[batch, name] += more_reads
    lines = []
    for batch in BATCHES:
        cells: list[object] = [batch]
        for name in pipes:
            ms = 1e3 * np.array(times[batch, name])
            ids = len(ms) * batch * model.BAG_SIZE
            cells += [len(ms), reads[batch, name] / ids, *np.percentile(ms, [50, 99])]
        lines.append([*cells, np.mean(times[batch, "torch"]) / np.mean(times[batch, "tierstore"])])
    return lines
