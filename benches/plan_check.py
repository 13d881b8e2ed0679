"""Holds the predictions of `replay` and `plan` against a store on this machine's disk.

python -m benches.plan_check latency|memory FOLDER

latency: it calibrates the machine, records a store that has every row in DRAM, and predicts from
that recording what a direct flash tier will do. Then it serves new ids from such a tier. One thread
serves requests that arrive at random, and a request's latency runs from its arrival.

memory: a new process serves a table in a sparse file. The growth of its resident memory, from
after a first tiny store, is held against the total DRAM that `plan` counts for that setting.

The ids are generated; the disk, the times and the memory are real.
"""

import argparse
import contextlib
import io
import itertools
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import format_table, hardware_line, skewed_ids
from benches.resident_memory import in_fresh_process
from tierstore._base.sizes import MIB, format_size
from tierstore._cli.app import run
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Settings
from tierstore.hardware import load_profile

DIM, SAMPLES, BAG_IDS = 128, 16, 16
OPTIONS = {"policy": "frequency", "interval_seconds": 0.5, "threads": 1}
WARMUP = 0.25
# Rows, their dimension, and the DRAM tier.
MEMORY_CASES = [
    (1 << 21, 128, "16MiB"),
    (1 << 24, 128, "64MiB"),
    (1 << 24, 16, "64MiB"),
    (48 * 2**30 // 160, 40, "256MiB"),
]
MEMORY_EPOCHS = 6


def serve(store, rows, load, seconds, random):
    """Return the latencies in ms, and DRAM's share of the lookups, after the warm-up."""
    count = round(seconds * load / SAMPLES)
    requests = skewed_ids(random, rows, count * SAMPLES * BAG_IDS).reshape(count, -1)
    offsets = np.arange(0, SAMPLES * BAG_IDS + 1, BAG_IDS)
    arrivals = time.perf_counter() + np.sort(random.uniform(0, seconds, count))
    latencies, first = np.zeros(count), round(WARMUP * count)
    for index, (ids, arrival) in enumerate(zip(requests, arrivals, strict=True)):
        if index == first:
            before = store.stats()
        # Sleeping lets the store's epochs run. The time by which it overshoots is no latency.
        if (early := arrival - time.perf_counter()) > 0:
            time.sleep(early)
            arrival = time.perf_counter()
        store.lookup_batch(ids, offsets)
        latencies[index] = time.perf_counter() - arrival
    after = store.stats()
    from_dram = after.tiers["dram"].lookups - before.tiers["dram"].lookups
    return latencies[first:] * 1000, from_dram / (after.lookups - before.lookups)


def check_latency(args):
    random, lines = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        flags = f"--threads 1 --seconds {args.seconds / 8} --size {args.rows * DIM * 4}".split()
        with contextlib.redirect_stdout(io.StringIO()):
            run(
                [
                    "calibrate",
                    "--tier",
                    f"flash={folder}",
                    "--output",
                    f"{folder}/host.toml",
                    *flags,
                ]
            )
        profile = load_profile(folder / "host.toml")
        weights = {"t": random.random((args.rows, DIM), np.float32)}
        with ts.Store(weights, [ts.Tier("dram")], **OPTIONS) as store:
            store.lookup_batch([0], [0, 1])
            for load in args.loads:
                with store.record(folder / f"{load}.parquet"):
                    serve(store, args.rows, load, args.seconds, random)
        for load, dram in itertools.product(args.loads, args.dram):
            (predicted,) = ts.replay(
                folder / f"{load}.parquet",
                policies=OPTIONS["policy"],
                dram=dram,
                hardware=profile,
                warmup=WARMUP,
                dry=True,
            ).results
            tiers = [ts.Tier("dram", dram), ts.Tier("flash", path=folder)]
            with ts.Store(weights, tiers, **OPTIONS) as store:
                store.lookup_batch([args.rows - 1], [0, 1])
                latencies, share = serve(store, args.rows, load, args.seconds, random)
            p50, p99 = np.percentile(latencies, [50, 99])
            modelled = predicted.modelled.request_latency_ms
            lines.append(
                [
                    f"{load:,.0f}",
                    dram,
                    f"{predicted.lookup_share['dram']:.1%} / {share:.1%}",
                    f"{modelled.p50:.2f} / {p50:.2f}",
                    f"{p50 / modelled.p50 - 1:+.0%}",
                    f"{modelled.p99:.2f} / {p99:.2f}",
                    f"{p99 / modelled.p99 - 1:+.0%}",
                ]
            )
    print(hardware_line(), profile.tiers[-1], "Each pair is predicted / measured.", sep="\n")
    headers = ["samples/s", "DRAM", "from DRAM", "p50 ms", "error", "p99 ms", "error"]
    print(format_table(headers, lines))


def resident_bytes():
    """Return the process's memory, without the mapped files of its libraries."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))


def measure_memory(folder, rows, dim, dram):
    """Return the bytes that `plan` counts, that the store reports, and that the process gains."""

    def open_and_serve(rows, dram):
        np.lib.format.open_memmap(path := folder / f"{rows}.npy", "w+", np.float32, (rows, dim))
        tiers = [ts.Tier("dram", dram), ts.Tier("flash", in_place=True)]
        options = OPTIONS | {"interval_seconds": None}
        store = ts.Store({"t": np.load(path, mmap_mode="r")}, tiers, **options)
        for _ in range(MEMORY_EPOCHS):
            for _ in range(min(rows // 4096, 16)):
                store.lookup("t", skewed_ids(random, rows, 4096).reshape(-1, BAG_IDS))
            store.rebalance()
        return store

    random = np.random.default_rng(0)
    open_and_serve(4096, "10%").close()
    before = resident_bytes()
    with open_and_serve(rows, dram) as store:
        grown, stats = resident_bytes() - before, store.stats()
    (log := folder / "ids.csv").write_text("t\n0\n")
    trace = ts.traces.open_trace(log, tables={"t": {"rows": rows, "dim": dim}})
    scenario = Scenario.of(trace, Settings(dram=dram, tiers={"flash": None}))
    planned = scenario.capacities_bytes[0] + scenario.metadata_bytes
    return planned, stats.tiers["dram"].resident_bytes + stats.overhead_bytes, grown


def check_memory(args):
    lines = []
    for rows, dim, dram in MEMORY_CASES:
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            sizes = in_fresh_process(measure_memory, Path(name), rows, dim, dram)
        model = format_size(4 * rows * dim)
        error = f"{sizes[0] / sizes[-1] - 1:+.0%}"
        lines.append([model, 4 * dim, dram, *(f"{size / MIB:.1f}" for size in sizes), error])
    headers = ["table", "row bytes", "DRAM tier", "plan MiB", "stats MiB", "process MiB", "error"]
    print(format_table(headers, lines))


def main():
    checks = {"latency": check_latency, "memory": check_memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", help="on the disk to measure")
    parser.add_argument("--rows", type=int, default=1 << 20)
    parser.add_argument("--dram", nargs="+", default=["0.2%", "2%", "20%"])
    parser.add_argument("--loads", nargs="+", type=float, default=[2000, 6000], help="samples/s")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    checks[args.check](args)


if __name__ == "__main__":
    main()
