"""A change is never left half made, whatever happens to its caller or to the policy."""

import asyncio
import contextlib
import gc
import itertools
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.processes import run_python, wait_until
from tests.stores import make_store, two_tiers
from tierstore.policies import Frequency

ROWS = np.random.default_rng(0).random((4000, 16), np.float32)
ALL, HOT = np.arange(4000), np.arange(3000, 3400)


class Calling(Frequency):
    """Calls something at the start of each step."""

    def __init__(self, before_step):
        super().__init__()
        self.before_step = before_step

    def step(self, epoch):
        self.before_step()
        return super().step(epoch)


@contextlib.contextmanager
def raising_on(number):
    before = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_ends_the_wait_for_an_epoch_and_not_the_epoch(number):
    was_interrupted, main = threading.Event(), threading.get_ident()

    def interrupt():
        signal.pthread_kill(main, number)
        was_interrupted.wait()

    with raising_on(number), make_store({"t": ROWS}, policy=Calling(interrupt)) as store:
        store.gather("t", HOT.repeat(5))
        with pytest.raises(KeyboardInterrupt):
            store.rebalance()
        was_interrupted.set()
        wait_until(lambda: store.stats().pages_moved)
        assert not store.placement("t")[HOT].any()


def test_no_signal_handler_is_ever_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a handler was installed"))
    with make_store({"t": ROWS}, policy="frequency") as store:
        store.gather("t", HOT)
        store.rebalance()
        store.update("t", HOT, ROWS[HOT])
        store.save(tmp_path / "save")
        assert store.stats().pages_moved


@pytest.mark.parametrize("waves", [0, 1, 3])
def test_moves_that_run_out_of_memory_part_way_are_finished_later(monkeypatch, waves):
    begun, placements = itertools.count(), []

    def run_out_once():
        if next(begun) == waves:
            raise MemoryError

    class Watching(Frequency):
        def step(self, epoch):
            placements.append(epoch.placement.copy())
            return super().step(epoch)

    with make_store({"t": ROWS}, two_tiers("10%"), Watching()) as store:
        faults.before_each_wave(monkeypatch, run_out_once, wave_pages=16)
        store.gather("t", HOT.repeat(5))
        with pytest.raises(MemoryError):
            store.rebalance()
        store.update("t", ALL, -ROWS)
        store.rebalance()
        assert not store.placement("t")[HOT].any()
        np.testing.assert_array_equal(placements[-1], store.placement("t")[::4])
        np.testing.assert_array_equal(store.gather("t", ALL), -ROWS)
        assert store.stats().pages_moved == 200


def test_a_cancellation_in_a_policy_is_counted_and_ends_no_thread(caplog):
    def cancel():
        if store.stats().policy_errors < 2:
            raise asyncio.CancelledError

    with make_store({"t": ROWS}, policy=Calling(cancel), interval_seconds=0.001) as store:
        wait_until(lambda: store.gather("t", HOT).any() and store.stats().pages_moved)
        assert store.stats().policy_errors == 2
    assert "CancelledError" in caplog.text


def test_a_policy_that_hangs_is_counted_and_blocks_nothing(monkeypatch, caplog, tmp_path):
    faults.shorten_waits_for_policies(monkeypatch)
    may_return = threading.Event()
    store = make_store({"t": ROWS}, policy=Calling(may_return.wait), interval_seconds=0.001)
    try:
        store.gather("t", HOT)
        wait_until(lambda: store.stats().policy_errors == 1)
        store.update("t", ALL, -ROWS)
        store.save(tmp_path / "save")
        with pytest.raises(ts.TierStoreError, match="has not returned"):
            store.resize("dram", "5%")
        placement = store.placement("t")
        assert store.stats().policy_errors == 1
        store.close()
    finally:
        may_return.set()
    assert caplog.text.count("the policy Calling is") == 1
    with ts.Store.open(tmp_path / "save", two_tiers()) as opened:
        np.testing.assert_array_equal(opened.gather("t", ALL), -ROWS)
        np.testing.assert_array_equal(opened.placement("t"), placement)


def test_updates_go_on_during_a_save_which_has_the_rows_of_its_start(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.random((80_000, 16), np.float32)
    now = rows.copy()

    def update():
        for _ in range(3):
            ids = rng.choice(len(rows), 9000, replace=False)
            now[ids] += 1
            other.submit(store.update, "t", ids, now[ids]).result(timeout=60)

    faults.before_each_saved_chunk(monkeypatch, update)
    with make_store({"t": rows}) as store, ThreadPoolExecutor(1) as other:
        store.save(tmp_path / "save")
        np.testing.assert_array_equal(store.gather("t", np.arange(len(rows))), now)
    assert (now != rows).mean() > 0.5
    with ts.Store.open(tmp_path / "save") as opened:
        np.testing.assert_array_equal(opened.gather("t", np.arange(len(rows))), rows)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_rows_and_metadata_go_without_the_collector(closed):
    gc.disable()
    try:
        store = make_store({"t": ROWS}, policy="cxl-aware", interval_seconds=0.001)
        wait_until(lambda: store.gather("t", HOT).any() and store.stats().epochs)
        parts = list(map(weakref.ref, faults.large_parts(store)))
        store = store if closed and not store.close() else None
        wait_until(lambda: not any(part() for part in parts), 20)
    finally:
        gc.enable()


def test_no_tiers_count_of_lookups_ever_falls():
    with make_store({"t": ROWS}, two_tiers("10%"), sample_rate=1e-3) as store:
        rng, before = np.random.default_rng(0), 0
        for turn in range(60):
            store.gather("t", rng.integers(0, 800 if turn % 9 else 4000, rng.integers(1, 900)))
            if turn % 20 == 10:
                store.reload({"t": ROWS})
            stats = store.stats()
            counts = np.array([tier.lookups for tier in stats.tiers.values()])
            assert (counts >= before).all() and counts.sum() == stats.lookups
            before = counts


@pytest.mark.slow
def test_a_store_of_many_page_sizes_is_as_small_as_the_docs_say():
    script = """
        import mmap
        import numpy as np
        import tierstore as ts
        from tests.stores import make_store, two_tiers
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * mmap.PAGESIZE
        def serve(rows):
            tables = {  # 260 page sizes, from few dimensions, since each has a loop to compile
                f"t{d}x{n}": ts.Table(np.broadcast_to(np.float32(1), (rows, d)), page_rows=n)
                for d in range(33, 137, 2)
                for n in (1, 2, 4, 8, 16)
            }
            store = make_store(tables, two_tiers("5%"), "frequency")
            for name in tables:
                store.gather(name, np.arange(rows // 2, rows // 2 + rows // 25))
            store.rebalance()
            return store
        serve(1).close()
        before, store = resident(), serve(2000)
        print(resident() - before - 1.02 * store.stats().resident_bytes)
    """
    assert float(run_python(script, quiet=True)) < 100e6


def test_a_policy_that_hangs_in_heat_blocks_no_save(monkeypatch, tmp_path):
    faults.shorten_waits_for_policies(monkeypatch)
    may_return, policy = threading.Event(), Frequency()
    policy.heat = lambda: may_return.wait() and None
    try:
        with make_store({"t": ROWS}, policy=policy) as store:
            store.save(tmp_path / "save")
            assert store.stats().policy_errors == 1
    finally:
        may_return.set()


@pytest.mark.slow
def test_timeouts_leave_ctrl_c_working_and_a_last_close_does_not_hang_the_exit():
    script = """
        import random, signal
        import numpy as np
        from tests.stores import make_store

        class Server:
            def __del__(self):
                self.store.close()

        def time_out(*_):
            raise TimeoutError

        server, row = Server(), np.ones((1, 16))
        server.store = make_store({"t": np.ones((100, 16), "f")})
        signal.signal(signal.SIGALRM, time_out)
        for _ in range(2000):
            try:
                try:
                    signal.setitimer(0, random.uniform(1e-5, 4e-4))
                    server.store.update("t", [1], row)
                finally:
                    signal.setitimer(0, 0)
            except TimeoutError:
                pass
        server.store.update("t", [1], 2 * row)
        print(server.store.gather("t", [1]).sum(), signal.getsignal(signal.SIGINT).__name__)
    """
    assert run_python(script, quiet=True) == "32.0 default_int_handler"
