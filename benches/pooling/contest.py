"""One case: the entries' results are checked, and then they are timed in turns."""

import contextlib
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benches.common import time_turns
from benches.pooling.weights import Weights
from benches.pooling.workloads import Batch, Traffic
from tierstore._memory import linux

PEERS = ("torch", "fbgemm", "zentorch")
CONTENDERS = ("tierstore", *PEERS, "fbgemm-module", "torch-huge", "limit", "copy")

# A turn is long enough to be a steady state, and short enough for the noise to hit all alike.
_TURN_BYTES = 50_000_000
_MOST_CALLS = 24
# A call of this many lookups warms the caches and wakes the threads in its own first few percent.
_SELF_WARMING_LOOKUPS = 400_000
# An entry this much slower than a rival in the heats cannot be the fastest, and is not run again.
_OUT_OF_REACH = 1.5
# Of a contender's settings on one thread count, the best runs again, and the next if this close.
_CLOSE = 1.1
_LONGEST_WAIT_SECONDS = 1.0
_CPUS = linux.allowed_cpus()
_WORKERS = ThreadPoolExecutor()


@dataclass(frozen=True, eq=False)
class Entry:
    """A contender at one setting."""

    contender: str
    setting: str
    threads: int
    prepare: Callable[[Batch], Any]
    """Not timed: applies the setting, and puts a batch in the form that the contender likes."""
    call: Callable[[Any], Any]
    to_array: Callable[[Any], Any] | None = np.asarray
    """Not timed: makes ``[samples, sum of dims]`` of a result. None if nothing is computed."""


def in_parallel(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """Return ``function(part)`` for each part, each from a thread of its own."""
    others = [_WORKERS.submit(function, part) for part in parts[1:]]
    return [function(parts[0]), *(other.result() for other in others)]


def run_case(
    entries: Sequence[Entry], weights: Weights, supply: Traffic, samples: int, rounds: int
) -> dict[str, Any]:
    """Return the record of one case: each entry's median seconds a call."""
    lookups = weights.workload.lookups(samples)
    identical = _check_results(entries, weights, supply.batch(samples))
    calls = min(max(_TURN_BYTES // (4 * lookups * max(weights.workload.dim, 64)), 1), _MOST_CALLS)
    warmup_calls = 0 if lookups >= _SELF_WARMING_LOOKUPS else max(calls // 2, 1)

    def race(field: Sequence[Entry], rounds: int) -> dict[Entry, list[float]]:
        named, previous = {str(i): entry for i, entry in enumerate(field)}, None

        def make_input(name: str) -> Any:
            nonlocal previous
            if name != previous:
                _wait_for_other_threads()
                # Some of zentorch's algorithms take every CPU, whatever the thread setting.
                entry = named[name]
                _confine(_CPUS[: entry.threads] if entry.contender == "zentorch" else _CPUS)
            previous = name
            return named[name].prepare(supply.batch(samples))

        functions = {name: entry.call for name, entry in named.items()}
        seconds = time_turns(
            functions,
            make_input,
            rounds=rounds,
            calls=calls,
            warmup_calls=warmup_calls,
            warmup_rounds=0,
        )
        _confine(_CPUS)
        return {named[name]: times for name, times in seconds.items()}

    # An entry qualifies by its best call, so that one disturbed turn cannot put a rival out.
    seconds = race(entries, 2)
    heats = {entry: min(times) for entry, times in seconds.items()}
    leaders = [entry for entry in entries if _leads(entry, heats)]
    seconds = {entry: seconds[entry] for entry in leaders}
    seconds |= race([entry for entry in leaders if _is_in_reach(entry, heats)], rounds)
    return {
        "workload": weights.workload.name,
        "dtype": weights.dtype,
        "batch": samples,
        "lookups": lookups,
        "bit_identical": identical,
        "timings": [
            {
                "contender": entry.contender,
                "setting": entry.setting,
                "threads": entry.threads,
                "calls": len(times),
                "seconds": statistics.median(times),
            }
            for entry, times in seconds.items()
        ],
    }


def _check_results(entries: Sequence[Entry], weights: Weights, batch: Batch) -> bool:
    """Raise if an entry's sums are wrong, and return whether all stores gave the same bits."""
    checked = sorted({0, batch.samples // 2, batch.samples - 1})
    expected = np.stack([weights.expected(batch, sample) for sample in checked])
    from_stores = set()
    for entry in entries:
        result = entry.call(entry.prepare(batch))
        if entry.to_array is None:
            continue
        pooled, tolerance = entry.to_array(result), 1e-3
        if entry.contender == "tierstore":
            from_stores.add(pooled.tobytes())
        elif weights.dtype in ("fp16", "bf16"):
            tolerance = 2e-2  # these peers round their result to the format of the rows
        np.testing.assert_allclose(
            pooled[checked],
            expected,
            rtol=tolerance,
            atol=tolerance,
            err_msg=f"{entry.contender} ({entry.setting}) is wrong on {weights.dtype}",
        )
    return len(from_stores) <= 1


def _leads(entry: Entry, heats: dict[Entry, float]) -> bool:
    """Return whether a setting may be its contender's best. All of tierstore's are kept."""
    group = entry.contender, entry.threads
    best = sorted(s for e, s in heats.items() if (e.contender, e.threads) == group)[:2]
    return entry.contender == "tierstore" or heats[entry] <= min(best[-1], _CLOSE * best[0])


def _is_in_reach(entry: Entry, heats: dict[Entry, float]) -> bool:
    # These two count only as the fastest peer. The verdicts name each of the others.
    if entry.contender not in ("fbgemm", "zentorch"):
        return True
    best = min(s for e, s in heats.items() if e.contender in PEERS and e.threads <= entry.threads)
    return heats[entry] <= _OUT_OF_REACH * best


def _confine(cpus: Sequence[int]) -> None:
    """Hold every thread of the process to some CPUs."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has just ended
            os.sched_setaffinity(int(task.name), cpus)


def _wait_for_other_threads() -> None:
    """Let spinning OpenMP threads and a store's epoch end, so that they spoil nobody's turn."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _another_thread_runs() and time.monotonic() < deadline:
        time.sleep(0.0005)


def _another_thread_runs() -> bool:
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has just ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False
