"""What background migration costs callers under drifting traffic, and how well it keeps up.

    python -m benches.background_cost [--callers 2] [--lifetime 60] [--rounds 12]

Stores take turns of one epoch interval. One neither samples nor migrates, one has the default
settings, and one has them with ``frequency``. The last shows the DRAM share that is possible: it
samples every id, and runs epochs back to back with no budget. Both tiers are the same memory, so a
good placement gains only what comes of hot rows lying close together.

The traffic is generated. Reads follow a power law over ranks, and each rank passes to a new random
row once in each lifetime, at a moment of its own.
"""

import argparse
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np

import tierstore as ts
from benches.common import format_table, hardware_line
from tierstore._store import internal
from tierstore._store.segment.sampler import SAMPLED_IDS

TABLES, ROWS, DIM, BAG_SIZE = 4, 1 << 20, 64, 20
TURN_SECONDS = 1.0
SETTINGS = {
    "no migration": {"interval_seconds": None, "sample_rate": 0},
    "background": {},
    "frequency": {"policy": "frequency"},
    "full sampling": {"interval_seconds": None, "sample_rate": 1, "migration_budget": "1TiB"},
}
WARM_UP_IDS = SAMPLED_IDS // 400 * 200  # in each of two calls, which the buffers take whole


@numba.njit(nogil=True)
def drifting_ids(ranks: np.ndarray, lifetimes: float, ids: np.ndarray) -> None:
    """Fill `ids` with the rows that hold `ranks` after so many lifetimes."""
    for index in range(len(ids)):
        key = (ranks[index] * TABLES + index * TABLES // len(ids)) * 0x2545F4914F6CDD1D
        generation = int(lifetimes + ((key >> 40) & 0xFFFF) / 0x10000)
        mixed = (key ^ (key >> 29)) + generation * 0x5851F42D4C957F2D
        ids[index] = (((mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D) >> 36) & (ROWS - 1)


@dataclass
class Contender:
    """A store, and what was measured in each of its turns."""

    name: str
    store: ts.Store
    served_seconds: float = 0.0
    warm: Any = None
    """The store's stats before its first turn."""
    calls_per_second: list[float] = field(default_factory=list)
    call_seconds: list[list[float]] = field(default_factory=list)
    tier_lookups: list[np.ndarray] = field(default_factory=list)


class Traffic:
    """Callers that each send their next batch as soon as they have an answer."""

    def __init__(self, callers: int, batch: int, lifetime_seconds: float) -> None:
        self._rng = np.random.default_rng(0)
        self._ranks = np.exp(self._rng.random(1 << 24) * math.log(ROWS)).astype(np.int32)
        self._callers, self._batch, self._lifetime_seconds = callers, batch, lifetime_seconds

    def warm_up(self, contender: Contender) -> None:
        """Run the epochs of the last two minutes, on as many ids as the default would sample."""
        ids = np.empty(WARM_UP_IDS, np.int64)
        for second in range(120):
            for moment in (second, second + 0.5):
                ranks = self._ranks[self._rng.integers(len(self._ranks) - len(ids)) :]
                drifting_ids(ranks, moment / self._lifetime_seconds, ids)
                contender.store.lookup_batch(ids, np.arange(0, len(ids) + 1, 50))
            contender.store.rebalance()
        contender.served_seconds, contender.warm = 120.0, contender.store.stats()

    def take_turn(self, contender: Contender) -> None:
        """Serve for a turn. A contender's traffic drifts only in its own turns."""
        store = contender.store
        with ThreadPoolExecutor(self._callers) as pool:
            start = time.perf_counter()
            callers = [
                pool.submit(self._call, contender, start, rng)
                for rng in self._rng.spawn(self._callers)
            ]
            while contender.name == "full sampling" and not callers[0].done():
                store.rebalance()
            seconds = [elapsed for caller in callers for elapsed in caller.result()]
        contender.served_seconds += TURN_SECONDS
        contender.calls_per_second.append(len(seconds) / TURN_SECONDS)
        contender.call_seconds.append(seconds)

    def _call(self, contender: Contender, start: float, rng: np.random.Generator) -> list[float]:
        offsets = np.arange(TABLES * self._batch + 1) * BAG_SIZE
        ids, seconds = np.empty(offsets[-1], np.int64), []
        while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
            ranks = self._ranks[rng.integers(len(self._ranks) - len(ids)) :]
            drifting_ids(ranks, (contender.served_seconds + elapsed) / self._lifetime_seconds, ids)
            begun = time.perf_counter()
            contender.store.lookup_batch(ids, offsets)
            seconds.append(time.perf_counter() - begun)
        return seconds


def lookups_by_tier(store: ts.Store) -> np.ndarray:
    """Return the lookups that each tier has served so far."""
    return np.array([tier.lookups for tier in store.stats().tiers.values()])


@contextlib.contextmanager
def paused(store: ts.Store) -> Iterator[None]:
    """Keep the thread that runs a store's epochs occupied."""
    begun, ended = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(internal.epochs_of(store).call, lambda: begun.set() or ended.wait())
        begun.wait()
        try:
            yield
        finally:
            ended.set()


def run_turns(contenders: list[Contender], traffic: Traffic, rounds: int) -> None:
    """Have the contenders take turns, each in a new order."""
    order = np.random.default_rng(0)
    # Pausing a store keeps its epochs out of the others' turns. Its own turn then begins with an
    # epoch that is due, so each turn pays for one. Stats take long, and are read during the pause.
    with contextlib.ExitStack() as stack:
        pauses = [stack.enter_context(contextlib.ExitStack()) for _ in contenders]
        for contender, pause in zip(contenders, pauses, strict=True):
            traffic.warm_up(contender)
            pause.enter_context(paused(contender.store))
        for _ in range(rounds):
            for index in order.permutation(len(contenders)):
                contender, pause = contenders[index], pauses[index]
                before = lookups_by_tier(contender.store)
                pause.close()
                traffic.take_turn(contender)
                pause.enter_context(paused(contender.store))
                contender.tier_lookups.append(lookups_by_tier(contender.store) - before)


def summarise(contender: Contender, baseline: Contender, warmup: int) -> list[object]:
    """Return a line of the table. Changes are medians over the rounds, against the baseline."""

    def by_round(of: Contender) -> np.ndarray:
        tails = [np.percentile(seconds, [50, 99, 99.9]) for seconds in of.call_seconds]
        return np.column_stack([of.calls_per_second, tails])[warmup:]

    changes = np.median(by_round(contender) / by_round(baseline), axis=0) - 1
    dram, cxl = np.sum(contender.tier_lookups[warmup:], axis=0)
    stats, seconds = contender.store.stats(), TURN_SECONDS * len(contender.call_seconds)
    return [
        contender.name,
        np.median(by_round(contender)[:, 0]),
        *(f"{change:+.1%}" for change in changes),
        f"{dram / (dram + cxl):.1%}",
        (stats.epochs - contender.warm.epochs) / seconds,
        (stats.bytes_moved - contender.warm.bytes_moved) / seconds / 1e6,
    ]


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--callers", type=int, default=os.cpu_count(), help="default: every CPU")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--lifetime", type=float, default=60, help="seconds that a row stays hot")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--warmup", type=int, default=2, help="further rounds, not counted")
    options = parser.parse_args()
    weights = np.random.default_rng(0).random((ROWS, DIM), np.float32)
    tables = {f"table{index}": weights for index in range(TABLES)}
    tiers = [ts.Tier("dram", "5%"), ts.Tier("cxl", emulated=True)]
    traffic = Traffic(options.callers, options.batch, options.lifetime)
    with contextlib.ExitStack() as stack:
        contenders = [
            Contender(name, stack.enter_context(ts.Store(tables, tiers, threads=1, **settings)))
            for name, settings in SETTINGS.items()
        ]
        run_turns(contenders, traffic, options.warmup + options.rounds)
        lines = [summarise(contender, contenders[0], options.warmup) for contender in contenders]
    print(f"Measured on {hardware_line()}")
    print(
        f"{TABLES} tables of {ROWS:,} x {DIM} fp32, 5% DRAM and an emulated tier; "
        f"{options.callers} callers, batch {options.batch}, bags of {BAG_SIZE}, "
        f"lifetime {options.lifetime:g} s"
    )
    headers = "calls/s", "throughput", "p50", "p99", "p99.9", "DRAM share", "epochs/s", "moved MB/s"
    print(format_table(["", *headers], lines))


if __name__ == "__main__":
    main()
