"""Four worker processes on one shared store: memory, speed, placement, and the cost of a reload.

    python -m benches.workers [--size 4GB] [--seconds 15] [--save FILE] [--parts PART ...]

Traffic is generated, and the second tier is emulated. It needs twice the size in memory and in
/dev/shm, and once on disk. With only two CPUs, one serves and the other is the owner's.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tierstore as ts
from benches.common import format_table, hardware_line, skewed_ids, take_turns
from tierstore._base.sizes import parse_size

WORKERS, TABLES, DIM, BAG = 4, 4, 64, 20
TIERS = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
SERVING_BATCH, LOOKUPS_A_SECOND = 64, 2_000_000
SPEED_CASES = [(2048, "uniform"), (2048, "skewed"), (1, "skewed")]
PARTS = "against_private", "memory", "reloads"
Line = tuple[str, float, str]
"""What was measured, the figure, and its target."""

# Each process's own.
stores: dict[str, ts.Store] = {}
events: list[Event] = []


def write_save(path: Path, size_bytes: int) -> None:
    """Save equal tables of fp32 rows."""
    row = np.random.default_rng(0).random(DIM, np.float32)
    weights = np.broadcast_to(row, (size_bytes // TABLES // row.nbytes, DIM))
    with ts.Store({f"t{table}": weights for table in range(TABLES)}, TIERS) as store:
        store.save(path)


def open_store(key: str, path: Path, share: str | None = None) -> int:
    """Build a store in this process, with the default policy, and return the size of its rows."""
    stores[key] = ts.Store.open(path, TIERS, share=share, threads=1)
    return stores[key].stats().resident_bytes


def attach(name: str) -> None:
    """Attach this process."""
    stores["attached"] = ts.Store.attach(name, threads=1)


def new_batch(rng: np.random.Generator, batch: int, ids: str = "skewed") -> tuple[Any, Any]:
    """Return fresh ids, and their offsets, for all tables."""
    rows, count = next(iter(stores.values())).tables["t0"].rows, TABLES * batch * BAG
    indices = skewed_ids(rng, rows, count) if ids == "skewed" else rng.integers(rows, size=count)
    return indices, np.arange(0, count + 1, BAG)


def serve(key: str, seconds: float, first: int = 0, step: int = 1) -> None:
    """Make some of a numbered series of calls, at an even pace."""
    calls = range(first, int(seconds * LOOKUPS_A_SECOND / (TABLES * SERVING_BATCH * BAG)), step)
    started = time.monotonic()
    for done, call in enumerate(calls):
        time.sleep(max(started + seconds * done / len(calls) - time.monotonic(), 0))
        stores[key].lookup_batch(*new_batch(np.random.default_rng(call), SERVING_BATCH))


def dram_percent(key: str) -> float:
    """Count how many further lookups the present placement would serve from DRAM."""
    ids = new_batch(np.random.default_rng([1, 1]), 16384)[0].reshape(TABLES, -1)
    tiers = [stores[key].placement(f"t{table}")[ids[table]] for table in range(TABLES)]
    return 100 * float(np.mean(np.equal(tiers, 0)))


def speed_ratio(batch: int, ids: str) -> float:
    """Return the attached store's speed as a share of the private one's, in this process."""
    rng = np.random.default_rng([2, batch])
    contenders = {key: lambda each, s=store: s.lookup_batch(*each) for key, store in stores.items()}
    calls = 3 if batch > 1 else 200
    seconds = take_turns(contenders, lambda _: new_batch(rng, batch, ids), rounds=30, calls=calls)
    return seconds["private"] / seconds["attached"]


def memory_bytes(file: str, field: str) -> int:
    """Return one of the kernel's counts for this process."""
    return 1024 * int(
        re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[0]
    )


def time_calls() -> NDArray[np.float64]:
    """Call without a pause until told to stop. Returns when each call began and ended."""
    rng, times = np.random.default_rng([3, 3]), []
    while not events[0].is_set():
        batch, began = new_batch(rng, SERVING_BATCH), time.monotonic()
        stores["attached"].lookup_batch(*batch)
        times.append((began, time.monotonic()))
    return np.array(times)


def reload(path: Path, atomic: bool) -> tuple[float, float, int]:
    """Return when a reload began and ended, and how much more memory it took at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = memory_bytes("status", "VmRSS"), time.monotonic()
    stores["owned"].reload(path, atomic=atomic)
    return began, time.monotonic(), memory_bytes("status", "VmHWM") - before


def _keep_event(event: Event) -> None:
    events.append(event)


class Deployment:
    """An owner and its workers, each a fresh process."""

    def __init__(self, stack: contextlib.ExitStack, save: Path) -> None:
        self._stack, self._save, self._name = stack, save, f"benchmark-{os.getpid()}"
        self._context = multiprocessing.get_context("spawn")
        self._stop = self._context.Event()
        self._owner, *self._workers = (self._new_process() for _ in range(1 + WORKERS))
        self.row_bytes = self._owner.submit(open_store, "owned", save, self._name).result()
        for future in [worker.submit(attach, self._name) for worker in self._workers]:
            future.result()

    def against_private(self, seconds: float) -> list[Line]:
        """Give the workers between them, and one private store, the very same calls."""
        with self._new_process() as alone:
            alone.submit(open_store, "private", self._save).result()
            serving = alone.submit(serve, "private", seconds)
            self._serve(seconds)
            serving.result()
            alone.submit(attach, self._name).result()
            shared, private = alone.map(dram_percent, ["attached", "private"])
            lines = [
                ("% of lookups from DRAM, one process", private, ""),
                (f"% of lookups from DRAM, {WORKERS} workers", shared, "within 2 of that"),
            ]
            for batch, ids in SPEED_CASES:
                ratio = alone.submit(speed_ratio, batch, ids).result()
                lines.append((f"attached / private speed, batch {batch}, {ids}", ratio, ">= 0.95"))
        return lines

    def memory(self, seconds: float) -> list[Line]:
        """After some traffic, add up proportional set sizes, in which a shared page counts once."""
        self._serve(seconds / 2)
        owner, *workers = (
            process.submit(memory_bytes, "smaps_rollup", "Pss").result()
            for process in (self._owner, *self._workers)
        )
        bound = 1.05 * self.row_bytes + 150e6 * (1 + WORKERS)
        total = (owner + sum(workers)) / 1e6
        return [(f"MB (PSS) of the owner and {WORKERS} workers", total, f"<= {bound / 1e6:,.0f}")]

    def reloads(self, seconds: float) -> list[Line]:
        """Reload each way while one worker calls. The usual p99 is of the time between reloads."""
        calling, runs = self._workers[0].submit(time_calls), {}
        try:
            time.sleep(seconds / 5)
            for kind in "streamed", "atomic":
                runs[kind] = self._owner.submit(reload, self._save, kind == "atomic").result()
                time.sleep(seconds / 5)
        finally:
            self._stop.set()
        began, ended = calling.result().T
        during = {kind: (ended > run[0]) & (began < run[1]) for kind, run in runs.items()}
        is_usual, latencies = ~np.any(list(during.values()), axis=0), ended - began
        usual = float(np.percentile(latencies[is_usual], 99))
        lines = [
            ("usual p99 of a call, ms", 1e3 * usual, ""),
            ("usual slowest call, ms", 1e3 * float(latencies[is_usual].max()), ""),
        ]
        for kind, (start, end, more_bytes) in runs.items():
            own = latencies[during[kind]]
            lines += [
                (f"{kind} reload: seconds", end - start, ""),
                (f"{kind} reload: MB more", more_bytes / 1e6, "<= 128" * (kind == "streamed")),
                (f"{kind} reload: p99 / usual", float(np.percentile(own, 99)) / usual, "<= 2"),
                (f"{kind} reload: slowest call, ms", 1e3 * float(own.max()), ""),
            ]
        return lines

    def _serve(self, seconds: float) -> None:
        futures = [
            worker.submit(serve, "attached", seconds, number, WORKERS)
            for number, worker in enumerate(self._workers)
        ]
        for future in futures:
            future.result()

    def _new_process(self) -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, self._context, _keep_event, (self._stop,))
        return self._stack.enter_context(process)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="4GB", help="of all rows, unless the save exists")
    parser.add_argument("--seconds", type=float, default=15, help="of traffic in a part")
    parser.add_argument("--save", type=Path, help="where to keep the model for further runs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    print(f"Measured on {hardware_line()}")
    size_bytes = parse_size("--size", options.size)
    with contextlib.ExitStack() as stack:
        save = options.save or Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir=".")), "model"
        )
        if not save.exists():
            write_save(save, size_bytes)
        deployment = Deployment(stack, save)
        print(f"{deployment.row_bytes / 1e6:,.0f} MB of rows: {TABLES} tables of fp32 x {DIM}")
        for part in options.parts:
            lines = getattr(deployment, part)(options.seconds)
            print(format_table(["what", "figure", "target"], lines), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
