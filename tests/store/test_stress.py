"""Readers against every change and every death, and proof that the check can fail."""

import json
import os
import tempfile
from itertools import product

import numpy as np
import pytest

from tests.processes import run_python
from tests.stamped import rows_of, three_tiers
from tests.stores import make_store, unused_name
from tests.stress import ALL, KEYED, TICKS, Ledger, keyed_rows

STRESS = """
    import sys, pytest
    from tests import faults, stress
    if sabotage := sys.argv.pop():
        getattr(faults, sabotage)(pytest.MonkeyPatch())
    stress.main(*sys.argv[1:])
"""


def stress(sharing, last_tier, rows, sabotage=""):
    # /tmp is often memory, which has no direct I/O.
    with unused_name() as name, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        arguments = name if sharing == "shared" else "", last_tier, folder, rows, sabotage
        report = json.loads(run_python(STRESS, *arguments, quiet=not sabotage))
        if last_tier.endswith("file"):
            make_store({"t": np.ones((1, 1))}, three_tiers(path=folder)).close()
            assert not os.listdir(folder), "a killed owner's file outlived the next store"
    print(report)
    return report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharing", "last_tier"),
    [*product(["private", "shared"], ["memory", "own file", "in place"]), ("shared", "large file")],
)
def test_no_row_is_wrong_whatever_changes_and_whoever_is_killed(sharing, last_tier):
    rows = 10**8 if last_tier == "memory" else 10**6
    report = stress(sharing, last_tier, rows)
    assert report["faults"] == {}
    assert report["counts"]["rows"] >= rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharing", "sabotage", "faults"),
    [
        ("private", "reuse_frames_at_once", {"wrong", "torn"}),
        ("shared", "reuse_frames_at_once", {"wrong", "torn"}),
        ("shared", "hide_reloads_from_readers", {"stale"}),
    ],
)
def test_the_same_run_fails_without_a_safeguard(sharing, sabotage, faults):
    assert stress(sharing, "memory", 10**8, sabotage)["faults"].keys() & faults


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
