"""The one way to run a child process: for what may crash, hang, fork, be killed or keep serving."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

from tests.support import ROOT


def start(*command, cwd=ROOT, output=subprocess.PIPE, **environment):
    """Start a program in a session of its own. A variable that is given as None is unset."""
    variables = {**os.environ, **environment}
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def start_python(code, *arguments, prefix=(), **options):
    """Start a script. `prefix` is a program that runs Python, such as ``unshare``."""
    python = sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)
    return start(*prefix, *python, *arguments, **options)


def finish(process, timeout_seconds=300):
    """Wait for a process. One that hangs fails the test, and is killed with its children."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout_seconds)
        except BaseException:
            _kill_session(process)
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def output_of(process, *, quiet=False):
    """Return what a process prints. It must succeed and, if `quiet`, write nothing to stderr."""
    done = finish(process)
    report = f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert done.returncode == 0 and not (quiet and done.stderr), report
    return done.stdout.strip()


def run(*command, quiet=False, **options):
    return output_of(start(*command, **options), quiet=quiet)


def run_python(code, *arguments, quiet=False, **options):
    return output_of(start_python(code, *arguments, **options), quiet=quiet)


def run_here(*arguments):
    """Run ``tierstore ARGUMENTS`` in this process, which is quicker, and return its exit status."""
    with mock.patch.object(sys, "argv", ["tierstore", *map(str, arguments)]):
        try:
            runpy.run_module("tierstore", run_name="__main__")
        except SystemExit as end:
            return end.code or 0
    return 0


class Service:
    """Runs ``python -m ARGUMENTS`` for the length of a ``with`` block, with all its children."""

    def __init__(self, *arguments, **environment):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = start(sys.executable, "-m", *arguments, output=self._log, **environment)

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
        _kill_session(self.process)
        self.process.wait()
        print(self.output)  # shown if the test failed
        self._log.close()


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def _kill_session(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
