"""The measurements. Each yields records, which are plain JSON."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tierstore as ts
from benches.common import skewed_ids
from benches.pooling.contest import CONTENDERS, Entry, run_case
from benches.pooling.limit import limit_entries
from benches.pooling.weights import Weights
from benches.pooling.workloads import (
    CANDIDATES,
    DIMENSIONS,
    GATHERS,
    LARGE_BATCH,
    MATRIX,
    RANKING,
    TRACE,
    TRACE_NAME,
    Traffic,
    Workload,
    trace_traffic,
    traffic,
)
from tierstore._store import internal

SECTIONS = (
    *("matrix", "dimensions", "trace", "ranking"),
    *("gather", "threading", "sampling", "share", "start"),
)
MAIN_DTYPES = ("fp32", "int8")
"""The formats of the sections that do not run them all."""

Record = dict[str, Any]

_SHARE_WORKLOAD = Workload("1m-64", 64, (1_000_000,), (40,))
# Before a store is timed, its policy sees this many ids, in so many epochs.
_SETTLING_IDS, _SETTLING_EPOCHS = 2_000_000, 3
_FIRST_RESULT = """
import numpy as np, tierstore as ts
tiers = [ts.Tier("dram", "10%"), ts.Tier("slow", emulated=True)]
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
    rounds: int = 5
    share_seconds: float = 15.0
    data: Path | None = None


def measure(chosen: Selection) -> Iterator[Record]:
    """Run the chosen sections."""
    if "start" in chosen.sections:
        yield {"section": "start"} | _start()
    for name, (section, workloads, dtypes) in _ON_WEIGHTS.items():
        if name not in chosen.sections:
            continue
        for workload in (w for w in workloads if w.name in chosen.workloads):
            for dtype in (d for d in chosen.dtypes if d in (dtypes or chosen.dtypes)):
                records = section(Weights(workload, dtype), chosen)
                yield from ({"section": name} | record for record in records)
    if "share" in chosen.sections:
        yield {"section": "share"} | _share(Weights(_SHARE_WORKLOAD, "fp32"), chosen)


def _matrix(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Every contender, with tierstore at its defaults."""
    others = [e for name in chosen.contenders for e in _entries(name, weights, chosen.threads)]
    with _store(weights, threads=max(chosen.threads)) as store:
        counts = chosen.threads if "tierstore" in chosen.contenders else ()
        entries = [*(_entry(store, "auto", count) for count in counts), *others]
        for ids in chosen.ids:
            if ids == TRACE_NAME:
                supply = earlier = trace_traffic(chosen.data)
            else:
                supply = traffic(weights.workload, ids)
                earlier = traffic(weights.workload, ids, _SETTLING_IDS)
            if ids != "uniform":
                _settle(store, weights.workload, earlier)
            for batch in chosen.batches:
                # A module adds a fixed time to its operator's, which only a small call shows.
                field = [e for e in entries if batch == 1 or e.contender != "fbgemm-module"]
                record = run_case(field, weights, supply, batch, chosen.rounds)
                yield record | {"ids": ids, "huge_page_share": _huge_page_share(store)}


def _dimensions(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """The matrix on other dimensions, at the large batch, without the limit."""
    contenders = tuple(name for name in chosen.contenders if name != "limit")
    return _matrix(weights, replace(chosen, batches=(LARGE_BATCH,), contenders=contenders))


def _trace(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """The matrix on the ids of a real trace."""
    if chosen.data is None:
        print("The trace is left out: pass --data, or set TIERSTORE_DATA", file=sys.stderr)
        return
    yield from _matrix(weights, replace(chosen, ids=(TRACE_NAME,)))


def _ranking(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """The matrix on ranking requests, without the limit, which would load every repeated row."""
    contenders = tuple(name for name in chosen.contenders if name != "limit")
    return _matrix(weights, replace(chosen, batches=CANDIDATES, contenders=contenders))


def _gather(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Wide rows unpooled, against torch, and a copy of as many bytes that lie in order."""
    from benches.pooling.peers import gather_entries  # torch takes seconds to import

    (rows,) = weights.on_huge_pages.tables
    target = rows[:LARGE_BATCH].copy()

    def some_rows(batch: Any) -> Any:
        return rows[batch.indices[0] % (len(rows) - LARGE_BATCH) :][:LARGE_BATCH]

    entries = [*gather_entries(weights, sorted({1, *chosen.threads}))]
    entries.append(Entry("copy", "", 1, some_rows, functools.partial(np.copyto, target), None))
    with _store(weights, threads=max(chosen.threads)) as store:
        for count in chosen.threads:
            entry = _entry(store, "auto", count)
            entries.append(replace(entry, call=lambda bags: store.gather("t0", bags[0])))
        supply = traffic(weights.workload, "uniform")
        record = run_case(entries, weights, supply, LARGE_BATCH, 2 * chosen.rounds)
        yield record | {"ids": "uniform", "huge_page_share": _huge_page_share(store)}


def _threading(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Batch against table threading. On one thread both are the serial kernel of the matrix."""
    if (count := max(chosen.threads)) == 1:
        return
    with (
        _store(weights, threads=count, threading="batch") as by_batch,
        _store(weights, threads=count, threading="table") as by_table,
    ):
        entries = [_entry(by_batch, "batch", count), _entry(by_table, "table", count)]
        for ids in chosen.ids:
            for batch in chosen.batches:
                supply = traffic(weights.workload, ids)
                yield run_case(entries, weights, supply, batch, chosen.rounds) | {"ids": ids}


def _sampling(weights: Weights, chosen: Selection) -> Iterator[Record]:
    """Default sampling against none, on uniform ids, where no placement can pay it back."""
    with _store(weights, threads=1) as sampled, _store(weights, threads=1, sample_rate=0) as plain:
        entries = [_entry(sampled, "sampled", 1), _entry(plain, "unsampled", 1)]
        supply = traffic(weights.workload, "uniform")
        wall, background = time.perf_counter(), _background_seconds()
        # A difference of a percent or two takes many more rounds to see.
        record = run_case(entries, weights, supply, LARGE_BATCH, 4 * chosen.rounds)
        cores = (_background_seconds() - background) / (time.perf_counter() - wall)
    yield record | {"ids": "uniform", "background_cores": cores}


Section = Callable[[Weights, Selection], Iterator[Record]]
_ON_WEIGHTS: dict[str, tuple[Section, Sequence[Workload], Sequence[str] | None]] = {
    "matrix": (_matrix, MATRIX, None),
    "dimensions": (_dimensions, DIMENSIONS, MAIN_DTYPES),
    "trace": (_trace, [TRACE], None),
    "ranking": (_ranking, RANKING, MAIN_DTYPES),
    "gather": (_gather, GATHERS, ["fp32"]),
    "threading": (_threading, MATRIX, MAIN_DTYPES),
    "sampling": (_sampling, MATRIX, MAIN_DTYPES),
}
WORKLOADS = tuple(dict.fromkeys(w.name for _, some, _ in _ON_WEIGHTS.values() for w in some))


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
    if contender in ("tierstore", "copy"):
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
    return ts.Store(tables, [ts.Tier("dram", "10%"), ts.Tier("slow", emulated=True)], **options)


def _entry(store: "ts.Store", setting: str, threads: int) -> Entry:
    """Return the store on some of its threads. A store for each count would take long to build."""

    def prepare(batch: Any) -> Any:
        internal.reader_of(store).workers.count = threads
        return batch.indices, batch.offsets

    return Entry("tierstore", setting, threads, prepare, lambda bags: store.lookup_batch(*bags))


def _settle(store: "ts.Store", workload: Workload, supply: Traffic) -> None:
    """Serve a while, so that the pages lie as in a running server and not in the order of rows."""
    own_ids = sum(workload.bag_ids[workload.user_tables :])
    for _ in range(_SETTLING_EPOCHS):
        for _ in range(_SETTLING_IDS // _SETTLING_EPOCHS // (256 * own_ids)):
            batch = supply.batch(256)
            store.lookup_batch(batch.indices, batch.offsets)
        store.rebalance()


def _huge_page_share(store: "ts.Store") -> dict[str, float | None]:
    return {n: tier.huge_page_share for n, tier in store.stats().tiers.items()}


def _background_seconds() -> float:
    return time.process_time() - time.thread_time()
