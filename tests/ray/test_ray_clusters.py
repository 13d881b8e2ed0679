"""Runs the tests that start Ray, each file in a process that has only loopback."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.loopback import can_isolate, run_isolated
from tests.support import missing
from tests.test_docs import PAGES, runnable_blocks


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["on_two_nodes", "without_a_cluster"])
def test_ray(name):
    if find_spec("ray") is None:
        missing("ray")
    if not can_isolate():
        missing("unshare and ip, and the right to make a network namespace")
    file = Path(__file__).with_name(f"{name}.py")
    command = [sys.executable, "-m", "pytest", "-x", "--tb=short", "-p", "no:cacheprovider", file]
    child = run_isolated(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=1150)
    assert child.returncode == 0, child.stdout.decode(errors="replace")


def test_no_example_that_runs_outside_the_namespace_can_start_ray():
    examples = [code for page in PAGES for _, _, code in runnable_blocks(page)]
    assert examples
    assert [code for code in examples if re.search(r"\bray\b", code)] == []
