"""Readers in other processes check every row, while keys come and go and pages move.

A row holds its key's number in every column. The lasting keys must always be found; any other key
must give zeros or its own row.
"""

import json
import os
import uuid

import numpy as np
import pytest

import tierstore as ts
from tests.keys.indexes import random_keys
from tests.processes import output_of, start_python
from tests.stores import two_tiers

pytestmark = pytest.mark.slow

LASTING, PASSING, ROOM, DIM = 500, 3000, 1000, 5
KEYS = random_keys(LASTING + PASSING)
STOP_KEY = 1


def rows_of(numbers):
    return np.repeat(np.float32(numbers + 1)[:, None], DIM, axis=1)


def read(name):
    """Run in a process of its own, until the store has `STOP_KEY`."""
    rng, counts = np.random.default_rng(os.getpid()), {"rows": 0, "wrong": 0, "missed": 0}
    numbers = rng.integers(len(KEYS), size=1 << 16)
    keys, own = KEYS[numbers], rows_of(numbers)
    with ts.Store.attach(name) as store:
        while not store.gather("t", [STOP_KEY]).any():
            rows = store.gather("t", keys)
            found = rows.any(axis=1)
            counts["rows"] += int(found.sum())
            counts["wrong"] += int((found & (rows != own).any(axis=1)).sum())
            counts["missed"] += int((~found & (numbers < LASTING)).sum())
    print(json.dumps(counts))


def stress(least_lookups):
    name, rng = f"keys-{uuid.uuid4().hex}", np.random.default_rng(0)
    present = np.arange(LASTING, LASTING + ROOM)
    table = ts.Table(
        rows_of(np.arange(LASTING + ROOM)), keys=KEYS[: LASTING + ROOM], page_rows=4
    )  # full, so that each new key takes a row that was just freed
    script = "import sys; from tests.keys.test_keyed_stress import read; read(sys.argv[1])"
    with ts.Store({"t": table}, two_tiers(), "lru", share=name, interval_seconds=0.01) as store:
        readers, changes = [start_python(script, name) for _ in range(2)], 0
        try:
            while changes < 50 or store.stats().lookups < least_lookups:
                assert all(reader.poll() is None for reader in readers)
                places = rng.choice(ROOM, 300, replace=False)
                absent = np.setdiff1d(np.arange(LASTING, len(KEYS)), present)
                store.delete("t", KEYS[present[places]])
                present[places] = rng.choice(absent, len(places), replace=False)
                numbers = np.r_[present[places], rng.integers(LASTING, size=20)]
                store.upsert("t", KEYS[numbers], rows_of(numbers))
                changes += store.stats().lookups > 0
        finally:
            store.delete("t", KEYS[present[:1]])
            store.upsert("t", [STOP_KEY], np.ones((1, DIM)))
            reports = [json.loads(output_of(reader)) for reader in readers]
    return {kind: sum(report[kind] for report in reports) for kind in reports[0]}


def test_no_reader_sees_another_keys_row_or_misses_a_lasting_key():
    counts = stress(10**7)
    assert counts["rows"] >= 10**7
    assert (counts["wrong"], counts["missed"]) == (0, 0)
