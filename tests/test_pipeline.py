import itertools
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import run_python, wait_until
from tierstore import Pipeline, TierStoreError

PATIENCE_SECONDS = 30


def same(value):
    return value


@pytest.mark.parametrize("depth", [1, 2, 50])
@pytest.mark.parametrize("count", [0, 1, 2, 500])
def test_results_keep_their_order(depth, count):
    pipeline = Pipeline(lambda n: n + 1, lambda n: n * 2, depth=depth)
    assert list(pipeline.map(range(count))) == [(n + 1) * 2 for n in range(count)]


def test_none_and_exceptions_pass_as_values():
    values = [None, ValueError("only a value"), None]
    assert list(Pipeline(same, same).map(values)) == values


def test_the_next_lookups_run_while_the_dense_phase_does():
    together = threading.Barrier(2, timeout=PATIENCE_SECONDS)

    def sparse(n):
        if n > 0:
            together.wait()
        return n

    def dense(n):
        if n < 4:
            together.wait()
        return n, threading.get_ident()

    results = list(Pipeline(sparse, dense, depth=1).map(range(5)))
    assert results == [(n, threading.get_ident()) for n in range(5)]


@pytest.mark.parametrize("depth", [1, 3])
def test_no_more_than_depth_batches_are_drawn_ahead(depth):
    drawn = []
    results = Pipeline(same, same, depth=depth).map(drawn.append(n) for n in itertools.count())
    for taken in (1, 2, 3):
        next(results)
        wait_until(lambda taken=taken: len(drawn) >= taken + depth)
        time.sleep(0.02)
        assert len(drawn) == taken + depth


@pytest.mark.parametrize("place", ["source", "sparse", "dense"])
@pytest.mark.parametrize("error", [KeyError("bad batch"), SystemExit(3)])
def test_an_error_arrives_after_the_earlier_results(place, error):
    def fail(n):
        if n == 3:
            raise error
        return n

    steps = {"source": same, "sparse": same, "dense": same, place: fail}
    before, seen = set(threading.enumerate()), []
    with pytest.raises(type(error)) as caught:
        seen.extend(Pipeline(steps["sparse"], steps["dense"]).map(map(steps["source"], range(99))))
    assert caught.value is error
    assert seen == [0, 1, 2]
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_stop_iteration_in_a_phase_is_not_taken_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Pipeline(lambda _: next(iter(())), same).map(range(3)))


def test_a_waiting_source_holds_back_neither_results_nor_closing():
    requests, looked_up = queue.Queue(), []
    before = set(threading.enumerate())
    results = Pipeline(looked_up.append, same).map(iter(requests.get, None))
    requests.put("first")
    next(results)
    results.close()
    requests.put("late")
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert looked_up == ["first"]


def test_closing_waits_for_the_lookups_under_way():
    begun, ended = [], []

    def sparse(n):
        begun.append(n)
        time.sleep(0.05)
        ended.append(n)

    results = Pipeline(sparse, same).map(itertools.count())
    next(results)
    wait_until(lambda: len(begun) > 1)
    results.close()
    assert begun == ended


def test_threads_share_a_pipeline():
    pipeline = Pipeline(same, same)
    streams = [range(start, start + 200) for start in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda stream: list(pipeline.map(stream)), streams))
    assert results == [list(stream) for stream in streams]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_stream_and_cannot_hang_on_the_parents():
    pipeline = Pipeline(same, same)
    inherited = pipeline.map(itertools.count())
    next(inherited)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(TierStoreError, match="fork"):
                next(inherited)
            os._exit(0 if list(pipeline.map(range(3))) == [0, 1, 2] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert next(inherited) == 1


@pytest.mark.slow
def test_it_needs_no_torch_and_an_open_stream_lets_the_process_end():
    program = (
        "import itertools, sys, time, tierstore\n"
        "results = tierstore.Pipeline(time.sleep, str).map(itertools.repeat(0.2))\n"
        "next(results)\n"
        "assert 'torch' not in sys.modules"
    )
    run_python(program)


@pytest.mark.slow
def test_the_process_does_not_end_in_the_middle_of_a_lookup():
    program = (
        "import itertools, threading, time, tierstore\n"
        "begun = threading.Event()\n"
        "def sparse(batch):\n"
        "    if batch:\n"
        "        begun.set(), time.sleep(1), print('whole')\n"
        "results = tierstore.Pipeline(sparse, str, depth=1).map(itertools.count())\n"
        "next(results), begun.wait()"
    )
    assert run_python(program) == "whole"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Pipeline(None, same), "sparse"),
        (lambda: Pipeline(same, 3), "dense"),
        (lambda: Pipeline(same, same, depth=0), "depth"),
        (lambda: Pipeline(same, same, depth=1.5), "depth"),
        (lambda: Pipeline(same, same).map(7), "batches"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(TierStoreError, match=cause):
        call()


def test_prefetch_is_shown_the_next_batch_while_this_one_is_looked_up():
    shown = [threading.Event() for _ in range(5)]

    def sparse(batch):
        return shown[batch].is_set() and shown[min(batch + 1, 4)].wait(PATIENCE_SECONDS) and batch

    pipeline = Pipeline(sparse, str, prefetch=lambda batch: shown[batch].set())
    assert list(pipeline.map(range(5))) == list("01234")


def test_with_prefetch_a_waiting_source_holds_nothing_back_and_the_threads_end():
    before, requests = set(threading.enumerate()), queue.SimpleQueue()
    stream = Pipeline(abs, str, prefetch=abs).map(iter(requests.get, None))
    requests.put(-1)
    assert next(stream) == "1"
    threads = set(threading.enumerate()) - before
    stream.close()
    requests.put(None)
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_an_error_from_prefetch_comes_after_the_earlier_results():
    stream = Pipeline(abs, str, prefetch=lambda batch: 1 / batch).map([2, 1, 0, 3])
    assert [next(stream), next(stream)] == ["2", "1"]
    with pytest.raises(ZeroDivisionError):
        next(stream)
    with pytest.raises(TierStoreError, match="prefetch must be callable"):
        Pipeline(abs, str, prefetch=True)
