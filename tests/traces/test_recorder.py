import errno
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.traces.trace_support import samples_of
from tierstore._base.shapes import table_shape
from tierstore.traces import _recorder, open_trace
from tierstore.traces._formats.parquet import NativeWriter
from tierstore.traces._recorder import Recorder

SHAPES = {"user": table_shape(10, 4, "fp32"), "item": table_shape(1_000_000, 8, "int8", 1)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live.parquet"


def add(recorder, tables, indices, offsets):
    recorder.add(tables, np.array(indices, np.int32), np.array(offsets))


def counts(path):
    return json.loads(pq.read_metadata(path).metadata[b"tierstore.recording"])


def test_calls_become_samples_with_a_column_for_each_table(path):
    recorder = Recorder(path, SHAPES)
    add(recorder, ("item", "user", "item"), [5, 6, 1, 2, 7, 8], [0, 2, 2, 3, 4, 5, 6])
    recorder.mark_epoch()
    indices = np.array([3, 10, -1, 4])
    recorder.add(("user",), indices, np.array([0, 4]))
    indices[:] = 0
    assert not path.exists()
    recorder.close()
    recorder.close()
    trace = open_trace(path)
    assert samples_of(trace) == [[[1], [5, 6, 7]], [[2], [8]], [[3, 4], []]]
    assert (trace.epochs, trace.warnings, trace.generated) == ((2,), (), False)
    assert (trace.tables[1].dim, trace.tables[1].dtype, trace.tables[1].page_rows) == (8, "int8", 1)


def test_every_lookup_of_every_thread_is_written_or_counted(path, monkeypatch):
    monkeypatch.setattr(_recorder, "BUFFER_BYTES", 50_000)
    recorder = Recorder(path, SHAPES)

    def serve(thread):
        for _ in range(1000):
            add(recorder, ("user", "item"), [thread] * 3, [0, 1, 3])

    threads = [threading.Thread(target=serve, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    recorder.close()
    trace = open_trace(path)
    assert trace.lookups + counts(path)["dropped_lookups"] == 12_000
    assert all(item == user * 2 for user, item in samples_of(trace))


def test_a_stalled_disk_drops_lookups_and_blocks_none(path, monkeypatch):
    released, write = threading.Event(), NativeWriter.append
    monkeypatch.setattr(_recorder, "BUFFER_BYTES", 10_000)
    monkeypatch.setattr(NativeWriter, "append", lambda *a: released.wait(60) and write(*a))
    recorder = Recorder(path, SHAPES)
    for _ in range(1000):
        add(recorder, ("user",), [1], [0, 1])
    released.set()
    recorder.close()
    trace = open_trace(path)
    assert 0 < trace.lookups < 20
    assert f"had to drop {1000 - trace.lookups} lookups" in trace.warnings[0]


@pytest.mark.parametrize("max_bytes", [5_000, 30_000, 200_000])
@pytest.mark.parametrize("buffer_bytes", [400_000, 1 << 26])
@pytest.mark.slow
def test_the_file_keeps_to_its_limit(path, monkeypatch, max_bytes, buffer_bytes):
    monkeypatch.setattr(_recorder, "BUFFER_BYTES", buffer_bytes)
    recorder, rng = Recorder(path, SHAPES, max_bytes=max_bytes), np.random.default_rng(0)
    while not recorder._file.full and recorder._lookups < 10**9:
        add(recorder, ("item",), rng.integers(0, 10**6, 1000), np.arange(0, 1001, 10))
        recorder.mark_epoch()
    recorder.close()
    assert 0.8 * max_bytes < path.stat().st_size <= max_bytes
    assert counts(path)["size_limit_reached"]
    assert counts(path)["lookups"] == open_trace(path).lookups
    assert (counts(path)["lookups"] + counts(path)["dropped_lookups"]) % 1000 == 0


def test_offsets_changed_under_the_call_are_dropped(path):
    recorder = Recorder(path, SHAPES)
    add(recorder, ("user",), [1, 2], [0, 9])
    add(recorder, ("user",), [3], [0, 1])
    recorder.close()
    assert (samples_of(open_trace(path))[-1], counts(path)["dropped_lookups"]) == ([[3], []], 2)


def test_a_full_disk_is_reported_at_close_only(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(_recorder, "BUFFER_BYTES", 2000)
    monkeypatch.setattr(NativeWriter, "append", fail)
    recorder = Recorder(path, SHAPES)
    for _ in range(100):
        add(recorder, ("user",), [1], [0, 1])
    with pytest.raises(OSError, match="No space"):
        recorder.close()
    assert not list(path.parent.iterdir())


def test_bad_arguments_fail_at_the_start(path):
    with pytest.raises(ValueError, match="max_bytes must be at least"):
        Recorder(path, SHAPES, max_bytes="100B")
    with pytest.raises(FileNotFoundError):
        Recorder(path / "deeper", SHAPES)
    assert not list(path.parent.iterdir())


@pytest.mark.slow
def test_exit_finishes_the_file_and_a_forked_child_leaves_it_alone(path):
    script = """
import os, sys, numpy as np
from tierstore._base.shapes import table_shape
from tierstore.traces._recorder import Recorder
recorder = Recorder(sys.argv[1], {"t": table_shape(10, 4, "fp32")})
child = os.fork()
recorder.add(("t",), np.array([1 if child else 2]), np.array([0, 1]))
if child:
    os.wait()
"""
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)
    assert samples_of(open_trace(path)) == [[[1]]]


class Pass:
    """Stands for one forward pass."""


def test_the_calls_of_a_forward_pass_are_one_request_whatever_comes_between(path):
    recorder, first, second = Recorder(path, SHAPES), Pass(), Pass()
    for seconds, owner, table, ids, offsets in [
        (2, second, "user", [9], [0, 1]),  # it began later, and ended sooner
        (1, first, "item", [1, 2, 3], [0, 1, 3]),
        (3, None, "user", [8], [0, 1]),
        (4, first, "user", [4, 5], [0, 1, 2]),
        (5, second, "item", [7], [0, 1]),
        (6, first, "item", [10, 11, 12, 13], [0, 1, 2, 3, 4]),  # flattened
    ]:
        recorder.add((table,), np.array(ids), np.array(offsets), seconds * 10**9, owner)
    recorder.close()
    trace = open_trace(path)
    assert samples_of(trace) == [[[4], [1, 10, 11]], [[5], [2, 3, 12, 13]], [[9], [7]], [[8], []]]
    assert trace.requests().seconds.tolist() == [0, 1, 2]
    assert trace.requests().samples.tolist() == [2, 1, 1]


def test_no_pass_is_cut_where_the_writer_begins_a_group(path, monkeypatch):
    monkeypatch.setattr(_recorder, "BUFFER_BYTES", 400_000)
    recorder = Recorder(path, SHAPES)
    for _ in range(100):
        owner = Pass()
        for table in "user", "item", "item":
            recorder.add((table,), np.array([1, 2]), np.array([0, 1, 2]), None, owner)
            time.sleep(0.0002)
    recorder.close()
    assert pq.read_metadata(path).num_row_groups > 1
    assert open_trace(path).requests().samples.tolist() == [2] * 100


@pytest.mark.parametrize("max_bytes", [None, 100_000])
def test_tables_may_grow_shrink_come_and_go(path, max_bytes):
    recorder = Recorder(path, SHAPES, max_bytes=max_bytes)
    add(recorder, ("user", "item"), [9, 15, 500], [0, 2, 3])  # 15 is not yet a row
    recorder.mark_epoch()
    recorder.reshape({"user": table_shape(1 << 33, 4, "fp32"), "item": table_shape(5, 8, "int8")})
    add(recorder, ("user", "item"), [15, 4, 500], [0, 1, 3])
    recorder.reshape({"time_ns": table_shape(3, 2, "fp32")})
    add(recorder, ("time_ns",), [2], [0, 1])
    recorder.mark_epoch()
    recorder.close()
    trace = open_trace(path)
    assert samples_of(trace) == [[[9], [500], []], [[15], [4], []], [[], [], [2]]]
    assert [table.rows for table in trace.tables] == [1 << 33, 1_000_000, 3]
    assert (trace.epochs, trace.warnings, len(trace.requests().seconds)) == ((1, 3), (), 3)


@pytest.mark.parametrize("new_tables", [1, 20, 200])
def test_new_tables_keep_to_the_size_limit(path, new_tables):
    recorder, rng = Recorder(path, SHAPES, max_bytes=20_000), np.random.default_rng(0)
    add(recorder, ("item",), rng.integers(0, 10**6, 4000), np.arange(0, 4001, 10))
    recorder.reshape({f"new{n}": SHAPES["item"] for n in range(new_tables)})
    add(recorder, ("new0",), rng.integers(0, 10**6, 4000), np.arange(0, 4001, 10))
    recorder.close()
    assert path.stat().st_size <= 20_000
    assert open_trace(path).lookups == counts(path)["lookups"] > 3000
    assert counts(path)["lookups"] + counts(path)["dropped_lookups"] == 8000
