"""The store's own threads serve several callers, rest when idle, and need not all start."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.stores import make_store

RNG = np.random.default_rng(0)
TABLES = {name: RNG.integers(9, size=(500, 64)).astype(np.float32) for name in "abc"}
IDS = RNG.integers(500, size=(3, 100, 20))
POOLED = np.hstack([rows[ids].sum(1) for rows, ids in zip(TABLES.values(), IDS, strict=True)])

pytestmark = pytest.mark.parametrize("pin", [False, True])


def look_up(store, bags=100):
    ids = IDS[:, :bags].ravel()
    assert np.array_equal(store.lookup_batch(ids, np.arange(0, len(ids) + 1, 20)), POOLED[:bags])


@pytest.mark.parametrize("split", ["auto", "batch", "table"])
def test_several_callers_share_the_threads(split, pin):
    store = make_store(TABLES, threads=5, threading=split, pin=pin)
    with store, ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda bags: look_up(store, bags), [100, 1, 3, 100, 40] * 40))


@pytest.mark.parametrize("split", ["batch", "table"])
def test_the_parts_of_a_thread_that_cannot_start_are_pooled(monkeypatch, split, pin):
    start, refused = threading.Thread.start, []

    def start_most(thread):
        if thread.name == "tierstore-worker-1":
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_most)
    with make_store(TABLES, threads=3, threading=split, pin=pin) as store:
        look_up(store)
        look_up(store)
    assert refused


def test_idle_threads_use_no_cpu(pin):
    with make_store(TABLES, threads=3, threading="batch", pin=pin) as store:
        before = set(threading.enumerate())
        for _ in range(20):
            look_up(store)
        workers = [t for t in set(threading.enumerate()) - before if "worker" in t.name]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in workers]
        busy_seconds = sum(map(time.clock_gettime, clocks))
        time.sleep(0.1)
        assert workers
        assert sum(map(time.clock_gettime, clocks)) - busy_seconds < 0.01


def test_a_finaliser_that_runs_on_a_worker_may_close_the_store(monkeypatch, pin):
    run, closed = threading.Thread.run, threading.Event()

    def close_and_run(thread):
        if thread.name == "tierstore-worker-1":
            store.close()
            closed.set()
        run(thread)

    with make_store(TABLES, threads=2, threading="batch", pin=pin) as store:
        monkeypatch.setattr(threading.Thread, "run", close_and_run)
        with contextlib.suppress(ts.TierStoreError):
            look_up(store)
        assert closed.wait(30)
