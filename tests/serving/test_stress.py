"""Readers against migrations and updates, and proof that the check can fail."""

import json

import pytest

from tests.processes import run_python

pytestmark = pytest.mark.slow

STRESS = """
    from tests.serving.stress import main
    main(10**8)
"""

TAKE_OUT_THE_WAIT = """
    from tierstore._memory.slots import Slots
    assert Slots.wait
    Slots.wait = lambda self, mark, seconds: True
"""


def test_of_a_hundred_million_rows_none_is_wrong_torn_or_stale():
    report = json.loads(run_python(STRESS, quiet=True))
    assert report["faults"] == {}
    assert report["counts"]["rows"] >= 10**8


def test_the_same_run_fails_without_the_wait_before_frame_reuse():
    report = json.loads(run_python(TAKE_OUT_THE_WAIT + STRESS, quiet=True))
    assert report["faults"].keys() & {"wrong", "torn"}
