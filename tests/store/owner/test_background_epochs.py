"""Epochs that run by themselves, policies that fail in them, and what is logged."""

import logging
import sys
import threading
import time

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python, wait_until
from tierstore.policies import Frequency, Moves

ROWS = 4000
ALL = np.arange(ROWS)
WEIGHTS = np.random.default_rng(0).standard_normal((ROWS, 64), np.float32)
TIERS = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]


def serve_until(store, ids, condition):
    def step():
        assert np.array_equal(store.gather("t", ids), WEIGHTS[ids])
        return condition()

    wait_until(step)


class Faulty(Frequency):
    """Answers with `fault` while there is one."""

    fault = None

    def step(self, epoch):
        return super().step(epoch) if self.fault is None else self.fault(epoch)


def test_placement_follows_the_traffic_with_no_call_of_rebalance():
    with ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=0.005) as store:
        for hot in (ALL[-300:], ALL[1000:1300], ALL[5::15]):
            serve_until(store, hot, lambda hot=hot: not store.placement("t")[hot].any())


def test_with_no_interval_or_no_traffic_no_epoch_runs():
    with (
        ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=None) as manual,
        ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=0.001) as idle,
        ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=0.001) as busy,
    ):
        manual.gather("t", ALL)
        serve_until(busy, ALL, lambda: busy.stats().epochs > 20)
        assert (manual.stats().epochs, idle.stats().epochs) == (0, 0)


def test_epochs_keep_to_the_interval_and_the_budget():
    start = time.monotonic()
    with ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=0.03, migration_budget="4KiB") as store:
        serve_until(store, ALL[-300:], lambda: store.stats().bytes_moved >= 5 * 4096)
        stats = store.stats()
    assert stats.bytes_moved / 4096 <= stats.epochs <= (time.monotonic() - start) / 0.03


def test_a_slow_policy_is_run_less_often():
    class Slow(Frequency):
        def step(self, epoch):
            starts.append(time.monotonic())
            begun = time.thread_time()
            while time.thread_time() < begun + 0.2:
                pass
            return Moves()

    starts = []
    with ts.Store({"t": WEIGHTS}, TIERS, Slow(), interval_seconds=0.2) as store:
        serve_until(store, ALL[:1], lambda: len(starts) > 1)
    assert starts[1] - starts[0] > 0.2 + 0.3


def test_close_does_not_wait_for_the_next_epoch():
    before = set(threading.enumerate())
    store = ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=3600)
    store.rebalance()  # so that the thread has started, and now waits out the interval
    assert set(threading.enumerate()) - before
    closing = threading.Thread(target=store.close, daemon=True)
    closing.start()
    closing.join(60)
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda epoch: 1 / 0, ZeroDivisionError),
        (lambda epoch: None, ts.TierStoreError),
        (lambda epoch: Moves(pages=ALL[-500:], tiers=np.zeros(500, int)), ts.TierStoreError),
        (lambda epoch: Moves(pages=[0, ROWS], tiers=[1, 1]), ts.TierStoreError),
    ],
    ids=["raises", "no moves", "overfills", "no such page"],
)
def test_a_failing_policy_changes_nothing_and_may_recover(caplog, fault, kind):
    policy, hot = Faulty(), ALL[-300:]
    policy.fault = fault
    with ts.Store({"t": WEIGHTS}, TIERS, policy, interval_seconds=0.001) as store:
        before = store.placement("t")
        serve_until(store, hot, lambda: store.stats().policy_errors >= 40)
        with pytest.raises(kind):
            store.rebalance()
        assert np.array_equal(store.placement("t"), before)
        policy.fault = None
        serve_until(store, hot, lambda: not store.placement("t")[hot].any())
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert 1 <= len(errors) < 20, "a policy that always fails must not flood the log"
    assert all(r.name == "tierstore" and isinstance(r.exc_info[1], kind) for r in errors)


def test_a_policy_that_exits_does_not_end_the_epochs(caplog):
    policy = Faulty()
    policy.fault = lambda epoch: sys.exit("no licence")
    with ts.Store({"t": WEIGHTS}, TIERS, policy, interval_seconds=0.001) as store:
        serve_until(store, ALL, lambda: "no licence" in caplog.text)
        policy.fault = None
        serve_until(store, ALL[-300:], lambda: store.stats().pages_moved)


def test_a_policy_may_close_its_store():
    policy, before = Faulty(), set(threading.enumerate())
    store = ts.Store({"t": WEIGHTS}, TIERS, policy, interval_seconds=0.001)
    policy.fault = lambda epoch: store.close() or Moves(pages=[0, ROWS - 1], tiers=[1, 0])
    with pytest.raises(ts.TierStoreError, match="closed"):
        serve_until(store, ALL, lambda: False)
    wait_until(lambda: not set(threading.enumerate()) - before)


def test_tiers_and_epochs_are_logged_and_emulated_memory_says_so(caplog):
    with (
        caplog.at_level(logging.DEBUG, "tierstore"),
        ts.Store({"t": WEIGHTS}, TIERS, interval_seconds=None) as store,
    ):
        store.gather("t", ALL[-5:])
        store.rebalance()
    dram, cxl, epoch = (r.getMessage() for r in caplog.records if r.name == "tierstore")
    assert "emulated" in cxl and "emulated" not in dram
    assert "5 lookups" in epoch


@pytest.mark.slow
def test_importing_sets_up_no_logging():
    run_python("import logging, tierstore; assert not logging.root.handlers")
