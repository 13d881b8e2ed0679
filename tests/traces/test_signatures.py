"""A binary file is known by its signature, however much its contents look like text."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tierstore.traces import open_trace


@pytest.mark.parametrize("suffix", ["parquet", "npy", "npz"])
def test_ids_that_look_like_letters_are_read(tmp_path, suffix):
    path, ids = tmp_path / f"ids.{suffix}", np.full(9000, ord("a"), np.uint8)
    if suffix == "parquet":
        table = pa.table({"keys": ["a" * 50] * len(ids)})
        pq.write_table(table, path, compression="none", use_dictionary=False)
    elif suffix == "npy":
        np.save(path, ids)
    else:
        np.savez(path, **{"0": ids})
    options = {"columns": ["keys"]} if suffix == "parquet" else {}
    assert open_trace(path, **options).lookups == len(ids)
