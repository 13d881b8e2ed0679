"""``tierstore share``: its flags, its signals and its metrics."""

import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_here, wait_until
from tests.services import request, share
from tests.stores import files_of, make_store
from tests.support import need

ALL = np.arange(2000)
OLD, NEW = np.random.default_rng(0).standard_normal((2, len(ALL), 16), np.float32)
TIERS = "--tier", "dram=10%", "--tier", "cxl=emulated"
SIGNALS = signal.SIGHUP, signal.SIGTERM, signal.SIGINT

SIGNALLING_POLICY = """
import signal
from tierstore.policies import Static

class Signalling(Static):
    def start(self, layout):
        if not vars(self).setdefault("has_signalled", False):
            self.has_signalled = True
            signal.raise_signal({number})
        return super().start(layout)
"""


def write(path, rows):
    with make_store({"t": rows}) as store:
        store.save(path)


@pytest.fixture
def save(tmp_path):
    write(tmp_path / "model.tierstore", OLD)
    return tmp_path / "model.tierstore"


def run_beside(client, save, name, *flags):
    """Run the command on this thread until `client`, given an attached store, has returned."""

    def attach_and_stop():
        try:
            with ts.Store.attach(name, timeout_seconds=120) as store:
                client(store)
        finally:
            signal_the_command(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, lambda *_: None)  # in case the command has ended
    try:
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(attach_and_stop)
            assert run_here("share", save, "--name", name, *flags) == 0
            outcome.result()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert files_of(name) == []


def signal_the_command(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def signalling_policy(folder, number):
    """Return the flags for a policy that sends a signal from the middle of the first load."""
    (path := folder / f"{number.name}.py").write_text(SIGNALLING_POLICY.format(number=int(number)))
    return "--policy", f"{path}:Signalling"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(
            (["--tier", text], "--tier takes")
            for text in ("x=", "x=fast", "x=10%,", "x=node:", "x=node:1,2GB", "x=emulated,mapped")
        ),
        (["--tier", "=10%"], "name must not be empty"),
        (["--tier", "x=110%"], "at most 100%"),
        (["--tier", "x=device:"], "must be a path"),
        (["--tier", "x=10%", "--tier", "y"], "does not say where"),
        (["--tier", "x=10%"], "hold"),
        (["--policy", "best"], "best"),
        (["--name", "a/b"], "letters, digits"),
        (["--metrics-port", "65536"], "65535"),
    ],
)
def test_a_mistake_is_one_sentence_and_leaves_nothing_behind(save, name, capsys, flags, cause):
    handlers = list(map(signal.getsignal, SIGNALS))
    assert run_here("share", save, "--name", name, *flags) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and cause in output.err
    assert files_of(name) == [] and list(map(signal.getsignal, SIGNALS)) == handlers


def test_a_missing_file_a_taken_name_and_a_taken_port_are_named(save, name, capsys):
    need("prometheus_client")
    assert run_here("share", "absent.tierstore", "--name", name) == 2
    assert "absent.tierstore" in capsys.readouterr().err
    with make_store({"t": NEW}, share=name):
        assert run_here("share", save, "--name", name) == 2
        assert f"already has an owner, process {os.getpid()}" in capsys.readouterr().err
        with ts.Store.attach(name) as store:
            assert np.array_equal(store.gather("t", ALL), NEW)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert run_here("share", save, "--name", name, "--metrics-port", port) == 2
    assert f"127.0.0.1:{port}" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_request_to_stop_ends_the_first_load(save, name, tmp_path, capsys, number):
    assert run_here("share", save, "--name", name, *signalling_policy(tmp_path, number)) == 0
    assert capsys.readouterr() == ("", "") and files_of(name) == []


def test_a_hangup_during_the_first_load_is_a_reload_after_it(save, name, tmp_path):
    def client(store):
        wait_until(lambda: store.stats().generation == 1)
        assert np.array_equal(store.gather("t", ALL), OLD)

    run_beside(client, save, name, *signalling_policy(tmp_path, signal.SIGHUP))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "flags", "generation"),
    [
        ("emulated", ["--stream"], 0),
        ("mapped", [], 1),
        ("direct", [], 1),
        ("path:{folder}", [], 1),
    ],
)
def test_a_link_is_followed_anew_at_each_reload(save, name, tmp_path, place, flags, generation):
    link, newer = tmp_path / "current", tmp_path / "newer.tierstore"
    link.symlink_to(save)
    write(newer, NEW)

    def client(store):
        assert np.array_equal(store.gather("t", ALL), OLD)
        assert store.placement("t").mean() == pytest.approx(0.9)
        link.unlink()
        link.symlink_to(newer)
        signal_the_command(signal.SIGHUP)
        wait_until(lambda: np.array_equal(store.gather("t", ALL), NEW))
        assert store.stats().generation == generation

    tiers = "--tier", "dram=10%", "--tier", f"far={place.format(folder=tmp_path)}"
    run_beside(client, link, name, *tiers, *flags)


@pytest.mark.slow
def test_the_life_of_an_owner(save, name):
    need("prometheus_client")

    def metric(series):
        status, text = request(port, "/metrics")
        assert status == 200
        return sum(map(float, re.findall(rf"^tierstore_{series}\S* (\S+)$", text, re.MULTILINE)))

    with share(save, name, *TIERS, "--metrics-port", 0) as owner:
        pid, port = map(int, owner.wait_for(r"ready: process (\d+) .*127\.0\.0\.1:(\d+)/metrics"))
        with ts.Store.attach(name) as store:
            assert store.stats().owner_pid == pid == owner.process.pid
            assert np.array_equal(store.gather("t", ALL), OLD)
            assert metric("lookups_total") == len(ALL)

            whole = save.read_bytes()
            middle = len(whole) // 2
            flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
            for failures, content in enumerate([flipped, whole[:middle], b"", None], start=1):
                save.unlink()
                if content is not None:
                    save.write_bytes(content)
                owner.process.send_signal(signal.SIGHUP)
                assert save.name in owner.wait_for("reload failed.*", failures)
                assert np.array_equal(store.gather("t", ALL), OLD)

            write(save, NEW)
            owner.process.send_signal(signal.SIGHUP)
            wait_until(lambda: metric('reloads_total{result="succeeded"') == 1)
            assert metric('reloads_total{result="failed"') == 4
            assert np.array_equal(store.gather("t", ALL), NEW)

            assert owner.end() == 0 and "Traceback" not in owner.output
            assert np.array_equal(store.gather("t", ALL), NEW)
            assert store.stats().owner_pid is None
    assert files_of(name) == []


@pytest.mark.slow
def test_a_new_worker_waits_for_an_owner_if_a_killed_one_took_its_file_along(save, name):
    with share(save, name, "--tier", "dram=10%", "--tier", "f=direct") as owner:
        owner.wait_for("ready")
        with ts.Store.attach(name) as old, ThreadPoolExecutor(1) as pool:
            save.unlink()
            owner.end(signal.SIGKILL)
            with pytest.raises(ts.TierStoreError, match="cannot be reached"):
                ts.Store.attach(name)
            waiting = pool.submit(ts.Store.attach, name, timeout_seconds=60)
            assert not wait([waiting], 0.2).done
            assert np.array_equal(old.gather("t", ALL), OLD)
            with make_store({"t": NEW}, share=name), waiting.result() as new:
                assert np.array_equal(new.gather("t", ALL), NEW)
