"""Decides how many threads share a call, and how it is cut up."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._store.reader.features import Features
from tierstore._store.requests import Request

# About 50 microseconds of pooling. A thread with less to do costs more to wake than it saves.
_BYTES_A_THREAD = 400_000
# More parts than threads let the others make up for one that starts late.
_PARTS_A_THREAD = 8
_CALLS_A_BALANCE = 32
# A table that changes thread leaves its cached rows behind, so a small gain is not worth it.
_LEAST_GAIN = 1.1


class Split(NamedTuple):
    """How a call is shared out."""

    threads: int
    parts: int
    owners: NDArray[np.int64] | None = None
    """Under table threading, each table's thread."""


class Splitter:
    """Cuts calls by bags, or by tables that are balanced by the traffic seen so far."""

    def __init__(self, threading: str, tables: int) -> None:
        self._threading, self.parts_a_thread = threading, _PARTS_A_THREAD
        self.least_bytes = 2 * _BYTES_A_THREAD if threading == "auto" else 0
        """A call with less work than this stays on the caller's thread."""
        self._traffic_bytes = np.zeros(tables)
        self._by_table = Split(0, 0)
        self._calls = 0

    def split(
        self, features: Features, request: Request, work_bytes: int, threads: int
    ) -> Split | None:
        """Return how at most `threads` share a call, or None to keep it on the caller's."""
        by_table = self._threading == "table"
        if self._threading == "auto":
            by_table = request.bags < min(threads, len(features.names))
            threads = threads if by_table else min(threads, work_bytes // _BYTES_A_THREAD)
        if by_table:
            # A thread that could own no table would be woken for nothing.
            return self._split_by_table(features, request, min(threads, len(self._traffic_bytes)))
        threads = min(threads, request.bags)
        if threads < 2:
            return None
        return Split(threads, threads * min(self.parts_a_thread, request.bags // threads))

    def _split_by_table(self, features: Features, request: Request, threads: int) -> Split:
        # Callers race here, harmlessly: any assignment is right, and a call keeps the one it read.
        split, tables = self._by_table, features.records["table"]
        self._calls += 1
        is_new = split.threads != threads or not self._traffic_bytes[tables].all()
        if not is_new and self._calls % _CALLS_A_BALANCE:
            return split
        bounds = request.all_offsets(len(tables))[np.arange(len(tables) + 1) * request.bags]
        seen_bytes = np.maximum(np.diff(bounds.astype(np.float64)), 1) * features.cost_bytes
        traffic = 0.9 * self._traffic_bytes + np.bincount(
            tables, seen_bytes, len(self._traffic_bytes)
        )
        self._traffic_bytes = traffic
        owners = _balance(traffic, threads)
        if is_new or _busiest(split.owners, traffic) > _LEAST_GAIN * _busiest(owners, traffic):
            split = self._by_table = Split(threads, threads, owners)
        return split


def _balance(traffic: NDArray[np.float64], threads: int) -> NDArray[np.int64]:
    """Give each table, busiest first, to the thread that has least so far."""
    owners = np.zeros(len(traffic), np.int64)
    loads = [(0.0, thread) for thread in range(threads)]
    for table in np.argsort(-traffic, kind="stable"):
        load, owners[table] = loads[0]
        heapq.heapreplace(loads, (load + traffic[table], loads[0][1]))
    return owners


def _busiest(owners: NDArray[np.int64] | None, traffic: NDArray[np.float64]) -> float:
    return np.inf if owners is None else float(np.bincount(owners, traffic).max())
