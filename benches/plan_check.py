"""Holds a replay's predictions against a store on this machine's disk.

python -m benches.plan_check FOLDER

It calibrates the machine, records a store that has every row in DRAM, and predicts from that
recording what a direct flash tier will do. Then it serves new ids from such a tier. One thread
serves requests that arrive at random, and a request's latency runs from its arrival. The ids are
generated; the disk and the times are real.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import format_table, hardware_line, skewed_ids
from tierstore._cli.app import run
from tierstore.hardware import load_profile

DIM, SAMPLES, BAG_IDS = 128, 16, 16
OPTIONS = {"policy": "frequency", "interval_seconds": 0.5, "threads": 1}
WARMUP = 0.25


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="on the disk to measure")
    parser.add_argument("--rows", type=int, default=1 << 20)
    parser.add_argument("--dram", nargs="+", default=["0.2%", "2%", "20%"])
    parser.add_argument("--loads", nargs="+", type=float, default=[2000, 6000], help="samples/s")
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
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


if __name__ == "__main__":
    main()
