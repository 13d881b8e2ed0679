"""examples/server.py under real servers, with real requests on loopback."""

import contextlib
import http.client
import json
import os
import random
import runpy
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import tierstore as ts
from tests.processes import Service, wait_until
from tests.services import request, share
from tests.stores import files_of
from tests.support import ROOT, need

torch = need("torch")
import tierstore.torch  # noqa: E402

pytestmark = pytest.mark.slow

CLIENTS, ROLLOUTS = 4, 20
GUNICORN = "gunicorn --no-control-socket --bind 127.0.0.1:0"
PRELOADING = f"{GUNICORN} --preload examples.server:wsgi"
SERVERS = {
    "gunicorn": f"{GUNICORN} examples.server:wsgi",
    # A busy machine must not make uvicorn take a worker that is still starting for a hung one.
    "uvicorn": "uvicorn --host 127.0.0.1 --port 0 --no-access-log "
    "--timeout-worker-healthcheck 120 examples.server:asgi",
}
TIERS = "--tier", "dram=10%", "--tier", "flash=direct"


def run_example():
    """Return the example's variables, as they are in a worker that has found no owner."""
    with mock.patch("tierstore.torch.attach", side_effect=ts.TierStoreError("no owner")):
        return runpy.run_path(str(ROOT / "examples/server.py"))


@pytest.fixture(autouse=True)
def keep_torch_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


class Versions:
    """Saves of the example's model, and the plain torch models that they were made from."""

    def __init__(self, folder):
        example, self._folder, self.models = run_example(), folder, {}
        self.items, self.path = example["ITEMS"], folder / "model.tierstore"
        for _ in range(3):
            plain, tiered = example["Ranker"]().eval(), example["Ranker"]().eval()
            with tierstore.torch.tier(tiered, checkpoint=plain.state_dict()):
                version = tierstore.torch.save(tiered, folder / "new")
            (folder / "new").rename(folder / version)
            self.models[version] = plain.requires_grad_(False)

    def put_in_place(self, turn):
        version = list(self.models)[turn % len(self.models)]
        os.rename(shutil.copy(self._folder / version, self._folder / "new"), self.path)
        return version


class Clients:
    """Each sends one request after another, and checks every score."""

    def __init__(self, port, pool, versions, workers):
        self.pause_seconds, self._workers = 0.01, workers
        self.answers, self.unanswered = [], []
        """The worker and the version of each answer, and the requests that got none."""
        self._port, self._versions, self._stop = port, versions, threading.Event()
        self._futures = [pool.submit(self._send, random.Random(n)) for n in range(CLIENTS)]

    def wait_for(self, condition):
        """Wait until the answers from now on meet a condition, and return what that gives."""
        start = len(self.answers)

        def is_met():
            for future in self._futures:
                if future.done():
                    future.result()
            return condition(self.answers[start:])

        wait_until(is_met)
        return is_met()

    def wait_for_answers(self, count):
        self.wait_for(lambda answers: len(answers) >= count)

    def wait_for_every_worker(self, version, killed=()):
        """Return the living workers, once each has answered with a version."""

        def workers(answers):
            found = {pid for pid, seen in answers if seen == version and pid not in killed}
            return len(found) >= self._workers and sorted(found)

        return self.wait_for(workers)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for future in self._futures:
            future.result()

    def _send(self, rng):
        while not self._stop.wait(self.pause_seconds):
            ids = [rng.choices(range(self._versions.items), k=count) for count in (30, 8)]
            body = json.dumps({"history": ids[0], "candidates": ids[1]})
            try:
                status, text = request(self._port, "/score", body)
            except (ConnectionError, http.client.HTTPException) as error:
                self.unanswered.append(error)
                continue
            assert status == 200, text
            answer = json.loads(text)
            expected = self._versions.models[answer["version"]](*map(torch.tensor, ids))
            is_right = torch.allclose(torch.tensor(answer["scores"]), expected, atol=1e-5)
            assert is_right, "the scores are not those of one version"
            self.answers.append((answer["worker"], answer["version"]))


def roll_out(folder, name, server, rollouts, kill_share, count=3):
    need(server.split()[0])
    versions, rng, killed = Versions(folder), random.Random(0), []
    version = versions.put_in_place(0)
    with contextlib.ExitStack() as stack:

        def start_owner():
            owner = stack.enter_context(share(versions.path, name, *TIERS))
            owner.wait_for(f"ready: .* version {version}")
            return owner

        owner = start_owner()
        web = stack.enter_context(Service(*server.split(), "--workers", count, STORE_NAME=name))
        port = int(web.wait_for(r"http://127\.0\.0\.1:([1-9]\d*)"))
        if server.startswith("uvicorn"):  # which listens only once a worker is up
            web.wait_for("startup complete", count)
        with ThreadPoolExecutor(CLIENTS) as pool, Clients(port, pool, versions, count) as clients:
            workers = clients.wait_for_every_worker(version)
            for turn in range(1, rollouts + 1):
                version = versions.put_in_place(turn)
                owner.process.send_signal(signal.SIGHUP)
                clients.wait_for_answers(rng.randrange(40) // 2)
                if rng.random() < kill_share:
                    os.kill(victim := rng.choice(workers), signal.SIGKILL)
                    killed.append(victim)
                if rng.random() < kill_share / 2:
                    owner.end(signal.SIGKILL)
                    killed.append("owner")
                    # Fewer requests leave the machine to the owner that is starting.
                    with mock.patch.object(clients, "pause_seconds", 0.1):
                        owner = start_owner()
                workers = clients.wait_for_every_worker(version, killed)
        # No server could answer the request that a worker holds as it is killed.
        assert len(clients.unanswered) <= len(killed) - killed.count("owner")
        assert "Traceback" not in web.output
        web.end()
        assert owner.end() == 0
    assert files_of(name) == []
    return killed


def test_every_answer_is_one_versions_through_rollouts_and_kills(tmp_path, name):
    killed = roll_out(tmp_path, name, PRELOADING, ROLLOUTS, kill_share=0.4)
    assert 2 <= killed.count("owner") <= len(killed) - 4


def test_that_test_fails_without_the_version_check(tmp_path, name):
    (settings := tmp_path / "settings.py").write_text(
        "import pytest\nfrom tests import faults\nfaults.let_versions_mix(pytest.MonkeyPatch())\n"
    )
    with pytest.raises(AssertionError, match="not those of one version"):
        roll_out(tmp_path, name, f"{PRELOADING} --config {settings}", ROLLOUTS, kill_share=0.4)


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_no_request_fails_where_each_worker_attaches_by_itself(tmp_path, name, server):
    roll_out(tmp_path, name, server, rollouts=2, kill_share=0, count=2)


def test_a_worker_starts_without_an_owner_and_blames_only_bad_requests(tmp_path, name, monkeypatch):
    monkeypatch.setenv("STORE_NAME", name)
    versions, server = Versions(tmp_path), run_example()
    versions.put_in_place(0)

    def status(body='{"history": [], "candidates": [1]}'):
        return server["respond"]("POST", "/score", body.encode())[0]

    assert status() == 503
    with ts.Store.open(versions.path, share=name):
        with server["served"]():
            assert status() == 200
            for bad in ("", "[]", "{}", "[" * 100_000):
                assert status(bad) == 400
            for bad in (3, [1.5], [[1]], [-1], [versions.items], [1 << 64]):
                assert status(json.dumps({"history": [1], "candidates": bad})) == 400
        assert status() == 503
