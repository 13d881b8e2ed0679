"""Long-running processes for a test to talk to, and names for the stores that they share."""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from tests.serving.processes import wait_until
from tests.support import ROOT
from tierstore._store.segment.names import SharedName


@contextlib.contextmanager
def unused_name():
    """Yield a name for a store, and remove whatever a failed test left under it."""
    name = f"test-{uuid.uuid4().hex}"
    try:
        yield name
    finally:
        for path in files_of(name):
            path.unlink(missing_ok=True)


def files_of(name):
    path = Path(SharedName(name).path)
    return list(path.parent.glob(f"{path.name}*"))


class Service:
    """Runs ``python -m ARGUMENTS`` for the length of a ``with`` block, with all its children."""

    def __init__(self, *arguments, **environment):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern, times=1):
        """Return the last of so many matches in the output."""

        def has_come():
            has_ended = self.process.poll() is not None
            found = len(re.findall(pattern, self.output)) >= times
            assert found or not has_ended, f"it ended without printing {pattern!r}"
            return found

        wait_until(has_come)
        return re.findall(pattern, self.output)[times - 1]

    def end(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.output)  # shown if the test failed
        self._log.close()


def share(save, name, *flags):
    return Service("tierstore", "share", save, "--name", name, *flags)


def request(port, path, body=None):
    """Return the status and the body of an answer from loopback. No proxy is asked."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as server:
        server.request("GET" if body is None else "POST", path, body)
        response = server.getresponse()
        return response.status, response.read().decode()
