"""examples/server.py under real servers, with real requests on loopback."""

import json
import os
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.deployment.services import request, share
from tests.processes import Service, wait_until
from tests.stores import files_of, make_store
from tests.support import ROOT, need

pytestmark = pytest.mark.slow

WORKERS, CLIENTS, ROWS, TABLES = 4, 6, 5000, ("user", "item")
# Whole numbers, so that a sum is the same in any order.
MODELS = np.random.default_rng(0).integers(-999, 999, (2, len(TABLES), ROWS, 16)).astype(np.float32)
SERVERS = {
    "gunicorn": "gunicorn --no-control-socket --bind 127.0.0.1:0 examples.server:wsgi",
    "gunicorn-preload": "gunicorn --no-control-socket --preload --bind 127.0.0.1:0 "
    "examples.server:wsgi",
    # A busy machine must not make uvicorn take a worker that is still starting for a hung one.
    "uvicorn": "uvicorn --host 127.0.0.1 --port 0 --timeout-worker-healthcheck 120 "
    "--no-access-log examples.server:asgi",
}


def write_model(path, number):
    with make_store(dict(zip(TABLES, MODELS[number], strict=True))) as store:
        store.save(path)


def is_dead(pid):
    """A zombie's other threads may still hold its sockets."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    return "\tZ (zombie)" in status and "Threads:\t1\n" in status


class Clients:
    """Each sends one request after another, and never sends one twice."""

    def __init__(self, port, pool):
        self.answers = []
        """The worker that gave each, and the model that it matches."""
        self.turns = [threading.Lock() for _ in range(CLIENTS)]
        self._port, self._stop = port, threading.Event()
        self._futures = [pool.submit(self._send, number) for number in range(CLIENTS)]

    def wait_for(self, condition):
        """Wait until the answers from now on meet a condition, and return them."""
        start = len(self.answers)

        def is_met():
            for future in self._futures:
                if future.done():
                    future.result()
            return condition(self.answers[start:])

        wait_until(is_met)
        return self.answers[start:]

    def wait_for_every_worker(self):
        return self.wait_for(lambda answers: len({worker for worker, _ in answers}) >= WORKERS)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for future in self._futures:
            future.result()

    def _send(self, number):
        rng = np.random.default_rng(number)
        # The pause leaves the machine to workers that are starting.
        while not self._stop.wait(0.02):
            ids = rng.integers(ROWS, size=(len(TABLES), 4, 30))
            body = json.dumps(dict(zip(TABLES, ids.tolist(), strict=True)))
            with self.turns[number]:
                status, text = request(self._port, "/pool", body)
                assert status == 200, text
                answer = json.loads(text)
                expected = [
                    np.hstack([rows[bags].sum(1) for rows, bags in zip(model, ids, strict=True)])
                    for model in MODELS
                ]
                matches = [np.array_equal(answer["pooled"], pooled) for pooled in expected]
                assert sum(matches) == 1, "the rows match neither model"
                self.answers.append((answer["worker"], matches.index(True)))


@pytest.mark.parametrize("server", SERVERS)
def test_no_request_fails_through_reloads_and_a_killed_worker(tmp_path, name, server):
    command = SERVERS[server].split()
    need(command[0])
    write_model(save := tmp_path / "model.tierstore", 0)
    with share(save, name, "--tier", "dram=10%", "--tier", "cxl=emulated") as owner:
        owner.wait_for("ready")
        with (
            Service(*command, "--workers", WORKERS, STORE_NAME=name) as web,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            port = int(web.wait_for(r"http://127\.0\.0\.1:([1-9]\d*)"))
            if server == "uvicorn":  # which listens only once a worker is up
                web.wait_for("startup complete", WORKERS)
            with Clients(port, pool) as clients:
                victim = clients.wait_for_every_worker()[-1][0]
                assert {model for _, model in clients.answers} == {0}
                reload_under_traffic(owner, clients, save, 1)
                # No server could answer a request that a worker holds as it is killed.
                for turn in clients.turns:
                    turn.acquire()
                os.kill(victim, signal.SIGKILL)
                wait_until(lambda: is_dead(victim))
                for turn in clients.turns:
                    turn.release()
                reload_under_traffic(owner, clients, save, 2)
            assert len({worker for worker, _ in clients.answers}) == WORKERS + 1

            stats = json.loads(request(port, "/stats")[1])["stats"]
            assert (stats["owner_pid"], stats["generation"]) == (owner.process.pid, 2)
            assert stats["lookups"] == len(clients.answers) * len(TABLES) * 4 * 30
            for bad in ("", "[]", '{"user": 3}', '{"ad": [[1]]}', f'{{"user": [[{ROWS}]]}}'):
                assert request(port, "/pool", bad)[0] == 400
            web.end()
        assert owner.end() == 0
    assert files_of(name) == []


def reload_under_traffic(owner, clients, save, count):
    write_model(save, count % 2)
    owner.process.send_signal(signal.SIGHUP)
    owner.wait_for("reloaded", count)
    clients.wait_for(lambda answers: len(answers) > 5 * CLIENTS)
    for turn in clients.turns:  # the requests that began before have ended
        with turn:
            pass
    assert {model for _, model in clients.wait_for_every_worker()} == {count % 2}


def test_a_fault_of_the_store_is_not_blamed_on_the_request(name, monkeypatch):
    monkeypatch.setenv("STORE_NAME", name)
    with make_store({"user": MODELS[0, 0]}, share=name):
        server = runpy.run_path(str(ROOT / "examples/server.py"))
        with server["attached"]():
            for bad in ('{"user": [[1.5]]}', f'{{"user": [[{1 << 64}]]}}', "[" * 100_000):
                assert server["respond"]("POST", "/pool", bad.encode())[0] == 400
        assert server["respond"]("POST", "/pool", b'{"user": [[1]]}')[0] == 503


def test_a_worker_starts_without_an_owner_and_serves_once_there_is_one(name, monkeypatch):
    monkeypatch.setenv("STORE_NAME", name)
    attach = ts.Store.attach
    monkeypatch.setattr(ts.Store, "attach", lambda name, **options: attach(name))  # no waiting
    server = runpy.run_path(str(ROOT / "examples/server.py"))
    requests = [("POST", "/pool", b'{"user": [[1]]}'), ("GET", "/stats", b"")]
    assert [server["respond"](*each)[0] for each in requests] == [503, 503]
    with make_store({"user": MODELS[0, 0]}, share=name):
        assert [server["respond"](*each)[0] for each in requests] == [200, 200]
        server["attached"]().close()
