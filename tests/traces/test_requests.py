"""Recordings know when each request came, and how large it was."""

import time
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.support import need
from tests.traces.trace_support import samples_of
from tierstore._base.shapes import table_shape
from tierstore._store.reader.recording import _ForwardPass
from tierstore.traces import generate, open_trace, write_trace
from tierstore.traces._recorder import Recorder

FILES = Path(__file__).parent / "files"
SHAPES = {"item": table_shape(100, 4, "fp32")}


def record(path, requests):
    """Record (second, ids) pairs, each id a sample. None ends an epoch."""
    recorder = Recorder(path, SHAPES)
    for request in requests:
        if request is None:
            recorder.mark_epoch()
        else:
            second, ids = request
            recorder.add(("item",), np.array(ids), np.arange(len(ids) + 1), second * 10**9)
    recorder.close()
    return path


def ids_of(trace):
    return [sample[0][0] for sample in samples_of(trace)]


def test_a_store_records_when_each_call_came(tmp_path):
    store = ts.Store({"item": np.ones((100, 4), np.float32)}, [ts.Tier("dram")])
    with store, store.record(tmp_path / "live.parquet"):
        start = time.monotonic()
        store.lookup("item", np.zeros((3, 2), np.int64))
        time.sleep(0.05)
        store.lookup_batch(np.arange(5), np.arange(6))
        elapsed = time.monotonic() - start
    requests = open_trace(tmp_path / "live.parquet").requests()
    assert (requests.seconds.dtype, requests.samples.dtype) == (np.float64, np.int64)
    assert requests.samples.tolist() == [3, 5]
    assert requests.seconds[0] == 0 and 0.05 <= requests.seconds[1] <= elapsed


def test_a_gather_has_a_sample_for_each_row_of_its_ids(tmp_path):
    store = ts.Store({"item": np.ones((100, 4), np.float32)}, [ts.Tier("dram")])
    with store, store.record(tmp_path / "live.parquet"):
        store.gather("item", np.arange(6).reshape(2, 3))
        store.gather("item", np.arange(2))
    assert samples_of(open_trace(tmp_path / "live.parquet")) == [
        [bag] for bag in ([0, 1, 2], [3, 4, 5], [0], [1])
    ]


def test_a_recording_follows_a_reload(tmp_path):
    rows = np.ones((100, 4), np.float32)
    store = ts.Store({"item": rows[:10]}, [ts.Tier("dram")])
    with store, store.record(tmp_path / "live.parquet"):
        store.gather("item", np.array([9]))
        store.reload({"item": rows, "user": rows})
        store.lookup_batch(np.array([99, 5]), np.arange(3))
    assert samples_of(open_trace(tmp_path / "live.parquet")) == [[[9], []], [[99], [5]]]


def test_workers_merge_by_time_and_stay_so_when_converted(tmp_path):
    paths = [
        record(tmp_path / "b.parquet", [(2, [3]), None, (4, [6, 7]), None, (7, [9]), None]),
        record(tmp_path / "idle.parquet", []),
        record(tmp_path / "a.parquet", [(1, [1, 2]), (3, [4, 5]), None, (5, [8]), None]),
    ]
    merged = open_trace(paths)
    write_trace(merged, tmp_path / "all.parquet")
    for trace in merged, open_trace(tmp_path / "all.parquet"):
        assert ids_of(trace) == list(range(1, 10))
        assert trace.requests().seconds == pytest.approx([0, 1, 2, 3, 4, 6], abs=0.01)
        assert trace.requests().samples.tolist() == [2, 1, 2, 2, 1, 1]
        assert trace.epochs == (3, 7, 9)  # one worker's, not both's
        assert not trace.warnings


def test_a_file_of_each_version_opens():
    assert open_trace(FILES / "version-1.parquet").requests() is None
    trace = open_trace(FILES / "version-2.parquet")
    assert (ids_of(trace), trace.epochs) == ([1, 2, 3], (2,))
    assert trace.requests().seconds.tolist() == [0, 2]
    assert trace.requests().samples.tolist() == [2, 1]


def test_traces_without_times_have_no_requests(tmp_path):
    assert generate(samples=16, rows=100).requests() is None
    timed = record(tmp_path / "timed.parquet", [(1, [1])])
    write_trace(open_trace(timed, time="time_ns"), tmp_path / "untimed.parquet")
    trace = open_trace([timed, tmp_path / "untimed.parquet"])
    assert trace.requests() is None and "no times" in trace.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["call", "forward", "compiled"])
def test_a_forward_pass_is_one_set_of_samples(tmp_path, how):
    torch, tier = need("torch"), need("tierstore.torch").tier

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item = torch.nn.Embedding(50, 4), torch.nn.EmbeddingBag(50, 4)

        def forward(self, user, seen, offered):
            return self.item(seen) + self.user(user) + self.item(offered)

    model = Model().eval()
    with tier(model, tiers=[ts.Tier("dram")]) as store, torch.inference_mode():
        run = {"call": model, "forward": model.forward}.get(how)
        run = run or torch.compile(model, backend="eager", fullgraph=True)
        inputs = torch.tensor([1, 2]), torch.tensor([[3, 4], [5, 6]]), torch.tensor([[7], [8]])
        with store.record(tmp_path / "live.parquet"):
            for _ in range(3):
                run(*inputs)
    trace = open_trace(tmp_path / "live.parquet")
    assert samples_of(trace) == [[[1], [3, 4, 7]], [[2], [5, 6, 8]]] * 3
    assert trace.requests().samples.tolist() == [2, 2, 2]
    assert trace._request_calls == 3


def test_the_calls_of_a_request_survive_merging_and_conversion(tmp_path):
    recorder, forward_pass = Recorder(tmp_path / "a.parquet", SHAPES), _ForwardPass()
    for _ in range(5):
        recorder.add(("item",), np.array([1]), np.arange(2), 1, forward_pass)
    recorder.close()
    idle, plain = record(tmp_path / "b.parquet", []), record(tmp_path / "c.parquet", [(2, [3])])
    write_trace(open_trace([tmp_path / "a.parquet", idle, plain]), tmp_path / "all.parquet")
    assert open_trace(tmp_path / "all.parquet")._request_calls == 3
    assert open_trace(FILES / "version-2.parquet")._request_calls == 1


@pytest.mark.parametrize(
    ("calls", "columns", "kept"),
    [(8, None, 8), (8, "a,b,c,d", 8), (8, "a,c", 4), (4, "b", 1), (2, "b", 1)],
)
def test_tables_that_are_not_read_take_their_calls_with_them(tmp_path, calls, columns, kept):
    shapes = dict.fromkeys("abcd", SHAPES["item"])
    recorder, forward_pass = Recorder(tmp_path / "a.parquet", shapes), _ForwardPass()
    for table in ("abcd" * 2)[:calls]:
        recorder.add((table,), np.array([1]), np.arange(2), 1, forward_pass)
    recorder.close()
    assert open_trace(tmp_path / "a.parquet", columns=columns)._request_calls == kept
