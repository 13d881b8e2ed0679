"""The measurements. Each yields records, which are plain JSON."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tierstore as ts
from benches.common import skewed_ids
from benches.pooling.contest import CONTENDERS, Entry, run_case
from benches.pooling.limit import limit_entries
from benches.pooling.weights import Weights
from benches.pooling.workloads import BASIC, LARGE_BATCH, MATRIX, Workload

SECTIONS = ("matrix", "threading", "sampling", "share", "basic", "start")
SAMPLING_DTYPES = ("fp32", "int8")

Record = dict[str, Any]

_SHARE_WORKLOAD = Workload("1m-64", 64, (1_000_000,), (40,))
_FIRST_RESULT = """
import numpy as np, tierstore as ts
tiers = [ts.Tier("dram", "20%"), ts.Tier("slow", emulated=True)]
store = ts.Store({"t": np.ones((10_000, 128), np.float32)}, tiers)
print(store.lookup("t", np.arange(40), np.array([0]))[0, 0], flush=True)
"""


@dataclass(frozen=True)
class Selection:
    """Which cases to run, and for how long."""

    sections: tuple[str, ...]
    workloads: tuple[str, ...]
    dtypes: tuple[str, ...]
    ids: tuple[str, ...]
    batches: tuple[int, ...]
    threads: tuple[int, ...]
    contenders: tuple[str, ...] = CONTENDERS
    rounds: int = 7
    share_seconds: float = 15.0


def measure(chosen: Selection) -> Iterator[Record]:
    """Run the chosen sections."""
    if "start" in chosen.sections:
        yield {"section": "start"} | _start()
    for workload in (w for w in MATRIX if w.name in chosen.workloads):
        for dtype in chosen.dtypes:
            weights = Weights(workload, dtype)
            for name, section in _ON_EACH_FORMAT.items():
                if name in chosen.sections:
                    yield from ({"section": name} | record for record in section(weights, chosen))
    if "basic" in chosen.sections:
        for workload in BASIC:
            yield {"section": "basic"} | _basic(Weights(workload, "fp32"), chosen)
    if "share" in chosen.sections:
        yield {"section": "share"} | _share(Weights(_SHARE_WORKLOAD, "fp32"), chosen)


def _matrix(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Every contender, with tierstore at its defaults."""
    counts = chosen.threads if "tierstore" in chosen.contenders else ()
    settings = {f"auto on {count}": {"threads": count} for count in counts}
    others = [_entries(name, weights, chosen.threads) for name in chosen.contenders]
    with _store_entries(weights, settings) as entries:
        entries += [entry for group in others for entry in group]
        for ids in chosen.ids:
            for batch in chosen.batches:
                # A module adds a fixed time to its operator's, which only a small call shows.
                field = [e for e in entries if batch == 1 or e.contender != "fbgemm-module"]
                yield run_case(field, weights, ids, batch, chosen.rounds)


def _threading(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Batch against table threading. On one thread both are the serial kernel of the matrix."""
    if (count := max(chosen.threads)) == 1:
        return
    settings = {kind: {"threads": count, "threading": kind} for kind in ("batch", "table")}
    with _store_entries(weights, settings) as entries:
        for ids in chosen.ids:
            for batch in chosen.batches:
                yield run_case(entries, weights, ids, batch, chosen.rounds)


def _sampling(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Default sampling against none, on uniform ids, where no placement can pay it back."""
    if weights.dtype not in SAMPLING_DTYPES:
        return
    settings = {"sampled": {"threads": 1}, "unsampled": {"threads": 1, "sample_rate": 0}}
    with _store_entries(weights, settings) as entries:
        wall, background = time.perf_counter(), _background_seconds()
        # A difference of a percent or two takes many more rounds to see.
        record = run_case(entries, weights, "uniform", LARGE_BATCH, 4 * chosen.rounds)
        cores = (_background_seconds() - background) / (time.perf_counter() - wall)
    yield record | {"background_cores": cores}


_ON_EACH_FORMAT = {"matrix": _matrix, "threading": _threading, "sampling": _sampling}


def _basic(weights: Weights, chosen: Selection) -> Record:
    """One fp32 table on one thread, against torch alone."""
    with _store_entries(weights, {"auto on 1": {"threads": 1}}) as entries:
        entries += _entries("torch", weights, (1,))
        return run_case(entries, weights, "uniform", LARGE_BATCH, 2 * chosen.rounds)


def _share(weights: Weights, chosen: Selection) -> Record:
    """The lookups that DRAM serves after steady skewed traffic, sampled by default and in full."""
    # Each batch is drawn anew: a policy could learn a ring of ids by heart.
    rng, (rows,), shares = np.random.default_rng(0), weights.workload.rows, {}
    offsets = np.arange(LARGE_BATCH + 1) * weights.workload.lookups(1)
    with _store(weights, threads=1) as default, _store(weights, threads=1, sample_rate=1) as full:
        deadline, lookups = time.monotonic() + chosen.share_seconds, 0
        while time.monotonic() < deadline:
            indices = skewed_ids(rng, rows, offsets[-1])
            lookups += len(indices)
            for store in (default, full):
                store.lookup_batch(indices, offsets)
        unseen = skewed_ids(rng, rows, 1_000_000)
        for name, store in {"default": default, "full": full}.items():
            shares[name] = float(np.mean(store.placement("t0")[unseen] == 0))
    return {"seconds": chosen.share_seconds, "lookups": lookups, "dram_share": shares}


def _start() -> Record:
    """The time from starting Python to the first result, once the compile cache is warm."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        command = [sys.executable, "-c", _FIRST_RESULT]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            answer = child.stdout.readline()
            seconds.append(time.perf_counter() - started)
        if answer.strip() != "40.0":
            raise RuntimeError(f"a new process answered {answer!r}, not 40.0")
    return {"seconds": statistics.median(seconds[1:])}


def _entries(contender: str, weights: Weights, threads: tuple[int, ...]) -> list[Entry]:
    if contender == "tierstore":
        return []
    if contender == "limit":
        return limit_entries(weights, threads)
    from benches.pooling.peers import peer_entries  # torch takes seconds to import

    # A peer that is allowed several threads may still be at its best on one.
    return peer_entries(contender, weights, sorted({1, *threads}))


def _store(weights: Weights, **options: Any) -> "ts.Store":
    tables = {
        f"t{i}": ts.Table.from_packed(
            rows, dim=weights.workload.dim, dtype=weights.dtype, layout="torch"
        )
        for i, rows in enumerate(weights.on_huge_pages.tables)
    }
    return ts.Store(tables, [ts.Tier("dram", "20%"), ts.Tier("slow", emulated=True)], **options)


@contextlib.contextmanager
def _store_entries(
    weights: Weights, settings: Mapping[str, dict[str, Any]]
) -> Iterator[list[Entry]]:
    with contextlib.ExitStack() as stack:
        entries = []
        for name, options in settings.items():
            store = stack.enter_context(_store(weights, **options))
            entries.append(
                Entry(
                    "tierstore",
                    name,
                    options["threads"],
                    lambda batch: (batch.indices, batch.offsets),
                    lambda bags, store=store: store.lookup_batch(*bags),
                )
            )
        yield entries


def _background_seconds() -> float:
    return time.process_time() - time.thread_time()
