"""Closing, Ctrl-C, exit and fork, each at the worst moment, neither crash nor hang."""

import gc
import signal
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.processes import finish, run_python, start_python, wait_until
from tests.stamped import ROWS, make_store, rows_of

IDS = np.arange(100_000) % ROWS

BUSY_STORE = """
    import multiprocessing, os, signal, sys, threading, time, warnings
    import numpy as np
    import tierstore as ts
    from tests.stamped import ROWS, make_store, rows_of

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    store = make_store(interval_seconds=0.001, threads=2)
    ids = np.arange(100_000) % ROWS
    expected = rows_of("wide", ids, 0)

    def look_up():
        assert np.array_equal(store.lookup("wide", ids[:, None]), expected)

    def update():
        store.update("wide", ids[:ROWS], expected[:ROWS])

    def keep_doing(*jobs):
        def repeat(job):
            try:
                while True:
                    job()
            except ts.TierStoreError as error:
                assert "closed" in str(error)
        for job in jobs:
            job()
            threading.Thread(target=repeat, args=[job], daemon=True).start()
"""


def busy(code):
    return textwrap.dedent(BUSY_STORE) + textwrap.dedent(code)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_call_that_races_with_close_is_right_or_says_closed(threads, tmp_path):
    expected = rows_of("wide", IDS, 0)

    def until_closed(job, started):
        with pytest.raises(ts.TierStoreError, match="closed"):
            try:
                job()
            finally:
                started.wait()
            while True:
                job()

    def look_up():
        assert np.array_equal(store.lookup("wide", IDS[:, None]), expected)

    jobs = [look_up] * 4 + [
        lambda: store.update("wide", IDS[:ROWS], expected[:ROWS]),
        lambda: store.rebalance(),
        lambda: store.save(tmp_path / "save"),
    ]
    for _ in range(8):
        store = make_store(interval_seconds=0.001, threads=threads)
        started = threading.Barrier(len(jobs) + 1)
        with ThreadPoolExecutor(len(jobs) + 1) as pool:
            futures = [pool.submit(until_closed, job, started) for job in jobs]
            started.wait()
            futures.append(pool.submit(store.close))
            store.close()
        for future in futures:
            future.result()


@pytest.mark.slow
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
def test_a_store_leaves_no_thread_behind(closed):
    before = set(threading.enumerate())
    store = make_store(interval_seconds=0.001, threads=2)
    store.lookup("wide", IDS[:, None])
    assert set(threading.enumerate()) - before
    if closed:
        store.close()
    else:
        del store

    def no_thread_is_left():
        gc.collect()
        return not set(threading.enumerate()) - before

    wait_until(no_thread_is_left, 30)


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_a_store_that_works(tmp_path):
    code = """
        rng = np.random.default_rng(0)
        jobs = [look_up, update, store.rebalance, store.stats, lambda: store.save(sys.argv[1])]
        for job in jobs:
            job()
        for job in jobs * 25:
            timer = threading.Timer(rng.random() * 0.02, os.kill, [os.getpid(), signal.SIGINT])
            try:
                timer.start()
                while True:
                    job()
            except KeyboardInterrupt:
                pass
            store.rebalance()
            look_up()
        store.close()
        with ts.Store.open(sys.argv[1]) as store:
            look_up()
        print(*os.listdir(os.path.dirname(sys.argv[1])))
    """
    assert run_python(busy(code), tmp_path / "save", quiet=True) == "save"


@pytest.mark.slow
def test_a_signal_handler_may_close_the_store_at_any_line(tmp_path):
    code = """
        import sys
        import numpy as np
        import tierstore as ts
        from tests import faults
        from tests.stamped import ROWS, make_store, rows_of

        ids, tried = np.arange(ROWS), set()
        rows = rows_of("wide", ids, 0)

        def close_at_a_new_line(frame, event, argument):
            if not faults.may_race_with_close(frame.f_code.co_filename):
                return None
            if (line := (frame.f_code, frame.f_lineno)) not in tried and not closes:
                tried.add(line)
                closes.append(store.close())
            return close_at_a_new_line

        def look_up():
            assert np.array_equal(store.gather("wide", ids), rows)

        for job in (
            look_up,
            lambda: store.save(sys.argv[1]),
            lambda: store.update("wide", ids, rows),
            lambda: store.rebalance(),
            lambda: store.close(),
        ):
            closes = [None]
            while closes:
                store = make_store(interval_seconds=0.002, threads=2, threading="batch", pin=True)
                closes, are_mapped = [], faults.watch_rows(store)
                sys.settrace(close_at_a_new_line)
                try:
                    job()
                except ts.TierStoreError as error:
                    assert "closed" in str(error)
                sys.settrace(None)
                assert not (closes and are_mapped())
                store.close()
        print(len(tried))
    """
    assert int(run_python(code, tmp_path / "save", quiet=True)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT)],
    ids=["exit", "ctrl-c"],
)
def test_the_interpreter_can_end_while_other_threads_use_the_store(ending, status):
    code = busy(f"keep_doing(look_up, look_up, update, store.rebalance); {ending}")
    result = finish(start_python(code))
    assert result.returncode == status, result.stderr
    assert result.stderr.count("Traceback") == (status != 0), result.stderr


def test_an_exit_handler_can_still_look_up():
    code = "import atexit; atexit.register(lambda: print(look_up()))\n" + busy("")
    assert run_python(code, quiet=True) == "None"


@pytest.mark.slow
def test_a_forked_worker_serves_what_it_inherited_and_changes_nothing(tmp_path):
    code = """
        def worker():
            placement = store.placement("wide")
            look_up()
            assert threading.active_count() == 2, "the worker starts a pooling thread of its own"
            for change in (update, store.rebalance):
                try:
                    change()
                except ts.TierStoreError as error:
                    assert "fork" in str(error)
                else:
                    sys.exit("a forked worker changed the store")
            time.sleep(0.02)
            look_up()
            assert np.array_equal(store.placement("wide"), placement)
            store.stats()
            store.close()

        keep_doing(look_up, look_up, update, store.rebalance, store.stats)
        for _ in range(12):
            process = multiprocessing.get_context("fork").Process(target=worker)
            process.start()
            process.join()
            assert process.exitcode == 0
        store.rebalance()
        look_up()
    """
    result = finish(start_python(busy(code)))
    lines = result.stderr.splitlines()
    assert (result.returncode, len(lines)) == (0, 12), result.stderr
    assert all("placement is frozen" in line and "share=" in line for line in lines)


@pytest.mark.slow
def test_a_forked_child_keeps_its_rows_when_the_parent_updates_and_closes():
    code = """
        look_up()
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            look_up()
            sys.exit(0)  # runs the exit handlers that it inherited
        store.update("wide", ids[:ROWS], rows_of("wide", ids[:ROWS], 1))
        store.close()
        os.write(writing, b"x")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(busy(code)) == "0"
