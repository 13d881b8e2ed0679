"""Reader processes against every change and every death, and proof that the check can fail."""

import json

import numpy as np
import pytest

from tests.deployment.stress import ALL, KEYED, TICKS, Ledger, keyed_rows
from tests.processes import run_python
from tests.serving.stress import rows_of

STRESS = """
    import sys
    from tests.deployment.stress import main
    main(sys.argv[1], 10**8)
"""

SABOTAGE = """
    from tierstore._memory.slots import Slots
    assert Slots.{method}
    Slots.{method} = lambda *arguments: True
    # Or a reload would wait until readers had found it by themselves, and free rows under them.
    import tierstore._store.owner.owner
    tierstore._store.owner.owner._LEAVING_SECONDS, Slots.are_idle = 0, lambda self: False
"""


@pytest.mark.slow
def test_of_a_hundred_million_rows_none_is_wrong_whoever_is_killed(name):
    report = json.loads(run_python(STRESS, name, quiet=True))
    print(report)
    assert report["faults"] == {}
    assert report["counts"]["rows"] >= 10**8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "faults"),
    [("wait", {"wrong", "torn"}), ("announce", {"stale"})],
    ids=["the wait before frame reuse", "telling readers of a reload"],
)
def test_the_same_run_fails_without(name, method, faults):
    report = json.loads(run_python(SABOTAGE.format(method=method) + STRESS, name, quiet=True))
    assert report["faults"].keys() & faults


@pytest.mark.parametrize(
    ("kind", "cells", "value"),
    [
        ("wrong", np.s_[0::2], 8),
        ("torn", np.s_[3], 2 * TICKS - 1),
        ("stale", np.s_[1::2], 2 * TICKS - 3),
        ("unwritten", np.s_[1::2], 2 * TICKS - 1),
        ("mixed", np.s_[1::2], 2 * TICKS),
    ],
)
def test_one_bad_row_of_each_kind_is_found(kind, cells, value):
    ledger, rows = Ledger(), rows_of("narrow", ALL, 2 * TICKS - 2)
    ledger.done[:] = 2 * TICKS - 2
    ledger.begun[:] = 2 * TICKS - 2 * (kind == "unwritten")
    assert not any(ledger.faults_of(lambda: {"narrow": rows}, ALL)[0].values())
    rows[7, cells] = value
    faults, _ = ledger.faults_of(lambda: {"narrow": rows}, ALL)
    assert {name: count for name, count in faults.items() if count} == {kind: 1}


def test_only_a_key_that_was_deleted_may_give_zeros():
    ledger, rows = Ledger(), keyed_rows(ALL, TICKS)
    ledger.begun[:] = ledger.done[:] = TICKS
    rows[[0, 7]], ledger.flips[0] = 0, 1
    assert ledger.faults_of(lambda: {KEYED: rows}, ALL)[0]["wrong"] == 1
