"""Small traces with known content."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tierstore._base.shapes import table_shape
from tierstore.traces import generate, open_trace
from tierstore.traces._recorder import Recorder

MOVIES = "movietweetings/ratings.dat"
POLICIES = "static", "frequency", "learned", "cxl-aware", "interleave", "lru", "oracle"


def small_trace(**options):
    """Return five generated tables of mixed sizes, drifting, in 24 epochs of 128 samples."""
    return generate(**{"samples": 3072, "rows": 4000, "seed": 1, **options})


def write_bags(path, **tables):
    """Write a Parquet file with a list of ids for each sample of each table."""
    columns = {name: pa.array(bags, pa.list_(pa.int64())) for name, bags in tables.items()}
    pq.write_table(pa.table(columns), path)
    return path


def trace_of(folder, declared, **tables):
    """Return a trace whose ids are row numbers. A table's ids come as bags, or as one array."""
    bags = {
        name: ids[:, None].tolist() if isinstance(ids, np.ndarray) else ids
        for name, ids in tables.items()
    }
    declared = {n: d if isinstance(d, dict) else {"rows": d} for n, d in declared.items()}
    return open_trace(write_bags(folder / "trace.parquet", **bags), tables=declared)


def recording(path, rows, requests, seconds):
    """Return a recording of one table, from each request's 2-D ids and its time.

    The store's epochs end on the full seconds.
    """
    recorder = Recorder(path, {"t": table_shape(rows, 128, "fp32", None)})
    for ids, now, before in zip(requests, seconds, np.r_[0, seconds[:-1]], strict=True):
        if int(now) > int(before):
            recorder.mark_epoch()
        offsets = np.arange(0, ids.size + 1, ids.shape[1])
        recorder.add(("t",), ids.ravel(), offsets, round((1 + now) * 1e9))
    recorder.close()
    return open_trace(path)
