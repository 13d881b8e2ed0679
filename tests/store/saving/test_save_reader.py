"""What shards ask of the reader of saves, and `Store.open` does not."""

import numpy as np
import pytest

import tierstore as ts
from tests.store.saving.test_save_format import weights, write
from tierstore._store.saving import read_store


def test_a_part_of_the_heat_can_be_read(tmp_path):
    write(tmp_path / "save", {"t": ts.Table(weights(6, 4), page_rows=1)}, np.arange(6))
    with read_store(tmp_path / "save") as saved:
        assert [part.tolist() for part in saved.heat["t"].read(2, 5)] == [[2, 3, 4]] * 2
        with pytest.raises(ValueError, match="the heat has length 6"):
            saved.heat["t"].read(2, 7)


def test_fingerprints_differ_when_rows_or_names_do(tmp_path):
    fingerprints = []
    for name, seed in [("a", 0), ("a", 0), ("b", 0), ("a", 1)]:
        write(tmp_path / "save", {name: weights(4, 4, seed)})
        with read_store(tmp_path / "save") as saved:
            fingerprints.append(saved.fingerprint)
    assert [fingerprints.index(found) for found in fingerprints] == [0, 0, 2, 3]
