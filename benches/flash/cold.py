"""Reads a second for uniform lookups on one thread, beside fio and another checkout."""

import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benches.flash import model

_FIO_ENGINES = {"io_uring": "io_uring", "aio": "libaio"}
_DEPTH, _TURNS = 128, 7

# Only the public API, so that it runs on any release. It takes a turn for each line of input.
_WORKER = """
import sys, time, numpy as np, tierstore as ts
path, source, rows, dim = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
options = dict(threads=1, interval_seconds=None)
tiers = [ts.Tier("flash", in_place=True, direct=True)]
if source == "save":
    store = ts.Store.open(path, tiers, **options)
else:
    store = ts.Store({f"t{t}": np.memmap(path, "f", "r", 4096 + 4 * t * rows * dim, (rows, dim))
                      for t in range(8)}, tiers, **options)
for line in sys.stdin:
    before, spent = store.stats().tiers["flash"], 0.0
    while spent < float(line):
        ids = np.random.default_rng().integers(0, rows, 8 * 128 * 20)
        start = time.perf_counter()
        store.lookup_batch(ids, np.arange(0, len(ids) + 1, 20))
        spent += time.perf_counter() - start
    print((store.stats().tiers["flash"].reads - before.reads) / spent, flush=True)
"""


def _fio(path: Path, engine: str, size_bytes: int, seconds: float) -> float:
    fixed = "--name=read --readonly --direct=1 --invalidate=0 --norandommap --rw=randread"
    command = ["fio", *fixed.split(), f"--filename={path}", f"--bs={size_bytes}", "--time_based"]
    command += [f"--ioengine={engine}", f"--iodepth={_DEPTH}", f"--runtime={int(1000 * seconds)}ms"]
    output = subprocess.check_output([*command, "--output-format=json"])
    return json.loads(output)["jobs"][0]["read"]["iops"]


def _start(checkout: Path, path: Path, source: str, engine: str) -> subprocess.Popen[str]:
    arguments = path.resolve(), source, str(model.table_rows(path)), str(model.DIM)
    return subprocess.Popen(
        [sys.executable, "-c", _WORKER, *arguments],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout), "TIERSTORE_FLASH_ENGINE": engine},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _turn(worker: subprocess.Popen[str], seconds: float) -> float:
    print(seconds, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def cold(options: Namespace) -> Iterator[dict[str, object]]:
    """A save's blocks are checked, and an array has no checksums."""
    checkouts = {"tierstore": Path(__file__).parents[2], "baseline": options.baseline}
    seconds = options.seconds / _TURNS
    for engine, fio_engine in _FIO_ENGINES.items():
        for source, size_bytes in (("array", model.ROW_BYTES), ("save", 4096)):
            workers = {
                n: _start(c, options.path, source, engine) for n, c in checkouts.items() if c
            }
            turns = [
                {name: _turn(worker, seconds) for name, worker in workers.items()}
                | {"fio": _fio(options.path, fio_engine, size_bytes, seconds)}
                for _ in range(1 + _TURNS)
            ][1:]
            for worker in workers.values():
                worker.communicate()
            rates = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
            ours = rates.pop("tierstore")
            line = {"engine": engine, "source": source, "reads/s": ours}
            yield line | {f"over {name}": ours / rate for name, rate in rates.items()}
