"""The loops that epochs run are compiled on the epoch thread, and not while a store is built."""

import pytest

from tests.stores import run_python

pytestmark = pytest.mark.slow

_PRELUDE = """
    import os, signal, sys, threading, time
    import numpy as np
    import tierstore as ts
    from tests import faults

    folder, rows, ids = sys.argv[1], np.ones((999, 16), np.float32), np.arange(999)
    in_memory = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    over_file = [ts.Tier("dram", "10%"), ts.Tier("flash", path=folder)]

    def is_for_epochs(function):
        return function.__module__.startswith(("tierstore.policies", "tierstore._engine"))
"""

_BUILD = """
    faults.report_compiling(lambda f: is_for_epochs(f) and print(f.__name__))
    for tiers in (in_memory, over_file):
        with ts.Store({"a": rows}, tiers, interval_seconds=None) as store:
            store.lookup("a", ids, [0])
    with ts.Store.open(f"{folder}/save", in_memory, interval_seconds=None) as store:
        assert store.placement("a")[-1] == 0
"""

_SAVE = """
    with ts.Store({"a": rows}, in_memory, interval_seconds=None) as store:
        store.gather("a", np.tile(ids[-50:], 99))
        store.rebalance()
        store.save(f"{folder}/save")
"""

_EPOCHS = """
    from tests.policies.rig import Rig, layout_of

    names = "frequency", "learned", "cxl-aware", "lru"
    for name in names:
        with ts.Store({"a": rows}, in_memory, policy=name, interval_seconds=None) as store:
            store.rebalance()
    faults.report_compiling(print)
    for name in names:
        rig = Rig(name, layout_of(50, [25, 50]), latency_ns=[900, 300])
        for _ in range(300):  # past the last stamp of a history
            rig.step(np.arange(50))
"""

_SLOW_COMPILER = """
    began = threading.Event()

    def dawdle(function):
        if is_for_epochs(function) and not began.is_set():
            began.set()
            time.sleep(3)

    faults.report_compiling(dawdle)
    with ts.Store({"a": rows}, in_memory, interval_seconds=0.05) as store:
        began.wait()
        interrupt = threading.main_thread().ident, signal.SIGINT  # while the fork waits
        threading.Timer(1, signal.pthread_kill, interrupt).start()
        if not (child := os.fork()):
            ts.Store({"a": ts.Table(rows, dtype="int8")}, in_memory).close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        store.rebalance()
        print(store.stats().policy_errors)
"""


def test_building_a_store_and_a_first_lookup_compile_nothing_for_epochs(tmp_path):
    run_python(_PRELUDE + _SAVE, tmp_path)
    assert run_python(_PRELUDE + _BUILD, tmp_path) == ""


def test_no_epoch_after_a_stores_first_compiles_anything(tmp_path):
    assert run_python(_PRELUDE + _EPOCHS, tmp_path) == ""


def test_a_slow_compiler_is_no_hang_and_leaves_a_forked_child_able_to_compile(tmp_path):
    assert run_python(_PRELUDE + _SLOW_COMPILER, tmp_path) == "0"
