"""What becomes of a shared store when its owner ends, or its name is removed."""

import contextlib
import os
import resource
import signal
import time

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.processes import run_here, run_python, start_python, wait_until
from tests.stores import files_of, make_store, unused_name
from tests.support import need

ROWS, ALL = 20_000, np.arange(20_000)
SEVENS = np.full((1, 4), 7)


@pytest.fixture
def name():
    with unused_name() as chosen:
        yield chosen
        assert files_of(chosen) == []


def model(value):
    return {"t": np.full((ROWS, 16), value, np.float32)}


def keyed():
    return {"k": ts.Table(np.ones((3, 4), np.float32), keys=[1, 2, -3], max_rows=9)}


@contextlib.contextmanager
def child(code, *arguments):
    """Yield a process once it has printed a line, and kill it afterwards."""
    prelude = "import os, sys, time, signal, numpy as np, tierstore as ts\nif True:"
    with start_python(prelude + code, *arguments) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_worker_saves_what_a_killed_owner_did_not(name, tmp_path):
    code = """
        table = ts.Table(np.ones((3, 4), "f"), keys=[1, 2, -3], max_rows=9)
        store = ts.Store({"k": table}, share=sys.argv[1])
        store.save(sys.argv[2])
        store.upsert("k", [42], np.full((1, 4), 7))
        store.delete("k", [2])
        print(flush=True)
        time.sleep(300)
    """
    with child(code, name, save := tmp_path / "save"):
        worker = ts.Store.attach(name)
    with worker:
        with pytest.raises(ts.TierStoreError, match=r"save\(path\).*discard_changes=True"):
            ts.Store.open(save, share=name)
        assert run_here("share", save, "--name", name) != 0
        worker.save(save)
        with ts.Store.open(save, share=name):
            wait_until(lambda: worker.stats().owner_pid == os.getpid())
            assert worker.gather("k", [42, 1, 2, -3])[:, 0].tolist() == [7, 1, 0, 1]


CHANGES = {
    "update": lambda store: store.update("k", [1], SEVENS),
    "upsert": lambda store: store.upsert("k", [42], SEVENS),
    "delete": lambda store: store.delete("k", [1]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_unsaved_changes_outlast_a_closed_owner_until_they_are_discarded(name, change):
    with make_store(keyed(), share=name) as owner, ts.Store.attach(name) as worker:
        change(owner)
        changed = owner.gather("k", [1, 42]).tolist()
        owner.close()
        with pytest.raises(ts.TierStoreError, match="did not save"):
            make_store(keyed(), share=name)
        with ts.Store.attach(name) as newcomer:
            assert newcomer.gather("k", [1, 42]).tolist() == changed
        with make_store(keyed(), share=name, discard_changes=True):
            assert worker.gather("k", [1, 42])[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("then", ["save", "reload", "stream", "refused"])
def test_a_new_owner_is_welcome_if_nothing_would_be_lost(name, then, tmp_path):
    with make_store(keyed(), share=name) as owner, ts.Store.attach(name):
        if then == "refused":
            with pytest.raises(KeyError):
                owner.update("k", [42], SEVENS)
        else:
            owner.upsert("k", [42], SEVENS)
            if then == "save":
                owner.save(tmp_path / "save")
            else:
                owner.reload(keyed(), atomic=then == "reload")
        owner.close()
        assert files_of(name) == []
        make_store(keyed(), share=name).close()


def test_a_change_during_a_save_is_still_unsaved(name, tmp_path, monkeypatch):
    with make_store(keyed(), share=name) as owner, ts.Store.attach(name):
        faults.before_each_saved_chunk(monkeypatch, lambda: owner.upsert("k", [42], SEVENS))
        owner.save(tmp_path / "save")
        owner.close()
        with pytest.raises(ts.TierStoreError, match="did not save"):
            make_store(keyed(), share=name)


def test_changes_that_no_worker_holds_block_nobody(name):
    with make_store(keyed(), share=name) as owner:
        owner.upsert("k", [42], SEVENS)
    make_store(keyed(), share=name).close()


STOPPED_WORKER = """
        store = ts.Store.attach(sys.argv[1])
        print(store.gather("t", [0])[0, 0], flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(np.unique(store.gather("t", np.arange(20_000))).tolist(), flush=True)
        time.sleep(300)
"""


def wait_until_stopped(process):
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), signal.SIGKILL)", "store.close()"])
def test_a_worker_that_missed_a_reload_goes_on_when_the_owner_ends(name, end, tmp_path):
    code = f"""
        tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", path=sys.argv[2])]
        store = ts.Store({{"t": np.ones((20_000, 16), "f")}}, tiers, share=sys.argv[1])
        print(flush=True)
        while not os.path.exists(sys.argv[2] + "/go"):
            time.sleep(0.01)
        store.reload({{"t": np.full((20_000, 16), 2, "f")}})
        {end}
    """
    with child(code, name, tmp_path) as owner, child(STOPPED_WORKER, name) as worker:
        wait_until_stopped(worker)
        (tmp_path / "go").touch()
        owner.wait(120)
        worker.send_signal(signal.SIGCONT)
        assert worker.stdout.readline() in ("[1.0]\n", "[2.0]\n"), worker.stderr.readline()
    make_store(model(3), share=name).close()


@pytest.mark.slow
def test_a_replaced_model_is_counted_and_kept_until_its_last_worker_moves_on(name, monkeypatch):
    faults.shorten_waits_for_readers(monkeypatch)
    with make_store(model(1), share=name) as owner, child(STOPPED_WORKER, name) as worker:
        wait_until_stopped(worker)
        are_mapped = faults.watch_rows(owner)
        owner.reload(model(2))
        owner.reload(model(3))
        assert owner.stats().outdated_processes == 1 and are_mapped()
        worker.send_signal(signal.SIGCONT)
        assert worker.stdout.readline() == "[3.0]\n"
        wait_until(lambda: not (are_mapped() or owner.stats().outdated_processes))
        assert owner.stats().lookups == 1 + ROWS


@pytest.mark.slow
def test_attach_waits_out_its_timeout_while_a_killed_owner_exits(name, tmp_path):
    code = """
        tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", path=sys.argv[2])]
        store = ts.Store({"t": np.ones((1000, 16), "f")}, tiers, share=sys.argv[1])
        ballast = bytearray(b"x") * (200 << 20)  # so that exiting takes a while
        print(flush=True)
        time.sleep(300)
    """
    make_store(model(1), [ts.Tier("dram", "10%"), ts.Tier("flash", path=tmp_path)]).close()
    with child(code, name, tmp_path) as owner:
        owner.kill()
        started = time.monotonic()
        try:
            with ts.Store.attach(name, timeout_seconds=1) as worker:
                assert worker.gather("t", [999]).all()
        except ts.TierStoreError:
            assert time.monotonic() - started >= 1
    make_store(model(1), share=name).close()


@pytest.mark.slow
def test_a_forked_worker_reaches_a_replaced_file_without_the_owner(name, tmp_path):
    owner_code = """
        tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True)]
        store = ts.Store.open(sys.argv[2], tiers, share=sys.argv[1])
        print(flush=True)
        time.sleep(300)
    """
    parent_code = """
        import os, signal, sys, time, tierstore as ts
        store = ts.Store.attach(sys.argv[1])
        os.unlink(sys.argv[2])
        os.kill(store.stats().owner_pid, signal.SIGKILL)
        while store.stats().owner_pid:
            time.sleep(0.01)
        if os.fork():
            os.wait()
        else:
            print(store.gather("t", range(20_000)).mean())
    """
    with make_store(model(1)) as store:
        store.save(save := tmp_path / "save")
    with child(owner_code, name, save):
        assert run_python(parent_code, name, save) == "1.0"


def remove_files(name):
    for path in files_of(name):
        path.unlink()


def test_a_living_owner_puts_its_name_back(name):
    with make_store(model(1), share=name) as owner, ts.Store.attach(name) as worker:
        for value in (1, 2):
            remove_files(name)
            with ts.Store.attach(name, timeout_seconds=60) as newcomer:
                assert newcomer.gather("t", [0])[0, 0] == value
                with pytest.raises(ts.TierStoreError, match="already has an owner"):
                    make_store(model(9), share=name)
                remove_files(name)
                owner.reload(model(value + 1))
                assert newcomer.gather("t", [0])[0, 0] == worker.gather("t", [0])[0, 0] == value + 1


@pytest.mark.slow
def test_an_owner_never_takes_or_removes_the_name_of_another(name):
    code = """
        store = ts.Store({"t": np.ones((10, 16), "f")}, share=sys.argv[1])
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            store.reload({"t": np.ones((10, 16), "f")})
        except ts.TierStoreError as error:
            print(error)
        store.close()
    """
    with child(code, name) as first:
        wait_until_stopped(first)
        remove_files(name)
        with make_store(model(2), share=name):
            files = [path.stat().st_ino for path in files_of(name)]
            first.send_signal(signal.SIGCONT)
            assert f"already has an owner, process {os.getpid()}" in first.communicate()[0]
            assert [path.stat().st_ino for path in files_of(name)] == files
            with ts.Store.attach(name) as worker:
                assert worker.gather("t", [0])[0, 0] == 2


@pytest.mark.parametrize("cure", ["save", "discard"])
def test_a_worker_keeps_unsaved_updates_that_a_removed_name_hid(name, cure, tmp_path, caplog):
    with make_store(keyed(), share=name) as owner, ts.Store.attach(name) as worker:
        owner.upsert("k", [42], SEVENS)
        owner.close()
        remove_files(name)
        with make_store(keyed(), share=name) as unaware:
            assert worker.gather("k", [42])[0, 0] == 7
            assert "save(path)" in caplog.text and "discard_changes=True" in caplog.text
            if cure == "save":
                worker.save(tmp_path / "save")
                unaware.reload(tmp_path / "save")
                assert worker.stats().owner_pid and worker.gather("k", [42])[0, 0] == 7
        if cure == "discard":
            with make_store(model(1), share=name, discard_changes=True):
                assert list(worker.tables) == ["t"]


@pytest.mark.slow
def test_sharing_needs_no_constant_that_an_old_build_of_python_lacks(name):
    code = """
        import fcntl, os, sys
        for constant in "F_OFD_SETLK", "F_OFD_SETLKW", "F_OFD_GETLK":
            vars(fcntl).pop(constant, None)
        vars(os).pop("O_TMPFILE", None)
        import numpy as np, tierstore as ts
        with ts.Store({"t": np.ones((10, 16), "f")}, share=sys.argv[1]):
            print(ts.Store.attach(sys.argv[1]).stats().processes)
    """
    assert run_python(code, name) == "2"


def test_a_streamed_reload_that_fails_part_way_shows_until_one_succeeds(name, tmp_path):
    prometheus = need("prometheus_client")
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", path=tmp_path)]
    with make_store(model(1), tiers, share=name) as owner, ts.Store.attach(name) as worker:
        registry = prometheus.CollectorRegistry()
        registry.register(ts.PrometheusCollector(worker))
        owner.update("t", [0], model(1)["t"][:1])  # compiles, which writes files
        with pytest.raises(ValueError, match="same tables"):
            owner.reload(keyed(), atomic=False)
        assert not worker.stats().partly_reloaded
        for atomic in (False, True):
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
            try:
                with pytest.raises(ts.TierStoreError, match="stopped part-way"):
                    owner.reload(model(2), atomic=False)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert worker.stats().partly_reloaded
            assert registry.get_sample_value("tierstore_partly_reloaded") == 1
            with pytest.raises(ts.TierStoreError, match="rows of two models"):
                owner.save(tmp_path / "save")
            owner.reload(model(3), atomic=atomic)
            assert registry.get_sample_value("tierstore_partly_reloaded") == 0
            assert (worker.gather("t", ALL) == 3).all()


@pytest.mark.slow
def test_an_owner_that_is_killed_in_a_streamed_reload_leaves_that_visible(name):
    code = """
        model = lambda value: {f"t{n}": np.full((20_000, 16), value, "f") for n in range(20)}
        store = ts.Store(model(1), share=sys.argv[1])
        print(flush=True)
        while store.stats().processes < 2:
            time.sleep(0.01)
        from tests import faults
        from pytest import MonkeyPatch
        def die_part_way():
            if store.gather("t0", [0])[0, 0] == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        faults.before_each_streamed_chunk(MonkeyPatch(), die_part_way)
        store.reload(model(2), atomic=False)
    """
    with child(code, name) as owner, ts.Store.attach(name) as worker:
        assert owner.wait(120) == -signal.SIGKILL
        assert {worker.gather(table, [0])[0, 0] for table in worker.tables} == {1, 2}
        assert worker.stats().partly_reloaded
        with make_store(model(3), share=name):
            assert not worker.stats().partly_reloaded
